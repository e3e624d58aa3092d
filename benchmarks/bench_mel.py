"""`log_mel` against librosa: one thread, the same settings, the same values."""

import librosa
import numpy as np
import soundfile
import torch
from threadpoolctl import threadpool_limits

import ttskit as tk
from benchmarks.harness import DATA, Result, race

RATE = 22_050
STFT = {"n_fft": 1024, "hop_length": 256, "pad_mode": "reflect"}
BANDS = {"sr": RATE, "n_mels": 80, "fmax": 8000}


def run():
    paths = sorted((DATA / "ljspeech/LJSpeech-1.1/wavs").glob("*.wav"))
    paths = paths or tk.demo_corpus()["audio"][::8]
    waves = [soundfile.read(path, dtype="float32")[0] for path in paths]
    filters = librosa.filters.mel(n_fft=1024, **BANDS)

    def ours(wave):
        return tk.log_mel(wave, RATE, mel="tacotron2")

    def usual(wave):
        bands = librosa.feature.melspectrogram(y=wave, power=1, **STFT, **BANDS)
        return np.log(np.maximum(bands, 1e-5)).T

    def kept(wave):
        return np.log(np.maximum(filters @ np.abs(librosa.stft(wave, **STFT)), 1e-5)).T

    sides = {"ours": ours, "usual": usual, "kept": kept}
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1):
            for peer in (usual, kept):
                np.testing.assert_allclose(ours(waves[0]), peer(waves[0]), atol=2e-3)
            times = race({name: lambda f=f: list(map(f, waves)) for name, f in sides.items()}, 21)
    finally:
        torch.set_num_threads(threads)
    note = f"{sum(map(len, waves)) / RATE:.0f} s of speech, one thread"
    for name, peer in [("melspectrogram", "usual"), ("stft with a kept filterbank", "kept")]:
        yield Result(
            f"log_mel: librosa {name}", times["ours"], times[peer], at_least=3.5, note=note
        )
