"""A group model, in which participants' parameters are drawn from a population, fitted by NUTS."""

from typing import Any

from efevi.fitting import check_sampler, fit_group
from lexmaze.fitting.estimation import Fit
from lexmaze.limits import JAX_SEED, Range, check_product

MAX_R_HAT = 1.05
MAX_CHAINS = 100
MAX_SAMPLES = 20_000_000
"""The limit on draws × chains × participants."""
GROUP = "(group)"


def check_sampling(participants: int, draws: int, chains: int, seed: int) -> None:
    """Refuse what would otherwise fail only after the participants have been fitted."""
    Range(int, 10).read("draws", draws)
    Range(int, 2, MAX_CHAINS).read("chains", chains)
    JAX_SEED.read("seed", seed)
    check_product(MAX_SAMPLES, draws=draws, chains=chains, participants=participants)
    check_sampler(participants)


def fit_hierarchical(
    result: Fit,
    model: str | None = None,
    *,
    draws: int = 500,
    chains: int = 2,
    seed: int = 0,
    progress: bool = False,
) -> Any:
    """Sample the group model with NUTS.

    On its fitted scale each free parameter is Normal(mean, spread) across participants. The mean
    has the prior of `fit`, and the spread is half-normal with that prior's standard deviation.

    Parameters
    ----------
    result : Fit
        Gives the trials, the free parameters and the starting point.
    model : str, optional
        By default, the one with the highest evidence.
    draws : int
        Per chain, after as many steps of warm-up.
    chains, seed : int
    progress : bool

    Returns
    -------
    ArviZ data
        Its posterior has each parameter by participant, with ``NAME_median`` for the population
        on the natural scale and ``NAME_spread`` on the fitted one.
    """
    check_sampling(result.table["participant"].nunique(), draws, chains, seed)
    sizes: dict[str, Any] = {"draws": draws, "warmup": draws, "chains": chains, "seed": seed}
    return fit_group(result.general, model, **sizes, progress=progress)
