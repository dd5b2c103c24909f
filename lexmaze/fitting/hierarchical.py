"""A group model, in which participants' parameters are drawn from a population, fitted by NUTS."""

import importlib.util
from typing import Any

import jax
import numpy as np
import pandas as pd

from lexmaze.fitting.estimation import Fit
from lexmaze.fitting.likelihood import log_probabilities
from lexmaze.fitting.parameters import PARAMETERS
from lexmaze.limits import JAX_SEED, Range, check_product

MAX_R_HAT = 1.05
MAX_CHAINS = 100
MAX_SAMPLES = 20_000_000
"""The limit on draws × chains × participants."""
GROUP = "(group)"


def check_sampling(participants: int, draws: int, chains: int, seed: int) -> None:
    """Refuse what would otherwise fail only after the participants have been fitted."""
    if participants < 2:
        raise ValueError("A hierarchical fit needs at least two participants.")
    Range(int, 10).read("draws", draws)
    Range(int, 2, MAX_CHAINS).read("chains", chains)
    JAX_SEED.read("seed", seed)
    check_product(MAX_SAMPLES, draws=draws, chains=chains, participants=participants)
    if not all(map(importlib.util.find_spec, ("numpyro", "arviz"))):
        raise ValueError("A hierarchical fit needs NumPyro and ArviZ: install efevi[bayes].")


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
    model = model or result.best_model
    if model not in result.rivals:
        raise ValueError(f"model must be one that was fitted: {', '.join(result.rivals)}.")
    names, people = result.rivals[model].free, list(result.posteriors[model])
    check_sampling(len(people), draws, chains, seed)
    if not names:
        raise ValueError(f"A hierarchical fit needs a free parameter, and {model} has none.")
    import arviz
    from numpyro import infer

    start = _starting_point(result, model)
    nuts = infer.NUTS(_group_model(result, model), init_strategy=infer.init_to_value(values=start))
    with jax.enable_x64(True):
        sampler = infer.MCMC(
            nuts,
            num_warmup=int(draws),
            num_samples=int(draws),
            num_chains=int(chains),
            chain_method="sequential",
            progress_bar=progress,
        )
        key = jax.random.PRNGKey(int(seed))
        sampler.run(key, extra_fields=("diverging", "energy", "num_steps"))
        data = arviz.from_numpyro(
            sampler,
            coords={"participant": people},
            dims={name: ["participant"] for name in names},
            log_likelihood=False,
        )
    for name in start:
        del data.posterior[name]
    data.posterior.attrs["model"] = model
    return data


def _starting_point(result: Fit, model: str) -> dict[str, np.ndarray]:
    """The sampled sites of `_group_model` that put every participant at their own mode."""
    modes = np.array([found.mode for found in result.posteriors[model].values()])
    spread = modes.std(0) + 0.1
    return {"mean": modes.mean(0), "spread": spread, "offset": (modes - modes.mean(0)) / spread}


def _group_model(result: Fit, model: str) -> Any:
    import numpyro
    from numpyro import distributions

    rival, people = result.rivals[model], pd.Index(result.posteriors[model])
    person = people.get_indexer(result.table["participant"])
    known = [PARAMETERS[name] for name in rival.free]
    centres, widths = np.array([(p.centre, p.prior_spread) for p in known]).T

    def group() -> None:
        mean = numpyro.sample("mean", distributions.Normal(centres, widths).to_event())
        spread = numpyro.sample("spread", distributions.HalfNormal(widths).to_event())
        standard = distributions.Normal(np.zeros((len(people), len(known)))).to_event()
        points = mean + spread * numpyro.sample("offset", standard)
        for place, (name, parameter) in enumerate(zip(rival.free, known, strict=True)):
            numpyro.deterministic(f"{name}_median", parameter.from_scale(mean[place]))
            numpyro.deterministic(f"{name}_spread", spread[place])
            numpyro.deterministic(name, parameter.from_scale(points[:, place]))
        values = rival.values_at(points[person])
        logs = log_probabilities(rival.maze, values, result.trials, result.worth)
        numpyro.factor("choices", logs.sum())

    return group


def summarise_hierarchical(data: Any) -> tuple[pd.DataFrame, list[str]]:
    """Posterior medians with 95% intervals and diagnostics, and what did not converge."""
    import arviz

    r_hats, sizes = arviz.rhat(data), arviz.ess(data)
    parts = []
    for name, draws in data.posterior.data_vars.items():
        quantiles = np.quantile(draws, (0.5, 0.025, 0.975), (0, 1))
        columns = {
            "participant": draws["participant"].values if draws.ndim > 2 else [GROUP],
            "parameter": name,
            **dict(zip(("estimate", "lower", "upper"), quantiles, strict=True)),
            "r_hat": np.ravel(r_hats[name]),
            "ess": np.ravel(sizes[name]),
        }
        parts.append(pd.DataFrame(columns))
    table = pd.concat(sorted(parts, key=len), ignore_index=True)
    unmixed = table[~(table["r_hat"] <= MAX_R_HAT)].groupby("parameter")["participant"]
    warnings = [
        f"NUTS did not converge on {name} for {', '.join(who)} (R-hat over {MAX_R_HAT})."
        for name, who in unmixed
    ]
    if divergent := int(data.sample_stats["diverging"].sum()):
        warnings.append(f"NUTS diverged in {divergent} draws, so its intervals may be wrong.")
    return table, warnings
