"""From a log-mel spectrogram back to sound, with no trained vocoder."""

import math
from typing import Any

import numpy as np
import torch

from ttskit.errors import DataError
from ttskit.features.mel import (
    MelLike,
    check_wave,
    expand,
    filterbank,
    padding,
    resolve_mel,
    window,
)

_MOMENTUM = 0.9
_TINY = 1e-12


def griffin_lim(
    features: Any, *, mel: MelLike = "hifigan", iterations: int = 32, start: Any = None
) -> np.ndarray:
    """Turn a log-mel spectrogram back into a float32 wave (samples,), at `mel`'s sample rate.

    `features` is an array or a tensor (frames, bands), as `log_mel` gives. The result is
    deterministic, keeps the original level, and is not clipped.

    This is fast Griffin-Lim, except that each round rescales the wave's own spectrum to fit the
    mel bands, rather than imposing one blurred guess. That lets the harmonics sharpen.

    It starts from noise, or from the wave `start` (samples,), which is cut or padded to fit. With
    a buzz at the speaker's pitch and `iterations=0`, this is a source-filter synthesiser.

    >>> from ttskit.features.mel import log_mel
    >>> tone = 0.5 * np.sin(2 * np.pi * 440 * np.arange(22_050) / 22_050)
    >>> wave = griffin_lim(log_mel(tone, 22_050))
    >>> wave.shape, round(float(wave.std() / tone.std()), 1)
    ((22016,), 1.0)
    """
    config = resolve_mel(mel)
    values = torch.as_tensor(features).detach().to("cpu", torch.float32).numpy()
    if values.ndim != 2 or values.shape[1] != config.n_mels or not len(values):
        raise DataError(
            f"The features have shape {values.shape}, not (frames, {config.n_mels}). "
            "Pass one clip with time first, and the mel= that made it."
        )
    with np.errstate(over="ignore"):
        target = torch.from_numpy(expand(values, config))
    if not target.square().isfinite().all():
        raise DataError("The features are NaN or far too large. Pass the mel= that made them.")

    # Pre-emphasis tilts the spectrum; folding the tilt into the filters undoes it.
    angles = 2 * np.pi * np.fft.rfftfreq(config.n_fft)
    tilt = np.abs(1 - config.preemphasis * np.exp(-1j * angles)) ** config.power
    filters = torch.tensor(filterbank(config) * tilt[:, None], dtype=torch.float32)
    spread = (filters / filters.sum(dim=1, keepdim=True).clamp(min=_TINY)).T
    taper, hop = torch.from_numpy(window(config)), config.hop_length
    span = (len(target) - 1) * hop + config.n_fft
    samples = max(span - 2 * padding(config) + config.drop_last * hop, 1)
    # For each sample that the frames cover, reflected ends included, its place in the wave.
    places = torch.from_numpy(np.pad(np.arange(samples), padding(config), "reflect")[:span])

    def overlap_add(frames: torch.Tensor) -> torch.Tensor:
        hops = torch.zeros(len(frames) + config.n_fft // hop, hop)
        for step, piece in enumerate((frames * taper).split(hop, dim=1)):
            hops[step : step + len(frames), : piece.shape[1]] += piece
        return torch.zeros(samples).index_add_(0, places, hops.flatten()[: len(places)])

    overlap = overlap_add(taper.expand(len(target), -1)).clamp(min=1e-2)

    def synthesize(spectrum: torch.Tensor) -> torch.Tensor:
        level = torch.from_numpy(np.abs(spectrum.numpy())).pow(config.power)
        gain = ((target / (level @ filters + _TINY)) @ spread).pow(1 / config.power)
        return overlap_add(torch.fft.irfft(spectrum * gain, config.n_fft)) / overlap

    def analyze(wave: torch.Tensor) -> torch.Tensor:
        return torch.fft.rfft(wave.index_select(0, places).unfold(0, config.n_fft, hop) * taper)

    if start is None:
        phase = torch.rand(len(target), len(filters), generator=torch.Generator().manual_seed(0))
        spectrum = torch.polar(torch.ones_like(phase), 2 * math.pi * phase)
    else:
        spectrum = analyze(torch.from_numpy(np.pad(check_wave(start), (0, samples))))
    wave = previous = synthesize(spectrum)
    for _ in range(iterations):
        previous, wave = wave, synthesize(analyze(wave + _MOMENTUM * (wave - previous)))
    return wave.numpy()
