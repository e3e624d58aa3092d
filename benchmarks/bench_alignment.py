"""How near CTC durations come to known word boundaries, and the pitch to known glides."""

import re
from importlib.util import find_spec

import numpy as np

import ttskit as tk
from benchmarks.harness import DATA, Result
from tests.features.test_prosody import glide_errors

FRAME = 256 / 22_050


def spans(symbols, durations, word):
    """Return the start and end, in seconds, of each match of `word` in a string of symbols."""
    times = np.cumsum([0, *durations]) * FRAME
    return times[np.array([match.span() for match in re.finditer(word, symbols)])]


def boundary_errors(name, corpus, truths):
    """Compare the stored CTC durations with the truth, where both have the same words."""
    store = tk.prepare(corpus, text="characters", durations="ctc")
    found = [
        spans(store[i]["text"], store[i]["durations"], "[A-Za-z']+") for i in range(len(store))
    ]
    errors = [abs(ours - truth) for ours, truth in zip(found, truths) if len(ours) == len(truth)]
    ms = 1000 * np.concatenate(errors).ravel()
    note = f"{len(ms)} boundaries in {len(errors)} clips, 90% within {np.quantile(ms, 0.9):.0f} ms"
    name = f"CTC word boundaries, median error: {name}"
    return Result(name, np.median(ms), unit="ms", judged="value", at_most=30, note=note)


def textgrid_words(path):
    return [(start, end) for start, end, word in tk.durations.read_textgrid(path)["words"] if word]


def run():
    name = "pitch of synthetic glides, worst frame"
    if find_spec("parselmouth"):
        glides = [(80, 160), (300, 120), (200, 600)]
        worst = max(glide_errors("hifigan", *glide).max() for glide in glides)
        yield Result(name, 100 * worst, unit="%", judged="value", at_most=1)
    else:
        yield Result(name, None, note="needs praat-parselmouth")
    if not find_spec("transformers"):
        yield Result("CTC word boundaries", None, note="needs transformers")
        return
    if (DATA / "ljspeech").is_dir():
        corpus = tk.read_corpus(DATA / "ljspeech/LJSpeech-1.1")
        grids = [DATA / f"ljspeech/TextGrid/LJSpeech/{name}.TextGrid" for name in corpus["id"]]
        yield boundary_errors("LJSpeech's TextGrids", corpus, list(map(textgrid_words, grids)))
    # The aligner's two time constants were set on the clips above; these voices had no part in it.
    demo = tk.demo_corpus()
    demo = demo[demo["speaker"] != "ljspeech"][::2]
    truths = [
        spans(phonemes.replace(" ", ""), durations, r"[^|,.;:?!]+")
        for phonemes, durations in zip(demo["phonemes"], demo["durations"])
    ]
    yield boundary_errors("two synthetic voices", demo, truths)
