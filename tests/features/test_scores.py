"""DNSMOS as a ready feature, against Microsoft's own program."""

import os
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import soundfile

import ttskit as tk

needs_speechmos = pytest.mark.skipif(not find_spec("speechmos"), reason="needs speechmos")


@pytest.mark.slow
@needs_speechmos
def test_dnsmos_equals_microsofts_figures_and_prefers_clean_speech(data, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    theirs = {"overall": "ovrl", "signal": "sig", "background": "bak", "p808": "p808"}
    features = {scale: tk.scores.dnsmos(scale) for scale in theirs}
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
    from speechmos import dnsmos

    clips = sorted((data / "voicebank/clean").iterdir())
    clean = next(path for path in clips if 4.6 < soundfile.info(path).duration < 5.4)
    noisy, other_rate = data / "voicebank/noisy" / clean.name, data / "containers/p001.mp3"
    found = tk.measure(
        tk.Corpus({"id": list("abc"), "audio": [clean, noisy, other_rate]}), features
    )
    for row, path, error in (1, noisy, 1e-6), (2, other_rate, 0.01):
        expected = dnsmos.run(str(path), 16_000)
        for scale, name in theirs.items():
            assert found[scale][row] == pytest.approx(expected[f"{name}_mos"], abs=error)
    assert found["overall"][0] > found["overall"][1]


@pytest.mark.slow
@needs_speechmos
def test_dnsmos_takes_a_wave_past_full_scale_and_refuses_an_empty_one():
    rate = tk.scores.dnsmos().function
    assert 1 < rate(np.resize(tk.demo_corpus().load_audio(0, 16_000)[0], 145_000) * 9) < 5
    with pytest.raises(ValueError, match="no samples"):
        rate(np.zeros(0, np.float32))


def test_dnsmos_names_a_wrong_scale_and_a_missing_library(monkeypatch):
    with pytest.raises(ValueError, match="'overall', 'signal'"):
        tk.scores.dnsmos("ovrl")
    monkeypatch.setitem(sys.modules, "speechmos.dnsmos", None)
    with pytest.raises(ModuleNotFoundError, match="pip install speechmos onnxruntime"):
        tk.scores.dnsmos()
