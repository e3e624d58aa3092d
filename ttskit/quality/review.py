"""A reviewer's decisions, and the file that keeps them. Nothing here needs a notebook."""

import json
import re
from typing import Any

import numpy as np

from ttskit.corpus import Corpus
from ttskit.errors import DataError
from ttskit.files import UTF8, StrPath, file_lock, local_path, read_text, write_atomic
from ttskit.quality.report import Report

_HEADER = {"format": "ttskit review", "version": 1}
_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can spell these, but UTF-8 cannot


class Review:
    """Decisions on clips, by id. Each is in the JSON file at `path` before its call returns.

    `decisions` maps an id to its `"verdict"` (`"keep"` or `"reject"`), its `"text"`, or both.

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

    def forget(self, id: str) -> None:
        """Take back a clip's verdict and correction."""
        self._save(id, None)

    def apply(self, data: Any) -> Corpus:
        """Return the rows of a corpus, store or report, corrected and without the rejected ones.

        A report's rows with errors are left out too, unless they were kept or corrected.
        """
        if not self.path.exists():
            raise DataError(f"{self.path} does not exist. Check the path, or review a clip first.")
        self.decisions = self._read()
        return apply_decisions(self.decisions, data)

    def _read(self) -> dict[str, dict[str, str]]:
        if not self.path.exists():
            return {}
        text = read_text(self.path, encoding=UTF8)
        try:
            saved = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise DataError(f"{self.path} is not valid JSON ({error}). Correct it.") from error
        saved = saved if isinstance(saved, dict) else {}
        version = saved.get("version")
        ours = saved.get("format") == _HEADER["format"] and isinstance(version, int)
        if ours and version != _HEADER["version"]:
            raise DataError(
                f"{self.path} has review format {version!r}, and this ttskit reads format "
                f"{_HEADER['version']}. Upgrade ttskit."
            )
        if not ours or not isinstance(saved.get("decisions"), dict):
            raise DataError(
                f"{self.path} is not a review file, which holds {json.dumps(_HEADER)} and "
                '"decisions". Correct it, or give the review another path.'
            )
        for id, decision in saved["decisions"].items():
            self._check(id, decision)
        return saved["decisions"]

    def _check(self, id: str, decision: Any) -> None:
        full = {"verdict": "keep", "text": "."} | decision if isinstance(decision, dict) else {}
        text = full.get("text")
        known = len(full) == 2 and full["verdict"] in ("keep", "reject")
        strings = all(isinstance(s, str) and not _SURROGATE.search(s) for s in (id, text))
        if not (known and strings and str(text).strip()):
            raise DataError(
                f"{self.path}, id {id!r}: {decision!r} is not a decision. Under an id that is a "
                "string, give a verdict ('keep' or 'reject'), a text that is not blank, or both."
            )

    def _save(self, id: str, change: dict[str, str] | None) -> None:
        self._check(id, change or {})
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # Reading again under the lock keeps what another notebook has saved meanwhile.
        with file_lock(self.path.with_name(f".{self.path.name}.lock")):
            decisions = self._read()
            old = decisions.pop(id, {})
            if change:
                decisions[id] = old | change
            saved = {**_HEADER, "decisions": decisions}
            text = json.dumps(saved, ensure_ascii=False, indent=1)
            write_atomic(self.path, f"{text}\n".encode())
        self.decisions = decisions

    def __repr__(self) -> str:
        return f"<Review: {tally(self.decisions)}>"


def apply_decisions(decisions: dict[str, dict[str, str]], data: Any) -> Corpus:
    corpus = as_corpus(data)
    usable = set((data.clean if isinstance(data, Report) else corpus)["id"])
    texts, kept = corpus["text"], np.zeros(len(corpus), bool)
    for row, id in enumerate(corpus["id"]):
        decision = decisions.get(id, {})
        texts[row] = decision.get("text", texts[row])
        kept[row] = decision.get("verdict") != "reject" if decision else id in usable
    return corpus.with_columns(text=texts)[kept]


def tally(decisions: dict[str, dict[str, str]]) -> str:
    verdicts = [decision.get("verdict") for decision in decisions.values()]
    corrected = sum("text" in decision for decision in decisions.values())
    kept, rejected = verdicts.count("keep"), verdicts.count("reject")
    return f"{kept:,} kept, {rejected:,} rejected, {corrected:,} corrected"


def as_corpus(data: Any) -> Corpus:
    """Return the rows behind a corpus, a report or a store."""
    if isinstance(data, Corpus | Report):
        return data.corpus if isinstance(data, Report) else data
    if not hasattr(data, "recipe"):
        raise TypeError(f"Give a corpus, a store or an audit's report, not {type(data).__name__}.")
    first = data[0] if len(data) else {}
    names = [name for name in first if np.isscalar(first[name])]
    columns = {name: data[name] for name in names if name not in ("speaker_id", "language_id")}
    return Corpus({"text": [""] * len(data)} | columns)
