"""The loader: a plan, a fetch and a prefetcher, joined."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.utils.data import ConcatDataset, Subset, get_worker_info

from ttskit.batching.collators import Batch, ItemSource, collate_rows, round_up
from ttskit.batching.prefetcher import OnDevice, Resumable, Stage
from ttskit.batching.samplers import (
    BucketSampler,
    TooLong,
    join_ranks,
    latest_step,
    plan_facts,
    run_pass,
    tell_epochs,
    worst_batches,
)
from ttskit.batching.transfer import Background, Batches, to_device
from ttskit.datasets.prompts import during
from ttskit.datasets.speech_lm import Sequences, SpeechLMDataset
from ttskit.errors import DataError
from ttskit.fields import check_fields, find_pad_values, frame_field, name_item
from ttskit.parallel import Device, find_ranks, map_ahead, progress
from ttskit.store.buffers import BufferPool
from ttskit.store.store import has_fingerprint, source_of
from ttskit.summaries import summary_html

_READ_AHEAD = 4  # batches


class Loader(Resumable, OnDevice):
    """Padded batches of like lengths from a store or any map-style dataset of items.

    The options from `max_frames` to `uneven` are `BucketSampler`'s; `rank` and `world_size`
    default to those of `torch.distributed`. `fields` keeps only some of an item's keys. `lengths`
    gives each item's frames, or a dict of them by field, to spare a scan of the dataset.
    `transform(batch, generator)` runs on the CPU, with a generator seeded by the batch's place.
    `workers` threads, or none for debugging, fetch `depth` batches ahead and send them to `device`.
    With `pack`, a batch holds its items end to end in one row, and the caps apply to their sum.

    >>> items = [{"tokens": np.arange(n)} for n in (2, 9, 3, 8)]
    >>> loader = Loader(items, max_frames=18, device="cpu")
    >>> sorted(tuple(batch["tokens"].shape) for batch in loader)
    [(2, 3), (2, 9)]
    >>> len(loader), loader.epoch
    (2, 1)
    """

    _pack = False
    _pinned: BufferPool | None = None
    _planned: dict[str, tuple[np.ndarray, int, int]] = {}  # field: lengths, cap, multiple
    _extremes: Sequence[int] = ()  # the shortest item and the longest

    def __init__(
        self,
        data: Any,
        *,
        max_frames: int | None = None,
        max_tokens: int | None = None,
        batch_size: int | None = None,
        pad_to: int = 1,
        pack: bool = False,
        weights: ArrayLike | None = None,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        uneven: str = "error",
        fields: Sequence[str] | None = None,
        lengths: ArrayLike | Mapping[str, ArrayLike] | None = None,
        pad_values: Mapping[str, float] | None = None,
        transform: Callable[[Batch, torch.Generator], Any] | None = None,
        device: Device | None = None,
        workers: int = 1,
        depth: int = 2,
    ) -> None:
        if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
            raise TypeError("Loader needs a map-style dataset. For a stream, use Prefetcher.")
        if not len(data):
            raise DataError("The dataset is empty. Check the selection or the split that made it.")
        if workers < 0 or depth < 1:
            raise ValueError(f"workers={workers} must be 0 or more, and depth={depth} 1 or more.")
        if any(map(_has_prompts, _parts(data))):
            raise DataError(
                "Prompts must stay inside the selection, and a Subset or ConcatDataset hides it. "
                "Split or join the stores first, and make a SpeechLMDataset of the result."
            )
        self.dataset = data
        self.device = device
        self.waiting = 0.0  # the share of the latest pass that the loop spent waiting for batches
        known, first = _find_fields(data)
        self._fields = [fields] if isinstance(fields, str) else list(fields or known)
        if unknown := [name for name in (*self._fields, *(pad_values or ())) if name not in known]:
            raise ValueError(f"The items have no field {unknown[0]!r}. They have {list(known)}.")
        self._pad_values = {**find_pad_values(data), **(pad_values or {})}
        self._pad_to, self._seed, self._transform = pad_to, seed, transform
        self._workers, self._depth, self._pack = workers, depth, bool(pack)

        frames, tokens = _find_lengths(data, known, lengths, max_tokens is not None)
        if not source_of(data):
            if pad_to > 1 or transform or pack:
                self._extremes = [int(np.argmin(frames)), int(np.argmax(frames))]
            caps = {
                "tokens": (tokens, max_tokens, 1),
                frame_field(known): (frames, max_frames, pad_to),
            }
            self._planned = {
                name: (np.asarray(planned), cap, multiple)
                for name, (planned, cap, multiple) in caps.items()
                # Lengths that were given may count something else, such as a wave's frames.
                if name and cap and (lengths is None or len((first or data[0])[name]) <= planned[0])
            }
        self._follows = rank is None and world_size is None
        ranks = find_ranks()
        if world_size is None:
            world_size = ranks[1] if ranks else 1
        if rank is None and world_size > 1 and not ranks:
            raise ValueError(f"world_size={world_size} needs rank= too, or torch.distributed.")
        if rank is None:
            rank = ranks[0] if ranks and world_size > 1 else 0
        try:
            self._sampler = BucketSampler(
                frames, tokens, max_frames=max_frames, max_tokens=max_tokens,
                batch_size=batch_size, pad_to=pad_to, weights=weights, shuffle=shuffle, seed=seed,
                rank=rank, world_size=world_size, uneven=uneven, pack=pack,
            )  # fmt: skip
        except TooLong as error:
            name = f"Id {data[error.index]['id']!r}: " if "id" in known else ""
            raise DataError(f"{name}{error}") from None
        if _has_prompts(data):
            tell_epochs(self._sampler)

    @property
    def sampler(self) -> BucketSampler:
        """The plan behind the batches."""
        # A trainer may start the process group after it was given the loader.
        if self._follows and (ranks := find_ranks()):
            join_ranks(self._sampler, *ranks)
        return self._sampler

    batch_sampler = sampler

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._device = state.get("_device", state.get("device"))  # the first release's name

    def __len__(self) -> int:
        return len(self.sampler)

    def _iterate(self, stage: Stage) -> Batches:
        # Nothing starts before the first `next`: Lightning calls `set_epoch` after `iter`.
        began = asked = time.perf_counter()
        waited = 0.0
        with closing(run_pass(self.sampler, lambda *plan: stage(self._batches(*plan)))) as batches:
            for batch in batches:
                now = time.perf_counter()
                waited += now - asked
                self.waiting = waited / max(now - began, 1e-9)
                yield batch
                asked = time.perf_counter()
        self.waiting = waited / max(asked - began, 1e-9)

    def collate_fn(self, items: Sequence[Mapping[str, Any]]) -> Any:
        """Return the batch of the items that `batch_sampler` last listed.

        transformers' `Trainer` resumes by building a `DataLoader` from `dataset` and these two.
        """
        if get_worker_info() and self._transform:
            raise ValueError("A Loader's transform cannot run in DataLoader workers. Iterate it.")
        batch = self._collate(items)
        return self._deliver(self._finish(batch, *latest_step(self._sampler)))

    def largest_batches(self) -> Iterator[Any]:
        """Yield the worst batches that any epoch can hold, to run out of memory at once.

        They have the most frames, the most tokens, the longest row and the most rows. Rows may
        repeat, and the loader's position does not move.
        """
        return self._batches(self.epoch, list(enumerate(worst_batches(self.sampler))))

    def _batches(self, epoch: int, steps: Sequence[tuple[int, np.ndarray]]) -> Any:
        device, depth = self.device, self._depth if self._workers else 0
        on_cuda = device is not None and device.type == "cuda"
        # Without a transform, nobody sees the CPU's batch, so it can be pinned and stay float16.
        direct = on_cuda and self._transform is None and source_of(self.dataset) is not None
        if direct and not (self._pinned and self._pinned.pin_for == device):
            self._pinned = BufferPool(device)
        fetch = partial(self._fetch, pinned=self._pinned if direct else None)

        def make(step: tuple[int, np.ndarray]) -> Any:
            return self._finish(fetch(step[1], epoch=epoch), epoch, step[0])

        batches: Any = _map_ahead(make, self._reading_ahead(steps), self._workers)
        if device is None or (device.type == "cpu" and self._transform is None):
            return Background(batches, depth) if depth else batches
        if on_cuda and depth:  # one thread fetches while another waits for the copy
            batches = Background(batches, 1)
        return to_device(batches, device, depth, widen=direct)

    def _finish(self, batch: Batch, epoch: int, place: int) -> Any:
        if self._transform is None:
            return batch
        seed = np.random.SeedSequence([self._seed, epoch, place]).generate_state(1)[0]
        return self._transform(batch, torch.Generator().manual_seed(int(seed)))

    def _fetch(self, indices: np.ndarray, pinned: BufferPool | None, epoch: int = 0) -> Batch:
        data, options = self.dataset, (self._fields, self._pad_to, self._pad_values)
        if source := source_of(data):
            pool = pinned or source.pool
            return collate_rows(source, indices, *options, pool, not pinned, self._pack)
        if isinstance(data, SpeechLMDataset) and not _is_overridden(data):
            rows = np.arange(len(indices))
            return collate_rows(Sequences(data, indices, epoch), rows, *options, pack=self._pack)
        with during(epoch):
            if hasattr(data, "__getitems__"):
                items = data.__getitems__(indices.tolist())
            else:
                items = [data[index] for index in indices.tolist()]
        batch = self._collate(items)
        for name, (planned, cap, multiple) in self._planned.items():
            found = batch.get(f"{name}_lengths", torch.zeros(1)).numpy()
            if (found.sum() if self._pack else len(found) * round_up(found.max(), multiple)) > cap:
                row = int((found - planned[indices]).argmax())
                raise DataError(
                    f"{name_item(items[row], indices[row])} has {found[row]} steps of {name!r} but "
                    f"was planned with {planned[indices[row]]}, so its batch is over the cap. If "
                    "items change between reads, pass lengths= with the greatest of each."
                )
        return batch

    def _collate(self, items: Any) -> Batch:
        source = source_of(items) or ItemSource(items, self._axes)
        keys = (key for name in self._fields for key in (name, f"{name}_lengths"))
        names = [key for key in dict.fromkeys(keys) if key in source.schema]
        rows = np.arange(len(items))
        return collate_rows(source, rows, names, self._pad_to, self._pad_values, pack=self._pack)

    @cached_property
    def _axes(self) -> dict[str, str | None]:
        """Judged from two unlike items: in one batch, a vector may be as long as the frames."""
        items = [self.dataset[index] for index in self._extremes]
        schema = ItemSource(items).schema if items else {}
        return {name: field.axis for name, field in schema.items()}

    def _reading_ahead(self, steps: Sequence[tuple[int, np.ndarray]]) -> Iterator[Any]:
        """Yield the steps. Once a fetch has had to wait for the disk, request rows ahead."""
        if not (source := source_of(self.dataset)) or sys.platform == "win32":
            yield from steps
            return
        from resource import RUSAGE_SELF, getrusage

        faults, requested = getrusage(RUSAGE_SELF).ru_majflt, 0
        for number, step in enumerate(steps):
            # Asking costs a system call a row, so a store that is in memory is spared it.
            if requested or (number % 8 == 1 and getrusage(RUSAGE_SELF).ru_majflt > faults):
                for _, indices in steps[max(requested, number) : number + _READ_AHEAD]:
                    source.read_ahead(indices, self._fields)
                requested = number + _READ_AHEAD
            yield step

    @property
    def epoch(self) -> int:
        """The epoch that the next pass yields, from 0."""
        return self.sampler.epoch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`. Naming the current epoch keeps a loaded position."""
        self.sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the batches handed out, as plain data that fits every rank."""
        return {**self.sampler.state_dict(), "data": getattr(self.dataset, "fingerprint", None)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state`, on any number of ranks. Other data or settings are refused."""
        saved, now = state.get("data"), getattr(self.dataset, "fingerprint", None)
        if saved and now and not has_fingerprint(self.dataset, saved):
            raise DataError(
                f"This state belongs to other data: {state.get('items')} items with fingerprint "
                f"{saved}, not {len(self.dataset)} with {now}. Restore that store, selection "
                "and the dataset's settings, or start an epoch with set_epoch()."
            )
        self.sampler.load_state_dict({k: v for k, v in state.items() if k != "data"})

    def __repr__(self) -> str:
        return f"<Loader: {', '.join(plan_facts(self.sampler))}>"

    def _repr_html_(self) -> str:
        return summary_html("Loader", plan_facts(self.sampler))


def _map_ahead(make: Callable[[Any], Any], steps: Iterable[Any], workers: int) -> Batches:
    """Yield `make(step)` in order, with several under way if there are several workers."""
    if workers <= 1:
        yield from (make(step) for step in steps)  # `map` would hide a StopIteration
        return
    with ThreadPoolExecutor(workers, "ttskit-fetch") as pool:
        yield from map_ahead(pool, make, steps, workers)


def _has_prompts(data: Any) -> bool:
    return isinstance(data, SpeechLMDataset) and "prompt_id" in data.fields


def _is_overridden(data: Any) -> bool:
    """Tell whether a user's subclass of one of the kit's datasets makes its own items."""
    ours = [
        c.__module__.startswith("ttskit.") for c in type(data).__mro__ if "__getitem__" in vars(c)
    ]
    return any(ours) and not ours[0]


def _parts(data: Any) -> list[Any]:
    """Return the datasets inside torch's `Subset` or `ConcatDataset`, at any depth."""
    inside = [data.dataset] if isinstance(data, Subset) else []
    inside += data.datasets if isinstance(data, ConcatDataset) else []
    return [each for part in inside for each in (part, *_parts(part))]


def _find_fields(data: Any) -> tuple[Sequence[str], Any]:
    """Return the items' keys, and item 0 if it had to be read for them."""
    if isinstance(getattr(data, "fields", None), tuple) and not _is_overridden(data):
        return data.fields, None
    check_fields(first := data[0], 0, first)
    return list(first), first


def _find_lengths(data: Any, fields: Sequence[str], given: Any, tokens: bool) -> tuple[Any, Any]:
    """Return each item's frames, and its tokens if they are capped."""
    frames = frame_field(fields) or "frames"
    found = dict(given) if isinstance(given, Mapping) else {} if given is None else {frames: given}
    missing = {frames, "tokens" if tokens else frames} - found.keys()
    if not missing.issubset(fields):
        raise DataError(
            f"Batches are planned by the length of {' and '.join(sorted(missing))}, but the items "
            f"have {list(fields)}. Name a field mel, codes, wave or tokens, or pass lengths=."
        )
    if callable(getattr(data, "lengths", None)):
        found |= {name: data.lengths(name) for name in missing}
    elif missing:
        found |= {name: np.zeros(len(data), np.int64) for name in missing}
        with progress("Measuring", len(data)) as bar:
            for index in range(len(data)):
                item = data[index]
                for name in missing:
                    found[name][index] = len(item[name])
                bar.update()
    if len(found[frames]) != len(data):
        raise ValueError(f"lengths has {len(found[frames])} entries for {len(data)} items.")
    return found[frames], found["tokens"] if tokens else None
