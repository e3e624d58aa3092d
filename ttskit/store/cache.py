"""The user's cache: listing what it holds, and emptying it."""

import contextlib
import os
import shutil
from pathlib import Path

from filelock import Timeout

from ttskit.errors import DataError
from ttskit.files import cache_folder, file_lock
from ttskit.store.shards import MANIFEST
from ttskit.store.store import open_store
from ttskit.store.writing import LOCK, sweep

_HEX = "[0-9a-f]"
# Patterns for only the names that the kit gives, since TTSKIT_CACHE may hold other things too.
_OTHERS = {
    "measures.sqlite": "values from measure, audit, transcribe and evaluate",
    "hashes.sqlite": "hashes of audio files",
    f"datasets/{_HEX * 16}": "Hugging Face datasets, as Parquet",
    f"downloads/{_HEX * 16}": "stores that were opened by URL",
    f"heard/{_HEX * 2}": "transcripts that ttskit 0.2 cached, which are no longer used",
}


def cached_folders() -> list[Path]:
    """Return the folders that `prepare` has made in the cache, and nothing else that lies there."""
    return sorted(cache_folder().glob(f"{_HEX * 12}/{_HEX * 12}"))


def describe_cache() -> str:
    """Return a line for each thing in the cache, and its total size. Shared files count once."""
    lines, sizes = [], dict[tuple[int, int], int]()
    entries = [([folder], "") for folder in cached_folders()]
    entries += [(sorted(cache_folder().glob(pattern)), what) for pattern, what in _OTHERS.items()]
    for paths, what in entries:
        inside = (each for path in paths for each in (path, *path.rglob("[!.]*")))
        if files := [path.stat() for path in inside if path.is_file()]:
            sizes |= {(status.st_dev, status.st_ino): status.st_size for status in files}
            what = what or _describe_store(paths[0])
            name = Path(os.path.commonpath(paths)).relative_to(cache_folder())
            lines.append(f"{name}  {sum(each.st_size for each in files) / 1e6:,.1f} MB  {what}")
    return "\n".join([*lines, f"{cache_folder()} holds {sum(sizes.values()) / 1e6:,.1f} MB"])


def _describe_store(folder: Path) -> str:
    try:
        store = open_store(folder)
    except DataError:
        return "an unfinished store"
    return f"{store!r} {' '.join(store.recipe['extractors'])}, from {store[0]['audio']}"


def clear_cache() -> list[Path]:
    """Delete all that the kit has cached, except the stores being written, and return those."""
    busy = []
    for folder in cached_folders():
        try:  # the lock's file stays, since another process may be about to take it
            with file_lock(folder / LOCK).acquire(timeout=0):
                (folder / MANIFEST).unlink(missing_ok=True)
                sweep(folder, None)
        except Timeout:
            busy.append(folder)
    for path in (path for pattern in _OTHERS for path in cache_folder().glob(pattern)):
        with contextlib.suppress(OSError):  # Windows keeps a file that is in use
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    return busy
