"""Which rows are trained on, which validate, and which do neither. docs/splits.md has the rules."""

import hashlib
from collections import Counter
from collections.abc import Callable, Hashable, Sequence

import numpy as np

TRAIN, VAL, TEST, OPEN = range(4)  # OPEN: the `split` column does not say
Columns = Callable[[str], np.ndarray]  # a column by its name, or "" for each row if there is none


def side_of(name: object) -> int:
    """Return the side that a value of a `split` column names: "dev-clean" is VAL."""
    if name is None or name != name or not (word := str(name).strip().lower()):
        return OPEN
    return TRAIN if word.startswith("train") else VAL if word.startswith(("val", "dev")) else TEST


def assign(column: Columns, ids: list[str], val: float, by: list[str], seed: int) -> np.ndarray:
    """Return TRAIN, VAL or TEST for each row. `by` holds the rows' groups, if there are any."""
    labels = by or _without_prefixes(ids, column)
    groups = _group(column, by or ids, labels, bool(by))
    sides = np.array([side_of(name) for name in column("split")], int)
    named = np.full(len(sides), OPEN)
    np.minimum.at(named, groups, sides)
    sides = np.where(sides == OPEN, named[groups], sides)  # a copy follows its named original
    free = (sides == OPEN) | ((sides == TRAIN) & (VAL not in sides))
    hashes = (hashlib.blake2b(f"{seed}:{labels[row]}".encode(), digest_size=8) for row in groups)
    scores = np.frombuffer(b"".join(h.digest() for h in hashes), "<u8") >> 11
    sides[free] = np.where(scores[free] < val * 2**53, VAL, TRAIN)
    for side, nearest in (VAL, min), (TRAIN, max):
        if 0 < val < 1 and free.any() and side not in sides:
            row = nearest(np.flatnonzero(free), key=lambda i: (scores[i], ids[i]))
            sides[free & (groups == groups[row])] = side
    return sides


def _plain(values: np.ndarray) -> list[str | float | None]:
    """Return a column with None for "", 0, NaN and arrays, which a store may hold by any name."""
    kinds = str, int, float
    return [v if isinstance(v, kinds) and v and v == v else None for v in values.tolist()]


def _without_prefixes(ids: list[str], column: Columns) -> list[str]:
    """Return the ids as they were before `concat` joined their corpora, however often."""
    name = "source"
    while any(sources := _plain(column(name))):
        ids = [id.removeprefix(f"{source}_") if source else id for id, source in zip(ids, sources)]
        name = f"inner_{name}"
    return ids


def _group(column: Columns, keys: list[str], labels: list[str], by: bool) -> np.ndarray:
    """Return for each row the row that leads its group: the one whose label sorts first."""
    spans = zip(*(_plain(column(name)) for name in ("audio", "start", "end")))
    sounds = [span if span[0] else None for span in spans]
    speakers, texts = _plain(column("speaker")), _plain(column("text"))
    words = (str(text or "").casefold().strip(' .!?…。！？"“”') for text in texts)
    sentences = [(speaker, said) if said else None for speaker, said in zip(speakers, words)]
    counts = list(Counter(filter(None, sentences)).values())
    if 2 * counts.count(1) < len(counts):  # most texts repeat, as in a corpus of digits
        sentences = []
    groups = _join(np.arange(len(keys)), keys, labels)
    # A greeting that opens every episode must not make one group of them all.
    for links, most in (sounds, len(keys) - 1), (sentences, len(keys) / 2):
        joined = _join(groups, links, labels)
        before, after = (np.bincount(each, minlength=1).max() for each in (groups, joined))
        groups = groups if by and after > max(before, most) else joined
    return groups


def _join(groups: np.ndarray, keys: Sequence[Hashable], labels: list[str]) -> np.ndarray:
    """Merge the groups of rows that have the same key, by union-find. None is no key."""
    leaders, first = groups.tolist(), dict[Hashable, int]()

    def find(row: int) -> int:
        while leaders[row] != row:
            leaders[row] = leaders[leaders[row]]
            row = leaders[row]
        return row

    for row, key in enumerate(keys):
        if key is not None and (other := first.setdefault(key, row)) != row:
            leader, follower = sorted((find(other), find(row)), key=labels.__getitem__)
            leaders[follower] = leader
    return np.array([find(row) for row in range(len(leaders))], int)
