import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace

import numpy as np
import pytest
import soundfile
import torch

import ttskit as tk
from ttskit.features.mel import PRESETS, resolve_mel

# What each model's own mel function gives for `probe`: the shape, then the mean, the entries
# (0, 0), (1, 10), (30, 40), (55, 70) and (-1, -1), and the mean for a probe 60 dB quieter.
UPSTREAM = {
    "hifigan": ((86, 80), [-2.1872, 0.0112, -1.7854, -1.7153, -2.0539, -1.7377, -9.0947]),
    "tacotron2": ((87, 80), [-2.1854, 0.1755, -1.3755, -1.2703, -2.1395, -1.7724, -9.0932]),
    "vits": ((86, 80), [-2.1870, 0.0325, -1.7819, -1.6821, -1.5599, -1.5741, -8.9548]),
    "bigvgan_22k": ((86, 80), [-2.1870, 0.0325, -1.7819, -1.6821, -1.5599, -1.5741, -9.0945]),
    "bigvgan_24k": ((93, 100), [-2.2890, -0.0678, -1.5896, -1.5520, -2.0675, -1.8770, -9.1965]),
    "bigvgan_44k": ((86, 128), [-1.8482, 0.5442, -0.9347, -1.7523, -1.4151, -1.3674, -8.7558]),
    "vocos": ((94, 100), [2.1604, 3.1081, 0.8413, 1.9502, 2.3072, 3.8952, -4.7474]),
    "speecht5": ((63, 80), [-0.8099, 0.2635, -0.7649, -1.0846, -0.8977, -0.5615, -3.8099]),
    "parallel_wavegan": ((87, 80), [-0.9480, 0.1864, -0.6283, -0.5069, -0.9538, -0.7952, -3.9480]),
    "coqui": ((87, 80), [0.8817, 2.5370, 1.5852, 1.2384, 1.1924, 1.2433, -3.7913]),
    "fastspeech": ((81, 80), [0.6101, 0.5697, 0.5612, 0.6501, 0.7328, 0.7784, 0.0488]),
    "whisper": ((100, 80), [0.6951, 1.2366, 0.7545, 0.8144, 0.6092, 0.7574, -0.8049]),
}
# Rate, n_fft, hop, window, bands, fmin, fmax, reflected samples, epsilon and floor.
SETTINGS = {
    "hifigan": (22050, 1024, 256, 1024, 80, 0, 8000, 384, 1e-9, 1e-5),
    "tacotron2": (22050, 1024, 256, 1024, 80, 0, 8000, 512, 0, 1e-5),
    "vits": (22050, 1024, 256, 1024, 80, 0, 11025, 384, 1e-6, 1e-5),
    "bigvgan_22k": (22050, 1024, 256, 1024, 80, 0, 11025, 384, 1e-9, 1e-5),
    "bigvgan_24k": (24000, 1024, 256, 1024, 100, 0, 12000, 384, 1e-9, 1e-5),
    "bigvgan_44k": (44100, 2048, 512, 2048, 128, 0, 22050, 768, 1e-9, 1e-5),
    "vocos": (24000, 1024, 256, 1024, 100, 0, 12000, 512, 0, 1e-7),
    "f5": (24000, 1024, 256, 1024, 100, 0, 12000, 512, 0, 1e-5),
    "speecht5": (16000, 1024, 256, 1024, 80, 80, 7600, 512, 0, 1e-10),
    "parallel_wavegan": (22050, 1024, 256, 1024, 80, 80, 7600, 512, 0, 1e-10),
    "coqui": (22050, 1024, 256, 1024, 80, 0, 11025, 512, 0, 1e-8),
    "fastspeech": (22050, 2048, 275, 1102, 80, 0, 11025, 1024, 0, 1e-5),
    "whisper": (16000, 400, 160, 400, 80, 0, 8000, 200, 0, 1e-10),
}


def probe(rate):
    t = np.arange(rate) / rate
    noise = (0.2 + 0.1 * np.cos(19 * t)) * np.sin(1e7 * (t + 1) ** 3)
    return (0.3 * np.sin(2 * np.pi * (110 * t + 900 * t**2)) + noise).astype(np.float32)


def with_librosa(wave, name):
    librosa = pytest.importorskip("librosa")
    rate, n_fft, hop, width, bands, fmin, fmax, pad, epsilon, floor = SETTINGS[name]
    wave, htk = wave.astype(float), name in ("vocos", "f5")
    if name == "fastspeech":
        wave = np.convolve(wave, [1, -0.97])[:-1]
    padded = np.pad(wave, pad, "reflect")
    spectrum = librosa.stft(padded, n_fft=n_fft, hop_length=hop, win_length=width, center=False)
    power = abs(spectrum) ** 2 + epsilon
    filters = librosa.filters.mel(
        sr=rate, n_fft=n_fft, n_mels=bands, fmin=fmin, fmax=fmax, htk=htk,
        norm=None if htk else "slaney",
    )  # fmt: skip
    mel = np.maximum(filters @ (power[:, :-1] if name == "whisper" else power**0.5), floor).T
    log10 = np.log10(mel)
    return {
        "speecht5": log10,
        "parallel_wavegan": log10,
        "coqui": np.clip(8 * (20 * log10 - 20 + 100) / 100 - 4, -4, 4),
        "fastspeech": np.clip((20 * log10 - 20 + 100) / 100, 0, 1),
        "whisper": (np.maximum(log10, log10.max() - 8) + 4) / 4,
    }.get(name, np.log(mel))


@pytest.mark.parametrize("name", UPSTREAM)
def test_presets_match_their_models(name):
    rate, (shape, expected) = SETTINGS[name][0], UPSTREAM[name]
    mel, quiet = (tk.log_mel(gain * probe(rate), rate, mel=name) for gain in (1, 0.001))
    assert mel.shape == shape and mel.dtype == np.float32 and mel.flags.c_contiguous
    found = [mel.mean(), *mel[[0, 1, 30, 55, -1], [0, 10, 40, 70, -1]], quiet.mean()]
    np.testing.assert_allclose(found, expected, atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", PRESETS)
def test_presets_match_librosa_on_real_speech(data, name):
    path = data / "ljspeech/LJSpeech-1.1/wavs/LJ001-0001.wav"
    wave = np.pad(soundfile.read(path, dtype="float32")[0], (0, 4000))  # silence meets the floors
    found = tk.log_mel(wave, SETTINGS[name][0], mel=name)
    np.testing.assert_allclose(found, with_librosa(wave, name), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "value"),
    [("hifigan", -11.5129), ("vocos", -16.1181), ("f5", -11.5129), ("speecht5", -10)]
    + [("coqui", -4), ("fastspeech", 0), ("whisper", -1.5)],
)
def test_silence_is_what_zeros_give(name, value):
    config = tk.MelConfig.preset(name)
    assert config.silence == pytest.approx(value, abs=1e-4)
    zeros = tk.log_mel(np.zeros(4000), config.sample_rate, mel=name)
    np.testing.assert_allclose(zeros, value, atol=1e-4)


def test_vits_pads_within_its_bands_silence():
    assert -10.0039 < tk.MelConfig.preset("vits").silence < -9.9411


@pytest.mark.parametrize(
    ("name", "shortest"), [("hifigan", 385), ("bigvgan_44k", 769), ("vocos", 513), ("whisper", 201)]
)
def test_a_clip_no_longer_than_the_padding_is_named(name, shortest):
    rate = SETTINGS[name][0]
    assert len(tk.log_mel(np.zeros(shortest), rate, mel=name))
    for samples in (0, 1, shortest - 1):
        with pytest.raises(tk.DataError, match=f"too short: {samples} samples.* {shortest}"):
            tk.log_mel(np.zeros(samples), rate, mel=name)


def test_frame_counts():
    samples = np.arange(1100, 3000)
    for name, expected in [
        ("hifigan", samples // 256),
        ("tacotron2", samples // 256 + 1),
        ("fastspeech", samples // 275 + 1),
        ("whisper", samples // 160),
    ]:
        np.testing.assert_array_equal(PRESETS[name].count_frames(samples), expected)


@pytest.mark.parametrize("rate", [16_000, 22_050, 48_000])
def test_a_tone_peaks_in_one_band_at_any_rate(rate):
    mel = tk.log_mel(0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate), rate)
    assert len(mel) == 86 and mel[40].argmax() == 11  # band 11 is centred on 447 Hz


@pytest.mark.parametrize(
    ("wave", "cause"),
    [
        (np.r_[np.zeros(999), np.nan], "not finite"),
        (np.r_[np.zeros(999), np.inf], "not finite"),
        (np.zeros((1000, 2)), r"shape \(1000, 2\)"),
        (np.zeros(1000, np.int16), "int16"),
    ],
)
def test_bad_waves_are_named(wave, cause):
    with pytest.raises(tk.DataError, match=cause):
        tk.log_mel(wave, 22_050)


def test_tensors_lists_and_threads_give_the_same_and_change_nothing():
    wave = probe(22_050)
    wave.flags.writeable = False
    forms = [torch.tensor(wave, requires_grad=True), wave.tolist(), wave.repeat(2)[::2]] * 8
    with ThreadPoolExecutor(4) as pool:
        for mel in pool.map(lambda form: tk.log_mel(form, 22_050), forms):
            np.testing.assert_array_equal(mel, tk.log_mel(wave, 22_050))


@pytest.mark.parametrize("name", PRESETS)
def test_a_config_survives_json(name):
    recipe = json.loads(json.dumps({"mel": asdict(PRESETS[name]), "text": None}))
    assert resolve_mel(recipe) == resolve_mel(recipe["mel"]) == PRESETS[name]


def test_bad_configs_are_named():
    with pytest.raises(ValueError, match="'hifi-gan' is unknown. Use 'hifigan', 'tacotron2'"):
        tk.log_mel(np.zeros(1000), 22_050, mel="hifi-gan")
    with pytest.raises(ValueError, match="fmax <= sample_rate / 2"):
        replace(tk.MelConfig(), sample_rate=8000)
    with pytest.raises(ValueError, match="no mel config"):
        resolve_mel({"mel": None})
    with pytest.raises(ValueError, match="hop_size"):
        resolve_mel({"hop_size": 256})


@pytest.mark.parametrize("name", PRESETS)
def test_each_real_clip_of_a_batch_gets_the_numpy_mel_that_it_gets_alone(data, name):
    speech = soundfile.read(data / "ljspeech/LJSpeech-1.1/wavs/LJ001-0002.wav", dtype="float32")[0]
    waves = [np.pad(speech, (0, 3000)), 0.001 * speech[:20_000], speech[9000:10_240]]
    rate, silence = SETTINGS[name][0], PRESETS[name].silence
    batch = tk.transforms.Mel(name)(tk.collate([{"wave": wave} for wave in waves]))
    for wave, mel, count in zip(waves, batch["mel"], batch["mel_lengths"]):
        expected = tk.log_mel(wave, rate, mel=name)
        for found in mel[:count], tk.log_mel(torch.from_numpy(wave)[None], rate, mel=name)[0]:
            np.testing.assert_allclose(found, expected, atol=1e-3, rtol=0)
        assert (mel[count:] == silence).all()


@pytest.mark.parametrize("name", PRESETS)
def test_a_batchs_mel_has_the_right_gradient_and_a_finite_one_in_silence(name):
    def mel(waves):
        return tk.log_mel(waves, SETTINGS[name][0], mel=name, lengths=torch.tensor([1500, 1100]))

    waves = torch.from_numpy(probe(3000)).double().view(2, 1500).requires_grad_()
    assert torch.autograd.gradcheck(mel, waves, fast_mode=True)
    silent = torch.zeros(2, 1500, requires_grad=True)
    (mel(waves).sum() + mel(silent).sum()).backward()
    assert silent.grad.isfinite().all() and waves.grad[1, :1100].any()
    assert not waves.grad[1, 1100:].any()


def test_a_batchs_mel_survives_inference_mode_and_mixed_precision():
    config, waves = tk.MelConfig(n_mels=37), torch.from_numpy(probe(4000))[None].bfloat16()
    with torch.inference_mode():  # as a trainer validates before it trains
        expected = tk.log_mel(waves.float(), 22_050, mel=config)
    with torch.autocast("cpu"):
        found = tk.log_mel(waves.requires_grad_(), 22_050, mel=config)
    found.sum().backward()
    assert found.equal(expected) and waves.grad.any()


@pytest.mark.slow
def test_a_batchs_mel_stays_on_its_device():
    assert tk.log_mel(torch.zeros(2, 4096, device="meta"), 22_050).shape == (2, 16, 80)


@pytest.mark.parametrize(
    ("waves", "options", "cause"),
    [
        (torch.zeros(2, 1000), {"mel": "vocos"}, "a batch is not resampled"),
        (torch.zeros(1000, 2), {}, "too short: 2 samples"),
        (torch.zeros(2, 1, 1000), {}, r"or a tensor \(B, samples\)"),
        (torch.zeros(2, 1000, dtype=torch.int16), {}, "int16"),
        (torch.zeros(2, 1000), {"lengths": [1000, 1001]}, "each row's samples"),
        (torch.zeros(1000), {"lengths": [500]}, "goes with a tensor"),
    ],
)
def test_bad_batches_are_named(waves, options, cause):
    with pytest.raises(ValueError, match=cause):
        tk.log_mel(waves, 22_050, **options)
