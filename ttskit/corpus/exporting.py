"""Exporting a corpus: a WAV file for each row, and a manifest."""

import contextlib
import hashlib
import io
import os
import re
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from filelock import Timeout

from ttskit.corpus import audio
from ttskit.corpus.decoding import map_clips
from ttskit.corpus.formats.writers import check_fit, write
from ttskit.corpus.table import (
    Self,
    at_row,
    find_repeats,
    origins_of,
    spans_of,
    where,
    with_provenance,
)
from ttskit.errors import DataError
from ttskit.files import file_lock
from ttskit.parallel import progress

_UNFINISHED = ".unfinished-export"
# Names that Windows reserves, and those that would be all extension.
_RESERVED = re.compile(r"(?i)(con|prn|aux|nul|com\d|lpt\d) *(\..*)?|\.*")
_MAX_NAME = 250  # bytes before ".wav": file systems allow 255


def _file_name(id: str) -> str:
    """Return a name that any system accepts. One that had to be respelt ends in a hash."""
    name = re.sub(r'[<>:"/\\|?*\x00-\x1f]', "_", id)
    with contextlib.suppress(UnicodeError):  # under an ASCII locale
        if len(os.fsencode(name)) <= _MAX_NAME and not _RESERVED.fullmatch(name):
            return f"{name}.wav"
    from anyascii import anyascii

    plain = re.sub(r"[^\w-]", "_", anyascii(name))[:100]
    return f"{plain}-{hashlib.sha256(id.encode()).hexdigest()[:8]}.wav"


def _finish(
    wave: np.ndarray, rate: int, trim_db: float | None, level_db: float | None
) -> np.ndarray:
    """Return a wave without its quiet ends, with its speech at a level."""
    hop = max(rate // 100, 1)
    power = np.square(np.pad(wave, (0, -len(wave) % hop)), dtype=float).reshape(-1, hop).mean(1)
    if not power.any():
        return wave
    if trim_db is not None:
        loud = np.flatnonzero(power >= power.max() * 10 ** (-abs(trim_db) / 10))
        wave = wave[max(loud[0] - 5, 0) * hop : (loud[-1] + 6) * hop]  # with 50 ms to spare
    if level_db is not None:
        speech = power[power >= power.max() / 1e4].mean()  # pauses do not count
        wave = wave * (10 ** (level_db / 20) / np.sqrt(speech))
    return wave


@contextlib.contextmanager
def _filling(folder: Path) -> Iterator[None]:
    """Hold a new or empty folder. A failure restores it; a kill leaves a mark for the next run."""
    created, mark = not folder.exists(), folder / _UNFINISHED
    names = set() if created or folder.is_file() else {path.name for path in folder.iterdir()}
    ours = {name for name in names if mark.exists() and re.fullmatch(r"wavs|\..*", name)}
    if folder.is_file() or names - ours:
        raise DataError(f"{folder} is not empty. Export to a new folder.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = file_lock(mark).acquire(timeout=0)
    except Timeout:
        raise DataError(f"Another process is exporting to {folder}. Wait for it.") from None
    try:
        with held:
            shutil.rmtree(folder / "wavs", ignore_errors=True)
            (folder / "wavs").mkdir()
            yield
    except BaseException:
        if all(re.fullmatch(r"wavs|\..*", path.name) for path in folder.iterdir()):
            shutil.rmtree(folder if created else folder / "wavs", ignore_errors=True)
        raise
    finally:
        mark.unlink(missing_ok=True)


def export(
    corpus: Self,
    folder: Path,
    format: str,
    sample_rate: int | None,
    trim_db: float | None,
    level_db: float | None,
) -> Self:
    import soundfile

    if level_db is not None and not level_db < 0:
        raise ValueError(f"level_db={level_db} must be below full scale, such as -23.")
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
    new = corpus.with_columns(audio=[folder / "wavs" / n for n in names], start=None, end=None)
    check_fit(new, format)  # before the slow part
    rate = sample_rate or corpus.load_audio(0)[1]

    def save(i: int, clip: audio.Clip) -> bool:
        wave, found, path = clip.mono(), clip.rate, folder / "wavs" / names[i]
        if found != rate and not sample_rate:
            raise DataError(f"it is at {found} Hz, not {rate}. Pass sample_rate=.")
        wave = _finish(audio.resample(wave, found, rate), rate, trim_db, level_db)
        peak = float(np.abs(wave).max(initial=1))
        samples = np.clip(np.round(wave / peak * 32768), -32768, 32767).astype(np.int16)
        soundfile.write(data := io.BytesIO(), samples, rate, "PCM_16", format="WAV")
        try:  # by Python, since libsndfile hides the system's cause
            path.write_bytes(data.getbuffer())
        except OSError as error:
            message = f"{where(corpus, i)}: cannot write {path}: {error.strerror}."
            raise OSError(error.errno, f"{message} Export to another folder.") from error
        return peak > 1

    clipped, results = np.zeros(len(corpus), bool), map_clips(save, spans_of(corpus))
    with _filling(folder), contextlib.closing(results), progress("Exporting", len(corpus)) as bar:
        for i, result in results:
            if isinstance(result, DataError):
                raise at_row(corpus, i, result)
            clipped[i] = result
            bar.update()
        path, copy = write(new, folder, format, stacklevel=4)
    if len(lowered := corpus["id"][clipped]):
        message = f"Clips turned down so as not to clip: {len(lowered)}, first {lowered[0]!r}."
        warnings.warn(message, stacklevel=3)
    file = pa.repeat(str(path), len(new)).dictionary_encode()
    return with_provenance(new, folder, origins=origins_of(copy).set_column(0, "file", file))
