"""Parquet files and Hugging Face's datasets, whose audio may lie inside them."""

import hashlib
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from ttskit.audio.sources import RATE_COLUMNS
from ttskit.corpus.formats.reading import Reading, columns_of, field_of
from ttskit.corpus.table import name_by_values
from ttskit.errors import DataError, require
from ttskit.files import cache_folder, draft_of


def _find_audio(path: Path, schema: pa.Schema, reading: Reading) -> list[str]:
    """Return the columns that hold audio: a file's bytes, or samples with their rate."""
    named = reading.match(schema.names).get("audio") or ["array", "samples", "speech", "waveform"]
    paths = any(f.name in named and "string" in str(f.type) for f in schema)
    found = []
    for name, kind in zip(schema.names, schema.types):
        fields = {field.name for field in kind} if pa.types.is_struct(kind) else set()
        samples = "list<" in str(kind).partition(":")[0] and name in named and not paths
        if samples and set(schema.names).isdisjoint(RATE_COLUMNS):
            raise DataError(f"{path}: {name!r} holds samples. Add a 'sampling_rate' column.")
        if samples or "binary" in str(kind) or {"array", "sampling_rate"} <= fields:
            found.append(name)
    return found


def _name_clips(paths: Any, columns: dict[str, Any]) -> list[str]:
    """Return each file's stem or, where there is none or it repeats, a hash of its row's values."""
    stems = [Path(str(path or "")).stem for path in paths.to_pylist()]
    flat = {n: v for n, v in columns.items() if n != "split" and not pa.types.is_nested(v.type)}
    counts, hashes = Counter(stems), name_by_values(pa.table(flat | {"#stem": stems}))
    return [stem if stem and counts[stem] == 1 else other for stem, other in zip(stems, hashes)]


def read(path: Path, reading: Reading) -> pa.Table:
    """Read a Parquet file's rows. Audio that lies inside it stays there."""
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            names = file.schema_arrow.names
            heavy = _find_audio(path, file.schema_arrow, reading)
            table = file.read([f"{name}.path" if name in heavy else name for name in names])
            inside = (reading.match(heavy).get("audio") or heavy)[:1]
            batches = file.iter_batches(1, columns=inside, use_threads=False)
            first = next(batches, None) if inside else None
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{path} is not a Parquet file ({error}). Copy it again.") from error
    columns = {name: table[name] for name in names if name not in heavy}
    rows = range(file.metadata.num_rows)
    if first:
        name, cell = inside[0], first[0][0].as_py()
        listed = field_of(columns_of(table).get(name, pa.nulls(len(rows))), "path")
        filled = {key for key in cell if cell[key]} if isinstance(cell, dict) else set()
        if filled & {"path", "bytes", "array"} == {"path"}:
            audio = listed  # the audio lies beside the file after all
        else:
            audio = pa.array([f"{path}#{name}:{row}" for row in rows])
            beside = reading.match(list(columns)).get("audio")  # such as CosyVoice's `wav`
            own = columns[beside[0]] if beside and listed.null_count == len(rows) else listed
            stems = _name_clips(own, columns)
            columns["_id_from"] = pa.array([f"{path.as_posix()}/{stem}" for stem in stems])
        for time in sorted(columns.keys() & {"start", "offset", "end"}):  # the clip is cut already
            columns[f"source_{time}"] = columns.pop(time)
        columns[name if inside == reading.match(names).get("audio") else "audio"] = audio
    return reading.table(path, [row + 1 for row in rows], columns)


def is_dataset(data: object) -> bool:
    return any(kind.__module__.startswith("datasets.") for kind in type(data).__mro__)


def is_split(path: Path) -> bool:
    """Tell whether Hugging Face or `save_dataset` has named a file after its split."""
    return path.match("*-*-of-*.parquet") or path.is_relative_to(cache_folder() / "datasets")


def unpack(path: Path) -> Path:
    """Return a folder of Parquet files for one that `save_to_disk` wrote, else the path itself."""
    if (path / "dataset_dict.json").is_file() or any(path.glob("data-*-of-*.arrow")):
        return save_dataset(require("datasets", f"Reading {path}").load_from_disk(str(path)))
    return path


def _spell_labels(dataset: Any, batch: pa.Table) -> pa.Table:
    """Replace the numbers of each `ClassLabel`, such as speakers or languages, by their names."""
    columns = columns_of(batch)
    for name, feature in dataset.features.items():
        if hasattr(feature, "int2str"):
            words = dict(enumerate(feature.names))
            columns[name] = pa.array(map(words.get, batch[name].to_pylist()), pa.string())
    return pa.table(columns)


def save_dataset(data: Any) -> Path:
    """Return a folder in the cache that holds a `Dataset` or a `DatasetDict` as Parquet.

    A corpus names its audio by file, so that it can be pickled and read by other processes.
    """
    import pyarrow.parquet as pq

    splits = data if isinstance(data, Mapping) else {"dataset": data}
    if not all(hasattr(split, "num_rows") for split in splits.values()):
        raise DataError("A streamed dataset cannot be read by row. Load it without streaming=True.")
    # The library's own key for what it caches. It has no public name.
    keys = repr([(str(name), split._fingerprint) for name, split in splits.items()])
    folder = cache_folder() / "datasets" / hashlib.sha256(keys.encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    for name, split in splits.items():
        if not (path := folder / f"{name}.parquet").exists():
            arrow = split.with_format("arrow")
            schema = _spell_labels(split, arrow[:0]).schema
            with draft_of(path) as draft, pq.ParquetWriter(draft, schema) as out:
                for batch in arrow.iter(100):
                    out.write_table(_spell_labels(split, batch))
    return folder
