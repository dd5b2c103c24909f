"""One participant's posterior under one model: its mode, and a Gaussian around it."""

from typing import NamedTuple

import numpy as np
import scipy.optimize

from lexmaze.fitting.choices import NO_DATA, Trials, Worth
from lexmaze.fitting.likelihood import Prediction, Rival
from lexmaze.fitting.parameters import PARAMETERS

MAX_ITERATIONS = 100
TOLERANCE = 0.05
"""A fit has converged if a further Newton step is under this many standard errors."""


class Posterior(NamedTuple):
    """`mode` and `errors` are on the fitted scales of the free parameters."""

    mode: np.ndarray
    errors: np.ndarray
    log_likelihood: float
    log_evidence: float
    converged: bool


def find_posterior(rival: Rival, trials: Trials, worth: Worth | None) -> Posterior:
    """Maximise the posterior, and take Laplace's approximation with the Fisher information."""
    centre = np.array([PARAMETERS[name].centre for name in rival.free])
    spread = np.array([PARAMETERS[name].prior_spread for name in rival.free])

    # The search runs in units of the prior, where the prior is a standard normal.
    def objective(z: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        at = rival.predict(centre + spread * z, trials, worth)
        return (
            z @ z / 2 - at.log_likelihood.sum(),
            z - spread * at.log_likelihood_slope.sum(0),
            np.eye(len(z)) + np.outer(spread, spread) * _information(at, trials),
        )

    z = np.zeros(len(centre))
    if len(z):
        # Steps in units of the standard errors at the start need few evaluations.
        scale = np.linalg.inv(np.linalg.cholesky(objective(z)[2])).T

        def scaled(step: np.ndarray) -> tuple[float, np.ndarray]:
            value, slope, _ = objective(scale @ step)
            return value, slope @ scale

        options = {"maxiter": MAX_ITERATIONS, "gtol": 1e-3}
        z = scale @ scipy.optimize.minimize(scaled, z, jac=True, method="BFGS", options=options).x
    value, slope, precision = objective(z)
    covariance = np.linalg.inv(precision)
    return Posterior(
        mode=centre + spread * z,
        errors=spread * np.sqrt(np.diag(covariance)),
        log_likelihood=float(z @ z / 2 - value),
        log_evidence=-value - np.linalg.slogdet(precision)[1] / 2,
        converged=bool(slope @ covariance @ slope < TOLERANCE**2),
    )


def _information(at: Prediction, trials: Trials) -> np.ndarray:
    """Σ ∇p ∇pᵀ / p, over the options of every choice that was made."""
    made = np.stack([trials.asked, trials.response], 1) != NO_DATA
    weights = made[..., None] / np.maximum(at.probs, np.finfo(float).tiny)
    return np.einsum("tco,tcoi,tcoj->ij", weights, at.probs_slope, at.probs_slope)
