"""A corpus's rows before their audio is read: tokens, id tables and each value's key."""

import contextlib
import hashlib
import json
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from ttskit import audio
from ttskit.audio import identity
from ttskit.corpus import Corpus
from ttskit.corpus.table import at_row, spans_of
from ttskit.errors import DataError
from ttskit.features import driver
from ttskit.features.driver import Keys, digest_json
from ttskit.features.durations import Timings
from ttskit.features.extractors import Extractor
from ttskit.fields import STANDARD_FIELDS, Item
from ttskit.parallel import progress
from ttskit.store.recipe import Recipe
from ttskit.text import Tokenizer, tokenizer

_SAMPLE = 16  # headers of each kind of file, from which the others' lengths are estimated


def passed_columns(corpus: Corpus, taken: Collection[str]) -> tuple[pa.Table, tuple[str, ...]]:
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
        if reserved or (name in STANDARD_FIELDS and not is_array):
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


class Job:
    """One call of `prepare`. Texts are split on every call, since the id tables come from them."""

    def __init__(
        self,
        corpus: Corpus,
        extractors: dict[str, Extractor],
        text: Tokenizer | None,
        timings: Timings | None,
        skip: bool,
    ) -> None:
        self.corpus, self.extractors, self.tokenizer, self.skip = corpus, extractors, text, skip
        taken = [*extractors, *["tokens"] * bool(text)]
        self.table, self.json_columns = passed_columns(corpus, taken)
        self.spans = spans_of(corpus)
        self.faults: list[str] = []
        self.inputs: dict[int, Item] = {}  # each usable row's "symbols" and "timing"
        self.labels: dict[int, Item] = {}  # its speaker's, language's and tokens' ids
        self.keys: dict[int, Keys] = {}
        self.stamps = {source: stamp(source) for source in {span[0] for span in self.spans}}
        with progress("Reading texts", len(corpus)) as bar:
            for row, said in enumerate(zip(corpus["text"], corpus["language"])):
                try:
                    timing = timings and timings.read(row)
                    found: Any = (timing and timing.symbols) or (text and text.split(*said))
                    symbols = tuple(map(sys.intern, map(str, found or ())))
                    self.inputs[row] = {"symbols": symbols, "timing": timing}
                except DataError as error:
                    self.reject(row, error)
                bar.update()

    def reject(self, row: int, error: DataError) -> None:
        """Raise a row's fault, or note that the row is left out."""
        if not self.skip:
            raise at_row(self.corpus, row, error) from error.__cause__
        self.faults.append(str(at_row(self.corpus, row, error)))

    def learn_tables(self, settings: Recipe, base: Recipe) -> Recipe:
        """Return the recipe, with what is new appended to the tables of `base` in sorted order."""
        recipe = settings | {"text": None}
        if text := self.tokenizer:
            if base.get("text") and base["text"]["name"] == text.name:
                text = text.inherit(base["text"])
            seen = set().union(*(inputs["symbols"] for inputs in self.inputs.values()))
            languages = self.corpus["language"][list(self.inputs)]
            recipe["text"] = text.extend(seen, languages).to_recipe()
        for column in ("speaker", "language"):
            known = base.get(f"{column}s", [])
            names = set(self.table[column].unique().to_pylist())
            recipe[f"{column}s"] = known + sorted(names.difference(known))
        return json.loads(json.dumps(recipe))

    def digest_rows(self) -> str:
        """Hash all that the corpus says of its rows, which leaves out the audio files."""
        starts = range(0, len(self.table), 4096)
        tables = [digest_json(self.table.slice(first, 4096).to_pydict()) for first in starts]
        return digest_json(tables, self.json_columns, [_keys(i) for i in self.inputs.values()])

    def fit(self, saved: str | None, workers: int | None) -> str:
        """Give the extractor of durations its aligner, `saved` or else newly learnt, as JSON."""
        extractor = replace(self.extractors["durations"], learnt=saved)
        if not saved:
            rows = [
                (self.spans[row], each, self._stand_ins(row)) for row, each in self.inputs.items()
            ]
            extractor = driver.fit(extractor, rows, workers or None)
        self.extractors["durations"] = extractor
        return str(extractor.learnt)

    def find_keys(self, recipe: Recipe) -> None:
        """Give each row its ids, and each of its values a key."""
        table = tokenizer(recipe) if self.tokenizer else None
        ids = {c: {n: i for i, n in enumerate(recipe[f"{c}s"])} for c in ("speaker", "language")}
        names = {column: self.corpus[column] for column in ids}
        for row, inputs in self.inputs.items():
            labels: Item = {f"{c}_id": ids[c][names[c][row]] for c in ids}
            try:
                if table:
                    labels["tokens"] = np.array(table.look_up(inputs["symbols"]), np.int32)
                self.labels[row] = labels
            except DataError as error:
                self.reject(row, error)
        keyed = {name: _as_released(each) for name, each in self.extractors.items()}
        self.keys = dict(
            zip(self.labels, driver.find_keys(keyed, map(self._stand_ins, self.labels)))
        )

    def _stand_ins(self, row: int) -> Item:
        span = self.spans[row]
        return _keys(self.inputs[row]) | {"audio": (span, self.stamps[span[0]]), "rate": None}

    def digest_keys(self) -> str:
        return hashlib.sha256(
            b"".join(k for row in self.keys.values() for k in row.values())
        ).hexdigest()

    def items(self) -> Iterator[Item]:
        """Yield the fields of each usable row that no audio goes into."""
        items = (item for batch in self.table.to_batches(1024) for item in batch.to_pylist())
        return (item | self.labels[row] for row, item in enumerate(items) if row in self.labels)

    def estimate_seconds(self, rows: Sequence[int]) -> dict[int, float]:
        """Return the rows' lengths, from their times or else their files' sizes."""
        sharers = Counter(audio.source_file(source) for source in self.stamps)
        seconds, sizes = {}, defaultdict[str, dict[int, float]](dict)
        for row in rows:
            source, start, end = self.spans[row]
            if end is not None:
                seconds[row] = end - (start or 0)
            else:
                size = (self.stamps[source] or (0,))[0] / sharers[file := audio.source_file(source)]
                sizes[os.path.splitext(file)[1]][row] = size
        for alike in sizes.values():
            length, size = 1e-9, 1e-4  # with no readable header, 100 kB a second
            for row in list(alike)[:: -(-len(alike) // _SAMPLE)]:
                with contextlib.suppress(DataError):  # it is reported when the clip is decoded
                    samples, rate, _ = audio.read_header(self.spans[row][0])
                    length, size = length + samples / rate, size + alike[row]
            seconds |= {row: each * length / size for row, each in alike.items()}
        return seconds


def _keys(inputs: Item) -> dict[str, Any]:
    timing = inputs["timing"]
    return {"symbols": "\x1f".join(inputs["symbols"]), "timing": timing and timing.key}


def _as_released(extractor: Extractor) -> Extractor:
    """Return an extractor with the key that stores of format version 2 give it."""
    if str(extractor.version).startswith("key "):
        return replace(extractor, settings=None)
    return replace(extractor, version=1) if extractor.fit else extractor


def stamp(source: str) -> tuple[int, int] | None:
    """Return the size and modification time of a source's file, or None if it has none."""
    status = identity.stat(source)
    return status and identity.stamp(status)
