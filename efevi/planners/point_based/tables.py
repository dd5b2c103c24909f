"""A model as the solver reads it: flat tables on the states that it can reach, block by block."""

import dataclasses
import math

import numpy as np
from jaxtyping import Bool, Float, Int

from efevi.errors import NoPlanError, check_memory
from efevi.model import flat
from efevi.model.model import Model
from efevi.planners.blocks import partition
from efevi.probability.tables import Sparse

BYTES_PER_ENTRY = 64
"""At the peak of setting up, for each entry of the flat tables or each arc between states."""
FEW_ARCS = 2**20
HIDDEN_BAN = (
    "solve cannot honour an action_mask, or a −inf in C or reward, that forbids an action in only "
    "some of the states that the agent may be unsure between. Use a large negative reward, or "
    "efevi.ClosedLoop."
)


@dataclasses.dataclass(frozen=True)
class Pomdp:
    """The states are numbered so that each block is one run of them."""

    joint_states: Int[np.ndarray, " states"]
    block_of: Int[np.ndarray, " states"]
    starts: Int[np.ndarray, " blocks_and_end"]
    moves: Sparse
    """Entries of shape (moves, states, actions)."""
    emissions: Sparse
    """Entries of shape (emissions, states, actions or 1)."""
    rewards: Float[np.ndarray, "states actions"]
    is_allowed: Bool[np.ndarray, "states actions"]
    """The same throughout a block."""
    prior: Float[np.ndarray, " states"]
    first_view: Int[np.ndarray, " states"]
    """States with the same number look alike to the sensors that show a factor from the start."""
    discount: float

    @property
    def num_blocks(self) -> int:
        return len(self.starts) - 1

    @property
    def largest_block(self) -> int:
        return int(np.diff(self.starts).max())

    @property
    def nbytes(self) -> int:
        tables = (self.moves, self.emissions)
        return self.rewards.nbytes + sum(t.indices.nbytes + t.probs.nbytes for t in tables)


def pomdp_of(
    model: Model, discount: float, memory_limit: float, known_blocks: np.ndarray | None = None
) -> Pomdp:
    """`known_blocks` has the block of each joint state, if a policy has already settled that."""
    A, B = flat.exact_tables(model.A), flat.exact_tables(model.B)
    _reserve(model, A, B, memory_limit)
    moves, emissions = (
        flat.joint_moves(model.structure, B),
        flat.joint_emissions(model.structure, A),
    )
    prior, rewards = flat.joint_prior(model), flat.joint_rewards(model, moves)
    if model.action_prior is not None:
        rewards[:, np.asarray(model.action_prior) == 0] = -np.inf
    found = partition.reachable_part(moves, emissions, np.flatnonzero(prior))
    block_of = _blocks(found, memory_limit) if known_blocks is None else known_blocks[found.states]
    order = np.argsort(block_of, kind="stable")
    states, block_of = found.states[order], block_of[order]
    successors = partition.places(order, len(order))[found.support.successors[:, order]]
    moves = Sparse(successors, moves.probs[:, states], len(states))
    emitted = found.support.outcomes[:, order].astype(np.int32)
    rewards, prior = rewards[states], prior[states]
    starts = np.r_[0, np.cumsum(np.bincount(block_of))]
    is_allowed = _allowed(rewards > -np.inf, moves, starts[block_of], prior > 0)
    return Pomdp(
        states,
        block_of,
        starts,
        moves,
        Sparse(emitted, emissions.probs[:, states], len(found.outcomes)),
        np.where(rewards > -np.inf, rewards, 0),
        is_allowed,
        prior,
        _first_view(model, A, states),
        discount,
    )


def _reserve(model: Model, A: list[Sparse], B: list[Sparse], memory_limit: float) -> None:
    states = math.prod(factor.size for factor in model.factors)
    moves, emissions = (math.prod(len(table.probs) for table in tables) for tables in (B, A))
    sensings = model.num_actions if any(model.A_action_dependencies) else 1
    check_memory(
        f"Solving {states:,} joint states with {model.num_actions:,} actions",
        BYTES_PER_ENTRY * states * ((moves + 1) * model.num_actions + emissions * sensings),
        "Use fewer factors or modalities, or raise memory_limit.",
        memory_limit,
    )


def _blocks(found: partition.ReachablePart, memory_limit: float) -> np.ndarray:
    """The block of each state. A model that is dense, or too large to split, is one block."""
    successors, outcomes = found.support
    is_dense = len(successors) > len(found.states) / 2 and len(outcomes) > len(found.outcomes) / 2
    arcs = successors.size * len(outcomes)
    block_of = None
    if BYTES_PER_ENTRY * arcs <= memory_limit and not (is_dense and arcs > FEW_ARCS):
        block_of = partition.finest_blocks(found.support, found.start, largest_share=1)
    return np.zeros(len(found.states), int) if block_of is None else block_of


def _allowed(
    is_allowed: np.ndarray, moves: Sparse, first_of_block: np.ndarray, start: np.ndarray
) -> np.ndarray:
    """The actions that are not forbidden, and cannot lead to a state in which all are."""
    dead_ends = 0
    while (is_dead_end := np.asarray(~is_allowed.any(1))).sum() > dead_ends:
        dead_ends = is_dead_end.sum()
        is_allowed &= ~is_dead_end[moves.indices].any(0)
    if is_dead_end[start].any():
        raise NoPlanError("No policy can go on for ever without risking something forbidden.")
    if (is_allowed != is_allowed[first_of_block]).any():
        raise ValueError(HIDDEN_BAN)
    return is_allowed | is_dead_end[:, None]  # No policy gets there, so any action will do.


def _first_view(model: Model, A: list[Sparse], states: np.ndarray) -> np.ndarray:
    """The joint value of the factors that some modality gives away before the first action."""
    values = np.unravel_index(states, [factor.size for factor in model.factors])
    view, shown = np.zeros(len(states), int), set()
    for table, parents, controls in zip(
        A, model.A_dependencies, model.A_action_dependencies, strict=True
    ):
        if not controls and len(table.indices) == 1:
            outcomes = table.indices[0]
            for axis, factor in enumerate(parents):
                by_value = np.moveaxis(outcomes, axis, 0).reshape(outcomes.shape[axis], -1)
                ranks = partition.ranks_within(by_value, np.indices(by_value.shape)[0])
                if not ranks.any():  # No outcome goes with two values.
                    shown.add(factor)
    for factor in shown:
        view = view * model.factors[factor].size + values[factor]
    return view
