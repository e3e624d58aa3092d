"""Selecting, splitting and describing rows, alike for a corpus and a store."""

import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from ttskit.corpus import describing, splitting
from ttskit.errors import DataError

Self = TypeVar("Self", bound="Selectable")


class Selectable:
    """`rows[i]` is a dict, `rows["name"]` an array, and a mask, slice or list selects rows."""

    def __len__(self) -> int:
        raise NotImplementedError

    def _column(self, name: str) -> np.ndarray:
        raise NotImplementedError

    def _row(self, row: int) -> dict[str, Any]:
        raise NotImplementedError

    def _select(self: Self, rows: np.ndarray) -> Self:
        raise NotImplementedError

    def _ids(self) -> Iterable[Any]:
        return self._column("id")

    def _split_keys(self) -> Iterable[Any]:
        return self._ids()

    def _optional(self, name: str) -> np.ndarray:
        """Return a column, or "" for each row if there is no such column."""
        try:
            return self._column(name)
        except KeyError:
            return np.full(len(self), "", object)

    def _symbols(self) -> Iterator[Sequence[describing.Symbol]]:
        for text in self._optional("text"):  # `write_store` takes anything under this name
            yield unicodedata.normalize("NFC", text) if isinstance(text, str) else ""

    def _try_seconds(self) -> tuple[np.ndarray | None, str]:
        """Return the rows' seconds, or None and the reason. Text without audio needs no reason."""
        try:
            return self._column("seconds"), ""
        except KeyError:
            return None, ""
        except DataError as error:
            note = f"No lengths, as some audio cannot be read: see audit(corpus). {error}"
            return None, note if any(self._optional("audio")) else ""

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return self._column(key)
        if isinstance(key, int | np.integer) or getattr(key, "ndim", None) == 0:
            return self._row(int(select_rows([int(key)], len(self))[0]))
        return self._select(select_rows(key, len(self)))

    def split(
        self: Self, val: float = 0.05, *, by: str | None = None, seed: int = 0
    ) -> tuple[Self, Self]:
        """Return `(train, val)`, with about the share `val` held out.

        A `split` column decides first, and its test rows are in neither result. Otherwise a hash
        of `seed` and the id decides, so a row keeps its side as the data grows. Rows stay together
        if they have the same value in the column `by`, the same audio, or one speaker's same text.
        """
        if not 0 <= val <= 1:
            raise ValueError(f"val={val!r} must be a share between 0 and 1, such as 0.05.")
        sides = self._assign(val, by, seed)
        train, held = self[sides == splitting.TRAIN], self[sides == splitting.VAL]
        if 0 < val < 1 and len(self) and not (len(train) and len(held)):
            cause = "the `split` column holds rows out, or by= or copies keep them together"
            warnings.warn(f"{'val' if len(train) else 'train'} is empty: {cause}.", stacklevel=2)
        return train, held

    def _assign(self, val: float, by: str | None = None, seed: int = 0) -> np.ndarray:
        groups = [f"{label}" for label in self[by]] if by else []
        ids = [f"{id}" for id in self._split_keys()]
        return splitting.assign(self._optional, ids, val, groups, seed)

    def index(self, id: Any) -> Any:
        """Return the number of the row with this id, or for several ids an int64 array of them.

        >>> from ttskit.corpus import Corpus
        >>> corpus = Corpus({"id": ["a", "b"], "text": ["One.", "Two."]})
        >>> corpus[corpus.index("b")]["text"], corpus.index(["b", "a"])
        ('Two.', array([1, 0]))
        """
        rows: dict[str, int] = {}
        for row, name in enumerate(self._ids()):
            rows.setdefault(str(name), row)
        try:
            if isinstance(id, str) or not isinstance(id, Iterable):
                return rows[str(id)]
            return np.array([rows[str(each)] for each in id], np.int64)
        except KeyError as error:
            known = f"The ids look like {next(iter(rows))!r}" if rows else "There are no rows"
            raise KeyError(f"No row has the id {error.args[0]!r}. {known}.") from None

    def describe(self) -> describing.Description:
        """Return hours, lengths and symbols, in all and by speaker, and the rarest symbols.

        The symbols are a store's tokens, or the characters of a corpus's texts.

        >>> from ttskit.corpus import Corpus
        >>> rows = {"id": [0, 1], "text": ["aab", "ab"], "speaker": ["ann", "bo"]}
        >>> Corpus(rows | {"seconds": [9, 27]}).describe()
        speaker  clips  hours  shortest  median  longest  symbols  distinct
        (all)        2  0.010     9.0 s  18.0 s   27.0 s        5         2
        bo           1  0.007    27.0 s  27.0 s   27.0 s        2         2
        ann          1  0.003     9.0 s   9.0 s    9.0 s        3         2
        <BLANKLINE>
        rarest symbol  count  in
        'b'                2   0
        'a'                3   0
        """
        rows = zip(self._ids(), map(str, self._optional("speaker")), self._symbols())
        return describing.describe(rows, *self._try_seconds())


def select_rows(key: Any, n: int) -> np.ndarray:
    """Return the int64 row numbers that a mask, indices or a slice pick out of `n` rows."""
    if isinstance(key, slice):
        return np.arange(*key.indices(n), dtype=np.int64)
    rows = np.asarray(key)
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "biu"):
        raise TypeError(
            "Select with a row number, a column's name, a slice, a mask or a list of row "
            f"numbers, not {rows.dtype} of shape {rows.shape}."
        )
    if rows.dtype == bool:
        if len(rows) != n:
            raise IndexError(f"The mask has {len(rows)} entries, but there are {n} rows.")
        return np.flatnonzero(rows).astype(np.int64)
    if (outside := rows[(rows >= n) | (rows < -n)]).size:
        raise IndexError(f"Row {outside[0]} is out of range: there are {n} rows.")
    return rows.astype(np.int64) % max(n, 1)
