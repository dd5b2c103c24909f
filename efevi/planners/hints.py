"""The facts about a plan's values that select quicker code. They never change what is asked."""

import math
from collections.abc import Collection
from typing import NamedTuple

import jax
import numpy as np

from efevi.model.belief import Belief
from efevi.model.model import Model, remembered
from efevi.planners import layouts
from efevi.planners.weights import Weights
from efevi.pytree import is_traced

FEW_STATES = 32
"""Beliefs over this many joint states stay dense, so that their support never recompiles."""


class Hints(NamedTuple):
    """The defaults assume nothing, and stand wherever a planner has no use for a fact."""

    has_bans: bool = True
    """False if no table of the model holds a −inf, a mask or a goal."""
    has_novelty: bool = True
    """False if the weight of novelty is 0, or nothing has counts."""
    has_epistemic: bool = True
    """False if every epistemic weight is 0."""
    is_path_certain: bool | None = False
    """Whether each action sequence fixes the path of the chain, or None if tracing hides that."""
    support: int = 0
    """A bound on the joint states that any posterior holds possible, or 0 for none."""


def find_hints(model: Model, belief: Belief, weights: Weights, wanted: Collection[str]) -> Hints:
    """Work the hints out from the values that the host can see. `wanted` names the optional ones.

    Raises
    ------
    ValueError
        If novelty has a weight but nothing to learn.
    """
    has_novelty, has_counts = _may_be_positive(weights.novelty), bool(model.pA or model.pB)
    if has_novelty and not has_counts and not is_traced(weights.novelty):
        raise ValueError("novelty needs Dirichlet counts. Give the model pA or pB.")
    return Hints(
        _has_bans(model),
        has_novelty and has_counts,
        "has_epistemic" not in wanted or any(map(_may_be_positive, weights.epistemic)),
        "is_path_certain" in wanted and is_path_certain(model, belief),
        support_bound(model, belief) if "support" in wanted else 0,
    )


def _may_be_positive(weight: float) -> bool:
    return isinstance(weight, jax.core.Tracer) or float(weight) > 0


@remembered
def _has_bans(model: Model) -> bool:
    tables = [table for table in (*(model.C or ()), model.reward) if table is not None]
    if model.goal is not None or model.action_mask is not None or is_traced(tables):
        return True
    return any(np.isneginf(np.asarray(table)).any() for table in tables)


def is_path_certain(model: Model, belief: Belief) -> bool | None:
    """One fact against it settles the matter, even if others are hidden."""
    if False in (facts := layouts.has_sure_moves(model)):
        return False
    facts = [*facts, *map(belief.is_known, model.structure.chain)]
    return False if False in facts else None if None in facts else True


def is_certain(model: Model, belief: Belief) -> bool:
    """Whether the host can see that nothing is hidden, and that no action has a random effect."""
    return all(map(belief.is_known, range(len(model.B)))) and bool(is_path_certain(model, belief))


def support_bound(model: Model, belief: Belief) -> int:
    """As `Hints.support`."""
    if is_traced(belief) or math.prod(factor.size for factor in model.factors) <= FEW_STATES:
        return 0
    now = math.prod(int(np.isfinite(np.asarray(b.values)).sum()) for b in belief.log_blocks)
    return layouts.rounded_up(max(now, layouts.widest_posterior(model)), least=5, step=8)
