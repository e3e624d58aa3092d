"""The tables and tokenizers that come with other people's models."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from ttskit.errors import DataError


def list_symbols(table: Iterable[str] | Mapping[str, Any]) -> list[str]:
    """Return a table in order of id. A mapping gives each symbol's id, or `[id]` as in Piper."""
    if not isinstance(table, Mapping):
        return [str(symbol) for symbol in table]
    by_id: dict[int, str] = {}
    for symbol, value in table.items():
        id = value[0] if isinstance(value, list) and len(value) == 1 else value
        if not isinstance(id, Integral) or id < 0 or by_id.setdefault(int(id), symbol) != symbol:
            raise ValueError(f"Each symbol needs one id of its own, but {symbol!r} has {value!r}.")
    return [by_id.get(id, f"<unused {id}>") for id in range(max(by_id, default=0) + 1)]


def is_pretrained(model: Any) -> bool:
    """Tell a Hugging Face or SentencePiece tokenizer from a name or a function."""
    return hasattr(model, "get_vocab") or hasattr(model, "encode_as_ids")


class Pretrained:
    """A Hugging Face or SentencePiece tokenizer, as a function from a text to its tokens."""

    def __init__(self, model: Any) -> None:
        self.model = model
        if hasattr(model, "get_vocab"):
            self.symbols = list_symbols(model.get_vocab())
            owner = model if hasattr(model, "unk_token") else getattr(model, "model", None)
            self._unknown = getattr(owner, "unk_token", None)
        else:
            self.symbols = [model.id_to_piece(id) for id in range(model.get_piece_size())]
            self._unknown = self.symbols[model.unk_id()]

    def __call__(self, text: str) -> list[str]:
        if hasattr(self.model, "get_vocab"):
            ids = self.model.encode(text, add_special_tokens=False)
        else:
            ids = self.model.encode_as_ids(text)
        tokens = [self.symbols[id] for id in getattr(ids, "ids", ids)]
        if self._unknown in tokens and str(self._unknown) not in text:
            raise DataError(
                f"The tokenizer turns part of {text[:60]!r} into {self._unknown!r}. "
                "Respell that part, or add its tokens to the tokenizer."
            )
        return tokens
