"""An immutable table of utterances that remembers where each row came from."""

import copy
import hashlib
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa

from ttskit import audio
from ttskit.audio.clips import Span
from ttskit.corpus.selection import Selectable
from ttskit.corpus.voices import find_renames
from ttskit.errors import DataError, require
from ttskit.files import URL
from ttskit.parallel import map_ahead, progress, thread_pool
from ttskit.summaries import Markup, counted, format_seconds, literal, shorten, summary_html

Column: TypeAlias = pa.Array | pa.ChunkedArray
STRINGS = ("id", "audio", "text", "speaker", "language")
TIMES = ("start", "end", "seconds")

Self = TypeVar("Self", bound="Utterances")
Answer = TypeVar("Answer")


class _Compute:
    """`pyarrow.compute` on first use: it is slow to import, and a training job never needs it."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(import_module("pyarrow.compute"), name)


pc = _Compute()


@dataclass(frozen=True)
class Skipped:
    """A row that `read_corpus(..., errors="skip")` left out, or a stretch of audio, and why."""

    id: str
    kind: str  # "malformed row" or "repeated id"
    file: str
    line: int | None
    message: str
    start: float | None = None  # seconds into `file`, for a stretch of a recording
    end: float | None = None
    # For a repeated id, the row's audio, start, end and text, so that it can still be heard.
    row: dict[str, Any] | None = field(default=None, compare=False, repr=False)


def place(file: str | None, line: int | None, id: str = "") -> str:
    """Return a row's place for an error, such as "metadata.csv, line 3 (id 'b')"."""
    where = f"{file}, line {line}" if line else file
    return f"{where} (id {id!r})" if where and id else where or f"id {id!r}"


def find_repeats(values: Column) -> Iterator[tuple[int, int]]:
    """Yield `(row, first)` for each row whose value was already in the row `first`."""
    if len(pc.unique(values)) < len(values):
        seen: dict[str, int] = {}
        for row, value in enumerate(values.to_pylist()):
            if seen.setdefault(value, row) != row:
                yield row, seen[value]


def name_rows(names: Column, starts: np.ndarray) -> Column:
    """Return ids such as "a" for paths such as "x/a": "x/a" if "y/a" exists, "a-1.500" if cut."""
    stems = pc.replace_substring_regex(names, "^.*/", "")
    if len(pc.unique(names)) > len(pc.unique(stems)):
        pairs = pa.table({"stem": stems, "name": names})
        counts = pairs.group_by("stem").aggregate([("name", "count_distinct")])
        shared = counts["stem"].filter(pc.greater(counts["name_count_distinct"], 1))
        stems = pc.if_else(pc.is_in(stems, shared.combine_chunks()), names, stems)
    if np.isnan(starts).all():
        return stems
    ids = [s if np.isnan(t) else f"{s}-{t:.3f}" for s, t in zip(stems.to_pylist(), starts)]
    return pa.array(ids, pa.large_string())


def name_by_values(table: pa.Table) -> list[str]:
    """Return ids that are hashes of the rows' values. Equal rows get "-2", "-3" and so on."""
    ids, seen = [], Counter[str]()
    for values in table.to_pylist():
        seen[id := hashlib.sha256(ascii([*values.values()]).encode()).hexdigest()[:12]] += 1
        ids.append(id if seen[id] == 1 else f"{id}-{seen[id]}")
    return ids


def _is_scalar(value: object) -> bool:
    return isinstance(value, str | int | float | os.PathLike | np.generic | None)


def _to_arrow(name: str, values: Any) -> Column:
    if name == "audio":
        paths = values.to_pylist() if isinstance(values, Column) else values
        paths = [os.fspath(path or "") for path in paths]
        whole = [p if not p or re.match(URL, p) else os.path.abspath(p) for p in paths]
        return pa.array(whole, pa.string())
    if isinstance(values, Column):
        return values
    if not hasattr(values, "__array__"):
        values = [np.asarray(value) if getattr(value, "ndim", 0) else value for value in values]
    elif (values := np.asarray(values)).ndim == 2:  # a vector a row, such as an embedding
        return pa.FixedSizeListArray.from_arrays(pa.array(values.ravel()), values.shape[1])
    return pa.array(values, from_pandas=name in STRINGS + TIMES)


def _to_column(name: str, values: Any, n: int) -> Column:
    """Return values as an Arrow column, of the fixed type if the name has one."""
    try:
        values = _to_arrow(name, [values] * n if _is_scalar(values) else values)
        if name in STRINGS:
            values = values.cast(pa.large_string()).fill_null("")
        elif name in TIMES:
            values = values.cast(pa.float64())
            values = pc.if_else(pc.is_nan(values), None, values)
    except (pa.ArrowException, TypeError, OverflowError, UnicodeError) as error:
        raise DataError(f"Column {name!r} needs values of one suitable type: {error}.") from error
    if len(values) != n:
        raise DataError(f"Column {name!r} has {len(values)} values for {n} rows.")
    return values


def _is_array(kind: pa.DataType) -> bool:
    """Tell whether a type is a list of numbers, or a list of such lists."""
    listed = isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    return listed and (pa.types.is_primitive(kind.value_type) or _is_array(kind.value_type))


def _cell(value: object, column: str) -> str:
    """Return a value as a summary shows it. The text keeps its room among many columns."""
    text = "" if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)
    text = shorten(text, {"text": 80, "id": 32, "speaker": 16}.get(column, 24))
    style = f"min-width:{min(len(text), 36)}ch"
    return Markup(f'<div style="{style}">{literal(text)}</div>') if column == "text" else text


class Utterances(Selectable):
    """A corpus without `write` and `export`, so that readers and writers can depend on it."""

    def __init__(self, columns: Any) -> None:
        if isinstance(columns, pa.Table):
            columns = dict(zip(columns.column_names, columns.columns))
        given = dict(columns)
        if "audio" not in given and "text" not in given:
            raise DataError(f"A corpus needs an 'audio' or a 'text' column, not {list(given)}.")
        n = next((len(values) for values in given.values() if not _is_scalar(values)), 1)
        blank = dict.fromkeys((*STRINGS, "start", "end"), pa.nulls(n))
        self._table = pa.table({k: _to_column(k, v, n) for k, v in (blank | given).items()})
        if "id" not in given:
            self._table = self._table.set_column(0, "id", self._make_ids())
        files = pa.nulls(n, pa.string()).dictionary_encode()
        self._origins = pa.table({"file": files, "line": pa.nulls(n, pa.int64())})
        self._root: Path | None = None  # the folder, if these are all of its rows
        self._seconds: np.ndarray | None = None
        self._read_from: Mapping[str, str] = {}  # each column's name or place in the file
        self.skipped: tuple[Skipped, ...] = ()
        self._check_ids()
        self._check_times()

    def _make_ids(self) -> Column:
        """Name each row after its audio file or, if it has none, by its text and speaker."""
        names = [os.path.splitext(path)[0].replace(os.sep, "/") for path in self["audio"]]
        top = os.path.commonprefix(list(filter(None, names))).rfind("/") + 1
        silent = self._table.select(["text", "speaker"]).filter(self["audio"] == "")
        hashes = iter(name_by_values(silent))
        names = [name[top:] if name else next(hashes) for name in names]
        return name_rows(pa.array(names, pa.large_string()), self["start"])

    def _replace(self: Self, **attributes: object) -> Self:
        new = copy.copy(self)
        vars(new).update(attributes)
        return new

    def _check_ids(self) -> None:
        for row, first in find_repeats(self._table["id"]):
            origins = {i: origin(self, i) for i in (first, row)}
            places = [place(*found) if found[0] else f"row {i}" for i, found in origins.items()]
            found = f"Duplicate id {self[row]['id']!r}: {places[0]} and {places[1]}"
            raise DataError(f"{found}. Give each row an id of its own.")

    def _check_times(self) -> None:
        start, end = np.nan_to_num(self["start"]), self["end"]
        for row in np.flatnonzero((start < 0) | (end <= start)).tolist():
            found = f"{where(self, row)}: start={start[row]:g} and end={self[row]['end']}"
            raise DataError(f"{found} are no segment. Give seconds, with the end after the start.")

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the columns."""
        return tuple(self._table.column_names)

    def __len__(self) -> int:
        return self._table.num_rows

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for batch in self._table.to_batches(4096):
            yield from batch.to_pylist()

    def _row(self, row: int) -> dict[str, Any]:
        return self._table.slice(row, 1).to_pylist()[0]

    def _select(self: Self, rows: np.ndarray) -> Self:
        table, origins = self._table.take(rows), self._origins.take(rows)
        seconds = None if self._seconds is None else self._seconds[rows]
        return self._replace(_table=table, _origins=origins, _seconds=seconds, _root=None)

    def _column(self, name: str) -> np.ndarray:
        if name == "seconds":
            return self._measure().copy()
        if name not in self.columns:
            raise KeyError(f"No column {name!r}. The columns are {', '.join(self.columns)}.")
        column = self._table[name]
        if pa.types.is_fixed_size_list(column.type) and not column.null_count:
            return np.array(pc.list_flatten(column)).reshape(len(self), column.type.list_size)
        return np.array(column.to_numpy())

    def _measure(self) -> np.ndarray:
        """Return each row's seconds, from the manifest, the segment's times or the header."""
        if self._seconds is None:
            start = np.nan_to_num(self._column("start"))
            seconds = self._column("end") - start
            if "seconds" in self.columns:
                declared = self._table["seconds"].to_numpy()
                seconds = np.where(np.isnan(declared), seconds, declared)
            rows = np.flatnonzero(np.isnan(seconds))
            headers = self[rows]._ask_files(audio.read_header)
            seconds[rows] = [header.samples / header.rate for header in headers] - start[rows]
            self._seconds = seconds
        return self._seconds

    def _ask_files(self, ask: Callable[[str], Answer]) -> list[Answer]:
        """Return `ask(source)` for each row, such as its header. Each source is asked once."""
        sources, headers = self._table["audio"].to_pylist(), {}
        unique = dict.fromkeys(sources)
        with thread_pool() as pool, progress("Measuring", len(unique)) as bar:
            results = map_ahead(pool, ask, unique, 256)
            for source in unique:
                try:
                    headers[source] = next(results)
                except audio.AudioError as error:
                    raise at_row(self, sources.index(source), error) from None
                bar.update()
        return [headers[source] for source in sources]

    def __add__(self: Self, other: "Utterances") -> Self:
        if not isinstance(other, Utterances):
            return NotImplemented
        if "voice_id" in self.columns + other.columns:
            renames = find_renames(self, other)
            other = other.with_columns(speaker=[renames.get(s, s) for s in other["speaker"]])
        try:
            table = pa.concat_tables([self._table, other._table], promote_options="permissive")
        except pa.ArrowException as error:
            raise DataError(f"The corpora's columns differ in type: {error}.") from error
        joined = self._replace(
            _table=table,
            _origins=pa.concat_tables([self._origins, other._origins]),
            _seconds=None,
            _root=self._root if self._root == other._root else None,
            _read_from=self._read_from if self._read_from == other._read_from else {},
            skipped=tuple(dict.fromkeys(self.skipped + other.skipped)),
        )
        joined._check_ids()
        return joined

    def with_columns(self: Self, **columns: Any) -> Self:
        """Return a copy with columns added or replaced: one value a row, or one for all rows.

        Where a row's text or segment changes, what was derived from it is emptied, such as
        `raw_text` and `durations`. Pass such a column in the same call to keep it.
        """
        table = dict(zip(self.columns, self._table.columns))
        moved = not columns.keys().isdisjoint(("audio", *TIMES))
        if moved:
            table.pop("seconds", None)  # declared for other audio
        table |= {name: _to_column(name, values, len(self)) for name, values in columns.items()}
        new = self._replace(_table=pa.table(table), _seconds=None if moved else self._seconds)
        for name, stale in self._find_stale(new, set(columns)).items():
            if name in table and name not in columns and stale.any():
                kept = table[name].take(pa.array(np.arange(len(self)), mask=stale))
                kept = kept.fill_null("") if str(kept.type).endswith("string") else kept
                new._table = new._table.set_column(new.columns.index(name), name, kept)
        new._read_from = {k: v for k, v in self._read_from.items() if k not in columns}
        if "id" in columns:
            new._check_ids()
        if moved:
            new._check_times()
        return new

    def _find_stale(self, new: "Utterances", given: set[str]) -> dict[str, np.ndarray]:
        """Return for each derived column a mask of the rows where it does not fit `new`."""
        text = cut = np.zeros(len(self), bool)
        if "text" in given:
            text = (self["text"] != new["text"]) & (self["text"] != "")
        for name in {"start", "end"} & given if "audio" not in given else ():
            cut = cut | (np.nan_to_num(self[name]) != np.nan_to_num(new[name]))
        sounds = text.copy()
        for row in np.flatnonzero(text) if {"phonemes", "durations"} & set(self.columns) else ():
            old, said = self[row], new[row]["text"]  # which may be the phonemes
            fits = np.shape(old.get("durations")) == (len(said.split()),)
            sounds[row] = not fits and said != old.get("phonemes")
        stale = dict.fromkeys(("raw_text", "transcribed_by"), text)
        return stale | {"mismatch": text | cut, "phonemes": sounds, "durations": sounds | cut}

    def load_audio(self, i: int, sample_rate: int | None = None) -> tuple[np.ndarray, int]:
        """Return row `i` as mono float32 `(samples,)`, and its rate in Hz."""
        row = self[i]
        try:
            return audio.load(
                row["audio"], start=row["start"], end=row["end"], sample_rate=sample_rate
            )
        except audio.AudioError as error:
            raise at_row(self, i, error) from None

    def to_arrow(self) -> pa.Table:
        """Return the table. It has `seconds` only where the manifest declares them."""
        return self._table

    def to_pandas(self) -> Any:
        """Return a pandas `DataFrame` with `seconds`, and without the columns of arrays."""
        require("pandas", "to_pandas")
        flat = [field.name for field in self._table.schema if not _is_array(field.type)]
        frame, seconds = self._table.select(flat).to_pandas(), self._try_seconds()[0]
        return frame if seconds is None else frame.assign(seconds=seconds)

    def _facts(self) -> list[str]:
        facts = [counted(len(self), "utterance")]
        for name in ("speaker", "language"):
            if known := sum(map(bool, pc.unique(self._table[name]).to_pylist())):
                facts.append(counted(known, name))
        return facts + [f"{len(self.skipped):,} skipped"] * bool(self.skipped)

    def __repr__(self) -> str:
        return f"<Corpus: {', '.join(self._facts())}>"

    def _repr_html_(self) -> str:
        facts = self._facts()
        if len(self) <= 20_000 or "seconds" in self.columns:  # or the headers take too long
            seconds, note = self._try_seconds()
            facts[1:1] = [] if seconds is None else [format_seconds(seconds.sum())]
            facts += ["some audio cannot be read: see audit(corpus)"] if note else []
        facts += [f"{name} from {place}" for name, place in self._read_from.items()]
        head = self._table.slice(0, 5).to_pylist()
        names = [n for n in self.columns if any(row[n] not in (None, "") for row in head)]
        rows = [{n: _cell(row[n], n) for n in names if n != "audio"} for row in head]
        return summary_html("Corpus", facts, rows)


def from_rows(kind: type[Self], table: pa.Table, read_from: Mapping[str, str]) -> Self:
    """Return a corpus of rows that a reader has checked, with their `_file` and `_line`."""
    empty = kind({"text": []})
    given = dict.fromkeys(empty.columns, pa.nulls(len(table)))
    given |= zip(table.column_names, table.columns)
    origins = pa.table({"file": given.pop("_file").dictionary_encode(), "line": given.pop("_line")})
    columns = {k: v if k == "audio" else _to_column(k, v, len(table)) for k, v in given.items()}
    return empty._replace(_table=pa.table(columns), _origins=origins, _read_from=read_from)


def with_provenance(corpus: Self, root: Path | None, skipped: Iterable[Skipped] = ()) -> Self:
    """Return a copy that records the corpus's folder and its skipped rows."""
    return corpus._replace(_root=root, skipped=tuple(skipped))


def root_of(corpus: Utterances) -> Path | None:
    """Return the folder that a corpus was read from, unless rows have been selected since."""
    return corpus._root


def origins_of(corpus: Utterances) -> pa.Table:
    """Return each row's `file` and `line` in its manifest."""
    return corpus._origins


def origin(corpus: Utterances, i: int) -> tuple[str | None, int | None]:
    return corpus._origins["file"][i].as_py(), corpus._origins["line"][i].as_py()


def where(corpus: Utterances, i: int) -> str:
    """Return row `i`'s file, line and id, to start an error with."""
    return place(*origin(corpus, i), corpus._table["id"][i].as_py())


def at_row(corpus: Utterances, i: int, error: DataError) -> DataError:
    """Return an error of the same kind that names row `i`."""
    placed = copy.copy(error)
    placed.args = (f"{where(corpus, i)}: {error}",)
    return placed


def spans_of(corpus: Utterances) -> list[Span]:
    """Return each row's audio, start and end, as `map_clips` takes them."""
    return list(zip(*(corpus._table[name].to_pylist() for name in ("audio", "start", "end"))))
