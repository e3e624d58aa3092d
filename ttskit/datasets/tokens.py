"""Codec tokens on disk, one file an utterance, listed in a JSON manifest."""

import os
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch

from ttskit.checkpoints import load_tensors
from ttskit.datasets.base import FileDataset, load_array
from ttskit.errors import DataError, located
from ttskit.fields import Item
from ttskit.files import StrPath, read_json_records
from ttskit.text import Tokenizer, tokenizer

_KEYS = {"token_path": str, "text": str, "n_tokens": int}
Entry = tuple[str, dict[str, Any]]  # where it stands, and what it says


def read_manifest(path: StrPath, encoding: str | None = None) -> list[Entry]:
    """Return a manifest's entries, each with a `token_path`, a `text` and `n_tokens`."""
    entries = []
    for number, record in read_json_records(path, encoding=encoding):
        where, frames = f"{path}, entry {number}", record.get("n_tokens")
        if isinstance(frames, float) and frames.is_integer():  # as pandas writes counts
            record["n_tokens"] = int(frames)
        for key, kind in _KEYS.items():
            if type(record.get(key)) is not kind or (kind is int and not 0 <= record[key] < 2**31):
                wanted = "the number of frames" if kind is int else "a string"
                raise DataError(f"{where}: {key} is {record.get(key)!r:.40}. Make it {wanted}.")
        entries.append((where, record))
    return entries


def load_codes(entry: Entry, folders: Sequence[str]) -> tuple[np.ndarray, str]:
    """Return an entry's codes as int64, and their file: the first that the folders hold."""
    where, name = entry[0], entry[1]["token_path"]
    paths = [os.path.join(f, each) for each in (name, name.replace("\\", "/")) for f in folders]
    path = next(filter(os.path.isfile, paths), paths[0])
    if path.lower().endswith(".npy") or not os.path.isfile(path):
        codes = load_array(path, where)
    elif isinstance(saved := load_tensors(path), torch.Tensor):
        codes = (saved.double() if saved.is_floating_point() else saved).numpy(force=True)
    else:
        raise DataError(f"{where}: {path} holds a {type(saved).__name__}. Save one tensor in it.")
    if codes.dtype.kind not in "iu" and (codes.dtype.kind != "f" or (codes % 1).any()):
        raise DataError(f"{where}: {path} holds values that are not whole numbers. Save the codes.")
    return codes.astype(np.int64), path


class TokenTTSDataset(FileDataset):
    """Items of `id`, `text`, `tokens` (N,), `codes` (T, K) and the manifest's further keys.

    The manifest is a JSON array or JSON Lines of `token_path`, `text` and `n_tokens`, the frames.
    Each path names a `.pt` or `.npy` file of shape (T,), (T, K) or (K, T). It is looked for beside
    the manifest, then in the working folder. `text` is a tokenizer or its name. With
    `codebook_size`, a code outside the codebook is an error.
    Entries over either limit are left out, with a warning, and listed in `skipped`.

    >>> torch.save(torch.zeros(8, 75, dtype=torch.int16), "a.pt")
    >>> np.savetxt("all.jsonl", ['{"token_path": "a.pt", "text": "Hi", "n_tokens": 75}'], "%s")
    >>> TokenTTSDataset("all.jsonl")[0]["codes"].shape
    (75, 8)
    """

    def __init__(
        self,
        manifest: StrPath,
        *,
        text: str | Tokenizer | Mapping[str, Any] = "bytes",
        codebook_size: int | None = None,
        max_item_frames: int | None = None,
        max_item_tokens: int | None = None,
        encoding: str | None = None,
    ) -> None:
        self._entries = read_manifest(manifest, encoding)
        self._folders = os.path.dirname(os.path.abspath(manifest)), os.getcwd()
        self._size = codebook_size
        self.tokenizer, texts, self._tokens = tokenizer(text), [], []
        for where, record in self._entries:
            with located(where):
                texts.append(self.tokenizer.split(record["text"].strip()))
                if not record["n_tokens"]:
                    raise DataError("n_tokens is 0. Remove the entry.")
        if self.tokenizer.is_new:
            self.tokenizer = self.tokenizer.extend(chain.from_iterable(texts))
        for (where, _), symbols in zip(self._entries, texts):
            with located(where):
                self._tokens.append(np.array(self.tokenizer.look_up(symbols), np.int32))
        self._tables = {"text.symbols": tuple(self.tokenizer.symbols)}
        records = [record for _, record in self._entries]
        extras = (key for record in records for key in record if key not in _KEYS)
        self.fields = tuple(dict.fromkeys(["id", "text", "tokens", "codes", *extras]))
        super().__init__(
            manifest,
            [str(record.get("id", record["token_path"])) for record in records],
            {"tokens": list(map(len, self._tokens)), "codes": [r["n_tokens"] for r in records]},
            {"codes": max_item_frames, "tokens": max_item_tokens},
        )

    def _read(self, row: int) -> np.ndarray:
        """Return a row's checked codes with two axes, in their stored order."""
        where, record = self._entries[row]
        stored, path = load_codes(self._entries[row], self._folders)
        codes = stored.reshape(-1, 1) if stored.ndim == 1 else stored
        while codes.ndim > 2 and len(codes) == 1:  # the batch axes that encoders leave
            codes = codes[0]
        if codes.ndim != 2 or record["n_tokens"] not in codes.shape or not codes.size:
            raise DataError(
                f"{where}: n_tokens is {record['n_tokens']}, but {path} has shape {stored.shape}. "
                "Make n_tokens the number of frames, or encode the clip again."
            )
        if len(outside := codes[(codes < 0) | (codes >= (self._size or np.inf))]):
            raise DataError(
                f"{where}: {path} holds code {outside[0]}, outside a codebook of "
                f"{self._size or 'any size'}. Check codebook_size, or encode the clip again."
            )
        return codes

    def _codes(self, row: int) -> np.ndarray:
        """Return a row's codes with time first."""
        codes = self._read(row)
        # A square file does not show which axis is time, so the next file that does decides.
        others = ((other, self._read(other)) for other in map(int, self._rows))
        for other, sample in chain([(row, codes)], others):
            if sample.shape[0] != sample.shape[1]:
                codes = codes if len(sample) == self._entries[other][1]["n_tokens"] else codes.T
                break
        return np.ascontiguousarray(codes)

    def _value(self, name: str, row: int) -> Any:
        """Return one field of a row. Only `codes` opens its file."""
        record = self._entries[row][1]
        own = {"id": self._ids[row], "text": record["text"].strip(), "tokens": self._tokens[row]}
        return self._codes(row) if name == "codes" else own.get(name, record.get(name))

    def _load(self, row: int) -> Item:
        return {name: self._value(name, row) for name in self.fields}
