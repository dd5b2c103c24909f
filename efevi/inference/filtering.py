"""Exact Bayesian filtering, in the log domain so that no state is lost to underflow."""

from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from efevi.compilation import compiled
from efevi.errors import Status, check_type
from efevi.graph.edges import ACTION
from efevi.graph.nodes import Transition
from efevi.model.belief import Belief, read_belief
from efevi.model.events import INVALID, MISSING, Observation, read_action, read_observation
from efevi.model.model import LEAVES, Model, remembered, without_labels
from efevi.probability import joint, logs
from efevi.probability.joint import Axes, Block
from efevi.probability.tables import Sparse, Table, column_probs, likelihood, pick, rearrange
from efevi.pytree import as_vector, is_traced, map_alike, visible

LARGE_TABLE = 2**16

Action = Array | int | None
"""A joint index. None and `MISSING` stand for no action."""
Filtered = tuple[tuple[Block, ...], Array]
"""The blocks and the diagnostics of a posterior."""


def update(
    model: Model,
    belief: Any,
    observation: Any,
    action: Any = None,
    *,
    same_step: bool = False,
    factorised: bool = False,
) -> Belief:
    """Predict through `action`, if there is one, then condition on `observation`.

    Parameters
    ----------
    model : Model
    belief : Belief, list of vectors, dict by factor name, or None
        None stands for the prior D.
    observation : list, or dict by modality name
        For each modality an index, a label, None if it is missing, or a vector of weights w for
        soft evidence, whose likelihood is Σ w(o) p(o | states). In traced code, −1 is missing.
    action : int, label, or one of either per control, optional
        The action taken since `belief`. A model without choices steps by ``action=0``.
    same_step : bool
        Say that no time has passed. Only a model that moves without any choice needs this.
    factorised : bool
        Allow coupled factors with more than 2²² joint states to be held as separate marginals.

    Returns
    -------
    Belief
        The posterior, with the variational free energy of the observation.

    Raises
    ------
    ValueError
        If the observation has probability zero. Traced code gets `Belief.status` instead.
    """
    check_type("model", model, Model, "an efevi.Model")
    if same_step and action is not None:
        raise ValueError("An action takes a step, so it cannot go with same_step=True.")
    may_need_a_step = action is None and not same_step and belief is not None
    fault = _check_stands_still(model) if may_need_a_step and model.num_actions == 1 else None
    belief = read_belief(model, belief)
    seen = read_observation(model.structure, observation)
    taken = None if action is None else read_action(model.structure, action)
    posterior = filter_step(model, belief, seen, taken)
    if not (posterior.exact or factorised):
        check_joint_states(model)
    check_possible(posterior, model, belief, seen, taken)
    return posterior.with_fault(fault)


def _check_stands_still(model: Model) -> Array | None:
    """Refuse a model that moves by itself. If tracing hides that, return the status it earns."""
    # What is traced must not be remembered, since the model may outlive an inner trace.
    moves = (_moves_by_itself if is_traced(model.B) else _remembered_moves)(model)
    if is_traced(moves):
        return jnp.where(moves, Status.OUT_OF_RANGE, Status.OK)
    if moves:
        raise ValueError(
            "This model has no choices and its B moves, so without an action it is not clear "
            "whether time has passed. Pass action=0 to take a step before the observation, or "
            "same_step=True to add evidence to the same step."
        )
    return None


def _moves_by_itself(model: Model) -> Array | np.bool_:
    moves: Any = np.False_
    for f, (table, parents) in enumerate(zip(model.B, model.B_dependencies, strict=True)):
        table, (rows, *states) = jax.tree.map(visible, table), np.indices(table.shape, sparse=True)
        reached = table.indices if isinstance(table, Sparse) else rows
        left = states[parents.index(f)] if f in parents else -(table.shape[0] > 1)
        moves |= ((column_probs(table) > 0) & (reached != left)).any()
    return moves


_remembered_moves = remembered(_moves_by_itself)


def filter_step(model: Model, belief: Belief, seen: Observation, action: Action) -> Belief:
    """`update` on inputs already read, without waiting for it. The action may be `MISSING`."""
    tables = tables_to_filter(model, seen, action)
    return as_belief(filtered_blocks(tables, belief.log_blocks, seen, action), model, belief)


def tables_to_filter(model: Model, seen: Observation, action: Action) -> Model:
    """The model as `filtered_blocks` takes it for one step, which must have what it needs."""
    if is_traced(action):
        return _sensors_and_moves(model, None)
    taken = action if action is None or type(action) is int else int(np.asarray(action))
    if taken in (None, MISSING) and any(model.structure.A_action_dependencies):
        _check_needs_no_action(model, seen)
    return _sensors_and_moves(model, taken)


def as_belief(filtered: Filtered, model: Model, before: Belief) -> Belief:
    """The posterior that `filtered_blocks` made of the belief `before`."""
    exact = before.exact and _keeps_correlations(model, *[b.axes for b in before.log_blocks])
    return Belief(*filtered, model.structure, exact)


def _check_needs_no_action(model: Model, seen: Observation) -> None:
    for m, controls in enumerate(model.structure.A_action_dependencies):
        if controls and not is_traced(seen):
            soft = seen.log_weights[m] if seen.log_weights else None
            if seen.indices[m] >= 0 or (soft is not None and soft.min() < soft.max()):
                raise ValueError(
                    f"Modality {model.modalities[m].name!r} depends on the last action, and there "
                    "was none. Give the action, or None for this modality."
                )


def check_possible(
    posterior: Belief, model: Model, belief: Belief, seen: Observation, action: Action
) -> None:
    """If a step's observation could not be, raise, and name the first modality at fault."""
    if not posterior.is_impossible:
        return

    def fails_by(place: int) -> bool:
        so_far = seen.where(np.arange(len(model.A)) <= place)
        return filter_step(model, belief, so_far, action).is_impossible

    place = next(filter(fails_by, range(len(model.A))))
    modality, index = model.modalities[place], int(seen.indices[place])
    outcome = "The soft observation" if index < 0 else f"The outcome {modality.label(index)!r}"
    raise ValueError(
        f"{outcome} of modality {modality.name!r} has probability zero under the belief"
        f"{' and the modalities before it' if place else ''}. Check the observation and the "
        "action, or give A or D some probability there. The old belief is unchanged."
    )


@remembered
def _sensors_and_moves(model: Model, action: int | None) -> Model:
    """A and B alone, as each array passed costs time.

    Of a large B, only a known action's column: copying it out takes longer than filtering.
    """
    B = [
        table
        if action is None or column_probs(table).size <= LARGE_TABLE or is_traced(table)
        else _column(model, f, int(model.structure.factor_actions[action, f]))
        for f, table in enumerate(model.B)
    ]
    return without_labels(model).with_tables(
        **dict.fromkeys(LEAVES) | {"A": model.A, "B": tuple(B)}
    )


@remembered
def _column(model: Model, factor: int, column: int) -> Table:
    with jax.ensure_compile_time_eval():
        return rearrange(model.B[factor], itemgetter((..., slice(column, column + 1))))


def _links(model: Model) -> list[Axes]:
    return [*model.structure.dynamic_links, *model.A_dependencies]


def belief_groups(model: Model) -> tuple[Axes, ...]:
    """The factors that are filtered jointly."""
    return joint.fitting_groups(_sizes(model), _links(model))


@remembered
def check_joint_states(model: Model) -> None:
    """Refuse a model whose coupled factors cannot be filtered jointly."""
    joint.coupled_groups(_sizes(model), _links(model))


def _sizes(model: Model) -> dict[int, int]:
    return {place: factor.size for place, factor in enumerate(model.factors)}


@remembered
def _keeps_correlations(model: Model, *blocks: Axes) -> bool:
    return joint.within_groups([*_links(model), *blocks], belief_groups(model))


def prior_belief(model: Model) -> Belief:
    """D, laid out as every later belief is."""
    prior = read_belief(model, None)
    log_blocks = _regrouped(belief_groups(model), prior.log_blocks)
    return Belief(log_blocks, prior.diagnostics, model.structure, _keeps_correlations(model))


@compiled(static=1, group=lambda groups, log_blocks: log_blocks[0].values.shape)
def _regrouped(groups: tuple[Axes, ...], log_blocks: tuple[Block, ...]) -> tuple[Block, ...]:
    return tuple(joint.marginal(log_blocks, group, in_logs=True) for group in groups)


@compiled(group=lambda model, *_: model.structure)
def filtered_blocks(
    model: Model, before: tuple[Block, ...], seen: Observation, action: Action
) -> Filtered:
    """log q(x') = log p(y | x') + log Σ_x p(x' | x, u) q(x) − log p(y), and its diagnostics."""
    groups = belief_groups(model)
    prior = [joint.marginal(before, group, in_logs=True).values for group in groups]
    out_of_range = jnp.any(seen.indices == INVALID)
    taken = jnp.asarray(MISSING if action is None else action)
    if action is not None:
        prior = [block.values for block in predict(model, list(map(Block, groups, prior)), taken)]
        out_of_range |= (taken < MISSING) | (taken >= model.num_actions)
    if any(model.structure.A_action_dependencies):
        is_early = jnp.array(list(map(bool, model.structure.A_action_dependencies))) & (taken < 0)
        out_of_range |= jnp.any(is_early & (seen.indices >= 0))
        seen = seen.where(~is_early)

    # Soft evidence may have any scale, which must not swamp the digits of the prior.
    scales = jax.tree.map(logs.peak, seen.log_weights)
    seen = seen.replace(log_weights=jax.tree.map(jnp.subtract, seen.log_weights, scales))
    log_scale = sum(scale[0] for scale in jax.tree.leaves(scales))
    within, across = _messages(model, seen, taken, groups)
    posterior, by_group = zip(*map_alike(_condition, prior, within), strict=True)
    evidence = sum(by_group)
    for message in across:
        posterior, more = _condition_across(list(map(Block, groups, posterior)), message)
        evidence += more
    failed = evidence == -jnp.inf

    def settle(predicted: Array, conditioned: Array, message: Array) -> tuple[Array, Array]:
        kept = jnp.where(failed, predicted, conditioned)
        return kept, logs.expect(jnp.exp(kept), message)

    values, accuracies = zip(*map_alike(settle, prior, posterior, within), strict=True)
    blocks = list(map(Block, groups, values))
    accuracy = sum(accuracies) + sum(
        logs.expect(jnp.exp(joint.marginal(blocks, m.axes, in_logs=True).values), m.values)
        for m in across
    )
    status = jnp.where(failed, Status.IMPOSSIBLE_OBSERVATION, Status.OK)
    status = jnp.where(out_of_range, Status.OUT_OF_RANGE, status)
    return tuple(blocks), as_vector([0 - evidence - log_scale, 0 - accuracy - log_scale, status])


def predict(model: Model, blocks: Sequence[Block], action: Array) -> list[Block]:
    """Each block of log-probabilities one step on, unless the action is missing."""

    def inputs_of(group: Axes) -> tuple[list[Transition], Block]:
        # Parents are numbered from 0 and outputs from −1, so that groups of one shape look alike.
        parents = joint.union(model.B_dependencies[f] for f in group)
        steps = [
            Transition(
                ~place,
                (*map(parents.index, model.B_dependencies[f]), ACTION),
                model.B[f],
                model.structure.factor_actions[:, f],
            )
            for place, f in enumerate(group)
        ]
        before = joint.marginal(blocks, parents, in_logs=True)
        return steps, before.replace(axes=tuple(range(len(parents))))

    def move(inputs: tuple[list[Transition], Block], unmoved: Array) -> Array:
        steps = [step.given({ACTION: action}) for step in inputs[0]]
        after = joint.predict(steps, inputs[1:], [step.output for step in steps], in_logs=True)
        return jnp.where(action >= 0, after.values, unmoved)

    groups = [block.axes for block in blocks]
    moved = map_alike(move, map(inputs_of, groups), [block.values for block in blocks])
    return list(map(Block, groups, moved))


def _messages(
    model: Model, seen: Observation, action: Array, groups: Sequence[Axes]
) -> tuple[list[Array], list[Block]]:
    """The log-likelihood on each group, and those that read more than one."""
    soft = seen.log_weights or [None] * len(model.A)
    columns = pick(jnp.asarray(model.structure.modality_actions), action)
    tables = [
        rearrange(model.A[m], partial(pick, index=columns[m], axis=-1)) if controls else model.A[m]
        for m, controls in enumerate(model.structure.A_action_dependencies)
    ]
    values = map_alike(_log_likelihood, tables, jnp.unstack(seen.indices), soft)
    within = {group: jnp.zeros([model.factors[f].size for f in group]) for group in groups}
    across = []
    for message in map(Block, model.A_dependencies, values):
        home = next((group for group in groups if {*message.axes} <= {*group}), None)
        if home is None:
            across.append(message)
        else:
            within[home] += message.aligned(home)
    return list(within.values()), across


def _log_likelihood(table: Table, index: Array, log_weights: Array | None) -> Array:
    """log p(y | x), or for soft evidence log Σ_y w(y) p(y | x)."""
    if log_weights is None:
        return logs.log(jnp.where(index >= 0, likelihood(table, index), 1))
    if isinstance(table, Sparse):
        return logs.logsumexp(logs.log(table.probs) + pick(log_weights, table.indices), 0)
    by_state = table.reshape(len(table), 1, -1).T
    return logs.log_matmul(by_state, log_weights[None, :, None]).reshape(table.shape[1:])


def _condition(prior: Array, message: Array) -> tuple[Array, Array]:
    """The log posterior and the log evidence."""
    log_evidence = logs.logsumexp(prior + message)
    return prior + message - logs.finite(log_evidence), log_evidence


def _condition_across(blocks: Sequence[Block], message: Block) -> tuple[tuple[Array, ...], Array]:
    """Multiply in a likelihood that spans blocks. Each sees it averaged over the others."""
    conditioned = [block.values for block in blocks]
    for place, block in enumerate(blocks):
        if own := tuple(f for f in message.axes if f in block.axes):
            outside = tuple(f for f in message.axes if f not in own)
            others = joint.marginal(blocks, outside, in_logs=True).aligned(message.axes)
            summed = tuple(map(message.axes.index, outside))
            averaged = Block(own, logs.logsumexp(message.values + others, summed))
            conditioned[place], evidence = _condition(block.values, averaged.aligned(block.axes))
    return tuple(conditioned), evidence
