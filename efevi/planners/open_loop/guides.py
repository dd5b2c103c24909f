"""Backward messages on states, which guess what a belief is worth before any lattice exists.

No one guess is safe. If each state stayed known, a distant reward could be collected in full, but
a fixed sequence arrives spread out and may do better with a nearer one. So there are three, from
the most hopeful to the most cautious, and each gets a share of the width.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Scalar

from efevi.graph import edges
from efevi.graph.joint_tables import JointTables
from efevi.graph.nodes import Goal
from efevi.graph.schedule import Term
from efevi.planners import lattice
from efevi.planners.open_loop.beliefs import BELIEF, Beliefs
from efevi.planners.open_loop.columns import Columns, Matrix
from efevi.planners.problem import Problem
from efevi.probability import joint, logs
from efevi.probability.joint import Block
from efevi.probability.tables import column_probs, pick
from efevi.pytree import PyTree

SOFTEST_GAMMA = 1e-2
"""Values are divided by γ to put them in units of −G, so they are taken at no lower γ than this."""
MAX_STATES, MAX_FACTORISED_STATES = 2**16, 2**11
"""Past this many joint states of several factors there is no guide. The second limit is for
coupled factors that are predicted from marginals, whose joint nothing else computes."""
MAX_MOVES = 2**27
"""Nor is there one if their joint moves would have more entries than this."""
MAX_PLAN_STATES, MAX_PLAN_ENTRIES = 512, 2**26
"""The limits on the states, and on steps × states², for `Guides.blind_value`."""
HURRY = 1e-3
"""The search discounts the last step by this much, so that it keeps the soonest of equal plans."""
PENALTY = 1e3
"""Stands for a −inf where a guide cannot be sure of it."""
GOAL_REWARD = 5.0
"""What meeting the goal is worth to a guide that cannot take the log of its probability."""
LEAST_CHANCE = 1e-20
PERSISTENCE = 2.0
"""For about how many steps a belief is taken to go on earning the information that it does now."""


def hurried(problem: Problem, t: Array, score: Array, goal_chance: Array | float = 0) -> Array:
    """A step's score, nudged in the direction in which ties are broken."""
    nudge = HURRY / problem.steps_left
    return logs.scale(1 - nudge * t, score) + nudge * goal_chance


class _StateValues(NamedTuple):
    """About the steps that follow a state, if every later state were known. Shape (states,)."""

    value: Array
    """The soft value in units of −G, without the goal's term and without any −inf."""
    random_value: Array
    """The same if actions were drawn from their prior."""
    goal_chance: Array
    doomed: Array
    """1 where every way on risks something forbidden, and else 0."""


class _Rewards(NamedTuple):
    """The terms of one step, apart from the goal's, on (states, actions) and on states reached."""

    on_action: Array
    on_state: Array
    goal: Array
    """The probability that each state meets the goal if this is the last step, and else 1."""


def numbers_per_step(beliefs: Beliefs) -> int:
    """Roughly, the floats that the guides store for each step."""
    size = _count_states(beliefs)
    return size * (6 + beliefs.problem.num_actions + size * _has_plans(beliefs.problem, size))


def _count_states(beliefs: Beliefs) -> int:
    """How many states the guides have a value for. 0 if there are too many to have any."""
    schedule = beliefs.schedule
    limit = MAX_STATES if _predicts_exactly(beliefs) else MAX_FACTORISED_STATES
    size = schedule.num_states(schedule.chain)
    branches = [len(column_probs(schedule.transitions[edge].table)) for edge in schedule.chain]
    # The product of several dense tables is far larger than any of them.
    fits = len(branches) == 1 or size * math.prod(branches) * schedule.num_actions <= MAX_MOVES
    return size if schedule.chain and fits and size <= max(limit, beliefs.size) else 0


def _has_plans(problem: Problem, size: int) -> bool:
    return size <= MAX_PLAN_STATES and problem.horizon * size**2 <= MAX_PLAN_ENTRIES


def _predicts_exactly(beliefs: Beliefs) -> bool:
    """Whether factors whose dynamics are linked share a block."""
    return joint.within_groups(beliefs.schedule.links, [*beliefs.moving, *beliefs.still])


class Guides:
    """Guesses, in units of −G, at the steps that follow step `t` for beliefs that it reaches."""

    def __init__(self, columns: Columns) -> None:
        self.columns, self.problem = columns, columns.problem
        self.gamma = jnp.maximum(self.problem.gamma, SOFTEST_GAMMA)
        self.axes, size = self.problem.schedule.chain, _count_states(columns.beliefs)
        self.values: _StateValues | None = None
        self.alpha_vectors: Array | None = None
        if size:
            rewards = self._rewards()
            self.values = self._sweep_values(rewards)
            if _has_plans(self.problem, size):
                self.alpha_vectors = self._sweep_plans(rewards)

    def is_doomed(self, beliefs: Matrix, t: Scalar) -> Bool[Array, " beliefs"]:
        """Whether it is certain that no allowed sequence goes on from each belief."""
        if self.values is None or not self.problem.options.hints.has_bans:
            return jnp.zeros(beliefs.shape[1], bool)
        values = jax.tree.map(lambda part: pick(part, t), self.values)
        risk, hope = self._means(jnp.stack([values.doomed, values.goal_chance > 0]), beliefs, t)
        return (risk > 0) | ((hope == 0) & _predicts_exactly(self.columns.beliefs))

    def mdp_value(self, beliefs: Matrix, t: Scalar) -> tuple[Array, Array]:
        """The value if every state were known from now on, and how much of it doubt may cost.

        The cost is Σ b (1 − b) (value − random value): it supposes that the actions suit a state
        as often as that state is probable, and are as good as random otherwise.
        """
        if self.values is None:
            return jnp.zeros(beliefs.shape[1]), jnp.zeros(beliefs.shape[1])
        values = jax.tree.map(lambda part: pick(part, t), self.values)
        gain = jnp.maximum(values.value - values.random_value, 0) * (1 - values.doomed)
        vectors = jnp.stack([values.value, values.goal_chance, gain])
        value, goal_chance, mean_gain = self._means(vectors, beliefs, t)
        goal_term = self.problem.goal_weight * jnp.log(goal_chance + LEAST_CHANCE)
        return value + goal_term, mean_gain - self._means(gain[None], beliefs, t, power=2)[0]

    def blind_value(self, beliefs: Matrix, t: Scalar) -> Float[Array, " beliefs"]:
        """What the fixed sequence that suits a belief's most probable state earns from it."""
        if self.alpha_vectors is None:
            return jnp.zeros(beliefs.shape[1])
        blocks = self._blocks(beliefs, t)
        probs = joint.marginal(blocks, [*self.axes, BELIEF]).values.reshape(-1, beliefs.shape[1])
        vectors = pick(pick(self.alpha_vectors, t), lattice.best_column(probs, 0), 1)
        return logs.add_rows(probs * vectors)

    def information_value(self, beliefs: Matrix, t: Scalar) -> Float[Array, " beliefs"]:
        """A guess at the later epistemic terms, which are 0 for any guide that knows the state."""
        problem = self.problem
        terms = tuple(x for x in problem.schedule.terms if x.node.epistemic and not x.departs)
        unread_parents = beliefs[:, : beliefs.shape[1] // problem.num_actions]
        now = self.columns.score(problem.with_schedule(terms=terms), unread_parents, beliefs, t)
        steps = PERSISTENCE * -jnp.expm1((t + 1 - problem.steps_left) / PERSISTENCE)
        return steps * logs.finite(problem.discounted(t, now)).reshape(-1)

    def _blocks(self, beliefs: Matrix, t: Scalar) -> list[Block]:
        """The blocks on the guides' edges. Each has a last axis, of length 1 in the context."""
        reached = self.columns.context[len(self.columns.beliefs.still) :]
        still = [Block(block.axes, pick(block.values, t)[..., None]) for block in reached]
        blocks = []
        for block in self.columns.layer(beliefs) + still:
            if axes := [edge for edge in block.axes if edge in self.axes]:
                batched = Block((*block.axes, BELIEF), block.values)
                blocks.append(joint.marginal([batched], [*axes, BELIEF]))
        return blocks

    def _means(self, vectors: Array, beliefs: Array, t: Array, power: int = 1) -> Array:
        """Σ vector × belief^power, shape (vectors, beliefs), without forming any joint belief."""
        number = {axis: place for place, axis in enumerate(("vector", *self.axes, BELIEF))}
        shape = [self.problem.schedule.sizes[edge] for edge in self.axes]
        operands = [vectors.reshape(-1, *shape), list(range(1 + len(shape)))]
        for block in self._blocks(beliefs, t):
            operands += [block.values**power, [number[axis] for axis in block.axes]]
        return jnp.einsum(*operands, [0, number[BELIEF]], precision="highest")

    def _rewards(self) -> _Rewards:
        """Every step's terms, averaged over the context."""
        problem, schedule = self.problem, self.problem.schedule
        tables = JointTables(schedule, self.axes)
        context = problem.timeline(problem.groups(schedule.context))
        correlated = set(joint.union(self.columns.beliefs.moving)) - set(self.axes)

        def is_sure(term: Term) -> bool:
            """Whether a −inf at a state holds for every belief that has that state possible."""
            read = {edges.state(edges.name(edge)) for edge in term.roots}
            return term.node.fixed and not read & correlated

        terms = [term for term in schedule.terms if not isinstance(term.node, Goal)]
        sure, unsure = (
            problem.state_scores(tables, chosen, context, problem.times)
            for chosen in (list(filter(is_sure, terms)), [t for t in terms if not is_sure(t)])
        )
        on_action, on_state = (
            jax.vmap(lambda t, x: hurried(problem, t, x))(
                problem.times, first + jnp.where(second > -jnp.inf, second, -PENALTY)
            )
            for first, second in zip(sure[:2], unsure[:2], strict=True)
        )
        chances = problem.goal_chances(tables, context, problem.times)
        counts = (problem.times == problem.steps_left - 1) & bool(problem.goals)
        return _Rewards(on_action, on_state, jnp.where(counts[:, None], chances, 1))

    def _before_moves(
        self, vectors: Float[Array, "states vectors"]
    ) -> Float[Array, "actions states vectors"]:
        """The mean of each vector over the states that each action leads to.

        This is the transpose of prediction, so it too goes through one factor's table at a time.
        """
        actions, shape = (
            self.problem.num_actions,
            [self.problem.schedule.sizes[e] for e in self.axes],
        )
        block = Block(self.axes, vectors.reshape(*shape, -1))
        slopes = block.replace(values=jnp.repeat(block.values[..., None, :], actions, -2))
        (pulled,) = self.columns.beliefs.pull_back(slopes, [block], [])
        return pulled.values.reshape(actions, *vectors.shape)

    def _sweep_values(self, rewards: _Rewards) -> _StateValues:
        """Soft value iteration. The goal's term is the log of a mean, so it travels apart."""
        problem = self.problem

        def one_step(ahead: _StateValues, t: Array, reward: _Rewards) -> PyTree:
            reached = (
                ahead.value + logs.finite(reward.on_state),
                ahead.random_value + logs.finite(reward.on_state),
                ahead.goal_chance * reward.goal,
                jnp.maximum(ahead.doomed, reward.on_state == -jnp.inf),
            )
            pulled = self._before_moves(jnp.stack(reached, 1))
            value, random_value, chance, risk = jnp.moveaxis(pulled, 2, 0)
            on_action, log_prior = reward.on_action.T, pick(problem.log_priors, t)[:, None]
            allowed = (risk == 0) & (on_action + log_prior > -jnp.inf)
            # A state that can still meet the goal takes only actions that keep that open.
            hopeful = allowed & (chance > 0)
            taken = jnp.where(hopeful.any(0), hopeful, allowed)
            goal_term = problem.goal_weight * jnp.log(chance + LEAST_CHANCE)
            gains = self.gamma * (logs.finite(on_action) + value + goal_term) + log_prior
            gains = jnp.where(taken, gains, -jnp.inf)
            chance = jnp.sum(logs.softmax(gains, 0) * chance, 0)
            chance = jnp.where(hopeful.any(0), jnp.maximum(chance, LEAST_CHANCE), 0)
            value = logs.logsumexp(gains, 0) / self.gamma
            value -= problem.goal_weight * jnp.log(chance + LEAST_CHANCE)
            random_value = jnp.sum(jnp.exp(log_prior) * (logs.finite(on_action) + random_value), 0)
            shift, doomed = logs.peak(value), 1.0 - allowed.any(0)
            value, random_value = logs.finite(value - shift), random_value - shift
            return _StateValues(value, random_value, chance, doomed), ahead

        zeros = jnp.zeros_like(rewards.on_state[0])
        last = _StateValues(zeros, zeros, zeros + 1, zeros)
        return problem.scan(one_step, last, rewards, reverse=True)

    def _sweep_plans(self, rewards: _Rewards) -> Float[Array, "steps states states"]:
        """An alpha vector for each state.

        Entry (x, k) is what a fixed sequence, chosen for the state k, earns from the state x. It
        is a point-based backup at each certain belief, in which the goal counts as a reward.
        """
        problem, size = self.problem, rewards.on_state.shape[1]

        def one_step(ahead: Array, t: Array, reward: _Rewards) -> tuple[Array, Array]:
            prior = pick(problem.prior_scores, t)
            on_state = reward.on_state + problem.goal_weight * GOAL_REWARD * reward.goal
            vectors = self._before_moves(ahead + jnp.maximum(on_state, -PENALTY)[:, None])
            vectors += jnp.maximum(reward.on_action + prior, -PENALTY).T[..., None]
            action = jnp.argmax(vectors.max(2), 0)
            own = vectors[action, jnp.arange(size)]
            later = lattice.best_column(own - own.max(1, keepdims=True))
            chosen = vectors[action, :, later].T
            return chosen - chosen.max(), ahead

        return problem.scan(one_step, jnp.zeros((size, size)), rewards, reverse=True)
