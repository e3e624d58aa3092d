"""IPA from eSpeak NG, one code point a symbol, as Piper and VITS voices use it."""

import unicodedata
from collections.abc import Container

from ttskit.text.english import spell_amounts
from ttskit.text.espeak import phonemize

WORD_GAP = "|"  # a space could not stand in space-separated text


def split_phonemes(text: str, voice: str, table: Container[str] = ()) -> list[str]:
    """Return the IPA letters, stress marks, punctuation and word gaps of a text.

    A model's own `table` may have a space for the gap, and "ç" whole rather than in two parts.
    """
    spoken = phonemize(spell_amounts(text) if voice.startswith("en") else text, voice)
    if WORD_GAP in table or " " not in table:
        spoken = spoken.replace(" ", WORD_GAP)
    parts = unicodedata.normalize("NFD", spoken)
    whole = not all(part in table for part in parts) and all(char in table for char in spoken)
    return list(spoken if whole else parts)
