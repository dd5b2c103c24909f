"""Blocks as compiled code gets them."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from efevi.model.model import Model
from efevi.probability.tables import Sparse, Table
from efevi.pytree import Record, static


class Blocks(Record):
    """The reachable joint states, numbered so that each block is one run of them.

    Whatever the agent does and sees, its next belief lies within one block. Its *branches* are the
    outcomes that one block can give after one action.
    """

    A: tuple[Sparse, ...]
    B: tuple[Sparse, ...]
    """The entries of the model's tables that are not 0, each with a 1 for its probability."""
    joint_states: Int[Array, " states"]
    """Each state's number among all joint states."""
    block_of: Int[Array, " states"]
    starts: Int[Array, " blocks_and_end"]
    successors: Int[Array, "moves states actions"]
    slots: Int[Array, "moves states actions"]
    """Each successor's number among those of the same block and action."""
    emitted: Int[Array, "emissions states #actions"]
    """Places in `joint_outcomes`."""
    joint_outcomes: Int[Array, " outcomes"]
    """Those that can occur, in order."""
    branch_of: Int[Array, " outcomes"]
    is_start: Bool[Array, " states"]
    """A plan may start from a belief on these states, or from one within a block."""
    largest: int = static()
    num_slots: int = static()
    num_branches: int = static()
    hold_root: bool = static(default=False)
    """Whether the belief that a plan starts from is known to lie within one block."""

    def suit(self, belief: Array) -> Array:
        """Whether a plan may start from a belief over these states."""
        is_possible = belief > 0
        in_first_block = self.block_of == self.block_of[jnp.argmax(is_possible)]
        is_start = jnp.all(self.is_start | ~is_possible) & (not self.hold_root)
        return jnp.all(in_first_block | ~is_possible) | is_start

    def tightened(self, model: Model) -> Model:
        """The model with only the entries that the blocks were found for, even if it is traced."""
        A, B = map(_listed, model.A, self.A), map(_listed, model.B, self.B)
        return model.with_tables(A=tuple(A), B=tuple(B))


def _listed(table: Table, pattern: Sparse) -> Sparse:
    if isinstance(table, Sparse):
        matches = table.indices[:, None] == pattern.indices
        probs = jnp.where(matches, table.probs[:, None], 0).sum(0)
    else:
        probs = jnp.take_along_axis(table, pattern.indices, 0, mode="clip")
    return pattern.replace(probs=probs * pattern.probs)
