"""The stores in the user's cache: listing them, and emptying it."""

import contextlib
import shutil
from pathlib import Path

from filelock import Timeout

from ttskit.errors import DataError
from ttskit.files import cache_folder, file_lock
from ttskit.store.shards import MANIFEST
from ttskit.store.store import open_store
from ttskit.store.writing import LOCK, sweep

_HEX = "[0-9a-f]"
_OTHERS = {"heard": "what recognisers heard", "datasets": "Hugging Face datasets, as Parquet"}


def cached_folders() -> list[Path]:
    """Return the folders that `prepare` has made in the cache, and nothing else that lies there."""
    return sorted(cache_folder().glob(f"{_HEX * 12}/{_HEX * 12}"))


def describe_cache() -> str:
    """Return a line for each store, and the size of the whole, in which shared files count once."""
    lines, sizes = [], dict[tuple[int, int], int]()
    for folder in [*cached_folders(), *(cache_folder() / name for name in _OTHERS)]:
        files = [path.stat() for path in folder.rglob("[!.]*") if path.is_file()]
        sizes |= {(status.st_dev, status.st_ino): status.st_size for status in files}
        what = _OTHERS.get(folder.name, "unfinished")
        with contextlib.suppress(DataError):
            store = open_store(folder)
            what = f"{store!r} {' '.join(store.recipe['extractors'])}, from {store[0]['audio']}"
        if files:
            size = sum(status.st_size for status in files) / 1e6
            lines.append(f"{folder.relative_to(cache_folder())}  {size:,.1f} MB  {what}")
    return "\n".join([*lines, f"{cache_folder()} holds {sum(sizes.values()) / 1e6:,.1f} MB"])


def clear_cache() -> list[Path]:
    """Delete all that the kit has cached, and return the stores spared for being written now."""
    busy = []
    for folder in cached_folders():
        try:  # the lock's file stays, since another process may be about to take it
            with file_lock(folder / LOCK).acquire(timeout=0):
                (folder / MANIFEST).unlink(missing_ok=True)
                sweep(folder, None)
        except Timeout:
            busy.append(folder)
    # Only names that the kit gives, since TTSKIT_CACHE may be a folder with other things in it.
    for pattern in (f"heard/{_HEX * 2}", f"datasets/{_HEX * 16}"):
        for folder in cache_folder().glob(pattern):
            shutil.rmtree(folder, ignore_errors=True)
    return busy
