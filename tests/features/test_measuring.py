import os
import shutil
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest

import ttskit as tk
from tests.toys import write_tone
from ttskit.audio import identity
from ttskit.features.extractors import Extractor
from ttskit.features.measuring import measure_clips


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    """Clips of 800, 1,600 and 2,400 samples, and an empty cache."""
    monkeypatch.setenv("TTSKIT_CACHE", str(tmp_path / "cache"))
    paths = [write_tone(tmp_path / f"audio/c{n}.wav", n / 10, rate=8000) for n in (1, 2, 3)]
    return tk.Corpus({"audio": paths, "text": ["a", "b", "c"]})


@pytest.fixture
def calls():
    return []


@pytest.fixture
def samples(calls):
    return {"n": tk.Feature(lambda wave: calls.append(len(wave)) or len(wave), cache_key=1)}


def test_numbers_vectors_and_sequences_become_columns(corpus):
    features = {
        "rate": tk.Feature(len, sample_rate=4000, cache_key=1),
        "vector": tk.Feature(lambda wave: [len(wave), 0.5], cache_key=1),
        "steps": tk.Feature(
            lambda waves: [np.ones((len(w) // 800, 2)) for w in waves], batch_size=2
        ),
    }
    for _ in range(2):
        found = tk.measure(corpus, features)
        assert found["rate"].tolist() == [400, 800, 1200]
        assert found["vector"].tolist() == [[800, 0.5], [1600, 0.5], [2400, 0.5]]
        assert found[1]["steps"] == [[1, 1], [1, 1]]
    assert len(tk.measure(corpus[:0], features)) == 0


def test_a_sound_is_measured_once_wherever_it_lies(corpus, samples, calls, tmp_path):
    tk.measure(corpus[:2], samples)
    copies = sorted(shutil.copytree(tmp_path / "audio", tmp_path / "copy").iterdir())
    with tarfile.open(tmp_path / "all.tar", "w") as tar:
        tar.add(tmp_path / "audio", "in")
    members = [f"{tmp_path}/all.tar#in/{path.name}" for path in copies]
    for paths in (copies, members):
        found = tk.measure(corpus.with_columns(audio=paths), samples)
        assert found["n"].tolist() == calls == [800, 1600, 2400]
    assert tk.measure(corpus.with_columns(end=0.05), samples)["n"].tolist() == [400] * 3


def test_a_file_is_read_once_until_it_changes(corpus, monkeypatch):
    monkeypatch.setattr(identity, "_is_settled", lambda status: True)
    a, b = (write_tone(Path(path), 0.1, 200 + 50 * n) for n, path in enumerate(corpus["audio"][:2]))
    for path in (a, b):
        os.utime(path, (5, 5))
    spans = [(str(a), None, None), (str(b), None, None)]
    before = identity.identify(spans)
    with monkeypatch.context() as patch:
        patch.delattr(identity.sources, "open_bytes")
        assert identity.identify(spans) == before
    os.rename(a, f"{a}.old"), os.rename(b, a), os.rename(f"{a}.old", b)
    assert identity.identify(spans) == before[::-1] != before


def test_functions_of_one_name_and_key_get_their_own_values(corpus):
    functions = len, np.ndim, lambda wave: 2, lambda wave: 3
    found = [tk.measure(corpus, {"x": tk.Feature(f, cache_key=1)})[0]["x"] for f in functions]
    assert found == [800, 1, 2, 3]


def test_an_interruption_keeps_what_was_measured(corpus, calls):
    def tired(wave):
        calls.append(len(wave))
        if len(calls) == 3:
            raise KeyboardInterrupt
        return 1

    with pytest.raises(KeyboardInterrupt):
        tk.measure(corpus, {"x": tk.Feature(tired, cache_key=1)})
    tk.measure(corpus, {"x": tk.Feature(tired, cache_key=1)})
    assert calls == [800, 1600, 2400, 2400]


def test_a_damaged_or_unusable_cache_costs_only_time(corpus, samples, calls, tmp_path, monkeypatch):
    tk.measure(corpus, samples)
    (tmp_path / "cache/measures.sqlite").write_bytes(b"damage" * 999)
    tk.measure(corpus, samples), tk.measure(corpus, samples)
    assert len(calls) == 6
    monkeypatch.setenv("TTSKIT_CACHE", corpus[0]["audio"])  # a file, so nothing can be saved
    assert tk.measure(corpus, samples)["n"].tolist() == [800, 1600, 2400]


def test_a_bad_row_is_named_or_left_empty(corpus, samples):
    Path(corpus[1]["audio"]).unlink()
    with pytest.raises(tk.DataError, match="'c2'.*no audio file"):
        tk.measure(corpus, samples)
    with pytest.warns(UserWarning, match="1 of 3 rows.*'c2'"):
        np.testing.assert_equal(
            tk.measure(corpus, samples, errors="skip")["n"], [800, np.nan, 2400]
        )
    with pytest.raises(ValueError, match="cannot be named 'text'"):
        tk.measure(corpus, {"text": samples["n"]})


def test_a_file_that_changes_during_the_run_leaves_no_wrong_value(corpus):
    def replace_the_last(wave):
        write_tone(Path(corpus[2]["audio"]), 1)
        return len(wave)

    with pytest.raises(tk.DataError, match="'c3'.*changed during the run"):
        measure_clips(corpus, {"x": Extractor(replace_the_last)}, workers=0)


def test_records_steps_texts_and_faults(corpus, calls):
    def say(steps, texts):
        calls.append((threading.get_ident(), texts))
        if "b" in texts:
            raise tk.DataError("no b")
        return [f"{text}{len(step)}" for step, text in zip(steps, texts)]

    extractors = {
        "about": Extractor(lambda clip: {"rate": clip.rate, "x": np.float32(1)}, needs=("clip",)),
        "step": Extractor(lambda wave: set(range(len(wave) // 800)), keep=False),
        "said": Extractor(say, needs=("step", "text"), batch_size=3),
        "last": Extractor(len, needs=("symbols",)),
    }
    inputs = {"symbols": [["x", "y"], ["x"], unsplit := tk.DataError("no symbols")]}
    found = measure_clips(corpus, extractors, inputs, errors="keep")
    assert found["about"] == [{"rate": 8000, "x": 1}] * 3 and "step" not in found
    assert list(map(str, found["said"])) == ["a1", "no b", "c3"]
    assert found["last"] == [2, found["said"][1], unsplit]
    calls.clear()
    edited = corpus.with_columns(text=["a", "z", "c"])
    assert measure_clips(edited, extractors, inputs, errors="keep")["said"] == ["a1", "z2", "c3"]
    assert calls == [(threading.get_ident(), ["z"])]


def test_what_an_extractor_learnt_is_cached_and_is_in_its_key(corpus, calls):
    def learn(spans, inputs, workers):
        calls.append(len(spans))
        return "".join(row["text"] for row in inputs)

    each = {"x": Extractor(lambda learnt, text: learnt + text, needs=("text",), fit=learn)}
    found = [measure_clips(rows, each)["x"][0] for rows in (corpus[:2], corpus, corpus[:2])]
    assert found == ["aba", "abca", "aba"] and calls == [2, 3]
