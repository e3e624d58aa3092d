"""Text for a language model, one sentence a line."""

import os
from array import array
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ttskit import text
from ttskit.datasets.base import FileDataset
from ttskit.errors import DataError, located
from ttskit.fields import PAD_VALUES, Item
from ttskit.files import StrPath, read_lines


class Sentences:
    """A text file, and the tokenizer that turns its lines into bos, ids, eos."""

    def __init__(
        self, path: StrPath, tokenizer: Any, bos: int | None, eos: int | None, encoding: str | None
    ) -> None:
        self.path, self._encoding = os.path.abspath(path), encoding
        if isinstance(tokenizer, str | Mapping):
            tokenizer = text.tokenizer(tokenizer)
        self.tokenizer = tokenizer
        # Under "characters" and "phonemes" a further script changes no id, so the table may grow.
        self._grows = isinstance(tokenizer, text.Tokenizer) and tokenizer.is_new
        self.bos = self._find_end("bos", "cls") if bos is None else int(bos)
        self.eos = self._find_end("eos", "sep") if eos is None else int(eos)

    def _find_end(self, name: str, bert_name: str) -> int:
        tokenizer = self.tokenizer
        if isinstance(tokenizer, text.Tokenizer):
            return 0  # the padding id is free, since targets are padded with -100
        found = [getattr(tokenizer, f"{each}_token_id", None) for each in (name, bert_name)]
        found.append(getattr(tokenizer, f"{name}_id", lambda: None)())  # SentencePiece: -1 for none
        for token in found:
            if token is not None and token >= 0:
                return int(token)
        raise ValueError(f"This tokenizer names no {name} token. Pass its id as {name}=.")

    def lines(self) -> Iterator[tuple[int, str]]:
        lines = read_lines(self.path, encoding=self._encoding)
        return ((number, sentence) for number, line in lines if (sentence := line.strip()))

    def encode(self, number: int, sentence: str) -> list[int]:
        tokenizer = self.tokenizer
        with located(f"{self.path}, line {number}"):
            if self._grows:
                ids = self._look_up(tokenizer.split(sentence))
            elif hasattr(tokenizer, "add_special_tokens"):  # Hugging Face would add its own ends
                ids = tokenizer.encode(sentence, add_special_tokens=False)
            elif hasattr(tokenizer, "encode_as_ids"):
                ids = tokenizer.encode_as_ids(sentence)
            else:
                ids = getattr(tokenizer, "encode", tokenizer)(sentence)
        return [self.bos, *getattr(ids, "ids", ids), self.eos]

    def _look_up(self, symbols: list[str]) -> list[int]:
        try:
            return self.tokenizer.look_up(symbols)
        except DataError:
            if len(self.tokenizer.symbols) == 1 or any(len(symbol) > 1 for symbol in symbols):
                raise  # an open vocabulary, whose ids would depend on the order of the lines
            self.tokenizer = self.tokenizer.extend(symbols)
            return self.tokenizer.look_up(symbols)


def shifted(ids: Any) -> Item:
    """Return the inputs and the targets of next-token prediction."""
    return {"tokens": np.array(ids[:-1], np.int64), "targets": np.array(ids[1:], np.int64)}


class TextDataset(FileDataset):
    """Items of `id` (the line's number), `tokens` (bos, ids) and `targets` (ids, eos).

    Lines are stripped, and blank ones hold no item; the file may be gzipped. `tokenizer` is
    ttskit's (or its name), SentencePiece's, Hugging Face's, or a function from text to ids. `bos`
    and `eos` default to the tokenizer's own, and to 0 with ttskit's. Lines of more than
    `max_item_tokens` are left out, with a warning, and listed in `skipped`. With "characters"
    or "phonemes", `dataset.tokenizer` has a table that covers the file's scripts.

    >>> np.savetxt("text.txt", ["a bb"], "%s")
    >>> TextDataset("text.txt", lambda line: [len(w) + 2 for w in line.split()], bos=1, eos=2)[0]
    {'id': '1', 'tokens': array([1, 3, 4]), 'targets': array([3, 4, 2])}
    """

    fields = ("id", "tokens", "targets")
    pad_values = PAD_VALUES

    def __init__(
        self,
        path: StrPath,
        tokenizer: Any,
        *,
        bos: int | None = None,
        eos: int | None = None,
        max_item_tokens: int | None = None,
        encoding: str | None = None,
    ) -> None:
        sentences = Sentences(path, tokenizer, bos, eos, encoding)
        ids, self._flat, self._starts = [], array("i"), array("q", [0])
        for number, sentence in sentences.lines():
            ids.append(str(number))
            self._flat.extend(sentences.encode(number, sentence))
            self._starts.append(len(self._flat))
        self.tokenizer = sentences.tokenizer
        if isinstance(self.tokenizer, text.Tokenizer):
            self._tables = {"text.symbols": tuple(self.tokenizer.symbols)}
        lengths = dict.fromkeys(self.fields[1:], np.diff(self._starts) - 1)
        super().__init__(path, ids, lengths, {"tokens": max_item_tokens})

    def _load(self, row: int) -> Item:
        return shifted(self._flat[self._starts[row] : self._starts[row + 1]])
