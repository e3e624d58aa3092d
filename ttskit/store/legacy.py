"""Stores of format version 1, whose shards hold whole items under one hash of all their inputs.

Those hashes are computed here as that version did. If an item's hash still holds for its audio
file, the stored features are taken over instead of being computed.
"""

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ttskit.errors import DataError
from ttskit.features.driver import digest_json
from ttskit.fields import Item
from ttskit.store.recipe import Recipe, settings
from ttskit.store.rows import Job, stamp
from ttskit.store.shards import Shard, is_intact, read_manifest
from ttskit.store.store import open_store, source_of

_LABELS = ("speaker_id", "language_id", "tokens")
# The settings in the recipe that a field depends on, if not on the mel's alone.
_SETTINGS = {"seconds": (), "codes": (), "wave": ("sample_rate",), "mel": ("mel", "dtype")}


def _old_stores(folders: Iterable[Path]) -> Iterator[tuple[Path, dict[str, Any]]]:
    for folder in dict.fromkeys(folders):
        with contextlib.suppress(DataError, OSError):
            if (manifest := read_manifest(folder))["version"] == 1 and "sources" in manifest:
                yield folder, manifest


def _hash(salt: str, item: Item, inputs: Item, copies: Counter[str]) -> str:
    labels = {name: item.pop(name) for name in _LABELS[: 2 + bool(inputs["symbols"])]}
    timing = inputs["timing"]
    content = digest_json(item, inputs["symbols"] or None, timing and timing.key)
    copies[content] += 1
    return digest_json(salt, content, copies[content], labels, stamp(item["audio"]))


def find_current(job: Job, recipe: Recipe, folders: Iterable[Path]) -> Path | None:
    """Return a folder whose old store is just what the job would make, to leave it as it is."""
    for folder, manifest in _old_stores(folders):
        if manifest["recipe"] == recipe:
            salt, copies = (
                digest_json(settings(manifest["recipe"]), job.json_columns, None),
                Counter[str](),
            )
            rows = zip(job.keys, job.items())
            hashes = {row: _hash(salt, item, job.inputs[row], copies) for row, item in rows}
            if manifest["sources"] == digest_json(manifest["recipe"], hashes, job.faults):
                return folder
    return None


def adopt(
    job: Job, recipe: Recipe, folders: Iterable[Path], rows: Sequence[int]
) -> dict[int, Item]:
    """Return the values that old stores hold for these rows, as views of their shards."""
    adopted, wanted = defaultdict[int, Item](dict), defaultdict[Any, list[int]](list)
    for row in rows:
        wanted[job.spans[row]].append(row)
    for folder, manifest in _old_stores(folders if rows else ()):
        old, fitting = manifest["recipe"], set()
        for name, extractor in job.extractors.items():
            same = all(old[key] == recipe[key] for key in _SETTINGS.get(name, ("mel",)))
            if same and extractor.version == old["extractors"].get(name):
                fitting.add(name)
        with contextlib.suppress(DataError, OSError):  # a damaged store is computed again
            for row, shard, at, valid in _find_unchanged(folder, manifest, job, wanted):
                for name, extractor in job.extractors.items():
                    if name in fitting and name in shard.schema and valid >= set(extractor.needs):
                        adopted[row][name] = shard.view(name, at)
                        valid.add(name)
    return adopted


def _find_unchanged(
    folder: Path, manifest: Any, job: Job, wanted: dict[Any, list[int]]
) -> Iterator[tuple[int, Shard, int, set[str]]]:
    """Yield each wanted row whose audio is as it was, its place, and all its unchanged inputs."""
    store, recipe = open_store(folder), manifest["recipe"]
    source: Any = source_of(store)
    as_json = [name for name, field in source.schema.items() if field.kind == "json"]
    salt, text = digest_json(settings(recipe), as_json, None), recipe["text"] or {}
    columns = store.fields[: store.fields.index("seconds")]  # the features come after these
    index = Shard(folder / manifest["index"]["file"]).batch
    shards = [Shard(folder / entry["file"]) for entry in manifest["shards"]]
    intact = functools.cache(lambda shard: is_intact(shard.path, shard.data))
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
            found = _hash(salt, dict(item), {"symbols": symbols, "timing": timing}, Counter())
            if found == shard.batch["#source"][at].as_py() and intact(shard):
                same_text = same_blanks and symbols == job.inputs[row]["symbols"]
                yield (
                    row,
                    shard,
                    at,
                    {"audio", "rate", "timing", "mel_length", *["symbols"] * same_text},
                )
