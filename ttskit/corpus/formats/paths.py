"""From the paths that a manifest lists to files on this machine, without a look at each."""

import contextlib
import os
import re
import unicodedata
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any, Final

import numpy as np
import pyarrow as pa

from ttskit.corpus.audio import EXTENSIONS
from ttskit.corpus.table import pc
from ttskit.files import URL

AUDIO_FOLDERS = ("wavs", "wav", "clips", "audio")
EXTENSION = rf"(?i)\.({'|'.join(suffix[1:] for suffix in EXTENSIONS)})$"
_ABSOLUTE = r"^(/|[A-Za-z][A-Za-z0-9+.-]*:/)"  # with a drive, or a URL
_FORMS: Final = ("NFC", "NFD")  # macOS takes accents apart in file names


def nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def mend(values: Any, mask: Any, function: Callable[[str], str]) -> Any:
    """Apply a Python function to the few strings of an Arrow array that need it."""
    if not pc.any(mask).as_py():
        return values
    mended = [function(value) for value in values.filter(mask).to_pylist()]
    return pc.replace_with_mask(values, mask, pa.array(mended, values.type))


def _exists(base: Path, name: str) -> bool:
    forms = {unicodedata.normalize(form, name) for form in _FORMS}
    endings = ("",) if re.search(EXTENSION, name) else ("", *EXTENSIONS)
    return any(os.path.isfile(base / (form + end)) for form, end in product(forms, endings))


def _find_base(sample: list[str], folder: Path, root: Path | None) -> tuple[Path, str]:
    """Return the folder where most of a sample is found, and the prefix that it replaces."""
    home = root or folder
    bases = [home, *(home / name for name in AUDIO_FOLDERS)]
    prefixes = [""]
    if root:
        cuts = {name[: cut.end()] for name in sample for cut in re.finditer("/", name)}
        prefixes = sorted(cuts, key=lambda cut: (len(cut), cut))
        # An absolute path may still lead to an old copy, but `root` is what was asked for.
        prefixes.insert(len(cuts) if re.match(_ABSOLUTE, sample[0]) else 0, "")
    else:
        bases += [*list(folder.parents)[:4], Path.cwd()]
    best, most = (home, ""), 0
    if not any("/" in name for name in sample):  # where bare names belong, if none is found
        usual = (
            home if home.name in AUDIO_FOLDERS or re.search(EXTENSION, sample[0]) else home / "wavs"
        )
        best = next((base for base in bases[1:5] if base.is_dir()), usual), ""
    for prefix, base in product(prefixes, filter(os.path.isdir, bases)):
        found = sum(_exists(base, s.removeprefix(prefix)) for s in sample if s.startswith(prefix))
        if found > most:
            best, most = (base, prefix), found
    return best


def _spell_as_on_disk(names: Any, base: Path) -> Any:
    """Add the extension to bare ids, and take accents in the form that the disk has."""
    bare = pc.invert(pc.match_substring_regex(names, EXTENSION + r"|(?i)\.parquet#|^$"))
    listings: dict[str, dict[str, str]] = {}

    def list_folder(folder: str) -> dict[str, str]:
        for spelling in (folder, *(unicodedata.normalize(form, folder) for form in _FORMS)):
            with contextlib.suppress(OSError, ValueError):
                files = [spelling + name for name in sorted(os.listdir(base / spelling))]
                stems = {nfc(re.sub(EXTENSION, "", file)): file for file in files}
                return {nfc(file): file for file in files} | stems  # ".wav" sorts last, and wins
        return {}

    def spell(name: str) -> str:
        folder = name[: name.rfind("/") + 1]
        if folder not in listings:
            listings[folder] = list_folder(folder)
        found = listings[folder].get(nfc(name))
        return found or (name if re.search(EXTENSION + "|#", name) else name + ".wav")

    return mend(names, pc.or_(bare, pc.invert(pc.string_is_ascii(names))), spell)


def locate(listed: Any, folder: Path, root: Path | None) -> tuple[Any, Path]:
    """Return absolute paths, and the folder that relative ones turned out to start from."""
    rows = np.unique(np.linspace(0, len(listed) - 1, 16).astype(int))
    base, prefix = _find_base(listed.take(rows).to_pylist(), folder, root)
    if prefix:
        rest = pc.utf8_slice_codeunits(listed, len(prefix))
        listed = pc.if_else(pc.starts_with(listed, prefix), rest, listed)
    paths = _spell_as_on_disk(listed, base)
    whole = pc.match_substring_regex(paths, _ABSOLUTE + "|^$")
    if not pc.all(whole).as_py():
        joined = pc.binary_replace_slice(paths, 0, 0, base.as_posix().rstrip("/") + "/")
        paths = pc.if_else(whole, paths, joined)
    untidy = pc.match_substring_regex(paths, r"/\.{0,2}/" if os.sep == "/" else "/")
    return mend(paths, untidy, lambda p: p if re.match(URL, p) else os.path.normpath(p)), base
