"""Ready-made values for `Loader(transform=...)`."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from ttskit.batching.collators import Batch, is_packed, schema_of, with_sequence
from ttskit.corpus import Corpus
from ttskit.errors import DataError, located
from ttskit.features.augmenting import Sounds, check_range
from ttskit.features.mel import MelConfig, MelLike, log_mel, magnitudes, resolve_mel, split_frames
from ttskit.fields import PITCH_FIELDS, Field
from ttskit.files import StrPath

__all__ = [
    "Compose",
    "Gain",
    "Mel",
    "Noise",
    "Normalize",
    "RandomSegments",
    "Reverb",
    "Spectrogram",
]

Transform = Callable[[Any, torch.Generator], Any]


class RandomSegments:
    """Cut one random, aligned segment from each row, to train a vocoder.

    `mel` and other per-frame fields, such as `pitch`, become (B, frames, ...), and `wave` becomes
    (B, frames * hop). `segment_start` (B,) is each row's first frame. A shorter clip is kept whole
    and padded. Pass `mel=store.recipe` or a preset's name, which gives the hop and the padding.
    For items without a mel, pass `mel=None` and `hop_length` in samples.

    >>> import ttskit as tk
    >>> store = tk.prepare(tk.demo_corpus()[:4], wave=True)
    >>> crop = RandomSegments(32, mel=store.recipe)
    >>> next(iter(tk.Loader(store, fields=["mel", "wave"], batch_size=4, transform=crop)))
    Batch(mel=(4, 32, 80), wave=(4, 8192), 5 keys)
    """

    def __init__(self, frames: int, *, mel: MelLike | None, hop_length: int | None = None) -> None:
        if frames < 1:
            raise ValueError(f"frames={frames} must be 1 or more.")
        if (mel is None) == (hop_length is None) or (hop_length is not None and hop_length < 1):
            raise ValueError("Give either mel=store.recipe, or mel=None and hop_length in samples.")
        self._mel = None if mel is None else resolve_mel(mel)
        self._frames, self._hop = frames, self._mel.hop_length if self._mel else hop_length or 1

    def __call__(self, batch: Batch, generator: torch.Generator) -> Batch:
        hop, schema = self._hop, schema_of(batch)
        steps = {"frames": 1, "samples": hop}  # in a frame
        scales = {name: steps[field.axis] for name, field in schema.items() if field.axis in steps}
        if not scales:
            raise DataError("RandomSegments needs 'mel' or 'wave'. Prepare with wave=True.")
        if any(is_packed(batch, name) for name in scales):
            raise ValueError("RandomSegments needs a row for each item. Leave out pack=True.")
        counts = torch.stack([batch[f"{name}_lengths"] // scale for name, scale in scales.items()])
        usable = counts.amin(0)  # a centred mel's last frame has no whole hop of samples behind it
        if (counts - usable > 1).any():
            raise DataError(f"These frames do not have a hop of {hop}. Pass mel=store.recipe.")
        choices = (usable - self._frames).clamp(min=0) + 1
        starts = torch.randint(2**62, choices.shape, generator=generator) % choices
        lengths = usable.clamp(max=self._frames)
        scales |= dict.fromkeys(schema.keys() & {"pitch", "energy"}, 1)  # even with a spare frame
        cut = batch
        for name, scale in scales.items():
            rows = batch[name]
            pad = self._mel.silence if name == "mel" and self._mel else schema[name].pad or 0
            empty = rows.new_full((len(rows), self._frames * scale, *rows.shape[2:]), pad)
            cut = with_sequence(cut, name, empty, lengths * scale, schema[name])
            for row, (start, n) in enumerate((torch.stack([starts, lengths], 1) * scale).tolist()):
                cut[name][row, :n] = rows[row, start : start + n]
        cut["segment_start"] = starts
        return cut


class Spectrogram:
    """Add VITS's linear `spectrogram` (B, T, n_fft / 2 + 1), computed from `wave`.

    Each clip is reflect-padded by (n_fft - hop_length) / 2 samples at each end, and gives
    samples // hop_length frames of √(power + 1e-6), with a Hann window. The padding is 0.

    >>> import ttskit as tk
    >>> Spectrogram()(tk.collate([{"wave": np.zeros(2600)}, {"wave": np.zeros(1000)}]))
    Batch(wave=(2, 2600), spectrogram=(2, 10, 513), 4 keys)
    """

    def __init__(
        self, n_fft: int = 1024, hop_length: int = 256, win_length: int | None = None
    ) -> None:
        sizes: dict[str, Any] = {"n_fft": n_fft, "hop_length": hop_length, "win_length": win_length}
        self._config = replace(MelConfig.preset("vits"), **sizes)

    def __call__(self, batch: Batch, generator: torch.Generator | None = None) -> Batch:
        config, (waves, samples) = self._config, _waves(batch, "wave")
        lengths = samples.new_tensor([max(config.count_frames(n), 0) for n in samples.tolist()])
        same = "mel" in batch and batch["mel_lengths"].equal(lengths)  # then pad_to holds for both
        width = batch["mel"].shape[1] if same else int(lengths.max())
        values = np.zeros((len(waves), width, config.n_fft // 2 + 1), np.float32)
        for row, (wave, count) in enumerate(zip(waves.numpy(force=True), samples.tolist())):
            with located(_name_row(batch, row)):
                level = np.concatenate(list(magnitudes(split_frames(wave[:count], config), config)))
            np.sqrt(level * level + config.epsilon, out=values[row, : len(level)])
        result = torch.from_numpy(values).to(waves.device)
        return with_sequence(batch, "spectrogram", result, lengths, Field(axis="frames"))


class Mel:
    """Add `mel` (B, T, C) from `wave`, as `log_mel` gives it for each clip alone, on any device.

    >>> import ttskit as tk
    >>> Mel("hifigan")(tk.collate([{"wave": np.zeros(2600)}, {"wave": np.zeros(1000)}]))
    Batch(wave=(2, 2600), mel=(2, 10, 80), 4 keys)
    """

    def __init__(self, preset: MelLike, *, field: str = "wave", out: str = "mel") -> None:
        self._config, self._field, self._out = resolve_mel(preset), field, out

    def __call__(self, batch: Batch, generator: torch.Generator | None = None) -> Batch:
        config, (waves, lengths) = self._config, _waves(batch, self._field)
        rate = _rate(batch, self._field, config.sample_rate)
        with located(_name_row(batch, int(lengths.argmin()))):
            mel = log_mel(waves, rate, mel=config, lengths=lengths)
        field = Field(pad=config.silence, axis="frames")
        return with_sequence(batch, self._out, mel, config.count_frames(lengths), field)


class Gain:
    """Change each clip's level by a gain drawn from `low_db` to `high_db`.

    As in `Noise` and `Reverb`, the result replaces `field`, or becomes the new sequence `out`. A
    clip that would peak above 1 is turned down. `wave_gain` (B,) is the factor applied in all.
    """

    def __init__(
        self, low_db: float, high_db: float, *, field: str = "wave", out: str | None = None
    ) -> None:
        self._range, self._field, self._out = check_range([low_db, high_db]), field, out or field

    def __call__(self, batch: Batch, generator: torch.Generator) -> Batch:
        waves, _ = _waves(batch, self._field)
        decibels = torch.empty(len(waves)).uniform_(*self._range, generator=generator)
        gains = 10 ** (decibels.to(waves) / 20)
        return _with_waves(batch, self._field, self._out, waves * gains[:, None], gains)


class Noise:
    """Add a random stretch of a clip of `corpus` to each wave, with probability `p`.

    `snr` is the signal-to-noise ratio in dB, or a range to draw it from. `wave_snr` (B,) holds each
    row's ratio, or infinity where nothing was added. See `Gain` for `field` and `out`.

    >>> import ttskit as tk
    >>> data, babble = tk.WaveDataset(tk.demo_corpus()[:2], 8000), tk.demo_corpus()[2:4]
    >>> tk.Loader(data, batch_size=2, transform=Noise(babble, 10, out="noisy")).peek()["noisy_snr"]
    tensor([10., 10.])
    """

    def __init__(
        self,
        corpus: Corpus | StrPath,
        snr: float | tuple[float, float] = (5, 20),
        p: float = 1,
        *,
        field: str = "wave",
        out: str | None = None,
    ) -> None:
        self._sounds, self._range = Sounds(corpus, p), check_range(snr)
        self._field, self._out = field, out or field

    def __call__(self, batch: Batch, generator: torch.Generator) -> Batch:
        waves, lengths = _waves(batch, self._field)
        snr = torch.empty(len(waves)).uniform_(*self._range, generator=generator)
        rate = _rate(batch, self._field)
        noisy, snr = self._sounds.add_noise(waves, lengths, rate, snr, generator)
        changed = _with_waves(batch, self._field, self._out, noisy)
        changed[f"{self._out}_snr"] = snr
        return changed


class Reverb:
    """Convolve each wave with a room's impulse response from `corpus`, with probability `p`.

    A clip keeps its length and its level, and the direct sound stays in place, so durations still
    fit. See `Gain` for `field` and `out`.
    """

    def __init__(
        self, corpus: Corpus | StrPath, p: float = 1, *, field: str = "wave", out: str | None = None
    ) -> None:
        self._sounds, self._field, self._out = Sounds(corpus, p), field, out or field

    def __call__(self, batch: Batch, generator: torch.Generator) -> Batch:
        waves, lengths = _waves(batch, self._field)
        wet = self._sounds.reverberate(waves, lengths, _rate(batch, self._field), generator)
        return _with_waves(batch, self._field, self._out, wet)


class Normalize:
    """Standardise a sequence to (x - mean) / std, and set its padding to 0, as Matcha-TTS does.

    `mean` and `std` are numbers, or arrays (C,) with one for each band, as `store.stats` gives.
    Unvoiced pitch stays 0, and `store.stats` leaves it out.

    >>> import ttskit as tk
    >>> Normalize(-5, 2)(tk.collate([{"mel": [[-1.0], [-7.0]]}, {"mel": [[-3.0]]}]))["mel"][..., 0]
    tensor([[ 2., -1.],
            [ 1.,  0.]])
    """

    def __init__(self, mean: ArrayLike, std: ArrayLike, *, field: str = "mel") -> None:
        self._mean, self._std = (torch.as_tensor(x, dtype=torch.float32) for x in (mean, std))
        if not (self._mean.isfinite().all() and (self._std.isfinite() & (self._std > 0)).all()):
            raise ValueError(f"mean={mean!r} must be finite, and std={std!r} finite and above 0.")
        self._field = field

    def __call__(self, batch: Batch, generator: torch.Generator | None = None) -> Batch:
        name, real = self._field, batch.mask(self._field)
        real = real & (batch[name] != 0) if name in PITCH_FIELDS else real
        values = (batch[name] - self._mean.to(real.device)).div_(self._std.to(real.device))
        values[~real] = 0
        field = replace(schema_of(batch)[name], pad=0)
        return with_sequence(batch, name, values, batch[f"{name}_lengths"], field)


class Compose:
    """Apply transforms in turn, given one by one or as a list. They share the generator.

    >>> import ttskit as tk
    >>> both = Compose(Spectrogram(), RandomSegments(4, mel="vits"))
    >>> both(tk.collate([{"wave": np.zeros(2600)}]), torch.Generator())
    Batch(wave=(1, 1024), spectrogram=(1, 4, 513), 5 keys)
    """

    def __init__(self, *transforms: Transform | Iterable[Transform]) -> None:
        groups = (each if isinstance(each, Iterable) else [each] for each in transforms)
        self._transforms = [transform for group in groups for transform in group]

    def __call__(self, batch: Any, generator: torch.Generator) -> Any:
        for transform in self._transforms:
            batch = transform(batch, generator)
        return batch


def _waves(batch: Batch, name: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the padded waves (B, S) and their lengths (B,)."""
    if f"{name}_lengths" not in batch or is_packed(batch, name) or batch[name].ndim != 2:
        raise DataError(
            f"This transform needs a padded {name!r} of shape (B, samples). Use a WaveDataset, or "
            "prepare with wave=True; do not pack."
        )
    return batch[name], batch[f"{name}_lengths"]


def _rate(batch: Batch, name: str, default: int | None = None) -> int:
    """Return the waves' sample rate, which their items or their dataset may state."""
    schema = schema_of(batch)
    # A store's own column may give the files' rates, from before `prepare` resampled them.
    outdated = schema[name].rate and batch._schema.get("sample_rate", Field()).dtype
    if "sample_rate" in batch and not outdated:
        if len(rates := sorted(set(map(int, batch["sample_rate"])))) > 1:
            raise DataError(f"This batch mixes the rates {rates} Hz. Resample its clips to one.")
        return rates[0]
    if rate := schema[name].rate or default:
        return rate
    raise DataError(f"The rate of {name!r} is unknown. Give each item a 'sample_rate', in Hz.")


def _name_row(batch: Batch, row: int) -> str:
    return f"Id {batch['id'][row]!r}" if "id" in batch else f"Row {row}"


def _with_waves(batch: Batch, name: str, out: str, waves: torch.Tensor, gains: Any = 1) -> Batch:
    """Return a batch with the changed waves as `out`, turned down where they would clip."""
    peaks = torch.maximum(waves.amax(1), -waves.amin(1)).clamp(min=1)
    field, lengths = schema_of(batch)[name], batch[f"{name}_lengths"]
    changed = with_sequence(batch, out, waves.div_(peaks[:, None]), lengths, field)
    changed[f"{out}_gain"] = batch.get(f"{name}_gain", 1) * gains / peaks
    return changed
