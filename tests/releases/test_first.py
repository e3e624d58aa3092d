"""What the first release (4e16d0f) stored. Its clips are 440 Hz tones of 6, 8 ... 16 frames."""

import json
import shutil
from itertools import islice

import pyarrow as pa
import pytest

import ttskit as tk
from tests.releases.conftest import FIXTURES, relative_corpus

V1 = FIXTURES / "v1"
EXPECTED = json.loads((V1 / "objects/expected.json").read_bytes())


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


def test_a_review_file_keeps_its_decisions(tmp_path):
    corpus = tk.Corpus({"id": ["a", "b", "007", "d", "e"], "text": "Old."})
    reviewed = tk.Review(shutil.copy(V1 / "review.json", tmp_path)).apply(corpus)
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


def old_tones():
    """Return the corpus that `objects/prepared` was made from."""
    return relative_corpus({
        "id": [f"t{n}" for n in range(6)],
        "audio": [f"audio/t{n}.wav" for n in range(6)],
        "text": ["a", "ab", "abé"] * 2,
        "speaker": ["zo", "mo"] * 3,
        "score": [0.5, None, 1.5, 2.0, 2.5, 3.0],
        "words": [["w"] * n for n in range(6)],
        "vector": pa.array([[1.0, 0.0], [0.0, 1.0], *[[0.0, 0.0]] * 4], pa.list_(pa.float64(), 2)),
        "frames": [[6], [7, 1], [8, 1, 1], [12], [13, 1], [14, 1, 1]],
    })  # fmt: skip


def test_an_unchanged_prepare_takes_a_store_over_without_computing(work_in, monkeypatch):
    work_in(V1 / "objects")
    monkeypatch.setattr("torch.fft.rfft", None)  # which every mel needs
    corpus = old_tones()
    options = {"energy": True, "wave": True, "durations": "frames"}
    for _ in range(2):
        store = tk.prepare(corpus, "prepared", codec=Codec(), **options)
        assert store[2]["durations"].tolist() == [8, 1, 1] and len(store[2]["wave"]) == 2560
        cached = tk.prepare(corpus, dtype="float16", text="english")
        assert cached[5]["mel"].shape == (16, 80) and cached[5]["mel"][3].argmax() == 11
    tk.Loader(store, max_frames=32, pad_to=2, seed=3).load_state_dict(EXPECTED["loader state"])
