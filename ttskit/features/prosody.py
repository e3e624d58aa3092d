"""Pitch and energy on a mel's frames, and their averages over each token."""

import numpy as np

from ttskit.errors import require
from ttskit.features.mel import MelConfig, check_wave, magnitudes, padding, split_frames

VERSION = 1  # raise it when the same audio gives other values, so that stores are redone
_LOWEST, _HIGHEST = 60, 800  # Hz: from a deep voice to a child's


def pitch(wave: np.ndarray, mel: MelConfig) -> np.ndarray:
    """Return the pitch in Hz of a wave at the mel's rate: float32 (frames,), 0 where unvoiced."""
    praat = require("parselmouth", "Pitch tracking", "praat-parselmouth")
    wave, rate, hop = check_wave(wave), mel.sample_rate, mel.hop_length
    frames = len(split_frames(wave, mel))
    # Praat centres its frames on the sound. With half its window (three of the longest periods)
    # and a quarter hop beyond our outer frames' centres, its frames are exactly ours.
    margin = round(1.5 * rate / _LOWEST + hop / 4)
    first = mel.n_fft // 2 - padding(mel)
    padded = np.pad(wave, (margin, margin + hop))[first:][: (frames - 1) * hop + 2 * margin]
    track = praat.Sound(padded.astype(float), rate).to_pitch_ac(
        time_step=hop / rate, pitch_floor=_LOWEST, pitch_ceiling=_HIGHEST
    )
    return track.selected_array["frequency"].astype(np.float32)


def energy(wave: np.ndarray, mel: MelConfig) -> np.ndarray:
    """Return the L2 norm of each frame's spectrum, as in FastSpeech 2: float32 (frames,)."""
    blocks = magnitudes(split_frames(check_wave(wave), mel), mel)
    return np.concatenate([np.linalg.norm(block, axis=1) for block in blocks])


def token_means(
    values: np.ndarray, durations: np.ndarray, *, skip_zeros: bool = False
) -> np.ndarray:
    """Return the mean of (frames,) values over each token: float32 (tokens,), 0 if it has none.

    >>> token_means(np.array([100, 0, 120, 90]), np.array([3, 0, 1]), skip_zeros=True)
    array([110.,   0.,  90.], dtype=float32)
    """
    tokens = len(durations)
    owners = np.repeat(np.arange(tokens), durations)
    counts = np.bincount(owners, values != 0, tokens) if skip_zeros else durations
    return (np.bincount(owners, values, tokens) / np.maximum(counts, 1)).astype(np.float32)
