"""Notebook 11, on its own brief training and on the reader's voices."""

# ruff: noqa: F811
import pytest
import soundfile

import ttskit as tk
from tests.notebooks.conftest import CellError, run_forwards_then_backwards
from tests.notebooks.test_voice import rough  # noqa: F401

ANSWER = "[b.click() for b in test.widget.children[3].children[::3]]"  # "A is better", "Next"


def speech_in(folder, clips, pace=1.0):
    folder.mkdir()
    for i, clip in enumerate(clips):
        wave, rate = clips.load_audio(i)
        soundfile.write(folder / f"{clip['id']}.wav", wave, round(rate * pace))
        (folder / f"{clip['id']}.txt").write_text(clip["text"], encoding="utf-8")
    return folder.name


def until_the_test(opened):
    return opened.run_cells(0, opened.find("tk.compare(") + 1)


def test_it_runs_twice_keeps_its_answers_and_takes_a_checkpoint_beside_a_folder(rough, tmp_path):
    opened = rough("11", STEPS=10, SENTENCES=2)
    run_forwards_then_backwards(opened)
    opened.run(ANSWER)
    until_the_test(opened)  # trains again
    assert opened.value("str(test)") == "Listening test: 1 of 2 sentences answered."

    [checkpoint] = tmp_path.glob("outputs/evaluation/demo_*/voice.pt")
    true = speech_in(tmp_path / "true", tk.demo_corpus(held_out=True)[3:6])
    opened = rough("11", VOICES={"mine": str(checkpoint), "true": true})
    assert "true - mine" in until_the_test(opened)
    assert opened.value("len(ids)") == 3
    assert opened.value("results['true'].scores['mcd'].value") < 0.1
    assert opened.value("results['mine'].scores['mcd'].value") > 4


def test_two_folders_need_no_recordings_but_must_share_sentences(rough, tmp_path):
    clips = tk.demo_corpus()[:3]
    voices = {"a": speech_in(tmp_path / "a", clips), "b": speech_in(tmp_path / "b", clips[1:], 1.2)}
    opened = rough("11", VOICES=voices)
    assert "Set REFERENCE or ASR" in opened.run_cells()
    assert opened.value("str(test)") == "Listening test: 0 of 2 sentences answered."
    assert not list(tmp_path.glob("outputs/*/demo_*"))

    opened = rough("11", VOICES=voices, REFERENCE="a")
    opened.run(opened.cells[0] + "\nASR = lambda _: 'please shut the garden gate'")
    opened.run_cells(1, opened.find("tk.compare("))
    opened.run(opened.cells[-1])
    assert opened.value("list(results['b - a'].scores)") == ["wer", "cer", "mcd"]
    assert opened.value("[float(x) == 0 for x in results['b'].measures['wer']]") == [True, False]

    voices["b"] = speech_in(tmp_path / "c", tk.demo_corpus()[5:6])
    with pytest.raises(CellError, match="No id is in all"):
        rough("11", VOICES=voices).run_cells()
