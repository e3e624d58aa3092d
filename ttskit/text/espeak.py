"""IPA from eSpeak NG. A text that it would misread is an error."""

import ctypes
import re
import threading
import unicodedata
import warnings
from collections.abc import Container
from functools import lru_cache, partial
from typing import Any

from ttskit.errors import DataError, require
from ttskit.text.english import mend_for_espeak
from ttskit.text.languages import parse_language
from ttskit.text.misreadings import find_misreadings

WORD_GAP = "|"  # a space could not be a symbol in space-separated text
_LOCK = threading.Lock()  # eSpeak keeps its state in globals
_SWITCH = re.compile(r"\(([a-z]{2,3}(?:-[a-z0-9]+)*)\)")  # "(en)", where it changes language
_MARKS = ';:,.!?¡¿—…"«»“”(){}[]„‹›。，、！？；：．｡､（）「」『』《》〈〉【】،؛؟۔।॥։።፣፤፧၊။'
_VOWEL_MARK = re.compile("[\u05b0-\u05bc\u064b-\u0652]")  # of Hebrew and Arabic

_USUAL_VOICES = {"en": "en-us", "fr": "fr-fr", "zh": "cmn"}  # where that is not the bare code
# The languages that read each script. Others say "Chinese letter", or give wrong sounds.
_READERS = {
    "Arabic": "ar fa ku sd ug ur", "Armenian": "hy hyw", "Bengali": "as bn bpy",
    "Chinese": "cmn hak yue", "Cyrillic": "ba be bg bs cv kaa kk ky mk nog ru sr tt uk uz",
    "Devanagari": "hi kok mr ne", "Ethiopic": "am ti", "Georgian": "ka", "Gujarati": "gu",
    "Gurmukhi": "pa", "Hangul": "ko", "Hebrew": "he", "Hiragana": "ja", "Kannada": "kn",
    "Katakana": "ja", "Khmer": "", "Lao": "", "Malayalam": "ml", "Myanmar": "",
    "Oriya": "or", "Sinhala": "si", "Tamil": "ta", "Telugu": "te", "Thai": "", "Tibetan": "",
}  # fmt: skip


def phonemize(text: str, language: str) -> str:
    """Return a text's IPA, with stress marks, punctuation and a space between words.

    `language` is a tag or a name, such as "en_US" or "German". What eSpeak would
    misread is a `DataError`. A loan word that it reads in another language is a warning.
    """
    voice = find_voice(language)
    if voice.startswith("en"):
        text = mend_for_espeak(text)
    spoken, others = _read(text, voice)
    for other in others:  # the message names no text, so that Python shows it only once
        warnings.warn(
            f"eSpeak NG switches from {voice!r} to {other!r} for some words, such as loan words, "
            "and gives them that language's sounds. Respell them, or pass g2p=, to avoid it.",
            stacklevel=1,
        )
    return spoken


def split_phonemes(text: str, voice: str, table: Container[str] = ()) -> list[str]:
    """Return a text's IPA as one code point a symbol, as VITS voices use it.

    A model's own `table` may have a space between words, and "ç" whole rather than in two parts.
    """
    spoken = phonemize(text, voice)
    if WORD_GAP in table or " " not in table:
        spoken = spoken.replace(" ", WORD_GAP)
    parts = unicodedata.normalize("NFD", spoken)
    whole = not all(part in table for part in parts) and all(char in table for char in spoken)
    return list(spoken if whole else parts)


@lru_cache
def find_voice(language: str) -> str:
    """Return eSpeak's voice for a language, or its usual one if eSpeak lacks the region."""
    voices = _list_voices()
    if own := voices.get(language.strip().lower().replace("_", "-")):  # such as "en-gb-x-rp"
        return own
    code, region = parse_language(language)
    if code == "es" and region not in ("", "ES", "GQ"):
        region = "419"  # Latin America
    if voice := voices.get(f"{code}-{region}".lower()) or voices.get(_USUAL_VOICES.get(code, code)):
        return voice
    raise DataError(
        f"eSpeak NG has no language {language!r}. Use text='characters', or pass your own "
        "function from text to phonemes: tokenizer('phonemes', g2p=...)."
    )


@lru_cache(maxsize=50_000)
def script_of(char: str) -> str:
    """Return a letter's script, such as "Latin" or "Chinese", and "" for any other character."""
    if unicodedata.category(char) not in ("Ll", "Lo", "Lt", "Lu"):
        return ""
    name = unicodedata.name(unicodedata.normalize("NFKC", char)[0], "")
    return name.partition(" ")[0].replace("CJK", "Chinese").title()


@lru_cache(maxsize=100_000)  # about 50 MB when full; a corpus is read again by every `prepare`
def _read(text: str, voice: str) -> tuple[str, tuple[str, ...]]:
    """Return the IPA, and the other languages that eSpeak switched to."""
    _check_text(text, voice)
    spoken = _speak_mandarin(text, voice) if voice.startswith("cmn") else _speak(text, voice)
    for word in re.findall(r"[^\x00-\u02ff]+", text) if _SWITCH.search(spoken) else ():
        if script_of(word[0]) in _READERS and _SWITCH.search(_speak(word, voice)):
            raise _unreadable(f"the word {word!r}", voice)  # it names the letters, in English
    # A short word in the text's own brackets can look like a switch, so ask without them.
    switches = _SWITCH.search(spoken) and _SWITCH.findall(_speak(re.sub("[()]", " ", text), voice))
    for switch in set(switches or ()):
        spoken = spoken.replace(f"({switch})", "")
    others = {tag for tag in switches or () if tag.split("-")[0] != voice.split("-")[0]}
    return " ".join(spoken.split()), tuple(sorted(others))


def _check_text(text: str, voice: str) -> None:
    if part := next(find_misreadings(text, voice[:2] == "en", partial(_speak, voice=voice)), None):
        raise DataError(f"eSpeak NG may misread {part!r} in {voice!r}. Write it as it is said.")
    letters = [char for char in text if script_of(char) in _READERS]
    for letter in letters:
        _check_letter(letter, voice)
    if voice in ("ar", "he") and 4 * len(_VOWEL_MARK.findall(text)) < len(letters):
        raise _unreadable("text without vowel marks", voice)


@lru_cache(maxsize=50_000)
def _check_letter(letter: str, voice: str) -> None:
    """Refuse a letter that the voice would describe rather than read."""
    script = script_of(letter)
    if voice == "ja" and "LETTER SMALL" in unicodedata.name(letter):
        return  # a small kana has no sound alone
    if voice.split("-")[0] in _READERS[script].split():
        alone = _speak(letter, voice)
        # An unknown Chinese character is given as its code point: far more than one syllable.
        if not _SWITCH.search(alone) and (script != "Chinese" or len(alone) < 16):
            return
    raise _unreadable(f"the {script} letter {letter!r}", voice)


def _unreadable(what: str, voice: str) -> DataError:
    return DataError(
        f"eSpeak NG cannot read {what} in {voice!r}. Check the row's language, or pass a function "
        "that reads it: tokenizer('phonemes', g2p=...)."
    )


def _speak_mandarin(text: str, voice: str) -> str:
    """Return IPA in which tone 4 is "51". eSpeak's IPA cuts both it and tone 1 ("55") to "5"."""

    def speak(phrase: re.Match[str]) -> str:
        tones = iter(re.findall("5[135]", _speak_in_ascii(phrase[0], voice)))
        return re.sub("5", lambda _: next(tones).replace("55", "5"), _speak(phrase[0], voice))

    word = rf"(?:[^\s{re.escape(_MARKS)}–]|(?<=[0-9])[.,](?=[0-9]))+"
    return re.sub(rf"{word}(?:\s+{word})*", speak, re.sub(r"[\x00-\x1f]", " ", text))


def _speak_in_ascii(text: str, voice: str) -> str:
    """Return eSpeak's own names of a text's phonemes, which phonemizer has no public call for."""
    rest, clauses = ctypes.pointer(ctypes.c_char_p(text.encode())), []
    with _LOCK:
        while rest.contents.value is not None:
            clauses.append(_open_voice(voice)._espeak._espeak.text_to_phonemes(rest, 1, 0))
    return b" ".join(clauses).decode()


def _speak(text: str, voice: str) -> str:
    text = re.sub(r"[\x00-\x1f]", " ", text)  # eSpeak would stop at a NUL
    with _LOCK:
        return " ".join(_open_voice(voice).phonemize([text], strip=True))


@lru_cache
def _open_voice(voice: str) -> Any:
    return _load().EspeakBackend(
        voice,
        punctuation_marks=_MARKS if voice.startswith("en") else _MARKS + "–",
        preserve_punctuation=True,
        with_stress=True,
    )


@lru_cache
def _list_voices() -> dict[str, str]:
    """Return the voices by their lower-case tags."""
    with _LOCK:
        return {tag.lower(): tag for tag in _load().EspeakBackend.supported_languages()}


def _load() -> Any:
    packages = "phonemizer espeakng-loader"
    loader = require("espeakng_loader", "Making phonemes", packages)
    espeak = require("phonemizer.backend.espeak.espeak", "Making phonemes", packages)
    espeak.EspeakWrapper.set_library(loader.get_library_path())
    espeak.EspeakWrapper.set_data_path(loader.get_data_path())
    return espeak
