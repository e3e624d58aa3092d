"""Endless batches of text, from a file of any size."""

import os
import warnings
from array import array
from collections.abc import Iterator, Mapping, Sequence
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, default_convert, get_worker_info

from ttskit.batching.collators import Batch, collate
from ttskit.batching.cursor import Cursor, Resumable, Stage
from ttskit.batching.samplers import BucketSampler
from ttskit.batching.transfer import Batches
from ttskit.datasets.lm import Sentences, shifted
from ttskit.errors import DataError
from ttskit.files import StrPath
from ttskit.parallel import find_ranks

_SHARES = 4096  # ranks times workers, beyond which they share rows of `_reached`
Position = dict[str, Any]
Lines = list[tuple[int, Sequence[int]]]  # each line's number and ids


class TextStream(Resumable, IterableDataset[Batch]):
    """Endless batches of `TextDataset`'s items, from a file of any size.

    It holds `buffer` lines at a time, and batches them by length so that rows times the longest
    row is at most `max_tokens`. `shuffle` mixes those lines, differently each time the file is
    read. Ranks (by default those of `torch.distributed`) and the workers of a
    `DataLoader(batch_size=None)` take different lines. A new loop continues where the last one
    stopped, with or without `shuffle`. Under workers it continues after the few batches that they
    had fetched ahead, so keep one iterator if no batch may be skipped.

    >>> np.savetxt("text.txt", ["Hi", "Hello", "Ho"], "%s")
    >>> stream = TextStream("text.txt", "bytes", max_tokens=6, shuffle=False)
    >>> [batch["id"] for batch in islice(stream, 3)]
    [['1', '3'], ['2'], ['1', '3']]
    """

    # transformers' `Trainer` resumes by building a `DataLoader` from these.
    dataset, collate_fn = property(lambda self: self), staticmethod(default_convert)
    batch_size, drop_last, prefetch_factor = None, False, None

    def __init__(
        self,
        path: StrPath,
        tokenizer: Any,
        *,
        max_tokens: int,
        bos: int | None = None,
        eos: int | None = None,
        max_item_tokens: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        buffer: int = 10_000,
        rank: int | None = None,
        world_size: int | None = None,
        encoding: str | None = None,
    ) -> None:
        if min(max_tokens, buffer) < 1:
            raise ValueError(f"max_tokens={max_tokens} and buffer={buffer} must be 1 or more.")
        self._sentences = sentences = Sentences(path, tokenizer, bos, eos, encoding)
        if not (first := next(sentences.lines(), None)):
            raise DataError(f"{path} is empty. Give it one sentence a line.")
        if (rank is None) != (world_size is None) or not 0 <= (rank or 0) < (world_size or 1):
            raise ValueError(f"rank={rank} needs a world_size above it, not {world_size}.")
        self._follows, self._rank = rank is None, int(rank or 0)
        self._settings: dict[str, Any] = {
            "max_tokens": int(max_tokens), "max_item_tokens": int(max_item_tokens or 0),
            "shuffle": bool(shuffle), "seed": int(seed), "buffer": int(buffer),
            "world_size": int(world_size or 1), "file size": os.path.getsize(path),
            "first tokens": list(map(int, sentences.encode(*first)[:16])),
        }  # fmt: skip
        # Each worker of each rank reads its own `share` of the lines. `place` is its next batch:
        # the pass through the file, the window of `buffer` lines, and the batch in that window.
        self._cursor = Cursor({"steps": 0, "workers": 1, "share": 0, "place": [0, 0, 0]})
        # DataLoader workers read copies of the stream, so they leave their positions here.
        self._reached = torch.zeros((_SHARES, 6), dtype=torch.int64).share_memory_()
        self._warned = False

    def _follow_ranks(self) -> None:
        # A trainer may start the process group late, and a spawned worker has none.
        if self._follows and (ranks := find_ranks()):
            self._rank, self._settings["world_size"] = ranks

    def __getstate__(self) -> dict[str, Any]:
        self._follow_ranks()
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reached.share_memory_()  # a plain pickle or a copy does not keep that

    def _iterate(self, cursor: Cursor[Position], stage: Stage) -> Batches:
        steps = self._steps_in_worker(cursor.at) if get_worker_info() else self._steps(cursor.at)
        yield from cursor.follow(steps, lambda jobs: stage(_collate(job) for job in jobs))

    def peek(self) -> Batch:
        """Return the next batch, without moving the position."""
        _, job = next(self._steps(self._cursor.at))
        return _collate(job)

    def _find_share(self) -> tuple[int, int]:
        """Return which share of the lines this process reads, and its rank's number of workers."""
        self._follow_ranks()
        worker, workers = (info.id, info.num_workers) if (info := get_worker_info()) else (0, 1)
        return worker * self._settings["world_size"] + self._rank, workers

    def _steps_in_worker(self, at: Position) -> Iterator[tuple[Position, Lines]]:
        """Yield the steps after those that this share's earlier workers have taken."""
        reader = self._find_share()
        row = self._reached.numpy()[reader[0] % _SHARES]
        share, workers, steps, *place = row.tolist()
        if (share, workers) == reader and steps > at["steps"]:
            at = {"steps": steps, "workers": workers, "share": share, "place": place}
        for after, lines in self._steps(at):
            row[:] = *reader, after["steps"], *after["place"]
            yield after, lines

    def _steps(self, at: Position) -> Iterator[tuple[Position, Lines]]:
        """Yield the lines of each batch from `at` on, with the position after that batch."""
        share, workers = self._find_share()
        if at["steps"] and at["workers"] != workers:
            raise ValueError(f"The stream was read by {at['workers']} workers, not {workers}.")
        # Another rank's place means nothing here, so its steps are counted off from the start.
        place, done = (at["place"], at["steps"]) if at["share"] == share else ([0, 0, 0], 0)
        for steps, (after, items) in enumerate(self._plan(share, workers, place), done + 1):
            if steps > at["steps"]:
                yield {"steps": steps, "workers": workers, "share": share, "place": after}, items

    def _plan(self, share: int, workers: int, start: list[int]) -> Iterator[tuple[list[int], Any]]:
        """Yield a share's batches from the place `start` on, each with the place after it."""
        settings, (first_pass, first_window, first_batch) = self._settings, start
        for turn in count(first_pass):
            lines = islice(self._sentences.lines(), share, None, workers * settings["world_size"])
            found = False
            for window in count():
                if not (held := list(islice(lines, settings["buffer"]))):
                    break
                if (turn, window) < (first_pass, first_window) or not (items := self._encode(held)):
                    continue
                found, lengths = True, [len(ids) - 1 for _, ids in items]
                seed = np.random.SeedSequence([settings["seed"], turn, window, share])
                batches = BucketSampler(
                    lengths, max_frames=settings["max_tokens"], shuffle=settings["shuffle"],
                    seed=int(seed.generate_state(1)[0]),
                )  # fmt: skip
                for number, rows in enumerate(batches):
                    if (turn, window, number) >= (first_pass, first_window, first_batch):
                        yield [turn, window, number + 1], [items[row] for row in rows]
            if not found and share >= settings["world_size"]:
                return  # a spare worker; a rank without data would hang the others
            if not found:
                raise DataError(
                    f"{self._sentences.path} has no usable line for rank {self._rank}. "
                    "Add lines, or raise max_item_tokens."
                )

    def _encode(self, lines: list[tuple[int, str]]) -> Lines:
        """Return the number and the ids of each line within the limit, shortest first."""
        items: Lines = []
        cap, limit = self._settings["max_tokens"], self._settings["max_item_tokens"]
        for number, sentence in lines:
            ids = array("i", self._sentences.encode(number, sentence))
            said = f"{self._sentences.path}, line {number}: {len(ids) - 1} tokens"
            if limit and len(ids) - 1 > limit:
                if not self._warned:
                    self._warned = True
                    warnings.warn(f"{said}. All lines over {limit} are left out.", stacklevel=2)
            elif len(ids) - 1 > cap:
                raise DataError(
                    f"{said}, but a batch holds max_tokens={cap}. Raise that, or pass "
                    f"max_item_tokens={cap} to leave such lines out."
                )
            else:
                items.append((number, ids))
        return sorted(items, key=lambda item: len(item[1]))

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the batches handed out, as plain data that fits every rank.

        With `DataLoader` workers, save the state of torchdata's `StatefulDataLoader` instead.
        """
        self._follow_ranks()
        if not get_worker_info() and self._reached.any():
            raise RuntimeError(
                "DataLoader workers have read this TextStream, and it cannot know which of their "
                "batches your loop received. Use torchdata's StatefulDataLoader and save its "
                "state, or use tk.Prefetcher(stream) in place of the workers."
            )
        return {"version": 1, **self._settings, **self._cursor.at}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state`. Another file, tokenizer or setting is refused."""
        self._follow_ranks()
        for name, value in {"version": 1, **self._settings}.items():
            if state.get(name) != value:
                raise DataError(
                    f"This state has {name} {state.get(name)}, but the stream has {value}. "
                    "Restore that, or start afresh."
                )
        self._cursor.move({name: state[name] for name in self._cursor.at})
        self._reached.zero_()

    def __repr__(self) -> str:
        cap, steps = self._settings["max_tokens"], self._cursor.at["steps"]
        return f"<TextStream: at most {cap:,} tokens a batch, {steps:,} batches so far>"


def _collate(lines: Lines) -> Batch:
    return collate([{"id": str(number), **shifted(ids)} for number, ids in lines])
