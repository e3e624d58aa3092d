"""A corpus's rows before their audio is read: tokens, id tables and what each depends on."""

import contextlib
import hashlib
import json
import os
import sys
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ttskit.batching.collators import FEATURES, Item
from ttskit.corpus import Corpus, audio
from ttskit.corpus.table import where
from ttskit.errors import DataError
from ttskit.features.text import (
    Tokenizer,
    extend,
    inherit,
    look_up,
    split_text,
    to_recipe,
    tokenizer,
)
from ttskit.parallel import progress
from ttskit.store.extracting import Extractor, Row
from ttskit.store.recipe import Recipe, settings


def digest_json(*parts: Any) -> str:
    text = json.dumps(parts, default=lambda value: getattr(value, "tolist", value.__str__)())
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def passed_columns(corpus: Corpus, taken: Sequence[str]) -> tuple[pa.Table, tuple[str, ...]]:
    """Return the corpus's columns as items hold them, and the names of those kept as JSON."""
    table, columns, as_json = corpus.to_arrow(), {}, []
    for name, column in zip(table.column_names, table.columns):
        unused = name in ("start", "end") and column.null_count == len(column)
        if unused or name in ("seconds", "durations"):  # only checked values get these two names
            continue
        kind, depth = column.type, 0
        while hasattr(kind, "value_type") and not pa.types.is_dictionary(kind):
            kind, depth = kind.value_type, depth + 1
        numeric = pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_()
        is_array = numeric and depth and not column.null_count
        reserved = name in (*taken, "speaker_id", "language_id") or name.endswith("_lengths")
        if reserved or (name in FEATURES and not is_array):
            name = f"corpus_{name}"
        if numeric and not depth and column.null_count:
            column = column.cast(pa.float64(), safe=False).fill_null(np.nan)
        elif not numeric and not depth and not pa.types.is_nested(kind):
            with contextlib.suppress(pa.ArrowException):  # bytes are refused with their row
                column = column.cast(pa.large_string()).fill_null("")
        elif not numeric or column.null_count:
            as_json.append(name)
        columns[name] = column
    return pa.table(columns), tuple(as_json)


@dataclass
class Job:
    """One call's rows, from their texts to the hash of each one's sources."""

    corpus: Corpus
    table: pa.Table
    extractor: Extractor
    tokenizer: Tokenizer | None

    def __post_init__(self) -> None:
        self.texts: dict[int, tuple[tuple[str, ...], Any]] = {}  # row: symbols, timing
        self.contents: list[str] = []  # for each row, a hash that leaves out the audio file
        self.sources: dict[int, str] = {}  # for each sound row, a hash of everything
        self.faults: list[str] = []
        self.ids: dict[str, dict[str, int]] = {}

    @contextlib.contextmanager
    def _at(self, index: int) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            self.faults.append(f"{where(self.corpus, index)}: {error}")
            if not self.extractor.skip:
                raise DataError(self.faults[-1]) from None

    def read_texts(self, timings: Any) -> None:
        """Split every text into symbols. This comes first, as the table is sorted."""
        items = (item for batch in self.table.to_batches(1024) for item in batch.to_pylist())
        with progress("Reading texts", len(self.table)) as bar:
            for index, item in enumerate(items):
                self.contents.append("")
                with self._at(index):
                    timing = timings and timings.read(index)
                    symbols = timing and timing.symbols
                    if self.tokenizer and not symbols:
                        symbols = split_text(self.tokenizer, item["text"])
                    self.texts[index] = tuple(map(sys.intern, map(str, symbols or ()))), timing
                    self.contents[index] = digest_json(item, symbols, timing and timing.key)
                bar.update()

    def learn_tables(self, base: Recipe) -> Recipe:
        """Return the recipe, with what is new appended to the tables of `base` in sorted order."""
        recipe = self.extractor.recipe() | {"text": None}
        if text := self.tokenizer:
            if base.get("text") and base["text"]["name"] == text.name:
                text = inherit(text, base["text"])
            seen = set().union(*(symbols for symbols, _ in self.texts.values()))
            recipe["text"] = to_recipe(extend(text, seen))
        for column in ("speaker", "language"):
            known = base.get(f"{column}s", [])
            names = set(self.table[column].unique().to_pylist())
            recipe[f"{column}s"] = known + sorted(names.difference(known))
        return json.loads(json.dumps(recipe))

    def find_sources(self, recipe: Recipe) -> None:
        self.tokenizer = tokenizer(recipe) if self.tokenizer else None
        self.ids = {
            c: {n: i for i, n in enumerate(recipe[f"{c}s"])} for c in ("speaker", "language")
        }
        codec = self.extractor.codec
        unknowable = codec is not None and not getattr(codec, "cache_key", None)
        nonce = uuid.uuid4() if unknowable else None
        salt = digest_json(settings(recipe), self.extractor.json_columns, nonce)
        copies: Counter[str] = Counter()  # a selection may repeat a row, and each copy is an item
        columns = {name: self.table[name].to_pylist() for name in ("audio", *self.ids)}
        for index in self.texts:
            with self._at(index):
                labels = self._labels(index, {name: columns[name][index] for name in self.ids})
                stamp = _stamp(columns["audio"][index])
                copies[content := self.contents[index]] += 1
                self.sources[index] = digest_json(salt, content, copies[content], labels, stamp)

    def _labels(self, index: int, item: Item) -> Item:
        labels: Item = {f"{column}_id": ids[item[column]] for column, ids in self.ids.items()}
        if self.tokenizer:
            labels["tokens"] = look_up(self.tokenizer, self.texts[index][0])
        return labels

    def rows(self, indices: Sequence[int]) -> list[Row]:
        rows = []
        for index, item in zip(indices, self.table.take(indices).to_pylist()):
            item |= self._labels(index, item)
            symbols = [self.tokenizer.symbols[i] for i in item["tokens"]] if self.tokenizer else []
            at = where(self.corpus, index)
            rows.append(Row(item, self.sources[index], at, symbols, self.texts[index][1]))
        return rows

    def seconds(self, indices: Sequence[int]) -> np.ndarray:
        """Return the rows' lengths. A file that cannot be measured fails here, before the work."""
        try:
            return self.corpus[indices]["seconds"]
        except DataError:
            if not self.extractor.skip:
                raise
        if len(indices) == 1:
            return np.zeros(1)  # its fault is recorded when it is read
        half = len(indices) // 2
        return np.concatenate([self.seconds(indices[:half]), self.seconds(indices[half:])])


def _stamp(source: str) -> tuple[int, int] | None:
    try:
        status = os.stat(audio.source_file(source))
    except (OSError, ValueError):
        return None  # reading it gives the full error
    return status.st_size, status.st_mtime_ns
