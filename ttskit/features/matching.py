"""Find the words of a script in what was heard of each piece of a recording."""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np

from ttskit.corpus.cutting import Piece, Sounds, break_after, gain_after, join
from ttskit.corpus.subtitles import Cue
from ttskit.features.recognition import letters
from ttskit.features.text.numbers import year_or_cardinal

Span = tuple[int, int]  # a first word, and the one after the last

# Thai, Lao, Burmese, Khmer, kana and Han are written without spaces: a character is a word there.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[(「『（“‘]*[{_UNSPACED}]|(?:(?!--)[^\s—–{_UNSPACED}])+")
_UNSPOKEN = re.compile(  # footnote marks, rules, and Markdown's headings and emphasis
    r"\[\^?\d+\]|(?<=[^\w\s])[⁰¹²³⁴-⁹]+|^[^\w\n]+$|^#+ |\*+|\b_+|_+\b", re.MULTILINE
)
_SLIP = 5  # letters in a row, missing or added, that are more than a recogniser's usual error
_GARBLE = 10  # the same for letters that are wrong in any way
_FAST = 1.35  # times the reader's usual rate, over which a text cannot have been said


def spell(text: str) -> str:
    """Return a text's letters, with numbers as English words, since either may be heard.

    >>> spell("In 1,455.")
    'infourteenfiftyfive'
    """
    text = re.sub(r"(?<=\d),(?=\d{3})", "", text)
    return letters(re.sub("[0-9]+", lambda digits: year_or_cardinal(digits[0]), text))


def mismatch(text: str, heard: str) -> float:
    """Return the share of two texts' letters that they do not have in common, from 0 to 1."""
    from rapidfuzz.distance import Indel

    return Indel.normalized_distance(spell(text), spell(heard))


class Script:
    """A text as words, each with the punctuation and space after it, and as one run of letters."""

    def __init__(self, text: str) -> None:
        text = _UNSPOKEN.sub("", text)
        starts = [
            word.start()
            for word in _WORD.finditer(text)
            if letters(word[0]) and unicodedata.category(word[0][0])[0] != "M"
        ]
        self.words = [text[a:b] for a, b in pairwise([0, *starts[1:], len(text)]) if starts]
        spelled = list(map(spell, self.words))
        self.letters = "".join(spelled)
        self.edges = [0, *accumulate(map(len, spelled))]  # of the words, in `letters`

    def text(self, i: int, j: int) -> str:
        return "".join(self.words[i:j])

    def spelled(self, i: int, j: int) -> str:
        return self.letters[self.edges[i] : self.edges[j]]

    def breaks(self, i: int) -> bool:
        """Tell whether punctuation or a line's end comes before word `i`."""
        return not 0 < i < len(self.words) or break_after(self.words[i - 1]) > 0

    def find(self, heard: str, expected: int) -> Span | None:
        """Return the words most like some letters: from word `expected`, or else anywhere."""
        best, here = self._fit(heard, expected), self.edges[expected]
        if best[0] > 0.1 and len(heard) >= 15:  # fewer letters would be found by chance
            places = set()
            for size in (5, 10):  # exact runs of letters are the anchors
                for at in range(0, len(heard) - size + 1, max(size // 2, len(heard) // 6)):
                    anchor = heard[at : at + size]
                    hits = self.letters.find(anchor, here), self.letters.rfind(anchor, 0, here)
                    places |= {bisect_left(self.edges, hit - at) for hit in hits if hit >= 0}
            for place in sorted(places, key=lambda place: abs(place - expected)):
                share, span = self._fit(heard, place)
                if share < min(best[0] - 0.05, 0.35):
                    best = share, span
        return best[1] if best[0] <= 0.55 else None

    def _fit(self, heard: str, i: int) -> tuple[float, Span]:
        """Move each end of a span from word `i` to its best place; return it with its mismatch."""
        from rapidfuzz.distance import Indel

        def distance(span: Span) -> int:
            return Indel.distance(self.spelled(*span), heard)

        i = min(i, len(self.words) - 1)
        last = min(bisect_left(self.edges, self.edges[i] + 2 * len(heard) + 10), len(self.words))
        for _ in range(2):
            i, j = min(((i, j) for j in range(i + 1, last + 1)), key=distance)
            starts = sorted(range(max(i - 3, 0), j), key=lambda start: abs(start - i))
            i, j = min(((start, j) for start in starts), key=distance)
        return Indel.normalized_distance(self.spelled(i, j), heard), (i, j)


def match(script: Script, sounds: Sounds, pieces: Sequence[Piece]) -> tuple[list[Piece], list[Cue]]:
    """Give each piece that was heard its words or a fault. Return them, and the words not found.

    Each piece is found by itself, so lines may be skipped or repeated. Neighbours then settle the
    words between them, and are joined if those could be on either side of the pause.
    """
    heard = [spell(piece.heard or "") for piece in pieces]
    spans, expected = {}, 0
    for k, said in enumerate(heard):
        if said and not pieces[k].fault and (span := script.find(said, expected)):
            spans[k], expected = list(span), span[1]
    room = measure_room(sounds, pieces)
    shares = [mismatch(script.text(*span), heard[k]) for k, span in spans.items()]
    limit = min(0.25 + 2 * np.median(shares or [0]), 0.5)  # a good recogniser is held to more

    met, joined, doubted = set(), set(), set()  # `met` holds (piece, 0 or 1): its start or end
    for a, b in pairwise(list(spans)):
        (i, j), (k, m) = spans[a], spans[b]
        between = script.edges[k] - script.edges[j]
        able = [p for p in (a, b) if len(heard[p]) + between < _FAST * room[p] + _SLIP]
        if b == a + 1 and able and i < m and (found := _settle(script, heard[a], heard[b], i, j, k, m)):
            edge, clear, unheard = found
            if unheard and script.breaks(j) and script.breaks(k):  # a heading, or an aside
                doubted.update(able)
                continue
            spans[a][1] = spans[b][0] = edge
            joined.update([] if clear else [b])
        if spans[a][1] == spans[b][0]:
            met |= {(a, 1), (b, 0)}

    runs: list[list[Piece]] = []
    for k, piece in enumerate(pieces):
        piece = replace(piece)
        if k in spans and spans[k][0] < spans[k][1]:
            piece.text, (i, _) = script.text(*spans[k]), spans[k]
            piece.gain = gain_after(script.text(i - 1, i), sounds.pause_before(piece.first))
            piece.gain += 10 * ((k, 0) not in met)  # never join across a jump in the script
            loose = [edge for side, edge in enumerate(spans[k]) if (k, side) not in met]
            piece.fault = judge(piece, room[k], limit if len(loose) < 1 else min(limit, 0.3))
            if not piece.fault and (k in doubted or not all(map(script.breaks, loose))):
                piece.fault = "doubtful text", "it may hold more of the script than was heard."
        elif not piece.fault:
            piece.fault = "not in script", "the script does not have these words."
        if k not in joined:
            runs.append([])
        runs[-1].append(piece)
    return list(map(join, runs)), _find_unread(script, sounds, pieces, spans)


def _find_unread(
    script: Script, sounds: Sounds, pieces: Sequence[Piece], spans: dict[int, list[int]]
) -> list[Cue]:
    """Return each run of words that no piece has, at the time that the reader passed it."""
    unread, reached, time = [], 0, 0.0
    for k, (i, j) in [*sorted(spans.items(), key=lambda item: item[1]), (-1, [len(script.words)] * 2)]:
        if i > reached:
            unread.append(Cue(time, time, script.text(reached, i)))
        reached, time = max(reached, j), sounds.span(pieces[k])[1]
    return unread


def _settle(
    script: Script, first: str, second: str, i: int, j: int, k: int, m: int
) -> tuple[int, bool, bool] | None:
    """Find the word at the pause between two pieces that were found at `i:j` and `k:m`.

    Return it, whether it is clearly the best, and whether the words from `j` to `k` went unheard.
    Return None if both pieces hold the same words, as when a line is read again.
    """
    from rapidfuzz.distance import Levenshtein

    def cost(end: int, start: int) -> int:
        left = Levenshtein.distance(script.spelled(i, end), first)
        return left + Levenshtein.distance(script.spelled(start, m), second)

    edges = range(max(min(j, k) - 1, i), min(max(j, k) + 1, m) + 1)
    ranked = sorted((cost(edge, edge) - 3 * script.breaks(edge), edge) for edge in edges)
    (best, edge), (next_best, _) = ranked[:2]
    added = cost(edge, edge) - cost(j, k)
    if k < j and added >= _SLIP:
        return None
    return edge, next_best - best >= 2, j < k and added >= 0.7 * len(script.spelled(j, k))


def measure_room(sounds: Sounds, pieces: Sequence[Piece]) -> np.ndarray:
    """Return the letters that each piece has time for, at the speaker's usual rate."""
    seconds = np.array([sounds.voiced(piece) for piece in pieces])
    counts = np.array([len(spell(piece.heard or piece.text)) for piece in pieces])
    rates = (counts / seconds)[counts > 0]
    return seconds * (np.median(np.repeat(rates, counts[counts > 0].clip(max=50))) if len(rates) else 0)


def judge(piece: Piece, room: float, limit: float) -> tuple[str, str] | None:
    """Return the fault of a piece's text, by what was heard and the letters it has `room` for."""
    from rapidfuzz.distance import Levenshtein

    text, heard = spell(piece.text), spell(piece.text if piece.heard is None else piece.heard)
    # The worst stretch of each kind of error, in letters, by Kadane's maximum subarray.
    worst = run = np.zeros(3)
    for tag, a, b, c, d in Levenshtein.opcodes(text, heard):
        lost, size = (b - a) - (d - c), max(b - a, d - c)
        steps = [lost, -lost] if lost else [-size / 2] * 2
        run = np.maximum(run + [*steps, -size if tag == "equal" else size], 0)
        worst = np.maximum(worst, run)
    missing, added, wrong = worst
    # Recognisers drop words. Where the time to say them is there, they were said.
    if len(heard) < 0.8 * room and missing > 0.4 * (room - len(heard)) and len(text) < 1.2 * room:
        missing, wrong = 0, wrong - missing
    if max(missing, added) >= _SLIP or wrong >= _GARBLE or mismatch(text, heard) > limit:
        return "doubtful text", "the text differs from what was heard."
    if not room / 2 - 10 < len(text) < 2 * room + 10:
        return "doubtful text", f"the text has {len(text)} letters, in the time for {room:.0f}."
    return None
