"""The loader: a plan, a fetcher and a background thread, joined."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.utils.data import get_worker_info

from ttskit.batching.collators import Batch
from ttskit.batching.cursor import Cursor, Resumable, Stage
from ttskit.batching.fetching import Fetcher
from ttskit.batching.prefetcher import OnDevice
from ttskit.batching.samplers import BucketSampler, Job, Position, TooLong
from ttskit.batching.transfer import Background, Batches, to_device
from ttskit.errors import DataError
from ttskit.parallel import Device, find_ranks, map_ahead
from ttskit.store.store import has_fingerprint
from ttskit.summaries import summary_html


class Loader(Resumable, OnDevice):
    """Padded batches of items of similar length, from a store or any map-style dataset.

    The options from `max_frames` to `uneven` are those of `BucketSampler`; `rank` and `world_size`
    default to those of `torch.distributed`. `fields` lists the keys to keep. `lengths` gives each
    item's frames, or a dict of lengths by field, so that the dataset need not be read to find them.
    `transform(batch, generator)` runs on the CPU; the generator's seed follows from `seed`, the
    epoch and the batch's number. `workers` threads (0 for debugging) keep `depth` batches ready
    on `device`. With `pack`, a batch holds its items end to end in one row.

    A loop that stops early is continued by the next loop. With `shuffle=False`, as for validation,
    every loop starts from the first item instead.

    >>> items = [{"tokens": np.arange(n)} for n in (2, 9, 3, 8)]
    >>> loader = Loader(items, max_frames=18, device="cpu")
    >>> sorted(tuple(batch["tokens"].shape) for batch in loader)
    [(2, 3), (2, 9)]
    >>> len(loader), loader.epoch
    (2, 1)
    """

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
        if workers < 0 or depth < 1:
            raise ValueError(f"workers={workers} must be 0 or more, and depth={depth} 1 or more.")
        self.dataset, self.device = data, device
        self.waiting = 0.0  # the share of the latest pass that the loop spent waiting for batches
        self._seed, self._transform, self._restarts = seed, transform, not shuffle
        self._workers, self._depth = workers, depth
        self._follows = rank is None and world_size is None
        rank, world_size = _choose_ranks(rank, world_size)
        shape: dict[str, Any] = {"max_frames": max_frames, "max_tokens": max_tokens}
        shape |= {"pad_to": pad_to, "pack": pack}
        fetcher = Fetcher(data, fields=fields, lengths=lengths, pad_values=pad_values, **shape)
        try:
            self._sampler = BucketSampler(
                fetcher.frames, fetcher.tokens, batch_size=batch_size, weights=weights,
                shuffle=shuffle, seed=seed, rank=rank, world_size=world_size, uneven=uneven,
                **shape,
            )  # fmt: skip
        except TooLong as error:
            name = f"Id {item['id']!r}: " if "id" in (item := data[error.index]) else ""
            raise DataError(f"{name}{error}") from None
        self._fetcher, self._cursor = fetcher, self._sampler._cursor

    @property
    def sampler(self) -> BucketSampler:
        """The sampler that plans the batches. It shares the loader's position."""
        # A trainer may start the process group after it was given the loader.
        if self._follows and (ranks := find_ranks()):
            self._sampler._join_ranks(*ranks)
        return self._sampler

    batch_sampler = sampler

    def __len__(self) -> int:
        return len(self.sampler)

    def _iterate(self, cursor: Cursor[Position], stage: Stage) -> Batches:
        began = asked = time.perf_counter()
        waited = 0.0
        batches = self.sampler._run(cursor, lambda jobs: stage(self._fetch(jobs)), self._restarts)
        with closing(batches):
            for batch in batches:
                now = time.perf_counter()
                waited += now - asked
                self.waiting = waited / (now - began + 1e-9)
                yield batch
                asked = time.perf_counter()
        self.waiting = waited / (asked - began + 1e-9)

    def peek(self) -> Any:
        """Return the next batch, without moving the position. One rank may call it alone."""
        epoch, place, items = self.sampler._next_job(self._restarts)
        return self._deliver(self._finish(self._fetcher.fetch(items, epoch), epoch, place))

    def largest_batches(self) -> Iterator[Any]:
        """Yield the largest batches that any epoch can hold, to find out-of-memory errors early.

        They have the most frames, the most tokens, the longest row and the most rows. Rows may
        repeat, and the loader's position does not move.
        """
        batches = enumerate(self.sampler._worst_batches())
        return self._fetch((self.epoch, place, items) for place, items in batches)

    def collate_fn(self, items: Sequence[Mapping[str, Any]]) -> Any:
        """Return the batch of the items that `batch_sampler` last listed.

        transformers' `Trainer` resumes by building a `DataLoader` from `dataset` and these two.
        """
        if get_worker_info() and self._transform:
            raise ValueError("A Loader's transform cannot run in DataLoader workers. Iterate it.")
        return self._deliver(self._finish(self._fetcher.collate(items), *self._sampler._latest))

    def _fetch(self, jobs: Iterable[Job]) -> Any:
        device, depth = self.device, self._depth if self._workers else 0
        on_cuda = device is not None and device.type == "cuda"
        # Without a transform, nobody sees the CPU's batch, so it can be pinned and stay float16.
        pin_for = device if on_cuda and self._transform is None else None

        def make(job: Job) -> Any:
            epoch, place, items = job
            return self._finish(self._fetcher.fetch(items, epoch, pin_for), epoch, place)

        batches: Any = _map_ahead(make, self._fetcher.reading_ahead(jobs), self._workers)
        if device is None or (device.type == "cpu" and self._transform is None):
            return Background(batches, depth) if depth else batches
        if on_cuda and depth:  # one thread fetches while another waits for the copy
            batches = Background(batches, 1)
        return to_device(batches, device, depth, widen=pin_for is not None)

    def _finish(self, batch: Batch, epoch: int, place: int) -> Any:
        if self._transform is None:
            return batch
        seed = np.random.SeedSequence([self._seed, epoch, place]).generate_state(1)[0]
        return self._transform(batch, torch.Generator().manual_seed(int(seed)))

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, from 0."""
        return self.sampler.epoch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`. Straight after `load_state_dict`, only to a later one."""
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
        self.sampler.load_state_dict(state)

    def __repr__(self) -> str:
        return f"<Loader: {', '.join(self.sampler._facts())}>"

    def _repr_html_(self) -> str:
        return summary_html("Loader", self.sampler._facts())


def _choose_ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Fill in what was not given from `torch.distributed`."""
    ranks = find_ranks()
    if world_size is None:
        world_size = ranks[1] if ranks else 1
    if rank is None and world_size > 1 and not ranks:
        raise ValueError(f"world_size={world_size} needs rank= too, or torch.distributed.")
    if rank is None:
        rank = ranks[0] if ranks and world_size > 1 else 0
    return rank, world_size


def _map_ahead(make: Callable[[Any], Any], steps: Iterable[Any], workers: int) -> Batches:
    """Yield `make(step)` in order, with several under way if there are several workers."""
    if workers <= 1:
        yield from (make(step) for step in steps)  # `map` would hide a StopIteration
        return
    with ThreadPoolExecutor(workers, "ttskit-fetch") as pool:
        yield from map_ahead(pool, make, steps, workers)
