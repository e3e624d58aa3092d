"""An audit's findings, and their forms as text, HTML and JSON."""

import json
import os
import re
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from ttskit import audio
from ttskit.audio.sources import source_file
from ttskit.corpus import Corpus
from ttskit.corpus.table import origins_of, place, root_of
from ttskit.errors import DataError
from ttskit.quality.checks import EDITS
from ttskit.summaries import Markup, counted, literal, player_html, summary_html, table_html

_SHOWN = 3  # findings of each kind in a summary
_UNFOLDED = 10  # and on the page
_PLAYED = 5  # clips of each kind that the page holds
_PLAYED_SECONDS, _PLAYED_RATE = 20, 24_000
_ADVICE = f"""Work from the top. An error keeps its row out of training; a warning deserves a
listen. A row can have several findings. Within each kind, the worst comes first, and the first
{_PLAYED} can be played here, for up to {_PLAYED_SECONDS} s. To hear them all, run
<code>tk.explore(tk.audit(path))</code> in a notebook."""
_STYLE = """:root{color-scheme:light dark} body{font:15px/1.4 sans-serif;margin:2em;max-width:80em}
table{border-collapse:collapse} td,th{padding:.3em 1.5em .3em 0;vertical-align:top}
section table{table-layout:fixed;width:100%} section td{overflow-wrap:anywhere}
section th:first-child{width:34%} section th:nth-child(2){width:22%} td{border-top:1px solid #8884}
audio{display:block;width:100%;height:2.2em}
h2{font-size:1.2em;margin:1.6em 0 .4em} summary{cursor:pointer;margin:.5em 0}
.error,.warning{padding:.1em .5em;border-radius:.3em}
.error{background:#b3261e;color:#fff} .warning{background:#ffe08a;color:#000}"""


@dataclass(frozen=True)
class Finding:
    """One fault, and the `file` and `line` to edit.

    For a fault in the sound, they point to the row in the manifest, and `message` names the audio
    file. Without a manifest, `file` is the audio file.
    """

    id: str  # "" for a fault of the whole corpus, or of a file that is in no row
    kind: str
    severity: str  # "error": the row cannot be used. "warning": it deserves a look.
    file: str | None
    line: int | None
    message: str


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """What `audit` found. Print it, show it in a notebook, or review it with `explore`."""

    corpus: Corpus  # every row that could be read
    findings: list[Finding]  # errors first, kind by kind, and the worst of each kind first
    clean: Corpus  # the rows that are fit to train on; its `skipped` lists the others
    measures: dict[str, np.ndarray]  # one value per row of `corpus`: seconds, level, bandwidth...
    _settings: dict[str, str]  # the arguments of `audit`, for the page
    _reasons: dict[str, list[str]]  # by id, the kinds that keep a row out of `clean`

    @property
    def errors(self) -> list[Finding]:
        """The findings of rows that cannot be used at all."""
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def lost_minutes(self) -> dict[str, float]:
        """The minutes that each kind keeps out of `clean`, the most first. A row counts once."""
        lost = defaultdict[str, float](float)
        for id, seconds in zip(self.corpus["id"], self.measures["seconds"].tolist()):
            if id in self._reasons and seconds > 0:
                lost[self._reasons[id][0]] += seconds / 60
        return dict(sorted(lost.items(), key=lambda item: -item[1]))

    def to_json(self) -> str:
        """Return the counts and every finding as JSON."""
        counts = {"rows": len(self.corpus), "clean": len(self.clean)}
        kinds = Counter(finding.kind for finding in self.findings)
        findings = [asdict(finding) for finding in self.findings]
        about = {"version": 1, **counts, "kinds": kinds, "lost_minutes": self.lost_minutes}
        return json.dumps(about | {"findings": findings}, indent=1)

    def to_html(self) -> str:
        """Return a self-contained web page: what was checked, what to fix first, and where."""
        # It has no links, since none works in JupyterLab's viewer, not even one within the page.
        folder, overview, sections = self._folder(), [], []
        table = self.corpus.to_arrow().select(["audio", "start", "end", "text"])
        read = dict(zip(self.corpus["id"], table.to_pylist()))
        unread = {(lost.kind, lost.file, lost.line): lost.row for lost in self.corpus.skipped}
        for severity, kind, count, found in self._groups(folder):
            badge = Markup(f'<span class="{severity}">{severity}</span>')
            overview.append({"Severity": badge, "Problem": kind, "Findings": f"{count:,}"})
            rows: list[dict[str, str]] = []
            for f in found:
                row = unread.get((kind, f.file or "", f.line), read.get(f.id))
                clip = _clip_html(f.id, row, played=len(rows) < _PLAYED)
                file = _shorten(place(f.file, f.line), folder) if f.file else ""
                rows.append({"Clip": clip, "File to edit": file, "What is wrong": f.message})
            heading = f"<h2>{badge} {literal(kind)} ({count:,})</h2>"
            sections += [f"<section>{heading}", table_html(rows[:_UNFOLDED])]
            if rest := rows[_UNFOLDED:]:
                more = f"<summary>{len(rest):,} more</summary>{table_html(rest)}"
                sections.append(f"<details>{more}</details>")
            sections.append("</section>")
        title = literal(f"Audit of {os.path.basename(folder) or 'a corpus'}")
        parts = [f'<!DOCTYPE html><html lang="en"><meta charset="utf-8"><title>{title}</title>']
        parts += [f"<style>{_STYLE}</style><h1>{title}</h1>"]
        parts += [f"<div><b>{n}:</b> {literal(v)}</div>" for n, v in self._about(folder).items()]
        parts += ["<h2>What to fix first</h2>", f"<p>{_ADVICE if overview else 'Nothing.'}</p>"]
        return "\n".join([*parts, table_html(overview), *sections])

    def _about(self, folder: str) -> dict[str, str]:
        """Return the lines that head the page."""
        files = origins_of(self.corpus)["file"].unique().drop_null().to_pylist()
        names = [_shorten(file, folder) for file in files]
        rows, usable = self._count_rows(), len(self.clean)
        doubted = len(
            {f.id for f in self.findings if f.severity != "error"} & set(self.clean["id"])
        )
        about = {
            "Folder": folder and f"{folder} (the paths below start here)",
            "Read from": ", ".join(names) if len(names) < 4 else counted(len(names), "file"),
            "Settings": ", ".join(f"{name} {v}" for name, v in self._settings.items()),
            "Rows": f"{rows:,} in all = {rows - usable:,} unusable + {doubted:,} usable with "
            f"warnings + {usable - doubted:,} with no finding",
            "Left out": ", ".join(f"{kind} {m:,.2f} min" for kind, m in self.lost_minutes.items()),
        }
        return {name: value for name, value in about.items() if value}

    def _folder(self) -> str:
        """Return the corpus's folder, or else the one that its files share."""
        files = [*self.corpus["audio"], *(finding.file for finding in self.findings)]
        shared = os.path.dirname(os.path.commonprefix([source_file(f) for f in files if f]))
        return str(root_of(self.corpus) or shared)

    def _count_rows(self) -> int:
        """Return the number of rows, including those that could not be read."""
        return len(self.corpus) + sum(lost.start is None for lost in self.corpus.skipped)

    def _facts(self) -> list[str]:
        rows, errors, usable = self._count_rows(), len(self.errors), len(self.clean)
        counts = {"row": rows, "error": errors, "warning": len(self.findings) - errors}
        facts = [*(counted(n, noun) for noun, n in counts.items()), f"{usable:,} usable"]
        return facts + [f"{rows - usable:,} unusable"] * (rows - usable != errors)

    def _groups(
        self, folder: str, limit: int | None = None
    ) -> list[tuple[str, str, int, list[Finding]]]:
        """Return each kind, errors first and then the commonest, with its first `limit` findings.

        Each finding points to the file to edit. Paths inside `folder` are made relative to it.
        """
        kinds: dict[tuple[str, str], list[Finding]] = {}
        for finding in self.findings:
            kinds.setdefault((finding.severity, finding.kind), []).append(finding)
        whole = np.isnan(self.corpus["end"])  # a segment is fixed in the manifest, by its times
        sources = dict(zip(self.corpus["id"][whole], self.corpus["audio"][whole]))

        def shown(finding: Finding) -> Finding:
            if EDITS.get(finding.kind) == "audio" and finding.id in sources:
                finding = replace(finding, file=source_file(sources[finding.id]), line=None)
            message = finding.message.removeprefix(f"{finding.file}: ")
            message = message.replace(f"{finding.file} is ", "It is ")
            return replace(finding, message=_shorten(message, folder))

        groups = [
            (*key, len(found), list(map(shown, found[:limit]))) for key, found in kinds.items()
        ]
        return sorted(groups, key=lambda group: (group[0], -group[2]))

    def _summary(self) -> list[tuple[str, list[tuple[str, str]]]]:
        """Return each kind's heading and first findings, with paths from the working folder."""
        here, groups = os.getcwd(), []
        for severity, kind, count, found in self._groups(here, _SHOWN):
            rows = [(_shorten(place(f.file, f.line, f.id), here), f.message) for f in found]
            if rest := count - len(rows):
                rows.append((f"and {rest:,} more", ""))
            groups.append((f"{severity}: {kind} ({count:,})", rows))
        if lost := [(kind, f"{minutes:,.2f} min") for kind, minutes in self.lost_minutes.items()]:
            groups.append(("left out of the clean corpus", lost))
        return groups

    def _repr_html_(self) -> str:
        table = [
            {"kind": "" if i else heading, "where": where, "what": what}
            for heading, rows in self._summary()
            for i, (where, what) in enumerate(rows)
        ]
        return summary_html("Audit", self._facts(), table)

    def __str__(self) -> str:
        lines = [f"Audit: {', '.join(self._facts())}"]
        for heading, rows in self._summary():
            lines += ["", heading, *(f"  {': '.join(filter(None, row))}" for row in rows)]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<Report: {', '.join(self._facts())}>"


def _shorten(words: str, folder: str) -> str:
    """Make the paths in a message relative to `folder`, if they are inside it."""
    start = re.escape(os.path.join(folder, ""))
    return re.sub(rf"(?<!\S){start}", "", words) if folder else words


def _clip_html(id: str, row: dict[str, Any] | None, played: bool) -> Markup:
    """Return a clip's id and text, with a player if it is `played` and can be decoded."""
    text, player = row["text"] if row else "", ""
    if row and played:
        start = float(np.nan_to_num(row["start"] or 0))
        with suppress(DataError):  # the finding says why
            samples, rate, _ = audio.read_header(row["audio"])
            end = float(np.nanmin([row["end"] or np.nan, samples / rate, start + _PLAYED_SECONDS]))
            wave, rate = audio.load(row["audio"], start=start, end=end, sample_rate=_PLAYED_RATE)
            player = player_html(wave, rate) if len(wave) else ""
    return Markup(f'<b>{literal(id)}</b> <div dir="auto">{literal(text)}</div>{player}')
