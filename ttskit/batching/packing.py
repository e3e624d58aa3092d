"""Plans for packed batches, whose caps apply to the sum of the items' lengths.

Every cap comes down to one number an item, its *size*: the greatest share of any cap that it
takes, in units of `FULL`. Layouts are as in `planning`, and are the same on any machine too.
"""

import math
from bisect import bisect_right
from collections.abc import Iterable
from typing import Any

import numpy as np

from ttskit.batching import planning
from ttskit.batching.planning import Layout, Planner, Shares, rank, shuffled, to_spans

FULL = 1 << 30
_LEVEL = 16  # sizes that differ only in this many low bits count as equal when closing a batch


def find_sizes(caps: Iterable[tuple[np.ndarray, int]]) -> np.ndarray:
    """Return each item's size, given `(lengths, cap)` for each cap."""
    # Shares of cap + 1, rounded up: a sum that meets the cap fits, and one step more never does.
    shares = [x.astype(np.int64) * FULL // min(cap + 1, 2**62) + 1 for x, cap in caps]
    return np.max(shares, axis=0)


class Packer(Planner):
    """Plans packed epochs. An item's `room` is here the part of a batch that it leaves free.

    The longest items that any epoch can draw are packed once, as a template. It proves that
    `fewest` batches are enough, and takes the items of an epoch that needs too many.
    """

    def __init__(self, sizes: np.ndarray, shares: Shares, seed: int, shuffle: bool) -> None:
        self.sizes, self.room, self.shares = sizes, FULL - sizes, shares
        self._seed, self._shuffle, self._latest = seed, shuffle, {}
        if not shuffle:
            self.fewest = self.usual = len(self._arrange(0, 0)[1])
            return
        items = np.arange(len(sizes), dtype=np.int32)
        if shares is not None:
            items = rank(self.room.copy())
            items = np.repeat(items, planning.count_draws(shares[items], len(items)))
        self._template = order, spans = self._attempt(items, 0, 0)
        self.fewest = len(spans)
        sums = np.add.reduceat(sizes[order], spans[:, 0])
        waste = self.fewest - int(sums.sum() // sums.max())  # in batches; it varies by its root
        self.usual = min(self.fewest + math.isqrt(waste // 2), len(sizes))
        if shares is None:
            self._latest[0, self.usual] = self._finish(0, self.usual, order, spans)

    def _attempt(self, items: np.ndarray, epoch: int, attempt: int) -> Layout:
        items = shuffled(items, self._bits(epoch, planning.SORT + attempt))
        order, spans = _pack(self.sizes[items])
        return items[order], spans

    def _arrange(self, epoch: int, count: int) -> Layout:
        items = np.arange(len(self.sizes), dtype=np.int32)[self._choose(epoch)]
        if not self._shuffle:
            return (items := np.sort(items)), _cut(self.sizes[items])
        for attempt in range(3):
            if len((plan := self._attempt(items, epoch, attempt))[1]) <= count:
                return plan
        # Each item takes the template's place of its rank by size, which is never too small.
        places, spans = self._template
        items, order = shuffled(items, self._bits(epoch, planning.SORT + 3)), np.empty_like(places)
        order[rank(self.room[places])] = items[rank(self.room[items])]
        return order, spans

    def _part_copies(self, *_: Any) -> None:
        """Leave them: with lengths mixed at random, an item's copies meet only by chance."""

    def worst_batches(self, axes: list[np.ndarray], epoch: int, count: int) -> list[np.ndarray]:
        """Return the most rows, and on each axis the most of the longest item and the fullest."""
        order, spans = self.plan(epoch, count)
        drawn = np.flatnonzero(self.sizes if self.shares is None else self.shares)
        extremes = [drawn[np.argmax(x[drawn])] for x in (-self.sizes, *axes)]
        batches = [np.full(min(FULL // self.sizes[i], len(order)), i) for i in extremes]
        for lengths in axes:
            sums = np.diff(np.cumsum(np.append(0, lengths[order]))[spans])
            batches.append(order[slice(*spans[np.argmax(sums)])].astype(np.int64))
        return list({batch.tobytes(): batch for batch in batches}.values())


def _cut(sizes: np.ndarray) -> np.ndarray:
    """Next-fit: return the spans that fill each batch in turn, keeping the order."""
    totals, edges = np.cumsum(np.append(0, sizes)).data, [0]
    while edges[-1] < len(sizes):
        edges.append(bisect_right(totals, totals[edges[-1]] + FULL, edges[-1]) - 1)
    return to_spans(edges)


def _pack(sizes: np.ndarray) -> Layout:
    """Fill each batch with items in the order given, and close it with later ones by best fit.

    Most of a batch is thus as random as the order. Taking stops while the gap still holds a
    common size, since a gap that only the very shortest items fit would mostly stay empty.

    >>> order, spans = _pack(np.array([6, 5, 5, 4]) * FULL // 11)
    >>> [order[start:stop].tolist() for start, stop in spans]
    [[0, 3], [1, 2]]
    """
    levels = (sizes - 1 >> _LEVEL) + 1  # rounded up, so any item of a level fits a gap of it
    by_level = rank(levels.copy())
    reserve = int(sizes[by_level[len(sizes) // 5]])
    # A queue for each level: a slice of `by_level`, whose items are in the order given.
    counts = np.bincount(levels)
    stocked, stops = np.flatnonzero(counts).tolist(), np.cumsum(counts).tolist()
    starts, queues = [0, *stops], by_level.data
    left, order, edges, gap = sizes.tolist(), list[int](), [0], FULL
    for item, size in enumerate(left):
        if not size:  # it has closed an earlier batch
            continue
        if gap - size < reserve and gap < FULL:
            while place := bisect_right(stocked, gap >> _LEVEL):
                if place == len(stocked) and gap > 2 * reserve:  # too wide for one item: halve it
                    place = bisect_right(stocked, gap >> _LEVEL + 1) or place
                level = stocked[place - 1]
                first = bisect_right(queues, item - 1, starts[level], stops[level])
                if first == stops[level]:
                    del stocked[place - 1]
                    continue
                starts[level], closer = first + 1, queues[first]
                order.append(closer)
                gap, left[closer] = gap - left[closer], 0
            if 0 < left[item] <= gap:  # it fits by less than a level
                order.append(item)
                left[item] = 0
            edges.append(len(order))
            gap = FULL
            if not left[item]:
                continue
        order.append(item)
        gap -= size
    return np.array(order, np.int32), to_spans(edges + [len(order)] * (gap < FULL))
