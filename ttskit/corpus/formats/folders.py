"""Corpora that are trees of folders: LibriSpeech, LibriTTS, VCTK, and texts beside audio."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from ttskit.corpus.formats.paths import AUDIO_FOLDERS, SPLIT, is_audio, nfc, walk
from ttskit.corpus.formats.reading import Reading, columns_of, to_array, with_columns
from ttskit.corpus.table import pc
from ttskit.errors import DataError
from ttskit.files import parse_json, read_lines, read_text
from ttskit.summaries import counted

SIDECARS = (".normalized.txt", ".txt", ".lab", ".TXT", ".LAB", ".json")  # the first text counts
_NOT_SPEAKERS = (*AUDIO_FOLDERS, "data", "dataset", "corpus", "raw", "mp3", "flac")
Clip = tuple[dict[str, str], list[str]]  # what its path says of a clip, and the files beside it
Load = Callable[[str], str]  # gives the text of such a file


def find_sidecars(audio: Path) -> list[str]:
    return [str(path) for path in map(audio.with_suffix, SIDECARS) if path.is_file()]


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
            cause = f"{counted(len(cells), 'field')} found, {len(names)} expected"
            reading.reject(path, number, f"{cause}. Give an id and its text.", cells[0])
    columns = {name: [cells[i].strip() for cells in rows.values()] for i, name in enumerate(names)}
    columns["audio"] = [str(path.parent / id) for id in columns["id"]]
    columns["speaker"] = [id.split("_" if tts else "-")[0] for id in columns["id"]]
    return reading.table(path, list(rows), {name: pa.array(v) for name, v in columns.items()})


def _read_record(files: list[str], load: Load) -> dict[str, Any]:
    """Return the fields of a clip's JSON file, with the text of its transcript if it has one."""
    texts = [file for file in files if not file.endswith(".json")]
    record = {"text": " ".join(load(texts[0]).split())} if texts else {}
    if files and files[-1].endswith(".json"):
        fields = parse_json(load(files[-1]), files[-1])
        if isinstance(fields, dict):
            return {"id" if key == "_id" else key: value for key, value in fields.items()} | record
        if not texts:
            raise DataError('not a JSON object. Write it as {"text": ...}.')
    return record


def read_clips(path: Path, clips: list[Clip], load: Load, reading: Reading) -> pa.Table:
    """Read clips that are described by files beside them, in a folder or a tar."""
    known, records, files = [], [], []
    for clip, found in clips:
        id = clip.get("id") or clip["_id_from"].rpartition("/")[2].rpartition(".")[0]
        if not found and reading.text:
            cause = "no transcript. Put one beside it, in a .txt or .json file of its name."
            reading.reject(clip["audio"], None, cause, id)
            continue
        try:
            records.append(_read_record(found, load))
        except DataError as error:
            file = next((file for file in found if str(error).startswith(file)), found[0])
            reading.reject(file, None, str(error).removeprefix(f"{file}, "), id)
            continue
        known.append(clip)
        files.append(found[0] if found else clip["audio"])
    if not records:
        return pa.table({})
    columns = columns_of(pa.Table.from_struct_array(to_array(records))) if any(records) else {}
    roles = reading.match(list(columns))
    # The clip is the file at hand, wherever its record says that it was kept or cut from.
    for name in (name for role in ("audio", "start", "end") for name in roles.pop(role, ())):
        columns[f"source_{name}"] = columns.pop(name)
    for role in known[0]:
        name, values = (roles.get(role) or [role])[0], pa.array([clip[role] for clip in known])
        stated = columns.get(name, pa.nulls(len(values)))
        columns[name] = pc.coalesce(stated.cast(pa.string()), values)
    table = reading.table(path, [None] * len(files), columns)
    return with_columns(table, _file=pa.array(files).dictionary_encode())


def read_pairs(folder: Path, reading: Reading, paths: list[Path] | None = None) -> pa.Table:
    """Read audio files that each have a `.txt`, `.lab` or `.json` file beside them.

    The speaker is the first subfolder that is not named for a split, or just for holding audio.
    """
    paths = paths or list(filter(is_audio, walk(folder)))
    unique = len({path.stem for path in paths}) == len(paths)
    clips = []
    for path in paths:
        below = path.relative_to(folder)
        splits = [name for name in below.parts[:-1] if SPLIT.fullmatch(name.lower())]
        names = [n for n in below.parts[:-1] if n not in splits and n.lower() not in _NOT_SPEAKERS]
        clip = {"id": path.stem if unique else below.with_suffix("").as_posix(), "audio": str(path)}
        clip |= {"speaker": "".join(names[:1]), "split": "".join(splits[:1])}
        clips.append((clip, find_sidecars(path)))
    table = read_clips(folder, clips, partial(read_text, encoding=reading.encoding), reading)
    unsplit = len(table) and not pc.max(table["split"]).as_py()
    return table.drop_columns("split") if unsplit else table


def is_vctk(folder: Path) -> bool:
    return (folder / "txt").is_dir() and any(folder.glob("wav48*"))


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
    rows = []
    for id, clip in clips.items():
        if id not in texts and reading.text:
            wanted = folder.joinpath("txt", *clip.relative_to(folder).parts[1:-1], f"{id}.txt")
            reading.reject(clip, None, f"no transcript. Write it in {wanted}.", id)
            continue
        speaker = "".join(texts.get(id, clip).relative_to(folder).parts[1:-1][:1])
        found = [str(texts[id])] if id in texts else []
        rows.append(({"id": id, "audio": str(clip), "speaker": speaker}, found))
    return read_clips(folder, rows, partial(read_text, encoding=reading.encoding), reading)
