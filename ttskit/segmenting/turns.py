"""Find who speaks in each sound of some recordings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from ttskit.audio.pauses import Sounds
from ttskit.corpus import Corpus
from ttskit.features.measuring import measure_clips
from ttskit.features.speakers import Embed, Whitener, group, squared_distances, voice_extractors

_PHRASE = 4  # parts of a sound that are first grouped as one
_ROUNDS = 3  # of moving parts between the groups
_LEAST = 8  # the weight, about 5 s of speech, that a voice needs to be given a number
_IN_PAUSE, _IN_SPEECH = 6, 14  # what a change of voice costs there, in nats
_MIXED = 0.33  # of the way from one voice to another, beyond which both may be speaking


def find_turns(
    sources: Sequence[str],
    sounds: Sequence[Sounds],
    speakers: int | None = None,
    embed: Embed = None,
) -> list[Sounds]:
    """Return each recording's sounds with `voices`, which are numbered alike in all recordings.

    The voice 0 speaks most. A sound gets -1 if it may hold two voices, or one that is heard too
    little to be known. It is not split at the change, since that could cut a word.
    """
    counts = [len(each.onsets) for each in sounds]
    if speakers == 1 or not sum(counts):
        return list(sounds)
    clips = {"id": np.arange(sum(counts)), "audio": np.repeat(sources, counts)}
    clips["start"] = np.concatenate([each.onsets for each in sounds])
    clips["end"] = np.concatenate([each.offsets for each in sounds])
    extractors = voice_extractors(embed, detect=False)
    found = measure_clips(Corpus(clips), extractors, label="Finding speakers")["voice"]

    places = np.concatenate([np.arange(len(parts)) for parts in found])
    firsts = np.flatnonzero(places == 0)
    edges = np.append(firsts, len(places))[np.cumsum([0, *counts])]
    recordings = [slice(a, b) for a, b in pairwise(edges) if a < b]
    talk = _Talk(*Whitener.fit(found)(np.concatenate(found)), places, recordings)
    voices = _find_voices(talk, speakers)
    low, high = np.minimum.reduceat(voices, firsts), np.maximum.reduceat(voices, firsts)
    by_recording = np.split(np.where(low == high, low, -1), np.cumsum(counts))
    return [replace(each, voices=own) for each, own in zip(sounds, by_recording)]


@dataclass(frozen=True)
class _Talk:
    """The parts of all sounds, in the order in which they are spoken."""

    vectors: np.ndarray  # (parts, D), whitened
    weights: np.ndarray
    places: np.ndarray  # of each part in its sound, from 0
    recordings: list[slice]

    def average(self, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each group's mean vector and its weight."""
        totals = np.bincount(groups, self.weights)
        sums = [np.bincount(groups, self.weights * column) for column in self.vectors.T]
        return np.transpose(sums / totals), totals

    def merge(self, groups: np.ndarray, count: int | None) -> np.ndarray:
        return group(*self.average(groups), count)[groups]

    def only(self, own: slice) -> "_Talk":
        return _Talk(self.vectors[own], self.weights[own], self.places[own], [slice(None)])

    def regroup(self, groups: np.ndarray) -> np.ndarray:
        """Move the parts to the groups that they fit, with few changes of voice."""
        for _ in range(_ROUNDS):
            centres, totals = self.average(groups)
            # By chance, a small group's mean is too near its own parts and too far from others.
            chance = self.vectors.shape[1] / totals
            for own in self.recordings:
                squared = squared_distances(self.vectors[own], centres)
                squared += np.where(groups[own, None] == range(len(totals)), chance, -chance)
                costs = self.weights[own, None] * squared / 2
                costs[:, totals < min(2, totals.max())] = np.inf  # one odd part is no voice
                groups[own] = _follow(costs, np.where(self.places[own], _IN_SPEECH, _IN_PAUSE))
            groups = np.unique(groups, return_inverse=True)[1]
        return groups

    def find_mixed(self, groups: np.ndarray) -> np.ndarray:
        """Tell which parts of one recording lie well on the way from their voice to another.

        A part is judged together with the next one of its sound, or alone beside a change.
        """
        groups = np.unique(groups, return_inverse=True)[1]
        centres, _ = self.average(groups)
        squared = squared_distances(self.vectors, centres)
        lead = squared - squared[np.arange(len(groups)), groups, None]
        way = 0.5 - (lead + 1e-3) / (2 * squared_distances(centres, centres)[groups] + 1e-3)
        paired = np.append(self.places[1:] > 0, False)
        twos = (way + np.roll(way, -1, axis=0)).max(axis=1) / 2
        changes = np.diff(groups, prepend=groups[0], append=groups[-1]) != 0
        alone = changes[:-1] | changes[1:]
        return (paired & (twos > _MIXED)) | (alone & (way.max(axis=1) > _MIXED))


def _find_voices(talk: _Talk, speakers: int | None) -> np.ndarray:
    """Return each part's voice, numbered from the one that speaks most, or -1."""
    # Voices differ most clearly within a recording, where the room and the microphone are the same.
    groups, known = np.zeros(len(talk.places), int), 0
    for own in talk.recordings:
        one = talk.only(own)
        phrases = np.cumsum(one.places % _PHRASE == 0) - 1
        groups[own] = known + one.regroup(one.merge(phrases, speakers and 2 * speakers))
        known = groups.max() + 1
    groups = talk.regroup(talk.merge(groups, speakers))
    if speakers is None:
        groups = _join_solos(groups, talk.recordings)
    totals = np.bincount(groups, talk.weights)
    numbers = np.argsort(np.argsort(-totals, kind="stable"))
    if speakers is None:
        # Over an hour, a reader's odd words add up to far more than `_LEAST`.
        numbers[(totals < max(_LEAST, totals.max() / 40)) & (numbers > 0)] = -1
    voices = numbers[groups]
    if voices.max() == 0:  # where one person reads, an odd word or two are likely to be theirs
        runs = np.cumsum(np.diff(voices, prepend=voices[0]) != 0)
        return np.where(np.bincount(runs, talk.weights)[runs] < 2.5, 0, voices)
    for own in talk.recordings:
        voices[own][talk.only(own).find_mixed(groups[own])] = -1
    return voices


def _follow(costs: np.ndarray, switch: np.ndarray) -> np.ndarray:
    """Return the cheapest path through `(parts, groups)` costs, by a Viterbi search."""
    totals = costs.copy()
    for i in range(1, len(totals)):
        totals[i] += np.minimum(totals[i - 1] - totals[i - 1].min(), switch[i])
    path = totals.argmin(axis=1)
    for i in range(len(totals) - 1, 0, -1):
        if totals[i - 1, path[i]] <= totals[i - 1].min() + switch[i]:
            path[i - 1] = path[i]
    return path


def _join_solos(groups: np.ndarray, recordings: list[slice]) -> np.ndarray:
    """Join the groups that never take turns with another, such as a narrator in several rooms.

    Voices take turns in a recording if one of them comes back after another has spoken.
    """
    solo = np.zeros(len(groups), bool)
    for own in recordings:
        solo[own] = np.count_nonzero(np.diff(groups[own])) < len(np.unique(groups[own]))
    narrator = np.bincount(groups[solo], minlength=1).argmax()
    return np.where(np.isin(groups, groups[~solo]), groups, narrator)
