"""A recording's text as words, whether it came from a script or from subtitles."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from ttskit.features.durations.units import units_of
from ttskit.segmenting.cutting import break_after
from ttskit.text.spelling import UNSPACED, letters, spell

_CHARACTER = f"[(（「『《“‘]*[{UNSPACED}]"  # a word, in a script without spaces
_OPENER = r"(?:[«‹]\s|^[-–—]+ ?)"  # a French quotation mark, or the dash of a dialogue
_WORD = re.compile(rf"{_CHARACTER}|{_OPENER}?(?:(?!--|{_CHARACTER})[^\s—–])+", re.MULTILINE)
_SYLLABLE = re.compile("[\u3041-\u30fa\u3400-\u9fff\uac00-\ud7a3]")  # kana, Han and Hangul


def spell_out(text: str, language: str) -> str:
    """Return `spell`'s letters with syllables in Latin ones, so that all take about as long to say.

    >>> spell_out("學習。", "zh")
    'xuexi'
    """
    return _SYLLABLE.sub(lambda sign: "".join(units_of(sign[0])), spell(text, language))


class Line(NamedTuple):
    """A cue, or a part of a script."""

    text: str  # with the space or the line break that follows it
    start: float = np.nan  # seconds, if it is a cue
    end: float = np.nan
    speaker: str = ""
    chance: float = 1.0  # that it is spoken. Under 1, as for "(laughs)", the sound decides
    turn: bool = False  # another person starts here


class Script:
    """Lines as words, each with the punctuation and space after it, and as one run of letters.

    >>> script = Script([Line("Go on"), Line(" (laughs)", chance=0.1), Line(", Ann.")])
    >>> script.words, script.text(0, 4)
    (['Go ', 'on ', '(laughs), ', 'Ann.'], 'Go on, Ann.')
    """

    def __init__(self, lines: Sequence[Line], language: str = "") -> None:
        self.lines, self.language = list(lines), language
        self._text = text = "".join(line.text for line in lines)
        self._bounds = [0, *accumulate(len(line.text) for line in lines)]
        starts = [
            word.start()
            for first, stop in pairwise(self._bounds)
            for word in _WORD.finditer(text, first, stop)
            if letters(word[0]) and unicodedata.category(word[0][0])[0] != "M"
        ]
        self._starts = [0, *starts[1:], len(text)] if starts else [0]
        self.words = [text[a:b] for a, b in pairwise(self._starts)]
        self.line_of = np.searchsorted(self._bounds, starts, "right") - 1  # for each word
        self.optional = np.array([lines[n].chance < 1 for n in self.line_of], bool)
        self.spellings = [spell_out(word, language) for word in self.words]
        likely = [word * (lines[n].chance > 0.5) for word, n in zip(self.spellings, self.line_of)]
        self.letters = "".join(likely)  # of the words that are more likely spoken than not
        self.edges = [0, *accumulate(map(len, likely))]  # of the words, in `letters`
        self.timed = bool(lines) and lines[0].start >= 0

    def text(self, i: int, j: int, unspoken: Collection[int] | None = None) -> str:
        """Return words `i` to `j` without the `unspoken` ones, by default the unlikely ones."""
        if unspoken is None:
            unspoken = [word for word in range(i, j) if self.edges[word] == self.edges[word + 1]]
        text, at = "", self._starts[i]
        for n in sorted({self.line_of[word] for word in unspoken}):
            line = self.lines[n].text
            text += self._text[at : self._bounds[n]]
            at = self._bounds[n] + len(line.rstrip())
            text += " " if line[0].isspace() and self._text[at : at + 1].isalnum() else ""
        return text + self._text[at : self._starts[j]]

    def spelled(self, i: int, j: int) -> str:
        return self.letters[self.edges[i] : self.edges[j]]

    def breaks(self, i: int) -> bool:
        """Tell whether punctuation, a line's end or a verse's number comes before word `i`."""
        if not 0 < i < len(self.words) or break_after(self.words[i - 1]):
            return True
        if self.optional[i - 1] != self.optional[i]:
            return True
        return self.words[i - 1].strip().isdigit() and (i < 2 or break_after(self.words[i - 2]) > 0)
