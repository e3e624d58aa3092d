"""Each token's length in mel frames, from TextGrids, arrays, attention or forced alignment."""

import hashlib
import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ttskit.audio.clips import Span
from ttskit.corpus import Corpus
from ttskit.errors import DataError
from ttskit.features.durations import hmm
from ttskit.features.durations.ctc import CTCAligner
from ttskit.features.durations.textgrid import read_phones, read_textgrid, write_textgrids
from ttskit.features.mel import MelConfig
from ttskit.fields import Item, plain

__all__ = ["CTCAligner", "from_attention", "read_textgrid", "write_textgrids"]

VERSION = 1  # raise it when the same input gives other durations, so that stores are redone
LEARNT_RATE = 16_000  # Hz: what the learnt aligner listens at
_SLACK_FRAMES = 2  # one for a centred mel's extra frame, and one for rounding
_SLACK_SECONDS = 0.05  # aligners work in steps of 10 to 30 ms


def from_attention(attention: Any) -> np.ndarray:
    """Return int64 (tokens,) durations from a (frames, tokens) attention matrix.

    They follow the monotonic path with the most attention, so a stray peak shifts no token.

    >>> from_attention([[0.9, 0.1, 0.0], [0.6, 0.3, 0.1], [0.1, 0.2, 0.7]])
    array([2, 0, 1])
    """
    totals = _numbers(attention)
    if totals.ndim != 2:
        raise DataError(f"Attention has shape {totals.shape}, not (frames, tokens). Pass one head.")
    for frame in range(1, len(totals)):
        totals[frame] += np.maximum.accumulate(totals[frame - 1])
    token, durations = totals.shape[1], np.zeros(totals.shape[1], np.int64)
    for row in totals[::-1]:
        token = int(row[: token + 1].argmax())
        durations[token] += 1
    return durations


@dataclass(frozen=True)
class Timing:
    """Where one clip's tokens end: in frames, in seconds beside `symbols`, or by an aligner."""

    ends: np.ndarray | CTCAligner
    symbols: list[str] | None = None  # a TextGrid's phones, which replace the text's tokens

    @property
    def key(self) -> str:
        """A digest that changes when the timing does."""
        if isinstance(self.ends, CTCAligner):
            files = Path(self.ends.model).glob("*")  # a model in a folder may be trained again
            return f"ctc {max((file.stat().st_mtime_ns for file in files), default=0)}"
        return hashlib.sha256(self.ends.tobytes()).hexdigest()[:16]


def count_frames(
    mel: MelConfig,
    blank: str | None,
    timing: Timing,
    symbols: Sequence[str],
    total: int,
    seconds: float,
    wave: np.ndarray | None = None,
) -> np.ndarray:
    """Return an int64 duration for each symbol and any `blank`; they sum to `total` frames."""
    frame_rate = mel.sample_rate / mel.hop_length
    if blank is not None:
        symbols = [blank, *(each for symbol in symbols for each in (symbol, blank))]
    if isinstance(timing.ends, CTCAligner):
        ends = timing.ends.align(symbols, wave, mel.sample_rate) * frame_rate
    elif timing.symbols:
        if abs(timing.ends[-1] - seconds) > _SLACK_SECONDS:
            raise DataError(
                f"The TextGrid's phones end at {timing.ends[-1]:.3f} s, but the audio lasts "
                f"{seconds:.3f} s. Was the audio trimmed or replaced? Align it again."
            )
        ends = timing.ends * frame_rate
    else:
        ends = timing.ends
        if abs(ends[-1] - total) > _SLACK_FRAMES:
            raise DataError(
                f"The durations sum to {ends[-1]:g} frames, but the mel has {total}. Check that "
                f"they are for this audio, in hops of {mel.hop_length} samples at "
                f"{mel.sample_rate} Hz, and that any attention matrix is (frames, tokens)."
            )
    if len(symbols) == 2 * len(ends) + 1 and len(set(symbols[::2])) == 1:
        ends = np.concatenate([[0], np.repeat(ends, 2)])  # blanks take no time
    if len(ends) != len(symbols):
        raise DataError(
            f"There are {len(ends)} durations for {len(symbols)} tokens. "
            "Use the tokenizer that they were made with."
        )
    # Rounding boundaries, not lengths, cannot drift. The last sound absorbs what is left.
    rounded = np.where(ends == ends[-1], total, np.minimum(np.rint(ends), total))
    return np.diff(rounded.astype(np.int64), prepend=0)


def fit_aligner(spans: list[Span], inputs: list[Item], workers: int | None) -> str:
    """Learn an aligner from clips and their `symbols`, and return it as JSON."""
    pairs = [(row["symbols"], span) for row, span in zip(inputs, spans)]
    return hmm.learn(pairs, workers).to_bytes().decode()


def count_learnt_frames(
    mel: MelConfig, blank: str | None, saved: str, *clips: list[Any]
) -> list[np.ndarray]:
    """`count_frames` for lists of symbols, frames, seconds and waves: a batch aligns faster."""
    symbols, frames, seconds, waves = clips
    aligner = hmm.Aligner.from_bytes(saved.encode())
    examples = [hmm.make_example(*pair, LEARNT_RATE) for pair in zip(symbols, waves)]
    timings = (
        Timing(found.ends, list(s)) for found, s in zip(aligner.align_all(examples), symbols)
    )
    return [count_frames(mel, blank, *clip) for clip in zip(timings, symbols, frames, seconds)]


@dataclass(frozen=True)
class Timings:
    """The timings of a corpus: `read(i)` gives row i's, and `version` goes in the recipe."""

    version: str
    read: Callable[[int], Timing | None]
    listens: bool = False  # an aligner, which needs the audio


def open_timings(spec: Any, corpus: Corpus) -> Timings:
    """Return the timings that `prepare(durations=spec)` stands for."""
    given = f"given {VERSION}"
    if isinstance(spec, str) and spec in corpus.columns:
        spec = corpus[spec]
    elif isinstance(spec, str) and spec == "learn":
        return Timings(f"learn {hmm.VERSION}", lambda i: None, True)
    elif isinstance(spec, str) and spec == "ctc":
        spec = CTCAligner()
    if isinstance(spec, CTCAligner):
        name = Path(spec.model).name if os.path.isabs(spec.model) else spec.model
        return Timings(f"ctc {VERSION} {name}", lambda i: Timing(spec), True)
    if isinstance(spec, str | os.PathLike):
        return _open_folder(Path(spec).expanduser(), corpus)
    if isinstance(spec, Mapping):
        ids = corpus["id"]
        return Timings(given, lambda i: _from_array(spec.get(ids[i])))
    if not hasattr(spec, "__len__") or len(spec) != len(corpus):
        found = f"{len(spec)} arrays" if hasattr(spec, "__len__") else repr(spec)
        raise DataError(
            f"durations= has {found} for {len(corpus)} rows. Pass an array for each row, "
            "a dict by id, a column's name, a folder, 'learn' or 'ctc'."
        )
    return Timings(given, lambda i: _from_array(spec[i]))


def _open_folder(folder: Path, corpus: Corpus) -> Timings:
    paths = sorted(folder.rglob("*"))
    grids = [path for path in paths if path.suffix.lower() == ".textgrid"]
    files = defaultdict(list)
    for path in grids or [path for path in paths if path.suffix == ".npy"]:
        for name in {path.stem, path.relative_to(folder).with_suffix("").as_posix()}:
            files[unicodedata.normalize("NFC", name)].append(path)
    if not files:
        raise DataError(
            f"durations={str(folder)!r} is neither 'learn', 'ctc', a column of the corpus, "
            "nor a folder with .TextGrid or .npy files."
        )
    ids, audio = corpus["id"], corpus["audio"]

    def read(i: int) -> Timing:
        names = [unicodedata.normalize("NFC", name) for name in (ids[i], Path(audio[i]).stem)]
        found = files.get(names[0]) or files.get(names[1], [])
        if len(found) != 1:
            raise DataError(
                f"{folder} holds {len(found)} files named {names[0]}"
                f"{'.TextGrid' if grids else '.npy'}. Keep exactly one, or remove the row."
            )
        if grids:
            phones, ends = read_phones(found[0])
            return Timing(np.array(ends), phones)
        try:
            return _from_array(np.lib.format.open_memmap(found[0], "r"))
        except Exception as error:  # NumPy's header parser raises many kinds
            raise DataError(f"{found[0]} holds no usable durations: {error}") from error

    return Timings(f"{'textgrid' if grids else 'given'} {VERSION}", read)


def _from_array(values: Any) -> Timing:
    if values is None:
        raise DataError("No durations are given for this row. Add them, or remove the row.")
    durations = _numbers(values)
    if durations.ndim != 1:
        durations = from_attention(durations)
    if durations.min() < 0:
        raise DataError(f"A duration is negative: {durations.min():g}. Align the clip again.")
    return Timing(np.cumsum(durations, dtype=float))


def _numbers(values: Any) -> np.ndarray:
    """Return a float64 copy of an array, a tensor, a list, or a table's cell such as "3 0 5"."""
    if isinstance(values, str):
        values = values.strip("[] ").replace(",", " ").split()
    try:
        numbers = np.array(plain(values), float)
    except (TypeError, ValueError) as error:
        raise DataError(f"The durations are not an array of numbers: {error}.") from error
    if not numbers.size or not np.isfinite(numbers).all():
        raise DataError("The durations are empty, or not finite. Align the clip again.")
    return numbers
