"""The one loop that decodes many clips, for the audit, `export` and `prepare`."""

from collections.abc import Callable, Generator, Sequence
from typing import Any

from ttskit.corpus import audio
from ttskit.errors import DataError
from ttskit.parallel import count_cores, map_ahead, thread_pool

Span = tuple[str, float | None, float | None]  # a source, and its start and end in seconds

_GROUP = 8  # clips in a thread's job, to spare the cost of handing each over


def map_clips(
    job: Callable[[int, audio.Clip], Any], spans: Sequence[Span], workers: int | None = None
) -> Generator[tuple[int, Any], None, None]:
    """Decode each span once, and yield its place `i` with `job(i, clip)`.

    A `DataError` from the decoder or the job is yielded as the result, so that one bad clip stops
    nothing. Rely on `i`, not on the order. `workers` counts threads: one a core by default, and
    0 for the caller's own. Close the generator if you leave it early.
    """

    def run(i: int) -> tuple[int, Any]:
        source, start, end = spans[i]
        try:
            return i, job(i, audio.decode(source, start=start, end=end))
        except DataError as error:
            return i, error.with_traceback(None)  # whose frames would keep the samples

    places = range(len(spans))
    if workers == 0:
        yield from map(run, places)
        return
    workers = workers or count_cores()
    size = min(_GROUP, len(spans) // (8 * workers) + 1)
    groups = (places[first : first + size] for first in places[::size])
    with thread_pool(workers) as pool:
        for results in map_ahead(pool, lambda group: list(map(run, group)), groups, 4 * workers):
            yield from results
