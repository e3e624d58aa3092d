"""Ready-made values for `Loader(transform=...)`."""

from typing import Any

import torch

from ttskit.batching.collators import Batch
from ttskit.errors import DataError
from ttskit.features.mel import MelConfig, resolve_mel

__all__ = ["RandomSegments"]


class RandomSegments:
    """Cut one random, aligned segment from each row, to train a vocoder.

    `mel` becomes (B, frames, C) and `wave` (B, frames * hop); `pitch` and `energy` follow the
    mel. `segment_start` (B,) is each row's first frame. A shorter clip is kept whole and padded.
    `mel` is the store's recipe, or its preset.

    >>> import ttskit as tk
    >>> store = tk.prepare(tk.demo_corpus()[:4], wave=True)
    >>> crop = RandomSegments(32, mel=store.recipe)
    >>> next(iter(tk.Loader(store, fields=["mel", "wave"], batch_size=4, transform=crop)))
    Batch(mel=(4, 32, 80), wave=(4, 8192), 5 keys)
    """

    def __init__(self, frames: int, *, mel: str | MelConfig | dict[str, Any]) -> None:
        if frames < 1:
            raise ValueError(f"frames={frames} must be 1 or more.")
        self._frames, self._mel = frames, resolve_mel(mel)

    def __call__(self, batch: Batch, generator: torch.Generator) -> Batch:
        if "mel" not in batch or "wave" not in batch:
            raise DataError("RandomSegments needs 'mel' and 'wave'. Prepare with wave=True.")
        hop = self._mel.hop_length
        # A centred mel has a last frame without a whole hop of samples behind it.
        usable = batch["wave_lengths"] // hop
        if ((batch["mel_lengths"] - usable).abs() > 1).any():
            raise DataError(f"These mels do not have a hop of {hop}. Pass mel=store.recipe.")
        usable = torch.minimum(usable, batch["mel_lengths"])
        choices = (usable - self._frames).clamp(min=0) + 1
        starts = torch.randint(2**62, choices.shape, generator=generator) % choices
        lengths = usable.clamp(max=self._frames)
        cut = Batch(batch, segment_start=starts)
        for name in batch.keys() & {"mel", "wave", "pitch", "energy"}:
            scale, rows = hop if name == "wave" else 1, batch[name]
            shape = (len(rows), self._frames * scale, *rows.shape[2:])
            cut[name] = rows.new_full(shape, self._mel.silence if name == "mel" else 0)
            cut[f"{name}_lengths"] = lengths * scale
            for row, (start, n) in enumerate((torch.stack([starts, lengths], 1) * scale).tolist()):
                cut[name][row, :n] = rows[row, start : start + n]
        return cut
