"""Exporting a corpus: a WAV file for each row, and a manifest."""

import contextlib
import hashlib
import io
import os
import re
import shutil
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from filelock import Timeout

from ttskit import audio
from ttskit.audio import levels
from ttskit.audio.clips import map_clips
from ttskit.corpus import card
from ttskit.corpus.formats import speakers, writers
from ttskit.corpus.formats.trainers import TRAINERS
from ttskit.corpus.splitting import TRAIN, VAL, side_of
from ttskit.corpus.table import Self, Utterances, at_row, find_repeats, spans_of, where
from ttskit.errors import DataError, check_choice
from ttskit.files import file_lock, write_atomic
from ttskit.parallel import progress

_UNFINISHED = ".unfinished-export"
# Names that Windows reserves, and those that would be all extension.
_RESERVED = re.compile(r"(?i)(con|prn|aux|nul|com\d|lpt\d) *(\..*)?|\.*")
_MAX_NAME = 250  # bytes before ".wav": file systems allow 255
# Hugging Face's `audiofolder` takes these words in a file's name for a split, unless capitalised.
_SPLIT_WORD = r"(?<![^-._ \d])((train|test)(ing)?|val(id|idation)?|dev|eval(uation)?)(?=[-._ \d])"


def _file_name(id: str) -> str:
    """Return a name that any system accepts. An unsafe id is respelt, and gets a hash."""
    name = re.sub(r'[<>:"/\\|?*\x00-\x1f]', "_", id)
    with contextlib.suppress(UnicodeError):  # under an ASCII locale
        if len(os.fsencode(name)) <= _MAX_NAME and not _RESERVED.fullmatch(name):
            return f"{name}.wav"
    from anyascii import anyascii

    plain = re.sub(r"[^\w-]", "_", anyascii(name))[:100]
    return f"{plain}-{hashlib.sha256(id.encode()).hexdigest()[:8]}.wav"


def _name_files(corpus: Utterances, format: str) -> list[str]:
    names = [_file_name(id) for id in corpus["id"]]
    for row, first in find_repeats(pa.array([name.casefold() for name in names], pa.string())):
        pair = f"{where(corpus, first)} and {where(corpus, row)}"
        raise DataError(f"{pair} would share the file {names[row]!r}. Rename one.")
    for row, id in enumerate(corpus["id"] if format in ("ljspeech", "filelist") else ()):
        if names[row] != f"{id}.wav":  # these lists have no other place for the id
            fix = "Rename it, or use format='csv'"
            raise DataError(f"{where(corpus, row)}: the id is not a safe file name. {fix}.")
    if format == "csv":
        return [re.sub(_SPLIT_WORD, lambda word: word[0].title(), name) for name in names]
    return names


@dataclass
class Export:
    """One call of `Corpus.export`. Its options are checked as it is made."""

    folder: Path
    format: str
    val: float | None
    sample_rate: int | None = None
    trim_db: float | None = None
    level_db: float | None = None

    def __post_init__(self) -> None:
        check_choice("format", self.format, [*writers.WRITERS, *TRAINERS])
        if self.level_db is not None and not self.level_db < 0:
            raise ValueError(f"level_db={self.level_db} must be below full scale, such as -23.")
        if self.val is not None and not 0 < self.val < 1:
            raise ValueError(f"val={self.val!r} must be a share above 0 and below 1, such as 0.05.")
        self.trainer = TRAINERS.get(self.format)
        self.sample_rate = self.sample_rate or (self.trainer.rate if self.trainer else None)
        self._check_empty()

    def _name_lists(self, paired: bool) -> list[str]:
        """Return the file for each side. `paired` says that rows both train and validate."""
        if self.trainer:
            names = list(self.trainer.files)
        else:
            _, name, split = writers.WRITERS[self.format]
            names = split.split() if split and (paired or self.format == "parquet") else [name]
        if self.format in ("csv", "xlsx"):  # one table, with a `split` column
            return names * 3
        ending = names[0].partition(".")[2]
        return names + ["", f"held_out_val.{ending}", f"held_out_test.{ending}"][len(names) :]

    def _check_empty(self) -> set[str]:
        """Refuse a used folder, unless an export was killed there. Return the files to replace."""
        ours = {card.FILE, speakers.FILE, *self._name_lists(True), *self._name_lists(False)}
        names = {path.name for path in self.folder.glob("*")}
        if _UNFINISHED in names:
            names = {name for name in names - {"wavs", *ours} if name[0] != "."}
        if names or self.folder.is_file():
            raise DataError(f"{self.folder} is not empty. Export to a new folder.")
        return ours

    @contextlib.contextmanager
    def _filling(self) -> Iterator[None]:
        """Lock the folder. A failure empties it again; a kill leaves a mark for the next run."""
        folder, ours = self.folder, self._check_empty()  # another export may have finished since
        created, mark = not folder.exists(), folder / _UNFINISHED
        folder.mkdir(parents=True, exist_ok=True)
        try:
            held = file_lock(mark).acquire(timeout=0)
        except Timeout:
            raise DataError(f"Another process is exporting to {folder}. Wait for it.") from None

        def clear() -> None:
            shutil.rmtree(folder / "wavs", ignore_errors=True)
            for name in ours:
                (folder / name).unlink(missing_ok=True)

        try:
            with held:
                clear()
                yield
        except BaseException:
            clear()
            if created and all(path.name.startswith(".") for path in folder.iterdir()):
                shutil.rmtree(folder, ignore_errors=True)
            raise
        finally:
            mark.unlink(missing_ok=True)

    def run(self, corpus: Self) -> Self:
        """Write the export and return its corpus. Bad rows are refused before the slow part."""
        sides, homes = self._assign(corpus), [self.folder / "wavs"] * 3
        if sides.any():
            given, usual = corpus._optional("split"), np.array(["train", "val", "test"])[sides]
            named = sides == list(map(side_of, given))
            corpus = corpus.with_columns(split=np.where(named, given.astype(str), usual))
            if self.format == "csv":  # `audiofolder` tells the splits by their folders
                homes = [homes[0] / name for name in ("train", "validation", "test")]
        paths = [homes[side] / name for side, name in zip(sides, _name_files(corpus, self.format))]
        new = corpus.with_columns(audio=paths, start=None, end=None)
        if self.trim_db is not None and "durations" in new.columns:
            new = new.with_columns(durations=None)
        writers.check_fit(new, self.format)
        lines, numbers = self.trainer.render(new, self.folder) if self.trainer else ([], {})
        lists = np.array(self._name_lists(TRAIN in sides and VAL in sides))[sides]
        places = np.empty((len(new), 2), object)  # each row's file and line
        with self._filling():
            for side in np.unique(sides):
                homes[side].mkdir(parents=True, exist_ok=True)
            seconds, lowered, rate = self._write_wavs(corpus, paths)
            for name in np.unique(lists):
                rows, path = np.flatnonzero(lists == name), self.folder / name
                places[rows] = self._write_list(new, rows, path, lines)
                if numbers:
                    speakers.save(numbers, path)
            for side in np.unique(sides) if homes[TRAIN] != homes[VAL] else ():
                path = homes[side] / "metadata.parquet"  # typed, so that the splits agree
                write_atomic(path, writers._parquet(new, path, sides == side))
            self._write_card(new, seconds, rate)
            if self.format == "parquet":
                (self.folder / "wavs").rename(self.folder / "data")
                new = new.with_columns(audio=[f"{path}#audio:{n - 1}" for path, n in places])
        if len(ids := corpus["id"][lowered]):
            message = f"Clips turned down so as not to clip: {len(ids)}, first {ids[0]!r}."
            warnings.warn(message, stacklevel=3)
        for message in self.trainer.misfits(new, lines, seconds) if self.trainer else ():
            warnings.warn(message, stacklevel=3)
        files = pa.array(map(str, places[:, 0])).dictionary_encode()
        origins = pa.table({"file": files, "line": pa.array(places[:, 1], pa.int64())})
        return new._replace(_origins=origins, _root=self.folder, skipped=())

    def _assign(self, corpus: Utterances) -> np.ndarray:
        """Return each row's side, as `split` does. A trainer with two lists needs both filled."""
        two = bool(self.trainer and len(self.trainer.files) > 1)
        default = 0.05 if two and VAL not in map(side_of, corpus._optional("split")) else 0
        sides = corpus._assign(val := self.val or default)
        if len(sides) and TRAIN not in sides and (self.trainer or val):
            fix = "To train on them, use corpus.with_columns(split='train')"
            raise DataError(f"The `split` column holds out every row. {fix}.")
        if len(sides) and val and VAL not in sides:
            raise DataError("One clip, or copies of one, cannot be split for validation. Add more.")
        return sides

    def _write_list(
        self, corpus: Utterances, rows: np.ndarray, path: Path, lines: list[str]
    ) -> list[tuple[Path, int]]:
        """Write the list of some rows, and return the file and line of each."""
        if self.trainer:
            head = [self.trainer.header] if self.trainer.header else []
            write_atomic(path, "\n".join([*head, *(lines[i] for i in rows), ""]).encode())
            return [(path, len(head) + n + 1) for n in range(len(rows))]
        if self.format == "parquet":
            table = corpus._table.select(writers._used_columns(corpus)).take(rows)
            return writers.pack_parquet(table, self.folder / "wavs", path.name)
        copy = writers.write(corpus[rows], path, self.format, corpus)[1]
        return [(path, line) for line in copy._origins["line"].to_pylist()]

    def _write_card(self, corpus: Utterances, seconds: np.ndarray, rate: int) -> None:
        how = f", trimmed at {self.trim_db:g} dB below its peak" if self.trim_db else ""
        how += f", with its speech set to {self.level_db:g} dBFS" if self.level_db else ""
        text = card.make_card(corpus, seconds, self.folder, self.format, rate, how)
        write_atomic(self.folder / card.FILE, text.encode())

    def _write_wavs(
        self, corpus: Utterances, paths: list[Path]
    ) -> tuple[np.ndarray, np.ndarray, int]:
        """Return each file's seconds, whether it was lowered to avoid clipping, and the rate."""
        import soundfile

        rate = self.sample_rate or corpus.load_audio(0)[1]

        def save(i: int, clip: audio.Clip) -> tuple[float, bool]:
            if clip.rate != rate and not self.sample_rate:
                raise DataError(f"it is at {clip.rate} Hz, not {rate}. Pass sample_rate=.")
            wave = audio.resample(clip.mono(), clip.rate, rate)
            wave = wave if self.trim_db is None else levels.trim(wave, rate, self.trim_db)
            wave = wave if self.level_db is None else levels.set_level(wave, rate, self.level_db)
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
        return seconds, lowered, rate


def check_export(
    folder: Path, format: str, *, val: float | None = None, language: str | None = None
) -> float:
    """Refuse now what `export` would refuse later. Return the trainer's longest clip in seconds."""
    if trainer := Export(folder, format, val).trainer:
        trainer.check_language(language)
    return trainer.seconds[1] if trainer else np.inf
