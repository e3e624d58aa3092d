"""Forced alignment with a hidden Markov model that is learnt from the corpus itself.

Each unit of sound is a chain of three states, and each state a Gaussian over cepstra. All states
share one covariance, so that a rare sound cannot learn to fit just anything. Training is Viterbi
re-estimation from a flat start, which needs no labels but the text.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ttskit.audio import Clip
from ttskit.audio.clips import Span, map_clips
from ttskit.errors import DataError
from ttskit.features.durations.units import PAUSE, Link, spell, units_of
from ttskit.features.durations.viterbi import SILENCE, best_paths
from ttskit.features.mel import MelConfig, log_mel
from ttskit.parallel import progress

Pairs = Sequence[tuple[Sequence[str], Span]]  # each clip's symbols, without blanks, and its audio

VERSION = 1  # raise it when a saved model would align otherwise, so that stores are redone
MAX_SECONDS = 120  # the search needs memory for the square of a clip's length
ROUNDS = 12
_SAMPLE_UNITS = 12_000  # learn from about this many: 12 minutes of English
_SAMPLE_CLIPS = 500  # or from this many clips, if their texts are short
_STATES = 3  # of a unit; each lasts at least a frame
_PRIOR = 5  # frames of average speech that every state starts from; an unseen unit has no more
_WORST = 60  # nats that a frame can cost, so that a click or a cough cannot bend the path
_BATCH_FRAMES = 10_000  # searched at once: enough to hide Python's cost, and still in the cache
STEP = 0.01  # seconds between frames
_MEL = MelConfig(
    sample_rate=16_000, n_fft=400, hop_length=160, n_mels=32, fmin=50, fmax=7600,
    epsilon=0, floor=1e-9,
)  # fmt: skip
_DCT = np.cos(np.pi / 32 * np.outer(np.arange(32) + 0.5, np.arange(13))).astype(np.float32)


class Example(NamedTuple):
    """A clip that is ready for the search. `make_example` gives one."""

    frames: np.ndarray  # float32 (frames, 39)
    links: list[Link]
    symbols: int  # how many there are
    seconds: float


class Alignment(NamedTuple):
    """Where a clip's symbols lie, and how well they fit."""

    ends: np.ndarray  # (symbols,): the second at which each ends
    misfit: float  # mean log-likelihood by which a speech frame's best state beats its aligned one


def make_example(symbols: Sequence[str], wave: Any, sample_rate: int) -> Example:
    """Analyse a mono wave and its symbols (without blanks), or say why they cannot be aligned."""
    seconds, links = len(wave) / sample_rate, spell(symbols)
    if seconds > MAX_SECONDS:
        raise DataError(
            f"The clip lasts {seconds:.0f} s, and at most {MAX_SECONDS} s can be aligned. "
            "Cut it into sentences with tk.segment."
        )
    sounds = sum(link.unit != PAUSE for link in links)
    if seconds < (needed := (_STATES * sounds + 1) * STEP):
        raise DataError(
            f"The clip has too few frames for its text: it lasts {seconds:.2f} s, and its "
            f"{sounds} sounds need at least {needed:.2f} s. Correct the text, or remove the row."
        )
    return Example(cepstra(wave, sample_rate), links, len(symbols), seconds)


def cepstra(wave: Any, sample_rate: int) -> np.ndarray:
    """Return 13 cepstra with their first and second differences, as float32 (frames, 39)."""
    mel = log_mel(wave, sample_rate, mel=_MEL)
    # A floor 70 dB under the peak makes digital silence and a quiet room alike.
    parts = [np.log(np.exp(mel - mel.max()) + np.float32(3e-4)) @ _DCT]
    # The mean of the louder frames holds the voice and the microphone, however long the pauses.
    level = parts[0][:, 0]
    parts[0] -= parts[0][level >= (level.min() + level.max()) / 2].mean(axis=0)
    for _ in range(2):
        parts.append(np.gradient(parts[-1], axis=0))
    return np.hstack(parts)


@dataclass(frozen=True, eq=False)
class Aligner:
    """A learnt model. State 0 is silence, and the last ones stand for any unit not in `units`."""

    units: tuple[str, ...]
    # A shared covariance makes log-likelihoods linear, up to a term that is equal for all states.
    weights: np.ndarray  # float32 (39, states)
    biases: np.ndarray  # float32 (states,)

    def score(self, frames: np.ndarray) -> np.ndarray:
        """Return each state's log-likelihood less that of the best, as (frames, states)."""
        scores = frames @ self.weights + self.biases
        return np.maximum(scores - scores.max(axis=1, keepdims=True), -_WORST)

    def align(self, symbols: Sequence[str], wave: Any, sample_rate: int) -> Alignment:
        """Align a mono wave with its symbols, without blanks. `align_all` is faster for many."""
        return self.align_all([make_example(symbols, wave, sample_rate)])[0]

    def align_all(self, examples: Sequence[Example]) -> list[Alignment]:
        """Align many clips. Each gets the result that it would get alone."""
        found = {}
        for i, _, links, misfit in _search(self, examples):
            example = examples[i]
            ends = np.cumsum(np.bincount(links, minlength=len(example.links))) * STEP
            ends[ends == ends[-1]] = example.seconds
            # A symbol ends with its last unit, and a character's bytes share its time evenly.
            known = {0: 0.0}
            for link, start, end in zip(example.links, [0.0, *ends], ends):
                known.setdefault(link.owner.start, start)
                known[link.owner.stop] = end
            times = np.interp(np.arange(example.symbols) + 1, list(known), list(known.values()))
            found[i] = Alignment(times, misfit)
        return [found[i] for i in range(len(examples))]

    def to_bytes(self) -> bytes:
        """Return the model as JSON, from which `from_bytes` rebuilds it exactly."""
        numbers = {"weights": self.weights.tolist(), "biases": self.biases.tolist()}
        return json.dumps({"version": VERSION, "units": self.units, **numbers}).encode()

    @staticmethod
    def from_bytes(data: bytes) -> "Aligner":
        """Return the model that `to_bytes` saved."""
        try:
            saved = json.loads(data)
            if saved["version"] != VERSION:
                raise ValueError(f"it is of version {saved['version']}, not {VERSION}")
            states = _count_states(saved["units"])
            weights = np.array(saved["weights"], np.float32).reshape(3 * _DCT.shape[1], states)
            biases = np.array(saved["biases"], np.float32).reshape(states)
            return Aligner(tuple(saved["units"]), weights, biases)
        except (KeyError, TypeError, ValueError) as error:
            raise DataError(f"The saved aligner is unusable ({error}). Learn it again.") from error


def _count_states(units: Sequence[str]) -> int:
    return 1 + _STATES * (len(units) + 1)


def _chain(example: Example, units: Sequence[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the states that a clip passes in order, each one's cost, and each one's link."""
    index = {unit: 1 + _STATES * i for i, unit in enumerate(units)} | {PAUSE: SILENCE}
    firsts = np.array([index.get(link.unit, 1 + _STATES * len(units)) for link in example.links])
    links = np.repeat(np.arange(len(firsts)), np.where(firsts == SILENCE, 1, _STATES))
    within = np.arange(len(links)) - np.searchsorted(links, links)
    return firsts[links] + within, np.array([link.cost for link in example.links])[links], links


def _search(
    model: Aligner, examples: Sequence[Example]
) -> Iterator[tuple[int, np.ndarray, np.ndarray, float]]:
    """Yield each example's index, its state and its link at each frame, and its misfit."""
    waiting = sorted(range(len(examples)), key=lambda i: -len(examples[i].frames))
    while waiting:
        size = _BATCH_FRAMES // len(examples[waiting[0]].frames) + 1
        batch, waiting = waiting[:size], waiting[size:]
        chains, costs, links = zip(*(_chain(examples[i], model.units) for i in batch))
        scores = [model.score(examples[i].frames) for i in batch]
        for k, path in enumerate(best_paths(scores, chains, costs)):
            states = chains[k][path]
            speech = np.flatnonzero(states != SILENCE)
            yield batch[k], states, links[k][path], -float(scores[k][speech, states[speech]].mean())


def flat_start(frames: np.ndarray, chain: np.ndarray) -> np.ndarray:
    """Return a state for each frame: silence where it is quiet, and the chain evenly elsewhere."""
    chain = chain[chain != SILENCE]
    # Smoothing over 150 ms keeps a stop's closure from counting as a pause.
    level = np.convolve(np.pad(frames[:, 0], 7, "edge"), np.ones(15), "valid")
    low, high = np.percentile(level, [5, 90])
    loud = np.flatnonzero(level >= low + (high - low) / 4)
    states = np.full(len(level), SILENCE)
    states[loud] = chain[np.arange(len(loud)) * len(chain) // len(loud)]
    return states


def estimate(
    units: tuple[str, ...], frames: np.ndarray, sums: np.ndarray, scatter: np.ndarray
) -> Aligner:
    """Return the model of some aligned frames.

    `frames` counts those of each state, `sums` is their (39, states) sums, and `scatter` is the
    (39, 39) sum of every frame's outer product with itself.
    """
    speech = sums[:, 1:].sum(axis=1, keepdims=True) / frames[1:].sum()
    means = (sums + _PRIOR * speech) / (frames + _PRIOR)
    covariance = (scatter - sums / np.maximum(frames, 1) @ sums.T) / frames.sum()
    # Shrinking halfway to the diagonal suits a small sample, and keeps it invertible.
    covariance = (covariance + np.diag(covariance.diagonal() + 1e-3)) / 2
    weights = np.linalg.solve(covariance, means)
    biases = -0.5 * (weights * means).sum(axis=0)
    return Aligner(units, weights.astype(np.float32), biases.astype(np.float32))


def learn_rounds(examples: Sequence[Example]) -> Iterator[Aligner]:
    """Yield the model after each round of training; the first is fitted to the flat start."""
    units = tuple(sorted({link.unit for example in examples for link in example.links} - {PAUSE}))
    count = _count_states(units)
    features = np.concatenate([example.frames for example in examples]).T.astype(float, order="C")
    scatter = features @ features.T
    paths = [flat_start(example.frames, _chain(example, units)[0]) for example in examples]
    for left in reversed(range(ROUNDS)):
        states = np.concatenate(paths)
        sums = np.stack([np.bincount(states, row, count) for row in features])
        yield (model := estimate(units, np.bincount(states, minlength=count), sums, scatter))
        if left:
            for i, path, _, _ in _search(model, examples):
                paths[i] = path


def draw_sample(pairs: Pairs, workers: int | None = None) -> list[Example]:
    """Return a bounded, seeded sample of `(symbols, span)` pairs, passing over bad clips."""
    order = iter(np.random.default_rng(0).permutation(len(pairs)).tolist())
    examples: list[Example] = []
    problem, tried = "There are no clips.", 0
    enough = None  # half of the first draw: if more than that is bad, draw again
    while tried < len(pairs) and (enough is None or len(examples) < enough):
        drawn, units = {}, 0
        for i in order:
            drawn[i] = pairs[i]
            units += sum(len(units_of(symbol)) for symbol in drawn[i][0])
            if units >= _SAMPLE_UNITS or len(drawn) == _SAMPLE_CLIPS:
                break
        tried, enough = tried + len(drawn), enough or len(drawn) / 2
        for result in _read_examples([drawn[i] for i in sorted(drawn)], workers):
            if isinstance(result, DataError):
                problem = f"One of them: {result}"
            else:
                examples.append(result)
    if not examples:
        raise DataError(f"No clip can be used to learn durations. {problem}")
    return examples


def _read_examples(pairs: Pairs, workers: int | None) -> list[Example | DataError]:
    def read(i: int, clip: Clip) -> Example:
        return make_example(pairs[i][0], clip.mono(), clip.rate)

    found = dict(map_clips(read, [span for _, span in pairs], workers))
    return [found[i] for i in sorted(found)]


def learn(pairs: Pairs, workers: int | None = None) -> Aligner:
    """Learn a model from a corpus's `(symbols, span)` pairs, decoding on `workers` threads.

    The same pairs in the same order give the same model.

    >>> import ttskit as tk
    >>> corpus = tk.demo_corpus()[:8]
    >>> model = learn([(row["text"], (row["audio"], None, None)) for row in corpus])
    >>> ends, misfit = model.align(corpus[0]["text"], *corpus.load_audio(0))
    >>> len(ends) == len(corpus[0]["text"])
    True
    """
    with progress("Learning durations", ROUNDS) as bar:
        for model in learn_rounds(draw_sample(pairs, workers)):  # noqa: B007 (the last one counts)
            bar.update()
    return model
