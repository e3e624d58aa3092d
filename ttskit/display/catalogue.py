"""The explorer's list of clips: searching, filtering, sorting, and its points on the map."""

import operator
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ttskit import audio
from ttskit.corpus import Skipped
from ttskit.corpus.table import place
from ttskit.display.layout import flatten
from ttskit.errors import DataError
from ttskit.features.speakers import voice_vectors
from ttskit.files import read_lines
from ttskit.parallel import map_ahead, progress, thread_pool
from ttskit.quality.following import Decision, Outcome
from ttskit.quality.report import Finding, Report
from ttskit.quality.review import as_corpus, findings_by_id
from ttskit.summaries import label_names

_STATES: dict[str, Callable[[Decision], bool]] = {
    "undecided": lambda decision: "verdict" not in decision,
    "kept": lambda decision: decision.get("verdict") == "keep",
    "rejected": lambda decision: decision.get("verdict") == "reject",
    "corrected": lambda decision: "text" in decision,
    "cut": lambda decision: "start" in decision,
    "named": lambda decision: "speaker" in decision,
}
_SIGNS = {"<=": operator.le, ">=": operator.ge, "!=": operator.ne}
_SIGNS |= {"<": operator.lt, ">": operator.gt, "=": operator.eq}
_THOUSANDS = r"[-+]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?"  # any other comma is a decimal point
_NUMBER = rf"{_THOUSANDS}|[-+]?\d*[.,]?\d+(?:e[-+]?\d+)?"
_COLOURS = 10  # on the map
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
        self.corpus, self.findings = as_corpus(data), findings_by_id(data)
        self.ids, self._table = self.corpus["id"], self.corpus.to_arrow()
        self._given_speakers = self.corpus["speaker"]
        self.strays = list(self.corpus.skipped)
        for f in data.findings if isinstance(data, Report) else ():
            if f.kind == "unlisted audio":
                self.strays.append(Skipped("", f.kind, str(f.file), None, f.message, 0))
        for lost in (lost for lost in self.strays if lost.kind == "repeated id"):
            message = f"{_name(lost)} has this id too, and is left out. Remove or rename one."
            twin = Finding(lost.id, lost.kind, "warning", lost.file, lost.line, message)
            self.findings.setdefault(lost.id, []).append(twin)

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

    def menus(self, outcome: Outcome) -> dict[str, Any]:
        """Return the choices for each menu of a `Query` (a speaker has a name and a label)."""
        speakers = sorted(set(self._speakers(slice(None), outcome)) - {""})
        kinds = {f.kind for found in self.findings.values() for f in found}
        kinds |= {stray.kind for stray in self.strays}
        states = [*_STATES, *["withheld"] * bool(outcome.withheld)]
        return {
            "show": [*states, *["with findings"] * bool(kinds), *sorted(kinds)],
            "speaker": list(label_names(speakers).items()),
            "sort": self._names,
            "clips": len(self.ids),
        }

    def find(self, query: Query, outcome: Outcome) -> np.ndarray:
        """Return the keys that match, in order."""
        words, limits = self._parse(query.search)
        wanted, decisions = np.ones(len(self.ids), bool), outcome.decisions
        if words:
            edited = {id for id, d in decisions.items() if words in _fold(d.get("text", ""))}
            wanted = np.array([words in text for text in self._searched], bool)
            wanted |= self._where(edited.__contains__)
        if query.speaker:
            wanted &= self._speakers(slice(None), outcome) == query.speaker
        if query.show in _STATES:
            wanted &= self._where(lambda id: _STATES[query.show](decisions.get(id, {})))
        elif query.show == "withheld":
            wanted &= self._where(outcome.withheld.__contains__)
        elif query.show:
            wanted &= self._where(lambda id: _shows(query, self.findings.get(id, ())))
        rows = np.flatnonzero(wanted)
        for name, sign, limit in limits:
            values = self._values(name, rows, decisions)
            rows = rows[_SIGNS[sign](values, limit) & ~np.isnan(values)]
        if query.sort:
            values = self._values(query.sort, rows, decisions)
            rows = rows[np.argsort(-values if query.descending else values, kind="stable")]
        strays = [
            len(self.ids) + i
            for i, stray in enumerate(() if query.speaker or limits else self.strays)
            if words in _fold(f"{_name(stray)} {stray.message}") and _shows(query, [stray])
        ]
        return np.concatenate([rows, np.array(strays, int)])

    @cached_property
    def _searched(self) -> list[str]:
        return [_fold(f"{id}\n{text}") for id, text in zip(self.ids, self.corpus["text"])]

    def _parse(self, search: str) -> tuple[str, list[tuple[str, str, float]]]:
        """Split a search into its words, in lower case, and limits such as `snr<15`."""
        names, search = {_fold(name): name for name in self._names}, _fold(search)
        name, sign = "|".join(map(re.escape, names)), "|".join(_SIGNS)
        term = re.compile(rf"(?<!\S)({name})\s*({sign})\s*({_NUMBER})(?!\S)")
        limits = [
            (names[name], sign, float(n.replace(",", "" if re.fullmatch(_THOUSANDS, n) else ".")))
            for name, sign, n in term.findall(search)
        ]
        return term.sub("", search).strip(), limits

    def _speakers(self, rows: np.ndarray | slice, outcome: Outcome) -> np.ndarray:
        pairs = zip(self.ids[rows], self._given_speakers[rows])
        return np.array([outcome.decisions.get(i, {}).get("speaker", s) for i, s in pairs], object)

    def _where(self, test: Callable[[str], bool]) -> np.ndarray:
        return np.fromiter(map(test, self.ids), bool, len(self.ids))

    def _values(self, name: str, rows: np.ndarray, decisions: Mapping[str, Decision]) -> np.ndarray:
        """Return a measure of some rows, or NaN. Seconds and pace follow the review's changes."""
        if name != "seconds" and name in self._measures:
            return self._measures[name][rows]
        self._read_lengths(rows[self._unread[rows]])
        seconds = self._measures["seconds"][rows]
        characters = pc.utf8_length(self._table["text"].take(rows)).to_numpy().copy()
        for i, id in enumerate(self.ids[rows]):
            decision = decisions.get(id, {})
            if "start" in decision:
                seconds[i] = decision["end"] - decision["start"]
            if "text" in decision:
                characters[i] = len(decision["text"])
        return seconds if name == "seconds" else characters / np.maximum(seconds, 1e-3)

    def _read_lengths(self, rows: np.ndarray) -> None:
        def read(source: str) -> float:
            with suppress(DataError):
                samples, rate, _ = audio.read_header(source)
                return samples / rate
            return np.nan

        if not len(rows):
            return
        sources = self._table["audio"].take(rows).to_pylist()
        with thread_pool() as pool, progress("Reading lengths", len(rows)) as bar:
            for row, length in zip(rows, map_ahead(pool, read, sources, 256)):
                self._measures["seconds"][row], self._unread[row] = length - self._start[row], False
                bar.update()

    @cached_property
    def _voices(self) -> np.ndarray:
        return voice_vectors(self.corpus)

    def locate(self, rows: np.ndarray, axes: list[str], outcome: Outcome) -> np.ndarray:
        """Return the rows' points `(N, 2)` by two measures, or by voice if `axes` is empty."""
        if not axes:
            return flatten(self._voices[rows])
        return np.stack([self._values(name, rows, outcome.decisions) for name in axes], axis=1)

    def colour(self, rows: np.ndarray, by: str, outcome: Outcome) -> tuple[list, np.ndarray]:
        """Return a legend of labels and counts, and each row's place in it, plus 128 if rejected.

        Rows are grouped `by` "speaker", "finding" or "decision". The first group is all the rest.
        """
        verdicts = [outcome.decisions.get(id, {}).get("verdict", "") for id in self.ids[rows]]
        if by == "speaker":
            names = self._speakers(rows, outcome).tolist()
        elif by == "finding":
            names = [
                self.findings[id][0].kind if id in self.findings else "" for id in self.ids[rows]
            ]
        else:
            names = [{"keep": "kept", "reject": "rejected"}.get(each, "") for each in verdicts]
        counts = Counter(filter(None, names))
        labels = label_names(name for name, _ in counts.most_common(_COLOURS))
        places = {name: place for place, name in enumerate(labels, 1)}
        groups = np.array([places.get(name, 0) for name in names], np.uint8)
        rest = "others" if len(counts) > _COLOURS else f"no {by}"
        legend = zip([rest, *labels.values()], np.bincount(groups, minlength=1).tolist())
        return list(legend), groups + 128 * np.array([v == "reject" for v in verdicts], np.uint8)

    def neighbours(self, row: int, span: list[float], outcome: Outcome) -> list[dict]:
        """Return the other segments of a row's recording that reach into a span of seconds."""
        start, end = self._start, self._table["end"].to_numpy()
        same = pc.equal(self._table["audio"], self._table["audio"][row]).to_numpy()
        rows = np.flatnonzero(same & (start < span[1]) & (end > span[0])).tolist()
        return [
            {
                "key": i,
                "id": id,
                "cut": [start[i], end[i]],
                "decision": outcome.decisions.get(id, {}),
            }
            for i, id in zip(rows, self.ids[rows])
            if i != row
        ]

    def describe(self, keys: np.ndarray, sort: str, outcome: Outcome) -> list[dict]:
        """Return entries as the browser lists them. A stray has no `decision`."""
        rows, decisions = keys[keys < len(self.ids)], outcome.decisions
        names = [name for name in _BESIDE_A_CLIP if name in self._measures] + [sort] * bool(sort)
        columns = {name: self._values(name, rows, decisions) for name in names}
        entries = self._table.select(["id", "text"]).take(rows).to_pylist()
        speakers = self._speakers(rows, outcome)
        for i, (row, entry) in enumerate(zip(rows.tolist(), entries)):
            found = self.findings.get(entry["id"], ())
            entry |= {
                "key": row,
                "speaker": speakers[i],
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


def _fold(text: str) -> str:
    """Return text in the form that is searched: İ, I and ı are all i, and any space is a space."""
    return unicodedata.normalize("NFKC", text).casefold().replace("i\u0307", "i").replace("ı", "i")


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
