"""Packed speech tokens: LJSpeech's lengths, with 8 codebooks at 12.5 frames a second."""

import csv
import gzip
import math
import os
import tempfile
import warnings
from functools import partial
from itertools import combinations, pairwise

import numpy as np
from torch.utils.data import DataLoader

import ttskit as tk
from benchmarks.corpora import drain
from benchmarks.harness import DATA, Result, ljspeech, race

BUDGET = 8192


def write_store(folder, count):
    texts, samples = ljspeech()
    rng = np.random.default_rng(0)
    items = (
        {
            "id": str(index),
            "speaker": "lj",
            "tokens": list(text.encode()),
            "codes": rng.integers(0, 2048, (-(-n // 1764), 8)),  # 22,050 / 12.5 samples a frame
        }
        for index, (text, n) in enumerate(zip(texts[:count], samples))
    )
    return tk.write_store(folder, items)


def judge(loader):
    """Return the percentages of the budget used and of mates that meet again, in real batches."""
    sizes, pairs = [], []
    for _ in range(4):
        batches = [(sorted(batch["id"]), int(batch["tokens_lengths"].sum())) for batch in loader]
        assert sorted(int(x) for ids, _ in batches for x in ids) == list(range(len(loader.dataset)))
        sizes += [size for _, size in batches]
        pairs.append({pair for ids, _ in batches for pair in combinations(ids, 2)})
    assert max(sizes) <= BUDGET and len(sizes) == 4 * len(loader)
    again = np.mean([len(now & later) / len(now) for now, later in pairwise(pairs)])
    return 100 * np.mean(sizes) / BUDGET, 100 * again


def quality(store):
    for name, by, target in ("no prompts", None, 99), ("with prompts", "speaker", 95):
        data = tk.SpeechLMDataset(store, prompt_by=by)
        packed, padded = (judge(tk.Loader(data, max_frames=BUDGET, pack=x)) for x in (True, False))
        row = partial(Result, unit="%", judged="value")
        yield row(
            f"Packing, {name}: budget used, beside bucketing", packed[0], padded[0], at_least=target
        )
        yield row(
            f"Packing, {name}: mates that meet again, beside bucketing",
            packed[1],
            padded[1],
            at_most=padded[1],
        )


def epoch(store, folder, rounds):
    """The peer is given finished sequences and our plan, so it only reads and collates."""
    import datasets
    from transformers import DataCollatorWithFlattening

    datasets.disable_progress_bars()
    data = tk.SpeechLMDataset(store)
    rows = {"input_ids": [item["tokens"].astype("i4") for item in data]}
    rows["labels"] = [np.append(-100, item["targets"][:-1]).astype("i4") for item in data]
    datasets.Dataset.from_dict(rows).save_to_disk(folder)
    table, collator = (
        datasets.load_from_disk(folder),
        DataCollatorWithFlattening(return_flash_attn_kwargs=True),
    )
    plan = list(tk.BucketSampler(data.lengths("tokens"), max_frames=BUDGET, pack=True))

    def ours(workers):
        loader = tk.Loader(data, max_frames=BUDGET, pack=True, workers=workers)
        return (batch.for_transformers() for batch in loader)

    sides = {("ours", n): lambda n=n: drain(ours(n)) for n in (0, 1)}
    for form in (None, "numpy"):
        for n in (0, min(os.cpu_count(), 8)):
            options = {"collate_fn": collator, "num_workers": n, "persistent_workers": n > 0}
            loader = DataLoader(table.with_format(form), batch_sampler=plan, **options)
            theirs, mine = next(iter(loader)), next(iter(ours(0)))
            assert all(np.array_equal(theirs[k], mine[k]) for k in theirs if k != "labels")
            sides[form, n] = partial(drain, loader)
    seconds = race(sides, rounds)
    peer = min(value for (side, _), value in seconds.items() if side != "ours")
    name = "A packed epoch: against datasets with DataCollatorWithFlattening"
    best = min((0, 1), key=lambda workers: seconds["ours", workers])
    yield Result(name, seconds["ours", best], peer, at_least=5, note=f"workers={best}")
    if best != 1:
        yield Result(name, seconds["ours", 1], peer, note="the default, 1")


def many_speakers(folder):
    """Prompts waste more room where speakers have few clips. Texts have 15 letters a second."""
    for name, column, unit in (
        ("librispeech_dev_clean", "seconds", 1),
        ("common_voice_ps", "milliseconds", 1e-3),
    ):
        with gzip.open(DATA / "durations" / f"{name}.tsv.gz", "rt", encoding="utf-8") as file:
            clips = [
                (x["speaker"], float(x[column]) * unit)
                for x in csv.DictReader(file, delimiter="\t")
            ]
        items = (
            {
                "speaker": who,
                "tokens": [1] * int(15 * s),
                "codes": np.ones((math.ceil(12.5 * s), 8), int),
            }
            for who, s in clips
            if s <= 30
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*get no prompt")
            data = tk.SpeechLMDataset(
                tk.write_store(f"{folder}/{name}", items), prompt_by="speaker"
            )
        sizes = [batch["tokens"].numel() for batch in tk.Loader(data, max_frames=BUDGET, pack=True)]
        used = 100 * np.mean(sizes) / BUDGET
        yield Result(f"Packing with prompts, {name}: budget used", used, None, "%", "value")


def planning(store, items, rounds):
    lengths = np.random.default_rng(0).choice(tk.SpeechLMDataset(store).lengths("tokens"), items)
    make = partial(tk.BucketSampler, lengths, max_frames=BUDGET)
    seconds = race({pack: partial(make, pack=pack) for pack in (True, False)}, rounds)
    name = f"Packing {items:,} items, against bucketing them"
    yield Result(name, seconds[True], seconds[False], judged="cost", at_most=10)


def run(count=None, rounds=3):
    with tempfile.TemporaryDirectory() as folder:
        store = write_store(f"{folder}/store", count)
        yield from quality(store)
        yield from many_speakers(folder) if (DATA / "durations").is_dir() else ()
        yield from planning(store, 10**6, rounds)
        yield from epoch(store, f"{folder}/table", rounds)
