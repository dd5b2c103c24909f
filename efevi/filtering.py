"""Exact Bayesian filtering, in the log domain so that no state is lost to underflow."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from efevi.errors import Status, check_type
from efevi.graph.edges import ACTION
from efevi.graph.nodes import Transition
from efevi.model.belief import AnyBelief, Belief, blocks_of, read_belief
from efevi.model.events import INVALID, MISSING, Observation, read_action, read_observation
from efevi.model.model import TABLES, Model, remembered
from efevi.model.structure import Structure
from efevi.probability import joint, logs
from efevi.probability.joint import Axes, Block, Conditional
from efevi.probability.tables import Table, column_probs, likelihood, rearrange
from efevi.pytree import is_traced, map_alike

MAX_JOINT_STATES = 2**22
"""Coupled factors with more joint states than this are filtered as separate marginals."""
LARGE_TABLE = 2**16


def update(model: Model, belief: Any, observation: Any, action: Any = None) -> Belief:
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
        The action taken since `belief`.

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
    belief = read_belief(model, belief)
    seen = read_observation(model.structure, observation)
    taken = None if action is None else read_action(model.structure, action)
    posterior = filter_step(model, belief, seen, taken)
    check_possible(posterior, model, belief, seen, taken)
    return posterior


def filter_step(model: Model, belief: AnyBelief, seen: Observation, action: Any) -> Belief:
    """`update` on inputs already read, without waiting for it. The action may be `MISSING`."""
    tables, large = _tables_to_filter(model)
    if large and action is not None and not is_traced(action):
        tables = _for_one_action(tables, large, int(action))
    return _update(tables, belief, seen, action)


def check_possible(
    posterior: Belief, model: Model, belief: AnyBelief, seen: Observation, action: Any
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
def _tables_to_filter(model: Model) -> tuple[Model, list[int]]:
    """A and B alone, as each array passed costs time, and the factors whose B is large."""
    large = [f for f, b in enumerate(model.B) if _is_large_with_actions(b)]
    return model.with_tables(**dict.fromkeys({*TABLES} - {"A", "B"})), large


def _is_large_with_actions(table: Table) -> bool:
    entries = column_probs(table).size
    return entries > LARGE_TABLE and table.shape[-1] > 1 and not is_traced(table)


def _for_one_action(model: Model, factors: Sequence[int], action: int) -> Model:
    """Keep one action's columns. Copying them out takes longer than filtering, so do it once."""
    B = list(model.B)
    for f in factors:
        column = int(model.structure.factor_actions[action, f])
        if (f, column) not in model.facts:
            with jax.ensure_compile_time_eval():
                model.facts[f, column] = rearrange(B[f], itemgetter((..., column, None)))
        B[f] = model.facts[f, column]
    return model.with_tables(B=tuple(B))


def belief_groups(structure: Structure) -> tuple[tuple[Axes, ...], bool]:
    """The factors that are filtered jointly, and whether that keeps every correlation."""
    links = [*structure.dynamic_links, *structure.A_dependencies]
    sizes = {place: factor.size for place, factor in enumerate(structure.factors)}
    groups = joint.fitting_groups(sizes, links, MAX_JOINT_STATES)
    return groups, joint.within_groups(links, groups)


@jax.jit
def prior_belief(model: Model) -> Belief:
    """D, laid out as every later belief is."""
    groups, exact = belief_groups(model.structure)
    blocks = [joint.marginal(blocks_of(model.D, in_logs=True), g, in_logs=True) for g in groups]
    return Belief.of(blocks, model.structure, exact)


@jax.jit
def _update(model: Model, belief: AnyBelief, seen: Observation, action: Any) -> Belief:
    groups, exact = belief_groups(model.structure)
    before = blocks_of(belief, in_logs=True)
    exact &= getattr(belief, "exact", True) and joint.within_groups(
        [b.axes for b in before], groups
    )
    prior = [joint.marginal(before, group, in_logs=True).values for group in groups]
    out_of_range = jnp.any(seen.indices == INVALID)
    if action is not None:
        prior = _predict(model, list(map(Block, groups, prior)), action)
        out_of_range |= (action < MISSING) | (action >= model.num_actions)

    within, across = _messages(model, seen, groups)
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
    return Belief.of(
        blocks,
        model.structure,
        exact,
        free_energy=0 - evidence,
        inaccuracy=0 - accuracy,
        status=jnp.where(out_of_range, Status.OUT_OF_RANGE, status),
    )


def _predict(model: Model, blocks: Sequence[Block], action: Array) -> list[Array]:
    """Each block's values one step on, unless the action is missing."""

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
        after = joint.push_all(steps, inputs[1], [step.output for step in steps], in_logs=True)
        return jnp.where(action >= 0, after.values, unmoved)

    return map_alike(move, [inputs_of(b.axes) for b in blocks], [b.values for b in blocks])


def _messages(
    model: Model, seen: Observation, groups: Sequence[Axes]
) -> tuple[list[Array], list[Block]]:
    """The log-likelihood on each group, and those that read more than one."""
    soft = seen.evidence or [None] * len(model.A)
    values = map_alike(_log_likelihood, model.A, jnp.unstack(seen.indices), soft)
    within = {group: jnp.zeros([model.factors[f].size for f in group]) for group in groups}
    across = []
    for message in map(Block, model.A_dependencies, values):
        home = next((group for group in groups if {*message.axes} <= {*group}), None)
        if home is None:
            across.append(message)
        else:
            within[home] += message.aligned(home)
    return list(within.values()), across


def _log_likelihood(table: Table, index: Array, weights: Array | None) -> Array:
    if weights is None:
        return logs.log(jnp.where(index >= 0, likelihood(table, index), 1))
    sensor = Conditional("outcome", tuple(range(table.ndim - 1)), table)
    return logs.log(joint.pull(sensor, Block(("outcome",), jnp.asarray(weights, float))).values)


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
