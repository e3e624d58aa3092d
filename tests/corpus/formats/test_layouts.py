"""Detection, and the layouts that are not tables of cells."""

import json
import os
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

import ttskit as tk
from ttskit import audio, files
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
    make("all.txt", "b|Two.")
    with pytest.raises(tk.DataError, match=r"2 manifests \(all.txt, train.txt\)"):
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
    assert places == [("c", 3), ("d", 4), ("e", None), ("g", 6), ("a", 7), ("f", 2)]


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
    with pytest.warns(UserWarning, match="left out: 3"):
        corpus = tk.read_corpus(make("cuts.jsonl", cuts), errors="skip")
    expected = [[right, both, f"{both}#channel=1"], [0.75] * 3, [1] * 3]
    assert column_lists(corpus, "audio", "start", "end") == expected
    assert [row.line for row in corpus.skipped] == [4, 5, 6]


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
    for columns in [
        {"audio": pa.array([{"bytes": None, "path": "a.wav"}], cell)},
        {"speech": pa.array([{"bytes": clip.read_bytes(), "path": None}], cell)},
        {"wav": [clip.read_bytes()]},
        {"path": ["a.wav"]},
        {"audio": [soundfile.read(clip)[0]], "sample_rate": [8000]},
        {"array": [soundfile.read(clip, dtype="int16")[0]], "sr": [8000]},
    ]:
        pq.write_table(pa.table(columns | {"text": ["One."]}), path)
        wave, rate = tk.read_corpus(path).load_audio(0)
        assert (wave.tolist(), rate) == (soundfile.read(clip)[0].tolist(), 8000)
    pq.write_table(pa.table({"audio": [[0.5, 0.25]], "text": ["One."]}), path)
    with pytest.raises(tk.DataError, match="'audio' holds samples. Add a 'sampling_rate' column"):
        tk.read_corpus(path)
    with pytest.raises(tk.DataError, match="bad.parquet is not a Parquet file"):
        tk.read_corpus(make("bad.parquet", "a|One."))


def test_cosyvoices_parquet_that_is_named_tar(make, tmp_path):
    clips = [make(".a.wav", rate=rate).read_bytes() for rate in (8000, 9000)]
    columns = {"wav": ["/gone/a.wav", "/gone/b.wav"], "audio_data": clips, "text": ["One.", "Two."]}
    columns |= {"spk": ["ann", "bo"], "utt_embedding": [[0.5], [0.25]]}
    pq.write_table(pa.table(columns), path := tmp_path / "parquet_000000000.tar")
    make("data.list", str(path)), make("utt2parquet_000000000.json", "{}")
    for corpus in map(tk.read_corpus, (path, tmp_path)):
        assert column_lists(corpus, "id", "speaker") == [["a", "b"], ["ann", "bo"]]
        assert [corpus.load_audio(i)[1] for i in (0, 1)] == [8000, 9000]


@pytest.mark.parametrize("name", ["talks.jsonl", "talks.parquet"])
def test_conversations_are_refused_with_their_cause(make, tmp_path, name):
    content = [{"type": "text", "text": "One.", "url": None}, {"type": "audio", "url": "a.wav"}]
    record = {"messages": [{"role": "speaker_0", "content": content}]}
    make("talks.jsonl", json_lines(record))
    pq.write_table(pa.Table.from_pylist([record]), tmp_path / "talks.parquet")
    with pytest.raises(tk.DataError, match="each row is a conversation.*tk.Corpus"):
        tk.read_corpus(tmp_path / name)


def test_parquet_rows_keep_their_ids_when_others_come_and_go(make, tmp_path):
    texts = ["One.", "Two.", "Three.", "Three."]
    table = pa.table({"audio": [make("a.wav").read_bytes()] * 4, "text": texts})
    pq.write_table(table, tmp_path / "all.parquet")
    pq.write_table(table.take([2, 1]), tmp_path / "some.parquet")
    ids, some = (tk.read_corpus(tmp_path / f"{name}.parquet")["id"] for name in ("all", "some"))
    assert len(set(ids)) == 4 and some.tolist() == ids[[2, 1]].tolist()
    assert len(tk.read_corpus(tmp_path)) == 6


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
@pytest.mark.parametrize(
    "splits",
    [
        {"metadata_train.csv": "train", "metadata_eval.csv": "val", "lang.txt": None},
        {"train_list.txt": "train", "val_list.txt": "val", "OOD_texts.txt": None},
        {"train.txt": "train", "valid.txt": "valid", "test.txt": "test"},
        {"Train/metadata.csv": "train", "Test/metadata.csv": "test"},
        {"metadata.csv": "train", "held_out_val.csv": "val", "held_out_test.csv": "test"},
        {"train_list.txt": "train", "val_list.txt": "val", "held_out_test.txt": "test"},
        {"held_out_test.list": "test"},
    ],
    ids=lambda splits: list(splits)[-1],
)
def test_a_folders_lists_give_their_splits(make, tmp_path, splits):
    expected = {}
    for number, (name, split) in enumerate(splits.items()):
        make(name, f"wavs/{number}.wav|wˈʌn mˈoːɹ .|ann\n")
        if split:
            expected[str(make(f"{os.path.dirname(name)}/wavs/{number}.wav".lstrip("/")))] = split
    corpus = tk.read_corpus(tmp_path)
    assert dict(zip(corpus["audio"], corpus["split"])) == expected


def test_no_list_of_a_folder_is_passed_over(make, tmp_path):
    for name in "train_100", "dev_clean", "test_clean":
        make(f"{name}/metadata.csv", f"{name}|One.")
    with pytest.raises(tk.DataError, match="3 manifests"):
        tk.read_corpus(tmp_path)


def test_a_split_is_kept_beside_a_part_that_has_none(make, tmp_path):
    paths = [make(f"{name}.txt", f"{name}|One.") for name in ("extra", "my_test")]
    assert tk.read_corpus(paths)["split"].tolist() == [None, "test"]
    assert tk.read_corpus(make("a.csv", "ID,Text,Split\na,One.,test"))[0]["split"] == "test"
    for name in "holdout", "train":
        table = pa.table({"id": [name], "text": ["One."]})
        pq.write_table(table, tmp_path / f"{name}-00000-of-00001.parquet")
    assert tk.read_corpus(tmp_path / "*.parquet")["split"].tolist() == ["holdout", "train"]


@pytest.mark.parametrize("line", ["{}|One.", "{}.wav|One.", "wavs/{}.wav|One."])
@pytest.mark.parametrize("name", ["metadata.csv", "lists/train.txt"])
def test_a_corpus_inside_another_keeps_to_its_own_audio(make, tmp_path, line, name):
    folder = "wavs/" if name == "metadata.csv" or "wavs" in line else ""
    for id in "abc":
        make(f"{folder}{id}.wav"), make(f"{id}.wav"), make(f"inner/{folder}{id}.wav")
    os.remove(tmp_path / f"inner/{folder}b.wav")
    corpus = tk.read_corpus(make(f"inner/{name}", "\n".join(map(line.format, "abc"))))
    assert corpus["audio"].tolist() == [str(tmp_path / f"inner/{folder}{id}.wav") for id in "abc"]


@pytest.mark.parametrize("format", ["nemo", "lhotse", "filelist", "f5"])
def test_a_copied_or_moved_export_reads_its_own_audio(make, tmp_path, format):
    corpus = tk.Corpus({"audio": [make("a.wav"), make("b.wav")], "text": ["One.", "Two."]})
    corpus.export(tmp_path / "first", format=format)
    shutil.copytree(tmp_path / "first", tmp_path / "copy")
    own = [str(tmp_path / "copy" / "wavs" / name) for name in ("a.wav", "b.wav")]
    assert tk.read_corpus(tmp_path / "copy")["audio"].tolist() == own
    shutil.rmtree(tmp_path / "first")
    assert tk.read_corpus(tmp_path / "copy")["audio"].tolist() == own


def test_a_list_may_name_another_folders_audio_on_purpose(make):
    theirs, ours = (str(make(f"{name}/wavs/a.wav")) for name in ("theirs", "ours"))
    make("theirs/list.txt", "wavs/a.wav|One.")
    assert tk.read_corpus(make("ours/other.txt", f"{theirs}|One."))["audio"].tolist() == [theirs]
    both = make("ours/list.txt", f"{theirs}|One.\n{ours}|Two.")
    assert tk.read_corpus(both)["audio"].tolist() == [theirs, ours]


def test_audiobooks_in_a_folder_are_found(make, tmp_path):
    make("a.m4b", b"never opened"), make("a.txt", "One.")
    assert tk.read_corpus(tmp_path)[0]["audio"] == str(tmp_path / "a.m4b")


def test_a_files_own_raw_text_is_kept(make):
    record = {"id": "a", "text": "Doctor", "normalized_text": "Doctor", "raw_text": "Dr."}
    assert tk.read_corpus(make("a.jsonl", json_lines(record)))[0]["raw_text"] == "Dr."


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
@pytest.mark.parametrize("above, split", [("train", ["train"] * 2), ("data/wavs", None)])
def test_speakers_below_a_folder_that_is_no_speaker(make, tmp_path, above, split):
    for name in "ann/1", "bo/2":
        make(f"{above}/{name}.wav"), make(f"{above}/{name}.txt", "One.")
    corpus = tk.read_corpus(tmp_path)
    assert corpus["speaker"].tolist() == ["ann", "bo"]
    assert corpus.to_arrow().to_pydict().get("split") == split


def test_json_beside_audio(make, tmp_path):
    audio = [str(make(name)) for name in ("a.mp3", "bo/b.wav")]
    record = {"text": "One.", "wav": "old/a.mp3", "speaker": "ann", "start": 61.5, "dnsmos": 3.25}
    make("a.json", json.dumps(record, indent=1))
    make("bo/b.json", json.dumps({"text": "Two.", "language": "en"}))
    corpus = tk.read_corpus(tmp_path)
    expected = [["a", "b"], audio, ["One.", "Two."], ["ann", "bo"], ["", "en"]]
    assert column_lists(corpus, "id", "audio", "text", "speaker", "language") == expected
    assert [corpus[0][name] for name in ("start", "source_start", "dnsmos")] == [None, 61.5, 3.25]
    make("bo/b.json", '{\n"text": }')
    with pytest.raises(tk.DataError, match="b.json.*line 2: not valid JSON"):
        tk.read_corpus(tmp_path)
    make("corrected.txt", "a.mp3|Won.")
    assert tk.read_corpus(tmp_path)["text"].tolist() == ["Won."]


def test_a_manifest_named_as_its_recording_is_no_sidecar(make, tmp_path):
    make("talk.wav")
    make(
        "talk.json", json_lines({"audio": "talk.wav", "text": "x", "offset": 0.5, "duration": 0.25})
    )
    assert tk.read_corpus(tmp_path)[0]["end"] == 0.75


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "whole",
    [
        {"wavs/a.wav": "One.", "wavs/b.wav": "Two."},
        {"a": {"wav": "wavs/a.wav", "text": "One."}, "b": {"wav": "wavs/b.wav", "text": "Two."}},
        {"data": [{"path": "wavs/a.wav", "text": "One."}, {"path": "wavs/b.wav", "text": "Two."}]},
    ],
)
def test_a_json_file_that_is_one_object(make, whole, indent):
    audio = [str(make(f"wavs/{id}.wav")) for id in "ab"]
    corpus = tk.read_corpus(make("texts.json", json.dumps(whole, indent=indent)))
    assert column_lists(corpus, "id", "audio", "text") == [["a", "b"], audio, ["One.", "Two."]]


def test_a_repeated_key_is_not_lost(make):
    with pytest.raises(tk.DataError, match="duplicate id"):
        tk.read_corpus(make("texts.json", '{"a.wav": "One.", "a.wav": "Two."}'))


@pytest.mark.parametrize("prefix", ["/old/disk/", "DUMMY/", ""])
def test_root_is_used_when_few_of_the_clips_are_there(make, tmp_path, prefix):
    here = str(make("here/ann/1.wav"))
    rows = [f"{prefix}{who}/{i}.wav|One." for who in ("ann", "bo") for i in range(100)]
    corpus = tk.read_corpus(make("list.txt", "\n".join(rows)), root=tmp_path / "here")
    assert corpus["audio"][[1, 101]].tolist() == [here, str(tmp_path / "here" / "bo" / "1.wav")]


def test_root_wins_over_an_old_copy(make, tmp_path):
    path = make("list.txt", f"{make('old/a.wav')}|One.")
    make("new/other.wav")
    assert tk.read_corpus(path, root=tmp_path / "new")[0]["audio"] == str(
        tmp_path / "new" / "a.wav"
    )


def test_clips_in_folders_that_the_list_does_not_name(make, tmp_path):
    audio = [str(make(f"disk/{name}")) for name in ("ann/7/a.flac", "bo/8/b.wav")]
    make("disk/ann/c.wav"), make("disk/bo/c.wav")
    path = make("lists/all/train.txt", "a|One.\nb.wav|Two.\nc.wav|Whose?")
    with pytest.raises(tk.DataError, match="no audio file.*root="):
        tk.read_corpus(path).load_audio(0)
    corpus = tk.read_corpus(path, root=tmp_path / "disk")
    assert corpus["audio"].tolist()[:2] == audio and not os.path.exists(corpus[2]["audio"])
    with pytest.raises(tk.DataError, match="cannot hold the audio"):  # its loaders would not look
        corpus[:2].write(tmp_path / "disk", format="ljspeech")


@pytest.mark.parametrize("more", [{}, {"audio_filepath": "other.wav"}, {"id": "a"}])
def test_a_nemo_row_with_no_offset_among_segments(make, more):
    make("talk.wav"), make("other.wav")
    row = {"audio_filepath": "talk.wav", "duration": 0.25, "text": "x"}
    second = row | {"offset": 0.5} | ({"id": "b"} if "id" in more else {})
    corpus = tk.read_corpus(make("m.json", json_lines(row | more, second)))
    assert (corpus[0]["start"], len(corpus.load_audio(0)[0])) == (0, 2000)


@pytest.mark.parametrize(
    "files",
    [
        {"wav.scp": "r call.wav", "segments": "a r 0 0.5 0\nb r 0.5 1.4 1"},
        {
            "wav.scp": "r-A call.wav\nr-B call.wav",
            "segments": "a r-A 0 0.5\nb r-B 0.5 1.4",
            "reco2file_and_channel": "r-A r A\nr-B r B",
        },
        {
            "wav.scp": "r-A left.wav\nr-B right.wav",
            "segments": "a r-A 0 0.5\nb r-B 0.5 1.4",
            "reco2file_and_channel": "r-A r A\nr-B r B",
        },
    ],
)
def test_kaldi_channels_and_an_end_just_over(make, tmp_path, files):
    for name, levels in {"call": [0.25, 0.5], "left": [0.25], "right": [0.5]}.items():
        soundfile.write(tmp_path / f"{name}.wav", np.tile(levels, (8000, 1)), 8000)
    for name, content in (files | {"text": "a One.\nb Two."}).items():
        make(name, content)
    corpus = tk.read_corpus(tmp_path)
    assert [corpus.load_audio(i)[0].tolist() for i in (0, 1)] == [[0.25] * 4000, [0.5] * 4000]


def test_lhotse_custom_fields_are_kept_and_move_nothing(make):
    custom = {"end": 9, "stop": 8, "Speaker": "x", "mood": "calm"}
    spoken = {"id": "a", "start": 0.25, "duration": 0.5, "text": "One.", "custom": custom}
    recording = {"sources": [{"type": "file", "channels": [0], "source": "a.wav"}]}
    cut = {"id": "c", "start": 0, "supervisions": [spoken], "recording": recording}
    cut["custom"] = {"snr": 30, "mood": "loud", "duration": 7}
    expected = {"start": 0.25, "end": 0.75, "speaker": "", "custom_end": 9, "mood": "calm"}
    expected |= {"snr": 30, "cut_mood": "loud", "seconds": 0.5}
    assert tk.read_corpus(make("cuts.jsonl", json_lines(cut)))[0].items() >= expected.items()


def test_parquet_names_that_repeat_across_splits(make, tmp_path):
    table = pa.table(
        {"audio": [{"bytes": make("x.wav").read_bytes(), "path": "0.wav"}], "text": ["x"]}
    )
    for split in "test", "train":
        (tmp_path / "hub" / split).mkdir(parents=True)
        pq.write_table(table, tmp_path / "hub" / split / "0.parquet")
    expected = [["test/0/0", "train/0/0"], ["test", "train"]]
    assert column_lists(tk.read_corpus(tmp_path / "hub"), "id", "split") == expected


@pytest.mark.parametrize("more", [{}, {"path": "gone/b.wav"}])
def test_parquet_audio_as_samples(tmp_path, more):
    cell = {"array": [0.25, -0.5, 0.125], "sampling_rate": 8000} | more
    pq.write_table(pa.table({"audio": [cell], "text": ["One."]}), tmp_path / "a.parquet")
    corpus = tk.read_corpus(tmp_path / "a.parquet")
    wave, rate = corpus.load_audio(0)
    assert (corpus[0]["id"] == "b", wave.tolist(), rate) == (bool(more), cell["array"], 8000)


def test_audio_or_an_archive_as_the_path(make, tmp_path):
    clip = make("speech/a.wav")
    with pytest.raises(tk.DataError, match="is audio.*transcript in a.txt beside it.*the folder"):
        tk.read_corpus(clip)
    make("speech/a.txt", "One.")
    assert tk.read_corpus(clip.parent)[0]["text"] == "One."
    archive = shutil.make_archive(tmp_path / "all", "zip", clip.parent)
    with pytest.raises(tk.DataError, match="Unpack it and pass the folder"):
        tk.read_corpus(archive)


def test_a_list_or_a_glob_of_manifests(make, tmp_path):
    audio = [str(make(f"{split}/wavs/{id}.wav")) for split in ("dev", "train") for id in (split, 0)]
    dev = make("dev/list.csv", "path,text,take\ndev.wav,One.,1\n0.wav,Two.,2")
    train = make("train/list.csv", "path,text,take\ntrain.wav,Three.,1b\n0.wav,Four.,2")
    expected = [["dev", "dev/wavs/0", "train", "train/wavs/0"], audio, ["1", "2", "1b", "2"]]
    for paths in [dev, train], (dev.parent, train.parent, dev), tmp_path / "*" / "*.csv":
        corpus = tk.read_corpus(paths)
        assert column_lists(corpus, "id", "audio", "take") == expected
        assert corpus["split"].tolist() == ["dev", "dev", "train", "train"]
    assert origin(corpus, 3) == (str(train), 3)
    for nothing, message in ([], "list of paths is empty"), (tmp_path / "*.tsv", "does not exist"):
        with pytest.raises(tk.DataError, match=message):
            tk.read_corpus(nothing)


@pytest.mark.slow
def test_a_hugging_face_dataset(make, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setenv("TTSKIT_CACHE", str(tmp_path / "cache"))
    paths = [make(f"{rate}.wav", rate=rate) for rate in (8000, 9000, 10000)]
    columns = {"sentence": ["One.", "Two.", "Three."], "speaker": ["bo", "ann", "bo"]}
    for cells in (
        [{"bytes": path.read_bytes(), "path": path.name} for path in paths],
        [{"bytes": None, "path": str(path)} for path in paths],
    ):
        data = datasets.Dataset.from_dict(columns | {"audio": cells})
        data = data.class_encode_column("speaker").cast_column("audio", datasets.Audio())
        corpus = tk.read_corpus(data.select([2, 1]))
        expected = [["10000", "9000"], ["Three.", "Two."], ["bo", "ann"]]
        assert column_lists(corpus, "id", "text", "speaker") == expected
        assert [corpus.load_audio(i)[1] for i in (0, 1)] == [10000, 9000]
    both = datasets.DatasetDict(train=data.select([0, 1]), unseen=data.select([2]))
    both.save_to_disk(tmp_path / "saved")
    expected = [["8000", "9000", "10000"], ["train", "train", "unseen"]]
    for source in both, tmp_path / "saved":
        assert column_lists(tk.read_corpus(source), "id", "split") == expected
    assert tk.read_corpus(tmp_path / "saved" / "unseen").load_audio(0)[1] == 10000
    with pytest.raises(tk.DataError, match="without streaming=True"):
        tk.read_corpus(data.to_iterable_dataset())


@pytest.mark.parametrize(
    ("label", "speakers"),
    [("Speaker 0", ["", "", ""]), ("[SPEAKER_01]", ["Speaker 0", "SPEAKER_01", ""])],
)
def test_a_speakers_number_is_not_part_of_the_text(make, label, speakers):
    dialogue = "Speaker 0: Three? Speaker 1: Four."  # which `segment` can cut into its turns
    texts = ["Speaker 0: One.", f"{label}: OK: two.", dialogue]
    path = make(
        "a.jsonl", "".join(f'{{"audio": "{n}.wav", "text": "{t}"}}\n' for n, t in enumerate(texts))
    )
    expected = [["One.", "OK: two.", dialogue], speakers]
    assert column_lists(tk.read_corpus(path), "text", "speaker") == expected


@pytest.mark.parametrize("step", [1, -1])
def test_bare_names_are_found_in_subfolders_whatever_the_order_of_the_rows(make, step):
    clips = [make(name) for name in ("more/a.wav", "wavs/x/b.wav", "wavs/y/c.wav")]
    make("wavs/x/a.wav")  # not the clip that `more/a.wav` names
    rows = ["more/a.wav,One.", "b.wav,Two.", "c.wav,Three."][::step]
    corpus = tk.read_corpus(make("list.csv", "\n".join(["audio,text", *rows])))
    assert corpus["audio"].tolist() == list(map(str, clips[::step]))
