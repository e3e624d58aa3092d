"""Check cues that are too few to learn from, by what letters sound like in most languages."""

from functools import partial

import numpy as np

from ttskit.audio.pauses import Sounds
from ttskit.segmenting.aligning import Reading, _list_units, _read
from ttskit.segmenting.cutting import MAX_PAUSE, Piece, join
from ttskit.segmenting.guessing import rough_model
from ttskit.segmenting.learning import _REACH, Take, _against
from ttskit.segmenting.searching import Chain, Search, force_states

_WORST, _UNSCRIPTED = 4, 2  # what a frame costs at most, and in speech that no cue has
_ENOUGH = 10  # seconds of speech, with which a whole text may be refused
_SLOWEST = 5  # letters a second. Fewer are no transcript, but names such as "take 3"
_SHUFFLES = 16
_LUCK = 2.5  # standard deviations by which a right text may fall short, or a wrong one excel
_UNLIKE = "doubtful text", "it does not sound like the text."
_ELSEWHERE = "doubtful text", "its words seem to start or end elsewhere. Check the cue's times."


def screen(reading: Reading, pieces: list[Piece], longest: float) -> list[Piece] | None:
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
    places = np.array([(piece.words.start, piece.words.stop) for piece in worded])
    seconds = sum(map(reading.sounds.voiced, worded))
    rate = max(np.diff(chain.required[places]).sum(), 1) / seconds

    # The words are judged only if most sounds have a letter, as in the scripts with capitals.
    cased = [char.lower() != char.upper() for char in "".join(script.words) if char.isalpha()]
    if sum(cased) > 0.9 * len(cased):
        tests = np.array([_shuffle(take, table, piece) for table, piece in zip(tables, worded)])
        is_wrong = _falls_short(*tests.sum(axis=0))
        if seconds >= _ENOUGH and (is_wrong or rate < _SLOWEST):
            return None
        for piece, test in zip(worded, tests):
            piece.fault = piece.fault or (_UNLIKE if is_wrong or _falls_short(*test) else None)
    for table, piece in zip(tables, worded):
        _check_optional(chain, table, piece)

    # The words are searched for without the cues' times, and must come out at the same cuts.
    windows = [chain.near(chain.letters[places] + [-_REACH, _REACH])] * len(scores)
    evidence = partial(_against, scores.__getitem__, _UNSCRIPTED)
    search = Search(chain, take.seconds, take.pauses, windows, evidence, rate, 0.2)
    spans, margins = search.spans_and_margins()
    cuts = np.array([(piece.first, piece.stop) for piece in worded])
    edges = cuts - [0, 1], [0, 1]  # the start of each piece's first sound, and the end of its last
    wrong = (chain.required[spans[edges]] != chain.required[places]) & (margins[edges] > 0)
    return _avoid(set(cuts[wrong].tolist()), pieces, reading.sounds, longest)


def _avoid(cuts: set[int], pieces: list[Piece], sounds: Sounds, longest: float) -> list[Piece]:
    """Join the two pieces at each of these cuts. Where they cannot be one clip, doubt them."""
    result = pieces[:1]
    for piece in pieces[1:]:
        both, pause = join([result[-1], piece]), sounds.pause_before(piece.first)
        is_clip = not both.fault and pause <= MAX_PAUSE and np.ptp(sounds.span(both)) <= longest
        if piece.first in cuts and is_clip:
            result[-1] = both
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


def _shuffle(take: Take, table: np.ndarray, piece: Piece) -> tuple[float, float, float]:
    """Return what a piece's words gain over other orders, the variance of that, and its seconds."""
    chain, rng = take.chain, np.random.default_rng(piece.first)
    words = np.array([word for word in piece.words if not chain.script.optional[word]], int)
    if len(words) < 2:
        return 0, 0, 0
    orders = [words, *(rng.permutation(words) for _ in range(_SHUFFLES))]
    own, *others = _score_texts(chain, table, orders)
    if own == -np.inf:
        return 0, 0, 0
    seconds = take.seconds[piece.first : piece.stop].sum()
    return float(own - np.mean(others)), float(np.var(others, ddof=1)), seconds


def _falls_short(gain: float, variance: float, seconds: float) -> bool:
    """Decide the permutation test.

    Right texts gain over one standard deviation times the root of their seconds; wrong ones, none.
    """
    return bool(gain < np.sqrt(variance) * min(np.sqrt(seconds) - _LUCK, _LUCK))


def _score_texts(chain: Chain, table: np.ndarray, texts: list[np.ndarray]) -> list[float]:
    """Return how well each run of words fits `(T, states)` scores: -inf if there is no time."""
    chains = {n: chain.of(words) for n, words in enumerate(texts)}
    chains = {n: each for n, each in chains.items() if 0 < np.count_nonzero(each) < len(table)}
    paths = force_states([table] * len(chains), list(chains.values()))
    found = {n: table[range(len(table)), path].sum() for n, path in zip(chains, paths)}
    return [found.get(n, -np.inf) for n in range(len(texts))]
