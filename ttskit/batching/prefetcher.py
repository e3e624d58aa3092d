"""Fetch batches, and copy them to the device, while the training loop is busy."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import Any

from torch.utils.data import default_collate

from ttskit.batching.transfer import Batches, to_device
from ttskit.parallel import Device, check_device, resolve_device

Stage = Callable[[Any], Any]  # from an iterator of batches to another, which has `close`
_FORWARDED = ("sampler", "batch_sampler", "dataset", "batch_size", "drop_last", "epoch")


class Resumable:
    """A source of batches whose position moves when the loop gets one, not when it is fetched."""

    _position: Any

    def __iter__(self) -> Batches:
        return self._iterate(lambda batches: batches)

    def _iterate(self, stage: Stage) -> Batches:
        """Yield one pass. `stage` may read ahead: it comes between fetching and counting."""
        raise NotImplementedError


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


class Prefetcher(OnDevice):
    """Iterate `batches` in a thread, `depth` batches ahead, and deliver them on `device`.

    A batch is any nesting of dicts, lists, tuples and dataclasses; its tensors and NumPy arrays
    arrive as tensors. `"auto"` is the current CUDA device, else MPS, else the CPU. If `batches`
    has a `state_dict`, so does the prefetcher, and it belongs to the last batch handed out.

    >>> import torch
    >>> list(Prefetcher([{"x": torch.arange(2)}, {"x": torch.arange(3)}], device="cpu"))
    [{'x': tensor([0, 1])}, {'x': tensor([0, 1, 2])}]
    """

    def __init__(self, batches: Iterable[Any], *, device: Device = "auto", depth: int = 2) -> None:
        if depth < 1:
            raise ValueError(f"depth={depth} must be 1 or more.")
        self.device, self._depth = device, depth
        self._source: Any = batches
        self._feed = None if _is_resumable(batches) else _Feed(batches)
        # Real attributes, since Lightning's test for a stateful loader bypasses `__getattr__`.
        for name in ("state_dict", "load_state_dict", "set_epoch"):
            if hasattr(batches, name):
                setattr(self, name, getattr(self._feed or batches, name))

    def __iter__(self) -> Batches:
        return self._iterate(lambda batches: batches)

    def _iterate(self, stage: Stage) -> Batches:
        def ahead(batches: Iterable[Any]) -> Any:
            return stage(to_device(batches, self.device, self._depth))

        return self._feed.iterate(ahead) if self._feed else self._source._iterate(ahead)

    def __len__(self) -> int:
        return len(self._source)

    def collate_fn(self, items: Any) -> Any:
        """Return the source's batch of these items, for a trainer that rebuilds its loader."""
        return self._deliver(getattr(self._source, "collate_fn", default_collate)(items))

    def __getattr__(self, name: str) -> Any:
        if name in _FORWARDED:
            return getattr(self._source, name)
        raise AttributeError(f"This Prefetcher has no attribute {name!r}")

    def __getstate__(self) -> dict[str, Any]:
        return {"_source": self._source, "device": self._device, "_depth": self._depth}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Prefetcher.__init__(self, state["_source"], device="cpu", depth=state["_depth"])
        self._device = state["device"]


def _is_resumable(source: Any) -> bool:
    """Tell whether `_iterate` gives a source's batches: a subclass may iterate otherwise."""
    iterate = getattr(type(source), "__iter__", None)
    return iterate is Resumable.__iter__ or (iterate is Prefetcher.__iter__ and not source._feed)


def _continues(source: Any) -> bool:
    """Tell whether a new `iter()` goes on where the last one stopped."""
    if isinstance(source, Prefetcher):
        return _continues(source._source)
    stream = getattr(source, "dataset", None)  # such as a TextStream in a DataLoader
    return isinstance(source, Iterator) or isinstance(stream, Resumable)


class _Feed:
    """Reads any other iterable ahead, and keeps the state that belongs to each batch."""

    def __init__(self, source: Any) -> None:
        self.source = source
        self.state: Any = None  # of the source, while it is ahead of the loop
        self.held: Any = None  # a stream's open pass, with the batches that it has read ahead

    def _start(self, stage: Stage, sampler: Any) -> tuple[Any, deque[tuple[Any, Any]]]:
        source, marks = self.source, deque[tuple[Any, Any]]()
        batches = iter(source)  # on the caller's thread, since a DataLoader may fork here

        def fetch() -> Batches:
            for batch in batches:
                state = source.state_dict() if hasattr(source, "state_dict") else None
                marks.append((copy.deepcopy(state), sampler and sampler._position))
                yield batch

        return stage(fetch()), marks

    def iterate(self, stage: Stage) -> Batches:
        if _continues(self.source):
            if not (self.held and self.held[0].close.alive):
                self.held = self._start(stage, None)
            batches, marks = self.held
            for batch in batches:
                self.state, _ = marks.popleft()
                yield batch
        else:
            yield from self._iterate_once(stage)
        self.state = None

    def _iterate_once(self, stage: Stage) -> Batches:
        sampler = getattr(self.source, "batch_sampler", None)
        sampler = sampler if isinstance(sampler, Resumable) else None
        (batches, marks), position = self._start(stage, sampler), None
        try:
            with closing(batches):
                for batch in batches:
                    self.state, position = marks.popleft()
                    yield batch
        finally:  # take back what a DataLoader's sampler drew for batches that nobody got
            if position and marks and sampler and sampler._position is marks[-1][1]:
                sampler._position = position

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
