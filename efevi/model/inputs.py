"""Read each kind of table against a structure, and place the result on the device."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from efevi.model import validation
from efevi.model.containers import Labelled, unwrap
from efevi.model.labels import aligned, read_array, with_labels_from
from efevi.model.missing_actions import with_forbidden_columns
from efevi.model.structure import Structure, Variable, joint_variable, position
from efevi.probability.tables import Sparse, as_dense, rearrange
from efevi.pytree import float_dtype, is_traced

SINGLE_TABLES = ("goal", "reward", "action_prior", "action_mask")


def read_tables(
    structure: Structure, tables: Mapping[str, Any], mask: Any = None
) -> dict[str, Any]:
    """Validate tables by their names in `Model`. `mask` is the action mask, if they hold none."""
    read = {n: _read_single(structure, n, tables[n]) for n in SINGLE_TABLES if n in tables}
    mask = read.get("action_mask", mask)
    # A fixed order traces the same program in every process, which the compile cache needs.
    for name in sorted(tables.keys() - read.keys(), key=lambda name: (name != "pD", name)):
        if tables[name] is None and name not in ("A", "B", "D"):
            read[name] = None
            continue
        entries = per_variable(structure, name, _or_none(tables[name]))
        if name == "D" and read.get("pD"):
            entries = list(map(_prior_or_mean, entries, read["pD"]))
        if name == "C":
            validation.check_not_legacy_layout(tables[name])
        read[name] = tuple(
            _read_entry(structure, name, place, entry, mask) for place, entry in enumerate(entries)
        )
    return to_device(read)


def _prior_or_mean(prior: Any, counts: Any) -> Any:
    if prior is not None or counts is None:
        return prior
    counts = counts + (counts.sum() == 0)
    return counts / counts.sum()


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
    if isinstance(given, Mapping) and not hasattr(given, "distributions"):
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


def with_table_labels(structure: Structure, tables: Mapping[str, Any]) -> Structure:
    """The structure, with the labels that A, B, C and D carry for variables that have none."""
    labelled, known = [], _labels([*structure.factors, *structure.modalities])
    for name in "ABCD":
        for place, entry in enumerate(per_variable(structure, name, _or_none(tables[name]))):
            if not isinstance(entry, Mapping) and (table := unwrap(name, entry, known)).axes:
                labelled.append((table, _given_axes(structure, name, place, table)))
    return with_labels_from(structure, labelled)


def _or_none(tables: Any) -> Any:
    """No list of tables stands for None in every place."""
    return {} if tables is None else tables


def _read_entry(structure: Structure, name: str, place: int, entry: Any, mask: Any) -> Any:
    owner = _owners(structure, name)[0][place]
    title = f"{name}[{place}]" + ("" if owner.name == str(place) else f" ({owner.name!r})")
    if name == "D":
        return read_distribution(title, owner, entry)
    if entry is None and name not in ("A", "B"):
        return None

    axes = table_axes(structure, name[-1], place)
    given = unwrap(title, by_label(owner, entry) if name in ("C", "pD") else entry, _labels(axes))
    table = aligned(title, given, _given_axes(structure, name[-1], place, given))
    if name == "C":
        validation.check_preferences(title, table := as_dense(table), owner)
        return table
    table = _with_one_action_axis(structure, name, place, table)
    source = f"That follows from {name[-1]}_dependencies and the sizes in B." * (name != "pD")
    validation.check_shape(
        title, table, axes, source + f" {validation.NO_TIME}" * (table.ndim > len(axes))
    )
    if name.startswith("p"):
        if isinstance(table, Sparse):
            raise TypeError(f"{title} must be a dense array of counts.")
        validation.check_entries(title, table, axes)
        return table
    if name == "B" and mask is not None:
        table = with_forbidden_columns(structure, place, table, mask)
    return validation.as_distributions(title, table, axes, is_transition=name == "B")


def _labels(axes: Sequence[Variable]) -> list[Any]:
    return [axis.labels for axis in axes]


def _with_one_action_axis(structure: Structure, name: str, place: int, table: Any) -> Any:
    states = tuple(axis.size for axis in table_axes(structure, name[-1], place)[:-1])
    has_action = name[-1] == "B" or (name[-1] == "A" and structure.A_action_dependencies[place])
    if has_action and table.shape[: len(states)] == states:
        return rearrange(table, lambda part: part.reshape(*part.shape[: len(states)], -1))
    return table


def table_axes(structure: Structure, name: str, place: int, flat: bool = True) -> list[Variable]:
    """The variables on the axes of an entry of A, B, C or D. Its controls are one if `flat`."""
    owner = _owners(structure, name)[0][place]
    if name in "CD":
        return [owner]
    states = [structure.factors[f] for f in getattr(structure, f"{name}_dependencies")[place]]
    own = getattr(structure, f"{name}_action_dependencies")[place]
    controls = [structure.controls[control] for control in own]
    if not flat or len(controls) == 1 or (name == "A" and not controls):
        return [owner, *states, *controls]
    return [owner, *states, joint_variable(controls)]


def _given_axes(
    structure: Structure, name: str, place: int, table: Labelled
) -> Sequence[Variable | None]:
    """`table_axes` in the form that a table has: with rows for steps, or an axis per control."""
    apart = table_axes(structure, name, place, flat=False)
    if name == "C" and len(table.axes) == 2:
        return [None, *apart]
    return apart if len(table.axes) == len(apart) else table_axes(structure, name, place)


def by_label(variable: Variable, entry: Any) -> Any:
    """A vector from a dictionary of labels, with 0 for those left out."""
    if not isinstance(entry, Mapping):
        return entry
    values = [0.0] * variable.size
    for label, value in entry.items():
        values[variable.index_of_label(label)] = value
    return values


def read_distribution(title: str, variable: Variable, entry: Any) -> Any:
    """A vector, a label, a dictionary of probabilities by label, or None for uniform."""
    if entry is None:
        return np.full(variable.size, 1 / variable.size)
    if isinstance(entry, str) or variable.has_label(entry):
        entry = {entry: 1.0}
    fix = "Give one probability per value."
    vector = read_array(title, by_label(variable, entry), [variable], fix)
    return validation.as_distributions(title, vector, [variable])


def _read_single(structure: Structure, name: str, value: Any) -> Any:
    if value is None:
        return None
    if name == "action_prior":
        return read_distribution(name, structure.action, value)
    if name == "goal":
        axes = [structure.factors[f] for f in structure.goal_dependencies]
        table = read_array(name, value, axes, "It has one axis per factor in goal_dependencies.")
        validation.check_entries(name, table, axes, most=1)
        return table
    parents = "reward_dependencies" if name == "reward" else "mask_dependencies"
    axes = [*(structure.factors[f] for f in getattr(structure, parents)), structure.action]
    table = read_array(name, value, axes, f"Its axes are {parents}, then the joint action.")
    if name == "reward":
        validation.check_log_weights(name, table, axes)
        return table
    if not is_traced(table) and not np.isin(table, (0, 1)).all():
        raise ValueError(
            "action_mask must hold only True and False. For weights, use action_prior."
        )
    return table != 0
