"""Reading text files (any line ends, gzipped or not), and writing files safely."""

import codecs
import contextlib
import gzip
import io
import json
import os
import re
import uuid
import zlib
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from filelock import FileLock

from ttskit.errors import DataError

StrPath = str | os.PathLike[str]
Reject = Callable[[object, int, str], None]  # takes a bad record's file, line and cause

MAX_LINE = 2**24  # characters
MAX_TEXT = 2**28  # characters of a file that must be held whole, such as a JSON array
MAX_UNPACKED = 2**31  # bytes inside a gzip file
URL = r"^[A-Za-z][A-Za-z0-9+.-]+://?"  # pathlib leaves one of the two slashes
UTF8 = "utf-8"  # for readers with no encoding= option, whose errors must not advise one
_BLOCK = 2**18  # characters
_UNDECODABLE = "\udcff"  # stands for bad bytes, so that their line can be named
codecs.register_error("ttskit", lambda error: (_UNDECODABLE, error.end))  # type: ignore[attr-defined]


def local_path(path: StrPath) -> Path:
    """Return a path that a user gave as an absolute one, or refuse a URL."""
    if re.match(URL, os.fspath(path)):
        raise DataError(
            f"{os.fspath(path)} is a URL, and ttskit reads and writes local paths only. Mount the "
            "storage, or work in a local folder and copy that."
        )
    return Path(os.path.abspath(os.path.expanduser(path)))


def cache_folder() -> Path:
    """Return the folder for what can be computed again: `TTSKIT_CACHE`, or the user's cache."""
    import platformdirs

    folder = os.environ.get("TTSKIT_CACHE") or platformdirs.user_cache_dir("ttskit", False)
    return local_path(folder).resolve()


def stamp_of(path: StrPath) -> tuple[int, ...]:
    """Return numbers that change when a file is written or replaced, as a key for caches."""
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def read_blocks(path: StrPath, *, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Yield a file in blocks of whole lines: the number of a block's first line, and its text."""
    number, measured = 1, False
    try:
        with open(path, "rb") as raw:
            binary: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            with io.TextIOWrapper(binary, encoding or "utf-8-sig", "ttskit") as file:
                while text := file.read(_BLOCK) + file.readline(MAX_LINE + 1):
                    if binary is not raw and not measured:
                        measured = _refuse_bomb(path, binary.tell(), raw.tell())
                    # Files joined with `cat` keep a byte-order mark at the start of each part.
                    text = text.removeprefix("\ufeff").replace("\n\ufeff", "\n")
                    _check_text(text, path, number, encoding)
                    yield number, text.removesuffix("\n")
                    number += text.count("\n")
    except UnicodeError as error:  # such as encoding="utf-16" without a byte-order mark
        raise DataError(f"{path}, line {number}: {error}. Pass another encoding=.") from error
    except LookupError:
        raise ValueError(f"encoding={encoding!r} is unknown. Use Python's name for it.") from None
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or f"a damaged gzip file ({error})"
        raise DataError(f"{path} cannot be read: {cause}. Check it, or copy it again.") from error


def _refuse_bomb(path: StrPath, unpacked: int, packed: int) -> bool:
    """Refuse a gzip file over the limit before it fills memory. Return whether it was measured."""
    ratio = unpacked / packed
    if ratio < 30 and ratio * os.path.getsize(path) < MAX_UNPACKED / 2:  # as text usually is
        return False
    with gzip.open(path) as file:
        if file.seek(MAX_UNPACKED + 1) > MAX_UNPACKED:
            raise DataError(
                f"{path} unpacks to over {MAX_UNPACKED:,} bytes, the limit. If it really is "
                "that large, unpack it and read the plain file."
            )
    return True


def _check_text(text: str, path: StrPath, number: int, encoding: str | None) -> None:
    """Refuse bytes that are not text, and a line over the limit. `text` begins on line `number`."""
    fix = "Save it as UTF-8" + ("" if encoding == UTF8 else ", or name its encoding with encoding=")
    for mark, sign in (_UNDECODABLE, ""), ("\0", ", or it holds a zero byte that must be removed"):
        if (at := text.find(mark)) >= 0:
            cause = f"not {(encoding or UTF8).upper()}{sign}. {fix}."
            _refuse(path, number + text.count("\n", 0, at), cause)
    if len(text) - (at := text.rfind("\n", 0, _BLOCK) + 1) > MAX_LINE + text.endswith("\n"):
        cause = f"longer than {MAX_LINE:,} characters, the limit. Put one record on each line."
        _refuse(path, number + text.count("\n", 0, at), cause)


def decode_text(data: bytes, name: str, encoding: str | None) -> str:
    """Return the text of a file that is in memory already, such as a tar's member."""
    _check_text(text := data.decode(encoding or "utf-8-sig", "ttskit"), name, 1, encoding)
    return text


def read_lines(path: StrPath, *, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Yield each line's number, from 1, and its text without the line end."""
    for number, block in read_blocks(path, encoding=encoding):
        yield from enumerate(block.split("\n"), number)


def read_text(path: StrPath, *, encoding: str | None = None) -> str:
    """Return a file's text, with every line ended by `\\n`."""
    blocks, size = [], 0
    for _, block in read_blocks(path, encoding=encoding):
        blocks.append(block + "\n")
        size += len(block)
        if size > MAX_TEXT:
            raise DataError(f"{path} holds over {MAX_TEXT:,} characters, the limit. Split it.")
    return "".join(blocks)


def _refuse(path: object, line: int, cause: str) -> None:
    raise DataError(f"{path}, line {line}: {cause}")


def parse_json(text: str, path: StrPath, line: int = 1, reject: Reject = _refuse) -> Any:
    """Return the value of JSON text that begins on `line` of `path`; `...` if it is rejected."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = f"not valid JSON ({getattr(error, 'msg', error)}). Correct it."
        reject(path, line + getattr(error, "lineno", 1) - 1, cause)
        return ...


def read_json_records(
    path: StrPath, *, encoding: str | None = None, reject: Reject = _refuse
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the objects of JSON Lines or of a JSON array, each with its line or entry number."""
    lines = ((n, line) for n, line in read_lines(path, encoding=encoding) if line.strip())
    head = list(islice(lines, 1))
    records: Iterator[tuple[int, Any]]
    if head and head[0][1].lstrip().startswith("["):
        records = enumerate(parse_json(read_text(path, encoding=encoding), path), 1)
    else:
        records = ((n, parse_json(line, path, n, reject)) for n, line in chain(head, lines))
    for number, record in records:
        if isinstance(record, dict):
            yield number, record
        elif record is not ...:
            reject(path, number, "not a JSON object. Write each record as {...}.")


@contextlib.contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """Give a hidden file to write, which replaces `path` if no error is raised."""
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield draft
        os.replace(draft, path)
    finally:
        with contextlib.suppress(OSError):  # Windows keeps an open file; the first error matters
            draft.unlink()


def write_atomic(path: StrPath, *pieces: Any) -> None:
    """Write a file so that a reader sees the old one or the new one, never a part."""
    with draft_of(Path(path)) as draft, open(draft, "wb") as file:
        file.writelines(pieces)
        file.flush()
        os.fsync(file.fileno())


def file_lock(path: Path) -> FileLock:
    """Return a lock that everyone who may write to its folder can take, whatever their umask."""
    return FileLock(path, mode=path.parent.stat().st_mode & 0o666 | 0o600)


def lock_beside(path: Path) -> FileLock:
    """Return the lock for editing a file: a hidden one in its folder, which is made if need be."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return file_lock(path.with_name(f".{path.name}.lock"))
