"""Layouts told by their folders: LibriSpeech, LibriTTS, VCTK, and text files beside audio."""

from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa

from ttskit.corpus.formats.paths import AUDIO_FOLDERS, is_audio, nfc, walk
from ttskit.corpus.formats.reading import Reading
from ttskit.errors import DataError
from ttskit.files import read_lines, read_text


def find_transcript(audio: Path) -> Path | None:
    paths = map(audio.with_suffix, (".normalized.txt", ".txt", ".lab", ".TXT", ".LAB"))
    return next((path for path in paths if path.is_file()), None)


def read_chapter(path: Path, reading: Reading) -> pa.Table:
    """Read LibriSpeech's `ID TEXT` lines, or LibriTTS's `ID<tab>raw<tab>normalized` ones."""
    tts = ".tsv" in path.suffixes
    names = ["id", "text", "normalized_text"] if tts else ["id", "text"]
    rows = {}
    for number, line in read_lines(path, encoding=reading.encoding):
        cells = line.split("\t") if tts else line.split(maxsplit=1)
        if len(cells) == len(names):
            rows[number] = cells
        elif line.strip():
            cause = f"{len(cells)} fields found, {len(names)} expected. Give an id and its text."
            reading.reject(path, number, cause, cells[0])
    columns = {name: [cells[i].strip() for cells in rows.values()] for i, name in enumerate(names)}
    columns["audio"] = [str(path.parent / id) for id in columns["id"]]
    columns["speaker"] = [id.split("_" if tts else "-")[0] for id in columns["id"]]
    return reading.table(path, list(rows), {name: pa.array(v) for name, v in columns.items()})


def _read_texts(
    folder: Path, pairs: Iterable[tuple[str, Path, Path | None]], reading: Reading
) -> pa.Table:
    """Read rows of an id, an audio file and a text file. A subfolder is a speaker."""
    rows = []
    for id, audio, text in pairs:
        if text is None:
            reading.reject(audio, None, "no transcript. Write one in a .txt file of its name.", id)
            continue
        try:
            words = " ".join(read_text(text, encoding=reading.encoding).split())
        except DataError as error:
            reading.reject(text, None, str(error).removeprefix(f"{text}, "), id)
            continue
        parents = [
            name for name in text.relative_to(folder).parts[:-1] if name not in AUDIO_FOLDERS
        ]
        rows.append((id, str(audio), words, parents[0] if parents else "", str(text)))
    if not rows:
        return pa.table({})
    table = pa.table(dict(zip(("id", "audio", "text", "speaker", "_file"), zip(*rows))))
    return table.append_column("_line", pa.nulls(len(rows), pa.int64()))


def read_pairs(folder: Path, reading: Reading) -> pa.Table:
    """Read audio files that each have a `.txt` or `.lab` file beside them."""
    clips = list(filter(is_audio, walk(folder)))
    unique = len({clip.stem for clip in clips}) == len(clips)
    ids = [c.stem if unique else c.relative_to(folder).with_suffix("").as_posix() for c in clips]
    return _read_texts(folder, zip(ids, clips, map(find_transcript, clips)), reading)


def read_vctk(folder: Path, reading: Reading) -> pa.Table:
    """Read `txt/` with `wav48/`, or with the first microphone of release 0.92."""
    texts = {nfc(path.stem): path for path in walk(folder / "txt") if path.suffix == ".txt"}
    clips = {
        nfc(path.stem.removesuffix("_mic1")): path
        for audio in sorted(folder.glob("wav48*"))
        for path in walk(audio)
        if is_audio(path) and not path.stem.endswith("_mic2")
    }
    for id in sorted(texts.keys() - clips.keys()):
        reading.reject(texts[id], None, f"no audio of this name in {folder}. Add it.", id)
    pairs = ((id, clip, texts.get(id)) for id, clip in clips.items())
    return _read_texts(folder / "txt", pairs, reading)
