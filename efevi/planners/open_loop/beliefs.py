"""Predict and score many beliefs at once."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from efevi.graph import edges, terms
from efevi.graph.schedule import Rule
from efevi.planners.problem import Problem
from efevi.probability import joint, logs
from efevi.probability.joint import Block
from efevi.probability.tables import pick

Layer = list[Block]
"""Beliefs run along the last axis of each block, where vector units can use them."""


class Beliefs:
    """The predictions of a problem. Only blocks that actions can change are held per belief."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.schedule = problem, problem.schedule
        groups, self.keeps_correlations = problem.groups(list(self.schedule.transitions))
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
        """The most numbers that one rule takes from a belief or makes of it."""
        spans = [axes for rule in self.schedule.rules for axes in (rule.roots, rule.node.reads)]
        return max(map(self._count, spans), default=0)

    @property
    def work(self) -> int:
        """Roughly, the numbers that are computed to predict and score one belief."""
        rules = self.schedule.rules
        spans = [*self.moving, *(rule.roots for rule in rules)]
        spans += [rule.node.reads for rule in rules if not rule.node.fixed]
        return max(1, sum(map(self._count, set(spans))))

    def start(self) -> tuple[Layer, list[Block]]:
        """The present belief as a layer of one, and the timeline of the other blocks."""
        problem = self.problem
        root = jax.tree.map(lambda values: values[..., None], problem.blocks(self.moving))
        return root, problem.timeline(problem.blocks(self.still))

    def expand(self, parents: Layer, count: int, context: list[Block], t: int | Array) -> Layer:
        """Each parent's belief after each action, with trailing axes (actions, parents)."""
        transitions = self.schedule.transitions
        before = [block.replace(values=block.values[t]) for block in context[: len(self.still)]]
        driven = {
            e: t.by_joint_action() for e, t in transitions.items() if edges.ACTION in t.inputs
        }

        def child(driven: dict[str, joint.Conditional], parent: list[Block]) -> list[Block]:
            steps = {**transitions, **driven}
            return joint.predict(steps, terms.as_previous(parent) + before, self.moving)

        each_parent = jax.vmap(child, (None, -1), -1, axis_size=count)
        return jax.vmap(each_parent, (-1, None), -2, axis_size=self.problem.num_actions)(
            driven, parents
        )

    def score(
        self, parents: Layer, children: Layer, count: int, context: list[Block], t: Array
    ) -> Array:
        """The undiscounted score of each (action, parent). `t` is one step, or each parent's."""
        actions, when = jnp.arange(self.problem.num_actions, dtype=jnp.int32), 0 if t.ndim else None

        def parts(rules: list[Rule], blocks: list[Block], t: Array, u: Array) -> list[Array]:
            now = jax.tree.map(lambda values: pick(values, t), context)
            local = terms.Local(blocks + now, {edges.ACTION: u}, self.schedule.sizes)
            return terms.parts(rules, local, self.problem.step(t))

        def on_arrival(child: list[Block], t: Array) -> list[Array]:
            return parts([r for r in self.schedule.rules if r.arrives], child, t, actions[0])

        def on_the_way(parent: list[Block], child: list[Block], t: Array, u: Array) -> list[Array]:
            rules = [rule for rule in self.schedule.rules if not rule.arrives]
            return parts(rules, terms.as_previous(parent) + child, t, u)

        # One long axis vectorises far better than two, so it serves the rules that allow it.
        arrived = jax.vmap(on_arrival, (-1, when), axis_size=len(actions) * count)(
            flatten(children), jnp.tile(t, len(actions)) if t.ndim else t
        )
        each_parent = jax.vmap(on_the_way, (-1, -1, when, None), axis_size=count)
        others = jax.vmap(each_parent, (None, -2, None, 0))(parents, children, t, actions)
        rows = [*arrived, *map(jnp.ravel, others)] or [jnp.zeros(len(actions) * count)]
        return logs.add_rows(jnp.stack(rows)).reshape(-1, count)


def flatten(children: Layer) -> Layer:
    """Join the trailing axes (actions, parents), which makes children the next parents."""
    return jax.tree.map(lambda values: values.reshape(*values.shape[:-2], -1), children)
