"""Choose sentences to record, so that little reading covers many pairs of sounds."""

import heapq
import os
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise

from ttskit.errors import DataError
from ttskit.files import UTF8, StrPath, local_path, read_text
from ttskit.parallel import progress
from ttskit.segmenting.markup import join_lines
from ttskit.text.espeak import phonemize
from ttskit.text.languages import parse_language
from ttskit.text.spelling import letters

Pairs = set[tuple[str, str]]

_SHORTEST, _LONGEST = 20, 130  # letters, in Latin script: about 1.5 to 10 seconds
_END = re.compile(
    r"([.!?…؟।॥።۔։។။།]+(?: »)?[\"'”’“»«)]*) +|([。！？]+[”’」』）]*)"
    r"|(?<=[\u0e00-\u0eff]) (?=[\u0e00-\u0eff])"  # Thai and Lao end a sentence with a space
)
_ABBREVIATION = re.compile(r"\b([A-Za-zА-Я]|[A-Z][b-df-hj-np-tv-xz]+|Prof|Capt|Rev|Sra|Mme)\. $")
_SIGN = re.compile(r"[\d#$%&*+/<=>@\[\\\]^_{|}~£¥§°€₹¼-¾]")  # no spelling says how to read these


def choose_sentences(
    text: StrPath | Iterable[str], count: int, language: str | None = None
) -> list[str]:
    """Return `count` sentences that cover many pairs of neighbouring sounds, the most useful first.

    `text` is a UTF-8 file, such as a book, or a list of sentences. Repeats are left out, as are
    sentences with digits or of under 20 or over 130 letters. The sounds are eSpeak NG's phonemes,
    or letters if there is no `language` or eSpeak cannot read it.

    >>> choose_sentences(["No no no no no no no no no no!", "A quick brown fox jumps by."], 1)
    ['A quick brown fox jumps by.']
    """
    if count < 1:
        raise ValueError(f"count={count!r} must be at least 1.")
    pairs, _ = find_pairs(text, language)
    if len(pairs) < count:
        warnings.warn(f"The text has only {len(pairs):,} usable sentences.", stacklevel=2)
    seen: Counter[tuple[str, str]] = Counter()

    def rank(sentence: str) -> tuple[float, str]:
        # A pair that is covered keeps a little worth, so the choice stays even once all are.
        worth = sum((1 + seen[pair]) ** -5 for pair in pairs[sentence])
        return -round(worth / len(sentence), 12), sentence  # a set's order changes the last digit

    # Greedy set cover. A sentence only loses worth, so only the queue's head needs a new look.
    queue, chosen = sorted(map(rank, pairs)), list[str]()
    while queue and len(chosen) < count:
        head = queue[0][1]
        if heapq.heapreplace(queue, now := rank(head)) == now:
            chosen.append(heapq.heappop(queue)[1])
            seen.update(pairs[head])
    return chosen


def find_pairs(text: StrPath | Iterable[str], language: str | None) -> tuple[dict[str, Pairs], str]:
    """Return each usable sentence's pairs of sounds, and whether those are phonemes or letters."""
    if isinstance(text, str | os.PathLike):
        text = _split(read_text(local_path(text), encoding=UTF8))
    usable = list({letters(s): s for s in map(join_lines, text) if _is_readable(s)}.values())
    if not usable:
        raise DataError(
            f"The text has no sentence of {_SHORTEST} to {_LONGEST} letters without digits or "
            "signs such as % and /. Pass a file of prose, or a list of sentences."
        )
    spoken = {}
    if language and parse_language(language).code:
        with warnings.catch_warnings(), progress("Phonemising", len(usable)) as bar:
            warnings.filterwarnings("error", "eSpeak")  # a loan word's sounds would seem rare
            for sentence in usable:
                with suppress(DataError, UserWarning):
                    spoken[sentence] = phonemize(sentence, language)
                bar.update()
    if len(spoken) > len(usable) / 2:
        return {sentence: _pair(ipa) for sentence, ipa in spoken.items()}, "phonemes"
    return {sentence: _pair(sentence) for sentence in usable}, "letters"


def _split(book: str) -> Iterator[str]:
    """Yield a text's sentences. Lines wrap in a paragraph that ends with punctuation."""
    for paragraph in re.split(r"\n\s*\n", book.replace("_", "").strip()):  # _this_ is emphasis
        is_list = letters(paragraph.rstrip()[-1:])
        for line in map(join_lines, paragraph.split("\n") if is_list else [paragraph]):
            start = 0
            for end in (found.end() for found in _END.finditer(line)):
                after = line[end : end + 1]
                goes_on = after != after.title()  # not `islower`, which all of Georgian is
                if not goes_on and not _ABBREVIATION.search(line[start:end]):
                    yield line[start:end]
                    start = end
            yield line[start:]


def _is_readable(sentence: str) -> bool:
    from anyascii import anyascii

    length = len(letters(anyascii(sentence)))  # one Chinese character takes as long as three
    return _SHORTEST <= length <= _LONGEST and not _SIGN.search(sentence)


def _pair(spelling: str) -> Pairs:
    """Return the pairs of neighbouring symbols, across words too. "" is the silence at each end."""
    sounds = letters(re.sub("[ˈˌ]", "", spelling))
    if re.search("[가-힣]", sounds):  # a Korean syllable is two or three letters
        sounds = unicodedata.normalize("NFD", sounds)
    return set(pairwise(["", *re.findall(".[ːʰʲʷ\u0300-\u036f]*", sounds), ""]))
