"""Weights that give rare speakers, languages and lengths a fairer share of an epoch."""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from ttskit.corpus import Corpus
from ttskit.corpus.selection import Selectable
from ttskit.datasets.sources import as_source
from ttskit.errors import DataError
from ttskit.fields import MapDataset, frame_field
from ttskit.summaries import counted, summary_html

_LENGTH_GROUPS = 10
_SHOWN = {"group": "", "before": ".1%", "after": ".1%", "hours_before": ".3f", "hours_after": ".3f"}


class Weights(np.ndarray):
    """What `balance` returns: a float64 array that shows a preview of itself in a notebook."""

    # The data, each item's group and the groups' names. Arrays derived from this one have none.
    _source: tuple[MapDataset, np.ndarray, list[str]] | None = None

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()]  # sums and products are plain numbers and arrays

    def summary(self) -> dict[str, Any]:
        """Return the most repeated item, its expected `repeats` an epoch, and the `groups`.

        Each group has its share of an epoch's items `before` and `after`, from 0 to 1, and its
        `hours_before` and `hours_after` if the data has `seconds`. Largest groups come first.
        """
        if self._source is None:
            raise ValueError("Only the array that balance returned knows its groups.")
        data, group, names = self._source
        draws, fields = np.asarray(self) * len(self), _fields(data)
        columns = {"before": np.bincount(group) / len(self), "after": np.bincount(group, self)}
        if "seconds" in fields:
            hours = np.nan_to_num(_column(data, "seconds")) / 3600
            columns["hours_before"] = np.bincount(group, hours)
            columns["hours_after"] = np.bincount(group, hours * draws)
        groups = [
            {"group": names[index]} | {name: float(row[index]) for name, row in columns.items()}
            for index in np.argsort(-columns["before"], kind="stable")
        ]
        top = int(draws.argmax())
        name = data[top]["id"] if "id" in fields else top
        return {"most_repeated": name, "repeats": float(draws[top]), "groups": groups}

    def _repr_html_(self) -> str | None:
        if self._source is None:
            return None
        found = self.summary()
        rows = [
            {name.replace("_", " "): format(value, _SHOWN[name]) for name, value in row.items()}
            for row in found["groups"]
        ]
        if len(rows) > 20:
            rows[10:-10] = [dict.fromkeys(rows[0], "…")]
        top = "most repeated: item {most_repeated!r}, {repeats:.1f} times an epoch".format(**found)
        facts = [counted(len(self), "item"), counted(len(found["groups"]), "group"), top]
        return summary_html("Weights", facts, rows)


def balance(
    data: MapDataset,
    by: Any,
    *,
    strength: float = 1.0,
    max_repeat: float | None = None,
    shares: Mapping[Any, float] | None = None,
) -> Weights:
    """Return float64 weights `(items,)` that sum to 1, for `Loader`, or any weighted sampler.

    `data` is a corpus, a store, a map-style dataset or plain lengths. `by` says how to group the
    items: a column's name, `"length"`, or an array with a label for each item. A list such as
    `["speaker", "length"]` makes a group of each combination. `"length"` makes up to ten groups of
    equal width; outliers, and any group with under 1% of the items, join the next group.

    A group's share of an epoch is proportional to `count ** (1 - strength)`, so 0 changes nothing
    and 1 gives equal shares. `shares={"de": 0.2}` fixes a group's share, and the other groups
    divide the rest. If it names every group, the shares are scaled to sum to 1. No item is drawn
    more than `max_repeat` times an epoch on average.

    >>> weights = balance([300, 410, 520, 380], by=["ann", "ann", "ann", "bob"])
    >>> weights.round(3).tolist(), weights.summary()["groups"][1]
    ([0.167, 0.167, 0.167, 0.5], {'group': 'bob', 'before': 0.25, 'after': 0.5})
    >>> balance([300, 410, 520], by=["en", "en", "de"], shares={"de": 0.2}).round(3).tolist()
    [0.4, 0.4, 0.2]
    """
    if not 0 <= strength <= 1:
        raise ValueError(f"strength={strength} must be from 0 (no change) to 1 (equal shares).")
    if max_repeat is not None and not max_repeat >= 1:
        raise ValueError(f"max_repeat={max_repeat} must be at least 1, to fill an epoch.")
    if not len(data):
        raise DataError("There are no items to balance. Check the split or filter that chose them.")
    keys = by if _lists_keys(data, by) else [by]
    group, names = _find_groups(data, keys[0])
    for key in keys[1:]:
        other, others = _find_groups(data, key)
        pairs, group = np.unique(group * len(others) + other, return_inverse=True)
        names = [f"{names[a]}, {others[b]}" for a, b in zip(*np.divmod(pairs, len(others)))]

    counts = np.bincount(group)
    pull = counts ** -float(strength)
    if shares is not None:
        pull = _share_out(shares, names, counts * pull) / counts
    repeats, free = np.zeros(len(counts)), pull > 0
    if max_repeat and max_repeat * (kept := counts[free].sum()) < len(group):
        raise ValueError(
            f"shares= leaves {counted(kept, 'item')}, which max_repeat={max_repeat} keeps from "
            f"filling an epoch of {len(group):,}. Raise it, or select the rows that you want first."
        )
    while free.any():  # what the capped groups give up goes to the others, in proportion
        left = len(group) - math.fsum(counts * repeats * ~free)
        repeats[free] = pull[free] * left / math.fsum(counts * pull * free)
        if not (over := free & (repeats > (max_repeat or np.inf))).any():
            break
        repeats[over], free[over] = max_repeat, False
    weights = (repeats / len(group))[group].view(Weights)
    weights._source = data, group, names
    return weights


def _share_out(shares: Mapping[Any, float], names: list[str], usual: np.ndarray) -> np.ndarray:
    """Return each group's share: as given, or its `usual` part of what the given ones leave."""
    given = np.full(len(names), np.nan)
    for label, share in shares.items():
        name = ", ".join(map(str, label)) if isinstance(label, tuple) else str(label)
        if name not in names:
            raise ValueError(f"shares= names {label!r}, but the groups are such as {names[:12]}.")
        if not 0 <= share < math.inf:
            raise ValueError(f"shares= gives {label!r} {share}. A share is a number from 0 up.")
        given[names.index(name)] = share
    rest, total = np.isnan(given), math.fsum(np.nan_to_num(given))
    if rest.any() and total > 1 - 1e-9:
        raise ValueError(
            f"shares= sums to {total:g}, which leaves nothing for {names[rest.argmax()]!r}. "
            "Lower them, or name every group; a share of 0 leaves one out."
        )
    given[rest] = (1 - total) * usual[rest] / usual[rest].sum()
    if not given.any():
        raise ValueError("shares= gives every group 0. Give one of them more.")
    return given


def _lists_keys(data: MapDataset, by: Any) -> bool:
    """Tell a list of things to group by from a plain list of labels."""
    if not isinstance(by, list | tuple) or not by:
        return False
    known = {"length", *_fields(data)}
    keys = (key in known if isinstance(key, str) else np.ndim(key) == 1 for key in by)
    return all(keys) if len(by) == len(data) else any(keys)


def _fields(data: MapDataset) -> tuple[str, ...]:
    if isinstance(data, Corpus):  # which can always measure its audio
        return tuple(dict.fromkeys([*data.columns, "seconds"]))
    return tuple(first) if isinstance(first := data[0], Mapping) else ()


def _column(data: MapDataset, name: str) -> Any:
    if name not in (fields := _fields(data)):
        raise ValueError(
            f"There is no column {name!r}. Use one of {['length', *fields]}, or a label for each "
            f"item, such as store[{name!r}]."
        )
    if isinstance(data, Selectable):  # a corpus or a store
        return data[name]
    return [data[index][name] for index in range(len(data))]


def _lengths(data: MapDataset) -> tuple[Any, str]:
    """Return the items' lengths and their unit: seconds where known, so that all forms agree."""
    if not (fields := _fields(data)):
        return data, ""
    if "seconds" in fields or not (field := frame_field(fields)):
        return _column(data, "seconds"), " s"
    return as_source(data).lengths(field), ""


def _find_groups(data: MapDataset, key: Any) -> tuple[np.ndarray, list[str]]:
    """Return each item's group, numbered from 0 without gaps, and the groups' names."""
    if isinstance(key, str) and key == "length":
        return _group_lengths(*_lengths(data))
    labels = _column(data, key) if isinstance(key, str) else key
    try:
        labels = labels.numpy() if isinstance(labels, torch.Tensor) else labels
        coded = pa.chunked_array([pa.array(labels, from_pandas=True)]).combine_chunks()
        coded = coded.dictionary_decode() if pa.types.is_dictionary(coded.type) else coded
        coded = coded.dictionary_encode(null_encoding="encode")
    except (pa.ArrowException, TypeError) as error:
        raise DataError(
            f"Give a label for each item, all strings or all numbers: {error}"
        ) from None
    if len(coded) != len(data):
        found = f"{counted(len(data), 'item')} but {counted(len(coded), 'label')}"
        raise DataError(f"Got {found}. Give one label for each item.")
    names = [str(name) for name in coded.dictionary.to_pylist()]
    return coded.indices.to_numpy().astype(np.int64), names


def _group_lengths(values: Any, unit: str) -> tuple[np.ndarray, list[str]]:
    lengths = np.asarray(values)
    if lengths.ndim != 1 or lengths.dtype.kind not in "iuf":
        raise DataError("by='length' needs a list of lengths, or items that are dicts.")
    if len(bad := np.flatnonzero(~np.isfinite(lengths))):
        raise DataError(f"item {bad[0]} has length {lengths[bad[0]]}. Fix it or filter it out.")
    ranked = np.sort(lengths[:: len(lengths) // 50_000 + 1])
    trim = min(len(ranked) // 100 + 1, (len(ranked) - 1) // 2)  # outliers must not stretch them
    edges = np.linspace(float(ranked[trim]), float(ranked[-1 - trim]), _LENGTH_GROUPS + 1)[1:-1]
    bins = np.zeros(len(lengths), np.uint8)
    for edge in edges:
        bins += lengths > edge
    kept, placed, least = [], 0, max(len(lengths) // 100, 2)
    for index, below in enumerate(np.cumsum(np.bincount(bins))):
        if min(below - placed, len(lengths) - below) >= least:  # a group needs enough items
            kept.append(index)
            placed = below
    bounds = [lengths.min(), *edges[kept], lengths.max()]
    shown = [f"{bound:,.0f}" if bound >= 1000 else f"{bound:.4g}" for bound in bounds]
    names = [f"{low} to {high}{unit}" for low, high in pairwise(shown)]
    return np.searchsorted(kept, range(_LENGTH_GROUPS))[bins], names
