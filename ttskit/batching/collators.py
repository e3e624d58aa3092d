"""From a list of items to one padded batch."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch.utils.data import ConcatDataset, Subset

from ttskit.batching.transfer import pin, send
from ttskit.errors import DataError
from ttskit.summaries import summary_html

Item = dict[str, Any]

PAD_VALUES: dict[str, float] = {"targets": -100}  # what torch's cross-entropy ignores
_FRAME_FIELDS = ("mel", "codes", "wave", "tokens")
_TOKEN_FIELDS = ("tokens", "targets", "durations", "token_pitch", "token_energy")
FEATURES = {*_FRAME_FIELDS, *_TOKEN_FIELDS, "pitch", "energy"}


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
    if hasattr(items, "_collate"):  # a store, or its items, which it fetches as a whole
        return items._collate(pad_to, pad_values or {})
    pads = {**PAD_VALUES, **(pad_values or {})}
    for index, item in enumerate(items):
        check_fields(item, index, items[0])
    columns = {name: [plain(item[name]) for item in items] for name in items[0]}
    lengths = {
        name: np.array([len(value) for value in values], np.int64)
        for name, values in columns.items()
        if all(kind_of(value) == "array" for value in values)
    }
    framed = on_frame_axis(lengths) if pad_to > 1 else ()
    batch = Batch()
    for name, values in columns.items():
        kinds = [kind_of(value) for value in values]
        if name in lengths:
            width = round_up(lengths[name].max(), pad_to if name in framed else 1)
            dtype = wide(np.result_type(*{v.dtype for v in values if v.size} or {values[0].dtype}))
            try:
                padded = pad_stack(values, value=pads.get(name, 0), width=width, dtype=dtype)
            except ValueError as error:
                raise DataError(f"Cannot collate {name!r}. {error}") from None
            batch[name] = torch.from_numpy(padded)
            batch.setdefault(f"{name}_lengths", torch.from_numpy(lengths[name]))
        elif set(kinds) == {"number"}:
            numbers = np.array(values)
            batch[name] = torch.from_numpy(numbers.astype(wide(numbers.dtype)))
        elif "array" in kinds and any(v.size for v in values if kind_of(v) == "array"):
            odd = next(index for index, kind in enumerate(kinds) if kind != "array")
            raise DataError(
                f"{name_item(items[odd], odd)} has {name}={values[odd]!r:.40}, where other items "
                "have an array. Give every item an array, or leave the field out."
            )
        else:
            batch[name] = [item[name] for item in items]
    return batch


def pad_stack(
    arrays: Sequence[ArrayLike],
    *,
    value: float = 0,
    width: int | None = None,
    dtype: DTypeLike | None = None,
) -> np.ndarray:
    """Pad arrays (T, ...) with `value` to `width`, or to the longest, and stack them."""
    rows = [np.asarray(array) for array in arrays]
    if not rows:
        raise ValueError("Cannot pad an empty list of arrays.")
    for index, row in enumerate(rows):
        if row.ndim == 0 or row.shape[1:] != rows[0].shape[1:]:
            raise ValueError(
                f"Item {index} has shape {row.shape} and item 0 has {rows[0].shape}. "
                "Time must be the first axis, and the other axes must agree."
            )
    width = max(map(len, rows)) if width is None else width
    dtype = np.result_type(*{row.dtype for row in rows}) if dtype is None else dtype
    padded = np.empty((len(rows), width, *rows[0].shape[1:]), dtype)
    for target, row in zip(padded, rows):
        target[: len(row)] = row
        target[len(row) :] = value
    return padded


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


def frame_field(fields: Collection[str]) -> str | None:
    """Return the field whose length counts as an item's frames."""
    return next((name for name in _FRAME_FIELDS if name in fields), None)


def on_frame_axis(lengths: Mapping[str, np.ndarray]) -> set[str]:
    """Return the fields that `pad_to` rounds: the frames, and all that run alongside them."""
    frames = frame_field(lengths)
    if frames is None:
        return set(lengths)
    names = {name for name, each in lengths.items() if np.array_equal(each, lengths[frames])}
    return names if frames == "tokens" else names.difference(_TOKEN_FIELDS)


def round_up(length: int, step: int) -> int:
    return -(-int(length) // step) * step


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
    """Return "array", "number", "string" or "other" for a value that `plain` gave."""
    if isinstance(value, np.ndarray):
        return "array"
    if isinstance(value, int | float):
        return "number"
    return "string" if isinstance(value, str) else "other"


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
