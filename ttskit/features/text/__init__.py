"""From text to token ids, with tables that never drift and no symbol dropped in silence."""

import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ttskit.errors import DataError, check_choice
from ttskit.features.text.english import SYMBOLS, join_english, split_english
from ttskit.features.text.phonemes import split_phonemes

PAD = "<pad>"
_NAMES = ("characters", "bytes", "symbols", "english", "phonemes")
_BYTES = [chr(byte) if 32 <= byte < 127 else f"<0x{byte:02X}>" for byte in range(256)]
_TABLES = {"bytes": [PAD, *_BYTES], "english": SYMBOLS}

G2P = Callable[[str], str | Iterable[str]]


@dataclass(frozen=True, repr=False)
class Tokenizer:
    """Turns text into ids and back. `symbols[i]` is the symbol of id i, and id 0 is padding."""

    name: str
    symbols: list[str]
    blank: bool = False
    language: str | None = None
    _fixed: bool = False
    _g2p: G2P | None = None

    def encode(self, text: str) -> list[int]:
        """Return the ids of a text. A symbol that the table lacks is a `DataError`."""
        return look_up(self, split_text(self, text))

    def decode(self, ids: Iterable[int]) -> str:
        """Return the cleaned text that ids spell, without padding and blanks."""
        numbers = [int(i) for i in ids if i != 0]
        if bad := [i for i in numbers if not 0 < i < len(self.symbols)]:
            raise DataError(f"Id {bad[0]} is outside this table of {len(self.symbols)} symbols.")
        symbols = [self.symbols[i] for i in numbers]
        if self.name == "bytes":
            return bytes(map(_BYTES.index, symbols)).decode(errors="replace")
        if self.name == "english":
            return join_english(symbols)
        return ("" if self.name == "characters" else " ").join(symbols)

    def __repr__(self) -> str:
        return f"Tokenizer({self.name!r}, {len(self.symbols)} symbols{', blanks' * self.blank})"

    @cached_property
    def _index(self) -> dict[str, int]:
        return {symbol: index for index, symbol in enumerate(self.symbols) if index}


def split_text(tokenizer: Tokenizer, text: str) -> list[str]:
    """Return the cleaned symbols of a text, before they are looked up."""
    source: str | Iterable[str] = unicodedata.normalize("NFC", text)
    if tokenizer._g2p and text.strip():
        source = tokenizer._g2p(str(source))
    if not isinstance(source, str):
        symbols = list(source)
    elif tokenizer.name == "english":
        symbols = split_english(source)
    elif tokenizer.name == "phonemes":
        symbols = split_phonemes(source, str(tokenizer.language))
    elif tokenizer.name == "bytes":
        symbols = [_BYTES[byte] for byte in source.encode(errors="surrogatepass")]
    else:
        symbols = source.split() if tokenizer.name == "symbols" else list(source)
    usable = tokenizer._index.keys() & symbols if tokenizer.name == "english" else symbols
    if not text.strip() or not any(symbol.strip() for symbol in usable):
        raise DataError(
            f"There is no text left of {text[:60]!r} after cleaning. "
            "Write its transcript, or remove the row."
        )
    return symbols


def look_up(tokenizer: Tokenizer, symbols: Sequence[str]) -> list[int]:
    """Look symbols up, and add the blanks."""
    try:
        ids = list(map(tokenizer._index.__getitem__, symbols))
    except KeyError:
        raise DataError(_explain_unknown(tokenizer, symbols)) from None
    if not tokenizer.blank:
        return ids
    spaced = [0] * (2 * len(ids) + 1)
    spaced[1::2] = ids
    return spaced


def _explain_unknown(tokenizer: Tokenizer, symbols: Sequence[str]) -> str:
    unknown = [symbol for symbol in dict.fromkeys(symbols) if symbol not in tokenizer._index]
    names = [f"{s!r} (U+{ord(s):04X})" if len(s) == 1 else repr(s) for s in unknown[:10]]
    fix = "Spell it out, remove it, or use a table that has it."
    if len(tokenizer.symbols) == 1:
        fix = "Its table is not learnt yet: use store.tokenizer, or pass symbols=."
    elif tokenizer.symbols[0] in unknown:
        fix = f"The table's first symbol, {tokenizer.symbols[0]!r}, is kept for padding. {fix}"
    return f"The {tokenizer.name} tokenizer has no id for {', '.join(names)}. {fix}"


def extend(tokenizer: Tokenizer, symbols: Iterable[str]) -> Tokenizer:
    """Return a tokenizer that has learnt these symbols too, unless the table is fixed."""
    if tokenizer._fixed:
        return tokenizer
    return replace(
        tokenizer, symbols=tokenizer.symbols + sorted(set(symbols) - set(tokenizer.symbols))
    )


def inherit(tokenizer: Tokenizer, old: Mapping[str, Any]) -> Tokenizer:
    """Return a tokenizer that keeps the ids of an older recipe, unless the table is fixed."""
    if tokenizer._fixed:
        return tokenizer
    return extend(replace(tokenizer, symbols=list(old["symbols"])), tokenizer.symbols[1:])


def to_recipe(tokenizer: Tokenizer) -> dict[str, Any]:
    """Return the JSON from which `tokenizer` rebuilds it."""
    return {
        "name": tokenizer.name,
        "symbols": list(tokenizer.symbols),
        "fixed": tokenizer._fixed,
        "blank": tokenizer.blank,
        "language": tokenizer.language,
        "g2p": tokenizer._g2p is not None,
    }


def _missing_g2p(text: str) -> str:
    raise ValueError("This recipe was made with a g2p function. Use tokenizer(recipe, g2p=...).")


def tokenizer(
    name: str | Mapping[str, Any] | Tokenizer,
    *,
    symbols: Iterable[str] | None = None,
    g2p: G2P | None = None,
    blank: bool = False,
    language: str | None = None,
) -> Tokenizer:
    """Return a tokenizer by its name, or the one that a store's recipe describes.

    The names are "characters", "bytes", "symbols" (space-separated), "english" and "phonemes"
    (eSpeak NG's IPA for `language`, "en-us" by default). `symbols` fixes the table, whose first
    entry is the padding; otherwise `prepare` learns it. `g2p` is your function from text to a
    list of symbols, or to other text. `blank` puts id 0 around every token, as VITS does.

    >>> english = tokenizer("english")
    >>> english.decode(english.encode("Dr. Lee, 1984."))
    'doctor lee, nineteen eighty-four.'
    >>> tokenizer("characters", symbols="_abc", blank=True).encode("cab")
    [0, 3, 0, 1, 0, 2, 0]
    """
    if isinstance(name, Tokenizer):
        base = name
    elif isinstance(name, Mapping):
        saved = name.get("text", name)
        if not saved or not {"name", "symbols"} <= saved.keys():
            raise ValueError("This recipe has no tokenizer. Name one, such as 'characters'.")
        base = Tokenizer(
            saved["name"],
            list(saved["symbols"]),
            saved.get("blank", False),
            saved.get("language"),
            saved.get("fixed", False),
            _missing_g2p if saved.get("g2p") else None,
        )
    else:
        check_choice("text", name, _NAMES)
        spoken = "en-us" if name == "phonemes" else None
        base = Tokenizer(name, list(_TABLES.get(name, [PAD])), False, spoken, name in _TABLES)
    if language and base.name != "phonemes":
        raise ValueError(f"language= is for the phonemes tokenizer, not for {base.name!r}.")
    if symbols is not None:
        base = replace(base, symbols=[str(symbol) for symbol in symbols], _fixed=True)
        if len(base.symbols) < 2:
            raise ValueError("symbols= needs the padding symbol first, then at least one more.")
    return replace(
        base, _g2p=g2p or base._g2p, blank=blank or base.blank, language=language or base.language
    )
