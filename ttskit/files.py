"""The one layer that turns files into text: encodings, line ends, gzip and limits."""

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
_MARKS = {  # UTF-32 first: its little-endian mark begins with that of UTF-16
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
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


def read_blocks(path: StrPath, *, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Yield the first line's number and the text of runs of whole lines, joined by `\\n`."""
    number, measured = 1, False
    try:
        with open(path, "rb") as raw:
            binary: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            head = binary.peek(4)
            name = next((_MARKS[m] for m in _MARKS if head.startswith(m)), encoding or "utf-8")
            with io.TextIOWrapper(binary, name, "ttskit") as file:
                while text := file.read(_BLOCK):
                    rest = file.readline(MAX_LINE + 1)
                    if binary is not raw and not measured:
                        measured = _refuse_bomb(path, binary.tell(), raw.tell())
                    # Files joined with `cat` keep a byte-order mark at the start of each part.
                    text = (text + rest).removeprefix("\ufeff").replace("\n\ufeff", "\n")
                    _check_text(text, path, number, name.upper(), advise=encoding != UTF8)
                    if text:
                        yield number, text.removesuffix("\n")
                    number += text.count("\n")
    except UnicodeError as error:  # such as encoding="utf-16" without a byte-order mark
        raise DataError(f"{path}, line {number}: {error}. Pass another encoding=.") from error
    except LookupError:
        raise ValueError(f"encoding={encoding!r} is unknown. Use one such as 'cp1252'.") from None
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or f"a damaged gzip file ({error})"
        raise DataError(f"{path} cannot be read: {cause}. Check it, or copy it again.") from error


def _refuse_bomb(path: StrPath, unpacked: int, packed: int) -> bool:
    """Measure a gzip file that may pass the limit, before it fills memory. Tell if it was."""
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


def _check_text(text: str, path: StrPath, number: int, encoding: str, advise: bool) -> None:
    def refuse(at: int, cause: str) -> None:
        _refuse(path, number + text.count("\n", 0, at), cause)

    if (at := text.find(_UNDECODABLE)) >= 0:
        other = ", or pass its encoding: likely encoding='cp1252' for Western text saved on Windows"
        refuse(at, f"not {encoding}. Save it as UTF-8{other if advise else ''}.")
    if (at := text.find("\0")) >= 0:
        fix = "pass its encoding: likely encoding='utf-16-le'" if advise else "save it as UTF-8"
        refuse(at, f"holds a zero byte, so it is not {encoding} text. Remove it, or {fix}.")
    if len(text) - (at := text.rfind("\n", 0, _BLOCK) + 1) > MAX_LINE + text.endswith("\n"):
        refuse(at, f"longer than {MAX_LINE:,} characters, the limit. Put one record on each line.")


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
