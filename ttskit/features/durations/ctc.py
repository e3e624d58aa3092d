"""Forced alignment of letters to speech, with a pretrained CTC model."""

import threading
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from ttskit.audio import resample
from ttskit.errors import DataError, require
from ttskit.features.durations.viterbi import SILENCE, best_paths
from ttskit.features.mel import check_wave

MAX_SECONDS = 120  # attention needs memory for the square of a clip's length
_DELAY = 0.04  # seconds by which a letter's spike follows the start of its sound
_TAIL = 0.16  # seconds that a word sounds on after its last spike, before a pause
_MAX_COST = 5.0  # nats per letter by which the text may score below the model's own best guess
_LOCK = threading.Lock()  # threads wait for one copy of the model


@lru_cache(maxsize=1)
def _load(name: str, device: str) -> tuple[Any, Any, Any]:
    transformers = require("transformers", "CTC alignment")
    return (
        transformers.AutoModelForCTC.from_pretrained(name).to(device, torch.float32).eval(),
        transformers.AutoFeatureExtractor.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
    )


@dataclass(frozen=True)
class CTCAligner:
    """A forced aligner for `prepare(durations=...)`, with a wav2vec 2.0 style letter model.

    `model` is a name on huggingface.co or a folder. `durations="ctc"` uses the English default.
    """

    model: str = "facebook/wav2vec2-base-960h"
    device: str = "cpu"

    def align(self, symbols: Sequence[str], wave: Any, sample_rate: int) -> np.ndarray:
        """Return the second at which each symbol ends, as (symbols,) floats.

        `symbols` are characters, or a string of them. Spaces and punctuation share the pauses.
        """
        seconds = len(wave) / sample_rate
        if not 0.05 <= seconds <= MAX_SECONDS:
            raise DataError(
                f"CTC alignment takes 0.05 to {MAX_SECONDS} s, not {seconds:.2f} s. "
                "Cut the clip, or remove it."
            )
        with _LOCK:
            model, extractor, tokenizer = _load(str(self.model), self.device)
        vocabulary = tokenizer.get_vocab()
        labels, owners = _spell(symbols, vocabulary)
        rate = extractor.sampling_rate
        wave = resample(check_wave(wave), sample_rate, rate)
        inputs = extractor(wave, sampling_rate=rate, return_tensors="pt").to(self.device)
        with torch.inference_mode():
            logits = model(**inputs).logits[0].float().cpu().numpy()
        # Scores count from each step's best label, and a last column matches any sound.
        scores = np.pad(logits - logits.max(axis=1, keepdims=True), [(0, 0), (0, 1)])
        scores[:, -1] = -1
        path, score = _best_path(scores, labels, model.config.pad_token_id)
        if -score > _MAX_COST * (len(labels) + 10):
            raise DataError("The speech does not match the text. Correct the transcript.")

        states, step = 2 * np.arange(len(labels)) + 1, seconds / len(path)
        starts = np.append(np.searchsorted(path, states) * step - _DELAY, seconds).clip(0)
        for i in np.flatnonzero(np.equal(labels, vocabulary.get("|"))):
            # A word lasts until the next one starts, unless a pause follows it.
            starts[i] = min(starts[i + 1], np.searchsorted(path, 2 * i) * step + _TAIL)
        known = dict(zip(owners, starts)) | {0: 0.0, len(symbols): seconds}
        places = sorted(known)
        return np.interp(np.arange(len(symbols)) + 1, places, [known[i] for i in places])


def _spell(symbols: Sequence[str], vocabulary: dict[str, int]) -> tuple[list[int], list[int]]:
    """Return the labels to find (-1 is any sound), and the index of each one's symbol."""
    labels: list[int] = []
    owners, gap = [], vocabulary.get("|")
    for index, symbol in enumerate(symbols):
        if symbol.lstrip("@").isalnum():
            bare = unicodedata.normalize("NFD", symbol)[0] if len(symbol) == 1 else symbol
            forms = (symbol, symbol.upper(), symbol.lower(), bare.upper(), bare.lower())
            labels.append(next((vocabulary[form] for form in forms if form in vocabulary), -1))
        elif symbol[1:] or symbol in "_'’" or gap is None or labels[-1:] in ([], [gap]):
            continue  # a blank, an apostrophe, or more of the same pause
        else:
            labels.append(gap)
        owners.append(index)
    if 3 * labels.count(-1) >= len(labels):
        raise DataError(
            f"The CTC model cannot spell {''.join(symbols)[:40]!r}. Use the characters or english "
            "tokenizer, with numbers in words, and a CTCAligner for this language."
        )
    return labels, owners


def _best_path(scores: np.ndarray, labels: list[int], blank: int) -> tuple[np.ndarray, float]:
    """Return the Viterbi path through (steps, vocabulary) scores, and its total.

    State 2i + 1 is label i; the even states are the blanks around the labels.
    """
    chain = np.full(2 * len(labels) + 1, SILENCE)  # column 0 is a blank that may be skipped
    chain[1::2] = np.array(labels) % scores.shape[1] + 1
    chain[2:-1:2][np.diff(labels) == 0] = blank + 1  # a double letter cannot skip its blank
    if len(scores) < np.count_nonzero(chain):
        return np.zeros(0, int), -np.inf
    table = np.column_stack([scores[:, blank], scores])
    (path,) = best_paths([table], [chain], [np.zeros(len(chain))])
    return path, float(table[np.arange(len(path)), chain[path]].sum())
