"""The text stream's private memory over a whole pass, on one file and on one ten times larger."""

import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.harness import Result, anonymous_mb, ljspeech
from ttskit import TextStream


def peak_growth(path, lines):
    """Return the most MB that the process gains while it streams `lines` lines."""
    before, peak, seen = anonymous_mb(), 0, 0
    for batch in TextStream(path, str.encode, bos=0, eos=0, max_tokens=16_000):
        peak = max(peak, anonymous_mb() - before)
        seen += len(batch["id"])
        if seen >= lines:
            break
    assert seen == lines, "a pass must end with a batch"
    return peak


def run():
    name = "Text stream's memory: a file ten times larger against the smaller"
    if sys.platform != "linux":
        yield Result(name, None, note="needs Linux's /proc")
        return
    texts, peaks, sizes = ljspeech()[0], [], []
    block = "".join(f"{text}\n" for text in texts).encode()
    with tempfile.TemporaryDirectory() as folder:
        for copies in (12, 120):
            sizes.append((path := Path(folder, "text.txt")).write_bytes(block * copies) / 1e6)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                peaks.append(fresh.submit(peak_growth, path, copies * len(texts)).result())
    note = f"peak growth on {sizes[1]:.0f} MB of text against {sizes[0]:.0f} MB"
    yield Result(name, peaks[1], peaks[0], unit="MB", judged="cost", at_most=1.1, note=note)
