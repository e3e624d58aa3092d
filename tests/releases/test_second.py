"""What the second release (586901e) stored.

`release/` holds six clips of the demo corpus, what that release made of them, and in
`expected.json` what it read back and how its runs went on.
"""

import json
import shutil
from itertools import islice

import numpy as np
import pytest

import ttskit as tk
from tests.releases.conftest import FIXTURES, relative_corpus

V2 = FIXTURES / "v2"
RELEASE = V2 / "release"
EXPECTED = json.loads((RELEASE / "expected.json").read_bytes())


def take(source, count):
    """Return the next batches of a loader or a sampler, over as many epochs as that needs."""
    return list(islice((batch for _ in range(count) for batch in source), count))


def check_items(store):
    assert store["id"].tolist() == EXPECTED["corpus"]["id"] and store.pad_values["peaks"] == -1
    for item, saved in zip(store, EXPECTED["items"]):
        assert store.tokenizer.decode(item["tokens"]) == item["text"]
        assert item["tokens"].tolist() == saved["tokens"]
        assert item["durations"].tolist() == saved["durations"]
        assert (item["samples"], item["peaks"].max()) == (saved["samples"], saved["peak"])
        assert np.mean(item["mel"], dtype=float) == pytest.approx(saved["mel mean"], abs=1e-6)


def test_a_store_with_learnt_durations_and_own_features_opens_whole():
    store = tk.open_store(RELEASE / "store")
    store.verify()
    check_items(store)


def test_an_unchanged_prepare_takes_that_store_over_without_computing(work_in, monkeypatch):
    def never(wave):
        raise AssertionError("the values are stored already")

    work_in(RELEASE)
    monkeypatch.setattr("torch.fft.rfft", None)  # which every mel needs
    features = {
        "peaks": tk.Feature(never, axis="frames", cache_key="1", pad=-1),
        "samples": tk.Feature(never, cache_key="1"),
    }
    options = {"durations": "learn", "energy": True, "features": features, "dtype": "float16"}
    run = EXPECTED["runs"][0]
    for _ in range(2):
        check_items(store := tk.prepare(relative_corpus(EXPECTED["corpus"]), "store", **options))
        loader = tk.Loader(store, **run["options"])
        loader.load_state_dict(run["state"])
        assert [batch["id"] for batch in take(loader, 7)] == run["next"]


def test_a_store_in_the_cache_opens_whole():
    store = tk.open_store(RELEASE / EXPECTED["cached"]["path"])
    assert [item["tokens"].tolist() for item in store] == EXPECTED["cached"]["tokens"]


@pytest.mark.parametrize("run", EXPECTED["runs"], ids=lambda run: str(run["options"]))
def test_a_loader_state_resumes_as_its_run_went_on(run):
    loader = tk.Loader(tk.open_store(RELEASE / "store"), **run["options"])
    loader.load_state_dict(run["state"])
    assert [batch["id"] for batch in take(loader, 7)] == run["next"]


def test_a_sampler_state_resumes_as_its_run_went_on():
    sampler = tk.BucketSampler([5, 9, 3, 7, 8, 2, 6], max_frames=16, seed=1)
    sampler.load_state_dict(EXPECTED["sampler"]["state"])
    assert take(sampler, 7) == EXPECTED["sampler"]["next"]


def test_a_stream_state_resumes_as_its_run_went_on():
    stream = tk.TextStream(FIXTURES / "v1/text.txt", "bytes", max_tokens=22, seed=2)
    stream.load_state_dict(EXPECTED["stream"]["state"])
    assert [batch["id"] for batch in islice(stream, 7)] == EXPECTED["stream"]["next"]


def test_a_review_of_real_clips_keeps_every_decision(work_in):
    work_in(RELEASE)
    for _ in range(2):
        rows = tk.Review("review.json").apply(tk.Corpus(EXPECTED["corpus"]))
        assert [[r["id"], r["text"], r["start"], r["end"]] for r in rows] == EXPECTED["reviewed"]


def test_a_listening_test_that_was_left_halfway_goes_on(tmp_path):
    sentences = tk.Corpus({"id": ["a", "b", "c"], "text": "One."})
    levels = {"low": 0.25, "high": 0.5}
    voices = {k: tk.with_audio(sentences, [np.full(800, v)] * 3, 8000) for k, v in levels.items()}
    test = tk.compare(voices, file=shutil.copy(RELEASE / "answers.json", tmp_path))
    assert "2 of 3 sentences answered" in str(test)


def test_a_store_with_a_feature_added_later_opens_whole():
    """It holds six 440 Hz tones of 6, 8 ... 16 frames."""
    store = tk.open_store(V2 / "store")
    store.verify()
    assert store["samples"].tolist() == [256 * frames for frames in range(6, 17, 2)]
    for n, item in enumerate(store):
        assert store.tokenizer.decode(item["tokens"]) == item["text"] == "abé"[: 1 + n % 3]
        assert item["mel"].shape == (6 + 2 * n, 80) and item["mel"][3].argmax() == 11
        assert item["codes"].ravel().tolist() == list(range(6 + 2 * n))


def test_a_packed_and_prompted_run_resumes_as_it_went_on():
    saved = json.loads((V2 / "loader.json").read_bytes())
    data = tk.SpeechLMDataset(tk.open_store(V2 / "store"), prompt_by="speaker", codebook_size=16)
    loader = tk.Loader(data, max_frames=80, pack=True, seed=3)
    loader.load_state_dict(saved["state"])
    for part in "rest", "next epoch":
        assert [[batch["id"], batch["prompt_id"]] for batch in loader] == saved[part]


def test_a_review_file_keeps_its_cut(tmp_path):
    corpus = tk.Corpus({"id": ["a", "b"], "audio": "talk.wav", "start": [0, 2], "end": [2, 4]})
    [row] = tk.Review(shutil.copy(V2 / "review.json", tmp_path)).apply(corpus)
    assert (row["text"], row["start"], row["end"]) == ("Un café.", 0.25, 1.5)


def test_a_listening_test_keeps_its_answers(tmp_path):
    sentences = tk.Corpus({"id": ["a", "b", "c"], "text": "One."})
    levels = {"low": 0.25, "high": 0.5}
    voices = {k: tk.with_audio(sentences, [np.full(80, v)] * 3, 8000) for k, v in levels.items()}
    test = tk.compare(voices, file=shutil.copy(V2 / "answers.json", tmp_path))
    assert test.result == {"wins": {"low": 2, "high": 0}, "ties": 1, "p": 0.5}
