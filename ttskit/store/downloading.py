"""A checked copy, in the cache, of a store that lies at a URL."""

import hashlib
import os
import re
import tempfile
import warnings
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ttskit.errors import DataError
from ttskit.files import cache_folder, file_lock
from ttskit.parallel import progress, thread_pool
from ttskit.store.mapped import list_files
from ttskit.store.shards import MANIFEST, is_intact, map_file, read_manifest

_STREAMS = 4  # files that download at once


def download(url: str) -> Path:
    """Bring the store's copy up to date, and return its folder.

    A file gets its name only once it has passed its checksum, and the manifest comes last. So an
    interrupted download leaves the earlier copy whole, and the next one fetches only the rest.
    """
    import fsspec

    url = (unquote(url) if url.startswith("file:") else url).rstrip("/")  # fsspec leaves %20 in
    folder = cache_folder() / "downloads" / hashlib.sha256(url.encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    shown = re.sub(r"//[^/]*@", "//", url)  # without a password
    with file_lock(folder / ".lock"), tempfile.TemporaryDirectory(".tmp", ".", folder) as name:
        drafts = Path(name)
        try:
            remote, root = fsspec.core.url_to_fs(url)
            remote.invalidate_cache()
            (drafts / MANIFEST).write_bytes(remote.cat_file(f"{root}/{MANIFEST}"))
        except FileNotFoundError:
            raise DataError(f"{shown} is not a store: it has no {MANIFEST}. Check it.") from None
        except Exception as error:  # each file system has errors of its own
            cause = str(error).replace(url, shown)
            refused = getattr(error, "status", None) in (401, 403)  # by an HTTP server
            if refused or isinstance(error, ImportError | ValueError | PermissionError):
                raise DataError(
                    f"{shown} cannot be opened ({cause}). Check the URL and your credentials, and "
                    "install fsspec's package for this storage."
                ) from error
            problem = f"{shown} cannot be reached ({cause})"
            if not (folder / MANIFEST).exists():
                raise DataError(f"{problem}, and the cache has no whole copy of it.") from error
            warnings.warn(f"{problem}. Using the copy in the cache.", stacklevel=3)
            return folder
        try:
            sizes = {each["file"]: each["bytes"] for each in list_files(read_manifest(drafts))}
        except DataError as error:
            raise DataError(str(error).replace(str(drafts), shown)) from None
        held = {path.name: path.stat().st_size for path in folder.glob("*.arrow")}
        missing = [name for name, size in sizes.items() if held.get(name) != size]

        def fetch(name: str) -> None:
            if problem := _fetch(remote, f"{root}/{name}", drafts / name):
                advice = "Open the store again to go on from here, or upload that file again."
                raise DataError(f"{shown}/{name} {problem.replace(url, shown)}. {advice}")
            os.replace(drafts / name, folder / name)

        with progress("Downloading", len(missing)) as bar, thread_pool(_STREAMS) as pool:
            for _ in pool.map(fetch, missing):
                bar.update()
        os.replace(drafts / MANIFEST, folder / MANIFEST)
        killed = [path for path in folder.glob(".*.tmp/*") if path.parent != drafts]
        for path in [*killed, *(folder / name for name in held.keys() - sizes)]:
            path.unlink()
    return folder


def _fetch(remote: Any, source: str, draft: Path) -> str:
    """Download a file, and return what went wrong, if anything."""
    try:
        remote.get_file(source, str(draft))
    except Exception as error:
        return f"could not be downloaded ({type(error).__name__}: {error})"
    with open(draft, "rb+") as file:
        os.fsync(file.fileno())
    return "" if is_intact(draft, map_file(draft)) else "does not match its checksum"
