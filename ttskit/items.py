"""What an item, or a wrapper of a dataset, still knows of the store that it came from.

That is its padding and axes, and the tables behind its ids. Values carry this themselves, since a
user's code may put them in a new dict or a list.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike

from ttskit.errors import DataError
from ttskit.fields import PAD_VALUES, Item, MapDataset, Schema, own_source, padding_of, with_padding

# What a field's ids stand for, in order of id: {"speakers": ("ann", "bo")}.
Tables = Mapping[str, tuple[str, ...]]
# The tables met so far. By field and kind, the longest; by field and id(), each one checked.
Seen = dict[tuple[str, str | int], tuple[str, ...]]


class StoredItem(Item):
    """An item that remembers its store's fields, also when it is pickled for another process."""

    def __init__(self, values: Any = (), schema: Schema | None = None) -> None:
        super().__init__(values)
        self.schema = schema or {}


class StoredId(int):
    """A `speaker_id` or `language_id` that knows its table. A number computed from it does not."""

    tables: Tables

    def __new__(cls, value: int, tables: Tables | None = None) -> "StoredId":
        id = super().__new__(cls, value)
        id.tables = tables or {}
        return id

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


class _StoredArray(np.ndarray):
    """Owns the memory of an item's array, so that `{**item}` or `item["mel"][:9]` remembers too."""

    schema: Schema
    name: str
    tables: Tables


def stored_array(
    values: np.ndarray, dtype: DTypeLike, schema: Schema, name: str, tables: Tables
) -> np.ndarray:
    """Return a plain array with a copy of a field's values, which remembers where it is from."""
    owner = _StoredArray(values.shape, dtype)
    owner[...], owner.schema, owner.name, owner.tables = values, schema, name, tables
    return owner.view(np.ndarray)


def _origins(item: Mapping[str, Any]) -> list[tuple[str, _StoredArray | StoredId]]:
    """Return the names of an item's values that are still a dataset's own, with what they know."""
    found, array = [], np.ndarray  # a generator, or NumPy's slow lookup, would show in an epoch
    for name, value in item.items():
        while type(value) is array:
            value = value.base
        if type(value) is _StoredArray or type(value) is StoredId:
            found.append((name, value))
    return found


def item_schema(item: Mapping[str, Any]) -> Schema:
    """Return the fields of the store that an item, or any of its arrays, came from."""
    if isinstance(item, StoredItem):
        return item.schema
    schema: Schema = {}
    for name, owner in _origins(item):
        if isinstance(owner, _StoredArray) and owner.schema:
            schema = owner.schema | schema | {name: owner.schema[owner.name]}
    return schema


def check_tables(item: Mapping[str, Any], seen: Seen) -> None:
    """Refuse an item whose ids mean something else than in the items `seen`, and add it to them.

    A table agrees with a longer one that begins with it.
    """
    for name, owner in _origins(item):
        for kind, theirs in owner.tables.items():
            if seen.get((name, id(theirs))) is theirs:  # comparing can take a millisecond
                continue
            ours = seen.setdefault((name, kind), theirs)
            if ours is not theirs and ours[: len(theirs)] != theirs[: len(ours)]:
                at, a, b = next((i, a, b) for i, (a, b) in enumerate(zip(ours, theirs)) if a != b)
                raise DataError(
                    f"These items come from datasets that number {name!r} differently: "
                    f"{kind}[{at}] is {a!r} in one and {b!r} in another. Prepare the second store "
                    "with like=first, and give the datasets the same settings."
                )
            seen[name, kind], seen[name, id(theirs)] = max(theirs, ours, key=len), theirs


def dataset_schema(data: object, outer: tuple[object, ...] = ()) -> Schema:
    """Return what a dataset declares without being read: its `pad_values`, or those inside it.

    A wrapper, such as torch's `Subset`, has the fields of the datasets in its attributes.
    """
    if source := own_source(data):
        return source.schema
    parts: list[object] = []
    for value in getattr(data, "__dict__", {}).values():
        several = isinstance(value, list | tuple) and value and _is_dataset(value[0])
        parts += filter(_is_dataset, value if several else [value])
    outer = (*outer, data)
    inside = [part for part in parts if not any(part is each for each in outer)]
    schema = join_schemas(dataset_schema(part, outer) for part in inside)
    return with_padding(schema, getattr(data, "pad_values", None) or {})


def _is_dataset(value: object) -> bool:
    plain_data = isinstance(value, Mapping | torch.Tensor) or not hasattr(value, "__dict__")
    return not plain_data and isinstance(value, MapDataset)


def join_schemas(schemas: Iterable[Schema]) -> Schema:
    """Return the fields of several datasets or items that share a batch."""
    joined: Schema = {}
    for schema in {id(each): each for each in schemas}.values():
        for name, theirs in schema.items():
            ours = joined.setdefault(name, theirs)
            if ours.pad != theirs.pad and str(ours.pad) != str(theirs.pad):  # NaN can be padding
                joined[name] = replace(ours, pad=None)
    return joined


def find_pad_values(schema: Schema) -> dict[str, float]:
    """Return the fields' padding, where that is not 0."""
    pads = {name: padding_of(name, field) for name, field in schema.items()}
    return {name: value for name, value in pads.items() if value or name in PAD_VALUES}
