"""Which other clip of its speaker comes before an item, in each epoch."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

_FEWEST = 8  # clips in a band, where the speaker has as many
# The epoch of the batch being fetched, which reaches a dataset inside a user's own wrapper too.
EPOCH: ContextVar[int] = ContextVar("epoch")


@contextmanager
def during(epoch: int) -> Iterator[None]:
    token = EPOCH.set(epoch)
    try:
        yield
    finally:
        EPOCH.reset(token)


class Indices(list[int]):
    """A batch's indices with their epoch, which a `DataLoader` hands to `__getitems__` intact."""

    __slots__ = ("epoch",)

    def __init__(self, indices: list[int], epoch: int) -> None:
        super().__init__(indices)
        self.epoch = epoch


class Prompts:
    """Gives each item a new prompt every epoch, but always one of about the same length.

    A speaker's n clips are sorted by length and cut into bands of about √n. Each item is given a
    band at random, and takes its clips in turn. So `longest`, each item's longest prompt, is a
    tight bound that holds in every epoch, and batches can be planned without knowing the prompts.

    `clips` identifies each item's recording, which a selection may hold twice, and `usable` says
    which may be prompts. An empty label is an unknown speaker, unless every label is empty.
    """

    def __init__(
        self, labels: Any, clips: np.ndarray, lengths: np.ndarray, usable: np.ndarray, seed: int
    ) -> None:
        numbers: dict[str, int] = {}
        speaker = np.array([numbers.setdefault(str(label), len(numbers)) for label in labels])
        unknown = [numbers[empty] for empty in ("", "None", "nan") if empty in numbers]
        if len(numbers) > 1:
            usable = usable & ~np.isin(speaker, unknown)
        _, firsts, clip = np.unique(clips, return_index=True, return_inverse=True)
        pool = firsts[usable[firsts]]
        pool = pool[np.lexsort((lengths[pool], speaker[pool]))]
        self._pool = np.append(pool, -1)  # the last entry stands for no prompt

        counts = np.bincount(speaker[pool], minlength=len(numbers))
        first, count = (np.cumsum(counts) - counts)[speaker], counts[speaker]
        bands = np.maximum(count // np.maximum(np.sqrt(count).astype(np.int64), _FEWEST), 1)
        # Raw bits, which no NumPy release changes.
        bits = np.random.PCG64(seed).random_raw((2, len(clips))) >> np.uint64(2)
        band, self._turn = bits.view(np.int64)
        self._start = first + band % bands * count // bands
        stop = first + (band % bands + 1) * count // bands

        places = np.full(len(clips), -1)
        places[pool] = np.arange(len(pool))
        own = places[firsts[clip]]
        inside = (self._start <= own) & (own < stop)
        self._own = np.where(inside, own, stop)  # the place to pass over
        self._choices = stop - self._start - inside
        longest = self._find(slice(None), self._choices - 1)
        self.longest = np.where(longest < 0, 0, lengths[longest])

    def _find(self, items: Any, choice: np.ndarray) -> np.ndarray:
        place = self._start[items] + choice
        place += place >= self._own[items]
        return self._pool[np.where(self._choices[items] > 0, place, -1)]

    def choose(self, items: np.ndarray, epoch: int) -> np.ndarray:
        """Return the item that prompts each of `items`, or -1 where there is none."""
        return self._find(items, (self._turn[items] + epoch) % np.maximum(self._choices[items], 1))
