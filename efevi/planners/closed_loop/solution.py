"""The answers that a plan with branches gives."""

from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Scalar

from efevi.planners import gradients, lattice
from efevi.planners.closed_loop.backup import Decisions
from efevi.planners.closed_loop.beliefs import FlatModel, SparseBelief
from efevi.planners.closed_loop.contingent import Choices, ContingentArrays
from efevi.planners.closed_loop.expectations import Totals, expected_totals
from efevi.planners.closed_loop.rounds import Controller, Nodes
from efevi.planners.closed_loop.scores import Objective, Scores
from efevi.planners.closed_loop.simulation import simulated_information
from efevi.planners.closed_loop.state_policies import BlockPolicy
from efevi.planners.closed_loop.successors import BLOCK_POLICY
from efevi.planners.problem import Problem
from efevi.planners.solution import Solution
from efevi.probability import joint, logs
from efevi.probability.tables import as_sparse, pick
from efevi.pytree import PyTree, anywhere_in_batch, zeros_if


class Found(NamedTuple):
    controller: Controller
    can_meet_goal: Scalar


def scores_of(problem: Problem) -> Scores:
    planner: PyTree = problem.options.planner
    objective = Objective(planner.backup == "softmax", planner.goal_first)
    return Scores(problem, FlatModel(problem), objective)


def first_belief(scores: Scores) -> SparseBelief:
    tables = scores.flat.tables
    probs = joint.marginal(scores.problem.belief, tables.axes).values.reshape(-1)
    return SparseBelief(None, probs if tables.states is None else pick(probs, tables.states))


class Branching(Solution):
    """A contingent plan, answering the questions that are asked of every plan."""

    messages: Found

    @cached_property
    def _scores(self) -> Scores:
        return scores_of(self.problem)

    @property
    def _plan(self) -> Controller:
        return self.messages.controller

    def first_messages(self, gamma: Array, log_priors: Array) -> tuple[Array, Array]:
        values = self._scores.eligible(self._plan.root.worth)
        if not self._scores.objective.soft:
            values -= logs.finite(self.problem.prior_scores[0])
        messages = logs.scale(gamma, values) + log_priors[0]
        return jnp.where(self.messages.can_meet_goal, messages, -jnp.inf), jnp.zeros(())

    def first_merits(self) -> Array:
        return self._scores.merits(jnp.int32(0), self._plan.root.worth)

    def sequence(self, first: Array) -> tuple[Array, Array]:
        """The actions taken if the most probable outcome always follows, and the plan's score."""
        return self._likeliest_actions(first), self._earned(first)

    def summary_sequence(self, first: Array) -> tuple[Array, Array | None]:
        """An agent seldom reads the score, so one that may need a simulation waits until then."""
        return self._likeliest_actions(first), None if self._may_need_simulation else self._earned(
            first
        )

    def _likeliest_actions(self, first: Scalar) -> Int[Array, " steps"]:
        plan, scores = self._plan, self._scores
        if self.problem.horizon == 1:
            return first[None]

        def follow(carry: PyTree, step: tuple[Nodes | None, BlockPolicy | None]) -> PyTree:
            (node, state), (nodes, policy), choices = carry, step, []
            if policy is not None:
                action = pick(policy.actions, pick(scores.flat.block_of, state))
                moves = jax.tree.map(lambda part: part[:, state, action], scores.flat.tables.moves)
                choices.append(
                    (action, node, pick(moves.indices, lattice.best_column(moves.probs)))
                )
            if nodes is not None:
                own = jax.tree.map(lambda part: pick(part, node), nodes.decisions)
                action = lattice.best_column(own.policy)
                choices.append(
                    (action, pick(own.likely_node, action), pick(own.likely_state, action))
                )
            action, *after = jax.tree.map(
                lambda *each: jnp.where(node == BLOCK_POLICY, each[0], each[-1]), *choices
            )
            return after, action

        start = [pick(plan.root.likely_node, first), pick(plan.root.likely_state, first)]
        steps = (plan.nodes, plan.block_policy)
        return jnp.concatenate([first[None], lax.scan(follow, start, steps)[1]])

    @property
    def _may_need_simulation(self) -> bool:
        plan = self._plan
        return self._scores.has_information and bool(plan.nodes and plan.block_policy)

    def _simulated(self, terms: list[Scores], first: Scalar) -> Float[Array, "steps terms"]:
        """Zeros if the plan is exact."""
        scores, plan = self._scores, self._plan
        return zeros_if(
            ~anywhere_in_batch(~plan.exact),
            lambda: simulated_information(scores, terms, first_belief(scores), plan, first),
        )

    def _earned(self, first: Scalar) -> Scalar:
        """Past the width, the planner's own value of information is only a lower bound."""
        scores, worth = self._scores, pick(self._plan.root.worth, first, 1)
        planned = scores.efe_score(worth)
        if not self._may_need_simulation:
            return planned
        simulated = scores.efe_score(worth, "linear") + self._simulated([scores], first).sum()
        return jnp.where(self._plan.exact | (planned == -jnp.inf), planned, simulated)

    def mean_efe(self) -> Scalar:
        earned = jax.vmap(self._earned)(self.problem.actions)
        return -logs.expect(logs.softmax(self.posterior()[0]), earned)

    def _totals(self, terms: list[Scores], first: Float[Array, " actions"]) -> Totals:
        scores = self._scores
        return expected_totals(scores, terms, first_belief(scores), self._plan, first)

    def action_marginals(self) -> Array:
        return self._for_details._totals([], logs.softmax(self.posterior()[0])).actions

    def term_scores(self, policy: Int[Array, " steps"]) -> dict[str, Array]:
        """In expectation under the plan that starts with the policy's first action."""
        own, first = self._for_details, policy[0]
        scores, terms = own._scores, own.problem.schedule.terms
        each = [Scores(own.problem, scores.flat, scores.objective, [term]) for term in terms]
        _, linear, information = own._totals(each, jax.nn.one_hot(first, own.problem.num_actions))
        if own._may_need_simulation:
            information = jnp.where(own._plan.exact, information, own._simulated(each, first))
        return dict(zip((term.node.name for term in terms), (linear + information).T, strict=True))

    @cached_property
    def _for_details(self) -> "Branching":
        """Details are read at the beliefs of the nodes, which have no derivatives."""
        if self._plan.nodes is None or not (
            self._scores.has_information or self._scores.objective.soft
        ):
            return self
        problem = gradients.refused(self.problem, self.problem.schedule.transitions, _NO_GRADIENT)
        return Branching(problem, self.messages)

    def contingent(self) -> ContingentArrays:
        scores, flat, (root, nodes, policy, *_) = self._scores, self._scores.flat, self._plan

        def choice_of(own: Decisions, action: Scalar) -> Choices:
            links, picked = jax.tree.map(lambda part: pick(part, action), own.arcs)
            return Choices(action, -scores.efe_score(pick(own.worth, action, 1)), links, picked)

        first, later = scores.best_action(jnp.int32(0), root.worth), None
        if nodes is not None:
            actions = lattice.best_column(nodes.decisions.policy)
            later = jax.vmap(jax.vmap(choice_of))(nodes.decisions, actions)
        states = flat.tables.states
        return ContingentArrays(
            steps=jnp.asarray(self.problem.steps_left),
            start=first_belief(scores).weights,
            root=choice_of(root, first)._replace(efe=-self._earned(first)),
            choices=later,
            beliefs=nodes and nodes.beliefs,
            node_blocks=nodes and nodes.blocks,
            block_actions=policy and policy.actions,
            state_efe=policy and -jax.vmap(scores.efe_score)(policy.alpha_vector),
            moves=flat.tables.moves,
            emissions=as_sparse(flat.emissions),
            block_of=flat.block_of,
            branch_of=flat.branch_of,
            states=jnp.arange(flat.sizes.states) if states is None else states,
            outcomes=flat.joint_outcomes,
        )


_NO_GRADIENT = (
    "With information terms or the softmax backup, the terms and action marginals of ClosedLoop "
    "have no gradient in A, B or the belief. Differentiate efe or action_probs."
)
