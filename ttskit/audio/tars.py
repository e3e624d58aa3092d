"""Tar shards, read in place: each is indexed once, and its members are then read by offset."""

import os
import posixpath
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from io import BufferedReader

from ttskit.errors import DataError
from ttskit.files import StrPath, stamp_of

Index = dict[str, tuple[int, int]]  # a member's name: its offset and size, in bytes

_MAX_CACHED = 2**20  # members over all cached indexes, about 200 MB
_COMPRESSED = re.compile(rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd")  # gzip, bzip2, xz, zstd
_PAX_RECORD = re.compile(rb"^\d+ (path|linkpath|size)=(.*)", re.MULTILINE)
_ZEROS = bytes(512)
_indexes: dict[object, Index | str] = {}  # the least recently used comes first
_lock = threading.Lock()


def plain_name(name: str) -> str:
    """Return a member's name without the parts that would lead out of `FILE.tar#NAME`.

    >>> plain_name("./en/a.wav"), plain_name("en/../../a.wav")
    ('en/a.wav', 'a.wav')
    """
    return posixpath.normpath("/" + name.replace("\\", "/")).lstrip("/")


def _text(field: bytes) -> str:
    return plain_name(field.partition(b"\0")[0].decode(errors="backslashreplace"))


def _number(field: bytes) -> int:
    """Return a header's number, which is octal text, or binary where that would not fit."""
    return int.from_bytes(field[1:], "big") if field[0] == 128 else int(field.strip(b"\0 "), 8)


def _scan(file: BufferedReader) -> tuple[Index, bool]:
    """Return the members up to any damage, and whether the archive is whole.

    `tarfile` takes three to four times as long, which would make `read_corpus` twice as slow, and
    it stops at a bad header without a word.
    """
    index: Index = {}
    extended: dict[bytes, bytes] = {}  # what pax and GNU headers say of the next member
    # A tar ends with two blocks of zeros, padded to a record of 10,240 bytes or a power of two.
    # More zeros are what a download leaves that stops after reserving the file's whole size.
    total, zeros = os.fstat(file.fileno()).st_size, 0
    with suppress(ValueError):
        while len(header := file.read(512)) == 512:
            zeros = zeros + 512 if header == _ZEROS else 0
            if zeros >= 1024 + max(10_240, total & -total):
                break
            if zeros:  # the end, unless `cat` has joined on another archive
                if not file.peek(1):
                    return index, True
                continue
            if _number(header[148:156]) != sum(header) - sum(header[148:156]) + 8 * ord(" "):
                break
            offset, kind = file.tell(), header[156:157]
            size = _number(header[124:136])
            if kind == b"x":
                extended |= dict(_PAX_RECORD.findall(file.read(min(size, 2**20))))
            elif kind in b"LK":
                extended[b"path" if kind == b"L" else b"linkpath"] = file.read(min(size, 2**20))
            else:
                folder = header[345:500].partition(b"\0")[0] * (header[257:263] == b"ustar\0")
                name = _text(extended.get(b"path") or folder + b"/" + header[:100])
                size = int(extended.get(b"size", size))
                if kind in b"07\0":
                    index[name] = offset, size
                elif kind == b"1":  # a hard link: the bytes are stored once, under another name
                    target = _text(extended.get(b"linkpath") or header[157:257])
                    index |= {name: index[target]} if target in index else {}
                extended = {}
            file.seek(offset + max(size, 0) + -size % 512)
    return index, False


def _index(path: StrPath) -> Index | str:
    """Return a tar's index, or what is wrong with the tar."""
    with open(path, "rb") as file:
        if _COMPRESSED.match(file.peek(8)):
            return (
                f"{path} is compressed, so it cannot be read in place. Decompress it to a plain "
                ".tar (with gunzip, bunzip2, unxz or unzstd), or unpack it and read the folder."
            )
        index, whole = _scan(file)
    if whole:
        return index
    near = f"near {next(reversed(index))!r}" if index else "at its start, or is not a tar file"
    return f"{path} is cut off or damaged {near}. Copy it again, or unpack what it holds."


def members(path: StrPath) -> Index:
    """Return the offset and size of each file in a tar, by its `plain_name`, in the tar's order.

    The index is cached until the tar changes, so do not edit it. Of two members with one name,
    the later counts, as in unpacking.
    """
    key = str(path), stamp_of(path)
    with _lock:  # threads that want the same index wait for it, and build it once
        if (index := _indexes.pop(key, None)) is None:
            index = _index(path)
            while sum(map(len, _indexes.values())) > _MAX_CACHED:
                del _indexes[next(iter(_indexes))]
        _indexes[key] = index
    if isinstance(index, str):
        raise DataError(index)
    return index


def read_members(path: StrPath, names: Iterable[str]) -> Iterator[bytes]:
    """Yield the bytes of the members with these names, from one opening of the tar."""
    index = members(path)
    with open(path, "rb") as file:
        for name in names:
            offset, size = index[name]
            file.seek(offset)
            yield file.read(size)
