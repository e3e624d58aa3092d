"""The one count of batches handed out, behind every loader, sampler, stream and prefetcher.

A *plan* is a pure function from a position to the steps that follow it. A `Cursor` holds the
position. It moves when the training loop receives a batch, however far ahead batches are fetched.
"""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Any, Generic, TypeVar

from ttskit.batching.transfer import Batches

P = TypeVar("P")
Stage = Callable[[Any], Any]  # from one iterator to another, which has `close` and may read ahead


class Cursor(Generic[P]):
    """The position after the last batch that was handed out.

    `trail` holds the latest `keep` positions, or all of them for None. `loaded` is true from
    loading a state until the next batch, and `busy` while a loop is in the middle of a pass.
    """

    def __init__(self, at: P, loaded: bool = False, keep: int | None = 2) -> None:
        self.trail = deque([at], keep)
        self.loaded, self.busy = loaded, False
        self._moves = 0

    @property
    def at(self) -> P:
        return self.trail[-1]

    def move(self, at: P, loaded: bool = False, ends_passes: bool = True) -> None:
        """Go to a position. With `ends_passes`, a pass that is under way raises if it goes on."""
        self.trail.append(at)
        self.loaded, self.busy = loaded, False
        self._moves += ends_passes

    def follow(self, steps: Iterable[tuple[P, Any]], fetch: Stage) -> Batches:
        """Yield one pass, and move with each batch.

        A step is the position after a batch, and a job that says how to make the batch. `fetch`
        turns the jobs into batches, in order.

        >>> cursor = Cursor(0)
        >>> batches = cursor.follow([(1, "a"), (2, "b")], lambda jobs: (j.upper() for j in jobs))
        >>> next(batches), cursor.at
        ('A', 1)
        """
        moves, ahead = self._moves, deque[P]()

        def list_jobs() -> Batches:
            for after, job in steps:
                ahead.append(after)
                yield job

        try:
            with closing(fetch(list_jobs())) as batches:
                for batch in batches:
                    if self._moves != moves:
                        raise RuntimeError(
                            "This loop cannot go on: since its last batch, another loop over the "
                            "same loader, set_epoch() or load_state_dict() has moved the position. "
                            "To look at a batch without moving, call peek(). To run two loops at "
                            "once, make two loaders."
                        )
                    self.trail.append(ahead.popleft())
                    self._moves = moves = moves + 1
                    self.loaded, self.busy = False, True
                    yield batch
        finally:
            if self._moves == moves:
                self.busy = False


class Resumable:
    """An iterable whose position a `Cursor` keeps."""

    _cursor: Cursor[Any]

    def __iter__(self) -> Batches:
        return self._iterate(self._cursor, lambda batches: batches)

    def _iterate(self, cursor: Cursor[Any], stage: Stage) -> Batches:
        """Yield one pass. `stage` comes between making the batches and counting them.

        Nothing may start before the first `next`: Lightning calls `set_epoch` after `iter`.
        """
        raise NotImplementedError
