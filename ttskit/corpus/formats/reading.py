"""What is done alike for every layout: naming columns, refusing bad rows, ids and times."""

import json
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ttskit.corpus.formats.paths import EXTENSION, TEXT_FILE, locate, mend, nfc
from ttskit.corpus.formats.roles import ALIASES, find_times, plain, to_seconds, trim
from ttskit.corpus.table import (
    STRINGS,
    TIMES,
    Self,
    Skipped,
    find_repeats,
    from_rows,
    name_rows,
    pc,
    place,
    with_provenance,
)
from ttskit.errors import DataError
from ttskit.files import read_text

Columns = Mapping[str, Any]  # by name
NO_TEXT = "For audio without transcripts, pass text=False."


def tidy(values: Any) -> Any:
    """Return a column as strings with no space around them and with accents composed."""
    values = trim(values)
    return mend(values, pc.invert(pc.string_is_ascii(values)), nfc)


def to_array(values: list[Any]) -> Any:
    """Return JSON values as Arrow. A field whose values differ in type becomes strings."""
    present = [value for value in values if value is not None]
    if present and all(isinstance(value, dict) for value in present):
        keys = dict.fromkeys(chain(*present)) or {"": None}
        fields = [to_array([(value or {}).get(key) for value in values]) for key in keys]
        return pa.StructArray.from_arrays(fields, list(keys))
    if present and all(isinstance(value, list) for value in present):
        offsets = [0, *accumulate(len(value or ()) for value in values)]
        missing = pa.array([value is None for value in values])
        return pa.ListArray.from_arrays(offsets, to_array(list(chain(*present))), mask=missing)
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError):
        return pa.array([v if isinstance(v, str | None) else json.dumps(v) for v in values])


def columns_of(table: pa.Table) -> dict[str, Any]:
    return dict(zip(table.column_names, table.columns))


def with_columns(table: pa.Table, **columns: Any) -> pa.Table:
    return pa.table(columns_of(table) | columns)


def field_of(values: Any, name: str, kind: Any = None) -> Any:
    """Return a field of a column of structs; nulls where no record has it."""
    found = pa.types.is_struct(values.type) and values.type.get_field_index(name) >= 0
    field = pc.struct_field(values, [name]) if found else pa.nulls(len(values))
    if kind == "list":
        kind = pa.list_(pa.null()) if pa.types.is_null(field.type) else None
    return field.cast(kind) if kind else field


def _concat(tables: list[pa.Table]) -> pa.Table:
    """Join tables. A column that holds strings in one and numbers in another becomes strings."""
    tables = [table for table in tables if len(table)] or [pa.table({})]
    words = {f.name for t in tables for f in t.schema if str(f.type) in ("string", "large_string")}
    alike = [
        pa.table({n: c.cast(pa.large_string()) if n in words else c for n, c in columns.items()})
        for columns in map(columns_of, tables)
    ]
    return pa.concat_tables(alike, promote_options="permissive")


def _move_speaker_labels(columns: dict[str, Any]) -> None:
    """Take "Speaker 0: " out of the texts, unless a text is a dialogue with several labels."""
    text, label = columns["text"], r"(?i)\[?(?P<name>speaker[ _]?\d+)\]?:\s*"
    opened = pc.match_substring_regex(text, f"^{label}")
    if pc.any(opened).as_py():
        single = pc.and_(opened, pc.equal(pc.count_substring_regex(text, label), 1))
        columns["text"] = pc.if_else(single, pc.replace_substring_regex(text, label, ""), text)
        names = pc.struct_field(pc.extract_regex(pc.if_else(single, text, None), label), "name")
        if pc.count_distinct(names).as_py() > 1:  # else each row may number its own speakers
            columns.setdefault("speaker", names.fill_null(""))


def _make_ids(names: Any, top: Path, starts: np.ndarray) -> Any:
    """Return ids from paths. Those below `top` count from there, with a shard as a folder."""
    names, prefix = trim(names), top.as_posix().rstrip("/") + "/"
    if pc.any(pc.starts_with(names, prefix)).as_py():
        pattern = rf"^{re.escape(prefix)}(?:(.*?)\.(?:tar|parquet)(/))?"
        names = pc.replace_substring_regex(names, pattern, r"\1\2")
    return tidy(name_rows(pc.replace_substring_regex(names, EXTENSION, ""), starts))


@dataclass
class Reading:
    """One call of `read_corpus`: its options, the rows that it skips and its warnings."""

    format: str | None = None
    errors: str = "raise"
    columns: Mapping[str, str] | Sequence[str] | None = None
    encoding: str | None = None
    text: bool = True  # whether each row needs a transcript
    skipped: list[Skipped] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # warnings, given when the reading ends
    read_from: dict[str, str] = field(default_factory=dict)  # a column's place or name in the file

    @property
    def _chosen(self) -> Mapping[str, str]:
        return self.columns if isinstance(self.columns, Mapping) else {}

    def reject(
        self, file: object, line: int | None, cause: str, id: str = "", kind: str = "malformed row"
    ) -> None:
        """Raise for a bad row or, with `errors="skip"`, note that it is left out."""
        message = f"{place(str(file), line, id[:80])}: {cause}"
        if self.errors == "raise":
            raise DataError(f"{message} To leave such rows out, pass errors='skip'.")
        self.skipped.append(Skipped(id, kind, str(file), line, message))

    def match(self, names: Iterable[str]) -> dict[str, list[str]]:
        """Return, for each column of a corpus, the names in a file that may stand for it."""
        chosen = self._chosen
        taken = set(map(plain, chosen.values()))
        roles = {role: [n for n in names if plain(n) == plain(chosen[role])] for role in chosen}
        free = [name for name in names if plain(name) not in taken]
        for role, others in ALIASES.items():
            if role not in chosen and not (role == "normalized_text" and "text" in chosen):
                exact = [name for name in free if plain(name) == role]
                roles[role] = exact or [n for o in others.split() for n in free if plain(n) == o]
        return {role: found for role, found in roles.items() if found or role in chosen}

    def table(self, file: Path, lines: Any, given: Columns, numbered: bool = False) -> pa.Table:
        """Return a file's rows under the corpus's column names, with each row's file and line.

        `numbered` says that the file has no header. A reader whose audio paths are final adds the
        column `_id_from`: a path to make each row's id from.
        """
        if not len(lines):
            return pa.table({})
        # A vector such as `spk` is no speaker's name. Under the column's own name it is an error.
        given = {n: pa.array(v) if isinstance(v, np.ndarray) else v for n, v in given.items()}
        nested = {name for name in given if pa.types.is_nested(given[name].type)}
        roles = self.match([name for name in given if name not in nested or plain(name) in ALIASES])
        untranscribed = roles.keys().isdisjoint(["text", "normalized_text"])
        if untranscribed and not self.text:
            given["text"], roles["text"] = pa.nulls(len(lines)), ["text"]
        elif untranscribed:
            for name in nested & {"messages", "conversation", "conversations"}:
                raise DataError(
                    f"{file}: each row is a conversation ({name!r}), but a corpus has a row for "
                    "each turn. Build it with tk.Corpus({'audio': paths, 'text': texts})."
                )
            roles["text"] = []
        if roles.keys().isdisjoint(["audio", "id"]):
            roles["audio"] = []
        for role, found in roles.items():
            if not found or (len(found) > 1 and role in ("audio", "text")):
                kept = "".join(f"{r!r}: {n!r}, " for r, n in self._chosen.items() if r != role)
                names = [name for name in given if name != "_id_from"]
                advice = f" {NO_TEXT}" if untranscribed and role == "text" else ""
                raise DataError(
                    f"{file}: cannot tell which column is {role!r} among {names}. "
                    f"Name it with columns={{{kept}{role!r}: ...}}.{advice}"
                )
        used = {role: found[0] for role, found in roles.items()}
        if not numbered and "_id_from" not in given:
            used |= self._find_times(file, given, used)
        columns = {role: given[name] for role, name in used.items()}
        for role in columns.keys() & TIMES:
            if plain(used[role]).endswith("_ms"):
                columns[role] = to_seconds(columns[role]) / 1000
        for name in given:
            if name not in used.values():
                columns[f"other_{name}" if name in used else name] = given[name]
        if "text" not in columns:
            columns["text"] = columns.pop("normalized_text")
        elif "normalized_text" in used:
            raw, text = tidy(columns["text"]), tidy(columns.pop("normalized_text"))
            columns["text"] = pc.if_else(pc.equal(text, ""), raw, text)
            if columns.setdefault("raw_text", raw) is raw:
                used["raw_text"] = used["text"]
        used["text"] = used.pop("normalized_text", "") or used["text"]
        places = {name: f"column {i}" for i, name in enumerate(given, 1) if numbered}
        self.read_from |= {n: places[n] for n in places if n in columns and n not in used}
        self.read_from |= {r: places.get(n, repr(n)) for r, n in used.items() if places or n != r}
        files = pa.DictionaryArray.from_arrays(np.zeros(len(lines), np.int32), [str(file)])
        return pa.table(columns | {"_file": files, "_line": pa.array(lines, pa.int64())})

    def _find_times(self, file: Path, given: Columns, used: dict[str, str]) -> dict[str, str]:
        """Return the columns that hold a segment's times under other names. Warn if unsure."""
        times, sure = find_times(given, used)
        if not times:
            return {}
        names = used | times
        span = {role: to_seconds(given[names[role]]) for role in TIMES if role in names}
        lengths = span["end"] - span["start"] if "end" in span else span.get("seconds", 0)
        if np.mean(lengths > 200) > 0.5 and not plain(names["start"]).endswith("_ms"):
            advice = "They do not look like seconds: convert them, and name them start and end"
        elif sure:
            return times
        else:
            advice = f"Unless the clips are cut already, pass columns={ {**self._chosen, **times} }"
        self.doubts.append(f"{file}: {list(times.values())} may be a segment's times. {advice}.")
        return {}

    def find_audio(
        self, parts: list[pa.Table], path: Path, root: Path | None, alone: bool
    ) -> tuple[pa.Table, Path]:
        """Return a manifest's rows with absolute paths, and the folder that holds the corpus."""
        columns, folder = columns_of(_concat(parts)), path if path.is_dir() else path.parent
        for name in (columns.keys() - {"audio"}) & set(STRINGS):
            columns[name] = tidy(columns[name])
        if "_id_from" not in columns and columns:
            listed = trim(columns.get("audio", columns.get("id")))  # with its accents as they are
            listed = pc.replace_substring(listed, "\\", "/")
            paths, base = locate(listed, path, root, flat=self.format == "ljspeech")
            if "audio" not in columns or "id" not in columns:
                columns.pop("id", None)
                columns["_id_from"] = listed if alone else paths  # other lists may repeat a path
            columns["audio"], folder = paths, folder if base.is_relative_to(folder) else base
        table = pa.table(columns)
        if len(table) and pc.all(pc.match_substring_regex(table["text"][:16], TEXT_FILE)).as_py():
            table = self._read_texts(table, path, root)
        return table, folder

    def _read_texts(self, table: pa.Table, path: Path, root: Path | None) -> pa.Table:
        """Replace a column of paths to transcripts, such as `wavs/a.txt`, by those files' texts."""
        listed = pc.replace_substring(trim(table["text"]), "\\", "/")
        texts: list[str | None] = [None] * len(table)
        for row, file in enumerate(locate(listed, path, root, flat=True)[0].to_pylist()):
            try:
                texts[row] = file and " ".join(read_text(file, encoding=self.encoding).split())
            except DataError as error:
                self.reject(table["_file"][row].as_py(), table["_line"][row].as_py(), str(error))
        return with_columns(table, text=tidy(pa.array(texts))).filter(pa.array(texts).is_valid())

    def finish(
        self, kind: type[Self], parts: list[pa.Table], path: Path, folder: Path | None
    ) -> Self:
        """Name and check the rows that were found at `path`, and return the corpus."""
        for doubt in self.doubts[:3]:
            warnings.warn(doubt, stacklevel=4)
        table = _concat(parts)
        if len(table):
            columns = columns_of(table)
            _move_speaker_labels(columns)
            times = {name: to_seconds(columns[name]) for name in TIMES if name in columns}
            start, end, seconds = (times.get(name, np.full(len(table), np.nan)) for name in TIMES)
            end = np.where(np.isnan(end), np.round(start + seconds, 9), end)
            if (names := columns.pop("_id_from", None)) is not None:
                ids = _make_ids(names, path, start)
                columns["id"] = pc.coalesce(columns["id"], ids) if "id" in columns else ids
            table = pa.table(columns | times | {"start": start, "end": end})
            table = self._drop_bad_rows(table, columns)
        if not len(table) and not self.skipped:
            raise DataError(f"{path} holds no utterances. Check that it is the right file.")
        if self.skipped:
            self.skipped.sort(key=lambda row: (row.file, row.line or 0))
            count, first = len(self.skipped), self.skipped[0].message
            warnings.warn(f"Rows left out: {count} (see .skipped). First: {first}", stacklevel=4)
        corpus = from_rows(kind, table, self.read_from) if len(table) else kind({"text": []})
        return with_provenance(corpus, folder, self.skipped)

    def _drop_bad_rows(self, table: pa.Table, given: dict[str, Any]) -> pa.Table:
        keep = np.ones(len(table), bool)

        def origin(row: int) -> tuple[str, int | None]:
            return table["_file"][row].as_py(), table["_line"][row].as_py()

        def drop(row: int, cause: str, kind: str = "malformed row") -> None:
            if keep[row]:
                self.reject(*origin(row), cause, table["id"][row].as_py(), kind)
            keep[row] = False

        for name in ("audio", "id"):
            for row in np.flatnonzero(pc.equal(table[name], "")).tolist():
                drop(row, f"its {name} is empty. Fill it in.")
        for name in (name for name in TIMES if name in given):
            values = table[name].to_numpy()
            for row in np.flatnonzero((values < 0) | np.isinf(values)).tolist():
                drop(row, f"{name} is {given[name][row].as_py()!r}. Give seconds, such as 1.25.")
        start, end = np.nan_to_num(table["start"].to_numpy()), table["end"].to_numpy()
        for row in np.flatnonzero(end <= start).tolist():
            drop(row, f"it ends at {end[row]:g} s and starts at {start[row]:g} s. Correct it.")
        rows = np.flatnonzero(keep)
        for row, first in find_repeats(table["id"] if keep.all() else table["id"].take(rows)):
            cause = f"duplicate id, also at {place(*origin(rows[first]))}. Remove or rename one."
            drop(rows[row], cause, "repeated id")
            [lost] = table.select(["audio", "start", "end", "text"]).slice(rows[row], 1).to_pylist()
            self.skipped[-1] = replace(self.skipped[-1], row=lost)
        return table if keep.all() else table.filter(keep)
