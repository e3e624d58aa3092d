"""Opening a source with the right decoder for its first bytes: libsndfile, PyAV or our own."""

import io
import os
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Any

import numpy as np

from ttskit.audio.sources import Address, AudioError, Window, open_bytes
from ttskit.errors import require

UNKNOWN = 2**62  # samples, where a header gives none
_PLACEHOLDER = 2_000_000_000  # programs that write to a pipe declare this many bytes, or more
# How libsndfile's log reports a file that ends early: WAV, AIFF, AU, RF64 and W64.
_SHORTFALL = re.compile(r"(?:data|SSND|Data Size|Riff size|riff) +: (\d+) \(should be (\d+)\)")
_PLAIN_WAV = re.compile(
    rb"RIFF....WAVEfmt \x10\0\0\0\x01\0([\x01\x02])\0(.{4}).{6}\x10\0data(.{4})", re.S
)
# FFmpeg's demuxers, by their first bytes. Left to guess, it would also follow playlists.
_CONTAINERS = {
    "mp4": rb"(?s)....ftyp",
    "webm": rb"\x1aE\xdf\xa3",
    "aac": rb"\xff[\xf0\xf1\xf8\xf9]",
}


@dataclass
class Decoder:
    """An open recording, at its start."""

    rate: int
    channels: int
    length: int  # in samples, or UNKNOWN
    format: str
    subtype: str
    # Gives the next float32 `(samples, channels)`: about as many as asked for, and none at the end.
    read: Callable[[int], np.ndarray]
    seek: Callable[[int], Any] | None = None
    streamed: bool = False


def truncated(source: str, evidence: str) -> AudioError:
    return AudioError(f"{source} is truncated: {evidence}. Copy it again.", "truncated")


@contextmanager
def explained(source: str) -> Iterator[None]:
    """Turn the errors of the system and of the decoders into an `AudioError`."""
    try:
        yield
    except AudioError:
        raise
    except (RuntimeError, OSError, ValueError, TypeError, LookupError) as error:
        cause = str(getattr(error, "error_string", error)).rstrip(".")
        if getattr(error, "errno", None) or "system error" in cause.lower():
            cause = getattr(error, "strerror", cause)
            fix = "Check the disk and the file's permissions."
            raise AudioError(f"{source} cannot be read: {cause}. {fix}", "unreadable") from error
        if "lost sync" in cause:
            raise truncated(source, "its FLAC stream breaks off") from error
        fix = "Save it as WAV, FLAC, Ogg or MP3."
        raise AudioError(f"{source} cannot be decoded ({cause}). {fix}") from error


def _scaled(samples: np.ndarray) -> np.ndarray:
    """Return 16-bit samples as floats. NumPy does this over twice as fast as libsndfile."""
    return np.multiply(samples, 2**-15, dtype=np.float32)


def _plain_wav(file: Any, offset: int, size: int, head: bytes) -> Decoder | None:
    """Open a whole 16-bit WAV with the usual header, in a quarter of libsndfile's time."""
    if not (found := _PLAIN_WAV.match(head)):
        return None
    channels, rate, declared = struct.unpack("<Bii", b"".join(found.groups()))
    if rate <= 0 or not 0 < declared <= size - 44:
        return None

    def seek(sample: int) -> None:
        file.seek(offset + 44 + 2 * channels * sample)

    def read(count: int) -> np.ndarray:
        data = file.read(2 * channels * count)
        return _scaled(np.frombuffer(data, "<i2").reshape(-1, channels))

    seek(0)
    return Decoder(rate, channels, declared // (2 * channels), "WAV", "PCM_16", read, seek)


@cache
def _reader() -> Any:
    import soundfile

    class Reader(soundfile.SoundFile):
        def seekable(self) -> bool:
            return False  # or soundfile seeks after each read, which fails on a streamed FLAC

    return Reader


def _for_libsndfile(window: Window) -> Any:
    """Return a small window as a descriptor, which libsndfile reads without the GIL."""
    reader = io.BufferedReader(window, 2**16)
    if window.size < 2**24 and hasattr(os, "memfd_create"):
        with suppress(OSError), open(os.memfd_create("audio"), "r+b") as copy:
            copy.write(reader.read(window.size))
            copy.seek(0)
            return os.dup(copy.fileno())
    reader.seek(0)
    return reader


def _libsndfile(source: str, data: str | Window, mended: bool, stack: ExitStack) -> Decoder:
    file = stack.enter_context(_reader()(data if isinstance(data, str) else _for_libsndfile(data)))
    streamed, log = mended or file.frames >= UNKNOWN, file.extra_info
    if sizes := _SHORTFALL.search(log):
        declared, present = int(sizes[1]), int(sizes[2])
        streamed = declared >= _PLACEHOLDER
        if not streamed and declared > present + 1:
            raise truncated(source, f"it declares {declared} bytes and holds {present}")
    unfinished = "lacks an end-of-stream" in log and "Junk after the last page" in log
    if file.format == "OGG" and (unfinished or streamed):  # by libsndfile's version
        raise truncated(source, "its last Ogg page is cut short")

    def read(count: int) -> np.ndarray:
        if file.subtype == "PCM_16":
            return _scaled(file.read(count, "int16", always_2d=True))
        block = file.read(count, "float32", always_2d=True)
        if mended and file.format == "MP3" and not len(block) and file.tell() >= file.frames:
            raise ValueError("so long an MP3 needs a header that gives its length")
        return block

    length = UNKNOWN if streamed and file.format in ("MP3", "FLAC") else file.frames
    seek = None if file.frames >= UNKNOWN else file.seek
    about = file.samplerate, file.channels, length, file.format, file.subtype
    return Decoder(*about, read, seek, streamed)


def _pyav_frames(source: str, window: Window, format: str) -> Iterator[tuple[str, Any]]:
    """Yield the codec's name with each frame of the first audio track, as packed floats."""
    try:
        av = require("av", "Reading M4A, AAC, MP4 or WebM")
    except ModuleNotFoundError as error:
        raise AudioError(f"{source} cannot be read. {error}", "unreadable") from None
    try:
        with av.open(window, "r", format, metadata_errors="ignore") as container:
            if not container.streams.audio:
                raise AudioError(f"{source} has no sound track. Use another file.", "empty")
            track, packer, seconds = container.streams.audio[0], av.AudioResampler("flt"), 0.0
            for frame in container.decode(track):
                seconds = max(seconds, frame.time or 0) + frame.samples / frame.sample_rate
                yield from ((track.codec_context.name, part) for part in packer.resample(frame))
            declared = float((track.duration or 0) * track.time_base)
            if not declared and len(container.streams) == 1:
                declared = (container.duration or 0) / av.time_base
    except av.FFmpegError as error:
        raise RuntimeError(error.strerror) from error
    if format != "aac" and seconds < declared - 0.5:  # the length of bare AAC is only a guess
        raise truncated(source, f"it declares {declared:.1f} s and holds {seconds:.1f} s")


def _pyav(source: str, window: Window, format: str, stack: ExitStack) -> Decoder:
    frames: Any = _pyav_frames(source, window, format)
    stack.callback(frames.close)
    codec, first = next(frames, ("", None))  # only a decoded frame tells the rate of HE-AAC
    if first is None:
        raise AudioError(f"{source} is empty audio (no samples). Record it again.", "empty")
    channels, frames = len(first.layout.channels), chain([(codec, first)], frames)

    def read(count: int) -> np.ndarray:
        blocks = [np.empty((0, channels), np.float32)]
        for _, frame in frames:
            blocks.append(frame.to_ndarray().reshape(-1, channels))
            if (count := count - frame.samples) <= 0:
                break
        return np.concatenate(blocks)

    return Decoder(first.sample_rate, channels, UNKNOWN, format.upper(), codec.upper(), read)


def open_decoder(source: str, address: Address, stack: ExitStack) -> Decoder:
    """Open a source, and leave its closing to `stack`."""
    file, offset, size = open_bytes(source, address)
    stack.enter_context(file)
    if not size:
        raise AudioError(f"{source} is empty audio (0 bytes). Copy it again.", "empty")

    def peek(at: int) -> bytes:
        file.seek(offset + at)
        return file.read(max(min(4096, size - at), 0))

    def window(at: int, head: bytes = b"") -> Window:
        return Window(file, offset + at, max(size - at, 0), head)

    head, tag = peek(0), 0
    if plain := _plain_wav(file, offset, size, head):
        return plain
    if head.startswith(b"ID3"):
        tag = sum(b << 7 * i for i, b in enumerate(head[9:5:-1])) + 10
        head = peek(tag)
    for format, start in _CONTAINERS.items():
        if re.match(start, head):
            return _pyav(source, window(tag), format, stack)

    at = head.find(b"data", 12) + 4 if head.startswith(b"RIFF") else 0
    if at > 4 and head[at : at + 4] == bytes(4) and head[at + 4 : at + 8] != b"LIST":
        # A WAV that was written to a pipe declares no samples. Declare the most there can be.
        return _libsndfile(source, window(tag + at + 4, head[:at] + b"\xff" * 4), True, stack)
    mp3 = re.match(rb"\xff[\xe0-\xff][\x10-\xef]", head)
    if (mp3 or tag) and not re.search(rb"Xing|Info|^fLaC|^RIFF", head[:2048]):
        # With no such frame an MP3's length is guessed from its size, and reading stops at the
        # guess. An empty tag in front makes the guess too long, which is harmless.
        # The guess takes the first frame's bit rate: under 2 n times the lowest, for its code n.
        pad = min(size * (2 * (head[2] >> 4) if mp3 else 20), 2**26)
        empty = b"ID3\3\0\0" + bytes(pad >> s & 127 for s in (21, 14, 7, 0)) + bytes(pad)
        return _libsndfile(source, window(tag, empty), True, stack)
    if mp3 and tag:  # the decoder prints its opinion of many a tag, so it gets none
        return _libsndfile(source, window(tag), False, stack)
    inside = address.member or address.column
    return _libsndfile(source, window(0) if inside else address.file, False, stack)
