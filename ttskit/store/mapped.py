"""A store as a `Source`: values are found through the index, and read from the mapped shards."""

import ctypes
import functools
import json
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ttskit.errors import DataError
from ttskit.fields import (
    PAD_VALUES,
    STANDARD_FIELDS,
    Columns,
    Item,
    Schema,
    Source,
    find_axes,
    wide,
)
from ttskit.items import StoredId, StoredItem, Tables, stored_array
from ttskit.store.buffers import BufferPool
from ttskit.store.recipe import Recipe, differences, flatten, merge
from ttskit.store.shards import DAMAGE, MANIFEST, Shard, map_file, read_manifest

SMALL = 2**18  # bytes of a padded field, below which the cost of a call outweighs the copy
_TABLES = {"tokens": "text.symbols", "speaker_id": "speakers", "language_id": "languages"}
_REPAIR = "Run prepare or write_store again to restore it, or copy the store again."


class MappedStore:
    """Every row of one or more store folders.

    The index gives each value's shard and its bytes there, so opening parses no shard and a fetch
    is the same work however the rows are spread. All shards are mapped at once, which keeps them
    readable if the store is replaced meanwhile.
    """

    def __init__(self, folders: Sequence[Path]) -> None:
        self.folders = list(folders)
        self.manifests: list[dict[str, Any]] = []
        self.files: dict[Path, pa.Buffer] = {}
        self.shards: list[memoryview] = []
        self.pool = BufferPool()
        self.pretrained: Any = None  # the tokenizer that `prepare` was given; no file holds it
        indexes: list[pa.RecordBatch] = []
        numbers = []
        for folder in folders:
            manifest, files = _map_folder(folder)
            index_path, *shard_paths = (folder / e["file"] for e in list_files(manifest))
            try:
                index = Shard(index_path, files[index_path])
                found = _find_shards(index, len(self.shards), len(shard_paths))
            except (*DAMAGE, OSError) as error:
                raise DataError(f"{index_path} is damaged ({error}). {_REPAIR}") from None
            if indexes:
                self._admit(folder, index.schema, manifest)
            else:
                self.fields: Schema = index.schema
                self.recipe: Recipe = manifest["recipe"]
            indexes.append(index.batch)
            numbers.append(found)
            self.manifests.append(manifest)
            self.files |= files
            self.shards += [memoryview(files[path]).cast("B") for path in shard_paths]
        self.arrays = [np.frombuffer(shard, np.uint8) for shard in self.shards]
        self.digests = _join([index["#digest"].to_numpy() for index in indexes])
        made_from = (i["#inputs" if "#inputs" in i.schema.names else "#digest"] for i in indexes)
        self.origins = _join([column.to_numpy() for column in made_from])
        self.shard_of = {name: _join([each[name] for each in numbers]) for name in self.fields}
        edges = {name: _join([i[name].values.to_numpy() for i in indexes]) for name in self.fields}
        self.spans = {name: (each[::2], each[1::2]) for name, each in edges.items()}

    def _admit(self, folder: Path, theirs: Schema, manifest: dict[str, Any]) -> None:
        """Join a further store's fields and recipe. Only a corpus's further columns may differ."""
        common = {name: field for name, field in self.fields.items() if theirs.get(name) == field}
        if differing := [name for name in self.fields | theirs if name not in common]:
            problem = f"{folder} differs from the stores before it in the fields {differing}"
            computed = STANDARD_FIELDS.union(manifest["recipe"].get("extractors") or ())
            if not common or computed.intersection(differing):
                fix = "Make it with the same options, and have a Feature give one type"
                raise DataError(f"{problem}, so they do not join. {fix}.")
            warnings.warn(f"{problem}, which the joined store leaves out.", stacklevel=4)
        found = differences(self.recipe, manifest["recipe"])
        found += differences(self.manifests[0]["pad_values"], manifest["pad_values"])
        if found:
            raise DataError(
                f"{folder} does not join the stores before it: {'; '.join(found)}. "
                "Prepare it with like= those stores."
            )
        self.fields, self.recipe = common, merge(self.recipe, manifest["recipe"])

    @functools.cached_property
    def schema(self) -> Schema:
        """The fields with their padding and axes. Axes that no manifest gives are inferred."""
        pads, axes = PAD_VALUES | self.manifests[0]["pad_values"], self.manifests[0].get("axes", {})
        schema = {
            name: replace(field, pad=pads.get(name, 0), axis=axes.get(name, field.axis))
            for name, field in self.fields.items()
        }
        schema = find_axes(schema, self.whole.lengths)
        rate = self.recipe.get("sample_rate")
        return {n: replace(f, rate=rate) if f.axis == "samples" else f for n, f in schema.items()}

    @functools.cached_property
    def tables(self) -> dict[str, Tables]:
        """What the ids of `tokens`, `speaker_id` and `language_id` stand for."""
        recipe = flatten(self.recipe)
        return {name: {key: tuple(recipe[key])} for name, key in _TABLES.items() if key in recipe}

    @property
    def whole(self) -> "Selection":
        return Selection(self)


class Selection(Source):
    """Some rows of a mapped store, in order. With `rows=None`, all of them at no cost."""

    def __init__(self, mapped: MappedStore, rows: np.ndarray | None = None) -> None:
        self.mapped, self.rows = mapped, rows

    @property
    def schema(self) -> Schema:  # type: ignore[override]
        return self.mapped.schema

    def empty(self, count: int, dtype: np.dtype[Any]) -> np.ndarray:
        return self.mapped.pool.take(count, dtype)

    def locate(self, rows: np.ndarray) -> np.ndarray:
        """Turn places in the selection into rows of the index."""
        return rows if self.rows is None else self.rows[rows]

    def lengths(self, name: str) -> np.ndarray:
        (starts, stops), rows = self.mapped.spans[name], ... if self.rows is None else self.rows
        return (stops[rows] - starts[rows]) // self.mapped.fields[name].step_bytes

    def _find(self, name: str, rows: np.ndarray) -> tuple[list[int], list[int], list[int]]:
        """Return each value's shard, and where its bytes start and stop there."""
        # Unlike `take`, indexing keeps the GIL, which another thread would be slow to give back.
        mapped, rows = self.mapped, self.locate(rows).astype(np.intp, copy=False)
        starts, stops = mapped.spans[name]
        return mapped.shard_of[name][rows].tolist(), starts[rows].tolist(), stops[rows].tolist()

    def read(self, rows: np.ndarray, names: Sequence[str], epoch: int = 0) -> Columns:
        return self.mapped.schema, {name: self.fetch(name, rows) for name in names}

    def fetch(self, name: str, rows: np.ndarray) -> Any:
        """Return one field's values as `read` does. Arrays are views of the map, not copies."""
        field, (numbers, starts, stops) = self.mapped.fields[name], self._find(name, rows)
        # Memoryviews are the quicker to slice, and arrays the quicker for NumPy to join.
        large = field.kind == "array" and starts and (stops[0] - starts[0]) * len(starts) > SMALL
        files: Any = self.mapped.arrays if large else self.mapped.shards
        pieces = [files[number][start:stop] for number, start, stop in zip(numbers, starts, stops)]
        if field.kind == "array":
            step = field.step_bytes
            return pieces, [len(piece) // step for piece in pieces]
        if field.kind == "number":
            return np.frombuffer(bytearray().join(pieces), field.dtype)
        strings = [piece.tobytes().decode() for piece in pieces]
        return strings if field.kind == "string" else [json.loads(text) for text in strings]

    def values(self, name: str, rows: np.ndarray) -> Any:
        """Return copies of a field's values: an array of numbers, or else a list."""
        if self.mapped.fields[name].kind != "array":
            return self.fetch(name, rows)
        return [view.astype(_item_type(view.dtype)) for view in self._views(name, rows)]

    def _views(self, name: str, rows: np.ndarray) -> list[np.ndarray]:
        field, (pieces, _) = self.mapped.fields[name], self.fetch(name, rows)
        return [np.frombuffer(piece, field.dtype).reshape(-1, *field.shape) for piece in pieces]

    def items(self, rows: np.ndarray) -> list[Item]:
        """Return items that remember their padding, and what their ids stand for."""
        columns = [self._item_values(name, rows) for name in self.schema]
        return [StoredItem(zip(self.schema, values), self.schema) for values in zip(*columns)]

    def _item_values(self, name: str, rows: np.ndarray) -> list[Any]:
        schema, tables = self.mapped.schema, self.mapped.tables.get(name, {})
        if schema[name].kind == "array":
            views = self._views(name, rows)
            return [stored_array(v, _item_type(v.dtype), schema, name, tables) for v in views]
        values = self.fetch(name, rows)
        if schema[name].kind != "number":
            return values
        return [StoredId(n, tables) if tables and type(n) is int else n for n in values.tolist()]

    def read_ahead(self, rows: np.ndarray, names: Sequence[str]) -> None:
        advise, page = _madvise(), os.sysconf("SC_PAGESIZE")
        for name in names:
            for number, start, stop in zip(*self._find(name, rows)):
                base, start = self.mapped.arrays[number].ctypes.data, start - start % page
                advise(base + start, stop - start, 3)  # POSIX_MADV_WILLNEED


def _item_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype == np.float64 else wide(dtype)


def _find_shards(index: Shard, first: int, count: int) -> dict[str, np.ndarray]:
    """Return the shard that holds each value, for a folder whose shards count from `first`."""
    keys = [key for key in index.batch.schema.names if key.startswith("#shard")]
    found = {key: index.batch[key].to_numpy() for key in keys}
    if any(numbers.max() >= count for numbers in found.values()):
        raise ValueError("the manifest lists too few shards")
    found = {key: numbers + first if first else numbers for key, numbers in found.items()}
    return {name: found.get(f"#shard:{name}", found["#shard"]) for name in index.schema}


def list_files(manifest: dict[str, Any]) -> list[dict[str, Any]]:
    return [manifest["index"], *manifest["shards"]]


def _stamp(folder: Path) -> tuple[int, int] | None:
    """Tell two manifests apart even if they have the same text."""
    status = path.stat() if (path := folder / MANIFEST).is_file() else None
    return status and (status.st_ino, status.st_mtime_ns)


def _map_folder(folder: Path) -> tuple[dict[str, Any], dict[Path, pa.Buffer]]:
    stamp, manifest, files = _stamp(folder), read_manifest(folder), {}
    for entry in list_files(manifest):
        path = folder / entry["file"]
        try:
            files[path] = map_file(path)
        except FileNotFoundError:
            if path.exists() or _stamp(folder) != stamp:  # replaced while it was being opened
                return _map_folder(folder)
            raise DataError(f"{path} is missing. {_REPAIR}") from None
        if files[path].size != entry["bytes"]:
            raise DataError(
                f"{path} has {files[path].size:,} bytes instead of {entry['bytes']:,}: "
                f"it was cut short or changed. {_REPAIR}"
            )
    return manifest, files


def _join(parts: list[np.ndarray]) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)  # one part stays on the map


@functools.cache
def _madvise() -> Callable[[int, int, int], int]:
    function = ctypes.CDLL(None).posix_madvise
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return function
