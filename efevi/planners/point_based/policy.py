"""A solved policy, and the search for its best vector at a belief."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Scalar

from efevi.compilation import compiled
from efevi.errors import Status
from efevi.model.belief import Belief, read_belief
from efevi.model.model import Model
from efevi.probability import joint
from efevi.probability.joint import Block
from efevi.probability.tables import pick
from efevi.pytree import Record, is_traced, static

ENTRIES_PER_PASS, MOST_VECTORS_PER_PASS = 2**16, 256


class AlphaVectors(Record):
    """Plans for the beliefs within some disjoint blocks of states.

    A plan earns ``values[offset : offset + block_size] @ belief`` from a belief in its block.
    """

    states: Int[Array, " states"]
    """Joint states, block by block."""
    block_starts: Int[Array, " blocks_and_end"]
    block_of: Int[Array, " joint_states"]
    """−1 for a state in none."""
    vector_starts: Int[Array, " blocks_and_end"]
    actions: Int[Array, " vectors"]
    offsets: Int[Array, " vectors"]
    values: Float[Array, " entries"]
    """With `largest` zeros at the end, so that every slice of that length is in range."""
    largest: int = static()

    def best(self, probs: Float[Array, " joint_states"]) -> tuple[Scalar, Scalar]:
        """The best plan's value and action. The value is −inf if no block holds the belief."""
        block = pick(self.block_of, jnp.argmax(probs))
        places = pick(self.block_starts, block) + jnp.arange(self.largest)
        is_member = (places < pick(self.block_starts, block + 1)) & (block >= 0)
        belief = jnp.where(is_member, pick(probs, pick(self.states, places)), 0)
        is_held = jnp.count_nonzero(belief) == jnp.count_nonzero(probs)
        end = jnp.where(is_held, pick(self.vector_starts, block + 1), 0)
        size = int(np.clip(ENTRIES_PER_PASS // self.largest, 1, MOST_VECTORS_PER_PASS))

        def vector(offset: Scalar) -> Array:
            return lax.dynamic_slice(self.values, (offset,), (self.largest,))

        def one_pass(state: tuple[Scalar, Scalar, Scalar]) -> tuple[Scalar, Scalar, Scalar]:
            first, value, action = state
            numbers = jnp.minimum(first + jnp.arange(size, dtype=first.dtype), end - 1)
            vectors = jax.vmap(vector)(pick(self.offsets, numbers))
            values = jnp.matmul(vectors, belief, precision="highest")
            best = pick(self.actions, pick(numbers, jnp.argmax(values)))
            action = jnp.where(values.max() > value, best, action)
            return first + size, jnp.maximum(values.max(), value), action

        start = (pick(self.vector_starts, block), jnp.array(-jnp.inf, float), jnp.int32(-1))
        return lax.while_loop(lambda state: state[0] < end, one_pass, start)[1:]


class Advice(NamedTuple):
    """What a policy says at one belief. In an episode it stands in place of a `Plan`."""

    action: Any
    action_probs: Any
    efe: Any
    """Minus the value."""
    status: Any
    exact: Any = False

    def without_messages(self) -> "Advice":
        return self


class Policy(Record):
    """What `solve` found: an action and a value for every belief that the agent can come to hold.

    Pass it in place of an agent to `run_episodes` or `rollout`, and keep it with `save`.

    Attributes
    ----------
    model : Model
    discount : float
    lower, upper : float
        Bounds on the best expected sum of discounted rewards from the start. This policy earns at
        least `lower`.
    seconds : float
        How long the search took.
    stopped_by : "precision", "seconds", "memory" or "interrupt"
    history : array, shape (rounds, 3)
        The seconds, the lower bound and the upper bound after each round.
    """

    model: Model
    vectors: tuple[AlphaVectors, ...]
    """Those of the blocks that steps lead to, and those of the states of the start."""
    discount: float = static()
    stopped_by: str = static()
    _history: tuple[tuple[float, float, float], ...] = static()

    @property
    def history(self) -> np.ndarray:
        return np.array(self._history)

    @property
    def seconds(self) -> float:
        return self._history[-1][0]

    @property
    def lower(self) -> float:
        return self._history[-1][1]

    @property
    def upper(self) -> float:
        return self._history[-1][2]

    def action(self, belief: Any = None) -> Any:
        """The joint action to take at a belief, which is given as for `plan`.

        Raises
        ------
        ValueError
            If no agent can come to hold the belief. Traced code gets −1.
        """
        action = advice(self.vectors, read_belief(self.model, belief)).action
        return action if is_traced(action) else int(action)

    def value(self, belief: Any = None) -> Any:
        """What the policy earns at least from a belief. Errors are as for `action`, with −inf."""
        value = -advice(self.vectors, read_belief(self.model, belief)).efe
        return value if is_traced(value) else float(value)

    def __repr__(self) -> str:
        return (
            f"Policy(lower={self.lower:.6g}, upper={self.upper:.6g}, "
            f"seconds={self.seconds:.3g}, stopped_by={self.stopped_by!r})"
        )


def advice(vectors: tuple[AlphaVectors, ...], belief: Belief) -> Advice:
    found = _look_up(belief.structure.num_actions, vectors, belief.log_blocks, belief.status)
    if is_traced(found):
        return found
    found = jax.device_get(found)
    if found.status == Status.OUT_OF_RANGE and belief.fault is None:
        raise ValueError(
            f"The policy has no plan for {belief!r}. It covers the beliefs that can follow the "
            "model's D when no observation is missing. To start elsewhere, solve with another D."
        )
    return found


@compiled(static=1, group=lambda actions, vectors, *_: vectors[0].values.shape)
def _look_up(
    actions: int, vectors: tuple[AlphaVectors, ...], log_belief: tuple[Block, ...], status: Any
) -> Advice:
    factors = sorted(factor for block in log_belief for factor in block.axes)
    probs = jnp.exp(joint.marginal(log_belief, factors, in_logs=True).values).ravel()
    values, choices = map(jnp.array, zip(*(own.best(probs) for own in vectors), strict=True))
    is_held = values.max() > -jnp.inf
    status = jnp.where(is_held | (status != Status.OK), status, Status.OUT_OF_RANGE)
    action = jnp.where(status == Status.OK, choices[jnp.argmax(values)], -1)
    return Advice(action, jax.nn.one_hot(action, actions), -values.max(), status)
