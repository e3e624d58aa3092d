import numpy as np
import pytest
import torch

import ttskit as tk
from tests.toys import make_items
from ttskit.batching.transforms import Compose, Normalize, RandomSegments, Spectrogram


@pytest.mark.parametrize("preset", ["hifigan", "vocos"])
def test_a_segments_mel_is_the_mel_of_its_wave(preset):
    store = tk.prepare(tk.demo_corpus()[:6], mel=preset, wave=True)
    loader = tk.Loader(store, batch_size=6, transform=RandomSegments(32, mel=store.recipe))
    [first], [second] = list(loader), list(loader)
    assert first["wave"].shape == (6, 32 * 256) and first["mel_lengths"].tolist() == [32] * 6
    for wave, mel in zip(first["wave"], first["mel"]):
        again = tk.log_mel(wave, store.recipe["sample_rate"], mel=preset)
        np.testing.assert_allclose(again[2:30], mel[2:30], atol=1e-3)  # the ends see reflections
    assert sorted(first["segment_start"]) != sorted(second["segment_start"])


def test_every_start_occurs_and_short_clips_are_padded():
    items = [{"mel": np.ones((n, 80)), "wave": np.ones(256 * n + 9)} for n in (6, 2)]
    crop, batch = RandomSegments(4, mel="hifigan"), tk.collate(items)
    cuts = [crop(batch, torch.Generator().manual_seed(seed)) for seed in range(40)]
    assert {tuple(cut["segment_start"].tolist()) for cut in cuts} == {(0, 0), (1, 0), (2, 0)}
    assert cuts[0]["mel"][1, :, 0].tolist() == pytest.approx([1, 1, -11.5129, -11.5129], abs=1e-4)
    assert cuts[0]["wave"].sum(1).tolist() == cuts[0]["wave_lengths"].tolist() == [1024, 512]
    with pytest.raises(tk.DataError, match="hop of 512"):
        RandomSegments(4, mel="bigvgan_44k")(batch, torch.Generator())


def vits_spectrogram(wave, n_fft=1024, hop=256, width=1024):
    """VITS's definition in float64, with the Fourier transform written out."""
    padded = np.pad(wave.astype(np.float64), (n_fft - hop) // 2, mode="reflect")
    window = np.pad(0.5 - 0.5 * np.cos(2 * np.pi * np.arange(width) / width), (n_fft - width) // 2)
    frames = [padded[at : at + n_fft] * window for at in range(0, len(padded) - n_fft + 1, hop)]
    basis = np.exp(-2j * np.pi * np.outer(np.arange(n_fft), np.arange(n_fft // 2 + 1)) / n_fft)
    return np.sqrt(np.abs(np.array(frames) @ basis) ** 2 + 1e-6)


@pytest.mark.parametrize("sizes", [(1024, 256, 1024), (512, 160, 400)])
def test_a_spectrogram_is_vitss_for_each_clip_alone(sizes):
    speech = tk.demo_corpus().load_audio(0)[0]
    waves = [np.resize(speech, 70_000), speech[5000:9096], speech[7000:7400], np.zeros(511, "f4")]
    batch = Spectrogram(*sizes)(tk.collate([{"wave": wave} for wave in waves]))
    for row, wave in enumerate(waves):
        expected, found = vits_spectrogram(wave, *sizes), batch["spectrogram"][row]
        assert batch["spectrogram_lengths"][row] == len(expected) == len(wave) // sizes[1]
        np.testing.assert_allclose(found[: len(expected)], expected, rtol=1e-5, atol=2e-5)
        assert not found[len(expected) :].any()


def test_a_spectrogram_follows_the_mel_through_padding_and_cutting():
    store = tk.prepare(tk.demo_corpus()[:3], mel="vits", wave=True)
    [whole] = tk.Loader(store, batch_size=3, pad_to=64, transform=Spectrogram())
    assert whole["spectrogram"].shape[:2] == whole["mel"].shape[:2]
    both = Compose([Spectrogram(), RandomSegments(32, mel="vits")])
    [cut] = tk.Loader(store, batch_size=3, fields=["wave"], transform=both)
    for row, start in enumerate(cut["segment_start"]):
        assert cut["spectrogram"][row].equal(whole["spectrogram"][row, start : start + 32])


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("by_band", [False, True])
def test_normalized_mels_have_mean_0_and_deviation_1(tmp_path, pack, by_band):
    items = [{"mel": 3 * item["mel"] - np.arange(4, dtype="f4")} for item in make_items()]
    store = tk.write_store(tmp_path, items, pad_values={"mel": -11.5})
    normalize = Normalize(*store.stats("mel", by_band=by_band))
    [batch] = tk.Loader(store, batch_size=20, pack=pack, transform=normalize)
    real, axis = batch["mel"][batch.mask("mel")].numpy(), 0 if by_band else None
    np.testing.assert_allclose(real.mean(axis), 0, atol=1e-5)
    np.testing.assert_allclose(real.std(axis), 1, atol=1e-5)
    assert not batch["mel"][~batch.mask("mel")].any()


def test_unvoiced_pitch_stays_0():
    batch = tk.collate([{"pitch": [100.0, 0.0, 300.0]}])
    assert Normalize(200, 100, field="pitch")(batch)["pitch"].tolist() == [[-1, 0, 1]]


def test_mistakes_are_named():
    items = [{"id": "a", "wave": np.zeros(4000)}, {"id": "b", "wave": np.zeros(300)}]
    packed, generator = tk.collate(items, pack=True), torch.Generator()
    faults = {
        "Id 'b': The audio is too short": lambda: Spectrogram()(tk.collate(items)),
        "wave=True": lambda: Spectrogram()(tk.collate([{"mel": np.ones((2, 3))}])),
        "padded 'wave'": lambda: Spectrogram()(packed),
        "Leave out pack=True": lambda: RandomSegments(1, mel="vits")(packed, generator),
        "std=0 finite and above 0": lambda: Normalize(1, 0),
    }
    for message, fault in faults.items():
        with pytest.raises(ValueError, match=message):
            fault()


def test_segments_follow_the_batchs_padding_and_cut_a_pitch_with_a_spare_frame():
    item = {"mel": np.ones((2, 80)), "voiced": np.ones(2), "pitch": np.arange(3.0) + 1}
    batch = tk.collate([item], pad_values={"voiced": -9}).to("cpu")
    cut = RandomSegments(4, mel="hifigan")(batch, torch.Generator())
    assert cut["voiced"].tolist() == [[1, 1, -9, -9]] and cut["pitch"].tolist() == [[1, 2, 0, 0]]
    assert "segment_start" not in batch


def test_a_hop_of_no_samples_is_refused():
    with pytest.raises(ValueError, match="hop_length in samples"):
        RandomSegments(4, mel=None, hop_length=0)
