"""A corpus's rows before their audio is decoded: tokens, id tables and each value's key."""

import contextlib
import hashlib
import json
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from ttskit import audio
from ttskit.audio.identity import Content, hash_sources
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
        workers: int | None,
        executor: Executor | None,
    ) -> None:
        self.workers, self.executor = workers or None, executor
        self.corpus, self.extractors, self.tokenizer, self.skip = corpus, extractors, text, skip
        taken = [*extractors, *["tokens"] * bool(text)]
        self.table, self.json_columns = passed_columns(corpus, taken)
        self.spans = spans_of(corpus)
        self.faults: list[str] = []
        self.inputs: dict[int, Item] = {}  # each usable row's "symbols" and "timing"
        self.contents: dict[str, Content] = {}  # of each source that can be read
        self.keys: dict[int, Keys] = {}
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
        """Return the recipe. Its tables begin with those of `base`, unless `settings` fix them."""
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
            recipe.setdefault(f"{column}s", known + sorted(names.difference(known)))
        return json.loads(json.dumps(recipe))

    def digest_rows(self, table: pa.Table) -> str:
        """Hash some of the corpus's columns, with its symbols and timings."""
        starts = range(0, len(table), 4096)
        tables = [digest_json(table.slice(first, 4096).to_pydict()) for first in starts]
        return digest_json(tables, self.json_columns, [_keys(i) for i in self.inputs.values()])

    def check_rows(self, recipe: Recipe) -> None:
        """Reject the rows that the tables have no id for. Then hash the others' audio."""
        table = tokenizer(recipe) if self.tokenizer else None
        speakers, known = self.corpus["speaker"], set(recipe["speakers"])
        for row, inputs in list(self.inputs.items()):
            try:
                if table:
                    table.check(inputs["symbols"])
                if speakers[row] not in known:
                    raise DataError(f"The speaker {speakers[row]!r} is not in speakers=. Add it.")
            except DataError as error:
                self.reject(row, error)
                del self.inputs[row]
        sources = (self.spans[row][0] for row in self.inputs)
        contents = hash_sources(sources, self.workers, self.executor)
        self.contents = {name: each for name, each in contents.items() if isinstance(each, Content)}
        for row in list(self.inputs):
            if isinstance(fault := contents[self.spans[row][0]], DataError):
                self.reject(row, fault)
                del self.inputs[row]
        self.require_a_row(bool(self.inputs))

    def require_a_row(self, any_left: bool) -> None:
        if not any_left:
            count, first = len(self.corpus), self.faults[0]
            raise DataError(f"None of the {count:,} rows is usable. The first: {first}")

    def fit(self, saved: str | None) -> str:
        """Give the extractor of durations its aligner, `saved` or else newly learnt, as JSON."""
        extractor = replace(self.extractors["durations"], learnt=saved)
        if not saved:
            rows = [(self.spans[i], self.inputs[i], self.stand_ins(i)) for i in self.inputs]
            extractor = driver.fit(extractor, rows, self.workers)
        self.extractors["durations"] = extractor
        return str(extractor.learnt)

    def find_keys(self) -> None:
        stand_ins = map(self.stand_ins, self.inputs)
        self.keys = dict(zip(self.inputs, driver.find_keys(self.extractors, stand_ins)))

    def stand_ins(self, row: int) -> Item:
        """Return a plain value for each of a row's inputs, to make its keys from."""
        span = self.spans[row]
        return _keys(self.inputs[row]) | {"audio": self.contents[span[0]].sound(span), "rate": None}

    def stamp(self, row: int) -> tuple[int, int]:
        """Return the size and modification time of a row's file."""
        return self.contents[self.spans[row][0]][1:]

    def items(self, recipe: Recipe) -> Iterator[Item]:
        """Yield the fields of each usable row that no audio goes into: its columns and its ids."""
        table = tokenizer(recipe) if self.tokenizer else None
        ids = {c: {n: i for i, n in enumerate(recipe[f"{c}s"])} for c in ("speaker", "language")}
        items = (item for batch in self.table.to_batches(1024) for item in batch.to_pylist())
        for row, item in enumerate(items):
            if inputs := self.inputs.get(row):
                item |= {f"{column}_id": ids[column][item[column]] for column in ids}
                if table:
                    item["tokens"] = np.array(table.look_up(inputs["symbols"]), np.int32)
                yield item

    def estimate_seconds(self, rows: Sequence[int]) -> dict[int, float]:
        """Return the rows' lengths, from their times or else their files' sizes."""
        sharers = Counter(audio.source_file(source) for source in self.contents)
        seconds, sizes = {}, defaultdict[str, dict[int, float]](dict)
        for row in rows:
            source, start, end = self.spans[row]
            if end is not None:
                seconds[row] = end - (start or 0)
            else:
                size = self.contents[source].size / sharers[file := audio.source_file(source)]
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


def digest_keys(rows: dict[int, Keys]) -> str:
    joined = b"".join(key for keys in rows.values() for key in keys.values())
    return hashlib.sha256(joined).hexdigest()
