"""Find a model's blocks on the host, where its zeros can be seen, and keep them."""

import functools
import hashlib
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from efevi.model import flat
from efevi.model.belief import Belief, read_belief
from efevi.model.inputs import to_device
from efevi.model.model import Model, remembered
from efevi.planners.blocks import partition
from efevi.planners.blocks.partition import Support
from efevi.planners.blocks.record import Blocks
from efevi.planners.hints import FEW_STATES
from efevi.planners.reach import LARGE
from efevi.probability.draws import without_zeros
from efevi.probability.tables import Sparse, column_probs
from efevi.pytree import float_dtype, is_traced

MOST_ARCS = 2**26
"""Of states × actions × next states × outcomes. A denser model is planned as one block."""


class _Found(NamedTuple):
    blocks: Blocks
    block_of: np.ndarray
    """For each joint state, or −1 if it cannot be reached."""
    is_start: np.ndarray
    holds_first_posteriors: bool
    """Whether the observation before the first action leaves the start within one block."""

    def within_one(self, states: np.ndarray) -> bool:
        blocks = self.block_of[states]
        return bool(0 <= blocks.min() == blocks.max())


def blocks_from(model: Model, belief: Belief | None) -> Blocks | None:
    """Blocks for a plan from this belief, or from any belief if it is None or traced.

    None if tracing hides the model's zeros, or if blocks would save nothing.
    """
    if (zeros := _zeros_of(model)) is None:
        return None
    if belief is None or is_traced(belief.log_blocks):
        # Where only a known start gives blocks, a large model takes those, and checks the belief.
        is_large = math.prod(factor.size for factor in model.factors) > LARGE
        found = _find(zeros, None) or (_from_prior(model) if is_large else None)
        return found and found.blocks
    states = _possible_joint_states(model, belief)
    found = _from_prior(model)
    suits = found and (found.within_one(states) or found.is_start[states].all())
    if not (suits or (found is None and _prior_is_known(model))):
        found = _find(zeros, states.tobytes())
    return found and _for_root(found, found.within_one(states))


def blocks_after_observing(model: Model) -> Blocks | None:
    """Blocks for every plan of an agent that starts from the prior, and misses no observation."""
    found = _from_prior(model) if _zeros_of(model) else None
    return found and _for_root(found, found.holds_first_posteriors)


def _for_root(found: _Found, is_within_one: bool) -> Blocks:
    """Where the state is seen there is no search, and so nothing to gain."""
    is_plain = is_within_one and found.blocks.largest > 1
    return found.blocks.replace(hold_root=True) if is_plain else found.blocks


def _prior_is_known(model: Model) -> bool:
    return model.D is not None and not is_traced(model.D)


@remembered
def _from_prior(model: Model) -> _Found | None:
    """These serve every belief that an agent can come to hold, as long as it misses nothing."""
    if not _prior_is_known(model):
        return None
    return _find(
        _zeros_of(model), _possible_joint_states(model, read_belief(model, None)).tobytes()
    )


def _possible_joint_states(model: Model, belief: Belief) -> np.ndarray:
    sizes = [factor.size for factor in model.factors]
    states = np.zeros(1, int)
    for block in belief.log_blocks:
        values = (np.asarray(block.values) > -np.inf).nonzero()
        offsets = sum(
            v * math.prod(sizes[f + 1 :]) for f, v in zip(block.axes, values, strict=True)
        )
        states = np.add.outer(states, offsets).ravel()
    return np.sort(states)


class _Zeros:
    """Where a model's A and B are not 0. Equal ones hash alike, as a learner's models do."""

    def __init__(self, model: Model) -> None:
        self.structure = model.structure.without_labels
        self.A, self.B = (tuple(map(_pattern, tables)) for tables in (model.A, model.B))
        digest = hashlib.blake2b()
        for array in jax.tree.leaves((self.A, self.B)):
            digest.update(str(array.shape).encode() + array.tobytes())
        self._key = (self.structure, float_dtype(), digest.digest())

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Zeros) and self._key == other._key


@remembered
def _zeros_of(model: Model) -> _Zeros | None:
    """None if they are hidden, or too few."""
    if is_traced((model.A, model.B)):
        return None
    tables = (*model.A, *model.B)
    entries = [int(np.count_nonzero(np.asarray(column_probs(t)), 0).max()) for t in tables]
    states = math.prod(factor.size for factor in model.factors)
    outcomes = math.prod(modality.size for modality in model.modalities)
    fits = states * model.num_actions * math.prod(entries) <= MOST_ARCS and outcomes < 2**31
    has_zeros = any(count < table.shape[0] for count, table in zip(entries, tables, strict=True))
    return _Zeros(model) if fits and has_zeros else None


def _pattern(table: Any) -> Sparse:
    """Where a table is not 0."""
    kept = without_zeros(table)
    return kept.replace(probs=kept.probs > 0)


@functools.lru_cache(maxsize=8)
def _find(zeros: _Zeros, start_bytes: bytes | None) -> _Found | None:
    """The blocks that follow a belief on some joint states, or on all of them."""
    moves = flat.joint_moves(zeros.structure, zeros.B)
    emissions, count = flat.joint_emissions(zeros.structure, zeros.A), moves.size
    start = np.arange(count) if start_bytes is None else np.frombuffer(start_bytes, int)
    states, outcomes, support, first = partition.reachable_part(moves, emissions, start)
    block_of = partition.finest_blocks(support, first, largest_share=0.5)
    # A small model whose state is hidden gains little, and would compile anew for other zeros.
    if block_of is None or (count <= FEW_STATES and block_of.max() + 1 < len(states)):
        return None
    by_joint_state = np.full(count, -1, np.int32)
    by_joint_state[states] = block_of
    is_start = partition.places(start, count) >= 0
    blocks = _in_block_order(zeros, states, outcomes, support, block_of, is_start[states])
    has_action = any(zeros.structure.A_action_dependencies)
    first_outcomes = emissions.indices[:, start, 0] * (not has_action)
    ranks = partition.ranks_within(
        first_outcomes, np.broadcast_to(by_joint_state[start], first_outcomes.shape)
    )
    return _Found(blocks, by_joint_state, is_start, not ranks.any())


def _in_block_order(
    zeros: _Zeros,
    states: np.ndarray,
    outcomes: np.ndarray,
    support: Support,
    block_of: np.ndarray,
    is_start: np.ndarray,
) -> Blocks:
    order, actions = np.argsort(block_of, kind="stable"), support.successors.shape[2]
    successors = partition.places(order, len(order))[support.successors[:, order]]
    support, block_of = Support(successors, support.outcomes[:, order]), block_of[order]
    choices = block_of.astype(int)[:, None] * actions + np.arange(actions)
    slots = partition.ranks_within(np.broadcast_to(choices, successors.shape), successors)
    seen = support.arcs(np.arange(len(order)))[1] // actions
    branch_of = partition.colouring(np.broadcast_to(choices, seen.shape), seen, len(outcomes))
    sizes = np.bincount(block_of)
    indices: dict[str, Any] = {
        "joint_states": states[order],
        "block_of": block_of,
        "starts": np.r_[0, np.cumsum(sizes)],
        "successors": successors,
        "slots": slots,
        "emitted": support.outcomes,
        "joint_outcomes": outcomes,
        "branch_of": branch_of,
    }
    blocks = Blocks(
        zeros.A,
        zeros.B,
        **jax.tree.map(lambda part: part.astype(np.int32), indices),
        is_start=to_device(is_start[order]),
        largest=int(sizes.max()),
        num_slots=int(slots.max()) + 1,
        num_branches=int(branch_of.max()) + 1,
    )
    return to_device(blocks)
