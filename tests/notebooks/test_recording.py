"""Notebook 10 on its own recording and on the reader's, judged by the list that it exports."""

import csv

import numpy as np
import pytest
import soundfile

import ttskit as tk
from tests.notebooks.conftest import CellError, run_forwards_then_backwards
from tests.support import need_model


def exported(folder, name):
    """Return the texts in the Piper folder of a recording, each of which must have its audio."""
    voice = folder / "outputs/recording" / name / "for_piper"
    with open(voice / "metadata.csv", encoding="utf-8", newline="") as file:
        texts = dict(csv.reader(file, delimiter="|"))
    assert {voice / path for path in texts} == set(voice.glob("wavs/*"))
    return list(texts.values())


def test_the_demo_runs_twice_and_the_export_follows_the_review(undrawn, tmp_path):
    recording = undrawn("10")
    run_forwards_then_backwards(recording)
    spoken = list(tk.demo_corpus(held_out=True)["text"])
    assert exported(tmp_path, "demo") == spoken[1:40]  # the first has no subtitle

    recording.run("explorer.review.reject(corpus[0]['id'])")
    recording.run_cells(recording.find("reviewed.export"))
    assert exported(tmp_path, "demo") == spoken[2:40]


def test_the_sonnet_goes_from_its_mp3_to_a_piper_folder(undrawn, data, tmp_path):
    folder, asr = data / "recordings", need_model("openai/whisper-tiny")
    files = {"RECORDING": str(folder / "sonnet.mp3"), "TEXT": str(folder / "sonnet.txt")}
    shown = undrawn("10", **files, ASR=asr, LANGUAGE="en").run_cells()
    assert "uses the demo's sentences" not in shown
    script = (folder / "sonnet.txt").read_text(encoding="utf-8")
    assert " ".join(exported(tmp_path, "sonnet")).split() == script.split()


def test_a_recording_with_no_text_exports_what_the_reader_types(undrawn, tmp_path):
    demo = tk.demo_corpus(held_out=True)
    waves = [np.pad(demo.load_audio(i, 16_000)[0], 8_000) for i in range(1, 4)]
    soundfile.write(tmp_path / "my talk.wav", np.concatenate(waves), 16_000)
    recording = undrawn("10", RECORDING="my talk.wav")
    assert "Nothing to export yet" in recording.run_cells()

    recording.run(f"explorer.review.correct(corpus[0]['id'], {demo[1]['text']!r})")
    recording.run_cells(recording.find("reviewed.export"))
    assert exported(tmp_path, "my talk") == [demo[1]["text"]]


def test_a_mistyped_recording_is_named_at_once(undrawn, tmp_path):
    with pytest.raises(CellError, match=r"AssertionError: no tlak\.mp3, looking from"):
        undrawn("10", RECORDING="tlak.mp3").run_cells(0, 2)
    assert not (tmp_path / "outputs").exists()
