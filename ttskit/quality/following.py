"""Which rows a review's decisions belong to. docs/explorer.md gives the rules."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ttskit.audio import sources
from ttskit.audio.identity import Content, hash_sources
from ttskit.corpus import Corpus
from ttskit.corpus.table import spans_of

Decision = dict[str, Any]  # any of PARTS. In a record, None takes a part back.

PARTS = ("verdict", "text", "start", "end", "speaker")
_CUT_ID = re.compile(r"(.+)_(\d{8,})_(\d{8,})")  # from `segment`: a name, and times in ms
_SAME_CLIP = 0.8  # the share of the shorter of two clips that must overlap
_PADDING = 0.1  # seconds by which neighbours may overlap without sharing a word


class Subject(NamedTuple):
    """The clip that a decision was made on."""

    id: str
    hash: str | None = None  # of its recording: "" if unreadable, None if only the id was given
    start: float = 0
    end: float | None = None
    text: str = ""
    repeated: bool = False  # whether another row had the same sound

    @property
    def sound(self) -> tuple[str | None, float, float | None]:
        return self.hash, self.start, self.end


@dataclass
class Outcome:
    """What a review means for one corpus, by the ids of that corpus."""

    decisions: dict[str, Decision] = field(default_factory=dict)
    withheld: dict[str, str] = field(default_factory=dict)  # why a decision is not applied
    blocked: set[str] = field(default_factory=set)  # left out until they are reviewed

    def add(self, id: str, decision: Decision) -> None:
        """Apply a decision that was made on the row itself."""
        self.decisions[id] = merge(self.decisions.get(id, {}), decision)
        if decision.get("verdict") or decision.get("text"):
            self.withheld.pop(id, None)
            self.blocked.discard(id)


class Follower:
    """Follows decisions to a corpus's rows. It hashes a row's audio only when it must."""

    def __init__(self, corpus: Corpus) -> None:
        self._spans = dict(zip(corpus["id"], spans_of(corpus)))
        self._texts = dict(zip(corpus["id"], corpus["text"]))
        self._clips: dict[str, Subject] = {}
        self._recordings: dict[str | None, list[Subject]] = defaultdict(list)
        self._sounds: dict[tuple, list[str]] = defaultdict(list)
        self._near = cache(self._find_near)  # the explorer asks again after every decision

    def find_id(self, id: str) -> str | None:
        """Return the id of the row that a decision by id alone means, if the corpus has it."""
        return id if id in self._spans else self._renamed.get(id)

    @cached_property
    def _renamed(self) -> dict[str, str]:
        """Parquet rows, by the id that earlier releases gave those without one: STEM-ROW."""
        cells = ((id, sources.parse(source)) for id, (source, _, _) in self._spans.items())
        return {f"{Path(at.file).stem}-{at.row}": id for id, at in cells if at.column}

    @cached_property
    def _cut_from(self) -> dict[str, str]:
        """The id of one clip of each recording that `segment` cut, by the recording's name."""
        return {cut[1]: cut[0] for cut in map(_CUT_ID.fullmatch, self._spans) if cut}

    def identify(self, ids: Iterable[str] | None = None) -> None:
        """Hash the audio of the rows with these ids, or of all rows."""
        if len(self._clips) == len(self._spans):
            return
        new = (self._spans.keys() & (self._spans if ids is None else ids)).difference(self._clips)
        contents = hash_sources(self._spans[id][0] for id in new) if new else {}
        for id in sorted(new):
            source, start, end = self._spans[id]
            hash = content.hash if isinstance(content := contents[source], Content) else ""
            clip = self._clips[id] = Subject(id, hash, *_round(start, end), self._texts[id])
            if hash:
                self._recordings[hash].append(clip)
                self._sounds[clip.sound].append(id)

    def subject(self, id: str) -> Subject:
        """Return a row's clip, to record with a decision."""
        self.identify([id])
        return self._clips[id]._replace(repeated=len(self._sounds[self._clips[id].sound]) > 1)

    def follow(self, records: Mapping[Subject, Decision]) -> Outcome:
        """Return each row's decision. Its own records override those made on other audio."""
        self.identify(old.id for old in records if old.hash is not None)
        outcome, own = Outcome(), []
        for old, decision in records.items():
            if (id := self._find(old, decision)) is not None:
                own.append((id, decision))
            elif old.hash is not None:
                self._carry_over(old, merge(decision), outcome)
            elif (cut := _CUT_ID.fullmatch(old.id)) and cut[1] in self._cut_from:
                # Only the id was recorded, as by an earlier release, but it tells the clip.
                self.identify()
                hash = self._clips[self._cut_from[cut[1]]].hash
                clip = Subject(old.id, hash, int(cut[2]) / 1000, int(cut[3]) / 1000)
                self._carry_over(clip, merge(decision), outcome)
        for id, decision in own:
            outcome.add(id, decision)
        return outcome

    def _find(self, old: Subject, decision: Decision) -> str | None:
        """Return the id of the row that is the same clip, as it was or as the decision cut it."""
        if old.hash is None:
            return self.find_id(old.id)
        cut = (old.hash, *_round(decision["start"], decision["end"])) if decision.get("end") else ()
        new = self._clips.get(old.id)
        if new and new.sound in (old.sound, cut) and (old.hash or new.text == old.text):
            return old.id
        self.identify()
        ids = self._sounds[old.sound] or self._sounds[cut]
        # Rejecting one of two copies must not reject the other once it is alone.
        return ids[0] if len(ids) == 1 and not old.repeated else None

    def _carry_over(self, old: Subject, decision: Decision, outcome: Outcome) -> None:
        """Apply what still holds of a decision whose clip is gone, and note what does not."""
        near, texts = self._near(old), {old.text, decision.get("text")} - {""}
        close = {id for id, share in near.items() if share >= _SAME_CLIP}
        same = {id for id in near if (id == old.id or id in close) and self._texts[id] in texts}
        for id, share in near.items():
            parts = {"verdict", "text"} if id in same else set()
            if id in same or id in close:
                parts.add("speaker")
            if id in close and decision.get("verdict") == "reject":
                parts.add("verdict")
            applied = {part: decision[part] for part in parts & decision.keys()}
            outcome.decisions[id] = merge(outcome.decisions.get(id, {}), applied)
            lost = dict(decision.items() - applied.items() - {("verdict", "keep")})
            if "text" in lost and share and not same:
                outcome.blocked.add(id)
                cause = f"It overlaps {old.id!r}, whose text was corrected to {lost['text']!r}"
                outcome.withheld[id] = f"{cause}. It is left out until you keep or correct it."
            elif lost and (id in same or not same):
                cause = f"{dict(sorted(lost.items()))} was decided for {old.id!r} on other audio"
                outcome.withheld.setdefault(id, f"{cause}, so it is not applied.")

    def _find_near(self, old: Subject) -> dict[str, float]:
        """Return the rows that could be taken for a clip, each with the share that overlaps it."""
        copies = self._sounds[old.sound]
        near = dict.fromkeys([*copies * (len(copies) > 1), *self._spans.keys() & {old.id}], 0.0)
        for new in self._recordings[old.hash]:
            if old.end and new.end and new.start < old.end and new.sound != old.sound:
                seconds = min(old.end, new.end) - max(old.start, new.start)
                if seconds > _PADDING:
                    near[new.id] = seconds / min(old.end - old.start, new.end - new.start)
        return near


def _round(start: float | None, end: float | None) -> tuple[float, float | None]:
    """Return a span to the millisecond, which is all that some manifests keep."""
    return round(start or 0, 3), end and round(end, 3)


def merge(*decisions: Decision) -> Decision:
    """Return decisions as one. A later part replaces an earlier one, and None removes it."""
    parts = {part: value for decision in decisions for part, value in decision.items()}
    return {part: value for part, value in parts.items() if value is not None}
