"""An epoch of codec tokens at 75 frames a second: a store against a `.pt` file an item."""

import os
import tempfile

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import ttskit as tk
from benchmarks.corpora import BATCH, drain, plan
from benchmarks.harness import Result, ljspeech, race


class Files:
    def __init__(self, folder, texts):
        self.folder, self.tokens = folder, [torch.tensor(list(text.encode())) for text in texts]

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        codes = torch.load(f"{self.folder}/{index}.pt", weights_only=True)
        return {"tokens": self.tokens[index], "codes": codes}


def pad(items):
    return {key: pad_sequence([item[key] for item in items], batch_first=True) for key in items[0]}


def measure(folder, codebooks, target):
    texts, samples = ljspeech()
    generator = torch.Generator().manual_seed(0)
    for index, frames in enumerate(samples * 75 // 22_050):
        codes = torch.randint(1024, (frames, codebooks), generator=generator)
        torch.save(codes, f"{folder}/{index}.pt")
    files = Files(folder, texts)
    store = tk.write_store(f"{folder}/store", files)
    batches = plan(store.lengths("codes"))
    sides = {}
    for workers in (0, min(os.cpu_count(), 8)):
        options = {"num_workers": workers, "persistent_workers": workers > 0}
        loader = DataLoader(files, batch_sampler=batches, collate_fn=pad, **options)
        for theirs, ours in zip(loader, tk.Loader(store, batch_size=BATCH)):
            assert all(np.array_equal(theirs[key], ours[key]) for key in theirs)
        sides["files", workers] = lambda each=loader: drain(each)
    for workers in (0, 1):
        sides["store", workers] = lambda n=workers: drain(
            tk.Loader(store, batch_size=BATCH, workers=n)
        )
    seconds = race(sides, rounds=3)
    peer = min(value for (side, _), value in seconds.items() if side == "files")
    name = f"Codec epoch, {codebooks} × 1,024 codes: against a .pt file an item"
    best = min((0, 1), key=lambda workers: seconds["store", workers])
    yield Result(name, seconds["store", best], peer, at_least=target, note=f"workers={best}")
    if best != 1:
        yield Result(name, seconds["store", 1], peer, note="the default, 1")


def run():
    for codebooks, target in ((1, 60), (8, 30)):
        with tempfile.TemporaryDirectory() as folder:
            yield from measure(folder, codebooks, target)
