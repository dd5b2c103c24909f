"""A model as one factor and one modality, on the host. The first factor changes slowest."""

import functools
import math
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Float

from efevi.model.model import Model
from efevi.model.structure import Dependencies, Structure
from efevi.probability.draws import Draws, draw_all, without_zeros
from efevi.probability.joint import Conditional
from efevi.probability.tables import Sparse, Table
from efevi.pytree import is_traced

MOST_JOINT_VALUES = 2**31 - 1


def exact_tables(tables: Sequence[Table]) -> list[Sparse]:
    """Sparse tables in float64, whose columns sum to 1 in that precision too."""
    sparse = map(without_zeros, tables)
    return [table.replace(probs=table.probs / table.probs.sum(0, dtype=float)) for table in sparse]


def joint_moves(structure: Structure, B: Sequence[Sparse]) -> Sparse:
    """p(x' | x, u), with entries of shape (moves, states, actions)."""
    return _joint_table(structure, B, structure.B_dependencies, structure.factor_actions)


def joint_emissions(structure: Structure, A: Sequence[Sparse]) -> Sparse:
    """p(y | x', u), with entries of shape (emissions, states, actions or 1)."""
    columns = structure.modality_actions[: None if any(structure.A_action_dependencies) else 1]
    return _joint_table(structure, A, structure.A_dependencies, columns)


def joint_prior(model: Model) -> Float[np.ndarray, " states"]:
    prior = functools.reduce(np.kron, [np.asarray(d, float) for d in model.D])
    return prior / prior.sum()


def joint_rewards(model: Model, moves: Sparse) -> Float[np.ndarray, "states actions"]:
    """What each action is expected to pay in each state: its reward, and C of what follows.

    It is −inf where the action is masked, or risks a forbidden outcome.
    """
    structure = model.structure
    *states, actions = np.indices((*_sizes(structure), model.num_actions), sparse=True)
    shape = np.broadcast_shapes(actions.shape, *(values.shape for values in states))

    def spread(table: object, factors: Sequence[int]) -> np.ndarray:
        return np.asarray(table)[*(states[f] for f in factors), actions]

    rewards: np.ndarray = np.zeros(shape)
    if model.reward is not None:
        rewards += spread(model.reward, structure.reward_dependencies)
    if model.action_mask is not None:
        rewards += np.where(spread(model.action_mask, structure.mask_dependencies), 0, -np.inf)
    rewards = rewards.reshape(-1, model.num_actions)
    for m, preferences in enumerate(model.C or ()):
        if preferences is not None:
            sensor = (exact_tables([model.A[m]]), [structure.A_dependencies[m]])
            draws = _draws(structure, *sensor, structure.modality_actions[:, [m]])
            on_arrival = draws.mean(np.asarray(preferences)[draws.values["drawn", 0]])
            met = on_arrival.reshape(rewards.shape)[moves.indices, actions.ravel()]
            rewards += Draws({}, moves.probs, rewards.shape).mean(met)
    return rewards


def check_is_flat_pomdp(model: Model, user: str) -> None:
    """Refuse a model that has no flat tables, or a term that is not one reward at every step."""
    if is_traced(model) or model.D[0].ndim > 1:
        raise ValueError(f"{user} needs one model with plain values, not a traced one or a batch.")
    for kind, variables in (("states", model.factors), ("outcomes", model.modalities)):
        if (count := math.prod(variable.size for variable in variables)) > MOST_JOINT_VALUES:
            raise ValueError(f"{user} takes up to 2**31 joint {kind}, but the model has {count:,}.")
    if model.goal is not None:
        raise ValueError(
            f"{user} cannot honour a goal, since an unending task has no last step. Pay for the "
            "goal's states with reward or C."
        )
    if model.preference_rows:
        raise ValueError(
            f"{user} cannot honour a C with a row per step, since an unending task has no last "
            "row. Give one row, or add a factor that counts the steps."
        )
    if model.action_prior is not None:
        prior = np.asarray(model.action_prior)
        if not np.allclose(prior[prior > 0], prior.max()):
            raise ValueError(
                f"{user} cannot honour an action_prior that favours some actions, since it has no "
                "gamma to weigh that by. Put the cost of each action into reward."
            )


def _sizes(structure: Structure) -> list[int]:
    return [factor.size for factor in structure.factors]


def _draws(
    structure: Structure,
    tables: Sequence[Sparse],
    parents: Dependencies | Sequence[Sequence[int]],
    columns: np.ndarray,
) -> Draws:
    """Draw each table, as ``("drawn", place)``, in every joint state and for every action."""
    *states, actions = np.indices((*_sizes(structure), len(columns)), sparse=True)
    given: dict[object, np.ndarray] = dict(enumerate(states))
    conditionals = []
    for place, (table, own) in enumerate(zip(tables, parents, strict=True)):
        if table.ndim == 1 + len(own):
            table = jax.tree.map(lambda part: part[..., None], table)
        given["column", place] = columns[actions, place]
        conditionals.append(Conditional(("drawn", place), (*own, ("column", place)), table))
    # Reversed, the entries are in the order of `JointTables.product`.
    return draw_all(conditionals[::-1], given)


def _joint_table(
    structure: Structure, tables: Sequence[Sparse], parents: Dependencies, columns: np.ndarray
) -> Sparse:
    sizes = {("drawn", place): table.size for place, table in enumerate(tables)}
    joint = _draws(structure, tables, parents, columns).joint(sizes)
    return jax.tree.map(lambda part: part.reshape(len(part), -1, len(columns)), joint)
