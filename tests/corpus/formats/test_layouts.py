"""Detection, and the layouts that are not tables of cells."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ttskit as tk
from ttskit import files
from ttskit.corpus import audio
from ttskit.corpus.table import origin


def column_lists(corpus, *names):
    return [corpus[name].tolist() for name in names]


def json_lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def test_what_cannot_be_detected_says_what_to_pass(make, tmp_path):
    with pytest.raises(tk.DataError, match="absent does not exist"):
        tk.read_corpus(tmp_path / "absent")
    with pytest.raises(tk.DataError, match="holds no manifest"):
        tk.read_corpus(tmp_path)
    make("README.txt", "About.")
    path = make("train.txt", "a|One.")
    assert len(tk.read_corpus(tmp_path)) == 1
    make("val.txt", "b|Two.")
    with pytest.raises(tk.DataError, match=r"2 manifests \(train.txt, val.txt\)"):
        tk.read_corpus(tmp_path)
    with pytest.raises(tk.DataError, match="root=.*not a folder"):
        tk.read_corpus(path, root=tmp_path / "absent")
    with pytest.raises(ValueError, match="format='lj' is unknown.*'ljspeech'"):
        tk.read_corpus(path, format="lj")


def test_text_beside_audio(make, tmp_path):
    for name in "ann/a.wav", "bob/a.flac", "bob/b.wav":
        make(name)
    make("ann/a.txt", "\ufeffOne\r\nmore.\r\n")
    make("bob/a.lab", "Two.")
    make("bob/._a.wav", "left by macOS")
    with pytest.raises(tk.DataError, match=r"b.wav \(id 'bob/b'\): no transcript"):
        tk.read_corpus(tmp_path)
    make("bob/b.txt", b"caf\xe9")
    with pytest.warns(UserWarning, match="b.txt.*not UTF-8"):
        corpus = tk.read_corpus(tmp_path, errors="skip")
    expected = [["ann/a", "bob/a"], ["One more.", "Two."], ["ann", "bob"]]
    assert column_lists(corpus, "id", "text", "speaker") == expected
    assert origin(corpus, 1) == (str(tmp_path / "bob" / "a.lab"), None)


def test_vctk_092_takes_the_first_microphone(make, tmp_path):
    first = make("wav48_silence_trimmed/p225/p225_001_mic1.flac")
    make("wav48_silence_trimmed/p225/p225_001_mic2.flac")
    make("wav48_silence_trimmed/p315/p315_001_mic1.flac")
    make("txt/p225/p225_001.txt", "One.\n")
    make("txt/p225/p225_002.txt", "Two.\n")
    with pytest.warns(UserWarning, match="left out: 2"):
        corpus = tk.read_corpus(tmp_path, errors="skip")
    assert column_lists(corpus, "id", "audio", "speaker") == [["p225_001"], [str(first)], ["p225"]]
    assert {row.id for row in corpus.skipped} == {"p225_002", "p315_001"}


def test_librispeech_subsets_are_splits(make, tmp_path):
    make("dev-clean/1/2/1-2.trans.txt", "1-2-0 ONE MORE\n")
    make("train-other-500/3/4/3-4.trans.txt", "3-4-0 TWO\n")
    expected = [["ONE MORE", "TWO"], ["1", "3"], ["dev-clean", "train-other-500"]]
    assert column_lists(tk.read_corpus(tmp_path), "text", "speaker", "split") == expected


def test_a_kaldi_command_is_not_run(make, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make("wav.scp", "a touch marker |\n")
    make("text", "a One.\n")
    with pytest.raises(tk.DataError, match="wav.scp, line 1.*commands are not run"):
        tk.read_corpus(tmp_path)
    assert not (tmp_path / "marker").exists()


def test_kaldi_segments_and_their_faults(make, tmp_path):
    make("my talk.wav")
    make("wav.scp", "r my talk.wav\nk raw.ark:17\n")
    make("segments", "a r 0.25 0.5\nb\tr 0.5 -1\nc x 0 1\nd r 0\ne r 0 1\nf k 0 1\n")
    make("text", "a One  more.\nb\nc x\nd x\nf x\ng x\na again\n")
    make("utt2spk", "a ann\n")
    with pytest.warns(UserWarning, match="left out: 6"):
        corpus = tk.read_corpus(tmp_path, errors="skip")
    expected = [["One  more.", ""], ["ann", ""], [0.25, 0.5]]
    assert column_lists(corpus, "text", "speaker", "seconds") == expected
    places = [(row.id, row.line) for row in corpus.skipped]
    assert places == [("c", 3), ("d", 4), ("e", 5), ("g", 6), ("a", 7), ("f", 2)]


def test_nemo_offsets_and_normalized_text(make):
    make("talk.wav")
    row = {"audio_filepath": "talk.wav", "duration": 0.25, "text": "1", "normalized_text": "one"}
    corpus = tk.read_corpus(make("m.json", json_lines(row | {"offset": 0}, row | {"offset": 0.5})))
    expected = [["talk-0.000", "talk-0.500"], ["one", "one"], [0.25, 0.75]]
    assert column_lists(corpus, "id", "text", "end") == expected


@pytest.mark.parametrize("block", [40, 2**22])
@pytest.mark.parametrize(
    "ids", [["2020-01-01", "2020-01-02"], [7, "007"], [7, 8], [2**70, 2**70 + 1], ["NA", "null"]]
)
def test_json_ids_stay_as_written(make, monkeypatch, ids, block):
    monkeypatch.setattr(files, "_BLOCK", block)
    records = [{"ID": id, "Text": "x", "voice": [0.5, 1]} for id in ids]
    lines = tk.read_corpus(make("a.jsonl", "\n" + "\n".join(map(json_lines, records))))
    array = tk.read_corpus(make("a.json", json.dumps(records, indent=1)))
    assert lines["id"].tolist() == list(map(str, ids)) and list(lines) == list(array)
    assert (origin(lines, 1)[1], lines[1]["voice"]) == (4, [0.5, 1])


def test_a_broken_json_line_is_named_or_skipped(make):
    path = make("metadata.jsonl", '{"file_name": "a.wav", "text": "One."}\n{"file_name": "b\n')
    with pytest.raises(tk.DataError, match="line 2: not valid JSON"):
        tk.read_corpus(path)
    with pytest.warns(UserWarning, match="line 2"):
        assert tk.read_corpus(path, errors="skip")["id"].tolist() == ["a"]


def test_lhotse_channels_and_what_cannot_be_read(make):
    left, right, both = (str(make(f"{name}.wav")) for name in ("left", "right", "both"))

    def cut(id, channel, *sources, **more):
        sources = [{"type": kind, "channels": c, "source": path} for kind, c, path in sources]
        spoken = {"id": id, "start": 0.25, "duration": 0.25, "channel": channel, "text": "x"}
        recording = {"sources": sources, "duration": 1} | more
        return {"id": id, "start": 0.5, "supervisions": [spoken], "recording": recording}

    cuts = json_lines(
        cut("a", 1, ("file", [0], left), ("file", [1], right)),
        cut("b", [0, 1], ("file", [0, 1], both)),
        cut("one of two channels", 1, ("file", [0, 1], both)),
        cut("remote", 0, ("url", [0], "s3://bucket/a.wav")),
        cut("faster", 0, ("file", [0], left), transforms=[{"name": "Speed"}]),
        {"id": "mixed", "tracks": []},
    )
    with pytest.warns(UserWarning, match="left out: 4"):
        corpus = tk.read_corpus(make("cuts.jsonl", cuts), errors="skip")
    assert column_lists(corpus, "audio", "start", "end") == [[right, both], [0.75] * 2, [1, 1]]
    assert [row.line for row in corpus.skipped] == [3, 4, 5, 6]


def test_parquet_audio_is_read_in_place_and_in_order(make, tmp_path):
    rates = [8000, 9000, 10000, 11000, 12000]
    clips = [{"bytes": make("x.wav", rate=r).read_bytes(), "path": f"c{r}.wav"} for r in rates]
    table = pa.table({"audio": clips, "sentence": list("vwxyz"), "speaker_id": [1, 1, 2, 2, 3]})
    table = table.append_column("start", [[60.0] * 5])  # in the recording they were cut from
    (tmp_path / "hub").mkdir()
    first = tmp_path / "hub" / "train-00000-of-00002.parquet"
    pq.write_table(table[:3], first, row_group_size=2)
    pq.write_table(table[3:], tmp_path / "hub" / "train-00001-of-00002.parquet")
    corpus = tk.read_corpus(tmp_path / "hub")
    expected = [[f"c{rate}" for rate in rates], list("vwxyz"), list("11223"), ["train"] * 5]
    assert column_lists(corpus, "id", "text", "speaker", "split") == expected
    assert [corpus.load_audio(i)[1] for i in range(5)] == rates
    assert audio.source_file(corpus[2]["audio"]) == str(first)
    with pytest.raises(tk.DataError, match="not a file.*export"):
        corpus.write(tmp_path / "list.csv")
    np.testing.assert_array_equal(
        corpus[:1].export(tmp_path / "out").load_audio(0)[0], corpus.load_audio(0)[0]
    )


def test_parquet_variants(make, tmp_path):
    clip, path = make("a.wav"), tmp_path / "part.parquet"
    cell = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    for name, values, id in [
        ("audio", pa.array([{"bytes": None, "path": "a.wav"}], cell), "a"),
        ("speech", pa.array([{"bytes": clip.read_bytes(), "path": None}], cell), "part-0"),
        ("wav", [clip.read_bytes()], "part-0"),
        ("path", ["a.wav"], "a"),
    ]:
        pq.write_table(pa.table({name: values, "text": ["One."]}), path)
        assert column_lists(tk.read_corpus(path), "id", "seconds") == [[id], [1]]
    with pytest.raises(tk.DataError, match="bad.parquet is not a Parquet file"):
        tk.read_corpus(make("bad.parquet", "a|One."))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "names, header, speakers, split",
    [
        (
            ("metadata_train.csv", "metadata_eval.csv"),
            "audio_file|text|speaker_name\n",
            "xy",
            "eval",
        ),
        (("train_list.txt", "val_list.txt"), "", "01", "val"),
    ],
)
def test_a_trainers_two_lists_are_one_corpus(make, tmp_path, names, header, speakers, split):
    audio = [str(make(f"wavs/{id}.wav")) for id in "ab"]
    make("OOD_texts.txt", "jˈɛs|0")
    for name, id, text, speaker in zip(names, "ab", ["wˈʌn mˈoːɹ .", "tˈuː"], speakers):
        make(name, f"{header}wavs/{id}.wav|{text}|{speaker}\n")
    expected = [["a", "b"], audio, ["wˈʌn mˈoːɹ .", "tˈuː"], list(speakers), ["train", split]]
    corpus = tk.read_corpus(tmp_path)
    assert column_lists(corpus, "id", "audio", "text", "speaker", "split") == expected
