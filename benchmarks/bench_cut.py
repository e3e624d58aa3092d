"""What cutting and matching cost beside Whisper, and how they grow with a recording's length."""

import multiprocessing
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
from benchmarks.harness import DATA, Result, anonymous_mb, ljspeech
from tests.segmenting.readings import make_reading
from ttskit.features.recognition import hear

RATE = 16_000


def beside_whisper(folder):
    """Time one run on the joined LJSpeech clips, inside the recogniser and outside it."""
    from transformers import pipeline

    reading = make_reading(DATA, folder / "joined.mp3", snr=40)
    reading.path.with_suffix(".txt").write_text(reading.script, encoding="utf-8")
    model = pipeline(
        "automatic-speech-recognition", "openai/whisper-tiny", device="cpu", num_beams=1
    )
    inside = []
    hear(model, np.zeros(RATE, np.float32), RATE, "en")  # a first call is slower

    def timed(inputs):
        start = time.perf_counter()
        text = hear(model, inputs["raw"], inputs["sampling_rate"], "en")
        inside.append(time.perf_counter() - start)
        return text

    start = time.perf_counter()
    tk.segment(reading.path, asr=timed)
    ours = time.perf_counter() - start - sum(inside)
    name, note = "Cutting and matching, against whisper-tiny", "a 148 s MP3, decoding included"
    return Result(name, ours, sum(inside), judged="cost", at_most=0.1, note=note)


def write_mp3(path, minutes):
    """Repeat the synthetic demo clips, with pauses and a little noise."""
    demo, rng = tk.demo_corpus(), np.random.default_rng(0)
    waves = [demo.load_audio(i, RATE)[0] for i in range(len(demo))]
    left = minutes * 60 * RATE
    with soundfile.SoundFile(path, "w", RATE, 1) as file:
        while left > 0:
            wave = np.pad(waves[rng.integers(len(waves))], (0, RATE // 2))[:left]
            file.write(wave + 0.001 * rng.standard_normal(len(wave)))
            left -= len(wave)


def cut_and_audit(path, minutes):
    """Return the seconds, the most MB gained and the minutes kept, for segmenting and auditing.

    A stand-in recogniser hears as many of LJSpeech's words as a phrase has time for, and
    misspells every tenth, so that matching does its work at no cost in recognition.
    """
    words = " ".join(ljspeech()[0]).split()[: 200 * minutes]
    path.with_suffix(".txt").write_text(" ".join(words), encoding="utf-8")
    heard = (word.replace("e", "a") if i % 10 == 0 else word for i, word in enumerate(words))

    def asr(inputs):
        return " ".join(next(heard, "") for _ in range(round(2.5 * len(inputs["raw"]) / RATE)))

    tk.audit(tk.demo_corpus()[:2])  # imports are no part of the growth
    before, peak, done = anonymous_mb(), [0], threading.Event()

    def watch():
        while not done.wait(0.02):
            peak[0] = max(peak[0], anonymous_mb() - before)

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    report = tk.audit(tk.segment(path, asr=asr))
    done.set()
    return time.perf_counter() - start, peak[0], report.corpus["seconds"].sum() / 60


def growth(folder, lengths=(18, 180)):
    runs = []
    for minutes in lengths:
        write_mp3(path := folder / f"{minutes}.mp3", minutes)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            runs.append(pool.submit(cut_and_audit, path, minutes).result())
    short, long = runs
    name = f"Segmenting by a script and auditing an MP3, {lengths[1]} minutes against {lengths[0]}"
    note = f"{long[2]:.0f} and {short[2]:.0f} minutes kept"
    yield Result(f"{name}: time", long[0], short[0], judged="cost", at_most=12, note=note)
    yield Result(f"{name}: memory", long[1], short[1], "MB", judged="cost", at_most=12)


def run():
    with tempfile.TemporaryDirectory() as folder:
        if find_spec("transformers") and (DATA / "ljspeech").is_dir():
            yield beside_whisper(Path(folder))
        else:
            yield Result("Cutting and matching", None, note="needs transformers and real corpora")
        if sys.platform == "linux":
            yield from growth(Path(folder))
        else:
            yield Result("Segmenting a long MP3", None, note="needs Linux's /proc")
