"""Read the cues of SubRip, WebVTT, ASS, Whisper's timed text and Audacity's labels.

Subtitle libraries pass over a cue whose times are mistyped, so the formats are parsed here.
"""

import html
import re
from itertools import pairwise
from pathlib import Path

from ttskit.corpus.formats.roles import read_clock
from ttskit.errors import DataError
from ttskit.segmenting.markup import PERHAPS, PROBABLY, UNCLEAR, split_markup
from ttskit.segmenting.scripts import Line
from ttskit.text.spelling import is_unspaced

SUFFIXES = (".srt", ".vtt", ".ass", ".ssa")

_TIME = r"(?:\d+:)?\d+:\d+(?:[.,]\d+)?"
_TIMING = re.compile(rf"\s*\[?({_TIME})\s*[-–—]+ ?>\s*({_TIME})(?:\](.*)|\s|$)")
_BROKEN_TIMING = re.compile(rf".*\d.*-->|.*-->.*\d|\s*{_TIME}\W+{_TIME}\s*$")
_LABEL = re.compile(r"\s*(\d+(?:[.,]\d+)?)\t(\d+(?:[.,]\d+)?)(?:\t(.*)|\s*)$")
_TWO_TIMES = re.compile(r"\W*\d+[.,]\d+(?:E.\d+)?\W+\d+[.,]\d")  # labels, saved by a spreadsheet
_EVENT = re.compile(rf"Dialogue:[^,]*, *({_TIME}), *({_TIME}),[^,]*,([^,]*),(?:[^,]*,){{4}}(.*)")
_WORD_TIME = re.compile(f"<({_TIME})>")  # automatic captions time each word
_TAG = re.compile(  # A tag's attributes have "=", so "a<b and c>d" holds none.
    r"<rt>.*?</rt>|</?[a-zA-Z][\w.-]*(?:\s+[\w-]+\s*=[^<>]*)?\s*/?>|<lang [^>]*>|\{\\.*?\}"
    r"|[♪♫\u200b\u200e\u200f\u202a-\u202e]",
    re.DOTALL,
)


def parse_cues(text: str, path: Path) -> list[Line] | None:
    """Return the cues in a file's text, in order of time, or None if it is a plain script.

    >>> (cue,) = parse_cues("00:01,5 --> 01:02\\n<v Tom><i>Ann &amp; I", Path("a.vtt"))
    >>> cue.start, cue.end, cue.speaker, cue.text
    (1.5, 62.0, 'Tom', 'Ann & I\\n')
    """
    rows = text.split("\n")
    if re.search(r"^\[Events\]|^Dialogue: *\d+,\d+:", text, re.MULTILINE):
        cues = _tidy(_parse_events(rows, path))
    elif any(map(_TIMING.match, rows)) or path.suffix.lower() in SUFFIXES:
        cues = _tidy(_parse_blocks(rows, path))
    elif any(_LABEL.match(row) or _TWO_TIMES.match(row) for row in rows[:5]):
        cues = sorted(_parse_labels(rows, path), key=lambda cue: cue.start)
    else:
        return None
    if not cues:
        raise DataError(f"{path} holds no cue with words. Check it, or pass text=False.")
    # A point label has no end, and lasts until the next.
    limits = [cue.start for cue in cues[1:]] + [1e9]
    cues = [c if c.end > c.start else c._replace(end=limit) for c, limit in zip(cues, limits)]
    empty = [cue for cue in cues if not cue.text]  # labels that only say where to cut
    return sorted(split_markup(cues) + empty, key=lambda cue: cue.start)


def _make_cue(text: str, times: re.Match[str], path: Path, line: int) -> Line:
    start, end = read_clock(times[1]), read_clock(times[2])
    if end < start:
        raise DataError(f"{path}, line {line}: the cue ends before it starts. Correct its times.")
    return Line(text, start, end)


def _parse_labels(rows: list[str], path: Path) -> list[Line]:
    cues = []
    for number, row in enumerate(rows, 1):
        if label := _LABEL.match(row):
            text = (label[3] or "").strip()
            cues.append(_make_cue(text and text + "\n", label, path, number))
        elif row.strip() and not row.startswith("\\"):  # which gives a label's frequencies
            raise DataError(f"{path}, line {number}: not a label. Write start<tab>end<tab>text.")
    return cues


def _parse_events(rows: list[str], path: Path) -> list[Line]:
    """Return the dialogue of an ASS or SSA file, without its comments and drawings."""
    cues = []
    for number, row in enumerate(map(str.strip, rows), 1):
        if event := _EVENT.match(row):
            text = re.sub(r"\{[^}]*\\p[1-9][^}]*\}[^{]*|\{[^}]*\}", "", event[4])
            voice = f"<v {event[3].strip()}>" if event[3].strip() else ""
            cues.append(_make_cue(voice + text.replace("\\h", " "), event, path, number))
        elif row.startswith("Dialogue:"):
            fix = "Write ten fields, as in Dialogue: 0,0:01:02.50,0:01:04.00,Default,,0,0,0,,Hello"
            raise DataError(f"{path}, line {number}: not a line of dialogue. {fix}.")
    return cues


def _parse_blocks(rows: list[str], path: Path) -> list[Line]:
    """Return the cues of a file in which times, with an arrow between them, precede each text."""
    blocks: list[tuple[Line, list[str]]] = []
    body: list[str] = []
    numbered = False
    for number, row in enumerate(rows, 1):
        if timing := _TIMING.match(row):
            # Blank lines are often missing or doubled, so a cue's number is told by its place.
            last = max((i for i, text in enumerate(body) if text.strip()), default=0)
            counter = "".join(body[last:]).strip().isdigit()
            numbered = numbered if blocks else counter
            if (numbered and counter) or body[last - 1 : -1] == [""]:
                del body[last:]
            body = [timing[3]] if timing[3] else []  # Whisper prints the text on the same line
            blocks.append((_make_cue("", timing, path, number), body))
        elif _BROKEN_TIMING.match(row):
            fix = "Write them as 00:01:02,500 --> 00:01:04,000"
            raise DataError(f"{path}, line {number}: {row.strip()!r} gives no times. {fix}.")
        else:
            body.append(row)
    notes = re.compile(r"\n\n(?:NOTE|STYLE|REGION|WEBVTT)\b.*", re.DOTALL)
    return [cue._replace(text=notes.sub("", "\n".join(["", *body]))) for cue, body in blocks]


def _tidy(cues: list[Line]) -> list[Line]:
    """Return cues without tags and with each word once. A word with its own time is a cue."""
    runs: list[tuple[str, list[Line]]] = []  # a text, and the cues that show it without a break
    for cue in sorted(cues, key=lambda cue: cue.start):
        text = _strip_tags(cue.text)
        if not runs or text != runs[-1][0] or cue.start > runs[-1][1][-1].end + 0.25:
            runs.append((text, []))
        runs[-1][1].append(cue)
    shown = [text for text, _ in runs]
    fresh = list(map(_drop_carried, ["", *shown], shown))
    is_rolling = sum(a != b for a, b in zip(shown, fresh)) >= max(2, len(shown) / 2)

    tidy = []
    for text, (_, run) in zip(fresh if is_rolling else shown, runs):
        if not text:
            continue
        parts = _WORD_TIME.split(_mark_turns(text) + "\n")
        times = [run[0].start, *map(read_clock, parts[1::2]), max(cue.end for cue in run)]
        tidy += [Line(words, *span) for words, span in zip(parts[::2], pairwise(times)) if words]
        # A cue that overlaps its twin, or underlines another word of it, is only shown again.
        for a, b in pairwise(run):
            if a.text.strip() == b.text.strip() and a.end <= b.start and not is_rolling:
                tidy.append(tidy[-1]._replace(chance=PERHAPS if text.count(" ") > 1 else PROBABLY))
    return tidy


def _strip_tags(text: str) -> str:
    """Return a cue's text, if it has words. Of its tags, only voices and words' times stay."""
    text = html.unescape(_TAG.sub("", re.sub(r"(?i)\\N|<br ?/?>", "\n", text)))
    text = re.sub(r"\w\*{2,}\w*|\*{3,}", UNCLEAR, re.sub(r"(<v[ .][^>]*>)\s+", r"\1", text))
    rows = [" ".join(row.split()) for row in text.split("\n") if row.strip()]
    return "\n".join(rows) if re.search(r"\w", re.sub("<[^>]*>", "", text)) else ""


def _drop_carried(before: str, text: str) -> str:
    """Return a cue's text without the lines that it carries over from the cue before."""
    rows = _WORD_TIME.sub("", before).split("\n")
    for first in range(len(rows)):
        carried = " ".join(" ".join(rows[first:]).split())
        rest = text[len(carried) :]
        in_word = rest[:1].isalnum() and not is_unspaced(rest[0])
        if text.replace("\n", " ").startswith(carried) and not in_word:
            return rest.strip()
    return text


def _mark_turns(text: str) -> str:
    """Begin a line with a voice tag wherever a dash or ">>" marks a change of speaker."""
    if text.startswith(("-", "–", "—")):
        text = re.sub(r"(?<=[.!?…]) (?=[-–—])", "\n", text)
    text = re.sub(r" (?=>>)|(?<=.)(?=<v[ .])", "\n", text)
    return re.sub(r"(?m)^(<v[^>]*>)?(?:>>+|[-–—](?![\d-])) *", lambda m: m[1] or "<v >", text)
