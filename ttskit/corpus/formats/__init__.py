"""Corpus layouts: how each is recognised, and which function reads it.

A reader takes a path and a `Reading`, and returns `reading.table(...)`, with the audio's paths as
the file lists them. `Reading` then finds the audio and checks the rows, alike for every layout.
"""

import glob
import os
import re
from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import pyarrow as pa

from ttskit.corpus.formats import folders, kaldi, parquet, public, records, shards, tables
from ttskit.corpus.formats.paths import AUDIO_FOLDERS, EXTENSION, SPLIT, is_audio, walk
from ttskit.corpus.formats.reading import NO_TEXT, Reading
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
_SHAR = "cuts.[0-9]*.jsonl"
_IN_PARTS = (*_CHAPTERS, "parquet", "webdataset")  # many files make one corpus
_MAIN = "wav.scp metadata.* transcript.txt validated.tsv *cuts*.json* *supervisions*.json*"
_BY_SPLIT = "metadata_*.csv *_list.txt *_manifest.json"  # as XTTS, StyleTTS2 and NeMo keep them
_HELD_OUT = "held_out_val.* held_out_test.*"  # what an export keeps out of a trainer's one list
_ASIDE = "readme* licen[cs]e* dataset_info*.json"


def _matches(path: Path, patterns: str) -> bool:
    return any(fnmatchcase(path.name.lower().removesuffix(".gz"), p) for p in patterns.split())


def _among(paths: list[Path], patterns: str) -> list[Path]:
    return [path for path in paths if _matches(path, patterns)]


def detect(path: Path) -> str:
    """Return the format that a file's name stands for, or ""."""
    return next((name for name, (names, _) in READERS.items() if _matches(path, names)), "")


def _lists_clips(path: Path) -> bool:
    """Tell a manifest from notes: it is named for a split, or its start names an audio file."""
    with open(path, encoding="latin-1") as file:
        names_audio = re.search(EXTENSION.replace("$", r"\b"), file.read(4096))
    return bool(names_audio or SPLIT.search(path.name.lower()))


def _search_below(folder: Path, reading: Reading, top: list[Path]) -> list[Path]:
    """Return what to read in a folder that has no main manifest, but only those in `top`."""
    format = reading.format
    lists = {p: name for p in walk(folder, AUDIO_FOLDERS) if (name := public.recognise(p, reading))}
    if len(set(lists.values())) == 1:
        return list(lists)
    files = walk(folder)
    for name in (*_CHAPTERS, "parquet", "lhotse"):
        parts = _among(files, _SHAR if name == "lhotse" else READERS[name][0])
        if parts and format in (None, name):
            return parts
    clips, tars = list(filter(is_audio, files)), {p for p in files if p.suffix.lower() == ".tar"}
    # `a.tar.gz` is passed over if it has been decompressed to `a.tar`.
    archives = [p for p in _among(files, READERS["webdataset"][0]) if p.with_suffix("") not in tars]
    if format == "webdataset" or (tars and not clips and not format):
        return archives
    sidecars: list[Path] = []
    for clip in () if format else clips:
        sidecars += map(Path, folders.find_sidecars(clip)[:1])
        if sidecars and sidecars[-1].suffix != ".json":
            return [folder]
    found = [path for path in top if not _matches(path, _ASIDE)]
    if loose := bool(clips) and not reading.text and not format:
        found = list(filter(_lists_clips, found))
    found = found or list(filter(detect, _among(files, _MAIN)))
    # JSON beside the audio gives way to a manifest, and may be one: `talk.json` for `talk.wav`.
    if sidecars and records.is_sidecar(sidecars[0], reading):
        return _choose(folder, sorted(set(found) - set(sidecars))) or [folder]
    return _choose(folder, found) or ([folder] if loose else archives)


def _choose(folder: Path, found: list[Path]) -> list[Path]:
    """Refuse a folder's manifests if there are several that may list the same clips."""
    if len(found) == 2 and "cuts" in found[0].name and "supervisions" in found[1].name:
        return found[:1]  # the cuts hold the supervisions
    # Those whose paths differ only in a split's name, as train.txt and val.txt do, are one corpus.
    if len({SPLIT.sub("*", path.relative_to(folder).as_posix().lower()) for path in found}) > 1:
        names = ", ".join(str(path.relative_to(folder)) for path in found[:8])
        raise DataError(
            f"{folder} holds {len(found)} manifests ({names}). Pass one of them as the path, or a "
            "list of those that make the corpus."
        )
    return found


def _search(folder: Path, reading: Reading) -> list[Path]:
    """Return the files that list a folder's clips, or the folder if texts lie beside them."""
    format = reading.format
    if format in ("vctk", "folder") or (not format and folders.is_vctk(folder)):
        return [folder]
    entries = sorted(path for path in folder.iterdir() if not path.name.startswith((".", "~$")))
    top = [path for path in entries if detect(path) not in ("", "webdataset") and path.is_file()]
    held = _among(top, _HELD_OUT)
    top = [path for path in top if path not in held]
    named = [path for path in top if detect(path) == format]
    lists = [path for path in _among(top, _BY_SPLIT) if SPLIT.search(path.name)]
    found = _among(named, _MAIN) or named or _among(top, _MAIN) or lists * (len(lists) > 1)
    if found and format not in _IN_PARTS and not _matches(found[0], _SHAR):
        return _choose(folder, found) + held
    if found := _search_below(folder, reading, top) + held:
        return found
    if len(entries) == 1 and entries[0].is_dir():  # as an archive unpacks
        return _search(entries[0], reading)
    raise DataError(
        f"{folder} holds no manifest, no tar shards, and no audio with .txt, .lab or .json "
        f"beside it. Pass the corpus's folder or its manifest, with format= if need be. {NO_TEXT}"
    )


def _identify(path: Path, reading: Reading) -> tuple[Path, str]:
    """Return the file or folder to read for a path, and its format."""
    if path.is_dir():
        return path, reading.format or ("vctk" if folders.is_vctk(path) else "folder")
    packed = path.with_name(re.sub(r"^recording(.*)\.tar$", r"cuts\1.jsonl.gz", path.name))
    for cuts in packed, packed.with_suffix(""):  # Lhotse's Shar lists a tar's rows beside it
        if path.match("recording*.tar") and cuts.is_file():
            return cuts, "lhotse"
    if is_audio(path):
        raise DataError(
            f"{path} is audio, not a list of clips. Put its transcript in {path.stem}.txt beside "
            f"it and pass the folder, or cut a long recording into clips with tk.segment. {NO_TEXT}"
        )
    if path.suffix.lower() in (".zip", ".7z", ".rar"):
        raise DataError(f"{path} is an archive. Unpack it and pass the folder.")
    if path.suffix == ".arrow":
        raise DataError(f"{path} is part of a dataset. Pass datasets.Dataset.from_file(path).")
    with suppress(OSError), open(path, "rb") as file:
        if file.read(5) == b"PAR1\x15":  # CosyVoice names its Parquet files `.tar`
            return path, "parquet"
    return path, reading.format or public.recognise(path, reading) or detect(path) or "csv"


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


def _name_splits(parts: dict[Path, str], top: Path) -> dict[Path, str]:
    """Return the split that each part's path names below the corpus's folder, or ""."""
    below = {p: p.relative_to(top).as_posix().lower() for p in parts if p.is_relative_to(top)}
    splits = {part: (SPLIT.search(name) or [""])[0] for part, name in below.items()}
    held, trained = _among(list(parts), _HELD_OUT), "train" in splits.values()
    for part, split in splits.items():
        if part in held or part.name == "metadata_eval.csv":  # which XTTS validates on
            splits[part] = "test" if "test" in part.name else "val"
        elif held and not split:
            splits[part] = "train"
        elif not split and trained and parquet.is_split(part):
            splits[part] = part.stem.split("-")[0]
    return {} if "m_ailabs" in parts.values() else splits  # whose folders are books' titles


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
    paths = [parquet.unpack(path) for pattern in patterns for path in _expand(pattern)]
    if not paths:
        raise DataError("The list of paths is empty. Pass a corpus's folders or its manifests.")
    base = None if root is None else local_path(root)
    if base and not base.is_dir():
        raise DataError(f"root={str(base)!r} is not a folder. Pass the one that holds the audio.")
    if not reading.text and all(is_audio(path) and path.is_file() for path in paths):
        top = Path(os.path.commonpath([path.parent for path in paths]))
        table = reading.find_audio([folders.read_pairs(top, reading, paths)], top, None, True)[0]
        return reading.finish(kind, [table], top, None)
    listed = [p for path in paths for p in (_search(path, reading) if path.is_dir() else [path])]
    parts = dict(_identify(path, reading) for path in listed)
    first, name = next(iter(parts.items()))
    several = len(parts) > 1 or name in (*_IN_PARTS, *public.LAYOUTS)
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
