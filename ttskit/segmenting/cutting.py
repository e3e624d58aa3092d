"""Where a recording pauses, and the best way to cut it there."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ttskit import audio

MAX_PAUSE = 2.0  # seconds of silence that a clip may hold
_LEAD, _TAIL = 0.2, 0.3  # seconds of a pause that a clip keeps, for sounds too soft to detect
_CLICK = 0.04  # a shorter sound between two pauses is not speech
_WINDOW = 1500  # frames on each side of a moment that set its threshold
_CLOSERS = r"[\s\"'”“’‘»«›‹)\]」』）_*]*$"
_SENTENCE_END = re.compile(rf"([.!?…。！？؟।॥።۔։]|\n\s*\n){_CLOSERS}")
_PHRASE_END = re.compile(rf"([,;:—–，、；：،؛)\n]|--){_CLOSERS}")


@dataclass(frozen=True)
class Sounds:
    """A recording's stretches of sound, with a pause between each and the next. In seconds."""

    onsets: np.ndarray  # (N,)
    offsets: np.ndarray
    starts: np.ndarray  # where a clip that begins with each sound starts, in the pause before it
    ends: np.ndarray

    def pause_before(self, i: int) -> float:
        return self.onsets[i] - self.offsets[i - 1] if 0 < i < len(self.onsets) else np.inf

    def span(self, piece: "Piece") -> tuple[float, float]:
        return float(self.starts[piece.first]), float(self.ends[piece.stop - 1])

    def voiced(self, piece: "Piece") -> float:
        """Return a piece's seconds without its pauses."""
        inside = slice(piece.first, piece.stop)
        return (self.offsets[inside] - self.onsets[inside]).sum()


@dataclass
class Piece:
    """The sounds from `first` up to `stop`, with what is known of their words."""

    first: int
    stop: int
    text: str = ""  # with the space that follows it, if any
    gain: float = 0.0  # the worth of a cut before it: negative where one is better avoided
    heard: str | None = None
    fault: tuple[str, str] | None = None  # the kind and the message, if it is left out


def measure_levels(source: str) -> tuple[np.ndarray, float]:
    """Return the level in dB of each frame of about 10 ms, and a frame's exact seconds."""
    powers, rest = [], np.empty(0, np.float32)
    for block in audio.stream(source):
        size, wave = max(block.rate // 100, 2), np.concatenate([rest, block.mono()])
        whole = len(wave) // size * size
        powers.append(wave[:whole].reshape(-1, size).var(axis=1))  # which ignores an offset
        rest = wave[whole:]
    return 10 * np.log10(np.concatenate(powers) + 1e-10), size / block.rate


def find_sounds(levels: np.ndarray, frame: float, start: float, end: float) -> Sounds:
    """Find the sounds from `start` to `end` seconds, in levels of `frame` seconds each."""
    levels = levels[round(start / frame) : round(end / frame)]
    noise, contrast = _track_noise(levels)
    loud = levels > noise + np.maximum(contrast / 3, 4)
    rises, falls = np.flatnonzero(np.diff(loud, prepend=0, append=0)).reshape(-1, 2).T
    # A short silence may be a stop inside a word, and noise hides an "f" or an "s" beside it too.
    least = np.interp(contrast[falls[:-1]], [15, 25, 35], [0.35, 0.25, 0.15])
    short = np.flatnonzero((rises[1:] - falls[:-1]) * frame < least)
    rises, falls = np.delete(rises, short + 1), np.delete(falls, short)
    lasting = (falls - rises) * frame >= _CLICK
    onsets, offsets = start + frame * rises[lasting], start + frame * falls[lasting]
    shared = offsets[:-1] + (onsets[1:] - offsets[:-1]) * _TAIL / (_LEAD + _TAIL)
    starts = np.maximum(onsets - _LEAD, np.append(start, shared))
    ends = np.minimum(offsets + _TAIL, np.append(shared, end))
    return Sounds(onsets, offsets, starts.round(3), ends.round(3))


def _track_noise(levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the level of the noise around each frame, and how far the speech lies above it."""
    if not len(levels):
        return levels, levels
    centres = range(0, len(levels), _WINDOW // 5)
    windows = (levels[max(centre - _WINDOW, 0) : centre + _WINDOW] for centre in centres)
    noise, speech = np.transpose([np.percentile(window, [5, 90]) for window in windows])
    noise = np.maximum(noise, speech - 50)  # digital silence says nothing about the room
    frames = np.arange(len(levels))
    return np.interp(frames, centres, noise), np.interp(frames, centres, speech - noise)


def group(sounds: Sounds, pieces: Sequence[Piece], shortest: float, longest: float) -> list[Piece]:
    """Join neighbouring pieces into clips of `shortest` to `longest` seconds.

    Dynamic programming keeps the most audio, and then takes the greatest gain. What fits in no
    clip is returned with a fault.
    """
    best, back = [0.0], []  # for the first k pieces: the score, and where their last clip begins
    for k, piece in enumerate(pieces):
        end = sounds.ends[piece.stop - 1]
        options = [(best[k] - 1000 * (end - sounds.starts[piece.first]), -1)]  # leave it out
        for j in range(k, -1, -1):
            seconds = end - sounds.starts[pieces[j].first]
            if pieces[j].fault or seconds > longest:
                break
            if seconds >= shortest:
                # The square, a small term, makes the more even of two equal cuts win.
                options.append((best[j] + pieces[j].gain - 0.2 * (seconds / longest) ** 2, j))
            if sounds.pause_before(pieces[j].first) > MAX_PAUSE:
                break
        score, begin = max(options)
        best.append(score)
        back.append(begin)

    clips, stop = [], len(pieces)
    while stop:
        kept = back[stop - 1] >= 0
        begin = back[stop - 1] if kept else stop - 1
        clip = join(pieces[begin:stop])
        if not kept and not clip.fault:
            if sounds.ends[clip.stop - 1] - sounds.starts[clip.first] > longest:
                clip.fault = "no pause", f"nowhere to cut within max_seconds={longest:g}."
            else:
                clip.fault = "too short", f"under min_seconds={shortest:g}, with nothing to join."
        clips.append(clip)
        stop = begin
    return clips[::-1]


def join(pieces: Sequence[Piece]) -> Piece:
    """Return neighbouring pieces as one."""
    heard = [piece.heard for piece in pieces if piece.heard is not None]
    return replace(
        pieces[0],
        stop=pieces[-1].stop,
        text="".join(piece.text for piece in pieces),
        heard=" ".join(heard) if heard else None,
        fault=next((piece.fault for piece in pieces if piece.fault), None),
    )


def cut_in_pauses(sounds: Sounds, shortest: float, longest: float, pause: float) -> list[Piece]:
    """Cut where a pause lasts over `pause` seconds, and in shorter ones only where that must be."""
    pieces = [
        Piece(i, i + 1, gain=np.log(min(sounds.pause_before(i), MAX_PAUSE) / pause))
        for i in range(len(sounds.onsets))
    ]
    return group(sounds, pieces, shortest, longest)


def break_after(text: str) -> int:
    """Return 2 if a text ends a sentence or a paragraph, 1 for a phrase or a line, else 0.

    >>> [break_after(text) for text in ("“No!” ", "No, ", "No ")]
    [2, 1, 0]
    """
    return 2 if _SENTENCE_END.search(text[-12:]) else 1 if _PHRASE_END.search(text[-12:]) else 0


def gain_after(text: str, pause: float) -> float:
    """Return the worth of a cut after a text, in a pause of so many seconds."""
    return (-2.0, -0.5, 2.0)[break_after(text)] + np.log(min(pause, MAX_PAUSE) / 0.5)
