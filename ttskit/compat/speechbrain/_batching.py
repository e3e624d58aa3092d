"""SpeechBrain's padded batch, whose lengths are relative, and its batching from a sorted buffer."""

import bisect
import math
import random
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate, default_convert

from ttskit.batching.transfer import map_tensors, pin


class PaddedData(NamedTuple):
    """Padded `data` (B, T, ...) and float32 `lengths` (B,), as shares of T. Round to convert."""

    data: torch.Tensor
    lengths: torch.Tensor


class _Buffered(NamedTuple):
    length: int
    data: Any


def batch_pad_right(
    tensors: Sequence[torch.Tensor], mode: str = "constant", value: float = 0
) -> PaddedData:
    """Pad tensors on their first axis, and return the batch and the relative lengths."""
    if len({(tensor.ndim, tensor.shape[1:]) for tensor in tensors}) != 1:
        shapes = [tuple(tensor.shape) for tensor in tensors]
        raise ValueError(f"Padding needs tensors that differ only in their first axis: {shapes}.")
    if tensors[0].ndim == 0:
        return PaddedData(torch.stack(list(tensors)), torch.ones(len(tensors)))
    width = max(map(len, tensors))
    rows = [  # in torch, not NumPy, so that gradients and devices survive
        torch.nn.functional.pad(t.movedim(0, -1)[None], (0, width - len(t)), mode, value)[0]
        for t in tensors
    ]
    lengths = torch.tensor([len(tensor) / max(width, 1) for tensor in tensors], dtype=torch.float32)
    return PaddedData(torch.stack([row.movedim(-1, 0) for row in rows]), lengths)


class PaddedBatch:
    """Collated dicts, read by attribute, key or position. Tensors become `PaddedData`.

    >>> PaddedBatch([{"x": torch.tensor([1, 2])}, {"x": torch.tensor([3])}]).x
    PaddedData(data=tensor([[1, 2], [3, 0]]), lengths=tensor([1.0000, 0.5000]))
    """

    def __init__(
        self,
        examples: Sequence[Mapping[str, Any]],
        padded_keys: Collection[str] | None = None,
        device_prep_keys: Collection[str] | None = None,
        padding_func: Callable[..., Any] = batch_pad_right,
        padding_kwargs: Mapping[str, Any] | None = None,
        per_key_padding_kwargs: Mapping[str, Mapping[str, Any]] | None = None,
        apply_default_convert: bool = True,
        nonpadded_stack: bool = True,
    ) -> None:
        if not len(examples):
            raise ValueError("Cannot collate an empty list of examples.")
        self._size, self._keys, self._moving = len(examples), list(examples[0]), []
        for key in self._keys:
            values: Any = [example[key] for example in examples]
            values = default_convert(values) if apply_default_convert else values
            tensors = torch.is_tensor(values[0])
            if tensors if padded_keys is None else key in padded_keys:
                options = (per_key_padding_kwargs or {}).get(key, padding_kwargs or {})
                values = PaddedData(*padding_func(values, **options))
            elif nonpadded_stack and _stackable(values):
                values = default_collate(values)
            setattr(self, key, values)
            if tensors if device_prep_keys is None else key in device_prep_keys:
                self._moving.append(key)

    @property
    def batchsize(self) -> int:
        return self._size

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, key: str) -> Any:
        if key not in self._keys:
            raise KeyError(f"The batch has no key {key!r}. It has {self._keys}.")
        return getattr(self, key)

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, key) for key in self._keys)

    def at_position(self, pos: int) -> Any:
        """Return the value of the key at a position."""
        return getattr(self, self._keys[pos])

    def to(self, *args: Any, **kwargs: Any) -> "PaddedBatch":
        """Apply `Tensor.to` in place, and return the batch."""
        return self._change(lambda tensor: tensor.to(*args, **kwargs))

    def pin_memory(self) -> "PaddedBatch":
        """Pin the tensors in place, and return the batch."""
        return self._change(pin)

    def _change(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "PaddedBatch":
        for key in self._moving:
            setattr(self, key, map_tensors(change, getattr(self, key)))
        return self


def _stackable(values: list[Any]) -> bool:
    if all(map(torch.is_tensor, values)):
        return len({value.shape for value in values}) == 1
    return all(isinstance(value, int | float | np.number) for value in values)


def indices_around_random_pivot(
    databuffer: Sequence[Any],
    target_batch_numel: int,
    max_batch_size: int | None = None,
    max_batch_numel: int | None = None,
    max_padding_ratio: float | None = 0.2,
    randint_generator: Callable[[int, int], int] = random.randint,
) -> list[int]:
    """Grow a window of a sorted buffer around a random sample, towards the lesser padding."""
    low = high = randint_generator(0, len(databuffer) - 1)
    total = size = databuffer[low].length
    while size < target_batch_numel and (max_batch_size is None or high - low + 1 < max_batch_size):
        choices = []
        for new in (low - 1, high + 1):
            if not 0 <= new < len(databuffer):
                continue
            grown = (high - low + 2) * databuffer[max(new, high)].length
            ratio = 1 - (total + databuffer[new].length) / grown if grown else 0
            if (max_batch_numel is None or grown <= max_batch_numel) and (
                max_padding_ratio is None or ratio <= max_padding_ratio
            ):
                choices.append((ratio, new, grown))
        if not choices:
            break
        _, new, size = min(choices)
        low, high, total = min(low, new), max(high, new), total + databuffer[new].length
    return list(range(low, high + 1))


def measurer(
    len_key: Any = None,
    len_fn: Callable[[Any], int] | None = len,
    min_sample_len: int | None = None,
    max_sample_len: int | None = None,
    **_: Any,
) -> Callable[[Any], int | None]:
    """Return a function that gives a sample's length, or None if that is outside the limits."""
    if len_key is None and len_fn is None:
        raise ValueError("len_key and len_fn are both None. Give at least one.")
    longest = math.inf if max_sample_len is None else max_sample_len

    def measure(sample: Any) -> int | None:
        measured = sample if len_key is None else sample[len_key]
        if len_fn is len and isinstance(measured, Mapping):
            raise ValueError(
                f"len() would count a dict's keys. Pass a len_key of {list(measured)}."
            )
        length = len_fn(measured) if len_fn else measured
        return length if (min_sample_len or 0) <= length <= longest else None

    return measure


def dynamic_bucketed_batch(
    data: Iterable[Any],
    len_key: Any = None,
    len_fn: Callable[[Any], int] | None = len,
    min_sample_len: int | None = None,
    max_sample_len: int | None = None,
    buffersize: int = 1024,
    collate_fn: Callable[[list[Any]], Any] = PaddedBatch,
    sampler_fn: Callable[..., Iterable[int]] = indices_around_random_pivot,
    sampler_kwargs: Mapping[str, Any] | None = None,
    drop_end: bool = False,
) -> Iterator[Any]:
    """Return a generator that sorts samples into a buffer, and takes a batch when it is full."""
    measure = measurer(len_key, len_fn, min_sample_len, max_sample_len)
    options = sampler_kwargs or {}
    if buffersize < 1:
        raise ValueError(f"buffersize={buffersize} must be 1 or more.")
    if sampler_fn is indices_around_random_pivot and "target_batch_numel" not in options:
        raise ValueError("Pass sampler_kwargs={'target_batch_numel': ...}, a batch's size.")
    buffer: list[_Buffered] = []

    def take() -> Any:
        if not (indices := sorted(sampler_fn(buffer, **options), reverse=True)):
            raise ValueError("sampler_fn chose no sample. It must return at least one index.")
        return collate_fn([buffer.pop(index).data for index in indices])

    def batches() -> Iterator[Any]:
        for sample in data:
            if (length := measure(sample)) is not None:
                bisect.insort(buffer, _Buffered(length, sample), key=lambda held: held.length)
            if len(buffer) == buffersize:
                yield take()
        while buffer and not drop_end:
            yield take()

    return batches()
