"""A Kaldi data folder: `wav.scp` and `text`, with `segments` and `utt2*` files if present."""

import re
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from ttskit.corpus.formats.paths import nfc
from ttskit.corpus.formats.reading import Reading
from ttskit.errors import DataError
from ttskit.files import read_lines

COMMAND = "its audio is a command, and commands are not run. Run it, and list the file it makes."
_OPTIONAL = {"speaker": "utt2spk", "language": "utt2lang", "seconds": "utt2dur"}


def _read_map(path: Path, reading: Reading) -> dict[str, tuple[int, str]]:
    """Return the line number and the value of each key."""
    entries: dict[str, tuple[int, str]] = {}
    for number, line in read_lines(path, encoding=reading.encoding):
        key, value, *_ = *nfc(line).split(maxsplit=1), "", ""
        if key in entries:
            cause = f"duplicate id, also at line {entries[key][0]}. Remove or rename one."
            reading.reject(path, number, cause, key, "repeated id")
        elif key:
            entries[key] = number, value.strip()
    return entries


def _read_sides(
    path: Path, recordings: dict[str, tuple[int, str]], reading: Reading
) -> dict[str, str]:
    """Return the channel of each recording that `reco2file_and_channel` makes one side of a file.

    A side that has been saved as a file of its own has no channels left to choose from.
    """
    uses, sides = Counter(source for _, source in recordings.values()), {}
    entries = {id: value.split() for id, (_, value) in _read_map(path, reading).items()}
    numbers = "01" if any(fields[1:] == ["0"] for fields in entries.values()) else "12"
    for id in entries.keys() & recordings.keys():
        (file, side, *_), source = (*entries[id], "", ""), recordings[id][1]
        if uses[source] > 1 or Path(source).stem == file != id:
            sides[id] = str(numbers.index(side)) if side in list(numbers) else side
    return sides


def find_entries(index: Path, what: str, encoding: str | None) -> tuple[Path, dict[int, int]]:
    """Return the file that gives a row's "text", "seconds" or "path", and its line for each row.

    Rows are told by their lines in `index`, which is `segments` or `wav.scp`.
    """
    file = index.with_name({"text": "text", "seconds": "utt2dur", "path": "wav.scp"}[what])
    reading, lines = Reading(errors="skip", encoding=encoding), {}
    with suppress(DataError, OSError):  # gone since, or in an encoding that was not passed on
        entries = _read_map(file, reading)
        for id, (line, value) in _read_map(index, reading).items():
            key = (value.split() or [id])[0] if what == "path" and file != index else id
            if key in entries:
                lines[line] = entries[key][0]
    return file, lines


def read(path: Path, reading: Reading) -> pa.Table:
    folder, segmented = path.parent, (path.parent / "segments").is_file()
    index = folder / "segments" if segmented else path
    recordings, transcribed = _read_map(path, reading), reading.text or (folder / "text").is_file()
    texts = _read_map(folder / "text", reading) if transcribed else {}
    utterances = _read_map(index, reading) if segmented else recordings
    listed = folder / "reco2file_and_channel"
    sides = _read_sides(listed, recordings, reading) if listed.is_file() else {}
    rows, lines = [], []
    for id, (line, value) in utterances.items():
        recording, *times = (value.split() or [""]) if segmented else (id, "", "")
        source_line, source = recordings.get(recording, (0, ""))
        channel = times.pop() if len(times) == 3 else sides.get(recording, "")
        channel = {"A": "0", "B": "1"}.get(channel.upper(), channel)
        if len(times) != 2:
            reading.reject(index, line, "expected an id, a recording, a start and an end.", id)
        elif not re.fullmatch("[0-9]*", channel):
            reading.reject(index, line, f"its channel is {channel!r}. Give A, B or a number.", id)
        elif not source_line:
            reading.reject(index, line, f"{path} lacks recording {recording!r}. Add it.", id)
        elif source.endswith("|"):
            reading.reject(path, source_line, COMMAND, id)
        elif re.search(r"\.ark:\d+$", source):
            reading.reject(path, source_line, "its audio is in an archive. Unpack it to WAV.", id)
        elif id not in texts and reading.text:
            cause = f"no transcript for line {line} of {index.name}. Add it."
            reading.reject(folder / "text", None, cause, id)
        else:
            end = "" if re.fullmatch(r"-1(\.0*)?", times[1]) else times[1]  # -1: to the end
            source += f"#channel={int(channel)}" if channel else ""
            rows.append((id, source, texts.get(id, (0, ""))[1], times[0], end))
            lines.append(line)
    for id in texts:
        if id not in utterances:
            reading.reject(folder / "text", texts[id][0], f"{index} lacks it. Add it.", id)
    columns = dict(zip(("id", "audio", "text", "start", "end"), map(pa.array, zip(*rows))))
    for name, file in _OPTIONAL.items():
        if (folder / file).is_file():
            values = _read_map(folder / file, reading)
            columns[name] = pa.array([values.get(row[0], (0, ""))[1] for row in rows])
    return reading.table(index, lines, columns)
