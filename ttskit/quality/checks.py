"""The audit's checks. To add one, write a function under `@check` and a row in docs/audit.md."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from ttskit.corpus import Corpus
from ttskit.errors import DataError
from ttskit.features.mel import MelConfig
from ttskit.summaries import shorten
from ttskit.text import Tokenizer
from ttskit.text.spelling import letters

_LONG_SECONDS = 30  # no sentence is longer, and few trainers take more
_NOISY_DB, _REVERB_SECONDS = 20, 0.45
_ABRUPT_SECONDS = 0.05  # of silence after the speech
_CUT_SHORT = "The audio stops in mid-speech, so it may be cut short: copy or cut it again"
# The warnings that keep a row out of `clean`, each with what else may explain it in many rows.
JUDGEMENTS = {
    "wrong transcript": "the recogniser or aligner may not suit this language",
    "no speech": "they may be singing or whispering",
    "two speakers": "one voice may vary a lot, as an actor's does",
    "repeated audio": "the copies may be meant",
}
_NUMBER = re.compile(r"\d(?<![A-Za-z\d]\d)\d*")  # not a stress or tone mark, as in AH0 and ma3


@dataclass(frozen=True)
class Facts:
    """What a check may look at. An unusable clip's measures are NaN, so it passes every check."""

    corpus: Corpus
    measures: dict[str, np.ndarray]
    letters: list[str]  # each transcript without case, spaces and punctuation
    mel: MelConfig | None
    tokenizer: Tokenizer


Faults = Iterator[tuple[int, float, str]]  # the row, how bad it is, and the cause with its fix
Check = Callable[[Facts], Faults]
CHECKS: dict[str, tuple[str, Check]] = {}
# What the user must edit to fix each kind: the row's "text", the "path" of its audio, its declared
# "seconds", the "audio" itself, or the "row". `check` adds to these, which decoding finds.
EDITS = {"missing audio": "path", "unalignable": "text"} | dict.fromkeys(
    [f"{how} audio" for how in ("unreadable", "empty", "undecodable", "truncated", "non-finite")]
    + ["silent audio", "wrong scale", "channels cancel", "too long"],
    "audio",
)


def check(kind: str, severity: str = "warning", edit: str = "row") -> Callable[[Check], Check]:
    """Register a function as the check for one kind of finding."""
    EDITS[kind] = edit
    return lambda function: CHECKS.setdefault(kind, (severity, function))[1]


def _above(values: np.ndarray, limit: float) -> Iterator[tuple[int, float]]:
    return ((row, values[row]) for row in np.flatnonzero(values > limit).tolist())


def _repeats(keys: Iterable[Hashable]) -> Iterator[tuple[int, int]]:
    """Yield each row that repeats an earlier key, and that earlier row. Empty keys are skipped."""
    seen: dict[Hashable, int] = {}
    for row, key in enumerate(keys):
        if key and seen.setdefault(key, row) != row:
            yield row, seen[key]


def _usual(corpus: Corpus, values: np.ndarray) -> np.ndarray:
    """Return the median of each row's speaker, or of its language if the speaker has few clips."""
    usual, known = np.full(len(values), np.nan), np.isfinite(values).tolist()
    languages, speakers = corpus["language"], corpus["speaker"]
    for labels, least in ((languages, 3), (zip(languages, speakers), 10)):
        groups: dict[Hashable, list[int]] = {}
        for row, label in enumerate(labels):
            if known[row]:
                groups.setdefault(label, []).append(row)
        for rows in groups.values():
            if len(rows) >= least:
                usual[rows] = np.median(values[rows])
    return usual


def _quartiles(values: np.ndarray) -> np.ndarray:
    """Return the quartiles of the values that are not NaN, or NaN if there are fewer than three."""
    known = values[np.isfinite(values)]
    return np.percentile(known, [25, 50, 75]) if len(known) >= 3 else np.full(3, np.nan)


def _fix_text(facts: Facts, row: int, text_is_longer: bool) -> str:
    """Say how to fix a text that does not fit. A truncated MP3 shows in no other way."""
    if not text_is_longer:
        return "Listen, and correct the text if it is not what is said."
    if facts.measures["tail"][row] < _ABRUPT_SECONDS:
        return f"{_CUT_SHORT}. If it is whole, correct the text."
    return "Listen: the audio may be cut short, or the text may not be what is said."


@check("empty text", "error", edit="text")
def empty_text(facts: Facts) -> Faults:
    for row, text in enumerate(facts.corpus["text"]):
        if not facts.letters[row]:
            yield row, 0, f"The text {text[:40]!r} has no letter or digit. Write the transcript."


@check("unknown symbols", "error", edit="text")
def unknown_symbols(facts: Facts) -> Faults:
    for row, (text, language) in enumerate(zip(facts.corpus["text"], facts.corpus["language"])):
        if facts.letters[row]:
            try:
                facts.tokenizer.check(facts.tokenizer.split(text, language))
            except DataError as error:
                yield row, 0, str(error)


@check("wrong transcript", edit="text")
def wrong_transcript(facts: Facts) -> Faults:
    mismatch, misfit = facts.measures["mismatch"], facts.measures["misfit"]
    for row, share in _above(mismatch, 0.2):
        heard = facts.measures["heard"][row]
        fix = _fix_text(facts, row, len(facts.letters[row]) > 1.2 * len(letters(heard)))
        quoted = f": {heard!r}" if heard else ""
        yield row, share, f"{share:.0%} of the text differs from what was heard{quoted}. {fix}"
    usual = _usual(facts.corpus, misfit)
    low, _, high = _quartiles(misfit / usual)
    for row, factor in _above(misfit / usual, max(1.75, 1 + 2.5 * (high - low))):
        if not mismatch[row] > 0.2:  # one finding is enough, and what was heard says more
            cause = f"The text fits the speech badly: a misfit of {misfit[row]:.1f}"
            fix = _fix_text(facts, row, text_is_longer=True)  # it may be, for all that misfit tells
            # Below 0, so that these follow the recogniser's findings, which are surer.
            yield row, -1 / factor, f"{cause}, where {usual[row]:.1f} is usual. {fix}"


@check("speaking rate", edit="text")
def speaking_rate(facts: Facts) -> Faults:
    seconds = facts.measures["seconds"] - facts.measures["lead"] - facts.measures["tail"]
    counts = np.array([len(text) or np.nan for text in facts.letters])
    rates = counts / seconds
    usual = _usual(facts.corpus, rates)
    ratio = (counts / usual + 0.5) / (seconds + 0.5)  # the half second steadies short clips
    tails = facts.measures["tail"]  # where clips end in silence, one that does not is suspect
    abrupt = (tails < _ABRUPT_SECONDS) & (_usual(facts.corpus, tails) > 0.3)
    for row, factor in _above(np.maximum(ratio * np.where(abrupt, 1.3, 1), 1 / ratio), 1.6):
        cause = f"{rates[row]:.1f} letters per second, where {usual[row]:.1f} is usual"
        yield row, factor, f"{cause}. {_fix_text(facts, row, ratio[row] > 1)}"


@check("split overlap")
def split_overlap(facts: Facts) -> Faults:
    if "split" not in facts.corpus.columns:
        return
    splits, ids = facts.corpus["split"].tolist(), facts.corpus["id"]
    sounds = np.where(facts.measures["repeats"] == "", ids, facts.measures["repeats"])
    shared = {
        row: (first, what)
        for what, keys in (("text", facts.letters), ("audio", sounds))
        for row, first in _repeats(keys)
        if splits[row] != splits[first]
    }
    for row, (first, what) in shared.items():
        cause = f"This row is in {splits[row]!r}, and has the same {what} as {ids[first]!r}"
        yield row, what == "audio", f"{cause} in {splits[first]!r}. Put both in one split."


@check("no speech", edit="audio")
def no_speech(facts: Facts) -> Faults:
    for row in np.flatnonzero(facts.measures["speech"] == 0).tolist():
        yield row, facts.measures["seconds"][row], "It has sound, but no speech. Remove it."


@check("two speakers", edit="audio")
def two_speakers(facts: Facts) -> Faults:
    for row, change in _above(facts.measures["voice_change"], 1):
        yield row, change, "The voice changes within the clip. Cut it there, or remove it."


@check("repeated audio")
def repeated_audio(facts: Facts) -> Faults:
    for row, first in enumerate(facts.measures["repeats"]):
        if first:
            cause = f"The same recording as {first!r}, in whole or in part"
            yield row, 0, f"{cause}. Keep the row whose sound and text are best."


@check("wrong speaker")
def wrong_speaker(facts: Facts) -> Faults:
    speakers = facts.corpus["speaker"]
    for row, distance in _above(facts.measures["voice_distance"], 1):
        others = f"of {shorten(speakers[row])!r}" if speakers[row] else "with no speaker"
        cause = f"The voice or microphone is unlike that of most clips {others}"
        yield row, distance, f"{cause}. Correct the speaker, or use tk.find_speakers."


@check("clipping", edit="audio")
def clipping(facts: Facts) -> Faults:
    for row, count in _above(facts.measures["clipped"], 4):
        yield row, count, f"{count:,.0f} samples lie in flat peaks. Record it with less gain."


# Before `noisy`, since an echo fills the gaps too, and a row is counted under its first reason.
@check("reverberation", edit="audio")
def reverberation(facts: Facts) -> Faults:
    times = np.where(facts.measures["speech"] > 0, facts.measures["reverb"], np.nan)
    for row, seconds in _above(times, _REVERB_SECONDS):
        cause = f"Sounds take {seconds:.1f} s or more to die away, and a voice will learn that echo"
        yield row, seconds, f"{cause}. Record it closer to the microphone, or in a drier room."


@check("noisy", edit="audio")
def noisy(facts: Facts) -> Faults:
    ratios = np.where(facts.measures["speech"] > 0, facts.measures["snr"], np.nan)
    for row, gap in _above(_NOISY_DB - ratios, 0):
        cause = f"At worst, the speech is about {max(ratios[row], 0):.0f} dB above noise or music"
        yield row, gap, f"{cause}, which a voice will learn too. Denoise it, or record it again."


@check("upsampled", edit="audio")
def upsampled(facts: Facts) -> Faults:
    width, rate = facts.measures["bandwidth"], facts.measures["rate"]
    room = np.minimum(rate / 2, 20_000)  # lossy codecs rightly drop what nobody hears
    for row, factor in _above(room / width, 4 / 3):
        cause = f"Nothing above {width[row] / 1000:.1f} kHz at a rate of {rate[row]:,.0f} Hz"
        yield row, factor, f"{cause}: upsampled or compressed hard. Use the original recording."


@check("sample rate", edit="audio")
def sample_rate(facts: Facts) -> Faults:
    rates = facts.measures["rate"]
    for usual, _ in Counter(rates[rates > 0].tolist()).most_common(1):
        for row, gap in _above(abs(rates - usual), 0):
            cause = f"{rates[row]:,.0f} Hz, where most clips have {usual:,.0f} Hz"
            yield row, gap, f"{cause}. ttskit resamples it; for other tools, export one rate."


@check("low rate", edit="audio")
def low_rate(facts: Facts) -> Faults:
    mel = facts.mel or MelConfig()
    rates, top = facts.measures["rate"], mel.fmax or mel.sample_rate / 2
    for row, gap in _above(top - rates / 2, 0):
        cause = f"A rate of {rates[row]:,.0f} Hz cannot fill mel bands up to {top:,.0f} Hz"
        yield row, gap, f"{cause}. Use a better recording, or a mel with a lower fmax."


@check("channels", edit="audio")
def channels(facts: Facts) -> Faults:
    for row, count in _above(facts.measures["channels"], 1):
        yield row, count, f"{count:.0f} channels, which are mixed to one. Export it as mono."


@check("streamed header", edit="audio")
def streamed_header(facts: Facts) -> Faults:
    for row, _ in _above(facts.measures["streamed"], 0):
        yield row, 0, "The header has no length, so truncation would go unseen. Save it again."


@check("declared duration", edit="seconds")
def declared_duration(facts: Facts) -> Faults:
    if "seconds" in facts.corpus.columns:
        declared, real = facts.corpus.to_arrow()["seconds"].to_numpy(), facts.measures["seconds"]
        for row, gap in _above(abs(declared - real), 0.1):
            cause = f"Declared as {declared[row]:.2f} s, but the audio lasts {real[row]:.2f} s"
            yield row, gap, f"{cause}. Correct the manifest, or copy the audio again."


@check("long silence", edit="audio")
def long_silence(facts: Facts) -> Faults:
    lead, tail = facts.measures["lead"], facts.measures["tail"]
    for row, longest in _above(np.maximum(lead, tail), 1):
        cause = f"{lead[row]:.1f} s of silence before the speech and {tail[row]:.1f} s after"
        yield row, longest, f"{cause}. Trim it."


@check("loudness", edit="audio")
def loudness(facts: Facts) -> Faults:
    levels = facts.measures["level"]
    low, usual, high = _quartiles(levels)
    for row, gap in _above(abs(levels - usual), max(10, 3 * (high - low))):
        cause = f"Speech at {levels[row]:.0f} dB, where {usual:.0f} dB is usual"
        yield row, gap, f"{cause}. Export the corpus with one level."


@check("length", edit="audio")
def length(facts: Facts) -> Faults:
    seconds = facts.measures["seconds"]
    low, usual, high = _quartiles(seconds)
    longest = np.fmin(max(high + 3 * (high - low), 3 * usual), _LONG_SECONDS)
    for row, factor in _above(np.fmax(seconds / longest, usual / 10 / seconds), 1):
        norm = f"where {usual:.1f} s is usual"
        if seconds[row] > _LONG_SECONDS:
            norm = "far longer than a sentence"
        cut = "Cut it into sentences with tk.segment or `ttskit cut`"
        fix = cut if seconds[row] > longest else "Check that it is whole"
        yield row, factor, f"Lasts {seconds[row]:.1f} s, {norm}. {fix}."


@check("digits", edit="text")
def digits(facts: Facts) -> Faults:
    # eSpeak reads a number, but cannot inflect it or tell that it is a year.
    if facts.tokenizer.name in ("characters", "bytes", "phonemes"):
        for row, text in enumerate(facts.corpus["text"]):
            if numbers := _NUMBER.findall(text):
                cause = f"The text has the number {numbers[0]}"
                yield row, len(numbers), f"{cause}. Write it as it is said."


@check("repeated text", edit="text")
def repeated_text(facts: Facts) -> Faults:
    ids = facts.corpus["id"]  # many corpora have each speaker read the same sentences
    keys = (text and (text, who) for text, who in zip(facts.letters, facts.corpus["speaker"]))
    for row, first in _repeats(keys):
        yield row, 0, f"The same text and speaker as {ids[first]!r}. Keep one, or correct it."
