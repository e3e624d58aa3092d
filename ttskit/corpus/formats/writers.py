"""Manifests for other trainers and for spreadsheets."""

import gzip
import io
import json
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ttskit import audio
from ttskit.corpus.formats import detect, read, speakers
from ttskit.corpus.formats.paths import mend
from ttskit.corpus.formats.reading import Reading, tidy
from ttskit.corpus.formats.trainers import TRAINERS
from ttskit.corpus.splitting import OPEN, TEST, TRAIN, VAL, side_of
from ttskit.corpus.table import TIMES, Column, Utterances, pc, where
from ttskit.errors import DataError, check_choice, require
from ttskit.files import draft_of, write_atomic

_SHARD_BYTES = 500_000_000  # of audio in one Parquet file


def _filled(row: dict[str, Any]) -> dict[str, Any]:
    """Leave out what is missing: None, "" and NaN, which JSON lacks."""
    return {name: v for name, v in row.items() if v is not None and v != "" and v == v}


def _ljspeech(corpus: Utterances, path: Path) -> Iterator[str]:
    for row in corpus:
        raw = row.get("raw_text") if row["text"] else ""
        yield f"{row['id']}|{raw or row['text']}|{row['text']}"


def _filelist(corpus: Utterances, path: Path) -> Iterator[str]:
    names = ["audio", "speaker", "text"] if corpus["speaker"].any() else ["audio", "text"]
    for row in corpus:
        yield "|".join(row[name] for name in names)


def _nemo(corpus: Utterances, path: Path) -> Iterator[str]:
    for row, seconds in zip(corpus, corpus["seconds"].tolist()):
        start, end = row.pop("start"), row.pop("end")
        row.pop("seconds", None)
        row["speaker"] = row["speaker"] and int(row["speaker"])
        offset = start if end is None else start or 0.0
        head = {"audio_filepath": row.pop("audio"), "offset": offset, "duration": seconds}
        record = _filled(head | row | head) | {"text": row["text"]}
        yield json.dumps(record, ensure_ascii=False, default=str)


def _lhotse(corpus: Utterances, path: Path) -> Iterator[str]:
    names: dict[str, str] = {}  # a recording takes the id of its first utterance
    for row, (samples, rate, count) in zip(corpus, corpus._ask_files(audio.read_header)):
        id, source, start, end = (row.pop(name) for name in ("id", "audio", "start", "end"))
        row.pop("seconds", None)
        name, channels = names.setdefault(source, id), list(range(count))
        file = {"type": "file", "channels": channels, "source": source}
        recording: dict[str, Any] = {"id": name, "sources": [file]}
        recording |= {"sampling_rate": rate, "num_samples": samples, "duration": samples / rate}
        seconds = min(end or np.inf, samples / rate) - (start or 0)
        span = {"id": id, "duration": seconds, "channel": channels if count > 1 else 0}
        spoken = span | {"recording_id": name, "start": 0, "text": row.pop("text")}
        spoken |= _filled({key: row.pop(key, None) for key in ("speaker", "language", "gender")})
        spoken["custom"] = {"normalized_text": spoken["text"]} | _filled(row)
        cut = span | {"start": start or 0, "supervisions": [spoken], "recording": recording}
        cut["type"] = "MultiCut" if count > 1 else "MonoCut"
        yield json.dumps(cut, ensure_ascii=False, default=str)


def _as_table(corpus: Utterances, path: Path, *, nested: bool = False) -> pa.Table:
    """Return the columns in use, with the audio as `file_name`, relative if below the manifest."""
    table, folder = corpus._table.select(_used_columns(corpus)), os.path.join(path.parent, "")
    below = pc.replace_substring(pc.utf8_slice_codeunits(table["audio"], len(folder)), os.sep, "/")
    listed = pc.if_else(pc.starts_with(table["audio"], folder), below, table["audio"])
    table = table.set_column(table.column_names.index("audio"), "file_name", listed)
    return table.select([f.name for f in table.schema if nested or not pa.types.is_nested(f.type)])


def _csv_cells(values: Column, separator: str) -> Column:
    """Return a column as CSV spells it. Arrow's own writer would quote every string."""
    cells = values.cast(pa.large_string()).fill_null("")
    if pa.types.is_integer(values.type) or pa.types.is_floating(values.type):
        return cells
    formulas = pc.match_substring_regex(cells, r"^\s*[-+=@]")
    cells = mend(cells, formulas, lambda cell: f" {cell.lstrip()}")  # so a spreadsheet sees text
    if not pc.any(special := pc.match_substring_regex(cells, f'["\r\n{separator}]')).as_py():
        return cells
    nothing, mark = pa.array(["", '"'], pa.large_string())
    escaped = pc.replace_substring(cells, '"', '""')
    return pc.if_else(special, pc.binary_join_element_wise(nothing, escaped, nothing, mark), cells)


def _csv(corpus: Utterances, path: Path) -> Iterator[str]:
    separator, table = "\t" if ".tsv" in path.name.lower() else ",", _as_table(corpus, path)
    yield separator.join(_csv_cells(pa.array(table.column_names), separator).to_pylist())
    for batch in table.to_batches(2**16):
        cells = (_csv_cells(column, separator) for column in batch.columns)
        lines = pc.binary_join_element_wise(*cells, pa.scalar(separator, pa.large_string()))
        yield "\n".join(lines.to_numpy(zero_copy_only=False))


def _xlsx(corpus: Utterances, path: Path) -> bytes:
    openpyxl = require("openpyxl", "Writing .xlsx")
    book, table = openpyxl.Workbook(), _as_table(corpus, path)
    for row, cells in enumerate([table.column_names, *map(dict.values, table.to_pylist())], 1):
        for column, value in enumerate(cells, 1):
            try:
                cell = book.active.cell(row, column, value)
            except (ValueError, openpyxl.utils.exceptions.IllegalCharacterError):
                at = where(corpus, max(row - 2, 0))
                raise DataError(f"{at}: a sheet cannot hold {value!r:.60}. Use CSV.") from None
            if isinstance(value, str):
                cell.data_type = "s"  # never a formula
    book.save(data := io.BytesIO())
    return data.getvalue()


def _parquet(corpus: Utterances, path: Path, mask: np.ndarray | None = None) -> bytes:
    import pyarrow.parquet as pq

    table = _as_table(corpus, path, nested=True)
    pq.write_table(table if mask is None else table.filter(mask), data := io.BytesIO())
    return data.getvalue()


# Format: (what makes its lines or bytes, its usual file name, its name for each split).
WRITERS: dict[str, tuple[Callable[[Utterances, Path], Iterator[str] | bytes], str, str]] = {
    "ljspeech": (_ljspeech, "metadata.csv", ""),
    "filelist": (_filelist, "filelist.txt", "train_list.txt val_list.txt"),
    "nemo": (_nemo, "manifest.json", "train_manifest.json val_manifest.json"),
    "lhotse": (_lhotse, "cuts.jsonl.gz", ""),
    "csv": (_csv, "metadata.csv", ""),
    "xlsx": (_xlsx, "metadata.xlsx", ""),
    "parquet": (_parquet, "metadata.parquet", "train validation test"),
}


def _used_columns(corpus: Utterances) -> list[str]:
    """Return the columns that hold anything but None and NaN, or "" for a speaker or language."""
    missing = {name: corpus._table[name].is_null(nan_is_null=True) for name in corpus.columns}
    missing |= {name: pc.equal(corpus._table[name], "") for name in ("speaker", "language")}
    return [name for name in corpus.columns if not pc.all(missing[name]).as_py()]


def _check_names(corpus: Utterances, format: str) -> None:
    """Refuse a further column that would be read back as one of the corpus's own."""
    flat = [n for n in _used_columns(corpus) if not pa.types.is_nested(corpus._table[n].type)]
    clashes = {"file_name": "audio"} if "file_name" in corpus.columns and format != "nemo" else {}
    roles = Reading().match(flat)
    clashes |= {roles[r][0]: r for r in ("start", "end") if roles.get(r, [r])[0] != r}
    for name, role in clashes.items():
        raise DataError(f"The column {name!r} would be read back as {role!r}. Rename it.")


def check_fit(corpus: Utterances, format: str) -> None:
    """Refuse a corpus that a format cannot hold."""
    if not len(corpus):
        raise DataError("The corpus is empty, so there is nothing to write.")

    def refuse(mask: Column, fault: str) -> None:
        if (row := pc.index(mask, True).as_py()) >= 0:
            raise DataError(f"{where(corpus, row)}: format={format!r} cannot hold {fault}.")

    table = corpus._table
    strings = [field.name for field in table.schema if str(field.type).endswith("string")]
    for name in strings:
        refuse(pc.match_substring_regex(table[name], r"\x00"), f"a NUL in its {name}. Remove it")
    if format in TRAINERS:
        if not corpus["text"].any():
            fix = "Use tk.transcribe, or format='csv' to type them in"
            raise DataError(f"No row has a text, which format={format!r} needs. {fix}.")
        return  # the rest is checked as its lines are made
    if format not in ("ljspeech", "filelist", "lhotse"):
        _check_names(corpus, format)
    if format == "ljspeech" and (count := len(set(corpus["speaker"]))) > 1:
        raise DataError(f"format='ljspeech' cannot hold {count} speakers. Use 'filelist' or 'csv'.")
    sources = table["audio"].combine_chunks()
    files = mend(sources, pc.match_substring(sources, "#"), audio.source_file)
    inside = pc.or_(pc.not_equal(files, sources), pc.equal(sources, ""))
    refuse(inside, "audio that is not a file. Use corpus.export")
    if format in ("ljspeech", "filelist"):
        cut = pc.greater(pc.max_element_wise(table["start"], table["end"]), 0)
        refuse(cut, "a segment. Use corpus.export, or format='csv'")
        for name in set(strings) & {"id", "text", "speaker", "raw_text"}:
            found = pc.match_substring_regex(table[name], r"[|\r\n]")
            refuse(found, "a '|' or a line break. Remove it, or use format='csv'")


def _check_copy(corpus: Utterances, copy: Utterances, format: str) -> list[str]:
    """Refuse a manifest that reads back as another corpus; return the columns left out."""
    for name in (n for n in ("id", "text", "audio") if corpus._table[n] != copy._table[n]):
        ours, theirs = (tidy(each._table[name]).to_pylist() for each in (corpus, copy))
        for row, (value, back) in enumerate(zip(ours, [*theirs, None])):
            if value != back:
                raise DataError(
                    f"{where(corpus, row)}: format={format!r} cannot hold the {name} {value!r}, "
                    f"which would read back as {back!r}. Use corpus.export, or format='csv'."
                )
    return sorted(set(_used_columns(corpus)) - {*_used_columns(copy), *TIMES})


def _find_traps(corpus: Utterances, format: str, lost: list[str]) -> Iterator[str]:
    """Yield a warning for `lost` columns, and for what a well-known trainer would misread."""
    if lost:
        yield f"format={format!r} leaves out columns: {lost}."
    lines = _ljspeech(corpus, Path()) if format == "ljspeech" else ()
    if quoted := [line.partition("|")[0] for line in lines if '|"' in line]:
        found = f"Texts that begin with a quotation mark: {len(quoted)}, first {quoted[0]!r}"
        yield f"{found}. Piper would drop the marks or join rows: for it, use format='piper'."
    if format == "nemo" and {"start", "end"} & set(_used_columns(corpus)):
        yield "NeMo's TTS dataset ignores `offset` and loads whole files. Use corpus.export for it."


def write(
    corpus: Utterances, path: Path, format: str | None, whole: Utterances | None = None
) -> tuple[Path, Utterances]:
    """Write a manifest. Return its path, and the corpus as it was read back.

    An export gives all of its rows as `whole`, since `corpus` may be just one of its splits.
    """
    if format in TRAINERS:
        raise ValueError(f"format={format!r} comes with its audio. Use corpus.export.")
    named_as = detect(path).replace("json", "nemo").replace("common_voice", "csv")
    if named_as in ("xlsx", "parquet") and format not in (None, named_as):
        raise ValueError(f"{path.name} is not a name for format={format!r}. Choose another.")
    if named_as and format is None and named_as not in WRITERS:
        raise ValueError(f"{path.name} names the layout {named_as!r}, which is only read.")
    format = format or named_as or "csv"
    check_choice("format", format, WRITERS)
    check_fit(corpus, format)
    render, name, _ = WRITERS[format]
    given, path = path, path / name if path.is_dir() or not path.suffix else path
    if path.exists():
        files = corpus._table["audio"].filter(pc.ends_with(corpus._table["audio"], path.suffix))
        sources = [*corpus._origins["file"].unique().to_pylist(), *files.to_pylist()]
        if any(source and os.path.exists(source) and path.samefile(source) for source in sources):
            raise DataError(f"{path} is a source of this corpus. Write to another file.")
    listed, numbers = corpus, {}
    if format in ("filelist", "nemo") and (whole or corpus)["speaker"].any():
        numbers = speakers.number(whole or corpus, path.parent)
        numbers = {} if format == "filelist" and len(numbers) == 1 else numbers  # two columns
    if numbers or format == "filelist":
        listed = corpus.with_columns(speaker=[str(numbers.get(s, "")) for s in corpus["speaker"]])
    data = render(listed, path)
    data = data if isinstance(data, bytes) else b"".join(f"{line}\n".encode() for line in data)
    data = gzip.compress(data, 6, mtime=0) if path.suffix == ".gz" else data
    if given != path and path.exists() and (given / "wavs").is_dir() and path.read_bytes() != data:
        raise DataError(f"{path} lists the audio beside it. To replace it, pass that file's path.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with draft_of(path) as draft:
        write_atomic(draft, data)
        named = format == "filelist" and numbers
        reading = Reading(format, columns=["audio", "speaker", "text"] if named else None)
        try:
            copy = read(Utterances, draft, reading, path.parent if format == "ljspeech" else None)
        except DataError as error:
            cause = str(error).replace(str(draft), str(path))
            raise DataError(f"format={format!r} cannot hold this corpus: {cause}") from None
        lost = _check_copy(corpus, copy, format)
        sides = set(map(side_of, corpus["split"])) if "split" in lost else set()
        if any(pair <= sides for pair in ({TRAIN, VAL}, {TRAIN, TEST}, {OPEN, TEST})):
            fix = "Write each part of corpus.split(), or use corpus.export"
            raise DataError(f"format={format!r} would mix held-out rows with the rest. {fix}.")
        lost = [name for name in lost if name != "split" or not whole]  # an export's files tell it
        for message in _find_traps(corpus, format, lost):
            warnings.warn(message, stacklevel=5 if whole else 3)
        speakers.save(numbers, path)
    return path, copy


def pack_parquet(table: pa.Table, folder: Path, split: str) -> list[tuple[Path, int]]:
    """Move WAV files into Parquet shards for `datasets`. Return each row's shard and row number."""
    import pyarrow.parquet as pq

    paths = [Path(path) for path in table["audio"].to_pylist()]
    sizes = np.array([path.stat().st_size for path in paths])
    firsts = np.unique((sizes.cumsum() - sizes) // _SHARD_BYTES, return_index=True)[1]
    at = table.column_names.index("audio")
    kind = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    feature = {"_type": "Audio", "sampling_rate": audio.read_header(str(paths[0])).rate}
    about = {"huggingface": json.dumps({"info": {"features": {"audio": feature}}})}
    schema, places = table.schema.set(at, pa.field("audio", kind)).with_metadata(about), []
    for shard, rows in enumerate(np.split(np.arange(len(paths)), firsts[1:])):
        name = f"{split}-{shard:05}-of-{len(firsts):05}.parquet"
        with pq.ParquetWriter(folder / name, schema) as writer:
            for group in np.split(rows, range(100, len(rows), 100)):  # as the Hub's viewer likes
                cells = [{"bytes": paths[i].read_bytes(), "path": paths[i].name} for i in group]
                writer.write_table(table.take(group).set_column(at, "audio", pa.array(cells, kind)))
        for number, row in enumerate(rows, 1):
            paths[row].unlink()
            places.append((folder.with_name("data") / name, number))
    return places
