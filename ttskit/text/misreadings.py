"""What eSpeak NG would read wrongly. It never complains, so texts are checked before it reads."""

import re
from collections.abc import Callable, Iterator

_CONSONANT = "[b-df-hj-np-tv-xzб-джзк-нп-тф-щ]"
_START = r"(?<![\w'’-])"  # of a word
_NUMBER = re.compile(  # with its sign, all its parts, and an ending such as "-й" or "er"
    r"(?P<sign>(?<![\w.,-])[-−]|[$£€¥₹₩] ?\.?)?"
    r"(?P<digits>[0-9]{1,3}(?:\s[0-9]{3})+(?![0-9])|[0-9]+(?:[-–.,:/][0-9]+)*)"
    r"(?P<ending>[-.]?[a-zªºà-öø-ӿ]+|\.(?= \w))?"
)
_ROMAN = re.compile(r"\b(?=[IVX]{2})X{0,3}(?:IX|IV|V?I{0,3})e?\b", re.IGNORECASE)
_STRESSED = re.compile(r"\b\w*(?:\+[а-яё]|[а-яёіїє]\u0301)\w*", re.IGNORECASE)  # "з+амок", "за́мок"
_NO_VOWEL = re.compile(  # "bzgl." and "5 km"
    rf"{_START}(?!pm|tv)(?:{_CONSONANT}{{2,}}\.|(?<=[0-9] ){_CONSONANT}{{2,}}\b)", re.IGNORECASE
)
_DOTTED = re.compile(rf"{_START}(?:{_CONSONANT}\.|\w+\.[a-z]{{2,}})")  # "г." and "example.com"
_MID_SENTENCE = re.compile(rf"{_START}(\w{{1,4}}\.) (?=(\w))")  # "ca. fünf"


def find_misreadings(text: str, english: bool, speak: Callable[[str], str]) -> Iterator[str]:
    """Yield each number, abbreviation or stress mark that `speak`, from text to IPA, gets wrong."""
    yield from (found[0] for found in _NUMBER.finditer(text) if not _is_read(found, english, speak))
    yield from _STRESSED.findall(text)
    for numeral in _ROMAN.findall(text):  # in lower case it may be a word, or "roman eight"
        if numeral[:2].isupper() or " " in speak(numeral):
            yield numeral
    for word in _NO_VOWEL.findall(text):
        if not word.isupper() and _is_spelt_out(word.rstrip("."), speak):
            yield word
    if not english:  # eSpeak knows English abbreviations such as "a.m." and "etc."
        yield from _DOTTED.findall(text)
        if not text.islower():  # without capitals, any dot may end a sentence
            yield from (word for word, after in _MID_SENTENCE.findall(text) if after.islower())


def _is_read(number: re.Match[str], english: bool, speak: Callable[[str], str]) -> bool:
    """Tell whether a number is a whole or decimal one, with a sign and commas that eSpeak knows."""
    sign, digits, ending = number.groups("")
    if ending and not english and not (ending == "." and len(digits) > 3):  # a year is no ordinal
        return False
    if sign and (sign[0] not in "-−" or speak(sign + digits) == speak(digits)):
        return False
    thousands = r"[,\s]" if english else r"[.,\s]"
    if re.fullmatch(f"[1-9][0-9]{{0,2}}({thousands}[0-9]{{3}})+", digits):
        return speak(digits) == speak(re.sub(r"\D", "", digits))
    return bool(re.fullmatch("[0-9]+([.,][0-9]+)?", digits))


def _is_spelt_out(word: str, speak: Callable[[str], str]) -> bool:
    whole, apart = (re.sub("[ˈˌː ]", "", speak(text)) for text in (word, " ".join(word)))
    return whole == apart
