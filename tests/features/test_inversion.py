import numpy as np
import pytest
import soundfile
import torch

import ttskit as tk
from ttskit.features.mel import PRESETS, expand


@pytest.fixture(scope="module")
def speech():
    return soundfile.read(tk.demo_corpus()[1]["audio"], dtype="float32")


def distance(features, wave, config):
    """Return the relative error of the wave's mel magnitudes."""
    again = tk.log_mel(wave, config.sample_rate, mel=config)
    wanted, found = (expand(x, config) ** (1 / config.power) for x in (features, again))
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_gives_back_its_mel_and_level(speech, preset):
    features = tk.log_mel(*speech, mel=preset)
    wave = tk.griffin_lim(features, mel=preset)
    assert wave.dtype == np.float32
    assert distance(features, wave, PRESETS[preset]) < 0.08
    assert wave.std() == pytest.approx(speech[0].std(), rel=0.15)


@pytest.mark.parametrize("samples", [21_000, 30_000])
def test_a_start_keeps_its_pitch_and_takes_the_mels_level(samples):
    noise = 0.05 * np.random.default_rng(0).standard_normal(22_050)
    pulses = (np.arange(samples) % 100 == 0).astype(float)
    wave = tk.griffin_lim(tk.log_mel(noise, 22_050), start=pulses, iterations=0)
    assert len(wave) == 22_016 and wave.std() == pytest.approx(0.05, rel=0.5)
    likeness = [wave[:20_000] @ wave[shift : shift + 20_000] for shift in range(50, 150)]
    assert 50 + np.argmax(likeness) == 100


@pytest.mark.slow
def test_it_comes_nearer_than_librosa(speech):
    librosa = pytest.importorskip("librosa")
    config = PRESETS["tacotron2"]
    features = tk.log_mel(*speech, mel=config)[:60]
    linear = librosa.feature.inverse.mel_to_stft(np.exp(features.T), n_fft=1024, power=1, fmax=8000)
    theirs = librosa.griffinlim(linear, n_iter=32, hop_length=256, random_state=0)
    ours = tk.griffin_lim(features, mel=config, iterations=32)
    assert distance(features, ours, config) < distance(features, theirs, config)


def test_a_model_output_gives_the_same_wave(speech):
    features = tk.log_mel(*speech)[:20]
    output = torch.tensor(features, requires_grad=True).double()
    np.testing.assert_array_equal(tk.griffin_lim(output), tk.griffin_lim(features))


@pytest.mark.parametrize("frames", [1, 30])
def test_silence_stays_silent(frames):
    wave = tk.griffin_lim(np.full((frames, 80), tk.MelConfig().silence))
    assert len(wave) == 256 * frames and abs(wave).max() < 1e-3


@pytest.mark.parametrize("shape", [(80, 50), (2, 50, 80), (0, 80)])
def test_a_wrong_shape_is_named(shape):
    with pytest.raises(tk.DataError, match=r"not \(frames, 80\)"):
        tk.griffin_lim(np.zeros(shape))


@pytest.mark.parametrize("value", [np.nan, 1000.0])
def test_impossible_values_are_named(value):
    with pytest.raises(tk.DataError, match="NaN or far too large"):
        tk.griffin_lim(np.full((5, 80), value))


@pytest.mark.parametrize("hop", [255, 300])
def test_a_config_of_your_own(speech, hop):
    config = tk.MelConfig(hop_length=hop, win_length=800)
    features = tk.log_mel(*speech, mel=config)
    assert distance(features, tk.griffin_lim(features, mel=config), config) < 0.08
