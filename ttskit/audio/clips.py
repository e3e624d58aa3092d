"""The one loop that decodes many clips, for the extractors' driver and for `export`."""

import threading
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

from ttskit import audio
from ttskit.audio import sources
from ttskit.errors import DataError
from ttskit.parallel import count_cores, map_ahead, thread_pool

Span = tuple[str, float | None, float | None]  # a source, and its start and end in seconds
Decoded = tuple[int, audio.Clip | DataError]  # a span's place, and what came of it
Task = Callable[[], Decoded]

_GROUP = 8  # whole clips in a thread's job, to spare the cost of handing each over


class _Pass:
    """One pass over a recording. Threads take turns to decode its next segment."""

    def __init__(self, spans: Sequence[Span], places: list[int]) -> None:
        self.left = sorted(places, key=lambda i: spans[i][1] or 0, reverse=True)
        times = [spans[i][1:] for i in reversed(self.left)]
        self.clips = audio.decode_segments(spans[places[0]][0], times)
        self.lock = threading.Lock()

    def take(self) -> Decoded:
        with self.lock:
            taken = self.left.pop(), next(self.clips)
            if not self.left:
                self.clips.close()
            return taken


def in_disk_order(names: Sequence[str]) -> Iterator[int]:
    """Yield the sources' places file by file, and inside a tar or Parquet file from its start."""
    files = defaultdict(list)
    for i, source in enumerate(names):
        files[sources.source_file(source)].append(i)
    for places in files.values():
        if len(places) > 1:
            places.sort(key=lambda i: sources.position(names[i]))
        yield from places


def _plan(spans: Sequence[Span], workers: int) -> Iterator[list[Task]]:
    """Yield the threads' jobs: whole clips in groups, and then segments one by one."""

    def whole(i: int) -> Decoded:
        try:
            return i, audio.decode(spans[i][0])
        except DataError as error:
            return i, error.with_traceback(None)

    size = min(_GROUP, len(spans) // (8 * workers) + 1)
    group: list[Task] = []
    segments = defaultdict(list)
    for i in in_disk_order([span[0] for span in spans]):
        if spans[i][1:] != (None, None):
            segments[spans[i][0]].append(i)
            continue
        group.append(partial(whole, i))
        if len(group) == size:
            yield group
            group = []
    yield group
    # A pass is serial, so as many recordings as there are threads go side by side.
    recordings = list(segments.values())
    for first in range(0, len(recordings), workers):
        passes = [_Pass(spans, places) for places in recordings[first : first + workers]]
        for turn in zip_longest(*([one.take] * len(one.left) for one in passes)):
            yield from ([take] for take in turn if take)


def map_clips(
    job: Callable[[int, audio.Clip], Any], spans: Sequence[Span], workers: int | None = None
) -> Generator[tuple[int, Any], None, None]:
    """Decode each span once, and yield its place `i` with `job(i, clip)`.

    The segments of a recording are read in one pass, and the members of a tar in their order.
    A `DataError` from the decoder or the job is yielded as the result, so that one bad clip stops
    nothing. Rely on `i`, not on the order. `workers` counts threads: one a core by default, and
    0 for the caller's own. Close the generator if you leave it early.
    """

    def run(task: Task) -> tuple[int, Any]:
        i, clip = task()
        try:
            return i, clip if isinstance(clip, DataError) else job(i, clip)
        except DataError as error:
            return i, error.with_traceback(None)  # whose frames would keep the samples

    if workers == 0:
        yield from (run(task) for group in _plan(spans, 1) for task in group)
        return
    workers = workers or count_cores()
    with thread_pool(workers) as pool:
        groups = _plan(spans, workers)
        for results in map_ahead(pool, lambda group: list(map(run, group)), groups, 4 * workers):
            yield from results
