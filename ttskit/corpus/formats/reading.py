"""What all readers share: column names, bad rows, ids and times."""

import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ttskit.corpus.formats.paths import EXTENSION, locate, mend, nfc
from ttskit.corpus.table import (
    STRINGS,
    TIMES,
    Self,
    Skipped,
    find_repeats,
    from_rows,
    pc,
    place,
    with_provenance,
)
from ttskit.errors import DataError

# Each column, and its other names in files, as `plain` spells them.
ALIASES = {
    "id": "utt_id utterance_id clip_id file_id",
    "audio": "audio_filepath audio_file audio_path audio_filename file_name filename file_path "
    "filepath path file wav wav_path wav_file wav_filename",
    "text": "sentence transcript transcription raw_text text_original original_text",
    "normalized_text": "text_normalized normalised_text normalized_transcription",
    "speaker": "speaker_name speaker_id client_id spk spk_id",
    "language": "lang locale",
    "start": "offset",
    "end": "",
    "seconds": "duration",
}


def plain(name: str) -> str:
    """Return a column's name in lower case, with underscores between its words."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.strip())
    return re.sub(r"[\s-]+", "_", words).lower()


def _trim(values: Any) -> Any:
    values = values.cast(pa.large_string()).fill_null("")
    whole = values if isinstance(values, pa.Array) else values.combine_chunks()
    return pc.utf8_trim_whitespace(whole)


def tidy(values: Any) -> Any:
    """Return a column as strings with no space around them and with accents composed."""
    values = _trim(values)
    return mend(values, pc.invert(pc.string_is_ascii(values)), nfc)


def _name_rows(listed: Any, starts: np.ndarray) -> Any:
    """Return ids for rows that have none: the file's stem, and more of its path if need be."""
    names = pc.replace_substring_regex(listed, EXTENSION, "")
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


def _to_seconds(values: Any) -> np.ndarray:
    """Return times as floats: NaN where there is none, and -1 for what is not a number."""
    if pa.types.is_integer(values.type) or pa.types.is_floating(values.type):
        return np.asarray(values.to_numpy(), np.float64)
    text = _trim(values)
    # "1,234" may be a thousand, unless another value shows that the comma is a decimal mark.
    if pc.any(pc.match_substring_regex(text, r"^(0,\d+|\d+,(\d\d?|\d{4,}))$")).as_py():
        text = pc.replace_substring(text, ",", ".")
    number = pc.match_substring_regex(text, r"^\+?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$")
    other = pc.if_else(pc.equal(text, ""), "nan", "-1").cast(text.type)
    return np.asarray(pc.if_else(number, text, other).cast(pa.float64()))


@dataclass
class Reading:
    """One call of `read_corpus`: its options, and the rows that it has left out."""

    format: str | None = None
    errors: str = "raise"
    columns: Mapping[str, str] | Sequence[str] | None = None
    encoding: str | None = None
    skipped: list[Skipped] = field(default_factory=list)

    def reject(
        self, file: object, line: int | None, cause: str, id: str = "", kind: str = "malformed row"
    ) -> None:
        """Raise for a bad row, or note that it is left out."""
        message = f"{place(str(file), line, id[:80])}: {cause}"
        if self.errors == "raise":
            raise DataError(f"{message} errors='skip' leaves such rows out.")
        self.skipped.append(Skipped(id, kind, str(file), line, message))

    def match(self, names: Iterable[str]) -> dict[str, list[str]]:
        """Return, for each column of a corpus, the names in a file that may stand for it."""
        chosen = self.columns if isinstance(self.columns, Mapping) else {}
        taken = set(map(plain, chosen.values()))
        roles = {role: [n for n in names if plain(n) == plain(chosen[role])] for role in chosen}
        free = [name for name in names if plain(name) not in taken]
        for role, others in ALIASES.items():
            if role not in chosen and not (role == "normalized_text" and "text" in chosen):
                exact = [name for name in free if plain(name) == role]
                roles[role] = exact or [n for o in others.split() for n in free if plain(n) == o]
        return {role: found for role, found in roles.items() if found or role in chosen}

    def table(self, file: Path, lines: Any, given: Mapping[str, Any]) -> pa.Table:
        """Return a file's rows under the corpus's column names, with the place of each."""
        if not len(lines):
            return pa.table({})
        # A vector such as `spk` is no speaker's name. Under the column's own name it is an error.
        nested = {n for n in given if pa.types.is_nested(getattr(given[n], "type", pa.null()))}
        roles = self.match([name for name in given if name not in nested or plain(name) in ALIASES])
        if roles.keys().isdisjoint(["text", "normalized_text"]):
            roles["text"] = []
        if roles.keys().isdisjoint(["audio", "id"]):
            roles["audio"] = []
        for role, found in roles.items():
            if not found or (len(found) > 1 and role in ("audio", "text")):
                raise DataError(
                    f"{file}: cannot tell which column is {role!r} among {list(given)}. "
                    f"Name it with columns={{{role!r}: ...}}."
                )
        used = {role: found[0] for role, found in roles.items()}
        columns = {role: given[name] for role, name in used.items()}
        for name in given:
            if name not in used.values():
                columns[f"other_{name}" if name in used else name] = given[name]
        if "text" not in columns:
            columns["text"] = columns.pop("normalized_text")
        elif "normalized_text" in used:
            raw, text = tidy(columns["text"]), tidy(columns.pop("normalized_text"))
            columns |= {"text": pc.if_else(pc.equal(text, ""), raw, text), "raw_text": raw}
        files = pa.DictionaryArray.from_arrays(np.zeros(len(lines), np.int32), [str(file)])
        return pa.table(columns | {"_file": files, "_line": pa.array(lines, pa.int64())})

    def finish(
        self, kind: type[Self], parts: list[pa.Table], path: Path, root: Path | None
    ) -> Self:
        """Check the rows that the readers found, find their audio, and return the corpus."""
        table = pa.concat_tables(parts, promote_options="permissive")
        columns = dict(zip(table.column_names, table.columns))
        for name in columns.keys() & STRINGS:  # a path keeps its accents as they are listed
            columns[name] = (_trim if name == "audio" else tidy)(columns[name])
        times = {name: _to_seconds(columns[name]) for name in TIMES if name in columns}
        folder = path if path.is_dir() else path.parent
        if len(table):
            listed = pc.replace_substring(columns.get("audio", columns.get("id")), "\\", "/")
            none = np.full(len(table), np.nan)
            start, seconds = times.get("start", none), times.get("seconds", none)
            end = times.get("end", np.round(start + seconds, 9))
            if "audio" not in columns or "id" not in columns:
                columns["id"] = tidy(_name_rows(listed, start))
            columns["audio"], base = locate(listed, folder, root)
            folder = folder if base.is_relative_to(folder) else base
            table = pa.table(columns | times | {"start": start, "end": end})
            table = self._drop_bad_rows(table, columns)
        if not len(table) and not self.skipped:
            raise DataError(f"{path} holds no utterances. Check that it is the right file.")
        if self.skipped:
            self.skipped.sort(key=lambda row: (row.file, row.line or 0))
            count, first = len(self.skipped), self.skipped[0].message
            warnings.warn(f"Rows left out: {count} (see .skipped). First: {first}", stacklevel=4)
        corpus = from_rows(kind, table) if len(table) else kind({"text": []})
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
        return table if keep.all() else table.filter(keep)
