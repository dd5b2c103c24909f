"""A belief about the hidden states, and the ways that a user may give one."""

import math
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from efevi.compilation import compiled
from efevi.errors import Status, check_memory
from efevi.model.inputs import per_variable, read_distribution, to_device
from efevi.model.model import Model, remembered
from efevi.model.structure import Structure, Variable, position
from efevi.model.validation import SUM_TOLERANCE
from efevi.probability import logs
from efevi.probability.joint import Axes, Block, marginal
from efevi.pytree import Record, float_dtype, is_traced, static, visible

DIAGNOSTICS = ("free_energy", "inaccuracy", "status")
SHORT = 64
"""Python goes through this many numbers in less time than a few calls of NumPy take."""
_NO_DIAGNOSTICS = np.zeros(len(DIAGNOSTICS))
_NO_DIAGNOSTICS.flags.writeable = False


class Belief(Record):
    """q(states), with the correlations between coupled factors kept.

    Attributes
    ----------
    free_energy : scalar
        The variational free energy of the last observation. Filtering is exact, so this is
        −log p(observation).
    complexity, inaccuracy : scalar
        Its two parts: KL[posterior ‖ prediction] and −E[log p(observation | states)].
    status : scalar
        An `efevi.Status`, for compiled code. If it is not OK, the observation was left out.
    exact : bool
        False if coupled factors were too large to hold jointly, and `factorised` allowed that.
    """

    log_blocks: tuple[Block, ...]
    """Independent groups of factors, each with its joint log-probabilities."""
    diagnostics: Any
    """`DIAGNOSTICS`, as one array because that is quicker to pass."""
    structure: Structure = static()
    exact: bool = static()

    @cached_property
    def _numbers(self) -> Any:
        return visible(self.diagnostics)

    @property
    def free_energy(self) -> Any:
        return self._numbers[..., 0][()]

    @property
    def inaccuracy(self) -> Any:
        return self._numbers[..., 1][()]

    @property
    def complexity(self) -> Any:
        return self.free_energy - self.inaccuracy

    @property
    def status(self) -> Any:
        return self._numbers[..., 2].astype(np.int32)[()]

    @property
    def fault(self) -> Any:
        """`status`, or None if the host can see that it is OK."""
        numbers = self._numbers
        return None if isinstance(numbers, np.ndarray) and not numbers[2] else self.status

    def with_fault(self, status: Any) -> "Belief":
        """The same belief with this status, unless that is OK or None."""
        if status is None:
            return self
        arrays: Any = jnp if is_traced((status, self.diagnostics)) else np
        is_replaced = (np.array(DIAGNOSTICS) == "status") & (status != Status.OK)
        return self.replace(diagnostics=arrays.where(is_replaced, status, self._numbers))

    @property
    def is_impossible(self) -> bool:
        """Whether the host can see that the observation had probability zero."""
        return (
            isinstance(self._numbers, np.ndarray)
            and int(self._numbers[2]) == Status.IMPOSSIBLE_OBSERVATION
        )

    @cached_property
    def possible_states(self) -> dict[int, np.ndarray]:
        """For each factor that is not traced, the states that have a probability above 0."""
        return {
            factor: np.bincount(states).nonzero()[0] if len(block.axes) > 1 else states
            for block in self.log_blocks
            if not is_traced(block.values)
            for factor, states in zip(
                block.axes, (np.asarray(block.values) > -np.inf).nonzero(), strict=True
            )
        }

    def is_known(self, factor: int) -> bool | None:
        """Whether only one state of a factor is possible, or None if tracing hides that."""
        for block in self.log_blocks:
            if factor in block.axes and not isinstance(block.values, jax.core.Tracer):
                values = np.asarray(block.values)
                if values.size > SHORT:
                    return len(self.possible_states[factor]) == 1
                by_state = values.swapaxes(0, block.axes.index(factor)).ravel().tolist()
                possible = [place for place, value in enumerate(by_state) if value > -math.inf]
                rest = values.size // self.structure.factors[factor].size
                return bool(possible) and possible[0] // rest == possible[-1] // rest
        return None

    @cached_property
    def marginals(self) -> list[Array]:
        """One probability vector per factor."""
        factors = range(len(self.structure.factors))
        return _joints(
            tuple((factor,) for factor in factors), self.diagnostics.ndim - 1, self.log_blocks
        )

    def joint(self, *factors: int | str) -> Array:
        """The joint distribution of some factors, by name or number. All of them by default."""
        named = self.structure.factors
        axes = tuple(position(named, key, "factor") for key in factors or range(len(named)))
        size = math.prod(named[f].size for f in axes) * (self.diagnostics.size // len(DIAGNOSTICS))
        check_memory("The joint of these factors", 4 * size, "Ask for fewer factors.")
        return _joints((axes,), self.diagnostics.ndim - 1, self.log_blocks)[0]

    def __getitem__(self, factor: int | str) -> Array:
        return self.marginals[position(self.structure.factors, factor, "factor")]

    def __iter__(self) -> Iterator[Array]:
        return iter(self.marginals)

    def named(self) -> dict[str, dict[Any, float]]:
        """The marginals by factor name and state label."""
        return {
            factor.name: {factor.label(state): chance for state, chance in enumerate(q.tolist())}
            for factor, q in zip(self.structure.factors, self.marginals, strict=True)
        }

    def __repr__(self) -> str:
        if (
            not isinstance(self.diagnostics, np.ndarray | Array)
            or is_traced(self)
            or self.diagnostics.ndim > 1
        ):
            return f"Belief(factors={[factor.name for factor in self.structure.factors]})"
        pairs = zip(self.structure.factors, self.marginals, strict=True)
        return f"Belief({', '.join(_likeliest(factor, np.asarray(q)) for factor, q in pairs)})"


def _likeliest(factor: Variable, probs: np.ndarray, most: int = 5) -> str:
    states = [state for state in np.argsort(-probs, kind="stable")[: most + 1] if probs[state] > 0]
    shown = [f"{factor.label(state)!r}: {probs[state]:.3g}" for state in states[:most]]
    return f"{factor.name}={{{', '.join(shown + ['...'] * (len(states) > most))}}}"


@compiled(static=2, group=lambda wanted, batch_axes, blocks: blocks[0].values.shape)
def _joints(
    wanted: tuple[Axes, ...], batch_axes: int, log_blocks: tuple[Block, ...]
) -> list[Array]:
    if batch_axes:
        return jax.vmap(partial(_joints, wanted, batch_axes - 1))(log_blocks)
    return [jnp.exp(marginal(log_blocks, axes, in_logs=True).values) for axes in wanted]


def read_belief(model: Model, belief: Any) -> Belief:
    """Check a `Belief`, or make one of a vector per factor. None stands for the prior."""
    if belief is None:
        return _prior(model)
    factors = model.structure.factors
    if isinstance(belief, Belief):
        if belief.structure is not model.structure:
            found, wanted = (
                [f.size for f in s.factors] for s in (belief.structure, model.structure)
            )
            if found != wanted:
                raise ValueError(f"The belief has factors of sizes {found}, the model {wanted}.")
        return belief
    given = per_variable(model.structure, "belief", belief, model.D)
    return _independent(model, map(_read_logs, factors, given))


@remembered
def _prior(model: Model) -> Belief:
    return to_device(_independent(model, map(_logs, model.D)))


def _independent(model: Model, log_vectors: Iterable[ArrayLike]) -> Belief:
    """The product of one distribution per factor."""
    blocks = [Block((factor,), values) for factor, values in enumerate(log_vectors)]
    return Belief(tuple(blocks), _NO_DIAGNOSTICS, model.structure, True)


def _logs(probs: ArrayLike) -> ArrayLike:
    """Values that the host can see stay visible."""
    if is_traced(probs):
        return logs.log(jnp.asarray(probs, float))
    with np.errstate(divide="ignore"):
        return np.log(probs, dtype=float)


def _read_logs(factor: Variable, vector: Any) -> ArrayLike:
    """A short plain array gets a quick check, as the full one would take longer than its plan."""
    is_array = type(vector) is np.ndarray or isinstance(vector, jax.Array)
    is_short = is_array and vector.shape == (factor.size,) and factor.size <= SHORT
    if is_short and not isinstance(vector, jax.core.Tracer):
        values = np.asarray(vector).tolist()
        if abs((total := sum(values)) - 1) <= SUM_TOLERANCE and min(values) >= 0:
            return np.array(
                [math.log(p / total) if p else -math.inf for p in values], float_dtype()
            )
    return _logs(read_distribution(f"belief[{factor.name}]", factor, vector))
