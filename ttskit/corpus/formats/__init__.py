"""Corpus layouts: how each is recognised, and who reads it.

A reader takes a path and a `Reading`, and returns `Reading.table(...)`: the corpus's columns,
with audio paths as listed. `Reading` does the rest, alike for every layout.
"""

import glob
import os
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import pyarrow as pa

from ttskit.corpus.formats import folders, kaldi, parquet, public, records, shards, tables
from ttskit.corpus.formats.paths import AUDIO_FOLDERS, SPLIT, is_audio, walk
from ttskit.corpus.formats.reading import Reading
from ttskit.corpus.table import Self
from ttskit.errors import DataError, check_choice
from ttskit.files import StrPath, local_path

# Format: (the file names that tell it, its reader). The first match wins.
READERS: dict[str, tuple[str, Callable[[Path, Reading], pa.Table]]] = {
    "kaldi": ("wav.scp", kaldi.read),
    "librispeech": ("*.trans.txt", folders.read_chapter),
    "libritts": ("*.trans.tsv", folders.read_chapter),
    "parquet": ("*.parquet", parquet.read),
    "webdataset": ("*.tar *.tgz *.tar.bz2 *.tar.xz *.tar.zst", shards.read),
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
    **{name: ("", reader) for name, (_, _, reader) in public.LAYOUTS.items()},
}
_CHAPTERS = ("librispeech", "libritts")
_IN_PARTS = (*_CHAPTERS, "parquet")  # many files make one corpus
_MAIN = "wav.scp metadata.* transcript.txt validated.tsv *cuts*.json* *supervisions*.json*"
# XTTS and StyleTTS2 keep one corpus in two lists.
_PAIRS = (("metadata_train.csv", "metadata_eval.csv"), ("train_list.txt", "val_list.txt"))
_SHAR = "cuts.[0-9]*.jsonl"
_ASIDE = "readme* licen[cs]e* dataset_info*.json"


def _matches(path: Path, patterns: str) -> bool:
    return any(fnmatchcase(path.name.lower().removesuffix(".gz"), p) for p in patterns.split())


def detect(path: Path) -> str:
    return next((name for name, (names, _) in READERS.items() if _matches(path, names)), "")


def _search_below(folder: Path, reading: Reading, top: list[Path]) -> tuple[str, list[Path]]:
    """Return the format and the parts of a folder with no main manifest, only those in `top`."""
    format = reading.format
    lists = {p: name for p in walk(folder, AUDIO_FOLDERS) if (name := public.recognise(p, reading))}
    if len(set(lists.values())) == 1:
        return next(iter(lists.values())), list(lists)
    files = walk(folder)
    for name, names in *((name, READERS[name][0]) for name in _IN_PARTS), ("lhotse", _SHAR):
        parts = [path for path in files if _matches(path, names)]
        if parts and format in (None, name):
            return name, parts
    clips = list(filter(is_audio, files))
    archives = [path for path in files if _matches(path, READERS["webdataset"][0])]
    tars = {path for path in archives if path.suffix.lower() == ".tar"}
    archives = [path for path in archives if path.with_suffix("") not in tars]  # decompressed
    if format == "webdataset" or (tars and not clips and not format):
        return "webdataset", archives
    sidecars: list[Path] = []
    for clip in () if format else clips:
        sidecars += map(Path, folders.find_sidecars(clip)[:1])
        if sidecars and sidecars[-1].suffix != ".json":
            return "folder", [folder]
    found = [path for path in top if not _matches(path, _ASIDE)]
    found = found or [path for path in files if _matches(path, _MAIN) and detect(path)]
    # JSON beside the audio gives way to a manifest, and may be one: `talk.json` for `talk.wav`.
    described = bool(sidecars) and records.is_sidecar(sidecars[0], reading)
    if described and not (found := sorted(set(found) - set(sidecars))):
        return "folder", [folder]
    return ("", found) if found else ("webdataset", archives)


def _search(folder: Path, reading: Reading) -> tuple[str, list[Path]]:
    """Return a folder's format, or "" if its files' names tell it, and what must be read."""
    format = reading.format
    if format is None and (folder / "txt").is_dir() and any(folder.glob("wav48*")):
        format = "vctk"
    if format in ("vctk", "folder"):
        return format, [folder]
    entries = sorted(path for path in folder.iterdir() if not path.name.startswith((".", "~$")))
    top = [path for path in entries if detect(path) not in ("", "webdataset") and path.is_file()]
    found = [path for path in top if _matches(path, _MAIN)]
    for pair in ([folder / name for name in names] for names in _PAIRS):
        if not found and set(pair) <= set(top):
            return "", pair
    if format:
        named = [path for path in top if detect(path) == format]
        found = [path for path in named if path in found] or named or found
    if not found or format in (*_IN_PARTS, "webdataset") or _matches(found[0], _SHAR):
        name, found = _search_below(folder, reading, top)
        if name and found:
            return name, found
    if not found and len(entries) == 1 and entries[0].is_dir():  # as archives unpack
        return _search(entries[0], reading)
    if not found:
        raise DataError(
            f"{folder} holds no manifest, no tar shards, and no audio with .txt, .lab or .json "
            "beside it. Pass the corpus's own folder or its manifest, with format= if need be."
        )
    if len(found) == 2 and "cuts" in found[0].name and "supervisions" in found[1].name:
        found.pop()  # the cuts hold the supervisions
    if len(found) > 1:
        names = ", ".join(str(path.relative_to(folder)) for path in found[:8])
        raise DataError(
            f"{folder} holds {len(found)} manifests ({names}). Pass one of them as the path, or a "
            "list of those that make the corpus."
        )
    return "", found


def _identify(path: Path, reading: Reading) -> tuple[str, Path]:
    """Return a file's format, and the file to read for it."""
    packed = path.with_name(re.sub(r"^recording(.*)\.tar$", r"cuts\1.jsonl.gz", path.name))
    for cuts in packed, packed.with_suffix(""):  # Lhotse's Shar lists a tar's rows beside it
        if path.match("recording*.tar") and cuts.is_file():
            return "lhotse", cuts
    if is_audio(path):
        raise DataError(
            f"{path} is audio, not a list of clips. Put its transcript in {path.stem}.txt beside "
            "it and pass the folder, or cut a long recording into clips with tk.segment."
        )
    if path.suffix.lower() in (".zip", ".7z", ".rar"):
        raise DataError(f"{path} is an archive. Unpack it and pass the folder.")
    return reading.format or public.recognise(path, reading) or detect(path) or "csv", path


def _expand(pattern: StrPath) -> list[Path]:
    """Return a path that exists, or those that a glob or WebDataset's `{000..009}` stands for."""
    path = local_path(pattern)
    if path.exists():
        return [path]
    if span := re.fullmatch(r"(.*)\{(\d+)\.\.(\d+)\}(.*)", os.fspath(pattern)):
        numbers = range(int(span[2]), int(span[3]) + 1)
        return [p for n in numbers for p in _expand(f"{span[1]}{n:0{len(span[2])}}{span[4]}")]
    if found := glob.glob(os.path.expanduser(pattern), recursive=True):
        return sorted(map(local_path, found))
    raise DataError(f"{path} does not exist. Pass a corpus's folder or its manifest.")


def _list_parts(paths: list[Path], reading: Reading) -> dict[Path, str]:
    """Return each file or folder that a reader must read, with its format."""
    parts = {}
    for path in paths:
        name, found = _search(path, reading) if path.is_dir() else ("", [path])
        for part in found:
            format, file = (name, part) if name else _identify(part, reading)
            parts[file] = format
    return parts


def _name_splits(parts: dict[Path, str], top: Path) -> dict[Path, str]:
    """Return the splits that the parts' paths below the corpus's folder name."""
    found = {p: SPLIT.search(p.relative_to(top).as_posix()) for p in parts if p.is_relative_to(top)}
    if all(found.values()) or set(parts.values()) <= set(_IN_PARTS):  # else a word in some title
        return {part: split[0] for part, split in found.items() if split}
    return {}


def _read_part(path: Path, format: str, split: str | None, reading: Reading) -> pa.Table:
    table = READERS[format][1](path, reading)
    if not split or not len(table) or "split" in table.column_names:
        return table
    return table.append_column("split", pa.repeat(split, len(table)))


def read(kind: type[Self], source: Any, reading: Reading, root: StrPath | None = None) -> Self:
    """Do the work of `read_corpus`, and return a corpus of the class `kind`."""
    check_choice("errors", reading.errors, ("raise", "skip"))
    check_choice("format", reading.format, (None, *READERS))
    if parquet.is_dataset(source):
        source = parquet.save_dataset(source)
    patterns = [source] if isinstance(source, str | os.PathLike) else source
    paths = [path for pattern in patterns for path in _expand(pattern)]
    if not paths:
        raise DataError("The list of paths is empty. Pass a corpus's folders or its manifests.")
    base = None if root is None else local_path(root)
    if base and not base.is_dir():
        raise DataError(f"root={str(base)!r} is not a folder. Pass the one that holds the audio.")
    parts = _list_parts(paths, reading)
    first, name = next(iter(parts.items()))
    several = len(parts) > 1 or name in (*_IN_PARTS, "webdataset", *public.LAYOUTS)
    top = Path(os.path.commonpath(paths)) if several else first
    splits = _name_splits(parts, top)
    # The audio of each manifest is sought from its own folder. Thousands of chapters count as one.
    together = len(paths) == 1 and name in _CHAPTERS
    groups = [list(parts)] if together else [[part] for part in parts]
    found = []
    try:
        for group in groups:
            rows = [_read_part(part, parts[part], splits.get(part), reading) for part in group]
            at = top if together else group[0]
            table, folder = reading.find_audio(rows, at, base, alone=len(groups) == 1)
            found.append(table)
        whole = folder if len(groups) == 1 else (base or top) if len(paths) == 1 else None
        return reading.finish(kind, found, top, whole)
    except (pa.ArrowException, UnicodeError, RecursionError) as error:  # such as a list for a text
        raise DataError(f"{top}: a field has the wrong type ({error}). Correct it.") from error
