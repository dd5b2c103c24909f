"""Many beliefs as the columns of one matrix, which is how a lattice compares and stores them."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Scalar, UInt

from efevi.planners import lattice
from efevi.planners.open_loop.beliefs import Beliefs, Layer
from efevi.planners.problem import Problem
from efevi.probability import logs
from efevi.probability.joint import Block

Matrix = Float[Array, "entries beliefs"]
Children = Float[Array, "entries children"]
"""The beliefs after each action. The action changes slowest along the columns."""

SUPPORT_WEIGHT = 0.3
"""Where any risk is forbidden, how much further apart two beliefs are for each state that only
one of them holds possible. They forbid different actions, however improbable that state is."""


class Nearest(NamedTuple):
    """For each of some beliefs, a node and the squared Hellinger distance to it, ½ Σ (√c − √b)²."""

    node: Int[Array, " beliefs"]
    distance: Float[Array, " beliefs"]


class Columns:
    """A column holds the entries of a belief's moving blocks, one block after another."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.beliefs = problem, Beliefs(problem)
        root, self.context = self.beliefs.start()
        self.start = self.stack(root, 1)
        sizes = [problem.schedule.num_states(axes) for axes in self.beliefs.moving]
        self._ends = np.cumsum(sizes, dtype=int)
        tables = [t for t in map(self.beliefs.joint_table, self.beliefs.moving) if t is not None]
        self._matrices = None
        if tables and len(tables) == len(sizes):
            # Left to itself, XLA would lay these out anew at every step.
            forward = [table.reshape(-1, size) for table, size in zip(tables, sizes, strict=True)]
            self._matrices = lax.optimization_barrier([(matrix, matrix.T) for matrix in forward])

    def stack(self, layer: Layer, count: int) -> Array:
        parts = [block.values.reshape(-1, count) for block in layer]
        return jnp.concatenate(parts) if parts else jnp.zeros((0, count))

    def split(self, columns: Array) -> list[Array]:
        """The rows of each block."""
        return jnp.split(columns, self._ends)[:-1]

    def layer(self, columns: Array) -> Layer:
        sizes = self.problem.schedule.sizes
        return [
            Block(axes, rows.reshape(*(sizes[edge] for edge in axes), -1))
            for axes, rows in zip(self.beliefs.moving, self.split(columns), strict=True)
        ]

    def block_sums(self, columns: Matrix) -> Float[Array, "blocks beliefs"]:
        """The sum over each block's rows."""
        sums = [logs.add_rows(rows) for rows in self.split(columns)]
        return jnp.array(sums).reshape(len(sums), columns.shape[1])

    def to_rows(self, by_block: Float[Array, "blocks beliefs"]) -> Matrix:
        """Repeat each block's number on all its rows. It undoes the shape of `block_sums`."""
        pairs = zip(by_block, np.diff(self._ends, prepend=0), strict=True)
        parts = [jnp.broadcast_to(row, (size, len(row))) for row, size in pairs]
        return jnp.concatenate(parts) if parts else by_block

    def normalised(self, columns: Matrix) -> Matrix:
        """Scale each block to a sum of 1, which stops rounding from building up."""
        return columns / self.to_rows(logs.nonzero(self.block_sums(columns)))

    def expand(self, parents: Matrix, t: Scalar) -> Children:
        """Predict each belief under each action."""
        count = parents.shape[1]
        if self._matrices is not None:
            pairs = zip(self._matrices, self.split(parents), strict=True)
            blocks = [_times(matrix, rows).reshape(len(rows), -1) for (matrix, _), rows in pairs]
            return self.problem.underflow.keep_possible(jnp.concatenate(blocks))
        children = self.beliefs.expand(self.layer(parents), count, self.context, t)
        return self.stack(children, self.problem.num_actions * count)

    def pull_back(self, slopes: Children, parents: Matrix, t: Scalar) -> Matrix:
        """Turn slopes in the beliefs that `expand` gives into slopes in their parents."""
        count = parents.shape[1]
        if self._matrices is not None:
            pairs = zip(self._matrices, self.split(slopes), strict=True)
            blocks = [_times(matrix, rows.reshape(-1, count)) for (_, matrix), rows in pairs]
            return jnp.concatenate(blocks)
        total, still = jnp.zeros_like(parents), self.beliefs.still_before(self.context, t)
        for block in self._by_action(slopes):
            pulled = self.beliefs.pull_back(block, self.layer(parents), still)
            total += self.stack(jax.tree.map(logs.add_rows, pulled), count)
        return total

    def _by_action(self, children: Array) -> Layer:
        """What `expand` gives, as blocks with trailing axes (actions, parents)."""
        actions = self.problem.num_actions
        return jax.tree.map(lambda x: x.reshape(*x.shape[:-1], actions, -1), self.layer(children))

    def score(
        self, scored: Problem, parents: Matrix, children: Children, t: Scalar
    ) -> Float[Array, "actions beliefs"]:
        """The undiscounted score of each arc at step `t`, under the terms of `scored`."""
        before, after = self.layer(parents), self._by_action(children)
        return Beliefs(scored).score(before, after, parents.shape[1], self.context, t)

    def most_probable_states(self, columns: Matrix) -> UInt[Array, " beliefs"]:
        """A number that is the same for beliefs whose blocks all peak at the same states."""
        peaks = [lattice.best_column(rows, 0).astype(jnp.uint32) for rows in self.split(columns)]
        blank = jnp.zeros(columns.shape[1], jnp.uint32)
        return functools.reduce(lambda number, peak: lattice.mix(number) + peak, peaks, blank)

    def nearest(
        self, columns: Matrix, nodes: Float[Array, "entries nodes"], usable: Bool[Array, " nodes"]
    ) -> Nearest:
        """The closest of the `usable` nodes to each column, by Hellinger distance."""
        extra = SUPPORT_WEIGHT * self.problem.underflow.forbids_any_risk
        ours, theirs = (jnp.sqrt(x) + extra * (x > 0) for x in (columns, nodes))
        ours, rows = lax.optimization_barrier((ours, theirs.T))
        # −½ |ours − theirs|², with a constant in place of the part that is the same for all nodes.
        # It is near 0 for the closest, which is where `best_entry` is most precise.
        typical = len(self._ends) / 2
        bias = jnp.where(usable, logs.add_rows(theirs * theirs) / 2 + typical, jnp.inf)
        node, closeness = lattice.best_entry(_times(rows, ours) - bias[:, None], 0)
        distance = logs.add_rows(ours * ours) / 2 - typical - closeness
        return Nearest(node, jnp.clip(distance, 0, len(self._ends)))


def _times(left: Array, right: Array) -> Array:
    return jnp.matmul(left, right, precision="highest")
