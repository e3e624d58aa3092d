"""The quality of plans beside Lhotse's and SpeechBrain's, and the time that planning takes."""

import csv
import gzip
import tracemalloc
import warnings
from collections import Counter
from functools import partial
from itertools import combinations, pairwise

import numpy as np

import ttskit as tk
from benchmarks.harness import DATA, Result, ljspeech, race
from benchmarks.peers import import_speechbrain

BUDGET, RATE = 17_226, 22_050 / 256  # 200 s in frames; frames a second
MEASURES = {"mel padding": "%", "text padding": "%", "batches": "", "mates that meet again": "%"}
MEASURES |= {"batches over the budget": ""}
TARGETS = {"one cap": (2.4, None, 456, 5.6, 0), "with tokens": (3.4, 10, 460, 6.0, 0)}


def judge(epoch_of, frames, tokens):
    """Return the measures' means over four epochs, counted in the same way for every sampler."""
    epochs = [epoch_of(epoch) for epoch in range(4)]
    for batches in epochs:
        assert sorted(i for batch in batches for i in batch) == list(range(len(frames)))

    def sizes(lengths):
        return np.array([len(b) * lengths[b].max() for batches in epochs for b in batches])

    def padding(lengths):
        return None if lengths is None else 100 * (1 - 4 * lengths.sum() / sizes(lengths).sum())

    pairs = [{pair for b in batches for pair in combinations(sorted(b), 2)} for batches in epochs]
    again = 100 * np.mean([len(now & later) / len(now) for now, later in pairwise(pairs)])
    over = (sizes(frames) > BUDGET).sum() / 4
    return padding(frames), padding(tokens), len(sizes(frames)) / 4, again, over


def ours(frames, tokens, epoch):
    sampler = tk.BucketSampler(frames, tokens, max_frames=BUDGET)
    sampler.set_epoch(epoch)
    return list(sampler)


def make_cuts(frames):
    from lhotse import CutSet, MonoCut

    return CutSet([MonoCut(str(i), 0, n / RATE, 0) for i, n in enumerate(frames.tolist())])


def lhotse(cuts, kind, epoch):
    from lhotse import dataset

    sampler = getattr(dataset, kind)(cuts, max_duration=BUDGET / RATE, num_buckets=30, shuffle=True)
    sampler.set_epoch(epoch)
    return [[int(cut.id) for cut in batch] for batch in sampler]


def speechbrain(frames, epoch):
    # Its default edges span the budget, not the data. Quantiles, as Lhotse uses, pad far less.
    edges = np.unique(np.quantile(frames, np.arange(1, 31) / 30)).tolist()
    kind = import_speechbrain().dataio.sampler.DynamicBatchSampler
    lengths = frames.tolist()
    return list(kind(lengths, BUDGET, bucket_boundaries=edges, lengths_list=lengths, epoch=epoch))


def compare(name, frames, tokens, targets):
    peer = judge(partial(lhotse, make_cuts(frames), "DynamicBucketingSampler"), frames, tokens)
    other = judge(partial(speechbrain, frames), frames, tokens)
    for mode in list(TARGETS)[: 1 if tokens is None else 2]:
        found = judge(partial(ours, frames, tokens if mode != "one cap" else None), frames, tokens)
        for i, (measure, unit) in enumerate(MEASURES.items()):
            if found[i] is not None:
                yield Result(
                    f"{name}, {mode}: {measure}, beside Lhotse", found[i], peer[i], unit, "value",
                    at_most=TARGETS[mode][i] if targets else None,
                    note=f"SpeechBrain {other[i]:.3g}{unit}",
                )  # fmt: skip


def read_durations(name, column, seconds_each):
    with gzip.open(DATA / "durations" / f"{name}.tsv.gz", "rt", encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    frames = np.array([int(float(row[column]) * seconds_each * RATE) + 1 for row in rows])
    if "characters" not in rows[0]:
        return frames, None
    return frames, np.array([int(row["characters"]) for row in rows])


def loop_weights(lengths, buckets=10):
    """Equal-width buckets and inverse counts, an item at a time, as Coqui computes them."""
    low, high = min(lengths), max(lengths)
    edges = [low + ((high - low) // buckets + 1) * (n + 1) for n in range(buckets)]
    chosen = [next(edge for edge in edges if length <= edge) for length in lengths]
    counts = Counter(chosen)
    weights = np.array([1 / counts[edge] for edge in chosen])
    return weights / np.linalg.norm(weights)


def speeds(frames):
    many = np.random.default_rng(0).choice(frames, 10**7)
    million = many[: 10**6]

    def plan(lengths):
        return sum(map(len, tk.BucketSampler(lengths, max_frames=BUDGET)))

    seconds = race({"ten": partial(plan, many), "one": partial(plan, million)}, rounds=3)
    name = "Planning ten million items, against one million"
    yield Result(name, seconds["ten"], seconds["one"], judged="cost", at_most=20)
    tracemalloc.start()
    assert plan(many) == len(many)
    peak = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    yield Result("Planning ten million items: peak memory", peak, None, "MB", "value", at_most=400)

    cuts, kinds = make_cuts(million[:30_000]), ("BucketingSampler", "DynamicBucketingSampler")
    trial = race({kind: partial(lhotse, cuts, kind, 0) for kind in kinds}, rounds=1)
    kind = min(trial, key=trial.get)
    peer = race({kind: partial(lhotse, make_cuts(million), kind, 0)}, rounds=1)[kind]
    name = "Planning a million items and listing every batch"
    yield Result(name, seconds["one"], peer, at_least=75, note=f"Lhotse's {kind}")

    sides = partial(tk.balance, million, "length"), partial(loop_weights, million.tolist())
    assert np.corrcoef(sides[0](), sides[1]())[0, 1] > 0.8  # alike; outliers move the edges
    name = "Length weights for a million items, against a loop in Coqui's manner"
    yield Result(name, *race(dict(enumerate(sides))).values(), at_least=30)


def run():
    warnings.filterwarnings("ignore", module="lhotse")
    texts, samples = ljspeech()
    frames, real = samples // 256 + 1, (DATA / "ljspeech_full").is_dir()
    name = "LJSpeech" if real else "Generated lengths"
    yield from compare(name, frames, np.array([len(text) for text in texts]), real)
    if (DATA / "durations").is_dir():
        yield from compare(
            "LibriSpeech dev-clean", *read_durations("librispeech_dev_clean", "seconds", 1), False
        )
        yield from compare(
            "Common Voice Pashto", *read_durations("common_voice_ps", "milliseconds", 1e-3), False
        )
    yield from speeds(frames)
