"""What a clip is, whatever its path: a hash of its source's bytes, and its span."""

import os
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from typing import NamedTuple

from ttskit.audio import sources
from ttskit.audio.clips import Span, in_disk_order
from ttskit.audio.decoders import explained
from ttskit.audio.sources import AudioError
from ttskit.memo import Memo
from ttskit.parallel import progress, thread_pool

_BLOCK = 2**20  # bytes


class Content(NamedTuple):
    """A source's hash, with the size and modification time that its file had."""

    hash: str
    size: int
    modified: int  # nanoseconds

    def sound(self, span: Span) -> str:
        return f"{self.hash}:{span[1] or 0.0}:{span[2]}"


def identify(spans: Sequence[Span], workers: int | None = None) -> list[str | AudioError]:
    """Return a name for each span's sound, which stays the same if its file is moved or copied."""
    contents = hash_sources((span[0] for span in spans), workers)
    pairs = ((contents[span[0]], span) for span in spans)
    return [found.sound(span) if isinstance(found, Content) else found for found, span in pairs]


def hash_sources(
    names: Iterable[str], workers: int | None = None, executor: Executor | None = None
) -> dict[str, Content | AudioError]:
    """Return each source's content, or why it cannot be read.

    A hash is remembered under the file's path, size, times and inode, so a file is read only once.
    """
    statuses = {name: stat(name) for name in dict.fromkeys(names)}
    keys = {
        name: f"{name!a} {s.st_size} {s.st_mtime_ns} {s.st_ctime_ns} {s.st_ino}".encode()
        for name, s in statuses.items()
        if s and _is_settled(s)
    }
    with Memo("hashes") as memo, thread_pool(workers) as pool:
        known = memo.get(list(keys.values()))
        hashes = {name: known[key].decode() for name, key in keys.items() if key in known}
        unknown = [name for name in statuses if name not in hashes]
        unknown = [unknown[i] for i in in_disk_order(unknown)]
        size = 32 + len(unknown) // 10_000
        groups = [unknown[first : first + size] for first in range(0, len(unknown), size)]
        errors = {}
        with progress("Hashing audio", len(unknown)) as bar:
            for group, results in zip(groups, (executor or pool).map(_hash_each, groups)):
                for name, result in zip(group, results):
                    if isinstance(result, AudioError):
                        errors[name] = result
                        continue
                    hashes[name] = result
                    if name in keys:
                        memo.put(keys[name], result.encode())
                bar.update(len(group))
    return {
        name: errors.get(name) or Content(hashes[name], *stamp(status))
        for name, status in statuses.items()
    }


def stat(source: str) -> os.stat_result | None:
    """Return the status of a source's file, or None if it has none."""
    try:
        return os.stat(sources.source_file(source))
    except (OSError, ValueError):
        return None


def stamp(status: os.stat_result | None) -> tuple[int, int]:
    return (status.st_size, status.st_mtime_ns) if status else (0, 0)


def _is_settled(status: os.stat_result) -> bool:
    """Tell whether another write would change a file's times. Some disks count only seconds."""
    changed = max(status.st_mtime_ns, status.st_ctime_ns)
    return abs(time.time_ns() - changed) > (2e7 if changed % 10**9 else 2e9)


def _hash_each(names: list[str]) -> list[str | AudioError]:
    import xxhash

    results: list[str | AudioError] = []
    for name in names:
        address, digest = sources.parse(name), xxhash.xxh3_128()
        try:
            with explained(name):
                file, offset, left = sources.open_bytes(name, address)
                with file:
                    file.seek(offset)
                    while block := file.read(min(left, _BLOCK)):
                        digest.update(block)
                        left -= len(block)
            channel = "" if address.channel is None else f"#channel={address.channel}"
            results.append(digest.hexdigest() + channel)
        except AudioError as error:
            results.append(error.with_traceback(None))
    return results
