"""How much noise and reverberation a clip has, judged without a clean copy.

Both show in the gaps of speech. Within a second or two, every band of a clean voice falls silent
at least once, and it falls fast. docs/audit.md has the accuracy.
"""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.lib.stride_tricks import sliding_window_view

from ttskit.audio import levels

RATE = 16_000
_WINDOW, _HOP = 512, 160  # a frame every 10 ms
_BLOCK = 3000  # frames at a time, so that a long clip needs little memory
# Where each band starts, in Hz. Fingerprints need the narrow bands in the middle.
EDGES = np.r_[0, 62.5, 250:2000:62.5, 2000:3500:250, 4000]
_WIDE_BANDS = np.searchsorted(EDGES, [0, 250, 500, 1000, 2000, 4000])
_OCTAVES = slice(1, 5)  # of the wide bands: 250 Hz to 4 kHz


def band_power(wave: np.ndarray) -> np.ndarray:
    """Return a 16 kHz wave's power in each 10 ms frame and each band, `(frames, len(EDGES))`."""
    wave = np.trim_zeros(wave)  # an editor's padding would pass for a quiet room
    samples = torch.from_numpy(np.pad(wave, (0, max(_WINDOW - len(wave), 0))))
    first_bins, blocks = (EDGES * _WINDOW / RATE).astype(int), []
    for frames in samples.unfold(0, _WINDOW, _HOP).split(_BLOCK):
        # A DC offset, even one that drifts, is no noise. Rumble is too quick for this mean.
        offsets = F.avg_pool1d(frames.mean(dim=1)[None], 13, 1, 6, count_include_pad=False).T
        spectra = torch.fft.rfft((frames - offsets) * torch.hann_window(_WINDOW)).numpy()
        blocks.append(np.add.reduceat(spectra.real**2 + spectra.imag**2, first_bins, axis=1))
    return np.concatenate(blocks) + 1e-12


def estimate_snr(power: np.ndarray) -> float:
    """Return the speech's power over the noise's in the noisiest stretch, in dB from -10 up."""
    total = power.sum(axis=1)
    first, last = levels.speech_frames(total)[[0, -1]]  # silent ends must not dilute the speech
    wide = _smooth(np.add.reduceat(power, _WIDE_BANDS, axis=1), 3)
    steady = _floors(wide, 200).sum(axis=1).max()
    # A voice can fill one octave for a whole second, but seldom all four, as music does. The longer
    # the stretch, the further its floor is below the music's mean, and the more it is scaled up.
    passing = max(
        scale * np.exp(np.log(_floors(wide[:, _OCTAVES], frames)).mean(axis=1)).max()
        for frames, scale in ((100, 4), (130, 20))
    )
    # No voice is below 62 Hz, so a short stretch tells. It counts less, as it is hard to hear.
    rumble = _floors(_smooth(power[:, :1], 10), 60).max() / 3
    noise = max(steady, passing, rumble)
    return float(10 * np.log10(max((total[first : last + 1].mean() - steady) / noise, 0.1)))


def estimate_reverb(power: np.ndarray) -> float:
    """Return the seconds that a fall of 60 dB would take, at the rate of the fastest falls.

    It is NaN if too little of the clip stands clear of the noise.
    """
    octaves = np.add.reduceat(power, _WIDE_BANDS, axis=1)[:, _OCTAVES]
    decibels = 10 * np.log10(_smooth(octaves, 3))
    before, after = decibels[:-10], decibels[10:]  # 0.1 s apart
    clear = (before > decibels.max(axis=0) - 25) & (before > decibels.min(axis=0) + 15)
    if clear.sum() < 100:
        return np.nan
    return 60 * 0.1 / max(float(np.percentile((before - after)[clear], 97)), 1)


def _stretches(power: np.ndarray, frames: int) -> np.ndarray:
    """Return a view `(stretches, bands, frames)`. A shorter clip is one stretch."""
    by_band = np.asfortranarray(power)  # which is several times quicker to go through
    return sliding_window_view(by_band, min(frames, len(power)), axis=0)


def _smooth(power: np.ndarray, frames: int) -> np.ndarray:
    return _stretches(power, frames).mean(axis=2)


def _floors(power: np.ndarray, frames: int) -> np.ndarray:
    """Return each band's lowest power in each stretch of `frames`, as `(stretches, bands)`."""
    return _stretches(power, frames)[::4].min(axis=2)
