"""The words and HTML with which objects describe themselves. Every value is escaped here."""

import base64
import io
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from html import escape

import numpy as np

# These classes keep MathJax 2 and 3 from reading a transcript's dollar signs as mathematics.
NO_MATH = "tex2jax_ignore mathjax_ignore"
_CELL = 'style="text-align:left"'
_MP3_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000)


class Markup(str):
    """HTML that the kit has made itself, which `literal` leaves as it is."""


def counted(count: int, noun: str, plural: str = "") -> str:
    """Return a number with its noun.

    >>> counted(1, "batch", "batches"), counted(1200, "row")
    ('1 batch', '1,200 rows')
    """
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def format_seconds(seconds: float) -> str:
    """Return a total length of audio for a summary, in minutes or hours."""
    minutes = seconds / 60
    return f"{minutes / 60:,.1f} h" if minutes > 90 else f"{minutes:.1f} min"


def shorten(text: str, limit: int = 24) -> str:
    """Cut a label to `limit` characters. Common Voice's speakers have 128."""
    return text if len(text) <= limit else text[: limit - 1] + "…"


def label_names(names: Iterable[str]) -> dict[str, str]:
    """Return a label for each name: its start, or else its two ends, or else all of it.

    >>> names = ["audiobook_reader_of_part_1", "audiobook_reader_of_part_2"]
    >>> list(label_names(names).values())
    ['audiobook_r…er_of_part_1', 'audiobook_r…er_of_part_2']
    """
    labels = {name: shorten(name) for name in names}
    for longer in (lambda name: f"{name[:11]}…{name[-12:]}"), str:
        counts = Counter(labels.values())
        labels |= {name: longer(name) for name, label in labels.items() if counts[label] > 1}
    return labels


def literal(value: object) -> str:
    """Return HTML that shows a value as plain text, inside an element of class `NO_MATH`."""
    return value if isinstance(value, Markup) else escape(str(value))


def encode(wave: np.ndarray, sample_rate: int, format: str) -> bytes:
    """Return samples as the bytes of an audio file. A wave that would clip is turned down."""
    import soundfile

    file = io.BytesIO()
    soundfile.write(file, wave / max(1, abs(wave).max()), sample_rate, format=format)
    return file.getvalue()


def player_html(wave: np.ndarray, sample_rate: int) -> str:
    """Return a player that holds the samples, as MP3 where it can, to keep the page small."""
    import soundfile

    mp3 = sample_rate in _MP3_RATES and "MP3" in soundfile.available_formats()
    sound = base64.b64encode(encode(wave, sample_rate, "MP3" if mp3 else "WAV")).decode()
    url = f"data:audio/{'mpeg' if mp3 else 'wav'};base64,{sound}"
    return f'<audio controls src="{url}" style="vertical-align:middle;margin-right:1em"></audio>'


def table_html(rows: Sequence[Mapping[str, object]]) -> str:
    """Return a table with a column for each key of the first row."""
    if not rows:
        return ""
    head = "".join(f"<th {_CELL}>{literal(name)}</th>" for name in rows[0])
    body = "".join(
        "<tr>" + "".join(f"<td {_CELL}>{literal(value)}</td>" for value in row.values()) + "</tr>"
        for row in rows
    )
    return (
        f'<table class="{NO_MATH}" style="margin-left:0">'
        f"<thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
    )


def summary_html(title: str, facts: Sequence[str], *tables: Sequence[Mapping[str, object]]) -> str:
    """Return a bold title, a line of facts and any tables."""
    line = " · ".join(map(literal, facts))
    body = "".join(map(table_html, tables))
    return f'<div class="{NO_MATH}"><p><b>{literal(title)}</b> &nbsp;{line}</p>{body}</div>'
