"""`text=False`: every layout is read with or without its transcripts."""

import json
import shutil
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ttskit as tk
from tests.toys import write_tone


@pytest.fixture
def folder(tmp_path):
    for name, hertz in ("ann/a.wav", 300), ("ann/b, c.wav", 400), ("bo/d.wav", 500):
        write_tone(tmp_path / "clips" / name, hertz=hertz)
    return tmp_path / "clips"


def read(path, *names):
    corpus = tk.read_corpus(path, text=False)
    assert corpus["seconds"].min() > 0  # the audio is found
    return [corpus[name].tolist() for name in ("id", *names)]


def test_a_folder_of_audio_and_the_transcripts_that_it_has(folder):
    with pytest.raises(tk.DataError, match="pass text=False"):
        tk.read_corpus(folder)
    (folder / "notes.txt").write_text("Recorded in May, at home", encoding="utf-8")
    ids = ["a", "b, c", "d"]
    assert read(folder, "speaker", "text") == [ids, ["ann", "ann", "bo"], ["", "", ""]]
    (folder / "bo/d.json").write_text('{"sentence": "Hi."}', encoding="utf-8")
    assert read(folder, "text") == [ids, ["", "", "Hi."]]


def test_a_file_a_glob_and_a_list(folder):
    assert read(folder / "bo/d.wav") == [["d"]]
    (folder / "all.txt").write_text("ann/b, c.wav", encoding="utf-8")
    assert read(folder / "all.txt") == [["b, c"]]
    assert read(folder / "*/?.wav", "speaker") == [["a", "d"], ["ann", "bo"]]
    assert read([folder / "bo/d.wav", folder / "ann/a.wav"]) == [["d", "a"]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("all.txt", "ann/a.wav\r\n\r\nbo/d.wav \r\n"),
        ("metadata.csv", "path\nann/a.wav\nbo/d.wav\n"),
        ("metadata.csv", 'path\n"ann/a.wav"\n"bo/d.wav"\n'),
        ("metadata.csv", "path,\nann/a.wav,\nbo/d.wav,\n"),
        ("metadata.csv", "file_name,label\nann/a.wav,rain\nbo/d.wav,wind\n"),
        ("train.txt", "ann/a.wav|Only this one is transcribed.\nbo/d.wav\n"),
        ("manifest.json", '{"audio_filepath": "ann/a.wav"}\n{"audio_filepath": "bo/d.wav"}\n'),
        ("wav.scp", "a ann/a.wav\nd bo/d.wav\n"),
    ],
)
def test_a_manifest_decides_which_files_count(folder, name, content):
    (folder / name).write_bytes(content.encode())
    assert read(folder / name if name == "all.txt" else folder) == [["a", "d"]]


def test_tars_and_parquet(folder, tmp_path):
    with tarfile.open(tmp_path / "s.tar", "w") as tar:
        tar.add(folder / "bo/d.wav", "d.wav")
    cell = {"bytes": (folder / "bo/d.wav").read_bytes(), "path": "d.wav"}
    pq.write_table(pa.table({"audio": [cell]}), tmp_path / "s.parquet")
    for name in "s.tar", "s.parquet":
        assert read(tmp_path / name, "text") == [["d"], [""]]
        with pytest.raises(tk.DataError, match="pass text=False"):
            tk.read_corpus(tmp_path / name)


def test_lhotse_without_supervisions(folder):
    source = {"type": "file", "channels": [0], "source": "bo/d.wav"}
    recording = {"id": "r", "sources": [source], "sampling_rate": 22050, "duration": 0.5}
    cut = {"id": "c", "start": 0.1, "duration": 0.2, "channel": 0, "supervisions": []}
    (folder / "recordings.jsonl").write_text(json.dumps(recording), encoding="utf-8")
    (folder / "cuts.jsonl").write_text(json.dumps(cut | {"recording": recording}), encoding="utf-8")
    assert read(folder / "recordings.jsonl", "seconds") == [["r"], [0.5]]
    assert read(folder / "cuts.jsonl", "start", "end") == [["c"], [0.1], [0.3]]


def test_vctk_keeps_the_speaker_who_has_no_texts(data, tmp_path):
    shutil.copytree(
        data / "vctk/VCTK-Corpus", root := tmp_path / "v", copy_function=shutil.copyfile
    )
    whole = tk.read_corpus(root)
    (first := min((root / "txt").iterdir())).chmod(0o700)
    next(first.iterdir()).unlink()
    ids, speakers, texts = read(root, "speaker", "text")
    assert (ids, speakers) == (whole["id"].tolist(), whole["speaker"].tolist())
    assert texts == ["", *whole["text"][1:]]
