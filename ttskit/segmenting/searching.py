"""Search for the words of each sound, where a sound is the speech between two pauses.

A *place* is a gap between two words of the script: place 0 is before the first. A sound either
takes the reader from one place to a later one, or is not in the script. In a pause the reader may
jump to any place, at a cost. Scores are in nats, against the sound not being in the script.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ttskit.features.durations.units import units_of
from ttskit.features.durations.viterbi import SILENCE, best_paths
from ttskit.segmenting.cutting import break_after, weigh_pause
from ttskit.segmenting.scripts import Script

STATES = 2  # of a letter. Three would need more time than the silent letters of French leave
_GAP = 10.0  # the cost of silence between two words of one sound, which may be a stop's closure
SCALE = 0.15  # of the frames' log-likelihoods, since neighbouring frames say much the same
# These three are for a place with no punctuation, after a phrase, and after a sentence.
_PAUSED = np.array([0.07, 0.55, 0.93])  # how often a reader pauses there
_LONGER = np.array([-1.5, 0.0, 1.0])  # how much a long pause speaks for it
_ASTRAY = np.array([5.0, 1.0, 0.0])  # the cost of leaving or joining the script there
_NEVER = -1e9


def sound_out(word: str) -> list[str]:
    """Return the units of a word's letters."""
    return [unit for letter in word for unit in units_of(letter)] or [word]


class Chain:
    """A script as the states of a hidden Markov model, with one of silence at each place."""

    def __init__(self, script: Script, units: Sequence[str]) -> None:
        number = {unit: n for n, unit in enumerate(units)}
        spelt = {word: [number[unit] for unit in sound_out(word)] for word in set(script.spellings)}
        sizes = np.array([len(spelt[word]) for word in script.spellings])
        self.script = script
        self.units = np.array([unit for word in script.spellings for unit in spelt[word]])
        self.letters = np.append(0, sizes.cumsum())  # before each place
        self.required = np.append(0, (sizes * ~script.optional).cumsum())  # without optional ones
        ends = enumerate(map(break_after, script.words[:-1]), 1)
        self.breaks = np.array([2, *(end or script.breaks(i) for i, end in ends), 2])
        paused = _PAUSED[self.breaks]
        # Readers seldom pause after "of" or "the", which the end of a longer word may resemble.
        paused[1:][(sizes <= 3) & (self.breaks[1:] == 0)] /= 7
        self.odds, self.unpaused = np.log(paused / (1 - paused)), np.log(1 - paused).cumsum()
        self.astray, self.jump = _ASTRAY[self.breaks], 4 + np.log(len(self.breaks))

    def near(self, ranges: np.ndarray) -> np.ndarray:
        """Return the places inside some (N, 2) ranges of letters, and one beyond each end."""
        firsts, stops = np.searchsorted(self.letters, ranges.T).clip(1, len(self.letters) - 1)
        return np.unique(np.concatenate(list(map(np.arange, firsts - 1, stops + 1))))

    def of(self, words: np.ndarray) -> np.ndarray:
        """Return the states of some words, with silence before, between and after them."""
        sizes = self.letters[words + 1] - self.letters[words]
        gates = np.append(0, sizes.cumsum())
        units = self.units[
            np.repeat(self.letters[words] - gates[:-1], sizes) + np.arange(gates[-1])
        ]
        states = 1 + STATES * units[:, None] + np.arange(STATES)
        return np.insert(states.ravel(), STATES * gates, SILENCE)


def force_states(scores: Sequence[np.ndarray], chains: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return each frame's state, for pairs of `(T, states)` scores and a result of `Chain.of`."""
    costs = [np.append(_GAP * (chain[:-1] == SILENCE), 0) for chain in chains]
    paths = best_paths(scores, chains, costs) if chains else []
    return [chain[path] for chain, path in zip(chains, paths)]


class _Step(NamedTuple):
    """The best scores at the places of one sound's window."""

    before: np.ndarray
    read: np.ndarray  # after the sound, if it is in the script
    origins: np.ndarray  # the index of the place at which it then began
    after: np.ndarray


@dataclass
class Search:
    """The likeliest way through a script, for N consecutive sounds."""

    chain: Chain
    seconds: np.ndarray  # (N,) of each sound
    pauses: np.ndarray  # (N + 1,) before each, and after the last
    windows: Sequence[np.ndarray]  # the places that each may use, in order
    score: Callable[[int], np.ndarray]  # gives a sound's (frames, states) log-likelihood ratios
    rate: float  # letters a second
    slack: float = 0.1  # the share by which a sound's rate usually differs from that

    def spans(self) -> np.ndarray:
        """Return the (N, 2) places at which the sounds start and end: the same if unscripted."""
        return self._trace(list(self._walk(1)))

    def spans_and_margins(self) -> tuple[np.ndarray, np.ndarray]:
        """Also return by how much each start and end beats every other choice, as (N, 2)."""
        forward, backward = list(self._walk(1)), list(self._walk(-1))[::-1]
        spans, required = self._trace(forward), self.chain.required
        margins = np.zeros(spans.shape)
        for k, (places, ahead, back) in enumerate(zip(self.windows, forward, backward)):
            outside = (ahead.before + self._unscripted(k, places) + back.before).max()
            for side, scores in enumerate([back.read + ahead.before, ahead.read + back.before]):
                same = required[places] == required[spans[k, side]]
                margins[k, side] = scores[same].max() - scores[~same].max(initial=outside)
        return spans, margins

    def _walk(self, way: int) -> Iterator[_Step]:
        """Go through the sounds from the script's start, or with -1 backwards from its end."""
        chain = self.chain
        places, after = np.array([0 if way > 0 else len(chain.breaks) - 1]), np.zeros(1)
        for k in range(len(self.seconds))[::way]:
            jumped = (after - chain.astray[places]).max() - chain.jump
            last, places = places, self.windows[k]
            at = np.searchsorted(last, places).clip(max=len(last) - 1)
            before = np.where(last[at] == places, after[at], _NEVER)
            before = np.maximum(before, jumped - chain.astray[places])

            arrays = (
                self.score(k),
                chain.of(places[:-1]),
                chain.script.optional[places[:-1]],
                before,
            )
            read, origins = _sweep(*(array[::way] for array in arrays))
            if way < 0:
                read, origins = read[::-1], len(places) - 1 - origins[::-1]
            read += self._plausibility(k, *(places[origins], places)[::way])
            after = np.maximum(read, before + self._unscripted(k, places))
            yield _Step(before, read, origins, after)

    def _trace(self, steps: list[_Step]) -> np.ndarray:
        chain, spans, place = self.chain, [], len(self.chain.breaks) - 1
        for places, step in zip(self.windows[::-1], steps[::-1]):
            jump = chain.jump + chain.astray[places] + chain.astray[place]
            end = np.argmax(step.after - jump * (places != place))
            place = places[step.origins[end] if step.read[end] == step.after[end] else end]
            spans.append((place, places[end]))
        return np.array(spans[::-1])

    def _unscripted(self, k: int, places: np.ndarray) -> np.ndarray:
        """A breath or a click may come anywhere, but other words seldom do in mid-phrase."""
        return -1.5 - self.chain.astray[places] * min(self.seconds[k], 1)

    def _plausibility(self, k: int, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        """Score a sound for holding the words from each `i` to `j`, by length and punctuation."""
        chain, expected = self.chain, self.rate * self.seconds[k]
        least, most = (counts[j] - counts[i] for counts in (chain.required, chain.letters))
        spread, usual = np.hypot(self.slack * expected, 3), self.seconds.mean()
        errors = (np.clip(expected, least, most) - expected) / spread
        # Student's t for the length, against an exponential distribution for any other sound's.
        length = np.log(0.38 * self.rate * usual / spread) - 4 * np.log1p(errors**2 / 7)
        punctuation = chain.unpaused[j] - chain.unpaused[i]
        for places, pause in zip((i, j), self.pauses[k : k + 2]):  # half of each is the neighbour's
            longer = weigh_pause(min(pause, 1), 0.35) * _LONGER[chain.breaks[places]]
            punctuation += (chain.odds[places] + longer) / 2
        return length + self.seconds[k] / usual + punctuation * (i < j)


def _sweep(
    scores: np.ndarray, states: np.ndarray, optional: np.ndarray, before: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Run the Viterbi search through one sound, from all places at once.

    Return the best score of ending at each place, and where that path began. Scores are rounded to
    whole numbers of a small unit, so that the fraction can carry the origin at no cost.
    """
    unit, top, gates = SCALE / 4, before.max(), np.flatnonzero(states == SILENCE)
    firsts, lasts = gates[np.flatnonzero(np.diff(optional, prepend=0, append=0))].reshape(-1, 2).T
    enter = np.where(states == SILENCE, -4 * _GAP, 0)
    skip = np.where(np.roll(states, 1) == SILENCE, 0, _NEVER)
    padded = np.full(len(states) + 2, _NEVER)
    best, one_back, two_back = padded[2:], padded[1:-1], padded[:-2]
    best[gates] = np.round((before - top) / unit) + np.arange(len(gates)) / 2**16
    for row in np.round(4 * scores).astype(float):
        step = one_back + enter
        np.maximum(step, two_back + skip, out=step)
        np.maximum(step, best, out=step)
        if len(firsts):  # past the optional words
            step[lasts] = np.maximum(step[lasts], best[firsts])
        np.add(step, row.take(states), out=best)
    whole, fraction = np.divmod(best[gates], 1)
    return top + unit * whole, (fraction * 2**16).astype(int)


def locate(scores: np.ndarray, units: np.ndarray, rate: float) -> np.ndarray:
    """Return the probability that some speech ends at each of a text's letters, roughly.

    This is the forward algorithm with one state a letter and one step in 30 ms. It is quick enough
    for a whole book. `scores` is (frames, states), and `rate` is in letters a second.
    """
    speech = scores[scores[:, SILENCE] < 0, 1:]
    steps = speech[: len(speech) // 3 * 3].reshape(-1, 3, speech.shape[1] // STATES, STATES)
    rows = np.exp(steps.mean(axis=1).max(axis=2) / 2) + 1e-6
    rows /= rows.sum(axis=0) / max(len(rows), 1)  # so that no letter gains by fitting everything
    rows = 0.1 + rows / (rows @ np.bincount(units, minlength=rows.shape[1]))[:, None] * len(units)
    chances, move = np.ones(len(units) + 1, np.float32), float(min(0.035 * rate, 0.8))
    for row in rows.astype(np.float32):
        chances[1:] = ((1 - move) * chances[1:] + move * chances[:-1]) * row.take(units)
        chances *= 1 / chances.max()
        chances += 1e-30  # which lets it find its way again after a jump
    return chances[1:] / chances.sum()
