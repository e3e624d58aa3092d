"""Batches of like lengths under hard caps: epochs, ranks and exact resume."""

import math
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ttskit.batching import fit_loop, planning
from ttskit.batching.packing import Packer, find_sizes
from ttskit.batching.prefetcher import Resumable, Stage
from ttskit.batching.transfer import Batches
from ttskit.datasets.prompts import Indices
from ttskit.errors import DataError, check_choice
from ttskit.summaries import counted, summary_html

_FORMAT = 1  # of `state_dict`


class TooLong(DataError):
    """An item fits no batch. `index` is its place in the lengths."""

    index: int


class _Position(NamedTuple):
    """Where a pass starts, and how many steps the latest pass has handed out from there."""

    epoch: int
    batches: int  # in this epoch's plan
    taken: tuple[tuple[int, int], ...] = ()  # (world size, steps) of earlier runs in this epoch
    step: int = 0


@dataclass(eq=False)
class Steps(Sequence):
    """One rank's remaining `(place in the epoch's plan, indices)`, made on demand."""

    order: np.ndarray
    spans: np.ndarray
    places: range

    def __len__(self) -> int:
        return len(self.places)

    def __iter__(self) -> Iterator[tuple[int, np.ndarray]]:
        for place, start, stop in zip(self.places, self.spans[:, 0].data, self.spans[:, 1].data):
            yield place, self.order[start:stop].astype(np.int64)

    def __getitem__(self, step: Any) -> Any:
        if isinstance(step, slice):
            return Steps(self.order, self.spans[step], self.places[step])
        return self.places[step], self.order[slice(*self.spans[step])].astype(np.int64)


class BucketSampler(Resumable):
    """Yield lists of indices whose items have like lengths, for `DataLoader(batch_sampler=)`.

    `frames` and `tokens` hold each item's lengths, shape `(items,)`; given `tokens`, batches are
    alike in both. `max_frames` and `max_tokens` cap rows times longest row, with frames rounded
    up to `pad_to`, and `batch_size` caps the rows. An epoch holds each item once over all ranks,
    or with `weights` its expected count, rounded down or up. `len()` is the same in every epoch
    and on every rank. Where items are too few for that, `uneven` says whether to raise an
    `"error"`, `"repeat"` items or `"allow"` unequal steps. Each full pass starts the next epoch.

    With `pack`, for items that are laid end to end, lengths are mixed and the caps apply to their
    sum.

    >>> sampler = BucketSampler([100, 480, 120, 500, 110], max_frames=1000)
    >>> sorted(sorted(batch) for batch in sampler)
    [[0, 2, 4], [1, 3]]
    >>> len(sampler), sampler.epoch
    (2, 1)
    >>> sorted(sorted(batch) for batch in BucketSampler([7, 4, 3, 6], max_frames=10, pack=True))
    [[0, 2], [1, 3]]
    """

    _rank = _world = _count = 0  # until `join_ranks`
    _latest = (0, 0)
    _loaded_by = 0  # the Lightning loop that resumed it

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
        self._position = _Position(0, 0)
        join_ranks(self, rank, world_size)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _passes=[])
        if "_position" not in state:  # pickled by the first release
            epoch, taken = state["_epoch"], tuple(state["_taken"])
            self._position = _Position(epoch, state["_epoch_count"], taken, state["_step"])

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

    def _round_up(self, batches: int) -> int:
        return batches + -batches % self._world

    def _move(self, epoch: int, batches: int = 0, taken: Sequence[Sequence[int]] = ()) -> None:
        """Set the position. Passes that are under way no longer change it."""
        runs = tuple((int(world), int(steps)) for world, steps in taken)
        self._position = _Position(epoch, batches or self._count, runs)
        self._passes: list[object] = []

    def _remaining(self, start: _Position) -> Steps:
        """Return this rank's steps, skipping those taken in this epoch under each world size."""
        order, spans = self._planner.plan(start.epoch, start.batches)
        skipped, spare = 0, np.resize(spans[: self._world, 0], self._world)
        for world, done in [*start.taken, (self._world, 0)]:
            spans = planning.split(spans, len(spans) + -len(spans) % world)[world * done :]
            skipped += world * done
        if (short := -len(spans) % self._world) and self._uneven != "allow":
            if start.taken:
                _report_uneven(len(spans), self._world, "repeat")
            spans = np.concatenate([spans, spare[:short, None] + [0, 1]])  # one item each, again
        mine = slice(self._rank, None, self._world)
        return Steps(order, spans[mine], range(skipped, skipped + len(spans))[mine])

    def _iterate(self, stage: Stage) -> Batches:
        def list_indices(epoch: int, steps: Steps) -> Batches:
            for place, indices in steps:
                self._latest = epoch, place
                yield Indices(indices.tolist(), epoch)

        return run_pass(self, lambda *plan: stage(list_indices(*plan)))

    def __len__(self) -> int:
        turns = self._round_up(self._count)
        if self._uneven == "allow":
            turns = min(turns, self._items)
        return len(range(self._rank, turns, self._world))

    @property
    def epoch(self) -> int:
        """The epoch that the next pass yields, from 0."""
        return self._position.epoch

    @property
    def sampler(self) -> "BucketSampler":
        """Itself: Lightning and Accelerate seek `set_epoch` on a batch sampler's `sampler`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`. Naming the current epoch keeps a loaded position."""
        fit_loop.restore_skipped_state(loop := fit_loop.find_fit_loop(), self)
        fit_loop.warn_if_inexact(loop, self)
        if self._loaded_by == id(loop) and fit_loop.runs_whole_epochs(loop, self):
            state = self.state_dict()  # go on from the last batch: Lightning may have miscounted
            self._move(state["epoch"], state["batches"], state["taken"])
        elif epoch != self.epoch:
            self._move(_whole("epoch", epoch, 0))

    @cached_property
    def _identity(self) -> dict[str, Any]:
        """Everything that the plan depends on."""
        arrays = {"frames": self._frames, "tokens": self._tokens, "weights": self._shares}
        sums = {k: v if v is None else f"crc {zlib.crc32(v.data):08x}" for k, v in arrays.items()}
        versions = {"format": _FORMAT, "planner": planning.VERSION}
        return {**versions, "items": self._items, **sums, **self._settings}

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the batches handed out, as plain data that fits every rank."""
        epoch, batches, runs, step = self._position
        taken = [list(run) for run in runs]
        if step and taken and taken[-1][0] == self._world:
            taken[-1][1] += step
        elif step:
            taken.append([self._world, step])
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
        self._move(_whole("epoch", state["epoch"], 0), int(state["batches"]), state["taken"])
        if (loop := fit_loop.find_fit_loop()) is not None:
            self._loaded_by = id(loop)
            self._check_lightning_steps()

    def _check_lightning_steps(self) -> None:
        """Lightning ends a resumed epoch at `len()` steps in all, whatever the ranks were."""
        taken, left = self._position.taken, len(self._remaining(self._position))
        if taken and left > (allowed := len(self) - sum(steps for _, steps in taken)):
            raise DataError(
                f"This checkpoint is from the middle of an epoch on {taken[-1][0]} rank(s). On "
                f"{self._world}, Lightning would take {max(allowed, 0)} of the {left} steps that "
                f"remain, and lose the rest. Finish the epoch on {taken[-1][0]} rank(s), or resume "
                "from a checkpoint at an epoch's end."
            )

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
        later = self._planner.plan(self.epoch + 1, self._count)
        order, spans = self._planner.plan(self.epoch, self._position.batches)
        plan = order, planning.split(spans, self._round_up(len(spans)))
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
        return summary_html("BucketSampler", plan_facts(self))


def join_ranks(sampler: BucketSampler, rank: int, world_size: int) -> None:
    """Make a sampler one of `world_size` ranks, keeping its epoch and any loaded position."""
    if (rank, world_size) == (sampler._rank, sampler._world) and sampler._world:
        return
    if _whole("rank", rank, 0) >= _whole("world_size", world_size, 1):
        raise ValueError(f"rank={rank} must be less than world_size={world_size}.")
    items, (epoch, batches, taken, _) = sampler._items, sampler._position
    even = items - items % int(world_size)  # the most batches that ranks can share
    if sampler._planner.fewest > even:
        _report_uneven(items, int(world_size), sampler._uneven)
        even = items
    sampler._rank, sampler._world = int(rank), int(world_size)
    sampler._count = min(sampler._planner.usual, even)
    sampler._move(epoch, batches if taken else 0, taken)


def run_pass(sampler: BucketSampler, fetch: Callable[[int, Steps], Any]) -> Batches:
    """Yield the batches of `fetch(epoch, steps)`, advancing the sampler's position with each."""
    start = latest = sampler._position
    steps, end = sampler._remaining(start), _Position(start.epoch + 1, sampler._count)
    if not steps:
        sampler._move(end.epoch)
    passes, this, step = sampler._passes, object(), 0
    passes.append(this)
    try:
        with closing(fetch(start.epoch, steps)) as batches:
            for step, batch in enumerate(batches, 1):
                if passes is sampler._passes:
                    latest = end if step == len(steps) else start._replace(step=step)
                    sampler._position = latest
                yield batch
    except GeneratorExit:
        if step == 1 and len(passes) > 1 and sampler._position is latest:
            sampler._position = start  # that was a peek from inside a loop, which goes on
        raise
    finally:
        passes.remove(this)


def plan_facts(sampler: BucketSampler) -> list[str]:
    found = sampler.summary()
    fewest, _, most = found["rows"]
    rows = f"{fewest:,} to " * (fewest != most) + counted(most, "row")
    facts = [
        counted(sampler._items, "item"),
        f"{counted(found['batches'], 'batch', 'batches')} of {rows}",
        f"{found['fill']:.1%} full" if found.get("fill") else f"{found['padding']:.1%} padding",
    ]
    if sampler._tokens is not None and "fill" not in found:
        facts.append(f"{found['token_padding']:.1%} text padding")
    facts.append(f"{found['repeated_pairs']:.1%} of batch-mates meet again next epoch")
    if sampler._shares is not None:
        facts.append(f"batches with an item twice: {found['batches_with_copies']:,}")
    if sampler._world > 1:
        facts.append(f"{counted(len(sampler), 'step')} on rank {sampler._rank} of {sampler._world}")
    return facts


def latest_step(sampler: BucketSampler) -> tuple[int, int]:
    """Return the epoch, and the place in its plan, of the last list of indices that was drawn."""
    return sampler._latest


def worst_batches(sampler: BucketSampler) -> list[np.ndarray]:
    """Return batches that no epoch exceeds in padded size, longest row or rows."""
    axes = [x for x in (sampler._padded(), sampler._tokens) if x is not None]
    if isinstance(planner := sampler._planner, Packer):
        return planner.worst_batches(axes, planner.plan(sampler.epoch, sampler._position.batches))
    return planning.worst_batches(axes, sampler._planner.room, sampler._shares)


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
    number = not isinstance(value, (bool, str)) and hasattr(value, "__float__")
    if not (number and least <= value < math.inf and value == int(value)):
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
