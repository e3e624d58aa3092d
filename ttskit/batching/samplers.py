"""Batches of similar lengths under hard limits: epochs, ranks and exact resume."""

import math
import warnings
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, SupportsFloat

import numpy as np
from numpy.typing import ArrayLike

from ttskit.batching import planning
from ttskit.batching.cursor import Cursor, Resumable, Stage
from ttskit.batching.packing import Packer, find_sizes
from ttskit.batching.transfer import Batches
from ttskit.datasets.base import Indices
from ttskit.errors import DataError, check_choice
from ttskit.fields import Epoch
from ttskit.summaries import counted, summary_html

_FORMAT = 1  # of `state_dict`
Job = tuple[int, int, np.ndarray]  # a batch's epoch, its place in that epoch, and its items


class TooLong(DataError):
    """An item fits no batch. `index` is its place in the lengths."""

    index: int


class Position(NamedTuple):
    """A place between two batches, which is the same on every rank."""

    epoch: int
    batches: int  # in this epoch, over all ranks
    taken: tuple[tuple[int, int], ...] = ()  # (world size, steps) for each run within this epoch


@dataclass(frozen=True)
class Plan:
    """One rank's share of every epoch: a pure function from a position to the steps after it."""

    planner: planning.Planner
    batches: int  # in a new epoch, before they are split to give all ranks equal steps
    rank: int
    world_size: int
    uneven: str

    def start(self, epoch: int) -> Position:
        return Position(epoch, self.batches)

    def steps(self, at: Position) -> Iterator[tuple[Position, Job]]:
        """Yield the rest of the epoch: each batch's job, with the position after that batch."""
        (epoch, batches, taken), world = at, self.world_size
        order, spans = self.planner.plan(epoch, batches)
        skipped, spare = 0, np.resize(spans[:world, 0], world)
        for ranks, done in [*taken, (world, 0)]:
            spans = planning.split(spans, len(spans) + -len(spans) % ranks)[ranks * done :]
            skipped += ranks * done
        if (short := -len(spans) % world) and self.uneven != "allow":
            if any(ranks != world for ranks, _ in taken):
                _report_uneven(len(spans), world, "repeat")
            spans = np.concatenate([spans, spare[:short, None] + [0, 1]])  # one item each, again
        if taken and taken[-1][0] == world:  # add to that run, so that the state stays small
            taken, done = taken[:-1], taken[-1][1]
        spans, place = spans[self.rank :: world], skipped + self.rank
        last, seeded = done + len(spans), Epoch(epoch)
        seeded.seed = self.planner._seed
        for step, (start, stop) in enumerate(zip(spans[:, 0].data, spans[:, 1].data), done + 1):
            after = Position(epoch, batches, (*taken, (world, step)))
            job = seeded, place, order[start:stop]
            yield after if step < last else self.start(epoch + 1), job
            place += world


class BucketSampler(Resumable):
    """Yield lists of indices whose items have similar lengths, for `DataLoader(batch_sampler=)`.

    `frames` and `tokens` hold each item's lengths, shape `(items,)`. With `tokens`, a batch's
    items are alike in both lengths. `max_frames` and `max_tokens` limit the padded size (rows
    times the longest row, with frames rounded up to a multiple of `pad_to`), and `batch_size`
    limits the rows. With `pack`, items are laid end to end, so lengths are mixed and the limits
    apply to their sum.

    An epoch holds each item once over all ranks; with `weights`, an item that is due 2.3 times
    appears 2 or 3 times. `len()` is the same in every epoch and on every rank. If there are too
    few items for that, `uneven` says whether to raise an `"error"`, `"repeat"` some items or
    `"allow"` unequal steps.

    A full pass moves on to the next epoch. After a pass that stopped early, the next one starts
    the same epoch again, because a `DataLoader` draws more batches than its loop uses. The first
    pass after `load_state_dict` continues from the loaded position.

    >>> sampler = BucketSampler([100, 480, 120, 500, 110], max_frames=1000)
    >>> sorted(sorted(batch) for batch in sampler)
    [[0, 2, 4], [1, 3]]
    >>> len(sampler), sampler.epoch
    (2, 1)
    >>> sorted(sorted(batch) for batch in BucketSampler([7, 4, 3, 6], max_frames=10, pack=True))
    [[0, 2], [1, 3]]
    """

    _latest = (0, 0)  # the epoch and place of the last list drawn, for `Loader.collate_fn`

    def __init__(
        self,
        frames: ArrayLike,
        tokens: ArrayLike | None = None,
        *,
        max_frames: int | None = None,
        max_tokens: int | None = None,
        batch_size: int | None = None,
        pad_to: int = 1,
        pack: bool = False,
        weights: ArrayLike | None = None,
        shuffle: bool = True,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        uneven: str = "error",
    ) -> None:
        check_choice("uneven", uneven, ("error", "repeat", "allow"))
        caps = {"max_frames": max_frames, "max_tokens": max_tokens, "batch_size": batch_size}
        if all(cap is None for cap in caps.values()):
            raise ValueError("A batch needs a limit: give max_frames, max_tokens or batch_size.")
        if max_tokens is not None and tokens is None:
            raise ValueError("max_tokens needs each item's number of tokens: give tokens too.")
        self._settings: dict[str, Any] = {
            **{name: cap if cap is None else _whole(name, cap, 1) for name, cap in caps.items()},
            "pad_to": _whole("pad_to", pad_to, 1),
            "shuffle": bool(shuffle),
            "seed": _whole("seed", seed, 0),
        }
        if pack and pad_to != 1:
            raise ValueError(f"pack=True adds no padding, so it cannot take pad_to={pad_to}.")
        if pack:  # only then, so that other states stay as they were released
            self._settings["pack"] = True
        self._uneven = uneven
        self._frames = _read_lengths("frames", frames)
        self._items = len(self._frames)
        self._tokens = None if tokens is None else _read_lengths("tokens", tokens, self._items)
        self._shares = None if weights is None else _read_weights(weights, self._items)
        draws = self._shares, int(seed), shuffle
        self._planner = (
            Packer(self._find_sizes(), *draws)
            if pack
            else planning.Planner(self._frames, self._tokens, self._find_room(), *draws)
        )
        self._plan = self._share_out(rank, world_size)
        self._cursor: Cursor[Position] = Cursor(self._plan.start(0))

    def _share_out(self, rank: int, world_size: int) -> Plan:
        rank, world_size = _whole("rank", rank, 0), _whole("world_size", world_size, 1)
        if rank >= world_size:
            raise ValueError(f"rank={rank} must be less than world_size={world_size}.")
        even = self._items - self._items % world_size  # the most batches that ranks can share
        if self._planner.fewest > even:
            _report_uneven(self._items, world_size, self._uneven)
            even = self._items
        return Plan(self._planner, min(self._planner.usual, even), rank, world_size, self._uneven)

    def _join_ranks(self, rank: int, world_size: int) -> None:
        """Become one of `world_size` ranks, at the same position."""
        if (rank, world_size) != (self._plan.rank, self._plan.world_size):
            self._plan, cursor = self._share_out(rank, world_size), self._cursor
            if not cursor.at.taken:
                cursor.move(self._plan.start(self.epoch), cursor.loaded)

    def _padded(self) -> np.ndarray:
        frames, pad_to = self._frames, self._settings["pad_to"]
        return frames if pad_to == 1 else -(-frames.astype(np.int64) // pad_to) * pad_to

    def _capped(self) -> Iterator[tuple[np.ndarray, int]]:
        """Yield the lengths on each capped axis with the cap, which no item may exceed."""
        for unit, lengths in (("frames", self._padded()), ("tokens", self._tokens)):
            cap = self._settings[f"max_{unit}"]
            if cap is None or lengths is None:
                continue
            if len(over := np.flatnonzero(lengths > cap)):
                rounded = " after pad_to" * (unit == "frames" and self._settings["pad_to"] > 1)
                error = TooLong(
                    f"item {over[0]} has {lengths[over[0]]:,} {unit}{rounded}, but a batch holds "
                    f"at most max_{unit}={cap}. Raise max_{unit} to {lengths.max()}, or filter "
                    f"out what is longer ({len(over):,} of {counted(self._items, 'item')})."
                )
                error.index = int(over[0])
                raise error
            yield lengths, cap

    def _find_sizes(self) -> np.ndarray:
        caps = list(self._capped())
        if rows := self._settings["batch_size"]:
            caps.append((np.ones(self._items, np.int32), rows))
        return find_sizes(caps)

    def _find_room(self) -> np.ndarray:
        """Return the most rows that a batch holding each item may have."""
        items = self._items
        room = np.full(items, min(self._settings["batch_size"] or items, items), np.int32)
        for lengths, cap in self._capped():
            kind = np.int32 if cap < 2**31 else np.int64
            np.minimum(room, kind(cap) // lengths, out=room, casting="unsafe")
        return room

    def _find_start(self, cursor: Cursor[Position], restarts: bool) -> Position:
        return self._plan.start(cursor.at.epoch) if restarts and not cursor.loaded else cursor.at

    def _run(self, cursor: Cursor[Position], fetch: Stage, restarts: bool) -> Batches:
        """Yield a pass of `fetch`'s batches, from the top of the epoch if it `restarts`."""
        before = cursor.at
        yield from cursor.follow(self._plan.steps(self._find_start(cursor, restarts)), fetch)
        if cursor.at is before:  # `uneven="allow"` left this rank no batch
            cursor.move(self._plan.start(before.epoch + 1))

    def _next_job(self, restarts: bool) -> Job:
        start = self._find_start(self._cursor, restarts and not self._cursor.busy)
        for _, job in self._plan.steps(start):
            return job
        raise DataError(f"Rank {self._plan.rank} has no batch left in this epoch to peek at.")

    def _iterate(self, cursor: Cursor[Position], stage: Stage) -> Batches:
        def list_indices(jobs: Iterator[Job]) -> Batches:
            for epoch, place, items in jobs:
                self._latest = epoch, place
                yield Indices(items.tolist(), epoch)

        return self._run(cursor, lambda jobs: stage(list_indices(jobs)), restarts=True)

    def peek(self) -> list[int]:
        """Return the next list of indices, without moving the position."""
        epoch, _, items = self._next_job(restarts=True)
        return Indices(items.tolist(), epoch)

    def __len__(self) -> int:
        plan = self._plan
        turns = plan.batches + -plan.batches % plan.world_size
        if self._uneven == "allow":
            turns = min(turns, self._items)
        return len(range(plan.rank, turns, plan.world_size))

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, from 0."""
        return self._cursor.at.epoch

    @property
    def sampler(self) -> "BucketSampler":
        """Itself: Lightning and Accelerate seek `set_epoch` on a batch sampler's `sampler`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`.

        Straight after `load_state_dict` only a later epoch moves the position, so a loop that
        calls this before each pass still continues where it was saved.
        """
        epoch = _whole("epoch", epoch, 0)
        if epoch > self.epoch or not self._cursor.loaded:
            # A trainer may name the current epoch after a DataLoader's workers have begun it.
            self._cursor.move(self._plan.start(epoch), ends_passes=epoch != self.epoch)

    @cached_property
    def _identity(self) -> dict[str, Any]:
        """Everything that the plan depends on."""
        arrays = {"frames": self._frames, "tokens": self._tokens, "weights": self._shares}
        sums = {k: v if v is None else f"crc {zlib.crc32(v.data):08x}" for k, v in arrays.items()}
        versions = {"format": _FORMAT, "planner": planning.VERSION}
        return {**versions, "items": self._items, **sums, **self._settings}

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the batches handed out, as plain data that fits every rank."""
        epoch, batches, runs = self._cursor.at
        taken = [list(run) for run in runs]
        return self._identity | {"epoch": epoch, "batches": batches, "taken": taken}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state`, on any number of ranks. Other data or settings are refused."""
        state = {"pack": False, **state}
        missing = [key for key in self.state_dict() if key not in state]
        if missing and state.get("format", _FORMAT) == _FORMAT:
            raise DataError(
                f"This state lacks {', '.join(missing)}. Pass what state_dict() returned."
            )
        differences = [
            f"{key} was {state[key]} and is now {value}"
            for key, value in {"pack": False, **self._identity}.items()
            if state.get(key, value) != value
        ]
        if differences:
            raise DataError(
                f"This state belongs to another plan: {'; '.join(differences)}. Restore the data, "
                "settings and ttskit version that saved it, or start an epoch with set_epoch()."
            )
        at = self._plan.start(_whole("epoch", state["epoch"], 0))
        if taken := tuple((int(ranks), int(steps)) for ranks, steps in state["taken"]):
            at = Position(at.epoch, int(state["batches"]), taken)
        self._cursor.move(at, loaded=True)

    def summary(self) -> dict[str, Any]:
        """Measure the current epoch, over all ranks.

        `padding` and `token_padding` are shares of the padded size, from 0 to 1. `rows` is the
        least, median and greatest batch size. `repeated_pairs` is the share of batch-mates that
        meet again in the next epoch (with weights, following one copy of each item), and
        `batches_with_copies` counts the batches that hold an item twice. With `pack` there is no
        padding, and `fill` is the share of `max_frames`, or else `max_tokens`, that is used.

        >>> BucketSampler([100, 200, 300, 400], batch_size=4).summary()
        {'batches': 1, 'rows': (4, 4, 4), 'padding': 0.375, 'token_padding': None,
         'repeated_pairs': 1.0, 'batches_with_copies': 0}
        """
        later = self._planner.plan(self.epoch + 1, self._plan.batches)
        order, spans = self._planner.plan(self.epoch, self._cursor.at.batches)
        plan = order, planning.split(spans, len(spans) + -len(spans) % self._plan.world_size)
        found = planning.measure(plan, later, self._frames, self._tokens, self._settings["pad_to"])
        if "pack" in self._settings:
            fills = (int(x[order].sum()) / (cap * found["batches"]) for x, cap in self._capped())
            found |= {"padding": 0.0, "fill": next(fills, None)}
            found["token_padding"] = None if self._tokens is None else 0.0
        return found

    def __repr__(self) -> str:
        sizes = f"{counted(self._items, 'item')}, {counted(len(self), 'step')}"
        return f"<BucketSampler: {sizes}, epoch {self.epoch}>"

    def _repr_html_(self) -> str:
        return summary_html("BucketSampler", self._facts())

    def _facts(self) -> list[str]:
        found, plan = self.summary(), self._plan
        fewest, _, most = found["rows"]
        rows = f"{fewest:,} to " * (fewest != most) + counted(most, "row")
        facts = [
            counted(self._items, "item"),
            f"{counted(found['batches'], 'batch', 'batches')} of {rows}",
            f"{found['fill']:.1%} full" if found.get("fill") else f"{found['padding']:.1%} padding",
        ]
        if self._tokens is not None and "fill" not in found:
            facts.append(f"{found['token_padding']:.1%} text padding")
        facts.append(f"{found['repeated_pairs']:.1%} of batch-mates meet again next epoch")
        if self._shares is not None:
            facts.append(f"batches with an item twice: {found['batches_with_copies']:,}")
        if plan.world_size > 1:
            facts.append(f"{counted(len(self), 'step')} on rank {plan.rank} of {plan.world_size}")
        return facts

    def _worst_batches(self) -> list[np.ndarray]:
        """Return batches that no epoch exceeds in padded size, longest row or rows."""
        axes = [x for x in (self._padded(), self._tokens) if x is not None]
        return self._planner.worst_batches(axes, self.epoch, self._cursor.at.batches)


def _report_uneven(items: int, world_size: int, uneven: str) -> None:
    problem = (
        f"{counted(items, 'item')} cannot give {world_size} ranks equal steps under these caps"
    )
    if uneven == "error":
        raise DataError(
            f"{problem}. Use fewer ranks, uneven='repeat' to repeat some items, or "
            "uneven='allow' for unequal steps, which suits evaluation only."
        )
    if uneven == "repeat":
        warnings.warn(f"{problem}: repeating {-items % world_size}.", stacklevel=4)


def _whole(name: str, value: Any, least: int) -> int:
    """Return an option as a plain int. A float such as 2e4 will do."""
    number = isinstance(value, SupportsFloat) and not isinstance(value, bool)
    if not (number and least <= float(value) < math.inf and value == int(value)):
        raise ValueError(f"{name}={value!r} must be a whole number, at least {least}.")
    return int(value)


def _read_numbers(name: str, values: ArrayLike, items: int | None) -> np.ndarray:
    array = np.asarray(values)
    if array.ndim != 1 or array.dtype.kind not in "biuf":
        raise DataError(
            f"{name} must hold one number for each item, not {array.dtype} of shape {array.shape}."
        )
    if items is not None and len(array) != items:
        raise DataError(
            f"Got {counted(items, 'item')} but {counted(len(array), name + ' value')}. "
            "Take both from the same data, after any split or filter."
        )
    if not len(array):
        raise DataError("There are no items to batch. Check the split or filter that chose them.")
    return array


def _read_lengths(name: str, values: ArrayLike, items: int | None = None) -> np.ndarray:
    array = _read_numbers(name, values, items)
    with np.errstate(invalid="ignore"):
        lengths = array.astype(np.int32)
    if len(bad := np.flatnonzero((lengths != array) | (lengths < 0))):
        raise DataError(
            f"item {bad[0]} has {array[bad[0]]} {name}, but a length is a whole number from 0 to "
            "2**31 - 1. Give counts, not seconds."
        )
    return np.maximum(lengths, 1, out=lengths)  # an empty row still takes a place


def _read_weights(values: ArrayLike, items: int) -> np.ndarray:
    """Return each item's expected count in an epoch, in units of `planning.ONE`."""
    weights = _read_numbers("weights", values, items).astype(np.float64)
    if len(bad := np.flatnonzero(~np.isfinite(weights) | (weights < 0))):
        raise DataError(
            f"item {bad[0]} has weight {weights[bad[0]]}. Use finite weights from 0 up."
        )
    if not weights.any():
        raise DataError("Every weight is 0, so nothing can be drawn. Give some item a weight.")
    weights /= weights.max()
    return np.rint(weights * (items * planning.ONE / math.fsum(weights.data))).astype(np.int64)
