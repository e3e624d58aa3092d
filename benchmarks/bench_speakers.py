"""How well and how fast voices are told apart, on talks made of the six real speakers.

The talks' orders were not used to set any limit, but the voices were.
"""

import os
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import soundfile

import ttskit as tk
from benchmarks.harness import DATA, Result
from tests.segmenting import talks
from ttskit.features.speakers import group

SEEDS = range(100, 108)


def add_overlaps(path, truth, turns, seed):
    """Lay 1.5 s of another speaker over each turn of over 5 s, and return those times."""
    rng, wave, laid = np.random.default_rng(seed), talks.load(path), []
    for start, end, who in (turn for turn in truth if turn[1] - turn[0] > 5):
        others = [other for name, other in turns if name != who]
        other = others[rng.integers(len(others))][: int(1.5 * talks.RATE)]
        at = rng.uniform(start + 1, end - 2.5)
        wave[int(at * talks.RATE) :][: len(other)] += other
        laid.append((at, at + len(other) / talks.RATE, who))
    soundfile.write(path, wave, talks.RATE)
    return laid


def cut_talks(folder):
    turns, total, seconds, heard = talks.load_turns(DATA), Counter(), 0, 0
    for seed in SEEDS:
        truth = talks.make_talk(turns, path := folder / f"{seed}.wav", seed)
        start = time.process_time()
        clips = tk.segment(path)
        seconds, heard = seconds + time.process_time() - start, heard + truth[-1][1]
        total.update(talks.score_talk(clips, truth), clips=len(clips))
        total["six"] += len(set(clips["speaker"])) == 6
    note = f"{len(SEEDS)} talks, {total['clips']} clips"
    rows = {
        "talks with six voices found": (total["six"] / len(SEEDS), {"at_least": 100}),
        "clips with the right voice": (total["right"] / total["clips"], {"at_least": 95}),
        "clips with two voices": (total["two"] / total["clips"], {"at_most": 2}),
        "speech kept": (total["kept"] / len(SEEDS), {}),
    }
    for name, (share, target) in rows.items():
        yield Result(name, 100 * share, unit="%", judged="value", note=note, **target)
    yield Result("an hour's pauses and voices", 3600 * seconds / heard, note="CPU time, 16 kHz WAV")

    found = []
    for seed in SEEDS[:2]:
        truth = talks.make_talk(turns, path := folder / f"overlap_{seed}.wav", seed)
        laid, clips = add_overlaps(path, truth, turns, seed), tk.segment(path)
        for overlap in laid:
            found.append(all(talks.seconds_by_speaker(c, [overlap])[0][0] <= 0.7 for c in clips))
    note = f"of {len(found)}, each 1.5 s long"
    yield Result("overlaps left out", 100 * np.mean(found), unit="%", judged="value", note=note)


def group_many(clips=10_000, speakers=200):
    rng = np.random.default_rng(0)
    means = rng.normal(size=(speakers, 58))[np.arange(clips) % speakers]
    means += rng.normal(0, 8**-0.5, means.shape)
    start = time.perf_counter()
    found = len(set(group(means, np.full(clips, 8))))
    note = f"{found} groups of {speakers} simulated speakers"
    return Result(f"grouping {clips:,} clips' vectors", time.perf_counter() - start, note=note)


def run():
    if (DATA / "speakers").is_dir():
        with tempfile.TemporaryDirectory() as top, mock.patch.dict(os.environ, TTSKIT_CACHE=top):
            yield from cut_talks(Path(top))
    else:
        yield Result("voices in talks", None, note="the real corpora are absent")
    yield group_many()
