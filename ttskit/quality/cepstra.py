"""Mel-cepstral distance after time warping. docs/evaluation.md states these settings."""

import numpy as np

from ttskit.audio import resample
from ttskit.features.extractors import Extractor
from ttskit.features.mel import MelConfig, log_mel

_MEL = MelConfig(
    sample_rate=16_000, n_fft=512, win_length=400, hop_length=160, n_mels=40, fmin=80, fmax=7600,
    center=True, epsilon=0, floor=1e-10, log="db", dynamic_range=80,
)  # fmt: skip
_QUIET = 20  # dB below the clip's mean power, from which a frame is silence and does not count
# Rows 1 to 13 of the DCT-II. Row 0 is the level. The scale makes the distance between two frames
# the root mean square difference of their smoothed spectra, in dB, which is the usual formula's.
_BANDS = (np.arange(_MEL.n_mels) + 0.5) / _MEL.n_mels
_DCT = np.cos(np.pi * np.outer(_BANDS, np.arange(1, 14))) * np.sqrt(2) / _MEL.n_mels


def cepstra(wave: np.ndarray, rate: int) -> np.ndarray:
    """Return float32 `(frames, 13)` for a mono wave `(samples,)`, without its silent frames."""
    wave = resample(wave, rate, _MEL.sample_rate)
    wave = np.pad(wave, (0, max(_MEL.n_fft - len(wave), 0)))  # a failed clip must still count
    mel = log_mel(wave, _MEL.sample_rate, mel=_MEL).astype(float)
    power = (10 ** (mel / 10)).sum(axis=1)
    # Trimming only the ends would keep all the room noise between a click and the speech.
    return (mel[power >= power.mean() * 10 ** (-_QUIET / 10)] @ _DCT).astype(np.float32)


CEPSTRA = Extractor(cepstra, version=1, needs=("audio", "rate"))


def warped_distance(a: np.ndarray, b: np.ndarray) -> float:
    """Return the mean distance between the frames `(T, C)` of two clips along their best path.

    This is symmetric dynamic time warping: a diagonal step counts twice, so all paths weigh the
    same and none gains by being short.

    >>> warped_distance(np.array([[0.0], [3.0]]), np.array([[0.0], [0.0], [2.0]]))
    0.5
    """
    a, b = sorted((a.astype(float), b.astype(float)), key=len)
    best = np.cumsum(np.linalg.norm(b - a[0], axis=1))
    for frame in a[1:]:
        gaps = b - frame
        costs = np.sqrt(np.einsum("ij,ij->i", gaps, gaps))
        entered = best + costs
        entered[1:] = np.minimum(entered[1:], best[:-1] + 2 * costs[1:])
        # Steps along a row add a running sum, so the best place to enter it is a running minimum.
        along = np.cumsum(costs)
        best = along + np.minimum.accumulate(entered - along)
    return float(best[-1]) / (len(a) + len(b) - 1)
