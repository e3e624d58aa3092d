"""Who speaks: speaker vectors that need no model, and how they are compared and grouped.

A clip is cut into parts of under a second, and each part gets a vector. Neighbouring parts
differ in what is said, but seldom in who says it. So vectors are whitened by those differences,
and distances are then in units of one speaker's own variation.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ttskit.audio import speech
from ttskit.audio.identity import identify
from ttskit.corpus import Corpus
from ttskit.corpus.table import spans_of
from ttskit.errors import DataError
from ttskit.features.driver import digest_json
from ttskit.features.extractors import Extractor, Feature, from_feature
from ttskit.features.measuring import measure_clips
from ttskit.features.mel import MelConfig, log_mel

Embed = Callable[[np.ndarray], Any] | Feature | None
Parts = np.ndarray  # float16 (parts, 1 + D): each one's weight, then its vector

_VERSION = 2  # raise it when the same audio gives other parts, so that the cache is not reused
_PART = 25  # loud frames in a part of weight 1, which takes about 0.7 s of speech
# The squared distances beyond which two voices are two people: those of two groups of clips, of a
# clip and its label, and of a clip's two ends, which at least share a day and a microphone.
_GROUPS, _STRANGER, _CHANGE = 35, 45, 15
_SIZE = 58  # of a vector: the mean and the standard deviation of 29 cepstra
_NO_PARTS = np.empty((0, 1), np.float16)
_HOP = 256  # samples: half of a frame of `spoken`
_MEL = MelConfig(
    sample_rate=speech.RATE, n_fft=512, hop_length=_HOP, n_mels=64, fmin=50, fmax=7600,
    scale="htk", area_norm=False, power=2, epsilon=0, floor=1e-20,
)  # fmt: skip
_DCT = np.cos(np.pi / 64 * np.outer(np.arange(64) + 0.5, np.arange(1, 30))).astype(np.float32)


def find_speakers(corpus: Corpus, speakers: int | None = None, embed: Embed = None) -> Corpus:
    """Group clips by voice, and return the corpus with a new `speaker` column.

    `speaker_1` speaks most, then `speaker_2`, and so on. A clip with no speech gets "". Give the
    number of `speakers` if you know it. `embed` is a speaker model of your own: a function from a
    float32 wave `(S,)` at 16 kHz to a vector, or a `Feature`. The default needs no download.

    >>> import ttskit as tk
    >>> demo = tk.demo_corpus()
    >>> clips = demo[demo["speaker"] == "john"][:3] + demo[:4]
    >>> find_speakers(clips)["speaker"].tolist()[2:4]
    ['speaker_2', 'speaker_1']
    """
    if not isinstance(corpus, Corpus):
        raise TypeError(f"find_speakers takes a Corpus, not {corpus!r:.60}. Use tk.read_corpus.")
    check_count(speakers)
    parts = measure_clips(corpus, voice_extractors(embed), label="Finding speakers")["voice"]
    means, weights = Whitener.fit(parts).average(parts)
    voices, known = np.full(len(corpus), -1), weights > 0
    voices[known] = group(means[known], weights[known], speakers)
    return name_voices(corpus, voices)


def check_count(speakers: int | None) -> None:
    if speakers is not None and not (isinstance(speakers, int | np.integer) and speakers >= 1):
        raise ValueError(f"speakers={speakers!r} must be the number of people who speak.")


def name_voices(corpus: Corpus, voices: np.ndarray) -> Corpus:
    """Name each row's voice by its rank in seconds spoken. A row with -1 keeps no name.

    `voice_id` is a hash of the voice's first clip. By it, joining corpora tells the `speaker_1` of
    one call from that of another.
    """
    numbers, firsts = np.unique(voices, return_index=True)
    seconds = np.bincount(voices + 1, corpus["seconds"])
    names = {-1: ""}
    for number in sorted(numbers[numbers >= 0], key=lambda number: -seconds[number + 1]):
        names[number] = f"speaker_{len(names)}"
    sounds = identify(spans_of(corpus[firsts]))
    ids = {number: f"v{digest_json(sound)[:12]}" for number, sound in zip(numbers, sounds)}
    ids[-1] = ""
    return corpus.with_columns(
        speaker=[names[voice] for voice in voices], voice_id=[ids[voice] for voice in voices]
    )


def embed_extractor(embed: Callable[[np.ndarray], Any] | Feature) -> Extractor:
    """Return the extractor for a user's speaker model. A plain function gets 16 kHz audio."""
    return from_feature("embed", embed if isinstance(embed, Feature) else Feature(embed), 16_000)


def voice_extractors(embed: Embed = None, detect: bool = True) -> dict[str, Extractor]:
    """Return the extractors for "voice": a clip's `Parts`, of which it has none without speech.

    The step "spoken" tells which 32 ms frames are speech. Without `detect`, all of them are.
    """
    from_wave = partial(Extractor, version=_VERSION, sample_rate=speech.RATE)
    spoken = from_wave(partial(_find_spoken, detect), settings=detect, keep=False)
    if embed is None:
        return {"spoken": spoken, "voice": from_wave(_describe_parts, needs=("audio", "spoken"))}
    model = embed_extractor(embed)
    voice = replace(model, compute=partial(_embed_parts, model), needs=("audio", "spoken"))
    return {"spoken": spoken, "voice": replace(voice, batch_size=1)}


def _find_spoken(detect: bool, wave: np.ndarray) -> np.ndarray:
    if detect:
        return speech.find_speech(speech.speech_probability(wave, speech.RATE))
    return np.ones(-(-len(wave) // (2 * _HOP)), bool)


def _describe_parts(wave: np.ndarray, spoken: np.ndarray) -> Parts:
    """Describe each part by the mean and standard deviation of its louder frames' cepstra."""
    if not speech.is_enough(spoken):
        return _NO_PARTS
    mel = log_mel(np.pad(wave, (0, 2 * _HOP * len(spoken) - len(wave))), speech.RATE, mel=_MEL)
    power = np.exp(mel, out=mel)
    total = power.sum(axis=1) * spoken.repeat(2)
    peak = sliding_window_view(np.pad(total, 30), 61).max(axis=1)  # within half a second
    # Frames within 15 dB of the peak are mostly vowels, which noise and echoes change least.
    loud = total > peak / 32
    cepstra = np.log(power[loud] / peak[loud, None] + 1e-8) @ _DCT
    parts = np.array_split(cepstra, max(round(len(cepstra) / _PART), 1))
    return np.array([[len(x) / _PART, *x.mean(axis=0), *x.std(axis=0)] for x in parts], np.float16)


def _embed_parts(model: Extractor, waves: list[np.ndarray], masks: list[np.ndarray]) -> list[Parts]:
    """Describe one clip's parts, of about 1.5 s of speech, by the user's model."""
    (wave,), (spoken,), rate = waves, masks, model.sample_rate or speech.RATE
    if not speech.is_enough(spoken):
        return [_NO_PARTS]
    times = np.flatnonzero(spoken) * speech.STEP
    parts = np.array_split(times, max(round(len(times) * speech.STEP / 1.5), 1))
    pieces = [wave[int(part[0] * rate) : int((part[-1] + speech.STEP) * rate)] for part in parts]
    # A short wave is repeated, since a model may refuse one under a second.
    pieces = [np.resize(piece, max(len(piece), rate)) for piece in pieces]
    size, found = model.batch_size or 1, []
    for first in range(0, len(pieces), size):
        found += model.compute(pieces[first : first + size])
    weights = [len(part) * speech.STEP / 0.7 for part in parts]
    return [np.column_stack([weights, list(map(unit_vector, found))]).astype(np.float16)]


def unit_vector(value: np.ndarray) -> np.ndarray:
    """Return what a user's speaker model gave as a vector of length 1."""
    vector = value.squeeze().astype(float)
    if vector.ndim != 1 or not vector.any():
        raise DataError(
            f"embed= gave shape {vector.shape}, or only zeros. Return one vector that is not "
            "zero, such as the mean over the frames."
        )
    return vector / np.linalg.norm(vector)


@dataclass(frozen=True)
class Whitener:
    """Scales vectors so that one speaker's parts of weight 1 vary by 1 in each direction."""

    centre: np.ndarray  # (D,)
    matrix: np.ndarray  # (D, at most 58)

    @staticmethod
    def fit(clips: Sequence[Parts]) -> "Whitener":
        clips = [parts for parts in clips if len(parts)]
        if not clips:
            return Whitener(np.zeros(1), np.eye(1))
        sample = [parts.astype(float) for parts in clips[:: len(clips) // 2000 + 1]]
        vectors = np.concatenate(sample)[:, 1:]
        steps = np.concatenate(
            [np.diff(x[:, 1:], axis=0) / np.sqrt(1 / x[1:, :1] + 1 / x[:-1, :1]) for x in sample]
        )
        centre, basis = vectors.mean(axis=0), np.eye(vectors.shape[1])
        if len(centre) > _SIZE:  # the limits hold for that size, so keep the principal components
            basis = np.linalg.eigh(np.cov(vectors.T, bias=True))[1][:, ::-1]
            basis = basis[:, : min(_SIZE, len(vectors) // 2 + 1)]
        steps, spread, size = steps @ basis, (vectors @ basis).var(axis=0), basis.shape[1]
        # A few steps cannot tell how the dimensions go together, so shrink towards their variances.
        variances = ((steps**2).sum(axis=0) + spread) / (len(steps) + 1) + 1e-9
        covariance = (steps.T @ steps + size * np.diag(variances)) / (len(steps) + size)
        return Whitener(centre, basis @ np.linalg.inv(np.linalg.cholesky(covariance)).T)

    def __call__(self, parts: Parts) -> tuple[np.ndarray, np.ndarray]:
        """Return the parts' whitened vectors `(parts, D)`, and their weights."""
        return (parts[:, 1:] - self.centre) @ self.matrix, parts[:, 0].astype(float)

    def average(self, clips: Sequence[Parts]) -> tuple[np.ndarray, np.ndarray]:
        """Return each clip's mean vector and its weight: NaN and 0 if it has no parts."""
        means = np.full((len(clips), self.matrix.shape[1]), np.nan, np.float32)
        totals = np.zeros(len(clips))
        for row, parts in enumerate(clips):
            if len(parts):
                vectors, weights = self(parts)
                totals[row], means[row] = weights.sum(), weights @ vectors / weights.sum()
        return means, totals


def squared_distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the squared distance from each of `(N, D)` vectors to each of `(M, D)`."""
    return np.einsum("ij,ij->i", a, a)[:, None] + np.einsum("ij,ij->i", b, b) - 2 * a @ b.T


def _apartness(squared: Any, a: Any, b: Any, size: int) -> Any:
    """Return the squared distance of two means, less twice what chance gives at their weights."""
    return squared - 2 * size * (1 / a + 1 / b)


def group(means: np.ndarray, weights: np.ndarray, count: int | None = None) -> np.ndarray:
    """Return a group's number for each whitened vector, by Ward's method.

    Groups merge while they may be one speaker, or else until `count` are left. Each round merges
    pairs that are each other's nearest, so no table of all pairs is held.
    """
    means, weights = means.astype(np.float32), weights.astype(np.float32)
    groups, limit = np.arange(len(means)), _GROUPS if count is None else _GROUPS / 4
    while (spare := len(means) - (count or 1)) > 0:
        nearest, costs = _find_nearest(means, weights, limit)
        own = np.arange(len(means))
        a = np.flatnonzero((nearest[nearest] == own) & (own < nearest) & (costs < np.inf))
        if not len(a):
            if count is None:
                break
            limit *= 1.2
        a = a[np.argsort(costs[a], kind="stable")[: spare // 4 + 1]]
        b = nearest[a]
        weights[a] += weights[b]
        means[a] += (means[b] - means[a]) * (weights[b] / weights[a])[:, None]
        own[b] = a
        kept, places = np.unique(own, return_inverse=True)
        means, weights, groups = means[kept], weights[kept], places[groups]
    return groups


def _find_nearest(
    means: np.ndarray, weights: np.ndarray, limit: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return each group's cheapest partner within `limit`, and the cost: infinite if none."""
    nearest, least = [], []
    for rows in np.array_split(np.arange(len(means)), len(means) ** 2 // 2**20 + 1):
        squared = squared_distances(means[rows], means)
        costs = squared / (1 / weights[rows, None] + 1 / weights)
        # Among a speaker's many clips a few are odd, so a small group must be further off.
        uneven = abs(np.log(weights[rows, None]) - np.log(weights)) > np.log(20)
        apart = _apartness(squared, weights[rows, None], weights, means.shape[1])
        costs[apart > np.where(uneven, limit * _STRANGER / _GROUPS, limit)] = np.inf
        costs[np.arange(len(rows)), rows] = np.inf
        nearest.append(costs.argmin(axis=1))
        least.append(costs.min(axis=1))
    return np.concatenate(nearest), np.concatenate(least)


def voice_vectors(corpus: Corpus, embed: Embed = None) -> np.ndarray:
    """Return each clip's whitened vector, as float32 `(rows, D)`: NaN if it has no speech."""
    found = measure_clips(corpus, voice_extractors(embed), errors="keep", label="Comparing voices")
    clips = _readable(found["voice"])
    return Whitener.fit(clips).average(clips)[0]


def _readable(values: Sequence[Parts | DataError]) -> list[Parts]:
    return [_NO_PARTS if isinstance(value, DataError) else value for value in values]


def compare_voices(
    values: Sequence[Parts | DataError], labels: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Return how much the voice changes inside each clip, and how unlike its label's voice it is.

    Both are scaled so that over 1 means another person, and are NaN where there is no telling.
    """
    clips = _readable(values)
    whiten = Whitener.fit(clips)
    change = np.array([_find_change(*whiten(x)) if len(x) > 1 else np.nan for x in clips])
    (means, weights), distance = whiten.average(clips), np.full(len(clips), np.nan)
    members: dict[str, list[int]] = {}
    for row in np.flatnonzero(weights).tolist():
        members.setdefault(labels[row], []).append(row)
    for rows in members.values():
        if len(rows) >= 3:  # of two clips that differ, either may be the wrong one
            squared = ((means[rows] - np.median(means[rows], axis=0)) ** 2).sum(axis=1)
            distance[rows] = _apartness(squared, weights[rows], weights[rows].sum(), means.shape[1])
    return change / _CHANGE, distance / _STRANGER


def _find_change(vectors: np.ndarray, weights: np.ndarray) -> float:
    """Return the greatest apartness of the parts before and after any one point."""
    sums, totals = np.cumsum(vectors * weights[:, None], axis=0), np.cumsum(weights)
    before, after = totals[:-1], totals[-1] - totals[:-1]
    gaps = sums[:-1] / before[:, None] - (sums[-1] - sums[:-1]) / after[:, None]
    # Some voices vary more than most, so the clip's own steps may widen the scale.
    steps = (np.diff(vectors, axis=0) ** 2).mean(axis=1) / (1 / weights[1:] + 1 / weights[:-1])
    squared = (gaps**2).sum(axis=1) / max(steps.mean(), 1)
    apart = _apartness(squared, before, after, vectors.shape[1])
    apart = apart[np.minimum(before, after) > 1.5]  # one odd part may be a laugh or a cough
    return apart.max() if len(apart) else np.nan
