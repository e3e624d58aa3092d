"""Tar shards, read in place: each is indexed once, and its members are then read by offset."""

import os
import posixpath
import re
import tarfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress

from ttskit.errors import DataError
from ttskit.files import StrPath

Index = dict[str, tuple[int, int]]  # a member's name: its offset and size, in bytes

_MAX_CACHED = 2**20  # members over all cached indexes, about 200 MB
_COMPRESSED = re.compile(rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd")  # gzip, bzip2, xz, zstd
_indexes: dict[tuple[str, int, int], Index] = {}  # the least recently used comes first
_lock = threading.Lock()


def plain_name(name: str) -> str:
    """Return a member's name without the parts that would lead out of `FILE.tar#NAME`.

    >>> plain_name("./en/a.wav"), plain_name("en/../../a.wav")
    ('en/a.wav', 'a.wav')
    """
    return posixpath.normpath("/" + name.replace("\\", "/")).lstrip("/")


def _scan(path: str) -> Index:
    index: Index = {}
    with open(path, "rb") as file:
        if _COMPRESSED.match(file.peek(8)):
            raise DataError(
                f"{path} is compressed, so it cannot be read in place. Decompress it to a plain "
                ".tar (with gunzip, bunzip2, unxz or unzstd), or unpack it and read the folder."
            )
        end = None
        with suppress(tarfile.TarError), tarfile.open(None, "r:", file, encoding="utf-8") as tar:
            for member in tar:
                if member.isfile() and not member.issparse():
                    index[plain_name(member.name)] = member.offset_data, member.size
                elif member.islnk() and plain_name(member.linkname) in index:  # stored once
                    index[plain_name(member.name)] = index[plain_name(member.linkname)]
            end = tar.offset
        # tarfile stops at a bad header without a word. A whole archive has only zeros from there.
        file.seek(end or 0)
        if end is None or set(file.read(2**20)) != {0}:
            after = f"after {next(reversed(index))!r}" if index else "from its start"
            raise DataError(
                f"{path} is cut off or damaged {after}, or is not one tar file. Copy it again, "
                "or unpack what it holds (tar -xif) and read the folder."
            )
    return index


def members(path: StrPath) -> Index:
    """Return the offset and size of each file in a tar, by its `plain_name`, in the tar's order.

    The index is cached until the tar changes, so do not edit it. Of two members with one name,
    the later counts, as in unpacking.
    """
    status = os.stat(path)
    key = os.fspath(path), status.st_size, status.st_mtime_ns
    with _lock:  # threads that want the same index wait for it, and build it once
        if key in _indexes:
            index = _indexes.pop(key)
        else:
            index = _scan(key[0])
            while sum(map(len, _indexes.values())) > _MAX_CACHED:
                del _indexes[next(iter(_indexes))]
        _indexes[key] = index
    return index


def read_members(path: StrPath, names: Iterable[str]) -> Iterator[bytes]:
    """Yield the bytes of the members with these names, from one opening of the tar."""
    index = members(path)
    with open(path, "rb") as file:
        for name in names:
            offset, size = index[name]
            file.seek(offset)
            yield file.read(size)
