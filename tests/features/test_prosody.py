import numpy as np
import pytest

from ttskit.errors import DataError
from ttskit.features import prosody
from ttskit.features.mel import PRESETS, MelConfig, log_mel, min_samples


def glide_errors(preset, first, last):
    """Return the relative pitch error in each inner frame of a one-second harmonic glide."""
    mel = MelConfig.preset(preset)
    t = np.arange(mel.sample_rate) / mel.sample_rate
    phase = 2 * np.pi * (first * t + (last - first) * t**2 / 2)
    found = prosody.pitch(sum(0.2 / k * np.sin(k * phase) for k in range(1, 9)), mel)
    centres = (np.arange(len(found)) + (0 if mel.center else 0.5)) * mel.hop_length
    return abs(found / (first + (last - first) * centres / mel.sample_rate) - 1)[4:-4]


@pytest.mark.parametrize("preset", ["hifigan", "tacotron2", "fastspeech", "whisper", "bigvgan_44k"])
@pytest.mark.parametrize("ends", [(80, 160), (300, 120), (200, 600)])
def test_pitch_follows_glides(preset, ends):
    pytest.importorskip("parselmouth")
    errors = glide_errors(preset, *ends)
    assert errors.max() < 0.01
    assert np.median(errors) < 0.002  # half a frame of shift would give 0.004 or more


@pytest.mark.parametrize("preset", PRESETS)
def test_one_value_for_each_mel_frame(preset):
    pytest.importorskip("parselmouth")
    mel = MelConfig.preset(preset)
    rng = np.random.default_rng(0)
    for samples in [min_samples(mel), *(8 * mel.hop_length + np.array([-1, 0, 1, 100]))]:
        wave = rng.normal(0, 0.1, samples)
        frames = len(log_mel(wave, mel.sample_rate, mel=mel))
        assert prosody.pitch(wave, mel).shape == prosody.energy(wave, mel).shape == (frames,)


def test_silence_and_noise_are_unvoiced():
    pytest.importorskip("parselmouth")
    tone = 0.3 * np.sin(2 * np.pi * 200 * np.arange(5120) / 22_050)
    noise = np.random.default_rng(0).normal(0, 0.1, 5120)
    found = prosody.pitch(np.concatenate([0 * tone, tone, noise]), MelConfig())
    assert found.dtype == np.float32
    assert not found[:18].any() and not found[42:].any()
    np.testing.assert_allclose(found[22:38], 200, rtol=0.002)
    assert not prosody.pitch(0 * tone, MelConfig()).any()


@pytest.mark.slow
def test_energy_is_the_norm_of_the_spectrum():
    librosa = pytest.importorskip("librosa")
    wave = np.random.default_rng(0).normal(0, 0.1, 40_000).astype(np.float32)
    spectrum = librosa.stft(wave, n_fft=1024, hop_length=256, pad_mode="reflect")
    found = prosody.energy(wave, MelConfig.preset("tacotron2"))
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, np.linalg.norm(spectrum, axis=0), rtol=1e-4)


def test_a_short_clip_is_named():
    with pytest.raises(DataError, match="too short"):
        prosody.energy(np.zeros(1), MelConfig())


def test_token_means():
    values, durations = np.array([1.0, 0, 5, 0, 8]), np.array([0, 3, 1, 1, 0])
    assert prosody.token_means(values, durations).tolist() == [0, 2, 0, 8, 0]
    assert prosody.token_means(values, durations, skip_zeros=True).tolist() == [0, 3, 0, 8, 0]
