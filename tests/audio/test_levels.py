import numpy as np
import pytest
import soundfile

from ttskit.audio import levels

RATE = 8000
TONE = (0.01 * np.sin(np.arange(RATE) * np.pi / 8)).astype(np.float32)  # RMS -43.01 dBFS
WAVE = np.pad(TONE, RATE // 2)


def level(wave, rate=RATE):
    return levels.speech_level(levels.frame_power(wave, rate)[0])


def clicked(wave, at, rate=RATE):
    wave = wave.copy()
    wave[at : at + rate // 200] = 0.95
    return wave


@pytest.mark.parametrize("offset", [0, 0.05])
@pytest.mark.parametrize("click", [None, 0, 1020, 8060, len(WAVE) - 40])
def test_pauses_an_offset_and_a_click_change_neither_level_nor_trim(offset, click):
    wave = (WAVE if click is None else clicked(WAVE, click)) + np.float32(offset)
    assert level(wave) == pytest.approx(-43.01, abs=0.01)
    np.testing.assert_array_equal(levels.trim(wave, RATE, 40), wave[3600:12400])
    louder = levels.set_level(wave, RATE, -23.01)
    assert louder.dtype == np.float32
    np.testing.assert_allclose(louder[2000:8000], 10 * WAVE[2000:8000], atol=1e-4)


def test_real_speech_has_the_rms_of_its_loud_frames(data):
    for path in sorted((data / "ljspeech/LJSpeech-1.1/wavs").iterdir())[:3]:
        wave, rate = soundfile.read(path, dtype="float32")
        power = np.square(wave[: len(wave) // 220 * 220].reshape(-1, 220)).mean(axis=1)
        rms = 10 * np.log10(power[power > power.max() / 1000].mean())
        for quiet in wave / 50, clicked(wave / 50, rate + 200, rate):
            assert level(quiet, rate) == pytest.approx(rms - 20 * np.log10(50), abs=0.2)


@pytest.mark.parametrize("wave", [np.zeros(RATE), np.full(RATE, 0.05), TONE[:3], TONE[:0]])
def test_a_wave_without_speech_is_left_alone(wave):
    assert level(wave) == -np.inf
    assert levels.trim(wave, RATE, 40) is wave and levels.set_level(wave, RATE, -23) is wave
