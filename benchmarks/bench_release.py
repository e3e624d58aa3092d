"""Today's code against earlier releases, on the same jobs in turn. It needs a git checkout."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.bench_manifest import write_manifests
from benchmarks.bench_prepare import write_corpus
from benchmarks.bench_tars import encode_mp3s, write_shards
from benchmarks.harness import ROOT, Result, ljspeech, unpack_release

ROUNDS = 7
# Each version runs this in a process of its own. It times each line that it is sent.
WORKER = """
import gc, itertools, os, sys, tempfile, time
import numpy as np, ttskit as tk
own, data = sys.argv[1:]
frames = np.load(f"{data}/frames.npy")
mels = ({"tokens": np.ones(n // 6, int), "mel": np.ones((n, 80), "f4")} for n in frames[::4])
codes = ({"tokens": np.ones(n // 6, int), "codes": np.ones((n, 1), int)} for n in frames)
mels, codes = tk.write_store(f"{own}/mels", mels), tk.write_store(f"{own}/codes", codes)
items, million = list(codes[::4]), np.resize(frames, 10**6)
corpus, wave = tk.read_corpus(f"{data}/clips.jsonl"), np.sin(np.arange(3e6, dtype="f4"))

def epoch(data, **options):
    for _ in tk.Loader(data, **options): pass

def prepare():
    os.environ["TTSKIT_CACHE"] = tempfile.mkdtemp(dir=own)
    tk.prepare(corpus, os.environ["TTSKIT_CACHE"] + "/store")

def stream():
    list(itertools.islice(tk.TextStream(f"{data}/text.txt", "bytes", max_tokens=4000), 200))

def read_tars():
    for name in os.listdir(f"{data}/tars"): os.utime(f"{data}/tars/{name}")
    tk.read_corpus(f"{data}/tars")

print(flush=True)
for line in sys.stdin:
    gc.collect()
    start = time.perf_counter()
    exec(line)
    print(time.perf_counter() - start, flush=True)
"""
CODES = {
    "a one-codebook epoch, workers=0": "epoch(codes, batch_size=32, workers=0)",
    "a one-codebook epoch": "epoch(codes, batch_size=32)",
}
JOBS = CODES | {
    "a mel epoch, workers=0": "epoch(mels, batch_size=32, workers=0)",
    "a mel epoch": "epoch(mels, batch_size=32)",
    "a packed epoch": "epoch(tk.SpeechLMDataset(codes), max_frames=8192, pack=True)",
    "an epoch over a list": "epoch(items, batch_size=32)",
    "a plan for a million items": "tk.BucketSampler(million, max_frames=17_000)",
    "a text stream": "stream()",
    "reading Lhotse cuts": "tk.read_corpus(data + '/lists/cuts.jsonl.gz')",
    "reading a filelist": "tk.read_corpus(data + '/lists/filelist.txt')",
    "reading tars": "read_tars()",
    "log_mel": "tk.log_mel(wave, 22_050)",
    "a first prepare": "prepare()",
    "an unchanged prepare": "tk.prepare(corpus, os.environ['TTSKIT_CACHE'] + '/store')",
}


def write_data(folder):
    texts, samples = ljspeech()
    np.save(folder / "frames.npy", samples // 256)
    (folder / "text.txt").write_text("\n".join(texts), encoding="utf-8")
    write_corpus(folder, texts[:400], samples[:400]).write(folder / "clips.jsonl")
    write_manifests(folder / "lists", 50_000)
    write_shards(folder / "tars", list(encode_mp3s([22_050] * 4)), texts[:5000])


@contextlib.contextmanager
def worker(source, data):
    """Give a function that returns the seconds which the code in `source` takes for a line."""
    command = [sys.executable, "-c", WORKER, tempfile.mkdtemp(dir=data), data]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    env = os.environ | {"PYTHONPATH": str(source)}
    with subprocess.Popen(command, cwd=source, env=env, text=True, **pipes) as process:
        process.stdout.readline()

        def time(line):
            print(line, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield time


def run():
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        write_data(data := Path(name))
        ours = stack.enter_context(worker(ROOT, data))
        for commit, jobs in ("586901e", JOBS), ("4e16d0f", CODES):
            if not unpack_release(commit, data / commit):
                yield Result(f"Against {commit}", None, note="not a git checkout")
                continue
            theirs = stack.enter_context(worker(data / commit, data))
            for title, line in jobs.items():
                rounds = [(ours(line), theirs(line)) for _ in range(1 + ROUNDS)][1:]
                seconds = map(statistics.median, zip(*rounds))
                limit = 1.15 if title == "a first prepare" else 1.05  # which now hashes the audio
                yield Result(f"Against {commit}: {title}", *seconds, judged="cost", at_most=limit)
