"""Filling a store's folder: keep the shards that still hold, and compute the rest."""

import contextlib
import os
import shutil
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ttskit.errors import DataError
from ttskit.parallel import progress, thread_pool
from ttskit.store import shards
from ttskit.store.extracting import Extractor, Row
from ttskit.store.recipe import Recipe
from ttskit.store.rows import Job
from ttskit.store.store import Store, open_store
from ttskit.store.writing import SHARD_BYTES, Claim, commit, sweep

SHARD_SECONDS = 1200  # of audio: 33 MB of 80-band mels, and what one changed row costs


def open_if_current(folder: Path, ours: Claim, digest: str, skip: bool) -> Store | None:
    if not (manifest := ours.manifest):
        return None
    try:
        store = open_store(folder)
    except DataError as error:
        warnings.warn(f"Repairing the store: {str(error).split('. ')[0]}.", stacklevel=3)
        return None
    # Rows that were left out are tried again, since their fault may have passed.
    if manifest.get("sources") != digest or (store.skipped and not (skip and ours.unlocked)):
        return None
    if not ours.unlocked:
        sweep(folder, manifest)
    return store


def _read_sources(path: Path) -> list[str]:
    """Return what a shard's rows were made from; nothing for a damaged or another kind of file."""
    try:
        return shards.read_columns(shards.map_file(path))[0]["#source"].to_pylist()
    except (pa.ArrowException, FileNotFoundError, ValueError, LookupError, TypeError):
        return []


def _reuse(folder: Path, donors: Iterable[Path], wanted: set[str]) -> dict[str, list[str]]:
    """Return the finished shards that hold only wanted rows, linking them in from any donor."""
    found = {}
    for path in (path for donor in donors for path in sorted(donor.glob("*.arrow"))):
        if wanted and path.name not in found and shards.FILE_NAME.fullmatch(path.name):
            sources = _read_sources(path)
            if sources and wanted.issuperset(sources):
                with contextlib.suppress(OSError):  # without hard links it is computed anew
                    if path.parent != folder:
                        if shards.name_by_content(shards.map_file(path)) != path.name:
                            continue  # or damage would return from the copy that shares it
                        os.link(path, folder / path.name)
                    found[path.name] = sources
                    wanted.difference_update(sources)
    return found


def build(
    job: Job,
    folder: Path,
    donors: Iterable[Path],
    recipe: Recipe,
    digest: str,
    workers: int | None,
    executor: Executor | None,
) -> Store:
    wanted = set(job.sources.values())
    found = _reuse(folder, donors, wanted)
    todo = [index for index, source in job.sources.items() if source in wanted]
    faults = list(job.faults)
    if todo:
        seconds = job.seconds(todo)
        _check_space(folder, seconds.sum() * job.extractor.bytes_per_second())
        limit = min(SHARD_SECONDS, SHARD_BYTES / job.extractor.bytes_held_per_second())
        limit = max(limit, seconds.sum() / 20_000)  # a process has 65,530 maps
        cuts = np.flatnonzero(np.diff((np.cumsum(seconds) - seconds) // limit)) + 1
        chunks = (job.rows(part.tolist()) for part in np.split(np.array(todo), cuts))
        with progress("Preparing", len(todo)) as bar:
            if executor is None:
                results = _run_here(job.extractor, folder, chunks, workers, bar)
            else:
                results = _run_on(executor, job.extractor, folder, chunks, bar)
        for name, left_out in results:
            found |= {name: _read_sources(folder / name)} if name else {}
            faults += left_out
    if not found:
        raise DataError(f"None of the {len(job.corpus):,} rows is usable. The first: {faults[0]}")
    place = {source: index for index, source in job.sources.items()}
    names = sorted(found, key=lambda name: place[found[name][0]])
    order = np.argsort([place[source] for name in names for source in found[name]])
    config = job.extractor.mel
    # Rounded as the mels are, so that padding equals stored silence.
    pads = {"mel": np.array(config.silence, job.extractor.dtype).item()} if config else {}
    return commit(folder, names, recipe, pads, order, sources=digest, skipped=faults)


def _check_space(folder: Path, needed: float) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise OSError(
            f"The store needs about {needed / 1e6:,.0f} MB more, and {folder} has {free / 1e6:,.0f}"
            " MB free. Make room, choose another disk with out=, or halve it with dtype='float16'."
        )


def _run_here(
    extractor: Extractor, folder: Path, chunks: Iterable[list[Row]], workers: int | None, bar: Any
) -> list[Any]:
    """Threads compute one shard's clips while this one encodes and writes the shard before."""

    def count(results: Iterable[Any]) -> Iterator[Any]:
        for result in results:
            bar.update()
            yield result

    with thread_pool(workers) as pool:
        written, started = [], []
        for rows in chunks:
            started.append((rows, count(pool.map(extractor.extract, rows))))
            if len(started) > 1:
                written.append(extractor.write(folder, *started.pop(0)))
        return [*written, extractor.write(folder, *started.pop())]


def _run_on(
    executor: Executor, extractor: Extractor, folder: Path, chunks: Iterable[list[Row]], bar: Any
) -> list[Any]:
    jobs = [(len(rows), executor.submit(extractor.write, folder, rows)) for rows in chunks]
    try:
        for count, future in jobs:
            name, _ = future.result()
            if name and not (folder / name).exists():
                raise OSError(f"A worker wrote {name}, but not here. Put out= on shared storage.")
            bar.update(count)
        return [future.result() for _, future in jobs]
    finally:
        for _, future in jobs:
            future.cancel()
