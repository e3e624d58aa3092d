"""Stores of format version 1, whose shards hold whole items under one hash of all their inputs.

Those hashes are computed here as that version did. If an item's hash still holds for its audio
file, the stored features are taken over instead of being computed.
"""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ttskit.errors import DataError
from ttskit.fields import Item
from ttskit.store.recipe import Recipe, settings
from ttskit.store.rows import Job, digest_json, stamp
from ttskit.store.shards import Shard, is_intact, read_manifest
from ttskit.store.store import open_store, source_of

_LABELS = ("speaker_id", "language_id", "tokens")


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
    adopted: dict[int, Item] = {}
    for folder, manifest in _old_stores(folders if rows else ()):
        old = manifest["recipe"]
        if all(old[key] == recipe[key] for key in ("mel", "sample_rate", "dtype")):
            with contextlib.suppress(DataError, OSError):  # a damaged store is computed again
                wanted = {job.spans[row]: row for row in rows if row not in adopted}
                adopted |= _adopt_from(folder, manifest, job, wanted)
    return adopted


def _adopt_from(folder: Path, manifest: Any, job: Job, wanted: dict[Any, int]) -> Any:
    store, recipe = open_store(folder), manifest["recipe"]
    source: Any = source_of(store)
    as_json = [name for name, field in source.schema.items() if field.kind == "json"]
    salt = digest_json(settings(recipe), as_json, None)
    columns = store.fields[: store.fields.index("seconds")]  # the features come after these
    index = Shard(folder / manifest["index"]["file"]).batch
    shards = [Shard(folder / entry["file"]) for entry in manifest["shards"]]
    text = recipe["text"]
    blank = bool(text and text["blank"])
    intact: dict[Shard, bool] = {}
    for i, (number, at) in enumerate(zip(index["#shard"].to_pylist(), index["#row"].to_pylist())):
        item = {name: source.values(name, np.array([i]))[0] for name in columns}
        times = (None if np.isnan(t := item.get(key, np.nan)) else t for key in ("start", "end"))
        if (row := wanted.get((item["audio"], *times))) is None:
            continue
        shard, ids = shards[number], item["tokens"][blank :: 1 + blank] if text else ()
        timing = job.inputs[row]["timing"] if "durations" in recipe["extractors"] else None
        inputs = {"symbols": tuple(text["symbols"][i] for i in ids), "timing": timing}
        if _hash(salt, item, inputs, Counter()) != shard.batch["#source"][at].as_py():
            continue
        if shard not in intact:
            intact[shard] = is_intact(shard.path, shard.data)
        # The hash vouches for the audio and the timing; the text may have been edited since.
        same = inputs["symbols"] == job.inputs[row]["symbols"] and blank == bool(
            job.tokenizer and job.tokenizer.blank
        )
        valid = {"audio", "rate", "timing", *["symbols"] * same}
        for name, extractor in job.extractors.items():
            made = name in store.fields[len(columns) :] and valid.issuperset(extractor.needs)
            if made and extractor.version == recipe["extractors"].get(name) and intact[shard]:
                valid.add(name)
        yield row, {name: shard.view(name, at) for name in valid & job.extractors.keys()}
