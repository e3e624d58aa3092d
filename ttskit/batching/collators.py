"""From the rows of a list or a store to one padded batch."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ttskit.batching.transfer import pin, send
from ttskit.errors import DataError
from ttskit.fields import (
    PAD_VALUES,
    Field,
    Schema,
    Source,
    check_fields,
    find_axes,
    frame_field,
    kind_of,
    name_item,
    plain,
    wide,
)
from ttskit.store.buffers import BufferPool
from ttskit.store.mapped import SMALL
from ttskit.store.store import source_of
from ttskit.summaries import summary_html


class Batch(dict[str, Any]):
    """A dict of padded tensors, with `x_lengths` (B,) beside each sequence `x` (B, T, ...).

    >>> batch = collate([{"tokens": [7, 8, 9]}, {"tokens": [5]}])
    >>> batch.mask("tokens").tolist()
    [[True, True, True], [True, False, False]]
    >>> batch.positions("tokens").tolist()
    [[1, 2, 3], [1, 0, 0]]
    >>> batch.stop_targets().tolist()
    [[0.0, 0.0, 1.0], [1.0, 1.0, 1.0]]
    """

    _schema: Schema = {}  # of its source, for transforms

    def __getstate__(self) -> None:
        return None

    def mask(self, field: str) -> torch.Tensor:
        """Return bool (B, T): True where `field` holds real data, False on padding."""
        steps, lengths = self._steps(field)
        return steps <= lengths

    def positions(self, field: str) -> torch.Tensor:
        """Return int64 (B, T): 1, 2, 3 and so on along the real data, and 0 on padding."""
        steps, lengths = self._steps(field)
        return steps * (steps <= lengths)

    def stop_targets(self) -> torch.Tensor:
        """Return float32 (B, T): 1 from each row's last real frame on, and 0 before it."""
        steps, lengths = self._steps(frame_field(self) or "mel")
        return (steps >= lengths).float()

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Batch":
        """Return a new batch with its tensors on `device`."""
        return self._map(lambda tensor: send(tensor, device, non_blocking))

    def pin_memory(self) -> "Batch":
        """Return a new batch with its tensors in pinned memory."""
        return self._map(pin)

    def _map(self, change: Any) -> "Batch":
        return Batch({k: change(v) if torch.is_tensor(v) else v for k, v in self.items()})

    def _sequences(self) -> list[str]:
        return [name for name in self if f"{name}_lengths" in self]

    def _steps(self, field: str) -> tuple[torch.Tensor, torch.Tensor]:
        if field not in self._sequences():
            raise KeyError(f"{field!r} is not among this batch's sequences, {self._sequences()}")
        lengths, width = self[f"{field}_lengths"], self[field].shape[1]
        problem = (
            f"{field}_lengths exceed axis 1 of {field}, {tuple(self[field].shape)}. Take the mask "
            "before transposing it, and shorten the lengths when you crop it."
        )
        if lengths.is_cuda:  # a test on the host would wait for the card
            torch._assert_async((lengths <= width).all(), problem)
        elif lengths.is_cpu and (lengths > width).any():
            raise ValueError(problem)
        return torch.arange(1, width + 1, device=lengths.device), lengths[:, None]

    def __repr__(self) -> str:
        shapes = (f"{name}={tuple(self[name].shape)}" for name in self._sequences())
        return f"Batch({', '.join([*shapes, f'{len(self)} keys'])})"

    def _repr_html_(self) -> str:
        rows = []
        for name, value in self.items():
            row = {"key": name, "type": type(value).__name__, "shape": "", "padding": ""}
            if torch.is_tensor(value):
                row.update(type=str(value.dtype)[6:], shape=str(tuple(value.shape)))
            if name in self._sequences():
                filled = self[f"{name}_lengths"].float().mean() / value.shape[1]
                row.update(padding=f"{1 - filled:.1%}" if filled <= 1 else "")
            rows.append(row)
        devices = sorted({f"on {v.device}" for v in self.values() if torch.is_tensor(v)})
        sizes = [f"{len(self[name])} items" for name in self._sequences()[:1]]
        return summary_html("Batch", sizes + devices, rows)


def collate(
    items: Sequence[Mapping[str, Any]],
    *,
    pad_to: int = 1,
    pad_values: Mapping[str, float] | None = None,
) -> Batch:
    """Pad arrays on their first axis, stack numbers and list everything else.

    Integers become int64 and floats float32. `pad_to` rounds the frame axis up to a multiple,
    for a reduction factor. `pad_values` maps fields to their padding; the default is the store's
    when the items come straight from one, and otherwise 0, or -100 for `targets`.

    >>> items = [{"id": "a", "mel": np.ones((3, 80))}, {"id": "b", "mel": np.ones((2, 80))}]
    >>> batch = collate(items, pad_to=2)
    >>> batch["id"], batch["mel"].shape, batch["mel_lengths"]
    (['a', 'b'], torch.Size([2, 4, 80]), tensor([3, 2]))
    """
    if pad_to < 1:
        raise ValueError(f"pad_to={pad_to} must be 1 or more.")
    if len(items) == 0:
        raise ValueError("Cannot collate an empty list of items.")
    source, rows = source_of(items) or ItemSource(items), np.arange(len(items))
    pads = {**getattr(items, "pad_values", {}), **(pad_values or {})}
    return collate_rows(source, rows, list(source.schema), pad_to, pads, source.pool)


def collate_rows(
    source: Source,
    rows: np.ndarray,
    names: Sequence[str],
    pad_to: int,
    pad_values: Mapping[str, float],
    pool: BufferPool | None = None,
    widen: bool = True,
) -> Batch:
    """Return a batch of some rows and fields. Without `widen`, float16 stays as it is."""
    batch, schema = Batch(), source.schema
    batch._schema = schema
    main = frame_field([name for name, field in schema.items() if field.kind == "array"])
    rounded = schema[main].axis if main else "frames"
    for name in names:
        field, values = schema[name], source.fetch(name, rows)
        if field.kind == "array":
            pieces, lengths = values
            width = round_up(max(lengths), pad_to if field.axis == rounded else 1)
            value = plain(pad_values.get(name, field.pad))
            flat = _pad(pieces, width * field.step_bytes, str(field.dtype), value, pool, widen)
            batch[name] = torch.from_numpy(flat.reshape(len(rows), width, *field.shape))
            batch.setdefault(f"{name}_lengths", torch.from_numpy(np.array(lengths, np.int64)))
        elif field.kind == "number":
            batch[name] = torch.from_numpy(values.astype(wide(values.dtype), copy=False))
        else:
            batch[name] = values
    return batch


def schema_of(batch: Batch) -> Schema:
    """Return the axis and padding of each sequence in a batch, with any added since collating."""
    schema = {name: batch._schema.get(name, Field()) for name in batch._sequences()}
    return find_axes(schema, lambda name: batch[f"{name}_lengths"].cpu())


class ItemSource:
    """A list of items as a `Source`. `axes` gives those that are known from the whole dataset."""

    pool = None

    def __init__(
        self, items: Sequence[Mapping[str, Any]], axes: Mapping[str, str | None] | None = None
    ) -> None:
        for index, item in enumerate(items):
            check_fields(item, index, items[0])
        self._items, self._stored = items, getattr(items[0], "schema", {})
        self._columns = {name: [plain(item[name]) for item in items] for name in items[0]}
        schema = {name: self._describe(name) for name in self._columns}
        for name in schema.keys() & (axes or ()):
            schema[name] = replace(schema[name], axis=axes[name])  # type: ignore[index]
        self.schema = find_axes(schema, self.lengths)

    def _describe(self, name: str) -> Field:
        values, stored = self._columns[name], self._stored.get(name, Field())
        kinds = [kind_of(value) for value in values]
        if stored.kind == "json" and not any(hasattr(item[name], "shape") for item in self._items):
            return stored  # such as lists of numbers, in a column that also holds None
        if set(kinds) == {"number"}:
            return Field("number")
        if set(kinds) == {"array"}:
            for index, value in enumerate(values):
                if value.shape[1:] != values[0].shape[1:]:
                    raise DataError(
                        f"Cannot collate {name!r}. Item {index} has shape {value.shape} and item 0 "
                        f"has {values[0].shape}. Time must be the first axis, and the other axes "
                        "must agree."
                    )
            # An empty list has no type of its own.
            dtype = wide(np.result_type(*{v.dtype for v in values if v.size} or {values[0].dtype}))
            pad = PAD_VALUES.get(name, 0)
            return Field("array", dtype.name, values[0].shape[1:], pad, stored.axis)
        if any(value.size for value, kind in zip(values, kinds) if kind == "array"):
            odd = next(index for index, kind in enumerate(kinds) if kind != "array")
            raise DataError(
                f"{name_item(self._items[odd], odd)} has {name}={values[odd]!r:.40}, where other "
                "items have an array. Give every item an array, or leave the field out."
            )
        return Field("json")

    def lengths(self, name: str) -> np.ndarray:
        return np.array([len(value) for value in self._columns[name]])

    def fetch(self, name: str, rows: np.ndarray) -> Any:
        field, values = self.schema[name], [self._columns[name][row] for row in rows.tolist()]
        if field.kind == "array":
            arrays = (np.ascontiguousarray(value, field.dtype) for value in values)
            return [array.ravel().view(np.uint8) for array in arrays], list(map(len, values))
        return np.array(values) if field.kind == "number" else [self._items[i][name] for i in rows]


def _pad(
    pieces: list[Any], size: int, dtype: str, value: float, pool: BufferPool | None, widen: bool
) -> np.ndarray:
    """Return buffers of `dtype` as one flat array, with each padded to `size` bytes."""
    stored, final, filler = _plan_padding(dtype, value)
    take = pool.take if pool else np.empty
    if not filler:  # such as -1 among unsigned codes: pad in the batch's type instead
        pieces = [np.frombuffer(p, stored).astype(final).view(np.uint8).data for p in pieces]
        size = size // stored.itemsize * final.itemsize
        return _pad(pieces, size, final.name, value, pool, widen)
    tail = filler * ((size - min(map(len, pieces))) // stored.itemsize)
    if size * len(pieces) <= SMALL:
        joined = bytearray().join([part for p in pieces for part in (p, tail[: size - len(p)])])
        flat = np.frombuffer(joined, stored)
    else:  # NumPy lets other threads run while it copies
        flat = take(size * len(pieces) // stored.itemsize, stored)
        fill = np.frombuffer(tail, np.uint8)
        parts = [part for p in pieces for part in (p, fill[: size - len(p)])]
        np.concatenate(parts, out=flat.view(np.uint8))
    if flat.dtype == final or (flat.dtype == np.float16 and not widen):
        return flat
    if flat.nbytes <= SMALL and flat.dtype != np.float16:
        return flat.astype(final)
    widened = take(len(flat), final)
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


def round_up(length: int, step: int) -> int:
    return -(-int(length) // step) * step
