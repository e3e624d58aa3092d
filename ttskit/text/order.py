"""The fixed order of characters that gives each its id under `characters` and `phonemes`.

Trained models depend on these ids, so never change a group or insert one. The groups are ranges of
code points, assigned or not, and so do not depend on Python's version of Unicode.
"""

from collections.abc import Collection
from functools import cache

PAD = "<pad>"
_GROUPS = (
    # ASCII, common punctuation and Latin:
    "20-7E 9-A 2009-2015 2018-201F 2022 2026 202F 2032-2033 2039-203A 20AC 2122 2212 "
    "A0-24F 1E0C-1E0D 1E12-1E13 1E24-1E25 1E36-1E3D 1E40-1E4B 1E5A-1E5B 1E62-1E63 "
    "1E6C-1E71 1E80-1E85 1E92-1E93 1E9E 1EA0-1EF9 "
    # IPA, and the punctuation that `phonemes` keeps:
    "250-2E9 300-33F 35C 361 3A6 3B2 3B5 3B8 3C7 1D4A 1D50-1D51 1D5D 1D7B 207F 2191 2193 2C71 "
    "589 60C 61B 61F 6D4 964-965 104A-104B 1362-1364 1367 3001-3002 3008-3011 "
    "FF01 FF08-FF09 FF0C FF0E FF1A-FF1B FF1F FF61 FF64",
    "0-36F 1D00-1EFF 2000-214F 2C60-2C7F A720-A7FF FB00-FB06 FEFF",  # rare Latin and punctuation
    "400-52F",  # Cyrillic
    "370-3FF 1F00-1FFF",  # Greek
    "530-8FF FB07-FDFF FE70-FEFF",  # Armenian, Hebrew and Arabic
    "900-DFF",  # Devanagari to Sinhala
    "E00-1CFF 2D00-2DFF",  # Thai, Georgian, Ethiopic, Khmer and others
    "2000-2FFF FE00-FE6F FFF0-FFFF 1F000-1FAFF",  # symbols and emoji
    "3000-33FF FF00-FFEF AC00-D7FF",  # kana and Hangul
    "3400-9FFF F900-FAFF",  # Han
    "20000-2A6DF",  # rare Han, which Cantonese uses
    "0-D7FF E000-1FFFF",
    "20000-3FFFF E0000-E01EF",
)


@cache
def list_table(groups: int = 1) -> tuple[str, ...]:
    """Return the padding and the characters of the first groups, in order of id."""
    ranges = (span.split("-") for span in " ".join(_GROUPS[:groups]).split())
    codes = (code for ends in ranges for code in range(int(ends[0], 16), int(ends[-1], 16) + 1))
    return PAD, *map(chr, dict.fromkeys(codes))


def cover(table: list[str], characters: Collection[str]) -> list[str]:
    """Lengthen a table by whole groups until it has these characters, if it is in this order."""
    for groups in range(1, len(_GROUPS) + 1):
        longer = list_table(groups)
        if any(ours != theirs for ours, theirs in zip(longer, table)):
            break
        if len(longer) >= len(table) and set(longer).issuperset(characters):
            return list(longer)
    return table
