import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import ttskit as tk
from tests.toys import assert_same, make_items, pad_and_stack


@pytest.mark.parametrize("pad_to", [1, 3])
def test_equals_plain_padding(pad_to):
    items, pads = make_items(), {"mel": -11.5, "codes": -1}
    batch = tk.collate(items, pad_to=pad_to, pad_values=pads)
    assert_same(batch, pad_and_stack(items, pad_to, pads))


def test_worked_example():
    batch = tk.collate(
        [
            {"tokens": [4, 5], "targets": [5, 6], "mel": torch.ones(3, 1).double()},
            {"tokens": [7], "targets": [8], "mel": torch.ones(1, 1).half()},
        ],
        pad_to=2,
    )
    assert batch["tokens"].tolist() == [[4, 5], [7, 0]]
    assert batch["targets"].tolist() == [[5, 6], [8, -100]]
    assert batch["mel"].dtype == torch.float32
    assert batch.mask("mel").tolist() == [[True, True, True, False], [True, False, False, False]]
    assert batch.positions("mel").tolist() == [[1, 2, 3, 0], [1, 0, 0, 0]]
    assert batch.stop_targets().tolist() == [[0, 0, 1, 1], [1, 1, 1, 1]]
    assert batch.stop_targets().dtype == torch.float32


def test_a_users_own_fields_pass_through():
    items = [
        {"mel": np.ones((n, 1)), "voiced": np.ones(n, bool), "embedding": np.ones(7), "age": n / 2}
        | {"words": ["a"] * n, "note": None}
        for n in (1, 3)
    ]
    batch = tk.collate(items, pad_to=4)
    assert batch["voiced"].tolist() == [[True, False, False, False], [True, True, True, False]]
    assert batch["embedding"].shape == (2, 7)
    assert batch["age"].tolist() == [0.5, 1.5]
    assert batch["words"] == [["a"], ["a", "a", "a"]]
    assert batch["note"] == [None, None]


def test_pad_to_leaves_tokens_that_happen_to_match_the_frames():
    batch = tk.collate([{"mel": np.ones((3, 1)), "tokens": [1, 2, 3]}], pad_to=2)
    assert (batch["mel"].shape[1], batch["tokens"].shape[1]) == (4, 3)


@pytest.mark.slow
def test_to_returns_a_new_batch():
    batch = tk.collate(make_items(2))
    moved = batch.to("meta", non_blocking=True)
    assert isinstance(moved, tk.Batch) and moved["id"] == batch["id"]
    assert moved.mask("mel").device.type == "meta" and batch["mel"].device.type == "cpu"


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([], "empty"),
        ([(1, 2)], "Item 0 is a tuple"),
        ([{"id": "a", "x": 1}, {"id": "b"}], r"Item 1 \(id 'b'\) has the fields"),
        ([{"mel": np.ones((80, 3))}, {"mel": np.ones((80, 5))}], "'mel'.*Time must be the first"),
        ([{"x": [1]}, {"x": None}], "Item 1 has x=None"),
    ],
)
def test_bad_items_are_named(items, message):
    with pytest.raises(ValueError, match=message):
        tk.collate(items)


def test_summary():
    batch = tk.collate([{"<b>": [1, 2, 3]}, {"<b>": [1]}])
    assert "33.3%" in batch._repr_html_() and "&lt;b&gt;" in batch._repr_html_()
    with pytest.raises(KeyError, match="mel"):
        batch.mask("mel")


def test_a_mask_refuses_lengths_beyond_its_axis():
    batch = tk.collate([{"mel": np.ones((frames, 80))} for frames in (90, 100)])
    batch["mel"] = batch["mel"].mT
    for make in (lambda: batch.mask("mel"), lambda: batch.positions("mel"), batch.stop_targets):
        with pytest.raises(ValueError, match=r"mel_lengths exceed axis 1 of mel, \(2, 80, 100\)"):
            make()
    assert "(2, 80, 100)" in batch._repr_html_()


def test_a_stores_axes_give_way_once_its_items_are_edited(tmp_path):
    [item] = tk.write_store(tmp_path, [{"mel": np.ones((6, 1)), "energy": np.ones(6)}])
    item["mel"] = item["mel"][::2]
    assert [tk.collate([item], pad_to=4)[name].shape[1] for name in item] == [4, 6]


@pytest.mark.parametrize(
    ("transformers", "torch_version", "leaks"),
    [
        ("4.51.3", "2.8.0", True),
        ("4.54.0", "2.8.0", True),  # in GPT-2
        ("4.57.1", "2.5.1+cpu", True),
        ("4.57.1", "2.10.0", False),
        ("5.0.0rc1", "2.4.0", False),
    ],
)
def test_versions_that_mix_packed_items_are_refused(
    monkeypatch, transformers, torch_version, leaks
):
    monkeypatch.setitem(sys.modules, "transformers", SimpleNamespace(__version__=transformers))
    monkeypatch.setattr(torch, "__version__", torch_version)
    items = [{"tokens": [7, 8]}, {"tokens": [5]}]
    assert tk.collate(items).for_transformers()["input_ids"].shape == (2, 2)
    with (
        pytest.raises(tk.DataError, match=f"transformers {transformers}")
        if leaks
        else nullcontext()
    ):
        assert tk.collate(items, pack=True).for_transformers()["input_ids"].shape == (1, 3)
