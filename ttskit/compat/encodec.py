"""The EnCodec token dataset: one codebook, texts as UTF-8 bytes, masks that mark the padding."""

import os
import warnings
from collections.abc import Sequence

import torch
from torch.utils.data import DataLoader, Dataset

from ttskit.batching.collators import collate
from ttskit.datasets.tokens import load_codes, read_manifest
from ttskit.errors import DataError
from ttskit.fields import Item
from ttskit.files import StrPath

__all__ = ["TokenTTSDataset", "build_dataloader", "collate_fn"]


class TokenTTSDataset(Dataset[Item]):
    """Items of `tokens` (T,), `text_tokens` (L,), `n_tokens` and `text_len`.

    Entries over `max_tokens` are dropped; texts are cut to `max_text_len` bytes.
    """

    def __init__(
        self, manifest_path: StrPath, max_tokens: int | None = None, max_text_len: int | None = None
    ) -> None:
        entries = read_manifest(manifest_path)
        self.manifest = [r for _, r in entries if max_tokens is None or r["n_tokens"] <= max_tokens]
        self.max_tokens, self.max_text_len = max_tokens, max_text_len
        self._path = os.path.abspath(manifest_path)
        print(f"Dataset: {len(self)} samples loaded")

    def __len__(self) -> int:
        return len(self.manifest)

    def __getitem__(self, idx: int) -> Item:
        record = self.manifest[idx]
        codes, path = load_codes((self._path, record), ["", os.path.dirname(self._path)])
        if codes.shape[:-1] not in ((), (1,)) or not codes.ndim:
            raise DataError(
                f"{path} has shape {codes.shape}, not (frames,) or (1, frames). "
                "For several codebooks use ttskit.TokenTTSDataset."
            )
        text = record["text"].encode()[: self.max_text_len].decode(errors="ignore").encode()
        return {
            "tokens": torch.from_numpy(codes.reshape(-1)),
            "text_tokens": torch.tensor(list(text), dtype=torch.int64),
            "n_tokens": codes.size,
            "text_len": len(text),
        }


def collate_fn(batch: Sequence[Item]) -> dict[str, torch.Tensor]:
    """Return `tokens` (B, T), `text_tokens` (B, L) and their masks, which are True on padding."""
    padded = collate([{key: item[key] for key in ("tokens", "text_tokens")} for item in batch])
    return {
        "tokens": padded["tokens"],
        "text_tokens": padded["text_tokens"],
        "token_mask": ~padded.mask("tokens"),
        "text_mask": ~padded.mask("text_tokens"),
    }


def build_dataloader(
    manifest_path: StrPath,
    batch_size: int = 16,
    num_workers: int = 4,
    shuffle: bool = True,
    *,
    drop_last: bool = True,
    max_tokens: int | None = None,
    max_text_len: int | None = None,
) -> tuple[DataLoader[Item], TokenTTSDataset]:
    """Return a loader of `collate_fn`'s batches, and its dataset."""
    dataset = TokenTTSDataset(manifest_path, max_tokens, max_text_len)
    if not len(dataset):
        raise DataError(f"{manifest_path} has no entry to load. Add some, or raise max_tokens.")
    if drop_last and len(dataset) < batch_size:
        warnings.warn(
            f"{len(dataset)} items give no batch of {batch_size}. Pass drop_last=False.",
            stacklevel=2,
        )
    loader = DataLoader(
        dataset, batch_size, shuffle, num_workers=num_workers, collate_fn=collate_fn,
        pin_memory=True, drop_last=drop_last,
    )  # fmt: skip
    return loader, dataset
