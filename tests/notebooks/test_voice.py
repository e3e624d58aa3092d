"""Notebook 6, used as its prose invites. Training is cut short."""

import html
from importlib.util import find_spec

import numpy as np
import pytest
import soundfile

import ttskit as tk
from tests.notebooks.conftest import CellError, run_forwards_then_backwards

ESPEAK = find_spec("phonemizer") and find_spec("espeakng_loader")
LOOP, BOX = "Stopped. Run this cell again", "ipywidgets.Combobox"
# What the stop button does, at the start of a step.
INTERRUPT = """
import signal

def losses(model, batch, real=losses, calls=itertools.count(1)):
    if model.training and next(calls) == {}:
        signal.raise_signal(signal.SIGINT)
    return real(model, batch)
"""


@pytest.fixture
def rough(undrawn):
    """`undrawn`, with one round of Griffin-Lim, since nobody listens."""
    opened = []

    def open_notebook(number, **parameters):
        opened.append(undrawn(number, **parameters))
        opened[-1].run(
            "import functools, ttskit\n"
            "ttskit.griffin_lim = functools.partial(ttskit.griffin_lim, iterations=1)"
        )
        return opened[-1]

    yield open_notebook
    opened[-1].run("ttskit.griffin_lim = ttskit.features.inversion.griffin_lim")


@pytest.fixture
def mine(tmp_path):
    """Parameters for a quick run on 16 short clips, of no stated language."""
    demo = tk.demo_corpus()
    clips = demo[(demo["speaker"] == "ljspeech") & (demo["seconds"] < 2.5)][:16]
    tk.Corpus({"audio": clips["audio"], "text": clips["text"]}).write(tmp_path / "mine.csv")
    return {"CORPUS": "mine.csv", "MAX_FRAMES": 250, "STEPS": 10}


def typed(voice, text):
    """Return what shows when the box's text arrives, as it does on Enter."""
    voice.run(f"box.value = {text!r}")
    return html.unescape(voice.value("player.value"))


def test_every_cell_runs_twice_and_a_new_folder_is_made(rough, tmp_path):
    voice = rough("06", STEPS=10, FOLDER="my voices/first")
    run_forwards_then_backwards(voice)
    assert len(list(tmp_path.glob("my voices/first/demo_*/voice.pt"))) == 1
    assert voice.value("len(history['train'])") == 10


def test_200_steps_can_be_interrupted_heard_and_resumed(rough):
    voice = rough("06", STEPS=200)
    loop = voice.find(LOOP)
    voice.run_cells(0, loop)
    voice.run(INTERRUPT.format(103))
    shown = voice.run_cells(loop)
    assert "resume from step 100" in shown and "100 steps took" in shown and "<audio" in shown
    before = voice.value("history['train']")
    assert "200 steps took" in voice.run_cells(loop)
    assert voice.value("history['train'][:100]") == before
    assert voice.value("history['val'][200] < history['val'][100] < history['val'][0]")


def test_a_resumed_run_ends_as_an_unbroken_one_and_is_not_trained_again(rough, mine):
    def train(folder, stop=0):
        voice = rough("06", **mine | {"STEPS": 104, "FOLDER": folder})
        voice.run_cells(0, voice.find(LOOP))
        voice.run(INTERRUPT.format(stop))
        shown = voice.run(voice.cells[voice.find(LOOP)])
        return "Stopped" in shown, voice.value("history['train']")

    _, unbroken = train("unbroken")
    assert train("broken", stop=102) == (True, unbroken[:100])
    assert train("broken", stop=5) == (False, unbroken)  # only four steps were left
    assert train("broken", stop=1) == (False, unbroken)


def test_it_speaks_after_an_interrupt_before_the_first_hundred_steps(rough, mine):
    voice = rough("06", **mine)
    voice.run_cells(0, voice.find(LOOP))
    voice.run(INTERRUPT.format(2))
    shown = voice.run_cells(voice.find(LOOP))
    assert "resume from step 0" in shown and "<audio" in shown


@pytest.mark.parametrize("language", [None, "en-us"])
def test_typed_text_is_spoken_and_what_is_left_out_is_named(rough, mine, language):
    if language and not ESPEAK:
        pytest.skip("phonemizer and espeakng-loader are not installed")
    voice = rough("06", **mine, LANGUAGE=language)
    shown = voice.run_cells(0, voice.find(BOX) + 1)
    assert f"We learn from {'phonemes' if language else 'letters'}" in shown
    assert voice.value("box.continuous_update") is False
    for mark in ";", ":", '"', "“", "(", ")", "[", "]", "{", "<":
        shown = typed(voice, f"the {mark}tea")
        assert "<audio autoplay" in shown and ("tea" in shown) != bool(language)
        # eSpeak reads some marks aloud or as a pause, so only letters lose every one.
        assert language or f"(left out: {mark})" in shown
    assert "(left out: : ;)" in typed(voice, "tea; the sea: tea")
    assert "left out" not in typed(voice, "the tea")
    assert "knows no letter" in typed(voice, ";") and "<audio" not in typed(voice, ";")
    voice.run("box.value = ''; player.value = ''; button.click()")
    assert "<audio" in voice.value("player.value")


def test_the_twi_speaker_is_learnt_from_letters_and_speaks_a_typed_line(rough, data):
    voice = rough("06", CORPUS=str(data / "common_voice/tw"), STEPS=10)
    assert "We learn from letters" in voice.run_cells()
    seventh = tk.read_corpus(data / "common_voice/tw")[::7]
    assert voice.value("list(voice.held_out['id'])") == list(seventh["id"]) and len(seventh) == 30
    assert voice.value("set(store['text']).isdisjoint(held_out['spelling'])")
    shown = typed(voice, "Ɛte sɛn? Mekɔ fie")
    assert "<audio" in shown and "ɛte|sɛn?|mekɔ|fie" in shown and "left out" not in shown


def test_a_clip_of_15_seconds_is_kept_and_a_longer_one_or_a_small_corpus_is_explained(
    rough, mine, tmp_path
):
    clips = tk.read_corpus(tmp_path / "mine.csv")
    waves, rates = zip(*map(clips.load_audio, range(len(clips))))
    rows = {"audio": list(clips["audio"]), "text": list(clips["text"])}
    for seconds in 15, 17:
        path = tmp_path / f"{seconds}.wav"
        soundfile.write(path, np.concatenate(waves)[: seconds * rates[0]], rates[0])
        rows["audio"].append(str(path))
        rows["text"].append(" ".join(clips["text"][: seconds // 2]))
    tk.Corpus(rows).write(tmp_path / "long.csv")
    voice = rough("06", CORPUS="long.csv")
    shown = voice.run_cells(0, voice.find("expect babble") + 1)
    assert "1 too long" in shown and "Raise MAX_FRAMES to keep clips of over 15 seconds" in shown
    assert "expect babble" in shown


def test_a_wrong_speaker_or_too_few_clips_are_explained(rough, mine, tmp_path):
    with pytest.raises(CellError, match="No speaker is called 'ann'"):
        rough("06", **mine, SPEAKER="ann").run_cells()
    tk.demo_corpus()[:2].write(tmp_path / "two.jsonl")
    with pytest.raises(CellError, match="three sentences"):
        rough("06", CORPUS="two.jsonl").run_cells()
