"""Decoding and resampling: a whole source, its segments in one pass, or its blocks in turn."""

import atexit
import copy
import os
import threading
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ttskit.audio.decoders import UNKNOWN, explained, open_decoder, truncated
from ttskit.audio.sources import AudioError, parse, source_file

MAX_SECONDS = 3600  # of one clip; the recording that it is cut from may be longer
MAX_SAMPLES = 2**28  # of one clip, over all channels: 1 GiB of float32
_BY_PYAV = (".m4a", ".aac", ".mp4", ".webm")
EXTENSIONS = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff", ".sph", *_BY_PYAV)
_OVERRUN = 0.5  # seconds by which a segment's end may pass its recording's, as in Kaldi
_BLOCK = 2**18  # samples
_LOSSLESS = ("PCM", "FLOAT", "DOUBLE", "ULAW", "ALAW")  # the subtypes in which a seek is exact
_FAR = 300  # seconds that `decode` would rather jump than decode
_RUN_UP = 2**20  # samples decoded after a jump: more than an Ogg page or MP3's bit reservoir
_WORTH_KEEPING = 60  # seconds decoded, after which a recording stays open for the next call


class Header(NamedTuple):
    """The size of a recording."""

    samples: int  # in each channel
    rate: int  # Hz
    channels: int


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


class _Recording:
    """An open source that is read forwards, and holds only the latest segment.

    After a seek, a lossy decoder gives other samples than in a whole decode, and MP3's prints
    errors. So what lies before a segment is decoded and dropped, unless the format is lossless.
    """

    def __init__(self, source: str) -> None:
        self.source, self.address = source, parse(source)
        with explained(source), ExitStack() as stack:
            self.decoder = decoder = open_decoder(source, self.address, stack)
            if (self.address.channel or 0) >= decoder.channels:
                raise AudioError(
                    f"{source} names a channel that the recording lacks: it has "
                    f"{decoder.channels}, counted from 0. Correct the channel.",
                    "bad segment",
                )
            self.close = stack.pop_all().close
        self.channels = decoder.channels if self.address.channel is None else 1
        self.seeks = decoder.seek is not None and decoder.subtype.startswith(_LOSSLESS)
        self.position = 0  # the decoder's next sample
        self.held = np.empty((0, self.channels), np.float32)  # the samples just before it
        self.failure: AudioError | None = None
        self.jumped = False

    def read(self, count: int) -> np.ndarray:
        """Return about `count` more samples, or none at the end."""
        if self.failure:
            raise copy.copy(self.failure)
        count = min(count, self.decoder.length - self.position)
        try:
            with explained(self.source):
                block = self.decoder.read(count) if count > 0 else self.held[:0]
            if count > 0 and not len(block) and self.decoder.length < UNKNOWN:
                sizes = f"{self.decoder.length} samples and holds {self.position}"
                raise truncated(self.source, f"it declares {sizes}")
        except AudioError as error:
            self.failure = copy.copy(error)  # the decoder's place is lost
            raise
        self.position += len(block)
        channel = self.address.channel
        return block if channel is None or not len(block) else block[:, [channel]]

    def seek(self, sample: int) -> None:
        assert self.decoder.seek is not None
        with explained(self.source):
            self.decoder.seek(sample)
        self.position, self.held = sample, self.held[:0]

    def jump(self, start: float) -> None:
        """Seek to well before a far segment of an MP3 or Vorbis file, in which errors die away."""
        sample = round(start * self.decoder.rate) - _RUN_UP
        far = self.position + _FAR * self.decoder.rate < sample < self.decoder.length
        if far and self.decoder.subtype in ("MPEG_LAYER_III", "VORBIS"):
            self.seek(sample)
            self.jumped = True

    def between(self, first: int, last: int) -> np.ndarray:
        """Return the samples from `first` to `last`, as far as there are any."""
        if self.seeks and first > self.position:
            self.seek(first)
        blocks = [self.held[first - self.position + len(self.held) :]]
        at_once = first <= self.position and self.decoder.length < UNKNOWN
        while (at := self.position) < last:
            if not len(block := self.read(last - at if at_once else min(last - at, _BLOCK))):
                break
            if self.position > first:
                blocks.append(block[max(first - at, 0) :])
        blocks = [block for block in blocks if len(block)] or blocks
        self.held = blocks[0] if len(blocks) == 1 else np.concatenate(blocks)
        return self.held[: last - first]

    def cut(self, start: float | None, end: float | None) -> Clip:
        """Return a segment that starts no earlier than the one before."""
        rate, length = self.decoder.rate, self.decoder.length
        first = round(min(max((start or 0) * rate, -1), length))
        last = length if end is None else round(min(max(end * rate, 0), length))
        limit = min(MAX_SECONDS * rate, MAX_SAMPLES // self.decoder.channels)
        samples, count = self.held[:0], last - first
        if 0 <= first < last and (count <= limit or length == UNKNOWN):
            samples = self.between(first, min(last, first + limit + 1))
            count = len(samples)
            length = self.position if self.position < min(last, first + limit) else length
        if count > limit and first >= 0:
            raise AudioError(
                f"{self.source} lasts longer than {limit / rate:,.0f} s, the limit for one clip. "
                "Cut it into utterances, with tk.segment or with `start` and `end` columns.",
                "too long",
            )
        if length and (not len(samples) or (end or 0) > length / rate + _OVERRUN):
            lasts = f" lasts {length / rate:.3f} s, so it" if length < UNKNOWN else ""
            raise AudioError(
                f"{self.source}{lasts} has no segment from start={start} to end={end}. "
                "Correct the times, which are in seconds.",
                "bad segment",
            )
        # A segment is copied, since the next one may overlap it.
        return self.clip(samples if start is None and end is None else samples.copy())

    def clip(self, samples: np.ndarray) -> Clip:
        source, about = self.source, self.decoder
        if not len(samples):
            raise AudioError(f"{source} is empty audio (no samples). Record it again.", "empty")
        if not about.subtype.startswith("PCM") and not np.isfinite(samples).all():
            raise AudioError(
                f"{source} holds samples that are not finite (NaN or infinity). Export it again.",
                "non-finite",
            )
        return Clip(source, samples, about.rate, about.format, about.subtype, about.streamed)


# Lossy recordings that were left part-way, by process, source, size and time of change. A later
# call goes on from there, so that segments taken in order cost one pass over any number of calls.
_kept: dict[tuple[int, str, int, int], _Recording] = {}
_kept_lock = threading.Lock()


@atexit.register
def _close_kept() -> None:
    while _kept:
        _kept.popitem()[1].close()


def _key(source: str) -> tuple[int, str, int, int]:
    try:
        status = os.stat(source_file(source))
    except (OSError, ValueError):
        return 0, source, 0, 0  # opening it gives the full error
    return os.getpid(), source, status.st_size, status.st_mtime_ns


def _resume(key: tuple[int, str, int, int], start: float) -> _Recording:
    with _kept_lock:
        kept = _kept.get(key)
        if kept and kept.position - len(kept.held) <= round(start * kept.decoder.rate):
            return _kept.pop(key)
    return _Recording(key[1])


def _leave(key: tuple[int, str, int, int], recording: _Recording) -> None:
    decoder = recording.decoder
    part_way = _WORTH_KEEPING * decoder.rate < recording.position < decoder.length
    if not part_way or recording.seeks or recording.jumped or recording.failure:
        recording.close()
        return
    with _kept_lock:
        if key in _kept or len(_kept) >= 4:
            _kept.pop(key if key in _kept else next(iter(_kept))).close()
        _kept[key] = recording


def decode_segments(
    source: str, times: Iterable[tuple[float | None, float | None]], *, jump: bool = False
) -> Generator[Clip | AudioError, None, None]:
    """Yield each segment of a source, or its error. `times` are in the order of their starts.

    The samples are those of a whole decode. With `jump`, a segment over five minutes further on
    in an MP3 is reached by seeking, which is far quicker, and is right to within float rounding.
    """
    key, recording = _key(source), None
    try:
        for start, end in times:
            try:
                if recording and recording.seeks and recording.failure:
                    recording.close()  # a seek may get past the damage
                    recording = None
                recording = recording or _resume(key, start or 0)
                if jump:
                    recording.jump(start or 0)
                yield recording.cut(start, end)
            except AudioError as error:
                yield error.with_traceback(None)
    finally:
        if recording:
            _leave(key, recording)


def decode(source: str, *, start: float | None = None, end: float | None = None) -> Clip:
    """Return all channels of a source, or of its part from `start` to `end` seconds."""
    if start is None and end is None:
        with closing(_Recording(source)) as recording:
            return recording.cut(None, None)
    (result,) = decode_segments(source, [(start, end)], jump=True)
    if isinstance(result, AudioError):
        raise result
    return result


def stream(source: str) -> Iterator[Clip]:
    """Yield a recording of any length in consecutive blocks, which join to its whole decode."""
    with closing(_Recording(source)) as recording:
        yield recording.clip(recording.read(_BLOCK))
        while len(block := recording.read(_BLOCK)):
            yield recording.clip(block)


def read_header(source: str) -> Header:
    """Return a source's length, rate and channels. It is decoded only if it states no length."""
    with closing(_Recording(source)) as recording:
        length = recording.decoder.length
    if not 0 < length < UNKNOWN:
        length = sum(len(block.samples) for block in stream(source))
    return Header(length, recording.decoder.rate, recording.channels)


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


def frame_power(wave: np.ndarray, rate: int) -> tuple[np.ndarray, int]:
    """Return the mean square of each 10 ms of a wave `(samples,)`, and the samples in each."""
    hop = max(rate // 100, 1)
    return np.square(np.pad(wave, (0, -len(wave) % hop)), dtype=float).reshape(-1, hop).mean(1), hop


def resample(wave: np.ndarray, rate: int, new_rate: int) -> np.ndarray:
    """Return a wave `(samples,)` at another rate.

    >>> resample(np.zeros(48_000, np.float32), 48_000, 16_000).shape
    (16000,)
    """
    if rate == new_rate:
        return wave
    import soxr

    return soxr.resample(wave, rate, new_rate, quality="HQ")
