"""What every benchmark shares: alternating timings, real lengths and the result row."""

import gzip
import io
import multiprocessing
import os
import statistics
import subprocess
import tarfile
import time
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[1]
DATA = Path(os.environ.get("TTSKIT_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
PARTS = sorted(path.stem[6:] for path in Path(__file__).parent.glob("bench_*.py"))


@dataclass
class Result:
    """One row of the table. Give `at_least` or `at_most` where there is a target.

    `judged` says what the target applies to: "speedup" (peer / ours), "cost" (ours / peer)
    or "value" (ours). A row whose `ours` is None was not measured, and `note` says why.
    """

    name: str
    ours: float | None
    peer: float | None = None
    unit: str = "s"
    judged: str = "speedup"
    at_least: float | None = None
    at_most: float | None = None
    note: str = ""


def is_optional(error):
    """Tell a library that is not installed from a fault of the project's own."""
    missing = isinstance(error, ModuleNotFoundError)
    return missing and not str(error.name).startswith(("benchmarks", "tests", "ttskit"))


def measure(name):
    multiprocessing.set_start_method(None, force=True)  # peers get the platform's own default
    return list(import_module(f"benchmarks.bench_{name}").run())


def race(sides, rounds=5):
    """Run each function of a dict in turn, `rounds` times, and return their median seconds."""
    seconds = {name: [] for name in sides}
    for _ in range(rounds):
        for name, side in sides.items():
            start = time.perf_counter()
            side()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(values) for name, values in seconds.items()}


def unpack_release(commit, folder):
    """Put an earlier release's package into a folder. Return False outside a git checkout."""
    archive = subprocess.run(["git", "archive", commit, "ttskit"], cwd=ROOT, capture_output=True)
    if not archive.returncode:
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
            tar.extractall(folder, filter="data")
    return not archive.returncode


def ljspeech():
    """Return LJSpeech's 13,100 texts and lengths in samples, or generated ones like them."""
    folder = DATA / "ljspeech_full"
    if folder.is_dir():
        with gzip.open(folder / "metadata.csv.gz", "rt", encoding="utf-8") as lines:
            texts = [line.rstrip("\n").split("|")[2] for line in lines]
        return texts, np.loadtxt(folder / "num_samples.tsv.gz", np.int64, skiprows=1, usecols=1)
    print("LJSpeech's lengths are absent, so generated ones stand in.")
    rng = np.random.default_rng(0)
    samples = (24_477 + rng.beta(1.8, 1.15, 13_100) * 198_144).astype(np.int64)
    characters = (samples / 1451 * rng.normal(1, 0.1, len(samples))).astype(int)
    return [("the quick brown fox reads a line " * 9)[:n].strip() for n in characters], samples


def anonymous_mb():
    """Return this process's private memory in MB, without mapped files. Linux only."""
    status = Path("/proc/self/status").read_text(encoding="ascii")
    return int(status.split("RssAnon:")[1].split()[0]) / 1000
