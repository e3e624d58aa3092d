"""Finding the audio that a manifest lists. For speed, only a sample is looked up on the disk."""

import contextlib
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection
from itertools import product
from pathlib import Path
from typing import Any, Final

import numpy as np
import pyarrow as pa

from ttskit.audio import EXTENSIONS, source_file
from ttskit.corpus.table import pc
from ttskit.files import URL

AUDIO_FOLDERS = ("wavs", "wav", "clips", "audio")
EXTENSION = rf"(?i)\.({'|'.join(suffix[1:] for suffix in EXTENSIONS)})$"
TEXT_FILE = r"(^\S*|[/\\].*)\.(txt|lab|TXT|LAB)$"
SPLIT = re.compile(
    r"(?<![a-z])(train|training|dev|val|eval|valid|validation|test|testing)"
    r"([-.](clean|other)([-.]\d+)?)?(?![a-z])"
)
_ABSOLUTE = r"^(/|[A-Za-z][A-Za-z0-9+.-]*:/)"  # with a drive, or a URL
_INSIDE = r"(?i)\.(parquet|tar)#"  # what follows is no path, and stays as it is
_FORMS: Final = ("NFC", "NFD")  # macOS takes accents apart in file names


def nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def spread(count: int, most: int) -> np.ndarray:
    """Return at most `most` of the numbers below `count`, evenly spaced."""
    return np.linspace(0, count - 1, min(count, most)).astype(int)


def walk(folder: Path, outside: Collection[str] = ()) -> list[Path]:
    """Return the files below a folder, in order, without hidden ones such as macOS's `._a.wav`."""
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = sorted(n for n in folders if not n.startswith(".") and n not in outside)
        found += [Path(parent, name) for name in sorted(names) if not name.startswith(".")]
    return found


def is_audio(path: Path) -> bool:
    return path.suffix.lower() in EXTENSIONS


def mend(values: Any, mask: Any, function: Callable[[str], str]) -> Any:
    """Apply a Python function to the few strings of an Arrow array that need it."""
    if not pc.any(mask).as_py():
        return values
    mended = [function(value) for value in values.filter(mask).to_pylist()]
    return pc.replace_with_mask(values, mask, pa.array(mended, values.type))


def _exists(base: Path, name: str) -> bool:
    forms = {unicodedata.normalize(form, source_file(name)) for form in _FORMS}
    whole = re.search(EXTENSION, name) or source_file(name) != name
    endings = ("",) if whole else ("", *EXTENSIONS)
    return any(os.path.isfile(base / (form + end)) for form, end in product(forms, endings))


def _find_home(sample: list[str], folder: Path) -> Path:
    """Return the nearest folder that the listed paths start from, even if it lacks some clips.

    A fuller one further up may be another corpus with the same file names.
    """
    own = [folder / name for name in AUDIO_FOLDERS]
    for home in folder, *list(folder.parents)[:4], Path.cwd():
        for base, name in product([home, *own * (home == folder)], sample):
            holder = (base / name).parent
            if _exists(base, name) or (holder != home and os.path.isdir(holder)):
                return home
    return folder


def _find_base(listed: Any, manifest: Path, root: Path | None) -> tuple[Path, str, float]:
    """Return the folder that holds most of a sample, the prefix it replaces, and that share."""
    sample = listed.take(spread(len(listed), 16)).to_pylist()
    home = root or _find_home(sample, manifest if manifest.is_dir() else manifest.parent)
    bases = [home, *(home / name for name in AUDIO_FOLDERS)]
    cuts = {name[: cut.end()] for name in sample for cut in re.finditer("/", name)}
    prefixes, best, most = sorted(cuts | {""}, key=lambda cut: (len(cut), cut)), (home, ""), 0
    shared = os.path.commonprefix(sample)
    if not root:
        # A copied or moved corpus may list its old folder, which has the same manifest or is gone.
        for old in (p for p in prefixes if re.match("/|[A-Za-z]:/", p) and shared.startswith(p)):
            here = any(_exists(home, name.removeprefix(old)) for name in sample)
            if here and (os.path.isfile(old + manifest.name) or not os.path.exists(old)):
                return home, old, 1
        prefixes = [""]
    elif re.match(_ABSOLUTE, sample[0]):  # it may lead to an old copy, but `root` was asked for
        prefixes, best = prefixes[1:], (home, shared[: shared.rfind("/") + 1])
    if not any("/" in name for name in sample):  # where bare names belong, if none is found
        beside = home.name in AUDIO_FOLDERS or re.search(EXTENSION, sample[0])
        best = next(filter(os.path.isdir, bases[1:]), home if beside else home / "wavs"), ""
    for prefix, base in product(prefixes, filter(os.path.isdir, bases)):
        found = sum(_exists(base, s.removeprefix(prefix)) for s in sample if s.startswith(prefix))
        if found > most:
            best, most = (base, prefix), found
    return *best, most / len(sample)


def _stem(name: str) -> str:
    return nfc(re.sub(EXTENSION, "", name[name.rfind("/") + 1 :]))


def _search(listed: Any, manifest: Path, root: Path | None, flat: bool) -> tuple[Any, Path, str]:
    """Return the paths, their folder and the prefix that it replaces.

    If most of a sample is missing, the corpus may be partly there, or lie in subfolders that the
    list does not name. Only then are the files listed, and matched by their names. Without
    a `root`, a path that names its folder is taken at its word.
    """
    base, prefix, share = _find_base(listed, manifest, root)
    if share >= 0.5 or flat or (not root and pc.all(pc.match_substring(listed, "/")).as_py()):
        return listed, base, prefix
    homes = [root] if root else [manifest.parent / name for name in AUDIO_FOLDERS]
    files = [path for home in homes for path in walk(home) if is_audio(path)]
    if not files:
        return listed, base, prefix
    names, on_disk = pc.unique(listed).to_pylist(), {_stem(path.name): path for path in files}
    sought = names if root else [name for name in names if "/" not in name]
    if present := [name for name in sought if _stem(name) in on_disk]:
        other, its_prefix, share = _find_base(pa.array(present), manifest, root)
        if share >= 0.5:
            return listed, other, its_prefix
    # A name that two files or two rows share could give one speaker another's audio.
    counts = Counter(map(_stem, names)) + Counter(_stem(path.name) for path in files)
    found = {name: on_disk[_stem(name)].as_posix() for name in present if counts[_stem(name)] == 2}
    rest = [found.get(name) or name.removeprefix(prefix) for name in listed.to_pylist()]
    return pa.array(rest, listed.type), base, ""


def _spell_as_on_disk(names: Any, base: Path) -> Any:
    """Add the extension to bare ids, and take accents in the form that the disk has."""
    bare = pc.invert(pc.match_substring_regex(names, rf"{EXTENSION}|{_INSIDE}|#channel=\d+$|^$"))
    listings: dict[str, dict[str, str]] = {}

    def list_folder(folder: str) -> dict[str, str]:
        for spelling in (folder, *(unicodedata.normalize(form, folder) for form in _FORMS)):
            with contextlib.suppress(OSError, ValueError):
                # WAV last, so that it wins where several files share a stem.
                names = sorted(os.listdir(base / spelling), key=lambda n: (n[-4:] == ".wav", n))
                files = [spelling + name for name in names]
                stems = {nfc(re.sub(EXTENSION, "", file)): file for file in files}
                return {nfc(file): file for file in files} | stems  # ".wav" sorts last, and wins
        return {}

    def spell(name: str) -> str:
        folder = name[: name.rfind("/") + 1]
        if folder not in listings:
            listings[folder] = list_folder(folder)
        found = listings[folder].get(nfc(name))
        return found or (name if re.search(f"{EXTENSION}|#|{TEXT_FILE}", name) else name + ".wav")

    return mend(names, pc.or_(bare, pc.invert(pc.string_is_ascii(names))), spell)


def _normalize(source: str) -> str:
    file = source_file(source)
    return source if re.match(URL, source) else os.path.normpath(file) + source[len(file) :]


def locate(listed: Any, manifest: Path, root: Path | None, flat: bool) -> tuple[Any, Path]:
    """Return absolute paths, and the folder that relative ones turned out to start from.

    `flat` says that the layout has no subfolders to search.
    """
    listed, base, prefix = _search(listed, manifest, root, flat)
    if prefix:
        rest = pc.utf8_slice_codeunits(listed, len(prefix))
        listed = pc.if_else(pc.starts_with(listed, prefix), rest, listed)
    paths = _spell_as_on_disk(listed, base)
    whole = pc.match_substring_regex(paths, _ABSOLUTE + "|^$")
    if not pc.all(whole).as_py():
        joined = pc.binary_replace_slice(paths, 0, 0, base.as_posix().rstrip("/") + "/")
        paths = pc.if_else(whole, paths, joined)
    untidy = pc.match_substring_regex(paths, r"/\.{0,2}/" if os.sep == "/" else "/")
    return mend(paths, untidy, _normalize), base
