"""`prepare(durations="learn")` on an hour of speech, against `durations="ctc"`.

Both sides are whole calls of `prepare`, with decoding, mels and writing. CTC costs the same for
each clip, so it is timed on a fifteenth of the hour and scaled, without the loading of its model.
"""

import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import soundfile as sf

import ttskit as tk
from benchmarks.harness import DATA, Result

NAME = "Durations for an hour of speech: learnt, against CTC"


def repeat(source, folder, seconds):
    """Return copies of a corpus's clips, each at its own gain, that last `seconds` in all."""
    paths, texts, lengths = [], [], []
    while sum(lengths) < seconds:
        row = len(paths) % len(source)
        wave, rate = source.load_audio(row)
        paths.append(folder / f"{len(paths):04}.wav")
        sf.write(paths[-1], wave * (0.9 - len(paths) / 10_000), rate)
        texts.append(source[row]["text"])
        lengths.append(len(wave) / rate)
    return tk.Corpus({"audio": paths, "text": texts}), np.array(lengths)


def timed(corpus, out, durations):
    start = time.perf_counter()
    store = tk.prepare(corpus, out=out, text="english", durations=durations)
    assert len(store) == len(corpus) and "durations" in store.fields
    return time.perf_counter() - start


def run(seconds=3600):
    if not find_spec("transformers"):
        yield Result(NAME, None, note="needs transformers")
        return
    real = (DATA / "ljspeech").is_dir()
    source = tk.read_corpus(DATA / "ljspeech/LJSpeech-1.1") if real else tk.demo_corpus()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder = Path(name)
        corpus, lengths = repeat(source, folder, seconds)
        part = len(corpus) // 15
        timed(corpus[-1:], folder / "warm", "ctc")
        ctc = timed(corpus[:part], folder / "ctc", "ctc") * lengths.sum() / lengths[:part].sum()
        ours = timed(corpus, folder / "learnt", "learn")
    speech = "20 LJSpeech clips" if real else "synthetic speech"
    note = f"{speech}, repeated; CTC scaled from {lengths[:part].sum():.0f} s"
    yield Result(NAME, ours, ctc, at_least=20, note=note)
