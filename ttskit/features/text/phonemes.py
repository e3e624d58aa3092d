"""IPA from eSpeak NG, one code point a symbol, as Piper and VITS voices use it."""

import unicodedata

from ttskit.espeak import phonemize

WORD_GAP = "|"  # a space could not stand in space-separated text


def split_phonemes(text: str, language: str) -> list[str]:
    """Return the IPA letters, stress marks, punctuation and word gaps of a text."""
    return list(unicodedata.normalize("NFD", phonemize(text, language).replace(" ", WORD_GAP)))
