"""The loader: a plan, a fetch and a prefetcher, joined."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.utils.data import get_worker_info

from ttskit.batching.collators import Batch
from ttskit.batching.fetching import Fetcher
from ttskit.batching.prefetcher import OnDevice, Resumable, Stage
from ttskit.batching.samplers import (
    BucketSampler,
    TooLong,
    join_ranks,
    latest_step,
    plan_facts,
    run_pass,
    worst_batches,
)
from ttskit.batching.transfer import Background, Batches, to_device
from ttskit.errors import DataError
from ttskit.parallel import Device, find_ranks, map_ahead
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
        self._fetcher = fetcher = Fetcher(
            data, fields=fields, lengths=lengths, pad_values=pad_values, pad_to=pad_to, pack=pack,
            max_frames=max_frames, max_tokens=max_tokens,
        )  # fmt: skip
        self.dataset = data
        self.device = device
        self.waiting = 0.0  # the share of the latest pass that the loop spent waiting for batches
        self._seed, self._transform, self._workers, self._depth = seed, transform, workers, depth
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
                fetcher.frames, fetcher.tokens, max_frames=max_frames, max_tokens=max_tokens,
                batch_size=batch_size, pad_to=pad_to, weights=weights, shuffle=shuffle, seed=seed,
                rank=rank, world_size=world_size, uneven=uneven, pack=pack,
            )  # fmt: skip
        except TooLong as error:
            raise DataError(f"{fetcher.name(error.index)}{error}") from None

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
        batch = self._fetcher.collate(items)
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
        direct = on_cuda and self._transform is None
        fetch = partial(self._fetcher.fetch, pin_for=device if direct else None)

        def make(step: tuple[int, np.ndarray]) -> Any:
            return self._finish(fetch(step[1], epoch=epoch), epoch, step[0])

        batches: Any = _map_ahead(make, self._fetcher.reading_ahead(steps), self._workers)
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

    @property
    def epoch(self) -> int:
        """The epoch that the next pass yields, from 0."""
        return self.sampler.epoch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`. Naming the current epoch keeps a loaded position."""
        self.sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the batches handed out, as plain data that fits every rank."""
        return {**self.sampler.state_dict(), "data": self._fetcher.fingerprint}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state`, on any number of ranks. Other data or settings are refused."""
        self._fetcher.check_state(state)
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
