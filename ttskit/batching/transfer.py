"""Run an iterator in a background thread, and copy its batches to the device."""

import atexit
import copy
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, MutableMapping
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

Batches = Generator[Any, None, None]
_MPS_TYPES = {torch.float64: torch.float32, torch.complex128: torch.complex64}


class _Producer(threading.Thread):
    """The producer thread of a bounded queue: each ticket lets it fetch one value of `source`."""

    def __init__(self, source: Iterable[Any]) -> None:
        super().__init__(name="ttskit-prefetch", daemon=True)
        self.source, self.stopped, self.consumer = source, False, threading.get_ident()
        self.tickets: SimpleQueue[None] = SimpleQueue()
        self.results: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

    def run(self) -> None:
        try:
            values = iter(self.source)
            try:
                while self.tickets.get() is None and not self.stopped:
                    self.results.put((next(values), None))
            finally:
                if isinstance(values, Generator | Background):
                    values.close()  # which stops any thread further up
        except BaseException as error:
            self.results.put((None, error))

    def stop(self) -> None:
        self.stopped = True
        self.tickets.put(None)
        # The garbage collector may call this in a thread that the producer is waiting for.
        if self.is_alive() and threading.get_ident() == self.consumer:
            self.join()


@atexit.register
def _stop_producers() -> None:
    """Python aborts if it exits while a thread is inside torch."""
    for thread in threading.enumerate():
        if isinstance(thread, _Producer):
            thread.consumer = threading.get_ident()
            thread.stop()


class Background(Iterator[Any]):
    """An iterator over `source`, which a background thread reads up to `depth` values ahead.

    `finish` is applied to each on the caller's thread. Ctrl-C while waiting loses no value.
    """

    def __init__(
        self, source: Iterable[Any], depth: int, finish: Callable[[Any], Any] = lambda value: value
    ) -> None:
        self._producer, self._finish = _Producer(source), finish
        self.close = weakref.finalize(self, self._producer.stop)
        for _ in range(depth):
            self._producer.tickets.put(None)
        self._producer.start()

    def __next__(self) -> Any:
        if self._producer.stopped:
            raise StopIteration
        value, error = self._producer.results.get()
        if error is not None:
            self.close()
            raise error
        self._producer.tickets.put(None)
        return self._finish(value)


def to_device(
    source: Iterable[Any], device: torch.device, depth: int, *, widen: bool = False
) -> Background | Batches:
    """Iterate the batches of `source` on `device`, `depth` ahead. Close the result when done.

    `widen` makes float16 float32 once it is there.
    """

    def move(tensor: torch.Tensor) -> torch.Tensor:
        if device.type == "cuda" and tensor.device.type == "cpu":
            tensor = pin(tensor)
        tensor = send(tensor, device, non_blocking=device.type == "cuda")
        return tensor.float() if widen and tensor.dtype == torch.float16 else tensor

    def copy_ahead() -> Batches:
        if depth:  # a new thread starts on card 0
            torch.cuda.set_device(device)
        stream, copied = _side_stream(device), torch.cuda.Event(blocking=True)
        try:
            for host in source:
                with torch.cuda.stream(stream):
                    try:
                        batch = map_tensors(move, host)
                    finally:
                        # Only this thread waits. Until then `host` stays alive and the source
                        # stands still, so nothing can overwrite memory that is being read.
                        copied.record(stream)
                        copied.synchronize()
                yield batch
        finally:
            if isinstance(source, Generator | Background):
                source.close()

    def claim(tensor: torch.Tensor) -> torch.Tensor:
        # Otherwise the side stream may reuse this memory while the loop's kernels still read it.
        tensor.record_stream(torch.cuda.current_stream(device))
        return tensor

    # Other backends copy on the caller's thread: MPS is not safe across threads.
    ahead, change = (copy_ahead(), claim) if device.type == "cuda" else (source, move)
    finish = functools.partial(map_tensors, change)
    return Background(ahead, depth, finish) if depth else (finish(batch) for batch in ahead)


def pin(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor in pinned memory. Pinning keeps strides, so an expanded one is filled out."""
    expanded = tensor.layout == torch.strided and 0 in tensor.stride()
    return (tensor.contiguous() if expanded else tensor).pin_memory()


def send(tensor: torch.Tensor, device: Any, non_blocking: bool = False) -> torch.Tensor:
    """Return a tensor on `device`, in single precision if that is MPS, which has no other."""
    if tensor.dtype in _MPS_TYPES and str(device).startswith("mps"):
        tensor = tensor.to(_MPS_TYPES[tensor.dtype])
    return tensor.to(device, non_blocking=non_blocking)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    # torch caches memory for each stream apart, so a new stream each epoch would hoard it.
    return torch.cuda.Stream(device)


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Return a copy of a nested structure with `change` applied to its tensors and arrays."""
    if isinstance(value, str):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        value = torch.from_numpy(np.require(value, requirements=["C", "W"]))
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, PackedSequence):  # whose batch sizes must stay on the CPU
        data, *orders = map_tensors(change, [value.data, *value[2:]])
        return PackedSequence(data, value.batch_sizes, *orders)
    if isinstance(value, Mapping):
        mapping = copy.copy(value) if isinstance(value, MutableMapping) else {}
        mapping.update({key: map_tensors(change, part) for key, part in value.items()})
        return mapping
    if isinstance(value, list):
        changed = copy.copy(value)
        changed[:] = [map_tensors(change, part) for part in value]
        return changed
    if isinstance(value, tuple):
        parts = [map_tensors(change, part) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    is_record = dataclasses.is_dataclass(value) and not isinstance(value, type)
    if is_record or (hasattr(value, "to") and hasattr(value, "__dict__")):  # a trainer's own batch
        value = copy.copy(value)
        for name in [f.name for f in dataclasses.fields(value)] if is_record else list(vars(value)):
            object.__setattr__(value, name, map_tensors(change, getattr(value, name)))
    return value
