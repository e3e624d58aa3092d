"""What letters sound like in most languages: all that is known before any learning."""

from collections.abc import Callable, Sequence

import numpy as np

from ttskit.segmenting.searching import STATES, Chain

# The first four cepstra of each kind of letter, in standard deviations from the recording's mean.
# The first two say how loud and how low-pitched it is.
_KINDS = {
    "a": (0.7, 0.5, -0.6, 0.2),
    "eiy": (0.7, 0.5, 0.0, 0.7),
    "ou": (0.7, 0.5, -0.1, 0.0),
    "lrw": (0.4, 0.7, 0.0, -0.2),
    "mn": (-0.1, 0.7, 0.4, 0.4),
    "sxz": (-0.3, -1.5, 0.8, -0.7),
    "cfkpt": (-0.6, -0.8, -0.1, -0.4),
}
_OTHER, _QUIET = (-0.1, 0.0, 0.4, 0.4), (-1.7, -0.6, -0.3, -0.6)


def rough_model(
    units: Sequence[str], chain: Chain, frames: Sequence[np.ndarray], cepstra: int
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from (T, 39) frames to (T, states) scores, by the first `cepstra`."""
    from anyascii import anyascii

    latin = [anyascii(unit)[:1].lower() or "?" for unit in (*units, "?")]
    kinds = [next((_KINDS[kind] for kind in _KINDS if char in kind), _OTHER) for char in latin]
    halves = np.array(kinds)[:, None].repeat(STATES, axis=1)
    if np.isin(latin, list("aeiouy"))[chain.units].mean() < 0.3:  # unwritten vowels, as in Arabic
        halves[:, -1] += (_KINDS["a"] - halves[:, -1]) / 2
    typical = np.vstack([_QUIET, *halves])[:, :cepstra]
    every = np.concatenate([each[:, :cepstra] for each in frames])
    mean, deviation = every.mean(axis=0), every.std(axis=0) + 1e-3

    def score(some: np.ndarray) -> np.ndarray:
        distances = (((some[:, None, :cepstra] - mean) / deviation - typical) ** 2).sum(axis=2)
        return distances.min(axis=1, keepdims=True) - distances

    return score
