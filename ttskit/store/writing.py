"""Writing a store so that a reader sees the old one or the new one, never a part."""

import contextlib
import errno
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from filelock import Timeout

from ttskit.errors import DataError
from ttskit.fields import (
    Schema,
    check_fields,
    describe,
    frame_field,
    name_item,
    plain,
    with_padding,
)
from ttskit.files import StrPath, file_lock, local_path, write_atomic
from ttskit.items import (
    Seen,
    check_tables,
    dataset_schema,
    find_pad_values,
    item_schema,
    join_schemas,
)
from ttskit.parallel import progress
from ttskit.store import shards
from ttskit.store.mapped import list_files
from ttskit.store.recipe import Recipe, differences
from ttskit.store.shards import Shard
from ttskit.store.store import Store, open_store, source_of

# Shards that hold the same fields, and each item's row, counted through them all (None: in order).
Part = tuple[Sequence[str], np.ndarray | None]

LOCK = ".lock"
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
    `pad_values` default to the dataset's own. If you made the items by editing a store's, pass
    that store as `like` to keep its recipe, padding and types. An earlier store in the folder is
    replaced once the new one is complete. If its recipe differs, or most of its items would be
    lost, this needs `overwrite=True`.

    >>> store = write_store("store", ({"mel": np.zeros((n, 80))} for n in (3, 5)))
    >>> store.lengths("mel"), store[0]["mel"].dtype
    (array([3, 5]), dtype('float32'))
    """
    if not isinstance(like, Store | None):
        raise TypeError(f"like= takes a store, not {like!r:.60}. Use open_store(folder).")
    folder = local_path(path).resolve()
    origin = items if like is None else like
    recipe = origin.recipe if isinstance(origin, Store) else {}
    padding = with_padding(dataset_schema(origin), pad_values or {})
    pads = {**find_pad_values(padding), **(pad_values or {})}
    copied = items is origin
    model = source.schema if (source := source_of(origin)) else {}
    total = len(items) if isinstance(items, Sized) else None
    if total is not None and hasattr(items, "__getitem__") and not hasattr(items, "__iter__"):
        items = map(items.__getitem__, range(total))  # many datasets raise no IndexError
    items = _check_origins(items, like, padding, pads)
    with claim(folder) as (old, unlocked):
        if unlocked:
            raise unlocked
        if old and not overwrite:
            check_recipe(folder, old["recipe"], recipe)
        names = write_items(folder, items, total, model, pad_values or ())
        if old and not overwrite:
            _check_loss(folder, old, names)
        declared = source.mapped.manifests[0].get("axes", {}) if source else {}
        # Changed items may have other lengths, so their axes of time are inferred afresh.
        axes = {name: axis for name, axis in declared.items() if copied or axis is None}
        rows = np.arange(total or 0)
        inputs = source.mapped.origins[source.locate(rows)] if source and copied else None
        return commit(folder, [(_unify(folder, names, model), None)], recipe, pads, axes, inputs)


def _check_origins(
    items: Iterable[Any], like: Store | None, declared: Schema, pads: dict[str, float]
) -> Iterator[Any]:
    """Yield the items, and refuse those whose stores disagree on ids or on padding.

    The padding that they remember is added to `pads`, for the fields that are not `declared`.
    """
    seen, remembered = Seen(), Schema()
    check_tables(like[0] if like else {}, seen)
    for item in items:
        yield item  # the writer first checks that it is a dict
        check_tables(item, seen)
        if own := {n: f for n, f in item_schema(item).items() if n in item and n not in declared}:
            remembered = join_schemas([remembered, own])
            pads |= find_pad_values(remembered)


def _check_loss(folder: Path, old: dict[str, Any], names: list[str]) -> None:
    """Refuse new shards that lack most of the old store's ids, or without ids most of its items."""
    try:
        store, batches = open_store(folder), [Shard(folder / name).batch for name in names]
    except DataError:
        return  # a damaged store is made again
    staying = sum(map(len, batches))
    if "id" in store.fields and "id" in batches[0].schema.names:
        ids = {str(each) for batch in batches for each in batch["id"].to_pylist()}
        staying = sum(str(each) in ids for each in store["id"].tolist())
    try:
        check_loss(folder, staying, len(store))
    except DataError:
        sweep(folder, old)
        raise


def check_loss(folder: Path, staying: int, count: int) -> None:
    if 2 * staying < count:
        raise DataError(
            f"{folder} holds a store of {count:,} items, and this call would delete "
            f"{count - staying:,} of them. Choose another folder, or pass overwrite=True."
        )


def write_items(
    folder: Path,
    items: Iterable[Mapping[str, Any]],
    total: int | None,
    model: Schema,
    padded: Iterable[str] = (),
) -> list[str]:
    """Check items, write their shards and return the names. `model` gives types to keep."""
    names: list[str] = []
    columns: dict[str, list[Any]] = defaultdict(list)
    size = 0
    with progress("Writing", total) as bar:
        for index, item in enumerate(items):
            if index == 0:
                first, schema = item, _find_schema(item, model, padded)
            check_fields(item, index, first)
            for name, field in schema.items():
                try:
                    columns[name].append(value := shards.check_value(name, item[name], field))
                except (TypeError, ValueError) as error:
                    raise DataError(f"{name_item(item, index)}: {name!r} {error}") from None
                size += 200 + getattr(value, "nbytes", 0)  # in memory
            if size >= shards.SHARD_BYTES * (1 + len(names) // 1000):  # a process has 65,530 maps
                names.append(shards.write_shard(folder, columns, schema))
                columns, size = defaultdict(list), 0
            bar.update()
    if columns:
        names.append(shards.write_shard(folder, columns, schema))
    if not names:
        raise DataError(f"There are no items to write to {folder}. Was the iterator used up?")
    return names


def _find_schema(item: Any, model: Schema, padded: Iterable[str]) -> Schema:
    """Return the fields of a store whose first item this is."""
    check_fields(item, 0, item)
    if not item or not all(isinstance(name, str) and name[:1] != "#" for name in item):
        raise DataError(f"Item 0 has the fields {list(item)}. Use strings that begin with no '#'.")
    if unknown := [name for name in padded if name not in item]:
        raise DataError(f"pad_values names {unknown}, but the items have {list(item)}.")
    schema = {name: describe(plain(value)) for name, value in item.items()}
    for name in schema.keys() & model:
        if model[name].kind == "json" and not hasattr(item[name], "shape"):
            schema[name] = model[name]
        elif schema[name].kind in ("array", "number"):
            schema[name] = replace(schema[name], dtype=model[name].dtype)
    return schema


def check_recipe(folder: Path, old: Recipe, new: Recipe) -> None:
    if found := differences(old, new):
        raise DataError(
            f"{folder} holds a store of another recipe. The stored and the new values are "
            f"{'; '.join(found)}. Choose another folder, or pass overwrite=True."
        )


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[tuple[dict[str, Any], OSError | None]]:
    """Hold a store's folder against other writers, and explain the system's errors in it.

    Give its manifest, or {}, and the error if it cannot be locked. It can then only be read.
    """

    def read() -> dict[str, Any]:
        return shards.read_manifest(folder) if (folder / shards.MANIFEST).exists() else {}

    if folder.is_file():
        raise DataError(f"{folder} is a file. A store needs a new or empty folder.")
    names = [path.name for path in folder.iterdir()] if folder.is_dir() else []
    foreign = [name for name in names if name[0] != "." and not _OURS.fullmatch(name)]
    if not read() and foreign:
        raise DataError(
            f"{folder} is not a store, and holds other files, such as {min(foreign)}. "
            "Choose a new or empty folder."
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock, unlocked = file_lock(folder / LOCK), None
        try:
            lock.acquire(timeout=0)
        except Timeout:
            with progress("Waiting for another process that writes this store", None):
                lock.acquire()
        except OSError as error:
            cause = f"{LOCK} cannot be locked ({error.strerror})"
            unlocked = OSError(error.errno, cause, str(folder))
        try:
            yield read(), unlocked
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
    parts: Sequence[Part],
    recipe: Recipe,
    pad_values: Mapping[str, float],
    axes: Mapping[str, str | None],
    inputs: np.ndarray | None = None,
    **notes: Any,
) -> Store:
    """Write the index and the manifest that make these parts the store.

    `inputs` has a hash of what each item was made from, which the fingerprint then goes by.
    """
    files: list[str] = []
    index: dict[str, Any] = {"#digest": np.uint64(0)}
    schema: Schema = {}
    places = {}
    for names, picks in parts:
        part = [Shard(folder / name) for name in _unify(folder, names, {})]
        counts, rows = [len(s.batch) for s in part], slice(None) if picks is None else picks
        numbers = np.repeat(np.arange(len(part), dtype=np.uint32) + len(files), counts)[rows]
        place = numbers, np.concatenate([np.arange(n, dtype=np.uint32) for n in counts])[rows]
        index["#digest"] += np.concatenate([s.batch["#digest"].to_numpy() for s in part])[rows]
        for name in part[0].schema:
            spans = np.concatenate([shard.spans.pop(name) for shard in part])[rows]
            index[name], places[name] = pa.FixedSizeListArray.from_arrays(spans.ravel(), 2), place
        schema |= part[0].schema
        files += [shard.path.name for shard in part]
    if inputs is not None:
        index["#inputs"] = inputs
    index["#shard"], index["#row"] = main = places[frame_field(schema) or next(iter(schema))]
    for name, place in places.items():
        if place is not main:
            index[f"#shard:{name}"], index[f"#row:{name}"] = place
    files.insert(0, shards.write_columns(folder, pa.RecordBatch.from_pydict(index), schema))
    entries = [{"file": name, "bytes": (folder / name).stat().st_size} for name in files]
    manifest = {
        "format": shards.FORMAT,
        "version": shards.VERSION,
        "recipe": recipe,
        "pad_values": {name: plain(value) for name, value in pad_values.items()},
        "axes": axes,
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


def sweep(folder: Path, manifest: dict[str, Any] | None) -> None:
    """Delete the shards and drafts that the manifest does not list."""
    listed = {entry["file"] for entry in list_files(manifest)} if manifest else set()
    for path in folder.iterdir():
        if _OURS.fullmatch(path.name) and path.name not in listed:
            with contextlib.suppress(OSError):  # Windows keeps a mapped file until a later run
                path.unlink()


def _unify(folder: Path, names: Sequence[str], model: Schema) -> list[str]:
    """Rewrite any shard whose types are narrower than another's, or its integers than `model`'s."""
    found = [Shard(folder / name).schema for name in names]
    schema = dict(found[0])
    for key, field in schema.items():
        if len(shapes := {(each[key].kind, each[key].shape) for each in found}) > 1:
            fix = "Give it one, and change any cache_key"
            raise DataError(f"The steps of {key!r} have the shapes {sorted(shapes)}. {fix}.")
        if field.dtype:
            types = {each[key].dtype for each in found}
            if "int" in field.dtype and "int" in str(model.get(key, field).dtype):
                types.add(model.get(key, field).dtype)
            schema[key] = replace(field, dtype=np.result_type(*types).name)
    unified = list(names)
    for number in (n for n, each in enumerate(found) if each != schema):
        batch = Shard(folder / names[number]).batch
        columns = dict(zip(batch.schema.names, batch.columns))
        for key in (key for key in schema if schema[key] != found[number][key]):
            kind = pa.from_numpy_dtype(schema[key].dtype)
            for size in reversed(schema[key].shape):
                kind = pa.list_(kind, size)
            is_array = schema[key].kind == "array"
            columns[key] = columns[key].cast(pa.large_list(kind) if is_array else kind)
        unified[number] = shards.write_columns(folder, pa.RecordBatch.from_pydict(columns), schema)
    return unified
