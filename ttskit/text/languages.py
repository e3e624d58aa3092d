"""Language tags and names, parsed in one place so that they mean the same everywhere."""

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from ttskit.errors import DataError

# What corpora write and the standard lacks. "jp", "kr" and "sp" are MeloTTS's and Bert-VITS2's.
_ALIASES = {"jp": "ja", "kr": "ko", "sp": "es", "mandarin": "zh", "greek": "el", "farsi": "fa"}


class Language(NamedTuple):
    """A language's shortest ISO 639 code, such as "de", and a region such as "AT", or ""."""

    code: str
    region: str = ""


@cache
def parse_language(tag: str) -> Language:
    """Return what a tag or an English name means. "" has no code; an unknown one is a `DataError`.

    >>> [parse_language(tag).code for tag in ("deu", "German", "JP", "cmn_hans_cn", "zh-yue", "")]
    ['de', 'de', 'ja', 'zh', 'yue', '']
    >>> parse_language("es_pe")
    Language(code='es', region='PE')
    """
    if not (written := tag.strip().lower()):
        return Language("")
    import langcodes

    first, *rest = re.split("[-_]", written)
    parts = [_ALIASES.get(first, first), *rest]
    for count in range(len(parts), 0, -1):  # an unknown ending is ignored, as in "zh_mix_en"
        if len(parts[0]) > 1 and langcodes.tag_is_valid(known := "-".join(parts[:count])):
            found = langcodes.Language.get(known).prefer_macrolanguage()
            code, region = found.language or "", found.territory or ""
            if (code, region) == ("zh", "HK"):  # Common Voice's tag for Cantonese
                code = "yue"
            return Language("nb" if code == "no" else code, region)
    if name := _list_names().get(written):
        return parse_language(name)
    raise DataError(
        f"The language {tag!r} is unknown. Use a tag such as 'de' or 'pt-BR', or an English name "
        "such as 'German'."
    )


def match_language(tag: str, choices: Iterable[str]) -> str | None:
    """Return the choice that is the same language as `tag`, of the same region if there is one.

    >>> match_language("Javanese", ["en", "jw"]), match_language("pt_br", ["pt", "final", "pt-BR"])
    ('jw', 'pt-BR')
    """
    wanted, same = parse_language(tag), {}
    for choice in choices:
        with suppress(DataError):  # a choice need not be a language
            if wanted.code and parse_language(choice).code == wanted.code:
                same[choice] = parse_language(choice).region
    return min(same, key=lambda c: (same[c] != wanted.region, same[c] != ""), default=None)


@cache
def _list_names() -> dict[str, str]:
    """Return the codes by lower-case English name. The registry lists two-letter codes first."""
    from langcodes.registry_parser import parse_registry

    names: dict[str, str] = {}
    for entry in parse_registry():
        for name in entry["Description"] if entry["Type"] == "language" else ():
            names.setdefault(name.split(" (")[0].lower(), entry["Subtag"])
    return names
