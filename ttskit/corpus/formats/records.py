"""JSON manifests: NeMo's, Lhotse's and any other list of records."""

import json
import re
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from ttskit.audio.tars import plain_name
from ttskit.corpus.formats.kaldi import COMMAND
from ttskit.corpus.formats.paths import EXTENSION
from ttskit.corpus.formats.reading import Reading, columns_of, field_of, to_array, with_columns
from ttskit.corpus.formats.roles import ALIASES, plain, to_seconds
from ttskit.corpus.formats.shards import find_shar_audio
from ttskit.corpus.table import pc
from ttskit.errors import DataError
from ttskit.files import parse_json, read_blocks, read_json_records, read_lines, read_text
from ttskit.parallel import count_cores, map_ahead, thread_pool


def _parse_block(first: int, block: str) -> pa.Table:
    if not block.lstrip().startswith("{"):  # older pyarrow crashes on a leading null
        raise pa.ArrowInvalid("not a JSON object")
    data = block.encode()
    options = pa.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
    table = pa.json.read_json(pa.BufferReader(data), options)
    table.validate(full=True)  # and garbles a list that starts with one
    kinds = {field.name.lower(): str(field.type) for field in table.schema}
    if "timestamp[" in str(kinds.values()) or "double" in (kinds.get("id"), kinds.get("speaker")):
        raise pa.ArrowInvalid("strings were taken for dates, or long numbers were rounded")
    breaks = np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n"))  # without the GIL
    lines: Any = np.arange(first, first + breaks + 1)
    if len(lines) != len(table):
        lines = [number for number, line in enumerate(block.split("\n"), first) if line.strip()]
    return with_columns(table, _line=pa.array(lines, pa.int64()))


def _read_table(path: Path, reading: Reading) -> pa.Table:
    """Return the records, with a `_line` column.

    Arrow parses clean JSON Lines in threads. Whatever it refuses goes to Python's parser,
    which reads arrays and mixed types too, and names bad lines.
    """
    try:
        blocks = read_blocks(path, encoding=reading.encoding)
        with thread_pool() as pool:
            tables = list(map_ahead(pool, lambda b: _parse_block(*b), blocks, count_cores() + 2))
        return pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException:
        return _tabulate(read_json_records(path, encoding=reading.encoding, reject=reading.reject))


def _tabulate(numbered: Iterable[tuple[int, dict[str, Any]]]) -> pa.Table:
    records = [record | {"_line": line} for line, record in numbered]
    return pa.Table.from_struct_array(to_array(records)) if records else pa.table({})


def _read_object(path: Path, reading: Reading) -> pa.Table | None:
    """Return the rows of a file that is one object, or None for JSON Lines and arrays.

    It is a record, or holds a list of them, or maps each path or id to a text or a record.
    """
    if {".jsonl", ".ndjson"} & set(path.suffixes):
        return None
    lines = (line.strip() for _, line in read_lines(path, encoding=reading.encoding))
    first, second, *_ = *islice(filter(None, lines), 2), "", ""
    if not first.startswith("{") or second.startswith("{") or (second and first.endswith("}")):
        return None
    text = read_text(path, encoding=reading.encoding)
    whole = parse_json(text, path, reject=reading.reject)
    if not isinstance(whole, dict):
        return pa.table({})
    values = list(whole.values())
    paths = (re.search(EXTENSION, value) for value in values if isinstance(value, str))
    if len(values) == 1 and isinstance(values[0], list):
        records = values[0]
    elif reading.match(whole) or len(set(map(type, values)) - {type(None)}) != 1 or any(paths):
        records = [whole]
    else:  # as pairs, since a dict would drop a repeated key
        keys = [key for key, _ in json.loads(text, object_pairs_hook=list)]
        entries = ((key, whole[key]) for key in keys)
        records = [{"id": k} | (v if isinstance(v, dict) else {"text": v}) for k, v in entries]
    rows = records and all(isinstance(record, dict) for record in records)
    return _tabulate(enumerate(records, 1)) if rows else None


def is_sidecar(path: Path, reading: Reading) -> bool:
    """Tell whether a JSON file is one object that describes the audio of its name."""
    record = parse_json(read_text(path, encoding=reading.encoding), path, reject=lambda *_: None)
    return isinstance(record, dict) and not {"offset", "supervisions"} & record.keys()


def _start_at_zero(table: pa.Table, named: bool) -> pa.Table:
    """Among segments, a row with a duration and no offset starts at 0, as NeMo reads it.

    A row with an id and a file of its own stays whole: `Corpus.write` lists whole files so.
    """
    start = to_seconds(table["start"])
    lacking = np.isnan(start) & ~np.isnan(to_seconds(table["seconds"]))
    if lacking.any() and named:
        files = np.asarray(pc.rank(table["audio"].cast(pa.string()), tiebreaker="dense"), np.int64)
        lacking &= np.bincount(files)[files] > 1
    if not lacking.any() or np.isnan(start).all():
        return table
    return with_columns(table, start=np.where(lacking, 0, start))


def read_json(path: Path, reading: Reading) -> pa.Table:
    """Read any JSON manifest: Lhotse's if it has Lhotse's fields, else a row a record."""
    if (table := _read_object(path, reading)) is None:
        table = _read_table(path, reading)
    columns = columns_of(table)
    if {"sources", "sampling_rate"} <= columns.keys() and not reading.text:  # Lhotse's recordings
        cuts = pa.table({"recording": table.to_struct_array(), "_line": table["_line"]})
        return _join(path, table.to_struct_array(), cuts.to_struct_array(), reading)
    if "sources" in columns and "recordings" in path.name:
        return read_json(_sibling(path, "recordings", "supervisions"), reading)
    if {"supervisions", "tracks"} & columns.keys():
        return _read_cuts(path, table, reading)
    if "recording_id" in columns and "audio" not in reading.match(list(columns)):
        return _read_supervisions(path, table, reading)
    if "audio" in columns and pa.types.is_struct(columns["audio"].type):  # Hugging Face's form
        columns["audio"] = field_of(columns["audio"], "path")
    table = reading.table(path, np.asarray(columns.pop("_line", [])), columns)
    if {"audio", "start", "seconds"} <= set(table.column_names) and "end" not in table.column_names:
        return _start_at_zero(table, named="id" in table.column_names)
    return table


def _lengths(lists: Any) -> np.ndarray:
    return np.asarray(pc.list_value_length(lists).fill_null(0))


def _floats(records: Any, name: str, missing: float = np.nan) -> np.ndarray:
    return np.asarray(field_of(records, name, pa.float64()).fill_null(missing))


def _sibling(path: Path, old: str, new: str) -> Path:
    name = path.name.replace(old, new).removesuffix(".gz")
    for found in path.with_name(name), path.with_name(name + ".gz"):
        if old in path.name and found.is_file():
            return found
    raise DataError(f"{path} needs Lhotse's {new} beside it, named alike. Or pass the cuts.")


def _read_cuts(path: Path, table: pa.Table, reading: Reading) -> pa.Table:
    cuts = table.to_struct_array()
    supervisions = field_of(cuts, "supervisions", "list")
    counts = _lengths(supervisions)
    if not reading.text and not counts.any():  # each cut stands for its supervision
        spoken = table.select({"id", "duration", "channel"} & set(table.column_names))
        return _join(path, spoken.to_struct_array(), cuts, reading)
    for cut in cuts.filter(pa.array(counts == 0)).to_pylist():
        cause = "the cut is mixed or has no supervision. Save its audio and transcript first."
        reading.reject(path, cut["_line"], cause, str(cut.get("id")))
    cuts = cuts if (counts == 1).all() else cuts.take(np.repeat(np.arange(len(table)), counts))
    return _join(path, pc.list_flatten(supervisions), cuts, reading)


def _read_supervisions(path: Path, table: pa.Table, reading: Reading) -> pa.Table:
    listed = _read_table(_sibling(path, "supervisions", "recordings"), reading)
    recordings = listed.to_struct_array() if len(listed) else pa.nulls(0)
    ids = field_of(recordings, "id", pa.string())
    rows = pc.index_in(table["recording_id"].cast(pa.string()), ids)
    cuts = pa.table({"recording": recordings.take(rows), "_line": table["_line"]})
    return _join(path, table.to_struct_array(), cuts.to_struct_array(), reading)


def _pick_source(recording: Any, channel: Any, stored: str | None) -> tuple[str | None, str]:
    """Return the source of a supervision's channels and no others, or why there is none.

    `stored` is where a Shar archive keeps the audio of its cut.
    """
    if not isinstance(recording, dict) or not recording.get("sources"):
        return None, "its recording is not listed. Add it."
    if any('"name": "Resample"' not in json.dumps(t) for t in recording.get("transforms") or ()):
        return None, "its recording has transforms. Apply them with Lhotse's save_audios."
    wanted = str(channel).strip("[]")
    for source in filter(lambda source: isinstance(source, dict), recording["sources"]):
        held, kind = str(source.get("channels")).strip("[]").split(", "), source.get("type")
        whole = channel is None or ", ".join(held) == wanted
        if not whole and wanted not in held:
            continue
        if kind == "file" or (kind == "shar" and stored):
            file = (source.get("source") or "") if kind == "file" else stored
            return file if whole else f"{file}#channel={held.index(wanted)}", ""
        if kind == "shar":
            return None, "the tar beside it lacks its audio. Write the shard again."
        other = "its audio is not a file. Make one with Lhotse's save_audios."
        return None, COMMAND if kind == "command" else other
    return None, f"no file holds channels {wanted} alone. Make one with Lhotse's save_audios."


def _custom_columns(spoken: Any, cuts: Any) -> dict[str, Any]:
    """Return the `custom` fields, renamed where they would pass for the corpus's own columns."""
    columns: dict[str, Any] = {}
    for prefix, owner in ("custom_", spoken), ("cut_", cuts):
        custom = field_of(owner, "custom")
        for name in [f.name for f in custom.type] if pa.types.is_struct(custom.type) else ():
            taken = name in columns or plain(name) in ALIASES.keys() - {"normalized_text", "split"}
            columns[prefix * taken + name] = field_of(custom, name)
    return {name: values for name, values in columns.items() if name}


def _find_sources(path: Path, spoken: Any, cuts: Any, reading: Reading) -> tuple[Any, bool]:
    """Return each supervision's audio (null if it has none), and whether it lies in Shar's tar."""
    recordings = field_of(cuts, "recording")
    sources = field_of(recordings, "sources", "list")
    counts, first = _lengths(sources), pc.list_flatten(sources)
    if not (counts == 1).all():
        first = first.take(pa.array(np.cumsum(counts) - counts, mask=counts == 0))
    audio, kinds = field_of(first, "source", pa.string()), field_of(first, "type", pa.string())
    # A recording that is one mono file needs no look from Python.
    usual = (counts == 1) & (_lengths(field_of(first, "channels", "list")) == 1)
    usual &= _lengths(field_of(recordings, "transforms", "list")) == 0
    usual &= np.asarray(pc.equal(kinds, "file").fill_null(False))
    if usual.all():
        return audio.fill_null(""), False
    shar = pc.any(pc.equal(kinds, "shar")).as_py()
    stored = find_shar_audio(path, reading) if shar else {}
    paths, rows = audio.fill_null("").to_pylist(), np.flatnonzero(~usual)
    fields = [recordings, field_of(spoken, "channel"), field_of(spoken, "id")]
    fields += [field_of(cuts, "id"), field_of(cuts, "_line")]
    picked = (values.take(rows).to_pylist() for values in fields)
    for row, recording, channel, id, cut, line in zip(rows.tolist(), *picked):
        paths[row], cause = _pick_source(recording, channel, stored.get(plain_name(str(cut))))
        if cause:
            reading.reject(path, line, cause, str(id))
    return pa.array(paths, pa.string()), shar


def _join(path: Path, spoken: Any, cuts: Any, reading: Reading) -> pa.Table:
    """Return a row for each of Lhotse's supervisions, given the cut that holds each."""
    audio, shar = _find_sources(path, spoken, cuts, reading)
    start = np.round(_floats(spoken, "start", 0) + _floats(cuts, "start", 0), 9)
    seconds, total = _floats(spoken, "duration"), _floats(field_of(cuts, "recording"), "duration")
    start[(start == 0) & np.isclose(seconds, total, rtol=0, atol=1e-5)] = np.nan  # the whole file
    columns = _custom_columns(spoken, cuts) | ({"_id_from": audio} if shar else {})
    columns |= {name: field_of(spoken, name) for name in ("id", "text", "speaker", "language")}
    if not pa.types.is_null((gender := field_of(spoken, "gender")).type):
        columns["gender"] = gender
    columns |= {"audio": audio, "start": start, "seconds": seconds}
    table = reading.table(path, np.asarray(field_of(cuts, "_line")), columns)
    return table.filter(audio.is_valid()) if audio.null_count else table
