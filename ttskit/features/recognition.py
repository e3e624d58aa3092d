"""Speech recognisers behind one call, and the cache of what a named model heard."""

import contextlib
import hashlib
import os
import re
import unicodedata
from collections.abc import Callable
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from ttskit import audio
from ttskit.errors import require
from ttskit.files import cache_folder, write_atomic
from ttskit.parallel import resolve_device

Asr = str | os.PathLike[str] | Callable[..., Any]  # a model's name, a pipeline or a function
Recognizer = Callable[..., str]  # (wave, rate, language="") to what is said

_MAX_SECONDS = 30  # the most that Whisper takes at once
_WHISPER_CODES = {"nb": "no", "jv": "jw", "fil": "tl", "cmn": "zh"}  # where corpora use others


def open_recognizer(asr: Asr) -> Recognizer:
    """Return a function from a mono wave `(samples,)`, its rate and its language to text.

    `asr` is a model's name or folder, a transformers pipeline, or a function from
    `{"raw": wave, "sampling_rate": 16000}` to a string or `{"text": ...}`. A named model is loaded
    only for a clip that it has not heard before. Call the result from one thread.

    >>> hear = open_recognizer(lambda inputs: f" {len(inputs['raw'])} samples")
    >>> hear(np.zeros(8000, np.float32), 8000)
    '16000 samples'
    """
    if callable(asr):
        return partial(_hear, asr)
    if not isinstance(asr, str | os.PathLike):
        raise TypeError(
            f"asr={asr!r} is no recogniser. Give a model's name, such as "
            "'openai/whisper-small', a transformers pipeline or a function."
        )
    name = os.path.expanduser(asr)
    # A folder's name says nothing about a model that was trained further, but its files do.
    files = sorted(Path(name).iterdir()) if os.path.isdir(name) else []
    version = repr([(str(file.resolve()), file.stat().st_mtime_ns) for file in files])
    return partial(_recall, name, version)


def _recall(name: str, version: str, wave: np.ndarray, rate: int, language: str = "") -> str:
    """Return what a named model hears, from the cache if it has heard these samples before."""
    digest = hashlib.sha256(repr((name, version, rate, _code(language))).encode())
    digest.update(np.ascontiguousarray(wave, np.float32).data)
    key = digest.hexdigest()
    path = cache_folder() / "heard" / key[:2] / key[2:32]
    with contextlib.suppress(OSError, UnicodeError):
        return path.read_bytes().decode()
    heard = _hear(_load(name, version), wave, rate, language)
    with contextlib.suppress(OSError):  # the cache may be read-only, or cleared at any time
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomic(path, heard.encode())
    return heard


@lru_cache(maxsize=1)
def _load(name: str, version: str) -> Any:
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


def _hear(asr: Callable[..., Any], wave: np.ndarray, rate: int, language: str = "") -> str:
    wanted = getattr(getattr(asr, "feature_extractor", None), "sampling_rate", 16_000)
    wave = audio.resample(wave, rate, wanted)
    pieces = np.array_split(wave, max(-(-len(wave) // (_MAX_SECONDS * wanted)), 1))
    options = _tell_language(asr, language)
    results = [asr({"raw": piece, "sampling_rate": wanted}, **options) for piece in pieces]
    return " ".join((r if isinstance(r, str) else r["text"]).strip() for r in results)


def _code(language: str) -> str:
    """Return "en" for "EN", "en-US" and "en_GB"."""
    code = re.split("[-_]", language.strip().lower())[0]
    return _WHISPER_CODES.get(code, code)


def _tell_language(asr: Any, language: str) -> dict[str, Any]:
    """Return the options that give Whisper a language that it knows, unless it was given one."""
    config = getattr(getattr(asr, "model", None), "generation_config", None)
    known = getattr(config, "lang_to_id", None)
    given = getattr(asr, "_forward_params", {})  # where a pipeline keeps its `generate_kwargs`
    preset = getattr(config, "language", None) or "language" in given
    if not known or preset or not getattr(config, "is_multilingual", True):
        return {}
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    code = TO_LANGUAGE_CODE.get(_code(language), _code(language))  # a name, such as "German"
    return {"generate_kwargs": {"language": code}} if f"<|{code}|>" in known else {}


def letters(text: str) -> str:
    """Return what is spoken of a text: no case, spaces or punctuation.

    >>> letters("“Yes,” she said.")
    'yesshesaid'
    """
    return "".join(filter(_is_spoken, unicodedata.normalize("NFC", text).casefold()))


@cache
def _is_spoken(character: str) -> bool:
    return unicodedata.category(character)[0] in "LMN"  # marks are the vowels of Indic scripts
