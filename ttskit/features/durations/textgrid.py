"""Praat's TextGrid files, in the long and the short text form."""

import math
import os
import re
import unicodedata
from typing import Any, NamedTuple

from ttskit.errors import DataError
from ttskit.files import read_text

SILENCE = "sil"  # the token for an empty label
# Both forms hold the same strings and free-standing numbers. All else is comment, as in Praat.
_VALUE = re.compile(r'"((?:[^"]|"")*)"|!.*|\[[^][\n]*\]|([-+.\d][^\s"]*)|[^\s"=]+')


class Interval(NamedTuple):
    """A label and its span in seconds."""

    start: float
    end: float
    label: str


def read_textgrid(path: str | os.PathLike[str]) -> dict[str, list[Interval]]:
    """Return each tier's intervals by its name. A point is an interval of no length.

    >>> from pathlib import Path
    >>> header = 'File type = "ooTextFile" Object class = "TextGrid" 0 0.5 <exists> 1 '
    >>> _ = Path("a.TextGrid").write_text(header + '"IntervalTier" "words" 0 0.5 1 0 0.5 "hi"')
    >>> read_textgrid("a.TextGrid")
    {'words': [Interval(start=0.0, end=0.5, label='hi')]}
    """
    return _parse(path)[0]


def _parse(path: str | os.PathLike[str]) -> tuple[dict[str, list[Interval]], float]:
    """Return the tiers, and the second at which the grid ends."""
    text = read_text(path)
    values = (match for match in _VALUE.finditer(text) if match.lastindex)

    def take(kind: type, what: str, *choices: str) -> Any:
        match = next(values, None)
        if match is None:
            raise DataError(f"{path} ends before {what}. Save it again as a text TextGrid.")
        try:
            value: Any = match[1].replace('""', '"') if kind is str else kind(match[2])
            if (not choices or value in choices) and (kind is not float or math.isfinite(value)):
                return value
        except (AttributeError, TypeError, ValueError):  # a string for a number, or the reverse
            pass
        line = text.count("\n", 0, match.start()) + 1
        raise DataError(
            f"{path}, line {line}: expected {what}, found {match[0][:40]!r}. "
            "Correct it, or save the file again as a text TextGrid."
        )

    take(str, "the file type", "ooTextFile", "ooTextFile short")
    take(str, "the class TextGrid", "TextGrid")
    _, seconds = take(float, "the start time"), take(float, "the end time")
    tiers: dict[str, list[Interval]] = {}
    for _ in range(take(int, "the number of tiers")):
        kind = take(str, "a tier's class", "IntervalTier", "TextTier")
        name = take(str, "a tier's name")
        take(float, "a tier's start time"), take(float, "a tier's end time")
        intervals = tiers[f"{name} ({len(tiers) + 1})" if name in tiers else name] = []
        for _ in range(take(int, "the number of intervals")):
            start = take(float, "a time")
            end = take(float, "an end time") if kind == "IntervalTier" else start
            intervals.append(Interval(start, end, take(str, "a label")))
    if next(values, None):
        raise DataError(f"{path} holds more tiers or intervals than it declares. Correct its size.")
    return tiers, seconds


def read_phones(path: str | os.PathLike[str]) -> tuple[list[str], list[float]]:
    """Return the phones of a TextGrid and the second at which each ends, with no gaps."""
    tiers, seconds = _parse(path)
    names = [name for name in tiers if re.search(r"\bphon(e|eme)s?\b", name, re.IGNORECASE)]
    if len(names) != 1 or not any(label.strip() for _, _, label in tiers[names[0]]):
        raise DataError(
            f"{path} needs exactly one tier named 'phones', with labels. It has {list(tiers)}."
        )
    phones, ends = [], [0.0]
    for start, end, label in tiers[names[0]]:
        if end < start or start < ends[-1] - 1e-3:
            raise DataError(
                f"{path}: the phone {label!r} from {start} to {end} s runs backwards or overlaps "
                "the one before. Correct its times."
            )
        if start > ends[-1] + 1e-3:
            phones.append(SILENCE)
            ends.append(start)
        phones.append(unicodedata.normalize("NFC", label.strip()) or SILENCE)
        ends.append(max(end, ends[-1]))
    if seconds > ends[-1] + 1e-3:
        return [*phones, SILENCE], [*ends[1:], seconds]
    return phones, ends[1:]
