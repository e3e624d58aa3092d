"""A batch as the arguments of a transformers causal language model, with packed items apart."""

import functools
import sys
import threading
import weakref
from importlib import metadata
from typing import Any

import numpy as np
import torch

from ttskit.errors import DataError

_checked: "weakref.WeakSet[torch.nn.Module]" = weakref.WeakSet()
_checking = threading.Lock()  # a loader's threads may all bring their first batch at once


def mark_items(lengths: list[int], device: torch.device) -> dict[str, Any]:
    """Return the arguments that say where each item of a packed row starts."""
    steps = np.arange(max(lengths), dtype=np.int64)
    positions = torch.from_numpy(np.concatenate([steps[:n] for n in lengths])[None]).to(device)
    edges = torch.from_numpy(np.cumsum([0, *lengths], dtype=np.int32)).to(device)
    return {
        "position_ids": positions,
        "use_cache": False,
        "cu_seq_lens_q": edges,
        "cu_seq_lens_k": edges,
        "max_length_q": len(steps),
        "max_length_k": len(steps),
    }


def check_packing(model: torch.nn.Module | None) -> None:
    """Refuse a model, or without one a version of transformers, that mixes packed items."""
    if model is None:
        loaded = sys.modules.get("transformers")
        _check_versions(loaded.__version__ if loaded else _find_version(), torch.__version__)
        return
    model = getattr(model, "module", model)  # a forward pass of DDP would wait for all ranks
    with _checking:
        if model not in _checked and _leaks(model):
            raise DataError(
                f"In this {type(model).__name__}, the items of a packed batch see each other. "
                "Leave out pack=True, or use a model that keeps them apart, such as Llama or Qwen "
                "in transformers 5."
            )
        _checked.add(model)


@torch.no_grad()
def _leaks(model: torch.nn.Module) -> bool:
    """Tell whether the second item of a packed row gets other logits when the first changes."""
    device, modes = next(model.parameters()).device, {m: m.training for m in model.modules()}
    rows = torch.tensor([[1, 2, 3, 4, 1, 2, 3], [4, 3, 1, 2, 1, 2, 3]], device=device)
    try:
        model.eval()
        a, b = (model(input_ids=x[None], **mark_items([4, 3], device)).logits[0, 4:] for x in rows)
    finally:
        for module, mode in modes.items():
            module.training = mode
    rounding = max(4 * torch.finfo(a.dtype).eps, 1e-5)  # as when tokens go to other experts
    return bool((a - b).abs().max() > rounding * a.abs().max())


@functools.cache
def _find_version() -> str | None:
    return next((each.version for each in metadata.distributions(name="transformers")), None)


@functools.cache
def _check_versions(transformers: str | None, torch_version: str) -> None:
    theirs, ours = (
        tuple(map(int, v.split(".")[:2])) for v in (transformers or "5.0", torch_version)
    )
    if theirs < (4, 57) or (theirs < (5, 0) and ours < (2, 6)):
        raise DataError(
            f"With transformers {transformers} and torch {torch_version}, the items of a packed "
            "batch attend to each other. Upgrade to transformers 5 (or 4.57 with torch 2.6 or "
            "later), or leave out pack=True."
        )
