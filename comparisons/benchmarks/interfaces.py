"""Everything else that users call: models, filtering, agents, rollouts and ClosedLoop."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from pymdp.agent import Agent
from pymdp.envs import PymdpEnv, rollout

import efevi
from comparisons.benchmarks.pairs import pymdp_planner, time_plans, ways_to_ask
from comparisons.benchmarks.sizes import SEED, drawn_models, mixed_models, ring, shaped_models
from comparisons.benchmarks.timing import Timing, compare, compare_each
from comparisons.models import slippery_grid
from comparisons.parity.sophisticated import SOFTMAX, unpruned_search
from lexmaze import lexical_model

FRESH_SEED = 31_415
_joined = itertools.chain.from_iterable


def _building(name: str, model: efevi.Model) -> Timing:
    links = {
        f"{n}_dependencies": [list(d) for d in getattr(model, f"{n}_dependencies")] for n in "AB"
    }
    tables = {n: [np.asarray(table) for table in getattr(model, n)] for n in "ABD"}

    def theirs() -> Any:
        return Agent(**jax.tree.map(jnp.asarray, tables), **links)

    return compare(f"Model: {name}", lambda: lambda: efevi.Model(**tables, **links), lambda: theirs)  # type: ignore[arg-type]


def _first_outcomes(model: efevi.Model) -> list[int]:
    """What may be seen after action 0."""
    world, key = efevi.Simulator(model), jax.random.key(0)
    return world.step(key, world.reset(key).state, 0).observation.tolist()


def _pymdp_filter(model: efevi.Model, seen: list[int]) -> Callable[[], Any]:
    agent = efevi.interop.to_pymdp(model)
    step = jax.jit(lambda o, u, qs: agent.infer_states(o, agent.update_empirical_prior(u, qs)))
    action = jnp.zeros((1, len(model.B)), int)
    return partial(step, [jnp.full((1, 1), o) for o in seen], action, [d[:, None] for d in agent.D])


def _filtering(name: str, model: efevi.Model, in_pymdp: bool = True) -> Timing:
    belief = efevi.Agent(model, 1, planner=efevi.OpenLoop()).reset().belief
    seen = _first_outcomes(model)

    def ours() -> Any:
        return efevi.update(model, belief, seen, 0).diagnostics

    theirs = partial(_pymdp_filter, model, seen)
    return compare(f"update: {name}", lambda: ours, theirs if in_pymdp else None)


def _filtering_in_jit(name: str, model: efevi.Model) -> Timing:
    seen = _first_outcomes(model)

    def ours() -> Callable[[], Any]:
        step = jax.jit(lambda o, u, qs: efevi.update(model, qs, o, u).marginals)
        return partial(step, jnp.array(seen), jnp.array(0), list(model.D))

    return compare(f"update in jit: {name}", ours, partial(_pymdp_filter, model, seen))


def _planning_in_jit(name: str, model: efevi.Model, horizon: int) -> Timing:
    def ours() -> Callable[[], Any]:
        infer = jax.jit(lambda qs: efevi.plan(model, qs, horizon=horizon, gamma=4.0).action_probs)
        return partial(infer, list(model.D))

    def theirs() -> Callable[[], Any]:
        infer, qs = pymdp_planner(model, horizon, 4.0)
        return partial(infer, qs)

    return compare(f"plan in jit: {name}, horizon {horizon}", ours, theirs)


def _planning(name: str, model: efevi.Model, horizon: int) -> list[Timing]:
    """From separate marginals, only linked transitions make correlations to keep."""
    is_linked = any(len(parents) > 1 for parents in model.B_dependencies)
    return time_plans(f"plan: {name}, horizon {horizon}", model, horizon, also_factorised=is_linked)


def _planner(model: efevi.Model) -> efevi.Planner:
    """The one that gives pymdp's answer. An agent's default may answer another question."""
    default = efevi.Agent(model, 1).planner
    return default if isinstance(default, efevi.VMP) else efevi.OpenLoop()


def _stepping(name: str, model: efevi.Model, horizon: int) -> list[Timing]:
    seen = efevi.Simulator(model).reset(jax.random.key(0)).observation.tolist()
    planner = _planner(model)

    def ours(factorised: bool) -> Callable[[], Any]:
        agent = efevi.Agent(model, horizon, gamma=4.0, planner=planner, factorised=factorised)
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

    ways = ways_to_ask(f"Agent.step: {name}, horizon {horizon}", model, ours)
    return compare_each(ways, theirs, type(planner).__name__)


def _rolling(
    name: str, model: efevi.Model, horizon: int, agents: int, steps: int = 10
) -> list[Timing]:
    planner = _planner(model)

    def ours(factorised: bool) -> Callable[[], Any]:
        agent = efevi.Agent(model, horizon, gamma=4.0, planner=planner, factorised=factorised)
        world = efevi.Simulator(model)
        return lambda: efevi.rollout(agent, world, steps=steps, agents=agents).trials.action

    def theirs() -> Callable[[], Any]:
        agent = efevi.interop.to_pymdp(model, policy_len=horizon, gamma=4.0, batch_size=agents)
        world = PymdpEnv(
            *map(list, (model.A, model.B, model.D)), agent.A_dependencies, agent.B_dependencies
        )
        run = jax.jit(lambda key: rollout(agent, world, steps - 1, key)[1]["action"])
        return partial(run, jax.random.PRNGKey(0))

    ways = ways_to_ask(f"rollout: {name}, {agents} × {steps} steps, horizon {horizon}", model, ours)
    return compare_each(ways, theirs, type(planner).__name__)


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
        *_joined(_stepping(*case, horizon) for case in small.items() for horizon in (4, 6)),
        *_joined(_rolling(*case, 4, agents) for case in small.items() for agents in (1, 100)),
    ]


def mixed() -> list[Timing]:
    """Each model through `plan` at a short and a longer horizon, then through the other calls."""
    cases = list(mixed_models())
    return [
        *_joined(_planning(name, model, h) for name, model, horizons in cases for h in horizons),
        *(_filtering(name, model) for name, model, _ in cases),
        *_joined(_stepping(name, model, horizons[0]) for name, model, horizons in cases),
        *_joined(_rolling(name, model, horizons[0], agents=20) for name, model, horizons in cases),
    ]


def in_jit() -> list[Timing]:
    """Marginals go in and probabilities come out, and both sides close over their model."""
    mixed = {name: (model, horizons[0]) for name, model, horizons in mixed_models()}
    names = ("3 coupled factors", "17 modalities", "1,000 states, 50 outcomes")
    small = {"lexical": lexical_model(), "slippery grid": slippery_grid(SEED)}
    return [
        *(_filtering_in_jit(*case) for case in small.items()),
        *(_filtering_in_jit(name, mixed[name][0]) for name in names),
        *(_planning_in_jit(*case, horizon) for case in small.items() for horizon in (1, 2, 4)),
        *(_planning_in_jit(name, *mixed[name]) for name in names),
    ]


def fresh() -> list[Timing]:
    """Models that nothing was tuned on. Once one has been, change the seed."""
    cases = list(drawn_models(FRESH_SEED, 5))
    return [
        *_joined(_planning(*case) for case in cases),
        *_joined(_stepping(*case) for case in cases),
        *_joined(_rolling(*case, agents=20) for case in cases[:2]),
        *(_filtering_in_jit(name, model) for name, model, _ in cases[2:]),
        *(_planning_in_jit(*case) for case in cases[2:]),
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
