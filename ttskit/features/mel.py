"""Log-mel spectrograms in the exact conventions of public vocoders and speech models."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from types import ModuleType
from typing import Any

import numpy as np
import torch

from ttskit.audio import resample
from ttskit.errors import DataError, check_choice

VERSION = 1  # raise it when the same config gives other values, so that stores are redone
_BLOCK = 256  # frames analysed at a time: few enough to stay in the CPU's cache
_BANDS = 8  # bands filtered at a time: skips the filters' zeros, and BLAS starts no threads
_LOG_UNITS = {"ln": 1.0, "log10": 1 / math.log(10), "db": 20 / math.log(10)}


@dataclass(frozen=True, kw_only=True)
class MelConfig:
    """The settings of a log-mel spectrogram. The defaults are HiFi-GAN's.

    >>> config = MelConfig.preset("vocos")
    >>> config.n_mels, config.count_frames(24_000), round(config.silence, 2)
    (100, 94, -16.12)
    """

    sample_rate: int = 22_050  # Hz
    n_fft: int = 1024  # samples
    hop_length: int = 256  # samples
    win_length: int | None = None  # samples of the periodic Hann window; None is n_fft
    n_mels: int = 80
    fmin: float = 0  # Hz
    fmax: float | None = 8000  # Hz; None is half the sample rate
    scale: str = "slaney"  # or "htk"
    area_norm: bool = True  # filters of equal area, rather than of equal height
    center: bool = False  # reflect n_fft / 2 samples at each end, not (n_fft - hop_length) / 2
    drop_last: bool = False  # discard the last frame
    preemphasis: float = 0
    power: int = 1  # 1 filters the magnitude, 2 its square
    epsilon: float = 1e-9  # added to the squared magnitude
    floor: float = 1e-5  # the least value whose log is taken
    log: str = "ln"  # or "log10", or "db" for 20 log10
    dynamic_range: float | None = None  # how far the log may fall below the clip's largest
    gain: float = 1  # the result is log * gain + offset, kept within `clip`
    offset: float = 0
    clip: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        check_choice("scale", self.scale, ("slaney", "htk"))
        check_choice("power", self.power, (1, 2))
        check_choice("log", self.log, _LOG_UNITS)
        if self.clip is not None:  # JSON brings it back as a list
            object.__setattr__(self, "clip", tuple(self.clip))
        nyquist = self.sample_rate / 2
        rules = {
            "0 < hop_length <= n_fft": 0 < self.hop_length <= self.n_fft,
            "0 < win_length <= n_fft": 0 < (self.win_length or self.n_fft) <= self.n_fft,
            "0 <= fmin < fmax <= sample_rate / 2": (
                0 <= self.fmin < (self.fmax or nyquist) <= nyquist
            ),
            "n_mels, floor and gain above 0": min(self.n_mels, self.floor, self.gain) > 0,
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise ValueError(f"A mel config needs {broken[0]}, but this is {self}.")

    @staticmethod
    def preset(name: str) -> "MelConfig":
        """Return the mel settings of a public model, such as "hifigan", "vocos" or "whisper"."""
        check_choice("mel", name, PRESETS)
        return PRESETS[name]

    def count_frames(self, samples: Any) -> Any:
        """Return the number of mel frames in a clip of `samples` samples (an int or an array)."""
        return (samples + 2 * padding(self) - self.n_fft) // self.hop_length + (not self.drop_last)

    @property
    def silence(self) -> float:
        """The mel value of digital silence, averaged over the bands. Batches are padded with it."""
        return _silence(self)


def padding(config: MelConfig) -> int:
    """Return the samples that are reflected at each end."""
    return (config.n_fft if config.center else config.n_fft - config.hop_length) // 2


def min_samples(config: MelConfig) -> int:
    """Return the shortest clip that can be reflected once and gives a frame."""
    one_frame = config.n_fft - 2 * padding(config) + config.drop_last * config.hop_length
    return max(padding(config) + 1, one_frame)


_FULL_BAND = MelConfig(fmax=None)
_CENTERED = MelConfig(fmax=None, center=True, epsilon=0)
_VOCOS = replace(_CENTERED, sample_rate=24_000, n_mels=100, scale="htk", area_norm=False)
_WAVEGAN = replace(_CENTERED, fmin=80, fmax=7600, log="log10", floor=1e-10)
PRESETS = {
    "hifigan": MelConfig(),
    "tacotron2": replace(_CENTERED, fmax=8000),
    "vits": replace(_FULL_BAND, epsilon=1e-6),
    "bigvgan_22k": _FULL_BAND,
    "bigvgan_24k": replace(_FULL_BAND, sample_rate=24_000, n_mels=100),
    "bigvgan_44k": replace(_FULL_BAND, sample_rate=44_100, n_fft=2048, hop_length=512, n_mels=128),
    "vocos": replace(_VOCOS, floor=1e-7),
    "f5": _VOCOS,
    "speecht5": replace(_WAVEGAN, sample_rate=16_000),
    "parallel_wavegan": _WAVEGAN,
    "coqui": replace(_CENTERED, log="db", floor=1e-8, gain=0.08, offset=2.4, clip=(-4, 4)),
    "fastspeech": replace(
        _CENTERED, n_fft=2048, hop_length=275, win_length=1102, preemphasis=0.97,
        log="db", gain=0.01, offset=0.8, clip=(0, 1),
    ),
    "whisper": replace(
        _CENTERED, sample_rate=16_000, n_fft=400, hop_length=160, drop_last=True, power=2,
        floor=1e-10, log="log10", dynamic_range=8, gain=0.25, offset=1,
    ),
}  # fmt: skip

MelLike = str | MelConfig | Mapping[str, Any]


def resolve_mel(mel: MelLike) -> MelConfig:
    """Return the config that a preset's name, a config or a store's recipe stands for."""
    if isinstance(mel, MelConfig):
        return mel
    if not isinstance(mel, Mapping):
        return MelConfig.preset(mel)
    settings = mel.get("mel", mel)
    try:
        if settings:
            return MelConfig(**settings)
    except TypeError as error:
        raise ValueError(f"This is neither a recipe nor a mel config: {error}.") from error
    raise ValueError("This recipe has no mel config. Name a preset, such as mel='hifigan'.")


def log_mel(
    wave: Any, sample_rate: int, *, mel: MelLike = "hifigan", lengths: torch.Tensor | None = None
) -> Any:
    """Return the log-mel spectrogram of a clip, as float32 (frames, bands).

    `wave` is mono, (samples,), in floats from -1 to 1 at `sample_rate` Hz. `mel` is a preset's
    name, a `MelConfig` or a store's recipe. The wave is resampled to the rate that `mel` names.

    A tensor (B, samples) at that rate gives a tensor (B, frames, bands) on its device, with a
    gradient. With `lengths` (B,) in samples, each row gets the mel that it would get alone, padded
    with silence.

    >>> tone = 0.5 * np.sin(2 * np.pi * 440 * np.arange(22_050) / 22_050)
    >>> features = log_mel(tone, 22_050)
    >>> features.shape, int(features[40].argmax())
    ((86, 80), 11)
    >>> log_mel(torch.zeros(4, 8192), 22_050).shape
    torch.Size([4, 32, 80])
    """
    config = resolve_mel(mel)
    if isinstance(wave, torch.Tensor) and wave.ndim == 2:
        if sample_rate != config.sample_rate:
            raise ValueError(
                f"These waves are at {sample_rate} Hz and the mel at {config.sample_rate} Hz, and "
                "a batch is not resampled. Load them at the mel's rate, or choose another mel."
            )
        with torch.autocast("cuda" if wave.is_cuda else "cpu", enabled=False):
            return _batch_mel(wave, config, lengths)
    if lengths is not None:
        raise ValueError("lengths= goes with a tensor (B, samples). Cut a single clip yourself.")
    samples = check_wave(wave)
    if sample_rate != config.sample_rate:
        samples = resample(samples, sample_rate, config.sample_rate)
    if config.preemphasis:
        samples = np.concatenate([samples[:1], samples[1:] - config.preemphasis * samples[:-1]])
    bins, groups = _filter_groups(config)
    frames = split_frames(samples, config)
    out = np.empty((len(frames), config.n_mels), np.float32)
    for start, level in zip(range(0, len(out), _BLOCK), magnitudes(frames, config, bins)):
        if config.epsilon or config.power == 2:
            level *= level
            level += config.epsilon
            if config.power == 1:
                np.sqrt(level, out=level)
        for bands, span, weights in groups:
            np.matmul(level[:, span], weights, out=out[start : start + _BLOCK, bands])
    return _compress(out, config)


def _batch_mel(waves: torch.Tensor, config: MelConfig, lengths: Any) -> torch.Tensor:
    width, pad, device = waves.shape[1], padding(config), waves.device
    if not waves.is_floating_point():
        check_wave(waves[0])  # raises
    waves = waves if waves.dtype == torch.float64 else waves.float()
    if config.preemphasis:
        waves = torch.cat([waves[:, :1], waves[:, 1:] - config.preemphasis * waves[:, :-1]], 1)
    if lengths is None:
        check_length(width, config)
        head, tail = waves[:, 1 : pad + 1], waves[:, -pad - 1 : -1]
        padded = torch.cat([head.flip(1), waves, tail.flip(1)], 1)
    else:  # each row is reflected at its own end
        lengths = torch.as_tensor(lengths)
        if lengths.shape != (len(waves),) or lengths.max() > width:
            raise ValueError(f"lengths must give each row's samples in {tuple(waves.shape)}.")
        check_length(int(lengths.min()), config)
        last, at = lengths.to(device)[:, None] - 1, torch.arange(-pad, width + pad, device=device)
        padded = waves.gather(1, (last - (last - at.abs()).abs()).clamp(min=0))
    taper, filters = _constants(config, device, waves.dtype)
    frames = padded.unfold(1, config.n_fft, config.hop_length)[:, : config.count_frames(width)]
    spectrum = torch.fft.rfft(frames * taper)
    level = spectrum.real**2 + spectrum.imag**2 + config.epsilon
    if config.power == 1:
        level = level.clamp(min=1e-30).sqrt()  # whose gradient at 0 would be infinite
    if lengths is None:
        return _compress(level @ filters, config, torch)
    real = (torch.arange(level.shape[1], device=device) < config.count_frames(last + 1))[..., None]
    return _compress(level @ filters * real, config, torch).where(real, config.silence)


@lru_cache
def _constants(config: MelConfig, device: torch.device, dtype: torch.dtype) -> list[torch.Tensor]:
    with torch.inference_mode(False):  # or those made while validating could not be trained with
        return [torch.tensor(x).to(device, dtype) for x in (window(config), filterbank(config))]


def check_wave(wave: Any) -> np.ndarray:
    """Return mono samples as float32, or say what is wrong with them."""
    wave = np.asarray(wave.detach().cpu() if isinstance(wave, torch.Tensor) else wave)
    if wave.ndim != 1:
        raise DataError(
            f"The wave has shape {wave.shape}. Pass a clip (samples,), or a tensor (B, samples)."
        )
    if wave.dtype.kind != "f":
        raise DataError(
            f"The wave holds {wave.dtype}, not floats from -1 to 1. Divide 16-bit samples by 32768."
        )
    if not np.isfinite(wave).all():
        raise DataError("The audio is not finite: it holds NaN or infinity. Export it again.")
    return wave.astype(np.float32, copy=False)


def check_length(samples: int, config: MelConfig) -> None:
    if samples < min_samples(config):
        raise DataError(
            f"The audio is too short: {samples} samples at {config.sample_rate} Hz, and a mel "
            f"needs at least {min_samples(config)}. Remove the clip."
        )


def split_frames(wave: np.ndarray, config: MelConfig) -> torch.Tensor:
    """Return a (frames, n_fft) view of the wave, reflected at both ends."""
    check_length(len(wave), config)
    pad = padding(config)
    padded = np.concatenate([wave[pad:0:-1], wave, wave[-2 : -pad - 2 : -1]])
    frames = torch.from_numpy(padded).unfold(0, config.n_fft, config.hop_length)
    return frames[: config.count_frames(len(wave))]


def magnitudes(
    frames: torch.Tensor, config: MelConfig, bins: int | None = None
) -> Iterator[np.ndarray]:
    """Yield the magnitudes of the lowest `bins` FFT bins, a block of frames at a time."""
    taper = torch.from_numpy(window(config))
    for start in range(0, len(frames), _BLOCK):
        spectrum = torch.fft.rfft(frames[start : start + _BLOCK] * taper)
        yield np.abs(spectrum.numpy()[:, :bins])  # torch has the faster FFT, NumPy the faster abs


@lru_cache
def window(config: MelConfig) -> np.ndarray:
    """Return the periodic Hann window, in the middle of n_fft samples."""
    length = config.win_length or config.n_fft
    spare = config.n_fft - length
    return np.pad(np.hanning(length + 1)[:-1], (spare // 2, spare - spare // 2)).astype(np.float32)


def band_edges(config: MelConfig) -> np.ndarray:
    """Return n_mels + 2 frequencies in Hz. Band i peaks at i + 1 and ends at its neighbours."""
    ends = np.array([config.fmin, config.fmax or config.sample_rate / 2], float)
    if config.scale == "htk":
        return np.geomspace(ends[0] + 700, ends[1] + 700, config.n_mels + 2) - 700
    step = math.log(6.4) / 27  # Slaney's scale is linear up to 1 kHz, or 15 mels, then logarithmic
    low, high = np.minimum(ends, 1000) * 0.015 + np.log(np.maximum(ends, 1000) / 1000) / step
    mels = np.linspace(low, high, config.n_mels + 2)
    return np.where(mels < 15, mels / 0.015, 1000 * np.exp((mels - 15) * step))


@lru_cache
def filterbank(config: MelConfig) -> np.ndarray:
    """Return the triangular filters, as float32 (bins, bands)."""
    edges = band_edges(config)
    low, peak, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = np.fft.rfftfreq(config.n_fft, 1 / config.sample_rate)[:, None]
    weights = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).clip(0)
    return (weights * (2 / (high - low) if config.area_norm else 1)).astype(np.float32)


@lru_cache
def _filter_groups(config: MelConfig) -> tuple[int, list[tuple[slice, slice, np.ndarray]]]:
    """Return the bins in use, and for each group of bands: the bands, their bins, their weights."""
    groups = []
    for first in range(0, config.n_mels, _BANDS):
        bands = slice(first, first + _BANDS)
        weights = filterbank(config)[:, bands]
        used = np.flatnonzero(weights.any(axis=1))
        span = slice(used[0], used[-1] + 1) if len(used) else slice(0, 1)
        groups.append((bands, span, weights[span].copy()))
    return max(span.stop for _, span, _ in groups), groups


def _compress(values: Any, config: MelConfig, library: ModuleType = np) -> Any:
    """Turn filter outputs (..., frames, bands), in NumPy or torch, into the convention's logs."""
    values, unit = library.log(values.clip(config.floor)), _LOG_UNITS[config.log]
    if config.dynamic_range is not None:
        largest = library.amax(values, (-2, -1), keepdims=True)
        values = values.clip(largest - config.dynamic_range / unit)
    if (unit * config.gain, config.offset) != (1, 0):
        values = values * (unit * config.gain) + config.offset
    return values if config.clip is None else values.clip(*config.clip)


def expand(features: np.ndarray, config: MelConfig) -> np.ndarray:
    """Undo the scaling and the log, giving the filters' outputs."""
    return np.exp((features - config.offset) / (config.gain * _LOG_UNITS[config.log]))


@lru_cache
def _silence(config: MelConfig) -> float:
    values = filterbank(config).sum(axis=0, dtype=float) * config.epsilon ** (config.power / 2)
    return float(np.float32(_compress(values[None], config).mean()))
