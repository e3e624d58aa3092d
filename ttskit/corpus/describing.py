"""What a corpus or a store holds: as figures by speaker, and as a pandas table."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ttskit.errors import DataError, require
from ttskit.summaries import shorten, summary_html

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
        groups = [
            {"speaker": shorten(name)} | {key: _format(key, value) for key, value in row.items()}
            for name, row in shown
        ]
        if len(named) > _SHOWN:
            groups.append(dict.fromkeys(groups[0], "") | {"speaker": f"{len(named[_SHOWN:])} more"})
        rarest = [
            {
                "rarest symbol": _name(r["symbol"]),
                "count": f"{r['count']:,}",
                "in": str(r["example"]),
            }
            for r in self.rarest[:_RAREST]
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


def _name(symbol: Any) -> str:
    """Add the code point to a letter that may be invisible, or look like another."""
    odd = isinstance(symbol, str) and len(symbol) == 1 and not symbol.isascii()
    return f"{symbol!r} U+{ord(symbol):04X}" if odd else repr(symbol)


def _table_text(rows: list[dict[str, str]]) -> str:
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    first, *widths = (max(map(len, column)) for column in zip(*lines))
    cells = ([line[0].ljust(first), *map(str.rjust, line[1:], widths)] for line in lines)
    return "\n".join("  ".join(line).rstrip() for line in cells)


def _is_corpus(data: Any) -> bool:
    return hasattr(data, "to_arrow")


def _measure(data: Any) -> tuple[np.ndarray | None, str]:
    """Return the rows' seconds, or else why not. A corpus of text alone needs no reason."""
    try:
        return data["seconds"], ""
    except DataError as error:
        note = f"No lengths, as some audio cannot be read: see audit(corpus). {error}"
        return None, note if any(data["audio"]) else ""


def _symbols(data: Any, names: Sequence[str]) -> Iterator[Sequence[Any]]:
    """Yield each row's tokens in a store that has them, and otherwise its text's characters."""
    if "tokens" in names and not _is_corpus(data):
        tokenizer = data.tokenizer
        table = tokenizer and np.array(tokenizer.symbols, object)
        real = slice(1, None, 2) if tokenizer and tokenizer.blank else slice(None)
        for start in range(0, len(data), 4096):
            for ids in data[start : start + 4096]["tokens"]:
                yield (table[ids[real]] if tokenizer else ids.ravel()).tolist()
    elif "text" in names:
        for text in data["text"]:  # `write_store` takes anything under this name
            yield unicodedata.normalize("NFC", text) if isinstance(text, str) else ""


def describe(data: Any, ids: Sequence[Any]) -> Description:
    """Return the figures of a corpus or a store, whose rows have these ids."""
    names = data.columns if _is_corpus(data) else data.fields
    speakers = list(map(str, data["speaker"])) if "speaker" in names else [""] * len(data)
    seconds, note = _measure(data) if _is_corpus(data) or "seconds" in names else (None, "")

    counts: dict[str, Counter[Any]] = defaultdict(Counter)
    examples: dict[Any, Any] = {}
    for id, speaker, symbols in zip(ids, speakers, _symbols(data, names)):
        known = len(counts[speaker])
        counts[speaker].update(symbols)
        if len(counts[speaker]) > known:
            examples.update((symbol, id) for symbol in symbols if symbol not in examples)
    total: Counter[Any] = Counter()
    for count in counts.values():
        total.update(count)

    def figures(rows: Sequence[int], count: Counter[Any]) -> dict[str, float]:
        found: dict[str, float] = {"clips": len(rows)}
        if seconds is not None and len(rows):
            found["hours"] = float(np.nansum(seconds[rows])) / 3600
            lengths = np.nanpercentile(seconds[rows], [0, 50, 100]).tolist()
            found.update(zip(("shortest", "median", "longest"), lengths))
        return found | ({"symbols": count.total(), "distinct": len(count)} if total else {})

    groups = defaultdict(list)
    for row, speaker in enumerate(speakers):
        groups[speaker].append(row)
    each = {speaker: figures(rows, counts[speaker]) for speaker, rows in groups.items()}
    largest = sorted(each.items(), key=lambda pair: -pair[1].get("hours", pair[1]["clips"]))
    rarest = [
        {"symbol": symbol, "count": count, "example": examples[symbol]}
        for symbol, count in sorted(total.items(), key=lambda pair: pair[::-1])
    ]
    return Description(figures(range(len(data)), total), dict(largest), rarest, note)


def to_pandas(data: Any) -> Any:
    """Return the columns of a corpus or a store, without the arrays."""
    pandas = require("pandas", "to_pandas")
    if _is_corpus(data):
        table = data.to_arrow()
        frame = table.select([f.name for f in table.schema if not _is_array(f.type)]).to_pandas()
        if (seconds := _measure(data)[0]) is not None:
            frame["seconds"] = seconds
        return frame
    columns = {}
    for name in data.fields:
        try:
            columns[f"{name}_lengths"] = data.lengths(name)
        except KeyError:  # it is no array
            columns[name] = data[name]
    return pandas.DataFrame(columns)


def _is_array(kind: pa.DataType) -> bool:
    if not hasattr(kind, "value_field"):  # it is no list
        return False
    return pa.types.is_primitive(kind.value_type) or _is_array(kind.value_type)
