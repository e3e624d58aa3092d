"""The one driver that runs extractors over clips, and the keys under which values are cached."""

import copy
import hashlib
import json
import uuid
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ttskit import audio
from ttskit.audio import identity
from ttskit.audio.clips import Span, map_clips
from ttskit.errors import DataError
from ttskit.features.extractors import NO_KEY, Extractor
from ttskit.fields import Item
from ttskit.memo import Memo

Extractors = Mapping[str, Extractor]
Keys = dict[str, bytes]  # for each of a row's values, a hash of all that it is made from

FROM_AUDIO = frozenset({"audio", "rate", "clip"})  # the needs for which a clip is decoded
KEY_PREFIX = 4  # bytes of a key that stand for its extractor
_HELD_BYTES = 2**25  # of the clips that wait to be sorted into batches


def digest_json(*parts: Any) -> str:
    text = json.dumps(parts, default=lambda value: getattr(value, "tolist", value.__str__)())
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _salt(name: str, extractor: Extractor) -> bytes:
    return digest_json(name, extractor.key, extractor.version == NO_KEY and uuid.uuid4()).encode()


def find_keys(extractors: Extractors, rows: Iterable[Item]) -> Iterator[Keys]:
    """Yield each row's keys, given a plain value that stands for each of its inputs."""
    salts = {name: _salt(name, each) for name, each in extractors.items()}
    prefixes = {
        name: bytes.fromhex(digest_json(salts[name].hex(), each.field.dtype))[:KEY_PREFIX]
        for name, each in extractors.items()
    }
    for inputs in rows:
        keys, known = {}, dict(inputs)
        for name, extractor in extractors.items():
            made_from = ascii([known[need] for need in extractor.needs]).encode()
            digest = hashlib.blake2b(salts[name] + made_from, digest_size=12).digest()
            keys[name], known[f"{name}_length"] = prefixes[name] + digest, digest
            known.setdefault(name, keys[name])
        yield keys


def fit(
    extractor: Extractor, rows: list[tuple[Span, Item, Item]], workers: int | None
) -> Extractor:
    """Return an extractor that has learnt from `(span, inputs, stand-ins for the inputs)` rows."""
    assert extractor.fit
    spans, inputs = [row[0] for row in rows], [row[1] for row in rows]
    key = digest_json(_salt("fit", extractor).hex(), [row[2] for row in rows]).encode()
    with Memo("measures") as memo:
        if not (learnt := memo.get([key]).get(key)):
            memo.put(key, learnt := extractor.fit(spans, inputs, workers).encode())
    return replace(extractor, learnt=learnt.decode())


@dataclass
class Task:
    """The values that one row lacks. An input or a value may be a `DataError`."""

    row: int
    span: Span
    stamp: tuple[int, int]  # the size and time of its file, when the keys were made
    keys: Keys  # of the values that it lacks, in the extractors' order
    inputs: dict[Any, Any]  # by need; waves go under ("audio", rate)
    values: Item  # those that are known, then the new ones too
    seconds: float = 0

    @property
    def waiting(self) -> list[str]:
        return [name for name in self.keys if name not in self.values]

    @property
    def fault(self) -> DataError | None:
        return next((v for v in map(self.values.get, self.keys) if isinstance(v, DataError)), None)

    def fail(self, name: str, error: DataError) -> None:
        """Give up on one value, and on those after it."""
        names = list(self.keys)
        self.values |= dict.fromkeys(names[names.index(name) :], error)

    def needs(self, extractors: Extractors) -> set[Any]:
        return {need for name in self.waiting for need in _needs(extractors[name])}

    def hears(self, extractors: Extractors) -> bool:
        return any(FROM_AUDIO.intersection(extractors[name].needs) for name in self.waiting)

    def get(self, need: Any) -> Any:
        if need not in self.inputs:
            whole = need.removesuffix("_length")
            return len(self.values[whole]) if whole != need else self.values[need]
        if isinstance(value := self.inputs[need], DataError):
            raise value
        return value


def run(
    extractors: Extractors, tasks: Sequence[Task], workers: int | None
) -> Generator[Task, None, None]:
    """Yield a copy of each task when it is done, in any order. Each clip is decoded once.

    Threads decode and run the plain extractors, and the caller's thread runs the batched ones.
    """
    held, size = list[Task](), 0
    most = max((extractor.batch_size or 1 for extractor in extractors.values()), default=1)
    with closing(_start_all(extractors, tasks, workers)) as started:
        for task in started:
            if not task.waiting:
                yield task
                continue
            held.append(task)
            size += sum(map(_count_bytes, (*task.inputs.values(), *task.values.values())))
            if size >= _HELD_BYTES or most == 1:
                yield from _finish(extractors, held, most)
                held, size = [], 0
    yield from _finish(extractors, held, most)


def _count_bytes(value: Any) -> int:
    """Return about how much memory a value takes, if it is or holds an array."""
    value = value[0] if isinstance(value, tuple) and value else value
    return getattr(value.samples if isinstance(value, audio.Clip) else value, "nbytes", 0)


def _needs(extractor: Extractor) -> list[Any]:
    return [(need, extractor.sample_rate) if need == "audio" else need for need in extractor.needs]


def _start_all(
    extractors: Extractors, tasks: Sequence[Task], workers: int | None
) -> Generator[Task, None, None]:
    def fresh(task: Task) -> Task:  # a copy, so that the list of tasks holds no result in memory
        return replace(task, inputs=dict(task.inputs), values=dict(task.values))

    yield from (fresh(task) for task in tasks if not task.hears(extractors))
    heard = [task for task in tasks if task.hears(extractors)]
    spans = [task.span for task in heard]
    results = map_clips(lambda i, clip: _start(extractors, fresh(heard[i]), clip), spans, workers)
    with closing(results):
        for i, result in results:
            if isinstance(error := result, DataError):
                result = fresh(heard[i])
                result.fail(result.waiting[0], error)
            yield result


def _start(extractors: Extractors, task: Task, clip: audio.Clip) -> Task:
    """Compute all that a decoding thread can, and keep the inputs that the rest will need."""
    if identity.stamp(identity.stat(clip.source)) != task.stamp:  # or its keys would be wrong
        raise audio.AudioError(f"{clip.source} changed during the run. Run it again.", "unreadable")
    task.inputs |= {"clip": clip, "rate": clip.rate}
    task.seconds, wave, waiting = len(clip.samples) / clip.rate, None, set[str]()
    for name in task.waiting:
        extractor = extractors[name]
        try:
            if "audio" in extractor.needs and ("audio", extractor.sample_rate) not in task.inputs:
                wave, rate = clip.mono() if wave is None else wave, extractor.sample_rate
                task.inputs["audio", rate] = audio.resample(wave, clip.rate, rate or clip.rate)
            if extractor.batch_size or not waiting.isdisjoint(extractor.needs):
                waiting |= {name, f"{name}_length"}
            else:
                task.values[name] = _bind(extractor)(*map(task.get, _needs(extractor)))
        except DataError as error:
            task.fail(name, error.with_traceback(None))  # whose frames would keep the samples
            break
    task.inputs = {need: task.inputs[need] for need in task.needs(extractors) & task.inputs.keys()}
    return task


def _bind(extractor: Extractor) -> Any:
    return partial(extractor.compute, extractor.learnt) if extractor.fit else extractor.compute


def _finish(extractors: Extractors, held: list[Task], most: int) -> Iterator[Task]:
    """Run the remaining extractors. Clips of like lengths go together, since a model pads them."""
    held.sort(key=lambda task: task.seconds)
    for group in (held[first : first + most] for first in range(0, len(held), most)):
        for name, extractor in extractors.items():
            tasks = [task for task in group if name in task.waiting]
            for first in range(0, len(tasks), size := extractor.batch_size or 1):
                _compute(name, extractor, tasks[first : first + size])
        yield from (replace(task, inputs={}) for task in group)


def _compute(name: str, extractor: Extractor, tasks: list[Task]) -> None:
    try:
        # Copies, since a user's model may change its waves in place.
        inputs = [[copy.copy(task.get(need)) for task in tasks] for need in _needs(extractor)]
        compute = _bind(extractor)
        found = compute(*inputs) if extractor.batch_size else list(map(compute, *inputs))
        if len(found) != len(tasks):
            raise DataError(f"{name!r} got {len(found)} values for {len(tasks)} waves.")
    except DataError as error:
        if len(tasks) == 1:
            tasks[0].fail(name, error)
        for task in tasks if len(tasks) > 1 else ():  # find the clip at fault
            _compute(name, extractor, [task])
        return
    for task, value in zip(tasks, found):
        task.values[name] = value
