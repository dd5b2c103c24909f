"""Read each kind of table against a structure, and place the result on the device."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from efevi.model import validation
from efevi.model.structure import Structure, Variable, position
from efevi.probability.tables import Sparse, rearrange
from efevi.pytree import float_dtype, is_traced


def read_tables(structure: Structure, tables: Mapping[str, Any]) -> dict[str, Any]:
    """Validate tables by their names in `Model`."""
    return to_device({name: _read(structure, name, value) for name, value in tables.items()})


def to_device(tree: Any) -> Any:
    """Copy host arrays to the device in JAX's float type, and keep them concrete under `jit`."""

    def convert(leaf: Any) -> Any:
        is_index = leaf.dtype == np.int32 or leaf.dtype == bool
        leaf = leaf.astype(leaf.dtype if is_index else float_dtype())
        if isinstance(leaf, np.ndarray):
            with jax.ensure_compile_time_eval():
                return jax.device_put(leaf)
        return leaf

    return jax.tree.map(convert, tree)


def _owners(structure: Structure, name: str) -> tuple[tuple[Variable, ...], str]:
    by_modality = name in ("A", "C", "pA")
    return (structure.modalities, "modality") if by_modality else (structure.factors, "factor")


def per_variable(
    structure: Structure, name: str, given: Any, defaults: Sequence[Any] | None = None
) -> list[Any]:
    """One entry per factor or modality, from a list of all or a dictionary of some."""
    owners, kind = _owners(structure, name)
    if isinstance(given, Mapping):
        entries = list(defaults or [None] * len(owners))
        for key, value in given.items():
            entries[position(owners, key, kind)] = value
        return entries
    entries = validation.as_list(name, given, kind)
    if len(entries) != len(owners):
        raise ValueError(
            f"{name} has {len(entries)} entries, but it needs {len(owners)}: one per {kind}."
        )
    return entries


def _read(structure: Structure, name: str, value: Any) -> Any:
    if name in ("goal", "reward", "action_prior", "action_mask"):
        return None if value is None else _read_single(structure, name, value)
    if value is None and name not in ("A", "B", "D"):
        return None
    entries = per_variable(structure, name, {} if value is None and name == "D" else value)
    return tuple(_read_entry(structure, name, place, entry) for place, entry in enumerate(entries))


def _read_entry(structure: Structure, name: str, place: int, entry: Any) -> Any:
    owner = _owners(structure, name)[0][place]
    title = f"{name}[{place}]" + ("" if owner.name == str(place) else f" ({owner.name!r})")
    if name == "D":
        return read_distribution(title, owner, entry)
    if entry is None and name not in ("A", "B"):
        return None
    if name == "C":
        entry = validation.as_array(title, _by_label(owner, entry))
        validation.check_preferences(title, entry, owner)
        return entry

    axes = _axes(structure, name[-1], place)
    table = validation.as_table(title, entry)
    has_action = name[-1] == "B" or (name[-1] == "A" and structure.A_action_dependencies[place])
    if has_action and table.shape[: len(axes) - 1] == tuple(a.size for a in axes[:-1]):
        table = rearrange(table, lambda part: part.reshape(*part.shape[: len(axes) - 1], -1))
    source = (
        "" if name == "pD" else f"That follows from {name[-1]}_dependencies and the sizes in B."
    )
    if name == "A" and table.ndim > len(axes):
        source += " An axis for the last action needs A_action_dependencies."
    validation.check_shape(title, table, axes, source)
    if name.startswith("p"):
        if isinstance(table, Sparse):
            raise TypeError(f"{title} must be a dense array of counts.")
        validation.check_entries(title, table, axes)
        return table
    try:
        validation.check_distributions(title, table, axes)
    except ValueError:
        validation.check_distributions(
            title, table, axes, validation.misplaced_axes(table) * (name == "B")
        )
    return table


def _axes(structure: Structure, table: str, place: int) -> list[Variable]:
    factors = structure.factors
    if table == "D":
        return [factors[place]]
    drawn = (structure.modalities if table == "A" else factors)[place]
    states = [factors[f] for f in getattr(structure, f"{table}_dependencies")[place]]
    controls = [
        structure.controls[c] for c in getattr(structure, f"{table}_action_dependencies")[place]
    ]
    if len(controls) == 1 or (table == "A" and not controls):
        return [drawn, *states, *controls]
    return [drawn, *states, Variable("action", math.prod(control.size for control in controls))]


def _by_label(variable: Variable, entry: Any) -> Any:
    """A vector from a dictionary of labels, with 0 for those left out."""
    if not isinstance(entry, Mapping):
        return entry
    values = [0.0] * variable.size
    for label, value in entry.items():
        values[variable.index(label)] = value
    return values


def read_distribution(title: str, variable: Variable, entry: Any) -> Any:
    """A vector, a label, a dictionary of probabilities by label, or None for uniform."""
    if entry is None:
        return np.full(variable.size, 1 / variable.size)
    if isinstance(entry, str) or variable.has_label(entry):
        entry = {entry: 1.0}
    vector = validation.as_array(title, _by_label(variable, entry))
    validation.check_shape(title, vector, [variable], "Give one probability per value.")
    validation.check_distributions(title, vector, [variable])
    return vector


def _read_single(structure: Structure, name: str, value: Any) -> Any:
    if name == "action_prior":
        return read_distribution(name, structure.action, value)
    table = validation.as_array(name, value)
    if name == "goal":
        axes = [structure.factors[f] for f in structure.goal_dependencies]
        validation.check_shape(
            name, table, axes, "It has one axis per factor in goal_dependencies."
        )
        validation.check_entries(name, table, axes, most=1)
        return table
    parents = "reward_dependencies" if name == "reward" else "mask_dependencies"
    axes = [*(structure.factors[f] for f in getattr(structure, parents)), structure.action]
    validation.check_shape(name, table, axes, f"Its axes are {parents}, then the joint action.")
    if name == "reward":
        validation.check_log_weights(name, table, axes)
        return table
    if not is_traced(table) and not np.isin(table, (0, 1)).all():
        raise ValueError(
            "action_mask must hold only True and False. For weights, use action_prior."
        )
    return table != 0
