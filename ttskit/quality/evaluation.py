"""Scores for generated speech, clip by clip and whole, with confidence intervals."""

import hashlib
import io
import re
import tempfile
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ttskit.corpus import Corpus
from ttskit.corpus.table import place, where
from ttskit.errors import DataError, located
from ttskit.features.measuring import measure_clips
from ttskit.features.mel import check_wave
from ttskit.features.recognition import Asr, recognizer
from ttskit.features.speakers import Embed, embed_extractor, unit_vector
from ttskit.quality.cepstra import CEPSTRA, warped_distance
from ttskit.summaries import counted, summary_html
from ttskit.text.spelling import letters, split_words

# Each score's title, its format, and the measure that weighs its clips.
_SCORES = {
    "wer": ("word errors", "{:.1%}", "words"),
    "cer": ("character errors", "{:.1%}", "characters"),
    "mcd": ("cepstral distance", "{:.2f} dB", None),
    "similarity": ("speaker similarity", "{:.3f}", None),
}


class Score(NamedTuple):
    """A figure for a whole corpus, and the ends of its 95% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """What `evaluate` measured. `a - b` is the difference on the same sentences, clip by clip."""

    corpus: Corpus
    measures: dict[str, np.ndarray]  # for each row of `corpus`: wer, cer, heard, mcd...
    missing: tuple[str, ...] = ()  # ids without a generated clip, which the scores leave out
    is_difference: bool = False

    @cached_property
    def scores(self) -> dict[str, Score]:
        """The `value`, `low` and `high` of "wer", "cer", "mcd" and "similarity", if measured."""
        return {name: self._score(name) for name in _SCORES if name in self.measures}

    def _score(self, name: str) -> Score:
        unit = _SCORES[name][2]
        weights = self.measures[unit] if unit else np.ones(len(self.corpus))
        value, low, high = _estimate_mean(self.measures[name], weights)
        if unit and not self.is_difference:
            # Rare errors show too little spread, so the top is at least a Poisson count's.
            least_top = (np.sqrt(value * weights.sum() + 1) + 0.98) ** 2 / weights.sum()
            low, high = np.maximum([low, high], [0, least_top]).tolist()
        return Score(value, low, high)

    def __sub__(self, other: "Evaluation") -> "Evaluation":
        if not isinstance(other, Evaluation):
            return NotImplemented
        rows = pair_rows(self.corpus, other.corpus)
        shared = [name for name in _SCORES if name in self.measures and name in other.measures]
        if not shared:
            raise ValueError("The two have no measure in common. Give `evaluate` the same options.")
        measures = {name: self.measures[name] - other.measures[name][rows] for name in shared}
        weights = filter(None, (_SCORES[name][2] for name in shared))
        measures |= {name: self.measures[name] for name in weights}
        missing = tuple(sorted({*self.missing, *other.missing}))
        return Evaluation(self.corpus, measures, missing, is_difference=True)

    def _table(self) -> list[dict[str, str]]:
        table = []
        for name, score in self.scores.items():
            value, low, high = map(_SCORES[name][1].format, score)
            interval = f"{low} to {high}" if len(self.corpus) > 1 else "none from one clip"
            table.append({"measure": _SCORES[name][0], "value": value, "95% interval": interval})
        return table

    def _count(self) -> str:
        missing = f" ({len(self.missing):,} more missing, and not scored)" * bool(self.missing)
        return counted(len(self.corpus), "clip") + missing

    def __repr__(self) -> str:
        lines = ("  {:<20}{:>9}  ({})".format(*row.values()) for row in self._table())
        return "\n".join([f"Evaluation of {self._count()}, with 95% intervals", *lines])

    def _repr_html_(self) -> str:
        return summary_html("Evaluation", [self._count()], self._table())


def _estimate_mean(values: np.ndarray, weights: np.ndarray) -> Score:
    """Return a weighted mean, with Student's t interval on its jackknife standard error."""
    totals, degrees = values * weights, len(values) - 1
    mean, margin = float(totals.sum() / weights.sum()), np.nan
    if degrees:
        without_each = (totals.sum() - totals) / (weights.sum() - weights)
        margin = float(_t_quantile(degrees) * np.sqrt(degrees) * without_each.std())
    return Score(mean, mean - margin, mean + margin)


@cache
def _t_quantile(degrees: int) -> float:
    """Return the 97.5th percentile of Student's t distribution."""
    # Written as sqrt(degrees) * tan(angle), its density is a power of the angle's cosine.
    angles = np.linspace(0, np.pi / 2, 20_001)
    areas = np.cumsum(np.cos((angles[:-1] + angles[1:]) / 2) ** (degrees - 1))
    return np.sqrt(degrees) * np.tan(np.interp(0.95 * areas[-1], areas, angles[1:]))


def evaluate(
    generated: Corpus,
    *,
    reference: Corpus | None = None,
    asr: Asr | None = None,
    embed: Embed = None,
) -> Evaluation:
    """Score generated speech, for the whole corpus (`scores`) and for each clip (`measures`).

    Each option adds scores. `asr`, a speech recogniser as in `transcribe`, adds the word and
    character error rates `wer` and `cer`, and each clip's transcript `heard`. `reference`, a corpus
    with a recording for each id, adds `mcd`: the mel-cepstral distance in dB, after time warping.
    `embed` adds `similarity`, the cosine between the speaker vectors of clip and reference. It is a
    function from a float32 wave `(S,)` at 16 kHz to a vector, or a `Feature` for another rate.

    >>> from ttskit import demo_corpus
    >>> gate = demo_corpus()[1:2]  # "Please shut the garden gate."
    >>> result = evaluate(gate, reference=gate, asr=lambda _: "please shut a garden gate")
    >>> result.scores["wer"].value, result.measures["mcd"]
    (0.2, array([0.]))
    """
    check_corpus("generated", generated)
    if reference is None and (asr is None or embed is not None):
        raise ValueError("Pass asr=, reference= or both. embed= needs reference= too.")
    written = [] if asr is None else _split_texts(generated)
    extractors = {} if asr is None else {"heard": recognizer(asr)}
    expected = [x.id or place(x.file, x.line) for x in generated.skipped if x.start is None]
    if reference is not None:
        check_corpus("reference", reference)
        expected += list(reference["id"])
        reference = reference[_find_rows(generated, reference, "the reference")]
        on_both = {"cepstra": CEPSTRA}
        if embed is not None:
            on_both["embed"] = embed_extractor(embed)
        theirs = measure_clips(reference, on_both, label="Measuring the reference")
        extractors |= on_both
    # A clip that cannot be read raises, since leaving it out would flatter the score.
    ours = measure_clips(generated, extractors, label="Evaluating")

    measures = {} if asr is None else _count_errors(generated, written, ours["heard"])
    if reference is not None:
        measures["mcd"] = np.array(list(map(warped_distance, ours["cepstra"], theirs["cepstra"])))
        if embed is not None:
            a, b = map(_unit_vectors, (generated, reference), (ours["embed"], theirs["embed"]))
            measures["similarity"] = (a * b).sum(axis=1)
    return Evaluation(generated, measures, tuple(sorted(set(expected) - set(generated["id"]))))


def _unit_vectors(corpus: Corpus, values: list[np.ndarray]) -> np.ndarray:
    """Return the clips' speaker vectors, scaled to length 1, as `(clips, size)`."""
    vectors = []
    for row, value in enumerate(values):
        with located(where(corpus, row)):
            vectors.append(unit_vector(value))
    return np.stack(vectors)


def _split_texts(corpus: Corpus) -> list[list[str]]:
    written = list(map(split_words, corpus["text"], corpus["language"]))
    for row in (row for row, words in enumerate(written) if not words):
        raise DataError(f"{where(corpus, row)}: the text has no word. Give what it should say.")
    return written


def _count_errors(
    corpus: Corpus, written: list[list[str]], heard: list[str]
) -> dict[str, np.ndarray]:
    from rapidfuzz.distance.Levenshtein import distance

    pairs = list(zip(written, map(split_words, heard, corpus["language"])))
    joined = [("".join(a), "".join(b)) for a, b in pairs]
    digits = [{bool(re.search(r"\d", text)) for text in texts} for texts in joined]
    if ids := [id for id, found in zip(corpus["id"], digits) if len(found) > 1]:
        warnings.warn(
            f"Clips with digits in only one of the text and what was heard: {len(ids)}, first "
            f"{ids[0]!r}. Numbers cannot be spelt out in this language, so they count as errors. "
            "Write them alike, or leave those sentences out.",
            stacklevel=3,
        )
    measures = {"heard": np.array(heard, object)}
    for rate, unit, sides in ("wer", "words", pairs), ("cer", "characters", joined):
        measures[unit] = np.array([len(text) for text, _ in sides])
        measures[rate] = np.array([distance(*both) for both in sides]) / measures[unit]
    return measures


def check_corpus(name: str, corpus: Any) -> None:
    if not isinstance(corpus, Corpus):
        raise TypeError(
            f"{name} must be a Corpus, not {type(corpus).__name__}. Use tk.read_corpus(path) for "
            "files, and tk.with_audio(sentences, waves, sample_rate) for waves in memory."
        )
    if not len(corpus):
        raise DataError(f"{name} is empty. Check the selection or the split that made it.")


def _find_rows(corpus: Corpus, other: Corpus, name: str) -> np.ndarray:
    """Return the row of `other` for each of the corpus's ids, and check that the texts agree."""
    if absent := sorted(set(corpus["id"]) - set(other["id"])):
        raise DataError(
            f"Clips are paired by id, but {name} lacks {len(absent):,} of {len(corpus):,}, such as "
            f"{absent[0]!r}. Its ids look like {other[0]['id']!r}. Add the missing clips."
        )
    rows = other.index(corpus["id"])
    for row, theirs in zip(corpus, other["text"][rows]):
        ours, split = row["text"], partial(split_words, language=row["language"])
        # Either text may be unknown, and "21" is the same as "twenty-one".
        if ours and theirs and letters(ours) != letters(theirs) and split(ours) != split(theirs):
            raise DataError(
                f"Id {row['id']!r} says {ours!r}, but in {name} it says {theirs!r}. "
                "Compare the same sentences, under the same ids."
            )
    return rows


def pair_rows(a: Corpus, b: Corpus) -> np.ndarray:
    """Return the row of `b` for each row of `a`. Both must have the same ids and texts."""
    _find_rows(b, a, "the first corpus")
    return _find_rows(a, b, "the second corpus")


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="ttskit-")  # removed when Python ends


def with_audio(corpus: Corpus, waves: Iterable[Any], sample_rate: int) -> Corpus:
    """Return a corpus's rows with waves from memory as their audio, to evaluate or compare.

    `waves` gives one mono float array or tensor `(S,)` a row, at `sample_rate` Hz. They go to
    temporary files that last until Python ends: `export` the result to keep them.

    >>> sentences = Corpus({"text": ["One.", "Two."]})
    >>> with_audio(sentences, [np.zeros(8000), np.zeros(4000)], 8000)["seconds"]
    array([1. , 0.5])
    """
    import soundfile

    check_corpus("corpus", corpus)
    paths: list[Path] = []
    for row, wave in enumerate(waves):
        with located(where(corpus, row) if row < len(corpus) else f"wave {row}"):
            if not len(wave := check_wave(wave)):
                raise DataError("The wave is empty. Pass a moment of silence, so that it counts.")
        soundfile.write(file := io.BytesIO(), wave, sample_rate, "FLOAT", format="WAV")
        # Blank the time of day in the PEAK chunk, since the cache goes by a file's bytes.
        data = re.sub(rb"(?s)(?<=PEAK.{8}).{4}", bytes(4), file.getvalue(), count=1)
        # Named by its content, so that a later call changes no corpus made before it.
        paths.append(Path(_scratch().name, f"{hashlib.sha256(data).hexdigest()[:16]}.wav"))
        paths[-1].write_bytes(data)
    if len(paths) != len(corpus):
        raise DataError(f"Give one wave a row: there are {len(paths)} for {len(corpus)} rows.")
    return corpus.with_columns(audio=paths, start=None, end=None)
