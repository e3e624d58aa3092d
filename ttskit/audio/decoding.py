"""Decoding and resampling: a whole source, its segments in one pass, or its blocks in turn."""

import copy
import os
import weakref
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ttskit.audio.decoders import JOINED, UNKNOWN, explained, open_decoder, truncated
from ttskit.audio.sources import AudioError, parse, source_file
from ttskit.files import stamp_of

MAX_SECONDS = 3600  # of one clip; the recording that it is cut from may be longer
MAX_SAMPLES = 2**28  # of one clip, over all channels: 1 GiB of float32
OVERRUN = 0.5  # seconds by which a segment's end may pass its recording's, as in Kaldi
WEAK_MIX = 0.6  # of the loudest channel's power. A weaker mix has lost something, and is not used
BY_PATH = -1  # libsndfile can open the file as it is, and seek in it exactly
_BLOCK = 2**18  # samples
_LOSSLESS = ("PCM", "FLOAT", "DOUBLE", "ULAW", "ALAW")  # the subtypes in which a seek is exact
_FAR = 300  # seconds ahead, beyond which `decode` seeks and does not decode its way there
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
    patched: bool = False  # it is from joined MP3s, or a gap up to its end was filled with silence

    def pick_channel(self) -> int | None:
        """Return the loudest channel if the channels' mean is over 2 dB weaker, else None.

        Their mean is that weak if they hold different voices, or one voice in opposite phase.
        """
        if self.samples.shape[1] == 1:
            return None
        covariance = np.cov(self.samples[:: len(self.samples) // 2**14 | 1].T, bias=True)
        power, mixed = covariance.diagonal(), covariance.mean()
        if power.max() > 1e-7 and mixed < 1e-4 * power.max():
            cause = "cancel, so their mix is silent. Keep one, or add #channel=0 to its path."
            raise AudioError(f"the channels of {self.source} {cause}", "channels cancel")
        return int(power.argmax()) if mixed < WEAK_MIX * power.max() else None

    def mono(self) -> np.ndarray:
        """Return float32 `(samples,)`: the channels' mean, or the one that `pick_channel` gives."""
        channel = 0 if self.samples.shape[1] == 1 else self.pick_channel()
        if channel is None:
            return self.samples.mean(axis=1)
        return np.ascontiguousarray(self.samples[:, channel])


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
                cause = f"it has {decoder.channels}, counted from 0. Correct the channel."
                raise AudioError(f"{source} has no such channel: {cause}", "bad segment")
            self.close = weakref.finalize(self, stack.pop_all().close)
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
                ended = len(block) in (0, self.decoder.length - self.position)
                if ended and count > 0 and self.decoder.is_joined():
                    raise ValueError(JOINED)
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
        """Seek towards a far segment of an MP3 or Vorbis file, early enough for errors to fade."""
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
        if length and (not len(samples) or (end or 0) > length / rate + OVERRUN):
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
            cause = "holds samples that are not finite (NaN or infinity). Export it again."
            raise AudioError(f"{source} {cause}", "non-finite")
        kind = about.format, about.subtype, about.streamed, about.patched
        return Clip(source, samples, about.rate, *kind)


# Up to four lossy recordings that were left part-way stay open. A later call goes on from there,
# so segments that are taken in order cost one pass over any number of calls.
_kept: dict[object, _Recording] = {}


def _resume(key: object, source: str, start: float) -> _Recording:
    kept = _kept.pop(key, None)
    if kept and kept.position - len(kept.held) <= round(start * kept.decoder.rate):
        return kept
    return _Recording(source)


def _leave(key: object, recording: _Recording) -> None:
    decoder = recording.decoder
    part_way = _WORTH_KEEPING * decoder.rate < recording.position < decoder.length
    if part_way and not (recording.seeks or recording.jumped or recording.failure):
        _kept[key] = recording
        for oldest in list(_kept)[:-4]:
            _kept.pop(oldest, None)  # which closes it
    else:
        recording.close()


def decode_segments(
    source: str, times: Iterable[tuple[float | None, float | None]], *, jump: bool = False
) -> Generator[Clip | AudioError, None, None]:
    """Yield each segment of a source, or its error. `times` are in the order of their starts.

    The samples are those of a whole decode. With `jump`, a segment over five minutes further on
    in an MP3 is reached by seeking, which is far quicker, and is right to within float rounding.
    """
    key, recording = None, None
    with suppress(OSError, ValueError):  # opening it gives the full error
        key = os.getpid(), source, stamp_of(source_file(source))
    try:
        for start, end in times:
            try:
                if recording and recording.seeks and recording.failure:
                    recording.close()  # a seek may get past the damage
                    recording = None
                recording = recording or _resume(key, source, start or 0)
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


def decode_samples(source: str, first: int, count: int) -> Clip:
    """Return `count` samples from `first`. Unlike with `decode`, no earlier call changes a bit."""
    with closing(_Recording(source)) as recording:
        recording.jump(first / recording.decoder.rate)
        if len(samples := recording.between(first, first + count)) < count:
            raise truncated(source, f"it no longer holds {first + count} samples")
        return recording.clip(samples)


def read_header(source: str) -> Header:
    """Return a source's length, rate and channels. It is decoded only if it states no length."""
    return locate_samples(source)[0]


def locate_samples(source: str) -> tuple[Header, int]:
    """Return the header, and any shortcut to the samples of a mono source, or 0.

    That is the byte at which plain 16-bit samples begin in its file, or `BY_PATH`.
    """
    with closing(_Recording(source)) as recording:
        length = recording.decoder.length
    if not 0 < length < UNKNOWN:
        length = sum(len(block.samples) for block in stream(source))
    decoder, address = recording.decoder, recording.address
    loose = address.file == source and decoder.subtype.startswith("PCM") and not decoder.streamed
    shortcut = decoder.offset or BY_PATH * loose
    usable = decoder.channels == 1 and not address.column
    return Header(length, decoder.rate, recording.channels), shortcut * usable


def differs_from_0_2(source: str, start: float | None, end: float | None) -> bool:
    """Tell whether release 0.2 gave other samples for a clip, so that its stored values are wrong.

    It averaged any channels, stopped after the first of joined files, and closed up gaps.
    A clip that is now refused raises.
    """
    with closing(_Recording(source)) as recording:
        decoder = recording.decoder
        to_end = end is None or round(end * decoder.rate) >= decoder.length
        plain = recording.channels == 1 and decoder.length < UNKNOWN
        if plain and not (to_end and decoder.is_joined()):
            return False
    clip = decode(source, start=start, end=end)
    return clip.patched or clip.pick_channel() is not None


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
