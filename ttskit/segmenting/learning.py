"""Learn what a script's letters sound like, from the recordings themselves.

The model is the one that learns durations. Each sound is scored by a model that has not learnt
from that sound, so that a wrong guess cannot confirm itself.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from ttskit.features.durations import hmm
from ttskit.features.durations.viterbi import SILENCE
from ttskit.segmenting.guessing import rough_model
from ttskit.segmenting.searching import STATES, Chain, Search, force_states, locate

ROUNDS = 8
_FIXED = 2  # of them keep the first guess, since the model is still too poor to improve on it
_REACH = 150  # letters by which a sound may move in a round
_BATCH = 24  # sounds that are aligned at once


@dataclass
class Take:
    """N consecutive sounds of a recording, and what is believed of their words."""

    chain: Chain
    frames: list[np.ndarray]  # (T, 39) for each sound
    seconds: np.ndarray  # (N,)
    pauses: np.ndarray  # (N + 1,) before each sound, and after the last
    spans: np.ndarray  # (N, 2): the places at which each starts and ends
    states: dict[int, np.ndarray] = field(default_factory=dict)  # (T,), of the sounds learnt from
    misfit: float = 1  # what a frame of speech costs on average
    chance: float = 1  # what it costs if each sound's words are put in another order

    @property
    def unscripted(self) -> float:
        """The cost of a frame above which it is more likely not in the script."""
        return (self.misfit + self.chance) / 2

    @property
    def rate(self) -> float:
        """The reader's letters a second."""
        letters = np.diff(self.chain.required[self.spans])[:, 0]
        return letters.sum() / self.seconds[letters > 0].sum() if letters.any() else 13

    def words(self, k: int) -> np.ndarray:
        """Return the words of a sound that are not optional."""
        words = np.arange(*self.spans[k])
        return words[~self.chain.script.optional[words]]

    def guess(self, score: Callable[[int], np.ndarray], unscripted: float) -> None:
        """Find the words by a rough model, knowing neither their place nor the reader's rate."""
        chain, count = self.chain, len(self.seconds)
        reach = 25 * self.seconds.sum() + _REACH  # letters that even the quickest does not exceed
        end = len(chain.units)
        if end > reach:
            scores = np.concatenate(list(map(score, range(count))))
            end = np.max([locate(scores, chain.units, rate) for rate in (12, 18)], axis=0).argmax()
        windows = [chain.near(np.array([[end - reach, end + 3 * _REACH]]))] * count
        evidence = partial(_against, score, unscripted)
        self.spans = Search(chain, self.seconds, self.pauses, windows, evidence, 13, 0.3).spans()


class Path(NamedTuple):
    """Some words, aligned with the T frames of a sound."""

    states: np.ndarray  # (T,)
    costs: np.ndarray  # (T,): how much likelier the best of all states is, in nats
    speech: np.ndarray  # (T,) bool: that best state is not silence


class Learner:
    """The sums over all aligned frames, from which the model follows."""

    def __init__(self, units: tuple[str, ...]) -> None:
        self.units, self.count = units, 1 + STATES * (len(units) + 1)
        # One frame of zeros, in a state that no letter has, keeps the model defined without data.
        counts = np.arange(self.count) == self.count - 1
        self.sums: tuple[np.ndarray, ...] = counts, np.zeros((39, self.count)), np.eye(39)

    def begin(self, take: Take) -> None:
        """Make a first guess at a take's words, from loud vowels, hissing and the like."""
        score = rough_model(self.units, take.chain, take.frames, cepstra=2)
        take.guess(lambda k: score(take.frames[k]), 1.2)

    def train(self, takes: Sequence[Take]) -> Iterator[None]:
        """Learn from the takes' guessed spans. Yield after the flat start and after each round."""
        for take in takes:
            chains = {k: take.chain.of(take.words(k)) for k in range(len(take.spans))}
            flat = {k: hmm.flat_start(take.frames[k], c) for k, c in chains.items() if c.any()}
            self.learn(take, flat)
        yield
        for done in range(ROUNDS):
            for take in takes:
                if done >= _FIXED:
                    take.spans = self.search(take).spans()
                self.relearn(take)
            yield

    def score(self, take: Take, k: int) -> np.ndarray:
        """Return a sound's (T, states) scores, by the model of all the other sounds."""
        sums = self._add(take.frames[k], take.states[k], -1) if k in take.states else self.sums
        return hmm.estimate(self.units, *sums).score(take.frames[k])

    def search(self, take: Take, guide: np.ndarray | None = None) -> Search:
        """Return a search near a take's spans, and near a guide's (N, 2) ranges of letters."""
        ranges = take.chain.letters[take.spans]
        ranges = np.stack([ranges, ranges if guide is None else guide], axis=1) + [-_REACH, _REACH]
        near = (ranges[max(k - 1, 0) : k + 2].reshape(-1, 2) for k in range(len(ranges)))
        windows = list(map(take.chain.near, near))
        evidence = partial(_against, partial(self.score, take), take.unscripted)
        return Search(take.chain, take.seconds, take.pauses, windows, evidence, take.rate)

    def force(self, take: Take, texts: Sequence[tuple[int, np.ndarray]]) -> dict[int, Path]:
        """Align pairs of a sound and words. Return paths by pair, except where none is possible."""
        chains = [take.chain.of(words) for _, words in texts]
        sizes = [len(take.frames[k]) for k, _ in texts]
        order = [n for n in np.argsort(sizes) if 0 < np.count_nonzero(chains[n]) < sizes[n]]
        found = {}
        for batch in (order[n : n + _BATCH] for n in range(0, len(order), _BATCH)):
            scores = [self.score(take, texts[n][0]) for n in batch]
            paths = force_states(scores, [chains[n] for n in batch])
            for n, table, path in zip(batch, scores, paths):
                found[n] = Path(path, -table[np.arange(len(path)), path], table[:, SILENCE] < 0)
        return found

    def relearn(self, take: Take) -> None:
        """Align each sound with its words, measure how well they fit, and learn from that."""
        texts = [(k, take.words(k)) for k in range(len(take.spans))]
        paths = self.force(take, texts)
        others = [(k, np.roll(words, len(words) // 2)) for k, words in texts if len(words) > 1]
        if controls := self.force(take, others[:: len(others) // 40 + 1]):
            take.misfit, take.chance = _mean_cost(paths), _mean_cost(controls)
        self.learn(take, {k: path.states for k, path in paths.items()})

    def learn(self, take: Take, states: dict[int, np.ndarray]) -> None:
        """Replace what was learnt from a take by these states of its sounds' frames."""
        for sign, paths in (-1, take.states), (1, states):
            for k, path in paths.items():
                self.sums = self._add(take.frames[k], path, sign)
        take.states = states

    def _add(self, frames: np.ndarray, states: np.ndarray, sign: int) -> tuple[np.ndarray, ...]:
        members, columns = states[:, None] == np.arange(self.count), frames.T.astype(float)
        own = members.sum(axis=0), columns @ members, columns @ columns.T
        return tuple(total + sign * part for total, part in zip(self.sums, own))


def _against(score: Callable[[int], np.ndarray], unscripted: float, k: int) -> np.ndarray:
    """Return by how much a sound's scores beat those of speech that is not in the script."""
    scores = score(k)
    return scores + unscripted * (scores[:, [SILENCE]] < 0)


def _mean_cost(paths: dict[int, Path]) -> float:
    frames = sum(path.speech.sum() for path in paths.values())
    return (1 + sum(path.costs.sum() for path in paths.values())) / (1 + frames)
