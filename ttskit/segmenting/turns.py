"""Find who speaks when, across recordings, and split their sounds where the voice changes."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from ttskit.audio.pauses import Sounds, make_sounds
from ttskit.corpus import Corpus
from ttskit.features.measuring import measure_clips
from ttskit.features.speakers import STEP, Embed, Whitener, group, voice_extractors

_PHRASE = 4  # parts of a sound that are first grouped as one
_LEAST = 8  # the weight, about 5 s of speech, that a voice needs to be given a number
_IN_PAUSE, _IN_SPEECH = 6, 14  # what a change of voice costs there, in nats
_DOUBT = 5  # nats by which another voice must fit a part better, to put it in doubt


def find_turns(
    sources: Sequence[str],
    sounds: Sequence[Sounds],
    speakers: int | None = None,
    embed: Embed = None,
) -> list[Sounds]:
    """Return each recording's sounds with `voices`, which are numbered alike in all recordings.

    The voice 0 speaks most. A sound is split where its voice changes. -1 marks the moment of a
    change, another voice cutting in, and any voice that is heard too little to be known.
    """
    counts = [len(each.onsets) for each in sounds]
    if speakers == 1 or not sum(counts):
        return list(sounds)
    clips = {"id": np.arange(sum(counts)), "audio": np.repeat(sources, counts)}
    clips["start"] = np.concatenate([each.onsets for each in sounds])
    clips["end"] = np.concatenate([each.offsets for each in sounds])
    extractors = voice_extractors(embed, detect=False)
    found = measure_clips(Corpus(clips), extractors, label="Finding speakers")["voice"]

    vectors, weights = Whitener.fit(found)(np.concatenate(found))
    sizes = list(map(len, found))
    places = np.concatenate([np.arange(size) for size in sizes])  # of each part in its sound
    edges = np.cumsum([0, *sizes])[np.cumsum([0, *counts])]
    recordings = [slice(a, b) for a, b in pairwise(edges) if a < b]
    voices = _find_voices(vectors, weights, places, recordings, speakers)

    by_sound = np.split(voices, np.cumsum(sizes))
    seconds = [parts[:, 0].astype(float) * STEP for parts in found]
    ranges = pairwise(np.cumsum([0, *counts]))
    return [_split(each, by_sound[a:b], seconds[a:b]) for each, (a, b) in zip(sounds, ranges)]


def _find_voices(
    vectors: np.ndarray,
    weights: np.ndarray,
    places: np.ndarray,
    recordings: list[slice],
    speakers: int | None,
) -> np.ndarray:
    """Return each part's voice, numbered from the one that speaks most, or -1."""
    switch = np.where(places == 0, _IN_PAUSE, _IN_SPEECH)
    groups, doubts = np.zeros(len(vectors), int), np.zeros(len(vectors), bool)
    # Voices differ most clearly within a recording, where the room and the microphone are the same.
    for own in recordings:
        phrases = np.cumsum(places[own] % _PHRASE == 0) - 1
        first = group(*_average(vectors[own], weights[own], phrases), speakers and 2 * speakers)
        centres, _ = _average(vectors[own], weights[own], first[phrases])
        groups[own] = own.start + _follow(vectors[own], weights[own], centres, switch[own])[0]
    groups = np.unique(groups, return_inverse=True)[1]
    groups = group(*_average(vectors, weights, groups), speakers)[groups]
    for _ in range(2):
        centres, _ = _average(vectors, weights, groups)
        for own in recordings:
            groups[own], doubts[own] = _follow(vectors[own], weights[own], centres, switch[own])

    if speakers is None:
        groups = _join_solos(groups, recordings)
    totals = np.bincount(groups, weights)
    numbers = np.argsort(np.argsort(-totals, kind="stable"))
    if speakers is None:
        numbers[(totals < _LEAST) & (numbers > 0)] = -1
    return np.where(doubts & (numbers.max() > 0), -1, numbers[groups])


def _average(
    vectors: np.ndarray, weights: np.ndarray, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the weight of each group that has any parts."""
    totals = np.bincount(groups, weights)
    sums = np.transpose([np.bincount(groups, weights * column) for column in vectors.T])
    return sums[totals > 0] / totals[totals > 0, None], totals[totals > 0]


def _follow(
    vectors: np.ndarray, weights: np.ndarray, centres: np.ndarray, switch: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each part's centre, by a Viterbi search, and whether another one fits it better."""
    fits = weights[:, None] * (vectors @ centres.T - (centres**2).sum(axis=1) / 2)
    scores = fits.copy()
    for i in range(1, len(scores)):
        scores[i] += np.maximum(scores[i - 1] - scores[i - 1].max(), -switch[i])
    path = scores.argmax(axis=1)
    for i in range(len(scores) - 1, 0, -1):
        if scores[i - 1, path[i]] >= scores[i - 1].max() - switch[i]:
            path[i - 1] = path[i]
    return path, fits.max(axis=1) > fits[np.arange(len(path)), path] + _DOUBT


def _join_solos(groups: np.ndarray, recordings: list[slice]) -> np.ndarray:
    """Join the groups that never take turns with another, such as a narrator in several rooms.

    Voices take turns in a recording if one of them comes back after another has spoken.
    """
    solo = np.zeros(len(groups), bool)
    for own in recordings:
        solo[own] = np.count_nonzero(np.diff(groups[own])) < len(np.unique(groups[own]))
    narrator = np.bincount(groups[solo], minlength=1).argmax()
    return np.where(np.isin(groups, groups[~solo]), groups, narrator)


def _split(sounds: Sounds, voices: list[np.ndarray], lengths: list[np.ndarray]) -> Sounds:
    """Split each sound, given the voice and the seconds of each of its parts."""
    times, numbers = list[tuple[float, float]](), []
    for onset, offset, parts, seconds in zip(sounds.onsets, sounds.offsets, voices, lengths):
        # Either part beside a change may hold some of both voices.
        changes = np.flatnonzero(np.diff(parts))
        parts[changes] = parts[changes + 1] = -1
        firsts = np.flatnonzero(np.diff(parts, prepend=-2))
        times += pairwise([*(onset + np.cumsum(seconds) - seconds)[firsts], offset])
        numbers += parts[firsts].tolist()
    split = make_sounds(np.reshape(times, (-1, 2)), sounds.start, sounds.end, sounds.other)
    return replace(split, voices=np.array(numbers, int))
