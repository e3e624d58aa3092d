"""`prepare`: from its options to the extractors and the recipe of a store."""

import contextlib
import os
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from ttskit import audio
from ttskit.corpus import Corpus
from ttskit.corpus.table import STRINGS, TIMES
from ttskit.errors import DataError, check_choice
from ttskit.features.durations import open_timings
from ttskit.features.extractors import Feature, built_in, from_feature
from ttskit.features.mel import MelLike, resolve_mel
from ttskit.fields import STANDARD_FIELDS
from ttskit.files import StrPath
from ttskit.store.recipe import Recipe
from ttskit.store.rows import Job
from ttskit.store.store import Store, open_store
from ttskit.store.updating import update
from ttskit.text import Tokenizer, tokenizer
from ttskit.text.pretrained import is_pretrained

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
    speakers: Sequence[str] | None = None,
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

    `speakers` lists the speakers' names in the order of their ids, which is otherwise sorted.
    `like` is another store, or its recipe: its ids are kept, and its settings become the defaults.
    `workers` is the number of threads, one for each core by default, and `executor` sends the work
    to a cluster instead. `errors="skip"` leaves bad rows out, and lists them in `store.skipped`.
    `overwrite=True` allows other settings in `out`, or the loss of most of its rows.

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
    model, like_folders = ({}, []) if like is None else _open_like(like)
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
        sample_rate = _common_rate(corpus)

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
    if speakers is not None:
        fixed["speakers"] = names = list(map(str, speakers))
        if isinstance(speakers, str | set | Mapping) or len(set(names)) < len(names):
            raise ValueError("speakers= takes a list of different names, in the order of the ids.")
    job = Job(corpus, extractors, table, timings, errors == "skip", workers, executor)
    store = update(job, fixed, model, like_folders, out, overwrite)
    store._mapped.pretrained = text if is_pretrained(text) else None
    if store.skipped:
        warnings.warn(
            f"Left out {len(store.skipped):,} of {len(corpus):,} rows, which store.skipped lists. "
            f"The first: {store.skipped[0]}",
            stacklevel=2,
        )
    return store


def _common_rate(corpus: Corpus) -> int:
    """Return the sample rate that all rows share. Those that cannot be read are reported later."""
    examples = {}
    for source in dict.fromkeys(corpus["audio"]):
        with contextlib.suppress(DataError):
            examples[audio.read_header(source).rate] = source
    if len(examples) > 1:
        rates = ", ".join(f"{rate} Hz in {source}" for rate, source in examples.items())
        raise DataError(f"The clips have several rates: {rates}. Choose one with sample_rate=.")
    return next(iter(examples)) if examples else corpus.load_audio(0)[1]


def _open_like(like: Store | Recipe | StrPath) -> tuple[Recipe, list[Path]]:
    """Return the recipe of `like`, and its folders if it has any."""
    found = open_store(like) if isinstance(like, str | os.PathLike) else like
    recipe, path = (found.recipe, found.path) if isinstance(found, Store) else (found, ())
    if not isinstance(recipe, dict) or "extractors" not in recipe:
        raise ValueError("like= takes a store that prepare made, its folder or its recipe.")
    return recipe, [path] if isinstance(path, Path) else list(path)
