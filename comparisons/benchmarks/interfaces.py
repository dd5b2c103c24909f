"""Everything else that users call: models, filtering, agents, rollouts and ClosedLoop."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from pymdp.agent import Agent
from pymdp.envs import PymdpEnv, rollout

import efevi
from comparisons.benchmarks.pairs import time_plan
from comparisons.benchmarks.sizes import SEED, mixed_models, ring, shaped_models
from comparisons.benchmarks.timing import Timing, compare
from comparisons.models import slippery_grid
from comparisons.parity.sophisticated import SOFTMAX, unpruned_search
from lexmaze import lexical_model


def _building(name: str, model: efevi.Model) -> Timing:
    links = {
        f"{n}_dependencies": [list(d) for d in getattr(model, f"{n}_dependencies")] for n in "AB"
    }
    tables = {n: [np.asarray(table) for table in getattr(model, n)] for n in "ABD"}

    def theirs() -> Any:
        return Agent(**jax.tree.map(jnp.asarray, tables), **links)

    return compare(f"Model: {name}", lambda: lambda: efevi.Model(**tables, **links), lambda: theirs)  # type: ignore[arg-type]


def _filtering(name: str, model: efevi.Model, in_pymdp: bool = True) -> Timing:
    world, key = efevi.Simulator(model), jax.random.key(0)
    belief = efevi.Agent(model, 1, planner=efevi.OpenLoop()).reset().belief
    seen = world.step(key, world.reset(key).state, 0).observation.tolist()

    def theirs() -> Callable[[], Any]:
        agent = efevi.interop.to_pymdp(model)
        step = jax.jit(lambda o, u, qs: agent.infer_states(o, agent.update_empirical_prior(u, qs)))
        action = jnp.zeros((1, len(model.B)), int)
        return partial(
            step, [jnp.full((1, 1), o) for o in seen], action, [d[:, None] for d in agent.D]
        )

    def ours() -> Any:
        return efevi.update(model, belief, seen, 0).diagnostics

    return compare(f"update: {name}", lambda: ours, theirs if in_pymdp else None)


def _method(model: efevi.Model, horizon: int) -> str:
    return efevi.plan(model, horizon=horizon).method


def _planner(model: efevi.Model) -> efevi.Planner:
    """The one that gives pymdp's answer. An agent's default may answer another question."""
    return efevi.plan(model, horizon=1).planner


def _stepping(name: str, model: efevi.Model, horizon: int) -> Timing:
    seen = efevi.Simulator(model).reset(jax.random.key(0)).observation.tolist()
    planner = _planner(model)

    def ours() -> Callable[[], Any]:
        agent = efevi.Agent(model, horizon, gamma=4.0, planner=planner)
        state = agent.reset()
        return lambda: agent.step(state, seen)[1].action

    def theirs() -> Callable[[], Any]:
        agent = efevi.interop.to_pymdp(model, policy_len=horizon, gamma=4.0)

        @jax.jit
        def step(observation: Any, prior: Any) -> Any:
            qs = agent.infer_states(observation, prior)
            action = agent.sample_action(agent.infer_policies(qs)[0])
            return action, agent.update_empirical_prior(action, qs)

        return partial(step, [jnp.full((1, 1), outcome) for outcome in seen], agent.D)

    return compare(f"Agent.step: {name}, horizon {horizon}", ours, theirs, _method(model, horizon))


def _rolling(name: str, model: efevi.Model, horizon: int, agents: int, steps: int = 10) -> Timing:
    planner = _planner(model)

    def ours() -> Callable[[], Any]:
        agent, world = (
            efevi.Agent(model, horizon, gamma=4.0, planner=planner),
            efevi.Simulator(model),
        )
        return lambda: efevi.rollout(agent, world, steps=steps, agents=agents).trials.action

    def theirs() -> Callable[[], Any]:
        agent = efevi.interop.to_pymdp(model, policy_len=horizon, gamma=4.0, batch_size=agents)
        world = PymdpEnv(
            *map(list, (model.A, model.B, model.D)), agent.A_dependencies, agent.B_dependencies
        )
        run = jax.jit(lambda key: rollout(agent, world, steps - 1, key)[1]["action"])
        return partial(run, jax.random.PRNGKey(0))

    return compare(
        f"rollout: {name}, horizon {horizon}",
        ours,
        theirs,
        f"{agents} × {steps} decisions, {_method(model, horizon)}",
    )


def calls() -> list[Timing]:
    small = {"lexical": lexical_model(), "slippery grid": slippery_grid(SEED)}
    largest = {
        n: m
        for n, m, _ in shaped_models()
        if n in ("1,000 dense states", "20 factors", "50 modalities")
    }
    return [
        *(_building(*case) for case in (small | largest).items() if case[0] != "20 factors"),
        *(_filtering(*case) for case in (small | largest).items()),
        *(_filtering(f"{n:,} sparse states", ring(n, 0.2), False) for n in (10**5, 10**6)),
        *(_stepping(*case, horizon) for case in small.items() for horizon in (4, 6)),
        *(_rolling(*case, 4, agents) for case in small.items() for agents in (1, 100)),
    ]


def mixed() -> list[Timing]:
    """Each model through `plan` at a short and a longer horizon, then through the other calls."""
    cases = list(mixed_models())
    return [
        *(time_plan(f"plan: {name}, horizon {h}", m, h) for name, m, hs in cases for h in hs),
        *(_filtering(name, model) for name, model, _ in cases),
        *(_stepping(name, model, horizons[0]) for name, model, horizons in cases),
        *(_rolling(name, model, horizons[0], agents=20) for name, model, horizons in cases),
    ]


def closed_loop() -> list[Timing]:
    model = lexical_model(0.95)

    def ours(horizon: int) -> Callable[[], Any]:
        return lambda: efevi.plan(model, horizon=horizon, planner=SOFTMAX).action_probs

    def theirs(horizon: int) -> Callable[[], Any]:
        agent, search = efevi.interop.to_pymdp(model), unpruned_search(horizon)
        return partial(jax.jit(lambda qs: search(agent, qs)[0]), [d[:, None] for d in agent.D])

    return [
        compare(f"horizon {h}", partial(ours, h), partial(theirs, h) if h <= 4 else None)
        for h in (2, 3, 4, 50, 500)
    ]
