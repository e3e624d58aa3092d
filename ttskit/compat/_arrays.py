"""The shape check in front of the recipes' padding functions."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike


def with_axes(inputs: Iterable[ArrayLike], *axes: str) -> list[np.ndarray]:
    """Return the inputs as arrays, refusing none at all and any that lacks the named axes."""
    given = list(inputs)
    arrays = [np.asarray(each) for each in given]
    if not arrays:
        raise ValueError("Cannot pad an empty batch.")
    for index, array in enumerate(arrays):
        if array.ndim != len(axes):
            raise ValueError(f"Item {index} has shape {array.shape}, not ({', '.join(axes)}).")
        if not array.size and not hasattr(given[index], "dtype"):
            arrays[index] = array.astype(np.int64)  # or an empty list turns the batch into floats
    return arrays


def pad_stack(
    arrays: Sequence[ArrayLike],
    *,
    value: float = 0,
    width: int | None = None,
    dtype: DTypeLike | None = None,
) -> np.ndarray:
    """Pad arrays (T, ...) with `value` to `width`, or to the longest, and stack them."""
    rows = [np.asarray(array) for array in arrays]
    if not rows:
        raise ValueError("Cannot pad an empty list of arrays.")
    for index, row in enumerate(rows):
        if row.ndim == 0 or row.shape[1:] != rows[0].shape[1:]:
            raise ValueError(
                f"Item {index} has shape {row.shape} and item 0 has {rows[0].shape}. "
                "Time must be the first axis, and the other axes must agree."
            )
    width = max(map(len, rows)) if width is None else width
    dtype = np.result_type(*{row.dtype for row in rows}) if dtype is None else dtype
    padded = np.empty((len(rows), width, *rows[0].shape[1:]), dtype)
    for target, row in zip(padded, rows):
        target[: len(row)] = row
        target[len(row) :] = value
    return padded
