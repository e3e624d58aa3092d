"""Coqui TTS 0.22's `TTS.tts.utils.data`. Here time is the last axis."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from ttskit.batching.balancers import balance
from ttskit.batching.collators import round_up
from ttskit.compat._arrays import pad_stack, with_axes

__all__ = [
    "_pad_data", "_pad_stop_target", "_pad_tensor", "get_length_balancer_weights", "pad_per_step",
    "prepare_data", "prepare_stop_target", "prepare_tensor",
]  # fmt: skip


def prepare_data(inputs: Sequence[ArrayLike]) -> np.ndarray:
    """Pad arrays (T,) with 0, to (B, longest T)."""
    return pad_stack(with_axes(inputs, "length"))


def prepare_tensor(inputs: Sequence[ArrayLike], out_steps: int) -> np.ndarray:
    """Pad arrays (channels, T) with 0, to (B, channels, a multiple of `out_steps`).

    >>> prepare_tensor([[[1, 2, 3]], [[7]]], 2).tolist()
    [[[1, 2, 3, 0]], [[7, 0, 0, 0]]]
    """
    frames = [array.T for array in with_axes(inputs, "channels", "frames")]
    padded = pad_stack(frames, width=_width(frames, out_steps))
    return np.ascontiguousarray(padded.transpose(0, 2, 1))


def prepare_stop_target(inputs: Sequence[ArrayLike], out_steps: int) -> np.ndarray:
    """Pad arrays (T,) with 1, to (B, a multiple of `out_steps`)."""
    targets = with_axes(inputs, "frames")
    return pad_stack(targets, value=1, width=_width(targets, out_steps))


def pad_per_step(inputs: ArrayLike, pad_len: int) -> np.ndarray:
    """Append `pad_len` zeros to the last axis of (B, channels, T)."""
    (batch,) = with_axes([inputs], "batch", "channels", "frames")
    return _extend(batch, batch.shape[-1] + pad_len)


def get_length_balancer_weights(
    items: Sequence[Mapping[str, Any]], num_buckets: int = 10
) -> torch.Tensor:
    """Return float32 weights (N,) of Euclidean norm 1 that draw short and long clips alike.

    Clips are put in buckets by `audio_length`. A bucket is at least 1 wide, so give it in samples.
    """
    if num_buckets < 1 or not len(items):
        raise ValueError(f"num_buckets={num_buckets} and the {len(items)} items must be 1 or more.")
    lengths = np.array([item["audio_length"] for item in items])
    low, high = int(lengths.min()), int(lengths.max())
    edges = low + ((high - low) // num_buckets + 1) * np.arange(1, num_buckets + 1)
    weights = np.asarray(balance(lengths, by=np.searchsorted(edges, lengths)))
    return torch.from_numpy(weights / np.linalg.norm(weights)).float()


def _pad_data(x: ArrayLike, length: int) -> np.ndarray:
    return _extend(with_axes([x], "length")[0], length)


def _pad_tensor(x: ArrayLike, length: int) -> np.ndarray:
    return _extend(with_axes([x], "channels", "frames")[0], length)


def _pad_stop_target(x: ArrayLike, length: int, pad_val: float = 1) -> np.ndarray:
    return _extend(with_axes([x], "frames")[0], length, pad_val)


def _extend(array: np.ndarray, length: int, value: float = 0) -> np.ndarray:
    if length < array.shape[-1]:
        raise ValueError(f"Cannot pad {array.shape[-1]} steps to {length}: padding never cuts.")
    return np.ascontiguousarray(pad_stack([array.T], value=value, width=length)[0].T)


def _width(arrays: list[np.ndarray], out_steps: int) -> int:
    if out_steps < 1:
        raise ValueError(f"out_steps={out_steps} must be 1 or more.")
    return round_up(max(map(len, arrays)), out_steps)
