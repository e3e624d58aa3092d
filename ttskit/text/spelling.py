"""Comparing what is written with what was heard, whatever the case, spaces and punctuation."""

import re
import unicodedata
from collections.abc import Callable
from functools import cache
from typing import Any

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
_IGNORED = re.compile(
    "['’‘ʼ`\u00ad\u200c-\u200f\u0591-\u05bd\u05c1\u05c2\u0640\u064b-\u0652\u0670]"
)
_VARIANTS = str.maketrans("كيىأإآё", "کییاااе")  # Arabic, Persian and Russian write either
_THOUSANDS = re.compile(r"(?<!\d)\d{1,3}(?:[., ]\d{3})+(?!\d)")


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
    """Return a text's letters, spelt one way and with numbers as words, to compare with another's.

    >>> spell("In 1,455."), spell("25 Äpfel", "de"), spell("學習")
    ('infourteenfiftyfive', 'fünfundzwanzigäpfel', '学习')
    """
    text = re.sub(r"(?<=\d),(?=\d{3})", "", _normalize(text, parse_language(language).code))
    text = re.sub("[0-9]+", lambda digits: year_or_cardinal(digits[0]), text)
    return letters(_IGNORED.sub("", text))


def mismatch(text: str, heard: str, language: str = "") -> float:
    """Return the edit distance between two texts' letters, divided by the longer one's length.

    >>> mismatch("Good day.", "good day sirs and")
    0.5
    """
    from rapidfuzz.distance import Levenshtein

    return Levenshtein.normalized_distance(spell(text, language), spell(heard, language))


def split_words(text: str, language: str = "") -> list[str]:
    """Return the words that error rates count, without case or punctuation.

    Numbers are spelt out, and in English so are titles. A text in Latin letters that has no
    `language` is taken for English.

    >>> split_words("Mr. Lee's 21st, 5% off!")
    ['mister', 'lees', 'twenty', 'first', 'five', 'percent', 'off']
    >>> split_words("我用 Wi-Fi。", "zh")
    ['我', '用', 'wi', 'fi']
    """
    code = parse_language(language).code
    text = _normalize(text, code)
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


def _normalize(text: str, code: str) -> str:
    """Return a text in lower case, with one form of each letter, and numbers as in its language."""
    text = unicodedata.normalize("NFKC", text).replace("İ", "i")
    text = text.replace("I", "ı") if code in ("tr", "az") else text.replace("ı", "i")
    text = text.casefold().translate(_VARIANTS)
    if code != "ja" and re.search("[\u3400-\u9fff]", text):
        text = _load_simplifier()(text)
    if code not in ("", "en"):
        text = _THOUSANDS.sub(lambda number: re.sub(r"\D", "", number[0]), text)
        text = re.sub(r"\d+", lambda digits: _read_number(digits[0], code), text)
    return text


@cache
def _load_simplifier() -> Callable[[str], str]:
    from opencc import OpenCC

    return OpenCC("t2s").convert  # from traditional to simplified Chinese


@cache
def _load_numbers(code: str) -> Any:
    from unicode_rbnf import RbnfEngine

    return RbnfEngine.for_language("no" if code == "nb" else code)


@cache
def _read_number(digits: str, code: str) -> str:
    """Return a whole number in words, or its digits if there are no rules for it."""
    from unicode_rbnf.engine import RbnfError

    year = code in ("da", "de", "nb", "nl", "sv") and re.fullmatch("1[1-9]..", digits)
    rules = ["spellout-numbering-year"] if year else None  # "neunzehnhundert..."
    try:
        found = _load_numbers(code).format_number(int(digits), ruleset_names=rules)
    except (RbnfError, ValueError):
        return digits
    return unicodedata.normalize("NFKC", found.text).casefold().translate(_VARIANTS)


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
