"""Test signals, and a short way to read a report."""

import numpy as np

RATE = 22_050


def tone(rate=RATE, hertz=440):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(rate) / rate)


def voice(seconds=1.0, hertz=100, rate=RATE):
    """Return a buzz with breath, which fills the spectrum and has short gaps, as speech does."""
    time = np.arange(round(seconds * rate)) / rate
    buzz = 0.4 * (time * hertz % 1 - 0.5) + np.random.default_rng(hertz).normal(0, 0.01, len(time))
    return np.where(abs(time % 0.4 - 0.28) < 0.04, 0.01 * buzz, buzz)


def found(report):
    return {(finding.id, finding.kind) for finding in report.findings}
