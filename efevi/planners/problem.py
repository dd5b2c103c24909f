"""One planning question: as it enters compiled code, and as a planner is given it."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, Scalar

from efevi.errors import check_memory
from efevi.graph import edges, scoring
from efevi.graph.joint_tables import JointTables, StateScores
from efevi.graph.nodes import Goal, Node, Potential, Step
from efevi.graph.schedule import Schedule, Term, compile_schedule
from efevi.model.model import Model
from efevi.planners import underflow, weights
from efevi.planners.blocks.record import Blocks
from efevi.planners.hints import Hints
from efevi.planners.reach import Reach, cut_block, cut_model
from efevi.planners.ties import PlanOrder, Ties
from efevi.probability import joint, logs
from efevi.probability.joint import Axes, Block
from efevi.pytree import PyTree, Result, anywhere_in_batch, float_dtype, zeros_if
from efevi.wiring import Form, factor_graph

if TYPE_CHECKING:
    import networkx as nx

    from efevi.planners.planner import Planner

MOST_STEPS = 2**31 - 1
"""What an int32 can count. A longer horizon is refused for its memory."""
SMALLEST_GAMMA = 1e-6
EPISTEMIC_TERMS = ("Exploration", "Ambiguity")


class Options(NamedTuple):
    """The static part of a question. Each distinct value is compiled once."""

    planner: "Planner"
    hints: Hints
    horizon: int
    """The steps that are compiled. `Inputs.steps_left` says how many of them count."""
    without: tuple[str, ...]
    factorised: bool
    ties: Ties
    memory_limit: float
    may_search: bool
    """If False, a planner leaves out any search that only some values need (see `Report`)."""
    decides_later: bool
    """Whether compiled code must find out if `VMP` is exact (see `default`)."""


class Inputs(NamedTuple):
    """The traced part of a question."""

    model: Model
    log_belief: tuple[Block, ...]
    weights: ArrayLike
    steps_left: ArrayLike | None
    time: ArrayLike | None
    nodes: tuple[Node, ...]
    reach: Reach | None
    blocks: Blocks | None
    whole_model: Model | None
    """The model as the user holds it, if there are nodes that may read it."""
    fault: ArrayLike | None
    """As in `Belief`."""
    entropies: tuple[Array | None, ...] | None = None
    """Those of the columns of each A, where the host has worked them out."""


@dataclasses.dataclass(frozen=True)
class Problem:
    """A question as it stands while JAX traces it. Scores are in units of −G.

    The *context* is the factors that no action can change. A *timeline* holds their blocks before
    and after every step, with time on axis 0.
    """

    options: Options
    form: Form
    schedule: Schedule
    belief: Sequence[Block]
    gamma: Array
    discount: Array
    steps_left: Array | int
    time: Array | int
    model: Model | None
    """As in `Step`."""
    blocks: Blocks | None
    has_one_epistemic_weight: bool

    @property
    def horizon(self) -> int:
        return self.options.horizon

    @property
    def num_actions(self) -> int:
        return self.schedule.num_actions

    @property
    def actions(self) -> Int[Array, " actions"]:
        return jnp.arange(self.num_actions, dtype=jnp.int32)

    @property
    def times(self) -> Int[Array, " steps"]:
        return jnp.arange(self.horizon, dtype=jnp.int32)

    @property
    def goals(self) -> list[Goal]:
        return [term.node for term in self.schedule.terms if isinstance(term.node, Goal)]

    @property
    def order(self) -> PlanOrder:
        return PlanOrder(self.options.ties == "soonest", bool(self.goals), self.steps_left)

    def with_schedule(self, **changes: PyTree) -> "Problem":
        return dataclasses.replace(self, schedule=dataclasses.replace(self.schedule, **changes))

    @property
    def reaching_goal(self) -> "Problem":
        """The problem whose score at each step is the probability that the goal is met then."""
        terms = tuple(Term(Potential(goal.chances, reads=goal.reads), ()) for goal in self.goals)
        return dataclasses.replace(self.with_schedule(terms=terms), discount=jnp.ones(()))

    @property
    def goal_weight(self) -> Scalar:
        """The discount of the last step, at which the goal is scored."""
        return self.discount ** (self.steps_left - 1)

    def step(self, t: Array) -> Step:
        return Step(
            self.time + jnp.minimum(t, self.steps_left - 1), t == self.steps_left - 1, self.model
        )

    def is_over(self, t: Array) -> Array | bool:
        """Whether a step lies past the end of the episode. Plainly False if none can."""
        return not isinstance(self.steps_left, int) and t >= self.steps_left

    def scan(
        self,
        one_step: Callable[[PyTree, Array, PyTree], tuple[PyTree, Result]],
        carry: PyTree,
        steps: PyTree = None,
        reverse: bool = False,
        first: int = 0,
    ) -> Result:
        """Stack the results of ``carry, result = one_step(carry, t, steps[t - first])``.

        Steps past the end cost nothing, leave the carry as it is, and give zeros.
        """

        def unless_over(old: PyTree, step: tuple[Array, PyTree]) -> tuple[PyTree, Result]:
            if self.is_over(step[0]) is False:
                return one_step(old, *step)
            skip = ~anywhere_in_batch(step[0] < self.steps_left)
            new, result = zeros_if(skip, one_step, old, *step)
            return jax.tree.map(partial(jnp.where, skip), old, new) if reverse else new, result

        return lax.scan(unless_over, carry, (self.times[first:], steps), reverse=reverse)[1]

    def discounted(self, t: Array, score: Array) -> Array:
        """discount^t × score. Steps past the end of the episode score nothing."""
        return jnp.where(self.is_over(t), 0, logs.scale(lax.pow(self.discount, t), score))

    @property
    def log_priors(self) -> Float[Array, " steps #actions"]:
        """The log prior of each step's action, in one column if it is flat."""
        flat, prior = -math.log(self.num_actions), self.schedule.log_action_prior
        if prior is None:
            return jnp.full((self.horizon, 1), flat)
        return jnp.where(self.times[:, None] < self.steps_left, prior, flat)

    @property
    def prior_scores(self) -> Float[Array, " steps #actions"]:
        """`log_priors` in the units of a score, so that the best sequence is the most probable."""
        if self.schedule.log_action_prior is None:
            return jnp.zeros((self.horizon, 1))
        relative = self.log_priors - logs.peak(self.log_priors, 1)
        return logs.scale(1 / jnp.maximum(self.gamma, SMALLEST_GAMMA), relative)

    def reserve(self, what: str, numbers: float, fix: str) -> None:
        """Refuse, before anything is allocated, a job that needs too many floats."""
        check_memory(what, numbers * self.gamma.dtype.itemsize, fix, self.options.memory_limit)

    @property
    def underflow(self) -> underflow.Guard:
        return underflow.Guard(self.schedule, self.options.hints.has_bans)

    def groups(self, axes: Sequence[str]) -> tuple[Axes, ...]:
        """How to split `axes` into blocks, so as to keep the correlations asked for."""
        if self.options.factorised:
            return tuple((edge,) for edge in axes)
        links = [*self.schedule.links, *(block.axes for block in self.belief)]
        return joint.coupled_groups({edge: self.schedule.sizes[edge] for edge in axes}, links)

    def predict(self, before: Sequence[Block], known: dict[str, Array]) -> list[Block]:
        """Each block one step on, from the marginals of the others where it depends on them."""
        tables, previous = self.schedule.transitions, scoring.as_previous(before)
        return [
            joint.predict([tables[edge].given(known) for edge in block.axes], previous, block.axes)
            for block in before
        ]

    def timeline(
        self, groups: Sequence[Axes], policy: Int[Array, " steps"] | None = None
    ) -> list[Block]:
        """The blocks of `groups` at every step: on their previous edges, then on their own."""

        def one_step(before: list[Block], action: Array | None) -> tuple[list[Block], list[Block]]:
            after = self.predict(before, {} if action is None else {edges.ACTION: action})
            # Renormalising stops rounding from building up.
            after = jax.tree.map(lambda q: self.underflow.keep_possible(logs.normalise(q)), after)
            return after, scoring.as_previous(before) + after

        numbers = 2 * self.horizon * sum(map(self.schedule.num_states, groups))
        self.reserve("The predictions", numbers, "Shorten the horizon, or pass factorised=True.")
        start = [joint.marginal(self.belief, group) for group in groups]
        return lax.scan(one_step, start, policy, length=self.horizon)[1] if start else []

    def state_scores(
        self, tables: JointTables, terms: Sequence[Term], context: list[Block], t: Array
    ) -> StateScores:
        """The discounted scores of some terms at step `t`, or at each if `t` is a vector."""
        if t.ndim:
            return jax.vmap(partial(self.state_scores, tables, terms))(context, t)
        return jax.tree.map(
            partial(self.discounted, t), tables.scores(terms, context, self.step(t))
        )

    def goal_chances(self, tables: JointTables, context: list[Block], t: Array) -> Array:
        """The probability that each joint state meets the goal, as `state_scores` gives it."""
        goal = self.reaching_goal
        return lax.stop_gradient(
            goal.state_scores(tables, goal.schedule.terms, context, t).on_state
        )

    def along(self, policy: Int[Array, " steps"]) -> list[Block]:
        """The timeline of every factor under one sequence of actions."""
        return self.timeline(self.groups(list(self.schedule.transitions)), jnp.maximum(policy, 0))

    def term_scores(self, policy: Int[Array, " steps"]) -> dict[str, Array]:
        """Score one sequence exactly: each node's share of −G at each step, by name."""

        def at(t: Array, blocks: list[Block], action: Array) -> dict[str, Array]:
            local = scoring.LocalBelief(blocks, {edges.ACTION: action}, self.schedule.sizes)
            return {
                term.node.name: self.discounted(t, scoring.score([term], local, self.step(t)))
                for term in self.schedule.terms
            }

        return jax.vmap(at)(self.times, self.along(policy), jnp.maximum(policy, 0))

    def true_score(self, policy: Int[Array, " steps"]) -> Scalar:
        """−G of one sequence."""
        return sum((score.sum() for score in self.term_scores(policy).values()), jnp.zeros(()))


def graph_of(options: Options, inputs: Inputs) -> "nx.DiGraph":
    """The time slice that a question runs."""
    hints, packed = options.hints, jnp.asarray(inputs.weights, float)
    return factor_graph(
        jax.tree.map(_as_float, inputs.model),
        options.planner.form_for(inputs.model),
        epistemic=packed[weights.EPISTEMIC],
        novelty=packed[weights.NOVELTY] if hints.has_novelty else None,
        entropies=inputs.entropies,
        extra=inputs.nodes,
        without=options.without + (() if hints.has_epistemic else EPISTEMIC_TERMS),
    )


def problem_of(options: Options, inputs: Inputs) -> Problem:
    """Cut the model to what is in reach, wire its graph, and put the belief on its edges."""
    model, log_belief, reach = inputs.model, inputs.log_belief, inputs.reach
    if reach is not None:
        model, log_belief = cut_model(model, reach), tuple(cut_block(b, reach) for b in log_belief)
    if inputs.blocks is not None:
        model = inputs.blocks.tightened(model)
    names = [edges.state(factor.name) for factor in model.factors]
    packed, steps_left = jnp.asarray(inputs.weights, float), inputs.steps_left
    return Problem(
        options,
        options.planner.form_for(model),
        compile_schedule(graph_of(options, inputs._replace(model=model))),
        [Block(tuple(names[f] for f in b.axes), jnp.exp(_as_float(b.values))) for b in log_belief],
        gamma=packed[weights.GAMMA],
        discount=packed[weights.DISCOUNT],
        steps_left=options.horizon
        if steps_left is None
        else jnp.clip(steps_left, 1, min(options.horizon, MOST_STEPS)).astype(jnp.int32),
        time=0 if inputs.time is None else jnp.asarray(inputs.time).astype(jnp.int32),
        model=inputs.whole_model,
        blocks=inputs.blocks,
        has_one_epistemic_weight=len(packed[weights.EPISTEMIC]) == 1,
    )


def _as_float(leaf: Array) -> Array:
    return leaf.astype(float_dtype()) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf
