"""Fetch batches, and copy them to the device, while the training loop is busy."""

import copy
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing, nullcontext
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, default_collate

from ttskit.batching.cursor import Cursor, Resumable, Stage
from ttskit.batching.transfer import Batches, to_device
from ttskit.parallel import Device, check_device, resolve_device

_FORWARDED = ("sampler", "batch_sampler", "dataset", "batch_size", "drop_last")


class OnDevice:
    """Holds a requested device, and resolves it late: a trainer may pick the rank's card first."""

    _device: Device | None
    prefetch_factor = None  # read by Accelerate's `skip_first_batches`, whose default is invalid

    @property
    def device(self) -> Any:
        """The `torch.device` that the next pass delivers on."""
        return None if self._device is None else resolve_device(self._device)

    @device.setter
    def device(self, device: Device | None) -> None:
        self._device = None if device is None else check_device(device)

    def _deliver(self, batch: Any) -> Any:
        return batch if self._device is None else next(to_device([batch], self.device, 0))


class Prefetcher(Resumable, OnDevice):
    """Iterate `batches` in a thread, `depth` batches ahead, and deliver them on `device`.

    A batch is any nesting of dicts, lists, tuples and dataclasses; its tensors and NumPy arrays
    arrive as tensors. `"auto"` is the current CUDA device, else MPS, else the CPU.

    If `batches` has a `state_dict`, or is a `DataLoader` over a `BucketSampler`, the prefetcher
    has one too. It counts the batches that your loop has received, not those fetched ahead.

    >>> import torch
    >>> list(Prefetcher([{"x": torch.arange(2)}, {"x": torch.arange(3)}], device="cpu"))
    [{'x': tensor([0, 1])}, {'x': tensor([0, 1, 2])}]
    """

    def __init__(self, batches: Iterable[Any], *, device: Device = "auto", depth: int = 2) -> None:
        if depth < 1:
            raise ValueError(f"depth={depth} must be 1 or more.")
        self.device, self._depth = device, depth
        self._source: Any = batches
        self._owner = _find_owner(batches)  # of the position
        self._feed = _Feed(batches) if self._owner is None else None
        # Real attributes, since Lightning's test for a stateful loader bypasses `__getattr__`.
        for name in ("state_dict", "load_state_dict", "set_epoch"):
            if hasattr(batches if self._feed else self._owner, name):
                setattr(self, name, getattr(self._feed or self._owner, name))

    def __iter__(self) -> Batches:
        return self._feed.iterate(self._send) if self._feed else super().__iter__()

    def _send(self, batches: Iterable[Any]) -> Any:
        return to_device(batches, self.device, self._depth)

    def _iterate(self, cursor: Cursor[Any], stage: Stage) -> Batches:
        def fetch(batches: Iterable[Any]) -> Any:
            return stage(self._send(batches))

        if isinstance(self._source, DataLoader):
            return _follow_dataloader(self._source, self._owner, cursor, fetch)
        return self._source._iterate(cursor, fetch)

    def peek(self) -> Any:
        """Return the next batch of a `Loader`, `BucketSampler` or `TextStream`, without moving."""
        return self._deliver(self._source.peek())

    def __len__(self) -> int:
        return len(self._source)

    def collate_fn(self, items: Any) -> Any:
        """Return the source's batch of these items, for a trainer that rebuilds its loader."""
        return self._deliver(getattr(self._source, "collate_fn", default_collate)(items))

    def __getattr__(self, name: str) -> Any:
        if name in ("epoch", "_cursor"):
            return getattr(self._source if self._feed else self._owner, name)
        if name in _FORWARDED:
            return getattr(self._source, name)
        raise AttributeError(f"This Prefetcher has no attribute {name!r}")


def _find_owner(source: Any) -> Any:
    """Return the `Resumable` that takes one step for each batch of `source`, if there is one."""
    iterate = getattr(type(source), "__iter__", None)  # a subclass may iterate in its own way
    if iterate is Prefetcher.__iter__:
        return source._owner
    if iterate is DataLoader.__iter__:
        if source.batch_sampler is not None:
            return _find_owner(source.batch_sampler)
        if isinstance(source.dataset, IterableDataset):  # workers would read copies of it
            return None if source.num_workers else _find_owner(source.dataset)
        return _find_owner(source.sampler)
    return source if iterate is Resumable.__iter__ else None


def _follow_dataloader(
    loader: Iterable[Any], owner: Resumable, cursor: Cursor[Any], fetch: Stage
) -> Batches:
    """Yield a `DataLoader`'s pass. It draws ahead of the loop, so it is lent a second cursor."""
    before, own = cursor.at, owner._cursor
    owner._cursor = lent = Cursor(before, cursor.loaded, keep=None)
    try:
        batches = iter(loader)  # on the caller's thread, since it may fork
    finally:
        owner._cursor = own

    def list_steps() -> Batches:
        for batch in batches:
            lent.trail.popleft()
            yield lent.trail[0], batch

    yield from cursor.follow(list_steps(), fetch)
    if cursor.at is before:  # a pass with no batches also ends its epoch
        cursor.move(lent.at)


class _Feed:
    """Reads any other iterable ahead, and keeps the state that belongs to each batch."""

    def __init__(self, source: Any) -> None:
        self.source = source
        self.state: Any = None  # of the source, while it is ahead of the loop
        self.held: Any = None  # an iterator's open pass, with the batches that it has read ahead

    def __reduce__(self) -> tuple[Any, ...]:
        return _Feed, (self.source,)  # a thread cannot be copied to a spawned rank

    def _start(self, stage: Stage) -> tuple[Any, deque[Any]]:
        source, states = self.source, deque[Any]()
        batches = iter(source)  # on the caller's thread, since a DataLoader may fork here

        def fetch() -> Batches:
            for batch in batches:
                state = source.state_dict() if hasattr(source, "state_dict") else None
                states.append(copy.deepcopy(state))
                yield batch

        return stage(fetch()), states

    def iterate(self, stage: Stage) -> Batches:
        is_open = self.held and self.held[0].close.alive
        batches, states = self.held if is_open else self._start(stage)
        if _continues(self.source):
            self.held = batches, states
        with nullcontext() if self.held else closing(batches):
            for batch in batches:
                self.state = states.popleft()
                yield batch
        self.state = None

    def state_dict(self) -> Any:
        return self.source.state_dict() if self.state is None else self.state

    def load_state_dict(self, state: Any) -> None:
        if self.held:
            self.held[0].close()
        self.source.load_state_dict(state)
        self.state = None

    def set_epoch(self, epoch: int) -> None:
        self.source.set_epoch(epoch)
        self.state = None


def _continues(source: Any) -> bool:
    """Tell whether a new `iter()` would lose what the last one read ahead."""
    if isinstance(source, Prefetcher):
        return _continues(source._source)
    stream = getattr(source, "dataset", None)  # such as a TextStream under DataLoader workers
    return isinstance(source, Iterator) or isinstance(stream, Resumable)
