"""Speech recognition: any recogniser as an extractor, and `transcribe`."""

import os
import re
import warnings
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from ttskit import audio
from ttskit.corpus import Corpus
from ttskit.errors import DataError, require
from ttskit.features.extractors import NO_KEY, Extractor
from ttskit.features.measuring import measure_clips
from ttskit.parallel import resolve_device
from ttskit.text.languages import match_language, parse_language

Asr = str | os.PathLike[str] | Callable[..., Any]  # a model's name, a pipeline or a function

VERSION = 1  # raise it when a model would hear other words, so that cached transcripts are redone
_MAX_SECONDS = 30  # the most that Whisper takes at once


def transcribe(corpus: Corpus, asr: Asr) -> Corpus:
    """Return the corpus with its empty texts filled in by a speech recogniser.

    `asr` is a model's name or folder, a transformers pipeline, or a function from
    `{"raw": wave, "sampling_rate": 16000}` to a string or `{"text": ...}`. Whisper is told each
    row's `language`. Transcripts are cached when `asr` is a name or a folder. The column
    `transcribed_by` names the recogniser in the rows that it filled.

    >>> from ttskit import demo_corpus
    >>> corpus = demo_corpus()[:2].with_columns(text=["Typed.", ""])
    >>> list(transcribe(corpus, lambda inputs: "Heard.")["text"])
    ['Typed.', 'Heard.']
    """
    texts, extractors = corpus["text"], {"heard": recognizer(asr)}
    empty = np.array([not text.strip() for text in texts], bool)
    texts[empty] = measure_clips(corpus[empty], extractors, label="Transcribing")["heard"]
    earlier = corpus["transcribed_by"] if "transcribed_by" in corpus.columns else ""
    names = np.where(empty, name_of(asr), earlier)
    return corpus.with_columns(text=texts, transcribed_by=names)


def name_of(asr: Asr) -> str:
    """Return a recogniser's name for the `transcribed_by` column, such as "whisper-small"."""
    if callable(asr):
        model = getattr(getattr(asr, "model", None), "name_or_path", "")
        asr = model or getattr(asr, "__name__", type(asr).__name__)
    return os.path.basename(os.path.abspath(asr))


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
        asr = transformers.pipeline(
            "automatic-speech-recognition", name, device=resolve_device("auto"), num_beams=1
        )
    except (OSError, ValueError) as error:
        raise OSError(
            f"asr={name!r} cannot be loaded. Check the name, as in 'openai/whisper-small', and "
            f"download it while online (hf download {name}), or give the folder that holds it. "
            f"transformers says: {str(error).splitlines()[0]}"
        ) from error
    if asr.device.type == "cpu":
        asr.model.float()  # half precision is several times slower there
    return asr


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
    """Return the options that tell Whisper a clip's language, unless it was set up with one."""
    config = getattr(getattr(asr, "model", None), "generation_config", None)
    given = getattr(asr, "_forward_params", {})  # where a pipeline keeps its `generate_kwargs`
    preset = getattr(config, "language", None) or "language" in given
    multilingual = getattr(config, "is_multilingual", True)
    tokens = getattr(config, "lang_to_id", None) if multilingual else ["en"]
    if not parse_language(language).code or preset or not tokens:
        return {}
    if code := match_language(language, [token.strip("<|>") for token in tokens]):
        return {"generate_kwargs": {"language": code}} if multilingual else {}
    problem = f"The recogniser {name_of(asr)!r} does not list the language {language!r}"
    if re.search("openai(/|--)whisper", getattr(asr.model, "name_or_path", "")):
        raise DataError(f"{problem}, so it would write wrong texts. Use a model trained on it.")
    # A fine-tuned model keeps OpenAI's list, whatever language it has learnt since.
    warnings.warn(f"{problem}. Unless it was fine-tuned on it, its texts are wrong.", stacklevel=1)
    return {}
