"""Which rows stay out of a report's `clean` corpus, and why."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

import numpy as np

from ttskit.corpus import Corpus
from ttskit.corpus.table import Skipped, with_provenance
from ttskit.errors import check_choice
from ttskit.quality.checks import CHECKS, JUDGEMENTS
from ttskit.quality.following import Decision
from ttskit.quality.measuring import Fault

Reasons = dict[int, dict[str, str]]  # by row, the message of each kind that leaves it out


def check_kinds(kinds: str | Iterable[str], argument: str) -> set[str]:
    """Return the kinds that `keep=` or `drop=` names. Only warnings are the user's to decide."""
    named = {kinds} if isinstance(kinds, str) else set(kinds)
    for kind in named:
        check_choice(argument, kind, [name for name in CHECKS if CHECKS[name][0] == "warning"])
    return named


def find_doubtful(faults: list[Fault], clips: int) -> set[str]:
    """Return the judgements that hit over a fifth of the clips, and so may be wrong themselves."""
    counts = Counter(kind for _, kind, _, _ in faults)
    most = max(clips / 5, min(clips / 2, 2))  # two clips of six are no pattern
    return {kind for kind in JUDGEMENTS if counts[kind] > most}


def find_reasons(
    corpus: Corpus,
    faults: list[Fault],
    repeats: np.ndarray,
    dropped: Collection[str],
    decisions: Mapping[str, Decision],
) -> Reasons:
    """Return why each row is left out: a review's rejection, an error, or a `dropped` warning."""
    ids = corpus["id"]
    reasons: Reasons = {
        row: {"rejected": "The review leaves it out."}
        for row, id in enumerate(ids)
        if decisions.get(id, {}).get("verdict") == "reject"
    }
    for row, kind, severity, message in sorted(faults, key=lambda fault: fault[2]):
        decision = decisions.get(ids[row], {})
        corrected = kind == "wrong transcript" and "text" in decision
        overruled = corrected or decision.get("verdict") == "keep"
        if severity == "error" or (kind in dropped and not overruled):
            reasons.setdefault(row, {})[kind] = message
    # If the first copy is out for another reason, such as its text, the next takes its place.
    present = {repeats[row] or id for row, id in enumerate(ids) if row not in reasons}
    for row in sorted(reasons):
        if reasons[row].keys() == {"repeated audio"} and repeats[row] not in present:
            present.add(repeats[row])
            del reasons[row]
    return reasons


def leave_out(corpus: Corpus, reasons: Reasons, seconds: np.ndarray) -> Corpus:
    """Return the other rows. Their `skipped` gains each row that is left out, as a stretch."""
    # A line that could not be read gets times too, so that no later audit reports it again.
    skipped = [replace(s, start=0.0, end=0.0) if s.start is None else s for s in corpus.skipped]
    ids, sources, starts = corpus["id"], corpus["audio"], np.nan_to_num(corpus["start"])
    ends, kept = starts + np.nan_to_num(seconds), np.ones(len(corpus), bool)
    for row in sorted(reasons):
        kind, message = next(iter(reasons[row].items()))
        times = float(starts[row]), float(ends[row])
        skipped.append(Skipped(ids[row], kind, sources[row], None, message, *times))
        kept[row] = False
    return with_provenance(corpus[kept], None, skipped)
