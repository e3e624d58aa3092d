"""Numbers for speakers, for the trainers that take no names.

The names are saved in a file beside the manifests, so that the lists in one folder agree even if
they are written one by one, and so that `read_corpus` gives the names back.
"""

import json
import re
from pathlib import Path

from ttskit.corpus.table import Self, Utterances
from ttskit.errors import DataError
from ttskit.files import UTF8, parse_json, read_text, write_atomic

FILE = "speakers.map"  # JSON, under a name that is not taken for a manifest's


def _load(folder: Path) -> tuple[dict[str, int], list[str]]:
    """Return each speaker's number, and the names of the manifests that use the numbers."""
    if not (path := folder / FILE).is_file():
        return {}, []
    saved = parse_json(read_text(path, encoding=UTF8), path)
    try:
        return {name: int(n) for name, n in saved["speakers"].items()}, list(saved["manifests"])
    except (AttributeError, LookupError, TypeError, ValueError):
        raise DataError(f"{path} is not ttskit's list of speakers. Move it away.") from None


def number(corpus: Utterances, folder: Path) -> dict[str, int]:
    """Return the numbers in use in a folder, with new ones for the corpus's other speakers."""
    numbers, names = _load(folder)[0], sorted(set(corpus["speaker"]))
    if not numbers and all(re.fullmatch("0|[1-9][0-9]*", name) for name in names):
        return {name: int(name) for name in names}
    new = [name for name in names if name not in numbers]
    return numbers | {name: n for n, name in enumerate(new, max(numbers.values(), default=-1) + 1)}


def save(numbers: dict[str, int], path: Path) -> None:
    """Record that a manifest uses these numbers. With no numbers, record that it uses none."""
    known, manifests = _load(path.parent)
    if known or any(name != str(n) for name, n in numbers.items()):
        manifests = [name for name in manifests if name != path.name] + [path.name] * bool(numbers)
        saved = {"speakers": known | numbers, "manifests": manifests}
        write_atomic(path.parent / FILE, json.dumps(saved, indent=1, ensure_ascii=False).encode())


def restore_names(corpus: Self) -> Self:
    """Return a corpus that has just been read, with names for the numbers that `save` recorded."""
    files = corpus._origins["file"]
    names: dict[tuple[str, str], str] = {}
    for file in filter(None, files.unique().to_pylist()):
        numbers, manifests = _load(Path(file).parent)
        if Path(file).name in manifests:
            names |= {(file, str(n)): name for name, n in numbers.items()}
    if not names:
        return corpus
    rows = zip(files.to_pylist(), corpus["speaker"])
    return corpus.with_columns(speaker=[names.get(row, row[1]) for row in rows])
