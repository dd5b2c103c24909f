"""The POMDP files of other solvers: `read_pomdp` and `write_pomdp`."""

import functools
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from efevi.errors import check_number, check_type
from efevi.formats.cassandra import PREAMBLE, TABLES, read_cassandra
from efevi.formats.entries import LineError
from efevi.formats.files import FilePath, replacing
from efevi.formats.network import model_of
from efevi.formats.pomdpx import read_pomdpx
from efevi.model import flat
from efevi.model.model import Model
from efevi.model.structure import Variable
from efevi.probability.tables import Sparse
from efevi.pytree import float_dtype

MOST_BYTES = 2**28
XML_SUFFIXES = (".pomdpx", ".xml")
RESERVED = {*PREAMBLE, *TABLES, "start", "include", "exclude", "reward", "cost"}
RESERVED |= {"uniform", "identity", "reset"}


def read_pomdp(path: FilePath) -> tuple[Model, float]:
    """Read a model and its discount from a POMDPX file, or else from Cassandra's format.

    The file is POMDPX if its name ends in ``.pomdpx`` or ``.xml``. Labels are kept. Sensors depend
    on the last action, so they show nothing before the first. A cost is a negative reward, and a
    reward on the next state or the observation becomes its expectation.

    Raises
    ------
    ValueError
        With the file and the line, if it is malformed or past a size limit.
    """
    file = Path(path)
    if (size := file.stat().st_size) > MOST_BYTES:
        raise ValueError(f"{path} has {size:,} bytes, past the limit of {MOST_BYTES:,}.")
    try:
        if file.suffix.lower() in XML_SUFFIXES:
            network, discount = read_pomdpx(file.read_bytes())
        else:
            # Old files have Latin-1 in their comments.
            network, discount = read_cassandra(file.read_text("utf-8-sig", errors="replace"))
        return model_of(network), discount
    except LineError as error:
        raise ValueError(f"{path}, line {error.line}: {error}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def write_pomdp(model: Model, path: FilePath, *, discount: float) -> None:
    """Write a model in Cassandra's format, over its joint states, actions and outcomes.

    Preferences are added to the rewards, in expectation. The format has no observation before the
    first action. Labels are kept as far as its names allow.

    Raises
    ------
    ValueError
        If the model has a goal, a mask, an action prior, counts, a C per step or a −inf.
    """
    check_type("model", model, Model, "an efevi.Model")
    check_number("discount", discount, 0, 1)
    if Path(path).suffix.lower() in XML_SUFFIXES:
        raise ValueError(f"write_pomdp writes Cassandra's format, so end {path} in .pomdp.")
    _check_format_holds(model)
    with replacing(path) as file:
        file.writelines(f"{line}\n".encode() for line in _lines(model, float(discount)))


def _check_format_holds(model: Model) -> None:
    flat.check_is_flat_pomdp(model, "A .pomdp file")
    for name in ("pA", "pB", "pD"):
        if any(counts is not None for counts in getattr(model, name) or ()):
            raise ValueError(
                f"A .pomdp file cannot hold the counts {name}. Keep them with efevi.save, or drop "
                f"them with model.replace({name}=None)."
            )
    bans = {
        "action_mask": model.action_mask is not None and not np.all(model.action_mask),
        "action_prior": model.action_prior is not None and not np.all(model.action_prior),
        "reward": model.reward is not None and np.isneginf(model.reward).any(),
        "C": any(c is not None and np.isneginf(c).any() for c in model.C or ()),
    }
    if forbidding := [name for name, forbids in bans.items() if forbids]:
        raise ValueError(
            f"A .pomdp file cannot forbid anything, as the model's {forbidding[0]} does. "
            "Use a large negative reward in its place."
        )


def _lines(model: Model, discount: float) -> Iterator[str]:
    structure = model.structure
    moves = flat.joint_moves(structure, flat.exact_tables(model.B))
    emissions = flat.joint_emissions(structure, flat.exact_tables(model.A))
    yield f"discount: {np.format_float_positional(discount, trim='0')}"
    yield "values: reward"
    yield f"states: {_names(model.factors, 's')}"
    yield f"actions: {_names(structure.controls, 'a')}"
    yield f"observations: {_names(model.modalities, 'o')}"
    number = functools.cache(_decimal)
    yield f"start: {' '.join(map(number, flat.joint_prior(model).tolist()))}"
    for keyword, table in (("T", moves), ("O", emissions)):
        for action, state, drawn, chance in _entries(table, model.num_actions):
            yield f"{keyword}: {action} : {state} : {drawn} {number(chance)}"
    rewards = flat.joint_rewards(model, moves).T
    for action, state in np.argwhere(rewards).tolist():
        yield f"R: {action} : {state} : * : * {number(rewards[action, state])}"


def _entries(table: Sparse, actions: int) -> Iterator[tuple[int | str, int, int, float]]:
    indices, probs = table.indices.T, table.probs.T
    for action in range(len(probs)):
        place = np.nonzero(probs[action])
        columns = (place[0], indices[action][place], probs[action][place])
        for state, drawn, chance in zip(*(part.tolist() for part in columns), strict=True):
            yield action if len(probs) == actions else "*", state, drawn, chance


def _decimal(number: float) -> str:
    """The format allows no exponent."""
    return np.format_float_positional(float_dtype().type(number), trim="0")


def _names(variables: Sequence[Variable], prefix: str) -> str:
    """The names of the joint values, or their count if they have no distinct names."""
    count = math.prod(variable.size for variable in variables)
    named = [variable for variable in variables if variable.size > 1] or variables[:1]
    if all(variable.labels is None for variable in named):
        return str(count)
    parts = [[_word(label) for label in v.labels or range(v.size)] for v in named]
    names = ["-".join(values) for values in itertools.product(*parts)]
    names = [n if n[:1].isalpha() and n not in RESERVED else f"{prefix}-{n}" for n in names]
    return " ".join(names) if len(set(names)) == count else str(count)


def _word(label: object) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "_", str(label)).strip("_")
