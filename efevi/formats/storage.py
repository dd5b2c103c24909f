"""Save a model or a policy to a file, and load it again.

The file is a NumPy ``.npz`` archive. Its entry ``manifest`` is JSON text, and the others are the
arrays that the manifest names. Nothing in it is pickled, so loading runs no code.
"""

import dataclasses
import json
import math
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from efevi.errors import MEMORY_LIMIT, check_memory, check_option, check_type
from efevi.formats.files import FilePath, replacing
from efevi.model.counts import first_counts
from efevi.model.inputs import to_device
from efevi.model.model import TABLES, Model
from efevi.model.structure import Structure
from efevi.planners.point_based.policy import Policy
from efevi.planners.point_based.vectors import AlphaVectors
from efevi.probability.tables import Sparse

FORMAT, VERSION = "efevi", 1
LABELLED = {"states": "factors", "outcomes": "modalities", "actions": "controls"}
"""The keywords of `Model` that hold labels, and the fields of `Structure` that they fill."""
DEPENDENCIES = ("A", "A_action", "B", "B_action", "goal", "mask", "reward")
_VECTORS = [f.name for f in dataclasses.fields(AlphaVectors) if f.name != "largest"]  # type: ignore[arg-type]
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, LookupError, TypeError)

Json = Any


def save(thing: Model | Policy, path: FilePath) -> None:
    """Save a model with its counts and labels, or a policy with its model, to exactly this path.

    `load` reads it. An earlier file there is replaced only once the new one is whole.

    Raises
    ------
    TypeError
        If a label holds anything but strings, numbers, bools, None and tuples of those.
    """
    check_type("What is saved", thing, Model | Policy, "an efevi.Model or a solved policy")
    model = thing.model if isinstance(thing, Policy) else thing
    arrays: dict[str, np.ndarray] = {}
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "kind": "model",
        "structure": _keywords(model.structure),
        "tables": {name: _stored(getattr(model, name), name, arrays) for name in TABLES},
        "first_counts": {
            name: _stored(counts, f"first.{name}", arrays)
            for name, counts in first_counts(model.history).items()
        },
    }
    if isinstance(thing, Policy):
        manifest |= {"kind": "policy", "policy": _stored_policy(thing, arrays)}
    text = json.dumps(manifest, default=_plain_label)
    if model.D[0].ndim > 1:
        raise ValueError("This is a batch of models. Save each to a file of its own.")
    _model(json.loads(text), arrays)  # So that no file is written that could not be loaded.
    # A policy's values are many, and hardly shrink.
    write = np.savez if isinstance(thing, Policy) else np.savez_compressed
    with replacing(path) as file:
        write(file, allow_pickle=False, manifest=text.encode(), **arrays)


def load(path: FilePath) -> Any:
    """Load the `Model` or `Policy` that `save` wrote, in the floating type that JAX is set to.

    Raises
    ------
    ValueError
        If the file is damaged, is not efevi's, or was written by a newer efevi.
    """
    with Path(path).open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                manifest = _checked_manifest(archive)
                model = _model(manifest, archive)
                is_model = manifest["kind"] == "model"
                return model if is_model else _policy(model, manifest["policy"], archive)
        except _DAMAGE as error:
            raise ValueError(
                f"{path} is damaged, or is not a file that efevi.save wrote: {error}"
            ) from None
        except ValueError as error:
            raise ValueError(f"{path} cannot be loaded. {error}") from None


def _checked_manifest(archive: np.lib.npyio.NpzFile) -> Json:
    assert archive.zip is not None
    for entry in archive.zip.infolist():
        check_memory(
            f"Its {entry.filename}", entry.file_size, "No table is so large.", 2 * MEMORY_LIMIT
        )
    if damaged := archive.zip.testzip():
        raise zipfile.BadZipFile(f"its {damaged} fails its checksum")
    manifest = json.loads(archive["manifest"].item())
    if manifest["format"] != FORMAT:
        raise LookupError(f"its format is {manifest['format']!r}")
    if manifest["version"] > VERSION:
        raise ValueError(
            f"It has format version {manifest['version']}, and this efevi reads up to version "
            f"{VERSION}. Upgrade to a newer efevi."
        )
    check_option("Its kind", manifest["kind"], ("model", "policy"))
    return manifest


def _keywords(structure: Structure) -> Json:
    """The keywords of `Model` that rebuild a structure."""
    labels = {
        keyword: {variable.name: variable.labels for variable in getattr(structure, field)}
        for keyword, field in LABELLED.items()
    }
    parents = {f"{n}_dependencies": getattr(structure, f"{n}_dependencies") for n in DEPENDENCIES}
    return {**labels, **parents, "num_controls": [control.size for control in structure.controls]}


def _plain_label(part: object) -> Json:
    if not isinstance(part, np.generic):
        raise TypeError(
            f"A label holds {part!r}, which a file cannot. Use strings, numbers, bools, None and "
            "tuples of those."
        )
    return part.item()


def _stored(table: Any, name: str, arrays: dict[str, np.ndarray]) -> Json:
    """Put the arrays of a table, or of a tuple of tables, into `arrays`, and return their names."""
    if table is None:
        return None
    if isinstance(table, tuple):
        return [_stored(entry, f"{name}.{place}", arrays) for place, entry in enumerate(table)]
    if isinstance(table, Sparse):
        parts = {p: _stored(getattr(table, p), f"{name}.{p}", arrays) for p in ("indices", "probs")}
        return {**parts, "size": table.size}
    arrays[name] = np.asarray(table)
    return name


def _restored(entry: Json, arrays: Mapping[str, np.ndarray]) -> Any:
    if isinstance(entry, list):
        return [_restored(part, arrays) for part in entry]
    if isinstance(entry, dict):
        return Sparse(arrays[entry["indices"]], arrays[entry["probs"]], entry["size"])
    return None if entry is None else arrays[entry]


def _as_tuples(value: Json) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _model(manifest: Json, arrays: Mapping[str, np.ndarray]) -> Model:
    """Build the model through its own checks."""
    keywords = dict(manifest["structure"])
    for keyword in LABELLED:
        keywords[keyword] = {name: _as_tuples(v) for name, v in dict(keywords[keyword]).items()}
    tables = {name: _restored(entry, arrays) for name, entry in dict(manifest["tables"]).items()}
    model = Model(**tables, **keywords)
    first = {
        name: _restored(entry, arrays)
        for name, entry in dict(manifest.get("first_counts", {})).items()
    }
    return model.with_tables(history=model.replace(**first).history)


def _stored_policy(policy: Policy, arrays: dict[str, np.ndarray]) -> Json:
    return {
        "discount": policy.discount,
        "stopped_by": policy.stopped_by,
        "history": policy.history.tolist(),
        "vectors": [
            {name: _stored(getattr(own, name), f"vectors.{n}.{name}", arrays) for name in _VECTORS}
            for n, own in enumerate(policy.vectors)
        ],
    }


def _policy(model: Model, entry: Json, arrays: Mapping[str, np.ndarray]) -> Policy:
    vectors = []
    for names in entry["vectors"]:
        own = {name: arrays[names[name]] for name in _VECTORS}
        if len(own["block_of"]) != math.prod(factor.size for factor in model.factors):
            raise LookupError("its vectors are not those of its model")
        largest = int(np.diff(own["block_starts"]).max())
        vectors.append(AlphaVectors(**to_device(own), largest=largest))
    history = _as_tuples(entry["history"])
    return Policy(model, tuple(vectors), entry["discount"], entry["stopped_by"], history)
