"""CUDA and MPS against mocks: no proof that a card works, but of what is asked of it."""

import contextlib
import re
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import ttskit as tk
from tests import training
from tests.toys import make_items
from ttskit.compat.speechbrain import PaddedBatch


@pytest.fixture
def card(monkeypatch):
    """Two mock cards. `log` has the calls, `current` the chosen card, `started` whether CUDA is."""
    card = SimpleNamespace(log=[], current=0, started=False, copies=[], pinned=set())
    to, empty = torch.Tensor.to, torch.empty

    class Event:
        def __init__(self, blocking):
            self.record = lambda stream: card.log.append(f"record on {stream}")
            self.synchronize = lambda: card.log.append("wait")

    def pin_memory(tensor):  # as torch does it: the same strides, then a copy
        pinned = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
        card.pinned.add(pinned.data_ptr())
        return pinned.copy_(tensor)

    def send(tensor, target, non_blocking=False):
        if not str(target).startswith("cuda"):
            return to(tensor, target)
        card.copies.append((str(target), tensor.data_ptr() in card.pinned, non_blocking))
        return tensor.clone()

    def start(result):
        card.started = True
        return result

    fakes = {
        "is_available": lambda: start(True), "current_device": lambda: start(card.current),
        "device_count": lambda: 2, "set_device": lambda device: None, "Event": Event,
        "stream": contextlib.nullcontext, "device": contextlib.nullcontext,
        "Stream": lambda device: "the side", "current_stream": lambda device: "the loop's",
    }  # fmt: skip
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(torch, "empty", lambda *a, pin_memory=False, **k: empty(*a, **k))
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    monkeypatch.setattr(torch.Tensor, "to", send)
    monkeypatch.setattr(
        torch.Tensor, "record_stream", lambda _, s: card.log.append(f"keep for {s}")
    )
    return card


def test_a_source_is_held_until_its_copy_has_passed(card):
    def source():
        for _ in range(2):
            array = np.ones(2)
            weakref.finalize(array, card.log.append, "released")
            yield array

    assert len(list(tk.Prefetcher(source()))) == 2
    copying = [entry for entry in card.log if entry != "keep for the loop's"]
    assert copying == ["record on the side", "wait", "released"] * 2 and len(card.log) == 8


def test_float16_is_widened_on_the_card(card, tmp_path):
    store = tk.write_store(tmp_path, [{"mel": np.ones((2, 3), np.float16)}])
    [batch] = tk.Loader(store, batch_size=1, device="cuda")
    assert batch["mel"].dtype == torch.float32 and batch["mel"].sum() == 6


def test_packed_batches_reach_the_card(card, tmp_path):
    items = [{"tokens": [n], "codes": [[n]] * n, "mel": np.full((n, 3), n, "f2")} for n in (2, 1)]
    store, options = tk.write_store(tmp_path, items), {"pack": True, "shuffle": False}
    [batch] = tk.Loader(store, batch_size=2, device="cuda", **options)
    assert batch["mel"].dtype == torch.float32 and batch["mel"][..., 0].tolist() == [[2, 2, 1]]
    options["transform"] = lambda batch, _: batch.for_transformers()
    [inputs] = tk.Loader(tk.SpeechLMDataset(store), batch_size=2, device="cuda", **options)
    assert inputs["cu_seq_lens_q"].tolist() == [0, 5, 9] and inputs["max_length_q"] == 5
    assert set(card.copies) == {("cuda:0", True, True)}


@pytest.mark.parametrize("device", ["auto", "cuda"])
@pytest.mark.parametrize("prefetch", [False, True])
def test_the_card_is_chosen_at_the_first_batch(card, tmp_path, device, prefetch):
    store = tk.write_store(tmp_path, make_items())
    loader = tk.Loader(store, batch_size=8, device=None if prefetch else device)
    batches = iter(tk.Prefetcher(loader, device=device) if prefetch else loader)
    assert not card.started  # so a trainer can still fork
    card.current = 1
    assert len(list(batches)) == 3 and {target for target, *_ in card.copies} == {"cuda:1"}


def test_the_documented_lightning_use_overlaps_copies(card, tmp_path):
    page = (Path(__file__).parents[2] / "docs/training.md").read_text(encoding="utf-8")
    code = re.search(r"### Lightning.*?```py\n(.*?)```", page, re.DOTALL)[1]
    trainer = SimpleNamespace(fit=lambda _, *loaders, **__: [list(each) for each in loaders])
    names = dict(zip(("train", "val"), training.write_data(tmp_path).split(0.2)))
    names |= {"lightning": SimpleNamespace(Trainer=lambda **_: trainer), "tk": tk}
    exec(code, names | {"module": None, "checkpoint_or_none": None})
    assert set(card.copies) == {("cuda:0", True, True)} and "record on the side" in card.log


def test_an_expanded_tensor_is_pinned_and_arrives(card):
    wide = torch.arange(2)[:, None].expand(2, 3)
    [arrived] = tk.Loader(make_items(2), batch_size=2, transform=lambda *_: wide, device="cuda")
    padded = PaddedBatch([{"x": torch.ones(1)}], padding_func=lambda _: (wide, wide))
    for found in arrived, tk.Batch(x=wide).pin_memory()["x"], padded.pin_memory().x.data:
        assert found.tolist() == [[0, 0, 0], [1, 1, 1]]


def test_float64_reaches_mps_as_float32(monkeypatch):
    to = torch.Tensor.to

    def send(tensor, target, non_blocking=False):
        if str(target) == "mps" and tensor.dtype == torch.float64:
            raise TypeError("the MPS framework doesn't support float64")
        return tensor if str(target) == "mps" else to(tensor, target)

    monkeypatch.setattr(torch.Tensor, "to", send)
    [batch] = tk.Prefetcher([tk.Batch(x=np.ones(2), n=np.arange(2))], device="mps")
    assert (batch["x"].dtype, batch["n"].dtype) == (torch.float32, torch.int64)
    assert tk.Batch(x=torch.ones(2).double()).to("mps")["x"].dtype == torch.float32


@pytest.mark.skipif(torch.backends.mps.is_built(), reason="no GPU may be here: MPS is")
def test_auto_passes_over_an_mps_that_cannot_allocate(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    [batch] = tk.Prefetcher([torch.ones(1)], device="auto")
    assert batch.device.type == "cpu"
