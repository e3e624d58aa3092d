"""Public corpora with a list in each of many folders, whose names say who speaks, and in what."""

import re
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from ttskit.corpus.formats import records, tables
from ttskit.corpus.formats.reading import Reading, columns_of
from ttskit.corpus.table import pc
from ttskit.files import read_lines
from ttskit.text.languages import parse_language

_MLS = "/mls_(dutch|english|french|german|italian|polish|portuguese|spanish)"
_BOOK = r"/(?:by_book|[a-z]{2}_[A-Z]{2})/(female|male|mix)/(?:([^/]+)/)?[^/]+/metadata\.csv$"


def _with(table: pa.Table, **added: Any) -> pa.Table:
    """Set each column to one string, or to a function of the table. A false value sets none."""
    columns = columns_of(table)
    for name, value in added.items():
        if len(table) and value:
            columns[name] = value(table) if callable(value) else pa.repeat(value, len(table))
    return pa.table(columns)


def _sub(name: str, pattern: str, new: str) -> Callable[[pa.Table], Any]:
    return lambda table: pc.replace_substring_regex(table[name], pattern, new)


def _found(pattern: str, path: Path) -> str:
    """Return the group of a pattern's last match in a path, or ""."""
    return ["", *re.findall(pattern, path.as_posix())][-1]


def _read_list(path: Path, reading: Reading) -> pa.Table:
    return tables.read(path, replace(reading, columns=["audio", "text"]))


def read_mls(path: Path, reading: Reading) -> pa.Table:
    """Read `SPEAKER_BOOK_CLIP<tab>text`, with the audio in `audio/SPEAKER/BOOK/`."""
    return _with(
        _read_list(path, reading),
        audio=any(path.parent.glob("audio/*/*/*"))
        and _sub("audio", r"^(\d+)_(\d+)_", r"audio/\1/\2/\0"),
        speaker=_sub("audio", "_.*", ""),
        language=parse_language(_found(_MLS, path)).code,
    )


def read_aishell3(path: Path, reading: Reading) -> pa.Table:
    """Read `FILE<tab>text`, where each character is followed by its pinyin."""
    return _with(
        _read_list(path, reading),
        audio=any(path.parent.glob("wav/*/*")) and _sub("audio", "^.{7}", r"wav/\0/\0"),
        speaker=_sub("audio", "^(.{7}).*", r"\1"),
        text=_sub("text", r"(\S+)\s+\S+\s*", r"\1"),
        pinyin=_sub("text", r"\S+\s+(\S+)", r"\1"),
        language="zh",
    )


def read_arctic(path: Path, reading: Reading) -> pa.Table:
    """Read Festival's prompts. Every voice has the same ids, so its name goes in front."""
    voice = _found(r"/cmu_[a-z]+_(\w+)_arctic/etc/", path)
    return _with(
        _read_list(path, reading),
        audio=(path.parent.parent / "wav").is_dir() and _sub("audio", "^.", r"../wav/\0"),
        id=voice and _sub("audio", "^.", rf"{voice}_\0"),
        speaker=voice,
        language=voice and "en",
    )


def read_jsut(path: Path, reading: Reading) -> pa.Table:
    return _with(_read_list(path, reading), language="ja", subset=path.parent.name)


def read_m_ailabs(path: Path, reading: Reading) -> pa.Table:
    """Read a book in LJSpeech's layout. One under `mix/` has several readers, and names none."""
    gender, speaker = found.groups() if (found := re.search(_BOOK, path.as_posix())) else ("", "")
    return _with(
        tables.read(path, replace(reading, format="ljspeech")),
        speaker=speaker,
        language="-".join(parse_language(_found("/([a-z]{2}_[A-Z]{2})(?=/)", path))).strip("-"),
        gender=gender != "mix" and gender,
        book=path.parent.name,
    )


def read_hifitts(path: Path, reading: Reading) -> pa.Table:
    """Read NeMo's manifests, named `SPEAKER_manifest_QUALITY_SPLIT.json`."""
    speaker, quality = _found(r"(\d+)_manifest_", path), _found("_manifest_(clean|other)", path)
    return _with(records.read_json(path, reading), speaker=speaker, language="en", quality=quality)


# Format: (how its lists' paths end, how they begin if the name is a common one, the reader).
LAYOUTS = {
    "mls": (r"/transcripts\.(?i:txt)$", r"\d+_\d+_\d+\b", read_mls),
    "aishell3": (r"/content\.(?i:txt)$", r"SSB\d+\b", read_aishell3),
    "cmu_arctic": (r"/txt\.done\.data$", "", read_arctic),
    "jsut": (r"/transcript_utf8\.txt$", "", read_jsut),
    "m_ailabs": (_BOOK, "", read_m_ailabs),
    "hifitts": (r"/\d+_manifest_(clean|other)_(train|dev|test)\.json$", "", read_hifitts),
}
_ANY = re.compile("|".join(ending for ending, _, _ in LAYOUTS.values()))


def recognise(path: Path, reading: Reading) -> str:
    """Return the public layout that a file is a list of, or ""."""
    for name, (ending, start, _) in LAYOUTS.items() if _ANY.search(path.as_posix()) else ():
        if re.search(ending, path.as_posix()) and reading.format in (None, name):
            lines = islice(read_lines(path, encoding=reading.encoding), 5)
            if reading.format or any(re.match(start, line.lstrip('" ')) for _, line in lines):
                return name
    return ""
