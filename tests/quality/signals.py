"""Test signals, and a short way to read a report."""

from functools import cache

import numpy as np

import ttskit as tk
from ttskit import audio
from ttskit.audio import levels

RATE = 22_050


def tone(rate=RATE, hertz=440):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(rate) / rate)


@cache
def sentence(clip, speaker="ljspeech"):
    """Return one of the demo's sentences without its silent ends."""
    corpus = tk.demo_corpus()
    wave, _ = corpus[corpus["speaker"] == speaker].load_audio(clip)
    return levels.trim(wave, RATE, 20)[RATE // 20 : -RATE // 20]


def voice(seconds=1.0, clip=0, rate=RATE):
    """Return the start of a sentence, repeated if need be. A faint hiss fills the spectrum."""
    wave = np.resize(audio.resample(sentence(clip), RATE, rate), round(seconds * rate))
    return 0.4 * wave / abs(wave).max() + np.random.default_rng(clip).normal(0, 1e-3, len(wave))


def found(report):
    return {(finding.id, finding.kind) for finding in report.findings}
