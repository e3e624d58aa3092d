"""A loader's side of the data: its items' lengths, and a batch for any list of indices."""

import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike

from ttskit.batching.collators import Batch, pad_columns, round_up
from ttskit.datasets.sources import Items, as_source, read_items
from ttskit.errors import DataError
from ttskit.fields import MapDataset, Source, frame_field, name_item, padding_of, with_padding
from ttskit.store.buffers import BufferPool

_READ_AHEAD = 4  # batches
Step = TypeVar("Step", bound=tuple[Any, ...])  # which ends with a batch's indices


class Fetcher:
    """Reads and pads a dataset's batches, for the `Loader` whose options it takes.

    `frames` holds each item's length, and so does `tokens` if there is a `max_tokens`.
    """

    def __init__(
        self,
        data: MapDataset,
        *,
        fields: Sequence[str] | None,
        lengths: ArrayLike | Mapping[str, ArrayLike] | None,
        pad_values: Mapping[str, float] | None,
        pad_to: int,
        pack: bool,
        max_frames: int | None,
        max_tokens: int | None,
    ) -> None:
        if not isinstance(data, MapDataset):
            raise TypeError("Loader needs a map-style dataset. For a stream, use Prefetcher.")
        if not len(data):
            raise DataError("The dataset is empty. Check the selection or the split that made it.")
        self._data, self._pack = data, pack
        self._options = pad_to, dict(pad_values or {}), pack
        self._pinned: dict[torch.device, BufferPool] = {}
        source, known = self._source, self._source.schema
        names = [fields] if isinstance(fields, str) else list(fields or known)
        if unknown := [name for name in (*names, *(pad_values or ())) if name not in known]:
            raise ValueError(f"The items have no field {unknown[0]!r}. They have {list(known)}.")
        keys = (key for name in names for key in (name, f"{name}_lengths") if key in known)
        self._names = list(dict.fromkeys(keys))
        padded = with_padding(known, pad_values or {})
        for name in self._names:
            padding_of(name, padded[name])  # fail now, not in the middle of an epoch

        main = frame_field(known) or "frames"
        if not isinstance(lengths, Mapping):
            lengths = {} if lengths is None else {main: lengths}
        self.frames = self._find_lengths(main, lengths)
        self.tokens = None if max_tokens is None else self._find_lengths("tokens", lengths)
        source.learn_axes(self.frames)
        caps = {"tokens": (self.tokens, max_tokens, 1), main: (self.frames, max_frames, pad_to)}
        self._caps = {
            name: (planned, cap, multiple)
            for name, (planned, cap, multiple) in caps.items()
            if cap and planned is not None and name in known and not source.steady
            # Lengths that were given may count something else, such as a wave's frames.
            if name not in lengths or len(data[0][name]) <= planned[0]
        }

    @cached_property
    def _source(self) -> Source:
        return as_source(self._data)

    def __getstate__(self) -> dict[str, Any]:
        # A memory map cannot be pickled. The store opens its own again, and gives a new source.
        return {k: v for k, v in vars(self).items() if k != "_source" or not v.steady}

    def _find_lengths(self, name: str, given: Mapping[str, ArrayLike]) -> np.ndarray:
        if name not in given and name not in self._source.schema:
            raise DataError(
                f"Batches are planned by the length of {name}, but the items have "
                f"{list(self._source.schema)}. Name a field mel, codes, wave or tokens, or pass "
                "lengths=."
            )
        found = np.asarray(given[name]) if name in given else self._source.lengths(name)
        if len(found) != len(self._data):
            raise ValueError(f"lengths has {len(found)} entries for {len(self._data)} items.")
        return found

    def fetch(self, indices: np.ndarray, epoch: int, pin_for: torch.device | None = None) -> Batch:
        """Return a batch. With `pin_for`, it is in pinned memory and float16 is not widened."""
        source = self._source
        empty = source.empty
        if pin_for is not None:
            empty = self._pinned.setdefault(pin_for, BufferPool(pin_for)).take
        columns = source.read(indices, self._names, epoch)
        batch = pad_columns(columns, *self._options, empty, pin_for is None)
        if self._caps:
            self._check_caps(batch, indices)
        return batch

    def _check_caps(self, batch: Batch, indices: np.ndarray) -> None:
        """Name an item that has grown since it was measured, if its batch is now too large."""
        for name, (planned, cap, multiple) in self._caps.items():
            found = batch.get(f"{name}_lengths", torch.zeros(1)).numpy()
            padded = len(found) * round_up(found.max(), multiple)
            if (found.sum() if self._pack else padded) > cap:
                row = int((found - planned[indices]).argmax())
                index = int(indices[row])
                raise DataError(
                    f"{name_item(self._data[index], index)} has {found[row]} steps of {name!r} but "
                    f"was planned with {planned[index]}, so its batch is over the cap. If items "
                    "change between reads, pass lengths= with the longest that each can be."
                )

    def collate(self, items: Items) -> Batch:
        """Return the batch of items that were read elsewhere, such as by a `DataLoader`."""
        return pad_columns(read_items(items, self._source.known, self._names), *self._options)

    def reading_ahead(self, steps: Iterable[Step]) -> Iterator[Step]:
        """Yield the steps. Once a fetch has had to wait for the disk, request rows ahead."""
        steps, faults = iter(steps), _count_disk_waits()
        for number, step in enumerate(steps):
            yield step
            # Asking costs a system call a row, so a store that is in memory is spared it.
            if number % 8 == 0 and _count_disk_waits() > faults:
                break
        requested: deque[Step] = deque()
        for step in steps:
            self._source.read_ahead(step[-1], self._names)
            requested.append(step)
            if len(requested) == _READ_AHEAD:
                yield requested.popleft()
        yield from requested


def _count_disk_waits() -> int:
    """Return the process's major page faults, which Windows does not count."""
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt
