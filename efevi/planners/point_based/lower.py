"""The lower bound: alpha vectors, and the point-based backup that makes better ones.

    α(x) = r(x, u) + discount Σ_x' p(x' | x, u) Σ_y p(y | x', u) α_link(y)(x')

A belief in the vector's block earns α · b by following its plan.
"""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from efevi.planners.point_based.branching import Beliefs, Block, Blocks
from efevi.planners.point_based.initial import InitialBounds
from efevi.planners.point_based.rows import Rows

SMALLEST_PRUNED = 16
GROWTH_BEFORE_PRUNING = 1.5
BELIEFS_PER_VECTOR = 3
"""A set is also pruned once it has met this many new beliefs for each of its vectors."""
COPIES, BYTES_PER_VECTOR = 3, 300
"""The policy is gathered from the vectors and then handed to JAX, and each is a Python object."""
ANOTHER_ACTION = -2


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class AlphaVector:
    """An action, the plans that follow its outcomes, and what all that earns from each state.

    Through `links`, a pruned vector lives on while any plan needs it. A policy must keep those, or
    it might not earn its bound.
    """

    block: int
    action: int
    values: Float[np.ndarray, " block_size"]
    links: tuple["AlphaVector", ...] = dataclasses.field(default=(), repr=False)


class VectorSet:
    """The vectors of one block that compete in backups, and the beliefs that they are judged at."""

    def __init__(self, vectors: list[AlphaVector], beliefs: Beliefs) -> None:
        self.vectors, self.beliefs = vectors, Rows(beliefs)
        self.matrix = Rows(np.array([vector.values for vector in vectors]))
        self.actions = Rows(np.array([vector.action for vector in vectors]))
        self._pruned_at = max(SMALLEST_PRUNED, GROWTH_BEFORE_PRUNING * len(vectors))
        self._kept = len(beliefs)

    def best(self, beliefs: Beliefs) -> tuple[np.ndarray, np.ndarray]:
        """The place of the best vector for each belief, and its value there."""
        scores = beliefs @ self.matrix.array.T
        places = scores.argmax(1)
        return places, scores[np.arange(len(places)), places]

    def extend(self, vectors: list[AlphaVector], values: np.ndarray) -> None:
        self.vectors += vectors
        self.actions.extend(np.array([vector.action for vector in vectors]))
        self.matrix.extend(values)

    @property
    def is_crowded(self) -> bool:
        size = len(self.vectors)
        return size > self._pruned_at or len(self.beliefs) > self._kept + BELIEFS_PER_VECTOR * max(
            size, SMALLEST_PRUNED
        )

    def pruned(self) -> "VectorSet":
        """Each vector that is best at some belief stays, with the latest such belief."""
        beliefs = self.beliefs.array[::-1]
        chunks = np.array_split(beliefs, 1 + len(beliefs) // 1024)
        places = np.concatenate([self.best(chunk)[0] for chunk in chunks])
        kept, witnesses = np.unique(places, return_index=True)
        return VectorSet([self.vectors[place] for place in kept], beliefs[witnesses])


class Lookahead(NamedTuple):
    action_values: Float[np.ndarray, "beliefs actions"]
    ahead: Float[np.ndarray, "beliefs branches"]
    """p(y) V(posterior) for each branch."""
    links: Int[np.ndarray, "beliefs branches"]
    """The place of the vector behind that, or −1 if the branch is impossible."""


class LowerBound:
    """A `VectorSet` for each block. `nbytes` overstates their memory until `recount`."""

    def __init__(self, blocks: Blocks, initial: InitialBounds) -> None:
        self.blocks, self._initial = blocks, initial
        self.sets: dict[int, VectorSet] = {}
        self.nbytes = 0

    def __getitem__(self, number: int) -> VectorSet:
        if number not in self.sets:
            vectors = self.initial_vectors(number)
            self.sets[number] = VectorSet(vectors, vectors[0].values[None][:0])
            self.nbytes += _nbytes(vectors)
        return self.sets[number]

    def initial_vectors(self, number: int) -> list[AlphaVector]:
        """Their links are left out, since they lead only to other initial vectors."""
        states = self.blocks.states(number)
        actions, values = self._initial.actions[:, states], self._initial.values[:, states]
        # The states of the start may lie in blocks where a policy acts differently.
        is_one_plan = (actions == actions[:, :1]).all(1)
        pairs = zip(actions[is_one_plan, 0].tolist(), values[is_one_plan], strict=True)
        return [AlphaVector(number, u, row.astype(self.blocks.dtype)) for u, row in pairs]

    def vectors(self) -> list[AlphaVector]:
        return [vector for own in self.sets.values() for vector in own.vectors]

    def recount(self) -> None:
        arrays = sum(own.matrix.nbytes + own.beliefs.nbytes for own in self.sets.values())
        self.nbytes = arrays + _nbytes(with_links(self.vectors()))

    def look_ahead(self, block: Block, beliefs: Beliefs) -> Lookahead:
        ahead = np.zeros((len(beliefs), len(block.actions)), beliefs.dtype)
        links = np.full(ahead.shape, -1)
        for target, pairs, posteriors in block.posteriors(beliefs):
            links[pairs], ahead[pairs] = self[target].best(posteriors)
        return Lookahead(block.action_values(beliefs, ahead), ahead, links)

    def back_up(self, number: int, beliefs: Beliefs, tolerance: float) -> None:
        """Add the best vector for each belief, if that improves it by more than the tolerance."""
        block, own = self.blocks[number], self[number]
        action_values, _, links = self.look_ahead(block, beliefs)
        is_better = action_values.max(1) > own.best(beliefs)[1] + tolerance
        own.beliefs.extend(beliefs)
        self.nbytes += 2 * beliefs.nbytes
        if is_better.any():
            actions = action_values[is_better].argmax(1)
            links = np.where(block.actions == actions[:, None], links[is_better], ANOTHER_ACTION)
            distinct = list({row.tobytes(): place for place, row in enumerate(links)}.values())
            vectors, values = self._vectors(number, actions[distinct], links[distinct])
            own.extend(vectors, values)
            self.nbytes += _nbytes(vectors) + 2 * values.nbytes
        if own.is_crowded:
            self.sets[number] = own.pruned()

    def _vectors(
        self, number: int, actions: np.ndarray, links: np.ndarray
    ) -> tuple[list[AlphaVector], np.ndarray]:
        block = self.blocks[number]
        on_arrival = block.blank_predictions(len(actions))
        followed: list[list[AlphaVector]] = [[] for _ in actions]
        is_taken = block.actions == actions[:, None]
        for way in block.exits:
            rows, own = is_taken[:, way.branches].nonzero()
            if not rows.size:
                continue
            target, likelihoods = self[way.target], way.likelihoods[own]
            places = links[rows, own + way.branches.start]
            if (is_unmet := places < 0).any():
                # Another belief that follows this plan may meet an outcome that this one cannot.
                places[is_unmet] = target.best(likelihoods[is_unmet])[0]
            firsts = np.flatnonzero(np.diff(rows, prepend=-1))
            totals = np.add.reduceat(likelihoods * target.matrix.array[places], firsts)
            way.of(on_arrival)[rows[firsts], way.moves[own[firsts]]] = totals
            for row, place in zip(rows.tolist(), places.tolist(), strict=True):
                followed[row].append(target.vectors[place])
        values = block.rewards.T[actions] + block.discount * block.before_move(on_arrival)
        parts = zip(actions.tolist(), values, followed, strict=True)
        return [AlphaVector(number, u, row.copy(), tuple(to)) for u, row, to in parts], values


def with_links(vectors: Iterable[AlphaVector]) -> list[AlphaVector]:
    """The vectors, and all that their plans lead to."""
    found = list(dict.fromkeys(vectors))
    seen = set(found)
    for vector in found:
        if not seen.issuperset(vector.links):
            found += [link for link in dict.fromkeys(vector.links) if link not in seen]
            seen.update(vector.links)
    return found


def _nbytes(vectors: list[AlphaVector]) -> int:
    return sum(COPIES * v.values.nbytes + 8 * len(v.links) + BYTES_PER_VECTOR for v in vectors)
