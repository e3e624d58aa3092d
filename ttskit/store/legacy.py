"""Stores of format versions 1 and 2, which knew a clip by its file's path, size and time.

Their hashes are computed here as those versions did: one for a whole item in version 1, and one
for each value in version 2. A value whose hash still holds is taken over instead of computed.
"""

import contextlib
import functools
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ttskit import audio
from ttskit.audio import identity
from ttskit.audio.decoding import differs_from_0_2
from ttskit.errors import DataError
from ttskit.features import driver
from ttskit.features.driver import Keys, digest_json
from ttskit.fields import Item
from ttskit.store.recipe import Recipe, differences, settings
from ttskit.store.rows import Job, digest_keys
from ttskit.store.shards import Kept, Shard, is_intact, read_manifest
from ttskit.store.store import Store, open_store

_LABELS = ("speaker_id", "language_id", "tokens")
# The settings in the recipe that a field depends on, if not on the mel's alone.
_SETTINGS = {"seconds": (), "codes": (), "wave": ("sample_rate",), "mel": ("mel", "dtype")}


def _old_stores(folders: Iterable[Path], *versions: int) -> Iterator[tuple[Path, dict[str, Any]]]:
    for folder in dict.fromkeys(folders):
        with contextlib.suppress(DataError, OSError):
            if (manifest := read_manifest(folder))["version"] in versions and "sources" in manifest:
                yield folder, manifest


def check_ids(job: Job, recipe: Recipe, cached: Iterable[Path]) -> None:
    """Refuse to give other token ids to clips that an earlier release left in the cache."""
    sources, overlaps = {span[0] for span in job.spans}, {}
    for folder, manifest in _old_stores(cached, 1, 2):
        old, new = manifest["recipe"]["text"], recipe["text"]
        tables = ({"text": {"symbols": each["symbols"]}} for each in (old, new))
        if old and old["name"] == new["name"] and not old["fixed"] and differences(*tables):
            with contextlib.suppress(DataError):
                theirs = set(open_store(folder)["audio"])
                overlaps[folder] = len(sources & theirs) / len(sources | theirs)
    if any(overlaps.values()):
        folder = max(overlaps, key=overlaps.__getitem__)
        raise DataError(
            f"An earlier release stored these clips with other token ids, in {folder}. If a model "
            f"was trained on those ids, keep them: pass like={str(folder)!r}. If not, delete that "
            "folder, or run `ttskit cache --clear`."
        )


def warn_of_new_tokens(job: Job, recipe: Recipe, store: Store) -> None:
    """Say so if an old store's unchanged texts are read as other tokens today."""
    before = dict(zip(zip(store["id"], store["text"]), store["tokens"]))
    pairs = ((item, before.get((item["id"], item["text"]))) for item in job.items(recipe))
    known = ((item, old) for item, old in pairs if old is not None)
    if ids := [item["id"] for item, old in known if not np.array_equal(old, item["tokens"])]:
        warnings.warn(
            f"This release reads {len(ids):,} of the texts as other tokens than the one that made "
            f"{store.path}, so they are replaced. The first has the id {ids[0]!r}.",
            stacklevel=4,
        )


def find_keys(job: Job) -> dict[int, Keys]:
    """Return the keys that version 2 gave each row's values."""
    extractors = dict(job.extractors)
    for name, extractor in extractors.items():
        if extractor.is_feature:  # its key lacked its function's name
            extractors[name] = replace(extractor, settings=None)
        elif extractor.fit:
            extractors[name] = replace(extractor, version=1)
    stand_ins = (job.stand_ins(i) | {"audio": (job.spans[i], job.stamp(i))} for i in job.keys)
    return dict(zip(job.keys, driver.find_keys(extractors, stand_ins)))


def _hash(salt: str, item: Item, inputs: Item, stamp: Any, copies: Counter[str]) -> str:
    labels = {name: item.pop(name) for name in _LABELS[: 2 + bool(inputs["symbols"])]}
    timing = inputs["timing"]
    content = digest_json(item, inputs["symbols"] or None, timing and timing.key)
    copies[content] += 1
    return digest_json(salt, content, copies[content], labels, stamp)


def find_sources(job: Job, recipe: Recipe, version: int, fields: Any) -> str:
    """Return what an old manifest has as `sources`, if it holds just what the job would make."""
    if version == 2:
        keys = digest_keys(find_keys(job))
        return digest_json(recipe, fields, job.digest_rows(job.table), keys, job.faults)
    salt, copies = digest_json(settings(recipe), job.json_columns, None), Counter[str]()
    rows = zip(job.keys, job.items(recipe))
    hashes = {row: _hash(salt, item, job.inputs[row], job.stamp(row), copies) for row, item in rows}
    return digest_json(recipe, hashes, job.faults)


def adopt(
    job: Job, recipe: Recipe, folders: Iterable[Path], old_keys: dict[int, Keys], kept: Kept
) -> dict[int, Item]:
    """Return the values that old stores hold for the rows of `old_keys`, as views of shards."""
    adopted, wanted = defaultdict[int, Item](dict), defaultdict[Any, list[int]](list)
    trusted = _find_trusted(job)
    for row, keys in old_keys.items():
        wanted[job.spans[row]].append(row)
        for name, key in keys.items():
            if key in kept and trusted(row, kept[key][0]):
                adopted[row][name] = kept[key][0].view(name, kept[key][1])
    for folder, manifest in _old_stores(folders if old_keys else (), 1):
        old, fitting = manifest["recipe"], set()
        for name, extractor in job.extractors.items():
            same = all(old[key] == recipe[key] for key in _SETTINGS.get(name, ("mel",)))
            if same and extractor.version == old["extractors"].get(name):
                fitting.add(name)
        with contextlib.suppress(DataError, OSError):  # a damaged store is computed again
            for row, shard, at, valid in _find_unchanged(folder, manifest, job, wanted):
                for name, extractor in job.extractors.items() if trusted(row, shard) else ():
                    if name in fitting and name in shard.schema and valid >= set(extractor.needs):
                        adopted[row][name] = shard.view(name, at)
                        valid.add(name)
    return adopted


def _find_trusted(job: Job) -> Callable[[int, Shard], bool]:
    """Return a test of whether an old shard's value really is of a row's sound."""
    files = {audio.source_file(source): each[1:] for source, each in job.contents.items()}
    alike = Counter(files.values())

    @functools.cache
    def written(shard: Shard) -> int | None:
        return shard.path.stat().st_mtime_ns if is_intact(shard.path, shard.data) else None

    @functools.cache
    def decoded_alike(row: int) -> bool:
        with contextlib.suppress(DataError):
            return not differs_from_0_2(*job.spans[row])
        return False

    def trusted(row: int, shard: Shard) -> bool:
        if (time := written(shard)) is None or not decoded_alike(row):
            return False
        # Two files of one size and time may have swapped names, if their status has changed since.
        status = identity.stat(job.spans[row][0]) if alike[job.stamp(row)] > 1 else None
        return not status or status.st_ctime_ns <= time

    return trusted


def _find_unchanged(
    folder: Path, manifest: Any, job: Job, wanted: dict[Any, list[int]]
) -> Iterator[tuple[int, Shard, int, set[str]]]:
    """Yield each wanted row whose audio is as it was, its place, and all its unchanged inputs."""
    store, recipe = open_store(folder), manifest["recipe"]
    source = store._source
    as_json = [name for name, field in source.schema.items() if field.kind == "json"]
    salt, text = digest_json(settings(recipe), as_json, None), recipe["text"] or {}
    columns = store.fields[: store.fields.index("seconds")]  # the features come after these
    index = Shard(folder / manifest["index"]["file"]).batch
    shards = [Shard(folder / entry["file"]) for entry in manifest["shards"]]
    same_blanks = text.get("blank") == (job.tokenizer and job.tokenizer.blank)
    files = {span[0] for span in wanted}
    for i in np.flatnonzero([path in files for path in store["audio"]]):
        shard, at = shards[index["#shard"][i].as_py()], index["#row"][i].as_py()
        item = {name: source.values(name, np.array([i]))[0] for name in columns}
        ids = item["tokens"][1::2] if text.get("blank") else item["tokens"] if text else ()
        symbols = tuple(text["symbols"][each] for each in ids)
        times = (None if np.isnan(t := item.get(key, np.nan)) else t for key in ("start", "end"))
        for row in wanted.get((item["audio"], *times), ()):
            timing = job.inputs[row]["timing"] if "durations" in recipe["extractors"] else None
            inputs = {"symbols": symbols, "timing": timing}
            found = _hash(salt, dict(item), inputs, job.stamp(row), Counter())
            if found == shard.batch["#source"][at].as_py():
                same_text = same_blanks and symbols == job.inputs[row]["symbols"]
                valid = {"audio", "rate", "timing", "mel_length", *["symbols"] * same_text}
                yield row, shard, at, valid
