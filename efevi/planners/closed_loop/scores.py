"""What one step adds to a closed-loop plan's worth.

A plan is worth several numbers, its *channels*, each of which adds up along the plan:

- ``value``: what it maximises, which is −G less the action prior's costs;
- the entries of its merit that break ties (see `ties`);
- ``goal``: its chance of meeting the goal, if that comes before its value;
- ``score``: −G, if there are costs to leave out;
- ``linear``: the part of −G that is linear in the belief, if there is another part.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, Scalar

from efevi.graph import edges, scoring
from efevi.graph.joint_tables import StateScores
from efevi.graph.nodes import Exploration, Goal, Step
from efevi.graph.schedule import Term
from efevi.planners.closed_loop.beliefs import BeliefSpace, FlatModel, SparseBelief, States, at
from efevi.planners.problem import Problem
from efevi.probability import logs
from efevi.probability.tables import pick

NO_CHANCE = -200.0
"""Stands for the log of a goal's chance of 0, which is still better than a forbidden plan."""


class Objective(NamedTuple):
    """The settings of `ClosedLoop` that say what a plan is worth."""

    soft: bool
    goal_first: bool


def is_linear(term: Term) -> bool:
    """Whether a term can be split by state. Ambiguity could, but goes with Exploration."""
    return term.node.fixed and not (term.node.epistemic or term.node.sum_product)


class Channels:
    """Builds and reads arrays whose axis 0 runs over the channels."""

    def __init__(self, problem: Problem, objective: Objective) -> None:
        self.order = order = problem.order
        wanted = {
            "value": True,
            "goal steps": order.prefers_soonest and order.has_goal,
            "earliness": order.prefers_soonest,
            "goal": objective.goal_first and order.has_goal,
            "score": problem.schedule.log_action_prior is not None and not objective.soft,
            "linear": not all(map(is_linear, problem.schedule.terms)),
        }
        self.names = [name for name in wanted if wanted[name]]
        self._merit_entries = sum(list(wanted.values())[:3])

    def stack(self, parts: Mapping[str, ArrayLike]) -> Array:
        """Channels that are not named are 0, and names that are not in use are left out."""
        zeros = jnp.zeros(jnp.broadcast_shapes(*map(jnp.shape, parts.values())))
        return jnp.stack([zeros + parts.get(name, 0) for name in self.names])

    def get(self, worth: Array, name: str) -> Array:
        return worth[self.names.index(name)]

    def of_information(self, score: Array) -> Array:
        """The channels of a score that is not linear in the belief."""
        return self.stack({"value": score, "score": score})

    def merits(self, worth: Array) -> Array:
        """What plans are compared by."""
        merits = lax.stop_gradient(worth[: self._merit_entries])
        if "goal" not in self.names:
            return merits
        chance = jnp.maximum(logs.log(lax.stop_gradient(self.get(worth, "goal"))), NO_CHANCE)
        return jnp.concatenate([jnp.where(merits[0] > -jnp.inf, chance, -jnp.inf)[None], merits])

    def delayed(self, worth: Array) -> Array:
        """The worth of the same plan if it began one step later."""
        return worth + self.stack({"earliness": -logs.finite(lax.stop_gradient(worth[0]))})


class Scores:
    """Some of a problem's terms, by default all of them."""

    def __init__(
        self,
        problem: Problem,
        flat: FlatModel,
        objective: Objective,
        terms: Sequence[Term] | None = None,
    ) -> None:
        self.problem, self.flat, self.objective = problem, flat, objective
        self.channels = Channels(problem, objective)
        terms = problem.schedule.terms if terms is None else terms
        goals = [term for term in terms if isinstance(term.node, Goal) and is_linear(term)]
        self.goal_chances = self._tabulated(goals).on_state if goals else None
        linear = [term for term in terms if is_linear(term) and term not in goals]
        self.constant = self._tabulated([term for term in linear if term.node.is_constant])
        self.varying = [term for term in linear if not term.node.is_constant]

        others = [term for term in terms if not is_linear(term)]
        self.has_information = bool(others)
        self._exploration = [term for term in others if _predicted_modalities(problem, term)]
        self._epistemic_weight = jnp.array([0.0, *(t.node.weight for t in self._exploration)]).max()
        tabular = [
            t for t in others if t.node.fixed and t.node.is_constant and not t.node.sum_product
        ]
        self._ambiguity = self._tabulated(tabular) if tabular else None
        self._general = [term for term in others if term not in (*self._exploration, *tabular)]

    def _tabulated(self, terms: Sequence[Term]) -> StateScores:
        last = Step(jnp.asarray(self.problem.time), jnp.array(True), self.problem.model)
        return self.flat.tables.scores(terms, [], last)

    def entropy_weight(self, t: Array) -> Scalar:
        """What one nat that is learned at step `t` adds, at most."""
        return self.problem.discounted(t, self._epistemic_weight) * (t < self.problem.steps_left)

    def efe_score(self, worth: Array, name: str | None = None) -> Array:
        """−G from a plan's channels, or from the one that is named and the goal."""
        channels = self.channels
        score = channels.get(worth, name or ("score" if "score" in channels.names else "value"))
        if "goal" in channels.names:
            score += self.problem.goal_weight * channels.get(worth, "goal")
        return score

    def policy(self, t: Array, worth: Float[Array, "channels *nodes actions"]) -> Array:
        """The best action as a one-hot vector, or with the softmax backup its probabilities."""
        problem = self.problem
        if not self.objective.soft:
            return jax.nn.one_hot(self.best_action(t, worth), problem.num_actions)
        log_weights = logs.scale(problem.gamma, self.eligible(worth)) + pick(problem.log_priors, t)
        policy = logs.softmax(log_weights, -1)
        # With every action forbidden, any one of them carries the −inf back.
        return policy.at[..., 0].add(policy.sum(-1) == 0)

    def merits(self, t: Array, worth: Array) -> Array:
        """The softmax backup leaves the prior out of its values, but not out of its choices."""
        if self.objective.soft:
            worth = worth.at[0].add(pick(self.problem.prior_scores, t))
        return self.channels.merits(worth)

    def best_action(self, t: Array, worth: Array) -> Int[Array, "*nodes"]:
        return self.problem.order.first_best(self.merits(t, worth))

    def eligible(self, worth: Array) -> Array:
        """The value of each action, or −inf if the goal comes first and it lowers that chance."""
        if "goal" not in self.channels.names:
            return worth[0]
        return jnp.where(logs.near_largest(self.channels.merits(worth)[0])[1], worth[0], -jnp.inf)

    def information(
        self,
        space: BeliefSpace,
        t: Array,
        belief: SparseBelief,
        action: Scalar,
        predicted: SparseBelief,
    ) -> Scalar:
        """The discounted score of the terms that are not linear in the belief."""
        problem, score = self.problem, jnp.zeros(())
        if self._ambiguity is not None:
            on_action = _of_action(self._ambiguity.on_action, belief.states, action)
            score += logs.expect(belief.weights, on_action)
            score += logs.expect(predicted.weights, at(self._ambiguity.on_state, predicted.states))
        if self._exploration:
            score += self._outcome_entropy(space, t, predicted, action)
        if self._general:
            before, after = map(self.flat.as_block, (belief, predicted))
            blocks = [*scoring.as_previous([before]), after]
            local = scoring.LocalBelief(blocks, {edges.ACTION: action}, problem.schedule.sizes)
            score += scoring.score(self._general, local, problem.step(t))
        return problem.discounted(t, score)

    def _outcome_entropy(
        self, space: BeliefSpace, t: Array, predicted: SparseBelief, action: Scalar
    ) -> Scalar:
        """Σ_m weight_m H[y_m | y_<m], on the branches and not on all joint outcomes."""
        chances, step = space.branches(predicted, action).chances, self.problem.step(t)
        sizes = [table.table.shape[0] for table in self.problem.schedule.observations]
        if self.problem.has_one_epistemic_weight and len(self._exploration) == len(sizes):
            return scoring.node_score(self._exploration[0].node, chances, step)

        outcomes = space.joint_outcomes(predicted.states, action)
        order = jnp.argsort(outcomes)
        outcomes, chances = pick(outcomes, order), pick(chances, order)

        def entropy(term: Term, modalities: int) -> Scalar:
            leading = outcomes // np.int32(math.prod(sizes[modalities:]))
            classes = jnp.cumsum(jnp.diff(leading, prepend=leading[:1]) != 0)
            return scoring.node_score(
                term.node, jnp.zeros_like(chances).at[classes].add(chances), step
            )

        counts = [_predicted_modalities(self.problem, term) for term in self._exploration]
        pairs = zip(self._exploration, counts, strict=True)
        return sum((entropy(term, m) - entropy(term, m - 1) for term, m in pairs), jnp.zeros(()))


def _predicted_modalities(problem: Problem, term: Term) -> int:
    """m if a term is the entropy of the mth modality given those before it, and else 0."""
    outcomes, reads = [table.output for table in problem.schedule.observations], term.node.reads
    is_conditional = [*reads[1:], *reads[:1]] == outcomes[: len(reads)]
    return len(reads) * (type(term.node) is Exploration and is_conditional)


class LinearScores:
    """The channels of the linear terms at one step."""

    def __init__(self, scores: Scores, t: Array) -> None:
        self._scores, self._t, self._tables = scores, t, scores.constant
        if scores.varying:
            step = scores.problem.step(t)
            self._tables = self._tables.plus(scores.flat.tables.scores(scores.varying, [], step))

    def on_arrival(self, states: States) -> Float[Array, "channels entries"]:
        scores, problem = self._scores, self._scores.problem
        linear, parts = at(self._tables.on_state, states), {}
        if scores.goal_chances is not None:
            chances = at(scores.goal_chances, states)
            at_end = jnp.where(problem.step(self._t).is_last, chances, 0)
            parts = {
                "goal steps": lax.stop_gradient(jnp.where(problem.is_over(self._t), 0, chances)),
                "goal": at_end,
            }
            linear += 0 if "goal" in scores.channels.names else at_end
        linear = problem.discounted(self._t, linear)
        return scores.channels.stack({**parts, "value": linear, "score": linear, "linear": linear})

    def on_departure(self, states: States, action: Scalar) -> Float[Array, " channels #entries"]:
        scores, problem = self._scores, self._scores.problem
        linear = problem.discounted(self._t, _of_action(self._tables.on_action, states, action))
        cost = pick(pick(problem.prior_scores, self._t), action)
        ban = jnp.where(cost > -jnp.inf, 0.0, -jnp.inf)
        value = linear + (ban if scores.objective.soft else cost)
        return scores.channels.stack({"value": value, "score": linear + ban, "linear": linear})


def _of_action(table: Float[Array, "#states #actions"], states: States, action: Scalar) -> Array:
    if states is None or len(table) == 1:
        return pick(table, action, 1)
    return table[states, jnp.minimum(action, table.shape[1] - 1)]
