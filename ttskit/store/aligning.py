"""`durations="learn"`: the aligner is learnt once and kept in the manifest, so no edit moves it."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ttskit.errors import DataError
from ttskit.features.durations import hmm
from ttskit.store.recipe import Recipe
from ttskit.store.rows import Job
from ttskit.store.shards import read_manifest
from ttskit.store.store import open_store


def find_aligner(
    job: Job, recipe: Recipe, given: Sequence[Path], cached: Sequence[Path], workers: int | None
) -> str:
    """Return the job's aligner as JSON.

    It is that of the first of the `given` stores to have one for this tokenizer; else that of the
    `cached` store with the most of these clips, if it has half of them; else a new one.
    """
    clips, best, most = {(source, start or 0) for source, start, _ in job.spans}, "", 0
    for folder in (*given, *cached):
        with contextlib.suppress(DataError, OSError):
            manifest = read_manifest(folder)
            if "aligner" not in manifest or _kind(manifest["recipe"]) != _kind(recipe):
                continue
            if folder in given:
                return manifest["aligner"]
            store = open_store(folder)
            starts = np.nan_to_num(store["start"]) if "start" in store.fields else [0] * len(store)
            shared = len(clips.intersection(zip(store["audio"], starts)))
            if shared > most and 2 * shared >= len(clips):
                best, most = manifest["aligner"], shared
    pairs = [(inputs["symbols"], job.spans[row]) for row, inputs in job.inputs.items()]
    return best or hmm.learn(pairs, workers or None).to_bytes().decode()


def _kind(recipe: Recipe) -> list[object]:
    """Return what two recipes must share for one aligner to serve both."""
    return [recipe["extractors"]["durations"], *map(recipe["text"].get, ("name", "g2p"))]
