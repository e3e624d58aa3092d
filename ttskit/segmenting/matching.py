"""Find the words of a script in what was heard of each piece of a recording."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from ttskit.audio.pauses import Sounds
from ttskit.segmenting.cutting import NOT_IN_SCRIPT, Piece, gain_after, join
from ttskit.segmenting.scripts import Script, spell_out
from ttskit.text.spelling import letters

Span = tuple[int, int]  # a first word, and the one after the last

_SLIP = 5  # letters in a row, missing or added, that are more than a recogniser's usual error
_GARBLE = 10  # the same for letters that are wrong in any way
_SURE = 0.3  # a mismatch that unrelated words do not reach by chance
_FAST = 1.35  # times the reader's usual rate, over which a text cannot have been said


def match(script: Script, sounds: Sounds, pieces: Sequence[Piece]) -> list[Piece]:
    """Give each piece that was heard its words or a fault.

    Each piece is found by itself, so lines may be skipped, repeated or reordered. Neighbours then
    settle the words between them, and are joined if those could be on either side of the pause.
    """
    from rapidfuzz.distance import Indel

    heard = [spell_out(piece.heard or "", script.language) for piece in pieces]
    spans, room = _locate(script, heard), measure_room(sounds, pieces, script.language)
    shares = [Indel.normalized_distance(script.spelled(*spans[k]), heard[k]) for k in spans]
    limit = min(0.25 + 2 * float(np.median(shares or [0])), 0.5)  # more of a good recogniser

    met: set[tuple[int, int]] = set()  # a piece, and 0 or 1: a neighbour confirms its start or end
    joined, doubted = set(), set()
    for a, b in pairwise(spans):
        (i, j), (k, m) = spans[a], spans[b]
        between = script.edges[k] - script.edges[j]
        able = [p for p in (a, b) if len(heard[p]) + between < _FAST * room[p] + _SLIP]
        if b == a + 1 and able and (found := _settle(script, heard[a], heard[b], i, j, k, m)):
            edge, clear, unheard = found
            if unheard and script.breaks(j) and script.breaks(k):  # such as a heading
                doubted.update([] if letters(script.text(j, k)).isdigit() else able)
                continue
            spans[a], spans[b] = (i, edge), (edge, m)
            joined.update([] if clear else [b])
        if script.edges[spans[a][1]] == script.edges[spans[b][0]]:
            met |= {(a, 1), (b, 0)}

    runs: list[list[Piece]] = []
    for k, piece in enumerate(map(replace, pieces)):
        i, j = spans.get(k, (0, 0))
        if i < j:
            piece.text, piece.words = script.text(i, j), range(i, j)
            piece.gain = gain_after(script.words[i - 1], sounds.pause_before(piece.first))
            piece.gain += 10 * ((k, 0) not in met)  # where the reader jumps in the script
            loose = [edge for side, edge in enumerate((i, j)) if (k, side) not in met]
            piece.fault = judge(
                piece, room[k], min(limit, _SURE) if loose else limit, script.language
            )
            if not piece.fault and (k in doubted or not all(map(script.breaks, loose))):
                piece.fault = "doubtful text", "it may hold more of the script than was heard."
            # Recognisers pass over false starts. Such a piece is heard again, sound by sound.
            if piece.stop - piece.first > 1 and len(script.spelled(i, j)) < 0.8 * room[k] - 3:
                piece.fault = "doubtful text", "it lasts too long for its text."
        else:
            piece.text, piece.words = "", range(0)
            piece.fault = piece.fault or NOT_IN_SCRIPT
        if k not in joined:
            runs.append([])
        runs[-1].append(piece)
    return list(map(join, runs))


def _locate(script: Script, heard: Sequence[str]) -> dict[int, Span]:
    """Return the words of each piece that is found, by the piece's place, in order."""
    found, expected = {}, 0
    for k, said in enumerate(heard):
        if said and (fit := _find(script, said, expected)):
            found[k], expected = fit, fit[1][1]
    for k in reversed(range(len(heard) - 1)):  # a short piece may lead up to the next instead
        if heard[k] and k + 1 in found and found.get(k, [1])[0] > _SURE:
            start = script.edges[found[k + 1][1][0]] - len(heard[k])
            fit = _find(script, heard[k], bisect_left(script.edges, start))
            if fit and fit[0] <= _SURE:
                found[k] = fit
    spans = {}
    for k, (share, (i, j)) in sorted(found.items()):
        # Unscripted speech resembles the next words by chance, but another piece has those.
        rivals = [found[n] for n in range(k - 3, k + 4) if n in found and found[n][0] < share]
        if share <= _SURE or all(min(j, b) - max(i, a) <= (j - i) / 2 for _, (a, b) in rivals):
            spans[k] = i, j
    return spans


def _find(script: Script, heard: str, expected: int) -> tuple[float, Span] | None:
    """Return the least mismatch of some letters, and its words: at `expected`, or anywhere."""
    best, here = _fit(script, heard, expected), script.edges[expected]
    if best[0] > 0.1 and len(heard) >= 15:  # fewer letters would be found by chance
        places = set()
        for size in (5, 10):  # exact runs of letters are the anchors
            for at in range(0, len(heard) - size + 1, max(size // 2, len(heard) // 6)):
                anchor = heard[at : at + size]
                hits = script.letters.find(anchor, here), script.letters.rfind(anchor, 0, here)
                places |= {bisect_left(script.edges, hit - at) for hit in hits if hit >= 0}
        for place in sorted(places, key=lambda place: abs(place - expected)):
            share, span = _fit(script, heard, place)
            if share < min(best[0] - 0.05, _SURE):
                best = share, span
    return best if best[0] <= 0.55 else None


def _fit(script: Script, heard: str, i: int) -> tuple[float, Span]:
    """Move each end of a span from word `i` to its best place; return it with its mismatch."""
    from rapidfuzz.distance import Indel

    def distance(span: Span) -> int:
        return Indel.distance(script.spelled(*span), heard)

    i = min(i, len(script.words) - 1)
    last = min(bisect_left(script.edges, script.edges[i] + 2 * len(heard) + 10), len(script.words))
    for _ in range(2):
        i, j = min(((i, j) for j in range(i + 1, last + 1)), key=distance)
        starts = sorted(range(max(i - 3, 0), j), key=lambda start: abs(start - i))
        i, j = min(((start, j) for start in starts), key=distance)
    return Indel.normalized_distance(script.spelled(i, j), heard), (i, j)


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
    if len(edges) < 2:
        return None
    ranked = sorted((cost(edge, edge) - 3 * script.breaks(edge), edge) for edge in edges)
    best, edge = ranked[0]
    rivals = [cost for cost, other in ranked if script.edges[other] != script.edges[edge]]
    added = cost(edge, edge) - cost(j, k)
    if k < j and added >= _SLIP:
        return None
    return (
        edge,
        min(rivals, default=np.inf) - best >= 2,
        j < k and added >= 0.7 * len(script.spelled(j, k)),
    )


def measure_room(sounds: Sounds, pieces: Sequence[Piece], language: str) -> np.ndarray:
    """Return the letters that each piece has time for, at the speaker's usual rate."""
    seconds = np.array([sounds.voiced(piece) for piece in pieces])
    counts = np.array([len(spell_out(piece.heard or piece.text, language)) for piece in pieces])
    weights = counts.clip(max=50)  # a short piece says little about the rate
    return seconds * (np.median(np.repeat(counts / seconds, weights)) if weights.any() else 0)


def judge(piece: Piece, room: float, limit: float, language: str) -> tuple[str, str] | None:
    """Return the fault of a piece's text, by what was heard and the letters it has `room` for."""
    from rapidfuzz.distance import Indel, Levenshtein

    text = spell_out(piece.text, language)
    heard = text if piece.heard is None else spell_out(piece.heard, language)
    # The worst stretch of each kind of error, in letters, by Kadane's maximum subarray.
    worst = run = np.zeros(3)
    for edit in Levenshtein.opcodes(text, heard):
        written, spoken = edit.src_end - edit.src_start, edit.dest_end - edit.dest_start
        lost, size = written - spoken, max(written, spoken)
        steps = (
            [lost, -lost] if lost else [min(1 - size / 2, 0)] * 2
        )  # a letter or two match by chance
        run = np.maximum(run + [*steps, -size if edit.tag == "equal" else size], 0)
        worst = np.maximum(worst, run)
    missing, added, wrong = worst
    # Recognisers drop words. Where the time that it takes to say them is there, they were said.
    slow = len(heard) < 0.75 * room and 0.4 < missing / (room - len(heard)) < 1.4
    dropped = missing if slow else 0
    share = (Indel.distance(text, heard) - dropped) / max(len(text) + len(heard) - dropped, 1)
    if max(missing - dropped, added) >= _SLIP or wrong - dropped >= _GARBLE or share > limit:
        return "doubtful text", "the text differs from what was heard."
    if not room / 2 - 10 < len(text) < 2 * room + 10:
        return "doubtful text", f"the text has {len(text)} letters, in the time for {room:.0f}."
    return None
