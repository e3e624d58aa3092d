"""An epoch's batches, as a pure function of lengths, caps, seed and epoch.

The method is bucketing by a noisy sort: sort the items by length plus random noise, cut that order
greedily into batches, and shuffle the batches.

Every cap comes down to one number an item, its *room*: the most rows that a batch holding it
may have. An epoch's *layout* is an `order` of items and `spans`, a `(batches, 2)` array of slices
of that order, one for each batch.

Plans must be the same on any CPU and NumPy version. So randomness comes from raw generator bits,
no sort has ties, and floats meet only operations that IEEE 754 defines exactly.
"""

import math
from itertools import chain
from typing import Any

import numpy as np
from numpy.random import PCG64 as Bits

Layout = tuple[np.ndarray, np.ndarray]
Tokens = np.ndarray | None  # each item's number of tokens, if batches are to be alike in that too
Shares = np.ndarray | None  # each item's expected count in units of `ONE`, or None for once each
VERSION = 1  # raise it whenever any plan changes, so that older states are refused
ONE = 1 << 30  # one draw, in the fixed-point unit of expected counts
_DRAW, _MIX, SORT = range(3)  # an epoch's streams of random bits; each attempt to sort has its own
_WINDOW = 1 << 20  # the width of the noise, in the unit of sort keys
_OCTAVE = 512  # levels of length from one power of two to the next
_TOKEN_NOISE = 176  # in levels: about a quarter of a text's length


class Planner:
    """Plans any epoch of given items, and keeps the latest plan.

    `fewest` batches are enough for every epoch; `usual` ones leave space for the noise.
    """

    def __init__(
        self,
        frames: np.ndarray,
        tokens: Tokens,
        room: np.ndarray,
        shares: Shares,
        seed: int,
        shuffle: bool,
    ) -> None:
        self.frames, self.tokens, self.room, self.shares = frames, tokens, room, shares
        self._seed, self._shuffle = seed, shuffle
        self.fewest = _fewest_batches(room, shares)
        order, spans = self._arrange(0, len(room))
        if not shuffle:
            self.fewest = len(spans)
        cost = max(len(spans) - self.fewest, 0)  # of the noise in epoch 0; others get some slack
        self.usual = min(self.fewest + cost + math.isqrt(cost), len(room))
        self._latest = {(0, self.usual): self._finish(0, self.usual, order, spans)}

    def plan(self, epoch: int, count: int) -> Layout:
        """Return an epoch's order and exactly `count` spans, for a `count` of `fewest` or more."""
        key = (epoch if self._shuffle else 0, count)
        if key not in self._latest:
            self._latest.clear()
            self._latest[key] = self._finish(*key, *self._arrange(*key))
        return self._latest[key]

    def _bits(self, epoch: int, stream: int) -> Bits:
        return Bits(np.random.SeedSequence(self._seed, spawn_key=(epoch, stream)))

    def _choose(self, epoch: int) -> Any:
        """Return an epoch's items, as an index."""
        if self.shares is None:
            return slice(None)
        return _draw(self.shares, self.room, self._bits(epoch, _DRAW))

    def _arrange(self, epoch: int, count: int) -> Layout:
        """Draw and order the items, and cut them into `count` batches at most."""
        items = self._choose(epoch)
        if not self._shuffle:
            order = np.sort(np.arange(len(self.room))[items])
            return order, _cut(self.room[order])
        frames, room = self.frames[items], self.room[items]
        tokens = None if self.tokens is None else self.tokens[items]
        for attempt in range(3):
            bits = self._bits(epoch, SORT + attempt)
            order = _noisy_sort(frames, tokens, room, self.fewest, epoch, bits)
            if len(spans := _cut(room[order])) <= count:
                break
        else:  # this order mixes less, but always fits
            order = _by_room(order, room)
            spans = _cut(room[order])
        return order if self.shares is None else items[order], spans

    def _finish(self, epoch: int, count: int, order: np.ndarray, spans: np.ndarray) -> Layout:
        if not self._shuffle:
            return order, spans
        bits = self._bits(epoch, _MIX)
        spans = split(spans[::-1], count)  # reversed, to halve those of most rows
        if self.shares is not None:
            self._part_copies(order, spans, bits)
        return order, shuffled(spans, bits)

    def _part_copies(self, order: np.ndarray, spans: np.ndarray, bits: Bits) -> None:
        _spread_copies(order, spans, self.frames, self.room, bits)

    def worst_batches(self, axes: list[np.ndarray], epoch: int, count: int) -> list[np.ndarray]:
        """Return batches that no epoch exceeds in rows, or on any axis in length or padded size."""
        copies = None if self.shares is None else -(-self.shares // ONE)
        supply = np.cumsum(np.bincount(self.room, copies)[::-1])[::-1]  # with at least that room
        room = np.minimum(self.room, np.flatnonzero(supply >= np.arange(len(supply)))[-1])
        if copies is not None:
            room[copies == 0] = 0
        batches = {}
        for score in [*(x * room for x in axes), *(x * (room > 0) for x in axes), room]:
            worst = int(np.argmax(score))
            longest = [int(np.argmax(x * (room >= room[worst]))) for x in axes]
            batch = np.resize(longest if room[worst] > 1 else worst, room[worst])
            batches[batch.tobytes()] = batch
        return list(batches.values())


def rank(keys: np.ndarray) -> np.ndarray:
    """Return the stable argsort of int64 `keys` below 2**31, which it overwrites."""
    keys <<= 32  # sorting keys that carry their index is ten times faster than an argsort
    keys |= np.arange(len(keys), dtype=np.int32)
    keys.sort()
    return keys.astype(np.int32)


def _levels(lengths: np.ndarray) -> np.ndarray:
    """Return about `_OCTAVE * log2(length)`, read from a float's bits, as `log` is not exact."""
    levels = lengths.astype(np.float32).view(np.int32)
    levels >>= 14
    levels -= 127 * _OCTAVE
    return levels


def _warp(frames: np.ndarray, room: np.ndarray, windows: float) -> np.ndarray:
    """Rescale the lengths to `windows` widths of the noise, to mix the most for the least padding.

    Padding grows with the noise and mixing with the batches that it spans. The best trade
    stretches each range of lengths by the root of its density, over the rows of its batches.
    """
    levels = _levels(frames)
    counts = np.bincount(levels)
    used = np.flatnonzero(counts)
    lengths = ((used + 127 * _OCTAVE) << 14).astype(np.int32).view(np.float32).astype(float)
    rows = np.minimum(int(room.min()) * lengths[-1] / lengths[1:], int(room.max()))
    steps = np.sqrt((counts[used[1:]] + counts[used[:-1]]) * np.diff(lengths)) / rows
    steps *= windows / (math.fsum(steps) or 1)
    # One long item pads a whole batch, so above the median the noise bridges 8% at most.
    reach = np.where(np.cumsum(counts[used])[:-1] > len(frames) / 2, _OCTAVE / 9, _OCTAVE * 0.6)
    steps = np.maximum(steps, np.diff(used) / reach)
    table = np.zeros(len(counts), np.int32)
    table[used[1:]] = np.cumsum((steps * _WINDOW).astype(np.int64))
    return table[levels]


def _noisy_sort(
    frames: np.ndarray, tokens: Tokens, room: np.ndarray, batches: int, epoch: int, bits: Bits
) -> np.ndarray:
    """Return an order in which neighbours have similar lengths, yet differ from call to call."""
    # More data affords both finer buckets and more batches in each.
    windows = min(max(min(batches / 2, 30), 1.4 * math.sqrt(batches)), 1500)
    place = _warp(frames, room, windows if tokens is None else 0.6 * windows)
    keys = bits.random_raw(len(frames)).view(np.int64)
    keys &= _WINDOW - 1
    if tokens is None:
        keys += place
        return rank(keys)
    # Bands of frames, whose edges move by the golden ratio each epoch. Inside them tokens rise
    # and fall in turn, so that a batch which straddles two bands still has similar token counts.
    place += int(epoch * 0.618034 % 2 * _WINDOW)
    band = np.floor_divide(place, _WINDOW, out=place)
    keys //= _WINDOW // (_TOKEN_NOISE << 6)
    keys += _levels(tokens) << 6
    np.subtract(_WINDOW - 1, keys, out=keys, where=(band & 1).astype(bool))
    keys += band * _WINDOW
    return rank(keys)


def _cut(room: np.ndarray) -> np.ndarray:
    """Cut greedily: return the spans that fill each batch in turn as far as its items' room allows.

    >>> _cut(np.array([3, 3, 3, 3, 2, 2, 1])).tolist()
    [[0, 3], [3, 5], [5, 6], [6, 7]]
    """
    # Only an item tighter than the one before it can end a batch early, so only those are visited.
    drops = np.flatnonzero(room[1:] < room[:-1]) + 1
    rooms, edges = room.data, [0]
    start, limit = 0, rooms[0]
    for position, allowed in chain(zip(drops.data, room[drops].data), [(len(room), 0)]):
        while start + limit < position:
            edges.append(start := start + limit)
            limit = rooms[start]
        if allowed < limit:
            limit = allowed
        if position - start >= limit:
            edges.append(start := position)
            limit = allowed
    return to_spans(edges)


def to_spans(edges: list[int]) -> np.ndarray:
    return np.repeat(edges, 2)[1:-1].reshape(-1, 2)


def split(spans: np.ndarray, count: int) -> np.ndarray:
    """Halve the last batches until there are `count`, or until each holds one item.

    >>> split(np.array([[0, 4], [4, 8], [8, 9]]), 4).tolist()
    [[0, 4], [4, 6], [6, 8], [8, 9]]
    """
    while len(spans) < count:
        chosen = np.flatnonzero(spans[:, 1] - spans[:, 0] > 1)[len(spans) - count :]
        if not len(chosen):
            break
        middles = (spans[chosen].sum(axis=1) + 1) // 2
        firsts = np.stack([spans[chosen, 0], middles], axis=1)
        spans = np.insert(spans, chosen, firsts, axis=0)
        spans[chosen + np.arange(1, len(chosen) + 1), 0] = middles
    return spans


def shuffled(values: np.ndarray, bits: Bits) -> np.ndarray:
    """Return the rows of `values` in a random order."""
    return values[rank((bits.random_raw(len(values)) >> np.uint64(33)).view(np.int64))]


def _by_room(items: np.ndarray, room: np.ndarray) -> np.ndarray:
    """Sort the items by room, least first. No other order cuts into fewer batches."""
    return items[rank(room[items].astype(np.int64))]


def count_draws(shares: np.ndarray, draws: int, offset: int = ONE - 1) -> np.ndarray:
    """Systematic sampling: each item is drawn its expected number of times, rounded up or down.

    The default `offset` gives the draw that most favours the first of `shares`.
    """
    ends = np.cumsum(shares)
    excess = int(ends[-1]) - draws * ONE  # left by rounding; it must not add or lose a draw
    ends += min(max(offset, -excess), ONE - 1 - max(excess, 0))
    return np.diff(ends // ONE, prepend=0)


def _draw(shares: np.ndarray, room: np.ndarray, bits: Bits) -> np.ndarray:
    """Return as many draws as items, each item's count its share rounded down or up.

    The sample is stratified by length: items are sorted by their room first. So every epoch has
    the same mix of lengths to within one item, and `_fewest_batches` holds for all of them.
    """
    items = _by_room(shuffled(np.arange(len(room), dtype=np.int32), bits), room)
    return np.repeat(items, count_draws(shares[items], len(room), bits.random_raw() % ONE))


def _fewest_batches(room: np.ndarray, shares: Shares) -> int:
    """Return the least number of batches that is enough for every epoch."""
    counts = np.bincount(room)
    if shares is not None:  # the worst draw is the one that favours the tightest items
        totals = np.zeros(len(counts), np.int64)
        np.add.at(totals, room, shares)
        counts = count_draws(totals, len(room))
    batches = free = 0
    for rows in np.flatnonzero(counts).tolist():
        opened, free = divmod(free - int(counts[rows]), rows)
        batches -= opened
    return batches


def _find_copies(order: np.ndarray, batch: np.ndarray) -> np.ndarray:
    """Return the positions of items that occur earlier in the same batch."""
    seats = rank(order.astype(np.int64))  # an item's copies side by side, by position
    return np.sort(seats[1:][(np.diff(order[seats]) == 0) & (np.diff(batch[seats]) == 0)])


def _lay_out(spans: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each batch's start and size, sorted by start, and the batch of each position."""
    starts = np.sort(spans[:, 0])
    rows = np.diff(starts, append=spans.max())
    return starts, rows, np.repeat(np.arange(len(rows)), rows)


def _spread_copies(
    order: np.ndarray, spans: np.ndarray, frames: np.ndarray, room: np.ndarray, bits: Bits
) -> None:
    """Separate repeated draws of an item that share a batch, by random swaps of growing reach.

    No batch goes over a cap, or grows more than an eighth longer.
    """
    starts, rows, batch = _lay_out(spans)
    longest = np.maximum.reduceat(frames[order], starts) * 1.125
    for attempt in range(24):
        if not len(copies := _find_copies(order, batch)):
            return
        held = np.sort(batch << 32 | order)
        here = np.tile(copies, min(max(8192 // len(copies), 1), 256))  # few copies try more seats
        reach = np.minimum(rows[batch[here]] * (2 << attempt // 2), len(order))
        jump = (bits.random_raw(len(here)) >> np.uint64(1)).view(np.int64) % (2 * reach + 1)
        there = (here + jump - reach) % len(order)
        for _ in range(2):  # the same tests for each direction of the swap
            item, target = order[here], batch[there]
            seat = target << 32 | item
            fits = (room[item] >= rows[target]) & (frames[item] <= longest[target])
            fits &= held.take(np.searchsorted(held, seat), mode="clip") != seat
            here, there = there[fits], here[fits]
        if not len(here) and reach.min() >= min(len(order), 1 << 12):
            return
        _, first = np.unique(np.stack([here, there], axis=1), return_index=True)
        alone = np.bincount(first // 2, minlength=len(here)) == 2  # one swap for each position
        here, there = here[alone], there[alone]
        order[here], order[there] = order[there], order[here]


def measure(
    plan: Layout, later: Layout, frames: np.ndarray, tokens: Tokens, pad_to: int
) -> dict[str, Any]:
    """Return the figures of `BucketSampler.summary`, for a plan and the one after it."""
    order = plan[0]
    starts, rows, batch = _lay_out(plan[1])

    def padding(lengths: np.ndarray, multiple: int) -> float:
        widths = -(-np.maximum.reduceat(lengths[order], starts).astype(np.int64) // multiple)
        return float(1 - lengths[order].sum(dtype=np.int64) / (widths @ rows * multiple))

    def count_pairs(labels: np.ndarray) -> int:
        sizes = np.unique(labels[labels >= 0], return_counts=True)[1]
        return int(sizes @ (sizes - 1)) // 2

    now, then = np.full((2, len(order)), -1)  # each item's batch, if it is drawn
    np.maximum.at(now, order, batch)
    np.maximum.at(then, later[0], _lay_out(later[1])[2])
    return {
        "batches": len(rows),
        "rows": (int(rows.min()), int(np.median(rows)), int(rows.max())),
        "padding": padding(frames, pad_to),
        "token_padding": None if tokens is None else padding(tokens, 1),
        "repeated_pairs": count_pairs(now << 32 | then) / max(count_pairs(now), 1),
        "batches_with_copies": len(np.unique(batch[_find_copies(order, batch)])),
    }
