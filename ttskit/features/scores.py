"""Ready `Feature`s that predict how listeners would rate a clip."""

import os
from functools import lru_cache, partial
from types import ModuleType

import numpy as np

from ttskit.errors import check_choice, require
from ttskit.features.extractors import Feature

__all__ = ["dnsmos"]

_SCALES = {"overall": "ovrl_mos", "signal": "sig_mos", "background": "bak_mos", "p808": "p808_mos"}


def dnsmos(scale: str = "overall") -> Feature:
    """Return Microsoft's DNSMOS as a `Feature`: a predicted opinion score from 1 (bad) to 5.

    `scale` is P.835's "overall", "signal" (the voice) or "background", or else "p808". It rates
    noise and distortion, not how natural a voice is. Needs the extra `speechmos`.

        corpus = tk.measure(corpus, {"mos": tk.scores.dnsmos()})
        clean = corpus[corpus["mos"] > 3]
    """
    check_choice("scale", scale, _SCALES)
    _import_dnsmos()  # so that a missing library is named before any clip is decoded
    return Feature(partial(_rate, scale), sample_rate=16_000, cache_key=f"{scale} 1")


def _rate(scale: str, wave: np.ndarray) -> float:
    if not len(wave):  # speechmos would repeat it for ever, to fill its window
        raise ValueError("The clip has no samples.")
    return float(_run_dnsmos(wave.clip(-1, 1).tobytes())[_SCALES[scale]])


@lru_cache(maxsize=1)  # one run gives every scale
def _run_dnsmos(samples: bytes) -> dict[str, float]:
    return _import_dnsmos().run(np.frombuffer(samples, np.float32), 16_000)


def _import_dnsmos() -> ModuleType:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads it as it loads
    return require("speechmos.dnsmos", "DNSMOS", "speechmos onnxruntime librosa requests")
