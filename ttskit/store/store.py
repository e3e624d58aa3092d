"""A store: prepared items on disk, as a map-style dataset."""

import copy
import functools
import hashlib
import itertools
import json
import os
from collections import UserList
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ttskit import text
from ttskit.corpus.selection import Selectable
from ttskit.corpus.voices import find_renames
from ttskit.errors import DataError, require
from ttskit.fields import PITCH_FIELDS, HasSource, Item, frame_field
from ttskit.files import StrPath, local_path
from ttskit.items import find_pad_values
from ttskit.store.downloading import download
from ttskit.store.mapped import MappedStore, Selection
from ttskit.store.recipe import Recipe
from ttskit.store.shards import is_intact
from ttskit.summaries import format_seconds, summary_html

_OLD_DIGITS, _DIGITS = 16, 20  # of a fingerprint in format versions 1 and 2, which hash differently


class Store(Selectable, HasSource):
    """Items on disk, read through a memory map. `prepare`, `write_store` and `open_store` make one.

    `store[i]` is an item (a dict), and `store["speaker"]` is a column (a NumPy array). A mask, a
    list of indices or a slice selects items: it gives another store, and copies no files.

    >>> import ttskit as tk
    >>> store = tk.write_store("store", [{"id": "a", "tokens": [1, 2]}, {"id": "b", "tokens": [3]}])
    >>> store[1], store.lengths("tokens")
    ({'id': 'b', 'tokens': array([3])}, array([2, 1]))
    >>> store[store.lengths("tokens") > 1]["id"].tolist()
    ['a']
    """

    def __init__(self, mapped: MappedStore, rows: np.ndarray | None = None) -> None:
        self._mapped, self._rows, self._source = mapped, rows, Selection(mapped, rows)

    def __source__(self) -> Selection:
        return self._source

    def _field(self, name: str, *kinds: str) -> str:
        names = self._names(*kinds) if kinds else list(self.fields)
        if name not in names:
            raise KeyError(f"{name!r} is not among the fields that can be used here: {names}")
        return name

    def _names(self, *kinds: str) -> list[str]:
        return [name for name, field in self._mapped.fields.items() if field.kind in kinds]

    def __len__(self) -> int:
        return len(self._mapped.digests if self._rows is None else self._rows)

    def _column(self, name: str) -> np.ndarray:
        values = self._source.values(self._field(name), np.arange(len(self)))
        return np.fromiter(values, object, len(self)) if isinstance(values, list) else values

    def _row(self, row: int) -> Item:
        return self._source.items(np.array([row]))[0]

    def _select(self, rows: np.ndarray) -> "Store":
        return Store(self._mapped, self._source.locate(rows))

    def _ids(self) -> Iterable[Any]:
        """An item without an id is known by its row number in the whole store."""
        return self["id"] if "id" in self.fields else self._source.locate(np.arange(len(self)))

    def _split_keys(self) -> Iterable[Any]:
        """An item without an id is split by a hash of its values, so it keeps its side."""
        if "id" in self.fields:
            return self["id"]
        return self._mapped.digests[self._source.locate(np.arange(len(self)))].tolist()

    def _symbols(self) -> Iterator[Sequence[Any]]:
        """Yield each item's tokens for `describe`, without the blanks between them."""
        if "tokens" not in self.fields:
            yield from super()._symbols()
            return
        tokenizer = self.tokenizer
        table = np.array(tokenizer.symbols if tokenizer else (), object)
        real = slice(1, None, 2) if tokenizer and tokenizer.blank else slice(None)
        for start in range(0, len(self), 4096):
            for ids in self[start : start + 4096]["tokens"]:
                yield (table[ids[real]] if tokenizer else ids.ravel()).tolist()

    def to_pandas(self) -> Any:
        """Return a pandas `DataFrame` of the fields, with `NAME_lengths` in place of each array."""
        arrays = self._names("array")
        columns = {name: self[name] for name in self.fields if name not in arrays}
        columns |= {f"{name}_lengths": self.lengths(name) for name in arrays}
        return require("pandas", "to_pandas").DataFrame(columns)

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Item]:
        items = _LazyItems.__new__(_LazyItems)
        items.store = self[indices]
        return items

    def __iter__(self) -> Iterator[Item]:
        return (self[index] for index in range(len(self)))

    @property
    def path(self) -> Path | tuple[Path, ...]:
        """The folder, or the folders of stores opened as one."""
        folders = self._mapped.folders
        return folders[0] if len(folders) == 1 else tuple(folders)

    @property
    def fields(self) -> tuple[str, ...]:
        """The keys of an item."""
        return tuple(self._mapped.fields)

    @property
    def recipe(self) -> Recipe:
        """How the features were made, as plain JSON. Save it in a checkpoint."""
        return copy.deepcopy(self._mapped.recipe)

    @property
    def pad_values(self) -> dict[str, float]:
        """What each sequence is padded with, where that is not 0."""
        return find_pad_values(self._mapped.schema)

    @property
    def tokenizer(self) -> text.Tokenizer | None:
        """The tokenizer behind `tokens`, or None if the recipe names none."""
        recipe = self.recipe
        return text.tokenizer(recipe, g2p=self._mapped.pretrained) if recipe.get("text") else None

    @property
    def skipped(self) -> list[str]:
        """A message for each row that `prepare(errors="skip")` left out."""
        return [message for manifest in self._mapped.manifests for message in manifest["skipped"]]

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the selected items in order, wherever their files lie.

        For `prepare`'s items it covers their inputs and the recipe, so any CPU gives the same.
        """
        return self._hash(self._mapped.origins)

    def _hash(self, digests: np.ndarray) -> str:
        digests = digests if self._rows is None else digests[self._rows]
        old = all(manifest["version"] == 1 for manifest in self._mapped.manifests)
        return hashlib.sha256(digests.data).hexdigest()[: _OLD_DIGITS if old else _DIGITS]

    def lengths(self, field: str) -> np.ndarray:
        """Return int64 (items,): each item's length in `field`, without reading the features."""
        return self._source.lengths(self._field(field, "array"))

    def stats(self, field: str, *, by_band: bool = False) -> tuple[Any, Any]:
        """Return the mean and standard deviation of `field` over the selected items.

        They are floats, or with `by_band` float32 arrays (C,). Unvoiced pitch (0) is left out.
        """
        self._field(field, "array", "number")
        count, mean, squares = 0, 0.0, 0.0
        for rows in np.array_split(np.arange(len(self)), len(self) // 16 + 1) if len(self) else ():
            values = self._source.values(field, rows)
            values = np.concatenate(values, dtype=float) if isinstance(values, list) else values
            values = values[values != 0] if field in PITCH_FIELDS else values
            values = values if by_band else values.ravel()
            if n := len(values):  # Chan's update, which stays exact far from zero
                shift, count = values.mean(0) - mean, count + n
                mean += shift * n / count
                squares += values.var(0) * n + shift**2 * n * (count - n) / count
        if count == 0:
            raise DataError(f"The selected items have no values of {field!r}. Select more items.")
        std = np.sqrt(squares / count)
        return (np.float32(mean), np.float32(std)) if by_band else (float(mean), float(std))

    def verify(self) -> None:
        """Read every file, and raise `DataError` naming those that do not match their checksum."""
        files = self._mapped.files
        if bad := [str(path) for path, data in files.items() if not is_intact(path, data)]:
            raise DataError(
                f"These files do not match their checksums: {', '.join(bad)}. "
                "Delete them and run prepare or write_store again, which remakes only these."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        rows = slice(len(self)) if self._rows is None else self._rows
        folders = [str(folder) for folder in self._mapped.folders]
        return _reopen, (folders, self._hash(self._mapped.digests), rows)

    def _facts(self) -> list[str]:
        facts = [f"{len(self):,} items"]
        if "seconds" in self._names("number"):
            facts.append(format_seconds(np.nansum(self["seconds"])))
        if frames := frame_field(self._names("array")):
            facts.append(f"{self.lengths(frames).sum():,} steps of {frames}")
        return facts

    def __repr__(self) -> str:
        return f"<Store: {', '.join(self._facts())}>"

    def _repr_html_(self) -> str:
        rows = []
        for name in self._names("array") if len(self) else ():
            field, lengths = self._mapped.fields[name], self.lengths(name)
            shape = " × ".join(map(str, [f"{lengths.min():,} to {lengths.max():,}", *field.shape]))
            pad = f"{self.pad_values.get(name, 0):.4g}"
            rows.append({"sequence": name, "shape": shape, "stored": field.dtype, "pad": pad})
        others = [name for name in self.fields if name not in self._names("array")]
        return summary_html("Store", self._facts(), rows, [{"other fields": ", ".join(others)}])


class _LazyItems(UserList[Item], HasSource):
    """A list of items that are read on first use. Until then, `collate` can read by column."""

    store: Store | None = None

    def __getattr__(self, name: str) -> Any:
        if name != "data" or self.store is None:
            raise AttributeError(name)
        self.data = self.store._source.items(np.arange(len(self.store)))
        return self.data

    def __len__(self) -> int:
        return len(self.data if "data" in vars(self) or self.store is None else self.store)

    def __source__(self) -> Selection | None:
        return None if "data" in vars(self) else source_of(self.store)


def source_of(data: object) -> Selection | None:
    """Return the mapped rows behind a store, or None for anything else."""
    return data._source if isinstance(data, Store) else None


def has_fingerprint(data: Any, saved: str) -> bool:
    """Tell whether a dataset has a fingerprint. Earlier releases hashed the items' values."""
    if saved == data.fingerprint:
        return True
    if not isinstance(data, Store):  # its own is that of the store inside it, then its settings
        inside, (head, _, settings) = getattr(data, "_store", None), saved.partition(" ")
        alike = isinstance(inside, Store) and data.fingerprint.endswith(f" {settings}")
        return alike and has_fingerprint(inside, head)
    if len(saved) != _OLD_DIGITS or len(data.fingerprint) == _OLD_DIGITS:
        return saved == data._hash(data._mapped.digests)
    whole = hashlib.sha256()  # of each item's SHA-256, so the features are read once
    for item in data:
        digest = hashlib.sha256()
        for name, field in data._mapped.fields.items():
            value = json.dumps(item[name]) if field.kind == "json" else item[name]
            if field.dtype:
                array = np.array(value, "int64" if "int" in field.dtype else field.dtype)
                digest.update(f"{name}{array.shape}".encode() + array.tobytes())
            elif name != "audio":
                digest.update(f"{name}{value!a}".encode())
        whole.update(digest.digest()[:8])
    return saved == whole.hexdigest()[:_OLD_DIGITS]


def open_store(paths: StrPath | Iterable[StrPath]) -> Store:
    """Open a store's folder, or several as one store, in the order given.

    A URL that fsspec reads, such as `s3://bucket/store`, is first copied into the cache.

    >>> import ttskit as tk
    >>> _ = tk.write_store("may", [{"tokens": [1]}]), tk.write_store("june", [{"tokens": [2]}])
    >>> len(open_store(["may", "june"]))
    2
    """
    given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not given or not all(isinstance(path, str | os.PathLike) for path in given):
        raise ValueError("open_store takes one or more folders, such as each store's .path.")
    folders = [download(str(x)) if "://" in str(x) else local_path(x).resolve() for x in given]
    mapped = MappedStore(folders)
    if len(folders) > 1 and "voice_id" in mapped.fields:
        _check_voices(folders)
    return Store(mapped)


def _check_voices(folders: list[Path]) -> None:
    """Refuse stores in which one numbered speaker is two people, since they would share an id."""
    for first, second in itertools.combinations(map(open_store, folders), 2):
        if renames := find_renames(first, second):
            raise DataError(
                f"{min(renames)} of {second.path} is not that of {first.path}: they were found by "
                "separate calls. Join the corpora with + or concat, and then prepare them."
            )


def _reopen(folders: list[str], fingerprint: str, rows: np.ndarray | slice) -> Store:
    store = open_store(folders)
    if isinstance(rows, slice):
        store = store if rows.stop == len(store) else store[rows]
    elif rows.max(initial=-1) < len(store):
        store = store[rows]
    if store._hash(store._mapped.digests) != fingerprint:
        raise DataError(
            f"The store in {', '.join(folders)} was replaced after this object was made. "
            "Open it again with open_store."
        )
    return store
