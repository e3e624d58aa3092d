"""Notebook 10 on its own recording and on the reader's, judged by the list that it exports."""

import csv

import numpy as np
import pytest
import soundfile

import ttskit as tk
from tests.notebooks.conftest import CellError, run_forwards_then_backwards


def exported(folder, name):
    """Return the texts in the Piper folder of a recording, each of which must have its audio."""
    [voice] = folder.glob(f"outputs/recording/{name}*/for_piper")
    with open(voice / "metadata.csv", encoding="utf-8", newline="") as file:
        texts = dict(csv.reader(file, delimiter="|"))
    assert {voice / path for path in texts} == set(voice.glob("wavs/*"))
    return list(texts.values())


def test_the_demo_runs_twice_and_the_export_follows_the_review(undrawn, tmp_path):
    recording = undrawn("10")
    run_forwards_then_backwards(recording)
    spoken, texts = (
        " ".join(tk.demo_corpus(held_out=True)["text"][1:40]),
        exported(tmp_path, "demo"),
    )
    assert len(texts) > 30 and all(text in spoken for text in texts)

    recording.run("explorer.review.reject(corpus[0]['id'])")
    recording.run_cells(export := recording.find("reviewed.export"), export + 1)
    assert exported(tmp_path, "demo") == texts[1:]
    with pytest.raises(CellError, match="ZeroDivisionError"):  # an export that fails costs nothing
        recording.run(recording.cells[export].replace("level_db=-23", "level_db=1 / 0"))
    assert exported(tmp_path, "demo") == texts[1:]

    for sabotage, cell, message in [
        (
            "corpus = corpus.with_columns(text=np.roll(corpus['text'], 1))",
            "Left out:",
            "wrong text",
        ),
        ("reported[:] = False", "worst = int(", "missed the fan"),
        ("starts['round 6'] = starts['round 0']", "agreement = [", "did not approach"),
        ("misfit = backwards", "backwards = learn(", "cannot tell"),
    ]:
        recording.run(sabotage)
        with pytest.raises(CellError, match=f"AssertionError.*{message}"):
            recording.run(recording.cells[recording.find(cell)])


def test_the_sonnet_goes_from_its_mp3_to_a_piper_folder(undrawn, data, tmp_path):
    folder = data / "recordings"
    files = {"RECORDING": str(folder / "sonnet.mp3"), "TEXT": str(folder / "sonnet.txt")}
    shown = undrawn("10", **files, LANGUAGE="en").run_cells()
    assert "uses the demo's sentences" not in shown
    script = (folder / "sonnet.txt").read_text(encoding="utf-8")
    texts = exported(tmp_path, "sonnet")
    assert all(text in " ".join(script.split()) for text in texts)
    assert len(" ".join(texts).split()) > 0.85 * len(script.split())


def test_a_recording_with_no_text_exports_what_the_reader_types(undrawn, tmp_path):
    demo = tk.demo_corpus(held_out=True)
    waves = [np.pad(demo.load_audio(i, 16_000)[0], 8_000) for i in range(1, 4)]
    soundfile.write(tmp_path / "my talk.wav", np.concatenate(waves), 16_000)
    recording = undrawn("10", RECORDING="my talk.wav")
    assert "Nothing to export yet" in recording.run_cells()

    recording.run(f"explorer.review.correct(corpus[0]['id'], {demo[1]['text']!r})")
    recording.run_cells(recording.find("reviewed.export"))
    assert exported(tmp_path, "my talk") == [demo[1]["text"]]

    soundfile.write(tmp_path / "my talk.wav", np.concatenate(waves[::-1]), 16_000)
    recording.run_cells(0, recording.find("corpus = tk.segment") + 1)
    recording.run("report = tk.audit(corpus)")
    recording.run_cells(explore := recording.find("tk.explore("), explore + 1)
    assert "Nothing to export yet" in recording.run(
        recording.cells[recording.find("reviewed.export")]
    )
    assert exported(tmp_path, "my talk") == [demo[1]["text"]]  # that of the first of this name


def test_a_mistyped_recording_is_named_at_once(undrawn, tmp_path):
    with pytest.raises(CellError, match=r"AssertionError: no tlak\.mp3, looking from"):
        undrawn("10", RECORDING="tlak.mp3").run_cells(0, 2)
    assert not (tmp_path / "outputs").exists()
