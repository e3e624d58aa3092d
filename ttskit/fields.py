"""What an item's fields are, and the `Source` that hands them to the collator."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from ttskit.errors import DataError

Item = dict[str, Any]


@dataclass(frozen=True)
class Field:
    """One key of an item. Two fields are equal if they are stored alike."""

    kind: str = "array"  # or "number", "string" or "json"
    dtype: str | None = None
    shape: tuple[int, ...] = ()  # of one step of an array, whose first axis is time
    pad: float = field(default=0, compare=False)
    # What the steps count: "frames", "tokens", "samples", or None. `find_axes` resolves "unknown".
    axis: str | None = field(default="unknown", compare=False)

    @cached_property
    def step_bytes(self) -> int:
        """The size of one frame, token, number or byte of text."""
        return np.dtype(self.dtype or "u1").itemsize * math.prod(self.shape)


Schema = dict[str, Field]

# Conventions for items that come with no schema, such as those of a user's own dataset.
PAD_VALUES: dict[str, float] = {"targets": -100}  # what torch's cross-entropy ignores
_MAIN_AXES = {"mel": "frames", "codes": "frames", "wave": "samples", "tokens": "tokens"}
_TOKEN_FIELDS = ("tokens", "targets", "durations", "token_pitch", "token_energy")
PITCH_FIELDS = ("pitch", "token_pitch")  # 0 where unvoiced
FLOAT_FIELDS = ("mel", "pitch", "energy", "wave", "token_pitch", "token_energy")
STANDARD_FIELDS = {*_MAIN_AXES, *_TOKEN_FIELDS, *FLOAT_FIELDS}


class Source(Protocol):
    """Rows that the collator can fetch by field: a store's, or a list's."""

    @property
    def schema(self) -> Schema: ...

    def lengths(self, name: str) -> np.ndarray: ...

    def fetch(self, name: str, rows: np.ndarray) -> Any:
        """Return numbers as an array, arrays as `(each one's bytes, lengths)`, others as a list."""


class StoredItem(Item):
    """An item that remembers its store's schema, so that it collates as the store would."""

    schema: Schema = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def frame_field(names: Collection[str]) -> str | None:
    """Return the field whose length counts as an item's frames."""
    return next((name for name in _MAIN_AXES if name in names), None)


def find_axes(schema: Schema, lengths: Callable[[str], Any]) -> Schema:
    """Resolve unknown axes: an array shares that of a main field with the same lengths."""
    arrays = [name for name, each in schema.items() if each.kind == "array"]
    main = frame_field(arrays)
    anchors = [name for name in (main, "tokens", "wave") if name in arrays]

    def find(name: str) -> str | None:
        for anchor in anchors:
            if anchor != "tokens" and name in _TOKEN_FIELDS:
                continue
            if name == anchor or np.array_equal(lengths(name), lengths(anchor)):
                return _MAIN_AXES[anchor]
        return None if main else "frames"

    unknown = (name for name in arrays if schema[name].axis == "unknown")
    return schema | {name: replace(schema[name], axis=find(name)) for name in unknown}


def describe(value: Any) -> Field:
    """Return the kind of field that holds a value from `plain`, without its dtype."""
    kind = kind_of(value)
    return Field(kind, shape=value.shape[1:] if kind == "array" else ())


def find_pad_values(data: Any) -> Mapping[str, float]:
    """Return a dataset's pad values, even from inside torch's `Subset` or `ConcatDataset`."""
    if isinstance(data, Subset):
        return find_pad_values(data.dataset)
    if isinstance(data, ConcatDataset):
        first, *others = map(find_pad_values, data.datasets)
        if any(other != first for other in others):
            raise DataError(f"The joined datasets pad differently: {first}, then {others}.")
        return first
    return getattr(data, "pad_values", {})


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


def check_fields(item: Any, index: int, first: Mapping[str, Any]) -> None:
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
