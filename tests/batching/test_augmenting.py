import numpy as np
import pytest
import soundfile
import torch

import ttskit as tk
from ttskit.batching.transforms import Compose, Gain, Mel, Noise, RandomSegments, Reverb
from ttskit.features import augmenting

RATE = 8000
SIZES = (4000, 900, 2500, 4000)


def hiss(count, seed=0, peak=0.1):
    return np.random.default_rng(seed).uniform(-peak, peak, count).astype(np.float32)


def make_batch(peak=0.1, **options):
    items = [{"wave": hiss(n, seed, peak), "sample_rate": RATE} for seed, n in enumerate(SIZES)]
    return tk.collate(items, **options)


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def decibels(signal, other):
    return 10 * np.log10(
        np.square(np.asarray(signal, float)).sum(-1) / np.square(np.asarray(other, float)).sum(-1)
    )


@pytest.fixture
def save(tmp_path):
    def write(name, samples, rate=RATE):
        soundfile.write(tmp_path / f"{name}.wav", samples, rate, "FLOAT")
        return tmp_path / f"{name}.wav"

    return write


def test_gains_cover_their_range():
    batch = tk.collate([{"wave": [0.1, -0.05]}] * 500)
    found = Gain(-12, 6)(batch, seeded())
    gains = decibels(found["wave"], batch["wave"])
    np.testing.assert_allclose(np.percentile(gains, [0, 50, 100]), [-12, -3, 6], atol=1)
    np.testing.assert_allclose(gains, 20 * np.log10(found["wave_gain"].numpy()), atol=1e-4)


@pytest.mark.parametrize("kept", [0, 2**25])
def test_noise_has_the_drawn_ratio_over_the_real_samples(save, monkeypatch, kept):
    monkeypatch.setattr(augmenting, "_KEPT", kept)
    save("looped", hiss(700, 8))
    swelling = save("swelling", hiss(20_000, 9) * np.linspace(0, 1, 20_000), 16_000)
    noise, batch, drawn = Noise(swelling.parent, (0, 30), out="noisy"), make_batch(pad_to=4096), []
    for seed in range(10):
        found = noise(batch, seeded(seed))
        added = found["noisy"] - batch["wave"]
        np.testing.assert_allclose(decibels(batch["wave"], added), found["noisy_snr"], atol=0.01)
        assert all(row[n - 50 : n].any() and not row[n:].any() for row, n in zip(added, SIZES))
        drawn += found["noisy_snr"].tolist()
    assert 0 <= min(drawn) < 5 and 25 < max(drawn) <= 30
    assert found["wave"].equal(make_batch(pad_to=4096)["wave"]) and "noisy" not in batch


def test_real_noise_on_real_speech_has_the_drawn_ratio(data):
    waves = tk.WaveDataset(tk.read_corpus(data / "speakers", text=False)[::6], 16_000)
    noise = Noise(data / "sounds", (-5, 20), out="noisy")
    [batch] = tk.Loader(waves, batch_size=8, transform=noise)
    speech = batch["wave"] * batch["noisy_gain"][:, None]
    np.testing.assert_allclose(
        decibels(speech, batch["noisy"] - speech), batch["noisy_snr"], atol=0.01
    )


def test_noise_is_resampled_to_the_rate_of_a_store_or_a_wrapped_dataset(save):
    hum = save("hum", np.sin(2 * np.pi * 1000 * np.arange(48_000) / 48_000), 48_000)
    corpus = tk.Corpus({"audio": [save("a", hiss(RATE))], "text": ["A."]})
    store = tk.prepare(corpus, mel=None, wave=True, sample_rate=11_025)
    for data in store, list(store), torch.utils.data.Subset(tk.WaveDataset(corpus, 16_000), [0]):
        [batch] = tk.Loader(data, batch_size=1, fields=["wave"], transform=Noise(hum, 0))
        assert np.abs(np.fft.rfft(batch["wave"][0].numpy())).argmax() == 1000  # the clip lasts 1 s


def test_silence_gets_no_noise_and_silent_noise_adds_none(save):
    batch = tk.collate([{"wave": w, "sample_rate": RATE} for w in (np.zeros(99), hiss(99))])
    for samples, expected in (hiss(500), [np.inf, 7]), (np.zeros(500), [np.inf, np.inf]):
        found = Noise(save("noise", samples), 7)(batch, seeded())
        assert found["wave_snr"].tolist() == expected and not found["wave"][0].any()
    assert found["wave"].equal(batch["wave"])


def test_reverb_is_a_convolution_from_the_direct_sound_at_the_clips_level(save):
    response = np.zeros(6000)
    response[[300, 340, 2000, 5999]] = -0.5, 0.8, 0.2, 0.3  # the first echo is the loudest
    found = Reverb(save("room", response))(batch := make_batch(), seeded())
    for wet, dry, count in zip(found["wave"].numpy(), batch["wave"].numpy(), SIZES):
        expected = np.convolve(dry[:count], -response[300:])[:count]
        expected *= np.linalg.norm(dry) / np.linalg.norm(expected)
        np.testing.assert_allclose(wet[:count], expected, atol=1e-6)
        assert not wet[count:].any()


@pytest.mark.parametrize("name", ["hall", "seminar_room"])
def test_a_real_room_leaves_a_click_in_place(data, name):
    click = {"wave": 0.5 * (np.arange(22_050) == 5000), "sample_rate": 22_050}
    wet = Reverb(data / f"rooms/{name}.wav")(tk.collate([click]), seeded())["wave"][0].abs()
    assert abs(int((wet > wet.max() / 2).int().argmax()) - 5000) < 22  # a millisecond
    assert wet[:4950].max() < 1e-6 and wet[7000:].max() > 1e-4


@pytest.mark.parametrize("kind", [Noise, Reverb])
def test_p_is_the_share_of_clips_that_change(save, kind):
    batch = tk.collate([{"wave": hiss(99), "sample_rate": RATE}] * 400)
    for p in 0, 0.3, 1:
        found = kind(save("sound", hiss(50, 1)), p=p)(batch, seeded())
        changed = (found["wave"] != batch["wave"]).any(1).float().mean()
        assert changed == pytest.approx(p, abs=0.07 * (0 < p < 1))


def test_nothing_clips_and_the_gain_is_reported(save):
    batch, sound = make_batch(peak=0.99), save("sound", hiss(300, 5))
    for change in Gain(9, 9), Noise(sound, 0), Reverb(sound):
        assert change(batch, seeded())["wave"].abs().amax(1).tolist() == [1] * 4
    found = Compose(Gain(-1, 9, out="noisy"), Noise(sound, 0, field="noisy"))(batch, seeded())
    speech = found["wave"] * found["noisy_gain"][:, None]
    np.testing.assert_allclose(decibels(speech, found["noisy"] - speech), 0, atol=0.01)


def test_a_changed_wave_and_its_mel_are_cut_with_the_clean_one():
    batch = tk.collate([{"wave": hiss(n)} for n in (9000, 5000)])
    mel, cut = Mel("hifigan", field="quiet"), RandomSegments(8, mel="hifigan")
    found = Compose(Gain(-20, -20, out="quiet"), mel, cut)(batch, seeded())
    torch.testing.assert_close(found["quiet"], found["wave"] / 10)
    expected = tk.log_mel(found["quiet"], 22_050)
    torch.testing.assert_close(found["mel"][:, 2:6], expected[:, 2:6], atol=1e-3, rtol=0)


def test_mistakes_are_named(save):
    sound, unrated = save("zeros", np.zeros(99)), tk.collate([{"id": "a", "wave": hiss(99)}])
    faults = {
        "6 to -6 dB is no range": lambda: Gain(6, -6),
        "p=50 must be a probability": lambda: Noise(sound, p=50),
        "id 'zeros'.* is silent": lambda: Reverb(sound)(make_batch(), seeded()),
        "Give each item a 'sample_rate'": lambda: Noise(sound)(unrated, seeded()),
        "needs a padded 'wave'": lambda: Gain(0, 1)(make_batch(pack=True), seeded()),
        "needs a padded 'noisy'": lambda: Gain(0, 1, field="noisy")(unrated, seeded()),
        "at 8000 Hz and the mel at 22050": lambda: Mel("hifigan")(make_batch()),
        "Id 'a': The audio is too short": lambda: Mel("hifigan")(unrated),
    }
    for message, fault in faults.items():
        with pytest.raises(ValueError, match=message):
            fault()


def test_a_batch_of_mixed_rates_is_refused():
    batch = tk.collate([{"wave": np.zeros(2600), "sample_rate": r} for r in (22_050, 16_000)])
    with pytest.raises(tk.DataError, match=r"mixes the rates \[16000, 22050\]"):
        Mel("hifigan")(batch)


def test_a_stores_rate_comes_before_a_column_of_its_files_rates():
    corpus = tk.demo_corpus()[:2].with_columns(sample_rate=[44_100, 48_000])
    loader = tk.Loader(tk.prepare(corpus, wave=True), batch_size=2)
    batch = Mel("hifigan", out="again")(loader.peek())
    assert torch.allclose(batch["again"], batch["mel"], atol=0.01)
