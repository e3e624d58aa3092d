"""Layouts that let one language model predict K codebooks, each with its exact inverse.

Every function takes a padded batch of codes and its lengths `(B,)`, on any device, and returns
the same pair. The inverses pad with 0, as a `Loader` does.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from ttskit.errors import DataError
from ttskit.features.codecs import Codec, Encodec

__all__ = [
    "Codec", "Encodec", "add_ends", "delay", "flatten", "remove_ends", "undelay", "unflatten",
]  # fmt: skip


def delay(
    codes: Tensor, lengths: Tensor, *, fill: int, delays: Sequence[int] | None = None
) -> tuple[Tensor, Tensor]:
    """The delay pattern: shift codebook k by `delays[k]`, or k, giving `(B, T + max(delays), K)`.

    `fill` goes in the gaps and the padding. It must not be a code, so `result != fill` is the mask.

    >>> codes = torch.tensor([[[1, 4], [2, 5], [3, 6]]])
    >>> delayed, lengths = delay(codes, torch.tensor([3]), fill=9)
    >>> delayed[0].T
    tensor([[1, 2, 3, 9],
            [9, 4, 5, 6]])
    >>> undelay(delayed, lengths)[0].equal(codes)
    True
    """
    shifts = _check_delays(codes, delays)
    _check_unused(codes, lengths, fill=fill)
    filled = codes.long().masked_fill(~_mask(codes, lengths), fill)
    rows = [pad(filled[:, :, k], (s, max(shifts) - s), value=fill) for k, s in enumerate(shifts)]
    return torch.stack(rows, dim=2), lengths + max(shifts)


def undelay(
    codes: Tensor, lengths: Tensor, *, delays: Sequence[int] | None = None
) -> tuple[Tensor, Tensor]:
    """Undo `delay`: `(B, T + max(delays), K)` to `(B, T, K)`."""
    shifts = _check_delays(codes, delays)
    _mask(codes, lengths, shortest=max(shifts))
    width, lengths = codes.shape[1] - max(shifts), lengths - max(shifts)
    frames = torch.stack([codes[:, s : s + width, k] for k, s in enumerate(shifts)], dim=2)
    return frames.masked_fill(~_mask(frames, lengths), 0), lengths


def flatten(codes: Tensor, lengths: Tensor, *, codebook_size: int) -> tuple[Tensor, Tensor]:
    """Interleave codebooks, `(B, T, K)` to `(B, T * K)`, adding `k * codebook_size` to the kth.

    >>> codes = torch.tensor([[[1, 4], [2, 5]]])
    >>> flat, lengths = flatten(codes, torch.tensor([2]), codebook_size=10)
    >>> flat, unflatten(flat, lengths, codebooks=2, codebook_size=10)[0].tolist()
    (tensor([[ 1, 14,  2, 15]]), [[[1, 4], [2, 5]]])
    """
    count, real = _count_codebooks(codes), _mask(codes, lengths)
    _check_range(codes, real, codebook_size)
    offsets = torch.arange(count, device=codes.device) * codebook_size
    return ((codes + offsets) * real).flatten(1), lengths * count


def unflatten(
    codes: Tensor, lengths: Tensor, *, codebooks: int, codebook_size: int
) -> tuple[Tensor, Tensor]:
    """Undo `flatten`: `(B, T * K)` to `(B, T, K)`."""
    _mask(codes, lengths)
    if codes.ndim != 2 or (lengths % codebooks).any():
        raise DataError(
            f"Codes of shape {tuple(codes.shape)} and lengths {lengths.tolist()} are not flat rows "
            f"of whole frames. Cut each length to a multiple of {codebooks}."
        )
    width, lengths = codes.shape[1] // codebooks, lengths // codebooks
    frames = codes[:, : width * codebooks].reshape(len(codes), width, codebooks)
    frames = frames - torch.arange(codebooks, device=codes.device) * codebook_size
    _check_range(frames, real := _mask(frames, lengths), codebook_size)
    return frames * real, lengths


def add_ends(codes: Tensor, lengths: Tensor, *, start: int, end: int) -> tuple[Tensor, Tensor]:
    """Put `start` before each row and `end` after its last real step: T becomes T + 2.

    `codes` is `(B, T)` or `(B, T, K)`. Call this before `delay`, or after `flatten`.

    >>> add_ends(torch.tensor([[1, 2], [3, 0]]), torch.tensor([2, 1]), start=8, end=9)
    (tensor([[8, 1, 2, 9], [8, 3, 9, 0]]), tensor([4, 3]))
    """
    _check_unused(codes, lengths, start=start, end=end)
    edge = codes.new_zeros((len(codes), 1, *codes.shape[2:]), dtype=torch.int64)
    result = torch.cat([edge + start, codes * _mask(codes, lengths), edge], dim=1)
    result[torch.arange(len(codes)), lengths + 1] = end
    return result, lengths + 2


def remove_ends(codes: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Undo `add_ends`: T + 2 becomes T."""
    _mask(codes, lengths, shortest=2)
    return codes[:, 1:-1] * _mask(codes[:, 1:-1], lengths - 2), lengths - 2


def _mask(codes: Tensor, lengths: Tensor, shortest: int = 0) -> Tensor:
    """Return True on real steps, shaped to broadcast over `codes`, after checking the lengths."""
    fits = codes.ndim > 1 and lengths.shape == codes.shape[:1]
    if not fits or ((lengths < shortest) | (lengths > codes.shape[1])).any():
        raise DataError(
            f"The lengths {lengths.tolist()} do not fit codes of shape {tuple(codes.shape)}. "
            f"Pass one for each row, from {shortest} to the batch's width."
        )
    real = torch.arange(codes.shape[1], device=codes.device) < lengths.to(codes.device)[:, None]
    return real if codes.ndim == 2 else real[:, :, None]


def _count_codebooks(codes: Tensor) -> int:
    if codes.ndim != 3:
        raise DataError(f"Codes must be (batch, frames, codebooks), not {tuple(codes.shape)}.")
    return codes.shape[2]


def _check_delays(codes: Tensor, delays: Sequence[int] | None) -> list[int]:
    count = _count_codebooks(codes)
    shifts = list(range(count) if delays is None else map(int, delays))
    if len(shifts) != count or min(shifts) < 0:
        raise DataError(
            f"{len(shifts)} delays, {shifts}, for {count} codebooks. Give each one of 0 or more."
        )
    return shifts


def _check_unused(codes: Tensor, lengths: Tensor, **tokens: int) -> None:
    real = _mask(codes, lengths)
    for name, token in tokens.items():
        if ((codes.long() == token) & real).any():
            raise DataError(f"{name}={token} is also a real code. Use an id above the codebook.")


def _check_range(codes: Tensor, real: Tensor, size: int) -> None:
    if len(outside := (((codes < 0) | (codes.long() >= size)) & real).nonzero()):
        row, frame, k = outside[0].tolist()
        raise DataError(
            f"Row {row}, frame {frame}, codebook {k}: code {int(codes[row, frame, k])} is outside "
            f"a codebook of {size}. Check codebook_size."
        )
