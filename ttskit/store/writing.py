"""Writing a store so that a reader sees the old one or the new one, never a part."""

import contextlib
import errno
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from filelock import Timeout

from ttskit.batching.collators import check_fields, find_pad_values, plain
from ttskit.errors import DataError
from ttskit.files import StrPath, file_lock, local_path, write_atomic
from ttskit.parallel import progress
from ttskit.store import shards
from ttskit.store.recipe import Recipe, differences
from ttskit.store.shards import Field
from ttskit.store.store import Store, open_store

SHARD_BYTES = 2**25
_LOCK = ".lock"
_OURS = re.compile(rf"{shards.FILE_NAME.pattern}|\.[0-9a-f]{{32}}\.tmp")
_FIXES = {
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "Get permission to write there"),
    **dict.fromkeys((errno.ENOSPC, errno.EFBIG, errno.EDQUOT), "Make room"),
    errno.ENOLCK: "Turn on this file system's locks",
}
_IN_USE = (5, 32, 1224)  # Windows refuses to replace a file that is open or mapped


def write_store(
    path: StrPath,
    items: Iterable[Mapping[str, Any]],
    *,
    like: Store | None = None,
    pad_values: Mapping[str, float] | None = None,
    overwrite: bool = False,
) -> Store:
    """Write any dataset or iterable of items to the folder `path`, and return the store.

    Items are dicts with the same keys, of strings, numbers and arrays with time first.
    `pad_values` default to the dataset's own. `like` is the store that changed items came from,
    whose recipe and pad values they keep. An earlier store in the folder is replaced once the
    new one is whole; if it has another recipe, only with `overwrite=True`.

    >>> store = write_store("store", ({"mel": np.zeros((n, 80))} for n in (3, 5)))
    >>> store.lengths("mel"), store[0]["mel"].dtype
    (array([3, 5]), dtype('float32'))
    """
    folder = local_path(path).resolve()
    origin = items if like is None else like
    recipe = origin.recipe if isinstance(origin, Store) else {}
    pads = {**find_pad_values(origin), **(pad_values or {})}
    model = origin._mapped.fields if isinstance(origin, Store) else {}
    total = len(items) if isinstance(items, Sized) else None
    if total is not None and hasattr(items, "__getitem__") and not hasattr(items, "__iter__"):
        items = map(items.__getitem__, range(total))  # many datasets raise no IndexError
    with claim(folder) as ours, progress("Writing", total) as bar:
        ours.require_lock()
        if (old := ours.manifest) and not overwrite:
            check_recipe(folder, old["recipe"], recipe)
        names: list[str] = []
        held, size = [], 0
        for index, item in enumerate(items):
            if index == 0:
                first, fields = item, find_fields(item, pad_values or ())
            check_fields(item, index, first)
            held.append(shards.check_item(item, index, fields, model))
            size += sum(200 + getattr(v, "nbytes", 0) for v in held[-1].values())  # in memory
            if size >= SHARD_BYTES * (1 + len(names) // 1000):  # a process has 65,530 maps
                names.append(shards.write_shard(folder, held, fields))
                held, size = [], 0
            bar.update()
        if held:
            names.append(shards.write_shard(folder, held, fields))
        if not names:
            raise DataError(f"There are no items to write to {folder}. Was the iterator used up?")
        return commit(folder, _unify(folder, names, model)[0], recipe, pads)


def find_fields(item: Any, padded: Iterable[str] = ()) -> dict[str, Field]:
    """Return the fields of a store whose first item this is."""
    check_fields(item, 0, item)
    if not item or not all(isinstance(name, str) and name[:1] != "#" for name in item):
        raise DataError(f"Item 0 has the fields {list(item)}. Use strings that begin with no '#'.")
    if unknown := [name for name in padded if name not in item]:
        raise DataError(f"pad_values names {unknown}, but the items have {list(item)}.")
    return {name: shards.describe(plain(value)) for name, value in item.items()}


def check_recipe(folder: Path, old: Recipe, new: Recipe) -> None:
    if found := differences(old, new):
        raise DataError(
            f"{folder} holds a store of another recipe. The stored and the new values are "
            f"{'; '.join(found)}. Choose another folder, or pass overwrite=True."
        )


@dataclass(frozen=True)
class Claim:
    """A store's folder, with its manifest if it has one."""

    manifest: dict[str, Any] | None
    unlocked: OSError | None  # why the lock could not be taken; the store can still be read

    def require_lock(self) -> None:
        if self.unlocked:
            raise self.unlocked


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[Claim]:
    """Hold a store's folder against other writers, and explain the system's errors in it."""

    def read() -> dict[str, Any] | None:
        return shards.read_manifest(folder) if (folder / shards.MANIFEST).exists() else None

    if folder.is_file():
        raise DataError(f"{folder} is a file. A store needs a new or empty folder.")
    names = [path.name for path in folder.iterdir()] if folder.is_dir() else []
    foreign = [name for name in names if name[0] != "." and not _OURS.fullmatch(name)]
    if read() is None and foreign:
        raise DataError(
            f"{folder} is not a store, and holds other files, such as {min(foreign)}. "
            "Choose a new or empty folder."
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock, unlocked = file_lock(folder / _LOCK), None
        try:
            lock.acquire(timeout=0)
        except Timeout:
            with progress("Waiting for another process that writes this store", None):
                lock.acquire()
        except OSError as error:
            cause = f"{_LOCK} cannot be locked ({error.strerror})"
            unlocked = OSError(error.errno, cause, str(folder))
        try:
            yield Claim(read(), unlocked)
        finally:
            lock.release()
    except OSError as error:
        ours = str(error.filename or folder).startswith(str(folder)) or not folder.exists()
        if not ours or error.errno not in _FIXES:
            raise
        fix = _FIXES[error.errno]
        if error.filename2 and getattr(error, "winerror", None) in _IN_USE:
            fix = "The store is open, so close it (del store, or restart the kernel)"
        raise OSError(
            error.errno,
            f"Cannot write the store in {folder}: {error.strerror}. {fix}, or choose another "
            "folder, then run again. Any earlier store there is whole, and finished shards stay.",
        ) from error


def commit(
    folder: Path,
    names: Sequence[str],
    recipe: Recipe,
    pad_values: Mapping[str, float],
    order: np.ndarray | None = None,
    **notes: Any,
) -> Store:
    """Make the shards `names` the store. `order` rearranges their rows, counted throughout."""
    names, fields = _unify(folder, names, {})
    parts: dict[str, list[np.ndarray]] = {key: [] for key in ("#shard", "#row", "#digest", *fields)}
    for number, name in enumerate(names):
        file = shards.map_file(folder / name)
        batch, _ = shards.read_columns(file)
        parts["#shard"].append(np.full(len(batch), number, np.uint32))
        parts["#row"].append(np.arange(len(batch), dtype=np.uint32))
        parts["#digest"].append(batch["#digest"].to_numpy().copy())
        for key, field in fields.items():
            parts[key].append(shards.find_spans(batch[key], field, file))
    index = {}
    for key in list(parts):
        column = np.concatenate(parts.pop(key))[slice(None) if order is None else order]
        is_span = key in fields
        index[key] = pa.FixedSizeListArray.from_arrays(column.ravel(), 2) if is_span else column
    files = [shards.write_columns(folder, index, fields), *names]
    entries = [{"file": name, "bytes": (folder / name).stat().st_size} for name in files]
    manifest = {
        "format": shards.FORMAT,
        "version": shards.VERSION,
        "recipe": recipe,
        "pad_values": {name: plain(value) for name, value in pad_values.items()},
        "skipped": [],
        **notes,
        "index": entries[0],
        "shards": entries[1:],
    }
    path, text = folder / shards.MANIFEST, json.dumps(manifest, indent=1).encode()
    if not path.exists() or path.read_bytes() != text:
        write_atomic(path, text)
    sweep(folder, manifest)
    return open_store(folder)


def sweep(folder: Path, manifest: dict[str, Any]) -> None:
    """Delete the shards and drafts that the manifest does not list."""
    listed = {entry["file"] for entry in (manifest["index"], *manifest["shards"])}
    for path in folder.iterdir():
        if _OURS.fullmatch(path.name) and path.name not in listed:
            with contextlib.suppress(OSError):  # Windows keeps a mapped file until a later run
                path.unlink()


def _unify(
    folder: Path, names: Sequence[str], model: Mapping[str, Field]
) -> tuple[list[str], dict[str, Field]]:
    """Rewrite any shard whose types are narrower than another's, or its integers than `model`'s."""
    found = [shards.read_columns(shards.map_file(folder / name))[1] for name in names]
    fields = {key: dict(field) for key, field in found[0].items()}
    for key, field in fields.items():
        if len(shapes := {str(each[key].get("shape")) for each in found}) > 1:
            raise DataError(f"The steps of {key!r} have the shapes {sorted(shapes)}. Give it one.")
        if "dtype" in field:
            types = {each[key]["dtype"] for each in found}
            if "int" in field["dtype"] and "int" in model.get(key, {}).get("dtype", ""):
                types.add(model[key]["dtype"])
            field["dtype"] = np.result_type(*types).name
    unified = list(names)
    for number in (n for n, each in enumerate(found) if each != fields):
        batch, _ = shards.read_columns(shards.map_file(folder / names[number]))
        columns = dict(zip(batch.schema.names, batch.columns))
        for key in (key for key in fields if fields[key] != found[number][key]):
            kind = pa.from_numpy_dtype(fields[key]["dtype"])
            for size in reversed(fields[key].get("shape", ())):
                kind = pa.list_(kind, size)
            is_array = fields[key]["kind"] == "array"
            columns[key] = columns[key].cast(pa.large_list(kind) if is_array else kind)
        unified[number] = shards.write_columns(folder, columns, fields)
    return unified, fields
