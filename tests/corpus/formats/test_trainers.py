"""Exports for other people's trainers, each parsed as that trainer's source parses it."""

import ast
import csv
import gzip
import json
import logging
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile

import ttskit as tk
from tests.toys import write_tone
from ttskit.corpus import exporting
from ttskit.corpus.formats import trainers, writers

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TEXTS = ['"Stop, she said; café.', 'He said "wait" twice.', '"All of it is quoted."', "NA", "Five."]
RATES = {"piper": 22050, "f5": 24000, "xtts": 22050, "styletts2": 24000, "gpt_sovits": 32000}


@pytest.fixture
def corpus(make):
    paths = [make(f"in/{id}.wav") for id in "abcde"]
    speakers = ["bo", "ann", "bo", "cy", "ann"]
    return tk.Corpus({"audio": paths, "text": TEXTS, "speaker": speakers, "language": "en-US"})


def by_csv(path):
    with open(path, encoding="utf-8") as file:
        return list(csv.reader(file, delimiter="|"))


def by_split(path):
    return [line.strip().split("|") for line in path.read_text("utf-8").strip("\n").split("\n")]


def parse(format, folder):
    """Return each clip's path, text and speaker, as the trainer finds them."""
    if format == "piper":
        rows = by_csv(folder / "metadata.csv")
        return [(folder / row[0], row[-1], row[1] if len(row) > 2 else "") for row in rows]
    if format == "f5":
        header, *rows = by_csv(folder / "metadata.csv")
        assert header == ["audio_file", "text"]
        return [(Path(path), text, "") for path, text in rows]
    if format == "xtts":
        lists = [by_csv(folder / f"metadata_{split}.csv") for split in ("train", "eval")]
        assert all(rows[0] == ["audio_file", "text", "speaker_name"] and rows[1] for rows in lists)
        return [(folder / file, text, who) for rows in lists for file, text, who in rows[1:]]
    if format == "styletts2":
        rows = by_split(folder / "train_list.txt") + by_split(folder / "val_list.txt")
        return [(folder / file, ipa, int(who)) for file, ipa, who in rows]
    rows = by_split(folder / "train.list")
    assert {row[2] for row in rows} == {"en"}
    return [(Path(path), text, who) for path, who, _, text in rows]


def column(corpus, name):
    return dict(zip(corpus["id"], corpus[name]))


@pytest.mark.parametrize("format", RATES)
def test_the_trainer_and_read_corpus_find_every_clip(corpus, tmp_path, format):
    if format == "styletts2":
        pytest.importorskip("phonemizer")
    new = corpus.export(tmp_path / "out", format=format)
    paths, texts, speakers = zip(*sorted(parse(format, tmp_path / "out")))
    assert list(map(str, paths)) == new["audio"].tolist()
    assert {soundfile.info(path).frames for path in paths} == {RATES[format]}
    if format == "styletts2":
        assert (texts[4], speakers) == ("fˈaɪv.", (1, 0, 1, 2, 0)) and texts[1].count(" ") == 3
    else:
        assert list(texts) == TEXTS
        assert format == "f5" or list(speakers) == corpus["speaker"].tolist()
    copy = tk.read_corpus(tmp_path / "out")
    assert column(copy, "audio") == column(new, "audio")
    assert column(copy, "text") == dict(zip("abcde", texts))
    assert format == "f5" or column(copy, "speaker") == column(corpus, "speaker")


@pytest.fixture
def ljspeech(data, tmp_path, monkeypatch):
    """All of LJSpeech's texts, with an export that writes no audio."""
    lines = gzip.decompress((data / "ljspeech_full/metadata.csv.gz").read_bytes()).decode()
    ids, raw, texts = zip(*(line.split("|") for line in lines.splitlines()))

    def write_wavs(self, corpus, paths):
        return np.full(len(paths), 5.0), np.zeros(len(paths), bool), 22_050

    monkeypatch.setattr(exporting.Export, "_write_wavs", write_wavs)
    return tk.Corpus({"id": ids, "text": texts, "raw_text": raw, "language": "en"})


@pytest.mark.parametrize("format", ["piper", "f5", "xtts", "gpt_sovits"])
@pytest.mark.slow
def test_all_of_ljspeechs_texts_come_back_unchanged(ljspeech, tmp_path, format):
    ljspeech.export(tmp_path / "out", format=format)
    expected = column(ljspeech, "text")
    assert {path.stem: text for path, text, _ in parse(format, tmp_path / "out")} == expected
    assert column(tk.read_corpus(tmp_path / "out"), "text") == expected


def their_function(file, name):
    """Return one function of an installed trainer, whose package needs far more to import."""
    for path in (Path(folder, file) for folder in sys.path):
        if path.is_file():
            tree = ast.parse(path.read_text("utf-8"))
            tree.body = [node for node in tree.body if getattr(node, "name", "") == name]
            scope = {"csv": csv, "os": os, "Path": Path, "logger": logging.getLogger()}
            exec(compile(tree, path, "exec"), scope)
            return scope[name]
    return pytest.skip("needs the trainers: pip install --no-deps f5-tts coqui-tts")


@pytest.mark.slow
def test_f5s_own_reader(ljspeech, tmp_path):
    read = their_function("f5_tts/train/datasets/prepare_csv_wavs.py", "read_audio_text_pairs")
    new = ljspeech.export(tmp_path / "out", format="f5")
    assert read(tmp_path / "out/metadata.csv") == list(zip(new["audio"], ljspeech["text"]))


@pytest.mark.slow
def test_xttss_own_reader(ljspeech, tmp_path):
    read = their_function("TTS/tts/datasets/formatters.py", "coqui")
    ljspeech = ljspeech[['"' in text for text in ljspeech["text"]]]
    new = ljspeech.export(tmp_path / "out", format="xtts")
    (tmp_path / "out/wavs").mkdir(exist_ok=True)
    for path in new["audio"]:
        Path(path).touch()
    for split, name in ("train", "metadata_train.csv"), ("val", "metadata_eval.csv"):
        texts = [item["text"] for item in read(str(tmp_path / "out"), name)]
        assert texts == ljspeech["text"][new["split"] == split].tolist()


@pytest.mark.slow
def test_ljspeech_warns_of_just_the_lines_that_piper_would_misread(ljspeech, tmp_path):
    with pytest.warns(UserWarning, match="quotation mark: 87, .*format='piper'"):
        ljspeech.with_columns(language="").export(tmp_path / "out", format="ljspeech")


def test_piper_has_two_columns_for_one_speaker(corpus, tmp_path):
    corpus[:1].export(tmp_path / "out", format="piper", sample_rate=16000)
    assert by_csv(tmp_path / "out/metadata.csv") == [["wavs/a.wav", TEXTS[0]]]
    assert soundfile.info(tmp_path / "out/wavs/a.wav").samplerate == 16000


def test_clips_beyond_a_trainers_limits_are_named_and_kept(corpus, tmp_path):
    long = write_tone(tmp_path / "long.wav", seconds=12)
    odd = corpus.with_columns(
        audio=[long, *corpus["audio"][1:]],
        end=[None, 0.4, None, None, None],
        text=["A.", "B.", "c" * 201, "", "e" * 200],
    )
    with pytest.warns(UserWarning) as caught:
        odd.export(tmp_path / "out", format="xtts")
    expected = ("under 0.5 s", "b"), ("over 11.6 s", "a"), ("200 characters", "c"), ("no text", "d")
    assert len(caught) == 4 and len(parse("xtts", tmp_path / "out")) == 5
    for warning, (limit, id) in zip(caught, expected):
        assert limit in str(warning.message) and f"1 ({id!r})" in str(warning.message)


def test_gpt_sovits_names_clips_over_38_seconds(corpus, tmp_path):
    long = corpus[:2].with_columns(audio=write_tone(tmp_path / "x.wav", seconds=39), end=[38, 39])
    with pytest.warns(UserWarning, match=r"over 38 s: 1 \('b'\)"):
        long.export(tmp_path / "out", format="gpt_sovits", sample_rate=8000)


@pytest.mark.slow
def test_styletts2_gets_only_what_it_can_use(corpus, tmp_path):
    pytest.importorskip("phonemizer")
    assert len(trainers._STYLETTS2) == 176  # its 178, less the padding and a repeated apostrophe
    texts = ["It is $5.", "It is five dollars.", "Five " * 90, "Six.", "Ten."]  # 450 letters
    with pytest.warns(UserWarning) as caught:
        odd = corpus.with_columns(text=texts, end=[None, None, None, 0.5, None])
        odd.export(tmp_path / "out", format="styletts2")
    first, second = (str(warning.message) for warning in caught)
    assert "under 0.6 s: 1 ('d')" in first and "over 510 characters: 1 ('c')" in second
    ipa = [row[1] for row in sorted(parse("styletts2", tmp_path / "out"))]
    assert ipa[0] == ipa[1]
    for text, language, named in (
        ("Bon.", "fr", "U.0303"),
        ("妈", "zh", "'5'"),
        ("A (b)", "en", "'.'"),
    ):
        with pytest.raises(tk.DataError, match=f"id 'a'.*no symbol for .*{named}"):
            bad = corpus.with_columns(text=text, language=language)
            bad.export(tmp_path / "bad", format="styletts2")


@pytest.mark.slow
@pytest.mark.parametrize("splits", [None, ["train", "dev", "test", "train", "train"]])
def test_audiofolder_finds_each_row_in_its_split(corpus, tmp_path, monkeypatch, splits):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    ids = ["test_001", "train-2", "3dev", "a val b", "contest"]
    corpus = corpus.with_columns(id=ids, text=list("ABCDE"), split=splits)
    corpus.export(tmp_path / "out")
    # It would import torchcodec just to store a path.
    monkeypatch.setattr(datasets.Audio, "encode_example", lambda _, path: {"path": path})
    options = {"data_dir": str(tmp_path / "out"), "cache_dir": str(tmp_path / "cache")}
    loaded = datasets.load_dataset("audiofolder", **options)
    loaded = loaded.cast_column("audio", datasets.Audio(decode=False))
    expected = {"train": "ADE", "validation": "B", "test": "C"} if splits else {"train": "ABCDE"}
    assert {name: "".join(split["text"]) for name, split in loaded.items()} == expected
    assert all(Path(row["audio"]["path"]).is_file() for split in loaded.values() for row in split)
    assert tk.read_corpus(tmp_path / "out")["id"].tolist() == ids


@pytest.mark.parametrize(
    "format, columns, message",
    [
        ("gpt_sovits", {"text": "a|b"}, r"id 'a'.*cannot hold '\|'"),
        ("piper", {"text": "a\nb"}, "id 'a'.*cannot hold"),
        ("gpt_sovits", {"language": "de"}, "reads only zh, ja, en, ko, yue, not 'de'"),
        ("gpt_sovits", {"language": ""}, r"with_columns\(language="),
        ("styletts2", {"language": ""}, r"with_columns\(language="),
    ],
)
def test_what_a_list_cannot_hold_is_refused_first(corpus, tmp_path, format, columns, message):
    with pytest.raises(tk.DataError, match=message):
        absent = corpus.with_columns(audio=[f"{id}.wav" for id in "vwxyz"], **columns)
        absent.export(tmp_path / "out", format=format)
    assert not (tmp_path / "out").exists()


def test_an_exports_options_can_be_checked_before_there_is_a_corpus(tmp_path):
    assert exporting.check_export(tmp_path, "xtts") == pytest.approx(11.61, abs=0.001)
    assert exporting.check_export(tmp_path, "csv", val=0.1) == np.inf
    exporting.check_export(tmp_path, "gpt_sovits", language="Cantonese")
    with pytest.raises(tk.DataError, match="StyleTTS2 needs a language"):
        exporting.check_export(tmp_path, "styletts2")
    (tmp_path / "notes.txt").touch()
    with pytest.raises(tk.DataError, match="not empty"):
        exporting.check_export(tmp_path, "csv")


def test_options_that_do_not_fit(corpus, tmp_path):
    with pytest.raises(ValueError, match="val=5 must be a share"):
        corpus.export(tmp_path / "out", val=5)
    with pytest.raises(tk.DataError, match="One clip.* cannot be split"):
        corpus[:1].export(tmp_path / "out", format="xtts")
    with pytest.raises(ValueError, match="Use corpus.export"):
        corpus.write(tmp_path, format="piper")


@pytest.mark.parametrize("format", ["xtts", "filelist", "csv", "lhotse", "parquet"])
def test_val_holds_out_the_rows_that_split_does(corpus, tmp_path, format):
    corpus = corpus.with_columns(language="")
    new = corpus.export(tmp_path / "out", format=format, val=0.5)
    held = set(corpus.split(0.5)[1]["id"])
    assert 0 < len(held) < 5 and new["id"].tolist() == list("abcde")
    for result in new, tk.read_corpus(tmp_path / "out"):
        assert set(result["id"][result["split"] != "train"]) == held
        assert column(result, "speaker") == column(corpus, "speaker")
        assert column(result, "audio") == column(new, "audio")


@pytest.mark.parametrize("format", ["nemo", "lhotse", "filelist", "f5", "gpt_sovits"])
def test_a_copy_of_an_export_with_absolute_paths_reads_its_own_audio(corpus, tmp_path, format):
    corpus = corpus.with_columns(language="") if format == "filelist" else corpus
    corpus.export(tmp_path / "out", format=format, val=0.5)
    copy = tk.read_corpus(shutil.copytree(tmp_path / "out", tmp_path / "copy"))
    assert column(copy, "audio") == {id: str(tmp_path / f"copy/wavs/{id}.wav") for id in "abcde"}


def test_a_failure_between_two_lists_leaves_neither(corpus, tmp_path, monkeypatch):
    def write(path, data):
        path.write_bytes(data)
        if "eval" in path.name:
            raise KeyboardInterrupt

    monkeypatch.setattr(exporting, "write_atomic", write)
    with pytest.raises(KeyboardInterrupt):
        corpus.export(tmp_path / "out", format="xtts")
    assert not (tmp_path / "out").exists()


def test_vits_gets_two_columns_or_numbers_that_agree_between_lists(corpus, tmp_path):
    corpus = corpus.with_columns(language="")
    with pytest.warns(UserWarning, match=r"leaves out columns: \['speaker'\]"):
        assert by_split(corpus[:1].write(tmp_path / "one.txt")) == [[corpus[0]["audio"], TEXTS[0]]]
    train, val = corpus[:3].write(tmp_path / "train.txt"), corpus[3:4].write(tmp_path / "val.txt")
    assert [int(row[1]) for row in by_split(train) + by_split(val)] == [1, 0, 1, 2]
    assert tk.read_corpus(train)["speaker"].tolist() == ["bo", "ann", "bo"]
    corpus[:3].with_columns(speaker=["0", "1", "1"]).write(train, format="csv")
    assert tk.read_corpus(train)["speaker"].tolist() == ["0", "1", "1"]


def test_nemo_gets_integer_speakers_and_whole_files(corpus, tmp_path):
    segments = corpus.with_columns(start=0.5)
    with pytest.warns(UserWarning, match="ignores `offset`.*corpus.export"):
        segments.write(tmp_path / "segments.json")
    segments.export(tmp_path / "out", format="nemo", val=0.5)
    paths = [tmp_path / "out" / f"{split}_manifest.json" for split in ("train", "val")]
    rows = [json.loads(line) for path in paths for line in path.read_text("utf-8").splitlines()]
    assert {row["id"]: row["speaker"] for row in rows} == dict(zip("abcde", [1, 0, 1, 2, 0]))
    assert all(row["duration"] == 0.5 and "offset" not in row for row in rows)
    copy = tk.read_corpus(paths[0]) + tk.read_corpus(paths[1])
    assert column(copy, "speaker") == column(corpus, "speaker")


@pytest.mark.slow
def test_datasets_loads_a_parquet_export_with_its_audio(corpus, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(writers, "_SHARD_BYTES", 20_000)
    rich = corpus.with_columns(take=range(5), note=["only here", None, None, None, None])
    new = rich.export(tmp_path / "out", format="parquet", val=0.01)
    assert sorted(os.listdir(tmp_path / "out")) == ["README.md", "data"]
    assert len(os.listdir(tmp_path / "out/data")) == 4
    splits = datasets.load_dataset(str(tmp_path / "out"), cache_dir=str(tmp_path / "cache"))
    assert {name: len(split) for name, split in splits.items()} == {"train": 4, "validation": 1}
    assert splits["train"].features["audio"] == datasets.Audio(sampling_rate=8000)
    undecoded = splits.cast_column("audio", datasets.Audio(decode=False))  # needs no torchcodec
    for row in (*undecoded["train"], *undecoded["validation"]):
        i = row["take"]
        assert row["text"] == TEXTS[i]
        assert row["audio"]["bytes"] == Path(corpus[i]["audio"]).read_bytes()
        np.testing.assert_array_equal(new.load_audio(i)[0], corpus.load_audio(i)[0])


@pytest.mark.parametrize("names", [["angry", "neutral"], ["de", "en"]])
def test_speakers_named_like_labels_come_back(corpus, tmp_path, names):
    corpus[:2].with_columns(speaker=names).export(tmp_path / "out", format="piper")
    assert tk.read_corpus(tmp_path / "out")["speaker"].tolist() == names


def test_a_corpus_with_no_texts_is_refused_for_a_trainer(corpus, tmp_path):
    with pytest.raises(tk.DataError, match="No row has a text.*format='csv'"):
        corpus.with_columns(text="").export(tmp_path / "out", format="piper")
    corpus.with_columns(text="").export(tmp_path / "out", format="csv")
    assert tk.read_corpus(tmp_path / "out")["speaker"].tolist() == corpus["speaker"].tolist()


def test_a_missing_number_is_left_out_of_json(corpus, tmp_path):
    path = corpus.with_columns(mismatch=float("nan")).write(tmp_path, format="lhotse")
    assert b"NaN" not in gzip.decompress(path.read_bytes())
