"""The messages of the state form's epistemic nodes, under the posterior of one sweep."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Scalar

from efevi.graph import edges, scoring
from efevi.graph.joint_tables import StateScores
from efevi.graph.schedule import Term
from efevi.planners.vmp.chain import Chain
from efevi.probability import joint, logs
from efevi.probability.joint import Block
from efevi.probability.tables import pick
from efevi.pytree import PyTree


class Sweep(NamedTuple):
    """The log-messages around the transitions of one step, or of each."""

    before: Float[Array, "*steps states"]
    gains: StateScores
    ahead: Float[Array, "*steps states"]


def prior_scores(chain: Chain, context: list[Block], terms: Sequence[Term]) -> StateScores:
    """The scores of those terms that need no posterior over the chain's transitions."""
    problem, others = chain.problem, [term for term in terms if not _on_transitions(chain, term)]
    scores = problem.state_scores(chain.tables, others, context, problem.times)
    return scores._replace(on_action=scores.on_action + jnp.zeros(problem.num_actions))


def epistemic_scores(
    chain: Chain, context: list[Block], terms: Sequence[Term], sweep: Sweep
) -> StateScores:
    """The scores of the epistemic terms at each step.

    A term on the transitions, such as Exploration, reads q(x', x | u) and scores each action. Any
    other scores each state, under the context as the goal informs it.
    """
    problem, moves = chain.problem, chain.tables.moves
    if terms and context:
        last = jax.tree.map(lambda part: part[problem.steps_left - 1], sweep)
        reached = jnp.zeros(moves.size).at[moves.indices].add(logs.softmax(_log_arcs(chain, last)))
        context = _smoothed(chain, context, reached)
    scores = prior_scores(chain, context, terms)
    around = [term for term in terms if _on_transitions(chain, term)]

    def at(t: Array, messages: Sweep) -> Array:
        given_action = logs.softmax(_log_arcs(chain, messages), (0, 1))
        # Conditioning on a state this unlikely adds nothing to a score, and overflows its gradient.
        negligible = jnp.finfo(given_action.dtype).eps ** 2
        given_action = jnp.where(given_action > negligible, given_action, 0)
        each_action = jax.vmap(partial(_transition_score, chain, around, t), (2, 0))
        return problem.discounted(t, each_action(given_action, problem.actions))

    return scores._replace(on_action=scores.on_action + jax.vmap(at)(problem.times, sweep)[:, None])


def _on_transitions(chain: Chain, term: Term) -> bool:
    """Whether a node reads only the joint belief around the chain's transitions."""
    around = [f(edges.name(e)) for e in chain.tables.axes for f in (edges.state, edges.previous)]
    return term.departs and not term.node.fixed and {*term.node.reads} <= {*around, edges.ACTION}


def _log_arcs(chain: Chain, sweep: Sweep) -> Float[Array, "branches states actions"]:
    """log q(branch, x, u) at one step, up to a constant."""
    moves = chain.tables.moves
    reached = chain.tables.on_branches(sweep.gains.on_state + sweep.ahead, sweep.gains.on_arrival)
    return sweep.before[:, None] + sweep.gains.on_action + logs.log(moves.probs) + reached


def _transition_score(
    chain: Chain, terms: Sequence[Term], t: Scalar, arcs: Float[Array, "branches states"], u: Scalar
) -> Scalar:
    """Score q(branch, x | u). A node that cares which state a branch leads to gets q(x', x | u)."""
    problem, tables, total = chain.problem, chain.tables, jnp.zeros(())
    axes = tables.axes + tuple(edges.previous(edges.name(edge)) for edge in tables.axes)
    action = Block((edges.ACTION,), jax.nn.one_hot(u, problem.num_actions))
    for node in (term.node for term in terms):
        if node.ignores_labels:
            probs = arcs.reshape(problem.schedule.branching(tables.axes) + tables.shape)
        else:
            places = pick(tables.moves.indices, u, 2), jnp.arange(tables.size)
            probs = jnp.zeros((tables.size,) * 2).at[places].add(arcs).reshape(tables.shape * 2)
        belief = joint.marginal([Block(axes, probs), action], node.reads).values
        total += scoring.node_score(node, belief, problem.step(t))
    return total


def _smoothed(chain: Chain, context: list[Block], reached: Float[Array, " states"]) -> list[Block]:
    """The context's timeline once the goal's message to it has been passed back in time."""
    problem, count = chain.problem, len(context) // 2
    goals = [term for term in problem.schedule.terms if term.node.sum_product]

    def goal_score(timeline: list[Block]) -> Array:
        on_state = problem.state_scores(chain.tables, goals, timeline, problem.times).on_state
        return logs.expect(reached, on_state[problem.steps_left - 1])

    def one_step(later: list[Block], step: PyTree) -> tuple[list[Block], list[Block]]:
        own, timeline = step
        after = jax.tree.map(jnp.add, later, own)
        before = [Block(b.axes, old.values) for b, old in zip(after, timeline, strict=False)]
        (earlier,) = jax.vjp(partial(problem.predict, known={}), before)[1](after)
        return earlier, scoring.as_previous(earlier) + after

    # A sum-product message to a variable is the derivative of the evidence in its forward message.
    own = jax.grad(goal_score)(context)[count:]
    nothing = jax.tree.map(lambda values: jnp.zeros_like(values[0]), own)
    messages = lax.scan(one_step, nothing, (own, context), reverse=True)[1]

    def combine(forward: Array, message: Array) -> Array:
        return jnp.where(jnp.sum(forward * message) > 0, logs.normalise(forward * message), forward)

    return jax.tree.map(jax.vmap(combine), context, messages)
