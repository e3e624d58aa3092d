"""The wait before work starts: importing the kit, and a store's first batch."""

import compileall
import statistics
import subprocess
import sys
import tempfile

import numpy as np

import ttskit as tk
from benchmarks.harness import Result, ljspeech, race

IMPORT = """
import time
start = time.perf_counter()
import torch
middle = time.perf_counter()
import ttskit
print((time.perf_counter() - middle) / (middle - start))
"""


def write(path, count):
    """LJSpeech's lengths over and over, with one codebook, so that a million fit on any disk."""
    texts, samples = ljspeech()
    codes = np.arange(1000).reshape(-1, 1)
    rows = ((i, i % len(texts)) for i in range(count))
    items = (
        {"id": str(i), "tokens": codes[: len(texts[k]), 0], "codes": codes[: samples[k] // 294]}
        for i, k in rows
    )
    tk.write_store(path, items)
    return lambda: next(iter(tk.Loader(tk.open_store(path), max_frames=17_226)))


def run():
    compileall.compile_dir(tk.__path__[0], quiet=1)  # as pip does on installing
    shares = [float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(5)]
    name = "Importing ttskit, as a share of importing torch"
    yield Result(name, 100 * statistics.median(shares), None, "%", "value", at_most=15)
    with tempfile.TemporaryDirectory() as folder:
        seconds = race({count: write(f"{folder}/{count}", count) for count in (10**6, 13_100)})
    name = "Opening a million items to the first batch, against 13,100"
    yield Result(name, *seconds.values(), judged="cost", at_most=20)
