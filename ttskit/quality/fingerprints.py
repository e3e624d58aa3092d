"""Find clips that are the same recording at another gain, cut, sample rate or encoding.

A fingerprint has one 32-bit word for each 40 ms. As in Haitsma and Kalker's method, each bit says
which of two neighbouring bands is growing faster. Copies share a few words exactly, so sorting all
the words finds the candidates, and only those are compared bit by bit.
"""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_BANDS = slice(2, 35)  # of `acoustics.band_power`: 250 to 3,250 Hz, which every codec keeps
_STEP = 4  # frames to a word
_BLUR = np.hanning(13).astype(np.float32) / 6
_SLOPE = np.diff(np.hanning(44)).astype(np.float32)
# Neighbouring bits are read at different frames. Otherwise they go together, and unrelated clips
# share a word 30 times as often.
_DELAYS = np.arange(32) % 4 * 12
_SHARES = 16
_LEAST_WORDS = 12  # half a second
_MOST_BITS = 7  # of 32 that may differ on average. Unrelated sounds differ in 16.


def fingerprint(power: np.ndarray) -> np.ndarray:
    """Return uint32 `(words,)` for a clip's band powers. A word is 0 where little changes."""
    bands = np.pad(power[:, _BANDS], ((48, 48), (0, 0)))
    floor = 0.03 * power[:, _BANDS].mean()  # which hides a codec's noise
    level = np.log(sliding_window_view(bands, len(_BLUR), axis=0) @ _BLUR + floor)
    change = sliding_window_view(np.diff(level), len(_SLOPE), axis=0) @ _SLOPE
    frames = np.arange((len(change) - _DELAYS.max()) // _STEP * _STEP).reshape(-1, _STEP, 1)
    change = change[frames + _DELAYS, np.arange(32)]
    # Take the frame whose weakest bit is the strongest: a copy that is cut elsewhere picks it too.
    change = change[np.arange(len(change)), abs(change).min(axis=2).argmax(axis=1)]
    words = np.packbits(change > 0, axis=1).view("<u4")[:, 0]
    return words * ((abs(change) > 0.01).sum(axis=1) >= 26)


def find_copies(prints: Sequence[np.ndarray]) -> dict[int, int]:
    """Return, for each clip that repeats an earlier one, the place of such an earlier clip."""
    starts = np.cumsum([0, *map(len, prints)])
    words = np.concatenate([np.empty(0, np.uint32), *prints])
    # Equal words have equal last bits, so sorting one share at a time needs less memory.
    shares = words.astype(np.uint8) % _SHARES
    found = [_pair_words(words, np.flatnonzero(shares == share)) for share in range(_SHARES)]
    pairs = np.concatenate(found, axis=1)
    rows = np.searchsorted(starts, pairs, side="right") - 1
    here, there = pairs - starts[rows]
    copies: dict[int, int] = {}
    for row, earlier, shift in sorted(set(zip(*rows.tolist(), (there - here).tolist()))):
        if row not in copies and row != earlier and _agree(prints[row], prints[earlier], shift):
            copies[row] = earlier
    return copies


def _pair_words(words: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Return `(2, pairs)`: the `places` that may be in a copy, and those of their originals."""
    # A word and its place make one number, which sorts many times faster than `argsort` does.
    keys = places.astype("<u8")
    places, ordered = keys.view("<u4").reshape(-1, 2).T
    ordered[:] = words[places]
    keys.sort()
    again = 1 + np.flatnonzero((ordered[1:] == ordered[:-1]) & (ordered[1:] > 0))
    # Pair each word with its first use only, so that 1,000 copies make 999 pairs.
    first = np.maximum.accumulate(np.where(np.diff(again, prepend=-1) > 1, again - 1, 0))
    pairs = places[np.stack([again, first])].astype(int)
    # Most pairs are chance. Those of a copy also agree a quarter of a second before or after.
    near = [_count_differing(*words.take(pairs + step, mode="wrap")) for step in (-6, 6)]
    return pairs[:, np.minimum(*near) < _MOST_BITS]


def _count_differing(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the number of bits in which each two words differ, or 32 if either is 0."""
    bits = np.unpackbits((a ^ b).view(np.uint8)).reshape(-1, 32)
    return np.where((a > 0) & (b > 0), np.einsum("ij->i", bits), 32)


def _agree(a: np.ndarray, b: np.ndarray, shift: int) -> bool:
    """Tell whether `a[i]` is like `b[i + shift]` over half of the shorter one's sound or more."""
    shorter = min(np.count_nonzero(a), np.count_nonzero(b))
    a, b = a[max(-shift, 0) :], b[max(shift, 0) :]
    bits = _count_differing(a[: len(b)], b[: len(a)])
    bits = bits[bits < 32]
    return len(bits) >= max(shorter / 2, _LEAST_WORDS) and bits.mean() <= _MOST_BITS
