"""Find what is wrong with a corpus, where, and how to fix it."""

import os
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ttskit.audio import EXTENSIONS, source_file
from ttskit.corpus import Corpus, read_corpus
from ttskit.corpus.formats import kaldi
from ttskit.corpus.table import origin, place, root_of
from ttskit.features.mel import MelConfig, MelLike, resolve_mel
from ttskit.features.recognition import Asr
from ttskit.files import StrPath
from ttskit.quality import cleaning
from ttskit.quality.checks import CHECKS, EDITS, JUDGEMENTS, Facts
from ttskit.quality.following import Decision
from ttskit.quality.measuring import Fault, measure_corpus
from ttskit.quality.report import Finding, Report
from ttskit.quality.review import Review, correct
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
    review: Review | StrPath | None = None,
    keep: Iterable[str] = (),
    drop: Iterable[str] = (),
    workers: int | None = None,
    **reading: Any,
) -> Report:
    """Check the audio and transcripts of a corpus, or of the one at a path.

    Clips are decoded on `workers` threads, and their measures are cached by the audio's content.
    Pass the `mel` and `text` that you will pass to `prepare`, which then accepts `report.clean`.
    Two options find transcripts that do not match the speech: `asr`, a speech recogniser (a model's
    name, a transformers pipeline or a function), and `align`, which trains an aligner on the
    corpus. With a path, other options go to `read_corpus`, and unreadable rows become findings.
    `text=False` checks audio that has no transcripts.

    `report.clean` leaves out the rows with an error, a wrong transcript, no speech, two speakers
    or repeated audio. `keep` names the kinds that should stay, and `drop` further kinds to leave
    out, such as `["noisy"]`. A `review` or its file corrects, rejects and keeps single rows.

    >>> report = audit(Corpus({"audio": ["a.wav"], "text": ["Gate 9."]}))
    >>> [(finding.id, finding.severity, finding.kind) for finding in report.findings]
    [('a', 'error', 'missing audio'), ('a', 'warning', 'digits')]
    >>> len(report.clean)
    0
    """
    config = None if mel is None else resolve_mel(mel)
    table = tokenizer("characters" if text is None or text is False else text)
    keep, drop = cleaning.check_kinds(keep, "keep"), cleaning.check_kinds(drop, "drop")
    if both := keep & drop:
        raise ValueError(f"keep= and drop= both name {min(both)!r}. Remove it from one.")
    if text is False and (align or asr is not None):
        raise ValueError("align= and asr= check transcripts, so they cannot go with text=False.")
    corpus, decisions = _read(corpus, text is not False, reading), dict[str, Decision]()
    if review is not None:
        outcome = (review if isinstance(review, Review) else Review(review))._outcome(corpus)
        corpus = correct(outcome, corpus)
        decisions = outcome.decisions | {id: {"verdict": "reject"} for id in outcome.blocked}

    aligned = table if align else None
    measures, faults = measure_corpus(corpus, config or MelConfig(), asr, aligned, workers)
    facts = Facts(corpus, measures, [letters(t) for t in corpus["text"]], config, table)
    for kind, (severity, check) in CHECKS.items():
        if text is not False or EDITS[kind] != "text":
            worst_first = sorted(check(facts), key=lambda fault: -fault[1])
            faults += [(row, kind, severity, message) for row, _, message in worst_first]

    clips = int(np.isfinite(measures["seconds"]).sum())
    doubtful = cleaning.find_doubtful(faults, clips) - keep - drop
    dropped = JUDGEMENTS.keys() - keep - doubtful | drop
    reasons = cleaning.find_reasons(corpus, faults, measures["repeats"], dropped, decisions)
    faults = [fault for fault in faults if "rejected" not in reasons.get(fault[0], ())]

    findings = []
    # Audio that `segment` left out of a recording has a start, and is not a fault of the corpus.
    unread = [lost for lost in corpus.skipped if lost.start is None]
    for lost in sorted(unread, key=lambda lost: lost.kind):
        message = lost.message.removeprefix(f"{place(lost.file, lost.line, lost.id)}: ")
        findings.append(_finding(lost.id, lost.kind, "error", lost.file, lost.line, message))
    findings += _locate(corpus, faults, reading.get("encoding"))
    findings = _merge_corpus_wide(findings, clips, doubtful, keep | drop)
    findings += _find_unlisted(corpus)
    findings.sort(key=lambda finding: finding.severity)
    settings = {
        "mel": mel if isinstance(mel, str) else config and repr(config),
        "text": "none" if text is False else table.name,
        "asr": asr if isinstance(asr, str | None) else type(asr).__name__,
        "align": align and "yes",
        "review": review.path if isinstance(review, Review) else review,
        "keep": " and ".join(sorted(keep)),
        "drop": " and ".join(sorted(drop)),
    }
    stated = {name: str(value) for name, value in (settings | reading).items() if value}
    clean, ids = cleaning.leave_out(corpus, reasons, measures["seconds"]), corpus["id"]
    kinds = {ids[row]: list(reasons[row]) for row in reasons}
    return Report(corpus, findings, clean, measures, stated, kinds)


def _read(corpus: Corpus | StrPath, text: bool, reading: dict[str, Any]) -> Corpus:
    if isinstance(corpus, Corpus):
        if given := [name for name, value in reading.items() if value is not None]:
            raise TypeError(f"audit() takes {given[0]}= only with a path, for read_corpus.")
        return corpus
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Rows left out")  # the report lists them
        return read_corpus(corpus, text=text, **{"errors": "skip", **reading})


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


def _merge_corpus_wide(
    findings: list[Finding], clips: int, doubtful: set[str], listed: set[str]
) -> list[Finding]:
    """Give one finding for a `doubtful` judgement, or for a warning that most clips have."""
    for kind in sorted({*_CORPUS_WIDE, *doubtful} - listed):
        found = [finding for finding in findings if finding.kind == kind]
        if len(found) > (0 if kind in doubtful else max(clips / 2, 1)):
            message = f"{len(found):,} of {clips:,} clips, such as {found[0].id!r}: "
            message += found[0].message
            if kind in doubtful:
                message += (
                    f" With so many, {JUDGEMENTS[kind]}, so none is left out. "
                    f"To list them and leave them out, pass drop=[{kind!r}]."
                )
            merged = replace(found[0], id="", line=None, message=message)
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
