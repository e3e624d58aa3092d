"""Check cues that are too few to learn from, by what letters sound like in most languages."""

from functools import partial
from itertools import pairwise

import numpy as np

from ttskit.features.durations.viterbi import SILENCE, best_paths
from ttskit.segmenting.aligning import Reading, _list_units, _read
from ttskit.segmenting.cutting import MAX_PAUSE, Piece, join
from ttskit.segmenting.guessing import rough_model
from ttskit.segmenting.learning import _REACH, Take, _against
from ttskit.segmenting.searching import GAP, Chain, Search
from ttskit.text.spelling import letters

_WORST, _UNSCRIPTED = 4, 2.5  # what a frame costs at most, and in speech that no cue has
_SHUFFLES = 16
_LUCK = 2.5  # standard deviations by which a right text may fall short, or a wrong one excel
_ELSEWHERE = "doubtful text", "its words seem to start or end elsewhere. Correct the cue's times."


def screen(reading: Reading, pieces: list[Piece]) -> list[Piece] | None:
    """Return the pieces with what the sound contradicts in doubt, or None for a wrong text."""
    script, worded = reading.script, [piece for piece in pieces if piece.words]
    if not worded:
        return pieces
    chain = Chain(script, units := _list_units([script]))
    take = _read(reading, chain, range(len(reading.sounds.onsets)))
    model = rough_model(units, chain, take.frames, cepstra=4)
    # In steps of 20 ms, so that no path hurries through the letters that do not fit.
    scores = [np.maximum(model(frames[::2]), -_WORST) for frames in take.frames]
    tables = [np.concatenate(scores[piece.first : piece.stop]) for piece in worded]
    # A whole text is refused only if most sounds have a letter, as in the scripts with capitals.
    cased = [char.lower() != char.upper() for char in letters("".join(script.words))]
    if np.mean(cased) > 0.9 and not _beats_shuffles(take, tables, worded):
        return None
    for table, piece in zip(tables, worded):
        _check_optional(chain, table, piece)
    return _avoid(_find_wrong_cuts(take, scores, worded), pieces, take.pauses)


def _find_wrong_cuts(take: Take, scores: list[np.ndarray], pieces: list[Piece]) -> set[int]:
    """Search for the words without the cues' times. Return the sounds before which they differ."""
    chain, places = take.chain, np.array([(p.words.start, p.words.stop) for p in pieces])
    seconds = sum(take.seconds[piece.first : piece.stop].sum() for piece in pieces)
    rate = max(np.diff(chain.required[places]).sum(), 1) / seconds
    windows = [chain.near(chain.letters[places] + [-_REACH, _REACH])] * len(scores)
    evidence = partial(_against, scores.__getitem__, _UNSCRIPTED)
    search = Search(chain, take.seconds, take.pauses, windows, evidence, rate, 0.2)
    spans, margins = search.spans_and_margins()
    cuts = np.array([(piece.first, piece.stop) for piece in pieces])
    edges = cuts - [0, 1], [0, 1]  # the start of each piece's first sound, and the end of its last
    differ = chain.required[spans[edges]] != chain.required[places]
    return set(cuts[differ & (margins[edges] > 0)].tolist())


def _avoid(cuts: set[int], pieces: list[Piece], pauses: np.ndarray) -> list[Piece]:
    """Join the two pieces at each of these cuts. Where they cannot be one clip, doubt them."""
    result = pieces[:1]
    for before, piece in pairwise(pieces):
        sound = not (before.fault or piece.fault) and pauses[piece.first] <= MAX_PAUSE
        if piece.first in cuts and sound:
            result[-1] = join([result[-1], piece])
        else:
            result.append(piece)
    for piece in result:
        if cuts & {piece.first, piece.stop}:
            piece.fault = piece.fault or _ELSEWHERE
    return result


def _check_optional(chain: Chain, table: np.ndarray, piece: Piece) -> None:
    """Doubt a piece if its sound contradicts the guess at whether a label or bracket is spoken."""
    script, words = chain.script, np.array(piece.words)
    chances = np.array([script.lines[n].chance for n in script.line_of[words]])
    for n in np.unique(script.line_of[words[chances < 1]]):
        line, toggled = script.lines[n], (chances > 0.5) ^ (script.line_of[words] == n)
        guessed, other = _score_texts(chain, table, [words[chances > 0.5], words[toggled]])
        if other > guessed + abs(np.log(line.chance / (1 - line.chance))):
            doubt = f"it is not clear whether {line.text.strip()!r} is spoken."
            piece.fault = piece.fault or ("doubtful text", doubt)


def _beats_shuffles(take: Take, tables: list[np.ndarray], pieces: list[Piece]) -> bool:
    """Tell whether the words fit better than in other orders, by a permutation test.

    Right texts gain over one standard deviation times the root of their seconds; wrong ones, none.
    """
    chain, rng = take.chain, np.random.default_rng(0)
    gain, variance, seconds = 0.0, 1e-9, 0.0
    for table, piece in zip(tables, pieces):
        words = np.array([word for word in piece.words if not chain.script.optional[word]], int)
        orders = [words, *(rng.permutation(words) for _ in range(_SHUFFLES))]
        own, *others = _score_texts(chain, table, orders)
        if len(words) > 1 and own > -np.inf:
            gain, variance = gain + own - np.mean(others), variance + np.var(others, ddof=1)
            seconds += take.seconds[piece.first : piece.stop].sum()
    return bool(gain / np.sqrt(variance) > min(np.sqrt(seconds) - _LUCK, _LUCK))


def _score_texts(chain: Chain, table: np.ndarray, texts: list[np.ndarray]) -> list[float]:
    """Return how well each run of words fits `(T, states)` scores: -inf if there is no time."""
    chains = {n: chain.of(words) for n, words in enumerate(texts)}
    chains = {
        n: states for n, states in chains.items() if 0 < np.count_nonzero(states) < len(table)
    }
    costs = [np.append(GAP * (states[:-1] == SILENCE), 0) for states in chains.values()]
    paths = best_paths([table] * len(chains), list(chains.values()), costs) if chains else []
    found = {n: table[range(len(table)), chains[n][path]].sum() for n, path in zip(chains, paths)}
    return [found.get(n, -np.inf) for n in range(len(texts))]
