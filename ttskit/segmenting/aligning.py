"""Find a script's words in its recordings, with no recogniser.

A model is learnt from a sample of all the recordings. Each recording is then searched, learnt
from, and searched again.
"""

from collections.abc import Iterable, Sequence
from copy import copy
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ttskit import audio
from ttskit.audio.pauses import Sounds
from ttskit.features.durations import hmm
from ttskit.parallel import progress
from ttskit.segmenting.cutting import Piece
from ttskit.segmenting.doubting import find_pieces
from ttskit.segmenting.learning import ROUNDS, Learner, Take
from ttskit.segmenting.scripts import Script
from ttskit.segmenting.searching import Chain, locate, sound_out

# Seconds of speech, without the pauses.
_LEAST = 30  # with less, the right text fits no better than another
_SAMPLE, _PART = 450, 110  # to learn from, in parts of about this length
_STRETCH = 15  # that is looked up in the script at once
_MINUTE = 55  # with pauses. From here on, a text that does not fit is another recording's


class Reading(NamedTuple):
    """A recording that has speech, and its text. Several may share one `Script`."""

    source: str
    sounds: Sounds
    script: Script


class Placement(NamedTuple):
    """Where a script's words are in a recording."""

    fits: bool | None  # False for another recording's text; None if there is too little to tell
    pieces: list[Piece]  # if it fits, they cover all the sounds; otherwise they are unreliable


def align(readings: Sequence[Reading]) -> list[Placement]:
    """Find the words of each recording, by a model that is learnt from all of them."""
    if sum((each.sounds.offsets - each.sounds.onsets).sum() for each in readings) < _LEAST:
        return [Placement(None, []) for _ in readings]
    scripts = dict.fromkeys(reading.script for reading in readings)
    learner = Learner(_list_units(scripts))
    chains = {script: Chain(script, learner.units) for script in scripts}
    sample = {
        (n, run.start): _read(readings[n], chains[readings[n].script], run)
        for n, run in _draw_sample(readings)
    }
    takes = list(sample.values())
    _learn(learner, takes)

    placements, learnt = [], _fit(takes)
    with progress("Finding the words", len(readings)) as bar:
        for number, reading in enumerate(readings):
            sounds, fits, pieces = reading.sounds, False, []
            enough = (sounds.ends - sounds.starts).sum() >= _MINUTE
            if learnt or not enough:
                parts = {first: take for (n, first), take in sample.items() if n == number}
                own = copy(learner)  # so that what one recording adds does not reach the next
                take = _read(reading, chains[reading.script], range(len(sounds.onsets)))
                _follow(own, take, parts, takes)
                pieces, fits = find_pieces(own, take), learnt and _fit([take])
            placements.append(Placement(fits if fits or enough else None, pieces))
            bar.update()
    return placements


def _list_units(scripts: Iterable[Script]) -> tuple[str, ...]:
    words = {word for script in scripts for word in script.spellings}
    return tuple(sorted({unit for word in words for unit in sound_out(word)}))


def _draw_sample(readings: Sequence[Reading]) -> list[tuple[int, range]]:
    """Return the parts to learn from, evenly spread: each a reading's number and its sounds."""
    lengths = [reading.sounds.offsets - reading.sounds.onsets for reading in readings]
    parts = [(n, run) for n, seconds in enumerate(lengths) for run in _divide(seconds, _PART)]
    count = int(np.ceil(len(parts) * min(_SAMPLE / sum(map(np.sum, lengths)), 1)))
    return [parts[int((k + 0.5) * len(parts) / count)] for k in range(count)]


def _divide(seconds: np.ndarray, size: float) -> list[range]:
    """Divide sounds into runs that hold about `size` seconds each."""
    times = np.linspace(0, seconds.sum(), max(round(seconds.sum() / size), 1) + 1)
    edges = np.unique(np.searchsorted(seconds.cumsum() - seconds / 2, times))
    return [range(*pair) for pair in pairwise(edges)]


def _read(reading: Reading, chain: Chain, run: range) -> Take:
    """Decode some sounds. Their cepstra are normalised over half a minute, not one by one."""
    sounds, frames = reading.sounds, []
    seconds = (sounds.offsets - sounds.onsets)[run]
    starts = np.maximum(sounds.starts, sounds.onsets - 0.1)[run]
    ends = np.minimum(sounds.ends, sounds.offsets + 0.1)[run]
    gaps = np.flatnonzero(starts[1:] - ends[:-1] > 30) + 1  # which may hold an hour of music
    edges = np.union1d([part.stop for part in _divide(seconds, 30)], np.append(0, gaps))
    times = [(max(starts[a] - 0.1, 0), ends[b - 1] + 0.1) for a, b in pairwise(edges)]
    clips = audio.decode_segments(reading.source, times, jump=True)
    for (a, b), (start, _), clip in zip(pairwise(edges), times, clips):
        if isinstance(clip, audio.AudioError):
            raise clip
        cepstra = hmm.cepstra(clip.mono(), clip.rate)
        spans = np.round((np.stack([starts[a:b], ends[a:b]], axis=1) - start) / hmm.STEP)
        frames += [cepstra[first:stop] for first, stop in spans.astype(int)]
    pauses = np.array([sounds.pause_before(k) for k in range(run.start, run.stop + 1)])
    return Take(chain, frames, seconds, pauses, np.zeros((len(run), 2), int))


def _learn(learner: Learner, takes: Sequence[Take]) -> None:
    """Learn from a sample. Parts that got lost then start again, by what the others have taught."""
    with progress("Learning the letters", len(takes) + 1 + ROUNDS) as bar:
        for take in takes:
            learner.begin(take)
            bar.update()
        for _ in learner.train(takes):
            bar.update()
    lost = [take for take in takes if not _fit([take])]
    if 0 < len(lost) < len(takes):
        for take in lost:
            learner.learn(take, {})
        for take in lost:
            take.guess(partial(learner.score, take), np.median([take.chance for take in takes]))
        list(learner.train(takes))


def _fit(takes: Sequence[Take]) -> bool:
    """Tell whether the words explain the speech far better than they would in another order.

    Learning makes even another recording's text fit a little, since the search picks the parts
    that fit best. But it has to jump about, and to leave much of the speech out.
    """
    jumps = np.array([np.count_nonzero(take.spans[1:, 0] != take.spans[:-1, 1]) for take in takes])
    seconds = np.array([take.seconds[list(take.states)].sum() for take in takes]) - 3 * jumps
    gains = np.array([1 - take.misfit / take.chance for take in takes])
    whole = gains @ seconds.clip(min=0) > 0.2 * sum(take.seconds.sum() for take in takes)
    return bool(whole or seconds[gains > 0.4].sum() > _LEAST)  # or it covers a part, and well


def _follow(learner: Learner, take: Take, parts: dict[int, Take], sample: list[Take]) -> None:
    """Find a whole recording's words, and learn its voice. `parts` of it are in the sample."""
    for first, part in parts.items():  # the very frames that were learnt, to take them out again
        take.frames[first : first + len(part.frames)] = part.frames
        take.states |= {first + k: states for k, states in part.states.items()}
    # A new voice fits less well until it is learnt, so little counts as unscripted at first.
    take.misfit = take.chance = float(np.median([part.chance for part in sample]))
    rate = float(np.median([part.rate for part in parts.values() or sample]))
    guide, units, end = np.zeros_like(take.spans), take.chain.units, 0
    for run in _divide(take.seconds, _STRETCH):
        scores = np.concatenate([learner.score(take, k) for k in run])
        shares = rate * take.seconds[run]
        expected = min(end + int(shares.sum()), len(units))
        # The whole script is searched only if the reader is not where expected.
        for first, stop in (max(expected - 1500, 0), expected + 1500), (0, len(units)):
            chances = locate(scores, units[first:stop], rate)
            distances = abs(first + np.arange(len(chances)) - expected)
            end = first + int(np.argmax(chances / (10.0 + distances) ** 2))  # a refrain's nearest
            if abs(end - expected) < shares.sum() / 4:
                break
        guide[run] = end - shares.sum() + np.stack([shares.cumsum() - shares, shares.cumsum()], 1)
    take.spans = np.searchsorted(take.chain.letters[:-1], guide)
    for first, part in parts.items():
        take.spans[first : first + len(part.spans)] = part.spans
    take.spans = learner.search(take, guide).spans()
    learner.relearn(take)
