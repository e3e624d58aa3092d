"""The explorer's list of clips: searching, filtering and sorting."""

import operator
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ttskit import audio
from ttskit.corpus import Skipped
from ttskit.corpus.table import place
from ttskit.errors import DataError
from ttskit.files import read_lines
from ttskit.parallel import map_ahead, thread_pool
from ttskit.quality.following import Decision, Outcome
from ttskit.quality.report import Report
from ttskit.quality.review import as_corpus, findings_by_id

_STATES: dict[str, Callable[[Decision], bool]] = {
    "undecided": lambda decision: "verdict" not in decision,
    "kept": lambda decision: decision.get("verdict") == "keep",
    "rejected": lambda decision: decision.get("verdict") == "reject",
    "corrected": lambda decision: "text" in decision,
    "cut": lambda decision: "start" in decision,
}
_SIGNS = {"<=": operator.le, ">=": operator.ge, "!=": operator.ne}
_SIGNS |= {"<": operator.lt, ">": operator.gt, "=": operator.eq}
_NUMBER = r"[-+]?\d*[.,]?\d+(?:e[-+]?\d+)?"
_BESIDE_A_CLIP = ("snr", "level", "mismatch", "misfit")  # and the measure sorted by


@dataclass(frozen=True)
class Query:
    """What the explorer's search box and menus hold. An empty string filters nothing out."""

    search: str = ""
    show: str = ""
    speaker: str = ""
    sort: str = ""
    descending: bool = False


class Catalogue:
    """The corpus's rows, followed by `strays`. An entry's key is its position in that order.

    A stray is an unreadable line, an audio file that no line lists, or audio left out by `segment`.
    """

    def __init__(self, data: Any) -> None:
        self.corpus, self._findings = as_corpus(data), findings_by_id(data)
        self.ids, self._table = self.corpus["id"], self.corpus.to_arrow()
        self.strays = list(self.corpus.skipped)
        for f in data.findings if isinstance(data, Report) else ():
            if f.kind == "unlisted audio":
                self.strays.append(Skipped("", f.kind, str(f.file), None, f.message, 0))

        found = {
            name: np.asarray(column.cast(pa.float64(), safe=False))
            for name, column in zip(self._table.column_names, self._table.columns)
            if pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
        }
        start, blank = np.nan_to_num(found["start"]), np.full(len(self.ids), np.nan)
        declared = found.pop("seconds", blank)
        self._measures = {"seconds": np.where(np.isnan(declared), found["end"] - start, declared)}
        self._measures |= {name: v for name, v in found.items() if not np.isnan(v).all()}
        for name, values in data.measures.items() if isinstance(data, Report) else ():
            if values.dtype.kind == "f" and not np.isnan(values).all():
                self._measures[name] = values.copy()
        self._names = list(dict.fromkeys(["seconds", "pace", *self._measures]))
        self._start, self._unread = start, np.isnan(self._measures["seconds"])

    def menus(self, outcome: Outcome) -> dict[str, list[str]]:
        """Return the choices for each menu of a `Query`."""
        kinds = {f.kind for found in self._findings.values() for f in found}
        kinds |= {stray.kind for stray in self.strays}
        states = [*_STATES, *["withheld"] * bool(outcome.withheld)]
        return {
            "show": [*states, *["with findings"] * bool(kinds), *sorted(kinds)],
            "speaker": sorted(set(self.corpus["speaker"]) - {""}),
            "sort": self._names,
        }

    def find(self, query: Query, outcome: Outcome, tell: Callable[[str], None]) -> np.ndarray:
        """Return the keys that match, in order. `tell` gets progress messages."""
        words, limits = self._parse(query.search)
        wanted, decisions = np.ones(len(self.ids), bool), outcome.decisions
        if words:
            found = (
                pc.match_substring(self._table[c], words, ignore_case=True) for c in ("id", "text")
            )
            edited = {id for id, d in decisions.items() if words in d.get("text", "").lower()}
            wanted = pc.or_(*found).to_numpy() | self._where(edited.__contains__)
        if query.speaker:
            wanted &= pc.equal(self._table["speaker"], query.speaker).to_numpy()
        if query.show in _STATES:
            wanted &= self._where(lambda id: _STATES[query.show](decisions.get(id, {})))
        elif query.show == "withheld":
            wanted &= self._where(outcome.withheld.__contains__)
        elif query.show:
            wanted &= self._where(lambda id: _shows(query, self._findings.get(id, ())))
        rows = np.flatnonzero(wanted)
        for name, sign, limit in limits:
            values = self._values(name, rows, decisions, tell)
            rows = rows[_SIGNS[sign](values, limit) & ~np.isnan(values)]
        if query.sort:
            values = self._values(query.sort, rows, decisions, tell)
            rows = rows[np.argsort(-values if query.descending else values, kind="stable")]
        strays = [
            len(self.ids) + i
            for i, stray in enumerate(() if query.speaker or limits else self.strays)
            if words in f"{_name(stray)} {stray.message}".lower() and _shows(query, [stray])
        ]
        return np.concatenate([rows, np.array(strays, int)])

    def _parse(self, search: str) -> tuple[str, list[tuple[str, str, float]]]:
        """Split a search into its words, in lower case, and limits such as `snr<15`."""
        names = {name.lower(): name for name in self._names}
        name, sign = "|".join(map(re.escape, names)), "|".join(_SIGNS)
        term = re.compile(rf"(?<!\S)({name})\s*({sign})\s*({_NUMBER})(?!\S)")
        limits = [
            (names[name], sign, float(number.replace(",", ".")))
            for name, sign, number in term.findall(search.lower())
        ]
        return term.sub("", search.lower()).strip(), limits

    def _where(self, test: Callable[[str], bool]) -> np.ndarray:
        return np.fromiter(map(test, self.ids), bool, len(self.ids))

    def _values(
        self,
        name: str,
        rows: np.ndarray,
        decisions: Mapping[str, Decision],
        tell: Callable[[str], None],
    ) -> np.ndarray:
        """Return a measure of some rows, or NaN. Seconds and pace follow the review's changes."""
        if name != "seconds" and name in self._measures:
            return self._measures[name][rows]
        self._read_lengths(rows[self._unread[rows]], tell)
        seconds = self._measures["seconds"][rows]
        characters = pc.utf8_length(self._table["text"].take(rows)).to_numpy().copy()
        for i, id in enumerate(self.ids[rows]):
            decision = decisions.get(id, {})
            if "start" in decision:
                seconds[i] = decision["end"] - decision["start"]
            if "text" in decision:
                characters[i] = len(decision["text"])
        return seconds if name == "seconds" else characters / np.maximum(seconds, 1e-3)

    def _read_lengths(self, rows: np.ndarray, tell: Callable[[str], None]) -> None:
        def read(source: str) -> float:
            with suppress(DataError):
                samples, rate, _ = audio.read_header(source)
                return samples / rate
            return np.nan

        if not len(rows):
            return
        sources = self._table["audio"].take(rows).to_pylist()
        with thread_pool() as pool:
            for done, (row, length) in enumerate(zip(rows, map_ahead(pool, read, sources, 256))):
                self._measures["seconds"][row], self._unread[row] = length - self._start[row], False
                if done % 500 == 0:
                    tell(f"Reading lengths: {done:,} of {len(rows):,}")

    def describe(self, keys: np.ndarray, sort: str, outcome: Outcome) -> list[dict]:
        """Return entries as the browser lists them. A stray has no `decision`."""
        rows, decisions = keys[keys < len(self.ids)], outcome.decisions
        names = [name for name in _BESIDE_A_CLIP if name in self._measures] + [sort] * bool(sort)
        columns = {name: self._values(name, rows, decisions, lambda _: None) for name in names}
        entries = self._table.select(["id", "text", "speaker"]).take(rows).to_pylist()
        for i, (row, entry) in enumerate(zip(rows.tolist(), entries)):
            found = self._findings.get(entry["id"], ())
            entry |= {
                "key": row,
                "decision": decisions.get(entry["id"], {}),
                "notes": [f"{f.severity}, {f.kind}: {f.message}" for f in found],
                "values": {n: _round(v[i]) for n, v in columns.items() if not np.isnan(v[i])},
            }
            if cause := outcome.withheld.get(entry["id"]):
                entry["notes"].append(f"withheld: {cause}")
        for key in keys[keys >= len(self.ids)].tolist():
            stray = self.strays[key - len(self.ids)]
            entry = {"key": key, "id": _name(stray), "text": stray.kind, "speaker": ""}
            cause = stray.message.removeprefix(f"{place(stray.file, stray.line, stray.id)}: ")
            entries.append(entry | {"notes": [f"{stray.kind}: {cause}"], "values": {}})
        return entries


def _round(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _shows(query: Query, faults: Any) -> bool:
    return any(query.show in ("", "with findings", fault.kind) for fault in faults)


def _name(stray: Skipped) -> str:
    return place(Path(stray.file).name, stray.line) if stray.line or not stray.id else stray.id


def offending_line(stray: Skipped) -> str:
    """Return the line of a manifest that was not read, or nothing if its file has no lines."""
    with suppress(DataError):
        for number, line in islice(read_lines(stray.file), stray.line or 0):
            if line.startswith("[") and ".json" in Path(stray.file).suffixes:
                break  # in a JSON array, `line` counts entries
            if number == stray.line:
                return line[:2000]
    return ""
