"""Exporting a corpus: a WAV file for each row, and a manifest."""

import contextlib
import hashlib
import io
import os
import re
import shutil
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from filelock import Timeout

from ttskit import audio
from ttskit.audio import levels
from ttskit.audio.clips import map_clips
from ttskit.corpus.formats import speakers
from ttskit.corpus.formats.trainers import TRAINERS, find_misfits, render
from ttskit.corpus.formats.writers import WRITERS, check_fit, pack_parquet, write
from ttskit.corpus.table import (
    Self,
    Utterances,
    at_row,
    find_repeats,
    origins_of,
    spans_of,
    where,
    with_provenance,
)
from ttskit.errors import DataError
from ttskit.files import file_lock, write_atomic
from ttskit.parallel import progress

_UNFINISHED = ".unfinished-export"
# Names that Windows reserves, and those that would be all extension.
_RESERVED = re.compile(r"(?i)(con|prn|aux|nul|com\d|lpt\d) *(\..*)?|\.*")
_MAX_NAME = 250  # bytes before ".wav": file systems allow 255
_PAIRS = {  # the lists for training and for validation, where `val` is given
    "filelist": ("train_list.txt", "val_list.txt"),
    "nemo": ("train_manifest.json", "val_manifest.json"),
    "parquet": ("train", "validation"),
}
ONE_LIST = ("ljspeech", "piper", "f5", "gpt_sovits")  # formats with no place for a split


def _file_name(id: str) -> str:
    """Return a name that any system accepts. One that had to be respelt ends in a hash."""
    name = re.sub(r'[<>:"/\\|?*\x00-\x1f]', "_", id)
    with contextlib.suppress(UnicodeError):  # under an ASCII locale
        if len(os.fsencode(name)) <= _MAX_NAME and not _RESERVED.fullmatch(name):
            return f"{name}.wav"
    from anyascii import anyascii

    plain = re.sub(r"[^\w-]", "_", anyascii(name))[:100]
    return f"{plain}-{hashlib.sha256(id.encode()).hexdigest()[:8]}.wav"


@contextlib.contextmanager
def _filling(folder: Path, manifests: Iterable[str]) -> Iterator[None]:
    """Hold a new or empty folder. A failure restores it; a kill leaves a mark for the next run."""
    created, mark = not folder.exists(), folder / _UNFINISHED
    ours = {"wavs", speakers.FILE, *manifests}
    names = set() if created or folder.is_file() else {path.name for path in folder.iterdir()}
    left = {name for name in names if mark.exists() and (name in ours or name.startswith("."))}
    if folder.is_file() or names - left:
        raise DataError(f"{folder} is not empty. Export to a new folder.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = file_lock(mark).acquire(timeout=0)
    except Timeout:
        raise DataError(f"Another process is exporting to {folder}. Wait for it.") from None

    def clear() -> None:
        shutil.rmtree(folder / "wavs", ignore_errors=True)
        for name in ours:
            with contextlib.suppress(OSError):
                (folder / name).unlink()

    try:
        with held:
            clear()
            (folder / "wavs").mkdir()
            yield
    except BaseException:
        clear()
        if created and all(path.name.startswith(".") for path in folder.iterdir()):
            shutil.rmtree(folder, ignore_errors=True)
        raise
    finally:
        mark.unlink(missing_ok=True)


def _name_files(corpus: Utterances, format: str) -> list[str]:
    names = [_file_name(id) for id in corpus["id"]]
    for row, first in find_repeats(pa.array([name.casefold() for name in names], pa.string())):
        pair = f"{where(corpus, first)} and {where(corpus, row)}"
        raise DataError(f"{pair} would share the file {names[row]!r}. Rename one.")
    for row, id in enumerate(corpus["id"] if format in ("ljspeech", "filelist") else ()):
        if names[row] != f"{id}.wav":
            raise DataError(
                f"{where(corpus, row)}: format={format!r} names files by their ids, and this one "
                "is not a safe file name. Rename it, or use format='csv'."
            )
    return names


def _hold_out(corpus: Utterances, format: str, val: float | None) -> np.ndarray:
    """Return a mask of the rows for validation."""
    if val is None:
        if format not in TRAINERS or format in ONE_LIST:
            return np.zeros(len(corpus), bool)
        if "split" in corpus.columns:  # the trainer needs a split, and the corpus has its own
            held = np.array(
                [not str(split or "train").startswith("train") for split in corpus["split"]]
            )
            if 0 < held.sum() < len(held):
                return held
        val = 0.05
    if format in ONE_LIST:
        raise ValueError(
            f"format={format!r} has one list, so it takes no val=. To keep rows from the trainer, "
            "export corpus.split(val)[0]."
        )
    if not 0 < val < 1:
        raise ValueError(f"val={val!r} must be a share above 0 and below 1, such as 0.05.")
    if len(corpus) < 2:
        raise DataError("One clip cannot be split for training and validation. Add more.")
    chosen = set(corpus.split(val)[1]["id"])
    held = np.array([id in chosen for id in corpus["id"]])
    if held.all() or not held.any():  # no trainer starts with an empty list
        held[-1] = not held[-1]
    return held


def _divide(format: str, held: np.ndarray) -> dict[str, np.ndarray]:
    """Return the rows of each list, by its file's name or, in Parquet, by its split's."""
    names = TRAINERS[format].files if format in TRAINERS else _PAIRS.get(format, ())
    if held.any() and names:
        return dict(zip(names, (np.flatnonzero(~held), np.flatnonzero(held))))
    name = names[0] if format in (*TRAINERS, "parquet") else WRITERS[format][0]
    return {name: np.arange(len(held))}


def _write_wavs(
    corpus: Utterances,
    paths: list[Path],
    sample_rate: int | None,
    trim_db: float | None,
    level_db: float | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each file's seconds, and whether it was turned down so as not to clip."""
    import soundfile

    rate = sample_rate or corpus.load_audio(0)[1]

    def save(i: int, clip: audio.Clip) -> tuple[float, bool]:
        wave, found = clip.mono(), clip.rate
        if found != rate and not sample_rate:
            raise DataError(f"it is at {found} Hz, not {rate}. Pass sample_rate=.")
        wave = audio.resample(wave, found, rate)
        wave = wave if trim_db is None else levels.trim(wave, rate, trim_db)
        wave = wave if level_db is None else levels.set_level(wave, rate, level_db)
        peak = float(np.abs(wave).max(initial=1))
        samples = np.clip(np.round(wave / peak * 32768), -32768, 32767).astype(np.int16)
        soundfile.write(data := io.BytesIO(), samples, rate, "PCM_16", format="WAV")
        try:  # by Python, since libsndfile hides the system's cause
            paths[i].write_bytes(data.getbuffer())
        except OSError as error:
            message = f"{where(corpus, i)}: cannot write {paths[i]}: {error.strerror}."
            raise OSError(error.errno, f"{message} Export to another folder.") from error
        return len(samples) / rate, peak > 1

    seconds, lowered = np.zeros(len(corpus)), np.zeros(len(corpus), bool)
    results = map_clips(save, spans_of(corpus))
    with contextlib.closing(results), progress("Exporting", len(corpus)) as bar:
        for i, result in results:
            if isinstance(result, DataError):
                raise at_row(corpus, i, result)
            seconds[i], lowered[i] = result
            bar.update()
    return seconds, lowered


def export(
    corpus: Self,
    folder: Path,
    format: str,
    val: float | None,
    sample_rate: int | None,
    trim_db: float | None,
    level_db: float | None,
) -> Self:
    """Do the work of `Corpus.export`. Whatever can be refused is, before the slow part."""
    if level_db is not None and not level_db < 0:
        raise ValueError(f"level_db={level_db} must be below full scale, such as -23.")
    paths = [folder / "wavs" / name for name in _name_files(corpus, format)]
    new = corpus.with_columns(audio=paths, start=None, end=None)
    check_fit(new, format)
    held, trainer = _hold_out(new, format, val), TRAINERS.get(format)
    parts = _divide(format, held)
    if held.any():
        new = new.with_columns(split=np.where(held, "val", "train"))
    lines, numbers = render(new, format, folder) if trainer else ([], {})

    places = []  # each row's file and line, part by part
    with _filling(folder, parts):
        rate = sample_rate or (trainer.rate if trainer else None)
        seconds, lowered = _write_wavs(corpus, paths, rate, trim_db, level_db)
        for name, rows in parts.items():
            path = folder / name
            if trainer:
                head = [trainer.header] if trainer.header else []
                write_atomic(path, "\n".join([*head, *(lines[i] for i in rows), ""]).encode())
                speakers.save(numbers, path)
                places += [(path, len(head) + n + 1) for n in range(len(rows))]
            elif format == "parquet":
                shards = pack_parquet(new[rows], folder / "wavs", name)
                places += [(folder / "data" / shard, row + 1) for shard, row in shards]
            else:
                copy = write(new[rows], path, format, new, stacklevel=4)[1]
                places += [(path, line) for line in origins_of(copy)["line"].to_pylist()]
        if format == "parquet":
            (folder / "wavs").rename(folder / "data")
    places = [places[i] for i in np.concatenate(list(parts.values())).argsort()]

    if len(ids := corpus["id"][lowered]):
        message = f"Clips turned down so as not to clip: {len(ids)}, first {ids[0]!r}."
        warnings.warn(message, stacklevel=3)
    for message in find_misfits(new, format, seconds) if trainer else ():
        warnings.warn(message, stacklevel=3)
    if format == "parquet":
        new = new.with_columns(audio=[f"{path}#audio:{line - 1}" for path, line in places])
    files = pa.array([str(path) for path, _ in places]).dictionary_encode()
    origins = pa.table({"file": files, "line": pa.array([n for _, n in places], pa.int64())})
    return with_provenance(new, folder, origins=origins)
