"""The numbers that set a closed-loop plan's cost, known before anything is built."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from efevi.planners.blocks.record import Blocks
from efevi.probability.tables import Sparse, Table, column_probs

LARGE_SENSOR, LIKELIEST_OUTCOMES = 2**16, 32
"""A dense joint A with more entries than the first branches only on that many outcomes."""
FEWEST_RIVALS = 16


class Sizes(NamedTuple):
    """Without blocks, all joint states are one block."""

    states: int
    actions: int
    blocks: int
    block_size: int
    """Of the largest."""
    entries: int
    """Of one belief. It is less than `block_size` if the model keeps beliefs narrow."""
    moves: int
    """The next states that one column of the joint B lists."""
    emissions: int
    """The outcomes that one column of the joint A lists."""
    joint_outcomes: int
    outcomes: int
    """Of the joint outcomes, those that the tables list."""
    branches: int
    """The outcomes that a plan tells apart after one belief and action."""

    @classmethod
    def of(
        cls,
        A: Sequence[Table],
        B: Sequence[Table],
        actions: int,
        blocks: Blocks | None,
        support: int,
    ) -> "Sizes":
        """`support` is as in `Hints`."""
        A, B = (blocks.A, blocks.B) if blocks else (A, B)
        states, joint_outcomes = (math.prod(t.shape[0] for t in tables) for tables in (B, A))
        moves, emissions = (math.prod(len(column_probs(t)) for t in tables) for tables in (B, A))
        if blocks:
            states, count, size = len(blocks.block_of), len(blocks.starts) - 1, blocks.largest
            outcomes, branches = len(blocks.joint_outcomes), blocks.num_branches
        else:
            count, size = 1, states
            branches = outcomes = min(joint_outcomes, emissions * states * actions)
            if (
                not any(isinstance(table, Sparse) for table in A)
                and outcomes * states > LARGE_SENSOR
            ):
                branches = min(outcomes, LIKELIEST_OUTCOMES)
        is_narrow = 0 < support * moves < size and emissions < joint_outcomes
        entries = support if is_narrow else size
        return cls(
            states,
            actions,
            count,
            size,
            entries,
            moves,
            emissions,
            joint_outcomes,
            outcomes,
            branches,
        )

    @property
    def is_seen(self) -> bool:
        """Whether every outcome leaves just one state possible."""
        return self.block_size == 1

    @property
    def picks_outcomes(self) -> bool:
        """Whether the branches are only the likeliest outcomes."""
        return self.blocks == 1 and self.branches < self.outcomes

    def most_nodes(self, horizon: int, width: int) -> int:
        """How many beliefs one step can have, or some number above `width`."""
        if self.is_seen or horizon == 1:
            return 0
        first = self.actions * (self.branches if self.picks_outcomes else self.outcomes)
        return first * (self.actions * self.branches) ** min(horizon - 2, width.bit_length())

    def rivals(self, width: int) -> int:
        """How many nodes of its own block a belief that was not kept may choose from."""
        return min(width, max(FEWEST_RIVALS, 8 * width // self.blocks))

    def numbers(self, horizon: int, width: int, rounds: int) -> float:
        """An estimate of the floats that a plan holds at once."""
        nodes, channels = min(width, self.most_nodes(horizon, width)), 3
        predicted = self.states if self.entries == self.states else self.entries * self.moves
        tables = self.states * (self.moves * self.actions * (4 + channels) + 4 * self.emissions)
        per_node = 2 * self.entries + channels * self.block_size + 3 * self.actions * self.branches
        per_step = 2 * nodes * per_node + self.states * (channels if nodes else 1) + 2 * self.blocks

        def expanding(entries: int, branches: int) -> int:
            arcs = entries * (self.branches if self.picks_outcomes else self.emissions)
            return self.actions * (
                8 * arcs + (entries + branches) * self.rivals(nodes) + self.outcomes
            )

        working = min(nodes, 32) * expanding(predicted, self.branches) + expanding(self.states, 0)
        return rounds + tables + horizon * per_step + working
