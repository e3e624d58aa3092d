"""Computing values and writing their shards. This is what a cluster's workers run."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ttskit.errors import DataError
from ttskit.features import driver
from ttskit.features.driver import Extractors, Task
from ttskit.fields import Field
from ttskit.store import shards

SHARD_SECONDS = 1200  # of audio: 33 MB of 80-band mels, and the most that an interruption costs


@dataclass
class Extraction:
    """One run over some tasks."""

    extractors: Extractors
    folder: Path
    skip: bool  # go on after a fault
    scale: float  # of a shard's usual size
    schema: dict[str, Field]  # the shapes that values must have
    faults: dict[int, DataError] = field(default_factory=dict)

    def run(
        self, tasks: Sequence[Task], workers: int | None, advance: Callable[[], Any] = lambda: None
    ) -> tuple[list[str], dict[int, DataError]]:
        """Return the new shards' names, and each bad row's fault. Another thread writes them."""
        names: list[str] = []
        writing: list[Future[str]] = []
        with (
            ThreadPoolExecutor(1, "ttskit-writer") as writer,
            closing(driver.run(self.extractors, tasks, workers)) as done,
        ):
            for held in self._gather(done, advance):
                names += [future.result() for future in writing]
                writing = []
                for name in self.extractors:
                    if having := [task for task in held if name in task.keys]:
                        column, keys = zip(*((t.values[name], t.keys[name]) for t in having))
                        arguments = {name: column}, {name: self.schema[name]}, keys
                        writing.append(writer.submit(shards.write_shard, self.folder, *arguments))
            names += [future.result() for future in writing]
        return names, self.faults

    def _gather(self, done: Iterator[Task], advance: Callable[[], Any]) -> Iterator[list[Task]]:
        """Yield a shard's worth of good rows at a time, until a fault that is not to be skipped."""
        held, size, seconds = [], 0, 0.0
        for task in done:
            advance()
            if fault := task.fault or self._convert(task):
                self.faults[task.row] = fault
                if not self.skip:
                    return
                continue
            held.append(task)
            size += sum(task.values[name].nbytes for name in task.keys)
            seconds += task.seconds
            if max(size / shards.SHARD_BYTES, seconds / SHARD_SECONDS) >= self.scale:
                yield held
                held, size, seconds = [], 0, 0.0
        yield held

    def _convert(self, task: Task) -> DataError | None:
        """Bring a row's new values to the types that are stored, or say why one does not fit."""
        for name in task.keys:
            value = np.asarray(task.values[name], order="C")
            task.values[name] = value.astype(np.int64) if value.dtype.kind in "iu" else value
            found = Field("array" if value.ndim else "number", shape=value.shape[1:])
            if (usual := self.schema.setdefault(name, found)) != found:
                shape = ("T", *usual.shape) if usual.kind == "array" else ()
                return DataError(
                    f"{name!r} has the shape {value.shape}, and {shape} in an earlier clip. "
                    "Make time the first axis and the others the same in every clip, and "
                    "change any cache_key."
                )
        return None
