"""The English symbols and cleaners of Tacotron and FastSpeech.

`text_to_sequence` gives the original ids, misreadings included, since trained models depend on
them. `split_english` fixes those readings, and keeps unknown symbols so that they are reported.
"""
# ruff: noqa: SIM905

import re
import string
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache

from ttskit.errors import DataError, check_choice
from ttskit.text.numbers import cardinal, digit_by_digit, ordinal, year_or_cardinal

_VOWELS = "AA AE AH AO AW AY EH ER EY IH IY OW OY UH UW".split()
_CONSONANTS = "B CH D DH F G HH JH K L M N NG P R S SH T TH V W Y Z ZH".split()
_PHONES = [vowel + stress for vowel in _VOWELS for stress in ("", "0", "1", "2")] + _CONSONANTS
SYMBOLS = [
    *"_-!'(),.:;? ", *string.ascii_uppercase, *string.ascii_lowercase,
    *sorted(f"@{phone}" for phone in _PHONES),
]  # fmt: skip
_IDS = {symbol: index for index, symbol in enumerate(SYMBOLS) if index}

# Where Unidecode, which the original uses, differs from decomposition or from anyascii.
_ASCII = {
    "Æ": "AE", "Œ": "OE", "Ŋ": "NG", "ĸ": "k", "×": "x", "—": "--", "―": "--", "£": "PS",
    "€": "EUR", "¢": "C/", "°": "deg", "¼": " 1/4", "½": " 1/2", "¾": " 3/4", "©": "(c)",
    "®": "(r)", "™": "(tm)", "§": "SS", "\u200b": " ",
}  # fmt: skip
_ABBREVIATIONS = {
    "mrs": "misess", "mr": "mister", "dr": "doctor", "st": "saint", "co": "company",
    "jr": "junior", "maj": "major", "gen": "general", "drs": "doctors", "rev": "reverend",
    "lt": "lieutenant", "hon": "honorable", "sgt": "sergeant", "capt": "captain",
    "esq": "esquire", "ltd": "limited", "col": "colonel", "ft": "fort",
}  # fmt: skip
_CURRENCIES = {
    "$": ("dollar", "dollars", "cent", "cents"),
    "£": ("pound", "pounds", "penny", "pence"),
    "€": ("euro", "euros", "cent", "cents"),
}
_SCALES = {
    "k": "thousand", "m": "million", "mn": "million", "b": "billion", "bn": "billion",
    "t": "trillion", "tn": "trillion",
}  # fmt: skip
_MONEY = re.compile(
    rf"([$£€])([0-9.,]*[0-9])(?: ?(thousand|[mb]illion|trillion)\b|({'|'.join(_SCALES)})\b)?",
    re.IGNORECASE,
)
_TIME = re.compile(
    r"(?<![0-9])(?<![0-9][:.])([0-9]{1,2}):([0-5][0-9])(?!:?[0-9])(?=( ?[ap]\.?m\b)?)",
    re.IGNORECASE,
)
_DEGREES = re.compile(r"(?<![0-9.])([0-9.]*[0-9]) ?°(?: ?([cf])\b)?")
_DIGITS = r"(?<![0-9])([0-9]+)"  # a whole run: without the look-behind, a long one is quadratic
_THOUSANDS = re.compile(r"(?<=[0-9]),(?=[0-9])")

Cleaner = Callable[[str], str]


@lru_cache(maxsize=4096)
def _transliterate(char: str) -> str:
    from anyascii import anyascii

    if char in _ASCII:
        return _ASCII[char]
    return "" if unicodedata.category(char) == "So" else anyascii(char)  # notes, emoji and such


def _convert_to_ascii(text: str) -> str:
    return re.sub(r"[^\x00-\x7f]", lambda match: _transliterate(match[0]), text)


def _collapse_whitespace(text: str) -> str:
    return re.sub(r"\s+", " ", text)


def _read_money(sign: str, amount: str) -> str:
    unit, units, cent, cents = _CURRENCIES[sign]
    if amount.count(".") > 1:
        return f"{amount} {units}"
    whole, _, part = amount.partition(".")
    counts = [(whole.lstrip("0"), unit, units), (part.lstrip("0"), cent, cents)]
    words = [f"{count} {one if count == '1' else many}" for count, one, many in counts if count]
    return ", ".join(words) or f"zero {units}"


def _expand_numbers(text: str) -> str:
    if not re.search("[0-9]", text):
        return text
    text = _THOUSANDS.sub("", text)
    text = re.sub(r"£([0-9,]*[0-9])", r"\1 pounds", text)
    text = re.sub(r"\$([0-9.,]*[0-9])", lambda m: _read_money("$", m[1].replace(",", "")), text)
    text = re.sub(_DIGITS + r"\.([0-9]+)", r"\1 point \2", text)
    text = re.sub(_DIGITS + "(st|nd|rd|th)", lambda m: ordinal(m[1]), text)
    return re.sub(_DIGITS, lambda m: year_or_cardinal(m[1]), text)


def _expand_abbreviations(text: str) -> str:
    lower = text.casefold()
    for short, word in _ABBREVIATIONS.items():
        if f"{short}." in lower:
            text = re.sub(rf"\b{short}\.", word, text, flags=re.IGNORECASE)
    return text


_CLEANERS: dict[str, list[Cleaner]] = {
    "english_cleaners": [
        _convert_to_ascii, str.lower, _expand_numbers, _expand_abbreviations, _collapse_whitespace,
    ],
    "transliteration_cleaners": [_convert_to_ascii, str.lower, _collapse_whitespace],
    "basic_cleaners": [str.lower, _collapse_whitespace],
    "convert_to_ascii": [_convert_to_ascii],
    "lowercase": [str.lower],
    "expand_numbers": [_expand_numbers],
    "expand_abbreviations": [_expand_abbreviations],
    "collapse_whitespace": [_collapse_whitespace],
}  # fmt: skip


def _split(text: str, steps: list[Cleaner]) -> Iterator[str]:
    """Yield the cleaned characters outside braces, and the phones inside them."""
    position = 0
    while position < len(text):
        opening = text.find("{", position)
        closing = text.find("}", opening + 2)
        if min(opening, closing) < 0:
            opening = closing = len(text)
        plain = text[position:opening]
        for step in steps:
            plain = step(plain)
        yield from plain
        yield from (f"@{phone}" for phone in text[opening + 1 : closing].split())
        position = closing + 1


def text_to_sequence(text: str, cleaner_names: str | Iterable[str]) -> list[int]:
    """Return FastSpeech's ids for a text. Like the original, this drops unknown symbols.

    >>> text_to_sequence("Go {HH AW1 S} now.", ["english_cleaners"])
    [44, 52, 11, 106, 82, 131, 11, 51, 52, 60, 7]
    """
    steps = []
    for name in [cleaner_names] if isinstance(cleaner_names, str) else cleaner_names:
        check_choice("cleaner", name, _CLEANERS)
        steps += _CLEANERS[name]
    return [_IDS[symbol] for symbol in _split(text, steps) if symbol in _IDS]


def sequence_to_text(sequence: Iterable[int]) -> str:
    """Return the text that FastSpeech's ids spell, skipping unknown ones.

    >>> sequence_to_text([44, 52, 11, 106, 82, 131])
    'go {HH AW1 S}'
    """
    return join_english(SYMBOLS[i] for i in map(int, sequence) if 0 <= i < len(SYMBOLS))


def join_english(symbols: Iterable[str]) -> str:
    """Return symbols as text, with each run of phones in braces."""
    return "".join(f"{{{s[1:]}}}" if s[1:] else s for s in symbols).replace("}{", " ")


def _simplify(match: re.Match[str]) -> str:
    """Turn Latin letters and punctuation into ASCII, and leave the rest to be reported."""
    char = match[0]
    if char in "«»‹›":
        return '"'
    latin = unicodedata.name(char, "").startswith("LATIN")
    if latin or char in "…¡¿„‚´ʼ×" or unicodedata.category(char) in ("Pd", "Pi", "Pf"):
        return _transliterate(char) or char
    return char


def _read_count(digits: str) -> str:
    """Read a number that cannot be a year. "Fifteen hundred" is right for either."""
    return year_or_cardinal(digits) if digits.endswith("00") else cardinal(digits)


def _mend_money(match: re.Match[str]) -> str:
    sign, amount = match[1], match[2].replace(",", "")
    scale = match[3] or _SCALES.get((match[4] or "").lower())
    whole, _, part = amount.partition(".")
    if scale or len(part) > 2:
        return " ".join(filter(None, [amount, scale, _CURRENCIES[sign][1]]))
    return re.sub("[0-9]+", lambda m: _read_count(m[0]), _read_money(sign, f"{whole}.{part:0<2}"))


def _mend_time(match: re.Match[str]) -> str:
    hour, minute, half_of_day = match.groups()
    if minute != "00":
        return f"{cardinal(hour)} {'oh ' * (minute[0] == '0')}{cardinal(minute)}"
    suffix = " o'clock" if 1 <= int(hour) <= 12 else " hundred"
    return cardinal(hour) + ("" if half_of_day else suffix)


def _spell(pattern: re.Pattern[str], read: Callable[[re.Match[str]], str], text: str) -> str:
    """Replace each match with words, set apart from any letter or digit that it touches."""

    def apart(match: re.Match[str]) -> str:
        start, end = match.span()
        before, after = text[start - 1 : start], text[end : end + 1]
        return " " * before.isalnum() + read(match) + " " * after.isalnum()

    return pattern.sub(apart, text)


def mend_for_espeak(text: str) -> str:
    """Write out what eSpeak NG misreads: amounts, times, some titles, and the dot in a name.

    >>> mend_for_espeak("At 7:05 Sgt. Lee paid $4.99 on example.com.")
    'At seven oh five sergeant. Lee paid four dollars, ninety-nine cents on example dot com.'
    """
    text = re.sub(r"\b(?ai:(drs|jr|ltd?|sgt))(?=\.)", lambda m: _ABBREVIATIONS[m[1].lower()], text)
    return re.sub(r"(?<=\w)\.(?=[a-z]{2})", " dot ", _spell_amounts(text))


def _spell_amounts(text: str) -> str:
    """Rewrite money, times, minus signs and decimals such as ".5"."""
    if not re.search("[0-9]", text):
        return text
    text = re.sub(r"(?<![^\s(\[\"“])(?<![0-9] )[-−](?=[$£€]?\.?[0-9])", "minus ", text)
    text = _spell(_TIME, _mend_time, _spell(_MONEY, _mend_money, text))
    return re.sub(r"(?<![^\s(\[\"“])\.([0-9]+)", lambda m: f"point {digit_by_digit(m[1])}", text)


def _mend_commas(match: re.Match[str]) -> str:
    """Read "2,019" as a count, and "1,2,3" as a list."""
    digits, rest = match[1].replace(",", ""), match[2]
    if not re.fullmatch("[0-9]{1,3}(,[0-9]{2,3})*,[0-9]{3}", match[1]):
        return match[0].replace(",", ", ")
    return digits + rest if rest else _read_count(digits)


def _mend_degrees(match: re.Match[str]) -> str:
    scale = {"c": " celsius", "f": " fahrenheit"}.get(match[2], "")
    return f"{match[1]} degree{'s' * (match[1] != '1')}{scale}"


def _mend_numbers(text: str) -> str:
    """Rewrite what `_expand_numbers` and `_expand_abbreviations` would misread."""
    if not re.search("[0-9]", text):
        return text
    text = _spell(_DEGREES, _mend_degrees, text)
    text = _spell_amounts(text)
    if found := re.search(_DIGITS + "(:[0-9]+)+", text):
        raise DataError(f"{found[0]!r} could be a ratio, a score or a time. Write it in words.")
    text = re.sub(r"(?<=[a-z])(?=[0-9])|(?<=[0-9])(?!(st|nd|rd|th|s)\b)(?=[a-z])", " ", text)
    text = re.sub(r"(?<![0-9.])1 ft\b\.?", "1 foot", text)
    text = re.sub(r"(?<=[0-9]) ft\b\.?", " feet", text)
    text = re.sub(r"(?<![0-9.])([0-9]+(?:,[0-9]+)+)(\.[0-9]|[a-z]|)", _mend_commas, text)
    text = re.sub(
        _DIGITS + r"((?:\.[0-9]+)+)",
        lambda m: " point ".join([cardinal(m[1]), *map(digit_by_digit, m[2].split(".")[1:])]),
        text,
    )
    return re.sub(
        _DIGITS + r"s\b",
        lambda m: re.sub("x$", "xe", re.sub("y$", "ie", year_or_cardinal(m[1]))) + "s",
        text,
    )


def _clean(text: str) -> str:
    text = _mend_numbers(re.sub(r"[^\x00-\x7f]", _simplify, text).lower())
    text = _collapse_whitespace(_expand_abbreviations(_expand_numbers(text)))
    return re.sub(r'["\[\]]', "", text)


def split_english(text: str) -> list[str]:
    """Return the symbols of a text, unknown ones included.

    >>> join_english(split_english("Mr. Lee paid £3.05 in the 1990s."))
    'mister lee paid three pounds, five pence in the nineteen nineties.'
    """
    return list(_split(text, [_clean]))
