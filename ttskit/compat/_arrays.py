"""Checking and padding arrays, for the FastSpeech and Coqui recipes."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike


def with_axes(inputs: Iterable[ArrayLike], *axes: str) -> list[np.ndarray]:
    """Return the inputs as arrays, and check that there are some and each has these axes."""
    given = list(inputs)
    arrays = [np.asarray(each) for each in given]
    if not arrays:
        raise ValueError("Cannot pad an empty batch.")
    for index, array in enumerate(arrays):
        if array.ndim != len(axes):
            raise ValueError(f"Item {index} has shape {array.shape}, not ({', '.join(axes)}).")
        if not array.size and isinstance(given[index], list | tuple):
            arrays[index] = array.astype(np.int64)  # or an empty list turns the batch into floats
    return arrays


def pad_stack(rows: Sequence[np.ndarray], value: float = 0, width: int | None = None) -> np.ndarray:
    """Pad arrays (T, ...) with `value` to `width`, or to the longest, and stack them."""
    width = max(map(len, rows)) if width is None else width
    dtype = np.result_type(*{row.dtype for row in rows})
    padded = np.full((len(rows), width, *rows[0].shape[1:]), value, dtype)
    for index, row in enumerate(rows):
        if row.shape[1:] != rows[0].shape[1:]:
            raise ValueError(
                f"Item {index} has shape {row.shape} and item 0 has {rows[0].shape}. "
                "Only their lengths in time may differ."
            )
        padded[index, : len(row)] = row
    return padded
