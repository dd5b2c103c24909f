"""Predict and score many beliefs at once."""

import dataclasses
import math
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from efevi.graph import edges, scoring
from efevi.graph.nodes import Novelty
from efevi.graph.schedule import Term
from efevi.planners.problem import Problem
from efevi.probability import joint, logs
from efevi.probability.joint import Axes, Block
from efevi.probability.tables import Sparse, column_probs, map_probs, pick

Layer = list[Block]
"""Beliefs run along the last axis of each block, where vector units can use them."""
BELIEF = "belief"
"""The name of that axis."""
FEW_COUPLED, SMALL_JOINT_TABLE = 128, 2**20
"""Coupled factors are predicted as one if their joint states and joint table are no larger."""
FEW_ACTIONS = 16


class Beliefs:
    """The predictions of a problem. Only blocks that actions can change are held per belief."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.schedule = problem, problem.schedule
        groups = problem.groups(list(self.schedule.transitions))
        self.moving = [group for group in groups if set(group) & set(self.schedule.steered)]
        self.still = [group for group in groups if group not in self.moving]

    def _count(self, axes: Sequence[str]) -> int:
        return self.schedule.num_states([edge for edge in axes if edge != edges.ACTION])

    @property
    def size(self) -> int:
        """The numbers in one belief."""
        return sum(map(self._count, self.moving))

    @property
    def largest_local(self) -> int:
        """The most numbers that one term takes from a belief or makes of it."""
        spans = [axes for term in self.schedule.terms for axes in (term.roots, term.node.reads)]
        return max(map(self._count, spans), default=0)

    @property
    def work(self) -> int:
        """Roughly, the numbers that are computed to predict and score one belief.

        Novelty is left out, since tracing may hide that its weight is 0.
        """
        terms = [term for term in self.schedule.terms if not isinstance(term.node, Novelty)]
        spans = [*self.moving, *(term.roots for term in terms)]
        spans += [term.node.reads for term in terms if not term.node.fixed]
        return max(1, sum(map(self._count, set(spans))))

    def start(self) -> tuple[Layer, list[Block]]:
        """The present belief as a layer of one, and the timeline of the other blocks."""
        problem = self.problem
        root = [joint.marginal(problem.belief, group) for group in self.moving]
        return jax.tree.map(lambda values: values[..., None], root), problem.timeline(self.still)

    def still_before(self, context: list[Block], t: int | Array) -> list[Block]:
        """The blocks that no action changes, as step `t` finds them."""
        return [block.replace(values=block.values[t]) for block in context[: len(self.still)]]

    def expand(self, parents: Layer, count: int, context: list[Block], t: int | Array) -> Layer:
        """Each parent's belief after each action, with trailing axes (actions, parents)."""
        still = self.still_before(context, t)

        def after(block: Block) -> Block:
            table = self.joint_table(block.axes)
            if table is None:
                predict = partial(self._by_factor, block.axes, count, still, parents)
                each_action = jax.vmap(predict, -1, -2, axis_size=self.problem.num_actions)
                return Block(block.axes, each_action(self._driven(block.axes)))
            if self.problem.horizon == 1 and table.ndim == 3 and table.shape[1] <= FEW_ACTIONS:
                return Block(block.axes, _in_stored_order(table, block.values))
            values = jnp.tensordot(table, block.values, len(block.axes), precision="highest")
            return Block(block.axes, values)

        return jax.tree.map(
            self.problem.underflow.keep_possible, [after(block) for block in parents]
        )

    def pull_back(self, slopes: Block, parents: Layer, still: list[Block]) -> Layer:
        """The transpose of `expand` for one block, with a leading axis for the actions.

        `slopes` has trailing axes (actions, parents), and the result is shaped like `parents`.
        """
        count = slopes.values.shape[-1]

        def pull(driven: dict[str, joint.Conditional], values: Array) -> Layer:
            predict = partial(self._by_factor, slopes.axes, count, still, driven=driven)
            return jax.vjp(predict, parents)[1](values)[0]

        return jax.vmap(pull, (-1, -2))(self._driven(slopes.axes), slopes.values)

    def _driven(self, group: Axes) -> dict[str, joint.Conditional]:
        """The tables of a group that an action selects, with the joint action on the last axis."""
        steps = {edge: self.schedule.transitions[edge] for edge in group}
        return {
            e: step.by_joint_action() for e, step in steps.items() if edges.ACTION in step.inputs
        }

    def _by_factor(
        self,
        group: Axes,
        count: int,
        still: list[Block],
        parents: Layer,
        driven: dict[str, joint.Conditional],
    ) -> Array:
        """Predict a group under one action, through the tables of its factors in turn."""
        # The tables that no action selects go first, and so run once for all actions.
        order = sorted(group, key=driven.__contains__)
        steps = [driven.get(edge, self.schedule.transitions[edge]) for edge in order]
        inputs = joint.union(step.inputs for step in steps)
        read = [
            Block((*block.axes, BELIEF), block.values)
            for block in scoring.as_previous(parents)
            if {*block.axes} & {*inputs}
        ]
        before = [*read, *still, Block((BELIEF,), jnp.ones(count))]
        return joint.predict(steps, before, (*group, BELIEF)).values

    def joint_table(self, group: Axes) -> Array | None:
        """p(group | action, group before), if one matrix product is the quickest way to predict."""
        steps = [self.schedule.transitions[edge] for edge in group]
        axes = (*group, edges.ACTION, *(edges.previous(edges.name(edge)) for edge in group))
        is_closed = all({*step.inputs} <= {*axes} for step in steps)
        is_dense = not any(isinstance(step.table, Sparse) for step in steps)
        shape = [self.schedule.sizes[edge] for edge in axes]
        is_small = self._count(group) <= FEW_COUPLED and math.prod(shape) <= SMALL_JOINT_TABLE
        if not (is_closed and is_dense and (is_small or len(group) == 1)):
            return None
        tables = [
            Block((step.output, *step.inputs), step.per_action(column_probs(step.table)))
            for step in steps
        ]
        return jnp.broadcast_to(joint.marginal(tables, axes).values, shape)

    def score(
        self, parents: Layer, children: Layer, count: int, context: list[Block], t: Array
    ) -> Float[Array, "actions parents"]:
        """The undiscounted score of each (action, parent). `t` is one step, or each parent's."""
        total = self.problem.num_actions * count
        times = jnp.tile(t, self.problem.num_actions) if t.ndim else t
        rows = self._on_arrival(flatten(children), total, context, times)
        rows += map(jnp.ravel, self._on_the_way(parents, children, count, context, t))
        return logs.add_rows(jnp.stack(rows or [jnp.zeros(total)])).reshape(-1, count)

    def _summands(self, terms: list[Term], blocks: list[Block], t: Array, u: Array) -> list[Array]:
        local = scoring.LocalBelief(blocks, {edges.ACTION: u}, self.schedule.sizes)
        return scoring.summands(terms, local, self.problem.step(t))

    def _on_arrival(self, layer: Layer, count: int, context: list[Block], t: Array) -> list[Array]:
        """Joints are formed here, since under `vmap` they would lose their vectorised last axis."""
        now = jax.tree.map(partial(_at_steps, t), context)
        ones = Block((BELIEF,), jnp.ones(count))
        arriving, rows = [term for term in self.schedule.terms if term.arrives], []
        for roots in joint.union([[term.roots for term in arriving]]):
            moved, still = ([b for b in part if {*b.axes} & {*roots}] for part in (layer, now))
            if t.ndim and len(moved + still) > 1:
                moved = jax.tree.map(_written_out, moved)
            read = [Block((*block.axes, BELIEF), block.values) for block in moved + still]
            values = joint.marginal([*read, ones], [*roots, BELIEF]).values
            score = partial(self._summands, [term for term in arriving if term.roots == roots])
            each = jax.vmap(score, (-1, 0 if t.ndim else None, None))
            rows += each([Block(roots, values)], t, jnp.int32(0))
        return rows

    def _on_the_way(
        self, parents: Layer, children: Layer, count: int, context: list[Block], t: Array
    ) -> list[Array]:
        terms = [term for term in self.schedule.terms if not term.arrives]

        def score(parent: list[Block], child: list[Block], t: Array, u: Array) -> list[Array]:
            now = jax.tree.map(lambda values: pick(values, t), context)
            return self._summands(terms, scoring.as_previous(parent) + child + now, t, u)

        each_parent = jax.vmap(score, (-1, -1, 0 if t.ndim else None, None), axis_size=count)
        return jax.vmap(each_parent, (None, -2, None, 0))(
            parents, children, t, self.problem.actions
        )


def _at_steps(t: Array, timeline: Array) -> Array:
    """A timeline at one step or at several, which go on the last axis."""
    if not t.ndim:
        return pick(timeline, t)[..., None]
    # A gather would put the steps first, and every product with it would then read in strides.
    return jnp.tensordot(
        timeline, jax.nn.one_hot(t, len(timeline), axis=0), (0, 0), precision="highest"
    )


def _written_out(beliefs: Array) -> Array:
    """The same numbers, as the result of a matrix product if they are many short vectors.

    XLA would otherwise join a tree's levels anew for each entry of their product with a block.
    """
    states = math.prod(beliefs.shape[:-1])
    if not states <= FEW_COUPLED <= beliefs.shape[-1]:
        return beliefs
    by_state = beliefs.reshape(states, -1)
    return jnp.matmul(jnp.eye(states), by_state, precision="highest").reshape(beliefs.shape)


def _in_stored_order(
    table: Float[Array, "after actions before"], parents: Float[Array, "before parents"]
) -> Float[Array, "after actions parents"]:
    """Predict one factor without transposing its table, which takes longer than a single step."""
    by_action = parents[:, None, None] * jnp.eye(table.shape[1])[..., None]
    return jnp.tensordot(table.swapaxes(1, 2), by_action, 2, precision="highest")


def flatten(children: Layer) -> Layer:
    """Join the trailing axes (actions, parents), which makes children the next parents."""
    return jax.tree.map(lambda values: values.reshape(*values.shape[:-2], -1), children)


def with_possible_moves(problem: Problem) -> Problem:
    """The problem with `Guard.keep_possible` applied to its transitions and its belief."""
    kept, transitions = problem.underflow.keep_possible, problem.schedule.transitions
    moves = {edge: t.replace(table=map_probs(t.table, kept)) for edge, t in transitions.items()}
    belief = jax.tree.map(kept, problem.belief)
    return dataclasses.replace(problem.with_schedule(transitions=moves), belief=belief)
