"""What the first release (4e16d0f) offered and stored must work for ever.

That commit's code made everything in `fixtures/v1`. Never regenerate it. The paths inside the
pickles are relative to `fixtures/v1/objects`, whose clips are 440 Hz tones of 6, 8 ... 16 frames.
"""

import json
import os
import pickle
import re
import shutil
from itertools import islice
from pathlib import Path

import pytest

import ttskit as tk
from tests.test_interface import interface

V1 = Path(__file__).parent / "fixtures/v1"
EXPECTED = json.loads((V1 / "objects/expected.json").read_bytes())


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Work in a copy of the samples. Call it for the object in a pickle."""
    monkeypatch.chdir(shutil.copytree(V1 / "objects", tmp_path / "objects"))
    return lambda name: pickle.loads(Path(f"{name}.pickle").read_bytes())


def test_every_name_and_argument_is_still_there():
    def parse(lines):
        found = (re.fullmatch(r"(.+?)(?:\((?!\)\.)(.*)\))?", line).groups() for line in lines)
        return {name: arguments.split(", ") if arguments else [] for name, arguments in found}

    now = parse(interface())
    for name, old in parse((V1 / "interface.txt").read_text("utf-8").splitlines()).items():
        by_position = old[: old.index("*")] if "*" in old else [a for a in old if "*" not in a]
        assert now[name][: len(by_position)] == by_position and set(old) <= set(now[name]), name


def test_a_store_opens_whole():
    """It holds six 440 Hz tones of 6, 8 ... 16 frames, whose shards lie in reverse order."""
    store = tk.open_store(V1 / "store")
    store.verify()
    assert len(store) == 6 and store.recipe["speakers"] == ["mo", "zo"]
    assert tk.MelConfig(**store.recipe["mel"]) == tk.MelConfig.preset("hifigan")
    assert store.pad_values == {"mel": pytest.approx(-11.51, abs=0.01)}
    for n, item in enumerate(store):
        assert (item["id"], item["words"], item["keep"]) == (f"t{n}", ["w"] * n, n % 2 == 0)
        assert store.tokenizer.decode(item["tokens"]) == item["text"] == "abé"[: 1 + n % 3]
        assert item["speaker_id"] == 1 - n % 2
        assert item["mel"].shape == (6 + 2 * n, 80) and item["mel"][3].argmax() == 11
        assert item["codes"].ravel().tolist() == list(range(6 + 2 * n))


def test_a_loader_state_resumes_as_its_run_went_on():
    saved = json.loads((V1 / "loader.json").read_bytes())
    loader = tk.Loader(tk.open_store(V1 / "store"), max_frames=32, seed=3)
    loader.load_state_dict(saved["state"])
    assert [batch["id"] for batch in loader] == saved["rest"]
    assert [batch["id"] for batch in loader] == saved["next epoch"]


def test_a_stream_state_resumes_as_its_run_went_on():
    saved = json.loads((V1 / "stream.json").read_bytes())
    stream = tk.TextStream(V1 / "text.txt", "bytes", max_tokens=22)
    stream.load_state_dict(saved["state"])
    assert [batch["id"] for batch in islice(stream, 6)] == saved["rest"]


def test_a_review_file_keeps_its_decisions():
    corpus = tk.Corpus({"id": ["a", "b", "007", "d", "e"], "text": "Old."})
    reviewed = tk.Review(V1 / "review.json").apply(corpus)
    assert reviewed["id"].tolist() == ["a", "007", "d", "e"]
    assert reviewed["text"].tolist() == ["Old.", "Un café, s’il vous plaît.", "Four.", "Old."]


def test_a_split_holds_out_the_same_rows(tmp_path):
    rows = [{"id": f"clip{n}", "text": "a", "speaker": f"s{n % 12}"} for n in range(60)]
    corpus = tk.Corpus({name: [row[name] for row in rows] for name in rows[0]})
    for data in corpus, tk.write_store(tmp_path, rows):
        assert data.split(0.2)[1]["id"].tolist() == EXPECTED["val"]
        assert data.split(0.2, seed=7)[1]["id"].tolist() == EXPECTED["val of seed 7"]
        assert sorted(set(data.split(0.3, by="speaker")[1]["speaker"])) == EXPECTED["val speakers"]


class Codec:
    sample_rate, cache_key = 22_050, "count"

    def __call__(self, waves):
        raise AssertionError("the codes are stored already")


def test_an_unchanged_prepare_adopts_a_store_without_computing(load, monkeypatch):
    for path in Path("audio").iterdir():  # the size and time that were seen, but nothing to decode
        path.write_bytes(bytes(path.stat().st_size))
        os.utime(path, (10**9, 10**9))
    monkeypatch.setenv("TTSKIT_CACHE", "cache")
    corpus, options = load("corpus"), {"energy": True, "wave": True, "durations": "frames"}
    for _ in range(2):
        store = tk.prepare(corpus, "prepared", codec=Codec(), **options)
        assert store.fingerprint == EXPECTED["fingerprint"]
        assert store[2]["durations"].tolist() == [8, 1, 1] and len(store[2]["wave"]) == 2560
        cached = tk.prepare(corpus, dtype="float16", text="english")
        assert cached.fingerprint == EXPECTED["cached fingerprint"]
        assert cached[5]["mel"].shape == (16, 80) and cached[5]["mel"][3].argmax() == 11
    assert load("selection")["id"].tolist() == ["t4", "t1", "t2"]
    tk.Loader(store, max_frames=32, pad_to=2, seed=3).load_state_dict(EXPECTED["loader state"])
