"""Records with named fields: NeMo and other JSON manifests, Lhotse, and Parquet."""

import json
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from ttskit.corpus.formats.kaldi import COMMAND
from ttskit.corpus.formats.reading import Reading, columns_of, to_array
from ttskit.corpus.table import pc
from ttskit.errors import DataError
from ttskit.files import read_blocks, read_json_records
from ttskit.parallel import count_cores, thread_pool


def _parse_block(first: int, block: str) -> pa.Table:
    if not block.lstrip().startswith("{"):  # pyarrow 15 crashes on a leading null
        raise pa.ArrowInvalid("not a JSON object")
    data = block.encode()
    options = pa.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
    table = pa.json.read_json(pa.BufferReader(data), options)
    table.validate(full=True)  # and garbles a list that starts with one
    kinds = {field.name.lower(): str(field.type) for field in table.schema}
    if "timestamp[" in str(kinds.values()) or "double" in (kinds.get("id"), kinds.get("speaker")):
        raise pa.ArrowInvalid("strings were taken for dates, or long numbers were rounded")
    lines: Any = np.arange(first, first + block.count("\n") + 1)
    if len(lines) != len(table):
        lines = [number for number, line in enumerate(block.split("\n"), first) if line.strip()]
    return pa.table(columns_of(table) | {"_line": pa.array(lines, pa.int64())})


def _read_table(path: Path, reading: Reading) -> pa.Table:
    """Return the records, with a `_line` column.

    Arrow parses clean JSON Lines in threads. Whatever it refuses goes to Python's parser,
    which reads arrays and mixed types too, and names bad lines.
    """
    try:
        with thread_pool() as pool:
            parts: list[Future[pa.Table]] = []
            for first, block in read_blocks(path, encoding=reading.encoding):
                if len(parts) > count_cores():
                    parts[-count_cores() - 1].result()  # read no further ahead than this
                parts.append(pool.submit(_parse_block, first, block))
            tables = [part.result() for part in parts]
        return pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException:
        found = read_json_records(path, encoding=reading.encoding, reject=reading.reject)
        records = [record | {"_line": line} for line, record in found]
    return pa.Table.from_struct_array(to_array(records)) if records else pa.table({})


def read_json(path: Path, reading: Reading) -> pa.Table:
    """Read JSON Lines or a JSON array: Lhotse's if it has Lhotse's fields, else a row a record."""
    table = _read_table(path, reading)
    columns = columns_of(table)
    if "sources" in columns and "recordings" in path.name:
        return read_json(_sibling(path, "recordings", "supervisions"), reading)
    if {"supervisions", "tracks"} & columns.keys():
        return _read_cuts(path, table, reading)
    if "recording_id" in columns and "audio" not in reading.match(list(columns)):
        return _read_supervisions(path, table, reading)
    if "audio" in columns and pa.types.is_struct(columns["audio"].type):  # Hugging Face's form
        columns["audio"] = _get(columns["audio"], "path")
    return reading.table(path, np.asarray(columns.pop("_line", [])), columns)


def _get(values: Any, name: str, kind: Any = None) -> Any:
    """Return a field of a column of structs; nulls where no record has it."""
    found = pa.types.is_struct(values.type) and values.type.get_field_index(name) >= 0
    field = pc.struct_field(values, [name]) if found else pa.nulls(len(values))
    if kind == "list":
        kind = pa.list_(pa.null()) if pa.types.is_null(field.type) else None
    return field.cast(kind) if kind else field


def _lengths(lists: Any) -> np.ndarray:
    return np.asarray(pc.list_value_length(lists).fill_null(0))


def _sibling(path: Path, old: str, new: str) -> Path:
    name = path.name.replace(old, new).removesuffix(".gz")
    for found in path.with_name(name), path.with_name(name + ".gz"):
        if old in path.name and found.is_file():
            return found
    raise DataError(f"{path} needs Lhotse's {new} beside it, named alike. Or pass the cuts.")


def _read_cuts(path: Path, table: pa.Table, reading: Reading) -> pa.Table:
    cuts = table.to_struct_array()
    supervisions = _get(cuts, "supervisions", "list")
    counts, lines = _lengths(supervisions), np.asarray(table["_line"])
    for row in np.flatnonzero(counts == 0).tolist():
        cause = "the cut is mixed or has no supervision. Save its audio and transcript first."
        reading.reject(path, int(lines[row]), cause, str(cuts[row].as_py().get("id")))
    owners = np.repeat(np.arange(len(table)), counts)
    recordings, offsets = _get(cuts, "recording"), np.asarray(_get(cuts, "start", pa.float64()))
    recordings = recordings if (counts == 1).all() else recordings.take(owners)
    spoken = pc.list_flatten(supervisions)
    return _join(path, lines[owners], spoken, recordings, offsets[owners], reading)


def _read_supervisions(path: Path, table: pa.Table, reading: Reading) -> pa.Table:
    listed = _read_table(_sibling(path, "supervisions", "recordings"), reading)
    recordings = listed.to_struct_array() if len(listed) else pa.nulls(0)
    ids = _get(recordings, "id", pa.string())
    rows = pc.index_in(table["recording_id"].cast(pa.string()), ids)
    lines = np.asarray(table["_line"])
    return _join(path, lines, table.to_struct_array(), recordings.take(rows), 0.0, reading)


def _pick_source(recording: Any, channel: Any) -> tuple[str | None, str]:
    """Return the file that holds a supervision's channels and no others, or why none does."""
    if not isinstance(recording, dict) or not recording.get("sources"):
        return None, "its recording is not listed. Add it."
    if any('"name": "Resample"' not in json.dumps(t) for t in recording.get("transforms") or ()):
        return None, "its recording has transforms. Apply them with Lhotse's save_audios."
    wanted = str(channel).strip("[]")
    for source in filter(lambda source: isinstance(source, dict), recording["sources"]):
        if channel is None or str(source.get("channels")).strip("[]") == wanted:
            if source.get("type") == "file":
                return source.get("source") or "", ""
            other = "its audio is not a file. Make one with Lhotse's save_audios."
            return None, COMMAND if source.get("type") == "command" else other
    return None, f"no file holds channel {wanted} alone. Make one with Lhotse's save_audios."


def _join(
    path: Path, lines: np.ndarray, spoken: Any, recordings: Any, offsets: Any, reading: Reading
) -> pa.Table:
    """Return a row for each of Lhotse's supervisions, given its recording."""
    sources = _get(recordings, "sources", "list")
    counts = _lengths(sources)
    first = pc.list_flatten(sources)
    if not (counts == 1).all():
        first = first.take(pa.array(np.cumsum(counts) - counts, mask=counts == 0))
    usual = (counts == 1) & (_lengths(_get(first, "channels", "list")) == 1)
    usual &= _lengths(_get(recordings, "transforms", "list")) == 0
    usual &= np.asarray(pc.equal(_get(first, "type", pa.string()), "file").fill_null(False))
    audio = _get(first, "source", pa.string()).fill_null("")
    if not usual.all():
        paths = audio.to_pylist()
        for row in np.flatnonzero(~usual).tolist():
            record = spoken[row].as_py()
            record = record if isinstance(record, dict) else {}
            paths[row], cause = _pick_source(recordings[row].as_py(), record.get("channel"))
            if cause:
                reading.reject(path, int(lines[row]), cause, str(record.get("id")))
        audio = pa.array(paths, pa.string())
    start, seconds = (np.asarray(_get(spoken, key, pa.float64())) for key in ("start", "duration"))
    start = np.round(np.nan_to_num(start) + np.nan_to_num(offsets), 9)
    total = np.asarray(_get(recordings, "duration", pa.float64()))
    start[(start == 0) & np.isclose(seconds, total, rtol=0, atol=1e-5)] = np.nan  # the whole file
    custom = _get(spoken, "custom")
    further = [field.name for field in custom.type] if pa.types.is_struct(custom.type) else []
    columns = {name: _get(custom, name) for name in further if name}
    columns |= {name: _get(spoken, name) for name in ("id", "text", "speaker", "language")}
    if not pa.types.is_null((gender := _get(spoken, "gender")).type):
        columns["gender"] = gender
    table = reading.table(
        path, lines, columns | {"audio": audio, "start": start, "seconds": seconds}
    )
    return table.filter(audio.is_valid()) if audio.null_count else table


def read_parquet(path: Path, reading: Reading) -> pa.Table:
    """Read a Parquet file's rows. Audio that lies inside it stays there."""
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            names = file.schema_arrow.names
            heavy = [field.name for field in file.schema_arrow if "binary" in str(field.type)]
            table = file.read([f"{name}.path" if name in heavy else name for name in names])
            inside = (reading.match(heavy).get("audio") or heavy)[:1]
            start = (
                next(file.iter_batches(1, columns=inside, use_threads=False), None)
                if inside
                else None
            )
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{path} is not a Parquet file ({error}). Copy it again.") from error
    columns = {name: table[name] for name in names if name not in heavy}
    rows = range(file.metadata.num_rows)
    if start:
        cell = start[0][0].as_py()
        listed = _get(table[inside[0]], "path") if isinstance(cell, dict) else pa.nulls(0)
        if isinstance(cell, dict) and not cell.get("bytes") and cell.get("path"):
            audio = listed  # the audio lies beside the file after all
        else:
            audio = pa.array([f"{path}#{inside[0]}:{row}" for row in rows])
        for name in sorted(
            columns.keys() & {"start", "offset", "end"}
        ):  # the clips are cut already
            columns[f"source_{name}"] = columns.pop(name)
        if not reading.match(names).get("id"):
            ids = [Path(name).stem for name in listed.to_pylist() if name]
            unique = len(set(ids)) == len(rows)
            columns["id"] = pa.array(ids if unique else [f"{path.stem}-{row}" for row in rows])
        columns[inside[0] if inside == reading.match(names).get("audio") else "audio"] = audio
    return reading.table(path, [row + 1 for row in rows], columns)
