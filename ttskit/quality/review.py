"""A reviewer's decisions, and the file that keeps them. Nothing here needs a notebook."""

import json
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain, starmap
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
from ttskit.text.spelling import letters

Entry = tuple[Subject, Decision]  # a line of the file: a clip, and a change to its decision

_FORMAT, _VERSION = "ttskit review", 3  # version 2 added cuts, and version 3 each decision's clip
_HEAD = f'{{"format": "{_FORMAT}", "version": {_VERSION}, "decisions": [\n'.encode()
_TAIL = b"\n]}\n"
_CLIP_TYPES = (str, str | None, int | float, int | float | None, str, bool)  # of a Subject
_VERDICTS = ("keep", "reject")
_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can spell these, but UTF-8 cannot
# The findings that a new text, or a new start and end, can fix.
_FIXES = {
    "text": ("empty text", "unknown symbols", "unalignable", "wrong transcript"),
    "start": ("bad segment", "too short", "too long", "unalignable", "two speakers"),
    "speaker": ("wrong speaker",),
}
# The errors that Keep cannot overrule, since the row would have no sound or no text.
_FATAL = {"empty text", "bad segment", "too long", "channels cancel", "non-finite audio"}
_FATAL |= {f"{how} audio" for how in ("missing", "unreadable", "empty", "undecodable", "truncated")}


class Review:
    """Decisions on clips. Each is saved in the JSON file at `path` before its call returns.

    A decision is given by id. `apply` then ties it to that row's audio and text, so that it cannot
    land on another clip later. `decisions` maps an id to any of `"verdict"` ("keep" or "reject"),
    `"text"`, `"start"`, `"end"` and `"speaker"`.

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
        self._stamp: object = None  # of the file, when this object last read or wrote it
        self._written = False  # whether it wrote it, and so knows how the file ends
        self._changes = 0  # how often `_records` has changed
        self._refresh()

    def keep(self, id: str) -> None:
        """Keep a clip, even if an audit found an error in it. It still needs sound and a text."""
        self._decide([(Subject(id), {"verdict": "keep"})])

    def reject(self, id: str) -> None:
        """Leave a clip out."""
        self._decide([(Subject(id), {"verdict": "reject"})])

    def correct(self, id: str, text: str) -> None:
        """Replace a clip's transcript."""
        self._decide([(Subject(id), {"text": text})])

    def name_speaker(self, id: str, speaker: str) -> None:
        """Say who speaks in a clip."""
        self._decide([(Subject(id), {"speaker": speaker})])

    def cut(self, id: str, start: float, end: float) -> None:
        """Move a clip's start and end, in seconds from the start of its recording.

        >>> review = Review("review.json")
        >>> review.cut("a", 0.5, 2.0)
        >>> review.apply(Corpus({"audio": ["a.wav"]}))["seconds"]
        array([1.5])
        """
        start, end = (float(time) if isinstance(time, Real) else np.nan for time in (start, end))
        self._decide([(Subject(id), {"start": start, "end": end})])

    def forget(self, id: str) -> None:
        """Take back every decision that was made under this id."""
        with lock_beside(self.path):
            self._refresh()
            self._write([(old, made) for old, made in self._records.items() if old.id != id])

    def apply(self, data: Selectable | Report) -> Corpus:
        """Return the rows of a corpus, store or report, corrected and without the rejected ones.

        The rows that a report's `clean` lacks are left out too, unless they were kept or fixed: a
        text by a correction, a time or two speakers by a cut. A row with no usable audio or no
        text cannot be kept. A warning names the decisions that are not applied.
        """
        return apply_outcome(self._outcome(as_corpus(data)), data)

    def _outcome(self, corpus: Corpus) -> Outcome:
        """Return what the decisions mean for a corpus, and tie to it those given by id alone."""
        if not self.path.exists():
            raise DataError(f"{self.path} does not exist. Check the path, or review a clip first.")
        follower = Follower(corpus)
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
                stacklevel=3,
            )
        return outcome

    def _decide(self, entries: list[Entry]) -> None:
        """Save changes, all or none. One is appended if this object wrote the file last."""
        for clip, change in entries:
            self._check(clip, change)
            if change.get("text") and not letters(change["text"]):
                raise DataError(f"{change['text']!r} has no letter or digit. Type what is said.")
        with lock_beside(self.path):
            self._refresh()  # under the lock, so that another notebook's decisions are kept
            clips = {Subject(clip.id): clip for clip, _ in entries if clip.hash}
            if not self._records.keys().isdisjoint(clips):
                self._tie(clips)
            if len(entries) == 1 and self._records and self._written:
                _append(self.path, _to_line(*entries[0]))
                self._stamp = stamp_of(self.path)
                self._add(*entries[0])
            else:
                self._write([*self._records.items(), *entries])

    def _tie(self, clips: dict[Subject, Subject]) -> None:
        """Tie the decisions that were given by id alone to the clips that they mean."""
        self._refresh()
        self._write([(clips.get(old, old), made) for old, made in self._records.items()])

    def _write(self, entries: list[Entry]) -> None:
        write_atomic(self.path, _HEAD, b",\n".join(starmap(_to_line, entries)), _TAIL)
        self._load(entries, stamp_of(self.path), written=True)

    def _refresh(self) -> None:
        """Read the file again, if it has changed."""
        if not self.path.exists():
            self._load([], None)
        elif (stamp := stamp_of(self.path)) != self._stamp:
            try:
                self._load(self._read(), stamp)
            except DataError:
                if stamp == stamp_of(self.path):
                    raise
                self._refresh()  # another process was adding to it

    def _load(self, entries: list[Entry], stamp: object, written: bool = False) -> None:
        self._records, self.decisions, self._stamp, self._written = {}, {}, stamp, written
        self._changes += 1
        for clip, change in entries:
            self._add(clip, change)

    def _add(self, clip: Subject, change: Decision) -> None:
        self._changes += 1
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
        words = [given.get("text", "."), given.get("speaker", ".")]
        strings = all(isinstance(s, str) and not _SURROGATE.search(s) for s in (clip.id, *words))
        filled = strings and all(map(str.strip, words))
        if not (known and filled and given.get("verdict", "keep") in _VERDICTS):
            raise DataError(
                f"{self.path}, id {clip.id!r}: {change!r} is not a decision. Under an id that is a "
                "string, give any of a verdict ('keep' or 'reject'), a text or a speaker that is "
                "not blank, and a start with an end."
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


class Session:
    """A review of one corpus. `outcome` is what its decisions mean for the rows."""

    def __init__(self, review: Review, data: Selectable | Report) -> None:
        self._review, self._follower, self._changes = review, Follower(as_corpus(data)), -1
        if isinstance(data, Report):  # its hashes are cached, and tell which clips are repeated
            self._follower.identify()
        self.refresh()

    def refresh(self) -> None:
        """Take in what others have written to the file."""
        self._review._refresh()
        if self._changes != self._review._changes:
            self.outcome = self._follower.follow(self._review._records)
            self._changes = self._review._changes

    def amend(self, changes: dict[str, Decision]) -> None:
        """Set parts of the decisions on some ids, in one write. None takes a part back."""
        self._follower.identify(changes)
        self._review._decide([(self._follower.subject(id), changes[id]) for id in changes])
        id, change = next(iter(changes.items()))
        if self._review._changes == self._changes + 1 and None not in change.values():
            self.outcome.add(id, change)  # the only news, so the rest need not be followed again
            self._changes += 1
        self.refresh()


def find_obstacle(findings: Iterable[Finding], decision: Decision) -> Finding | None:
    """Return an error of a row that makes it impossible to keep, and that is not yet fixed."""
    return next((f for f in findings if f.kind in _FATAL and f.kind not in _fixed(decision)), None)


def _fixed(decision: Decision) -> set[str]:
    """Return the kinds of error that a decision fixes. An old file may hold a text like "..."."""
    parts = (part for part in decision if part != "text" or letters(decision["text"]))
    return {kind for part in parts for kind in _FIXES.get(part, ())}


def correct(outcome: Outcome, corpus: Corpus) -> Corpus:
    """Return every row, with its new text, cut and speaker. What they make stale is emptied."""
    columns = {name: corpus[name] for name in ("text", "speaker", "start", "end")}
    cut = np.zeros(len(corpus), bool)
    for row, id in enumerate(corpus["id"]):
        decision = outcome.decisions.get(id, {})
        for part in decision.keys() & columns.keys():
            columns[part][row] = decision[part]
        cut[row] = "start" in decision
    if not cut.any():
        del columns["start"], columns["end"]
    elif "seconds" in corpus.columns:
        declared = corpus.to_arrow()["seconds"].to_numpy()
        columns["seconds"] = np.where(cut, columns["end"] - columns["start"], declared)
    return corpus.with_columns(**columns)


def apply_outcome(outcome: Outcome, data: Selectable | Report) -> Corpus:
    corpus, findings = as_corpus(data), findings_by_id(data)
    reasons = data._reasons if isinstance(data, Report) else {}
    kept, refused = np.zeros(len(corpus), bool), []
    for row, id in enumerate(corpus["id"]):
        decision = outcome.decisions.get(id, {})
        fixed = _fixed(decision).issuperset(reasons.get(id, ()))
        if decision.get("verdict", "keep" if fixed else "") != "keep":
            continue
        if obstacle := find_obstacle(findings.get(id, ()), decision):
            refused.append(obstacle)
        else:
            kept[row] = id not in outcome.blocked
    if refused:
        warnings.warn(
            f"Left out {counted(len(refused), 'kept row')} with no usable audio or text. "
            f"For example, {refused[0].id!r}: {refused[0].message}",
            stacklevel=3,
        )
    return correct(outcome, corpus)[kept]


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
    verdicts = Counter(decision.get("verdict") for decision in decisions.values())
    parts = Counter(chain.from_iterable(decisions.values()))
    counts = (
        f"{verdicts['keep']:,} kept, {verdicts['reject']:,} rejected, {parts['text']:,} corrected"
    )
    others = {"cut": parts["start"], "named": parts["speaker"]}
    return counts + "".join(f", {count:,} {word}" for word, count in others.items() if count)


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
