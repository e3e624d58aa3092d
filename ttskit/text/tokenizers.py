"""Tokenizers turn text into ids. A symbol without an id is an error, and is never dropped."""

import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ttskit.errors import DataError, check_choice
from ttskit.text.english import SYMBOLS, join_english, split_english
from ttskit.text.espeak import find_voice, script_of, split_phonemes
from ttskit.text.languages import match_language, parse_language
from ttskit.text.order import PAD, cover, list_table
from ttskit.text.pretrained import Pretrained, is_pretrained, list_symbols

_DEFAULT_VOICE = "en-us"
_NAMES = ("characters", "bytes", "symbols", "english", "phonemes")
_ORDERED = ("characters", "phonemes")  # whose ids follow from `order`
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
    _voices: tuple[str, ...] = ()  # what a store's rows were read in, unless all in `language`
    _chosen: bool = field(default=False, compare=False)  # whether language= was passed
    _new: bool = field(default=False, compare=False)  # made by name, and not extended yet

    def encode(self, text: str, language: str = "") -> list[int]:
        """Return the ids of a text. A symbol that the table lacks is a `DataError`.

        `phonemes` needs the text's `language` if its store has several.
        """
        if not language and len(self._voices) > 1:
            raise ValueError(f"Pass language=: this tokenizer knows {', '.join(self._voices)}.")
        return self.look_up(self.split(text, language))

    def decode(self, ids: Iterable[int]) -> str:
        """Return the cleaned text that ids spell, without padding and blanks."""
        numbers = [int(i) for i in ids]
        if self._index.get(self.symbols[0]) != 0:
            numbers = [i for i in numbers if i]
        else:  # id 0 is a symbol too, so only its place shows it to be a blank or padding
            numbers = numbers[1::2] if self.blank else numbers
            while numbers[-1:] == [0] and self.name != "pretrained":
                numbers.pop()
        if bad := [i for i in numbers if not 0 <= i < len(self.symbols)]:
            raise DataError(f"Id {bad[0]} is outside this table of {len(self.symbols)} symbols.")
        symbols = [self.symbols[i] for i in numbers]
        if self.name == "bytes":
            return bytes(map(_BYTES.index, symbols)).decode(errors="replace")
        if self.name == "english":
            return join_english(symbols)
        if isinstance(self._g2p, Pretrained):
            return self._g2p.model.decode(numbers)
        spaced = self.name == "phonemes" and " " in self._index and "|" not in self._index
        return ("" if spaced or self.name == "characters" else " ").join(symbols)

    def split(self, text: str, language: str = "") -> list[str]:
        """Return the cleaned symbols of a text in a row's `language`, before they become ids."""
        source: str | Iterable[str] = text
        if self.name != "pretrained":  # which normalises in its own way
            source = unicodedata.normalize("NFC", text)
        if self._g2p and text.strip():
            source = self._g2p(str(source))
        if not isinstance(source, str):
            symbols = list(source)
        elif self.name == "english":
            if not self._g2p and parse_language(language).code not in ("", "en"):
                raise DataError(
                    f"The text's language is {language!r}, but text='english' reads only English. "
                    "Use text='characters' or text='phonemes', or correct the language."
                )
            symbols = split_english(source)
        elif self.name == "phonemes":
            table = self._index if self._fixed else {}
            symbols = split_phonemes(source, self._choose_voice(language), table)
        elif self.name == "bytes":
            symbols = [_BYTES[byte] for byte in source.encode(errors="surrogatepass")]
        else:
            symbols = source.split() if self.name == "symbols" else list(source)
        usable = (s for s in symbols if self.name != "english" or s in self._index or s.isalpha())
        if not text.strip() or not any(symbol.strip() for symbol in usable):
            raise DataError(
                f"There is no text left of {text[:60]!r} after cleaning. "
                "Write its transcript, or remove the row."
            )
        return symbols

    def look_up(self, symbols: Sequence[str]) -> list[int]:
        """Return the ids of symbols, with the blanks if there are any."""
        try:
            ids = list(map(self._index.__getitem__, symbols))
        except KeyError:
            raise DataError(self._explain_unknown(symbols)) from None
        if not self.blank:
            return ids
        spaced = [0] * (2 * len(ids) + 1)
        spaced[1::2] = ids
        return spaced

    def check(self, symbols: Sequence[str]) -> None:
        """Raise a `DataError` for symbols that the table lacks and `extend` cannot add."""
        if self._fixed:
            self.look_up(symbols)

    @property
    def is_new(self) -> bool:
        """Whether the table still waits for its texts: it is not fixed, nor from a store."""
        return (self._new and not self._fixed) or len(self.symbols) == 1

    def extend(self, symbols: Iterable[str], languages: Iterable[str] = ()) -> "Tokenizer":
        """Return a tokenizer that also has these symbols, unless its table is fixed.

        >>> tokenizer("characters").extend("я").encode("Ja, я")
        [43, 66, 13, 1, 2115]
        """
        voices = set(self._voices)
        for language in set(languages) if self.name == "phonemes" else ():
            with suppress(DataError, ModuleNotFoundError):  # g2p may have read it without eSpeak
                voices.add(self._choose_voice(language))
        table = self.symbols if self._fixed else self._grow(set(symbols))
        return replace(self, symbols=table, _voices=tuple(sorted(voices)), _new=False)

    def inherit(self, recipe: Mapping[str, Any]) -> "Tokenizer":
        """Return a tokenizer that keeps the ids of an older one's recipe, unless it is fixed."""
        if self._fixed:
            return self
        old = replace(self, symbols=list(recipe["symbols"]), _new=False)
        return old if self.is_new else old.extend(self.symbols[1:])

    def to_recipe(self) -> dict[str, Any]:
        """Return the JSON from which `tokenizer` builds this tokenizer again."""
        # A store in the tokenizer's own language has no "voices", as in the first release.
        others = self._voices and self._voices != (find_voice(str(self.language)),)
        return {
            "name": self.name,
            "symbols": list(self.symbols),
            "fixed": self._fixed,
            "blank": self.blank,
            "language": self.language,
            "g2p": self._g2p is not None,
        } | ({"voices": list(self._voices)} if others else {})

    def __repr__(self) -> str:
        return f"Tokenizer({self.name!r}, {len(self.symbols)} symbols{', blanks' * self.blank})"

    @cached_property
    def _index(self) -> dict[str, int]:
        first = 0 if self.name == "pretrained" or self.symbols[0] == " " else 1  # or it only pads
        return {symbol: index for index, symbol in enumerate(self.symbols) if index >= first}

    def _grow(self, symbols: set[str]) -> list[str]:
        """Return the table with whole scripts added, and then any other symbols in sorted order."""
        table = self.symbols
        if self.name in _ORDERED and all(len(symbol) == 1 for symbol in symbols):
            table = cover(table, symbols)
        elif self.is_new:  # phones such as "AH0" are an open vocabulary, which is learnt
            table = table[:1]
        return table + sorted(symbols.difference(table))

    def _choose_voice(self, language: str) -> str:
        """Return the eSpeak voice for a row: its language's, unless language= chose an accent."""
        own = find_voice(str(self.language))
        if not language.strip():
            return self._voices[0] if len(self._voices) == 1 else own
        if not self._chosen and self.language == _DEFAULT_VOICE:  # a recipe lacks `_chosen`
            return find_voice(language)
        if language == own or match_language(language, [own]):
            return own
        raise DataError(
            f"The text's language is {language!r}, but the tokenizer's is {self.language!r}. "
            "Leave language= out of the tokenizer to follow each row, or relabel the rows: "
            f"corpus.with_columns(language={self.language!r})."
        )

    def _explain_unknown(self, symbols: Sequence[str]) -> str:
        unknown = [symbol for symbol in dict.fromkeys(symbols) if symbol not in self._index]
        names = [f"{s!r} (U+{ord(s):04X})" if len(s) == 1 else repr(s) for s in unknown[:10]]
        scripts = sorted({script_of(s) for s in unknown if len(s) == 1} - {"", "Latin"})
        fix = "Spell it out, remove it, or use a table that has it."
        if self.is_new:
            fix = "Use store.tokenizer, pass symbols=, or add them: tokenizer.extend(symbols)."
        elif self.name == "english" and scripts:
            fix = f"It does not read {scripts[0]} script. Use text='characters' or text='phonemes'."
        elif self.symbols[0] in unknown:
            fix = f"The table's first symbol, {self.symbols[0]!r}, is kept for padding. {fix}"
        return f"The {self.name} tokenizer has no id for {', '.join(names)}. {fix}"


def _missing_g2p(text: str) -> str:
    raise ValueError(
        "This recipe was made with a g2p function or another library's tokenizer, which a recipe "
        "cannot store. Pass it again: tokenizer(recipe, g2p=...)."
    )


def tokenizer(
    name: str | Mapping[str, Any] | Tokenizer | Any,
    *,
    symbols: Iterable[str] | Mapping[str, Any] | None = None,
    g2p: G2P | None = None,
    blank: bool = False,
    language: str | None = None,
) -> Tokenizer:
    """Return a tokenizer by its name, or the one in a store's recipe.

    The names are "characters", "bytes", "symbols" (separated by spaces), "english" and "phonemes"
    (eSpeak NG's IPA). A Hugging Face or SentencePiece tokenizer works too. `symbols` fixes the
    table: a list that starts with the padding, or a dict of ids. `g2p` is your function from a text
    to a list of symbols, or to other text. `blank` puts id 0 around every token. `language` sets
    the accent of "phonemes", which otherwise follows each row's language, or is "en-us".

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
            tuple(saved.get("voices", ())),
        )
    elif is_pretrained(name):
        model = Pretrained(name)
        base = Tokenizer("pretrained", model.symbols, _fixed=True, _g2p=model)
    else:
        check_choice("text", name, _NAMES)
        spoken = _DEFAULT_VOICE if name == "phonemes" else None
        table = list_table() if name in _ORDERED else _TABLES.get(name, [PAD])
        base = Tokenizer(name, list(table), False, spoken, name in _TABLES, _new=True)
    if language and base.name != "phonemes":
        raise ValueError(f"language= is for the phonemes tokenizer, not for {base.name!r}.")
    if symbols is not None:
        base = replace(base, symbols=list_symbols(symbols), _fixed=True)
        if len(base.symbols) < 2:
            raise ValueError("symbols= needs the padding symbol first, then at least one more.")
    if language:
        base = replace(base, language=language, _chosen=True, _voices=())
    g2p = Pretrained(g2p) if is_pretrained(g2p) else g2p
    return replace(base, _g2p=g2p or base._g2p, blank=blank or base.blank)
