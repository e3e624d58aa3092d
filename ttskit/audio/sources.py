"""Where a source's bytes lie.

A source is a file's path, `FILE.tar#MEMBER` or `FILE.parquet#COLUMN:ROW`. Any of them may end in
`#channel=N`, for one channel of the recording, counted from 0.
"""

import io
import os
import re
import stat
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa

from ttskit.audio import tars
from ttskit.errors import DataError
from ttskit.files import URL, stamp_of

_BY_PYAV = (".m4a", ".m4b", ".aac", ".mp4", ".m4v", ".mov", ".3gp", ".webm", ".mka", ".mkv")
_RARE = (".oga", ".aif", ".aiff", ".aifc", ".caf", ".w64", ".sph", ".wma")  # WMA is refused by name
EXTENSIONS = (".wav", ".flac", ".ogg", ".opus", ".mp3", *_RARE, *_BY_PYAV)
_PARQUET_ROW = re.compile(r"(.*\.\w+)#(.+):(\d+)")  # CosyVoice's are named .tar
_TAR_MEMBER = re.compile(r"(.*?\.tar)#(.+)", re.IGNORECASE | re.DOTALL)
RATE_COLUMNS = ("sampling_rate", "sample_rate", "samplerate", "sr", "rate")
_MAX_HELD = 2**28  # bytes of one Parquet row group
_parquet_lock = threading.Lock()


class AudioError(DataError):
    """Audio that cannot be used. `kind` is one of "missing", "unreadable", "empty",
    "undecodable", "truncated", "non-finite", "too long", "bad segment" and "channels cancel"."""

    def __init__(self, message: str, kind: str = "undecodable") -> None:
        super().__init__(message)
        self.kind = kind


class Address(NamedTuple):
    """The parts of a source."""

    file: str
    member: str = ""  # of a tar
    column: str = ""  # of a Parquet file
    row: int = 0
    channel: int | None = None


def parse(source: str) -> Address:
    """Take a source apart.

    >>> parse("a.tar#en/b.wav#channel=1")
    Address(file='a.tar', member='en/b.wav', column='', row=0, channel=1)
    """
    if "#" not in source:
        return Address(source)
    source, channel = split_channel(source)
    if found := _PARQUET_ROW.fullmatch(source):
        return Address(found[1], "", found[2], int(found[3]), channel)
    if found := _TAR_MEMBER.fullmatch(source):
        return Address(found[1], tars.plain_name(found[2]), channel=channel)
    return Address(source, channel=channel)


def split_channel(source: str) -> tuple[str, int | None]:
    """Return a source without its `#channel=N`, and N if it has one."""
    found = re.fullmatch(r"(.+)#channel=(\d+)", source)
    return (found[1], int(found[2])) if found else (source, None)


def source_file(source: str) -> str:
    """Return the file on disk that holds a source."""
    return parse(source).file


def position(source: str) -> int:
    """Return a number that sorts the sources inside one file as they lie there."""
    address = parse(source)
    with suppress(OSError, ValueError, KeyError):  # opening it gives the full error
        if address.member:
            return tars.members(address.file)[address.member][0]
    return address.row


class _RowGroup:
    """One column of a Parquet row group. Of a large one, only the latest cells are held."""

    def __init__(self, path: str, stamp: object, column: str, group: int) -> None:
        self.path, self.column, self.group = path, column, group
        about = _layout(path, stamp)[0].row_group(group)
        self.small = about.total_byte_size <= _MAX_HELD
        share = about.num_rows * _MAX_HELD // about.total_byte_size
        self.held: deque[Any] = deque(maxlen=max(share, 1))
        self.cells, self.count = self._read(), 0

    def _read(self) -> Iterator[Any]:
        import pyarrow.parquet as pq

        with pq.ParquetFile(self.path, buffer_size=2**20, pre_buffer=False) as file:
            # In small batches, since one Arrow array cannot pass 2 GiB.
            for batch in file.iter_batches(16, [self.group], [self.column], use_threads=False):
                yield from batch.column(0)

    def cell(self, row: int) -> Any:
        if row < self.count - len(self.held):
            self.cells, self.count = self._read(), 0
        for cell in islice(self.cells, None if self.small else max(row + 1 - self.count, 0)):
            self.held.append(cell)
            self.count += 1
        return self.held[row - self.count]


_row_group = lru_cache(maxsize=4)(_RowGroup)


@lru_cache(maxsize=64)
def _layout(path: str, stamp: object) -> tuple[Any, np.ndarray]:
    """Return a Parquet file's metadata, and the first row of each row group."""
    import pyarrow.parquet as pq

    about = pq.read_metadata(path)
    sizes = [about.row_group(i).num_rows for i in range(about.num_row_groups)]
    return about, np.cumsum([0, *sizes])


def _read_cell(address: Address, column: str) -> Any:
    stamp = stamp_of(address.file)
    with _parquet_lock:  # threads that want the same group wait for it, and read it once
        starts = _layout(address.file, stamp)[1]
        group = int(np.searchsorted(starts, address.row, side="right")) - 1
        cells = _row_group(address.file, stamp, column, group)
        try:
            return cells.cell(address.row - int(starts[group]))
        except BaseException:
            _row_group.cache_clear()  # the group's reader has stopped for good
            raise


def _embedded(address: Address) -> bytes:
    """Return the audio file in a Parquet cell: bytes, `{bytes}`, or samples with their rate."""
    cell = _read_cell(address, address.column)
    if not cell.is_valid or not pa.types.is_nested(cell.type):
        return cell.as_py() or b""
    if pa.types.is_struct(cell.type):
        fields = {name: value for name, value in cell.items() if value.is_valid}
    else:
        names = _layout(address.file, stamp_of(address.file))[0].schema.names
        column = min(RATE_COLUMNS, key=lambda name: name not in names)
        fields = {"array": cell, "sampling_rate": _read_cell(address, column)}
    if "array" not in fields:
        return fields["bytes"].as_py() if "bytes" in fields else b""
    import soundfile

    samples = fields["array"].values.to_numpy(zero_copy_only=False)
    if samples.dtype == object:  # a list for each channel, or for each instant
        samples = np.stack(samples)
        samples = samples.T if len(samples) < samples.shape[1] else samples
    if samples.dtype.kind == "i":
        samples = samples / 2**15
    rate = int(fields["sampling_rate"].as_py())
    # As AU, whose bytes follow from the samples. A float WAV would hold the time of day.
    soundfile.write(data := io.BytesIO(), samples.astype(np.float32), rate, "FLOAT", format="AU")
    return data.getvalue()


def _missing(source: str) -> AudioError:
    problem = f"no audio file at {source or 'an empty path'}. Correct the path (letter case counts)"
    if re.match(URL, source):
        problem = f"{source} is a URL, and only local files are read. Download or mount the audio"
    return AudioError(
        f"{problem}, or give read_corpus the folder that holds the audio as root=.", "missing"
    )


def open_bytes(source: str, address: Address) -> tuple[BinaryIO, int, int]:
    """Return an open file, and the offset and size of a source's bytes in it."""
    try:
        status = os.stat(address.file)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        raise _missing(source) from None
    if not stat.S_ISREG(status.st_mode):  # opening a named pipe would wait for ever
        raise _missing(source)
    if address.column:
        data = _embedded(address)
        return io.BytesIO(data), 0, len(data)
    offset, size = 0, status.st_size
    if address.member:
        try:
            offset, size = tars.members(address.file)[address.member]
        except KeyError:
            raise _missing(source) from None
        except DataError as error:
            raise AudioError(f"{source} cannot be read: {error}", "truncated") from None
    return open(address.file, "rb", buffering=0), offset, size


class Window(io.RawIOBase):
    """A file that is made of `head`, then `size` bytes of another file from `offset`."""

    def __init__(self, file: Any, offset: int, size: int, head: bytes = b"") -> None:
        self.file, self.head, self.at = file, head, 0
        self.shift, self.size = offset - len(head), len(head) + size

    def peek(self, at: int, count: int = 4096) -> bytes:
        """Return up to `count` bytes from `at`. This and `after` need a window with no `head`."""
        self.file.seek(self.shift + at)
        return self.file.read(max(min(count, self.size - at), 0))

    def after(self, at: int, head: bytes = b"") -> "Window":
        """Return a window with `head` in place of the first `at` bytes."""
        return Window(self.file, self.shift + at, max(self.size - at, 0), head)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self.at = max(offset + (0, self.at, self.size)[whence], 0)
        return self.at

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[: max(self.size - self.at, 0)]
        head = self.head[self.at : self.at + len(view)]
        view[: len(head)] = head
        count = len(head)
        if count < len(view):
            self.file.seek(self.shift + self.at + count)
            count += self.file.readinto(view[count:])
        self.at += count
        return count
