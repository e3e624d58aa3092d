"""Reading a manifest of a million rows, against Lhotse, how its time grows, and writing it."""

import gc
import gzip
import json
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import ttskit as tk
from benchmarks.harness import Result, ljspeech, race

ROWS = 1_000_000


def write_manifests(folder, rows):
    """Write the same utterances as Lhotse's cuts and as a filelist. No audio is needed."""
    texts, samples = ljspeech()
    spoken = [(text, json.dumps(text), n, n / 22050) for text, n in zip(texts, samples.tolist())]
    folder.mkdir()
    with (
        gzip.open(folder / "cuts.jsonl.gz", "wt", compresslevel=1, encoding="utf-8") as cuts,
        open(folder / "filelist.txt", "w", encoding="utf-8") as filelist,
    ):
        for row in range(rows):
            text, quoted, n, seconds = spoken[row % len(spoken)]
            id, speaker = f"u{row:07}", f"s{row % 500}"
            path = f"{folder.as_posix()}/wavs/{id}.wav"
            span = f'"id": "{id}", "start": 0, "duration": {seconds}, "channel": 0'
            cuts.write(
                f'{{{span}, "supervisions": [{{{span}, "recording_id": "{id}", "text": {quoted}, '
                f'"speaker": "{speaker}"}}], "recording": {{"id": "{id}", "sources": [{{"type": '
                f'"file", "channels": [0], "source": "{path}"}}], "sampling_rate": 22050, '
                f'"num_samples": {n}, "duration": {seconds}}}, "type": "MonoCut"}}\n'
            )
            filelist.write(f"wavs/{id}.wav|{speaker}|{text}\n")
    return folder / "cuts.jsonl.gz", folder / "filelist.txt"


def read_with_lhotse(path):
    """Lhotse at its fastest: lazily, keeping only the fields that a corpus holds."""
    from lhotse import load_manifest_lazy

    ids, paths, texts, speakers, seconds = [], [], [], [], []
    for cut in load_manifest_lazy(path):
        for spoken in cut.supervisions:
            ids.append(spoken.id)
            paths.append(cut.recording.sources[0].source)
            texts.append(spoken.text)
            speakers.append(spoken.speaker)
            seconds.append(spoken.duration)
    return {"id": ids, "audio": paths, "text": texts, "speaker": speakers, "seconds": seconds}


def run():
    with tempfile.TemporaryDirectory() as name:
        cuts, filelist = write_manifests(Path(name, "large"), ROWS)
        few_cuts, _ = write_manifests(Path(name, "small"), ROWS // 10)
        read = {}

        def side(key, reader, path):
            return lambda: read.update({key: reader(path)})

        paths = {"tenth": few_cuts, "cuts": cuts, "filelist": filelist}
        seconds = race({key: side(key, tk.read_corpus, p) for key, p in paths.items()}, rounds=2)
        table = cuts.with_name("metadata.csv")
        sides = {
            "write": lambda: read["cuts"].write(table),
            "csv": side("csv", tk.read_corpus, table),
        }
        seconds |= race(sides, rounds=2)
        note = "Lhotse is not installed"
        if find_spec("lhotse"):
            read_with_lhotse(few_cuts)  # its import is not timed
            gc.collect()
            seconds |= race({"lhotse": side("lhotse", read_with_lhotse, cuts)}, rounds=1)
            parser = "orjson" if find_spec("orjson") else "json"
            note = f"against load_manifest_lazy with {parser}, one pass"
            for column, values in read["lhotse"].items():
                if column != "seconds":
                    expected = [value.strip() for value in values]
                    assert read["cuts"][column].tolist() == expected, column
                    assert read["filelist"][column].tolist() == expected, column
            assert np.allclose(read["cuts"]["seconds"], read["lhotse"]["seconds"])
    peer = seconds.get("lhotse")
    ours = seconds["cuts"] if peer else None
    yield Result("read a million Lhotse cuts (gzip)", ours, peer, at_least=5, note=note)
    ours = seconds["filelist"] if peer else None
    yield Result("read the same rows as a filelist", ours, peer, at_least=5, note=note)
    yield Result(
        "read ten times the cuts",
        seconds["cuts"],
        seconds["tenth"],
        judged="cost",
        at_most=12,
        note="linear is 10",
    )
    yield Result(
        "write a million rows as CSV",
        seconds["write"],
        seconds["csv"],
        judged="cost",
        at_most=2,
        note="against reading that file; writing includes reading it back",
    )
