"""A solved policy."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from efevi.compilation import compiled
from efevi.errors import Status, whole_number
from efevi.model.belief import Belief, read_belief
from efevi.model.model import Model
from efevi.planners.point_based.budget import one_thread
from efevi.planners.point_based.evaluation import simulated_returns
from efevi.planners.point_based.vectors import AlphaVectors
from efevi.probability import joint
from efevi.probability.joint import Block
from efevi.pytree import Record, is_traced, static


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
    """Those of the blocks that steps lead to, and then those for a start that spans blocks."""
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

    def simulate(self, episodes: int, seed: int = 0) -> np.ndarray:
        """The discounted returns of simulated episodes in the policy's own model.

        Each step is paid its reward and its C in expectation under the belief, which leaves the
        mean as it is and narrows the spread. On a large model this is far quicker than `rollout`.
        """
        episodes, seed = whole_number("episodes", episodes), whole_number("seed", seed, 0)
        with one_thread():
            return simulated_returns(self.model, self.discount, self.vectors, episodes, seed)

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
    first = jnp.argmax(is_held := values > -jnp.inf)
    status = jnp.where(is_held.any() | (status != Status.OK), status, Status.OUT_OF_RANGE)
    action = jnp.where(status == Status.OK, choices[first], -1)
    return Advice(action, jax.nn.one_hot(action, actions), -values[first], status)
