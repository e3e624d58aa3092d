"""From text to token ids, with tables that never drift and no symbol dropped in silence."""

import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ttskit.errors import DataError, check_choice
from ttskit.text.english import SYMBOLS, join_english, split_english
from ttskit.text.espeak import find_voice, script_of
from ttskit.text.phonemes import split_phonemes
from ttskit.text.pretrained import Pretrained, is_pretrained, list_symbols

PAD = "<pad>"
_DEFAULT_VOICE = "en-us"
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
    _voices: tuple[str, ...] = ()  # what a store's rows were read in, unless all in `language`
    _chosen: bool = field(default=False, compare=False)  # whether language= was passed

    def encode(self, text: str, language: str = "") -> list[int]:
        """Return the ids of a text. A symbol that the table lacks is a `DataError`.

        `phonemes` needs the text's `language` if its store has several. The others ignore it.
        """
        if not language and len(self._voices) > 1:
            raise ValueError(f"Pass language=: this tokenizer knows {', '.join(self._voices)}.")
        return look_up(self, split_text(self, text, language))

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

    def __repr__(self) -> str:
        return f"Tokenizer({self.name!r}, {len(self.symbols)} symbols{', blanks' * self.blank})"

    @cached_property
    def _index(self) -> dict[str, int]:
        first = 0 if self.name == "pretrained" or self.symbols[0] == " " else 1  # or it only pads
        return {symbol: index for index, symbol in enumerate(self.symbols) if index >= first}


def split_text(tokenizer: Tokenizer, text: str, language: str = "") -> list[str]:
    """Return the cleaned symbols of a text in a row's `language`, before they are looked up."""
    source: str | Iterable[str] = text
    if tokenizer.name != "pretrained":  # which normalises in its own way
        source = unicodedata.normalize("NFC", text)
    if tokenizer._g2p and text.strip():
        source = tokenizer._g2p(str(source))
    if not isinstance(source, str):
        symbols = list(source)
    elif tokenizer.name == "english":
        symbols = split_english(source)
    elif tokenizer.name == "phonemes":
        table = tokenizer._index if tokenizer._fixed else {}
        symbols = split_phonemes(source, _choose_voice(tokenizer, language), table)
    elif tokenizer.name == "bytes":
        symbols = [_BYTES[byte] for byte in source.encode(errors="surrogatepass")]
    else:
        symbols = source.split() if tokenizer.name == "symbols" else list(source)
    english = tokenizer.name == "english"
    usable = (s for s in symbols if not english or s in tokenizer._index or s.isalpha())
    if not text.strip() or not any(symbol.strip() for symbol in usable):
        raise DataError(
            f"There is no text left of {text[:60]!r} after cleaning. "
            "Write its transcript, or remove the row."
        )
    return symbols


def _choose_voice(tokenizer: Tokenizer, language: str) -> str:
    """Return the eSpeak voice for a row: its own language's, unless language= chose an accent."""
    own = find_voice(str(tokenizer.language))
    if not language.strip():
        return tokenizer._voices[0] if len(tokenizer._voices) == 1 else own
    if not tokenizer._chosen and tokenizer.language == _DEFAULT_VOICE:  # no recipe says which
        return find_voice(language)
    with suppress(DataError):
        if find_voice(language).split("-")[0] == own.split("-")[0]:
            return own
    raise DataError(
        f"The text's language is {language!r}, but the tokenizer's is {tokenizer.language!r}. "
        "Leave language= out of the tokenizer to follow each row, or relabel the rows: "
        f"corpus.with_columns(language={tokenizer.language!r})."
    )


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
    elif tokenizer.name == "english" and (scripts := _name_scripts(unknown)):
        fix = f"It does not read {scripts} script. Use text='characters', or text='phonemes'."
    elif tokenizer.symbols[0] in unknown:
        fix = f"The table's first symbol, {tokenizer.symbols[0]!r}, is kept for padding. {fix}"
    return f"The {tokenizer.name} tokenizer has no id for {', '.join(names)}. {fix}"


def _name_scripts(symbols: Iterable[str]) -> str:
    scripts = {script_of(symbol) for symbol in symbols if len(symbol) == 1}
    return " or ".join(sorted(scripts - {"", "Latin"}))


def extend(
    tokenizer: Tokenizer, symbols: Iterable[str], languages: Iterable[str] = ()
) -> Tokenizer:
    """Return a tokenizer that has learnt rows' symbols, unless its table is fixed, and voices."""
    voices = set(tokenizer._voices)
    if tokenizer.name == "phonemes":
        for language in set(languages):
            with suppress(DataError, ModuleNotFoundError):  # g2p may have read it without eSpeak
                voices.add(_choose_voice(tokenizer, language))
    new = [] if tokenizer._fixed else sorted(set(symbols) - set(tokenizer.symbols))
    if not new and len(voices) == len(tokenizer._voices):
        return tokenizer  # with its index, which is slow to build for a large table
    return replace(tokenizer, symbols=tokenizer.symbols + new, _voices=tuple(sorted(voices)))


def inherit(tokenizer: Tokenizer, old: Mapping[str, Any]) -> Tokenizer:
    """Return a tokenizer that keeps the ids of an older recipe, unless the table is fixed."""
    if tokenizer._fixed:
        return tokenizer
    return extend(replace(tokenizer, symbols=list(old["symbols"])), tokenizer.symbols[1:])


def to_recipe(tokenizer: Tokenizer) -> dict[str, Any]:
    """Return the JSON from which `tokenizer` rebuilds it."""
    # A store in the tokenizer's own language has no such key, as in the first release.
    others = tokenizer._voices and tokenizer._voices != (find_voice(str(tokenizer.language)),)
    return {
        "name": tokenizer.name,
        "symbols": list(tokenizer.symbols),
        "fixed": tokenizer._fixed,
        "blank": tokenizer.blank,
        "language": tokenizer.language,
        "g2p": tokenizer._g2p is not None,
    } | ({"voices": list(tokenizer._voices)} if others else {})


def _missing_g2p(text: str) -> str:
    raise ValueError(
        "This recipe was made with a g2p function or another library's tokenizer, which it "
        "cannot hold. Pass that again: tokenizer(recipe, g2p=...)."
    )


def tokenizer(
    name: str | Mapping[str, Any] | Tokenizer | Any,
    *,
    symbols: Iterable[str] | Mapping[str, Any] | None = None,
    g2p: G2P | None = None,
    blank: bool = False,
    language: str | None = None,
) -> Tokenizer:
    """Return a tokenizer by its name, or the one that a store's recipe describes.

    The names are "characters", "bytes", "symbols" (space-separated), "english" and "phonemes"
    (eSpeak NG's IPA, in each row's language or else in `language`, "en-us" by default). A Hugging
    Face or SentencePiece tokenizer is taken too. `symbols` fixes the table, as a list that starts
    with the padding or as a dict of ids; otherwise `prepare` learns it. `g2p` is your function
    from text to a list of symbols, or to other text. `blank` puts id 0 around every token.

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
        base = Tokenizer(name, list(_TABLES.get(name, [PAD])), False, spoken, name in _TABLES)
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
