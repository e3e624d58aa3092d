"""Corpus layouts: how each is recognised, and who reads it.

A reader takes a path and a `Reading`, and returns `Reading.table(...)`: the corpus's columns,
with audio paths as listed. `Reading.finish` does the rest, alike for every layout.
"""

import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path

import pyarrow as pa

from ttskit.corpus.formats import folders, kaldi, records, tables
from ttskit.corpus.formats.paths import is_audio, walk
from ttskit.corpus.formats.reading import Reading
from ttskit.corpus.table import Self
from ttskit.errors import DataError, check_choice
from ttskit.files import StrPath, local_path

# Format: (the file names that tell it, its reader). The first match wins.
READERS: dict[str, tuple[str, Callable[[Path, Reading], pa.Table]]] = {
    "kaldi": ("wav.scp", kaldi.read),
    "librispeech": ("*.trans.txt", folders.read_chapter),
    "libritts": ("*.trans.tsv", folders.read_chapter),
    "parquet": ("*.parquet", records.read_parquet),
    "lhotse": ("*cuts*.json* *supervisions*.json*", records.read_json),
    "nemo": ("*manifest*.json*", records.read_json),
    "json": ("*.json *.jsonl *.ndjson", records.read_json),
    "xlsx": ("*.xlsx", tables.read_workbook),
    "common_voice": ("validated.tsv", tables.read),
    "csv": ("*.csv *.tsv", tables.read),
    "filelist": ("*.txt *.cleaned *.list", tables.read),
    "ljspeech": ("", tables.read),
    "vctk": ("", folders.read_vctk),
    "folder": ("", folders.read_pairs),
}
_IN_PARTS = ("librispeech", "libritts", "parquet")  # many files make one corpus
_MAIN = "wav.scp metadata.* transcript.txt validated.tsv *cuts*.json* *supervisions*.json*"
_PAIRS = (("metadata_train.csv", "metadata_eval.csv"), ("train_list.txt", "val_list.txt"))
_SPLIT = re.compile(
    r"(?<![a-z])(train|dev|val|eval|valid|validation|test)([-.](clean|other)([-.]\d+)?)?(?![a-z])"
)
_ASIDE = "readme* licen[cs]e* dataset_info*.json"


def _matches(path: Path, patterns: str) -> bool:
    return any(fnmatchcase(path.name.lower().removesuffix(".gz"), p) for p in patterns.split())


def detect(path: Path) -> str:
    return next((name for name, (names, _) in READERS.items() if _matches(path, names)), "")


def _search(folder: Path, format: str | None) -> tuple[str, list[Path]]:
    """Return a folder's format, and what its reader must read."""
    if format is None and (folder / "txt").is_dir() and any(folder.glob("wav48*")):
        format = "vctk"
    if format in ("vctk", "folder"):
        return format, [folder]
    entries = sorted(path for path in folder.iterdir() if not path.name.startswith((".", "~$")))
    top = [path for path in entries if path.is_file() and detect(path)]
    found = [path for path in top if _matches(path, _MAIN)]
    for pair in ([folder / name for name in names] for names in _PAIRS):  # XTTS's and StyleTTS2's
        if not found and set(pair) <= set(top):
            return format or detect(pair[0]), pair
    if format:
        named = [path for path in top if detect(path) == format]
        found = [path for path in named if path in found] or named or found
    if not found or format in _IN_PARTS:
        files = walk(folder)
        for name in _IN_PARTS:
            parts = [path for path in files if _matches(path, READERS[name][0])]
            if parts and format in (None, name):
                return name, parts
        if not format and any(map(folders.find_transcript, filter(is_audio, files))):
            return "folder", [folder]
        found = [path for path in top if not _matches(path, _ASIDE)]
        found = found or [path for path in files if _matches(path, _MAIN) and detect(path)]
    if not found and len(entries) == 1 and entries[0].is_dir():  # as archives unpack
        return _search(entries[0], format)
    if not found:
        raise DataError(
            f"{folder} holds no manifest, and no audio with .txt or .lab files beside it. "
            "Pass the corpus's own folder or its manifest, with format= if need be."
        )
    if len(found) == 2 and "cuts" in found[0].name and "supervisions" in found[1].name:
        found.pop()  # the cuts hold the supervisions
    if len(found) > 1:
        names = ", ".join(str(path.relative_to(folder)) for path in found[:8])
        raise DataError(
            f"{folder} holds {len(found)} manifests ({names}). Pass one of them as the path; "
            "corpora join with +."
        )
    return format or detect(found[0]), found


def _with_split(table: pa.Table, part: Path, folder: Path) -> pa.Table:
    """Add a `split` column where a part's path below the corpus's folder names one."""
    found = _SPLIT.search(part.relative_to(folder).as_posix())
    if not found or not len(table) or "split" in table.column_names:
        return table
    return table.append_column("split", pa.repeat(found[0], len(table)))


def read(kind: type[Self], path: StrPath, reading: Reading, root: StrPath | None = None) -> Self:
    """Do the work of `read_corpus`, and return a corpus of the class `kind`."""
    format = reading.format
    check_choice("errors", reading.errors, ("raise", "skip"))
    check_choice("format", format, (None, *READERS))
    path, base = local_path(path), None if root is None else local_path(root)
    if not path.exists():
        raise DataError(f"{path} does not exist. Pass a corpus's folder or its manifest.")
    if base and not base.is_dir():
        raise DataError(f"root={str(base)!r} is not a folder. Pass the one that holds the audio.")
    name, parts = _search(path, format) if path.is_dir() else (format or detect(path), [path])
    _, reader = READERS[name or "csv"]
    source = path if name in _IN_PARTS or len(parts) > 1 else parts[0]
    try:
        found = [_with_split(reader(part, reading), part, source) for part in parts]
        table, folder = reading.find_audio(
            found, source if source.is_dir() else source.parent, base, True
        )
        return reading.finish(kind, [table], source, folder)
    except (pa.ArrowException, UnicodeError, RecursionError) as error:  # such as a list for a text
        raise DataError(f"{source}: a field has the wrong type ({error}). Correct it.") from error
