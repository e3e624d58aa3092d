"""The voice activity model, and the pauses that are found with it."""

import subprocess
import sys
from importlib.metadata import distribution, requires

import numpy as np
import pytest
import soundfile
import torch

import ttskit as tk
from ttskit import audio
from ttskit.audio import speech
from ttskit.audio.pauses import read_sounds

pytestmark = pytest.mark.slow
RATE = 16_000


def load(path):
    return audio.load(str(path), sample_rate=RATE)[0]


def sounds_of(wave, path, rate=RATE, **options):
    soundfile.write(path, wave, rate, "FLOAT")
    return read_sounds(str(path), [(None, None)], **options)[0]


@pytest.fixture(scope="module")
def sentence():
    return tk.demo_corpus().load_audio(0, RATE)[0]


@pytest.mark.filterwarnings("ignore:.*torch.jit.load")
def test_the_network_gives_what_sileros_own_does(sentence):
    path = distribution("silero-vad").locate_file("silero_vad/data/silero_vad.jit")
    wave = np.pad(sentence, 8_000)
    theirs = torch.jit.load(path).audio_forward(torch.from_numpy(wave)[None], RATE)[0].numpy()
    assert theirs.min() < 0.1 < 0.9 < theirs.max()
    np.testing.assert_allclose(speech._run_model(wave), theirs, atol=1e-4)


def test_the_model_leaves_torch_as_it_was():
    assert not [need for need in requires("silero-vad") if "audio" in need and "extra" not in need]
    program = """
import sys, numpy, torch
from ttskit.audio.speech import has_speech
torch.set_num_threads(3)
state = torch.get_rng_state()
has_speech(numpy.ones(9000), 8000)
assert torch.get_num_threads() == 3 and torch.equal(state, torch.get_rng_state())
assert "silero_vad" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(("gain", "rate"), [(1, 48_000), (1e-3, 16_000), (1, 8_000)])
def test_speech_is_found_at_any_level_and_rate(sentence, gain, rate):
    assert speech.has_speech(audio.resample(sentence * gain, RATE, rate), rate)


@pytest.mark.parametrize("size", [0, 1, 512, 40_000])
def test_silence_has_no_speech(size):
    assert not speech.has_speech(np.zeros(size, np.float32), RATE)


@pytest.mark.parametrize("name", ["hungarian_dance.ogg", "freesound_573577.wav"])
def test_music_and_noise_are_loud_but_no_speech(data, name):
    path = str(data / "sounds" / name)
    (sounds,), (by_level,) = (read_sounds(path, [(None, None)], each) for each in (True, False))
    assert not len(sounds.onsets) and np.diff(sounds.other).sum() > 0.9 * sounds.end
    assert len(by_level.onsets) and not len(by_level.other)
    assert not speech.has_speech(load(path), RATE)


def test_each_channel_is_heard_if_they_differ(sentence, tmp_path):
    slot = len(sentence) + RATE
    left, right = np.pad(sentence, (0, slot + RATE)), np.pad(sentence / 2, (slot, RATE))
    sounds = sounds_of(np.transpose([left, right]), tmp_path / "call.wav")
    first = sounds.onsets < slot / RATE - 0.5
    assert first.any()
    np.testing.assert_allclose(sounds.onsets[~first] - slot / RATE, sounds.onsets[first], atol=0.1)


def test_a_recording_shorter_than_a_frame_has_no_sounds(tmp_path):
    assert not len(sounds_of(np.full(50, 0.1), tmp_path / "blip.wav").onsets)


@pytest.mark.parametrize(("longest_pause", "music_db"), [(9, -10), (0.1, -99), (0.12, -10)])
def test_pauses_are_found_under_music_and_in_quick_talk(data, tmp_path, longest_pause, music_db):
    waves, words, most = [], [], int(longest_pause * RATE / 2)
    for path in sorted(data.glob("ljspeech/TextGrid/LJSpeech/*"))[:10]:
        wave, last = load(data / f"ljspeech/LJSpeech-1.1/wavs/{path.stem}.wav"), 0
        for start, end, word in tk.durations.read_textgrid(path)["words"]:
            if word:
                gap = wave[last : int(start * RATE)] if last else np.zeros(RATE // 2)
                waves += [gap[:most], gap[most:][-most:]]
                at, last = sum(map(len, waves)) / RATE, int(end * RATE)
                waves.append(wave[int(start * RATE) : last])
                words.append((at, at + end - start))
    wave, (starts, ends) = np.concatenate(waves), np.transpose(words)
    music = np.resize(load(data / "sounds/hungarian_dance.ogg")[: 42 * RATE], len(wave))
    wave += music * wave.std() / music.std() * 10 ** (music_db / 20)
    sounds = sounds_of(wave, tmp_path / "talk.wav")
    cuts = np.concatenate([sounds.starts, sounds.ends])[:, None]
    assert np.minimum(cuts - starts, ends - cuts).max() < 0.08  # seconds inside a word
    assert (sounds.ends - sounds.starts).max() < 15
    middles = (starts + ends)[:, None] / 2
    assert ((sounds.starts < middles) & (middles < sounds.ends)).any(axis=1).all()
