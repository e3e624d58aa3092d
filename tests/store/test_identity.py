"""A stored value belongs to a clip's sound, and a store follows from the call that made it."""

import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

import ttskit as tk
from tests.releases.conftest import FIXTURES, relative_corpus
from tests.releases.test_second import EXPECTED, RELEASE, check_items
from tests.store.test_preparing import Codec
from tests.toys import assert_all_same, tone_corpus, write_tone
from ttskit.features import mel
from ttskit.store import writing
from ttskit.store.cache import clear_cache
from ttskit.text import Tokenizer


@pytest.fixture
def said(capsys):
    """Call it for the last thing that `prepare` said."""
    return lambda: capsys.readouterr().err.splitlines()[-1]


def at(corpus, folder):
    return corpus.with_columns(audio=[folder / Path(path).name for path in corpus["audio"]])


def test_a_trial_and_lists_prepared_apart_get_the_same_tokens(corpus):
    corpus = corpus.with_columns(text=["bed", "cab"] * 4)
    trial, rest, whole = tk.prepare(corpus[:1]), tk.prepare(corpus[1:2]), tk.prepare(corpus)
    np.testing.assert_equal([trial[0]["tokens"], rest[0]["tokens"]], list(whole["tokens"][:2]))


def test_speakers_fixes_their_ids(corpus, out):
    store = tk.prepare(corpus[:1], out, speakers=["al", "zo", "mo"])
    assert store[0]["speaker_id"] == 1
    assert tk.prepare(corpus, out)["speaker_id"][:2].tolist() == [1, 2]
    with pytest.raises(tk.DataError, match="'t1'.*'mo' is not in speakers="):
        tk.prepare(corpus, speakers=["zo"])
    with pytest.raises(tk.DataError, match=r"speakers\[0\]: 'al' and 'mo'"):
        tk.prepare(corpus, out, speakers=["mo", "zo"])
    for bad in ("zo", ["zo", "zo"], {"zo": 1, "mo": 0}):
        with pytest.raises(ValueError, match="list of different names"):
            tk.prepare(corpus, speakers=bad)


def test_a_corpus_and_its_store_are_copied_to_another_machine(corpus, out, computed, said):
    first = tk.prepare(corpus, out)
    assert said() == "Reused 0 of 8 rows and computed 8 (seconds, mel)." and computed()
    there = out.parent / "there"
    shutil.copytree(out.parent / "audio", there / "audio", copy_function=shutil.copyfile)
    shutil.copytree(out, there / "store", copy_function=shutil.copyfile)
    clear_cache()
    moved = at(corpus, there / "audio")
    store = tk.prepare(moved, there / "store")
    assert computed() == [] and said() == "Reused 8 of 8 rows and computed 0."
    assert list(store["audio"]) == list(moved["audio"]) and store.fingerprint == first.fingerprint
    write_tone(there / "audio/t3.wav", hertz=3000)
    assert tk.prepare(moved, there / "store").fingerprint != first.fingerprint
    assert said() == "Reused 7 of 8 rows and computed 1 (seconds, mel)."


@pytest.fixture
def read_only(monkeypatch):
    """Call it to make every store's folder refuse its lock."""

    class Refusing:
        def acquire(self, **_):
            raise PermissionError(13, "Permission denied")

        def release(self):
            pass

    return lambda: monkeypatch.setattr(writing, "file_lock", lambda path: Refusing())


def test_a_read_only_store_serves_a_moved_corpus(corpus, out, read_only):
    first = tk.prepare(corpus, out)
    moved = at(corpus, (out.parent / "audio").rename(out.parent / "moved"))
    read_only()
    assert tk.prepare(moved, out).fingerprint == first.fingerprint
    with pytest.raises(PermissionError, match="Cannot write the store"):
        tk.prepare(moved[1:], out)


def swap(a, b):
    os.rename(a, f"{a}.old"), os.rename(b, a), os.rename(f"{a}.old", b)


def test_two_files_of_one_size_and_time_swap_names(corpus, out):
    for path in corpus["audio"]:
        os.utime(path, (5, 5))
    before = list(tk.prepare(corpus, out)["mel"])
    swap(corpus[0]["audio"], corpus[7]["audio"])
    np.testing.assert_equal(list(tk.prepare(corpus, out)["mel"][[7, 0]]), before[::7])


@pytest.mark.filterwarnings("ignore:Left out")
@pytest.mark.parametrize("named", [True, False])
def test_values_wait_while_a_disk_is_away(corpus, out, computed, named):
    out, away = out if named else None, corpus["audio"][1:7]
    whole = list(tk.prepare(corpus, out))
    computed()
    for path in away:
        os.rename(path, f"{path}.away")
    for _ in range(2):
        assert len(tk.prepare(corpus, out, errors="skip")) == 2
    for path in away:
        os.rename(f"{path}.away", path)
    if named:  # so do those of a row whose text is at fault
        assert len(tk.prepare(corpus.with_columns(text=["a"] + [""] * 7), out, errors="skip")) == 1
    assert_all_same(tk.prepare(corpus, out, errors="skip"), whole)
    assert computed() == []


@pytest.mark.parametrize("named", [True, False])
def test_two_functions_of_one_name_and_key_get_their_own_values(corpus, out, named):
    features = ({"x": tk.Feature(function, cache_key=1)} for function in (len, np.ndim))
    stores = (tk.prepare(corpus, out if named else None, features=each) for each in features)
    assert [store[0]["x"] for store in stores] == [11_025, 1]


def test_prepare_takes_what_measure_computed(corpus):
    calls = []
    feature = tk.Feature(lambda wave: calls.append(1) or len(wave), sample_rate=8000, cache_key=1)
    tk.measure(corpus[:5], {"x": feature})
    assert set(tk.prepare(corpus, features={"x": feature})["x"]) == {4000} and len(calls) == 8


def test_losing_most_of_a_prepared_store_needs_overwrite(corpus, out, tmp_path):
    tk.prepare(corpus, out)
    paths = [write_tone(tmp_path / f"other/t{n}.wav", hertz=900 + n) for n in range(8)]
    for rows, lost in (corpus[:3], 5), (corpus.with_columns(audio=paths, text="other"), 8):
        with pytest.raises(tk.DataError, match=f"8 items.*delete {lost}.*overwrite=True"):
            tk.prepare(rows, out)
    assert len(tk.open_store(out)) == 8
    renamed = at(corpus, (tmp_path / "audio").rename(tmp_path / "moved"))
    renamed = renamed.with_columns(id=list("abcdefgh"), text="new")
    tk.prepare(renamed, out)  # the same sounds
    tk.prepare(renamed.with_columns(audio=paths), out)  # the same ids and texts, as if denoised
    assert len(tk.prepare(corpus[:1].with_columns(audio=paths[0]), out, overwrite=True)) == 1


def test_losing_most_of_a_written_store_needs_overwrite(out):
    for key in ("x", "id"):
        tk.write_store(out, [{key: n} for n in range(100)], overwrite=True)
        files = set(out.iterdir())
        others = [{key: n + 100} for n in range(100 if key == "id" else 1)]
        with pytest.raises(tk.DataError, match="100 items.*overwrite=True"):
            tk.write_store(out, others)
        assert set(out.iterdir()) == files and len(tk.open_store(out)) == 100
        assert len(tk.write_store(out, [{key: n} for n in range(60)])) == 60


def test_a_state_fits_a_store_that_another_cpu_prepared(corpus, out, monkeypatch):
    ours = tk.prepare(corpus, out)
    state, log_mel = tk.Loader(ours, batch_size=2).state_dict(), mel.log_mel
    monkeypatch.setattr(mel, "log_mel", lambda *a, **k: np.nextafter(log_mel(*a, **k), 0))
    theirs = tk.prepare(corpus)
    assert not np.array_equal(theirs[0]["mel"], ours[0]["mel"])
    tk.Loader(theirs, batch_size=2).load_state_dict(state)
    for other in tk.prepare(corpus, dtype="float16"), tk.prepare(corpus.with_columns(speaker="al")):
        with pytest.raises(tk.DataError, match="other data"):
            tk.Loader(other, batch_size=2).load_state_dict(state)


def test_waves_of_mixed_rates_need_a_rate(corpus):
    write_tone(Path(corpus[5]["audio"]), rate=8000)
    for errors in ("raise", "skip"):
        with pytest.raises(tk.DataError, match=r"8000 Hz in \S+t5.wav.*sample_rate="):
            tk.prepare(corpus, mel=None, wave=True, errors=errors)
    assert set(tk.prepare(corpus, mel=None, wave=True, sample_rate=4000).lengths("wave")) == {2000}


def never(wave):
    raise AssertionError("the values are stored already")


OLD = {"durations": "learn", "energy": True, "dtype": "float16"}
OLD["features"] = {
    "peaks": tk.Feature(never, axis="frames", cache_key="1", pad=-1),
    "samples": tk.Feature(never, cache_key="1"),
}


@pytest.fixture
def old_corpus(work_in):
    """The corpus behind the second release's stores, in a copy of their folder."""
    work_in(RELEASE)
    return relative_corpus(EXPECTED["corpus"])


@pytest.mark.filterwarnings("ignore:Left out")
def test_an_old_store_is_taken_over_and_can_then_be_moved(old_corpus, computed, said):
    os.rename("audio/c2.ogg", "away")
    assert len(tk.prepare(old_corpus, "store", errors="skip", **OLD)) == 5
    assert said().startswith("Reused 5 of 5 rows and computed 0. Took over all values")
    os.rename("away", "audio/c2.ogg")
    tk.prepare(old_corpus, "store", **OLD)
    copy = shutil.copytree("audio", Path("copy"), copy_function=shutil.copyfile)
    check_items(tk.prepare(at(old_corpus, copy), "store", **OLD))
    assert computed() == []


def test_an_old_state_of_a_dataset_around_a_store_loads(corpus):
    """Earlier releases took the fingerprint from the values, as `write_store` still does."""
    store = tk.prepare(corpus, codec=Codec())
    by_value = tk.write_store(store.path.parent / "copy", list(store), like=store)
    assert by_value.fingerprint != store.fingerprint
    state = tk.Loader(tk.SpeechLMDataset(by_value), batch_size=2).state_dict()
    tk.Loader(tk.SpeechLMDataset(store), batch_size=2).load_state_dict(state)
    with pytest.raises(tk.DataError, match="other data"):
        tk.Loader(tk.SpeechLMDataset(store, offset=2000), batch_size=2).load_state_dict(state)


def test_an_old_value_is_not_trusted_if_two_files_may_have_swapped_names(old_corpus, computed):
    for path in Path("cache").rglob("*.arrow"):
        os.utime(path, (10**9, 10**9))
    twin = Path("audio/twin.wav")
    write_tone(twin)
    with twin.open("r+b") as file:
        file.truncate(os.path.getsize("audio/c0.ogg"))
    os.utime(twin, (10**9, 10**9))
    rows = old_corpus[:4] + tk.Corpus({"audio": [twin], "text": "a"})
    with pytest.warns(UserWarning, match="truncated"):
        tk.prepare(rows, like=EXPECTED["cached"]["path"], errors="skip")
    assert computed() == ["c0"]


def test_a_sample_of_format_version_3_opens_whole_and_is_up_to_date(work_in, computed):
    """It holds the tones of `fixtures/v1`, the last of them skipped. Never regenerate it."""
    work_in(FIXTURES / "v1/objects")
    store = tk.open_store(shutil.copytree(FIXTURES / "v3/store", "third"))
    store.verify()
    assert store.lengths("mel").tolist() == [6, 8, 10, 12, 14] and len(store.skipped) == 1
    corpus = tk.Corpus({"audio": sorted(Path("audio").iterdir()), "text": "abé"})
    assert tk.prepare(corpus, "third")[:5].fingerprint == store.fingerprint and computed() == []


def test_an_old_store_that_cannot_be_rewritten_opens_as_it_is(old_corpus, read_only):
    read_only()
    check_items(tk.prepare(old_corpus, "store", **OLD))
    assert json.loads(Path("store/manifest.json").read_bytes())["version"] == 2


def test_a_clip_that_is_now_decoded_differently_is_computed(old_corpus, said, monkeypatch):
    monkeypatch.setattr("ttskit.store.legacy.differs_from_0_2", lambda path, *_: "c1" in path)
    tk.prepare(old_corpus[:4], like=EXPECTED["cached"]["path"])
    assert said().startswith("Reused 3 of 4 rows and computed 1 (seconds, mel). Took over")


def test_texts_that_are_now_read_differently_are_named(old_corpus, said, monkeypatch):
    split, changed = Tokenizer.split, old_corpus[3]["text"]
    monkeypatch.setattr(
        Tokenizer, "split", lambda self, text, *a: split(self, text, *a)[int(text == changed) :]
    )
    with pytest.warns(UserWarning, match=f"1 of the texts.*{old_corpus[3]['id']}"):
        tk.prepare(old_corpus, "store", **OLD)
    assert said().startswith("Reused 5 of 6 rows and computed 1 (durations, token_energy).")


def test_ids_that_an_earlier_release_left_in_the_cache_are_not_changed_unasked(old_corpus):
    folder = Path(EXPECTED["cached"]["path"]).resolve()
    for _ in range(2):
        with pytest.raises(tk.DataError, match="like=.*cache --clear") as caught:
            tk.prepare(old_corpus)
        assert str(folder) in str(caught.value)
        kept = tk.prepare(old_corpus[:4], like=folder)
        assert [item["tokens"].tolist() for item in kept] == EXPECTED["cached"]["tokens"]
    assert len(tk.prepare(tone_corpus(Path("other"), 1))) == 1
    clear_cache()
    fresh = tk.prepare(old_corpus)[0]
    assert fresh["tokens"].tolist() == tk.tokenizer("characters").encode(fresh["text"])


@pytest.mark.slow
def test_a_trials_aligner_does_not_stay(out):
    speech = tk.demo_corpus()[:8]
    fresh = list(tk.prepare(speech, durations="learn")["durations"])
    for trial, overwrite in (2, False), (6, True):
        tk.prepare(speech[:trial], out, durations="learn", overwrite=True)
        store = tk.prepare(speech, out, durations="learn", overwrite=overwrite)
        np.testing.assert_equal(list(store["durations"]), fresh)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Left out")
@pytest.mark.parametrize("seed", range(4))
def test_after_any_history_a_call_gives_what_it_gives_on_a_fresh_machine(
    seed, tmp_path, monkeypatch
):
    """Odd seeds use a named folder, which may carry on only its table of speakers."""
    rng, demo = random.Random(seed), tk.demo_corpus()
    corpus, folder = demo[np.argsort(demo["seconds"])[:10]], tmp_path / "audio"
    folder.mkdir()
    corpus = corpus.with_columns(audio=[shutil.copy(path, folder) for path in corpus["audio"]])
    options = {"durations": "learn", "overwrite": True}
    options |= (
        {"out": tmp_path / "store", "speakers": sorted(set(demo["speaker"]))} if seed % 2 else {}
    )

    def some(count):  # trial runs, and added, dropped and reordered rows
        return corpus[rng.sample(range(len(corpus)), count)]

    events = ["trial", "rows", "edit", "move", "away", "clear"]
    for step, event in enumerate(rng.sample(events, 5)):
        if event == "move":
            corpus = at(corpus, folder := folder.rename(tmp_path / f"moved{step}"))
        elif event == "clear":
            clear_cache()
        rows = some(2 if event == "trial" else rng.randint(4, 10))
        if event == "edit":
            rows = rows.with_columns(text=["Zwölf, я!", *rows["text"][1:]])
        elif event == "away":
            rows = rows.with_columns(audio=[tmp_path / "gone.ogg", *rows["audio"][1:]])
        tk.prepare(rows, errors="skip", **options)
    rows = some(8)
    store = tk.prepare(rows, **options)
    monkeypatch.setenv("TTSKIT_CACHE", str(tmp_path / "fresh cache"))
    fresh = tk.prepare(rows, **options | ({"out": tmp_path / "fresh"} if seed % 2 else {}))
    assert_all_same(store, fresh)
    assert store.fingerprint == fresh.fingerprint
    for ours, theirs, of_corpus in zip(store.split(0.3), fresh.split(0.3), rows.split(0.3)):
        assert list(ours["id"]) == list(theirs["id"]) == list(of_corpus["id"]) != []


def test_a_new_letter_of_the_same_script_is_inside_the_table_of_like(tmp_path):
    corpus = tone_corpus(tmp_path, 2).with_columns(text=["да", "нет"])
    train = tk.prepare(corpus[:1])
    dev = tk.prepare(corpus[1:], like=train)
    assert train.tokenizer.decode(dev[0]["tokens"]) == "нет"
