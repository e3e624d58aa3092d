import builtins
import dataclasses
import errno
import json
import os
import shutil
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pytest

import ttskit as tk
from tests.toys import assert_all_same, write_tone
from ttskit.store import shards


class Codec:
    """Codes that tell the wave's length, at 10 frames a second."""

    sample_rate, codebook_size, cache_key = 8000, 5000, "toy"

    def __init__(self):
        self.threads = set()

    def __call__(self, waves):
        self.threads.add(threading.get_ident())
        return [np.full((len(wave) // 800, 2), len(wave)) for wave in waves]


@pytest.mark.slow
def test_real_clips_reach_batches(data):
    soundfile = pytest.importorskip("soundfile")
    corpus = tk.read_corpus(data / "ljspeech/LJSpeech-1.1")
    store = tk.prepare(corpus, mel="tacotron2", text="english")
    assert store.lengths("mel").sum() == 11_384  # as the published alignments add up
    assert store["seconds"].sum() == pytest.approx(132.078, abs=1e-3)
    wave, rate = soundfile.read(corpus[7]["audio"], dtype="float32")
    np.testing.assert_array_equal(store[7]["mel"], tk.log_mel(wave, rate, mel="tacotron2"))
    assert store.tokenizer.decode(store[1]["tokens"]) == "in being comparatively modern."
    batch = next(iter(tk.Loader(store, batch_size=20)))
    assert batch["mel"][~batch.mask("mel")].unique().tolist() == pytest.approx([-11.5129], abs=1e-4)


def test_the_recipe_is_all_that_inference_needs(corpus):
    store = tk.prepare(corpus, mel="coqui", text=tk.tokenizer("characters", blank=True))
    recipe = json.loads(json.dumps(store.recipe))
    assert recipe["speakers"] == ["mo", "zo"] and store["speaker_id"][:2].tolist() == [1, 0]
    ids = [0, 67, 0, 70, 0, 69, 0]
    assert tk.tokenizer(recipe).encode("bed") == store[0]["tokens"].tolist() == ids
    np.testing.assert_array_equal(tk.log_mel(*corpus.load_audio(0), mel=recipe), store[0]["mel"])


@pytest.mark.parametrize("named", [True, False])
def test_only_what_changed_is_computed(corpus, out, computed, named):
    out = out if named else None
    tk.prepare(corpus, out)
    assert len(computed()) == 8
    tk.prepare(corpus, out)
    assert computed() == []

    corpus = corpus.with_columns(text=np.where(corpus["id"] == "t2", "deb", corpus["text"]))
    assert tk.prepare(corpus, out)[2]["tokens"].tolist() == [69, 70, 67]
    assert computed() == []

    write_tone(Path(corpus[5]["audio"]), seconds=1)
    assert tk.prepare(corpus, out).lengths("mel").tolist() == [43] * 5 + [86, 43, 43]
    assert computed() == ["t5"]

    os.utime(corpus[0]["audio"], (5, 5))
    store = tk.prepare(corpus[::-1], out)
    assert computed() == [] and list(store["id"]) == list(corpus["id"][::-1])
    assert_all_same(store, tk.prepare(corpus[::-1], store.path.parent / "clean"))


def test_cached_splits_do_not_replace_each_other(corpus, computed):
    first, second = tk.prepare(corpus[:3]), tk.prepare(corpus[3:])
    computed()
    assert tk.prepare(corpus[:3]).path == first.path != second.path and computed() == []


def test_growing_keeps_ids_and_shards(corpus, out, tmp_path, computed):
    old = tk.prepare(corpus, out)
    files = {path: path.stat().st_mtime_ns for path in out.glob("*.arrow")}
    added = tk.Corpus({"audio": [write_tone(tmp_path / "new.wav")], "text": "cab", "speaker": "al"})
    computed()
    grown = tk.prepare(corpus[:3] + added + corpus[3:], out)
    assert computed() == ["new"] and grown[3]["tokens"].tolist() == [68, 66, 67]
    assert grown.recipe["speakers"] == ["mo", "zo", "al"]
    assert_all_same(grown[grown["id"] != "new"], old)
    assert sum(p.exists() and p.stat().st_mtime_ns == at for p, at in files.items()) == 8


def test_like_keeps_ids_and_settings_so_that_stores_join(corpus, tmp_path):
    old = tk.prepare(corpus, mel="vocos", energy=True, dtype="float16")
    added = tk.Corpus({"audio": [write_tone(tmp_path / "new.wav")], "text": "cab", "speaker": "al"})
    joined = tk.open_store([old.path, tk.prepare(added, like=old.recipe).path])
    assert [joined.tokenizer.decode(joined[i]["tokens"]) for i in (0, 8)] == ["bed", "cab"]
    assert joined[8]["speaker_id"] == 2 and joined[8]["mel"].shape[1] == 100
    assert tk.prepare(added, like=old, mel="hifigan")[0]["mel"].shape[1] == 80
    apart = tk.prepare(added, mel="vocos", energy=True, dtype="float16")
    with pytest.raises(tk.DataError, match=r"speakers\[0\]: 'mo' and 'al'.*like="):
        tk.open_store([old.path, apart.path])
    with pytest.raises(tk.DataError, match="like="):
        tk.write_store(tmp_path / "mixed", [*old, *apart])


def test_another_recipe(corpus, out):
    other = dataclasses.replace(tk.MelConfig(), hop_length=300)
    assert tk.prepare(corpus)[0]["mel"].shape == (43, 80)
    assert tk.prepare(corpus, mel=other)[0]["mel"].shape == (36, 80)
    tk.prepare(corpus, out)
    with pytest.raises(tk.DataError, match="hop_length: 256 and 300.*overwrite=True"):
        tk.prepare(corpus, out, mel=other)
    with pytest.raises(tk.DataError, match="'characters' and 'bytes'"):
        tk.prepare(corpus, out, text="bytes")
    with pytest.raises(tk.DataError, match="another recipe"):
        tk.write_store(out, [{"x": 1}])
    assert tk.prepare(corpus, out, mel=other, overwrite=True)[0]["mel"].shape == (36, 80)
    assert len(list(out.glob("*.arrow"))) == 10  # index, rows, and four of seconds and of mels


def test_files_of_like_names_keep_their_own_features(tmp_path):
    names = ["a.1.wav", "a.2.wav", "p/a.wav", "q/a.wav"]
    paths = [write_tone(tmp_path / name, seconds=n + 1) for n, name in enumerate(names)]
    store = tk.prepare(tk.Corpus({"id": names, "audio": paths, "text": "a"}))
    assert store.lengths("mel").tolist() == [86, 172, 258, 344]


def test_columns_pass_through(corpus):
    corpus = corpus[:2].with_columns(
        age=[30, None], embedding=np.eye(2), words=[["a"], []], mood=[None, "sad"],
        speaker_id=["x", "y"], start=[0.1, None], end=[0.3, None],
    )  # fmt: skip
    batch = next(iter(tk.Loader(tk.prepare(corpus), batch_size=2, shuffle=False)))
    np.testing.assert_equal(batch["age"].numpy(), [30, np.nan])
    assert batch["embedding"].tolist() == [[1, 0], [0, 1]] and batch["words"] == [["a"], []]
    assert batch["mood"] == ["", "sad"] and batch["corpus_speaker_id"] == ["x", "y"]
    assert batch["seconds"].tolist() == pytest.approx([0.2, 0.5])


def test_waves_alone(corpus):
    store = tk.prepare(corpus, mel=None, text=None, wave=True)
    np.testing.assert_array_equal(store[3]["wave"], corpus.load_audio(3)[0])
    assert store.tokenizer is None and "tokens" not in store.fields
    assert tk.prepare(corpus, mel=None, wave=True, sample_rate=8000).lengths("wave")[0] == 4000


def test_float16_pads_with_its_own_silence(corpus):
    half, full = tk.prepare(corpus, dtype="float16"), tk.prepare(corpus)
    np.testing.assert_array_equal(half[0]["mel"], full[0]["mel"].astype(np.float16))
    assert half.pad_values == {"mel": -11.515625}


def test_a_codec(corpus, computed):
    codec = Codec()
    store = tk.prepare(corpus, mel=None, codec=codec)
    assert store[7]["codes"].tolist() == [[4000, 4000]] * 5
    assert codec.threads == {threading.get_ident()}
    counts = [len(computed())]
    for codec.cache_key in ("toy", "other", None, None):
        tk.prepare(corpus, mel=None, codec=codec)
        counts.append(len(computed()))
    assert counts == [8, 0, 8, 8, 8]
    codec.codebook_size = 1024
    with pytest.raises(tk.DataError, match="'t0'.*code 4000.*1024"):
        tk.prepare(corpus, mel=None, codec=codec)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (Path.unlink, "no audio file"),
        (lambda path: path.write_bytes(b""), "empty"),
        (lambda path: path.write_bytes(b"not audio\n"), "cannot be decoded"),
        (lambda path: path.write_bytes(path.read_bytes()[:9000]), "truncated"),
        (lambda path: write_tone(path, seconds=2 / 22_050), "too short"),
        (lambda path: write_tone(path, hertz=0), "silent"),
    ],
)
def test_bad_audio_is_named_or_skipped(corpus, out, computed, damage, cause):
    metadata = out.parent / "audio/metadata.csv"
    metadata.write_bytes("".join(f"{row['id']}.wav|Some words.\n" for row in corpus).encode())
    corpus = tk.read_corpus(metadata)
    damage(Path(corpus[5]["audio"]))
    with pytest.raises(tk.DataError, match=f"metadata.csv, line 6.*{cause}"):
        tk.prepare(corpus, out)
    for _ in range(2):
        computed()
        with pytest.warns(UserWarning, match="1 of 8 rows"):
            store = tk.prepare(corpus, out, errors="skip")
    assert len(store) == 7 and cause in store.skipped[0] and set(computed()) <= {"t5"}
    with pytest.raises(tk.DataError, match=cause):
        tk.prepare(corpus, out)


@pytest.mark.parametrize(("text", "cause"), [("  ", "no text left"), ("HH QQ", "'QQ'")])
def test_bad_text_is_named_before_any_audio_is_read(corpus, computed, text, cause):
    corpus = corpus[:2].with_columns(text=["HH", text])
    table = tk.tokenizer("symbols", symbols=["_", "HH"])
    with pytest.raises(tk.DataError, match=f"'t1'.*{cause}"):
        tk.prepare(corpus, text=table)
    assert computed() == []
    with pytest.warns(UserWarning, match=cause):
        assert list(tk.prepare(corpus, text=table, errors="skip")["id"]) == ["t0"]


def test_bad_calls(corpus):
    with pytest.raises(tk.DataError, match="empty"):
        tk.prepare(corpus[:0])
    with pytest.raises(ValueError, match="'hifi'.*'hifigan'"):
        tk.prepare(corpus, mel="hifi")
    with pytest.raises(ValueError, match="need mel="):
        tk.prepare(corpus, mel=None, energy=True)
    with pytest.raises(TypeError, match="read_corpus"):
        tk.prepare("LJSpeech-1.1")


def test_space_is_checked_before_any_work(corpus, computed, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=100_000)  # the mels need 110,080 bytes
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(OSError, match="MB free"):
        tk.prepare(corpus)
    assert computed() == [] and len(tk.prepare(corpus, dtype="float16")) == 8


def test_an_interrupted_run_resumes_and_a_short_shard_is_repaired(corpus, out, computed):
    write, written = shards.write_shard, []

    def stop_at_the_third(folder, columns, *rest):
        if len(written) == 2:
            raise KeyboardInterrupt
        name = write(folder, columns, *rest)
        written.extend([name] * ("mel" in columns))
        return name

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shards, "write_shard", stop_at_the_third)
        tk.prepare(corpus, out)
    with pytest.raises(tk.DataError, match="run it again"):
        tk.open_store(out)
    computed()
    fingerprint = tk.prepare(corpus, out).fingerprint
    assert computed() == ["t4", "t5", "t6", "t7"]
    os.truncate(out / written[0], 5000)
    with pytest.warns(UserWarning, match=written[0]):
        assert tk.prepare(corpus, out).fingerprint == fingerprint
    assert computed() == ["t0", "t1"] and tk.prepare(corpus).fingerprint == fingerprint


@pytest.mark.slow
def test_spawned_processes_write_the_same_store(corpus, out):
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        assert_all_same(tk.prepare(corpus, out, executor=executor), tk.prepare(corpus))


class FatalCodec(Codec):
    """Ends the first process that calls it, as a cluster's scheduler might."""

    def __init__(self, marker):
        super().__init__()
        self.marker = marker

    def __call__(self, waves):
        try:
            self.marker.touch(exist_ok=False)
        except FileExistsError:
            time.sleep(0.05)
            return super().__call__(waves)
        os._exit(1)


@pytest.mark.slow
def test_a_dask_cluster_survives_a_killed_worker(corpus, out, tmp_path):
    distributed = pytest.importorskip("distributed")
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": tmp_path}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster,
        distributed.Client(cluster) as client,
    ):
        codec = FatalCodec(tmp_path / "killed")
        own = {"features": {"peak": tk.Feature(lambda wave: wave.max())}}
        store = tk.prepare(corpus, out, codec=codec, executor=client.get_executor(), **own)
        with pytest.raises(tk.DataError, match="'t0'.*'bad' raised ZeroDivisionError"):
            bad = {"bad": tk.Feature(lambda wave: 1 / 0)}
            tk.prepare(corpus, features=bad, executor=client.get_executor())
    assert codec.marker.exists()
    assert_all_same(store, tk.prepare(corpus, codec=Codec(), **own))


def test_a_damaged_shard_does_not_return_from_a_neighbour_in_the_cache(corpus):
    tk.prepare(corpus)
    folder = tk.prepare(corpus[:2]).path
    shard = max(folder.iterdir(), key=lambda path: path.stat().st_size)
    with shard.open("r+b") as file:
        file.seek(9000)
        file.write(b"oops")
    shard.unlink()
    with pytest.warns(UserWarning, match="missing"):
        tk.prepare(corpus[:2]).verify()


@pytest.mark.parametrize("named", [True, False])
def test_a_selection_may_repeat_rows(corpus, out, named):
    for rows in ([1, 1, 7, 7, 7], [1, 7, 2], [1, 7], [1, 1, 1, 7], [1, 7, 1]):
        store = tk.prepare(corpus[rows], out if named else None)
        assert list(store["id"]) == [f"t{row}" for row in rows]


def test_a_column_may_change_its_kind_as_the_corpus_grows(corpus, out):
    corpus = corpus[:4].with_columns(vector=[[1], [2], None, [3]])
    tk.prepare(corpus[:2], out)
    assert list(tk.prepare(corpus, out)["vector"]) == [[1], [2], None, [3]]


def test_no_column_stands_in_for_a_feature(corpus):
    corpus = corpus[:2].with_columns(tokens_lengths=[9, 9], mel=["a.npy", "b.npy"])
    [batch] = tk.Loader(tk.prepare(corpus, mel=None), batch_size=2, shuffle=False)
    assert batch["tokens_lengths"].tolist() == [3, 4] and batch["corpus_mel"] == ["a.npy", "b.npy"]


def test_changed_items_keep_the_recipe_of_their_store(corpus, out):
    store = tk.prepare(corpus)
    changed = tk.write_store(out, (item | {"extra": 1} for item in store), like=store)
    assert changed.recipe == store.recipe and changed.pad_values == {
        "mel": pytest.approx(-11.51293)
    }
    assert tk.prepare(corpus[:1], like=out).recipe == store.recipe
    plain = tk.write_store(out.parent / "plain", ({**item} for item in store))
    assert plain.pad_values == store.pad_values and len(plain) == 8


def test_words_never_join_a_table_of_phones(data):
    corpus, grids = tk.read_corpus(data / "ljspeech/LJSpeech-1.1")[1:2], data / "ljspeech/TextGrid"
    store = tk.prepare(corpus, durations=grids)
    assert store.tokenizer.decode(store[0]["tokens"]).startswith("IH")
    with pytest.raises(ValueError, match="durations= too"):
        tk.prepare(corpus, like=store)
    with pytest.raises(ValueError, match="leave out text='english'"):
        tk.prepare(corpus, text="english", durations=grids)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a file system that takes any bytes")
def test_a_folder_whose_name_is_not_utf8(corpus, tmp_path):
    assert len(tk.prepare(corpus, tmp_path / os.fsdecode(b"caf\xe9"))) == 8


def test_a_passing_read_error_is_tried_again(corpus, out, monkeypatch):
    def flaky(path, *arguments, real=open, **options):
        if path == corpus[3]["audio"]:
            raise OSError(errno.EIO, "Input/output error")
        return real(path, *arguments, **options)

    with monkeypatch.context() as patch, pytest.warns(UserWarning) as caught:
        patch.setattr(builtins, "open", flaky)
        assert len(tk.prepare(corpus, out, errors="skip")) == 7
    assert "cannot be read: Input/output error" in str(caught[0].message)
    assert "Save it as" not in str(caught[0].message)
    assert_all_same(tk.prepare(corpus, out, errors="skip"), tk.prepare(corpus))


def test_waves_take_their_rate_from_the_first_usable_row(corpus):
    Path(corpus[0]["audio"]).unlink()
    with pytest.warns(UserWarning, match="1 of 8 rows"):
        store = tk.prepare(corpus, mel=None, wave=True, errors="skip")
    assert (len(store), store.recipe["sample_rate"]) == (7, 22_050)


@pytest.mark.slow
def test_shards_of_waves_are_bounded_by_bytes(tmp_path, out):
    path = write_tone(tmp_path / "a.wav", seconds=10, rate=48_000)  # 1.9 MB as floats
    corpus = tk.Corpus({"id": list(map(str, range(40))), "audio": path, "text": "a"})
    tk.prepare(corpus.with_columns(start=np.arange(40) / 1000), out, mel=None, wave=True)
    assert 20e6 < max(path.stat().st_size for path in out.iterdir()) < 36e6


def test_changed_items_keep_the_types_of_their_store(corpus, out, tmp_path):
    half = tk.prepare(corpus, dtype="float16")
    changed = tk.write_store(out, (item | {"text": "b"} for item in half), like=half)
    copy = tk.write_store(tmp_path / "copy", half)
    assert len(tk.open_store([half.path, changed.path, copy.path])) == 24
    assert copy.fingerprint == half.fingerprint
    wide = tk.write_store(tmp_path / "wide", [{"codes": [[1]]}, {"codes": [[70_000]]}])
    assert len(tk.open_store([wide.path, tk.write_store(tmp_path / "part", wide[:1]).path])) == 3
    with pytest.raises(tk.DataError, match="'mel' is too large for float16"):
        tk.write_store(out, [half[0] | {"mel": half[0]["mel"] * 1e6}], like=half)


@pytest.mark.parametrize("url", ["s3://bucket/store", Path("gs://bucket/store")])
def test_a_url_is_refused_wherever_a_path_goes(corpus, url, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    calls = [
        lambda: tk.prepare(corpus, url), lambda: tk.write_store(url, [{"x": 1}]),
        lambda: corpus.export(url), lambda: corpus.write(url),
        lambda: tk.read_corpus(url), lambda: tk.Review(url), lambda: tk.latest_checkpoint(url),
    ]  # fmt: skip
    (tmp_path / "list.txt").write_text("s3://bucket/a.wav|One.\n", encoding="utf-8")
    for remote in tk.read_corpus(tmp_path / "list.txt"), corpus.with_columns(audio=url):
        calls.append(lambda remote=remote: tk.prepare(remote))
    for call in calls:
        with pytest.raises(tk.DataError, match=r"s3?:/+bucket/\S+ is a URL.*[Mm]ount"):
            call()
    assert not os.listdir()


def test_a_file_of_another_size_is_redone_whatever_its_time(corpus, out):
    tk.prepare(corpus, out)
    before = os.stat(path := corpus[0]["audio"])
    write_tone(Path(path), seconds=1)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert tk.prepare(corpus, out).lengths("mel")[0] == 86


def test_a_new_version_of_the_mel_is_computed_again(corpus, computed, monkeypatch):
    tk.prepare(corpus)
    computed()
    monkeypatch.setattr("ttskit.features.mel.VERSION", 99)
    assert tk.prepare(corpus).recipe["extractors"]["mel"] == 99 and len(computed()) == 8


@pytest.mark.slow
def test_unvoiced_frames_count_in_no_mean_of_pitch(tmp_path):
    pytest.importorskip("parselmouth")
    soundfile = pytest.importorskip("soundfile")
    tone = 0.3 * np.sin(2 * np.pi * 200 * np.arange(40 * 256) / 22_050)
    soundfile.write(tmp_path / "a.wav", np.pad(tone, (0, 60 * 256)), 22_050)
    corpus = tk.Corpus({"audio": [tmp_path / "a.wav"], "text": "ab"})
    store = tk.prepare(corpus, pitch=True, durations=[[80, 20]])  # half voiced; unvoiced
    assert store[0]["token_pitch"].tolist() == pytest.approx([200, 0], rel=0.01)
    assert [store.stats(name)[0] for name in ("pitch", "token_pitch")] == pytest.approx(
        [200] * 2, rel=0.01
    )
