import sys

import numpy as np
import pytest
import soundfile

import ttskit as tk

HOSTILE = "<script>window.hacked=1</script> <b>x</b> $x^$ $y^2$ $$z$$ =1+1"


def tone(seconds):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(round(seconds * 22050)) / 22050)


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    if plt := sys.modules.get("matplotlib.pyplot"):
        plt.close("all")


@pytest.fixture
def corpus(tmp_path):
    """Four tones of 1, 0.5, 2 and 1.5 seconds, which `metadata.csv` beside them also lists."""
    texts = {"a": "One fine day.", "b": "Two.", "c": HOSTILE, "d": "Four fine days."}
    (tmp_path / "wavs").mkdir()
    paths = [tmp_path / "wavs" / f"{id}.wav" for id in texts]
    for path, seconds in zip(paths, (1, 0.5, 2, 1.5)):
        soundfile.write(path, tone(seconds), 22050)
    lines = "".join(f"{id}|{text}\n" for id, text in texts.items())
    (tmp_path / "metadata.csv").write_text(lines, encoding="utf-8")
    speakers = ["ann", "bo", "ann", "<i>$x^$</i>"]
    return tk.Corpus({"audio": paths, "text": list(texts.values()), "speaker": speakers})
