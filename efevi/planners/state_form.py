"""The iterative scheme, whose epistemic nodes read the posterior of the iteration before."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from efevi.graph import edges, sweep, terms
from efevi.graph.schedule import Rule
from efevi.graph.states import average
from efevi.planners import broyden
from efevi.planners.chain import Chain, Scores, state_scores
from efevi.planners.methods import Method
from efevi.planners.problem import Report
from efevi.probability import joint, logs
from efevi.probability.joint import Block
from efevi.probability.tables import pick

FEWEST_PLAIN, MOST_PLAIN = 4, 32
"""The bounds on the undamped iterations that come before Broyden's method."""


class _Iterate(NamedTuple):
    sent: Scores
    """The epistemic scores that the last sweep used."""
    due: Scores
    """Those that the next sweep will use."""
    ahead: Array
    marginals: Array
    free_energy: Array
    residual: Array
    number: Array


@dataclasses.dataclass
class Iterated(Chain):
    """A chain whose beliefs are those of its last iteration, whether or not that converged."""

    marginals: Array

    def posterior(self) -> tuple[Array, Array]:
        assert self.report.free_energy is not None
        return self.marginals[0], self.report.free_energy[-1]

    def action_marginals(self) -> Array:
        return self.marginals


def iterate(
    chain: Chain,
    context: list[Block],
    epistemic: Sequence[Rule],
    *,
    staggered: bool,
    iterations: int,
    tolerance: float,
    damping: float | None,
) -> Iterated:
    """Alternate sweeps with new epistemic messages, from flat ones, until nothing changes.

    If F(x) are the scores that follow from a sweep with the scores x, each iteration sets
    x ← (1 − damping) F(x) + damping x. With a damping of None, it sets x ← F(x) for as long as that
    halves the residual max |F(x) − x|, and then changes to Broyden's method.
    """
    problem, kept = chain.problem, damping or 0.0
    adaptive = damping is None and iterations > FEWEST_PLAIN

    def scored(extra: Scores) -> Chain:
        return dataclasses.replace(chain, scores=jax.tree.map(jnp.add, chain.scores, extra))

    def improve(old: _Iterate) -> _Iterate:
        current = scored(old.due)
        gains = current.gains(problem.gamma, problem.log_priors)
        if staggered:
            used, (ahead, offset) = old.ahead, _one_slice_back(current, gains, old.ahead)
        else:
            _, ahead, offset = current.backward(gains)
            used = ahead
        values = jax.vmap(current.action_values)(used, gains)
        before = _forward_messages(current, gains)
        on_actions = jax.vmap(partial(average, wishful=chain.wishful))(
            jnp.exp(before)[..., None], values
        )
        fresh = _epistemic_scores(current, context, epistemic, before, gains, used)
        change = _distance((fresh, ahead), (old.due, used))
        due = jax.tree.map(lambda new, last: (1 - kept) * new + kept * last, fresh, old.due)
        marginals = (
            logs.softmax(on_actions, 1) if chain.wishful else _soft_marginals(current, values)
        )
        first = sweep.sum_over_actions(values[0])
        free_energy = -logs.logsumexp(on_actions[0]) - offset + logs.peak(first)[0]
        return _Iterate(old.due, due, ahead, marginals, free_energy, change, old.number + 1)

    def one_iteration(carry: tuple[_Iterate, Array], _: None) -> tuple[Any, Array]:
        old, goes_on = carry
        new = lax.cond(goes_on, improve, lambda same: same, old)
        goes_on &= new.residual > tolerance
        if adaptive:
            goes_on &= (new.number < FEWEST_PLAIN) | (new.residual < old.residual / 2)
        return (new, goes_on), new.free_energy

    shapes = jax.eval_shape(lambda: _flat_scores(chain, context, epistemic))
    flat = jax.tree.map(lambda like: jnp.zeros(like.shape), shapes)
    ahead, marginals = jnp.zeros_like(flat[1]), jnp.zeros((problem.horizon, problem.num_actions))
    residual = jnp.array(jnp.inf, float)
    start = _Iterate(flat, flat, ahead, marginals, jnp.zeros(()), residual, jnp.int32(0))
    length = min(iterations, MOST_PLAIN) if adaptive else iterations
    (last, _), energies = lax.scan(one_iteration, (start, jnp.array(True)), length=length)
    is_unfinished = (last.residual > tolerance) & (last.number < iterations)
    if adaptive and problem.may_search:
        # Only a context lets the scores on states change after the first iteration.
        parts = 2 if context else 1
        problem.reserve(
            f"VMP's adaptive damping at horizon {problem.horizon:,}",
            4 * broyden.SECANTS * sum(part.size for part in flat[:parts]),
            "Lower the horizon, give VMP a fixed damping, or raise memory_limit.",
        )
        last, energies = lax.cond(
            is_unfinished,
            partial(_accelerate, improve, parts, tolerance),
            lambda *same: same,
            last,
            jnp.pad(energies, (0, iterations - length), mode="edge"),
        )
    method = Method.STAGGERED_SWEEPS if staggered else Method.ITERATED_SWEEPS
    report = Report(method, False, 0.0, last.number, last.residual, energies)
    if adaptive and not problem.may_search:
        report.needs_search = is_unfinished
    scores = scored(last.sent).scores
    return Iterated(
        problem, report, chain.states, scores, chain.goal_chances, chain.wishful, last.marginals
    )


def _accelerate(
    improve: Callable[[_Iterate], _Iterate],
    parts: int,
    tolerance: float,
    start: _Iterate,
    energies: Array,
) -> tuple[_Iterate, Array]:
    """Go on from `start` by Broyden's method, on the first `parts` arrays of the scores.

    `energies` has a place for each iteration allowed. The derivatives of Broyden's iterates need
    not converge when the iterates do, so the result gets the derivative of the fixed point.
    """
    unravel = ravel_pytree(start.due[:parts])[1]

    def vector(scores: Scores) -> Array:
        return ravel_pytree(scores[:parts])[0]

    def as_scores(x: Array) -> Scores:
        return unravel(x) + start.due[parts:]

    def sweep_with(x: Array, old: _Iterate) -> _Iterate:
        return improve(old._replace(due=as_scores(x)))

    def goes_on(carry: tuple[_Iterate, broyden.Jacobian, Array]) -> Array:
        return (carry[0].residual > tolerance) & (carry[0].number < len(energies))

    def one_iteration(carry: tuple[_Iterate, broyden.Jacobian, Array]) -> tuple[Any, ...]:
        old, jacobian, history = carry
        x, fresh = vector(old.sent), vector(old.due)
        step = broyden.next_step(jacobian, x, fresh)
        new = sweep_with(x + step, old)
        jacobian = broyden.with_secant(jacobian, vector(new.sent) - x, vector(new.due) - fresh)
        history = jnp.where(jnp.arange(len(history)) < old.number, history, new.free_energy)
        return lax.stop_gradient((new, jacobian, history))

    def answer(of: _Iterate, scores: Scores) -> tuple[Array, Array, Array]:
        return vector(scores), of.marginals, of.free_energy

    def change(guess: tuple[Array, Array, Array]) -> Any:
        new = sweep_with(guess[0], start)
        return jax.tree.map(jnp.subtract, answer(new, new.due), guess)

    carry = lax.stop_gradient((start, broyden.no_jacobian(len(vector(start.due))), energies))
    last, _, history = lax.stop_gradient(lax.while_loop(goes_on, one_iteration, carry))
    x, marginals, energy = lax.custom_root(
        change, answer(last, last.sent), lambda _, found: found, broyden.solve_linear
    )
    history = jnp.where(jnp.arange(len(history)) < last.number - 1, history, energy)
    return last._replace(sent=as_scores(x), marginals=marginals), history


def _one_slice_back(chain: Chain, gains: Scores, stale: Array) -> tuple[Array, Array]:
    """Recompute every backward message from its neighbour's old value, all at once."""
    messages = sweep.sum_over_actions(jax.vmap(chain.action_values)(stale, gains))
    shifts = logs.peak(messages, 1)
    return jnp.concatenate([(messages - shifts)[1:], stale[-1:]]), shifts.sum()


def _forward_messages(chain: Chain, gains: Scores) -> Array:
    """The log-message on the states that each step leaves."""
    return lax.scan(
        lambda old, gain: (chain.forward(old, gain), old), logs.log(chain.start), gains
    )[1]


def _soft_marginals(chain: Chain, values: Array) -> Array:
    """q(u_t) when chance is averaged over, so that states keep their predicted probabilities."""

    def one_step(before: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        t, value = step
        blind = logs.softmax(logs.expect(jnp.exp(before)[:, None], value, 0))
        policy = jnp.where(t == 0, blind, logs.softmax(value, 1))
        after = chain.forward(before, (logs.log(policy), jnp.zeros(())))
        return after, jnp.exp(before) @ policy

    return lax.scan(one_step, logs.log(chain.start), (chain.problem.times, values))[1]


def _distance(new: Any, old: Any) -> Array:
    def largest(a: Array, b: Array) -> Array:
        return jnp.max(jnp.where(a == b, 0, jnp.abs(a - b)))

    gaps = jax.tree.map(largest, lax.stop_gradient(new), lax.stop_gradient(old))
    return jnp.max(jnp.stack(jax.tree.leaves(gaps)))


def _on_transitions(chain: Chain, rule: Rule) -> bool:
    """Whether a node reads only the joint belief around the chain's transitions."""
    around = [f(edges.name(e)) for e in chain.states.axes for f in (edges.state, edges.previous)]
    return rule.departs and not rule.node.fixed and {*rule.node.reads} <= {*around, edges.ACTION}


def _flat_scores(chain: Chain, context: list[Block], rules: Sequence[Rule]) -> Scores:
    others = [rule for rule in rules if not _on_transitions(chain, rule)]
    on_action, on_state = state_scores(chain.problem, chain.states, others, context)
    return on_action + jnp.zeros(chain.problem.num_actions), on_state


def _epistemic_scores(
    chain: Chain,
    context: list[Block],
    rules: Sequence[Rule],
    before: Array,
    gains: Scores,
    ahead: Array,
) -> Scores:
    """The messages of the epistemic nodes under the posterior of one sweep."""
    if not rules:
        return _flat_scores(chain, context, rules)
    problem, moves = chain.problem, chain.states.moves

    def arcs(leaving: Array, gain: Scores, later: Array) -> Array:
        """log q(branch, x, u) around the transitions of one step."""
        reached = pick(gain[1] + later, moves.indices)
        return leaving[:, None] + gain[0] + logs.log(moves.probs) + reached

    if context:
        last = problem.steps_left - 1
        final = logs.softmax(arcs(*jax.tree.map(lambda x: x[last], (before, gains, ahead))))
        reached = jnp.zeros(chain.states.size).at[moves.indices].add(final)
        context = _smoothed(chain, context, reached)
    on_action, on_state = _flat_scores(chain, context, rules)
    around = [rule for rule in rules if _on_transitions(chain, rule)]

    def at(t: Array, *messages: Any) -> Array:
        given_action = logs.softmax(arcs(*messages), (0, 1))
        # Conditioning on a state this unlikely adds nothing to a score, and overflows its gradient.
        negligible = jnp.finfo(given_action.dtype).eps ** 2
        given_action = jnp.where(given_action > negligible, given_action, 0)
        scores = jax.vmap(partial(_transition_term, chain, around, t), (2, 0))(
            given_action, jnp.arange(problem.num_actions)
        )
        return problem.weigh(t, scores)

    return on_action + jax.vmap(at)(problem.times, before, gains, ahead)[:, None], on_state


def _transition_term(chain: Chain, rules: Sequence[Rule], t: Array, arcs: Array, u: Array) -> Array:
    """Score q(branch, x | u). In a dense table, a factor's branch is its next state."""
    states, total = chain.states, jnp.zeros(())
    leaving = tuple(edges.previous(edges.name(edge)) for edge in states.axes)
    belief = [
        Block(states.axes + leaving, arcs.reshape(states.branching + states.shape)),
        Block((edges.ACTION,), jax.nn.one_hot(u, chain.problem.num_actions)),
    ]
    for node in (rule.node for rule in rules):
        local = joint.marginal(belief, node.reads).values
        total += terms.apply(node, local, chain.problem.step(t))
    return total


def _smoothed(chain: Chain, context: list[Block], reached: Array) -> list[Block]:
    """The context's timeline once the goal's message to it has been passed back in time."""
    problem = chain.problem
    goals = [rule for rule in problem.schedule.rules if rule.node.sum_product]
    count = len(context) // 2

    def goal_score(timeline: list[Block]) -> Array:
        on_state = state_scores(problem, chain.states, goals, timeline)[1]
        return logs.expect(reached, on_state[problem.steps_left - 1])

    def one_step(later: list[Block], step: Any) -> tuple[list[Block], list[Block]]:
        own, timeline = step
        after = jax.tree.map(jnp.add, later, own)
        groups = [block.axes for block in after]
        before = [Block(axes, b.values) for axes, b in zip(groups, timeline, strict=False)]
        pull_back = jax.vjp(lambda b: terms.predict(problem.schedule, b, groups, None), before)[1]
        (earlier,) = pull_back(after)
        return earlier, terms.as_previous(earlier) + after

    # A sum-product message to a variable is the derivative of the evidence in its forward message.
    own = jax.grad(goal_score)(context)[count:]
    nothing = jax.tree.map(lambda values: jnp.zeros_like(values[0]), own)
    messages = lax.scan(one_step, nothing, (own, context), reverse=True)[1]

    def combine(forward: Array, message: Array) -> Array:
        return jnp.where(jnp.sum(forward * message) > 0, logs.normalise(forward * message), forward)

    return jax.tree.map(jax.vmap(combine), context, messages)
