"""Notebook 12 on its own podcast and on the reader's audio, judged by its export."""

import numpy as np
import pytest
import soundfile

import ttskit as tk

pytestmark = pytest.mark.slow


def test_the_export_holds_the_host_and_follows_the_review(undrawn, tmp_path):
    choosing = undrawn("12")
    choosing.run_cells()
    dataset, demo = tmp_path / "outputs/choosing/demo/dataset", tk.demo_corpus()
    texts = list(tk.read_corpus(dataset)["text"])
    hosts = " ".join(demo[demo["speaker"] == "ljspeech"]["text"])
    assert len(set(texts)) == len(texts) >= 18 and all(text in hosts for text in texts)

    choosing.run("tk.Review(review).reject(chosen[1]['id'])")
    choosing.run(choosing.cells[choosing.find("chosen.export")])
    assert len(tk.read_corpus(dataset)) == len(texts) - 1


def test_one_voice_with_no_text(undrawn, tmp_path):
    demo = tk.demo_corpus(held_out=True)
    waves = [np.pad(demo.load_audio(i, 16_000)[0], 8_000) for i in range(1, 5)]
    soundfile.write(tmp_path / "my talk.wav", np.concatenate(waves), 16_000)
    undrawn("12", RECORDINGS="my talk.wav").run_cells()
    exported = tk.read_corpus(tmp_path / "outputs/choosing/my talk/dataset", text=False)
    assert exported["seconds"].sum() > 0.8 * demo[1:5]["seconds"].sum()
