"""Noise and reverberation for a padded batch of waves (B, S), whose padding is 0."""

import math

import numpy as np
import torch
from numpy.typing import ArrayLike

from ttskit.corpus import Corpus
from ttskit.corpus.crops import Crops, as_corpus
from ttskit.corpus.table import where
from ttskit.errors import DataError
from ttskit.files import StrPath

_KEPT = 2**25  # samples, or 128 MB: a corpus up to this size is decoded only once


def check_range(decibels: ArrayLike) -> list[float]:
    """Return the two ends of a range, which may be given as one number."""
    low, high = np.broadcast_to(decibels, 2).tolist()
    if not -math.inf < low <= high < math.inf:
        raise ValueError(f"{low} to {high} dB is no range. Give the lower end first.")
    return [low, high]


class Sounds:
    """Noises or impulse responses. Each wave gets one of them with probability `p`."""

    def __init__(self, corpus: Corpus | StrPath, p: float) -> None:
        if not 0 <= p <= 1:
            raise ValueError(f"p={p} must be a probability from 0 to 1.")
        self._crops, self._p = Crops(as_corpus(corpus)), p
        self._seconds = (self._crops.spans[:, 1] / self._crops.spans[:, 2]).sum()
        self._kept: dict[tuple[int, int], np.ndarray] = {}

    def _draw(self, count: int, generator: torch.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return the waves that get a sound, and the corpus's row for each of them."""
        chosen = np.flatnonzero(torch.rand(count, generator=generator) < self._p)
        rows = torch.randint(len(self._crops.corpus), chosen.shape, generator=generator)
        return chosen, rows.numpy()

    def _read(self, row: int, rate: int, start: int = 0, count: int | None = None) -> np.ndarray:
        """Return part of a clip, or all of it."""
        if (row, rate) not in self._kept:
            size = int(self._crops.lengths(rate, row))
            if self._seconds * rate > _KEPT:
                return self._crops.read(row, rate, start, np.empty(count or size, np.float32))
            self._kept[row, rate] = self._crops.read(row, rate, 0, np.empty(size, np.float32))
        return self._kept[row, rate][start:][:count]

    def add_noise(
        self,
        waves: torch.Tensor,
        lengths: torch.Tensor,
        rate: int,
        snr: torch.Tensor,
        generator: torch.Generator,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the waves with noise `snr` (B,) dB below each, and the ratios that they got."""
        (chosen, rows), counts = self._draw(len(waves), generator), lengths.tolist()
        places = torch.randint(2**62, rows.shape, generator=generator).tolist()
        noises, sizes = np.zeros(waves.shape, np.float32), self._crops.lengths(rate, rows).tolist()
        for i, row, size, place in zip(chosen, rows.tolist(), sizes, places):
            if size >= (count := counts[i]):
                noises[i, :count] = self._read(row, rate, place % (size - count + 1), count)
            else:  # it loops
                noises[i, :count] = np.resize(np.roll(self._read(row, rate), place % size), count)
        noise, snr = torch.from_numpy(noises).to(waves), snr.to(waves)
        scales = _level_with(waves, noise) * 10 ** (-snr / 20)
        return noise.mul_(scales[:, None]).add_(waves), snr.where(scales > 0, math.inf)

    def reverberate(
        self, waves: torch.Tensor, lengths: torch.Tensor, rate: int, generator: torch.Generator
    ) -> torch.Tensor:
        """Return the waves convolved with responses, without the delay of the direct sound."""
        chosen, rows = self._draw(len(waves), generator)
        if not len(chosen):
            return waves.clone()
        rows, places = np.unique(rows, return_inverse=True)
        dry, width, lead = waves[chosen], waves.shape[1], rate // 500
        responses = [self._response(row, rate, lead)[: lead + width] for row in rows.tolist()]
        size = width + max(map(len, responses))  # so that the tail does not wrap around
        size += -size % 2 ** (size.bit_length() - 3)  # small factors make an FFT quick
        filters = torch.stack([torch.fft.rfft(response.to(dry), size) for response in responses])
        wet = torch.fft.irfft(torch.fft.rfft(dry, size).mul_(filters[places]), size)
        wet = wet[:, lead : lead + width]
        for wave, count in zip(wet, lengths[chosen].tolist()):
            wave[count:] = 0
        result = waves.clone()
        result[chosen] = wet.mul_(_level_with(dry, wet)[:, None])
        return result

    def _response(self, row: int, rate: int, lead: int) -> torch.Tensor:
        """Return an impulse response whose direct sound is 1, and comes after `lead` samples."""
        if not (level := np.abs(response := self._read(row, rate))).any():
            raise DataError(f"{where(self._crops.corpus, row)}: the room is silent. Remove it.")
        onset = np.argmax(level >= level.max() / 3)  # a later reflection can be the loudest
        direct = onset + level[onset : onset + lead // 2].argmax()
        return torch.from_numpy(np.pad(response, (lead, 0))[direct:] / response[direct])


def _level_with(waves: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    """Return (B,): the factor that gives each of `others` its wave's RMS, or 0 if it is silent."""
    return (waves.norm(dim=1) / others.norm(dim=1)).nan_to_num(0, 0)
