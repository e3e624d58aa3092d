"""SpeechBrain's language-model data, and the parts of SpeechBrain that it needs."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from ttskit.compat.speechbrain._batching import (
    PaddedBatch,
    PaddedData,
    batch_pad_right,
    dynamic_bucketed_batch,
    indices_around_random_pivot,
    measurer,
)
from ttskit.compat.speechbrain._pipeline import DynamicItemDataset, provides, takes
from ttskit.errors import DataError
from ttskit.files import UTF8, StrPath, read_lines

__all__ = [
    "DynamicItemDataset", "EndlessDynBatchIterable", "EndlessDynamicLMData", "PaddedBatch",
    "PaddedData", "batch_pad_right", "construct_static_lm_data", "dynamic_bucketed_batch",
    "indices_around_random_pivot", "provides", "repeatedly", "takes", "to_eos_bos",
]  # fmt: skip


@takes("tokens")
@provides("tokens_bos", "tokens_eos")
def to_eos_bos(tokens: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield all tokens but the last, then all but the first."""
    yield tokens[:-1]
    yield tokens[1:]


def _encode(line: str, tokenizer: Any, bos: int, eos: int) -> torch.Tensor:
    return torch.tensor([bos, *tokenizer.encode_as_ids(line.strip()), eos], dtype=torch.int64)


def construct_static_lm_data(
    textfile: StrPath, tokenizer: Any, bos: int, eos: int
) -> DynamicItemDataset:
    """Return a dataset of `id`, `tokens_eos` and `tokens_bos`, with an item for every line."""
    lines = read_lines(textfile, encoding=UTF8)
    data = {str(n - 1): {"tokens": _encode(line, tokenizer, bos, eos)} for n, line in lines}
    return DynamicItemDataset(data, [to_eos_bos], ["id", "tokens_eos", "tokens_bos"])


def repeatedly(iterable: Iterable[Any]) -> Iterator[Any]:
    """Repeat an iterable for ever. Unlike `itertools.cycle`, this keeps no copy of it.

    >>> list(itertools.islice(repeatedly([1, 2]), 5))
    [1, 2, 1, 2, 1]
    """
    return _rounds(lambda *_: iterable, "The iterable")


def _rounds(
    read: Callable[[int, int], Iterable[Any]],
    name: object,
    dynbatch_kwargs: Mapping[str, Any] | None = None,
    share: tuple[int, int] = (0, 1),
) -> Iterator[Any]:
    """Yield `read(worker, workers)` for ever, unless a round has nothing that can be batched."""
    measure = (lambda _: 0) if dynbatch_kwargs is None else measurer(**dynbatch_kwargs)
    while True:
        usable = False
        for sample in read(*share):
            usable = usable or measure(sample) is not None
            yield sample
        if usable:
            continue
        if share[1] > 1 and any(measure(sample) is not None for sample in read(0, 1)):
            return  # only this worker's share is empty
        raise DataError(
            f"{name} gave no usable sample in a whole round. It is empty, can be read only once, "
            "or has nothing between min_sample_len and max_sample_len."
        )


def _share() -> tuple[int, int]:
    info = get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)


class EndlessDynamicLMData(IterableDataset[Any]):
    """Endless batches of a text file, for a loader with `batch_size=None`. `iter()` restarts."""

    def __init__(
        self,
        textfile: StrPath,
        tokenizer: Any,
        bos: int,
        eos: int,
        dynbatch_kwargs: Mapping[str, Any],
    ) -> None:
        self.textfile, self.tokenizer, self.bos, self.eos = textfile, tokenizer, bos, eos
        self.dynbatch_kwargs = dict(dynbatch_kwargs)
        if dynbatch_kwargs.get("len_key") is None and dynbatch_kwargs.get("len_fn", len) is len:
            self.dynbatch_kwargs["len_key"] = "tokens_bos"
        dynamic_bucketed_batch((), **self.dynbatch_kwargs)  # checks the options

    def _read(self, worker: int, workers: int) -> Iterator[dict[str, torch.Tensor]]:
        lines = read_lines(self.textfile, encoding=UTF8)
        for _, line in itertools.islice(lines, worker, None, workers):
            tokens = _encode(line, self.tokenizer, self.bos, self.eos)
            yield dict(zip(to_eos_bos.provides, to_eos_bos(tokens)))

    def repeated_data(self) -> Iterator[dict[str, torch.Tensor]]:
        """Yield `tokens_bos` and `tokens_eos` of each line of this worker's share, for ever."""
        return _rounds(self._read, os.fspath(self.textfile), self.dynbatch_kwargs, _share())

    def __iter__(self) -> Iterator[Any]:
        return dynamic_bucketed_batch(self.repeated_data(), **self.dynbatch_kwargs)


class EndlessDynBatchIterable(IterableDataset[Any]):
    """Endless batches of any iterable. A second `iter()` continues where the first stopped."""

    def __init__(self, iterable: Iterable[Any], dynbatch_kwargs: Mapping[str, Any]) -> None:
        self.iterable, self.dynbatch_kwargs = iterable, dict(dynbatch_kwargs)
        self._batches: dict[tuple[int, int], Iterator[Any]] = {}
        dynamic_bucketed_batch((), **self.dynbatch_kwargs)  # checks the options

    def _read(self, worker: int, workers: int) -> Iterator[Any]:
        return itertools.islice(self.iterable, worker, None, workers)

    def __iter__(self) -> Iterator[Any]:
        # An IterableDataset divides itself among workers; dividing it again would lose samples.
        share = (0, 1) if isinstance(self.iterable, IterableDataset) else _share()
        if share not in self._batches:
            samples = _rounds(self._read, "The iterable", self.dynbatch_kwargs, share)
            self._batches[share] = dynamic_bucketed_batch(samples, **self.dynbatch_kwargs)
        return self._batches[share]
