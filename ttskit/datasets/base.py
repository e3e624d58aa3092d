"""What the map-style datasets share: the epoch, lengths, limits and reading arrays."""

import operator
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from ttskit.errors import DataError, check_choice
from ttskit.fields import HasSource, Item
from ttskit.files import StrPath
from ttskit.items import Tables, stored_array
from ttskit.summaries import summary_html

# The epoch of the batch being fetched, which reaches a dataset inside a user's own wrapper too.
EPOCH: ContextVar[int] = ContextVar("epoch")


@contextmanager
def during(epoch: int) -> Iterator[None]:
    token = EPOCH.set(epoch)
    try:
        yield
    finally:
        EPOCH.reset(token)


class Indices(list[int]):
    """A batch's indices with their epoch, which a `DataLoader` hands to `__getitems__` intact."""

    __slots__ = ("epoch",)

    def __init__(self, indices: list[int], epoch: int) -> None:
        super().__init__(indices)
        self.epoch = epoch


class EpochDataset(Dataset[Item], HasSource):
    """A dataset that draws something anew in each epoch, such as a prompt or a crop."""

    _epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of `data[i]`. A `Loader` or `BucketSampler` uses its own."""
        self._epoch = operator.index(epoch)

    def __getitems__(self, indices: Sequence[int]) -> list[Item]:
        with during(getattr(indices, "epoch", EPOCH.get(self._epoch))):
            return [self[index] for index in indices]


class FileDataset(Dataset[Item]):
    """The entries of one file that are within the length limits. `skipped` lists the other ids."""

    fields: tuple[str, ...]
    _tables: Tables = {}  # what the ids of `tokens` stand for

    def __init__(
        self,
        path: StrPath,
        ids: Sequence[str],
        lengths: Mapping[str, Any],
        limits: Mapping[str, int | None],
    ) -> None:
        if not ids:
            raise DataError(f"{path} is empty. Write one entry on each line.")
        kept = np.ones(len(ids), bool)
        for field, limit in limits.items():
            if limit is not None:
                kept &= np.asarray(lengths[field]) <= limit
        self._ids, self._rows = ids, np.flatnonzero(kept)
        self._lengths = {field: np.asarray(each, np.int64)[kept] for field, each in lengths.items()}
        self.skipped = [name for name, fits in zip(ids, kept) if not fits]
        if not kept.any():
            raise DataError(f"All {len(ids):,} entries of {path} are too long. Raise the limit.")
        if self.skipped:
            message = (
                f"Left out {len(self.skipped):,} of {len(ids):,} entries of {path} as too long"
            )
            warnings.warn(f"{message}; `.skipped` lists them.", stacklevel=3)

    def _load(self, row: int) -> Item:
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Item:
        row = int(self._rows[index])
        item = {"id": self._ids[row], **self._load(row)}
        return item | {"tokens": stored_array(item["tokens"], np.int64, {}, "", self._tables)}

    def lengths(self, field: str) -> np.ndarray:
        """Return each item's length in a sequence field, as int64, without loading the items."""
        check_choice("field", field, self._lengths)
        return self._lengths[field].copy()

    def _facts(self) -> list[str]:
        skipped = [f"{len(self.skipped):,} left out as too long"] if self.skipped else []
        return [f"{len(self):,} items", *skipped, f"fields: {', '.join(self.fields)}"]

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {', '.join(self._facts())}>"

    def _repr_html_(self) -> str:
        rows = [
            {"field": field, "shortest": each.min(), "longest": each.max(), "total": each.sum()}
            for field, each in self._lengths.items()
        ]
        return summary_html(type(self).__name__, self._facts(), rows)


def load_array(path: StrPath, where: str) -> np.ndarray:
    """Read a `.npy` file of numbers, never a pickle. `where` is the line that names the file."""
    if not os.path.isfile(path):
        raise DataError(f"{where}: {path} is missing. Restore it, or remove the entry.")
    try:
        # Mapping first keeps a damaged header from allocating more than the file holds.
        return np.array(np.lib.format.open_memmap(path, mode="r"))
    except Exception as error:  # a damaged header raises almost anything
        raise DataError(
            f"{where}: {path} is not a whole .npy file of numbers ({error}). Save it again."
        ) from error
