"""An item's fields, with their padding and axes, and the `Source` that batches are read from."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch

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
    rate: int | None = field(default=None, compare=False)  # of samples, in Hz, where it is known

    @cached_property
    def step_bytes(self) -> int:
        """The size of one frame, token, number or byte of text."""
        return np.dtype(self.dtype or "u1").itemsize * math.prod(self.shape)


Schema = dict[str, Field]
# All the fields of some rows, and the values of those that were asked for. Numbers come as one
# array, arrays as (each one's bytes, each one's length), and anything else as a list. The bytes of
# equally long arrays may be the rows of one new array, which a batch then takes over.
Columns = tuple[Schema, dict[str, Any]]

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


class Epoch(int):
    """An epoch's number with its loader's seed, for a dataset that draws something each epoch."""

    seed = 0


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


@cache
def wide(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the type that values of `dtype` have in a batch."""
    return np.dtype({"i": np.int64, "u": np.int64, "f": np.float32}.get(dtype.kind, dtype))


def plain(value: Any) -> Any:
    """Turn tensors and lists of numbers into arrays, and NumPy's scalars into Python's."""
    if type(value) is str or (
        type(value) is np.ndarray and value.ndim and value.dtype.kind in "if"
    ):
        return value  # the usual cases, which the tests below would slow down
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
    if not isinstance(item, (dict, Mapping)):  # the first test is far quicker
        raise DataError(
            f"Item {index} is a {type(item).__name__}. Make each item a dict, "
            "such as {'tokens': ..., 'mel': ...}."
        )
    if item.keys() != first.keys():
        raise DataError(
            f"{name_item(item, index)} has the fields {list(item)}, but item 0 has "
            f"{list(first)}. Give every item the same fields."
        )
