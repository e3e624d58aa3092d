"""How quickly a script cuts a recording, and how that grows with its length."""

import multiprocessing
import os
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import soundfile

import ttskit as tk
from benchmarks.harness import DATA, Result, anonymous_mb

RATE = 16_000


def write_reading(path, minutes):
    """Write the real LJSpeech clips in a random order, again and again, and their script."""
    corpus, rng = tk.read_corpus(DATA / "ljspeech/LJSpeech-1.1"), np.random.default_rng(0)
    waves = [corpus.load_audio(i, RATE)[0] for i in range(len(corpus))]
    lines, left = [], minutes * 60 * RATE
    with soundfile.SoundFile(path, "w", RATE, 1) as file:
        while left > 0:
            i = rng.integers(len(waves))
            wave = np.pad(waves[i], (0, int(RATE * rng.uniform(0.3, 0.9))))
            file.write(wave + 0.001 * rng.standard_normal(len(wave)))
            lines.append(corpus[i]["text"])
            left -= len(wave)
    path.with_suffix(".txt").write_text("\n".join(lines), encoding="utf-8")
    return path


def cut(path):
    """Return the seconds, the most MB gained and the minutes kept, with an empty cache."""
    os.environ["TTSKIT_CACHE"] = str(path.with_suffix(".cache"))
    tk.segment(tk.demo_corpus()[:2], text=False)  # imports are no part of the growth
    before, peak, done = anonymous_mb(), [0], threading.Event()

    def watch():
        while not done.wait(0.02):
            peak[0] = max(peak[0], anonymous_mb() - before)

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    corpus = tk.segment(path)
    done.set()
    return time.perf_counter() - start, peak[0], corpus["seconds"].sum() / 60


def hear_phrases(path):
    """Return the seconds that whisper-tiny takes for a recording's phrases, one by one.

    Release 0.2 did that to cut by a script, and then heard the doubtful phrases again.
    """
    from transformers import pipeline

    model = pipeline(
        "automatic-speech-recognition", "openai/whisper-tiny", device="cpu", num_beams=1
    )

    def hear(i):
        inputs = {"raw": phrases.load_audio(i, RATE)[0], "sampling_rate": RATE}
        model(inputs, generate_kwargs={"language": "en"})

    phrases = tk.segment(path, text=False, speech=False, min_seconds=0)
    hear(0)  # a first call is slower
    start = time.perf_counter()
    for i in range(len(phrases)):
        hear(i)
    return time.perf_counter() - start


def run():
    if sys.platform != "linux" or not (DATA / "ljspeech").is_dir():
        yield Result("Cutting by a script", None, note="needs Linux's /proc and real corpora")
        return
    with tempfile.TemporaryDirectory() as folder:
        runs = []
        for minutes in 18, 60, 180:
            path = write_reading(Path(folder, f"{minutes}.wav"), minutes)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                runs.append(pool.submit(cut, path).result())
        short, hour, long = runs
        name = "Cutting an hour by its script, voices included, against whisper-tiny on its phrases"
        if find_spec("transformers"):
            peer = 20 * hear_phrases(write_reading(Path(folder, "3.wav"), 3))
            note = f"{hour[2]:.0f} minutes kept; Whisper is timed on 3 minutes, and scaled"
            yield Result(name, hour[0], peer, at_least=8, note=note)
        else:
            yield Result(name, None, note="needs transformers")
    name = "Cutting by a script, three hours against 18 minutes"
    note = f"{long[2]:.0f} and {short[2]:.0f} minutes kept"
    yield Result(f"{name}: time", long[0], short[0], judged="cost", at_most=12, note=note)
    yield Result(f"{name}: memory", long[1], short[1], "MB", judged="cost", at_most=12)
