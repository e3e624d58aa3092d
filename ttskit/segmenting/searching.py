"""Search for the words of each sound, where a sound is the speech between two pauses.

A *place* is a gap between two words of the script: place 0 is before the first. A sound either
takes the reader from one place to a later one, or is not in the script. In a pause the reader may
jump to any place, at a cost. Scores are log-likelihood ratios against "not in the script".
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ttskit.features.durations.units import units_of
from ttskit.features.durations.viterbi import SILENCE
from ttskit.segmenting.cutting import break_after, weigh_pause
from ttskit.segmenting.scripts import Script

STATES = 2  # of a letter. Three would need more time than the silent letters of French leave
GAP = 10.0  # the cost of silence between two words of one sound, which may be a stop's closure
SCALE = 0.15  # of the frames' log-likelihoods, since neighbouring frames say much the same
_PAUSED = np.array([0.07, 0.55, 0.93])  # how often a reader pauses, by `break_after`
_ASTRAY = np.array([5.0, 1.0, 0.0])  # the cost of leaving or joining the script there
_NEVER = -1e9

# From a sound's number, its places and the score of starting at each: the score of ending at each
# place, and the index of the place that it then starts at.
Step = Callable[[int, np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


def sound_out(word: str) -> list[str]:
    """Return the units of a word's letters."""
    return [unit for letter in word for unit in units_of(letter)] or [word]


class Chain:
    """A script as the states of a hidden Markov model, with one of silence at each place."""

    def __init__(self, script: Script, units: Sequence[str]) -> None:
        number = {unit: n for n, unit in enumerate(units)}
        spelt = {word: [number[u] for u in sound_out(word)] for word in set(script.spellings)}
        sizes = np.array([len(spelt[word]) for word in script.spellings])
        self.script, self.optional = script, script.optional
        self.units = np.array([unit for word in script.spellings for unit in spelt[word]])
        self.letters = np.append(0, sizes.cumsum())  # before each place
        self.required = np.append(0, (sizes * ~script.optional).cumsum())
        states = (1 + STATES * self.units[:, None] + np.arange(STATES)).ravel()
        self.states = np.insert(states, STATES * self.letters, SILENCE)
        self.gates = np.flatnonzero(self.states == SILENCE)  # each place's state
        ends = map(break_after, script.words[:-1])
        self.breaks = np.array([2, *(end or script.breaks(i) for i, end in enumerate(ends, 1)), 2])
        self.jump = 4 + np.log(len(self.breaks))
        paused = _PAUSED[self.breaks]
        # Readers seldom pause after "of" or "the", which the end of a longer word easily resembles.
        self.odds = np.log(paused / (1 - paused)) - 2 * (np.append(9, sizes) <= 3) * (
            self.breaks == 0
        )
        self.unpaused = np.log(1 - paused).cumsum()

    def near(self, ranges: np.ndarray) -> np.ndarray:
        """Return the places inside some (N, 2) ranges of letters, and one beyond each end."""
        firsts, stops = np.searchsorted(self.letters, ranges.T).clip(1, len(self.letters) - 1)
        return np.unique(np.concatenate(list(map(np.arange, firsts - 1, stops + 1))))

    def of(self, words: np.ndarray) -> np.ndarray:
        """Return the states of some words, each after its silence."""
        sizes = np.diff(self.gates[np.minimum([words, words + 1], len(self.gates) - 1)], axis=0)[0]
        sizes = sizes.clip(min=1)
        within = np.arange(sizes.sum()) - np.repeat(sizes.cumsum() - sizes, sizes)
        return self.states[np.repeat(self.gates[words], sizes) + within]


class Pass(NamedTuple):
    """The scores at one sound's places, in one direction."""

    before: np.ndarray
    read: np.ndarray  # after it, if it is in the script
    origins: np.ndarray  # the index of the place at which it then began
    after: np.ndarray


@dataclass
class Search:
    """The likeliest way through a script, for consecutive sounds."""

    chain: Chain
    seconds: np.ndarray  # (N,) of each sound
    pauses: np.ndarray  # (N + 1,) before each, and after the last
    rate: float  # letters a second
    windows: Sequence[np.ndarray]  # the places that each sound may use, in order

    def by_length(self) -> tuple[np.ndarray, float]:
        """Return each sound's (N, 2) places and their score, from lengths and punctuation alone.

        This is how Gale and Church pair a text's sentences with those of its translation.
        """
        chain = self.chain
        size = chain.required[-1] / len(chain.optional) or 1

        def step(k: int, places: np.ndarray, before: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            start = before + self._at_start(k, places)
            lengths = self._of_length(k, np.arange(2 * self.rate * self.seconds[k] + 30))
            read, origins = np.full(len(places), _NEVER), np.zeros(len(places), np.int32)
            usual = self.rate * self.seconds[k] / size
            for n in range(max(int(0.55 * usual), 1), min(int(1.5 * usual + 3), len(places))):
                scores = lengths.take(chain.required[n:] - chain.required[:-n], mode="clip")
                scores += start[:-n]
                np.copyto(origins[n:], n, where=scores > read[n:])
                np.maximum(read[n:], scores, out=read[n:])
            return read + self._at_end(k, places), places - origins

        return self._trace(list(self._walk(step, range(len(self.seconds)))))

    def by_sound(self, score: Callable[[int], np.ndarray]) -> np.ndarray:
        """Return each sound's (N, 2) places. `score` gives a sound's (frames, states) scores."""
        return self._trace(self._listen(score))[0]

    def with_margins(self, score: Callable[[int], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Return `by_sound`, and by how much each start and end beats every other choice."""
        forward, backward = self._listen(score), self._listen(score, -1)
        spans, required = self._trace(forward)[0], self.chain.required
        margins = np.zeros(spans.shape)
        for k, (places, ahead, back) in enumerate(zip(self.windows, forward, backward)):
            outside = (ahead.before + self._unscripted(k, places) + back.before).max()
            for side, scores in enumerate([back.read + ahead.before, ahead.read + back.before]):
                same = required[places] == required[spans[k, side]]
                margins[k, side] = scores[same].max() - scores[~same].max(initial=outside)
        return spans, margins

    def _listen(self, score: Callable[[int], np.ndarray], way: int = 1) -> list[Pass]:
        chain = self.chain

        def step(k: int, places: np.ndarray, before: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            states = np.append(chain.of(places[:-1]), SILENCE)
            skips = chain.optional[places[:-1]]
            read, origins = _sweep(
                score(k)[::way], states[::way], before[::way] / SCALE, skips[::way]
            )
            if way < 0:
                read, origins = read[::-1], len(places) - 1 - origins[::-1]
            i, j = (places[origins], places)[::way]
            most, least = (counts[j] - counts[i] for counts in (chain.letters, chain.required))
            likely = self._of_length(k, np.clip(self.rate * self.seconds[k], least, most))
            likely += (self._at_start(k, i) + self._at_end(k, j)) * (i < j)
            return SCALE * read + likely, origins

        return list(self._walk(step, range(len(self.seconds))[::way], way))[::way]

    def _walk(self, step: Step, order: range, way: int = 1) -> Iterator[Pass]:
        places, after = np.array([0, len(self.chain.optional)])[::way][:1], np.zeros(1)
        for k in order:
            astray = _ASTRAY[self.chain.breaks[places]]
            jumped = (after - astray).max() - self.chain.jump
            last, places = places, self.windows[k]
            if last is not places:
                at = np.searchsorted(last, places).clip(max=len(last) - 1)
                after = np.where(last[at] == places, after[at], _NEVER)
            before = np.maximum(after, jumped - _ASTRAY[self.chain.breaks[places]])
            read, origins = step(k, places, before)
            after = np.maximum(read, before + self._unscripted(k, places))
            yield Pass(before, read, origins, after)

    def _trace(self, passes: list[Pass]) -> tuple[np.ndarray, float]:
        """Walk back from the script's end. A sound that is not in it starts where it ends."""
        spans, place, totals = [], len(self.chain.optional), []
        for places, found in zip(self.windows[::-1], passes[::-1]):
            jump = self.chain.jump + _ASTRAY[self.chain.breaks[places]]
            scores = found.after - (jump + _ASTRAY[self.chain.breaks[place]]) * (places != place)
            end = scores.argmax()
            place = places[found.origins[end] if found.read[end] == found.after[end] else end]
            spans.append((place, places[end]))
            totals.append(scores[end])
        return np.array(spans[::-1]), totals[0]

    def _unscripted(self, k: int, places: np.ndarray) -> np.ndarray:
        """A breath or a click may come anywhere, but other words only between sentences."""
        return -1.5 - _ASTRAY[self.chain.breaks[places]] * min(self.seconds[k], 1)

    def _at_start(self, k: int, places: np.ndarray) -> np.ndarray:
        return self._at_pause(k, places) - self.chain.unpaused[places]

    def _at_end(self, k: int, places: np.ndarray) -> np.ndarray:
        return self._at_pause(k + 1, places) + self.chain.unpaused[places]

    def _at_pause(self, k: int, places: np.ndarray) -> np.ndarray:
        """Half a pause's score, for each sound beside it. Long pauses follow punctuation."""
        length = weigh_pause(min(self.pauses[k], 1), 0.35)
        return (
            self.chain.odds[places] + length * np.array([-1.5, 0, 1])[self.chain.breaks[places]]
        ) / 2

    def _of_length(self, k: int, letters: np.ndarray) -> np.ndarray:
        """Score the numbers of letters that a sound may hold, by Student's t distribution."""
        seconds, usual = self.seconds[k], self.seconds.mean()
        expected = self.rate * seconds
        spread = np.hypot(0.1 * expected, 3)
        by_chance = -seconds / usual - np.log(usual)
        errors = (letters - expected) / spread
        return np.log(0.38 * self.rate / spread) - 4 * np.log1p(errors**2 / 7) - by_chance


def _sweep(
    scores: np.ndarray, states: np.ndarray, before: np.ndarray, optional: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Run the Viterbi search from every place at once, and return what a `Step` does.

    Scores are rounded to whole numbers, so that the fraction can carry each path's origin.
    """
    gates = np.flatnonzero(states == SILENCE)
    firsts, lasts = gates[np.flatnonzero(np.diff(optional, prepend=0, append=0))].reshape(-1, 2).T
    enter = np.where(states == SILENCE, -4 * GAP, 0)
    skip = np.where(np.roll(states, 1) == SILENCE, 0, _NEVER)
    padded = np.full(len(states) + 2, _NEVER)
    best, one_back, two_back = padded[2:], padded[1:-1], padded[:-2]
    top = before.max()
    best[gates] = np.round(4 * (before - top)) + np.arange(len(gates)) / 2**16
    for row in np.round(4 * scores).astype(float):
        step = one_back + enter
        np.maximum(step, two_back + skip, out=step)
        np.maximum(step, best, out=step)
        if len(firsts):
            step[lasts] = np.maximum(step[lasts], best[firsts])
        np.add(step, row.take(states), out=best)
    whole, fraction = np.divmod(best[gates], 1)
    return whole / 4 + top, (fraction * 2**16).astype(int)


def locate(scores: np.ndarray, units: np.ndarray, expected: int, leeway: float) -> int:
    """Return the letter of a text at which some speech ends, roughly but quickly.

    The whole text is searched only if the speech does not end within `leeway` of `expected`.
    """
    speech = scores[scores[:, SILENCE] < 0, 1:]
    speech = speech[: len(speech) // 3 * 3].reshape(-1, 3, speech.shape[1] // STATES, STATES)
    rows = speech.max(axis=3).sum(axis=1)  # one state a letter, and one step in three frames
    for first, stop in (max(min(expected, len(units)) - 1500, 0), expected + 1500), (0, len(units)):
        letters = units[first:stop]
        best = np.zeros(len(letters) + 1, np.float32)
        for row in rows:
            np.add(np.maximum(best[1:], best[:-1]), row.take(letters), out=best[1:])
            best[0] += row.mean() / 2  # speech before the text's start
        ends = first + np.arange(1, len(best))
        end = ends[np.argmax(best[1:] - 5 * np.log1p(abs(ends - expected)))]  # a refrain's nearest
        if abs(end - expected) <= leeway:
            break
    return end
