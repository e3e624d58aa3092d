"""Notebook 6, used as its prose invites. Training is cut short."""

import ast
import html
import shutil
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import soundfile

import ttskit as tk
from tests.notebooks.conftest import CellError, run_forwards_then_backwards
from tests.support import child_env

pytestmark = pytest.mark.slow

ESPEAK = find_spec("phonemizer") and find_spec("espeakng_loader")
LOOP, BOX = "Stopped and saved", "ipywidgets.Combobox"
SAVE, SCRIPT = "def cell_of", "subprocess.run("
# What the stop button does, at the start of a step.
INTERRUPT = """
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
            "import ttskit\n"
            "ttskit.griffin_lim = lambda mel_, **options: "
            "ttskit.features.inversion.griffin_lim(mel_, **options | {'iterations': 1})"
        )
        return opened[-1]

    yield open_notebook
    for each in opened[-1:]:  # none, if the test was skipped
        each.run("ttskit.griffin_lim = ttskit.features.inversion.griffin_lim")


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


def train(voice):
    """Run the cells up to the loop, and those that define and save the voice."""
    shown = voice.run_cells(0, voice.find(LOOP) + 1)
    for words in "def restore", "def synthesise", "class Voice", SAVE:
        shown += voice.run(voice.cells[voice.find(words)])
    return shown


def assert_checks_can_fail(opened, faults):
    """`faults` gives, for words of each assert's message, code that should make it fail."""
    nodes = [node for cell in opened.cells for node in ast.walk(ast.parse(cell))]
    messages = [ast.unparse(node.msg) for node in nodes if isinstance(node, ast.Assert)]
    assert [m for m in messages if not any(words in m for words in faults)] == []
    opened.run("_before = dict(globals())")
    for words, fault in faults.items():
        cell = opened.cells[opened.find(words)]
        code = fault.replace("CELL", cell) if "CELL" in fault else f"{fault}\n{cell}"
        with pytest.raises(CellError, match=f"AssertionError: .*{words}"):
            opened.run(code)
        opened.run("globals().update(_before)")


def test_every_cell_runs_twice_and_every_check_can_fail(rough, mine, tmp_path):
    voice = rough("06", **mine, FOLDER="my voices/first")
    run_forwards_then_backwards(voice)
    assert len(list(tmp_path.glob("my voices/first/mine_*/voice.pt"))) == 1
    assert voice.value("(len(history['train']), shipped)") == (10, False)

    (tmp_path / "broken.csv").write_text("audio,text\nnone.wav,Hello.\n", encoding="utf-8")
    tk.demo_corpus()[:2].write(tmp_path / "two.jsonl")
    voice.run("shipped = True")
    fake_voice = "import types\nvoice = types.SimpleNamespace({})"
    true_length = "np.zeros((int(held_out['seconds'][held_out['text'] == t][0] * RATE / HOP), 80))"
    faults = {
        "No clip of this corpus": "CELL\nusable_clips('broken.csv')",
        "Every clip is longer": "CELL\nMAX_FRAMES = 10\nusable_clips(CORPUS)",
        "No speaker is called": "CELL\nSPEAKER = 'ann'\none_voice(corpus)",
        "three sentences": "CORPUS = 'two.jsonl'",
        "do not cover the mel": "store = {1: {**item, 'mel': item['mel'][1:]}}",
        "repeat by its duration": "regulate = lambda x, durations: x",
        "was tracked at": "source = lambda pitch, real=source: real(pitch / 2)",
        "Padding leaks": "class Convolutions(Convolutions):\n"
        "    forward = lambda self, x, mask, real=Convolutions.forward: real(self, x, mask | True "
        "if mask.dtype == torch.bool else mask * 0 + 1)",
        "learnt less than it should": "",  # ten steps are too few
        "Averaging should help": "validate = lambda model: 1.0",
        "within a tenth": fake_voice.format("imagine=lambda text: [range(9)]"),
        "keep most of the true": fake_voice.format(f"imagine=lambda t: [{true_length}]")
        + "\npredicted = predicted * 0",
        "does not speak": "(folder / 'speak.py').write_text('raise SystemExit(1)')",
        "no voice in": "FOLDER = 'nowhere'",
        "pace should be about": fake_voice.format("speak=lambda text, pace=1: np.zeros(9)"),
        "lowered the error": "validate = lambda model: 1.0",
    }
    assert_checks_can_fail(voice, faults)


def test_the_checks_are_on_as_shipped(notebook):
    voice = notebook("06")
    voice.run(voice.cells[0] + "\nhistory = {'train': [0] * STEPS}")
    assert voice.run(voice.cells[voice.find("The checks below")]) == "The checks below are on.\n"


def test_an_interrupted_voice_speaks_and_resumes_to_end_as_an_unbroken_one(rough, mine):
    unbroken = rough("06", **mine, FOLDER="unbroken")
    unbroken.run_cells(0, unbroken.find(LOOP) + 1)
    losses = unbroken.value("history['train']")

    voice = rough("06", **mine)
    loop = voice.find(LOOP)
    voice.run_cells(0, loop)
    voice.run(INTERRUPT.format(3))
    shown = voice.run_cells(loop, voice.find(SCRIPT)) + voice.run(voice.cells[voice.find(BOX)])
    assert "saved at step 3" in shown and "The voice after 3 steps" in shown
    assert "step 3: " in typed(voice, "the tea")
    voice.run(voice.cells[loop])  # only the loop, so the box is still the old one
    assert voice.value("history['train']") == losses
    assert "step 10: " in typed(voice, "the sea")
    assert voice.value("signal.getsignal(signal.SIGINT) is signal.default_int_handler")


def test_a_voice_outlives_its_corpus_and_its_notebook(rough, mine, tmp_path):
    # As a booth records: 48 kHz, with silence around each take, in a folder.
    clips = tk.read_corpus(tmp_path / "mine.csv")
    waves = [np.pad(clips.load_audio(i)[0], 9000) for i in range(len(clips))]
    tk.with_audio(clips, waves, 22_050).export(tmp_path / "takes", sample_rate=48_000)
    train(rough("06", **mine | {"CORPUS": "takes"}))
    [folder] = tmp_path.glob("outputs/voice/*")

    (tmp_path / "takes").rename(tmp_path / "renamed")
    voice = rough("06", **mine | {"CORPUS": "renamed"})
    voice.run_cells(0, voice.find(LOOP))
    voice.run(INTERRUPT.format(1))  # any step of training would be reported
    assert "Stopped" not in voice.run(voice.cells[voice.find(LOOP)])
    assert list(tmp_path.glob("outputs/voice/*")) == [folder]

    shutil.rmtree(tmp_path / "renamed")
    voice = rough("06")  # a restart
    voice.run(voice.cells[voice.find(BOX)])
    voice.run("box.value = 'the tea'; save_button.click(); save_button.click()")
    assert f"Saved as outputs/voice/{folder.name}/spoken_2.wav" in voice.value("player.value")

    copy, empty = tmp_path / "a friend's copy", tmp_path / "empty"
    copy.mkdir()
    empty.mkdir()
    for name in "voice.pt", "voice.py", "speak.py":
        (folder / name).rename(copy / name)
    command = [sys.executable, copy / "speak.py", "the tea", "out.wav"]
    subprocess.run(command, cwd=empty, env=child_env(), check=True)
    wave, rate = soundfile.read(empty / "out.wav")
    assert rate == 22_050 and wave.std() > 1e-3
    assert len(wave) == soundfile.info(folder / "spoken_1.wav").frames


def test_a_vocoder_gets_the_mel_of_its_own_preset(rough, mine):
    voice = rough("06", **mine)
    train(voice)
    for preset, rate, bands in ("hifigan", 22_050, 80), ("vocos", 24_000, 100):
        voice.run(f"own = Voice(folder, lambda mel: torch.zeros(1, mel.shape[1]), {preset!r})")
        assert voice.value("(own.rate, own.speak('tea').shape)") == (rate, (bands,))


@pytest.mark.parametrize("language", [None, "en-us"])
def test_typed_text_is_spoken_and_what_is_left_out_is_named(rough, mine, language):
    if language and not ESPEAK:
        pytest.skip("phonemizer and espeakng-loader are not installed")
    voice = rough("06", **mine, LANGUAGE=language)
    shown = train(voice) + voice.run(voice.cells[voice.find(BOX)])
    assert f"We learn from {'phonemes' if language else 'letters'}" in shown
    assert voice.value("box.continuous_update") is False
    for mark in ";", '"', "“", "(", "[", "{", "<":
        shown = typed(voice, f"the {mark}tea")
        assert "<audio autoplay" in shown and ("tea" in shown) != bool(language)
        # eSpeak reads some marks aloud or as a pause, so only letters lose every one.
        assert language or f"(left out: {mark})" in shown
    assert "(left out: : ;)" in typed(voice, "tea; the sea: tea")
    assert "left out" not in typed(voice, "the tea")
    assert "knows no letter" in typed(voice, ";") and "<audio" not in typed(voice, ";")
    voice.run("box.value = ''; player.value = ''; speak_button.click()")
    assert "<audio" in voice.value("player.value")


def test_the_twi_speaker_is_learnt_from_letters_and_speaks_a_typed_line(rough, data):
    voice = rough("06", CORPUS=str(data / "common_voice/tw"), STEPS=10)
    assert "We learn from letters" in train(voice)
    voice.run(voice.cells[voice.find(BOX)])
    assert voice.value("set(store['text']).isdisjoint(held_out['spelling'])")
    shown = typed(voice, "Ɛte sɛn? Mekɔ fie")
    assert "<audio" in shown and "ɛte|sɛn?|mekɔ|fie" in shown and "left out" not in shown


def test_a_clip_of_15_seconds_is_kept_and_a_longer_one_or_a_small_corpus_is_explained(
    rough, mine, tmp_path
):
    clips = tk.read_corpus(tmp_path / "mine.csv")
    rows = {"audio": list(clips["audio"]), "text": list(clips["text"])}
    unused = tk.demo_corpus(held_out=True)  # or the audit would find repeated audio
    for seconds, joined in (15, unused[:10]), (17, unused[10:20]):
        waves, rates = zip(*map(joined.load_audio, range(len(joined))))
        path = tmp_path / f"{seconds}.wav"
        soundfile.write(path, np.concatenate(waves)[: seconds * rates[0]], rates[0])
        rows["audio"].append(str(path))
        rows["text"].append(" ".join(joined["text"][: seconds // 2 - 1]))
    tk.Corpus(rows).write(tmp_path / "long.csv")
    voice = rough("06", CORPUS="long.csv")
    shown = voice.run_cells(0, voice.find("expect babble") + 1)
    assert "1 too long" in shown and "Raise MAX_FRAMES to keep clips of over 15 seconds" in shown
    assert "expect babble" in shown
