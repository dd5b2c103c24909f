"""The iterative scheme, whose epistemic nodes read the posterior of the iteration before."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from efevi.graph import edges, sweep, terms
from efevi.graph.schedule import Rule
from efevi.graph.states import average
from efevi.planners.chain import Chain, Scores, state_scores
from efevi.planners.problem import Report
from efevi.probability import joint, logs
from efevi.probability.joint import Block
from efevi.probability.tables import pick


class _Iterate(NamedTuple):
    sent: Scores
    """The epistemic scores that the last sweep used."""
    due: Scores
    """Those that the next sweep will use."""
    ahead: Array
    marginals: Array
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
    damping: float,
) -> Iterated:
    """Alternate sweeps with new epistemic messages, from flat ones, until nothing changes."""
    problem = chain.problem

    def scored(extra: Scores) -> Chain:
        return dataclasses.replace(chain, scores=jax.tree.map(jnp.add, chain.scores, extra))

    def improve(old: _Iterate, _: Array) -> tuple[_Iterate, Array]:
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
        due = jax.tree.map(lambda new, last: (1 - damping) * new + damping * last, fresh, old.due)
        marginals = (
            logs.softmax(on_actions, 1) if chain.wishful else _soft_marginals(current, values)
        )
        first = sweep.sum_over_actions(values[0])
        free_energy = -logs.logsumexp(on_actions[0]) - offset + logs.peak(first)[0]
        return _Iterate(old.due, due, ahead, marginals, change, old.number + 1), free_energy

    def one_iteration(carry: tuple[_Iterate, Array], _: None) -> tuple[Any, Array]:
        carry = lax.cond(carry[0].residual > tolerance, improve, lambda *same: same, *carry)
        return carry, carry[1]

    shapes = jax.eval_shape(lambda: _flat_scores(chain, context, epistemic))
    flat = jax.tree.map(lambda like: jnp.zeros(like.shape), shapes)
    ahead, marginals = jnp.zeros_like(flat[1]), jnp.zeros((problem.horizon, problem.num_actions))
    start = _Iterate(flat, flat, ahead, marginals, jnp.array(jnp.inf, float), jnp.int32(0))
    (last, _), energies = lax.scan(one_iteration, (start, jnp.zeros(())), length=iterations)
    report = Report(False, iterations=last.number, residual=last.residual, free_energy=energies)
    return Iterated(
        problem, report, chain.states, scored(last.sent).scores, chain.wishful, last.marginals
    )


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
