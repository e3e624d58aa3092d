"""Feeding a CUDA card. Needs only torch, NumPy and pyarrow."""

import tempfile
import time

import torch

import ttskit as tk
from benchmarks.corpora import BATCH, drain, ljspeech_items
from benchmarks.harness import Result, race

WAITING = "CUDA: time spent waiting at a 20 ms step"
RATE = "CUDA: rate, against the slower of the pinned copy and the fetch"


def finished(work):
    def run():
        work()
        torch.cuda.synchronize()

    return run


def run():
    if not torch.cuda.is_available():
        yield from (Result(name, None, note="no card") for name in (WAITING, RATE))
        return
    card = torch.cuda.get_device_name()
    with tempfile.TemporaryDirectory() as folder:
        store = tk.write_store(folder, ljspeech_items())
        options = {"batch_size": BATCH, "fields": ["tokens", "mel"]}
        on_cpu, on_card = tk.Loader(store, **options), tk.Loader(store, device="cuda", **options)
        sizes = [batch["mel"].numel() for batch in on_card]
        host, card_memory = (
            torch.ones(max(sizes)).pin_memory(),
            torch.ones(max(sizes), device="cuda"),
        )

        def copy():
            for size in sizes:
                card_memory[:size].copy_(host[:size], non_blocking=True)

        seconds = race({
            "copy": finished(copy),
            "fetch": lambda: drain(on_cpu),
            "loader": finished(lambda: drain(on_card)),
        })  # fmt: skip
        share = 100 * max(seconds["copy"], seconds["fetch"]) / seconds["loader"]
        yield Result(RATE, share, None, "%", "value", at_least=80, note=card)

        matrix = torch.ones(2048, 2048, device="cuda")
        for batch in on_card:
            until = time.perf_counter() + 0.02
            while time.perf_counter() < until:
                (matrix @ matrix + batch["mel"].mean()).sum().item()
        yield Result(WAITING, 100 * on_card.waiting, None, "%", "value", at_most=1, note=card)
