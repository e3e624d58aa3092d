"""Running extractors over clips, and writing their shards. This is what a cluster's workers run."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ttskit import audio
from ttskit.audio.clips import Span, map_clips
from ttskit.errors import DataError
from ttskit.features.extractors import Extractor
from ttskit.fields import Field
from ttskit.store import shards

SHARD_SECONDS = 1200  # of audio: 33 MB of 80-band mels, and the most that an interruption costs

Values = dict[Any, Any]  # a row's inputs and fields by name, and its waves by ("audio", rate)


@dataclass
class Task:
    """The fields that one row lacks."""

    row: int
    keys: dict[str, bytes]  # of the fields to write
    values: Values  # the inputs other than audio, and any field that is only to be copied
    span: Span | None  # None if no audio is needed
    seconds: float  # an estimate


@dataclass
class Extraction:
    """One run over some tasks."""

    extractors: Mapping[str, Extractor]
    folder: Path
    skip: bool  # go on after a fault
    scale: float = 1  # of a shard's usual size
    schema: dict[str, Field] = field(default_factory=dict)  # the shapes that values must have
    faults: dict[int, DataError] = field(default_factory=dict)

    def run(
        self, tasks: Sequence[Task], workers: int | None, advance: Callable[[], Any] = lambda: None
    ) -> tuple[list[str], dict[int, DataError]]:
        """Return the new shards' names, and each bad row's fault.

        Threads decode and extract, this one runs the models, and another writes.
        """
        names: list[str] = []
        writing: list[Future[str]] = []
        with (
            ThreadPoolExecutor(1, "ttskit-writer") as writer,
            contextlib.closing(self._extract_all(tasks, workers)) as results,
        ):
            for held in self._gather(results):
                self._finish(held, advance)
                names += [future.result() for future in writing]
                if self.faults and not self.skip:
                    return names, self.faults
                good = [(task, values) for task, values in held if task.row not in self.faults]
                writing = []
                for name in self.extractors:
                    if pairs := [(t.keys[name], v[name]) for t, v in good if name in t.keys]:
                        keys, column = zip(*pairs)
                        arguments = {name: column}, {name: self.schema[name]}, keys
                        writing.append(writer.submit(shards.write_shard, self.folder, *arguments))
            names += [future.result() for future in writing]
        return names, self.faults

    def _extract_all(self, tasks: Sequence[Task], workers: int | None) -> Any:
        yield from ((task, dict(task.values)) for task in tasks if not task.span)
        heard = [task for task in tasks if task.span]
        spans = [task.span for task in heard if task.span]
        results = map_clips(lambda i, clip: self._extract(heard[i], clip), spans, workers)
        with contextlib.closing(results):
            yield from ((heard[i], values) for i, values in results)

    def _extract(self, task: Task, clip: audio.Clip) -> Values:
        """Return a row's values so far: all that a thread can compute from its audio."""
        wave, values = clip.mono(), task.values | {"rate": clip.rate}
        if not wave.any():
            raise DataError(f"{clip.source} is silent. Record it again, or remove the row.")
        later = set()
        for name in (name for name in task.keys if name not in values):
            extractor = self.extractors[name]
            needs, rate = _needs(extractor), extractor.sample_rate
            if ("audio", rate) in needs and ("audio", rate) not in values:
                values["audio", rate] = audio.resample(wave, clip.rate, rate or clip.rate)
            if extractor.batch_size or not all(need in values for need in needs):
                later.update(needs)
            else:
                put(values, name, extractor.compute(*(values[need] for need in needs)))
        return {key: v for key, v in values.items() if isinstance(key, str) or key in later}

    def _gather(self, results: Iterator[tuple[Task, Any]]) -> Iterator[list[tuple[Task, Values]]]:
        """Yield a shard's worth of rows at a time, until a fault that is not to be skipped."""
        held, size, seconds = [], 0, 0.0
        for task, values in results:
            if isinstance(values, DataError):
                self.faults[task.row] = values
                if not self.skip:
                    return
                values = {}
            held.append((task, values))
            size += sum(getattr(value, "nbytes", 0) for value in values.values())
            seconds += task.seconds
            if max(size / shards.SHARD_BYTES, seconds / SHARD_SECONDS) >= self.scale:
                yield held
                held, size, seconds = [], 0, 0.0
        yield held

    def _finish(self, held: list[tuple[Task, Values]], advance: Callable[[], Any]) -> None:
        """Run the remaining extractors, and bring every value to the type that is stored."""
        for name, extractor in self.extractors.items():
            rows = [(t, v) for t, v in held if name in t.keys and t.row not in self.faults]
            # Clips of like lengths go together, since a model may pad them.
            todo = sorted(((t, v) for t, v in rows if name not in v), key=lambda r: r[1]["seconds"])
            for first in range(0, len(todo), size := extractor.batch_size or 1):
                if self.skip or not self.faults:
                    self._compute(name, todo[first : first + size])
            for task, values in (row for row in rows if name in row[1]):
                value = np.asarray(values[name], order="C")
                values[name] = value.astype(np.int64) if value.dtype.kind in "iu" else value
                found = Field("array" if value.ndim else "number", shape=value.shape[1:])
                if (usual := self.schema.setdefault(name, found)) != found:
                    shape = ("T", *usual.shape) if usual.kind == "array" else ()
                    self.faults[task.row] = DataError(
                        f"{name!r} has the shape {value.shape}, and {shape} in an earlier clip. "
                        "Make time the first axis and the others the same in every clip, and "
                        "change any cache_key."
                    )
        for _ in held:
            advance()

    def _compute(self, name: str, rows: list[tuple[Task, Values]]) -> None:
        extractor = self.extractors[name]
        # Copies, since a user's model may change its waves in place.
        inputs = [[copy.copy(values[need]) for _, values in rows] for need in _needs(extractor)]
        try:
            batched = extractor.batch_size is not None
            found = extractor.compute(*inputs) if batched else [*map(extractor.compute, *inputs)]
            if len(found) != len(rows):
                raise DataError(f"{name!r} got {len(found)} values for {len(rows)} waves.")
        except DataError as error:
            if len(rows) == 1:
                self.faults[rows[0][0].row] = error
            for row in rows if len(rows) > 1 else ():  # find the clip at fault
                self._compute(name, [row])
            return
        for (_, values), value in zip(rows, found):
            put(values, name, value)


def put(values: Values, name: str, value: Any) -> None:
    """Add a field to a row's values, with its length if it has one."""
    values[name] = value
    if getattr(value, "ndim", 0):
        values[f"{name}_length"] = len(value)


def _needs(extractor: Extractor) -> list[Any]:
    return [(need, extractor.sample_rate) if need == "audio" else need for need in extractor.needs]
