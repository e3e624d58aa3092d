"""Notebook 11, on its own brief training and on the reader's voices."""

# ruff: noqa: F811
import shutil

import pytest
import soundfile

import ttskit as tk
from tests.notebooks.conftest import CellError, run_forwards_then_backwards
from tests.notebooks.test_voice import assert_checks_can_fail, rough, train  # noqa: F401

pytestmark = pytest.mark.slow

ANSWER = """
players, buttons = test.widget.children[2:4]
players.heard = True
[button.click() for button in buttons.children[::3]]  # "A is better", "Next"
"""


def speech_in(folder, clips, pace=1.0):
    folder.mkdir()
    for i, clip in enumerate(clips):
        wave, rate = clips.load_audio(i)
        soundfile.write(folder / f"{clip['id']}.wav", wave, round(rate * pace))
        (folder / f"{clip['id']}.txt").write_text(clip["text"], encoding="utf-8")
    return folder.name


def until_the_test(opened):
    return opened.run_cells(0, opened.find("tk.compare(") + 1)


def test_it_runs_twice_keeps_its_answers_and_every_check_can_fail(rough, tmp_path):
    opened = rough("11", STEPS=10, SENTENCES=2)
    shown = until_the_test(opened)
    assert "<audio" not in shown and "early" not in shown and "late," not in shown
    opened.run(ANSWER)
    run_forwards_then_backwards(opened)  # trains again
    assert opened.value("str(test)") == "Listening test: 1 of 2 sentences answered."

    opened.run("import types\nshipped = True")
    score = "types.SimpleNamespace(scores={{'mcd': types.SimpleNamespace(low={}, high={})}})".format
    faults = {
        "must name two voices": "VOICES = {'one': 'folder'}",
        "two shared ids or more": "SENTENCES = 1",
        "nearer to the recordings": f"results = dict.fromkeys('abc', {score(-1, 1)})",
        "narrow the interval": f"results = dict.fromkeys('abc', {score(-2, -1)})",
        "should cost little": "distances = distances | {'half the speed': 99}",
        "Pitch should count": "distances = distances | {'no pitch': 99}",
        "One wrong word": "tk = types.SimpleNamespace(evaluate=tk.evaluate, "
        "demo_corpus=lambda real=tk.demo_corpus: real()[1:])",
        "hear the speaker": "tk = types.SimpleNamespace(**vars(tk) | "
        "{'log_mel': lambda *_, **__: np.eye(2)[:1]})",
    }
    assert_checks_can_fail(opened, faults)


def test_the_checks_are_on_as_shipped(notebook):
    opened = notebook("11")
    opened.run(opened.cells[0] + "\nsteps = [0, STEPS]")
    assert opened.run(opened.cells[opened.find("The checks on")]).endswith("are on.\n")


def test_voices_saved_before_and_after_a_clip_was_removed_share_sentences(rough, tmp_path):
    demo = tk.demo_corpus()
    clips = demo[(demo["speaker"] == "ljspeech") & (demo["seconds"] < 2.5)][:28]
    voices, held_out = {}, {}
    for name, rows in ("all", clips), ("fewer", clips[1:]):
        rows.with_columns(durations=None).export(tmp_path / name)
        voice = rough("06", CORPUS=name, MAX_FRAMES=250, STEPS=2)
        train(voice)
        voices[name], held_out[name] = voice.value("(str(folder), held_out['id'].tolist())")
        shutil.rmtree(tmp_path / name)
    assert held_out["fewer"] == [id for id in held_out["all"] if id != clips[0]["id"]]

    opened = rough("11", VOICES=voices)
    shown = opened.run_cells(0, opened.find("def draw("))
    assert "fewer - all" in shown and "nan" not in shown
    assert opened.value("ids") == held_out["fewer"]

    true = speech_in(tmp_path / "true", clips)
    opened = rough("11", VOICES={"mine": voices["all"] + "/step_0.pt", "true": true})
    opened.run_cells(0, opened.find("def draw("))
    assert opened.value("results['true'].scores['mcd'].value") < 1
    assert opened.value("results['mine'].scores['mcd'].value") > 4

    shutil.rmtree(tmp_path / voices["all"] / "held_out")
    with pytest.raises(CellError, match="has no held_out. Set REFERENCE"):
        rough("11", VOICES=voices).run_cells()
    (tmp_path / voices["all"] / "voice.py").unlink()
    with pytest.raises(CellError, match="has no voice.py. Run notebook 6"):
        rough("11", VOICES=voices).run_cells()


def test_two_folders_need_no_recordings_but_must_share_sentences(rough, tmp_path):
    clips = tk.demo_corpus()[:3]
    voices = {"a": speech_in(tmp_path / "a", clips), "b": speech_in(tmp_path / "b", clips[1:], 1.2)}
    opened = rough("11", VOICES=voices)
    assert "Set REFERENCE or ASR" in opened.run_cells(0, opened.find("def blurred"))
    assert opened.value("str(test)") == "Listening test: 0 of 2 sentences answered."
    assert not list(tmp_path.glob("outputs/*/demo_*"))

    opened = rough("11", VOICES=voices, REFERENCE="a")
    opened.run(opened.cells[0] + "\nASR = lambda _: 'please shut the garden gate'")
    opened.run_cells(1, opened.find("def draw("))
    opened.run(opened.cells[-1])
    assert opened.value("list(results['b - a'].scores)") == ["wer", "cer", "mcd"]
    assert opened.value("[float(x) == 0 for x in results['b'].measures['wer']]") == [True, False]

    voices["b"] = speech_in(tmp_path / "c", tk.demo_corpus()[5:6])
    with pytest.raises(CellError, match="two shared ids or more, and have 0"):
        rough("11", VOICES=voices).run_cells()
