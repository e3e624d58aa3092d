"""Comparing what is written with what was heard, whatever the case, spaces and punctuation."""

import re
import unicodedata
from functools import cache

from ttskit.errors import DataError
from ttskit.text.english import join_english, split_english
from ttskit.text.languages import parse_language
from ttskit.text.numbers import year_or_cardinal

# Scripts written without spaces, to go between a pattern's brackets: Thai, Lao, Tibetan, Burmese,
# Khmer, kana and Han. Each of their letters counts as a word.
UNSPACED = (
    "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u31f0-\u31ff\u3400-\u9fff"
    "\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff"
)
# Apostrophes, invisible joiners, and the vowel points that Hebrew and Arabic usually leave out.
_IGNORED = re.compile("['’‘ʼ`\u00ad\u200c-\u200f\u0591-\u05bd\u05c1\u05c2\u0640\u064b-\u0652]")


class _Spoken(dict[int, int | None]):
    """A table for `str.translate` that keeps letters, digits and marks, such as Indic vowels."""

    def __missing__(self, code: int) -> int | None:
        self[code] = code if unicodedata.category(chr(code))[0] in "LMN" else None
        return self[code]


_SPOKEN = _Spoken()


def letters(text: str) -> str:
    """Return a text's letters and digits, in lower case.

    >>> letters("“Yes,” she said.")
    'yesshesaid'
    """
    return unicodedata.normalize("NFC", text).casefold().translate(_SPOKEN)


@cache
def is_unspaced(character: str) -> bool:
    """Tell whether a character belongs to a script that is written without spaces."""
    return bool(re.match(f"[{UNSPACED}]", character))


def spell(text: str, language: str = "") -> str:
    """Return a text's letters, with numbers as English words, since either may be heard.

    >>> spell("In 1,455.")
    'infourteenfiftyfive'
    """
    text = re.sub(r"(?<=\d),(?=\d{3})", "", text)
    return letters(re.sub("[0-9]+", lambda digits: year_or_cardinal(digits[0]), text))


def mismatch(text: str, heard: str, language: str = "") -> float:
    """Return the edit distance between two texts' letters, divided by the longer one's length.

    >>> mismatch("Good day.", "good day sirs and")
    0.5
    """
    from rapidfuzz.distance import Levenshtein

    return Levenshtein.normalized_distance(spell(text, language), spell(heard, language))


def split_words(text: str, language: str = "") -> list[str]:
    """Return the words that error rates count, without case or punctuation.

    In English, numbers and titles are spelt out. A text in Latin letters that has no `language`
    is taken for English.

    >>> split_words("Mr. Lee's 21st, 5% off!")
    ['mister', 'lees', 'twenty', 'first', 'five', 'percent', 'off']
    >>> split_words("我用 Wi-Fi。", "zh")
    ['我', '用', 'wi', 'fi']
    """
    text = unicodedata.normalize("NFKC", text).replace("İ", "i").casefold()
    code = parse_language(language).code
    if letters(text) and (code == "en" if code else _is_latin(text)):
        text = _spell_english(text)
    words, alone = [""], False
    for char in _IGNORED.sub("", text):
        kind = unicodedata.category(char)[0]
        if kind != "M":  # a mark belongs to the letter before it
            after, alone = alone, kind == "L" and is_unspaced(char)
            if after or alone or kind not in "LN":
                words.append("")
        if kind in "LMN":
            words[-1] += char
    return list(filter(None, words))


def _is_latin(text: str) -> bool:
    return not re.search("[^\x00-\u036f\u1e00-\u1eff]", letters(text))


def _spell_english(text: str) -> str:
    text = re.sub(r"\b(mrs?|dr)\b\.?", r"\1. ", text.replace("%", " percent").replace("&", " and "))
    text = re.sub("[{}]", " ", text)  # braces would be read as phones
    try:
        text = join_english(split_english(text))
    except DataError:  # digits around a colon that are no time of day
        text = join_english(split_english(text.replace(":", " ")))
    return re.sub(r"\b(hundred|thousand|[mb]illion),? and\b", r"\1", text)
