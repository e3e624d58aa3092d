"""How many pairs of phonemes the chosen sentences cover, against random ones of the same length.

The pairs are counted apart from the kit: on phonemizer's own phones, where a diphthong is one.
"""

import time
from itertools import pairwise

import numpy as np

import ttskit as tk
from benchmarks.harness import DATA, Result, ljspeech


def count_pairs(sentences):
    from phonemizer import phonemize
    from phonemizer.separator import Separator

    lines = phonemize(sentences, "en-us", separator=Separator(phone=" ", word="|"))
    return len({pair for line in lines for pair in pairwise(line.replace("|", " ").split())})


def draw(texts, characters, seed):
    """Return random texts, at least as long in all as `characters`."""
    order = [texts[i] for i in np.random.default_rng(seed).permutation(len(texts))]
    return order[: 1 + np.searchsorted(np.cumsum([len(text) for text in order]), characters)]


def run():
    if not (DATA / "ljspeech_full").is_dir():
        yield Result("choosing sentences", None, note="the real corpora are absent")
        return
    texts, seconds = ljspeech()[0], []
    for _ in range(2):  # the second call finds the phonemes in memory
        start = time.process_time()
        chosen = tk.choose_sentences(texts, 200, "en")
        seconds.append(time.process_time() - start)
    ours, length = count_pairs(chosen), sum(map(len, chosen))
    random = np.median([count_pairs(draw(texts, length, seed)) for seed in range(5)])
    name = "phoneme pairs in 200 of LJSpeech's texts, against random ones as long"
    note = f"{ours:,} against {random:,.0f}, the median of 5; {length:,} characters"
    yield Result(name, ours / random, unit="×", judged="value", at_least=1.3, note=note)
    note = f"CPU time; {seconds[0]:.0f} s with phonemising"
    yield Result(
        "choosing them, once phonemised", seconds[1], judged="value", at_most=10, note=note
    )
