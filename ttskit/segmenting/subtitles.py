"""Cues from SubRip, WebVTT and Audacity's labels, and where they lie among a recording's sounds."""

import html
import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ttskit.audio.pauses import Sounds
from ttskit.corpus.formats.roles import read_clock
from ttskit.errors import DataError
from ttskit.segmenting.cutting import Piece, break_after, gain_after

_TIME = r"(?:\d+:)?\d+:\d+(?:[.,]\d+)?"
_TIMING = re.compile(rf"\s*({_TIME})\s*[-–—]+ ?>\s*({_TIME})(?:\s|$)")
_BROKEN_TIMING = re.compile(rf".*\d.*-->|.*-->.*\d|\s*{_TIME}\W+{_TIME}\s*$")
_LABEL = re.compile(r"\s*(\d+(?:[.,]\d+)?)\t(\d+(?:[.,]\d+)?)(?:\t(.*)|\s*)$")
_TWO_TIMES = re.compile(r"\W*\d+[.,]\d+(?:E.\d+)?\W+\d+[.,]\d")  # labels, saved by a spreadsheet
_MARKUP = re.compile(
    rf"<rt>.*?</rt>|<(?!{_TIME}>)/?\w[^<>]*>|\{{\\.*?\}}|[\u200b\u200e\u200f\u202a-\u202e]",
    re.DOTALL,
)
_UNSPOKEN = re.compile(
    r"\[[^\]]*\]|\([^a-z)]*[A-Z]{2}[^a-z)]*\)|^\W*\([^)]*\)\W*$|[♪♫]"  # [Music], (SIGHS)
    r"|^ *(?:>>+|[-–—](?!\d))? *(?:[A-Z][A-Z .]+\d*:(?=.*[a-z]|$))?",  # a new speaker, and a name
    re.MULTILINE,
)


class Cue(NamedTuple):
    start: float
    end: float
    text: str


def parse_cues(text: str, path: Path) -> list[Cue] | None:
    """Return the cues in a file's text, in order of time, or None if it is a plain script.

    >>> parse_cues("1\\n00:00:01,5 --> 00:01:02,000\\n<i>Tom &amp;\\nAnn</i>", Path("a.srt"))
    [Cue(start=1.5, end=62.0, text='Tom & Ann')]
    """
    lines = text.split("\n")
    if any(map(_TIMING.match, lines)) or path.suffix.lower() in (".srt", ".vtt"):
        cues = _parse_subtitles(lines, path)
    elif any(_LABEL.match(line) or _TWO_TIMES.match(line) for line in lines[:5]):
        cues = _parse_labels(lines, path)
    else:
        return None
    if not cues:
        raise DataError(f"{path} holds no cue with words. Check it, or pass text=False.")
    cues.sort(key=lambda cue: cue.start)
    # A cue may stay on the screen while the next is spoken, and a point label has no end.
    starts = [cue.start for cue in cues[1:]] + [1e9]
    return [
        Cue(start, min(end, limit) if end > start else limit, " ".join(words.split()))
        for (start, end, words), limit in zip(cues, starts)
    ]


def _read_times(match: re.Match[str], path: Path, line: int) -> tuple[float, float]:
    start, end = read_clock(match[1]), read_clock(match[2])
    if end < start:
        raise DataError(f"{path}, line {line}: the cue ends before it starts. Correct its times.")
    return start, end


def _parse_labels(lines: list[str], path: Path) -> list[Cue]:
    cues = []
    for number, line in enumerate(lines, 1):
        if match := _LABEL.match(line):
            cues.append(Cue(*_read_times(match, path, number), match[3] or ""))
        elif line.strip() and not line.startswith("\\"):  # which gives a label's frequencies
            raise DataError(f"{path}, line {number}: not a label. Write start<tab>end<tab>text.")
    return cues


def _parse_subtitles(lines: list[str], path: Path) -> list[Cue]:
    blocks: list[tuple[float, float, list[str]]] = []
    body: list[str] = []
    numbered = False
    for number, line in enumerate(lines, 1):
        if timing := _TIMING.match(line):
            # Blank lines are often missing or doubled, so a cue's number is told by its place.
            last = max((i for i, text in enumerate(body) if text.strip()), default=0)
            counter = "".join(body[last:]).strip().isdigit()
            numbered = numbered if blocks else counter
            if (numbered and counter) or body[last - 1 : -1] == [""]:
                del body[last:]
            body = []
            blocks.append((*_read_times(timing, path, number), body))
        elif _BROKEN_TIMING.match(line):
            fix = "Write them as 00:01:02,500 --> 00:01:04,000"
            raise DataError(f"{path}, line {number}: {line.strip()!r} gives no times. {fix}.")
        else:
            body.append(line)

    shown = []
    for _, _, body in blocks:
        text = re.split(r"\n\n(?:NOTE|STYLE|REGION|WEBVTT)\b", "\n".join(["", *body]))[0]
        text = _UNSPOKEN.sub("", html.unescape(_MARKUP.sub("", text.replace("\\N", "\n"))))
        shown.append([line.strip() for line in text.split("\n") if re.search(r"\w", line)])
    fresh = list(map(_drop_repeat, [[], *shown], shown))
    if sum(a != b for a, b in zip(shown, fresh)) >= max(2, len(shown) / 2):  # rolling captions
        shown = fresh
    cues = []
    for (start, end, _), body in zip(blocks, shown):
        parts = re.split(f"<({_TIME})>", " ".join(body))  # automatic captions time each word
        times = pairwise([start, *map(read_clock, parts[1::2]), end])
        cues += [Cue(*span, words) for span, words in zip(times, parts[::2]) if words.strip()]
    return cues


def _drop_repeat(before: list[str], lines: list[str]) -> list[str]:
    """Return a cue's lines without those that it carries over from the cue before."""
    text = " ".join(lines)
    for first in range(len(before)):
        carried = " ".join(re.sub(f"<{_TIME}>", "", " ".join(before[first:])).split())
        if (text + " ").startswith(carried + " "):
            return [text[len(carried) :]]
    return lines


def place_cues(sounds: Sounds, cues: Sequence[Cue]) -> tuple[list[Piece], list[Cue]]:
    """Return the pieces between cue edges that lie at pauses, and the cues that have no sound."""
    edges: list[tuple[float, float]] = []  # between two cues that touch, or at one's start or end
    texts: list[str | None] = [None]  # before each edge and after the last; None between cues
    silent = []
    for cue in cues:
        following = np.searchsorted(sounds.offsets, cue.start - 0.25)  # the first sound not over
        if following == len(sounds.onsets) or sounds.onsets[following] > cue.end + 0.25:
            silent.append(cue)
            continue
        if edges and cue.start - edges[-1][0] < 0.5:
            edges[-1] = edges[-1][0], cue.start
            texts.pop()
        else:
            edges.append((cue.start, cue.start))
        edges.append((cue.end, cue.end))
        texts += [cue.text + " ", None]

    cuts = [*_snap(sounds, edges, texts), (len(edges), len(sounds.onsets))]
    pieces: list[Piece] = []
    for (a, first), (b, stop) in pairwise(cuts):
        inside = texts[a + 1 : b + 1]
        piece = Piece(first, stop, "".join(filter(None, inside)))
        before = pieces[-1].text.strip() if pieces else ""
        piece.gain = gain_after(before or ".", sounds.pause_before(first))
        if not piece.text:
            piece.fault = "no subtitle", "no cue covers this sound."
        elif None in inside:
            piece.fault = "no pause", "a cue's edge is not near a pause. Correct its times."
        if first < stop:
            pieces.append(piece)
        elif piece.text:
            silent.append(Cue(*edges[a], piece.text))
    return pieces, silent


def _snap(
    sounds: Sounds, edges: list[tuple[float, float]], texts: list[str | None]
) -> list[tuple[int, int]]:
    """Return the edges that are near a pause, each with the sound that follows that pause."""
    opens, closes = np.append(-np.inf, sounds.offsets), np.append(sounds.onsets, np.inf)
    cuts = [(-1, 0, -np.inf)]  # an edge, its pause and the cost of moving it there
    for e, (early, late) in enumerate(edges):
        # Inside a phrase, a pause that is not right at the edge is a word away from it.
        inside = texts[e + 1] is not None and not break_after((texts[e] or "").strip() or ".")
        reach = 0.1 if inside else 0.5
        near = np.arange(closes.searchsorted(early - reach), opens.searchsorted(late + reach))
        if not len(near):
            continue
        distances = np.maximum(np.maximum(opens[near] - late, early - closes[near]), 0)
        costs = distances - np.minimum(closes[near] - opens[near], 0.6) / 2
        pause, cost = int(near[costs.argmin()]), costs.min()
        before, taken, paid = cuts[-1]
        if pause > taken or (pause == taken and not any(texts[before + 1 : e + 1])):
            cuts.append((e, pause, cost))
        elif pause == taken and cost < paid:  # two edges want one pause: the nearer has it
            cuts[-1] = e, pause, cost
    return [(e, pause) for e, pause, _ in cuts]
