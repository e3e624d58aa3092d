"""An audit's findings, and their forms as text, HTML and JSON."""

import json
import os
from collections import Counter
from dataclasses import asdict, dataclass

import numpy as np

from ttskit.corpus import Corpus
from ttskit.corpus.table import place
from ttskit.summaries import literal, summary_html, table_html

_SHOWN = 3  # findings of each kind in a summary
_PAGE_HEAD = """<!DOCTYPE html><html lang="en"><meta charset="utf-8"><title>Audit</title><style>
body{font-family:sans-serif;margin:2em} summary{font-weight:bold;margin:1em 0 .3em}
td,th{padding:.2em 1em;vertical-align:top}</style>"""


@dataclass(frozen=True)
class Finding:
    """One fault. `file` and `line` are the row's in its manifest, else the audio's path."""

    id: str  # "" if the fault belongs to no row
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
    clean: Corpus  # the rows without errors
    measures: dict[str, np.ndarray]  # for each row of `corpus`: seconds, level, bandwidth...

    @property
    def errors(self) -> list[Finding]:
        """The findings that keep a row out of `clean`."""
        return [finding for finding in self.findings if finding.severity == "error"]

    def to_json(self) -> str:
        """Return the counts and every finding."""
        counts = {"rows": len(self.corpus), "clean": len(self.clean)}
        kinds = Counter(finding.kind for finding in self.findings)
        findings = [asdict(finding) for finding in self.findings]
        return json.dumps({"version": 1, **counts, "kinds": kinds, "findings": findings}, indent=1)

    def to_html(self) -> str:
        """Return a page that stands alone, with every finding under its kind."""
        parts = [_PAGE_HEAD, summary_html("Audit", self._facts())]
        for heading, rows in self._groups(None):
            table = table_html([{"where": where, "what": what} for where, what in rows])
            state = "open" if len(rows) <= 10 else ""  # long lists start folded
            parts.append(f"<details {state}><summary>{literal(heading)}</summary>{table}</details>")
        return "\n".join(parts)

    def _facts(self) -> list[str]:
        errors = len(self.errors)
        counts = {"row": len(self.corpus), "error": errors, "warning": len(self.findings) - errors}
        facts = [f"{n:,} {noun}{'s' * (n != 1)}" for noun, n in counts.items()]
        return [*facts, f"{len(self.clean):,} usable"]

    def _groups(self, limit: int | None) -> list[tuple[str, list[tuple[str, str]]]]:
        """Return each kind's heading, and the place and message of its first `limit` findings."""
        kinds: dict[tuple[str, str], list[Finding]] = {}
        for finding in self.findings:
            kinds.setdefault((finding.severity, finding.kind), []).append(finding)
        # Paths are shown from the folder that they all share.
        shared = os.path.commonprefix([f.file for f in self.findings if f.file])
        folder = os.path.dirname(shared).rstrip(os.sep)
        base = folder + os.sep if os.sep in folder else ""
        groups = []
        for (severity, kind), found in kinds.items():
            rows = [
                (place(f.file, f.line, f.id).replace(base, ""), f.message.replace(base, ""))
                for f in found[:limit]
            ]
            if rest := len(found) - len(rows):
                rows.append((f"and {rest:,} more", ""))
            groups.append((f"{severity}: {kind} ({len(found):,})", rows))
        return groups

    def _repr_html_(self) -> str:
        table = [
            {"kind": "" if i else heading, "where": where, "what": what}
            for heading, rows in self._groups(_SHOWN)
            for i, (where, what) in enumerate(rows)
        ]
        return summary_html("Audit", self._facts(), table)

    def __str__(self) -> str:
        lines = [f"Audit: {', '.join(self._facts())}"]
        for heading, rows in self._groups(_SHOWN):
            lines += ["", heading, *(f"  {': '.join(filter(None, row))}" for row in rows)]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<Report: {', '.join(self._facts())}>"
