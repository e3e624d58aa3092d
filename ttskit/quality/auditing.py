"""Find what is wrong with a corpus, where, and how to fix it."""

import os
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ttskit.audio import EXTENSIONS, source_file
from ttskit.corpus import Corpus, read_corpus
from ttskit.corpus.formats import kaldi
from ttskit.corpus.table import origin, place, root_of, with_provenance
from ttskit.features.mel import MelConfig, MelLike, resolve_mel
from ttskit.features.recognition import Asr
from ttskit.quality.checks import CHECKS, EDITS, Facts
from ttskit.quality.measuring import Fault, measure_corpus
from ttskit.quality.report import Finding, Report
from ttskit.text import tokenizer
from ttskit.text.spelling import letters

# Warnings that come from how a corpus was recorded or stored, and so may hit nearly every clip.
_CORPUS_WIDE = ("upsampled", "low rate", "channels", "streamed header", "not transcribed")


def audit(
    corpus: Corpus | str | os.PathLike,
    *,
    mel: MelLike | None = None,
    text: Any = None,
    asr: Asr | None = None,
    align: bool = False,
    workers: int | None = None,
    **reading: Any,
) -> Report:
    """Check the audio and transcripts of a corpus, or of the one at a path.

    Clips are decoded on `workers` threads, and their measures are cached by the audio's content.
    Pass the `mel` and `text` that you will pass to `prepare`, which then accepts `report.clean`.
    Two options find transcripts that do not match the speech: `asr`, a speech recogniser (a model's
    name, a transformers pipeline or a function), and `align`, which trains an aligner on the
    corpus. With a path, other options go to `read_corpus`, and unreadable rows become findings.

    >>> report = audit(Corpus({"audio": ["a.wav"], "text": ["Gate 9."]}))
    >>> [(finding.id, finding.severity, finding.kind) for finding in report.findings]
    [('a', 'error', 'missing audio'), ('a', 'warning', 'digits')]
    >>> len(report.clean)
    0
    """
    config = None if mel is None else resolve_mel(mel)
    table = tokenizer("characters" if text is None else text)
    if not isinstance(corpus, Corpus):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Rows left out")  # the report lists them
            corpus = read_corpus(corpus, **{"errors": "skip", **reading})
    elif given := [name for name, value in reading.items() if value is not None]:
        raise TypeError(f"audit() takes {given[0]}= only with a path, for read_corpus.")
    aligned = table if align else None
    measures, faults = measure_corpus(corpus, config or MelConfig(), asr, aligned, workers)
    facts = Facts(corpus, measures, [letters(t) for t in corpus["text"]], config, table)
    for kind, (severity, check) in CHECKS.items():
        worst_first = sorted(check(facts), key=lambda fault: -fault[1])
        faults += [(row, kind, severity, message) for row, _, message in worst_first]

    findings = []
    # Audio that `segment` left out of a recording has a start, and is not a fault of the corpus.
    unread = [lost for lost in corpus.skipped if lost.start is None]
    for lost in sorted(unread, key=lambda lost: lost.kind):
        message = lost.message.removeprefix(f"{place(lost.file, lost.line, lost.id)}: ")
        findings.append(_finding(lost.id, lost.kind, "error", lost.file, lost.line, message))
    findings += _locate(corpus, faults, reading.get("encoding"))
    findings = _merge_corpus_wide(findings, int(np.isfinite(measures["seconds"]).sum()))
    findings += _find_unlisted(corpus)
    findings.sort(key=lambda finding: finding.severity)
    usable = np.ones(len(corpus), bool)
    usable[[row for row, _, severity, _ in faults if severity == "error"]] = False
    settings = {
        "mel": mel if isinstance(mel, str) else config and repr(config),
        "text": table.name,
        "asr": asr if isinstance(asr, str | None) else type(asr).__name__,
        "align": align and "yes",
    }
    stated = {name: str(value) for name, value in (settings | reading).items() if value}
    return Report(corpus, findings, with_provenance(corpus[usable], None), measures, stated)


def _finding(
    id: str, kind: str, severity: str, source: str, line: int | None, message: str
) -> Finding:
    """Return a finding whose `file` is on disk. For a tar's member, the message names it."""
    file = source_file(source)
    named = file == source or source in message
    return Finding(id, kind, severity, file, line, message if named else f"{source}: {message}")


def _locate(corpus: Corpus, faults: list[Fault], encoding: str | None) -> Iterator[Finding]:
    """Yield each fault as a finding at the place that must be edited."""
    ids, sources, find_entries = corpus["id"], corpus["audio"], cache(kaldi.find_entries)
    for row, kind, severity, message in faults:
        (file, line), edit = origin(corpus, row), EDITS.get(kind, "row")
        if not file or (not line and edit in ("audio", "path")):
            file = sources[row]
        elif edit == "audio":  # programs look the row up by its line, so that stays
            message = message if sources[row] in message else f"{sources[row]}: {message}"
        elif line and edit != "row" and Path(file).name in ("wav.scp", "segments"):
            path, lines = find_entries(Path(file), edit, encoding)
            file, line = str(path), lines.get(line)
        yield _finding(ids[row], kind, severity, file, line, message)


def _merge_corpus_wide(findings: list[Finding], clips: int) -> list[Finding]:
    """Replace a warning that most clips have by one finding for the corpus."""
    for kind in _CORPUS_WIDE:
        found = [finding for finding in findings if finding.kind == kind]
        if len(found) > max(clips / 2, 1):
            message = f"{len(found):,} of {clips:,} clips, such as {found[0].id!r}: "
            merged = replace(found[0], id="", line=None, message=message + found[0].message)
            findings = [*(finding for finding in findings if finding.kind != kind), merged]
    return findings


def _find_unlisted(corpus: Corpus) -> Iterator[Finding]:
    """Yield a finding for each audio file in the corpus's folders that no row lists."""
    files = map(source_file, corpus["audio"])
    listed = {os.path.normcase(path) for path in files if path.lower().endswith(EXTENSIONS)}
    if (root := root_of(corpus)) is None or not listed:
        return
    folders = {os.path.dirname(path) for path in listed}
    # Below the corpus's folder, look into sibling folders too: a whole speaker may be left out.
    top = os.path.dirname(os.path.commonprefix([folder + os.sep for folder in folders]))
    if len(folders) > 1 and (top + os.sep).startswith(os.path.normcase(root) + os.sep):
        folders |= {folder for folder, _, _ in os.walk(top)}
    endings = tuple({os.path.splitext(path)[1].lower() for path in listed})
    named = {row.id for row in corpus.skipped}
    for folder in sorted(filter(os.path.isdir, folders)):
        for name in sorted(os.listdir(folder)):
            path, (stem, ending) = os.path.join(folder, name), os.path.splitext(name)
            known = os.path.normcase(path) in listed or stem in named or name.startswith(".")
            if ending.lower() in endings and not known:
                message = "No row lists this file. Add a row for it, or move it away."
                yield Finding("", "unlisted audio", "warning", path, None, message)
