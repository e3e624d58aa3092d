"""Tar shards, read in place: WebDataset, Emilia and Lhotse Shar. Nothing is unpacked."""

import re
from pathlib import Path

import pyarrow as pa

from ttskit.audio import tars
from ttskit.corpus.formats.folders import SIDECARS, read_clips
from ttskit.corpus.formats.paths import EXTENSION
from ttskit.corpus.formats.reading import NO_TEXT, Reading
from ttskit.errors import DataError
from ttskit.files import decode_text

_HIDDEN = re.compile(r"(^|/)(\.|__MACOSX/|__\w+__(/|$))")  # the last is WebDataset's metadata
_ABOUT = re.compile(r"(?i)(^|/)(readme|licen[cs]e)[^/]*$")


def _key(name: str) -> str:
    """Return a member's name up to the first dot of its file name, as WebDataset groups them."""
    folder, slash, file = name.rpartition("/")
    return folder + slash + file.partition(".")[0]


def _list_members(path: Path, reading: Reading) -> list[str]:
    try:
        return [name for name in tars.members(path) if not _HIDDEN.search(name)]
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}. Check it.") from error
    except DataError as error:
        reading.reject(path, None, str(error).removeprefix(f"{path} "))
        return []


def read(path: Path, reading: Reading) -> pa.Table:
    """Read a tar in which each audio file has a `.txt` or a `.json` of its name."""
    names = _list_members(path, reading)
    texts = dict.fromkeys(name for name in names if name.endswith(SIDECARS))
    clips = {}
    for name in filter(re.compile(EXTENSION).search, names):
        for stem in name.rpartition(".")[0], _key(name):  # `a.1.wav` and `a.mic.wav`
            clips[name] = [stem + end for end in SIDECARS if stem + end in texts]
            if clips[name]:
                break
    if names and not any(clips.values() if reading.text else clips):
        raise DataError(
            f"{path} holds no audio with a .txt or .json file of its name. If it is the archive "
            f"of a corpus, unpack it and pass the folder. {NO_TEXT}"
        )
    keys, used = set(map(_key, clips)), {name for found in clips.values() for name in found}
    for name in texts:
        # Beside a clip's transcript there may be further notes, such as `a.original.txt`.
        further = _key(name) in keys and not re.search(r"\.\d+\.\w+$", name)
        if name not in used and not further and not _ABOUT.search(name):
            cause = "no audio of its name in this tar. Pack the two together."
            reading.reject(f"{path}#{name}", None, cause, _key(name))
    wanted = [name for name in texts if name in used]
    data = dict(zip((f"{path}#{name}" for name in wanted), tars.read_members(path, wanted)))
    rows, folder = [], path.as_posix()
    for name, found in clips.items():
        clip = {"audio": f"{path}#{name}", "_id_from": f"{folder}/{name}"}
        rows.append((clip, [f"{path}#{text}" for text in found]))
    return read_clips(path, rows, lambda f: decode_text(data[f], f, reading.encoding), reading)


def find_shar_audio(cuts: Path, reading: Reading) -> dict[str, str]:
    """Return each cut's source in the tar that Lhotse's Shar keeps beside a file of cuts."""
    path = cuts.with_name(re.sub(r"^cuts(.*)\.jsonl?(\.gz)?$", r"recording\1.tar", cuts.name))
    if path == cuts or not path.is_file():
        raise DataError(f"{cuts} needs its recording.tar of the same number beside it. Copy it.")
    names = (name.rpartition(".") for name in _list_members(path, reading))
    others = ("json", "nodata", "nometa")  # the last two mark a cut that has no recording
    return {id: f"{path}#{id}.{ending}" for id, _, ending in names if ending not in others}
