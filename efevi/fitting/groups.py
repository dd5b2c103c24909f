"""A hierarchical model with covariates, sampled by NumPyro's NUTS."""

import importlib.util
import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from jax import lax

from efevi.errors import check_memory, check_type, whole_number
from efevi.fitting.data import Layout
from efevi.fitting.estimation import progress_bar
from efevi.fitting.population import Density, Draw
from efevi.fitting.priors import Priors
from efevi.fitting.result import Fit
from efevi.fitting.sampler import Sampler

MAX_R_HAT = 1.01
GROUP = "(group)"


class _Covariates(NamedTuple):
    names: list[str]
    design: np.ndarray
    """For each person a 1, then a 0 or 1 for each category and a z-score for each number."""
    units: np.ndarray
    """What 1 in each column of covariates is, in the data's own units."""


def fit_group(
    result: Fit,
    model: str | None = None,
    *,
    covariates: str | Sequence[str] = (),
    draws: int = 1000,
    warmup: int = 200,
    chains: int = 2,
    max_tree_depth: int = 10,
    seed: int = 0,
    progress: bool = True,
) -> Any:
    """Sample a model in which participants' parameters come from one population.

    On its fitted scale, each parameter is Normal(mean + Σ effect × covariate, spread) across
    people. The mean has the prior of `fit`. With that prior's standard deviation, the spread is
    half-normal, and an effect is normal around 0, per standard deviation of a numeric covariate.

    Parameters
    ----------
    result : Fit
    model : str, optional
        By default, the one with the highest evidence.
    covariates : list of str
        Columns of the data that have one value for each participant. Each category is set against
        the first, in the order of a `pandas.Categorical` or else in sorted order.
    draws, warmup : int
        For each chain.
    chains, seed : int
    max_tree_depth : int
        A draw takes fewer than 2 to this power gradients. Where the data identify every
        parameter, 3 is enough and saves time.
    progress : bool

    Returns
    -------
    ArviZ data
        Its posterior has each parameter by participant. ``NAME_median`` is the population's, in
        the first category and at the mean of any number. ``NAME_spread`` and ``NAME_effect``, by
        covariate and per unit of it, are on the fitted scale.
    """
    check_type("result", result, Fit, "the Fit that efevi.fit returned")
    model = result.best_model if model is None else model
    objective, found = result.of(model)
    draws, warmup = whole_number("draws", draws, 10), whole_number("warmup", warmup, 10)
    chains, seed = whole_number("chains", chains, 2), whole_number("seed", seed, 0)
    depth = whole_number("max_tree_depth", max_tree_depth)
    check_sampler(len(found.modes))
    if not objective.rival.priors:
        raise ValueError(f"A hierarchical fit needs a free parameter, and {model} has none.")
    check_memory("The draws", 32 * draws * chains * found.modes.size, "Take fewer draws or chains.")
    known = _read_covariates(objective.data.layout, covariates)

    with objective.precision():
        density = Density(found, known.design)
        with progress_bar("Sampling", progress, total=chains * (warmup + draws)) as bar:
            sampler = Sampler(objective, density, warmup, draws, depth)
            positions, stats = sampler.run(chains, seed, bar.update)
        unpack = jax.jit(lambda chain: lax.map(lambda x: density.unpack(x)[0], chain))
        sampled = jax.tree.map(lambda *each: np.stack(each), *map(unpack, positions))
    posterior, dims = _named(objective.rival.priors, sampled, known)
    coords = {"participant": list(objective.data.layout.participants), "covariate": known.names}
    data = _as_arviz({"posterior": posterior, "sample_stats": stats}, coords, dims)
    data.posterior.attrs["model"] = model
    return data


def check_sampler(participants: int) -> None:
    """Refuse a hierarchical fit that could not start."""
    if participants < 2:
        raise ValueError("A hierarchical fit needs at least two participants.")
    if not all(map(importlib.util.find_spec, ("numpyro", "arviz"))):
        raise ValueError("A hierarchical fit needs NumPyro and ArviZ: install efevi[bayes].")


def _read_covariates(layout: Layout, names: str | Sequence[str]) -> _Covariates:
    columns, units = {}, []
    for name in [names] if isinstance(names, str) else names:
        values = layout.by_participant(name)
        if values.nunique() < 2:
            raise ValueError(f"The covariate {name!r} is the same for everybody.")
        if pd.api.types.is_numeric_dtype(values) and values.nunique() > 2:
            values = layout.numbers(name, values.index.to_numpy())
            columns[name] = (values - values.mean()) / values.std()
            units.append(values.std())
            continue
        for level in pd.Categorical(values).remove_unused_categories().categories[1:]:
            columns[f"{name}={level}"] = (values == level).to_numpy(float)
            units.append(1.0)
    design = np.column_stack([np.ones(len(layout.participants)), *columns.values()])
    if np.linalg.matrix_rank(design) < design.shape[1]:
        raise ValueError(f"One of the covariates {list(columns)} follows from the others.")
    return _Covariates(list(columns), design, np.array(units))


def _named(priors: Priors, sampled: Draw, known: _Covariates) -> tuple[dict, dict]:
    """The draws by name, on the parameters' own scales, and the names of their last axes."""
    posterior, dims = {}, {}
    for place, (name, prior) in enumerate(priors.items()):
        coefficients = sampled.coefficients[..., place]
        posterior[name], dims[name] = prior.at(sampled.people[..., place]), ["participant"]
        posterior[f"{name}_median"] = prior.at(coefficients[..., 0])
        posterior[f"{name}_spread"] = prior.spread * sampled.spread[..., place]
        if known.names:
            posterior[f"{name}_effect"] = prior.spread * coefficients[..., 1:] / known.units
            dims[f"{name}_effect"] = ["covariate"]
    return dict(sorted(posterior.items())), dims


def _as_arviz(groups: dict[str, Any], coords: dict[str, Any], dims: dict[str, Any]) -> Any:
    import arviz

    # ArviZ 1 takes the groups as one dictionary, and earlier releases take each by name.
    if "posterior" in inspect.signature(arviz.from_dict).parameters:
        return arviz.from_dict(**groups, coords=coords, dims=dims)
    return arviz.from_dict(groups, coords=coords, dims=dims)


def summarise_group(data: Any, max_r_hat: float = MAX_R_HAT) -> tuple[pd.DataFrame, list[str]]:
    """A table of posterior medians, 95% intervals and diagnostics, and what did not converge.

    The rows of the population have ``(group)`` for their participant.
    """
    import arviz

    r_hats, sizes = arviz.rhat(data), arviz.ess(data)
    parts = []
    for name, draws in data.posterior.data_vars.items():
        quantiles = np.quantile(draws, (0.5, 0.025, 0.975), (0, 1)).reshape(3, -1)
        effects = draws["covariate"].values if "covariate" in draws.dims else []
        columns = {
            "participant": draws["participant"].values if "participant" in draws.dims else GROUP,
            "parameter": [f"{name}[{covariate}]" for covariate in effects] or name,
            **dict(zip(("estimate", "lower", "upper"), quantiles, strict=True)),
            "r_hat": np.ravel(r_hats[name]),
            "ess": np.ravel(sizes[name]),
        }
        parts.append(pd.DataFrame(columns))
    parts.sort(key=lambda part: part["participant"].iloc[0] != GROUP)
    table = pd.concat(parts, ignore_index=True)
    unmixed = table[~(table["r_hat"] <= max_r_hat)].groupby("parameter")["participant"]
    warnings = [
        f"NUTS did not converge on {name} for {', '.join(map(str, who))} (R-hat over {max_r_hat})."
        for name, who in unmixed
    ]
    if divergent := int(data.sample_stats["diverging"].sum()):
        warnings.append(f"NUTS diverged in {divergent} draws, so its intervals may be wrong.")
    return table, warnings
