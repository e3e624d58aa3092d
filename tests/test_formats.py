"""What the present formats hold must open for ever. Never regenerate `fixtures/v2`."""

import json
import shutil
from pathlib import Path

import numpy as np

import ttskit as tk

V2 = Path(__file__).parent / "fixtures/v2"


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


def test_a_review_file_keeps_its_cut():
    corpus = tk.Corpus({"id": ["a", "b"], "audio": "talk.wav", "start": [0, 2], "end": [2, 4]})
    [row] = tk.Review(V2 / "review.json").apply(corpus)
    assert (row["text"], row["start"], row["end"]) == ("Un café.", 0.25, 1.5)


def test_a_listening_test_keeps_its_answers(tmp_path):
    sentences = tk.Corpus({"id": ["a", "b", "c"], "text": "One."})
    levels = {"low": 0.25, "high": 0.5}
    voices = {k: tk.with_audio(sentences, [np.full(80, v)] * 3, 8000) for k, v in levels.items()}
    test = tk.compare(voices, file=shutil.copy(V2 / "answers.json", tmp_path))
    assert test.result == {"wins": {"low": 2, "high": 0}, "ties": 1, "p": 0.5}
