"""Expectations under a controller, by passing p(node, state) forward through its steps."""

from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Scalar

from efevi.planners.closed_loop.backup import Arc
from efevi.planners.closed_loop.beliefs import BeliefSpace, SparseBelief
from efevi.planners.closed_loop.rounds import Controller, Nodes
from efevi.planners.closed_loop.scores import LinearScores, Scores
from efevi.planners.closed_loop.state_policies import BlockPolicy, information_by_state
from efevi.planners.closed_loop.successors import BLOCK_POLICY, left_over, value_rows
from efevi.probability import logs
from efevi.probability.tables import as_sparse, pick
from efevi.pytree import PyTree


class Totals(NamedTuple):
    """Expectations at one step, or at each."""

    actions: Float[Array, "*steps actions"]
    linear: Float[Array, "*steps terms"]
    information: Float[Array, "*steps terms"]
    """At the beliefs of the nodes, which are the true ones only if the plan is exact."""


def expected_totals(
    scores: Scores, terms: Sequence[Scores], start: SparseBelief, plan: Controller, first: Array
) -> Totals:
    """How often each action is taken, and what each term earns.

    The first action has the probabilities `first`.
    """
    width = 0 if plan.nodes is None else plan.nodes.blocks.shape[1]
    flow, root_space = _Flow(scores, terms, width), BeliefSpace(scores.flat, is_root=True)
    visits, totals = flow.from_node(
        root_space, jnp.int32(0), flow.no_visits, start, start, first, plan.root.arcs
    )
    totals = jax.tree.map(itemgetter(None), totals)
    if scores.problem.horizon == 1:
        return totals
    later = scores.problem.scan(flow.one_step, visits, (plan.nodes, plan.block_policy), first=1)
    return jax.tree.map(lambda *each: jnp.concatenate(each), totals, later)


class _Flow:
    """*Visits* are the probabilities of each node and state, in the order of `value_rows`."""

    def __init__(self, scores: Scores, terms: Sequence[Scores], width: int) -> None:
        self.flat, self.actions = scores.flat, scores.problem.actions
        self.terms, self.width = terms, width
        self._at_nodes = width * scores.flat.sizes.block_size
        self.no_visits = jnp.zeros(self._at_nodes + scores.flat.sizes.states)

    def one_step(
        self, visits: Array, t: Scalar, step: tuple[Nodes | None, BlockPolicy | None]
    ) -> tuple[Array, Totals]:
        (nodes, policy), after, parts = step, self.no_visits, []
        if policy is not None:
            reached, totals = self._by_block_policy(t, visits[self._at_nodes :], policy)
            after, parts = after.at[self._at_nodes :].add(reached), [totals]
        if nodes is not None:
            space = BeliefSpace(self.flat, is_root=False)

            def leave(so_far: Array, node: tuple[Nodes, Array]) -> tuple[Array, Totals]:
                (belief, block, decisions), weights = node
                own = SparseBelief(self.flat.block_states(block)[0], weights)
                policy, arcs = decisions.policy, decisions.arcs
                return self.from_node(space, t, so_far, belief, own, policy, arcs)

            by_node = visits[: self._at_nodes].reshape(self.width, -1)
            after, totals = lax.scan(leave, after, (nodes, by_node))
            parts.append(jax.tree.map(partial(jnp.sum, axis=0), totals))
        return after, jax.tree.map(lambda *each: sum(each), *parts)

    def from_node(
        self,
        space: BeliefSpace,
        t: Scalar,
        so_far: Array,
        belief: SparseBelief,
        visits: SparseBelief,
        policy: Float[Array, " actions"],
        arcs: Arc,
    ) -> tuple[Array, Totals]:
        """Add one node's visits to those of the next step `so_far`, and say what they earn."""

        def by(action: Scalar, chance: Scalar, arc: Arc) -> PyTree:
            taken = visits._replace(weights=chance * visits.weights)
            predicted, linear = self._act(t, taken, action)
            table = as_sparse(space.emissions(predicted.states, action, arc.picked))
            links, probs = pick(arc.links, table.indices), table.probs
            if arc.picked is not None:
                links = jnp.vstack([links, jnp.full(links.shape[1], BLOCK_POLICY)])
                probs = jnp.vstack([probs, left_over(table)])
            rows = value_rows(self.flat, self.width, links, predicted.states)
            after = self.flat.predict(belief, action)
            gains = [term.information(space, t, belief, action, after) for term in self.terms]
            return rows, probs * predicted.weights, linear, jnp.array(gains, float)

        rows, shares, linear, gains = jax.vmap(by)(self.actions, policy, arcs)
        taken = visits.weights.sum() * policy
        totals = Totals(taken, linear.sum(0), logs.expect(taken[:, None], gains, 0))
        return so_far.at[rows].add(shares, mode="clip"), totals

    def _by_block_policy(
        self, t: Scalar, visits: Float[Array, " states"], policy: BlockPolicy
    ) -> tuple[Array, Totals]:
        taken = policy.probs_in(self.flat.block_of, len(self.actions)) * visits[:, None]
        predicted, linear = jax.vmap(partial(self._act, t))(
            SparseBelief(None, taken.T), self.actions
        )

        def information(term: Scores) -> Array | int:
            is_counted = self.flat.sizes.is_seen and term.has_information
            return logs.expect(taken, information_by_state(term, t)) if is_counted else 0

        gains = jnp.array(list(map(information, self.terms)), float)
        return predicted.weights.sum(0), Totals(taken.sum(0), linear.sum(0), gains)

    def _act(
        self, t: Scalar, visits: SparseBelief, action: Scalar
    ) -> tuple[SparseBelief, Float[Array, " terms"]]:
        """The visits after an action, and each term's linear score."""
        predicted = self.flat.predict(visits, action)

        def score(term: Scores) -> Scalar:
            linear = LinearScores(term, t)
            worth = logs.expect(visits.weights, linear.on_departure(visits.states, action), 1)
            worth += logs.expect(predicted.weights, linear.on_arrival(predicted.states), 1)
            return term.efe_score(worth)

        return predicted, jnp.array(list(map(score, self.terms)), float)
