"""Broyden's method with limited memory, for a fixed point x = F(x) that plain iteration misses."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.scipy.sparse.linalg import gmres
from jaxtyping import Array, Float

from efevi.probability import logs
from efevi.pytree import PyTree

SECANTS = 40
"""How many rank-one updates make up the estimate of the Jacobian."""
SECANT_DECAY = 0.97
"""The share of each update that is kept per iteration, since the Jacobian drifts."""
LONGEST_STEP = 0.15
"""The most that an entry of x moves in one step, as a share of the largest."""
FAR_RESIDUAL = 0.02
"""The residual, as a share of the largest, from which steps are fully damped."""


class Jacobian(NamedTuple):
    """An estimate Σ_k outputs[k] inputs[k]ᵀ of the Jacobian of F."""

    outputs: Float[Array, "secants size"]
    """Newest first."""
    inputs: Float[Array, "secants size"]
    """Unit vectors."""


def no_jacobian(size: int) -> Jacobian:
    """The estimate to start from, which is 0."""
    return Jacobian(jnp.zeros((SECANTS, size)), jnp.zeros((SECANTS, size)))


def next_step(
    jacobian: Jacobian, x: Float[Array, " size"], fresh: Float[Array, " size"]
) -> Float[Array, " size"]:
    """The step d that solves ((1 + σ) I − J) d = F(x) − x, cut to `LONGEST_STEP`.

    Far from a fixed point σ = 1, which is a damping of a half in directions that J knows nothing
    of. Near one, σ falls to 0 with the residual, which leaves Newton's step.
    """
    outputs, inputs = jacobian
    change, scale = fresh - x, jnp.max(jnp.maximum(jnp.abs(x), jnp.abs(fresh)))
    dot = partial(jnp.dot, precision="highest")
    diagonal = 1 + jnp.minimum(1, jnp.max(jnp.abs(change)) / (FAR_RESIDUAL * scale))
    # By the Woodbury identity, the system has only one unknown for each secant.
    system = diagonal * jnp.eye(SECANTS) - dot(inputs, outputs.T)
    step = (change + dot(jnp.linalg.solve(system, dot(inputs, change)), outputs)) / diagonal
    step = jnp.where(jnp.isfinite(step).all(), step, change / 2)  # The system can be singular.
    return step * jnp.minimum(1, LONGEST_STEP * scale / logs.nonzero(jnp.max(jnp.abs(step))))


def with_secant(
    jacobian: Jacobian, step: Float[Array, " size"], effect: Float[Array, " size"]
) -> Jacobian:
    """Broyden's update J ← J + (ΔF − J d) dᵀ / dᵀd, after which J maps the step d to its effect."""
    outputs, inputs = SECANT_DECAY * jacobian.outputs[:-1], jacobian.inputs[:-1]
    dot = partial(jnp.dot, precision="highest")
    surprise = effect - dot(dot(inputs, step), outputs)
    length = logs.nonzero(jnp.linalg.norm(step))
    return Jacobian(jnp.vstack([surprise / length, outputs]), jnp.vstack([step / length, inputs]))


def solve_linear(linear: Callable[[PyTree], PyTree], target: PyTree) -> PyTree:
    """Solve linear(v) = target without forming a matrix, in a way that JAX can transpose."""

    def solve(apply: Callable[[PyTree], PyTree], b: PyTree) -> PyTree:
        tolerance = logs.rounding(b[0])
        return gmres(apply, b, tol=tolerance, restart=60, maxiter=5, solve_method="incremental")[0]

    return lax.custom_linear_solve(linear, target, solve, solve)
