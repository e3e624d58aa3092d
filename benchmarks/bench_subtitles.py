"""How often subtitles that are wrong, or out of step, give wrong clips."""

import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

import ttskit as tk
from benchmarks.harness import DATA, Result, ljspeech
from tests.segmenting import subtitled
from tests.segmenting.readings import make_reading

TRIALS = 30


def another_recordings(cues, rng):
    """Keep the times, so that only the words can tell."""
    first = rng.integers(100, 13_000)
    return subtitled.swap_words(cues, " ".join(ljspeech()[0][first : first + 40]))


def shifted(cues, rng):
    return subtitled.shift(cues, rng.choice([-1, 1]) * rng.uniform(1, 5))


def one_cue_off(cues, rng):
    return subtitled.slip(cues, rng.choice([-1, 1]))


CHANGES = [  # each with the outcome that is counted for a minute of speech, and its target
    ("Another recording's subtitles", another_recordings, "refused", {"at_least": 29}),
    ("Subtitles shifted by 1 to 5 s", shifted, "right", {"at_least": 27}),
    ("Subtitles one cue off", one_cue_off, "wrong", {"at_most": 0}),
    ("Right subtitles with labels", subtitled.add_markup, "refused", {"at_most": 0}),
]


def count_outcomes(change, readings):
    """Count the trials that are refused, give a wrong clip, or keep 80% of the words rightly."""
    outcomes, shares = Counter(), []
    for seed in range(TRIALS):
        rng, reading = np.random.default_rng(seed), readings[seed % len(readings)]
        cues = change(subtitled.make_cues(reading, rng), rng)
        subtitled.write_srt(reading.path.with_suffix(".srt"), cues)
        try:
            wrong, kept = subtitled.score(tk.segment(reading.path, speaker="linda"), reading)
        except tk.DataError:
            outcomes["refused"] += 1
            continue
        outcomes["wrong" if wrong else "right" if kept >= 0.8 else "few"] += 1
        shares.append(kept)
    return outcomes, f"{dict(outcomes)}" + (f"; {np.mean(shares):.0%} kept" if shares else "")


def run():
    if not (DATA / "ljspeech").is_dir():
        yield Result("Checking subtitles", None, note="needs real corpora")
        return
    with tempfile.TemporaryDirectory() as folder:
        readings = [  # of 65 to 80 s, at 20 to 40 dB SNR
            make_reading(
                DATA, Path(folder, f"{n}.wav"), 20 + 10 * (n % 3), n, slice(2 * n, 2 * n + 10)
            )
            for n in range(6)
        ]
        for name, change, outcome, target in CHANGES:
            outcomes, note = count_outcomes(change, readings)
            name = f"{name}: {outcome}, of {TRIALS}"
            yield Result(name, outcomes[outcome], unit="", judged="value", note=note, **target)

        short = [  # of two to four clips: too little speech to learn from
            make_reading(
                DATA, Path(folder, f"{n}.wav"), 20 + 10 * (n % 3), n, slice(n, n + 2 + n % 3)
            )
            for n in range(11, 17)
        ]
        for name, change, *_ in CHANGES:
            outcomes, note = count_outcomes(change, short)
            name = f"{name}, under half a minute: wrong, of {TRIALS}"
            yield Result(name, outcomes["wrong"], unit="", judged="value", note=note)
