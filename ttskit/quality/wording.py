"""The words of a text, as error rates count them. docs/evaluation.md states these rules."""

import re
import unicodedata

from ttskit.features.recognition import letters
from ttskit.text.english import join_english, split_english
from ttskit.text.espeak import script_of

_UNSPACED = {"Chinese", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan"}
# Apostrophes, invisible joiners, and the vowel points that Hebrew and Arabic usually leave out.
_IGNORED = re.compile("['’‘ʼ`\u00ad\u200c-\u200f\u0591-\u05bd\u05c1\u05c2\u0640\u064b-\u0652]")


def is_english(text: str, language: str) -> bool:
    """Tell whether a row is English: by its language, or without one by its ASCII letters."""
    if not language:
        return letters(text).isascii()
    return re.split("[-_]", language.lower())[0] in ("en", "eng", "english")


def split_words(text: str, english: bool) -> list[str]:
    """Return a text's words, without case or punctuation. In `english`, numbers are spelt out.

    >>> split_words("Mr. Lee's 21st, 5% off!", english=True)
    ['mister', 'lees', 'twenty', 'first', 'five', 'percent', 'off']
    >>> split_words("我用 Wi-Fi。", english=False)
    ['我', '用', 'wi', 'fi']
    """
    text = unicodedata.normalize("NFKC", text).replace("İ", "i").casefold()
    if english and letters(text):
        text = _spell_out(text)
    words, alone = [""], False
    for char in _IGNORED.sub("", text):
        kind = unicodedata.category(char)[0]
        if kind != "M":  # a mark belongs to the letter before it
            after, alone = alone, script_of(char) in _UNSPACED
            if after or alone or kind not in "LN":
                words.append("")
        if kind in "LMN":
            words[-1] += char
    return list(filter(None, words))


def _spell_out(text: str) -> str:
    text = re.sub(r"\b(mrs?|dr)\b\.?", r"\1. ", text.replace("%", " percent").replace("&", " and "))
    text = re.sub("[{}]", " ", text)  # braces would be read as phones
    try:
        text = join_english(split_english(text))
    except ValueError:  # digits around a colon that are no time of day
        text = join_english(split_english(text.replace(":", " ")))
    return re.sub(r"\b(hundred|thousand|[mb]illion),? and\b", r"\1", text)
