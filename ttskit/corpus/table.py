"""A corpus: an immutable table of utterances that remembers where each row came from."""

import copy
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ttskit.corpus import audio
from ttskit.errors import DataError
from ttskit.files import URL, StrPath, local_path
from ttskit.parallel import progress, thread_pool

STRINGS = ("id", "audio", "text", "speaker", "language")
TIMES = ("start", "end", "seconds")


class _Compute:
    """`pyarrow.compute` on first use: it is slow to import, and a training job never needs it."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(import_module("pyarrow.compute"), name)


pc = _Compute()


@dataclass(frozen=True)
class Skipped:
    """A row that `read_corpus(..., errors="skip")` left out, and why."""

    id: str
    kind: str  # "malformed row" or "repeated id"
    file: str
    line: int | None
    message: str


def place(file: str | None, line: int | None, id: str = "") -> str:
    """Return the words that point an error at a row."""
    where = f"{file}, line {line}" if line else file
    return f"{where} (id {id!r})" if where and id else where or f"id {id!r}"


def format_seconds(seconds: float) -> str:
    """Return a total length of audio for a summary, in minutes or hours."""
    minutes = seconds / 60
    return f"{minutes / 60:,.1f} h" if minutes > 90 else f"{minutes:.1f} min"


def select_rows(key: Any, n: int) -> np.ndarray:
    """Return the int64 row numbers that a mask, indices or a slice pick out of `n` rows."""
    if isinstance(key, slice):
        return np.arange(*key.indices(n), dtype=np.int64)
    rows = np.asarray(key)
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "biu"):
        raise TypeError(
            "Select with a row number, a column's name, a slice, a mask or a list of row "
            f"numbers, not {rows.dtype} of shape {rows.shape}."
        )
    if rows.dtype == bool:
        if len(rows) != n:
            raise IndexError(f"The mask has {len(rows)} entries, but there are {n} rows.")
        return np.flatnonzero(rows).astype(np.int64)
    if (outside := rows[(rows >= n) | (rows < -n)]).size:
        raise IndexError(f"Row {outside[0]} is out of range: there are {n} rows.")
    return rows.astype(np.int64) % max(n, 1)


def split_mask(labels: Iterable[Any], val: float, seed: int) -> np.ndarray:
    """Return True for about the share `val` of labels, by a hash of the label and seed alone."""
    if not 0 <= val <= 1:
        raise ValueError(f"val={val!r} must be a share between 0 and 1, such as 0.05.")
    hashes = (hashlib.blake2b(f"{seed}:{label}".encode(), digest_size=8) for label in labels)
    return np.frombuffer(b"".join(h.digest() for h in hashes), "<u8") >> 11 < val * 2**53


def find_repeats(values: Any) -> Iterator[tuple[int, int]]:
    """Yield each row of an Arrow column that repeats an earlier one, with the earliest."""
    if len(pc.unique(values)) < len(values):
        seen: dict[str, int] = {}
        for row, value in enumerate(values.to_pylist()):
            if seen.setdefault(value, row) != row:
                yield row, seen[value]


def _is_scalar(value: object) -> bool:
    return isinstance(value, str | int | float | os.PathLike | np.generic | None)


def _to_arrow(name: str, values: Any) -> Any:
    if name == "audio":
        paths = values.to_pylist() if hasattr(values, "to_pylist") else values
        paths = [os.fspath(path or "") for path in paths]
        whole = [p if not p or re.match(URL, p) else os.path.abspath(p) for p in paths]
        return pa.array(whole, pa.string())
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if not hasattr(values, "__array__"):
        values = [np.asarray(value) if getattr(value, "ndim", 0) else value for value in values]
    elif (values := np.asarray(values)).ndim == 2:  # a vector a row, such as an embedding
        return pa.FixedSizeListArray.from_arrays(pa.array(values.ravel()), values.shape[1])
    return pa.array(values, from_pandas=name in STRINGS + TIMES)


def _to_column(name: str, values: Any, n: int) -> Any:
    """Return values as an Arrow column, of the fixed type if the name has one."""
    try:
        values = _to_arrow(name, [values] * n if _is_scalar(values) else values)
        if name in STRINGS:
            values = values.cast(pa.large_string()).fill_null("")
        elif name in TIMES:
            values = values.cast(pa.float64())
            values = pc.if_else(pc.is_nan(values), None, values)
    except (pa.ArrowException, TypeError, OverflowError, UnicodeError) as error:
        raise DataError(f"Column {name!r} needs values of one fitting type: {error}.") from error
    if len(values) != n:
        raise DataError(f"Column {name!r} has {len(values)} values for {n} rows.")
    return values


def _shorten(value: object) -> str:
    text = "" if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)
    limit = 80 if isinstance(value, str) else 24
    return text if len(text) <= limit else text[: limit - 1] + "…"


class Corpus:
    """Utterances: `id`, `audio`, `text`, `speaker`, `language`, `start`, `end` and more columns.

    Make one with `read_corpus`, or from an Arrow table, a DataFrame or a dict of columns.
    `speaker` and `language` are "" where unknown. `start` and `end` are seconds into the
    audio, and None (NaN in an array) for a whole file.

    >>> c = Corpus({"id": ["a", "b"], "audio": ["a.wav", "b.wav"], "text": ["One.", "Two."]})
    >>> c[c["id"] != "a"].with_columns(speaker="ann")[0]
    {'id': 'b', 'audio': '...b.wav', 'text': 'Two.', 'speaker': 'ann', 'language': '', ...}
    """

    def __init__(self, columns: Any) -> None:
        if isinstance(columns, pa.Table):
            columns = dict(zip(columns.column_names, columns.columns))
        given = dict(columns)
        if "audio" not in given and "text" not in given:
            raise DataError(f"A corpus needs an 'audio' or a 'text' column, not {list(given)}.")
        n = next((len(values) for values in given.values() if not _is_scalar(values)), 1)
        if "id" not in given:
            paths = _to_column("audio", given.get("audio", ""), n).to_pylist()
            given["id"] = [Path(path).stem or str(i) for i, path in enumerate(paths)]
        blank = dict.fromkeys((*STRINGS, "start", "end"), pa.nulls(n))
        self._table = pa.table({k: _to_column(k, v, n) for k, v in (blank | given).items()})
        files = pa.nulls(n, pa.string()).dictionary_encode()
        self._origins = pa.table({"file": files, "line": pa.nulls(n, pa.int64())})
        self._root: Path | None = None  # the folder, if these are all of its rows
        self._seconds: np.ndarray | None = None
        self.skipped: tuple[Skipped, ...] = ()
        self._check_ids()

    @classmethod
    def _from_rows(cls, table: pa.Table) -> "Corpus":
        """Return a reader's checked rows, which come with their `_file` and `_line`."""
        given = dict(zip(table.column_names, table.columns))
        origins = pa.table(
            {"file": given.pop("_file").dictionary_encode(), "line": given.pop("_line")}
        )
        blank = dict.fromkeys((*STRINGS, "start", "end"), pa.nulls(len(table)))
        columns = {
            k: v if k == "audio" else _to_column(k, v, len(table))
            for k, v in (blank | given).items()
        }
        return cls({"text": []})._replace(_table=pa.table(columns), _origins=origins)

    def _replace(self, **attributes: Any) -> "Corpus":
        new = copy.copy(self)
        vars(new).update(attributes)
        return new

    def _check_ids(self) -> None:
        for row, first in find_repeats(self._table["id"]):
            places = [
                place(*self._origin(i)) if self._origin(i)[0] else f"row {i}" for i in (first, row)
            ]
            raise DataError(
                f"Duplicate id {self[row]['id']!r}: {places[0]} and {places[1]}. "
                "Give each row an id of its own."
            )

    def _origin(self, i: int) -> tuple[str | None, int | None]:
        return self._origins["file"][i].as_py(), self._origins["line"][i].as_py()

    def _where(self, i: int) -> str:
        return place(*self._origin(i), self._table["id"][i].as_py())

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the columns."""
        return tuple(self._table.column_names)

    def __len__(self) -> int:
        return self._table.num_rows

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for batch in self._table.to_batches(4096):
            yield from batch.to_pylist()

    def __getitem__(self, key: Any) -> Any:
        """Return a row as a dict, a column as an array, or several rows as a corpus."""
        if isinstance(key, str):
            return self._measure().copy() if key == "seconds" else self._column(key)
        if isinstance(key, int | np.integer):
            return self._table.slice(select_rows([key], len(self))[0], 1).to_pylist()[0]
        rows = select_rows(key, len(self))
        return self._replace(
            _table=self._table.take(rows),
            _origins=self._origins.take(rows),
            _seconds=None if self._seconds is None else self._seconds[rows],
            _root=None,
        )

    def _column(self, name: str) -> np.ndarray:
        if name not in self.columns:
            raise KeyError(f"No column {name!r}. The columns are {', '.join(self.columns)}.")
        column = self._table[name]
        if pa.types.is_fixed_size_list(column.type) and not column.null_count:
            return np.array(pc.list_flatten(column)).reshape(len(self), column.type.list_size)
        return np.array(column.to_numpy())

    def _measure(self) -> np.ndarray:
        """Return each row's seconds: as declared, else its segment's, else from the header."""
        if self._seconds is None:
            start = np.nan_to_num(self._column("start"))
            seconds = self._column("end") - start
            if "seconds" in self.columns:
                declared = self._column("seconds")
                seconds = np.where(np.isnan(declared), seconds, declared)
            rows = np.flatnonzero(np.isnan(seconds))
            sources = self._table["audio"]
            sizes = self._map(lambda i: audio.measure(sources[i].as_py()), rows, "Measuring")
            seconds[rows] = [samples / rate for samples, rate, _ in sizes] - start[rows]
            self._seconds = seconds
        return self._seconds

    def _at(self, i: int, job: Callable[[int], Any]) -> Any:
        try:
            return job(i)
        except audio.AudioError as error:
            raise audio.AudioError(f"{self._where(i)}: {error}", error.kind) from None

    def _map(self, job: Callable[[int], Any], rows: Any, label: str) -> list[Any]:
        """Run a job on the audio of some rows, in threads."""
        results: list[Any] = []
        with thread_pool() as pool, progress(label, len(rows)) as bar:
            for first in range(0, len(rows), 256):  # a million waiting jobs would fill memory
                results += pool.map(lambda i: self._at(int(i), job), rows[first : first + 256])
                bar.update(len(results) - first)
        return results

    def __add__(self, other: "Corpus") -> "Corpus":
        if not isinstance(other, Corpus):
            return NotImplemented
        try:
            table, origins = (
                pa.concat_tables(pair, promote_options="permissive")
                for pair in ([self._table, other._table], [self._origins, other._origins])
            )
        except pa.ArrowException as error:
            raise DataError(f"The corpora's columns differ in type: {error}.") from error
        joined = self._replace(
            _table=table,
            _origins=origins,
            _seconds=None,
            _root=self._root if self._root == other._root else None,
            skipped=tuple(dict.fromkeys(self.skipped + other.skipped)),
        )
        joined._check_ids()
        return joined

    def with_columns(self, **columns: Any) -> "Corpus":
        """Return a copy with columns added or replaced: one value a row, or one for all rows."""
        table = dict(zip(self.columns, self._table.columns))
        moved = not columns.keys().isdisjoint(("audio", *TIMES))
        if moved:
            table.pop("seconds", None)  # declared for other audio
        table |= {name: _to_column(name, values, len(self)) for name, values in columns.items()}
        new = self._replace(_table=pa.table(table), _seconds=None if moved else self._seconds)
        if "id" in columns:
            new._check_ids()
        return new

    def split(
        self, val: float = 0.05, *, by: str | None = None, seed: int = 0
    ) -> tuple["Corpus", "Corpus"]:
        """Return `(train, val)`, with about the share `val` of the ids, or of `by`, held out.

        A hash decides, so a row keeps its side as the corpus grows.
        """
        mask = split_mask(self[by or "id"], val, seed)
        return self[~mask], self[mask]

    def load_audio(self, i: int, sample_rate: int | None = None) -> tuple[np.ndarray, int]:
        """Return row `i` as mono float32 `(samples,)`, and its rate in Hz."""
        row = self[i]
        times = {"start": row["start"], "end": row["end"]}
        return self._at(i, lambda _: audio.load(row["audio"], sample_rate=sample_rate, **times))

    def to_arrow(self) -> pa.Table:
        """Return the table. It has `seconds` only where the manifest declares them."""
        return self._table

    def write(self, path: StrPath, *, format: str | None = None) -> Path:
        """Write a manifest to a file, or into a folder, and return its path.

        `format` is "csv", "xlsx", "parquet", "ljspeech", "filelist", "nemo" or "lhotse"; by
        default the file's name tells, or it is CSV. What the format cannot hold is refused, and a
        warning names any further columns that it leaves out.

        >>> Corpus({"audio": ["wavs/a.wav"], "text": ["One."]}).write(".", format="ljspeech").name
        'metadata.csv'
        """
        from ttskit.corpus.formats import writers

        return writers.write(self, local_path(path), format)[0]

    def export(
        self,
        folder: StrPath,
        *,
        format: str = "csv",
        sample_rate: int | None = None,
        trim_db: float | None = None,
        level_db: float | None = None,
    ) -> "Corpus":
        """Write mono 16-bit `wavs/ID.wav` and a manifest into a new folder; return that corpus.

        `sample_rate` (Hz) is needed if the clips' rates differ. `trim_db=40` cuts ends that are
        40 dB below the loudest part. `level_db=-23` brings the speech to that RMS, in dBFS.
        """
        from ttskit.corpus.export import export

        return export(self, local_path(folder), format, sample_rate, trim_db, level_db)

    def _facts(self) -> list[str]:
        counts = {"utterance": len(self)}
        for name in ("speaker", "language"):
            if known := sum(map(bool, pc.unique(self._table[name]).to_pylist())):
                counts[name] = known
        facts = [f"{count:,} {name}{'s' * (count != 1)}" for name, count in counts.items()]
        return facts + [f"{len(self.skipped):,} skipped"] * bool(self.skipped)

    def __repr__(self) -> str:
        return f"<Corpus: {', '.join(self._facts())}>"

    def _repr_html_(self) -> str:
        from ttskit.summaries import summary_html

        facts = self._facts()
        if len(self) <= 20_000 or "seconds" in self.columns:  # or the headers take too long
            try:
                facts.insert(1, format_seconds(self._measure().sum()))
            except DataError:
                facts.append("some audio cannot be read: see audit(corpus)")
        head = self._table.slice(0, 5).to_pylist()
        names = [n for n in self.columns if any(row[n] not in (None, "") for row in head)]
        rows = [{n: _shorten(row[n]) for n in names if n != "audio"} for row in head]
        return summary_html("Corpus", facts, rows)
