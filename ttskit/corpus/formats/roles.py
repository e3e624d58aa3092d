"""Which column of a file is the audio, the text and so on: by its name, or by its values."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import pairwise, product
from statistics import fmean
from typing import Any

import numpy as np
import pyarrow as pa

from ttskit.corpus.formats.paths import EXTENSION, mend, spread
from ttskit.corpus.table import pc
from ttskit.text.spelling import UNSPACED

# Each column, and its other names in files, as `plain` spells them.
ALIASES = {
    "id": "utt_id utterance_id clip_id file_id",
    "audio": "audio_filepath audio_file audio_path audio_filename file_name filename file_path "
    "filepath path file wav wav_path wav_file wav_filename",
    "text": "sentence transcript transcription raw_text text_original original_text",
    "normalized_text": "text_normalized normalised_text normalized_transcription",
    "speaker": "speaker_name speaker_id client_id spk spk_id",
    "language": "lang locale",
    "start": "offset",
    "end": "",
    "seconds": "duration",
    "split": "",
}
# Names that suggest a segment's times. Clips that are cut already have such columns too.
_TIME = r"(seg_|segment_|time_|t_?)?({})(_?(time|at))?(_?(s|secs?|seconds|ms|samples?))?"
_TIMES = {
    "start": _TIME.format("start|begin|beg|from|in|onset|tmin|xmin"),
    "end": _TIME.format("end|stop|to|out|finish|offset|tmax|xmax"),
    "seconds": _TIME.format("dur|duration|len|length"),
}
# Only common codes mark a column of languages, since "ann", "dan" and "bo" are valid tags too.
_LANGUAGE = (
    "(ar|cs|da|de|el|en|es|fa|fi|fr|hi|hu|id|it|ja|jp|ko|kr|nl|pl|pt|ro|ru|sv|sw|th|tr|uk|vi|yue"
    "|zh)([-_][a-z_]+)?"
)
_FLEURS = ["sentence_id", "audio", "text", "normalized_text", "characters", "samples", "gender"]
_SAMPLE = 500  # cells of a column, from all over the file


@lru_cache(maxsize=1024)
def plain(name: str) -> str:
    """Return a column's name in lower case, with underscores between its words."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.strip())
    return re.sub(r"[\s-]+", "_", words).lower()


def trim(values: Any) -> Any:
    """Return a column as one array of strings, with no space around them."""
    values = values.cast(pa.large_string()).fill_null("")
    whole = values if isinstance(values, pa.Array) else values.combine_chunks()
    return pc.utf8_trim_whitespace(whole)


def read_clock(time: str) -> float:
    """Return the seconds of a time such as "1:02:03,5"."""
    parts = reversed(time.replace(",", ".").split(":"))
    return sum(float(part) * 60**place for place, part in enumerate(parts))


def to_seconds(values: Any) -> np.ndarray:
    """Return times as floats: NaN where there is none, and -1 for what is not a number."""
    if pa.types.is_integer(values.type) or pa.types.is_floating(values.type):
        return np.asarray(values.to_numpy(zero_copy_only=False), np.float64)
    text = trim(values)
    clock = pc.match_substring_regex(text, r"^(\d+:)?\d+:\d\d([.,]\d+)?$")
    text = mend(text, clock, lambda time: f"{read_clock(time):.6f}")
    # "1,234" may be a thousand, unless another value shows that the comma is a decimal mark.
    if pc.any(pc.match_substring_regex(text, r"^(0,\d+|\d+,(\d\d?|\d{4,}))$")).as_py():
        text = pc.replace_substring(text, ",", ".")
    number = pc.match_substring_regex(text, r"^\+?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$")
    other = pc.if_else(pc.equal(text, ""), "nan", "-1").cast(text.type)
    return np.asarray(pc.if_else(number, text, other).cast(pa.float64()))


def repeats(values: Any) -> bool:
    return len(pc.unique(values)) < len(values)


def _ascend(first: Any, last: Any) -> bool:
    """Tell whether two columns could be a start and an end."""
    start, end = to_seconds(first), to_seconds(last)
    return bool(np.mean((start >= 0) & (end > start)) > 0.9 * np.mean(~np.isnan(end)))


def find_times(given: Mapping[str, Any], used: Mapping[str, str]) -> tuple[dict[str, str], bool]:
    """Return unused columns that are named like a segment's times, and whether they surely are.

    They are if rows share a recording, which clips that are cut already never do.
    """
    free = [n for n in given if n not in used.values() and not pa.types.is_nested(given[n].type)]
    named: dict[str, str] = {}
    for name, (role, pattern) in product(free, _TIMES.items()):
        if re.fullmatch(pattern, plain(name)) and (to_seconds(given[name]) >= 0).any():
            named.setdefault(role, name)
    if plain(named.get("start", "")) == "onset" and plain(used.get("start", "")) == "offset":
        return {"start": named["start"], "end": used["start"]}, True
    ended = "end" in used or "seconds" in used
    if "start" in used:
        return ({"end": named["end"]} if "end" in named and not ended else {}), True
    times = {role: name for role, name in named.items() if role not in used and "start" in named}
    sure = bool(times) and (ended or len(times) > 1)
    return times, sure and repeats(given[used.get("audio") or used["id"]])


def _filled(*columns: Any) -> list[list[str]]:
    """Return a sample of the rows in which all these columns are filled, a list a column."""
    rows = np.flatnonzero(np.all([np.asarray(pc.binary_length(c)) for c in columns], axis=0))
    return [column.take(rows[spread(len(rows), _SAMPLE)]).to_pylist() for column in columns]


def _is_prose(cell: str) -> bool:
    ends_a_clause = unicodedata.category(cell[-1]) in ("Po", "Pf")
    return ends_a_clause or cell.count(" ") > 1 or len(re.findall(f"[{UNSPACED}]", cell)) > 3


def _kind(cells: list[str]) -> str:
    """Return what a column holds. A "word" is ASCII, and a "name" is any other short text."""

    def fit(pattern: str) -> list[bool]:
        return [bool(re.fullmatch(pattern, label, re.ASCII | re.I)) for label in set(cells)]

    if not cells or fmean(bool(re.search(EXTENSION, cell)) for cell in cells) >= 0.5:
        return "file" if cells else "empty"
    if all(fit(r"\d+([.,]\d+)?")):
        return "integer" if all(fit(r"\d+")) else "decimal"
    if fmean(fit(_LANGUAGE)) > 0.5:
        return "language"
    if all(fit(r"[\w-]+")):
        return "word"
    return "prose" if fmean(map(_is_prose, cells)) >= 0.5 else "name"


def _is_normalized(raw: Any, text: Any, loosely: bool) -> bool:
    """Tell whether `text` equals `raw` or, if `loosely`, is `raw` with its numbers spelt out."""
    from rapidfuzz.distance import Indel

    def likeness(a: str, b: str) -> float:
        words = set(re.findall(r"\b[^\W\d]+\b", a))
        if re.search(r"\d", a) and not re.search(r"\d", b) and words <= set(re.split(r"\W", b)):
            return 1  # only the numbers differ, and they may be most of it
        return Indel.normalized_similarity(a[:200], b[:200])

    pairs = [(a.lower(), b.lower()) for a, b in zip(*_filled(raw, text))]
    pairs = [pairs[row] for row in spread(len(pairs), 20)]
    if pairs and loosely:
        return fmean(likeness(*pair) for pair in pairs) > 0.6
    return bool(pairs) and all(a == b for a, b in pairs)


def _measures(numbers: Any, text: Any) -> bool:
    """Tell whether integers follow the texts' lengths, as counts of letters or frames do."""
    cells, texts = _filled(numbers, text)
    values, letters = [float(cell) for cell in cells], [len(text) for text in texts]
    if len(set(values)) >= 8 and len(set(letters)) > 1:
        return bool(np.corrcoef(values, letters)[0, 1] > 0.7)
    return values == letters or (len(set(values)) > 1 and values == [len(t.split()) for t in texts])


def _names_files(labels: Any, audio: Any) -> bool:
    """Tell whether labels are ids: unique, and part of their files' names."""
    pairs = zip(*_filled(labels, audio))
    return all(label in path.rpartition("/")[2] for label, path in pairs) and not repeats(labels)


def guess(columns: Sequence[Any]) -> tuple[list[str], bool]:
    """Name the columns of a file with no header ("" if unknown), and tell if the text is sure."""
    cells = [_filled(column)[0] for column in columns]
    kinds, names = list(map(_kind, cells)), [""] * len(columns)
    if len(kinds) == 7 and kinds[:2] + kinds[5:] == ["integer", "file", "integer", "word"]:
        return _FLEURS, True

    def free(*wanted: str) -> list[int]:
        return [i for i, kind in enumerate(kinds) if not names[i] and kind in wanted]

    # 1. The audio is the first column of file names, or else the first of all: bare ids.
    audio = (free("file") or [0])[0]
    names[audio], sure = "audio", kinds[audio] != "prose"

    # 2. The text is the only column that can be, or the first of a raw and a normalised one.
    others = free("prose", "name", "word", "language") or free("empty") or free(*kinds)
    varied = [i for i in free("prose") if 2 * len(set(cells[i])) > len(cells[i])]
    candidates = varied or free("prose") or others
    listed = not audio and kinds[2:3] == ["language"] and (3 in candidates or kinds[3:] == ["name"])
    if listed:  # GPT-SoVITS and its kin, however long the name and short the text
        names[1], candidates = "speaker", [3]
    for a, b in pairwise(range(len(kinds))):
        loosely = {kinds[a], kinds[b]} <= {"prose", "name"}
        if {a, b} <= set(others) and not listed and _is_normalized(columns[a], columns[b], loosely):
            names[b], candidates = "normalized_text", [a]
            break
    text = max(candidates, key=lambda i: sum(map(len, cells[i])))
    names[text], sure = "text", sure and len(candidates) == 1

    # 3. Numbers are a segment's times or a duration, and codes are the language.
    for a, b in pairwise(free("decimal", "integer")):
        timed = kinds[a] == kinds[b] == "decimal" or repeats(columns[audio])
        if timed and "start" not in names and _ascend(columns[a], columns[b]):
            names[a], names[b] = "start", "end"
    for i in free("decimal")[:1]:
        names[i] = "seconds"
    for i in free("language")[:1]:
        if len(kinds) > 3 or i > text:  # in `path|EN-US|text`, the code names a voice
            names[i] = "language"

    # 4. The speaker is the first other label that most rows have, unless it never repeats.
    for i in free("word", "integer", "language", "name", "prose"):
        if i < audio and "id" not in names and _names_files(columns[i], columns[audio]):
            names[i] = "id"
        elif "speaker" not in names and 2 * len(cells[i]) >= min(len(columns[i]), _SAMPLE):
            few = len(cells[i]) < 100 and kinds[i] not in ("name", "prose") and i > audio
            counts = kinds[i] == "integer" and _measures(columns[i], columns[text])
            if (few or len(set(cells[i])) < len(cells[i])) and not counts and i not in varied:
                names[i] = "speaker"
    return names, sure
