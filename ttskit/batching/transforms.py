"""Ready-made values for `Loader(transform=...)`."""

from typing import Any

import torch

from ttskit.batching.collators import Batch, schema_of
from ttskit.errors import DataError
from ttskit.features.mel import MelLike, resolve_mel

__all__ = ["RandomSegments"]


class RandomSegments:
    """Cut one random, aligned segment from each row, to train a vocoder.

    Every field on the frames, such as `mel` and `pitch`, becomes (B, frames, ...), and `wave`
    (B, frames * hop). `segment_start` (B,) is each row's first frame. A shorter clip is kept whole
    and padded. `mel` is the store's recipe or its preset. Or give `mel=None` and `hop_length`.

    >>> import ttskit as tk
    >>> store = tk.prepare(tk.demo_corpus()[:4], wave=True)
    >>> crop = RandomSegments(32, mel=store.recipe)
    >>> next(iter(tk.Loader(store, fields=["mel", "wave"], batch_size=4, transform=crop)))
    Batch(mel=(4, 32, 80), wave=(4, 8192), 5 keys)
    """

    _hop: int | None = None

    def __init__(self, frames: int, *, mel: MelLike | None, hop_length: int | None = None) -> None:
        if frames < 1:
            raise ValueError(f"frames={frames} must be 1 or more.")
        if (mel is None) == (hop_length is None) or (hop_length or 1) < 1:
            raise ValueError("Give mel=store.recipe or else mel=None and a hop_length in samples.")
        self._frames, self._hop = frames, hop_length
        self._mel: Any = None if mel is None else resolve_mel(mel)

    def __call__(self, batch: Batch, generator: torch.Generator) -> Batch:
        hop, schema = self._hop or self._mel.hop_length, schema_of(batch)
        steps = {"frames": 1, "samples": hop}  # in a frame
        scales = {name: steps[field.axis] for name, field in schema.items() if field.axis in steps}
        if not scales:
            raise DataError("RandomSegments needs 'mel' or 'wave'. Prepare with wave=True.")
        counts = torch.stack([batch[f"{name}_lengths"] // scale for name, scale in scales.items()])
        usable = counts.amin(0)  # a centred mel's last frame has no whole hop of samples behind it
        if (counts - usable > 1).any():
            raise DataError(f"These frames do not have a hop of {hop}. Pass mel=store.recipe.")
        choices = (usable - self._frames).clamp(min=0) + 1
        starts = torch.randint(2**62, choices.shape, generator=generator) % choices
        lengths = usable.clamp(max=self._frames)
        cut = Batch(batch, segment_start=starts)
        for name, scale in scales.items():
            rows = batch[name]
            pad = self._mel.silence if name == "mel" and self._mel else schema[name].pad
            cut[name] = rows.new_full((len(rows), self._frames * scale, *rows.shape[2:]), pad)
            cut[f"{name}_lengths"] = lengths * scale
            for row, (start, n) in enumerate((torch.stack([starts, lengths], 1) * scale).tolist()):
                cut[name][row, :n] = rows[row, start : start + n]
        return cut
