"""Find a script's words in its recordings, with no recogniser.

A model is learnt from a sample of all the recordings. Each recording is then searched, learnt
from, and searched again. A sound keeps its words only if no other choice comes close.
"""

from collections.abc import Sequence
from copy import copy
from functools import partial
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from ttskit import audio
from ttskit.audio.pauses import Sounds
from ttskit.features.durations import hmm
from ttskit.parallel import progress
from ttskit.segmenting.cutting import NOT_IN_SCRIPT, Piece, gain_after, join
from ttskit.segmenting.learning import ROUNDS, Learner, Path, Take
from ttskit.segmenting.scripts import Script
from ttskit.segmenting.searching import SCALE, Chain, Search, locate, sound_out

# Seconds of speech.
_LEAST = 30  # with less, the right text fits no better than another
_MINUTE = 55  # with its pauses. From here on, a text that does not fit is another recording's
_SAMPLE, _PART = 600, 150  # to learn from, in parts of about this length
_STRETCH = 15  # that is decoded at once, and looked up in the script
_RATES = np.geomspace(7, 23, 11)  # letters a second, from Arabic without vowels to quick French
_SURE = (8, 3, 3)  # the margin in nats that a cut needs, by the `break_after` the word before it
_SLIP = 0.55  # a stretch is doubtful if its excess cost is that of so many seconds of usual speech


class Reading(NamedTuple):
    """A recording and its text. Several may share one `Script`."""

    source: str
    sounds: Sounds
    script: Script


class Placement(NamedTuple):
    """Where a script's words are in a recording."""

    fits: bool | None  # False for another recording's text; None if there is too little to tell
    pieces: list[Piece]  # they cover all the sounds, and are unreliable unless it fits


def align(readings: Sequence[Reading]) -> list[Placement]:
    """Find the words of each recording, by a model that is learnt from all of them."""
    if sum((r.sounds.offsets - r.sounds.onsets).sum() for r in readings) < _LEAST:
        return [Placement(None, []) for _ in readings]
    learner, chains, sample = draw_sample(readings)
    takes = list(sample.values())
    with progress("Learning the letters", 1 + ROUNDS) as bar:
        for _ in learner.train(takes):
            bar.update()
    if not _fit(takes) and any(reading.script.timed for reading in readings):  # or out of step?
        for take in takes:
            take.spans = _guess_by_length(take)
        list(learner.train(takes))

    placements, learnt = [], _fit(takes)
    with progress("Finding the words", len(readings)) as bar:
        for number, (reading, chain) in enumerate(zip(readings, chains)):
            sounds, fits, pieces = reading.sounds, False, []
            enough = (sounds.ends - sounds.starts).sum() >= _MINUTE
            if len(sounds.onsets) and (learnt or not enough):
                parts = {first: take for (n, first), take in sample.items() if n == number}
                own = copy(learner)  # so that what one recording adds does not reach the next
                take = _read(reading, chain, range(len(sounds.onsets)))
                _follow(own, take, parts, takes)
                pieces, fits = _find_pieces(own, take, sounds), learnt and _fit([take])
            placements.append(Placement(fits if fits or enough else None, pieces))
            bar.update()
    return placements


def draw_sample(
    readings: Sequence[Reading],
) -> tuple[Learner, list[Chain], dict[tuple[int, int], Take]]:
    """Return a new learner, each reading's chain, and the takes to learn from, with a first guess.

    A take's key is its reading's number and its first sound.
    """
    scripts = dict.fromkeys(reading.script for reading in readings)
    words = {word for script in scripts for word in script.spellings}
    units = tuple(sorted({unit for word in words for unit in sound_out(word)}))
    made = {script: Chain(script, units) for script in scripts}
    chains = [made[reading.script] for reading in readings]

    lengths = [reading.sounds.offsets - reading.sounds.onsets for reading in readings]
    parts = [(n, run) for n, seconds in enumerate(lengths) for run in _divide(seconds, _PART)]
    count = min(np.ceil(len(parts) * _SAMPLE / max(sum(map(np.sum, lengths)), 1)), len(parts))
    sample = {}
    for n, run in (parts[int((k + 0.5) * len(parts) / count)] for k in range(int(count))):
        take = sample[n, run.start] = _read(readings[n], chains[n], run)
        timed = readings[n].script.timed
        take.spans = (
            _guess_by_time(readings[n], chains[n])[run] if timed else _guess_by_length(take)
        )
    return Learner(units), chains, sample


def _divide(seconds: np.ndarray, size: float) -> list[range]:
    """Divide sounds into runs that hold about `size` seconds each."""
    times = np.linspace(0, seconds.sum(), max(round(seconds.sum() / size), 1) + 1)
    edges = np.unique(np.searchsorted(seconds.cumsum() - seconds / 2, times))
    return [range(*pair) for pair in pairwise(edges)]


def _read(reading: Reading, chain: Chain, run: range) -> Take:
    """Decode some sounds. Their cepstra are normalised over each stretch, not each sound."""
    sounds, frames = reading.sounds, []
    seconds = (sounds.offsets - sounds.onsets)[run]
    starts = np.maximum(sounds.starts, sounds.onsets - 0.1)[run]
    ends = np.minimum(sounds.ends, sounds.offsets + 0.1)[run]
    # A stretch also ends at a long gap, which may hold hours of music.
    gaps = np.flatnonzero(starts[1:] - ends[:-1] > 30) + 1
    edges = np.union1d([part.stop for part in _divide(seconds, 2 * _STRETCH)], np.append(0, gaps))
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


def _guess_by_length(take: Take) -> np.ndarray:
    """Give words to the sounds by their lengths, at the speaking rate that explains them best."""
    everywhere = [np.arange(len(take.chain.letters))] * len(take.seconds)
    searches = (Search(take.chain, take.seconds, take.pauses, rate, everywhere) for rate in _RATES)
    return max((search.by_length() for search in searches), key=lambda guess: guess[1])[0]


def _guess_by_time(reading: Reading, chain: Chain) -> np.ndarray:
    """Spread each cue's words evenly over the speech within its times."""
    sounds, script = reading.sounds, reading.script
    passed = np.append(0, (sounds.offsets - sounds.onsets).cumsum())  # a clock that stops in pauses
    clock = np.stack([sounds.onsets, sounds.offsets], axis=1).ravel(), passed.repeat(2)[1:-1]
    times = []
    for span, words in groupby(
        range(len(script.words)), lambda i: script.lines[script.line_of[i]][1:3]
    ):
        sizes = np.diff(chain.required[np.append(i := list(words), i[-1] + 1)]) + 0.01
        start, end = np.interp(span, *clock)
        times.append(start + (end - start) * (sizes.cumsum() - sizes / 2) / sizes.sum())
    places = np.searchsorted(np.maximum.accumulate(np.concatenate(times)), passed.clip(min=1e-6))
    return np.stack([places[:-1], places[1:]], axis=1)


def _fit(takes: Sequence[Take]) -> bool:
    """Tell whether the words explain the speech far better than they would in another order.

    Learning makes even another recording's text fit a little, and the search then picks the parts
    that fit best. But it has to jump about, and to leave much of the speech out.
    """
    jumps = np.array([np.count_nonzero(t.spans[1:, 0] != t.spans[:-1, 1]) for t in takes])
    seconds = np.array([take.seconds[list(take.states)].sum() for take in takes]) - 3 * jumps
    gains = np.array([1 - take.misfit / take.chance for take in takes])
    whole = gains @ seconds.clip(min=0) > 0.25 * sum(take.seconds.sum() for take in takes)
    return bool(whole or seconds[gains > 0.4].sum() > _LEAST)


def _follow(learner: Learner, take: Take, parts: dict[int, Take], sample: list[Take]) -> None:
    """Find a whole recording's words, and learn its voice. `parts` of it were in the sample."""
    for first, part in parts.items():
        take.states |= {first + k: states for k, states in part.states.items()}
    take.misfit = take.chance = float(np.median([part.chance for part in sample]))
    rate = np.median([part.rate for part in parts.values() or sample])
    guide, end = np.zeros_like(take.spans), 0
    for run in _divide(take.seconds, _STRETCH):
        scores = np.concatenate([learner.score(take, k) for k in run])
        shares = rate * take.seconds[run]
        end = locate(scores, take.chain.units, end + int(shares.sum()), shares.sum() / 4)
        guide[run] = end - shares.sum() + np.stack([shares.cumsum() - shares, shares.cumsum()], 1)
    take.spans = np.searchsorted(take.chain.letters[:-1], guide)
    for first, part in parts.items():
        take.spans[first : first + len(part.spans)] = part.spans
    learner.improve(take, guide)


def _find_pieces(learner: Learner, take: Take, sounds: Sounds) -> list[Piece]:
    """Give each sound its text or a fault, and join those between which a cut is not sure."""
    chain, script = take.chain, take.chain.script
    take.spans, margins = take.search().with_margins(partial(learner.evidence, take))
    texts, unsure = _choose_optional(learner, take)
    paths = learner.force(take, list(enumerate(texts)))
    spoken = {word for k in paths for word in texts[k]}
    unspoken = set(np.flatnonzero(chain.optional).tolist()) - spoken

    pieces = [Piece(k, k + 1) for k in range(len(texts))]
    for k, piece in enumerate(pieces):
        if k in paths:
            piece.words = range(texts[k][0], stop := texts[k][-1] + 1)
            while stop in unspoken:  # for the punctuation after it
                stop += 1
            piece.text = script.text(
                texts[k][0], stop, unspoken.intersection(range(texts[k][0], stop))
            )
            if k in unsure or _find_slip(take, paths[k]) > _SLIP:
                piece.fault = "doubtful text", "a part of it does not sound like the text."
        elif take.seconds[k] > 0.2 or min(take.pauses[k : k + 2]) > 0.4:  # more than a click
            piece.fault = NOT_IN_SCRIPT

    joined = {
        k + 1 if take.pauses[k + 1] < take.pauses[k] else k
        for k, p in enumerate(pieces)
        if not p.text and not p.fault
    }
    for a, b in pairwise([None, *sorted(paths), None]):
        end = 0 if a is None else pieces[a].words.stop
        start = len(script.words) if b is None else pieces[b].words.start
        edges = [(k, side, i) for k, side, i in ((a, 1, end), (b, 0, start)) if k is not None]
        weak = [k for k, side, i in edges if margins[k, side] < _SURE[chain.breaks[i]]]
        follows = len(edges) == 2 and chain.required[end] == chain.required[start] and end <= start
        if follows and not any(piece.fault for piece in pieces[a + 1 : b]):
            joined.update(range(a + 1, b + 1) if weak else ())
            for piece in pieces[a + 1 : b + 1]:
                piece.gain = gain_after(pieces[a].text, sounds.pause_before(piece.first))
            continue
        for k in weak + [k for k, _, i in edges if not chain.breaks[i] and not follows]:
            pieces[k].fault = "doubtful text", "it is not clear at which word it starts or ends."
        if b is not None:
            pieces[b].gain = 10  # the reader jumps in the script
    starts = [k for k in range(len(pieces)) if k not in joined or k == 0]
    return [join(pieces[a:b]) for a, b in pairwise([*starts, len(pieces)])]


def _choose_optional(learner: Learner, take: Take) -> tuple[list[np.ndarray], set[int]]:
    """Return each sound's spoken words, and the sounds of which that is not sure.

    Each optional line is aligned once with and once without it.
    """
    script, texts = take.chain.script, [take.words(k) for k in range(len(take.spans))]
    trials, chances = [], []
    for k, words in enumerate(np.arange(*span) for span in take.spans):
        for n in np.unique(script.line_of[words[script.optional[words]]]):
            trials += [(k, texts[k]), (k, np.union1d(texts[k], words[script.line_of[words] == n]))]
            chances.append(script.lines[n].chance)
    paths, unsure = learner.force(take, trials), set()
    for n, chance in enumerate(chances):
        (k, words), without, path = trials[2 * n + 1], paths.get(2 * n), paths.get(2 * n + 1)
        if path:
            before = without.costs.sum() if without else take.unscripted * path.speech.sum()
            gain = SCALE * (before - path.costs.sum()) + np.log(chance / (1 - chance))
            texts[k] = np.union1d(texts[k], words) if gain > 0 else texts[k]
            unsure.update([k] if abs(gain) < 3 else [])
    return texts, unsure


def _find_slip(take: Take, path: Path) -> float:
    """Return the greatest excess cost of any stretch of a sound, in seconds of usual speech."""
    excess = np.append(0, (path.costs - take.unscripted)[path.speech].cumsum())
    return (excess - np.minimum.accumulate(excess)).max() * hmm.STEP / take.misfit
