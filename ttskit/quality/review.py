"""A reviewer's decisions, and the file that keeps them. Nothing here needs a notebook."""

import json
import re
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa

from ttskit.corpus import Corpus
from ttskit.corpus.selection import Selectable
from ttskit.errors import DataError
from ttskit.files import UTF8, StrPath, local_path, lock_beside, read_text, write_atomic
from ttskit.quality.report import Finding, Report

Decision = dict[str, Any]

PARTS = ("verdict", "text", "start", "end")  # of a decision
_FORMAT, _VERSION = "ttskit review", 2  # version 2 adds `start` and `end`
_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can spell these, but UTF-8 cannot
# The errors of an audit that a new text, or a new start and end, can fix.
_FIXES = {
    "text": ("empty text", "unknown symbols", "unalignable"),
    "start": ("bad segment", "too short", "too long", "unalignable"),
}


class Review:
    """Decisions on clips. Each is saved in the JSON file at `path` before its call returns.

    `decisions` maps an id to any of `"verdict"` ("keep" or "reject"), `"text"`, `"start"`, `"end"`.

    >>> corpus = Corpus({"id": ["a", "b"], "text": ["Won.", "(cough)"]})
    >>> review = Review("review.json")
    >>> review.correct("a", "One.")
    >>> review.reject("b")
    >>> Review("review.json").apply(corpus)["text"].tolist()
    ['One.']
    """

    def __init__(self, path: StrPath) -> None:
        self.path = local_path(path).resolve()
        self.decisions = self._read()

    def keep(self, id: str) -> None:
        """Keep a clip, even if an audit found an error in it."""
        self._save(id, {"verdict": "keep"})

    def reject(self, id: str) -> None:
        """Leave a clip out."""
        self._save(id, {"verdict": "reject"})

    def correct(self, id: str, text: str) -> None:
        """Replace a clip's transcript."""
        self._save(id, {"text": text})

    def cut(self, id: str, start: float, end: float) -> None:
        """Move a clip's start and end, in seconds from the start of its recording.

        >>> review = Review("review.json")
        >>> review.cut("a", 0.5, 2.0)
        >>> review.apply(Corpus({"audio": ["a.wav"]}))["seconds"]
        array([1.5])
        """
        times = {"start": start, "end": end}
        self._save(id, {k: float(v) if isinstance(v, Real) else repr(v) for k, v in times.items()})

    def forget(self, id: str) -> None:
        """Take back a clip's verdict, correction and cut."""
        self._save(id, {}, drop=PARTS)

    def apply(self, data: Any) -> Corpus:
        """Return the rows of a corpus, store or report, corrected and without the rejected ones.

        A report's rows with errors are left out too, unless they were kept or their errors were
        fixed: a text error by a correction, a time error by a cut.
        """
        if not self.path.exists():
            raise DataError(f"{self.path} does not exist. Check the path, or review a clip first.")
        self.decisions = self._read()
        return apply_decisions(self.decisions, data)

    def _read(self) -> dict[str, Decision]:
        if not self.path.exists():
            return {}
        text = read_text(self.path, encoding=UTF8)
        try:
            saved = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise DataError(f"{self.path} is not valid JSON ({error}). Correct it.") from error
        saved = saved if isinstance(saved, dict) else {}
        version: Any = saved.get("version")
        ours = saved.get("format") == _FORMAT and isinstance(version, int)
        if ours and not 1 <= version <= _VERSION:
            raise DataError(
                f"{self.path} has review format {version!r}, and this ttskit reads formats "
                f"1 to {_VERSION}. Upgrade ttskit."
            )
        if not ours or not isinstance(saved.get("decisions"), dict):
            raise DataError(
                f'{self.path} is not a review file, which holds "format": "{_FORMAT}", a '
                '"version" and "decisions". Correct it, or give the review another path.'
            )
        for id, decision in saved["decisions"].items():
            self._check(id, decision)
        return saved["decisions"]

    def _check(self, id: str, decision: Any) -> None:
        valid: Decision = {"verdict": "keep", "text": "."}  # stands in for the absent parts
        full = valid | decision if isinstance(decision, dict) else {}
        text = full.get("text")
        known = full.keys() <= set(PARTS) and full.get("verdict") in ("keep", "reject")
        strings = all(isinstance(s, str) and not _SURROGATE.search(s) for s in (id, text))
        if not (known and strings and str(text).strip()):
            raise DataError(
                f"{self.path}, id {id!r}: {decision!r} is not a decision. Under an id that is a "
                "string, give any of a verdict ('keep' or 'reject'), a text that is not blank, "
                "and a start with an end."
            )
        if "start" in full or "end" in full:
            start, end = full.get("start", np.nan), full.get("end", np.nan)
            if not ({type(start), type(end)} <= {int, float} and 0 <= start < end < 1e9):
                raise DataError(
                    f"{self.path}, id {id!r}: start={start} and end={end} are no segment. Give "
                    "both as numbers, in seconds into the recording, with the end after the start."
                )

    def _save(self, id: str, change: Decision, drop: tuple[str, ...] = ()) -> Decision:
        """Set some parts of a decision and drop others. Return the decision as it was."""
        self._check(id, change)
        # Reading again under the lock keeps what another notebook has saved meanwhile.
        with lock_beside(self.path):
            decisions = self._read()
            old = decisions.pop(id, {})
            if new := {part: value for part, value in (old | change).items() if part not in drop}:
                decisions[id] = new
            # A file without times stays in version 1, which every release reads.
            version = _VERSION if any("start" in each for each in decisions.values()) else 1
            saved = {"format": _FORMAT, "version": version, "decisions": decisions}
            text = json.dumps(saved, ensure_ascii=False, indent=1)
            write_atomic(self.path, f"{text}\n".encode())
        self.decisions = decisions
        return old

    def __repr__(self) -> str:
        return f"<Review: {tally(self.decisions)}>"


def amend(review: Review, id: str, change: Decision) -> Decision:
    """Set parts of a decision in one write, and return the change that takes this back.

    A part that is None is dropped.
    """
    drop = tuple(part for part, value in change.items() if value is None)
    old = review._save(id, {k: v for k, v in change.items() if k not in drop}, drop)
    return {part: old.get(part) for part in change}


def apply_decisions(decisions: dict[str, Decision], data: Any) -> Corpus:
    corpus, findings = as_corpus(data), findings_by_id(data)
    usable = set((data.clean if isinstance(data, Report) else corpus)["id"])
    texts, kept, cuts = corpus["text"], np.zeros(len(corpus), bool), {}
    for row, id in enumerate(corpus["id"]):
        decision = decisions.get(id, {})
        texts[row] = decision.get("text", texts[row])
        if "start" in decision:
            cuts[row] = decision["start"], decision["end"]
        errors = {f.kind for f in findings.get(id, ()) if f.severity == "error"}
        fixed = errors and errors <= {kind for part in decision for kind in _FIXES.get(part, ())}
        kept[row] = decision.get("verdict", "keep" if id in usable or fixed else "") == "keep"
    return (_move(corpus, cuts) if cuts else corpus).with_columns(text=texts)[kept]


def _move(corpus: Corpus, cuts: dict[int, tuple[float, float]]) -> Corpus:
    """Give rows a new start and end, and no value that was measured between the old ones."""
    start, end, moved = corpus["start"], corpus["end"], np.zeros(len(corpus), bool)
    for row, times in cuts.items():
        start[row], end[row], moved[row] = *times, True
    table, columns = corpus.to_arrow(), {"start": start, "end": end}
    if "seconds" in corpus.columns:
        columns["seconds"] = np.where(moved, end - start, table["seconds"].to_numpy())
    for name in {"mismatch", "durations"} & set(corpus.columns):
        columns[name] = table[name].take(pa.array(np.arange(len(corpus)), mask=moved))
    return corpus.with_columns(**columns)


def findings_by_id(data: Any) -> dict[str, list[Finding]]:
    """Return a report's findings on its rows. A line that was not read may share a row's id."""
    found: dict[str, list[Finding]] = {}
    if isinstance(data, Report):
        unread = {lost.kind for lost in data.corpus.skipped if lost.start is None}
        for finding in data.findings:
            if finding.kind not in unread and finding.kind != "unlisted audio":
                found.setdefault(finding.id, []).append(finding)
    return found


def tally(decisions: dict[str, Decision]) -> str:
    verdicts = [decision.get("verdict") for decision in decisions.values()]
    corrected, cut = (sum(part in d for d in decisions.values()) for part in ("text", "start"))
    kept, rejected = verdicts.count("keep"), verdicts.count("reject")
    counts = f"{kept:,} kept, {rejected:,} rejected, {corrected:,} corrected"
    return f"{counts}, {cut:,} cut" if cut else counts


def as_corpus(data: Any) -> Corpus:
    """Return the rows behind a corpus, a report or a store."""
    if isinstance(data, Corpus | Report):
        return data.corpus if isinstance(data, Report) else data
    if not isinstance(data, Selectable):  # a store, which this folder cannot import
        raise TypeError(f"Give a corpus, a store or an audit's report, not {type(data).__name__}.")
    first = data[0] if len(data) else {}
    names = [name for name in first if np.isscalar(first[name])]
    columns = {name: data[name] for name in names if name not in ("speaker_id", "language_id")}
    return Corpus({"text": [""] * len(data)} | columns)
