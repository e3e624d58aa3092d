"""Tar shards, read in place."""

import io
import json
import shutil
import tarfile

import numpy as np
import pytest
import soundfile

import ttskit as tk
from tests.corpus.formats.conftest import advised


def pack(path, members, mode="w"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode) as tar:
        for name, content in members.items():
            data = content.encode() if isinstance(content, str) else content
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return path


@pytest.fixture
def tone(make):
    return make(".tone.wav").read_bytes()


@pytest.fixture
def loose(data):
    return tk.read_corpus(data / "ljspeech" / "LJSpeech-1.1")[[1, 7, 12]]


@pytest.fixture
def shards(loose, tmp_path):
    """The loose clips in two shards, written by the real library."""
    webdataset = pytest.importorskip("webdataset")
    (tmp_path / "shards").mkdir()
    with webdataset.ShardWriter(str(tmp_path / "shards" / "s-%03d.tar"), 2, verbose=0) as writer:
        for row in loose:
            with open(row["audio"], "rb") as file:
                sample = {"wav": file.read(), "txt": row["text"], "json": {"speaker": "lj"}}
            writer.write(sample | {"__key__": row["id"]})
    return tmp_path / "shards"


def assert_same_mels(corpus, loose, folder, **options):
    ours, theirs = tk.prepare(corpus, folder / "a", **options), tk.prepare(loose, folder / "b")
    assert len(ours) == len(theirs) == 3
    for i in range(3):
        np.testing.assert_array_equal(ours[i]["mel"], theirs[i]["mel"])
        np.testing.assert_array_equal(ours[i]["tokens"], theirs[i]["tokens"])


@pytest.mark.slow
def test_webdataset_gives_the_mels_of_the_loose_files(shards, loose, tmp_path):
    corpus = tk.read_corpus(shards)
    assert corpus["id"].tolist() == loose["id"].tolist() and set(corpus["speaker"]) == {"lj"}
    assert corpus[2]["audio"] == f"{shards / 's-001.tar'}#LJ001-0013.wav"
    for paths in sorted(shards.iterdir()), shards / "*.tar", shards / "s-{000..001}.tar":
        assert list(tk.read_corpus(paths)) == list(corpus)
    assert_same_mels(corpus, loose, tmp_path)


@pytest.mark.slow
def test_a_dask_worker_reads_the_shards(shards, loose, tmp_path):
    distributed = pytest.importorskip("distributed")
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": tmp_path}
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=1, **local) as cluster,
        distributed.Client(cluster) as client,
    ):
        assert_same_mels(tk.read_corpus(shards), loose, tmp_path, executor=client.get_executor())


@pytest.mark.slow
def test_audit_explore_and_export_work_on_shards(shards, loose, tmp_path):
    from tests.display.test_widgets import Browser

    corpus = tk.read_corpus(shards)
    ours, theirs = tk.audit(corpus), tk.audit(loose)
    assert [(f.id, f.kind) for f in ours.findings] == [(f.id, f.kind) for f in theirs.findings]
    np.testing.assert_array_equal(corpus["seconds"], loose["seconds"])
    exported = corpus.export(tmp_path / "out")
    np.testing.assert_array_equal(exported.load_audio(2)[0], loose.load_audio(2)[0])
    heard = Browser(corpus, tmp_path).listen(0)["samples"]
    np.testing.assert_allclose(heard, loose.load_audio(0)[0], atol=1e-4)


@pytest.mark.slow
def test_lhotse_shar_gives_the_mels_of_the_loose_files(loose, tmp_path):
    lhotse = pytest.importorskip("lhotse")
    cuts = []
    for row in loose:
        cut = lhotse.Recording.from_file(row["audio"]).to_cut()
        said = lhotse.SupervisionSegment(
            row["id"], cut.recording_id, 0, cut.duration, text=row["text"]
        )
        cuts.append(
            lhotse.fastcopy(cut, id=f"cut.{row['id']}", supervisions=[said], custom={"snr": 9})
        )
    folder = tmp_path / "shar"
    folder.mkdir()
    lhotse.CutSet.from_cuts(cuts).to_shar(folder, {"recording": "flac"}, shard_size=2)
    corpus = tk.read_corpus(folder)
    assert (corpus["id"].tolist(), corpus[0]["snr"]) == (loose["id"].tolist(), 9)
    for paths in folder / "*", folder / "recording.*.tar", folder / "cuts.*":
        assert list(tk.read_corpus(paths)) == list(corpus)
    assert_same_mels(corpus, loose, tmp_path)
    (folder / "recording.000001.tar").unlink()
    with pytest.raises(tk.DataError, match="cuts.000001.jsonl.gz needs its recording.tar"):
        tk.read_corpus(folder)


@pytest.mark.slow
def test_shar_segments_channels_and_gaps(tmp_path):
    lhotse = pytest.importorskip("lhotse")
    ramp = np.arange(8000) / 2**15
    soundfile.write(tmp_path / "r.wav", np.stack([ramp, -ramp], 1), 8000)
    cut = lhotse.Recording.from_file(tmp_path / "r.wav").to_cut().truncate(offset=0.25)
    said = lhotse.SupervisionSegment("a", "r", 0.25, 0.25, channel=1, text="One.")
    cut = lhotse.fastcopy(cut, supervisions=[said])
    gap = lhotse.MonoCut("gap", 0, 1, 0, [lhotse.fastcopy(said, id="b", channel=0)])
    (tmp_path / "shar").mkdir()
    lhotse.CutSet.from_cuts([cut, gap]).to_shar(tmp_path / "shar", {"recording": "wav"}, None)
    with pytest.warns(UserWarning, match="left out: 1.*id 'b'"):
        corpus = tk.read_corpus(tmp_path / "shar", errors="skip")
    np.testing.assert_allclose(corpus.load_audio(0)[0], -ramp[4000:6000], atol=2**-15)


def test_emilia_and_its_yodas_part(make, tmp_path):
    mp3, key = make(".a.mp3").read_bytes(), "EN_B00000_S00000_W000000"
    record = {"text": " One.", "duration": 1.0, "speaker": "S0", "language": "en", "dnsmos": 3.25}
    first = record | {"id": key, "wav": f"EN_B00000/EN_B00000_S00000/mp3/{key}.mp3"}
    pack(
        tmp_path / "Emilia/EN/EN-B000000.tar", {f"{key}.json": json.dumps(first), f"{key}.mp3": mp3}
    )
    second = json.dumps(record | {"_id": "EN_x_W1", "dnsmos": 3})
    pack(tmp_path / "Emilia-YODAS/EN/EN-B000000.tar", {"x.mp3": mp3, "x.json": second})
    make("README.md", "About.")
    corpus = tk.read_corpus(tmp_path)
    assert corpus["id"].tolist() == [key, "EN_x_W1"] and corpus["dnsmos"].tolist() == [3.25, 3]
    assert [(row["text"], row["speaker"], row["seconds"]) for row in corpus] == [
        ("One.", "S0", 1)
    ] * 2
    assert [corpus.load_audio(i)[1] for i in (0, 1)] == [8000, 8000]


@pytest.mark.filterwarnings("error::UserWarning")
def test_members_as_tools_name_them(tmp_path, tone):
    members = {"./a.1.wav": tone, "./a.1.txt": "\ufeffOne\r\nmore.\r\n", "./._a.1.wav": "macOS"}
    members |= {"b.mic.WAV": tone, "b.txt": "Café", "b.original.txt": "x"}
    members |= {"../../c.wav": tone, "../../c.json": '{"text": "Three."}', "README.txt": "About."}
    corpus = tk.read_corpus(pack(tmp_path / "in" / "a.tar", members | {"b.npy": "x"}))
    assert corpus["id"].tolist() == ["a.1", "b.mic", "c"]
    assert corpus["text"].tolist() == ["One more.", "Café", "Three."]
    assert corpus["seconds"].tolist() == [1, 1, 1]
    assert [path.name for path in tmp_path.rglob("[!.]*")] == ["in", "a.tar"]


def test_keys_that_repeat_across_shards(tmp_path, tone):
    for split in "test", "train":
        pack(tmp_path / f"{split}-0.tar", {"0.wav": tone, "0.txt": split})
    corpus = tk.read_corpus(tmp_path)
    assert corpus["id"].tolist() == ["test-0/0", "train-0/0"]
    assert corpus["split"].tolist() == corpus["text"].tolist()


@pytest.mark.parametrize(
    "more, message",
    [
        ({"b.wav": b"x"}, r"a.tar#b.wav \(id 'b'\): no transcript"),
        ({"b.json": "{}"}, r"a.tar#b.json \(id 'b'\): no audio of its name"),
        ({"b.wav": b"x", "b.json": "{"}, "a.tar#b.json.*not valid JSON"),
        ({"b.wav": b"x", "b.json": "[]"}, "a.tar#b.json.*not a JSON object"),
    ],
)
def test_a_bad_member_is_named_with_the_way_round(tmp_path, tone, more, message):
    path = pack(tmp_path / "a.tar", {"a.wav": tone, "a.txt": "One."} | more)
    with pytest.raises(tk.DataError, match=message) as caught:
        tk.read_corpus(path)
    with pytest.warns(UserWarning, match="left out: 1"):
        assert tk.read_corpus(path, **advised(caught.value)[-1])["id"].tolist() == ["a"]


def test_advice_on_a_members_encoding_and_fields_works(tmp_path, tone):
    path = pack(tmp_path / "a.tar", {"a.wav": tone, "a.txt": b"caf\xe9"})
    with pytest.raises(tk.DataError, match="a.tar#a.txt.*line 1: not UTF-8.*encoding="):
        tk.read_corpus(path)
    assert tk.read_corpus(path, encoding="cp1252")[0]["text"] == "café"
    path = pack(tmp_path / "b.tar", {"a.wav": tone, "a.json": '{"caption": "One."}'})
    with pytest.raises(tk.DataError, match=r"among \['caption'.*columns=\{'text'"):
        tk.read_corpus(path)
    assert tk.read_corpus(path, columns={"text": "caption"})[0]["text"] == "One."


def test_a_cut_off_shard_is_named_or_skipped(tmp_path, tone):
    for id in "ab":
        path = pack(tmp_path / f"{id}.tar", {f"{id}.txt": "One.", f"{id}.wav": tone})
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(tk.DataError, match="b.tar.*cut off.*Copy it again") as caught:
        tk.read_corpus(tmp_path)
    with pytest.warns(UserWarning, match="b.tar.*cut off"):
        assert tk.read_corpus(tmp_path, **advised(caught.value)[0])["id"].tolist() == ["a"]


def test_a_download_that_stopped_and_left_zeros(tmp_path, tone):
    members = {
        f"{id}.{end}": data for id in "abcdef" for end, data in [("txt", "x"), ("wav", tone)]
    }
    data = (path := pack(tmp_path / "a.tar", members)).read_bytes()
    path.write_bytes(data[:30_000].ljust(len(data), b"\0"))
    with pytest.raises(tk.DataError, match="a.tar.*cut off or damaged near 'b.wav'"):
        tk.read_corpus(path)


@pytest.mark.parametrize("name, mode", [("a.tar.gz", "gz"), ("a.tgz", "gz"), ("a.tar.bz2", "bz2")])
def test_a_compressed_tar_says_to_unpack_it(tmp_path, tone, name, mode):
    path = pack(tmp_path / name, {"a.wav": tone, "a.json": '{"text": "One."}'}, f"w:{mode}")
    for given in path, tmp_path:
        with pytest.raises(
            tk.DataError, match=f"{name}.*compressed.*unpack it and read the folder"
        ):
            tk.read_corpus(given)
    shutil.unpack_archive(path, tmp_path)
    assert tk.read_corpus(tmp_path)[0]["audio"] == str(tmp_path / "a.wav")


def test_no_shard_of_a_folder_is_passed_over(make, tmp_path, tone):
    make("sample.wav")
    for id in "ab":
        pack(tmp_path / f"{id}.tar", {f"{id}.wav": tone, f"{id}.txt": "One."})
    pack(tmp_path / "b.tar.gz", {}, "w:gz")  # what b.tar was decompressed from
    assert tk.read_corpus(tmp_path)["id"].tolist() == ["a", "b"]
    pack(tmp_path / "c.tar.gz", {}, "w:gz")
    with pytest.raises(tk.DataError, match="c.tar.gz.*compressed"):
        tk.read_corpus(tmp_path)


def test_the_archive_of_a_corpus_says_to_unpack_it(tmp_path, tone):
    path = pack(tmp_path / "lj.tar", {"LJ/metadata.csv": "a|One.", "LJ/wavs/a.wav": tone})
    with pytest.raises(tk.DataError, match="unpack it and pass the folder"):
        tk.read_corpus(path)
    shutil.unpack_archive(path, tmp_path)
    assert tk.read_corpus(tmp_path)[0]["text"] == "One."


def test_a_manifest_may_list_members(make, tmp_path, tone):
    pack(tmp_path / "a.tar", {"en/a.wav": tone})
    corpus = tk.read_corpus(make("list.csv", "path,text\n./a.tar#./en/a.wav,One."))
    assert (corpus[0]["id"], corpus["seconds"][0]) == ("a", 1)
