"""Which other clip of its speaker comes before an item, in each epoch."""

import inspect
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from ttskit.errors import DataError

_SELECTING = [
    f.__code__ for f in (Subset.__getitem__, Subset.__getitems__, ConcatDataset.__getitem__)
]
_FEWEST = 8  # clips in a band, where the speaker has as many


def refuse_outer_selection() -> None:
    """Raise if torch's `Subset` or `ConcatDataset` is what asks for a prompted item.

    They pass on bare indices, so only the calling frames can tell a dataset that it is in one.
    """
    frame = inspect.currentframe()
    while frame and frame.f_code not in _SELECTING:
        frame = frame.f_back
    if frame:
        raise DataError(
            "A dataset with prompts cannot be put in a Subset (as random_split does) or a "
            "ConcatDataset, since held-out clips could be used as prompts. Split or join the "
            "stores first, with store.split() or open_store([...]), then make the datasets."
        )


class Prompts:
    """Gives each item a new prompt every epoch, but always one of about the same length.

    A speaker's n clips are sorted by length and cut into bands of about √n. Each item is given a
    band at random, and takes its clips in turn. So `longest`, each item's longest prompt, is a
    tight bound that holds in every epoch, and batches can be planned without knowing the prompts.

    `speaker` numbers the items' speakers from 0, `clips` has one number for all copies of a clip,
    and `usable` says which items may be prompts.
    """

    def __init__(
        self,
        speaker: np.ndarray,
        clips: np.ndarray,
        lengths: np.ndarray,
        usable: np.ndarray,
        seed: int,
    ) -> None:
        _, firsts, clip = np.unique(clips, return_index=True, return_inverse=True)
        pool = firsts[usable[firsts]]
        pool = pool[np.lexsort((lengths[pool], speaker[pool]))]
        self._pool = np.append(pool, -1)  # the last entry stands for no prompt

        counts = np.bincount(speaker[pool], minlength=speaker.max() + 1)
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
