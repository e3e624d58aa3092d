"""Finish a run: find the latest checkpoint, and average several."""

import copy
import functools
import json
import math
import os
import pickle
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ttskit.errors import DataError, require
from ttskit.files import StrPath, local_path

Checkpoint = Mapping[str, Any]
Key = tuple[Any, ...]  # the keys that lead to a tensor in nested dicts

_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".pth.tar", ".pdparams", ".pdz")
_STEP_PATTERNS = (  # labelled numbers; else any whole number, but not a loss or a version
    r"(?:epoch|step|iter|iteration)s?[-_=]?(\d+)",
    r"(?<!\d)(?<!\d\.)(?<![-_]v)(\d+)(?!\.?\d)",
)


def average_checkpoints(
    checkpoints: Iterable[StrPath | Checkpoint],
    *,
    key: str | None = None,
    weights: Sequence[float] | None = None,
) -> dict[str, Any]:
    """Return the last checkpoint with each floating-point tensor replaced by its mean over all.

    Checkpoints are paths or dicts, which may be nested. `key="model"` averages and returns only
    that entry. Integer tensors, optimizer state and values that are not tensors come from the last
    checkpoint. Sums are taken in float64 on the CPU, one file at a time, and dtypes are kept.

    >>> runs = [{"w": torch.tensor([1.0]), "step": 10}, {"w": torch.tensor([3.0]), "step": 20}]
    >>> average_checkpoints(runs), average_checkpoints(runs, weights=[1, 3])["w"]
    ({'w': tensor([2.]), 'step': 20}, tensor([2.5000]))
    """
    if isinstance(checkpoints, str | os.PathLike | Mapping):
        raise TypeError("Pass a list of checkpoints, even if it holds only one.")

    def load(source: StrPath | Checkpoint, name: str) -> Checkpoint:
        state = source if isinstance(source, Mapping) else load_tensors(source)
        if key is not None and isinstance(state, Mapping):
            if key not in state:
                raise DataError(f"{name} has no {key!r}. Its keys are {list(state)!s:.200}.")
            state = state[key]
        for place, tensor in _tensors(state):
            if tensor.isnan().any():
                raise DataError(f"{name} has NaN in {_dotted(place)}. Leave that checkpoint out.")
        return state

    return average(list(checkpoints), load, weights)


def average(
    sources: Sequence[Any], load: Callable[[Any, str], Checkpoint], weights: Sequence[float] | None
) -> dict[str, Any]:
    """Average what `load(source, name)` gives for each source."""
    if not sources:
        raise ValueError("There are no checkpoints to average.")
    weights = [1.0] * len(sources) if weights is None else [float(weight) for weight in weights]
    if len(weights) != len(sources) or min(weights) < 0 or not 0 < sum(weights) < math.inf:
        raise ValueError(f"weights={weights} must be {len(sources)} numbers >= 0, not all zero.")
    names = [f"checkpoint {i}" if isinstance(s, Mapping) else str(s) for i, s in enumerate(sources)]
    sums: dict[Key, torch.Tensor] = {}
    first: dict[Key, str] = {}
    for source, name, weight in zip(sources, names, weights):
        state: Any = None  # frees the previous file before the next is read
        state = load(source, name)
        layout = {place: _describe(tensor) for place, tensor in _tensors(state)}
        if not layout:
            raise DataError(f"{name} holds no dict of tensors. Save model.state_dict().")
        first = first or layout
        for place in {**first, **layout}:
            if first.get(place) != layout.get(place):
                raise DataError(
                    f"{_dotted(place)} is {layout.get(place, 'absent')} in {name}, but "
                    f"{first.get(place, 'absent')} in {names[0]}. Average checkpoints of one "
                    "model, and pass key= if they hold more than its weights."
                )
        if weight:
            _add(sums, state, weight)
    return _with_means(state, sums, sum(weights))


def _tensors(state: Any, place: Key = ()) -> Iterator[tuple[Key, torch.Tensor]]:
    if isinstance(state, torch.Tensor) and place:
        yield place, state
    elif isinstance(state, Mapping) and "param_groups" not in state:  # not an optimizer
        for name, value in state.items():
            yield from _tensors(value, (*place, name))


def _dotted(place: Key) -> str:
    return repr(".".join(map(str, place)))


def _has_mean(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _describe(tensor: torch.Tensor) -> str:
    return f"{'float' if _has_mean(tensor) else 'integer'} of shape {tuple(tensor.shape)}"


def _add(sums: dict[Key, torch.Tensor], state: Checkpoint, weight: float) -> None:
    for place, tensor in _tensors(state):
        if _has_mean(tensor):
            if place not in sums:
                wide = torch.complex128 if tensor.is_complex() else torch.float64
                sums[place] = torch.zeros(tensor.shape, dtype=wide, device="cpu")
            sums[place].add_(tensor.detach().cpu(), alpha=weight)


def _with_means(state: Any, sums: dict[Key, torch.Tensor], total: float, place: Key = ()) -> Any:
    if place in sums:
        return sums.pop(place).div_(total).to(state.dtype)
    if not isinstance(state, Mapping):
        return state.detach().cpu().clone() if isinstance(state, torch.Tensor) else state
    result = copy.copy(state) if isinstance(state, dict) else {}  # keeps torch's `_metadata`
    result.update({k: _with_means(value, sums, total, (*place, k)) for k, value in state.items()})
    return result


def load_tensors(path: StrPath) -> Any:
    """Read what `torch.save` or safetensors wrote onto the CPU, and run no code from the file."""
    if os.fspath(path).endswith(".safetensors"):
        load = require("safetensors.torch", "Reading a .safetensors file", "safetensors").load_file
    else:
        load = functools.partial(torch.load, map_location="cpu", weights_only=True)
    try:
        return load(path)
    except Exception as error:  # a damaged archive raises almost anything
        needed = re.search(r"GLOBAL (\S+)", str(error))
        if needed and isinstance(error, pickle.UnpicklingError):
            raise DataError(
                f"{path} needs unpickling ({needed[1]}), which could run code. If you trust it, "
                "load it yourself and save only its tensors."
            ) from error
        cause = "is cut short, or needs unpickling" if os.path.isfile(path) else "is not a file"
        raise DataError(f"{path} {cause}. Check it, or write it again with torch.save.") from error


def latest_checkpoint(folder: StrPath) -> Path | None:
    """Return a folder's checkpoint with the highest step in its name, or else the newest one.

    A checkpoint is a file such as *.pt, *.pth, *.ckpt, *.safetensors, *.bin or checkpoint_N, and
    not a hidden, empty or temporary one. A file that was not saved to its end is skipped, with a
    warning. The result is None if there is no checkpoint, or no folder yet.

    >>> for step in (9, 10):
    ...     torch.save({}, f"step_{step}.pt")
    >>> latest_checkpoint(".").name
    'step_10.pt'
    """
    files = [
        path
        for path in (Path(folder).expanduser().iterdir() if local_path(folder).exists() else ())
        if (path.name.lower().endswith(_SUFFIXES) or re.fullmatch(r"checkpoint_\d+", path.name))
        and not re.search(r"^[.~]|^tmp|(^|[._-])(te?mp|part|partial)[._-]", path.name.lower())
        and path.is_file()
        and path.stat().st_size
    ]
    for path in sorted(files, key=lambda p: (_step(p.stem), p.stat().st_mtime_ns, p.name))[::-1]:
        if not _is_cut_off(path):
            return path
        warnings.warn(f"Skipping {path}, whose saving was cut off.", stacklevel=2)
    return None


class _Inert:
    """Stands in for every class and function of a pickle, so that reading it runs nothing."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    __call__ = __setstate__ = __setitem__ = append = add = __init__


class _StorageLister(pickle.Unpickler):
    keys: set[str]

    def find_class(self, module: str, name: str) -> type:
        return _Inert

    def persistent_load(self, storage: Any) -> None:
        self.keys.add(storage[2])


def _is_cut_off(path: Path) -> bool:
    """Tell whether a file certainly lacks its end. No tensor is read."""
    with open(path, "rb") as file:
        head = file.read(8)
        try:
            if path.suffix.lower() == ".safetensors" and head[5:] == bytes(3):
                size = int.from_bytes(head, "little")
                tensors = json.loads(file.read(min(size, path.stat().st_size))).values()
                end = max((entry.get("data_offsets", [0])[-1] for entry in tensors), default=0)
                return 8 + size + end > path.stat().st_size
            if b"PK\3\4".startswith(head[:4]):
                # After Ctrl-C torch still closes the archive, which then lacks some records.
                with zipfile.ZipFile(file) as archive:
                    records = {name.partition("/")[2]: name for name in archive.namelist()}
                    if "data.pkl" not in records:
                        return "version" in records
                    lister = _StorageLister(archive.open(records["data.pkl"]))
                    lister.keys = set()
                    lister.load()
                    return any(f"data/{key}" not in records for key in lister.keys)
        except (zipfile.BadZipFile, json.JSONDecodeError, EOFError):
            return True
        except Exception:  # too unusual to judge
            return False
        # A plain pickle ends in STOP. torch's old format, which starts with a number, does not.
        file.seek(-1, os.SEEK_END)
        return head[:1] == b"\x80" and b"\x8a\n" not in head and file.read() != pickle.STOP


def _step(name: str) -> list[int]:
    found = (re.findall(pattern, name.lower()) for pattern in _STEP_PATTERNS)
    return next(([int(number) for number in numbers] for numbers in found if numbers), [])
