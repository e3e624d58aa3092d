"""The rows that a folder held before this call of `prepare`, so that none is lost by accident."""

from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ttskit.audio.clips import Span
from ttskit.features.driver import Keys
from ttskit.store.rows import Job
from ttskit.store.shards import Shard
from ttskit.store.store import Store


class StoredRow(NamedTuple):
    span: Span
    keys: Keys
    said: tuple[str, str] | None = None  # its id and text


def read_rows(store: Store, folder: Path, manifest: dict[str, Any]) -> list[StoredRow]:
    """Return a store's rows, then the skipped rows whose values wait in its folder."""

    def column(name: str) -> list[Any]:
        values = store[name].tolist() if name in store.fields else [None] * len(store)
        return [value if value == value else None for value in values]  # NaN is no time

    index = Shard(folder / manifest["index"]["file"]).batch
    keys = [Shard(folder / entry["file"]).keys for entry in manifest["shards"]]
    spans = zip(column("audio"), column("start"), column("end"))
    texts = zip(column("id"), column("text"))
    rows = [StoredRow(span, {}, said) for span, said in zip(spans, texts)]
    for name in store.fields:
        suffix = f":{name}" if f"#row:{name}" in index.schema.names else ""
        shards, places = (index[key + suffix].to_numpy() for key in ("#shard", "#row"))
        for row, shard, place in zip(rows, shards, places) if keys[shards[0]] else ():
            row.keys[name] = keys[shard][place]
    for span, waiting in manifest.get("waiting", ()):
        rows.append(StoredRow(tuple(span), {name: bytes.fromhex(k) for name, k in waiting.items()}))
    return rows


def to_json(waiting: Mapping[Span, Keys], kept: Container[bytes]) -> list[Any]:
    """Return the manifest's list of skipped rows that have values in the folder."""
    rows = (
        (span, {n: k.hex() for n, k in keys.items() if k in kept}) for span, keys in waiting.items()
    )
    return [row for row in rows if row[1]]


def count_staying(rows: list[StoredRow], job: Job) -> int:
    """Count the rows that the job still has: by their place, their sound, or their id and text."""
    spans, sounds = set(job.spans), {keys["seconds"] for keys in job.keys.values()}
    said = {pair for pair in zip(job.corpus["id"], job.corpus["text"]) if pair[1]}
    return sum(r.span in spans or r.keys.get("seconds") in sounds or r.said in said for r in rows)
