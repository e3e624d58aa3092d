"""`measure`: a value for each row of a corpus, cached by the audio's content."""

import json
import warnings
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from ttskit.audio.identity import Content, hash_sources
from ttskit.corpus import Corpus
from ttskit.corpus.table import STRINGS, TIMES, at_row, spans_of
from ttskit.errors import DataError, check_choice
from ttskit.features import driver
from ttskit.features.driver import FROM_AUDIO, Extractors, Task
from ttskit.features.extractors import NO_KEY, Feature, from_feature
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
    spans, extractors = spans_of(corpus), dict(extractors)
    needed = {need for each in extractors.values() for need in each.needs} - FROM_AUDIO
    columns = {name: corpus[name] for name in needed.intersection(corpus.columns) - {*extractors}}
    columns |= inputs or {}
    contents = hash_sources((span[0] for span in spans), workers)
    stand_ins = []  # for each row, what its keys are made from
    for row, span in enumerate(spans):
        content = contents[span[0]]
        sound = content.sound(span) if isinstance(content, Content) else None
        stand_ins.append(dict.fromkeys(FROM_AUDIO, sound))
        for name, column in columns.items():
            value = column[row]
            stand_ins[row][name] = value if isinstance(value, str) else driver.digest_json(value)

    # For a row that cannot be done whole: the first extractor that fails, and why.
    names, stops = list(extractors), dict[int, tuple[int, DataError]]()
    for row, span in enumerate(spans):
        if isinstance(content := contents[span[0]], DataError):
            stops[row] = 0, content
    for at, (name, extractor) in enumerate(extractors.items()):
        for need in (need for need in extractor.needs if need in columns):
            bad = ((row, v) for row, v in enumerate(columns[need]) if isinstance(v, DataError))
            stops = {row: (at, error) for row, error in bad} | stops
        if extractor.fit and extractor.learnt is None:
            rows = [row for row in range(len(spans)) if row not in stops]
            given = [{key: column[row] for key, column in columns.items()} for row in rows]
            sample = [spans[row] for row in rows], given, [stand_ins[row] for row in rows]
            try:
                extractors[name] = driver.fit(extractor, *sample, workers)
            except DataError as error:
                stops |= dict.fromkeys(rows, (at, error))
    if stops and errors == "raise":
        raise at_row(corpus, min(stops), stops[min(stops)][1])

    keys, lasting = list(driver.find_keys(extractors, stand_ins)), _find_lasting(extractors)
    with Memo("measures") as memo:
        cached = memo.get([each[name] for each in keys for name in lasting])
        values = [{n: _decode(cached[k]) for n, k in each.items() if k in cached} for each in keys]
        tasks, twins = dict[Any, Task](), dict[int, list[int]]()
        for row, span in enumerate(spans):
            wanted = names[: stops[row][0]] if row in stops else names
            if todo := _find_lacking(extractors, wanted, values[row]):
                given_now = {name: column[row] for name, column in columns.items()}
                task = Task(row, span, contents[span[0]][1:], todo, given_now, values[row])
                first = tasks.setdefault((span, *keys[row].values()), task)
                twins.setdefault(first.row, []).append(row)
        done = driver.run(extractors, list(tasks.values()), workers)
        with closing(done), progress(label, len(tasks)) as bar:
            for task in done:
                for name in (name for name in task.todo if extractors[name].keep):
                    values[task.row][name] = task.values[name]
                    if name in lasting:
                        memo.put(keys[task.row][name], data := _encode(task.values[name]))
                        values[task.row][name] = _decode(data)  # just what a later call will get
                if task.fault and errors == "raise":
                    raise at_row(corpus, task.row, task.fault) from task.fault.__cause__
                for row in twins[task.row]:
                    values[row] = values[task.row]
                    if task.fault:
                        lacking = _find_lacking(extractors, names, values[row])
                        at = next(names.index(name) for name in lacking if extractors[name].keep)
                        stops[row] = at, task.fault
                bar.update()
    for row, (at, fault) in stops.items():
        values[row] = values[row] | dict.fromkeys(names[at:], fault)
    return {name: [each[name] for each in values] for name in names if extractors[name].keep}


def _find_lasting(extractors: Extractors) -> list[str]:
    """Return the extractors whose values are cached: none that depends on an unnamed model."""
    passing: set[str] = set()
    for name, extractor in extractors.items():
        if extractor.version == NO_KEY or not passing.isdisjoint(extractor.needs):
            passing |= {name, f"{name}_length"}
    return [name for name, each in extractors.items() if each.keep and name not in passing]


def _find_lacking(extractors: Extractors, names: list[str], known: Mapping[str, Any]) -> list[str]:
    """Return the values to compute: those that are not known, and the steps that they need."""
    lacking, needed = list[str](), set[str]()
    for name in reversed(names):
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
