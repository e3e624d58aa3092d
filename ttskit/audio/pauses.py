"""Find the pauses in a long recording, from its level and from a voice activity model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from ttskit import audio
from ttskit.audio.decoding import WEAK_MIX
from ttskit.audio.speech import STEP, find_speech, speech_probability

_LEAD, _TAIL = 0.2, 0.3  # seconds of a pause that a clip keeps, for sounds too soft to detect
_CLICK = 4  # frames; a shorter sound between two pauses is not speech
_WINDOW = 1500  # frames on each side of a moment that set its threshold
_BLOCK, _RUN_UP = 3000, 100  # frames that are read at once, and those that the model hears first
_LAG = 6  # frames by which the model is late to notice that speech has begun


@dataclass
class Run:
    """Consecutive sounds of a recording: from index `first` up to, but without, `stop`."""

    first: int
    stop: int


@dataclass(frozen=True)
class Sounds:
    """A recording's stretches of sound, with a pause between each and the next. In seconds."""

    onsets: np.ndarray  # (N,)
    offsets: np.ndarray
    starts: np.ndarray  # where a clip that begins with each sound starts, in the pause before it
    ends: np.ndarray
    start: float  # of the part of the recording that was searched
    end: float
    other: np.ndarray  # (M, 2): the stretches of a second or more that are loud, but no speech
    voices: np.ndarray  # (N,): the number of each sound's speaker, or -1 if that is in doubt

    def pause_before(self, i: int) -> float:
        return self.onsets[i] - self.offsets[i - 1] if 0 < i < len(self.onsets) else np.inf

    def span(self, run: Run) -> tuple[float, float]:
        return float(self.starts[run.first]), float(self.ends[run.stop - 1])

    def voiced(self, run: Run) -> float:
        """Return the seconds of sound in a run, without its pauses."""
        inside = slice(run.first, run.stop)
        return (self.offsets[inside] - self.onsets[inside]).sum()


def read_sounds(
    source: str, spans: Sequence[tuple[float | None, float | None]], speech: bool = True
) -> list[Sounds]:
    """Find the sounds in each `(start, end)` of a recording, reading it once and in blocks.

    With `speech=False`, any sound that is loud enough counts, and not only speech.
    """
    levels, spoken, frame = _measure(source, speech)
    length = float(np.floor(len(levels) * frame * 1000) / 1000)
    found = []
    for start, end in ((start or 0.0, min(end or length, length)) for start, end in spans):
        inside = slice(round(start / frame), round(end / frame))
        times, other = (start + frame * runs for runs in _find_runs(levels[inside], spoken[inside]))
        found.append(make_sounds(times, start, end, other))
    return found


def make_sounds(times: np.ndarray, start: float, end: float, other: np.ndarray) -> Sounds:
    """Return the sounds at `(N, 2)` times, with each pause shared between its two neighbours."""
    onsets, offsets = times.T
    shared = offsets[:-1] + (onsets[1:] - offsets[:-1]) * _TAIL / (_LEAD + _TAIL)
    starts = np.maximum(onsets - _LEAD, np.append(start, shared)).round(3)
    ends = np.minimum(offsets + _TAIL, np.append(shared, end)).round(3)
    return Sounds(onsets, offsets, starts, ends, start, end, other, np.zeros(len(times), int))


def _read_frames(source: str) -> Iterator[tuple[np.ndarray, int]]:
    """Yield blocks of about 10 ms frames, as `(channels, frames, samples)`, with their rate."""
    held: list[np.ndarray] = []
    for block in chain(audio.stream(source), [None]):
        if block:
            held.append(block.samples)
            rate, size = block.rate, max(block.rate // 100, 2)
        if not block or sum(map(len, held)) >= _BLOCK * size:
            samples = np.concatenate(held)
            whole = len(samples) // size * size
            yield samples[:whole].T.copy().reshape(samples.shape[1], whole // size, size), rate
            held = [samples[whole:]]


def _measure(source: str, speech: bool) -> tuple[np.ndarray, np.ndarray, float]:
    """Return each frame's dB and whether it is speech, and a frame's exact seconds."""
    powers, chances, before = [], [], list[np.ndarray]()
    for frames, rate in _read_frames(source):
        powers.append(frames.var(axis=2).max(axis=0))  # the variance ignores an offset
        count, frame = frames.shape[1], frames.shape[2] / rate
        if speech and count:
            heard = np.concatenate([*before, frames], axis=1)
            chance = _hear_channels(heard.reshape(len(heard), -1), rate)
            centres = (np.arange(heard.shape[1])[-count:] + 0.5) * frame
            chances.append(chance[(centres / STEP).astype(int)])
            before = [frames[:, -_RUN_UP:]]
    levels = 10 * np.log10(np.concatenate(powers) + 1e-10)
    spoken = find_speech(np.concatenate(chances)) if chances else np.ones(len(levels), bool)
    for _ in range(_LAG):
        spoken[:-1] |= spoken[1:]
    return levels, spoken, frame


def _hear_channels(waves: np.ndarray, rate: int) -> np.ndarray:
    """Return the probability of speech in the channels' mix, or in any of them if they differ."""
    mix = waves.mean(axis=0)
    alike = len(waves) == 1 or mix.var() >= WEAK_MIX * waves.var(axis=1).max()
    return np.max([speech_probability(wave, rate) for wave in ([mix] if alike else waves)], axis=0)


def _find_runs(levels: np.ndarray, spoken: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first and stop frames of the sounds, and of what is loud but no speech."""
    noise, contrast = _track_noise(levels, spoken)
    loud = levels > noise + np.maximum(contrast / 3, 4)
    # A short silence may be a stop inside a word, and noise hides an "f" or an "s" beside it too.
    least = np.interp(contrast, [15, 25, 35], [35, 25, 15])
    # Where the model hears no speech either, a shorter silence will do.
    sounds = _join_runs(loud & spoken, np.where(spoken, least, 8))
    other = _join_runs(loud & ~spoken, np.where(spoken, 0, 100))
    return sounds[np.diff(sounds)[:, 0] >= _CLICK], other[np.diff(other)[:, 0] >= 100]


def _join_runs(marked: np.ndarray, least: np.ndarray) -> np.ndarray:
    """Return the runs of marked frames as `(N, 2)`. A gap must last the `least` of some frame."""
    edges = np.flatnonzero(np.diff(marked, prepend=0, append=0))
    inner = edges[1:-1]
    if len(inner):
        lasting = np.diff(inner)[::2] >= np.minimum.reduceat(least, inner)[::2]
        edges = edges[np.concatenate([[True], lasting.repeat(2), [True]])]
    return edges.reshape(-1, 2)


def _track_noise(levels: np.ndarray, spoken: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the level of the noise around each frame, and how far the speech lies above it."""
    if not len(levels):
        return levels, levels
    centres, found = range(0, len(levels), _WINDOW // 5), []
    for centre in centres:
        near = slice(max(centre - _WINDOW, 0), centre + _WINDOW)
        speech = levels[near][spoken[near]] if spoken[near].any() else levels[near]
        found.append((np.percentile(levels[near], 5), np.percentile(speech, 90)))
    noise, speech = np.transpose(found)
    noise = np.maximum(noise, speech - 50)  # digital silence says nothing about the room
    frames = np.arange(len(levels))
    return np.interp(frames, centres, noise), np.interp(frames, centres, speech - noise)
