"""Exact Bayesian filtering, in the log domain so that no state is lost to underflow."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from efevi.errors import Status
from efevi.model.belief import AnyBelief, Belief, blocks_of, read_belief
from efevi.model.events import INVALID, MISSING, Observation, read_action, read_observation
from efevi.model.model import Model
from efevi.model.structure import Structure
from efevi.probability import joint, logs
from efevi.probability.joint import Axes, Block, Conditional
from efevi.probability.tables import likelihood, pick, rearrange

MAX_JOINT_STATES = 2**22
"""Coupled factors with more joint states than this are filtered as separate marginals."""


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
    belief = read_belief(model, belief)
    seen = read_observation(model.structure, observation)
    taken = None if action is None else read_action(model.structure, action)
    posterior = _update(model, belief, seen, taken)
    if isinstance(posterior.culprit, np.ndarray) and (place := int(posterior.culprit) - 1) >= 0:
        modality, index = model.modalities[place], int(seen.indices[place])
        outcome = "The soft observation" if index < 0 else f"The outcome {modality.label(index)!r}"
        raise ValueError(
            f"{outcome} of modality {modality.name!r} has probability zero under the belief"
            f"{' and the modalities before it' if place else ''}. Check the observation and the "
            "action, or give A or D some probability there. The old belief is unchanged."
        )
    return posterior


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
    blocks = tuple(
        joint.marginal(blocks_of(model.D, in_logs=True), g, in_logs=True) for g in groups
    )
    return Belief.of(blocks, model.structure, exact)


@jax.jit
def _update(model: Model, belief: AnyBelief, seen: Observation, action: Any) -> Belief:
    groups, exact = belief_groups(model.structure)
    before = blocks_of(belief, in_logs=True)
    exact &= getattr(belief, "exact", True) and joint.within_groups(
        [b.axes for b in before], groups
    )
    prior = [joint.marginal(before, group, in_logs=True) for group in groups]
    out_of_range = jnp.any(seen.indices == INVALID)
    if action is not None:
        moved = _predict(model, prior, action)
        prior = jax.tree.map(partial(jnp.where, action >= 0), moved, prior)
        out_of_range |= (action < MISSING) | (action >= model.num_actions)

    messages = [_log_likelihood(model, seen, m) for m in range(len(model.A))]
    posterior, evidence = prior, []
    for message in messages:
        posterior, log_evidence = _condition(posterior, message)
        evidence.append(log_evidence)
    impossible = jnp.stack(evidence) == -jnp.inf
    failed = impossible.any()
    posterior = jax.tree.map(partial(jnp.where, failed), prior, posterior)
    probs = [Block(block.axes, jnp.exp(block.values)) for block in posterior]
    accuracy = sum(logs.expect(joint.marginal(probs, m.axes).values, m.values) for m in messages)
    status = jnp.where(failed, Status.IMPOSSIBLE_OBSERVATION, Status.OK)
    return Belief.of(
        posterior,
        model.structure,
        exact,
        free_energy=0 - jnp.stack(evidence).sum(),
        inaccuracy=0 - accuracy,
        status=jnp.where(out_of_range, Status.OUT_OF_RANGE, status),
        culprit=jnp.where(failed, 1 + jnp.argmax(impossible), 0),
    )


def _predict(model: Model, blocks: Sequence[Block], action: Array) -> list[Block]:
    """One step forward. While both are in play, factor f is called ~f before the step."""
    columns = pick(jnp.asarray(model.structure.factor_actions), action)
    steps = {
        f: Conditional(
            f,
            tuple(~parent for parent in model.B_dependencies[f]),
            rearrange(table, partial(pick, index=columns[f], axis=-1)),
        )
        for f, table in enumerate(model.B)
    }
    before = [Block(tuple(~f for f in block.axes), block.values) for block in blocks]
    return joint.predict(steps, before, [block.axes for block in blocks], in_logs=True)


def _log_likelihood(model: Model, seen: Observation, modality: int) -> Block:
    table, parents = model.A[modality], model.A_dependencies[modality]
    if seen.evidence is not None and seen.evidence[modality] is not None:
        weights = Block(("outcome",), jnp.asarray(seen.evidence[modality], float))
        chances = joint.pull(Conditional("outcome", parents, table), weights).values
    else:
        index = seen.indices[modality]
        chances = jnp.where(index >= 0, likelihood(table, index), 1)
    return Block(parents, logs.log(chances))


def _condition(blocks: Sequence[Block], message: Block) -> tuple[list[Block], Array]:
    """Multiply in a likelihood. A block sees it averaged over any other blocks that it reads."""
    conditioned, log_evidence = [], message.values
    for block in blocks:
        if set(block.axes) & set(message.axes):
            outside = tuple(f for f in message.axes if f not in block.axes)
            local = message
            if outside:
                others = joint.marginal(blocks, outside, in_logs=True).aligned(message.axes)
                averaged = logs.logsumexp(
                    message.values + others, tuple(map(message.axes.index, outside))
                )
                local = Block(tuple(f for f in message.axes if f in block.axes), averaged)
            product = block.values + local.aligned(block.axes)
            log_evidence = logs.logsumexp(product)
            block = Block(block.axes, product - logs.finite(log_evidence))
        conditioned.append(block)
    return conditioned, log_evidence
