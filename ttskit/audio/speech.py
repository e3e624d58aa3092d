"""Tell speech from music and noise with Silero's voice activity model.

The network is written out here, and only its weights come from the `silero-vad` package. Importing
that package would set torch to one thread, and its own model takes one frame a call, which is many
times slower than a whole wave at once.
"""

from functools import cache
from importlib.metadata import distribution

import numpy as np
import torch
import torch.nn.functional as F

from ttskit.audio import levels, resample

RATE = 16_000
STEP = 0.032  # seconds in a frame
_FRAME, _CONTEXT = 512, 64  # samples in a frame, and those before it that the model also sees
_BLOCK, _RUN_UP = 1000, 30  # frames that are judged at once, and those heard before them
_LEVEL_DB = -24  # the model misses very quiet speech, so each block is brought to this level


def speech_probability(wave: np.ndarray, rate: int) -> np.ndarray:
    """Return the probability of speech in each 32 ms of a mono wave, as float32 `(frames,)`."""
    wave, found = resample(wave, rate, RATE), [np.empty(0, np.float32)]
    for first in range(0, -(-len(wave) // _FRAME), _BLOCK):
        before = min(first, _RUN_UP)
        block = wave[(first - before) * _FRAME : (first + _BLOCK) * _FRAME]
        block = levels.set_level(block, RATE, _LEVEL_DB).astype(np.float32)
        found.append(_run_model(block)[before:])
    return np.concatenate(found)


def find_speech(probability: np.ndarray) -> np.ndarray:
    """Tell which frames are speech: each run above 0.3 that somewhere passes 0.7.

    >>> find_speech(np.array([0.5, 0.1, 0.4, 0.9, 0.2])).tolist()
    [False, False, True, True, False]
    """
    likely = probability > 0.3
    runs = np.cumsum(~likely)
    return likely & np.isin(runs, runs[probability > 0.7])


def has_speech(wave: np.ndarray, rate: int) -> bool:
    """Tell whether a mono wave holds speech.

    >>> has_speech(np.sin(np.arange(32_000) / 9), 16_000)
    False
    """
    return is_enough(find_speech(speech_probability(wave, rate)))


def is_enough(spoken: np.ndarray) -> bool:
    """Tell whether 0.3 s, or a third of the frames, are speech. Music can give a little."""
    return bool(spoken.sum() > min(0.3 / STEP, len(spoken) / 3))


@cache
def _load() -> tuple[dict[str, torch.Tensor], torch.nn.LSTM]:
    from safetensors.torch import load_file

    path = distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k.safetensors")
    weights = load_file(str(path))
    lstm = torch.nn.LSTM(128, 128, device="meta")  # so that it draws no random numbers
    cell = {name: weights["lstm_cell." + name.removesuffix("_l0")] for name in lstm.state_dict()}
    lstm.load_state_dict(cell, assign=True)
    return weights, lstm


@torch.inference_mode()
def _run_model(wave: np.ndarray) -> np.ndarray:
    weights, lstm = _load()
    # torch compiles and keeps a kernel for each length, so give it few lengths.
    samples = F.pad(torch.from_numpy(wave), (_CONTEXT, -len(wave) % (32 * _FRAME)))
    frames = F.pad(samples.unfold(0, _CONTEXT + _FRAME, _FRAME), (0, _CONTEXT), "reflect")
    hann = weights["stft_conv.weight"][0, 0]
    spectra = torch.fft.rfft(frames.unfold(1, 256, 128) * hann)
    x = (spectra.real**2 + spectra.imag**2).sqrt().transpose(1, 2)
    for layer, stride in enumerate((1, 2, 2, 1), start=1):
        x = F.conv1d(x, weights[f"conv{layer}.weight"], weights[f"conv{layer}.bias"], stride, 1)
        x = x.relu()
    x = lstm(x[:, :, 0])[0][: -(-len(wave) // _FRAME)].relu()
    return (x @ weights["final_conv.weight"].ravel() + weights["final_conv.bias"]).sigmoid().numpy()
