"""xcmyz/FastSpeech's `data_utils_accelerated` and `text`. Its `hparams` are keyword arguments."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.utils.data import DataLoader, Dataset

from ttskit.batching.prefetcher import Prefetcher
from ttskit.compat._arrays import pad_stack, with_axes
from ttskit.datasets.fastspeech import read_train_text
from ttskit.fields import Item
from ttskit.files import StrPath
from ttskit.text.english import SYMBOLS, sequence_to_text, text_to_sequence

__all__ = [
    "DataLoader", "FastSpeechDataset", "collate_fn", "data_prefetcher", "device", "pad_alignment",
    "pad_mel", "pad_text", "process_text", "sequence_to_text", "symbols", "text_to_sequence",
]  # fmt: skip

symbols = list(SYMBOLS)
device = _DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
_DTYPES = {
    "texts": torch.int64,
    "pos": torch.int64,
    "mels": torch.float32,
    "alignment": torch.float32,
}


class FastSpeechDataset(Dataset[Item]):
    """Items of `text` (L,), `mel` (T, n_mels) and, with `pre_target`, `alignment` (L,)."""

    def __init__(
        self,
        dataset_path: StrPath = "dataset",
        *,
        pre_target: bool = True,
        alignment_target_path: StrPath = "./alignment_targets",
        text_cleaners: str | Sequence[str] = ("english_cleaners",),
    ) -> None:
        self.dataset_path, self.text_path = dataset_path, os.path.join(dataset_path, "train.txt")
        self._lines = read_train_text(self.text_path)
        self.text = [line.text for line in self._lines]
        self._alignments = alignment_target_path if pre_target else None
        self._cleaners = text_cleaners

    def __len__(self) -> int:
        return len(self.text)

    def __getitem__(self, idx: int) -> Item:
        line = self._lines[idx]
        text = np.array(text_to_sequence(self.text[idx], self._cleaners), np.int64)
        item = {"text": text, "mel": line.load_mel(self.dataset_path)}
        if self._alignments is not None:
            item["alignment"] = line.load_durations(self._alignments, len(text))
        return item


def process_text(train_text_path: StrPath) -> list[str]:
    """Return each line's text, which follows its second `|`."""
    return [line.text for line in read_train_text(train_text_path)]


def collate_fn(batch: Sequence[Item], *, pre_target: bool | None = None) -> dict[str, np.ndarray]:
    """Return NumPy `texts` and `pos` (B, L), `mels` (B, T, n_mels) and any `alignment` (B, L)."""
    texts, pos = pad_text([item["text"] for item in batch])
    result = {"texts": texts, "pos": pos, "mels": pad_mel([item["mel"] for item in batch])}
    if "alignment" in batch[0] if pre_target is None else pre_target:
        result["alignment"] = pad_alignment([item["alignment"] for item in batch])
    return result


def pad_text(inputs: Sequence[ArrayLike]) -> tuple[np.ndarray, np.ndarray]:
    """Return the padded ids, and their positions from 1, with 0 on padding.

    >>> [part.tolist() for part in pad_text([[45, 46, 7], [38]])]
    [[[45, 46, 7], [38, 0, 0]], [[1, 2, 3], [1, 0, 0]]]
    """
    texts = with_axes(inputs, "length")
    return pad_stack(texts), pad_stack([np.arange(1, len(x) + 1, dtype=np.int64) for x in texts])


def pad_alignment(alignment: Sequence[ArrayLike]) -> np.ndarray:
    """Pad durations (L,) with 0, to (B, longest L)."""
    return pad_stack(with_axes(alignment, "length"))


def pad_mel(inputs: Sequence[ArrayLike]) -> np.ndarray:
    """Pad mels (T, n_mels) with 0, to (B, longest T, n_mels)."""
    return pad_stack(with_axes(inputs, "frames", "n_mels"))


class data_prefetcher:
    """Gives `(texts, pos, mels[, alignment])` on the device, then a tuple of `None` at the end."""

    def __init__(
        self,
        loader: Iterable[Mapping[str, Any]],
        *,
        pre_target: bool | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        batches = iter(loader)
        first = list(islice(batches, 1))
        if pre_target is None:
            pre_target = all("alignment" in batch for batch in first)
        keys = list(_DTYPES)[: 4 if pre_target else 3]
        tuples = (
            tuple(torch.as_tensor(batch[key], dtype=_DTYPES[key]) for key in keys)
            for batch in chain(first, batches)
        )
        self._batches = iter(Prefetcher(tuples, device=_DEVICE if device is None else device))
        self._end = (None,) * len(keys)
        self.preload()

    def preload(self) -> None:
        """Fetch the batch that `next` will return."""
        self._next = next(self._batches, self._end)

    def next(self) -> tuple[Any, ...]:
        """Return the next batch. This never raises `StopIteration`."""
        batch = self._next
        self.preload()
        return batch

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        while (batch := self.next())[0] is not None:
            yield batch
