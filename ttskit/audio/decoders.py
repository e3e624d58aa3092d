"""Opening a source with the right decoder for its first bytes: libsndfile, PyAV or our own."""

import io
import os
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from typing import Any

import numpy as np

from ttskit.audio.sources import Address, AudioError, Window, open_bytes
from ttskit.errors import require

UNKNOWN = 2**62  # samples, where a header gives none
JOINED = "it is several files joined end to end"
_PLACEHOLDER = 2_000_000_000  # programs that write to a pipe declare this many bytes, or more
# How libsndfile's log reports a file that ends early: WAV, AIFF, AU, RF64 and W64.
_SHORTFALL = re.compile(r"(?:data|SSND|Data Size|Riff size|riff) +: (\d+) \(should be (\d+)\)")
_PLAIN_WAV = re.compile(rb"(?s)RIFF....WAVEfmt \x10\0\0\0\x01\0([\x01\x02])\0(.{4}).{6}\x10\0")
_MP3 = re.compile(rb"\xff[\xe0-\xff][\x10-\xef]")
# An MP3's first frame may give its frames and bytes. After those bytes, another MP3 may begin.
_XING = re.compile(rb"(?s)\xff.{3,40}?(?:Xing|Info)\0\0\0[\3\7\x0b\x0f](.{4})(.{4})")
_MORE_MP3 = re.compile(rb"(?s)^(TAG.{125})?\xff[\xe0-\xff]|ID3[\2-\4]\0|(Xing|Info)\0\0\0")
_JITTER = 0.1  # seconds by which a container's clock may run ahead of its sound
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
    patched: bool = False  # it reads joined MP3s, or has filled a gap with silence
    is_joined: Callable[[], bool] = lambda: False  # whether a second file follows, unread
    offset: int = 0  # in bytes, where a plain 16-bit WAV's samples begin in its file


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


def _plain_wav(whole: Window, head: bytes) -> Decoder | None:
    """Open a whole 16-bit WAV with the usual header, in a quarter of libsndfile's time."""
    if not (found := _PLAIN_WAV.match(head)):
        return None
    channels, rate = struct.unpack("<Bi", b"".join(found.groups()))
    # The samples begin at byte 44, or after the note that FFmpeg leaves.
    at = 52 + int.from_bytes(head[40:44], "little") if head[36:40] == b"LIST" else 44
    declared = int.from_bytes(head[at - 4 : at], "little")
    if head[at - 8 : at][:-4] != b"data" or rate <= 0 or not 0 < declared <= whole.size - at:
        return None

    def seek(sample: int) -> None:
        whole.file.seek(whole.shift + at + 2 * channels * sample)

    def read(count: int) -> np.ndarray:
        data = whole.file.read(2 * channels * count)
        return _scaled(np.frombuffer(data, "<i2").reshape(-1, channels))

    seek(0)
    about = rate, channels, declared // (2 * channels), "WAV", "PCM_16"
    return Decoder(*about, read, seek, offset=whole.shift + at)


@cache
def sound_file() -> Any:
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
    opened: Any = data if isinstance(data, str) else _for_libsndfile(data)
    file = stack.enter_context(sound_file()(opened))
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
        if mended and file.format == "MP3" and not len(block) and isinstance(data, Window):
            if file.tell() >= file.frames:
                raise ValueError("so long an MP3 needs a header that gives its length")
            at = os.lseek(opened, 0, os.SEEK_CUR) if type(opened) is int else opened.tell()
            if data.size - at > 2048:
                raise ValueError("its sample rate or its channels change part-way")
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
    channels, rate = len(first.layout.channels), first.sample_rate

    def follow_clock() -> Iterator[np.ndarray]:
        """Yield the samples, with silence wherever the container's clock skips ahead."""
        at = round(first.time * rate) if (first.time or 0) > 600 else 0  # a piece of a live stream
        for _, frame in chain([(codec, first)], frames):
            while (gap := round((frame.time or 0) * rate) - at) > _JITTER * rate:
                silence = np.zeros((gap if gap < 2 * rate else rate, channels), np.float32)
                at, decoder.patched = at + len(silence), True
                yield silence
            at += frame.samples
            yield frame.to_ndarray().reshape(-1, channels)

    def read(count: int) -> np.ndarray:
        found = [np.empty((0, channels), np.float32)]
        while count > 0 and (block := next(blocks, None)) is not None:
            found.append(block)
            count -= len(block)
        return np.concatenate(found)

    blocks = follow_clock()
    decoder = Decoder(rate, channels, UNKNOWN, format.upper(), codec.upper(), read)
    return decoder


def _mend_mp3(body: Window, head: bytes) -> Window | None:
    """Return an MP3 with another start if the decoder would otherwise stop before its end."""
    if not re.search(rb"Xing|Info", head[:2048]):
        # With no such frame an MP3's length is guessed from its size, and reading stops at the
        # guess. An empty tag in front makes the guess too long, which is harmless.
        # The guess takes the first frame's bit rate: under 2 n times the lowest, for its code n.
        pad = min(body.size * (2 * (head[2] >> 4) if _MP3.match(head) else 20), 2**26)
        empty = b"ID3\3\0\0" + bytes(pad >> s & 127 for s in (21, 14, 7, 0)) + bytes(pad)
        return body.after(0, empty)
    end = int.from_bytes(xing[2], "big") if (xing := _XING.match(head)) else body.size
    if xing and body.size - end > 2048 and _MORE_MP3.search(body.peek(end)):
        # Files joined with `cat` begin with the first one's length. Declare more than can be there.
        longer = struct.pack(">II", body.size // 24, body.size)
        return body.after(xing.end(), head[: xing.start(1)] + longer)
    return None


def _is_joined(body: Window, head: bytes) -> bool:
    """Tell whether a file's signature comes again. Its decoder stops there without a word."""
    if not (mark := re.match(rb"(?s)fLaC....|OggS....|....ftyp", head)):
        return False
    return any(mark[0] in body.peek(at, 2**20 + 8) for at in range(64, body.size, 2**20))


def open_decoder(source: str, address: Address, stack: ExitStack) -> Decoder:
    """Open a source, and leave its closing to `stack`."""
    file, offset, size = open_bytes(source, address)
    stack.enter_context(file)
    if not size:
        raise AudioError(f"{source} is empty audio (0 bytes). Copy it again.", "empty")
    whole = body = Window(file, offset, size)
    head = whole.peek(0)
    end = int.from_bytes(head[4:8], "little") + 8
    if head.startswith(b"RIFF") and end < size and whole.peek(end, 4) == b"RIFF":
        raise ValueError(JOINED)
    if plain := _plain_wav(whole, head):
        return plain
    if tagged := head.startswith(b"ID3"):
        body = whole.after(sum(b << 7 * i for i, b in enumerate(head[9:5:-1])) + 10)
        head = body.peek(0)
    at = head.find(b"data", 12) + 4 if head.startswith(b"RIFF") else 0
    mp3 = _MP3.match(head) or (tagged and not head.startswith((b"fLaC", b"RIFF")))
    if format := next((name for name, start in _CONTAINERS.items() if re.match(start, head)), ""):
        decoder = _pyav(source, body, format, stack)
    elif at > 4 and head[at : at + 4] == bytes(4) and head[at + 4 : at + 8] != b"LIST":
        # A WAV that was written to a pipe declares no samples. Declare the most there can be.
        decoder = _libsndfile(source, body.after(at + 4, head[:at] + b"\xff" * 4), True, stack)
    elif mp3 and (mended := _mend_mp3(body, head)):
        decoder = _libsndfile(source, mended, True, stack)
        decoder.patched = bool(_XING.match(head))
    elif tagged and _MP3.match(head):  # the decoder prints its opinion of many a tag
        decoder = _libsndfile(source, body, False, stack)
    else:
        inside = address.member or address.column
        decoder = _libsndfile(source, whole if inside else address.file, False, stack)
    decoder.is_joined = partial(_is_joined, body, head)
    return decoder
