"""Find what is wrong with a corpus, where, and how to fix it."""

import os
import warnings
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ttskit.audio import EXTENSIONS, AudioError, Clip
from ttskit.audio.clips import map_clips
from ttskit.audio.sources import source_file
from ttskit.corpus import Corpus, read_corpus
from ttskit.corpus.formats import kaldi
from ttskit.corpus.table import origin, place, root_of, spans_of, with_provenance
from ttskit.errors import DataError
from ttskit.features.durations import hmm
from ttskit.features.mel import MelConfig, MelLike, resolve_mel
from ttskit.features.recognition import Asr, Recognizer, letters, open_recognizer
from ttskit.parallel import progress
from ttskit.quality.checks import CHECKS, EDITS, Facts
from ttskit.quality.measuring import UNMEASURED, measure
from ttskit.quality.report import Finding, Report
from ttskit.segmenting.matching import mismatch
from ttskit.text import Tokenizer, split_text, tokenizer

_ALIGNED_AT_ONCE = 64  # clips
Fault = tuple[int, str, str, str]  # the row, kind, severity and message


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
    """Check a corpus, or the one at a path, decoding each clip once on `workers` threads.

    Give the `mel` and `text` that `prepare` will get: it then accepts `report.clean`.
    Two options check the transcripts: `asr`, a speech recogniser (a model's name, a transformers
    pipeline or a function), and `align`, which learns an aligner from the corpus, in any language.
    With a path, other options (`format`, `root`, `encoding`) go to `read_corpus`, and rows that
    cannot be read become findings.

    >>> report = audit(Corpus({"audio": ["a.wav"], "text": ["Gate 9."]}))
    >>> [(finding.id, finding.severity, finding.kind) for finding in report.findings]
    [('a', 'error', 'missing audio'), ('a', 'warning', 'digits')]
    >>> len(report.clean)
    0
    """
    config = None if mel is None else resolve_mel(mel)
    table = tokenizer("characters" if text is None else text)
    hear = None if asr is None else open_recognizer(asr)
    if not isinstance(corpus, Corpus):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Rows left out")  # the report lists them
            corpus = read_corpus(corpus, **{"errors": "skip", **reading})
    elif given := [name for name, value in reading.items() if value is not None]:
        raise TypeError(f"audit() takes {given[0]}= only with a path, for read_corpus.")
    symbols = _split_texts(corpus, table) if align else {}
    measures, faults = _measure_all(corpus, config or MelConfig(), hear, symbols, workers)
    facts = Facts(corpus, measures, [letters(t) for t in corpus["text"]], config, table)
    for kind, (severity, check) in CHECKS.items():
        worst_first = sorted(check(facts), key=lambda fault: -fault[1])
        faults += [(row, kind, severity, message) for row, _, message in worst_first]

    findings = []
    # A stretch that `segment` left out of a recording is no row, and so no fault of the corpus.
    unread = [lost for lost in corpus.skipped if lost.start is None]
    for lost in sorted(unread, key=lambda lost: lost.kind):
        message = lost.message.removeprefix(f"{place(lost.file, lost.line, lost.id)}: ")
        findings.append(_finding(lost.id, lost.kind, "error", lost.file, lost.line, message))
    findings += _locate(corpus, faults, reading.get("encoding"))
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
    """Return a finding in a file that can be opened. The message names a part, such as a tar's."""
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


def _split_texts(corpus: Corpus, table: Tokenizer) -> dict[int, list[str]]:
    """Return the symbols of each row that has some. The checks report the others."""
    symbols = {}
    for row, (text, language) in enumerate(zip(corpus["text"], corpus["language"])):
        with suppress(DataError):
            if letters(text):
                symbols[row] = split_text(table, text, language)
    return symbols


def _measure_all(
    corpus: Corpus,
    mel: MelConfig,
    hear: Recognizer | None,
    symbols: dict[int, list[str]],
    workers: int | None,
) -> tuple[dict[str, np.ndarray], list[Fault]]:
    """Return each measure's column, and the faults of the unusable clips.

    The rows in `symbols` are aligned too.
    """
    measures = {
        name: np.full(len(corpus), blank, object if blank == "" else float)
        for name, blank in UNMEASURED.items()
    }
    faults, texts, languages, spans = [], corpus["text"], corpus["language"], spans_of(corpus)
    aligner = None
    with suppress(DataError):  # with no clip to learn from, each clip's own fault is reported
        if symbols:
            aligner = hmm.learn([(symbols[i], spans[i]) for i in symbols], workers)
    waiting: dict[int, hmm.Example] = {}

    def job(i: int, clip: Clip) -> tuple[dict[str, Any], hmm.Example | DataError | None]:
        found = measure(clip, mel)
        if hear:
            heard = hear(clip.mono(), clip.rate, languages[i])
            found |= {"heard": heard, "mismatch": mismatch(texts[i], heard)}
        if i not in symbols:
            return found, None
        try:
            return found, hmm.make_example(symbols[i], clip.mono(), clip.rate)
        except DataError as error:
            return found, error

    def align_waiting() -> None:
        if aligner:
            alignments = aligner.align_all(list(waiting.values()))
            measures["misfit"][list(waiting)] = [each.misfit for each in alignments]
        waiting.clear()

    # A recogniser is not safe across threads, and uses every core by itself.
    results = map_clips(job, spans, 0 if hear else workers or None)
    with closing(results), progress("Auditing", len(corpus)) as bar:
        for i, result in results:
            if isinstance(result, AudioError):
                kind = result.kind if " " in result.kind else f"{result.kind} audio"
                faults.append((i, kind, "error", str(result)))
            elif isinstance(result, Exception):
                raise result
            else:
                found, example = result
                for name, value in found.items():
                    measures[name][i] = value
                if isinstance(example, DataError):
                    faults.append((i, "unalignable", "error", str(example)))
                elif example:
                    waiting[i] = example
            if len(waiting) == _ALIGNED_AT_ONCE:
                align_waiting()
            bar.update()
    align_waiting()
    return measures, sorted(faults, key=lambda fault: (fault[1], fault[0]))


def _find_unlisted(corpus: Corpus) -> Iterator[Finding]:
    """Yield the audio files that lie among the corpus's own and are in no row."""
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
