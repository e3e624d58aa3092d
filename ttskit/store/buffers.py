"""Memory for batches that is reused, but never while anyone can still see it."""

import weakref
from collections import deque
from typing import Any

import numpy as np
import torch


class BufferPool:
    """A memory pool: a buffer is reused once no tensor or view refers to it.

    A fresh array costs a page fault for every 4 kB, which takes longer than filling it.
    """

    def __init__(self, pin_for: torch.device | None = None) -> None:
        self.pin_for = pin_for
        self._free: deque[memoryview] = deque(maxlen=8)

    def __reduce__(self) -> tuple[Any, ...]:
        return BufferPool, (self.pin_for,)  # a copy starts empty

    def take(self, count: int, dtype: np.dtype[Any]) -> np.ndarray:
        """Return an uninitialised array of shape (count,)."""
        size = count * dtype.itemsize
        try:
            memory = self._free.pop()  # the newest is the likeliest to be in the CPU's cache
        except IndexError:
            memory = self._allocate(size)
        if len(memory) < size:
            memory = self._allocate(size)
        # NumPy points a view at the array that owns the memory, skipping those in between.
        # Built on a memoryview, this array is the end of that chain, so every view keeps it alive.
        array = np.frombuffer(memory, dtype, count)
        weakref.finalize(array, self._free.append, memory).atexit = False  # type: ignore[misc]
        return array

    def _allocate(self, size: int) -> memoryview:
        size = 1 << size.bit_length()  # room for a larger batch later
        if self.pin_for is None:
            # Starting on a boundary lets all of it lie on huge pages, which are quicker to fill.
            memory = np.empty(size + (boundary := min(size, 2**21)), np.uint8)
            return memory[-memory.ctypes.data % boundary :][:size].data
        with torch.cuda.device(self.pin_for):  # or every rank would open a context on card 0
            return torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy().data
