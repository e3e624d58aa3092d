"""Give a recording's sounds their subtitles, and their speakers' names."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from ttskit.audio.pauses import Sounds
from ttskit.segmenting.cutting import Piece, break_after, gain_after
from ttskit.segmenting.markup import UNCLEAR
from ttskit.segmenting.scripts import Line, Script
from ttskit.text.spelling import letters, spell


class _Cue(NamedTuple):
    start: float
    end: float
    text: str
    lines: Sequence[int]  # their numbers in the script


def mark_pieces(script: Script, pieces: Sequence[Piece]) -> None:
    """Give pieces their speakers' names, and the faults that the text alone shows."""
    lines = script.lines
    turns = np.cumsum([line.turn for line in lines])
    # A name that was read out, such as "Question:", is no speaker.
    text = "".join(piece.text for piece in pieces)
    counts = Counter(line.speaker for line in lines if line.turn)
    names = {name for name in counts if text.count(f"{name}:") <= counts[name] / 2}
    at_once = set()  # the starts of the cues that overlap another person's
    for a, b in pairwise(line for line in lines if line.speaker):
        if a.speaker != b.speaker and a.start < b.start < a.end - 0.3:
            at_once |= {a.start, b.start}
    last = 0
    for piece in pieces:
        if piece.fault and piece.fault[0] == "not in script" and script.timed:
            piece.fault = "no subtitle", "the subtitles do not have these words."
        if not (held := script.line_of[piece.words].tolist()):
            continue
        piece.turn, last = bool(turns[held[0]] != last), turns[held[-1]]
        piece.speaker = lines[held[0]].speaker if lines[held[0]].speaker in names else ""
        if turns[held[0]] != last or any(lines[n].start in at_once for n in held):
            piece.fault = piece.fault or ("two speakers", "the text gives it to two people.")
        elif UNCLEAR in piece.text:
            piece.fault = "doubtful text", "a word is censored, or marked as inaudible."


def doubt_loose_ends(script: Script, pieces: Sequence[Piece]) -> None:
    """Leave out the first or last words of subtitles that start or stop in mid-sentence.

    A cue may have been lost there, and the aligner can miss one short word at a sound's edge.
    """
    if not any(break_after(word.strip()) == 2 for word in script.words):  # they have no sentences
        return
    for piece in (piece for piece in pieces if piece.words and not piece.fault):
        starts_late = piece.words.start == 0 and piece.text.lstrip()[:1].islower()
        stops_early = piece.words.stop == len(script.words) and not break_after(piece.text.strip())
        if starts_late or stops_early:
            piece.fault = "doubtful text", "the subtitles start or stop here in mid-sentence."


def is_out_of_step(sounds: Sounds, script: Script) -> bool:
    """Tell whether cues that are too few for the aligner are plainly at the wrong times.

    A cue should last as long as its letters take, and a phrase should end in a pause. The cues as
    they are compete with the same cues up to 6 s away, and with each text in its neighbour's cue.
    """
    cues = [cue for cue in _list_cues(sounds, script) if letters(cue.text)]
    if len(cues) < 3 or not len(sounds.onsets):
        return False
    times, shifts = np.array([cue[:2] for cue in cues]), np.arange(-60, 61) / 10
    times[:-1, 1] = np.minimum(times[:-1, 1], times[1:, 0])
    passed = np.append(0, (sounds.offsets - sounds.onsets).cumsum())  # a clock that stops in pauses
    clock = np.stack([sounds.onsets, sounds.offsets], axis=1).ravel(), passed.repeat(2)[1:-1]
    said = np.interp(times + shifts[:, None, None], *clock)  # (shifts, cues, 2)
    after = passed.searchsorted(said).clip(1, len(passed) - 1)
    from_pause = np.minimum(said - passed[after - 1], passed[after] - said).clip(0, 0.5)
    ends = np.array([break_after(cue.text.strip()) > 0 for cue in cues])
    costs = 4 * (from_pause[..., 0] @ np.roll(ends, 1) + from_pause[..., 1] @ ends)

    sizes = np.array([len(spell(cue.text, script.language)) for cue in cues])
    sizes = np.array([np.roll(sizes, slip) for slip in (0, 1, -1)])[:, None]
    seconds = said[..., 1] - said[..., 0] + 0.01
    errors = (sizes[0].sum() * seconds / seconds.sum(1, keepdims=True) - sizes) / (3 + 0.15 * sizes)
    costs = costs + 2 * np.log1p(errors**2 / 3).sum(axis=2)  # (slips, shifts), by Student's t
    own = costs[0, abs(shifts) <= 0.5].min()
    return bool(own > min(costs.min() + 6, 1.5 * len(cues) + 5))


def place_cues(sounds: Sounds, script: Script) -> tuple[list[Piece], list[Line]]:
    """Return the pieces between cue edges that lie at pauses, and the cues that have no sound."""
    edges: list[tuple[float, float]] = []  # between two cues that touch, or at one's start or end
    cues: list[_Cue | None] = [None]  # before each edge and after the last; None between cues
    silent = []
    for cue in _list_cues(sounds, script):
        following = np.searchsorted(sounds.offsets, cue.start - 0.25)  # the first sound not over
        if following == len(sounds.onsets) or sounds.onsets[following] > cue.end + 0.25:
            silent.append(Line(cue.text, cue.start))
            continue
        if edges and cue.start - edges[-1][0] < 0.5:  # a cue may stay while the next is spoken
            edges[-1] = min(edges[-1][0], cue.start), cue.start
            cues.pop()
        else:
            edges.append((cue.start, cue.start))
        edges.append((cue.end, cue.end))
        cues += [cue, None]

    texts = [cue and cue.text for cue in cues]
    cuts = [*_snap(sounds, edges, texts), (len(edges), len(sounds.onsets))]
    pieces: list[Piece] = []
    for (a, first), (b, stop) in pairwise(cuts):
        inside = list(filter(None, cues[a + 1 : b + 1]))
        piece = Piece(first, stop, "".join(cue.text for cue in inside))
        before = pieces[-1].text.strip() if pieces else ""
        piece.gain = gain_after(before or ".", sounds.pause_before(first))
        if not inside:
            piece.fault = "no subtitle", "no cue covers this sound."
        elif len(inside) < b - a:
            piece.fault = "no pause", "a cue's edge is not near a pause. Correct its times."
        else:
            words = np.searchsorted(script.line_of, [inside[0].lines[0], inside[-1].lines[-1] + 1])
            piece.words = range(*words)
        if first < stop:
            pieces.append(piece)
        elif inside:
            silent.append(Line(piece.text, inside[0].start))
    return pieces, silent


def _list_cues(sounds: Sounds, script: Script) -> Iterator[_Cue]:
    """Yield each cue with the text that is likely spoken, and split one that has several turns."""
    lines, middles = script.lines, (sounds.onsets + sounds.offsets) / 2

    def text_of(numbers: Sequence[int]) -> str:
        return "".join(lines[n].text for n in numbers if lines[n].chance > 0.5)

    for (start, end), run in groupby(range(len(lines)), lambda n: (lines[n].start, lines[n].end)):
        numbers = list(run)
        if not letters(text_of(numbers)) and lines[numbers[0]].text:  # but an empty label stays
            continue
        firsts = [k for k, n in enumerate(numbers) if not k or lines[n].turn]
        turns = [numbers[a:b] for a, b in pairwise([*firsts, len(numbers)])]
        # The turns are divided where the voice changes, or else at the only pauses.
        pauses = np.arange(*middles.searchsorted([start, end]))[1:]
        changes = pauses[sounds.voices[pauses] != sounds.voices[pauses - 1]]
        cuts = changes if len(changes) else pauses
        if len(cuts) != len(turns) - 1:
            turns, cuts = [numbers], cuts[:0]
        for turn, span in zip(turns, pairwise([start, *sounds.starts[cuts], end])):
            yield _Cue(*span, text_of(turn) or " ", turn)


def _snap(
    sounds: Sounds, edges: list[tuple[float, float]], texts: list[str | None]
) -> list[tuple[int, int]]:
    """Return the edges that are near a pause, each with the sound that follows that pause."""
    opens, closes = np.append(-np.inf, sounds.offsets), np.append(sounds.onsets, np.inf)
    cuts = [(-1, 0, -np.inf)]  # an edge, its pause and the cost of moving it there
    for e, (early, late) in enumerate(edges):
        # Inside a phrase, a pause that is not right at the edge is a word away from it.
        inside = texts[e + 1] is not None and not break_after((texts[e] or "").strip() or ".")
        reach = 0.1 if inside else 0.5
        near = np.arange(closes.searchsorted(early - reach), opens.searchsorted(late + reach))
        if not len(near):
            continue
        distances = np.maximum(np.maximum(opens[near] - late, early - closes[near]), 0)
        costs = distances - np.minimum(closes[near] - opens[near], 0.6) / 2
        pause, cost = int(near[costs.argmin()]), costs.min()
        before, taken, paid = cuts[-1]
        if pause > taken or (pause == taken and not any(texts[before + 1 : e + 1])):
            cuts.append((e, pause, cost))
        elif pause == taken and cost < paid:  # two edges want one pause: the nearer has it
            cuts[-1] = e, pause, cost
    return [(e, pause) for e, pause, _ in cuts]
