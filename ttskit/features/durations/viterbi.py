"""The Viterbi search through left-to-right chains of states, for many clips at once."""

from collections.abc import Sequence

import numpy as np

SILENCE = 0  # the one state that a path may skip


def best_paths(
    scores: Sequence[np.ndarray], chains: Sequence[np.ndarray], costs: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """Return for each clip the likeliest place in its chain at each frame, as (frames,) ints.

    A clip has (frames, states) log-likelihoods, the (places,) states that it passes in order, and
    the (places,) cost of entering each. A chain starts and ends in silence, never has two
    silences in a row, and has a frame for each of its other places.

    >>> scores = np.array([[-9, 0, -9], [0, -9, -9], [-9, -9, 0], [-9, -9, 0]])
    >>> best_paths([scores], [np.array([0, 1, 0, 2, 0])], [np.zeros(5)])
    [array([1, 2, 3, 3])]
    """
    # The chains lie end to end, so that one NumPy call serves a frame of every clip. Frames of
    # certain silence follow each clip, which brings every path to its chain's last place.
    width = scores[0].shape[1]
    table = np.full((max(map(len, scores)) + 1, len(scores), width), -np.inf, np.float32)
    table[:, :, SILENCE] = 0
    for i, clip in enumerate(scores):
        table[: len(clip), i] = clip
    columns = np.concatenate([chain + i * width for i, chain in enumerate(chains)])
    bounds = np.cumsum([0, *map(len, chains)])
    firsts = bounds[:-1]
    enter = -np.concatenate(costs, dtype=np.float32)
    skip = np.where(np.roll(columns % width, 1) == SILENCE, 0, -np.inf).astype(np.float32)
    enter[firsts] = skip[firsts] = skip[firsts + 1] = -np.inf  # no way in from the clip before

    padded = np.full(len(columns) + 2, -np.inf, np.float32)
    best, one_back, two_back = padded[2:], padded[1:-1], padded[:-2]
    best[firsts] = 0
    moved, skipped = np.empty((2, len(table), len(columns)), bool)
    for row, moves, skips in zip(table, moved, skipped):
        step, leap = one_back + enter, two_back + skip
        np.greater(leap, step, out=skips)
        np.maximum(leap, step, out=step)
        np.greater(step, best, out=moves)
        np.maximum(step, best, out=step)
        np.add(step, row.take(columns), out=best)

    paths = []
    for clip, first, end in zip(scores, firsts, bounds[1:].tolist()):
        place, path = end - 1, []
        for frame in range(len(clip), 0, -1):
            if moved[frame, place]:
                place -= 2 if skipped[frame, place] else 1
            path.append(place)
        paths.append(np.array(path[::-1]) - first)
    return paths
