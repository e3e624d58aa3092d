"""What `describe` reports of a corpus or a store: hours, lengths and symbols, by speaker."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ttskit.summaries import label_names, summary_html

Symbol = str | int  # an int where a store has token ids but no tokenizer
_SHOWN = 20  # speakers; the rest are only in `speakers`
_RAREST = 10


@dataclass(frozen=True, repr=False)
class Description:
    """What `describe` returns. It shows itself as tables, in a notebook and in a terminal.

    `whole`, and each value of `speakers`, has `clips`, `hours`, the `shortest`, `median` and
    `longest` clip in seconds, and the count of `symbols` and of `distinct` ones. `rarest` lists
    each `symbol` with its `count` and the id of an `example`, rarest first.
    """

    whole: dict[str, float]
    speakers: dict[str, dict[str, float]]
    rarest: list[dict[str, Any]]
    _note: str = ""

    def _tables(self) -> list[list[dict[str, str]]]:
        named = [(name or "(unnamed)", row) for name, row in self.speakers.items()]
        shown = [("(all)", self.whole), *(named[:_SHOWN] if any(self.speakers) else ())]
        labels = label_names(name for name, _ in shown)
        groups = [
            {"speaker": labels[name]} | {key: _format(key, value) for key, value in row.items()}
            for name, row in shown
        ]
        if len(named) > _SHOWN:
            groups.append(dict.fromkeys(groups[0], "") | {"speaker": f"{len(named[_SHOWN:])} more"})
        rarest = [
            {"rarest symbol": _name(symbol), "count": f"{count:,}", "in": str(example)}
            for symbol, count, example in map(dict.values, self.rarest[:_RAREST])
        ]
        return [groups, rarest] if rarest else [groups]

    def __repr__(self) -> str:
        return "\n\n".join(filter(None, [*map(_table_text, self._tables()), self._note]))

    def _repr_html_(self) -> str:
        return summary_html("Description", [self._note], *self._tables())


def _format(key: str, value: float) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:,.3f}" if key == "hours" else f"{value:,.1f} s"


def _name(symbol: Symbol) -> str:
    """Add the code point to a letter that may be invisible, or look like another."""
    if isinstance(symbol, str) and len(symbol) == 1 and not symbol.isascii():
        return f"{symbol!r} U+{ord(symbol):04X}"
    return repr(symbol)


def _table_text(rows: list[dict[str, str]]) -> str:
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    first, *widths = (max(map(len, column)) for column in zip(*lines))
    cells = ([line[0].ljust(first), *map(str.rjust, line[1:], widths)] for line in lines)
    return "\n".join("  ".join(line).rstrip() for line in cells)


def describe(
    rows: Iterable[tuple[object, str, Sequence[Symbol]]], seconds: np.ndarray | None, note: str
) -> Description:
    """Summarise rows of an id, a speaker and symbols. `seconds` holds their lengths, if known."""
    groups: dict[str, list[int]] = defaultdict(list)
    counts: dict[str, Counter[Symbol]] = defaultdict(Counter)
    examples: dict[Symbol, object] = {}
    for row, (id, speaker, symbols) in enumerate(rows):
        groups[speaker].append(row)
        known = len(counts[speaker])
        counts[speaker].update(symbols)
        if len(counts[speaker]) > known:
            examples.update((symbol, id) for symbol in symbols if symbol not in examples)
    total: Counter[Symbol] = Counter()
    for count in counts.values():
        total.update(count)

    def figures(rows: Sequence[int], count: Counter[Symbol]) -> dict[str, float]:
        found: dict[str, float] = {"clips": len(rows)}
        if seconds is not None and len(rows):
            found["hours"] = float(np.nansum(seconds[rows])) / 3600
            lengths = np.nanpercentile(seconds[rows], [0, 50, 100]).tolist()
            found.update(zip(("shortest", "median", "longest"), lengths))
        return found | ({"symbols": count.total(), "distinct": len(count)} if total else {})

    each = {speaker: figures(rows, counts[speaker]) for speaker, rows in groups.items()}
    largest = sorted(each.items(), key=lambda pair: -pair[1].get("hours", pair[1]["clips"]))
    rarest = [
        {"symbol": symbol, "count": count, "example": examples[symbol]}
        for symbol, count in sorted(total.items(), key=lambda pair: pair[::-1])
    ]
    whole = figures(range(sum(map(len, groups.values()))), total)
    return Description(whole, dict(largest), rarest, note)
