"""Decide which aligned sounds keep their words, and between which of them a cut is sure."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from ttskit.features.durations import hmm
from ttskit.segmenting.cutting import NOT_IN_SCRIPT, Piece, gain_after, join
from ttskit.segmenting.learning import Learner, Path, Take
from ttskit.segmenting.searching import SCALE

_SURE = (8, 3, 3)  # nats by which a cut must win: in mid-phrase, after a phrase, after a sentence
_UNSPOKEN, _SPOKEN = -1.5, 7  # nats that some words gain. Between these, they are in doubt
_SLIP = 0.55  # the worst stretch's excess cost, in seconds of usual speech, that a sound may have
_MISREAD = "doubtful text", "a part of it does not sound like the text."
_UNCLEAR = "doubtful text", "it is not clear at which word it starts or ends."


def find_pieces(learner: Learner, take: Take) -> list[Piece]:
    """Return a recording's sounds as the smallest pieces whose words are sure, or with a fault."""
    script = take.chain.script
    take.spans, margins = learner.search(take).spans_and_margins()
    texts, unsure = _choose_words(learner, take)
    paths = learner.force(take, list(enumerate(texts)))
    unspoken = set(np.flatnonzero(script.optional).tolist()).difference(*(texts[k] for k in paths))

    pieces, joined = [Piece(k, k + 1) for k in range(len(texts))], set()
    for k, piece in enumerate(pieces):
        if k in paths:
            first, stop = texts[k][0], texts[k][-1] + 1
            piece.words = range(first, stop)
            while stop in unspoken:  # for the punctuation after it
                stop += 1
            piece.text = script.text(first, stop, unspoken.intersection(range(first, stop)))
            piece.fault = _MISREAD if k in unsure or _find_slip(take, paths[k]) > _SLIP else None
        elif take.seconds[k] > 0.2 or min(take.pauses[k : k + 2]) > 0.4:
            piece.fault = NOT_IN_SCRIPT
        else:  # a click, or the release of a word's last consonant: it goes with the nearer sound
            joined.add(k + 1 if take.pauses[k + 1] < take.pauses[k] else k)
    joined |= set(_check_edges(take, pieces, margins))
    starts = [k for k in range(len(pieces)) if k not in joined]
    return [join(pieces[a:b]) for a, b in pairwise([*starts, len(pieces)])]


def _choose_words(learner: Learner, take: Take) -> tuple[list[np.ndarray], set[int]]:
    """Return each sound's spoken words, and the sounds of which that is not sure.

    The sound is aligned with and without each optional line. So it is for a short sentence, since
    one that the reader skipped is easily squeezed in beside its neighbour.
    """
    chain, script = take.chain, take.chain.script
    texts, trials = [take.words(k) for k in range(len(take.spans))], []
    priors = []  # for each pair of trials: the chance that it is spoken, and the gain that says no
    alone = {i for k, words in enumerate(texts) if not len(words) for i in range(*take.spans[k])}
    for k, (words, (i, j)) in enumerate(zip(texts, take.spans)):
        # The search passes over optional words at no cost, so those at a cut may be on either side.
        while len(words) and i > 0 and script.optional[i - 1] and i - 1 not in alone:
            i -= 1
        while len(words) and j < len(script.words) and script.optional[j] and j not in alone:
            j += 1
        every = np.arange(i, j)
        for n in np.unique(script.line_of[every[script.optional[every]]]):
            trials += [(k, words), (k, np.union1d(words, every[script.line_of[every] == n]))]
            line = script.lines[n]  # a short word, such as "When: ", is easily said unnoticed
            short = line.chance > 0.1 and 0 < sum(map(str.isalpha, line.text)) < 9
            priors.append((line.chance, _UNSPOKEN * (4 if short else 1)))
        for part in np.split(words, np.flatnonzero(chain.breaks[words[1:]] == 2) + 1):
            if 0 < len(part) < len(words) and np.ptp(chain.required[[part[0], part[-1] + 1]]) < 20:
                trials += [(k, np.setdiff1d(words, part)), (k, words)]
                priors.append((0.9, _UNSPOKEN))
    paths, unsure = learner.force(take, trials), set()
    for n, (chance, least) in enumerate(priors):
        (k, words), without, path = trials[2 * n + 1], paths.get(2 * n), paths.get(2 * n + 1)
        if path:
            before = without.costs.sum() if without else take.unscripted * path.speech.sum()
            gain = SCALE * (before - path.costs.sum()) + np.log(chance / (1 - chance))
            if gain > least:
                texts[k] = np.union1d(texts[k], words)
            kept = np.isin(words, texts[k]).all()  # as a short sentence always is
            if kept and gain < (_SPOKEN if without else 0):
                unsure.add(k)
    return texts, unsure


def _find_slip(take: Take, path: Path) -> float:
    """Return the greatest excess cost of any stretch of a sound, in seconds of usual speech."""
    excess = np.append(0, (path.costs - take.unscripted)[path.speech].cumsum())
    return (excess - np.minimum.accumulate(excess)).max() * hmm.STEP / take.misfit


def _check_edges(take: Take, pieces: list[Piece], margins: np.ndarray) -> Iterator[int]:
    """Weigh each cut. Yield the sounds that must join the one before, or give them a fault."""
    chain, count = take.chain, len(pieces)
    for a, b in pairwise([-1, *(k for k in range(count) if pieces[k].words), count]):
        # For the sounds on both sides: the place at their edge, its margin and the pause there.
        edges = [(a, pieces[a].words.stop, margins[a, 1], take.pauses[a + 1])] if a >= 0 else []
        edges += [(b, pieces[b].words.start, margins[b, 0], take.pauses[b])] if b < count else []
        follows = len(edges) == 2 and np.ptp(chain.required[[edges[0][1], edges[1][1]]]) == 0
        weak = {k for k, i, margin, _ in edges if margin < _SURE[chain.breaks[i]]}
        if unscripted := any(piece.fault for piece in pieces[a + 1 : b]):
            # After so short a pause, the other sound may be the rest of a word.
            weak |= {k for k, _, _, pause in edges if pause < 0.3}
        if len(edges) == 2 and -15 < np.diff(chain.letters[[edges[0][1], edges[1][1]]]) < 0:
            weak, follows = {a, b}, False  # both claim the same word or two
        if follows and not unscripted:
            yield from range(a + 1, b + 1) if weak else ()
            for k in range(a + 1, b + 1):
                pieces[k].gain = gain_after(pieces[a].text, take.pauses[k])
            continue
        for k, i, _, _ in edges:
            if k in weak or not (follows or chain.breaks[i]):
                pieces[k].fault = _UNCLEAR
        if b < count:
            pieces[b].gain = 10  # the reader jumps in the script
