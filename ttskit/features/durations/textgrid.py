"""Praat's TextGrid files, in the long and the short text form.

praatio writes them. Its reader is not used, since it drops the rest of a damaged file silently.
"""

import math
import re
import unicodedata
import warnings
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from ttskit.errors import DataError
from ttskit.features.durations.units import PAUSE, join_bytes, units_of
from ttskit.features.mel import resolve_mel
from ttskit.files import UTF8, StrPath, local_path, read_text, write_atomic

SILENCE = "sil"  # the token for an empty label
# Both forms hold the same strings and free-standing numbers. All else is comment, as in Praat.
_VALUE = re.compile(r'"((?:[^"]|"")*)"|!.*|\[[^][\n]*\]|([-+.\d][^\s"]*)|[^\s"=]+')


class Interval(NamedTuple):
    """A label and its span in seconds."""

    start: float
    end: float
    label: str


def read_textgrid(path: StrPath) -> dict[str, list[Interval]]:
    """Return a TextGrid's tiers by name. In a point tier, each `start` equals its `end`.

    >>> from pathlib import Path
    >>> header = 'File type = "ooTextFile" Object class = "TextGrid" 0 0.5 <exists> 1 '
    >>> _ = Path("a.TextGrid").write_text(header + '"IntervalTier" "words" 0 0.5 1 0 0.5 "hi"')
    >>> read_textgrid("a.TextGrid")
    {'words': [Interval(start=0.0, end=0.5, label='hi')]}
    """
    return _parse(path)[0]


def _parse(path: StrPath) -> tuple[dict[str, list[Interval]], float]:
    """Return the tiers, and the second at which the grid ends."""
    encoding = UTF8
    with suppress(OSError), open(path, "rb") as file:  # `read_text` explains any such error
        if file.read(2) in (BOM_UTF16_BE, BOM_UTF16_LE):  # how Praat saves labels beyond ASCII
            encoding = "utf-16"
    text = read_text(path, encoding=encoding)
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


def read_phones(path: StrPath) -> tuple[list[str], list[float]]:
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


def write_textgrids(store: Any, folder: StrPath, *, overwrite: bool = False) -> Path:
    """Write a store's durations as `<id>.TextGrid`, to check them in Praat. Return the folder.

    The tier `phones` holds each token that has frames, and `words` what lies between spaces and
    punctuation. Times are seconds from the clip's start.
    Existing files may hold corrections, so they are replaced only with `overwrite=True`.

    >>> import ttskit as tk
    >>> clip = tk.demo_corpus()[:1]
    >>> clip = clip.with_columns(text=clip["phonemes"])
    >>> store = tk.prepare(clip, text="symbols", durations="durations")
    >>> [list(read_textgrid(path)) for path in write_textgrids(store, "grids").iterdir()]
    [['words', 'phones']]
    """
    fields = set(getattr(store, "fields", ()))
    if not {"id", "tokens", "durations"} <= fields or not store.tokenizer:
        raise DataError(
            "write_textgrids takes a store with ids, tokens and durations. "
            "Make one with prepare(corpus, durations='learn')."
        )
    folder, mel, table = local_path(folder), resolve_mel(store.recipe), store.tokenizer
    paths = [local_path(folder / f"{id}.TextGrid") for id in store["id"]]
    if outside := [id for id, path in zip(store["id"], paths) if folder not in path.parents]:
        raise DataError(f"The id {outside[0]!r} would name a file outside {folder}. Rename it.")
    if len(set(paths)) < len(paths):
        raise DataError("Items share an id, and so a file. Write each store to its own folder.")
    kept = []
    for path, item in zip(paths, store):
        symbols = [table.symbols[token] for token in item["tokens"]]
        frames = item["durations"].cumsum()
        if table.blank:  # a blank's frames, if it has any, join the next token or the last
            symbols, frames = symbols[1::2], [*frames[1:-2:2], frames[-1]]
        labels, counts = zip(*join_bytes(symbols))
        ends = [int(frames[i - 1]) * mel.hop_length / mel.sample_rate for i in accumulate(counts)]
        tiers = {"words": _join_words(labels, ends), "phones": zip(labels, ends)}
        content = _format(tiers, ends[-1]).encode()
        if overwrite or not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomic(path, content)
        elif path.read_bytes() != content:
            kept.append(path)
    if kept:
        warnings.warn(
            f"Existing TextGrids that differ from the store were kept: {len(kept):,}, such as "
            f"{kept[0]}. If they hold no corrections, pass overwrite=True to replace them.",
            stacklevel=2,
        )
    return folder


def _join_words(labels: Sequence[str], ends: Sequence[float]) -> list[tuple[str, float]]:
    """Return the label and the end of each word, and of each pause, whose label is empty."""
    words: list[tuple[list[str], float]] = [([], 0)]
    for label, end in zip(labels, ends):
        units = units_of(label)
        if units == (PAUSE,):
            words += [([], end), ([], end)]
        elif units[:1] == (PAUSE,):  # a subword that starts a word
            words.append(([label], end))
        else:
            words[-1] = ([*words[-1][0], label], end)
    gap = " " if max(map(len, labels)) > 1 else ""  # as between the phones of "HH AY1"
    return [(gap.join(filter(None, word)), end) for word, end in words]


def _format(tiers: dict[str, Iterable[tuple[str, float]]], seconds: float) -> str:
    """Return tiers of `(label, end)` pairs in the long text form, which more programs read."""
    from praatio.utilities.textgrid_io import getTextgridAsStr

    span, items = {"xmin": 0, "xmax": seconds}, []
    for name, marks in tiers.items():
        pairs = pairwise([("", 0.0), *marks])  # Praat allows no interval of zero length
        entries = [(start, end, label.strip()) for (_, start), (label, end) in pairs if end > start]
        items.append({"class": "IntervalTier", "name": name, "entries": entries, **span})
    return getTextgridAsStr({"tiers": items, **span}, "long_textgrid", includeBlankSpaces=False)
