"""Speech recognition: any recogniser as an extractor, and `transcribe`."""

import os
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from ttskit import audio
from ttskit.corpus import Corpus
from ttskit.errors import require
from ttskit.features.extractors import NO_KEY, Extractor
from ttskit.features.measuring import measure_clips
from ttskit.parallel import resolve_device
from ttskit.text.languages import match_language
from ttskit.text.spelling import letters as letters

Asr = str | os.PathLike[str] | Callable[..., Any]  # a model's name, a pipeline or a function

VERSION = 1  # raise it when a model would hear other words, so that cached transcripts are redone
_MAX_SECONDS = 30  # the most that Whisper takes at once


def transcribe(corpus: Corpus, asr: Asr) -> Corpus:
    """Return the corpus with its empty texts filled in by a speech recogniser.

    `asr` is a model's name or folder, a transformers pipeline, or a function from
    `{"raw": wave, "sampling_rate": 16000}` to a string or `{"text": ...}`. Whisper is told each
    row's `language`. Transcripts are cached when `asr` is a name or a folder.

    >>> from ttskit import demo_corpus
    >>> corpus = demo_corpus()[:2].with_columns(text=["Typed.", ""])
    >>> list(transcribe(corpus, lambda inputs: "Heard.")["text"])
    ['Typed.', 'Heard.']
    """
    texts, extractors = corpus["text"], {"heard": recognizer(asr)}
    empty = np.flatnonzero([not text.strip() for text in texts])
    texts[empty] = measure_clips(corpus[empty], extractors, label="Transcribing")["heard"]
    return corpus.with_columns(text=texts)


def recognizer(asr: Asr) -> Extractor:
    """Return the extractor of a clip's transcript. Run it as "heard", so that the cache is shared.

    A named model is loaded only when a clip's transcript is not in the cache.
    """
    # A batch size keeps it in the caller's thread: a model is not safe across threads.
    extractor = partial(Extractor, needs=("audio", "rate", "language"), batch_size=1)
    if callable(asr):
        return extractor(partial(_hear_all, lambda: asr), version=NO_KEY)
    if not isinstance(asr, str | os.PathLike):
        raise TypeError(
            f"asr={asr!r} is not a speech recogniser. Give a model's name, such as "
            "'openai/whisper-small', a transformers pipeline or a function."
        )
    name = os.path.expanduser(asr)
    # A model in a folder may be trained further, so its files' times are part of the cache key.
    files = sorted(Path(name).iterdir()) if os.path.isdir(name) else []
    state = repr([(str(file.resolve()), file.stat().st_mtime_ns) for file in files])
    load = partial(_load, name, state)
    return extractor(partial(_hear_all, load), version=VERSION, settings=[name, state])


@lru_cache(maxsize=1)
def _load(name: str, state: str) -> Any:
    transformers = require("transformers", f"asr={name!r}")
    try:
        # Greedy search: the default of five beams costs several times as much.
        return transformers.pipeline(
            "automatic-speech-recognition", name, device=resolve_device("auto"), num_beams=1
        )
    except (OSError, ValueError) as error:
        raise OSError(
            f"asr={name!r} cannot be loaded. Check the name, as in 'openai/whisper-small', and "
            f"download it while online (hf download {name}), or give the folder that holds it. "
            f"transformers says: {str(error).splitlines()[0]}"
        ) from error


def _hear_all(load: Callable[[], Any], *clips: list[Any]) -> list[str]:
    return [hear(load(), *clip) for clip in zip(*clips)]


def hear(asr: Callable[..., Any], wave: np.ndarray, rate: int, language: str = "") -> str:
    """Return what a pipeline or a function hears in a mono wave `(samples,)`."""
    wanted = getattr(getattr(asr, "feature_extractor", None), "sampling_rate", 16_000)
    wave = audio.resample(wave, rate, wanted)
    pieces = np.array_split(wave, max(-(-len(wave) // (_MAX_SECONDS * wanted)), 1))
    options = _tell_language(asr, language)
    results = [asr({"raw": piece, "sampling_rate": wanted}, **options) for piece in pieces]
    return " ".join((r if isinstance(r, str) else r["text"]).strip() for r in results)


def _tell_language(asr: Any, language: str) -> dict[str, Any]:
    """Return the options that give Whisper a language that it knows, unless it was given one."""
    config = getattr(getattr(asr, "model", None), "generation_config", None)
    known = getattr(config, "lang_to_id", None)
    given = getattr(asr, "_forward_params", {})  # where a pipeline keeps its `generate_kwargs`
    preset = getattr(config, "language", None) or "language" in given
    if not known or preset or not getattr(config, "is_multilingual", True):
        return {}
    code = match_language(language, [token.strip("<|>") for token in known])
    return {"generate_kwargs": {"language": code}} if code else {}
