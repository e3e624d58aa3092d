"""Waves, whole or cropped, read from a corpus's audio with no store."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from ttskit.corpus import Corpus
from ttskit.corpus.crops import Crops, as_corpus, draw_places
from ttskit.datasets.base import EPOCH, EpochDataset
from ttskit.errors import check_choice
from ttskit.fields import Columns, Field, Item, Source
from ttskit.files import StrPath
from ttskit.items import StoredItem
from ttskit.store.buffers import BufferPool

_LABELS = ("id", "speaker", "language", "text")


class WaveDataset(EpochDataset, Source):
    """Items of mono float32 `wave` (S,) at `sample_rate` Hz, from a corpus or its path.

    With `seconds`, `wave` is a crop that follows from the loader's seed, the epoch and the clip's
    id, and `wave_start` is its first sample in the clip. A shorter clip is kept whole. Items also
    have the row's `id`, `speaker`, `language` and `text`. Nothing is written to disk.

    >>> import ttskit as tk
    >>> tk.Loader(WaveDataset(tk.demo_corpus()[:8], 16_000, seconds=0.5), batch_size=4).peek()
    Batch(wave=(4, 8000), 7 keys)
    """

    def __init__(
        self, corpus: Corpus | StrPath, sample_rate: int, seconds: float | None = None
    ) -> None:
        most = np.iinfo(np.int64).max if seconds is None else round(seconds * sample_rate)
        if min(sample_rate, most) < 1 or sample_rate % 1:
            raise ValueError(f"Give {sample_rate=} in whole Hz, and {seconds=} above 0.")
        self.corpus, self.sample_rate = as_corpus(corpus), int(sample_rate)
        self._crops, self._pool = Crops(self.corpus), BufferPool()
        self._labels = {name: self.corpus[name] for name in _LABELS}
        self._lengths = np.minimum(self._crops.lengths(self.sample_rate), most)
        wave = Field("array", "float32", axis="samples", rate=self.sample_rate)
        self.schema = dict.fromkeys(_LABELS, Field("string"))
        self.schema |= {"wave": wave, "wave_start": Field("number")}
        identity = ascii([*self._labels["id"], self.sample_rate, most]).encode()
        self.fingerprint = hashlib.sha256(identity + self._crops.spans.tobytes()).hexdigest()[:20]

    def __source__(self) -> Source | None:
        return self if type(self).__getitem__ is WaveDataset.__getitem__ else None

    def __len__(self) -> int:
        return len(self._lengths)

    def __getitem__(self, index: int) -> Item:
        columns = self.read(np.array([index]), list(self.schema), EPOCH.get(self._epoch))[1]
        item = StoredItem({name: values[0] for name, values in columns.items()}, self.schema)
        item["wave"] = item["wave"][0].view(np.float32).copy()
        return item

    def lengths(self, field: str) -> np.ndarray:
        """Return int64 (items,): each item's samples, which are the same in every epoch."""
        check_choice("field", field, ["wave"])
        return self._lengths.copy()

    def read(self, rows: np.ndarray, names: Sequence[str], epoch: int = 0) -> Columns:
        columns: dict[str, Any] = {name: self._labels[name][rows].tolist() for name in _LABELS}
        counts, rate = self._lengths[rows], self.sample_rate
        places = self._crops.lengths(rate, rows) - counts + 1
        starts = draw_places(columns["id"], getattr(epoch, "seed", 0), epoch) % places
        if "wave" in names:
            block = self.empty(len(rows) * int(counts.max()), np.dtype("f4")).reshape(len(rows), -1)
            for row, start, count, wave in zip(rows.tolist(), starts.tolist(), counts, block):
                self._crops.read(row, rate, start, wave[:count])
            waves: Any = block.view(np.uint8)
            if counts.min() < counts.max():
                waves = [wave[: 4 * count] for wave, count in zip(waves, counts)]
            columns["wave"] = waves, counts.tolist()
        columns["wave_start"] = starts
        return self.schema, {name: columns[name] for name in names}

    def empty(self, count: int, dtype: np.dtype[Any]) -> np.ndarray:
        return self._pool.take(count, dtype)

    def __repr__(self) -> str:
        return f"<WaveDataset: {len(self):,} items at {self.sample_rate:,} Hz>"
