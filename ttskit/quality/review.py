"""A reviewer's decisions, and the file that keeps them. Nothing here needs a notebook."""

import json
import os
import re
import warnings
from contextlib import suppress
from itertools import starmap
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from ttskit import files
from ttskit.corpus import Corpus
from ttskit.corpus.selection import Selectable
from ttskit.errors import DataError
from ttskit.files import StrPath, local_path, lock_beside, stamp_of, write_atomic
from ttskit.quality.following import PARTS, Decision, Follower, Outcome, Subject, merge
from ttskit.quality.report import Finding, Report
from ttskit.summaries import counted

Entry = tuple[Subject, Decision]  # a line of the file: a clip, and a change to its decision

_FORMAT, _VERSION = "ttskit review", 3  # version 2 added cuts, and version 3 each decision's clip
_HEAD = f'{{"format": "{_FORMAT}", "version": {_VERSION}, "decisions": [\n'.encode()
_TAIL = b"\n]}\n"
_CLIP_TYPES = (str, str | None, int | float, int | float | None, str, bool)  # of a Subject
_VERDICTS = ("keep", "reject")
_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can spell these, but UTF-8 cannot
# The errors of an audit that a new text, or a new start and end, can fix.
_FIXES = {
    "text": ("empty text", "unknown symbols", "unalignable"),
    "start": ("bad segment", "too short", "too long", "unalignable"),
}


class Review:
    """Decisions on clips. Each is saved in the JSON file at `path` before its call returns.

    A decision is given by id. `apply` then ties it to that row's audio and text, so that it cannot
    land on another clip later. `decisions` maps an id to any of `"verdict"` ("keep" or "reject"),
    `"text"`, `"start"` and `"end"`.

    >>> corpus = Corpus({"id": ["a", "b"], "text": ["Won.", "(cough)"]})
    >>> review = Review("review.json")
    >>> review.correct("a", "One.")
    >>> review.reject("b")
    >>> Review("review.json").apply(corpus)["text"].tolist()
    ['One.']
    """

    def __init__(self, path: StrPath) -> None:
        self.path = local_path(path).resolve()
        self.decisions: dict[str, Decision] = {}
        self._records: dict[Subject, Decision] = {}  # the most recently changed comes last
        self._written: object = None  # the file's stamp after this object's last write
        self._refresh()

    def keep(self, id: str) -> None:
        """Keep a clip, even if an audit found an error in it."""
        self._decide(Subject(id), {"verdict": "keep"})

    def reject(self, id: str) -> None:
        """Leave a clip out."""
        self._decide(Subject(id), {"verdict": "reject"})

    def correct(self, id: str, text: str) -> None:
        """Replace a clip's transcript."""
        self._decide(Subject(id), {"text": text})

    def cut(self, id: str, start: float, end: float) -> None:
        """Move a clip's start and end, in seconds from the start of its recording.

        >>> review = Review("review.json")
        >>> review.cut("a", 0.5, 2.0)
        >>> review.apply(Corpus({"audio": ["a.wav"]}))["seconds"]
        array([1.5])
        """
        start, end = (float(time) if isinstance(time, Real) else np.nan for time in (start, end))
        self._decide(Subject(id), {"start": start, "end": end})

    def forget(self, id: str) -> None:
        """Take back every decision that was made under this id."""
        with lock_beside(self.path):
            self._refresh()
            self._write([(old, made) for old, made in self._records.items() if old.id != id])

    def apply(self, data: Selectable | Report) -> Corpus:
        """Return the rows of a corpus, store or report, corrected and without the rejected ones.

        A report's rows with errors are left out too, unless they were kept or their errors were
        fixed: a text error by a correction, a time error by a cut. A warning names the decisions
        that are withheld because they were made on other audio.
        """
        if not self.path.exists():
            raise DataError(f"{self.path} does not exist. Check the path, or review a clip first.")
        follower = Follower(as_corpus(data))
        self._refresh()
        loose = (old for old in self._records if old.hash is None)
        if ids := {old: id for old in loose if (id := follower.find_id(old.id))}:
            follower.identify()  # all of them, to know which clips are repeated
            if clips := {old: new for old in ids if (new := follower.subject(ids[old])).hash}:
                with suppress(OSError), lock_beside(self.path):  # a read-only file still applies
                    self._tie(clips)
        outcome = follower.follow(self._records)
        if outcome.withheld:
            id, cause = min(outcome.withheld.items(), key=lambda it: it[0] not in outcome.blocked)
            warnings.warn(
                f"{self.path.name}: decisions made on other audio are withheld from "
                f"{counted(len(outcome.withheld), 'row')} ({len(outcome.blocked):,} left out). "
                f"tk.explore lists the rows as 'withheld'. For example, {id!r}: {cause}",
                stacklevel=2,
            )
        return apply_outcome(outcome, data)

    def _decide(self, clip: Subject, change: Decision) -> None:
        """Save a change. It is appended if this object wrote the file last, which is quick."""
        self._check(clip, change)
        with lock_beside(self.path):
            self._refresh()  # under the lock, so that another notebook's decisions are kept
            if clip.hash and Subject(clip.id) in self._records:
                self._tie({Subject(clip.id): clip})
            if self._records and self._written:
                _append(self.path, _to_line(clip, change))
                self._written = stamp_of(self.path)
                self._add(clip, change)
            else:
                self._write([*self._records.items(), (clip, change)])

    def _tie(self, clips: dict[Subject, Subject]) -> None:
        """Tie the decisions that were given by id alone to the clips that they mean."""
        self._refresh()
        self._write([(clips.get(old, old), made) for old, made in self._records.items()])

    def _write(self, entries: list[Entry]) -> None:
        write_atomic(self.path, _HEAD, b",\n".join(starmap(_to_line, entries)), _TAIL)
        self._load(entries, stamp_of(self.path))

    def _refresh(self) -> None:
        """Read the file again, unless this object was the last to write it."""
        if not self.path.exists():
            self._load([])
        elif (stamp := stamp_of(self.path)) != self._written:
            try:
                self._load(self._read())
            except DataError:
                if stamp == stamp_of(self.path):
                    raise
                self._refresh()  # another process was adding to it

    def _load(self, entries: list[Entry], written: object = None) -> None:
        self._records, self.decisions, self._written = {}, {}, written
        for clip, change in entries:
            self._add(clip, change)

    def _add(self, clip: Subject, change: Decision) -> None:
        self._records[clip] = self._records.pop(clip, {}) | change
        if decision := merge(self.decisions.pop(clip.id, {}), change):
            self.decisions[clip.id] = decision

    def _read(self) -> list[Entry]:
        saved = files.parse_json(files.read_text(self.path, encoding=files.UTF8), self.path)
        saved = saved if isinstance(saved, dict) else {}
        version: Any = saved.get("version")
        ours = saved.get("format") == _FORMAT and isinstance(version, int)
        if ours and not 1 <= version <= _VERSION:
            raise DataError(
                f"{self.path} has review format {version!r}, and this ttskit reads formats "
                f"1 to {_VERSION}. Upgrade ttskit."
            )
        if not ours or not isinstance(saved.get("decisions"), dict if version < 3 else list):
            raise DataError(
                f'{self.path} is not a review file, which holds "format": "{_FORMAT}", a '
                '"version" and "decisions". Correct it, or give the review another path.'
            )
        if version < 3:
            entries = [(Subject(id), change) for id, change in saved["decisions"].items()]
        else:
            entries = [self._from_line(line) for line in saved["decisions"]]
        for clip, change in entries:
            self._check(clip, change)
        return entries

    def _from_line(self, line: Any) -> Entry:
        with suppress(TypeError, KeyError):
            clip = Subject(line["id"], **line.get("clip", {}))
            if all(map(isinstance, clip, _CLIP_TYPES)):
                return clip, {part: line[part] for part in line if part not in ("id", "clip")}
        raise DataError(f"{self.path}: {line!r} has no valid id and clip. Correct or remove it.")

    def _check(self, clip: Subject, change: Any) -> None:
        known = isinstance(change, dict) and change.keys() <= set(PARTS)
        given = change if known else {}
        if clip.hash is not None:  # only the explorer takes parts back
            given = merge(given)
        text = given.get("text", ".")
        strings = all(isinstance(s, str) and not _SURROGATE.search(s) for s in (clip.id, text))
        if not (known and strings and text.strip() and given.get("verdict", "keep") in _VERDICTS):
            raise DataError(
                f"{self.path}, id {clip.id!r}: {change!r} is not a decision. Under an id that is a "
                "string, give any of a verdict ('keep' or 'reject'), a text that is not blank, "
                "and a start with an end."
            )
        if "start" in change or "end" in change:
            start, end = change.get("start", np.nan), change.get("end", np.nan)
            numbers = {type(start), type(end)} <= {int, float}
            if (start, end) != (None, None) and not (numbers and 0 <= start < end < 1e9):
                raise DataError(
                    f"{self.path}, id {clip.id!r}: start={start} and end={end} are not a segment. "
                    "Give both as numbers, in seconds into the recording, with the end last."
                )

    def __repr__(self) -> str:
        return f"<Review: {tally(self.decisions)}>"


def _to_line(clip: Subject, change: Decision) -> bytes:
    about = clip._asdict()
    line = {"id": about.pop("id"), **change} | ({} if clip.hash is None else {"clip": about})
    return json.dumps(line, ensure_ascii=False).encode()


def _append(path: Path, line: bytes) -> None:
    """Add a decision to a file that `_write` made, in a time that does not grow with the file."""
    with open(path, "r+b") as file:
        end = file.seek(0, os.SEEK_END)
        # Spaces first claim the room, so that a full disk or a crash leaves valid JSON.
        for at, data in (end, b" " * (len(line) + 2)), (end - len(_TAIL), b",\n" + line + _TAIL):
            file.seek(at)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())


def follow(review: Review, follower: Follower) -> Outcome:
    """Return what a review's file now means for the follower's corpus."""
    review._refresh()
    return follower.follow(review._records)


def amend(review: Review, clip: Subject, change: Decision) -> None:
    """Set parts of the decision on a clip, in one write. A part that is None is taken back."""
    review._decide(clip, change)


def apply_outcome(outcome: Outcome, data: Selectable | Report) -> Corpus:
    corpus, findings = as_corpus(data), findings_by_id(data)
    usable = set((data.clean if isinstance(data, Report) else corpus)["id"])
    texts, start, end = corpus["text"], corpus["start"], corpus["end"]
    kept, cut = np.zeros((2, len(corpus)), bool)
    for row, id in enumerate(corpus["id"]):
        decision = outcome.decisions.get(id, {})
        texts[row] = decision.get("text", texts[row])
        if "start" in decision:
            start[row], end[row], cut[row] = decision["start"], decision["end"], True
        errors = {f.kind for f in findings.get(id, ()) if f.severity == "error"}
        fixed = errors and errors <= {kind for part in decision for kind in _FIXES.get(part, ())}
        verdict = decision.get("verdict", "keep" if id in usable or fixed else "")
        kept[row] = verdict == "keep" and id not in outcome.blocked
    times = {"start": start, "end": end} if cut.any() else {}
    if times and "seconds" in corpus.columns:
        times["seconds"] = np.where(cut, end - start, corpus.to_arrow()["seconds"].to_numpy())
    return corpus.with_columns(text=texts, **times)[kept]  # which empties what was derived


def findings_by_id(data: Selectable | Report) -> dict[str, list[Finding]]:
    """Return a report's findings on its rows. A line that was not read may share a row's id."""
    found: dict[str, list[Finding]] = {}
    if isinstance(data, Report):
        unread = {lost.kind for lost in data.corpus.skipped if lost.start is None}
        for finding in data.findings:
            if finding.kind not in unread and finding.id:
                found.setdefault(finding.id, []).append(finding)
    return found


def tally(decisions: dict[str, Decision]) -> str:
    verdicts = [decision.get("verdict") for decision in decisions.values()]
    corrected, cut = (sum(part in d for d in decisions.values()) for part in ("text", "start"))
    kept, rejected = verdicts.count("keep"), verdicts.count("reject")
    counts = f"{kept:,} kept, {rejected:,} rejected, {corrected:,} corrected"
    return f"{counts}, {cut:,} cut" if cut else counts


def as_corpus(data: Selectable | Report) -> Corpus:
    """Return the rows behind a corpus, a report or a store."""
    if isinstance(data, Corpus | Report):
        return data.corpus if isinstance(data, Report) else data
    if not isinstance(data, Selectable):  # a store, which this folder cannot import
        raise TypeError(f"Give a corpus, a store or an audit's report, not {type(data).__name__}.")
    first = data[0] if len(data) else {}
    names = [name for name in first if np.isscalar(first[name])]
    columns = {name: data[name] for name in names if name not in ("speaker_id", "language_id")}
    return Corpus({"text": [""] * len(data)} | columns)
