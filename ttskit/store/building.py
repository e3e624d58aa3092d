"""Filling a store's folder: keep the values that are still right, and compute the rest."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from ttskit.audio.clips import Span
from ttskit.errors import DataError
from ttskit.features.driver import KEY_PREFIX, Keys, Task, digest_json
from ttskit.features.measuring import recall
from ttskit.fields import Field, Item
from ttskit.parallel import in_notebook, progress, thread_pool
from ttskit.store import extracting, legacy, shards
from ttskit.store.earlier import StoredRow, to_json
from ttskit.store.recipe import Recipe, settings
from ttskit.store.rows import Job
from ttskit.store.shards import Kept, Shard
from ttskit.store.store import Store
from ttskit.store.writing import Part, commit, write_items

_MAX_SHARDS = 20_000  # a process has 65,530 maps


def build(
    job: Job,
    recipe: Recipe,
    folder: Path,
    donors: Sequence[Path],
    repairing: bool,
    earlier: Sequence[StoredRow],
    notes: dict[str, Any],
) -> Store:
    """Make `folder` the job's store.

    `donors` are the cache's folders, or none outside it. `earlier` are the folder's rows so far.
    """
    as_json = dict.fromkeys(job.json_columns, Field("json"))
    row_shards = write_items(folder, job.items(recipe), len(job.keys), as_json)
    old_keys = legacy.find_keys(job)
    # A skipped row's values wait in the folder, for when its fault has passed.
    unread = {span for row, span in enumerate(job.spans) if row not in job.keys}
    waiting = {each.span: each.keys for each in earlier if each.span in unread}
    kept = _find_kept([*job.keys.values(), *old_keys.values()], waiting, folder, donors, repairing)
    lacking = [row for row, keys in job.keys.items() if not all(k in kept for k in keys.values())]
    adopted = legacy.adopt(job, recipe, [folder, *donors], {i: old_keys[i] for i in lacking}, kept)
    tasks = _plan(job, lacking, kept, adopted)
    for name in _compute(job, tasks, kept, folder) if tasks else ():
        shard = Shard(folder / name)
        kept |= {key: (shard, row) for row, key in enumerate(shard.keys)}

    failed = {row for row in lacking if not all(key in kept for key in job.keys[row].values())}
    for row in sorted(failed):
        found = {name: key for name, key in job.keys[row].items() if key in kept}
        waiting[job.spans[row]] = old_keys[row] | found
    rows = [row for row in job.keys if row not in failed]
    job.require_a_row(bool(rows))
    picks = np.flatnonzero([row not in failed for row in job.keys])
    parts: list[Part] = [(row_shards, picks)]
    for name in job.extractors:
        keys = [job.keys[row][name] for row in rows]
        wanted = kept.keys() & chain(keys, (each.get(name) for each in waiting.values()))
        names, places = _place(wanted, kept, folder, bool(donors), job.workers)
        parts.append((names, np.array([places[key] for key in keys])))
    fields = {name: extractor.field for name, extractor in job.extractors.items()}
    pads = {name: field.pad or 0 for name, field in fields.items() if field.pad or name == "mel"}
    axes = {name: field.axis for name, field in fields.items() if field.axis != "unknown"}
    columns = np.concatenate([Shard(folder / name).batch["#digest"] for name in row_shards])
    inputs = columns[picks] + _digest_sounds(job, recipe, rows)
    notes = notes | {"skipped": job.faults, "waiting": to_json(waiting, kept)}
    store = commit(folder, parts, recipe, pads, axes, inputs, **notes)
    report(store, [task for task in tasks if task.waiting and task.row not in failed], adopted)
    return store


def _digest_sounds(job: Job, recipe: Recipe, rows: list[int]) -> np.ndarray:
    """Hash what each row's features are made from, for the fingerprint."""
    salt, inputs = digest_json(settings(recipe)), map(job.stand_ins, rows)
    return shards.digest_values("#", [f"{salt}{each['audio']}{each['timing']}" for each in inputs])


def report(store: Store, computed: Sequence[Task] = (), adopted: Sized = ()) -> None:
    """Say how many of a store's rows were reused, and which fields the others needed."""
    reused = len(store) - len(computed)
    said = f"Reused {reused:,} of {len(store):,} rows and computed {len(computed):,}"
    names = ", ".join(dict.fromkeys(name for task in computed for name in task.waiting))
    said += f" ({names})." if names else "."
    if adopted:
        said += " Took over all values of an earlier release's store that are still right."
    print(said, file=sys.stdout if in_notebook() else sys.stderr)


def _find_kept(
    rows: list[Keys],
    waiting: Mapping[Span, Keys],
    folder: Path,
    donors: Iterable[Path],
    repairing: bool,
) -> Kept:
    """Find these rows' values in finished shards, whether or not a manifest lists them."""
    wanted = {key for keys in rows for key in keys.values()}
    prefixes = {key[:KEY_PREFIX] for key in wanted}  # so no value of another recipe waits
    wanted.update(key for keys in waiting.values() for key in keys.values())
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
    """Return a task for each row, with the known values that its extractors need."""
    tasks = []
    own = [name for name, each in job.extractors.items() if each.is_feature]
    measured = recall([job.keys[row][name] for row in rows for name in own])
    for row in rows:
        keys = job.keys[row]
        copied = {name: measured[keys[name]] for name in own if keys[name] in measured}
        copied |= adopted.get(row, {})
        lacking = {name: key for name, key in keys.items() if key not in kept}
        needs = {"seconds", *lacking}
        for name in lacking.keys() - copied:
            needs.update(need.removesuffix("_length") for need in job.extractors[name].needs)
        # No more than it needs, since a task may be sent to a cluster.
        inputs = {name: value for name, value in job.inputs[row].items() if name in needs}
        values = {name: copied[name] for name in needs & copied.keys()}
        for name in needs & keys.keys() - lacking.keys():
            shard, at = kept[keys[name]]
            values[name] = shard.view(name, at)
        seconds = float(values.get("seconds", 0))
        tasks.append(Task(row, job.spans[row], job.stamp(row), lacking, inputs, values, seconds))
    estimates = job.estimate_seconds([task.row for task in tasks if not task.seconds])
    for task in tasks:
        task.seconds = estimates.get(task.row, task.seconds)
    return tasks


def _compute(job: Job, tasks: list[Task], kept: Kept, folder: Path) -> list[str]:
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
    start = partial(extracting.Extraction, job.extractors, folder, job.skip, scale)
    here, futures = tasks, []
    with progress("Preparing", len(tasks)) as bar, contextlib.ExitStack() as stack:
        if job.executor:  # it gets the tasks that need audio, a shard's worth at a time
            here = [task for task in tasks if not task.hears(job.extractors)]
            remote = [task for task in tasks if task.hears(job.extractors)]
            for chunk in _chunks(remote, scale * extracting.SHARD_SECONDS):
                future = job.executor.submit(start(dict(schema)).run, chunk, 0)
                futures.append((len(chunk), future))
                stack.callback(future.cancel)
        names, faults = start(schema).run(here, job.workers, bar.update)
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
