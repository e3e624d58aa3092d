"""The fast path: items and whole batches, copied straight out of the mapped shards."""

import ctypes
import functools
import json
import math
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from ttskit.batching.collators import FEATURES, Batch, Item, on_frame_axis, round_up, wide
from ttskit.errors import DataError
from ttskit.store.buffers import BufferPool
from ttskit.store.shards import (
    MANIFEST,
    Field,
    map_file,
    read_columns,
    read_manifest,
    step_bytes,
)

_SMALL = 2**18  # bytes of a padded field, below which the cost of a call outweighs the copy
_REPAIR = "Run prepare or write_store again to restore it, or copy the store again."


class MappedStore:
    """Every row of one or more store folders.

    The index gives each row's shard and each value's bytes in it, so opening parses no shard
    and a fetch is the same work however the rows are spread. All shards are mapped at once,
    which keeps them readable if the store is replaced meanwhile.
    """

    def __init__(self, folders: Sequence[Path]) -> None:
        self.folders = list(folders)
        self.manifests: list[dict[str, Any]] = []
        self.files: dict[Path, pa.Buffer] = {}
        self.shards: list[memoryview] = []
        self.pool = BufferPool()
        indexes: list[pa.RecordBatch] = []
        numbers = []
        for folder in folders:
            manifest, files = _map_folder(folder)
            index_path, *shard_paths = (folder / e["file"] for e in _entries(manifest))
            try:
                index, fields = read_columns(files[index_path])
                shard = index["#shard"].to_numpy()
                if shard.max() >= len(shard_paths):
                    raise ValueError("the manifest lists too few shards")
            except (pa.ArrowException, OSError, ValueError, LookupError, TypeError) as error:
                raise DataError(f"{index_path} is damaged ({error}). {_REPAIR}") from None
            self.fields: dict[str, Field] = (
                _common(self.fields, fields, folder) if indexes else fields
            )
            indexes.append(index)
            numbers.append(shard + len(self.shards) if self.shards else shard)
            self.manifests.append(manifest)
            self.files |= files
            self.shards += [memoryview(files[path]).cast("B") for path in shard_paths]
        self._as_arrays = [np.frombuffer(shard, np.uint8) for shard in self.shards]
        self.shard_of = _join(numbers)
        self.digests = _join([index["#digest"].to_numpy() for index in indexes])
        self.spans = {
            name: _join([index[name].values.to_numpy() for index in indexes]).reshape(-1, 2)
            for name in self.fields
        }
        self.arrays = [name for name, field in self.fields.items() if field["kind"] == "array"]
        self._step = {name: step_bytes(field) for name, field in self.fields.items()}

    def lengths(self, name: str, rows: np.ndarray | slice) -> np.ndarray:
        spans = self.spans[name][rows]
        return (spans[:, 1] - spans[:, 0]) // self._step[name]

    @functools.cached_property
    def framed(self) -> set[str]:
        return on_frame_axis({name: self.lengths(name, slice(None)) for name in self.arrays})

    def values(self, name: str, rows: np.ndarray) -> Any:
        """Return a field's values for some rows: an array of numbers, or else a list."""
        places = zip(self.shard_of.take(rows).tolist(), self.spans[name].take(rows, 0).tolist())
        pieces = [self.shards[number][start:stop] for number, (start, stop) in places]
        field = self.fields[name]
        if field["kind"] == "number":
            return np.frombuffer(bytearray().join(pieces), field["dtype"])
        if field["kind"] == "array":
            dtype = np.dtype(field["dtype"])
            kept = dtype if dtype == np.float64 else wide(dtype)
            shape = (-1, *field["shape"])
            return [np.frombuffer(piece, dtype).astype(kept).reshape(shape) for piece in pieces]
        strings = [piece.tobytes().decode() for piece in pieces]
        return strings if field["kind"] == "string" else [json.loads(text) for text in strings]

    def items(self, rows: np.ndarray) -> list[Item]:
        columns = (self.values(name, rows) for name in self.fields)
        lists = (column if isinstance(column, list) else column.tolist() for column in columns)
        return [dict(zip(self.fields, values)) for values in zip(*lists)]

    def batch(
        self,
        rows: np.ndarray,
        names: Sequence[str],
        pad_to: int,
        pad_values: Mapping[str, float],
        pool: BufferPool,
        widen: bool = True,
    ) -> Batch:
        """Return what `collate` makes of these rows. Without `widen`, float16 stays as it is."""
        batch, numbers = Batch(), self.shard_of.take(rows).tolist()
        for name in names:
            field = self.fields[name]
            if field["kind"] == "array":
                step, spans = self._step[name], self.spans[name].take(rows, axis=0).tolist()
                lengths = [(stop - start) // step for start, stop in spans]
                rounded = pad_to > 1 and name in self.framed
                width = round_up(max(lengths), pad_to) if rounded else max(lengths)
                files = self.shards if width * step * len(rows) <= _SMALL else self._as_arrays
                pieces = [files[n][start:stop] for n, (start, stop) in zip(numbers, spans)]
                padded = _pad(pieces, width * step, field, pad_values.get(name, 0), pool, widen)
                batch[name] = torch.from_numpy(padded.reshape(len(rows), width, *field["shape"]))
                batch.setdefault(f"{name}_lengths", torch.from_numpy(np.array(lengths, np.int64)))
            elif field["kind"] == "number":
                values = self.values(name, rows)
                batch[name] = torch.from_numpy(values.astype(wide(values.dtype), copy=False))
            else:
                batch[name] = self.values(name, rows)
        return batch

    def read_ahead(self, rows: np.ndarray, names: Sequence[str]) -> None:
        """Ask the system to start reading these rows from disk, without waiting for it."""
        advise, page = _madvise(), os.sysconf("SC_PAGESIZE")
        starts = [self._as_arrays[number].ctypes.data for number in self.shard_of[rows]]
        for name in names:
            for base, (start, stop) in zip(starts, self.spans[name][rows].tolist()):
                start -= start % page
                advise(base + start, stop - start, 3)  # POSIX_MADV_WILLNEED


def _pad(
    pieces: list[Any], size: int, field: Field, value: float, pool: BufferPool, widen: bool
) -> np.ndarray:
    """Return the pieces as one flat array, each padded to `size` stored bytes."""
    stored, final, filler = _plan_padding(field["dtype"], value)
    if not filler:  # such as -1 among unsigned codes: pad in the batch's type instead
        pieces = [np.frombuffer(p, stored).astype(final).view(np.uint8).data for p in pieces]
        size = size // stored.itemsize * final.itemsize
        return _pad(pieces, size, {"dtype": final.name}, value, pool, widen)
    tail = filler * ((size - min(map(len, pieces))) // stored.itemsize)
    if size * len(pieces) <= _SMALL:
        joined = bytearray().join([part for p in pieces for part in (p, tail[: size - len(p)])])
        flat = np.frombuffer(joined, stored)
    else:  # NumPy lets other threads run while it copies
        flat = pool.take(size * len(pieces) // stored.itemsize, stored)
        fill = np.frombuffer(tail, np.uint8)
        parts = [part for p in pieces for part in (p, fill[: size - len(p)])]
        np.concatenate(parts, out=flat.view(np.uint8))
    if flat.dtype == final or (flat.dtype == np.float16 and not widen):
        return flat
    if flat.nbytes <= _SMALL and flat.dtype != np.float16:
        return flat.astype(final)
    widened = pool.take(len(flat), final)
    if flat.dtype == np.float16:  # torch uses the CPU's own conversion, and NumPy may not
        torch.from_numpy(widened).copy_(torch.from_numpy(flat))
    else:
        widened[:] = flat
    return widened


@functools.lru_cache(64)
def _plan_padding(dtype: str, value: float) -> tuple[np.dtype[Any], np.dtype[Any], bytes]:
    """Return the stored type, the batch's, and the pad value's stored bytes if it has any."""
    stored = np.dtype(dtype)
    with np.errstate(all="ignore"):
        wanted = np.array(value).astype(wide(stored))
        filler = wanted.astype(stored)
    exact = filler == wanted or math.isnan(filler)
    return stored, wide(stored), filler.tobytes() if exact else b""


def _common(ours: dict[str, Field], theirs: dict[str, Field], folder: Path) -> dict[str, Field]:
    """Return the fields that two stores share. Only a corpus's further columns may differ."""
    common = {name: field for name, field in ours.items() if theirs.get(name) == field}
    if differing := [name for name in ours | theirs if name not in common]:
        problem = f"{folder} differs from the stores before it in the fields {differing}"
        if not common or FEATURES.intersection(differing):
            raise DataError(f"{problem}, so they do not join. Make it with the same options.")
        warnings.warn(f"{problem}, which the joined store leaves out.", stacklevel=4)
    return common


def _entries(manifest: dict[str, Any]) -> list[dict[str, Any]]:
    return [manifest["index"], *manifest["shards"]]


def _stamp(folder: Path) -> tuple[int, int] | None:
    """Tell two manifests apart even if they have the same text."""
    status = path.stat() if (path := folder / MANIFEST).is_file() else None
    return status and (status.st_ino, status.st_mtime_ns)


def _map_folder(folder: Path) -> tuple[dict[str, Any], dict[Path, pa.Buffer]]:
    stamp, manifest, files = _stamp(folder), read_manifest(folder), {}
    for entry in _entries(manifest):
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
