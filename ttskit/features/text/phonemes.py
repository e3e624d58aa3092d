"""IPA from eSpeak NG, one code point a symbol, as Piper and VITS voices use it."""

import re
import threading
import unicodedata
from functools import lru_cache
from typing import Any

from ttskit.errors import check_choice, require

WORD_GAP = "|"  # a space could not stand in space-separated text
_LOCK = threading.Lock()  # eSpeak keeps its state in globals


@lru_cache
def _open_espeak(language: str) -> Any:
    packages = "phonemizer espeakng-loader"
    loader = require("espeakng_loader", "The phonemes tokenizer", packages)
    espeak = require("phonemizer.backend.espeak.espeak", "The phonemes tokenizer", packages)
    espeak.EspeakWrapper.set_library(loader.get_library_path())
    espeak.EspeakWrapper.set_data_path(loader.get_data_path())
    check_choice("language", language, sorted(espeak.EspeakBackend.supported_languages()))
    return espeak.EspeakBackend(
        language, preserve_punctuation=True, with_stress=True, language_switch="remove-flags"
    )


def split_phonemes(text: str, language: str) -> list[str]:
    """Return the IPA letters, stress marks, punctuation and word gaps of a text."""
    text = re.sub(r"[\x00-\x1f]", " ", text)  # eSpeak would stop at a NUL
    with _LOCK:
        spoken = " ".join(_open_espeak(language).phonemize([text], strip=True))
    return list(unicodedata.normalize("NFD", WORD_GAP.join(spoken.split())))
