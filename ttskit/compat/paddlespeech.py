"""PaddleSpeech's speaker-vector utilities, with torch tensors in place of Paddle's."""

import logging
import os
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ttskit.checkpoints import average, load_tensors
from ttskit.errors import DataError
from ttskit.files import UTF8, StrPath, read_lines

__all__ = [
    "Q_from_tokens", "avg_models", "exit_if_not_exist", "get_latest_file", "is_exist",
    "read_map_file",
]  # fmt: skip

_TORCH_STARTS = (b"PK", b"\x80\x02\x8a\x0a")  # a zip archive; the format before torch 1.6
_HARMLESS = {
    "numpy.ndarray", "numpy.dtype", "numpy.core.multiarray._reconstruct",
    "numpy.core.multiarray.scalar", "numpy.core.numeric._frombuffer", "collections.OrderedDict",
    "_codecs.encode", "__builtin__.bytes",
}  # fmt: skip


def is_exist(in_path: StrPath) -> bool:
    """Tell whether a file or folder exists, and log an error if not."""
    if not (found := os.path.exists(in_path)):
        logging.getLogger(__name__).error("No such file or directory: %s", in_path)
    return found


def exit_if_not_exist(in_path: StrPath) -> None:
    """Exit with status -1 unless a file or folder exists."""
    if not is_exist(in_path):
        raise SystemExit(-1)


def get_latest_file(target_dir: StrPath) -> str | None:
    """Return the path of a folder's most recently modified file, or None if it has none."""
    paths = filter(os.path.isfile, (os.path.join(target_dir, n) for n in os.listdir(target_dir)))
    return max(paths, key=lambda path: (os.stat(path).st_mtime_ns, path), default=None)


def avg_models(models: Sequence[StrPath]) -> dict[str, torch.Tensor]:
    """Return the mean of torch state dicts or `.pdparams` files; integers come from the last."""
    means = average(list(models), _load_model, None)
    for key, mean in means.items():
        if len(models) > 1 and torch.is_tensor(mean) and mean.isnan().any():
            print(f"Nan in {key}")
    return means


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}".replace("numpy._core", "numpy.core") not in _HARMLESS:
            raise pickle.UnpicklingError(f"it needs unpickling of {module}.{name}")
        return super().find_class(module, name)


def _load_model(path: StrPath, name: str) -> Mapping[str, Any]:
    with open(path, "rb") as file:
        if file.peek(4).startswith(_TORCH_STARTS):
            return load_tensors(path)
        try:
            state = dict(_ArrayUnpickler(file, encoding="latin1").load())
            state.pop("StructuredToParameterName@@", None)
            return {key: torch.from_numpy(np.array(value)) for key, value in state.items()}
        except Exception as error:  # a damaged pickle raises almost anything
            raise DataError(f"{name} is not a dict of arrays: {error}. Save it again.") from error


def Q_from_tokens(token_num: int) -> torch.Tensor:
    """Return the uniform prior over `token_num` tokens, as float64.

    >>> Q_from_tokens(4).tolist()
    [0.25, 0.25, 0.25, 0.25]
    """
    if token_num < 0:
        raise ValueError(f"token_num={token_num} must be 0 or more.")
    return torch.ones(token_num, dtype=torch.float64) / token_num


def read_map_file(
    map_file: StrPath,
    key_func: Callable[[str], Any] | None = None,
    value_func: Callable[[str], Any] | None = None,
    values_func: Callable[[list[Any]], Any] | None = None,
) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """Return `(key2val, val2key)` for lines of a key and its values. The last line wins."""
    os.stat(map_file)  # scripts expect a FileNotFoundError
    key2val, last = {}, {}
    for number, line in read_lines(map_file, encoding=UTF8):
        if not (words := line.split()):
            continue
        try:
            if len(words) == 1:
                raise ValueError(f"{words[0]!r:.40} has no value")
            key = key_func(words[0]) if key_func else words[0]
            values = [value_func(word) if value_func else word for word in words[1:]]
            key2val[key], last[key] = values_func(values) if values_func else values, number
        except ValueError as error:
            raise DataError(f"{map_file}, line {number}: {error}. Correct the line.") from error
    val2key = {}
    for key in sorted(last, key=last.__getitem__):
        result: Any = key2val[key]
        several = isinstance(result, Iterable) and not isinstance(result, str | bytes)
        val2key.update(dict.fromkeys(result if several else [result], key))
    return key2val, val2key
