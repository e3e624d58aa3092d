"""Any dataset as a `Source`, and any list of items as columns."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from operator import length_hint
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from ttskit.datasets.base import during
from ttskit.errors import DataError
from ttskit.fields import (
    MAIN_AXES,
    PAD_VALUES,
    Columns,
    Field,
    MapDataset,
    Schema,
    Source,
    check_fields,
    find_axes,
    frame_field,
    kind_of,
    name_item,
    own_source,
    plain,
    wide,
)
from ttskit.items import Seen, check_tables, dataset_schema, item_schema, join_schemas
from ttskit.parallel import progress

Items = Sequence[Mapping[str, Any]]


def as_source(data: MapDataset) -> Source:
    """Return the source of a store, a list of items, or any other map-style dataset."""
    return own_source(data) or DatasetSource(data)


class DatasetSource(Source):
    """A dataset that gives one item at a time: a list, a user's own, or a wrapper of a store."""

    steady = False

    def __init__(self, data: MapDataset) -> None:
        self._data, self._declared = data, dataset_schema(data)
        self._lengths: dict[str, np.ndarray] = {}
        self._extremes: list[int] = []
        self._tables: Seen = {}  # of all the items read so far
        joins = data.cumulative_sizes if isinstance(data, ConcatDataset) else []
        firsts = [data[row] for row in sorted({0, *joins} - {len(data)})]
        self.schema = read_items(firsts[:1], self._declared)[0]
        for item in firsts:  # so that parts which disagree fail before training starts
            check_tables(item, self._tables)

    def lengths(self, name: str) -> np.ndarray:
        if name not in self._lengths:
            found = _ask_lengths(self._data, name)
            self._lengths |= self._scan(name) if found is None else {name: found}
        return self._lengths[name]

    def _scan(self, wanted: str) -> dict[str, np.ndarray]:
        """Read every item, for its length in `wanted`, and in the tokens to spare a second scan."""
        names = self.schema.keys() & {wanted, "tokens"}
        found = {name: np.zeros(len(self._data), np.int64) for name in names}
        checked = None  # one item of each store is enough here, as each batch is checked in full
        with progress("Measuring", len(self._data)) as bar:
            for index in range(len(self._data)):
                check_fields(item := self._data[index], index, self.schema)
                if (schema := getattr(item, "schema", None)) is None or schema is not checked:
                    check_tables(item, self._tables)
                    checked = schema
                for name, lengths in found.items():
                    lengths[index] = length_hint(item[name])
                bar.update()
        return found

    def learn_axes(self, frames: np.ndarray) -> None:
        # One batch cannot show them: a vector may happen to be as long as all its frames.
        arrays = {name for name, field in self.schema.items() if field.kind == "array"}
        if arrays - {*MAIN_AXES, "targets"}:
            self._extremes = [int(frames.argmin()), int(frames.argmax())]

    @cached_property
    def known(self) -> Schema:
        """The declared fields, with the axes that the shortest and the longest item show."""
        extremes = [self._data[row] for row in self._extremes]
        if not extremes:
            return self._declared
        found = read_items(extremes, self._declared)[0]
        own = item_schema(extremes[0]).keys() - self._declared  # each item knows these for itself
        arrays = {name: f for name, f in found.items() if f.kind == "array" and name not in own}
        return self._declared | arrays

    def read(self, rows: np.ndarray, names: Sequence[str], epoch: int = 0) -> Columns:
        with during(epoch):
            if several := getattr(self._data, "__getitems__", None):
                items = several(rows.tolist())
            else:
                items = [self._data[row] for row in rows.tolist()]
        return read_items(items, self.known, names, self._tables)


def _ask_lengths(data: MapDataset, name: str) -> np.ndarray | None:
    """Return the lengths that a dataset can give without reading its items."""
    if type(data) is Subset:
        whole = _ask_lengths(data.dataset, name)  # type: ignore[arg-type]
        return None if whole is None else whole[np.asarray(data.indices, np.int64)]
    if type(data) is ConcatDataset:
        parts: list[Any] = [_ask_lengths(part, name) for part in data.datasets]  # type: ignore[arg-type]
        return None if any(part is None for part in parts) else np.concatenate(parts)
    method = getattr(data, "lengths", None)
    return np.asarray(method(name)) if callable(method) else None


def read_items(
    items: Items, known: Schema, names: Sequence[str] | None = None, seen: Seen | None = None
) -> Columns:
    """Return the columns of a list of items. `known` and `seen` come from their whole dataset."""
    if source := own_source(items):
        schema, columns = source.read(np.arange(len(items)), names or list(source.schema))
        pads = {n: replace(f, pad=known[n].pad) for n, f in schema.items() if n in known}
        return schema | pads, columns
    seen = {} if seen is None else seen
    for index, item in enumerate(items):
        check_fields(item, index, items[0])
        check_tables(item, seen)
    known = join_schemas(map(item_schema, items)) | known
    values = {name: [plain(item[name]) for item in items] for name in items[0]}
    schema = {name: _describe(name, values[name], items, known) for name in values}
    arrays = [name for name, field in schema.items() if field.kind == "array"]
    lengths = {name: np.array(list(map(len, values[name]))) for name in arrays}
    framed = [name for name in arrays if schema[name].axis == "frames"]
    if main := frame_field(framed):  # a store's items may have been edited since
        for name in (name for name in framed if not np.array_equal(lengths[name], lengths[main])):
            schema[name] = replace(schema[name], axis="unknown")

    def column(name: str) -> Any:
        if name in lengths:
            dtype, byte = np.dtype(schema[name].dtype), np.dtype(np.uint8)
            pieces = [value.astype(dtype, copy=False).ravel().view(byte) for value in values[name]]
            return pieces, lengths[name].tolist()
        return np.array(values[name]) if schema[name].kind == "number" else [i[name] for i in items]

    return find_axes(schema, lengths.__getitem__), {name: column(name) for name in names or values}


def _describe(name: str, values: list[Any], items: Items, known: Schema) -> Field:
    """Return the field that holds these values of the items."""
    kinds, field = list(map(kind_of, values)), known.get(name) or Field(pad=PAD_VALUES.get(name, 0))
    shaped = (isinstance(item[name], np.ndarray | np.generic | torch.Tensor) for item in items)
    if field.kind == "json" and not any(shaped):
        return field  # such as lists of numbers, in a column that also holds None
    if set(kinds) == {"number"}:
        return Field("number")
    if set(kinds) == {"array"}:
        for index, value in enumerate(values):
            if value.shape[1:] != values[0].shape[1:]:
                raise DataError(
                    f"Cannot collate {name!r}. Item {index} has shape {value.shape} and item 0 has "
                    f"{values[0].shape}. Time must be the first axis, and the others must agree."
                )
        # An empty list has no type of its own.
        dtype = wide(np.result_type(*{v.dtype for v in values if v.size} or {values[0].dtype}))
        return Field("array", dtype.name, values[0].shape[1:], field.pad, field.axis, field.rate)
    if any(value.size for value, kind in zip(values, kinds) if kind == "array"):
        odd = next(index for index, kind in enumerate(kinds) if kind != "array")
        raise DataError(
            f"{name_item(items[odd], odd)} has {name}={values[odd]!r:.40}, where other "
            "items have an array. Give every item an array, or leave the field out."
        )
    return Field("json")
