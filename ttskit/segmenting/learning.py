"""Learn what a script's letters sound like, from the recordings themselves.

The model is the one that learns durations. Each sound is scored by a model that has not learnt
from that sound, so that a wrong guess cannot confirm itself.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from ttskit.features.durations import hmm
from ttskit.features.durations.viterbi import SILENCE, best_paths
from ttskit.segmenting.searching import GAP, STATES, Chain, Search

ROUNDS = 10
_FIXED = 3  # of them keep the first guess, since the model is still too poor to improve on it
_REACH = 150  # letters by which a sound may move in a round
_BATCH = 24  # sounds that are aligned at once


@dataclass
class Take:
    """Consecutive sounds of a recording, and what is believed of their words."""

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

    def search(self, guide: np.ndarray | None = None) -> Search:
        """Return a search near the present spans, and near a guide's (N, 2) ranges of letters."""
        ranges = self.chain.letters[self.spans]
        ranges = np.stack([ranges, ranges if guide is None else guide], axis=1) + [-_REACH, _REACH]
        near = (ranges[max(k - 1, 0) : k + 2].reshape(-1, 2) for k in range(len(ranges)))
        windows = list(map(self.chain.near, near))
        return Search(self.chain, self.seconds, self.pauses, self.rate, windows)

    def words(self, k: int) -> np.ndarray:
        """Return the words of a sound that are not optional."""
        words = np.arange(*self.spans[k])
        return words[~self.chain.optional[words]]


class Path(NamedTuple):
    """Some words, aligned with the T frames of a sound."""

    states: np.ndarray  # (T,)
    costs: np.ndarray  # (T,): how much likelier the best state of all is, in nats
    speech: np.ndarray  # (T,) bool: that state is not silence


class Learner:
    """The sums over all aligned frames, from which the model follows."""

    def __init__(self, units: tuple[str, ...]) -> None:
        self.units, self.count = units, 1 + STATES * (len(units) + 1)
        # One frame of zeros in a state that no letter has keeps the model defined without data.
        self.sums = np.eye(self.count)[-1], np.zeros((39, self.count)), np.eye(39)

    def learn(self, take: Take, states: dict[int, np.ndarray]) -> None:
        """Replace what was learnt from a take by these states of its sounds' frames."""
        for sign, paths in (-1, take.states), (1, states):
            for k, path in paths.items():
                self.sums = self._add(take.frames[k], path, sign)
        take.states = states

    def score(self, take: Take, k: int) -> np.ndarray:
        """Return a sound's (T, states) scores, by the model of all the other sounds."""
        sums = self._add(take.frames[k], take.states[k], -1) if k in take.states else self.sums
        return hmm.estimate(self.units, *sums).score(take.frames[k])

    def evidence(self, take: Take, k: int) -> np.ndarray:
        """Return by how much `score` beats that of speech that is not in the script."""
        scores = self.score(take, k)
        return scores + take.unscripted * (scores[:, [SILENCE]] < 0)

    def force(self, take: Take, texts: Sequence[tuple[int, np.ndarray]]) -> dict[int, Path]:
        """Align pairs of a sound and words. Return the paths by the pairs' places, if any fit."""
        chains = [np.append(take.chain.of(words), SILENCE) for _, words in texts]
        sizes = [len(take.frames[k]) for k, _ in texts]
        order = [n for n in np.argsort(sizes) if 0 < np.count_nonzero(chains[n]) < sizes[n]]
        found = {}
        for batch in (order[n : n + _BATCH] for n in range(0, len(order), _BATCH)):
            scores = [self.score(take, texts[n][0]) for n in batch]
            costs = [np.append(GAP * (chains[n][:-1] == SILENCE), 0) for n in batch]
            paths = best_paths(scores, [chains[n] for n in batch], costs)
            for n, table, path in zip(batch, scores, paths):
                states = chains[n][path]
                found[n] = Path(states, -table[np.arange(len(path)), states], table[:, SILENCE] < 0)
        return found

    def relearn(self, take: Take) -> None:
        """Align each sound with its words, measure how well they fit, and learn from that."""
        texts = [(k, take.words(k)) for k in range(len(take.spans))]
        paths = self.force(take, texts)
        others = [(k, np.roll(words, len(words) // 2)) for k, words in texts if len(words) > 1]
        if controls := self.force(take, others[:: len(others) // 40 + 1]):
            take.misfit, take.chance = _mean_cost(paths), _mean_cost(controls)
        self.learn(take, {k: path.states for k, path in paths.items()})

    def improve(self, take: Take, guide: np.ndarray | None = None) -> None:
        """Find each sound's words again, and learn from them."""
        take.spans = take.search(guide).by_sound(partial(self.evidence, take))
        self.relearn(take)

    def train(self, takes: Sequence[Take]) -> Iterator[None]:
        """Learn from a first guess at the takes' spans. Yield after that and after each round."""
        for take in takes:
            chains = {k: take.chain.of(take.words(k)) for k in range(len(take.spans))}
            self.learn(
                take, {k: hmm.flat_start(take.frames[k], c) for k, c in chains.items() if len(c)}
            )
        yield
        for done in range(ROUNDS):
            for take in takes:
                (self.relearn if done < _FIXED else self.improve)(take)
            yield

    def _add(self, frames: np.ndarray, states: np.ndarray, sign: int) -> tuple[np.ndarray, ...]:
        members, columns = states[:, None] == np.arange(self.count), frames.T.astype(float)
        own = members.sum(axis=0), columns @ members, columns @ columns.T
        return tuple(total + sign * part for total, part in zip(self.sums, own))


def _mean_cost(paths: dict[int, Path]) -> float:
    frames = sum(path.speech.sum() for path in paths.values())
    return (1 + sum(path.costs.sum() for path in paths.values())) / (1 + frames)
