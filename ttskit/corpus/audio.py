"""Decoding and resampling. A source is a file's path, or `FILE.parquet#COLUMN:ROW`."""

import io
import os
import re
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np

from ttskit.errors import DataError
from ttskit.files import URL

MAX_SECONDS = 3600  # of one clip; the recording that it is cut from may be longer
MAX_SAMPLES = 2**28  # of one clip, over all channels: 1 GiB of float32
EXTENSIONS = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff", ".sph", ".m4a")
_OVERRUN = 0.1  # seconds by which a segment's rounded end may pass its recording's
_PLACEHOLDER = 2_000_000_000  # programs that write to a pipe declare this many bytes, or more
# How libsndfile's log reports a file that ends early: WAV, AIFF, AU, RF64 and W64.
_SHORTFALL = re.compile(r"(?:data|SSND|Data Size|Riff size|riff) +: (\d+) \(should be (\d+)\)")
_PARQUET_ROW = re.compile(r"(.*\.parquet)#(.+):(\d+)", re.IGNORECASE)
_parquet_lock = threading.Lock()


class AudioError(DataError):
    """Audio that cannot be used. `kind` is one of "missing", "unreadable", "empty",
    "undecodable", "truncated", "non-finite", "too long", "bad segment" and "channels cancel"."""

    def __init__(self, message: str, kind: str = "undecodable") -> None:
        super().__init__(message)
        self.kind = kind


@dataclass(frozen=True)
class Clip:
    """Decoded audio, with what its header says."""

    source: str
    samples: np.ndarray  # float32 (samples, channels), full scale at 1
    rate: int
    format: str  # in libsndfile's words: "WAV", "FLAC", "OGG", "MP3"
    subtype: str  # "PCM_16", "FLOAT", "VORBIS"
    streamed: bool  # the header gives no length, or a placeholder

    def mono(self) -> np.ndarray:
        """Return the mean of the channels, float32 `(samples,)`."""
        if self.samples.shape[1] == 1:
            return self.samples[:, 0]
        mix = self.samples.mean(axis=1)
        loudest = np.abs(self.samples).max()
        if loudest > 1e-3 and np.abs(mix).max() < 0.01 * loudest:
            raise AudioError(
                f"the channels of {self.source} cancel, so their mix is silent. Keep one channel.",
                "channels cancel",
            )
        return mix


def source_file(source: str) -> str:
    """Return the file on disk that holds a source."""
    row = _PARQUET_ROW.fullmatch(source)
    return row[1] if row else source


@lru_cache(maxsize=4)
def _row_group(path: str, modified: int, column: str, group: int) -> Any:
    import pyarrow.parquet as pq

    with pq.ParquetFile(path) as file:
        return file.read_row_group(group, columns=[column], use_threads=False).column(0)


@lru_cache(maxsize=1024)
def _group_starts(path: str, modified: int) -> np.ndarray:
    import pyarrow.parquet as pq

    groups = pq.read_metadata(path)
    return np.cumsum([0, *(groups.row_group(i).num_rows for i in range(groups.num_row_groups))])


def _embedded(path: str, column: str, row: int) -> bytes:
    modified = os.stat(path).st_mtime_ns
    with _parquet_lock:  # threads that want the same group wait for it, and read it once
        starts = _group_starts(path, modified)
        group = int(np.searchsorted(starts, row, side="right")) - 1
        cell = _row_group(path, modified, column, group)[row - int(starts[group])].as_py()
    return (cell["bytes"] if isinstance(cell, dict) else cell) or b""


@cache
def _reader() -> Any:
    import soundfile

    class Reader(soundfile.SoundFile):
        def seekable(self) -> bool:
            return False  # or soundfile seeks after each read, which fails on a streamed FLAC

    return Reader


def _mend_header(source: str, data: bytes | None) -> bytes | None:
    """Return a streamed WAV or MP3 in a form that libsndfile reads to its end, else None."""
    with open(source, "rb") if data is None else io.BytesIO(data) as file:
        head = file.read(4096)
        if head.startswith(b"RIFF"):
            size = head.find(b"data", 12) + 4
            if (
                size < 4
                or head[size : size + 4] != bytes(4)
                or head[size + 4 : size + 8] == b"LIST"
            ):
                return None
            return head[:size] + b"\xff" * 4 + head[size + 4 :] + file.read()
        if not re.match(rb"ID3|\xff[\xe0-\xff]", head):
            return None
        tag = sum(b << 7 * i for i, b in enumerate(head[9:5:-1])) + 10 if head[0] != 255 else 0
        file.seek(tag)
        frames = file.read(2048)
        if re.search(rb"Xing|Info|^fLaC", frames):
            return None
        # With no such frame the length is guessed from the file's size, and reading stops at
        # the guess. An empty tag in front makes the guess too long, which is harmless.
        frames += file.read()
        pad = min(20 * len(frames), 2**26)
        return b"ID3\3\0\0" + bytes(pad >> s & 127 for s in (21, 14, 7, 0)) + bytes(pad) + frames


def _read(file: Any, count: int) -> np.ndarray:
    if file.subtype != "PCM_16":
        return file.read(count, "float32", always_2d=True)
    # The same values, but NumPy scales them over twice as fast as libsndfile does.
    return np.multiply(file.read(count, "int16", always_2d=True), 2**-15, dtype=np.float32)


def _truncated(source: str, evidence: str) -> AudioError:
    return AudioError(f"{source} is truncated: {evidence}. Copy it again.", "truncated")


def _check_file(source: str) -> None:
    with suppress(FileNotFoundError, NotADirectoryError, ValueError):
        if stat.S_ISREG(os.stat(source_file(source)).st_mode):
            return
    problem = f"no audio file at {source or 'an empty path'}. Correct the path (letter case counts)"
    if re.match(URL, source):
        problem = f"{source} is a URL, and only local files are read. Download or mount the audio"
    raise AudioError(
        f"{problem}, or give read_corpus the folder that holds the audio as root=.", "missing"
    )


@contextmanager
def _open(source: str) -> Iterator[tuple[Any, bool]]:
    """Yield an open sound file, and whether its header lacks the length."""
    row = _PARQUET_ROW.fullmatch(source)
    try:
        _check_file(source)
        data = _embedded(row[1], row[2], int(row[3])) if row else None
        if not (os.path.getsize(source) if data is None else data):
            raise AudioError(f"{source} is empty audio (0 bytes). Copy it again.", "empty")
        mended = _mend_header(source, data)
        data = mended or data
        with _reader()(io.BytesIO(data) if data else source) as file:
            streamed, log = bool(mended) or file.frames >= 2**62, file.extra_info
            if sizes := _SHORTFALL.search(log):
                declared, present = int(sizes[1]), int(sizes[2])
                streamed = declared >= _PLACEHOLDER
                if not streamed and declared > present + 1:
                    raise _truncated(source, f"it declares {declared} bytes and holds {present}")
            unfinished = "lacks an end-of-stream" in log and "Junk after the last page" in log
            if file.format == "OGG" and (unfinished or streamed):  # by libsndfile's version
                raise _truncated(source, "its last Ogg page is cut short")
            yield file, streamed
    except AudioError:
        raise
    except (RuntimeError, OSError, ValueError, TypeError, LookupError) as error:
        cause = str(getattr(error, "error_string", error)).rstrip(".")
        if getattr(error, "errno", None) or "system error" in cause.lower():
            cause = getattr(error, "strerror", cause)
            message = (
                f"{source} cannot be read: {cause}. Check the disk and the file's permissions."
            )
            raise AudioError(message, "unreadable") from error
        if "lost sync" in cause:
            raise _truncated(source, "its FLAC stream breaks off") from error
        raise AudioError(
            f"{source} cannot be decoded ({cause}). Save it as WAV, FLAC, Ogg or MP3."
        ) from error


def measure(source: str) -> tuple[int, int, int]:
    """Return a source's samples, rate and channels, from its header if that gives them."""
    with _open(source) as (file, streamed):
        if file.frames and not streamed:
            return file.frames, file.samplerate, file.channels
    clip = decode(source)
    return len(clip.samples), clip.rate, clip.samples.shape[1]


def decode(source: str, *, start: float | None = None, end: float | None = None) -> Clip:
    """Return all channels of a source, or of its part from `start` to `end` seconds."""
    with _open(source) as (file, streamed):
        rate, first = file.samplerate, round((start or 0) * file.samplerate)
        wanted = (file.frames if end is None else min(round(end * rate), file.frames)) - first
        limit = min(MAX_SECONDS * rate, MAX_SAMPLES // file.channels)
        blocks, count = [], 0
        if wanted > limit and (not streamed or file.format == "WAV"):  # the length is known
            count = wanted
        elif first < 0:
            wanted = 0
        elif wanted > 0:
            if first:
                file.seek(first)
            step = 2**20 // file.channels if streamed else wanted
            while count < min(wanted, limit + 1):
                if not len(block := _read(file, min(step, wanted - count))):
                    break
                blocks.append(block)
                count += len(block)
    if count > limit:
        raise AudioError(
            f"{source} lasts longer than {limit / rate:,.0f} s, the limit for one clip. "
            "Cut it into utterances with `start` and `end` columns.",
            "too long",
        )
    if count < wanted and not streamed:
        raise _truncated(source, f"it declares {file.frames} samples and holds {first + count}")
    length = (first + count if streamed else file.frames) / rate
    if length and (not count or (end or 0) > length + _OVERRUN):
        raise AudioError(
            f"{source} lasts {length:.3f} s, so it has no segment from start={start} to "
            f"end={end}. Correct the times, which are in seconds.",
            "bad segment",
        )
    if not count:
        raise AudioError(f"{source} is empty audio (no samples). Record it again.", "empty")
    samples = blocks[0] if len(blocks) == 1 else np.concatenate(blocks)
    if not file.subtype.startswith("PCM") and not np.isfinite(samples).all():
        raise AudioError(
            f"{source} holds samples that are not finite (NaN or infinity). Export it again.",
            "non-finite",
        )
    return Clip(source, samples, rate, file.format, file.subtype, streamed)


def stream(source: str) -> Iterator[Clip]:
    """Yield a recording of any length in consecutive blocks, which join to its whole decode."""
    with _open(source) as (file, streamed):
        count = 0
        while len(block := _read(file, min(2**18, file.frames - count))):
            count += len(block)
            yield Clip(source, block, file.samplerate, file.format, file.subtype, streamed)
    if count < file.frames and not streamed:
        raise _truncated(source, f"it declares {file.frames} samples and holds {count}")
    if not count:
        raise AudioError(f"{source} is empty audio (no samples). Record it again.", "empty")


def load(
    source: str,
    *,
    start: float | None = None,
    end: float | None = None,
    sample_rate: int | None = None,
) -> tuple[np.ndarray, int]:
    """Return mono float32 `(samples,)` and its rate, which is `sample_rate` if that is given."""
    clip = decode(source, start=start, end=end)
    rate = sample_rate or clip.rate
    return resample(clip.mono(), clip.rate, rate), rate


def resample(wave: np.ndarray, rate: int, new_rate: int) -> np.ndarray:
    """Return a wave `(samples,)` at another rate.

    >>> resample(np.zeros(48_000, np.float32), 48_000, 16_000).shape
    (16000,)
    """
    if rate == new_rate:
        return wave
    import soxr

    return soxr.resample(wave, rate, new_rate, quality="HQ")
