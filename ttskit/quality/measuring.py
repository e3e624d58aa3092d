"""What one decoding of a clip tells: its levels, noise and bandwidth, and what is said in it."""

import hashlib
from typing import Any

import numpy as np

from ttskit import audio
from ttskit.audio import AudioError
from ttskit.features.mel import MelConfig, min_samples

# Each measure, and its value for a clip that cannot be used.
NUMBERS = "seconds rate channels streamed level snr lead tail clipped bandwidth mismatch misfit"
UNMEASURED = dict.fromkeys(NUMBERS.split(), np.nan) | {"digest": "", "heard": ""}
_SILENT_DB = -60  # no frame of a silent clip is louder
_SPEECH_DB = 30  # speech lies within this of the clip's loudest frame


def measure(clip: audio.Clip, mel: MelConfig) -> dict[str, Any]:
    """Return a row's measures, or raise AudioError if its audio is of no use."""
    wave, rate, name = clip.mono(), clip.rate, clip.source
    seconds = len(wave) / rate
    window = max(mel.n_fft, min_samples(mel) + 1) / mel.sample_rate
    if seconds < window:
        cause = f"lasts {seconds:.3f} s, too short for one analysis window of {window:.3f} s"
        raise AudioError(f"{name} {cause}. Remove it.", "too short")
    top, bottom = clip.samples.max(), clip.samples.min()
    if (peak := max(top, -bottom)) > 8:
        cause = f"peaks at {peak:.6g}, where full scale is 1"
        raise AudioError(f"{name} {cause}. Scale its samples down.", "wrong scale")

    size = min(max(rate // 50, 2), len(wave))  # frames of 20 ms
    frames = wave[: len(wave) // size * size].reshape(-1, size)
    power = np.einsum("ij,ij->i", frames, frames) / size - frames.mean(axis=1) ** 2
    if power.max() < 10 ** (_SILENT_DB / 10):
        raise AudioError(f"{name} is silent, below {_SILENT_DB} dB. Record it again.", "silent")
    speech = np.flatnonzero(power > power.max() / 10 ** (_SPEECH_DB / 10))
    return {
        "seconds": seconds,
        "rate": rate,
        "channels": clip.samples.shape[1],
        "streamed": float(clip.streamed and clip.format != "MP3"),  # as MP3s often are
        "level": 10 * np.log10(power[speech].mean()),
        "snr": _estimate_snr(power),
        "lead": speech[0] * size / rate,
        "tail": (len(frames) - 1 - speech[-1]) * size / rate,
        "clipped": sum(_count_flat(channel, top, bottom) for channel in clip.samples.T),
        "bandwidth": _find_bandwidth(frames[speech[:: len(speech) // 32 + 1]], rate),
        # Every seventh sample tells two recordings apart as well as all of them do.
        "digest": f"{len(wave)}:{hashlib.sha256(wave[::7].tobytes()).hexdigest()[:24]}",
    }


def _estimate_snr(power: np.ndarray) -> float:
    """Return the speech's power over the noise's in dB, from -10 up, given each frame's power."""
    power = power[power > power.max() * 1e-9]  # digital silence is padding, and hides the noise
    # Noise alone fills the pauses and the closures of stops: the frames near the quietest.
    quiet = power <= 2 * np.partition(power, len(power) // 20)[len(power) // 20]
    if quiet.all():
        return -10.0
    first, last = np.flatnonzero(~quiet)[[0, -1]]  # long silent ends must not dilute the speech
    return 10 * np.log10(max(power[first : last + 1].mean() / power[quiet].mean() - 1, 0.1))


def _count_flat(wave: np.ndarray, top: float, bottom: float) -> int:
    """Count the samples inside flat peaks: at full scale, or lower if turned down since."""
    above = np.flatnonzero(wave >= min(top, 0.99)) if top > 0 else np.empty(0)
    below = np.flatnonzero(wave <= max(bottom, -0.99)) if bottom < 0 else np.empty(0)
    return sum(int((at[2:] - at[:-2] == 2).sum()) for at in (above, below))


def _find_bandwidth(frames: np.ndarray, rate: int) -> float:
    """Return where in Hz the spectrum falls off a cliff for good, else half the rate."""
    size = frames.shape[1]
    power = (np.abs(np.fft.rfft(frames * np.hanning(size))) ** 2).mean(axis=0)
    ceiling = 10 * np.log10(np.maximum.accumulate(power[::-1])[::-1] + 1e-20)  # loudest above
    first, width = 50, 20  # in bins of 50 Hz: from 2.5 kHz up, a fall within 1 kHz
    falls = ceiling[first:-width] - ceiling[first + width :]
    if len(falls) and falls.max() > 25:
        edge = first + falls.argmax()
        if ceiling[edge + width] < ceiling[0] - 60:
            return np.argmax(ceiling < ceiling[edge] - 20) * rate / size
    return rate / 2
