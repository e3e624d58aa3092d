"""Manifests for other trainers and for spreadsheets."""

import csv
import gzip
import io
import json
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ttskit import audio
from ttskit.corpus.formats import detect, read, speakers
from ttskit.corpus.formats.reading import Reading, tidy
from ttskit.corpus.formats.trainers import TRAINERS
from ttskit.corpus.table import TIMES, Utterances, check_ids, origins_of, pc, read_headers, where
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
        yield json.dumps(
            _filled(head | row | head) | {"text": row["text"]}, ensure_ascii=False, default=str
        )


def _lhotse(corpus: Utterances, path: Path) -> Iterator[str]:
    names: dict[str, str] = {}  # a recording takes the id of its first utterance
    for row, (samples, rate, count) in zip(corpus, read_headers(corpus)):
        id, source, start, end = (row.pop(name) for name in ("id", "audio", "start", "end"))
        row.pop("seconds", None)
        name, channels = names.setdefault(source, id), list(range(count))
        recording: dict[str, Any] = {
            "id": name,
            "sources": [{"type": "file", "channels": channels, "source": source}],
        }
        recording |= {"sampling_rate": rate, "num_samples": samples, "duration": samples / rate}
        seconds = min(end or np.inf, samples / rate) - (start or 0)
        span = {"id": id, "duration": seconds, "channel": channels if count > 1 else 0}
        spoken = span | {"recording_id": name, "start": 0, "text": row.pop("text")}
        spoken |= _filled({key: row.pop(key, None) for key in ("speaker", "language", "gender")})
        spoken |= {"custom": _filled(row)} if _filled(row) else {}
        cut = span | {"start": start or 0, "supervisions": [spoken], "recording": recording}
        cut["type"] = "MultiCut" if count > 1 else "MonoCut"
        yield json.dumps(cut, ensure_ascii=False, default=str)


def _as_table(corpus: Utterances, path: Path, *, nested: bool = False) -> pa.Table:
    """Return the columns in use, with the audio as `file_name`, relative if below the manifest."""
    paths = map(Path, corpus["audio"])
    listed = [
        p.relative_to(path.parent).as_posix() if p.is_relative_to(path.parent) else str(p)
        for p in paths
    ]
    table = corpus.to_arrow().select(_used_columns(corpus))
    table = table.set_column(table.column_names.index("audio"), "file_name", pa.array(listed))
    return table.select([f.name for f in table.schema if nested or not pa.types.is_nested(f.type)])


def _cells(table: pa.Table) -> Iterator[Iterable[Any]]:
    yield table.column_names
    for batch in table.to_batches(4096):
        yield from (row.values() for row in batch.to_pylist())


def _csv(corpus: Utterances, path: Path) -> Iterator[str]:
    separator = "\t" if ".tsv" in path.name.lower() else ","
    for cells in _cells(_as_table(corpus, path)):
        # A space in front keeps a spreadsheet from taking text for a formula.
        cells = [
            f" {c.lstrip()}" if isinstance(c, str) and re.match(r"\s*[-+=@]", c) else c
            for c in cells
        ]
        csv.writer(text := io.StringIO(), delimiter=separator).writerow(cells)
        yield text.getvalue().removesuffix("\r\n")


def _xlsx(corpus: Utterances, path: Path) -> bytes:
    openpyxl = require("openpyxl", "Writing .xlsx")
    book = openpyxl.Workbook()
    for row, cells in enumerate(_cells(_as_table(corpus, path)), 1):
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


def _parquet(corpus: Utterances, path: Path) -> bytes:
    import pyarrow.parquet as pq

    pq.write_table(_as_table(corpus, path, nested=True), data := io.BytesIO())
    return data.getvalue()


# Format: (its usual file name, its lines or its bytes).
WRITERS: dict[str, tuple[str, Any]] = {
    "ljspeech": ("metadata.csv", _ljspeech),
    "filelist": ("filelist.txt", _filelist),
    "nemo": ("manifest.json", _nemo),
    "lhotse": ("cuts.jsonl.gz", _lhotse),
    "csv": ("metadata.csv", _csv),
    "xlsx": ("metadata.xlsx", _xlsx),
    "parquet": ("metadata.parquet", _parquet),
}


def _used_columns(corpus: Utterances) -> list[str]:
    table = corpus.to_arrow()
    used = [name for name in corpus.columns if table[name].null_count < len(table)]
    return [name for name in used if name not in ("speaker", "language") or corpus[name].any()]


def _check_names(corpus: Utterances, format: str) -> None:
    """Refuse a further column that would be read back as one of the corpus's own."""
    flat = [f.name for f in corpus.to_arrow().schema if not pa.types.is_nested(f.type)]
    written = [name for name in _used_columns(corpus) if name in flat]
    clashes = {"file_name": "audio"} if "file_name" in corpus.columns and format != "nemo" else {}
    roles = Reading().match(written)
    clashes |= {roles[r][0]: r for r in ("start", "end") if roles.get(r, [r])[0] != r}
    for name, role in clashes.items():
        raise DataError(
            f"format={format!r} would read the column {name!r} back as {role!r}. Rename it."
        )


def check_fit(corpus: Utterances, format: str) -> None:
    """Refuse what a format has no place for."""
    check_choice("format", format, [*WRITERS, *TRAINERS])
    if not len(corpus):
        raise DataError("The corpus is empty, so there is nothing to write.")
    check_ids(corpus)
    if format in TRAINERS:
        if not corpus["text"].any():
            raise DataError(
                f"No row has a text, which format={format!r} needs. Use tk.transcribe, or "
                "format='csv' to type them in."
            )
        return  # the rest is checked as its lines are made
    if format not in ("ljspeech", "filelist", "lhotse"):
        _check_names(corpus, format)
    if format == "ljspeech" and (count := len(set(corpus["speaker"]))) > 1:
        raise DataError(f"format='ljspeech' cannot hold {count} speakers. Use 'filelist' or 'csv'.")
    for index, row in enumerate(corpus):
        words = "".join(str(row.get(name)) for name in ("id", "text", "speaker", "raw_text"))
        if audio.source_file(row["audio"]) != row["audio"] or not row["audio"]:
            fault = "audio that is not a file. Use corpus.export"
        elif format not in ("ljspeech", "filelist"):
            continue
        elif row["start"] or row["end"]:
            fault = "a segment. Use corpus.export, or format='csv'"
        elif re.search(r"[|\r\n]", words):
            fault = "a '|' or a line break. Remove it, or use format='csv'"
        else:
            continue
        raise DataError(f"{where(corpus, index)}: format={format!r} cannot hold {fault}.")


def _check_copy(corpus: Utterances, copy: Utterances, format: str) -> list[str]:
    """Refuse a manifest that reads back as another corpus; return the columns left out."""
    for name in ("id", "text", "audio"):
        ours, theirs = (tidy(c.to_arrow()[name]).to_pylist() for c in (corpus, copy))
        for row, (value, back) in enumerate(zip(ours, [*theirs, None])):
            if value != back:
                raise DataError(
                    f"{where(corpus, row)}: format={format!r} cannot hold the {name} {value!r}, "
                    f"which would read back as {back!r}. Use corpus.export, or format='csv'."
                )
    kept = (*_used_columns(copy), *TIMES)
    lost = [name for name in _used_columns(corpus) if name not in kept]
    table = corpus.to_arrow()  # a column of NaN holds nothing to lose
    return [name for name in lost if not pc.all(table[name].is_null(nan_is_null=True)).as_py()]


def _find_traps(corpus: Utterances, format: str) -> Iterator[str]:
    """Yield a warning where a manifest is right, but a well-known trainer would misread it."""
    if format == "ljspeech":
        quoted = [line.partition("|")[0] for line in _ljspeech(corpus, Path()) if '|"' in line]
        if quoted:
            yield (
                f"Texts that begin with a quotation mark: {len(quoted)}, first {quoted[0]!r}. "
                "Piper reads metadata.csv as CSV, and would drop the marks or join rows. For "
                "Piper, export with format='piper'."
            )
    if format == "nemo" and {"start", "end"} & set(_used_columns(corpus)):
        yield (
            "NeMo's TTS dataset ignores `offset`, and would load each segment's whole recording. "
            "For it, use corpus.export(folder, format='nemo')."
        )


def _number_speakers(whole: Utterances, format: str, folder: Path) -> dict[str, int]:
    """Return the speakers' numbers, if the format has a column of those."""
    if format not in ("filelist", "nemo") or not whole["speaker"].any():
        return {}
    numbers = speakers.number(whole, folder)
    return {} if format == "filelist" and len(numbers) == 1 else numbers


def write(
    corpus: Utterances,
    path: Path,
    format: str | None,
    whole: Utterances | None = None,
    stacklevel: int = 3,
) -> tuple[Path, Utterances]:
    """Write a manifest. Return its path, and the corpus as it was read back.

    `whole` is the corpus that this one is a split of.
    """
    if format in TRAINERS:
        raise ValueError(f"format={format!r} comes with its audio. Use corpus.export.")
    named_as = detect(path).replace("json", "nemo").replace("common_voice", "csv")
    binary = named_as in ("xlsx", "parquet")
    if named_as and format not in (None, named_as) and binary:
        raise ValueError(f"{path.name} is not a name for format={format!r}. Choose another.")
    if named_as and format is None and named_as not in WRITERS:
        raise ValueError(f"{path.name} names the layout {named_as!r}, which is only read.")
    format = format or named_as or "csv"
    check_fit(corpus, format)
    name, render = WRITERS[format]
    path = path / name if path.is_dir() or not path.suffix else path
    sources = [*origins_of(corpus)["file"].unique().to_pylist(), *corpus["audio"]]
    if path.exists() and any(s and os.path.exists(s) and path.samefile(s) for s in sources):
        raise DataError(f"{path} is a source of this corpus. Write to another file.")
    numbers = _number_speakers(whole or corpus, format, path.parent)
    listed = corpus
    if numbers or format == "filelist":
        listed = corpus.with_columns(speaker=[str(numbers.get(s, "")) for s in corpus["speaker"]])
    data = render(listed, path)
    data = data if isinstance(data, bytes) else "".join(line + "\n" for line in data).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    with draft_of(path) as draft:
        write_atomic(draft, gzip.compress(data, 6, mtime=0) if path.suffix == ".gz" else data)
        named = format == "filelist" and numbers
        reading = Reading(format, columns=["audio", "speaker", "text"] if named else None)
        try:
            copy = read(Utterances, draft, reading, path.parent if format == "ljspeech" else None)
        except DataError as error:
            cause = str(error).replace(str(draft), str(path))
            raise DataError(f"format={format!r} cannot hold this corpus: {cause}") from None
        lost = _check_copy(corpus, copy, format)
        if whole and len(whole) > len(corpus):  # the file's name tells the split
            lost = [name for name in lost if name != "split"]
        if lost:
            warnings.warn(f"format={format!r} leaves out columns: {lost}.", stacklevel=stacklevel)
        for trap in _find_traps(corpus, format):
            warnings.warn(trap, stacklevel=stacklevel)
        speakers.save(numbers, path)
    return path, copy


def pack_parquet(corpus: Utterances, folder: Path, split: str) -> list[tuple[str, int]]:
    """Move WAV files into Parquet shards that Hugging Face's `datasets` reads as audio.

    Return each row's shard and its place in it.
    """
    import pyarrow.parquet as pq

    paths = [Path(path) for path in corpus["audio"]]
    sizes = np.array([path.stat().st_size for path in paths])
    shards = np.unique((sizes.cumsum() - sizes) // _SHARD_BYTES, return_inverse=True)[1]
    table = corpus.to_arrow().select(_used_columns(corpus))
    at, kind = (
        table.column_names.index("audio"),
        pa.struct({"bytes": pa.binary(), "path": pa.string()}),
    )
    feature = {"_type": "Audio", "sampling_rate": audio.measure(str(paths[0]))[1]}
    about = {"huggingface": json.dumps({"info": {"features": {"audio": feature}}})}
    schema, places = table.schema.set(at, pa.field("audio", kind)).with_metadata(about), []
    for shard in range(shards[-1] + 1):
        name, rows = (
            f"{split}-{shard:05}-of-{shards[-1] + 1:05}.parquet",
            np.flatnonzero(shards == shard),
        )
        with pq.ParquetWriter(folder / name, schema) as writer:
            for group in np.split(rows, range(100, len(rows), 100)):  # as the Hub's viewer likes
                cells = [{"bytes": paths[i].read_bytes(), "path": paths[i].name} for i in group]
                writer.write_table(table.take(group).set_column(at, "audio", pa.array(cells, kind)))
        for place, row in enumerate(rows):
            paths[row].unlink()
            places.append((name, place))
    return places
