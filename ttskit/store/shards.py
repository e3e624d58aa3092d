"""The files of a store: Arrow shards and an index named by content, and the manifest."""

import hashlib
import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ttskit.batching.collators import kind_of, name_item, plain
from ttskit.errors import DataError
from ttskit.files import write_atomic

FORMAT, VERSION, MANIFEST = "ttskit-store", 1, "manifest.json"
FILE_NAME = re.compile(r"[0-9a-f]{32}\.arrow")
_FLOATS = ("mel", "pitch", "energy", "wave", "token_pitch", "token_energy")

Field = dict[str, Any]  # "kind"; numbers and arrays add "dtype"; arrays add one step's "shape"


def describe(value: Any) -> Field:
    """Return the kind of field that holds `value`, without its dtype."""
    kind = kind_of(value)
    if kind == "array":
        return {"kind": kind, "shape": list(value.shape[1:])}
    return {"kind": "json" if kind == "other" else kind}


def check_item(
    item: Mapping[str, Any], index: int, fields: Mapping[str, Field], model: Mapping[str, Field]
) -> dict[str, Any]:
    """Return a copy of an item in the types that are stored, or refuse it.

    Floats take the type that they have in `model`, the fields of the store that they came from.
    """
    checked = {}
    for name, field in fields.items():
        try:
            checked[name] = _check_value(name, item[name], field, model.get(name, {}).get("dtype"))
        except (TypeError, ValueError) as error:
            raise DataError(f"{name_item(item, index)}: {name!r} {error}") from None
    return checked


def _check_value(name: str, value: Any, field: Field, dtype: str | None) -> Any:
    if field["kind"] == "json":
        try:
            return json.dumps(value, default=lambda array: array.tolist())
        except (AttributeError, TypeError):
            raise TypeError("cannot be stored. Use a string, a number or an array.") from None
    value = plain(value)
    if describe(value) != field:
        raise TypeError(
            f"is {describe(value)}, but {field} in item 0. Give a field one kind, and arrays "
            "one shape after their first axis, which is time."
        )
    if field["kind"] == "string":
        return value
    array = np.array(value, order="C")  # a copy, in case the caller reuses its own
    if array.dtype.kind not in "biuf" or 0 in array.shape[1:]:
        raise TypeError(f"is {array.dtype} {array.shape}. Store real numbers, one or more a step.")
    if name in _FLOATS and not np.isfinite(array).all():
        raise ValueError("holds NaN or infinity. Repair the item, or leave it out.")
    if array.dtype == np.uint64 and array.max(initial=0) >= 2**63:
        raise ValueError("is too large for int64. Store it as a string.")
    if array.dtype.kind in "iu":
        return array.astype(np.int64, copy=False)
    if array.dtype.kind == "f" and dtype and dtype.startswith("float"):
        if np.abs(array[np.isfinite(array)]).max(initial=0) > np.finfo(dtype).max:
            raise ValueError(f"is too large for {dtype}, its type in like=. Rename the field.")
        return array.astype(dtype, copy=False)
    return array.astype(np.float32) if name in _FLOATS and array.itemsize > 4 else array


def digest_item(item: Mapping[str, Any]) -> int:
    """Hash a checked item's contents, apart from where its audio lies, to 64 bits."""
    digest = hashlib.sha256()
    for name, value in item.items():
        if isinstance(value, np.ndarray):
            digest.update(f"{name}{value.shape}".encode())
            digest.update(value.ravel().view(np.uint8).data)
        elif name != "audio":
            digest.update(f"{name}{value!a}".encode())
    return int.from_bytes(digest.digest()[:8], "little")


def write_shard(
    folder: Path,
    items: Sequence[Mapping[str, Any]],
    fields: Mapping[str, Field],
    sources: Sequence[str] | None = None,
) -> str:
    """Write checked items, and return the file's name. `sources` say what each was made from."""
    columns: dict[str, Any] = {"#digest": np.array([digest_item(i) for i in items], np.uint64)}
    if sources is not None:
        columns["#source"] = pa.array(sources, pa.string())
    typed = {name: dict(field) for name, field in fields.items()}
    for name, field in typed.items():
        values = [item[name] for item in items]
        if field["kind"] in ("string", "json"):
            columns[name] = pa.array(values, pa.large_string())
            continue
        if field["kind"] == "number":
            flat = np.array(values)
        else:  # an empty list has no type of its own
            flat = _narrow(np.concatenate([v for v in values if len(v)] or values), name)
        field["dtype"] = flat.dtype.name
        column = pa.array(flat.ravel().view(np.uint8) if flat.dtype == bool else flat.ravel())
        if field["kind"] == "array":
            for size in reversed(field["shape"]):
                column = pa.FixedSizeListArray.from_arrays(column, size)
            column = pa.LargeListArray.from_arrays(np.cumsum([0, *map(len, values)]), column)
        columns[name] = column
    return write_columns(folder, columns, typed)


def _narrow(values: np.ndarray, name: str) -> np.ndarray:
    if values.dtype == np.int64:
        low, high = values.min(initial=0), values.max(initial=0)
        for dtype in (np.uint16, np.int32) if name == "codes" else (np.int32,):
            if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max:
                return values.astype(dtype)
    return values


def write_columns(folder: Path, columns: Mapping[str, Any], fields: Mapping[str, Field]) -> str:
    """Write one record batch under the name of its checksum, unless it is there already."""
    batch = pa.RecordBatch.from_pydict(dict(columns), metadata={"fields": json.dumps(fields)})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, batch.schema) as writer:
        writer.write_batch(batch)
    data = sink.getvalue()
    path = folder / name_by_content(data)
    if not path.exists() or not map_file(path).equals(data):
        write_atomic(path, data)
    return path.name


def name_by_content(data: Any) -> str:
    return f"{hashlib.sha256(data).hexdigest()[:32]}.arrow"


def map_file(path: Path) -> pa.Buffer:
    """Map a file. Unlike Python's mmap this holds no descriptor, of which there may be 256."""
    try:
        with pa.memory_map(os.fsencode(path)) as file:
            return file.read_buffer()
    except FileNotFoundError:
        raise
    except OSError as error:  # nothing is wrong with the file, so it must not be made again
        raise OSError(
            f"Cannot map {path}: {error}. If memory is not short, the process may have used up its "
            "maps: open fewer stores at once, or raise vm.max_map_count."
            if "memory" in str(error).lower()
            else f"Cannot read {path}: {error}."
        ) from error


def read_columns(data: pa.Buffer) -> tuple[pa.RecordBatch, dict[str, Field]]:
    """Return a mapped file's record batch and its fields, without a copy."""
    batch = pa.ipc.open_file(data).get_batch(0)
    return batch, json.loads(batch.schema.metadata[b"fields"])


def find_spans(column: pa.Array, field: Field, file: pa.Buffer) -> np.ndarray:
    """Return int64 (rows, 2): the first byte and the end of each row's values in the file."""
    buffers = column.buffers()
    if field["kind"] == "number":
        edges = np.arange(len(column) + 1)
    else:
        edges = np.frombuffer(buffers[1], np.int64, len(column) + 1)
    edges = edges * step_bytes(field) + (buffers[-1].address - file.address if edges[-1] else 0)
    return np.stack([edges[:-1], edges[1:]], axis=1)


def step_bytes(field: Field) -> int:
    """Return the bytes of one frame, token, number or byte of text."""
    return np.dtype(field.get("dtype", "u1")).itemsize * math.prod(field.get("shape", ()))


def read_manifest(folder: Path) -> dict[str, Any]:
    """Return a store's manifest, whose file names cannot lead outside its folder."""
    path = folder / MANIFEST
    if not path.is_file():
        raise DataError(
            f"{folder} is not a store: it has no {MANIFEST}. Check the path. If a run of prepare "
            "or write_store was interrupted here, run it again to finish it."
        )
    try:
        manifest = json.loads(path.read_bytes())
        if manifest["format"] != FORMAT:
            raise ValueError(f"its format is not {FORMAT!r}")
        if (version := manifest["version"]) == VERSION:
            _check_manifest(manifest)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DataError(
            f"{path} is not a store's manifest, or is damaged ({error!r}). Choose another "
            "folder, or delete this file and make the store again."
        ) from None
    if version != VERSION:
        raise DataError(
            f"{path} has format version {version}, and this release reads version {VERSION}. "
            "Upgrade ttskit."
        )
    return manifest


def _check_manifest(manifest: dict[str, Any]) -> None:
    for entry in (manifest["index"], *manifest["shards"]):
        if not FILE_NAME.fullmatch(entry["file"]) or not isinstance(entry["bytes"], int):
            raise ValueError(f"{entry} does not describe a file in the store's folder")
    for key, kind in {"recipe": dict, "pad_values": dict, "skipped": list, "shards": list}.items():
        if not isinstance(manifest[key], kind):
            raise ValueError(f"{key!r} is not a {kind.__name__}")
    if not all(isinstance(value, int | float) for value in manifest["pad_values"].values()):
        raise ValueError("a pad value is not a number")
