"""`prepare`: work out what a store should hold, and compute only what it lacks."""

import contextlib
import os
import warnings
from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from ttskit.corpus import Corpus
from ttskit.corpus.table import STRINGS, TIMES
from ttskit.errors import DataError, check_choice
from ttskit.features.driver import digest_json
from ttskit.features.durations import open_timings
from ttskit.features.extractors import Feature, built_in, from_feature
from ttskit.features.mel import MelLike, resolve_mel
from ttskit.fields import STANDARD_FIELDS
from ttskit.files import StrPath, cache_folder, local_path
from ttskit.store import legacy
from ttskit.store.building import build
from ttskit.store.cache import cached_folders
from ttskit.store.recipe import Recipe, differences, merge, settings
from ttskit.store.rows import Job
from ttskit.store.shards import read_manifest
from ttskit.store.store import Store, open_store
from ttskit.store.writing import check_recipe, claim, sweep
from ttskit.text import Tokenizer, tokenizer

_RESERVED = {*STANDARD_FIELDS, *STRINGS, *TIMES, "speaker_id", "language_id"}


class _Default(str):
    """Marks a default value, so that `like=` overrides it but not an explicit argument."""


_HIFIGAN, _CHARACTERS, _FLOAT32 = map(_Default, ("hifigan", "characters", "float32"))


def prepare(
    corpus: Corpus,
    out: StrPath | None = None,
    *,
    mel: MelLike | None = _HIFIGAN,
    text: str | Tokenizer | Recipe | None = _CHARACTERS,
    pitch: bool | None = None,
    energy: bool | None = None,
    wave: bool | None = None,
    codec: Any = None,
    durations: Any = None,
    features: Mapping[str, Feature] | None = None,
    sample_rate: int | None = None,
    dtype: Any = _FLOAT32,
    like: Store | Recipe | StrPath | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    errors: str = "raise",
    overwrite: bool = False,
) -> Store:
    """Compute a corpus's features, save them in the folder `out` or the cache, and open them.

    A later call computes only the values whose inputs have changed. Each item gets `tokens` (N,)
    from the tokenizer `text`, and `mel` (T, C) stored as `dtype`; `None` leaves either out. Other
    options add `pitch` (T,) in Hz, `energy` (T,), `wave` (S,) at the mel's rate or `sample_rate`,
    `codes` (T, K) from `codec`, `durations` (N,) in frames, and a field for each of `features`.

    `like` is another store, or its recipe: its ids are kept, and its settings become the defaults.
    `workers` is the number of threads, one for each core by default, and `executor` sends the work
    to a cluster instead. `errors="skip"` leaves bad rows out, and lists them in `store.skipped`.

    >>> import ttskit as tk
    >>> store = prepare(tk.demo_corpus()[:3], mel="vocos", text="english")
    >>> len(store), store[0]["mel"].shape[1], store.recipe["sample_rate"]
    (3, 100, 24000)
    """
    check_choice("errors", errors, ("raise", "skip"))
    if not isinstance(corpus, Corpus):
        raise TypeError(f"prepare takes a Corpus, not {corpus!r:.60}. Use read_corpus(path).")
    if not len(corpus):
        raise DataError("The corpus is empty. Check the selection or the split that made it.")
    model = {} if like is None else _find_recipe(like)
    timings = None if durations is None else open_timings(durations, corpus)
    has_phones = timings is not None and timings.version.startswith("textgrid")
    had_phones = model.get("extractors", {}).get("durations", "").startswith("textgrid")
    if had_phones and not has_phones and text is _CHARACTERS:
        raise ValueError("The tokens of like= are the phones of TextGrids. Pass durations= too.")
    if has_phones and text in ("english", "bytes"):
        raise ValueError(f"The TextGrids' phones become the tokens, so leave out text={text!r}.")
    if has_phones and not model and text is _CHARACTERS:
        text = "symbols"
    mel, text, dtype = (
        model[key] if model and isinstance(value, _Default) else value
        for key, value in {"mel": mel, "text": text, "dtype": dtype}.items()
    )
    pitch, energy, wave = (
        key in model.get("extractors", ()) if value is None else bool(value)
        for key, value in {"pitch": pitch, "energy": energy, "wave": wave}.items()
    )
    config = None if mel is None else resolve_mel(mel)
    check_choice("dtype", np.dtype(dtype).name, ("float32", "float16"))
    if config is None and (pitch or energy or durations is not None):
        raise ValueError("pitch, energy and durations count a mel's frames, so they need mel=.")
    if text is None and durations is not None:
        raise ValueError("durations count each token's frames, so they need text=.")
    if config and sample_rate not in (None, config.sample_rate):
        raise ValueError(f"sample_rate={sample_rate}, but this mel is at {config.sample_rate} Hz.")
    if codec is not None and not (callable(codec) and hasattr(codec, "sample_rate")):
        raise TypeError("codec= takes a callable on a list of waves, with a sample_rate attribute.")
    sample_rate = config.sample_rate if config else sample_rate or model.get("sample_rate")
    sample_rate = sample_rate or getattr(codec, "sample_rate", None)
    if wave and not sample_rate:
        sample_rate = _first_rate(corpus, errors == "skip")

    table, dtype = None if text is None else tokenizer(text), np.dtype(dtype).name
    extractors = built_in(
        config, sample_rate, dtype, pitch=pitch, energy=energy, wave=wave, codec=codec,
        timings=timings, blank=table.symbols[0] if table and table.blank else None,
    )  # fmt: skip
    for name, feature in (features or {}).items():
        if not str(name).isidentifier() or name in _RESERVED or name.endswith("_lengths"):
            raise ValueError(f"A feature cannot be named {name!r}. Choose a word of your own.")
        extractors[name] = from_feature(name, feature, sample_rate, list(extractors))
    versions = {name: each.version for name, each in extractors.items() if each.version}
    fixed = {"mel": config and asdict(config), "sample_rate": sample_rate, "dtype": dtype}
    fixed |= {"extractors": versions}
    job = Job(corpus, extractors, table, timings, errors == "skip")
    store = _update(job, fixed, model, _folders(like), out, overwrite, workers, executor)
    if store.skipped:
        warnings.warn(
            f"Left out {len(store.skipped):,} of {len(corpus):,} rows, which store.skipped lists. "
            f"The first: {store.skipped[0]}",
            stacklevel=2,
        )
    return store


def _first_rate(corpus: Corpus, skip: bool) -> int:
    """Return the sample rate of the first row, or with `skip` of the first that can be read."""
    for row in range(len(corpus)) if skip else ():
        with contextlib.suppress(DataError):
            return corpus.load_audio(row)[1]
    return corpus.load_audio(0)[1]


def _find_recipe(like: Store | Recipe | StrPath) -> Recipe:
    found = open_store(like) if isinstance(like, str | os.PathLike) else like
    recipe = found.recipe if isinstance(found, Store) else found
    if not isinstance(recipe, dict) or "extractors" not in recipe:
        raise ValueError("like= takes a store that prepare made, its folder or its recipe.")
    return recipe


def _folders(like: Any) -> list[Path]:
    if isinstance(like, Store):
        return list(like.path) if isinstance(like.path, tuple) else [like.path]
    return [local_path(like)] if isinstance(like, str | os.PathLike) else []


def _find_aligner(recipe: Recipe, folders: list[Path]) -> str | None:
    """Return the aligner of the first of these stores that has one for the recipe's tokenizer."""

    def kind(recipe: Recipe) -> list[object]:
        return [recipe["extractors"]["durations"], *map(recipe["text"].get, ("name", "g2p"))]

    for folder in folders:
        with contextlib.suppress(DataError, OSError):
            manifest = read_manifest(folder)
            if "aligner" in manifest and kind(manifest["recipe"]) == kind(recipe):
                return manifest["aligner"]
    return None


def _update(
    job: Job,
    fixed: Recipe,
    like: Recipe,
    like_folders: list[Path],
    out: StrPath | None,
    overwrite: bool,
    workers: int | None,
    executor: Executor | None,
) -> Store:
    """Return the job's store: the one that is there if it is up to date, or else a new one."""
    recipe, rows = job.learn_tables(fixed, like), job.digest_rows()
    if out is None:
        folder = (
            cache_folder() / digest_json(settings(recipe))[:12] / digest_json(recipe, rows)[:12]
        )
    else:
        folder = local_path(out).resolve()
    with claim(folder) as ours:
        if (old := ours.manifest) and out is not None:
            base = old["recipe"]  # a named folder's tables go on from those already there
            if like:
                base = like if differences(base, like) else merge(like, base)
            recipe = job.learn_tables(fixed, base)
            if not overwrite:  # a field may be added, since that loses nothing
                added = recipe["extractors"] | old["recipe"].get("extractors", {})
                check_recipe(folder, old["recipe"] | {"extractors": added}, recipe)
        donors, notes = cached_folders() if out is None else [], {}
        if recipe["extractors"].get("durations", "").startswith("learn"):
            notes["aligner"] = job.fit(_find_aligner(recipe, [*like_folders, folder]), workers)
        job.find_keys(recipe)
        fields = [(each.field.pad, each.field.axis) for each in job.extractors.values()]
        notes["sources"] = digest = digest_json(recipe, fields, rows, job.digest_keys(), job.faults)
        if old and old.get("sources") == digest:
            current: Path | None = folder
        else:
            current = legacy.find_current(job, recipe, [folder, *donors])
        repairing = False
        try:
            store = open_store(current or folder) if current or old else None
        except DataError as error:
            warnings.warn(f"Repairing the store: {str(error).split('. ')[0]}.", stacklevel=3)
            store, repairing = None, True
        # Rows that were left out are tried again, since their fault may have passed.
        if store and current and (not store.skipped or (job.skip and ours.unlocked)):
            if not ours.unlocked:
                sweep(folder, old)
            return store
        ours.require_lock()
        del store  # Windows cannot delete a file that is mapped
        return build(job, recipe, folder, donors, repairing, workers, executor, notes)
