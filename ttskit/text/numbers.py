"""English words for strings of digits."""
# ruff: noqa: SIM905

import re

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
).split()
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety".split()
_SCALES = ["", " thousand"] + [
    f" {prefix}illion" for prefix in "m b tr quadr quint sext sept oct non dec".split()
]
_ORDINALS = {
    "one": "first", "two": "second", "three": "third", "five": "fifth",
    "eight": "eighth", "nine": "ninth", "twelve": "twelfth",
}  # fmt: skip


def digit_by_digit(digits: str) -> str:
    """Read "05" as "zero five"."""
    return " ".join(_SMALL[int(digit)] for digit in digits)


def cardinal(digits: str, joint: str = " ") -> str:
    """Read "3001" as "three thousand one". `joint` stands where British English has "and"."""
    significant = digits.lstrip("0") or "0"
    if len(significant) > 3 * len(_SCALES):
        return digit_by_digit(digits)
    number, words = int(significant), ""
    for place, scale in reversed(list(enumerate(_SCALES))):
        if group := number // 1000**place % 1000:
            if words:
                words += joint if place == 0 and group < 100 else ", "
            words += _below_1000(group, joint) + scale
    return words or "zero"


def _below_1000(number: int, joint: str) -> str:
    if number >= 100:
        rest = joint + _below_1000(number % 100, joint) if number % 100 else ""
        return f"{_SMALL[number // 100]} hundred{rest}"
    if number >= 20:
        return _TENS[number // 10 - 2] + (f"-{_SMALL[number % 10]}" if number % 10 else "")
    return _SMALL[number]


def ordinal(digits: str) -> str:
    """Read "101" as "one hundred and first"."""
    words = cardinal(digits, " and ")
    last = re.split("[ -]", words)[-1]
    return words.removesuffix(last) + _ORDINALS.get(last, re.sub("y$", "ie", last) + "th")


def year_or_cardinal(digits: str) -> str:
    """Read "1905" as "nineteen oh five", and what is no likely year as a cardinal."""
    year = digits.lstrip("0")
    if len(year) != 4 or not (1000 < int(year) < 2000 or 2010 <= int(year) < 3000):
        return cardinal(digits)
    if year[2:] == "00":
        return f"{cardinal(year[:2])} hundred"
    return cardinal(year[:2]) + (" oh " if year[2] == "0" else " ") + cardinal(year[2:])
