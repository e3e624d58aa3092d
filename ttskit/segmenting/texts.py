"""Find the script or the subtitles that belong to a recording, and read them."""

import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ttskit.corpus.formats.paths import is_audio, nfc
from ttskit.errors import DataError
from ttskit.files import read_text
from ttskit.segmenting.markup import parse_script
from ttskit.segmenting.scripts import Line
from ttskit.segmenting.subtitles import SUFFIXES, parse_cues
from ttskit.text.languages import match_language, parse_language

Index = Mapping[str, list[tuple[Path, str]]]  # by a recording's name: texts, each with its language


def read_lines(path: Path, encoding: str | None = None) -> list[Line]:
    """Return the lines of a script, or those of subtitles, which have times."""
    text = re.sub(r"\x1b\[[\d;]*m", "", read_text(path, encoding=encoding))  # a terminal's colours
    return parse_cues(text, path) or parse_script(text)


def index_texts(folder: Path) -> Index:
    """List a folder's texts by each name that they may be for: `a.de.srt` by `a.de` and `a`."""
    index = defaultdict(list)
    for path in sorted(folder.glob("*")):
        name, suffix = nfc(path.stem).lower(), path.suffix.lower()
        if suffix not in (*SUFFIXES, ".txt"):
            continue
        index[name].append((path, ""))
        stem, _, tag = name.removesuffix(".sdh").rpartition(".")  # SDH: for the hard of hearing
        if is_audio(Path(name)):  # whisper.cpp writes `a.wav.srt`
            index[stem].append((path, ""))
        elif suffix != ".txt":
            with suppress(DataError):  # the tag is no language
                parse_language(tag)
                index[stem].append((path, tag))
    return index


def find_text(recording: Path, index: Index, language: str) -> Path | None:
    """Return a recording's text. Subtitles come before a script, and must be in `language`."""
    name = Path(nfc(recording.name).lower())
    found = index.get(name.name) or index.get(name.stem, [])
    tags = [tag for _, tag in found]
    if language:
        found = [text for text in found if text[1] in ("", match_language(language, tags))]
    elif all(tags) and len({parse_language(tag).code for tag in tags}) > 1:
        names = ", ".join(str(path) for path, _ in found)
        raise DataError(f"There are subtitles in several languages: {names}. Give language=.")
    found = sorted(found, key=lambda text: (text[0].suffix.lower() == ".txt", text[1]))
    return found[0][0] if found else None
