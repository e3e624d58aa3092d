"""Give each recording's sounds their texts: by the aligner, the cues' times or a recogniser."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field

from ttskit.audio.pauses import Sounds
from ttskit.corpus import Corpus
from ttskit.errors import DataError
from ttskit.features.extractors import Extractor
from ttskit.features.measuring import measure_clips
from ttskit.segmenting.aligning import Placement, Reading, align
from ttskit.segmenting.cues import doubt_loose_ends, is_out_of_step, mark_pieces, place_cues
from ttskit.segmenting.cutting import Piece, cut_in_pauses, group
from ttskit.segmenting.matching import judge, match, measure_room
from ttskit.segmenting.screening import screen
from ttskit.segmenting.scripts import Line, Script, spell_out
from ttskit.text.spelling import letters

_USE_ASR = "give asr='openai/whisper-small' or another recogniser"


@dataclass
class Recording:
    """A row that is being cut."""

    id: str
    source: str
    language: str
    script: Script | None
    name: str  # of its text, for messages
    asked: bool  # the caller gave that text; it was not just lying beside the recording
    sounds: Sounds = field(init=False)
    pieces: list[Piece] = field(default_factory=list)  # its clips and its faulty stretches
    unread: list[Line] = field(default_factory=list)


def place(
    recordings: Sequence[Recording],
    recognize: Extractor | None,
    shortest: float,
    longest: float,
    speech: bool,
) -> None:
    """Fill in each recording's `pieces` and `unread`. Without `speech`, it may hold any sound."""
    readings = {
        each.id: Reading(each.source, each.sounds, each.script)
        for each in recordings
        if each.script and _can_align(each.script) and len(each.sounds.onsets)
    }
    placements = dict(zip(readings, align(list(readings.values()))))
    fitting = {readings[id].script for id, placement in placements.items() if placement.fits}
    by_script: dict[Script, list[Recording]] = {}
    for each in recordings:
        script, placement = each.script, placements.get(each.id, Placement(None, []))
        if script and script.timed and not placement.fits and (recognize or placement.fits is None):
            each.pieces, each.unread = place_cues(each.sounds, script)
            _judge(each, each.pieces, recognize)
            _check_share(each, script)
            if not recognize:
                _check_cues(each, script, readings.get(each.id) if speech else None, longest)
        elif script:
            if placement.fits:
                if script.timed:
                    doubt_loose_ends(script, placement.pieces)
                each.pieces = _confirm(each, script, placement.pieces, recognize)
            elif recognize:
                _place_by_hearing(each, script, recognize, longest, script in fitting)
            elif len(each.sounds.onsets):
                _give_up(each, placement, fitting, longest)
            if each.script:
                by_script.setdefault(script, []).append(each)
        if each.script:
            mark_pieces(each.script, each.pieces)
            each.pieces = group(each.sounds, each.pieces, shortest, longest)
        else:
            each.pieces = cut_in_pauses(each.sounds, shortest, longest, pause=0.5)
            _judge(each, each.pieces, recognize)
    for script, sharing in by_script.items():
        _find_unread(script, sharing)


def _can_align(script: Script) -> bool:
    """Tell whether there are words, and no empty label, which asks for its times to be kept."""
    return bool(script.words) and all(line.text for line in script.lines)


def _check_cues(each: Recording, script: Script, reading: Reading | None, longest: float) -> None:
    """Check cues that are too few for the aligner: by the pauses, and by a reading's sound."""
    if is_out_of_step(each.sounds, script):
        raise DataError(
            f"The times in {each.name} do not fit {each.source}, which has too little "
            f"speech to move them. Check the pair, correct the times, or {_USE_ASR}."
        )
    if (pieces := screen(reading, each.pieces, longest) if reading else each.pieces) is None:
        raise DataError(
            f"The words in {each.name} do not sound like {each.source} at their times. They may be "
            "a translation, names of takes, out of step, or for another recording. If they are "
            f"right, cut it together with a minute of the same voice, or {_USE_ASR}."
        )
    each.pieces = pieces


def _give_up(each: Recording, placement: Placement, fitting: set[Script], longest: float) -> None:
    """Refuse a text that does not fit, or leave the recording out if it is an odd one in a set."""
    if each.script in fitting or (fitting and placement.fits is None):
        each.pieces = cut_in_pauses(each.sounds, 0, longest, pause=0.5)
        for piece in each.pieces:
            piece.fault = "not in script", f"{each.name} does not fit this recording."
        return
    if placement.fits is False:
        raise DataError(
            f"{each.name} seems to be for another recording than {each.source}: its words do not "
            f"fit the sound. Check the pair. If it is right, and the speech is noisy, {_USE_ASR}."
        )
    problem = (
        f"{each.source} has too little speech to tell where the words of {each.name} are: that "
        f"takes about a minute. Cut more recordings in the same call, or {_USE_ASR}."
    )
    if each.asked:
        raise DataError(problem)
    warnings.warn(f"{problem} Its texts are left empty.", stacklevel=4)
    each.script = None


def _hear(each: Recording, pieces: list[Piece], recognize: Extractor | None) -> list[Piece]:
    if recognize and (fresh := [piece for piece in pieces if piece.heard is None]):
        starts, ends = zip(*map(each.sounds.span, fresh))
        ids = [f"{each.id} at {start:.3f} s" for start in starts]
        clips = Corpus({"id": ids, "audio": each.source, "start": starts, "end": ends})
        clips = clips.with_columns(language=each.language)
        found = measure_clips(clips, {"heard": recognize}, label="Listening")
        for piece, heard in zip(fresh, found["heard"]):
            piece.heard = heard
    return pieces


def _judge(each: Recording, pieces: list[Piece], recognize: Extractor | None) -> None:
    """Check the pieces' texts by their lengths and by what is heard, which fills the empty ones."""
    _hear(each, [piece for piece in pieces if not piece.fault], recognize)
    for piece, room in zip(pieces, measure_room(each.sounds, pieces, each.language)):
        if not piece.fault and not piece.text.strip() and piece.heard is not None:
            piece.text, piece.transcribed = piece.heard + " ", True
            if not letters(re.sub(r"\[.*?\]|\(.*?\)|\*.*?\*", "", piece.heard)):  # "[Music]"
                piece.fault = "no speech", "no words were heard."
        if not piece.fault and piece.text.strip():
            piece.fault = judge(piece, room, 0.4, each.language)


def _confirm(
    each: Recording, script: Script, pieces: list[Piece], recognize: Extractor | None
) -> list[Piece]:
    """Let a recogniser check the aligner's pieces, and look for the words of its doubtful ones."""
    if not recognize:
        return pieces
    doubted = {k for piece in pieces if piece.fault for k in range(piece.first, piece.stop)}
    matched = match(script, each.sounds, _hear(each, pieces, recognize))
    found = [p for p in matched if not p.fault and doubted.issuperset(range(p.first, p.stop))]
    taken = {k for piece in found for k in range(piece.first, piece.stop)}
    others = [piece for piece in pieces if piece.first not in taken]
    _judge(each, others, recognize)
    return sorted(found + others, key=lambda piece: piece.first)


def _place_by_hearing(
    each: Recording, script: Script, recognize: Extractor, longest: float, shared: bool
) -> None:
    """Find what is heard in the script. If that is `shared`, it need not hold this recording."""
    # Phrases are heard one by one, so that a fault costs little, and are joined afterwards.
    phrases = cut_in_pauses(each.sounds, 0, longest, pause=0.35)
    _hear(each, [phrase for phrase in phrases if not phrase.fault], recognize)
    each.pieces = match(script, each.sounds, phrases)
    if len(phrases) > 30 and not shared:  # enough to tell, and a second hearing would take long
        _check_share(each, script)
    # A part of a faulty phrase may be sound, so it is heard again in parts.
    faulty = {k for piece in each.pieces if piece.fault for k in range(piece.first, piece.stop)}
    parts = []
    for phrase in phrases:
        split = phrase.first in faulty and phrase.stop - phrase.first > 1
        parts += [Piece(k, k + 1) for k in range(phrase.first, phrase.stop)] if split else [phrase]
    _hear(each, [part for part in parts if not part.fault], recognize)
    each.pieces = match(script, each.sounds, parts)
    if not shared:
        _check_share(each, script)


def _check_share(each: Recording, script: Script) -> None:
    """Refuse a text that explains little of the speech, and of which little is used."""
    good = [piece for piece in each.pieces if not piece.fault]
    used, total = (
        sum(len(spell_out(piece.text, each.language)) for piece in good),
        len(script.letters),
    )
    explained, speech = (sum(map(each.sounds.voiced, some)) for some in (good, each.pieces))
    if speech and used < total / 5 and explained <= speech / 5:
        advice = "Check the pair, and that the speech has pauses"
        if heard := " ".join(piece.heard for piece in each.pieces if piece.heard):
            advice = f"Check the pair and language=, or use a larger model. Heard: {quote(heard)}"
        raise DataError(
            f"{each.name} seems to be for another recording than {each.source}: only "
            f"{used / total:.0%} of it fits. {advice}."
        )


def _find_unread(script: Script, recordings: Sequence[Recording]) -> None:
    """List each run of words that no recording has, where the reader passed it."""
    held = [(piece, each) for each in recordings for piece in each.pieces if piece.words]
    held.sort(key=lambda pair: pair[0].words.start)
    reached, time, last = 0, 0.0, held[0][1] if held else recordings[0]
    for piece, each in [*held, (Piece(0, 1, words=range(len(script.words), 0)), None)]:
        if reached < piece.words.start and letters(text := script.text(reached, piece.words.start)):
            last.unread.append(Line(text, time, time))
        if each and piece.words.stop > reached:
            reached, time, last = piece.words.stop, each.sounds.span(piece)[1], each


def quote(text: str) -> str:
    """Return a text in quotation marks, shortened to go into a message."""
    text = " ".join(text.split())
    return repr(text if len(text) <= 200 else f"{text[:140]} … {text[-57:]}")
