"""An item's fields, with their padding and axes, and the `Source` that batches are read from."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from numpy.typing import DTypeLike

from ttskit.errors import DataError

Item = dict[str, Any]


@dataclass(frozen=True)
class Field:
    """One key of an item. Two fields are equal if they are stored alike."""

    kind: str = "array"  # or "number", "string" or "json"
    dtype: str | None = None
    shape: tuple[int, ...] = ()  # of one step of an array, whose first axis is time
    pad: float | None = field(default=0, compare=False)  # None where joined datasets disagree
    # What the steps count: "frames", "tokens", "samples", or None. `find_axes` resolves "unknown".
    axis: str | None = field(default="unknown", compare=False)

    @cached_property
    def step_bytes(self) -> int:
        """The size of one frame, token, number or byte of text."""
        return np.dtype(self.dtype or "u1").itemsize * math.prod(self.shape)


Schema = dict[str, Field]
# All the fields of some rows, and the values of those that were asked for. Numbers come as one
# array, arrays as (each one's bytes, each one's length), and anything else as a list.
Columns = tuple[Schema, dict[str, Any]]
# What a field's ids stand for, in order of id: {"speakers": ("ann", "bo")}.
Tables = Mapping[str, tuple[str, ...]]
# The tables met so far. By field and kind, the longest; by field and id(), each one checked.
Seen = dict[tuple[str, str | int], tuple[str, ...]]

# Conventions for items that come with no schema, such as those of a user's own dataset.
PAD_VALUES: dict[str, float] = {"targets": -100}  # what torch's cross-entropy ignores
MAIN_AXES = {"mel": "frames", "codes": "frames", "wave": "samples", "tokens": "tokens"}
_TOKEN_FIELDS = ("tokens", "targets", "durations", "token_pitch", "token_energy")
PITCH_FIELDS = ("pitch", "token_pitch")  # 0 where unvoiced
FLOAT_FIELDS = ("mel", "pitch", "energy", "wave", "token_pitch", "token_energy")
STANDARD_FIELDS = {*MAIN_AXES, *_TOKEN_FIELDS, *FLOAT_FIELDS}


@runtime_checkable
class MapDataset(Protocol):
    """What torch calls a map-style dataset, such as a list."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class Source(ABC):
    """Numbered rows that are read by field. `as_source` makes one of any dataset."""

    schema: Schema
    steady = True  # whether a row is never longer than `lengths` says

    @property
    def known(self) -> Schema:
        """What holds for every row, whatever the rows of one batch suggest."""
        return self.schema

    def learn_axes(self, frames: np.ndarray) -> None:  # noqa: B027
        """Take note of each row's frames, if the fields' axes must be found from the items."""

    @abstractmethod
    def lengths(self, name: str) -> np.ndarray:
        """Return int64 (rows,): each row's length in a sequence."""

    @abstractmethod
    def read(self, rows: np.ndarray, names: Sequence[str], epoch: int = 0) -> Columns:
        """Return some fields of some rows, as they are in `epoch`."""

    def read_ahead(self, rows: np.ndarray, names: Sequence[str]) -> None:  # noqa: B027
        """Start reading these rows from disk, where that is possible, without waiting."""

    def empty(self, count: int, dtype: np.dtype[Any]) -> np.ndarray:
        """Return uninitialised memory (count,) for a batch."""
        return np.empty(count, dtype)


class HasSource(ABC):
    """A dataset that can give whole columns, which is faster than an item at a time."""

    @abstractmethod
    def __source__(self) -> Source | None:
        """Return its source, or None if a user's code may have changed the items."""


def own_source(data: object) -> Source | None:
    return data.__source__() if isinstance(data, HasSource) else None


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


def _origins(item: Mapping[str, Any]) -> Iterator[tuple[str, _StoredArray | StoredId]]:
    """Yield the names of an item's values that are still a dataset's own, with what they know."""
    for name, value in item.items():
        while type(value) is np.ndarray:
            value = value.base
        if type(value) is _StoredArray or type(value) is StoredId:
            yield name, value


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


def with_padding(schema: Schema, pad_values: Mapping[str, float]) -> Schema:
    """Return a schema in which some fields have other padding."""
    pads = pad_values.items()
    return schema | {name: replace(schema.get(name, Field()), pad=plain(x)) for name, x in pads}


def padding_of(name: str, field: Field) -> float:
    """Return a field's padding, unless the datasets that it was joined from disagree on it."""
    if field.pad is None:
        raise DataError(
            f"The joined datasets pad {name!r} differently. Prepare them with the same settings, "
            f"or choose one value with pad_values={{{name!r}: ...}}."
        )
    return field.pad


def frame_field(names: Collection[str]) -> str | None:
    """Return the field whose length counts as an item's frames."""
    return next((name for name in MAIN_AXES if name in names), None)


def find_axes(schema: Schema, lengths: Callable[[str], np.ndarray]) -> Schema:
    """Resolve unknown axes: an array shares that of a main field with the same lengths."""
    arrays = [name for name, each in schema.items() if each.kind == "array"]
    main = frame_field(arrays)
    anchors = [name for name in (main, "tokens", "wave") if name in arrays]

    def find(name: str) -> str | None:
        for anchor in anchors:
            if anchor != "tokens" and name in _TOKEN_FIELDS:
                continue
            if name == anchor or np.array_equal(lengths(name), lengths(anchor)):
                return MAIN_AXES[anchor]
        return None if main else "frames"

    unknown = (name for name in arrays if schema[name].axis == "unknown")
    return schema | {name: replace(schema[name], axis=find(name)) for name in unknown}


def describe(value: Any) -> Field:
    """Return the kind of field that holds a value from `plain`, without its dtype."""
    kind = kind_of(value)
    return Field(kind, shape=value.shape[1:] if kind == "array" else ())


def find_pad_values(data: object) -> dict[str, float]:
    """Return the padding that a dataset declares, for the fields where that is not 0."""
    pads = {name: padding_of(name, each) for name, each in dataset_schema(data).items()}
    return {name: value for name, value in pads.items() if value or name in PAD_VALUES}


@cache
def wide(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the type that values of `dtype` have in a batch."""
    return np.dtype({"i": np.int64, "u": np.int64, "f": np.float32}.get(dtype.kind, dtype))


def plain(value: Any) -> Any:
    """Turn tensors and lists of numbers into arrays, and NumPy's scalars into Python's."""
    if isinstance(value, torch.Tensor):
        value = value.float() if value.dtype == torch.bfloat16 else value
        value = value.numpy(force=True)
    elif isinstance(value, list | tuple | range):
        try:
            array = np.asarray(value) if len(value) else np.zeros(0, np.int64)
        except ValueError:  # ragged
            return value
        return array if array.dtype.kind in "biufc" else value
    if isinstance(value, np.generic | np.ndarray) and (
        value.ndim == 0 or value.dtype.kind not in "biufc"
    ):
        return value.tolist()
    return value


def kind_of(value: Any) -> str:
    """Return "array", "number", "string" or "json" for a value that `plain` gave."""
    if isinstance(value, np.ndarray):
        return "array"
    if isinstance(value, int | float):
        return "number"
    return "string" if isinstance(value, str) else "json"


def name_item(item: Mapping[str, Any], index: int) -> str:
    return f"Item {index} (id {item['id']!r})" if "id" in item else f"Item {index}"


def check_fields(item: object, index: int, first: Mapping[str, Any]) -> None:
    """Refuse an item that is not a dict with the fields of the `first`."""
    if not isinstance(item, Mapping):
        raise DataError(
            f"Item {index} is a {type(item).__name__}. Make each item a dict, "
            "such as {'tokens': ..., 'mel': ...}."
        )
    if item.keys() != first.keys():
        raise DataError(
            f"{name_item(item, index)} has the fields {list(item)}, but item 0 has "
            f"{list(first)}. Give every item the same fields."
        )
