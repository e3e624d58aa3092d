"""From long recordings to a corpus of clips with their texts."""

import os
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Literal

import numpy as np

from ttskit.audio.pauses import read_sounds
from ttskit.audio.sources import split_channel
from ttskit.corpus import Corpus, Skipped
from ttskit.corpus.formats.paths import is_audio, walk
from ttskit.corpus.table import with_provenance
from ttskit.errors import DataError
from ttskit.features.recognition import Asr, name_of, recognizer
from ttskit.features.speakers import Embed, check_count, name_voices
from ttskit.files import StrPath, local_path
from ttskit.parallel import progress
from ttskit.segmenting.cutting import MAX_PAUSE
from ttskit.segmenting.markup import join_lines, parse_script
from ttskit.segmenting.placing import Recording, place, quote
from ttskit.segmenting.scripts import Script
from ttskit.segmenting.texts import find_text, index_texts, read_lines
from ttskit.segmenting.turns import find_turns
from ttskit.text.languages import parse_language
from ttskit.text.spelling import mismatch


def segment(
    recordings: StrPath | Iterable[StrPath] | Corpus,
    *,
    text: StrPath | Literal[False] | None = None,
    asr: Asr | None = None,
    language: str | None = None,
    speaker: str | None = None,
    speakers: int | None = None,
    embed: Embed = None,
    speech: bool = True,
    min_seconds: float = 2,
    max_seconds: float = 15,
    encoding: str | None = None,
) -> Corpus:
    """Cut recordings in their pauses, and return the clips as rows with `start` and `end`.

    `recordings` is a file, a folder, a list of those, or a corpus. No audio is written.
    `text` is a script, a subtitle file, Audacity labels, or a folder of such files. By default,
    `talk.mp3` uses the `talk.srt`, `.vtt` or `.txt` beside it; `text=False` uses none. The words
    are found by a model that is learnt from the recordings, which takes a minute of speech.
    `asr` is a speech recogniser, as in `transcribe`. It checks the texts, or writes them.

    A clip holds one voice. `speaker` names the only one, `speakers` gives their number, and
    `embed` is a speaker model, as in `find_speakers`. `speech=False` cuts any sound by its level.
    The result's `skipped` lists each stretch that was left out, with its times and the reason.

    >>> import soundfile, ttskit as tk
    >>> demo = tk.demo_corpus()[:30]
    >>> waves = [np.pad(demo.load_audio(i, 16_000)[0], 4_000) for i in range(len(demo))]
    >>> soundfile.write("talk.wav", np.concatenate(waves), 16_000)
    >>> _ = Path("talk.txt").write_text(" ".join(demo["text"]))
    >>> segment("talk.wav", text="talk.txt")[0]["text"] == demo[0]["text"]
    True
    """
    if not 0 <= min_seconds < max_seconds:
        raise ValueError(
            f"Give 0 <= min_seconds < max_seconds, not {min_seconds} and {max_seconds}."
        )
    check_count(speakers)
    if speaker and (speakers or 1) > 1:
        raise ValueError(f"speaker={speaker!r} means one voice, not speakers={speakers}. Give one.")
    parse_language(language or "")  # an unknown one fails before any work
    recognize = None if asr is None else recognizer(asr)
    whole = recordings if isinstance(recordings, Corpus) else _list_recordings(recordings)
    given = {"language": language, "speaker": speaker}
    whole = whole.with_columns(**{name: value for name, value in given.items() if value})
    ready = np.zeros(len(whole), bool)  # rows of a corpus that are clips already
    if text is None:
        ready = whole["text"] != ""
        ready[ready] = whole[ready]["seconds"] <= max_seconds
    long = whole[~ready]

    # Every text is read before any audio, so that a mistake in one shows at once.
    found = _read_texts(long, text, encoding)
    _find_sounds(long, found, speech)
    unnamed = [
        each for each, name in zip(found, long["speaker"]) if not name or (speakers or 0) > 1
    ]
    if speech or speakers:
        sources, sounds = [each.source for each in unnamed], [each.sounds for each in unnamed]
        for each, turns in zip(unnamed, find_turns(sources, sounds, speakers, embed)):
            each.sounds = turns
    place(found, recognize, min_seconds, max_seconds, speech)

    corpus = _collect(whole, found, None if asr is None else name_of(asr))
    corpus = _name_speakers(corpus, unnamed)
    skipped = [*whole.skipped, *(lost for each in found for lost in _list_losses(each))]
    if silent := [each.source for each in found if len(each.sounds.other) and not each.pieces]:
        advice = "To cut singing or other sounds by their level, pass speech=False."
        warnings.warn(f"{silent[0]} has sound but no speech. {advice}", stacklevel=2)
    elif not len(corpus):
        cause = f" The first stretch: {skipped[0].message}" if skipped else ""
        warnings.warn(f"No clip was kept: see `skipped`.{cause}", stacklevel=2)
    return with_provenance(corpus, None, skipped)


def _list_recordings(recordings: StrPath | Iterable[StrPath]) -> Corpus:
    paths: list[Path] = []
    given = [recordings] if isinstance(recordings, str | os.PathLike) else recordings
    for path in map(local_path, given):
        found = [path] * _file_of(path).is_file()
        if not (found := found or (list(filter(is_audio, walk(path))) if path.is_dir() else [])):
            raise DataError(f"There is no recording at {path}. Give an audio file or its folder.")
        paths += found
    paths = list(dict.fromkeys(paths))
    parts = (split_channel(path.name) for path in paths)
    names = [Path(file).stem + ("" if n is None else f"_channel{n}") for file, n in parts]
    if len(set(names)) < len(names):
        top = os.path.commonpath(paths)
        names = [re.sub(r"[/\\.#=]", "_", os.path.relpath(path, top)) for path in paths]
    return Corpus({"id": names, "audio": paths})


def _file_of(source: StrPath) -> Path:
    return Path(split_channel(str(source))[0])


def _read_texts(
    corpus: Corpus, text: StrPath | Literal[False] | None, encoding: str | None
) -> list[Recording]:
    """Return each row with its script or cues. A book's chapters share one `Script`."""
    read = cache(lambda path, language: Script(read_lines(path, encoding), language))
    index, given = cache(index_texts), local_path(text) if text else None
    if given and not os.path.exists(given):
        raise DataError(f"text={quote(str(text))} is no file or folder. Give a path.")
    recordings = []
    for row in corpus:
        file, path, language, script = _file_of(row["audio"]), given, row["language"], None
        if text is None and row["text"].strip():
            script = Script(parse_script(row["text"]), language)
        elif text is not False:
            if not given or given.is_dir():
                path = find_text(file, index(given or file.parent), language)
            if given and not path:
                raise DataError(f"{given} has no {file.stem}.srt, .vtt or .txt. Add one.")
            script = read(path, language) if path else None
        name = str(path or f"The text of {row['id']!r}")
        if script and script.timed:
            if path == given and len(set(map(_file_of, corpus["audio"]))) > 1:
                raise DataError(f"{name} has the times of one recording. Give text= a folder.")
            start, end = row["start"] or 0, row["end"] or np.inf
            script = Script([cue for cue in script.lines if start <= cue.start < end], language)
            script.timed = True  # even if no cue is left
        elif script and not script.words:
            raise DataError(f"{name} holds no words. Fill it, or pass text=False.")
        asked = bool(given or not path)
        recordings.append(Recording(row["id"], row["audio"], language, script, name, asked))
    return recordings


def _find_sounds(corpus: Corpus, recordings: Sequence[Recording], speech: bool) -> None:
    """Give each recording its sounds, reading each source once."""
    rows = defaultdict(list)
    for each, row in zip(recordings, corpus):
        rows[each.source].append((each, (row["start"], row["end"])))
    with progress("Finding the speech", len(rows)) as bar:
        for source, pairs in rows.items():
            sharing, spans = zip(*pairs)
            for each, sounds in zip(sharing, read_sounds(source, spans, speech)):
                each.sounds = sounds
            bar.update()


def _collect(whole: Corpus, recordings: Sequence[Recording], asr: str | None) -> Corpus:
    """Return the clips in the order of their rows, each with its row's other columns."""
    cut, rows = {each.id: each for each in recordings}, []
    for number, row in enumerate(whole):
        row = {"mismatch": None, "transcribed_by": "", **row, "number": number}
        if not (each := cut.get(row["id"])):
            rows.append(row)
            continue
        for piece in (piece for piece in each.pieces if not piece.fault):
            start, end = each.sounds.span(piece)
            clip = dict(row, id=_name(each, start, end), start=start, end=end, mismatch=None)
            if piece.transcribed:
                clip["transcribed_by"] = asr
            elif piece.heard is not None:
                clip["mismatch"] = mismatch(piece.text, piece.heard, each.language)
            rows.append(clip | {"text": join_lines(piece.text)})
    names = ["id", "text", "start", "end", *["transcribed_by"] * bool(asr)]
    columns = {name: [row[name] for row in rows] for name in names}
    mismatches = np.array([row["mismatch"] for row in rows], float)
    return whole[[row["number"] for row in rows]].with_columns(**columns, mismatch=mismatches)


def _name_speakers(corpus: Corpus, recordings: Sequence[Recording]) -> Corpus:
    """Give these recordings' clips the text's name for their speaker, or else for their voice."""
    places = {id: i for i, id in enumerate(corpus["id"])}
    voices, names = np.full(len(corpus), -1), np.full(len(corpus), "", object)
    for each in recordings:
        for piece in (piece for piece in each.pieces if not piece.fault):
            i = places[_name(each, *each.sounds.span(piece))]
            voices[i], names[i] = each.sounds.voices[piece.first], piece.speaker
    if voices.max(initial=0) > 0:
        for voice in set(voices[names != ""]):
            ((name, _),) = Counter(names[(voices == voice) & (names != "")]).most_common(1)
            names[(voices == voice) & (names == "")] = name
    names, voices = (
        np.where(names == "", corpus["speaker"], names),
        np.where(names == "", voices, -1),
    )
    if any(each.sounds.voices.max(initial=0) for each in recordings) and (voices >= 0).any():
        corpus = name_voices(corpus, voices)
        names = np.where(voices < 0, names, corpus["speaker"])
    return corpus.with_columns(speaker=list(names))


def _name(each: Recording, start: float, end: float) -> str:
    """Return an id with both times, so that a review's decision never meets another cut."""
    return f"{each.id}_{round(start * 1000):08d}_{round(end * 1000):08d}"


def _list_losses(each: Recording) -> list[Skipped]:
    sounds = each.sounds
    losses = [
        (line.start, line.start, "unread text", f"no sound was found to fit {quote(line.text)}.")
        for line in each.unread
    ]
    for piece in each.pieces:
        if piece.fault:
            quotes = {"Text": piece.text.strip(), "Heard": piece.heard}
            told = "".join(f" {key}: {quote(v)}" for key, v in quotes.items() if v)
            losses.append((*sounds.span(piece), piece.fault[0], piece.fault[1] + told))
    for start, end in zip([sounds.start, *sounds.ends], [*sounds.starts, sounds.end]):
        if end - start > MAX_PAUSE or not each.pieces:
            losses.append((float(start), float(end), "no speech", "silence, music or noise."))
    skipped = []
    for start, end, kind, why in sorted(losses):
        message = f"{start:.2f} to {end:.2f} s: {why}"
        skipped.append(
            Skipped(_name(each, start, end), kind, each.source, None, message, start, end)
        )
    return skipped
