"""Find the pauses in a long recording, from its level over time."""

from dataclasses import dataclass

import numpy as np

from ttskit import audio

_LEAD, _TAIL = 0.2, 0.3  # seconds of a pause that a clip keeps, for sounds too soft to detect
_CLICK = 0.04  # a shorter sound between two pauses is not speech
_WINDOW = 1500  # frames on each side of a moment that set its threshold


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

    def pause_before(self, i: int) -> float:
        return self.onsets[i] - self.offsets[i - 1] if 0 < i < len(self.onsets) else np.inf

    def span(self, run: Run) -> tuple[float, float]:
        return float(self.starts[run.first]), float(self.ends[run.stop - 1])

    def voiced(self, run: Run) -> float:
        """Return the seconds of sound in a run, without its pauses."""
        inside = slice(run.first, run.stop)
        return (self.offsets[inside] - self.onsets[inside]).sum()


def measure_levels(source: str) -> tuple[np.ndarray, float]:
    """Return the loudest channel's dB in each frame of about 10 ms, and a frame's exact seconds."""
    powers, rest = [], list[np.ndarray]()
    for block in audio.stream(source):
        size, samples = max(block.rate // 100, 2), np.concatenate([*rest, block.samples])
        whole = len(samples) // size * size
        frames = samples[:whole].T.copy().reshape(samples.shape[1], -1, size)
        powers.append(frames.var(axis=2).max(axis=0))  # the variance ignores an offset
        rest = [samples[whole:]]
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
