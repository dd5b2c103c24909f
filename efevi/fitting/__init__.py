"""Fit agents, and any rival models, to people's choices."""

import importlib
from typing import TYPE_CHECKING, Any

from efevi.agents.replay import Replay, replay
from efevi.fitting.priors import LogitNormal, LogNormal, Normal

if TYPE_CHECKING:
    from efevi.fitting.data import Trials
    from efevi.fitting.estimation import fit, progress_bar
    from efevi.fitting.groups import check_sampler, fit_group, summarise_group
    from efevi.fitting.recovery import Recovery, Study, recover
    from efevi.fitting.result import Fit
    from efevi.fitting.rivals import AgentModel, Likelihood
    from efevi.fitting.selection import select_models
    from efevi.fitting.simulation import simulate

__all__ = [
    "AgentModel",
    "Fit",
    "Likelihood",
    "LogNormal",
    "LogitNormal",
    "Normal",
    "Recovery",
    "Replay",
    "Study",
    "Trials",
    "check_sampler",
    "fit",
    "fit_group",
    "progress_bar",
    "recover",
    "replay",
    "select_models",
    "simulate",
    "summarise_group",
]
_MODULES = (
    "rivals",
    "data",
    "selection",
    "result",
    "estimation",
    "simulation",
    "recovery",
    "groups",
)


def __getattr__(name: str) -> Any:
    """Import on first use, so that `replay` and the priors need no pandas."""
    if name in __all__:
        for module in _MODULES:
            if found := getattr(importlib.import_module(f"{__name__}.{module}"), name, None):
                return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
