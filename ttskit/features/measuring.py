"""`measure`: a value for each row of a corpus, cached by the audio's content."""

import json
import warnings
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ttskit.audio.identity import Content, hash_sources
from ttskit.corpus import Corpus
from ttskit.corpus.table import STRINGS, TIMES, at_row, spans_of
from ttskit.errors import DataError, check_choice
from ttskit.features import driver
from ttskit.features.driver import FROM_AUDIO, Extractors, Task
from ttskit.features.extractors import NO_KEY, Extractor, Feature, from_feature
from ttskit.fields import Item
from ttskit.memo import Memo
from ttskit.parallel import progress


def measure(
    corpus: Corpus,
    features: Mapping[str, Feature],
    *,
    workers: int | None = None,
    errors: str = "raise",
) -> Corpus:
    """Return the corpus with a new column for each `Feature`. Each clip is decoded once.

    A feature with no `sample_rate` gets each wave at its own rate. One with a `cache_key` is
    computed once for each sound, even if the file is later moved or copied. `workers` counts the
    decoding threads. With `errors="skip"`, a row that fails has no values (NaN for a number).

    >>> import ttskit as tk
    >>> peak = tk.Feature(lambda wave: abs(wave).max(), cache_key="1")
    >>> corpus = measure(tk.demo_corpus()[:3], {"peak": peak})
    >>> len(corpus[corpus["peak"] > 0.01])
    3
    """
    check_choice("errors", errors, ("raise", "skip"))
    if not isinstance(corpus, Corpus) or not isinstance(features, Mapping):
        raise TypeError("measure takes a Corpus and a dict: measure(corpus, {'name': feature}).")
    for name in (name for name in features if not isinstance(name, str) or name in STRINGS + TIMES):
        raise ValueError(f"A feature cannot be named {name!r}. Choose a word of your own.")
    extractors = {name: from_feature(name, feature) for name, feature in features.items()}
    mode = "keep" if errors == "skip" else "raise"
    found = measure_clips(corpus, extractors, errors=mode, workers=workers)
    rows = enumerate(zip(*found.values()))
    if faults := {row: last for row, (*_, last) in rows if isinstance(last, DataError)}:
        warnings.warn(
            f"Could not measure {len(faults):,} of {len(corpus):,} rows. "
            f"The first: {at_row(corpus, *min(faults.items()))}",
            stacklevel=2,
        )
    return corpus.with_columns(**{name: _column(values) for name, values in found.items()})


def _column(values: list[Any]) -> Any:
    shapes = {None if isinstance(value, DataError) else value.shape for value in values}
    if len(shapes) == 1 and None not in shapes and values[0].ndim < 2:
        return np.stack(values)  # numbers, or vectors of one size
    if shapes <= {(), None}:
        return [np.nan if isinstance(value, DataError) else float(value) for value in values]
    return [None if isinstance(value, DataError) else value.tolist() for value in values]


def measure_clips(
    corpus: Corpus,
    extractors: Extractors,
    inputs: Mapping[str, Sequence[Any]] | None = None,
    *,
    errors: str = "raise",
    workers: int | None = None,
    label: str = "Measuring",
) -> dict[str, list[Any]]:
    """Return each extractor's value for each row, computing only what the cache lacks.

    An extractor may need a column of the corpus, or of `inputs`, whose values are like JSON's.
    With `errors="keep"`, a `DataError` stands in place of the value that failed, and of the row's
    values from all later extractors. An input may be such an error too.
    """
    spans = spans_of(corpus)
    contents = hash_sources((span[0] for span in spans), workers)
    needed = {need for each in extractors.values() for need in each.needs} - FROM_AUDIO
    columns = {name: corpus[name] for name in needed.intersection(corpus.columns) - {*extractors}}
    columns |= inputs or {}
    rows, stamps, faults = {}, {}, dict[int, DataError]()
    for row, span in enumerate(spans):
        if isinstance(content := contents[span[0]], Content):
            given = {name: column[row] for name, column in columns.items()}
            stand_ins = {name: driver.digest_json(value) for name, value in given.items()}
            rows[row] = span, given, stand_ins | dict.fromkeys(FROM_AUDIO, content.sound(span))
            stamps[row] = content.size, content.modified
        elif errors == "raise":
            raise at_row(corpus, row, content)
        else:
            faults[row] = content
    extractors = {name: _fit(each, rows, workers) for name, each in extractors.items()}
    keys = dict(zip(rows, driver.find_keys(extractors, (each[2] for each in rows.values()))))
    lasting, tasks, twins = _find_lasting(extractors), dict[object, Task](), {}
    cached = recall([each[name] for each in keys.values() for name in lasting])
    with Memo("measures") as memo:
        values = {row: dict.fromkeys(extractors, fault) for row, fault in faults.items()}
        for row, (span, given, _) in rows.items():
            values[row] = {name: cached[k] for name, k in keys[row].items() if k in cached}
            if lacking := {n: keys[row][n] for n in _find_lacking(extractors, values[row])}:
                task = Task(row, span, stamps[row], lacking, given, values[row])
                twins[row] = tasks.setdefault((span, *keys[row].values()), task).row
        done = driver.run(extractors, list(tasks.values()), workers)
        with closing(done), progress(label, len(tasks)) as bar:
            for task in done:
                found = {name: v for name, v in task.values.items() if extractors[name].keep}
                for name in task.keys.keys() & lasting:
                    if not isinstance(found[name], DataError):
                        memo.put(task.keys[name], data := _encode(found[name]))
                        found[name] = _decode(data)  # just what a later call will get
                if task.fault and errors == "raise":
                    raise at_row(corpus, task.row, task.fault) from task.fault.__cause__
                values[task.row] = _spread_fault(extractors, found) if task.fault else found
                bar.update()
    in_order = [values[twins.get(row, row)] for row in range(len(spans))]
    return {name: [row[name] for row in in_order] for name in extractors if extractors[name].keep}


def recall(keys: Sequence[bytes]) -> dict[bytes, Any]:
    """Return the cached value of each key that has one."""
    return {key: _decode(data) for key, data in Memo("measures").get(keys).items()} if keys else {}


def _fit(extractor: Extractor, rows: Mapping[int, Any], workers: int | None) -> Extractor:
    """Let an extractor learn, if it does. If it cannot, each row fails with the reason."""
    if not extractor.fit or extractor.learnt:
        return extractor
    whole = [r for r in rows.values() if not any(isinstance(v, DataError) for v in r[1].values())]
    try:
        return driver.fit(extractor, whole, workers or None)
    except DataError as error:
        return replace(extractor, compute=partial(_raise, error), version=NO_KEY)


def _raise(error: DataError, *_: object) -> None:
    raise error


def _spread_fault(extractors: Extractors, values: Item) -> Item:
    """Put a row's first fault in place of its later values, even those that were cached."""
    names = list(extractors)
    first = next(name for name in names if isinstance(values.get(name), DataError))
    return values | dict.fromkeys(names[names.index(first) :], values[first])


def _find_lasting(extractors: Extractors) -> list[str]:
    """Return the extractors whose values are cached: none that depends on an unnamed model."""
    passing: set[str] = set()
    for name, extractor in extractors.items():
        if extractor.version == NO_KEY or not passing.isdisjoint(extractor.needs):
            passing |= {name, f"{name}_length"}
    return [name for name, each in extractors.items() if each.keep and name not in passing]


def _find_lacking(extractors: Extractors, known: Item) -> list[str]:
    """Return the values to compute: those that are not known, and the steps that they need."""
    lacking, needed = list[str](), set[str]()
    for name in reversed(list(extractors)):
        if name not in known and (extractors[name].keep or name in needed):
            lacking.insert(0, name)
            needed.update(need.removesuffix("_length") for need in extractors[name].needs)
    return lacking


def _encode(value: Any) -> bytes:
    """Return JSON, or for an array its type and shape, a zero byte and its numbers."""
    if isinstance(value, np.ndarray):
        return json.dumps([value.dtype.str, value.shape]).encode() + b"\0" + value.tobytes()
    return json.dumps(value, default=lambda number: number.tolist()).encode()


def _decode(data: bytes) -> Any:
    head, is_array, numbers = data.partition(b"\0")
    value = json.loads(head.decode())
    return np.frombuffer(bytearray(numbers), value[0]).reshape(value[1]) if is_array else value
