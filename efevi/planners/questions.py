"""The compiled functions behind a plan: a summary for every call, and details on demand."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from efevi.compilation import compiled
from efevi.errors import Status
from efevi.graph import edges
from efevi.graph.nodes import Potential
from efevi.planners import default
from efevi.planners.problem import Inputs, Options, Problem, problem_of
from efevi.planners.reach import uncut
from efevi.planners.solution import Solution
from efevi.probability import joint, logs
from efevi.pytree import PyTree, Record, Result, anywhere_in_batch, as_vector, static, zeros_if

DIAGNOSTICS = (
    *("status", "mode", "method", "exact", "merged"),
    *("iterations", "residual", "converged", "goal_chance"),
)
"""The first entries of `Summary.diagnostics`. The free energy of each iteration follows."""


class Summary(NamedTuple):
    """What every call computes. The diagnostics share one array, which makes the call faster."""

    action_probs: Float[Array, "*batch actions"]
    log_action_probs: Float[Array, "*batch actions"]
    policy: Int[Array, "*batch steps"]
    action: Int[Array, "*batch"]
    efe: Float[Array, "*batch"] | None
    diagnostics: Float[Array, "*batch diagnostics"]


class Stored(Record):
    """A solution without its problem, which is all that needs to leave compiled code."""

    kind: type[Solution] = static()
    messages: PyTree


Solved = tuple[Summary, Stored | None, Array | None]
"""A summary, its solution and `Report.needs_search`."""


class Alternatives(NamedTuple):
    """The best plan that starts with each action. Axis 0 is that action.

    Attributes
    ----------
    policy : int array, shape (actions, horizon)
    efe : array, shape (actions,)
    terms : dict of arrays, shape (actions, horizon)
        Each node's share of G at each step, by name.
    """

    policy: Array
    efe: Array
    terms: dict[str, Array]


@compiled(static=1, group=lambda options, inputs: inputs.model.structure)
def summarise(options: Options, inputs: Inputs) -> Solved:
    """Solve a question."""
    if options.decides_later:
        return _by_either_planner(lambda *asked: summarise(*asked)[0], options, inputs), None, None
    problem = problem_of(options, inputs)
    solution, report = options.planner.solve(problem)
    log_weights, free_energy = solution.posterior()
    fault: ArrayLike = Status.OK if inputs.fault is None else inputs.fault
    if report.fault is not None:
        fault = jnp.where(fault == Status.OK, report.fault, fault)
    if rows := inputs.model.preference_rows:
        fault = jnp.where(problem.time + problem.steps_left > rows, Status.OUT_OF_RANGE, fault)
    if fault is not Status.OK:
        log_weights = jnp.where(fault == Status.OK, log_weights, -jnp.inf)
    action_probs = logs.softmax(log_weights)
    first, mode = problem.order.first_and_mode(action_probs, solution.first_merits())
    policy, score = solution.summary_sequence(first)
    shifted = log_weights - logs.peak(log_weights)
    total = jnp.exp(shifted).sum()
    status = jnp.where(total > 0, Status.OK, Status.NO_PLAN)
    status = jnp.where(fault == Status.OK, status, fault)
    found = {"status": status, "mode": mode, **report._asdict()}
    numbers = [found[name] for name in DIAGNOSTICS]
    if report.free_energy is None:
        diagnostics = as_vector([*numbers, free_energy])
    else:
        diagnostics = jnp.append(as_vector(numbers), report.free_energy)
    summary = Summary(
        action_probs,
        shifted + logs.surprisal(total),
        _until_the_end(problem, policy),
        policy[0],
        None if score is None else 0 - score,
        diagnostics,
    )
    return summary, Stored(type(solution), solution.messages), report.needs_search


@compiled(static=3, group=lambda question, axes, options, inputs, *_: inputs.model.structure)
def detail(
    question: Callable[..., Result],
    batch_axes: int,
    options: Options,
    inputs: Inputs,
    stored: Stored | None,
    policy: Array,
) -> Result:
    """Ask one of the questions below, over any leading axes that `vmap` gave the plan."""
    if batch_axes:
        return jax.vmap(partial(detail, question, batch_axes - 1, options))(inputs, stored, policy)
    if options.decides_later:
        return _by_either_planner(
            lambda *asked: detail(question, 0, *asked, None, policy), options, inputs
        )
    stored = stored or summarise(options, inputs)[1]
    assert stored is not None
    return question(
        stored.kind.restore(problem_of(options, inputs), stored.messages), inputs, policy
    )


def _by_either_planner(
    ask: Callable[[Options, Inputs], Result], options: Options, inputs: Inputs
) -> Result:
    """Run `VMP` if the path turns out to be certain, and else the planner of `options`."""
    options = options._replace(decides_later=False)
    is_certain, vmp_options, vmp_inputs = default.as_if_certain(options, inputs)
    exact = zeros_if(~anywhere_in_batch(is_certain), lambda: ask(vmp_options, vmp_inputs))
    other = zeros_if(~anywhere_in_batch(~is_certain), lambda: ask(options, inputs))
    return jax.tree.map(partial(jnp.where, is_certain), exact, other)


def _until_the_end(problem: Problem, policy: Array) -> Array:
    return jnp.where(problem.times < problem.steps_left, policy, -1)


def action_marginals(solution: Solution, inputs: Inputs, policy: Array) -> Array:
    return jnp.where(policy[:, None] >= 0, solution.action_marginals(), 0)


def efe(solution: Solution, inputs: Inputs, policy: Array) -> Array:
    return 0 - solution.sequence(policy[0])[1]


def mean_efe(solution: Solution, inputs: Inputs, policy: Array) -> Array:
    return solution.mean_efe()


def contingent(solution: Solution, inputs: Inputs, policy: Array) -> PyTree:
    """The contingent plan, with states and outcomes as the whole model numbers them."""
    arrays, model = solution.contingent(), inputs.model
    states, outcomes = inputs.reach or ((None,) * len(model.B), (None,) * len(model.A))
    return arrays._replace(
        states=uncut(arrays.states, model.factors, states),
        outcomes=uncut(arrays.outcomes, model.modalities, outcomes),
    )


def terms(solution: Solution, inputs: Inputs, policy: Array) -> dict[str, Array]:
    return {name: 0 - score for name, score in solution.term_scores(policy).items()}


def alternatives(solution: Solution, inputs: Inputs, policy: Array) -> Alternatives:
    policies, scores = solution.alternatives()
    policies = _until_the_end(solution.problem, policies)
    return Alternatives(policies, 0 - scores, jax.vmap(partial(terms, solution, inputs))(policies))


def states(solution: Solution, inputs: Inputs, policy: Array) -> list[Array]:
    """A node on each factor keeps it in the schedule, and the model is left uncut."""
    names = [edges.state(factor.name) for factor in inputs.model.factors]
    readers = tuple(Potential(0.0, reads=(edge,), name=edge) for edge in names)
    options = solution.problem.options._replace(without=())
    whole = problem_of(options, inputs._replace(nodes=readers, reach=None, blocks=None))
    return jax.vmap(lambda blocks: [joint.marginal(blocks, [edge]).values for edge in names])(
        whole.along(policy)
    )
