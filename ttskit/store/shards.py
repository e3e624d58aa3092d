"""The files of a store: Arrow shards and an index named by content, and the manifest."""

import hashlib
import json
import os
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ttskit.errors import DataError
from ttskit.fields import FLOAT_FIELDS, Field, Schema, describe, plain
from ttskit.files import write_atomic

FORMAT, VERSION, MANIFEST = "ttskit-store", 3, "manifest.json"
FILE_NAME = re.compile(r"[0-9a-f]{32}\.arrow")
SHARD_BYTES = 2**25
DAMAGE = (pa.ArrowException, ValueError, LookupError, TypeError)  # what parsing a bad file raises


def check_value(name: str, value: Any, field: Field) -> Any:
    """Return a copy of a value in the type that is stored. Floats take any `field.dtype`."""
    if field.kind == "json":
        try:
            return json.dumps(value, default=lambda array: array.tolist())
        except (AttributeError, TypeError):
            raise TypeError("cannot be stored. Use a string, a number or an array.") from None
    if field.kind == "string" and type(value) is str:
        return value
    found = describe(value := plain(value))
    if (found.kind, found.shape) != (field.kind, field.shape):
        raise TypeError(
            f"is {_to_json(found)}, but {_to_json(field)} in item 0. Give a field one kind, and "
            "arrays one shape after their first axis, which is time."
        )
    if field.kind == "string":
        return value
    array = np.array(value, order="C")  # a copy, in case the caller reuses its own
    if array.dtype.kind not in "biuf" or 0 in array.shape[1:]:
        raise TypeError(f"is {array.dtype} {array.shape}. Store real numbers, one or more a step.")
    if name in FLOAT_FIELDS and not np.isfinite(array).all():
        raise ValueError("holds NaN or infinity. Repair the item, or leave it out.")
    if array.dtype == np.uint64 and array.max(initial=0) >= 2**63:
        raise ValueError("is too large for int64. Store it as a string.")
    if array.dtype.kind in "iu":
        return array.astype(np.int64, copy=False)
    if array.dtype.kind == "f" and (dtype := field.dtype or "").startswith("float"):
        if np.abs(array[np.isfinite(array)]).max(initial=0) > np.finfo(dtype).max:
            raise ValueError(f"is too large for {dtype}, its type in like=. Rename the field.")
        return array.astype(dtype, copy=False)
    return array.astype(np.float32) if name in FLOAT_FIELDS and array.itemsize > 4 else array


def write_shard(
    folder: Path, columns: Mapping[str, Sequence[Any]], schema: Schema, keys: Sequence[bytes] = ()
) -> str:
    """Write checked values, and return the file's name. `keys` say what each row was made from."""
    # A sum, so that an item's digest is the same however its fields are spread over shards.
    digests = np.zeros(len(next(iter(columns.values()))), np.uint64)
    arrays, typed = {"#key": pa.array(keys, pa.binary(16))} if keys else {}, dict(schema)
    for name, values in columns.items():
        if name != "audio":  # moving the recordings changes no item
            digests += digest_values(name, values)
        field = schema[name]
        if field.kind in ("string", "json"):
            arrays[name] = pa.array(values, pa.large_string())
            continue
        if field.kind == "number":
            flat = np.array(values)
        else:  # an empty list has no type of its own
            flat = _narrow(np.concatenate([v for v in values if len(v)] or values), name)
        typed[name] = replace(field, dtype=flat.dtype.name)
        column = pa.array(flat.ravel().view(np.uint8) if flat.dtype == bool else flat.ravel())
        if field.kind == "array":
            for size in reversed(field.shape):
                column = pa.FixedSizeListArray.from_arrays(column, size)
            column = pa.LargeListArray.from_arrays(np.cumsum([0, *map(len, values)]), column)
        arrays[name] = column
    return write_columns(folder, pa.RecordBatch.from_pydict({"#digest": digests} | arrays), typed)


def digest_values(name: str, values: Sequence[Any]) -> np.ndarray:
    """Hash each value to 64 bits. Arrays go through CRC-32, as SHA-256 takes as long as a mel."""
    texts = (v if isinstance(v, str) else f"{v.shape}{zlib.crc32(v.data)}" for v in values)
    hashes = (hashlib.blake2b(f"{name}:{text!a}".encode(), digest_size=8) for text in texts)
    return np.frombuffer(b"".join(each.digest() for each in hashes), "<u8")


def _narrow(values: np.ndarray, name: str) -> np.ndarray:
    if values.dtype == np.int64:
        low, high = values.min(initial=0), values.max(initial=0)
        for dtype in (np.uint16, np.int32) if name == "codes" else (np.int32,):
            if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max:
                return values.astype(dtype)
    return values


def _to_json(field: Field) -> dict[str, Any]:
    shape = list(field.shape) if field.kind == "array" else None
    parts = {"kind": field.kind, "shape": shape, "dtype": field.dtype}
    return {key: value for key, value in parts.items() if value is not None}


class _Pieces:
    """A file that keeps what Arrow writes to it by reference, which spares a copy."""

    closed = False

    def __init__(self) -> None:
        self.pieces: list[Any] = []
        self.crc = 0

    def write(self, data: Any) -> int:
        self.pieces.append(data)
        self.crc = zlib.crc32(data, self.crc)
        return len(data)


def write_columns(folder: Path, batch: pa.RecordBatch, schema: Schema) -> str:
    """Write one record batch under a name made from its contents, unless it is there already."""
    fields = json.dumps({name: _to_json(field) for name, field in schema.items()})
    batch, sink = batch.replace_schema_metadata({"fields": fields}), _Pieces()
    with pa.ipc.new_file(pa.PythonFile(sink, "w"), batch.schema) as writer:
        writer.write_batch(batch)
    rows = hashlib.sha256(batch["#digest"].to_numpy()).hexdigest()[:24]
    path = folder / f"{rows}{sink.crc:08x}.arrow"
    if not path.exists() or not is_intact(path, map_file(path)):
        write_atomic(path, *sink.pieces)
    return path.name


def is_intact(path: Path, data: pa.Buffer) -> bool:
    """Tell whether a file matches the checksum in its name: CRC-32, or version 1's SHA-256."""
    crc = f"{zlib.crc32(data):08x}"
    return path.stem.endswith(crc) or hashlib.sha256(data).hexdigest().startswith(path.stem)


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


class Shard:
    """A mapped shard or index: its record batch and schema, read without a copy."""

    def __init__(self, path: Path, data: pa.Buffer | None = None) -> None:
        self.path, self.data = path, map_file(path) if data is None else data
        self.batch = pa.ipc.open_file(self.data).get_batch(0)
        self.schema = {
            name: Field(each["kind"], each.get("dtype"), tuple(each.get("shape", ())))
            for name, each in json.loads(self.batch.schema.metadata[b"fields"]).items()
        }

    @cached_property
    def keys(self) -> list[bytes]:
        """What each row's value was made from; none unless an extractor made it."""
        return self.batch["#key"].to_pylist() if "#key" in self.batch.schema.names else []

    @cached_property
    def spans(self) -> dict[str, np.ndarray]:
        """For each field, int64 (rows, 2): the first byte and the end of each row's values."""
        spans = {}
        for name, field in self.schema.items():
            buffers, count = self.batch[name].buffers(), len(self.batch) + 1
            if field.kind == "number":
                edges = np.arange(count)
            else:
                edges = np.frombuffer(buffers[1], np.int64, count)
            first = buffers[-1].address - self.data.address if edges[-1] else 0
            edges = edges * field.step_bytes + first
            spans[name] = np.stack([edges[:-1], edges[1:]], axis=1)
        return spans

    def view(self, name: str, row: int) -> np.ndarray:
        """Return one number or array, read-only and in its stored type."""
        field, (start, stop) = self.schema[name], self.spans[name][row].tolist()
        shape = (-1, *field.shape) if field.kind == "array" else ()
        return np.frombuffer(self.data[start:stop], field.dtype).reshape(shape)


Kept = dict[bytes, tuple[Shard, int]]  # where the value with each key lies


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
        if (version := manifest["version"]) in range(1, VERSION + 1):
            _check_manifest(manifest)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DataError(
            f"{path} is not a store's manifest, or is damaged ({error!r}). Choose another "
            "folder, or delete this file and make the store again."
        ) from None
    if version not in range(1, VERSION + 1):
        raise DataError(
            f"{path} has format version {version}, and this release reads up to version "
            f"{VERSION}. Upgrade ttskit."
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
    if not set(manifest.get("axes", {}).values()) <= {"frames", "tokens", "samples", None}:
        raise ValueError("an axis is unknown")
    if not isinstance(manifest.get("aligner", ""), str):
        raise ValueError("the aligner is not a string")
