"""From long recordings to a corpus of clips with their texts."""

import os
import re
import warnings
from collections.abc import Iterable
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ttskit.audio.pauses import Sounds, read_sounds
from ttskit.corpus import Corpus, Skipped
from ttskit.corpus.formats.paths import is_audio, walk
from ttskit.corpus.table import with_provenance
from ttskit.errors import DataError
from ttskit.features.extractors import Extractor
from ttskit.features.measuring import measure_clips
from ttskit.features.recognition import Asr, name_of, recognizer
from ttskit.files import StrPath, local_path
from ttskit.parallel import progress
from ttskit.segmenting import cutting
from ttskit.segmenting.cues import mark_pieces, place_cues
from ttskit.segmenting.cutting import Piece
from ttskit.segmenting.markup import join_lines
from ttskit.segmenting.matching import Script, judge, match, measure_room
from ttskit.segmenting.scripts import Line
from ttskit.segmenting.scripts import Script as Subtitles
from ttskit.segmenting.texts import find_text, index_texts, read_lines
from ttskit.text.languages import parse_language
from ttskit.text.spelling import letters, mismatch

Row = dict[str, Any]
Words = Script | list[Line] | None


def segment(
    recordings: StrPath | Iterable[StrPath] | Corpus,
    *,
    text: StrPath | Literal[False] | None = None,
    asr: Asr | None = None,
    language: str | None = None,
    speaker: str | None = None,
    min_seconds: float = 2,
    max_seconds: float = 15,
    encoding: str | None = None,
) -> Corpus:
    """Cut recordings in their pauses, and return the clips as rows with `start` and `end`.

    `recordings` is a file, a folder, a list of those, or a corpus. No audio is written.
    `text` is a script, a subtitle file, Audacity labels, or a folder of such files. By default,
    `talk.mp3` uses the `talk.srt`, `.vtt` or `.txt` beside it; `text=False` uses none.
    `asr` is a speech recogniser, as in `transcribe`. It is needed to cut by a script. It also
    checks subtitles, and writes the texts if there are none. The result's `skipped` lists each
    stretch that was left out, with its times and the reason.

    >>> import soundfile
    >>> tone, pause = np.sin(np.arange(48_000) / 9) / 2, np.zeros(16_000)
    >>> soundfile.write("talk.wav", np.concatenate([pause, tone, pause, tone, pause]), 16_000)
    >>> [(row["id"], row["start"], row["end"]) for row in segment("talk.wav")]
    [('talk_00000800_00004300', 0.8, 4.3), ('talk_00004800_00008300', 4.8, 8.3)]
    """
    if not 0 <= min_seconds < max_seconds:
        raise ValueError(
            f"Give 0 <= min_seconds < max_seconds, not {min_seconds} and {max_seconds}."
        )
    parse_language(language or "")  # an unknown one fails before any work
    recognize = None if asr is None else recognizer(asr)
    whole = recordings if isinstance(recordings, Corpus) else _list_recordings(recordings)
    given = {"language": language, "speaker": speaker}
    whole = whole.with_columns(**{name: value for name, value in given.items() if value})
    ready = np.zeros(len(whole), bool)  # rows of a corpus that are clips already
    if text is None:
        ready = whole["text"] != ""
        ready[ready] = whole[ready]["seconds"] <= max_seconds
    # Every text is read before any audio, so that a mistake in one shows at once.
    texts = _read_texts(whole[~ready], text, encoding, recognize is not None)

    rows, skipped = [], list(whole.skipped)
    with progress("Cutting", len(whole)) as bar:
        for number, (row, is_clip) in enumerate(zip(whole, ready)):
            row["number"] = number
            if is_clip:
                rows.append(row | {"transcribed": False})
            else:
                (sounds,) = read_sounds(row["audio"], [(row["start"], row["end"])], speech=False)
                row["whole"] = row["start"] is None and row["end"] is None  # so all cues are its
                row |= {"start": sounds.start, "end": sounds.end}
                pieces, unread = _find_pieces(
                    row, sounds, *texts[row["id"]], recognize, min_seconds, max_seconds
                )
                rows += [_to_row(row, sounds, piece) for piece in pieces if not piece.fault]
                skipped += _list_losses(row, sounds, pieces, unread)
            bar.update()
    if not rows:
        cause = f" The first stretch: {skipped[0].message}" if skipped else ""
        warnings.warn(f"No clip was kept: see `skipped`.{cause}", stacklevel=2)
    columns = _to_columns(rows, "id", "text", "start", "end")
    columns["mismatch"] = np.array([row.get("mismatch") for row in rows], float)
    if asr is not None:
        names = [name_of(asr) if row["transcribed"] else row.get("transcribed_by") for row in rows]
        columns["transcribed_by"] = [name or "" for name in names]
    parents = whole[[row["number"] for row in rows]]  # for `split` and the other columns
    return with_provenance(parents.with_columns(**columns), None, skipped)


def _to_columns(rows: list[Row], *names: str) -> dict[str, Any]:
    return {name: [row[name] for row in rows] for name in names}


def _list_recordings(recordings: StrPath | Iterable[StrPath]) -> Corpus:
    paths: list[Path] = []
    given = [recordings] if isinstance(recordings, str | os.PathLike) else recordings
    for path in map(local_path, given):
        found = list(filter(is_audio, walk(path))) if path.is_dir() else [path] * path.is_file()
        if not found:
            raise DataError(f"There is no recording at {path}. Give an audio file or its folder.")
        paths += found
    paths = list(dict.fromkeys(paths))
    names = [path.stem for path in paths]
    if len(set(names)) < len(names):
        top = os.path.commonpath(paths)
        names = [re.sub(r"[/\\.]", "_", os.path.relpath(path, top)) for path in paths]
    return Corpus({"id": names, "audio": paths})


def _read_texts(
    corpus: Corpus, text: StrPath | Literal[False] | None, encoding: str | None, can_hear: bool
) -> dict[str, tuple[Words, str]]:
    """Return each row's script or cues, and the name of their source, by its id."""

    @lru_cache(maxsize=1)  # a book's chapters may share one script
    def read(path: Path) -> Words:
        lines = read_lines(path, encoding)
        if lines and lines[0].start >= 0:
            return lines
        return Script("".join(line.text for line in lines if line.chance > 0.5))

    index, given = cache(index_texts), local_path(text) if text else None
    if given and not os.path.exists(given):
        raise DataError(f"text={_quote(str(text))} is no file or folder. Give a path.")
    texts: dict[str, tuple[Words, str]] = {}
    for row in corpus:
        recording, path = Path(row["audio"]), given
        words: Words = None
        if text is None and row["text"].strip():
            words = Script(row["text"])
        elif text is not False:
            if not given or given.is_dir():
                path = find_text(recording, index(given or recording.parent), row["language"])
            if given and not path:
                raise DataError(f"{given} has no {recording.stem}.srt, .vtt or .txt. Add one.")
            words = read(path) if path else None
        name = str(path or f"The text of {row['id']!r}")
        if isinstance(words, list) and path == given and len(set(corpus["audio"])) > 1:
            raise DataError(f"{name} has the times of one recording. Give text= a folder.")
        if isinstance(words, Script) and not words.words:
            raise DataError(f"{name} holds no words. Fill it, or pass text=False.")
        if isinstance(words, Script) and not can_hear:
            advice = f"{name} is a script, and finding its words needs asr='openai/whisper-small'"
            if given or not path:
                raise DataError(f"{advice} or another recogniser. To do without, pass text=False.")
            warnings.warn(f"{advice} or another recogniser. Texts are left empty.", stacklevel=3)
            words = None
        texts[row["id"]] = words, name
    return texts


def _find_pieces(
    row: Row,
    sounds: Sounds,
    words: Words,
    name: str,
    recognize: Extractor | None,
    shortest: float,
    longest: float,
) -> tuple[list[Piece], list[Line]]:
    """Return one recording's clips and faulty stretches, and the text that is in none of them."""

    def hear(pieces: list[Piece]) -> list[Piece]:
        if recognize is None:
            return pieces
        fresh = [piece for piece in pieces if piece.heard is None and not piece.fault]
        rows = [_to_row(row, sounds, piece) for piece in fresh]
        clips = Corpus(_to_columns(rows, "id", "audio", "language", "start", "end"))
        found = measure_clips(clips, {"heard": recognize}, label="Listening")
        for piece, heard in zip(fresh, found["heard"]):
            piece.heard = heard
        return pieces

    def check_fit(pieces: list[Piece], total: int) -> None:
        """Refuse a text that explains little of the speech, and of which little is used."""
        good = [piece for piece in pieces if not piece.fault]
        used = sum(len(letters(piece.text)) for piece in good)
        explained, speech = (sum(map(sounds.voiced, some)) for some in (good, pieces))
        if used < total / 5 and explained <= speech / 5:
            advice = "Check the pair, and that the speech has pauses"
            if heard := " ".join(piece.heard for piece in pieces if piece.heard):
                advice = (
                    f"Check the pair and language=, or use a larger model. Heard: {_quote(heard)}"
                )
            raise DataError(
                f"{name} seems to be for another recording than {row['audio']}: only "
                f"{used / total:.0%} of it fits. {advice}."
            )

    if isinstance(words, Script):
        # Phrases are heard one by one, so that a fault costs little, and are joined afterwards.
        phrases = hear(cutting.cut_in_pauses(sounds, 0, longest, pause=0.35))
        pieces, unread = match(words, sounds, phrases)
        if len(phrases) > 30:  # enough to tell, and a second hearing would take long
            check_fit(pieces, len(words.letters))
        if any(piece.fault for piece in pieces):
            pieces, unread = match(words, sounds, hear(_split_faulty(phrases, pieces)))
        check_fit(pieces, len(words.letters))
        return cutting.group(sounds, pieces, shortest, longest), unread

    cues = [cue for cue in words or () if row["whole"] or row["start"] <= cue.start < row["end"]]
    if words:
        pieces, unread = place_cues(sounds, subtitles := Subtitles(cues))
        mark_pieces(subtitles, pieces)
    else:
        pieces, unread = cutting.cut_in_pauses(sounds, shortest, longest, pause=0.5), []
    hear(pieces)
    for piece, room in zip(pieces, measure_room(sounds, pieces)):
        if not piece.text.strip() and piece.heard is not None:
            piece.text, piece.transcribed = piece.heard + " ", True
            if not letters(re.sub(r"\[.*?\]|\(.*?\)|\*.*?\*", "", piece.heard)):  # "[Music]"
                piece.fault = "no speech", "no words were heard."
        if piece.text.strip() and not piece.fault:
            piece.fault = judge(piece, room, limit=0.4)
    if words:
        check_fit(pieces, sum(len(letters(cue.text)) for cue in cues))
        ends = sum(cutting.break_after(cue.text.strip()) > 0 for cue in cues if cue.chance == 1)
        met = sum(cutting.break_after(piece.text.strip()) > 0 for piece in pieces)
        if recognize is None and ends >= 8 and met < 0.75 * ends:  # as many as by chance
            warnings.warn(
                f"Only {met} of the {ends} phrases in {name} end at a pause of {row['audio']}. It "
                "may be out of step, or for another recording. Give asr= to check its words.",
                stacklevel=3,
            )
        pieces = cutting.group(sounds, pieces, shortest, longest)
    return pieces, unread


def _split_faulty(phrases: list[Piece], matched: list[Piece]) -> list[Piece]:
    """Cut the phrases that did not match at all their pauses, since a part of each may be sound."""
    faulty = {i for piece in matched if piece.fault for i in range(piece.first, piece.stop)}
    parts = []
    for phrase in phrases:
        if phrase.first in faulty and phrase.stop - phrase.first > 1:
            parts += [Piece(i, i + 1) for i in range(phrase.first, phrase.stop)]
        else:
            parts.append(phrase)
    return parts


def _quote(text: str) -> str:
    text = " ".join(text.split())
    return repr(text if len(text) <= 200 else f"{text[:140]} … {text[-57:]}")


def _name(row: Row, start: float, end: float) -> str:
    """Return an id with both times, so that a review's decision never meets another cut."""
    return f"{row['id']}_{round(start * 1000):08d}_{round(end * 1000):08d}"


def _to_row(row: Row, sounds: Sounds, piece: Piece) -> Row:
    start, end = sounds.span(piece)
    clip = dict(row, id=_name(row, start, end), start=start, end=end, mismatch=np.nan)
    if piece.heard is not None and not piece.transcribed:
        clip["mismatch"] = mismatch(piece.text, piece.heard, row["language"])
    return clip | {"text": join_lines(piece.text), "transcribed": piece.transcribed}


def _list_losses(
    row: Row, sounds: Sounds, pieces: list[Piece], unread: list[Line]
) -> list[Skipped]:
    losses = [
        (cue.start, cue.start, "unread text", f"nothing was heard of {_quote(cue.text)}.")
        for cue in unread
    ]
    for piece in pieces:
        if piece.fault:
            quotes = {"Text": piece.text.strip(), "Heard": piece.heard}
            told = "".join(f" {key}: {_quote(v)}" for key, v in quotes.items() if v)
            losses.append((*sounds.span(piece), piece.fault[0], piece.fault[1] + told))
    for start, end in zip([row["start"], *sounds.ends], [*sounds.starts, row["end"]]):
        if end - start > cutting.MAX_PAUSE or not pieces:
            losses.append((float(start), float(end), "no speech", "silence, or a steady sound."))
    skipped = []
    for start, end, kind, why in sorted(losses):
        id = _name(row, start, end)
        message = f"{start:.2f} to {end:.2f} s: {why}"
        skipped.append(Skipped(id, kind, row["audio"], None, message, start, end))
    return skipped
