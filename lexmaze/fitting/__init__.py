"""Fit the lexical T-maze to participants' choices."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lexmaze.fitting.choices import Trials
    from lexmaze.fitting.designs import default_design
    from lexmaze.fitting.estimation import Fit, fit
    from lexmaze.fitting.files import read_trials
    from lexmaze.fitting.hierarchical import fit_hierarchical
    from lexmaze.fitting.likelihood import log_likelihood, replay
    from lexmaze.fitting.plots import plot_hint_rates, plot_predictions, plot_recovery
    from lexmaze.fitting.predictions import hint_probability
    from lexmaze.fitting.recovery import Recovery, recover
    from lexmaze.fitting.simulation import simulate

__all__ = [
    "Fit",
    "Recovery",
    "Trials",
    "default_design",
    "fit",
    "fit_hierarchical",
    "hint_probability",
    "log_likelihood",
    "plot_hint_rates",
    "plot_predictions",
    "plot_recovery",
    "read_trials",
    "recover",
    "replay",
    "simulate",
]
_MODULES = (
    *("choices", "files", "designs", "likelihood", "predictions", "simulation"),
    *("estimation", "recovery", "hierarchical", "plots"),
)


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command line starts without pandas and Matplotlib."""
    if name in __all__:
        for module in _MODULES:
            if found := getattr(importlib.import_module(f"{__name__}.{module}"), name, None):
                return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
