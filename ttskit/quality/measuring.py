"""The audit's measures of each clip: levels, noise, voice, and how well its text fits."""

import hashlib
from functools import lru_cache, partial

import numpy as np

from ttskit.audio import AudioError, Clip, levels, speech
from ttskit.corpus import Corpus
from ttskit.errors import DataError
from ttskit.features.durations import fit_aligner, hmm
from ttskit.features.extractors import Extractor
from ttskit.features.measuring import measure_clips
from ttskit.features.mel import MelConfig, min_samples
from ttskit.features.recognition import Asr, name_of, recognizer
from ttskit.features.speakers import compare_voices, voice_extractors
from ttskit.quality import acoustics, fingerprints
from ttskit.text import Tokenizer
from ttskit.text.spelling import letters, mismatch

Fault = tuple[int, str, str, str]  # the row, kind, severity and message

_VERSION = 2  # raise it when a measure changes, so that cached values are not reused
_SILENT_DB = -60  # no frame of a silent clip is louder
# Each measure, and its value for a clip that cannot be used.
_NUMBERS = """seconds rate channels streamed level lead tail clipped bandwidth snr reverb speech
voice_change voice_distance mismatch misfit"""
UNMEASURED = dict.fromkeys(_NUMBERS.split(), np.nan) | {"repeats": "", "heard": ""}
_hann = lru_cache(np.hanning)


def measure_corpus(
    corpus: Corpus, mel: MelConfig, asr: Asr | None, aligned: Tokenizer | None, workers: int | None
) -> tuple[dict[str, np.ndarray], list[Fault]]:
    """Return each measure's column, and a fault for each row that could not be measured.

    If `aligned` is given, the clips are aligned with that tokenizer's symbols.
    """
    window = max(mel.n_fft, min_samples(mel) + 1) / mel.sample_rate
    sound = Extractor(partial(_measure, window), version=_VERSION, settings=window, needs=("clip",))
    extractors, inputs = {"sound": sound, **voice_extractors(), **_HEARING}, {}
    if aligned:
        inputs["symbols"] = list(map(partial(_split, aligned), corpus["text"], corpus["language"]))
        extractors |= _ALIGNING
    if asr is not None:  # last, so that a row which it refuses still gets its other measures
        extractors["heard"] = recognizer(asr)
    found = measure_clips(
        corpus, extractors, inputs, errors="keep", workers=workers or None, label="Auditing"
    )

    records, faults = [], []
    for row, (text, language) in enumerate(zip(corpus["text"], corpus["language"])):
        record = dict(UNMEASURED)
        for name, values in found.items():
            if isinstance(value := values[row], DataError):
                if value is not _NO_SYMBOLS:
                    faults.append((row, *_classify(name, value), str(value)))
                break
            record |= value if isinstance(value, dict) else {name: value}
            if name == "heard":
                record["mismatch"] = mismatch(text, value, language)
        records.append(record)
    columns = {
        name: np.array([record[name] for record in records], object if blank == "" else float)
        for name, blank in UNMEASURED.items()
    }
    columns["repeats"] = _find_repeats(corpus["id"], records)
    voices = compare_voices(found["voice"], corpus["speaker"])
    columns["voice_change"], columns["voice_distance"] = voices
    if asr is None and "mismatch" in corpus.columns:  # as `segment` or `transcribe` heard it
        given = corpus["mismatch"].tolist()
        columns["mismatch"][:] = [each if isinstance(each, float) else np.nan for each in given]
    if asr is not None and "transcribed_by" in corpus.columns:  # its own text proves nothing
        own = corpus["transcribed_by"] == name_of(asr)
        columns["mismatch"][own & (columns["mismatch"] == 0)] = np.nan
    return columns, sorted(faults, key=lambda fault: fault[1])


def _find_repeats(ids: np.ndarray, records: list[dict]) -> np.ndarray:
    """Return for each row the id of the first row with the same recording, or "" for that row."""
    nothing = np.empty(0, np.uint32)
    copies = fingerprints.find_copies([record.get("fingerprint", nothing) for record in records])
    repeats, seen = np.full(len(ids), "", object), dict[object, int]()
    for row, record in enumerate(records):
        # Equal samples are a repeat even if the clip is too short or steady for a fingerprint.
        earlier = copies.get(row, seen.setdefault(record.get("digest", row), row))
        if earlier != row:
            repeats[row] = repeats[earlier] or ids[earlier]
    return repeats


def _classify(measure: str, error: DataError) -> tuple[str, str]:
    """Return the kind and severity of the finding for a measure that failed."""
    if isinstance(error, AudioError):
        return error.kind if " " in error.kind else f"{error.kind} audio", "error"
    return ("not transcribed", "warning") if measure == "heard" else ("unalignable", "error")


def _split(tokenizer: Tokenizer, text: str, language: str) -> list[str] | DataError:
    try:
        return tokenizer.split(text, language) if letters(text) else _NO_SYMBOLS
    except DataError:
        return _NO_SYMBOLS


def _find_misfits(learnt: str, examples: list[hmm.Example]) -> list[float]:
    return [each.misfit for each in hmm.Aligner.from_bytes(learnt.encode()).align_all(examples)]


def _measure_room(power: np.ndarray, spoken: np.ndarray) -> dict[str, float]:
    return {
        "snr": acoustics.estimate_snr(power),
        "reverb": acoustics.estimate_reverb(power),
        "speech": spoken.sum() * speech.STEP if speech.is_enough(spoken) else 0,
    }


_HEARING = {
    "bands": Extractor(
        acoustics.band_power, version=_VERSION, sample_rate=acoustics.RATE, keep=False
    ),
    "room": Extractor(_measure_room, version=_VERSION, needs=("bands", "spoken")),
    "fingerprint": Extractor(fingerprints.fingerprint, version=_VERSION, needs=("bands",)),
}
_NO_SYMBOLS = DataError("The text has no symbols.")  # which the checks of the text report
_ALIGNING = {
    "example": Extractor(hmm.make_example, needs=("symbols", "audio", "rate"), keep=False),
    "misfit": Extractor(
        _find_misfits, version=hmm.VERSION, needs=("example",), batch_size=64, fit=fit_aligner
    ),
}


def _measure(window: float, clip: Clip) -> dict[str, float | str]:
    """Return a clip's measures, or raise AudioError. It must last at least `window` seconds."""
    wave, rate, name = clip.mono(), clip.rate, clip.source
    seconds = len(wave) / rate
    if seconds < window:
        cause = f"lasts {seconds:.3f} s, too short for one analysis window of {window:.3f} s"
        raise AudioError(f"{name} {cause}. Remove it.", "too short")
    top, bottom = clip.samples.max(), clip.samples.min()
    if (peak := max(top, -bottom)) > 8:
        cause = f"peaks at {peak:.6g}, where full scale is 1"
        raise AudioError(f"{name} {cause}. Scale its samples down.", "wrong scale")
    power, hop = levels.frame_power(wave, rate)
    if power.max(initial=0) < 10 ** (_SILENT_DB / 10):
        raise AudioError(f"{name} is silent, below {_SILENT_DB} dB. Record it again.", "silent")

    # The bandwidth is judged on frames of 20 ms, each made of two of `power`'s.
    loud, pairs = levels.speech_frames(power), len(power) // 2
    frames = wave[: 2 * pairs * hop].reshape(pairs, -1)
    sample = np.minimum(loud[:: len(loud) // 32 + 1] // 2, pairs - 1)
    return {
        "seconds": seconds,
        "rate": rate,
        "channels": clip.samples.shape[1],
        "streamed": float(clip.streamed and clip.format != "MP3"),  # as MP3s often are
        "level": levels.speech_level(power),
        "lead": loud[0] * hop / rate,
        "tail": (len(power) - 1 - loud[-1]) * hop / rate,
        "clipped": sum(_count_flat(channel, top, bottom) for channel in clip.samples.T),
        "bandwidth": _find_bandwidth(frames[sample], rate),
        # The frames' powers tell two recordings apart as well as their samples do.
        "digest": f"{len(wave)}:{hashlib.sha256(power.tobytes()).hexdigest()[:24]}",
    }


def _count_flat(wave: np.ndarray, top: float, bottom: float) -> int:
    """Count the samples inside flat peaks: at full scale, or lower if turned down since."""
    above = np.flatnonzero(wave >= min(top, 0.99)) if top > 0 else np.empty(0)
    below = np.flatnonzero(wave <= max(bottom, -0.99)) if bottom < 0 else np.empty(0)
    return sum(int((at[2:] - at[:-2] == 2).sum()) for at in (above, below) if len(at) > 2)


def _find_bandwidth(frames: np.ndarray, rate: int) -> float:
    """Return the frequency in Hz at which the spectrum drops and stays down, or half the rate."""
    size = frames.shape[1]
    spectra = np.fft.rfft(frames * _hann(size))
    power = (spectra.real**2 + spectra.imag**2).mean(axis=0)
    ceiling = 10 * np.log10(np.maximum.accumulate(power[::-1])[::-1] + 1e-20)  # loudest above
    first, width = 50, 20  # in bins of 50 Hz: from 2.5 kHz up, a fall within 1 kHz
    falls = ceiling[first:-width] - ceiling[first + width :]
    if len(falls) and falls.max() > 25:
        edge = first + falls.argmax()
        if ceiling[edge + width] < ceiling[0] - 60:
            return np.argmax(ceiling < ceiling[edge] - 20) * rate / size
    return rate / 2
