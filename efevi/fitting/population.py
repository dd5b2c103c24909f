"""The density of a hierarchical model, in coordinates in which it is nearly a standard normal.

Everything is in z-scores under the priors. Person i has z_i ~ Normal(mean + x_i · effects, spread).
NUTS takes few steps only where a density is round, and each step replays every trial. So the fit's
Gaussian approximation of each likelihood is used to straighten the coordinates. That is only a
change of variables: the density itself uses the true likelihood.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.scipy.stats import norm

from efevi.fitting.search import Posteriors


class Draw(NamedTuple):
    """One value of everything that is sampled. The last axis runs over the parameters."""

    coefficients: Array
    """The mean, and then the effect of each covariate."""
    spread: Array
    people: Array


class Density:
    """`design` has a row for each person: a 1, and then their covariates."""

    def __init__(self, found: Posteriors, design: np.ndarray) -> None:
        self.design, self.shape = design, found.modes.shape
        # Up to a constant, a log-likelihood is about z · pull − z · information · z / 2.
        self.information = found.precisions - np.eye(self.shape[1])
        self.pull = np.einsum("pij,pj->pi", found.precisions, found.modes)
        self.centre, self.scales = self._group_coordinates(found.modes)
        self.size = len(self.centre) + found.modes.size

    def _group_coordinates(self, modes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The approximate mode of the group's numbers, and a root of their covariance."""

        def cost(group: Array) -> Array:
            (*_, people), log_prior = self._unpack(group, jnp.zeros(self.shape))
            quadratic = jnp.einsum("pi,pij,pj->", people, self.information, people)
            return quadratic / 2 - jnp.sum(people * self.pull) - log_prior

        coefficients = np.linalg.lstsq(self.design, modes)[0]
        start = np.append(coefficients, np.log(modes.std(0) + 0.1))
        with jax.enable_x64(True):
            both = jax.jit(jax.value_and_grad(cost))
            centre = scipy.optimize.minimize(both, start, jac=True).x
            nudges = 1e-4 * np.eye(len(centre))
            hessian = np.array([both(centre + d)[1] - both(centre - d)[1] for d in nudges]) / 2e-4
        values, vectors = np.linalg.eigh((hessian + hessian.T) / 2)
        return centre, vectors / np.sqrt(np.maximum(values, 0.25))

    def _unpack(self, group: Array, offsets: Array) -> tuple[Draw, Array]:
        """A draw, and its log prior density in these coordinates."""
        group = group.reshape(-1, self.shape[1])
        coefficients, spread = group[:-1], jnp.exp(group[-1])
        expected = jnp.matmul(self.design, coefficients, precision="highest")

        def person(
            expected: Array, information: Array, pull: Array, offset: Array
        ) -> tuple[Array, Array]:
            """Their distance from the group in spreads, and the log of its Jacobian."""
            precision = jnp.eye(len(spread)) + spread[:, None] * information * spread
            root = jnp.linalg.cholesky(precision)
            shift = solve_triangular(root, spread * (pull - information @ expected), lower=True)
            distance = solve_triangular(root.T, shift + offset)
            return distance, -jnp.log(jnp.diagonal(root)).sum()

        distances, log_jacobians = jax.vmap(person)(expected, self.information, self.pull, offsets)
        # The spread is half-normal, and is sampled as its log.
        normals = (coefficients, spread, distances)
        log_prior = (
            sum(norm.logpdf(x).sum() for x in normals) + group[-1].sum() + log_jacobians.sum()
        )
        return Draw(coefficients, spread, expected + spread * distances), log_prior

    def unpack(self, position: Array) -> tuple[Draw, Array]:
        group, offsets = jnp.split(position, [len(self.centre)])
        group = self.centre + jnp.matmul(self.scales, group, precision="highest")
        return self._unpack(group, offsets.reshape(self.shape))

    def potential(self, log_likelihood: Callable[[Array], Array], position: Array) -> Array:
        draw, log_prior = self.unpack(position)
        return -log_prior - log_likelihood(draw.people)
