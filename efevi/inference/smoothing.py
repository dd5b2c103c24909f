"""Beliefs about every step of a trial, given all of its observations."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from efevi.compilation import compiled
from efevi.errors import check_memory, check_type
from efevi.inference.filtering import (
    check_joint_states,
    check_possible,
    filter_step,
    predict,
    prior_belief,
)
from efevi.model.belief import Belief
from efevi.model.events import MISSING, Observation, stack_actions, stack_observations
from efevi.model.model import Model, without_labels
from efevi.model.structure import Structure, position
from efevi.probability import joint, logs
from efevi.probability.joint import Block
from efevi.pytree import PyTree, Record, first_rows, is_traced, static, visible


class Smoothed(Record):
    """The result of `smooth`. Index it by a factor's name or number for that factor's marginals.

    Attributes
    ----------
    marginals : list of arrays, shape (observations, states)
        For each factor, its distribution at each observation.
    log_evidence : scalar
        log p(observations | actions).
    status : scalar
        An `efevi.Status`, for compiled code: the worst of any step.
    exact : bool
        False if coupled factors were too large to hold jointly, and `factorised` allowed that.
    """

    marginals: list[Array]
    log_evidence: Array
    status: Array
    structure: Structure = static(repr=False)
    exact: bool = static()

    def __getitem__(self, factor: int | str) -> Array:
        return self.marginals[position(self.structure.factors, factor, "factor")]


class _Filtered(NamedTuple):
    log_blocks: tuple[Block, ...]
    free_energy: Float[Array, "*steps"]
    status: Int[Array, "*steps"]


def smooth(model: Model, observations: Any, actions: Any, *, factorised: bool = False) -> Smoothed:
    """q(x_t | all observations and actions), from the prior D, in time linear in the steps.

    A forward pass filters, and a backward pass corrects each belief by the one after it:

        q(x_t | all) = q(x_t) Σ_x' p(x' | x_t, u_t) q(x' | all) / Σ_x p(x' | x, u_t) q(x)

    Parameters
    ----------
    model : Model
    observations : list, DataFrame, or int array of shape (observations, modalities)
        Each entry of a list is as for `update`. In an array, −1 is missing.
    actions : list or int array
        Those between the observations, so one fewer. None or −1 means that no step was taken.
    factorised : bool
        As for `update`.

    Raises
    ------
    ValueError
        If an observation has probability zero. Traced code gets `Smoothed.status` instead.
    """
    check_type("model", model, Model, "an efevi.Model")
    seen = stack_observations(model.structure, observations)
    taken, count = stack_actions(model.structure, actions), len(seen.indices)
    if len(taken) != count - 1:
        raise ValueError(
            f"{count} observations need the {count - 1} actions between them, not {len(taken)}."
        )
    if not factorised:
        check_joint_states(model)
    prior = prior_belief(model)
    numbers = sum(math.prod(block.values.shape) for block in prior.log_blocks)
    check_memory(f"Smoothing {count:,} steps", 16 * count * numbers, "Smooth a shorter stretch.")

    # Steps without an action or an observation change nothing, and let many lengths share code.
    length = count + -count % max(16, 2 ** (count.bit_length() - 3))
    events = Observation(
        _padded(seen.indices, 0, length, MISSING),
        jax.tree.map(lambda soft: _padded(soft, 0, length, 0), seen.log_weights),
    )
    before = _padded(taken, 1, length, MISSING)
    marginals, filtered = _smooth(without_labels(model), events, before)
    free_energy, statuses = (visible(part)[:count] for part in filtered[1:])
    if not is_traced(statuses) and statuses.any():
        step = int(statuses.nonzero()[0][0])
        earlier = jax.tree.map(lambda part: np.asarray(part)[step - 1], filtered.log_blocks)
        belief = prior.replace(log_blocks=earlier) if step else prior
        _raise_at(
            step, model, belief, jax.tree.map(lambda part: part[step], events), int(before[step])
        )
    return Smoothed(
        [first_rows(marginal, count) for marginal in marginals],
        0 - free_energy.sum(),
        statuses.max(),
        model.structure,
        prior.exact,
    )


def _padded(rows: PyTree, leading: int, length: int, value: int) -> PyTree:
    widths = [(leading, length - leading - len(rows))] + [(0, 0)] * (rows.ndim - 1)
    return (jnp if is_traced(rows) else np).pad(rows, widths, constant_values=value)


@compiled(group=lambda model, *_: model.structure)
def _smooth(
    model: Model, seen: Observation, actions: Int[Array, " steps"]
) -> tuple[list[Float[Array, "steps _"]], _Filtered]:
    """The smoothed marginals and the filtered beliefs. Each action precedes its observation."""

    def forward(before: Belief, event: tuple[Observation, Array]) -> tuple[Belief, _Filtered]:
        after = filter_step(model, before, *event)
        kept = _Filtered(after.log_blocks, after.free_energy, after.status)
        return before.replace(log_blocks=after.log_blocks), kept

    def backward(
        later: list[Block], step: tuple[_Filtered, Array]
    ) -> tuple[list[Block], list[Array]]:
        # The formula above is the transpose of the derivative of the prediction, in logs.
        filtered, action = step
        pull_back = jax.vjp(lambda blocks: predict(model, blocks, action), [*filtered.log_blocks])[
            1
        ]
        now = jax.tree.map(logs.normalise, pull_back(later)[0])
        return now, [joint.marginal(now, [factor]).values for factor in range(len(model.B))]

    last, filtered = lax.scan(forward, prior_belief(model), (seen, actions))
    steps = (filtered, jnp.append(actions[1:], MISSING))
    return lax.scan(backward, jax.tree.map(jnp.exp, [*last.log_blocks]), steps, reverse=True)[
        1
    ], filtered


def _raise_at(step: int, model: Model, belief: Belief, seen: Observation, action: int) -> None:
    """Filter one step again on the host, which says what is wrong with it."""
    try:
        check_possible(filter_step(model, belief, seen, action), model, belief, seen, action)
    except ValueError as error:
        raise ValueError(f"At observation {step}, counting from 0: {error}") from None
