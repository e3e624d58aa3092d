"""Filling a store's folder: keep the values that still hold, and compute the rest."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from itertools import chain, compress
from pathlib import Path
from typing import Any

import numpy as np

from ttskit import audio
from ttskit.errors import DataError
from ttskit.features.driver import KEY_PREFIX, Task
from ttskit.fields import Field, Item
from ttskit.parallel import progress, thread_pool
from ttskit.store import extracting, legacy, shards
from ttskit.store.extracting import Extraction
from ttskit.store.recipe import Recipe
from ttskit.store.rows import Job
from ttskit.store.shards import Shard
from ttskit.store.store import Store
from ttskit.store.writing import Part, commit, write_items

Kept = dict[bytes, tuple[Shard, int]]  # where the value with each key lies

_MAX_SHARDS = 20_000  # a process has 65,530 maps


def build(
    job: Job,
    recipe: Recipe,
    folder: Path,
    donors: Sequence[Path],
    repairing: bool,
    workers: int | None,
    executor: Executor | None,
    notes: dict[str, Any],
) -> Store:
    """Make `folder` the job's store. `donors` are the cache's folders, or none outside it."""
    _require_a_row(job, bool(job.keys))
    in_cache = bool(donors)
    as_json = dict.fromkeys(job.json_columns, Field("json"))
    row_shards = write_items(folder, job.items(), len(job.keys), as_json)
    kept = _find_kept(job, folder, donors, repairing)
    lacking = [row for row, keys in job.keys.items() if not all(k in kept for k in keys.values())]
    tasks = _plan(job, lacking, kept, legacy.adopt(job, recipe, [folder, *donors], lacking))
    for name in _compute(job, tasks, kept, folder, workers, executor) if tasks else ():
        shard = Shard(folder / name)
        kept |= {key: (shard, row) for row, key in enumerate(shard.keys)}

    whole = [all(key in kept for key in keys.values()) for keys in job.keys.values()]
    _require_a_row(job, any(whole))
    parts: list[Part] = [(row_shards, np.flatnonzero(whole))]
    for name in job.extractors:
        keys = [row[name] for row in job.keys.values()]
        # A skipped row's values stay in the folder too, for when its fault has passed.
        names, places = _place(kept.keys() & keys, kept, folder, in_cache, workers)
        parts.append((names, np.array([places[key] for key in compress(keys, whole)])))
    fields = {name: extractor.field for name, extractor in job.extractors.items()}
    pads = {name: field.pad for name, field in fields.items() if field.pad or name == "mel"}
    axes = {name: field.axis for name, field in fields.items() if field.axis != "unknown"}
    return commit(folder, parts, recipe, pads, axes, skipped=job.faults, **notes)


def _require_a_row(job: Job, any_left: bool) -> None:
    if not any_left:
        count, first = len(job.corpus), job.faults[0]
        raise DataError(f"None of the {count:,} rows is usable. The first: {first}")


def _find_kept(job: Job, folder: Path, donors: Iterable[Path], repairing: bool) -> Kept:
    """Find the wanted values in finished shards, whether or not a manifest lists them."""
    wanted = {key for keys in job.keys.values() for key in keys.values()}
    prefixes = {key[:KEY_PREFIX] for key in next(iter(job.keys.values())).values()}
    found: dict[str, Shard] = {}
    for path in (path for each in (folder, *donors) for path in sorted(each.glob("*.arrow"))):
        ours = path.parent == folder
        if path.name in found or not shards.FILE_NAME.fullmatch(path.name):
            continue
        # A neighbour's file may vanish, or belong to someone else.
        with contextlib.suppress(*shards.DAMAGE, *(() if ours else (OSError,))):
            shard = Shard(path)
            if shard.batch["#key"][0].as_py()[:KEY_PREFIX] not in prefixes:
                continue
            # Damage must not return from a neighbour that shares the file.
            doubtful = repairing and not ours and not shards.is_intact(path, shard.data)
            if not doubtful and not wanted.isdisjoint(shard.keys):
                found[path.name] = shard
    kept: Kept = {}
    for shard in sorted(found.values(), key=lambda s: len(set(s.keys) - wanted), reverse=True):
        kept |= {key: (shard, row) for row, key in enumerate(shard.keys) if key in wanted}
    return kept


def _plan(job: Job, rows: Sequence[int], kept: Kept, adopted: dict[int, Item]) -> list[Task]:
    """Return a task for each row, with the kept values that its extractors need."""
    tasks = []
    for row in rows:
        keys, copied = job.keys[row], adopted.get(row, {})
        lacking = {name: key for name, key in keys.items() if key not in kept}
        task = Task(row, job.spans[row], job.stamps[job.spans[row][0]] or (0, 0), lacking, {}, {})
        needs = {"seconds", *lacking}
        for name in lacking.keys() - copied:
            needs.update(need.removesuffix("_length") for need in job.extractors[name].needs)
        # No more than it needs, since a task may be sent to a cluster.
        task.inputs = {name: value for name, value in job.inputs[row].items() if name in needs}
        for name in needs & keys.keys():
            if keys[name] in kept:
                shard, at = kept[keys[name]]
                task.values[name] = shard.view(name, at)
            elif name in copied:
                task.values[name] = copied[name]
        task.seconds = float(task.values.get("seconds", 0))
        try:
            if task.hears(job.extractors) and not job.stamps[task.span[0]]:
                audio.read_header(task.span[0])  # a missing file fails here, before the work
            tasks.append(task)
        except DataError as error:
            job.reject(row, error)
    seconds = job.estimate_seconds([task.row for task in tasks if not task.seconds])
    for task in tasks:
        task.seconds = seconds.get(task.row, task.seconds)
    return tasks


def _compute(
    job: Job,
    tasks: list[Task],
    kept: Kept,
    folder: Path,
    workers: int | None,
    executor: Executor | None,
) -> list[str]:
    """Run the tasks, note their faults, and return the names of the new shards."""
    rates = {name: extractor.bytes_per_second for name, extractor in job.extractors.items()}
    needed = sum(task.seconds * rates[name] for task in tasks for name in task.keys)
    if needed > (free := shutil.disk_usage(folder).free):
        raise OSError(
            f"The store needs about {needed / 1e6:,.0f} MB more, and {folder} has {free / 1e6:,.0f}"
            " MB free. Make room, choose another disk with out=, or halve it with dtype='float16'."
        )
    share = sum(task.seconds for task in tasks) / extracting.SHARD_SECONDS
    scale = max(1, max(share, needed / shards.SHARD_BYTES) * len(rates) / _MAX_SHARDS)
    old = dict.fromkeys(shard for shard, _ in kept.values())
    schema = {name: replace(f, dtype=None) for shard in old for name, f in shard.schema.items()}
    start = partial(Extraction, job.extractors, folder, job.skip, scale)
    remote = [task for task in tasks if executor and task.hears(job.extractors)]
    here = [task for task in tasks if not (executor and task.hears(job.extractors))]
    with progress("Preparing", len(tasks)) as bar, contextlib.ExitStack() as stack:
        futures = []
        for chunk in _chunks(remote, scale * extracting.SHARD_SECONDS):
            future = executor.submit(start(dict(schema)).run, chunk, 0)  # type: ignore[union-attr]
            futures.append((len(chunk), future))
            stack.callback(future.cancel)
        names, faults = start(schema).run(here, workers or None, bar.update)
        for count, future in futures:
            if faults and not job.skip:
                break
            written, failed = future.result()
            if absent := [name for name in written if not (folder / name).exists()]:
                raise OSError(
                    f"A worker wrote {absent[0]}, but not here. Put out= on shared storage."
                )
            names, faults = names + written, faults | failed
            bar.update(count)
    for row in sorted(faults):
        job.reject(row, faults[row])
    return names


def _chunks(tasks: list[Task], seconds: float) -> list[list[Task]]:
    chunks: dict[float, list[Task]] = {}
    for task, end in zip(tasks, np.cumsum([task.seconds for task in tasks])):
        chunks.setdefault((end - task.seconds) // seconds, []).append(task)
    return list(chunks.values())


def _place(
    wanted: set[bytes], kept: Kept, folder: Path, share: bool, workers: int | None
) -> tuple[list[str], dict[bytes, int]]:
    """Bring one field's values into the folder. Return its shards, and each key's row in them.

    The cache shares whole shards by hard links. Elsewhere a shard that holds a value which is no
    longer wanted is copied without it, so that a removed row's data is really gone.
    """

    def bring(shard: Shard) -> tuple[str, list[bytes]]:
        rows = [row for row, key in enumerate(shard.keys) if key in wanted]
        if share or len(rows) == len(shard.keys):
            with contextlib.suppress(OSError):  # without hard links it is copied
                if shard.path.parent != folder:
                    os.link(shard.path, folder / shard.path.name)
                return shard.path.name, shard.keys
        if not shards.is_intact(shard.path, shard.data):  # or the copy would hide the damage
            raise DataError(f"{shard.path} is damaged, by its checksum. Delete it, and run again.")
        name = shards.write_columns(folder, shard.batch.take(rows), shard.schema)
        return name, [shard.keys[row] for row in rows]

    sources = sorted({kept[key][0] for key in wanted}, key=lambda shard: shard.path.name)
    with thread_pool(workers) as pool:
        placed = dict(pool.map(bring, sources))
    return list(placed), {key: row for row, key in enumerate(chain(*placed.values()))}
