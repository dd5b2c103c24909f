"""Random-effects model selection, in which each participant may follow a different model.

The method is that of Stephan et al. (2009), with the protection of Rigoux et al. (2014).
"""

import numpy as np
import pandas as pd
from scipy import integrate, special

from efevi.errors import check_type

MAX_ITERATIONS, TOLERANCE = 10_000, 1e-9


def select_models(log_evidence: pd.DataFrame) -> pd.DataFrame:
    """Infer how common each model is in the population, under a flat Dirichlet prior.

    Parameters
    ----------
    log_evidence : DataFrame
        A row for each participant and a column for each model.

    Returns
    -------
    DataFrame
        By model: its expected `frequency`; the `exceedance` probability that it is the most
        frequent; and the `protected_exceedance`, which allows that all may be equally frequent.
        The probability of that, the `omnibus_risk`, is the same in every row.
    """
    check_type("log_evidence", log_evidence, pd.DataFrame, "a DataFrame with a column per model")
    logs = log_evidence.to_numpy(float)
    if not logs.size or not np.isfinite(logs).all():
        raise ValueError("log_evidence needs a finite number for every participant and model.")
    logs, models = logs - logs.max(1, keepdims=True), logs.shape[1]

    counts = np.ones(models)
    for _ in range(MAX_ITERATIONS):
        before, counts = counts, 1 + special.softmax(logs + special.digamma(counts), 1).sum(0)
        if np.abs(counts - before).max() < TOLERANCE:
            break

    # The variational bound on the evidence that frequencies differ, against the exact one that not.
    log_shares = special.digamma(counts) - special.digamma(counts.sum())
    log_beta = special.gammaln(counts).sum() - special.gammaln(counts.sum())
    divergence = (counts - 1) @ log_shares - log_beta - special.gammaln(models)
    differ = special.logsumexp(logs + log_shares, 1).sum() - divergence
    equal = (special.logsumexp(logs, 1) - np.log(models)).sum()
    risk, exceedance = special.expit(equal - differ), _exceedance(counts)
    columns = {
        "frequency": counts / counts.sum(),
        "exceedance": exceedance,
        "protected_exceedance": (1 - risk) * exceedance + risk / models,
        "omnibus_risk": risk,
    }
    return pd.DataFrame(columns, log_evidence.columns)


def _exceedance(counts: np.ndarray) -> np.ndarray:
    """Dirichlet shares are normalised gamma variables, so it is enough to compare those."""

    def beats_the_others(quantile: float) -> np.ndarray:
        below = special.gammainc(counts, special.gammaincinv(counts, quantile)[:, None])
        np.fill_diagonal(below, 1)
        return below.prod(1)

    return integrate.quad_vec(beats_the_others, 0, 1, epsabs=1e-7)[0]
