"""The units of sound that any tokenizer's symbols stand for, as the learnt aligner models them."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from ttskit.errors import DataError

PAUSE = " "  # the unit of a space or of punctuation: silence, which may be absent
_PAUSES = re.compile(r"sil|sp|pau|(?!.unk.)[<[].+[]>]|#\d|[\W_]+", re.IGNORECASE)
# Apostrophes, stress, length and tone marks, loose accents and zero-width characters.
_MARKS = re.compile("['’\u00ad\u02b0-\u036f\u200c-\u200f]")
_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
_SYLLABIC = ("CJK", "HIRAGANA", "KATAKANA", "HANGUL", "ETHIOPIC")
# What a pause costs, in nats. If it were free, it would take the closure of every stop.
_AT_GAP = 10.0  # at a space or at punctuation
_UNMARKED = 40.0  # between any two symbols of a text without spaces


class Link(NamedTuple):
    """One unit of a text, and the symbols that share its time."""

    unit: str
    owner: range
    cost: float = 0.0


def spell(symbols: Sequence[str]) -> list[Link]:
    """Return the units of a text in order, with a pause at each end and wherever one may fall.

    >>> [(link.unit, link.owner.start) for link in spell("Oh, I")]
    [(' ', 0), ('o', 0), ('h', 1), (' ', 2), ('i', 4), (' ', 4)]
    """
    spaced = any(symbol[:1] in " |▁Ġ" for symbol in symbols)
    links: list[Link] = []
    owner = range(0)
    for symbol, count in join_bytes(symbols):
        owner = range(owner.stop, owner.stop + count)
        for unit in units_of(symbol):
            links = links or [Link(PAUSE, owner)]
            last = links[-1]
            if unit != PAUSE:
                if not spaced and last.unit != PAUSE and last.owner != owner:
                    links.append(Link(PAUSE, last.owner, _UNMARKED))
                links.append(Link(unit, owner))
            elif last.unit != PAUSE:  # the first of several marks takes the whole pause
                links.append(Link(PAUSE, owner, _AT_GAP))
    if len(links) < 2:
        raise DataError(f"{''.join(symbols)[:40]!r} has no sound to align. Write the transcript.")
    last = links.pop() if links[-1].unit == PAUSE else links[-1]
    return [*links, Link(PAUSE, last.owner)]


def join_bytes(symbols: Sequence[str]) -> Iterator[tuple[str, int]]:
    """Yield each symbol with 1, but a character in UTF-8 whole, with its number of bytes.

    >>> list(join_bytes(["n", "<0xC3>", "<0xA9>"]))
    [('n', 1), ('é', 2)]
    """
    held = b""
    for symbol in [*symbols, None]:
        byte = _BYTE.fullmatch(symbol or "")
        if held and not (byte and byte[1][0] in "89AB"):  # no continuation byte
            yield held.decode(errors="replace"), len(held)
            held = b""
        if byte:
            held += bytes.fromhex(byte[1])
        elif symbol is not None:
            yield symbol, 1


@lru_cache(maxsize=2**14)
def units_of(symbol: str) -> tuple[str, ...]:
    """Return a symbol's units: none for a mark, `PAUSE`, one sound, or a syllable's sounds.

    Variants of a sound share a unit, so that the rare ones are learnt from the common.

    >>> [units_of(symbol) for symbol in ["É", "@AH0", "ˈ", ",", "ma3", "中"]]
    [('e',), ('@ah',), (), (' ',), ('ma',), ('z', 'h', 'o', 'n', 'g')]
    """
    if symbol[1:] and symbol[0] in "▁Ġ":  # how subword tokenizers write a space before a word
        return (PAUSE, *units_of(symbol[1:]))
    bare = _MARKS.sub("", unicodedata.normalize("NFD", symbol.removeprefix("##")))
    if not bare or unicodedata.combining(bare[0]) in (7, 9, 107):  # nukta, virama, Thai tone
        return ()
    spoken = bare in "@&%" or unicodedata.category(bare[0])[0] == "M"  # a vowel sign is a mark
    if _PAUSES.fullmatch(bare) and not spoken:
        return (PAUSE,)
    if unicodedata.name(symbol[0], "").startswith(_SYLLABIC):
        from anyascii import anyascii

        # Thousands of signs are too many to learn one by one, and their romanisations are few.
        return tuple(filter(str.isalpha, anyascii(symbol).lower())) or (symbol,)
    sound = bare.rstrip("0123456789").lower() or bare  # a final digit is stress or tone
    return tuple(sound) if len(sound) > 2 and sound.isalpha() else (sound,)
