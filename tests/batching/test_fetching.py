"""Every kind of dataset gives the same batches, with its store's padding and axes."""

import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset

import ttskit as tk
from tests.toys import assert_all_same, assert_same, make_items, pad_and_stack, tone_corpus

ITEMS, PADS = make_items(24), {"mel": -11.5, "pitch": -1}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tk.write_store(tmp_path_factory.mktemp("store"), ITEMS, pad_values=PADS)


class Wrapper:
    def __init__(self, data, change=lambda item: item):
        self.data, self.change, self.itself = data, change, [self]

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.change(self.data[index])


def as_tensors(item):
    return {k: torch.tensor(v) if isinstance(v, np.ndarray) else v for k, v in item.items()}


CHANGES = {
    "none": lambda item: item,
    "pickled": lambda item: pickle.loads(pickle.dumps(item)),
    "copied": lambda item: item.copy(),
    "a new dict": lambda item: {**item},
    "a new mel": lambda item: item | {"mel": item["mel"] + 0},
    "slices": lambda item: {k: v[:][:99] if np.ndim(v) else v for k, v in item.items()},
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_an_item_knows_its_stores_padding(store, change):
    items = list(map(change, store))
    assert_same(tk.collate(items, pad_to=4), pad_and_stack(ITEMS, 4, PADS))
    assert_same(tk.collate(items, pad_values={"mel": 0}), pad_and_stack(ITEMS, 1, {"pitch": -1}))
    assert {type(item["mel"]) for item in items} == {np.ndarray}


def test_an_array_keeps_its_padding_under_another_name(store):
    batch = tk.collate([{"labels": item["mel"]} for item in store])
    assert batch["labels"].equal(pad_and_stack(ITEMS, 1, PADS)["mel"])


def test_a_mel_is_padded_with_its_presets_silence():
    store = tk.prepare(tk.demo_corpus()[:2])
    batch, silence = tk.collate(list(store)), tk.log_mel(np.zeros(4096, np.float32), 22_050).min()
    assert batch["mel"][~batch.mask("mel")].unique().tolist() == [pytest.approx(silence)]


KINDS = {
    "store": lambda store: store,
    "list": list,
    "wrapper": Wrapper,
    "wrapper that makes tensors": lambda store: Wrapper(Wrapper(store), as_tensors),
    "torch's": lambda store: ConcatDataset([Subset(store, range(9)), store[9:]]),
    "torch's, around a list": lambda store: ConcatDataset([Subset(ITEMS, range(9)), store[9:]]),
}


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_every_kind_of_dataset_gives_the_same_batches(store, kind):
    options = {"max_frames": 150, "max_tokens": 40, "pad_to": 4}
    plan = tk.BucketSampler(store.lengths("mel"), store.lengths("tokens"), **options)
    expected = [pad_and_stack([ITEMS[i] for i in rows], 4, PADS) for rows in plan]
    assert_all_same(tk.Loader(kind(store), **options), expected)


@pytest.mark.slow
def test_items_keep_their_padding_through_worker_processes(store):
    items = list(DataLoader(store, batch_size=None, num_workers=1))
    wrapped = DataLoader(Wrapper(store, dict), len(store), num_workers=1, collate_fn=tk.collate)
    assert_all_same([tk.collate(items), *wrapped], [pad_and_stack(ITEMS, 1, PADS)] * 2)


def test_a_datasets_own_padding_comes_before_its_stores(store):
    wrapper = Wrapper(store)
    wrapper.pad_values = {"mel": 0}
    [batch] = tk.Loader(Subset(wrapper, range(24)), batch_size=24, shuffle=False)
    assert_same(batch, pad_and_stack(ITEMS, 1, {"pitch": -1}))


def test_stores_that_pad_differently_need_one_value(store, tmp_path):
    other = tk.write_store(tmp_path, ITEMS[9:], pad_values=PADS | {"mel": -4})
    joined, options = ConcatDataset([store[:9], other]), {"batch_size": 24, "shuffle": False}
    for fault in (lambda: tk.Loader(joined, **options), lambda: tk.collate([store[0], other[0]])):
        with pytest.raises(tk.DataError, match="pad 'mel' differently"):
            fault()
    with pytest.raises(tk.DataError, match="pad 'mel' differently"):
        list(tk.Loader([*store, other[0]], batch_size=25))
    assert_all_same(tk.Loader(joined, pad_values=PADS, **options), [pad_and_stack(ITEMS, 1, PADS)])


@pytest.fixture(scope="module")
def apart(tmp_path_factory):
    """Stores of two clips that were prepared apart, by what differs from the first."""
    folder = tmp_path_factory.mktemp("apart")
    corpus = tone_corpus(folder, 2).with_columns(speaker="ann", text="ab")
    changes = {
        "first": ({}, "characters"),
        "longer tables": ({"speaker": ["ann", "bo"], "text": "bя"}, "characters"),
        "speaker_id": ({"speaker": "bo"}, "characters"),
        "language_id": ({"language": "de"}, "characters"),
        "tokens": ({}, tk.tokenizer("characters", symbols="_ba")),
    }
    return {
        name: tk.prepare(corpus.with_columns(**columns), folder / name, mel=None, text=text)
        for name, (columns, text) in changes.items()
    }


JOINS = {
    "ConcatDataset": lambda a, b: tk.Loader(ConcatDataset([a, b]), batch_size=4),
    "of wrappers": lambda a, b: tk.Loader(ConcatDataset([a, Wrapper(b, dict)]), batch_size=4),
    "list": lambda a, b: tk.Loader([*a, *b], batch_size=4),
    "never in one batch": lambda a, b: list(
        tk.Loader(Subset(ConcatDataset([a, b]), [1, 2]), batch_size=1)
    ),
    "DataLoader": lambda a, b: list(DataLoader(ConcatDataset([a, b]), 4, collate_fn=tk.collate)),
}


@pytest.mark.parametrize("join", JOINS.values(), ids=JOINS)
def test_stores_join_only_if_their_tables_agree(apart, join):
    for name in ("speaker_id", "language_id", "tokens"):
        with pytest.raises(tk.DataError, match=f"number '{name}' differently.*like=first"):
            join(apart["first"], apart[name])
    assert len(join(apart["first"], apart["longer tables"])) in (1, 2)
    assert len(join(apart["longer tables"], apart["first"])) in (1, 2)


def test_a_wrapper_may_renumber_the_speakers_itself(apart):
    second = Wrapper(apart["speaker_id"], lambda x: x | {"speaker_id": x["speaker_id"] + 1})
    [batch] = tk.Loader(ConcatDataset([apart["first"], second]), batch_size=4, shuffle=False)
    assert batch["speaker_id"].tolist() == [0, 0, 1, 1]
    assert type(pickle.loads(pickle.dumps(apart["first"][0]["speaker_id"]))) is int


def test_torchs_wrappers_take_their_lengths_from_their_stores(store, monkeypatch):
    reads, row = [], tk.Store._row
    monkeypatch.setattr(tk.Store, "_row", lambda self, n: reads.append(n) or row(self, n))
    tk.Loader(ConcatDataset([Subset(store, [5, -1]), store]), max_frames=99, max_tokens=99)
    assert set(reads) == {5, 0}  # the first item of each part


def test_a_vector_as_long_as_one_batchs_frames_is_not_padded():
    items = [{"mel": np.ones((n, 1)), "voice": np.ones(3)} for n in (3, 3, 7, 7)]
    batches = tk.Loader(items, batch_size=2, pad_to=4, shuffle=False)
    assert [(b["mel"].shape[1], b["voice"].shape[1]) for b in batches] == [(4, 3), (8, 3)]


def test_buffers_are_reused_but_not_under_autograd(tmp_path, monkeypatch):
    items = [{"mel": np.full((100 + n, 200), n, np.float32)} for n in range(40)]
    store = tk.write_store(tmp_path, items)
    loader = tk.Loader(store, batch_size=5, workers=0)
    batch = next(iter(tk.Loader(store, batch_size=5, workers=0)))
    weight, total = torch.ones(1, requires_grad=True), batch["mel"].sum()
    loss = (weight * batch["mel"]).sum()
    del batch
    pool, made = store._mapped.pool, []
    allocate = pool._allocate
    monkeypatch.setattr(pool, "_allocate", lambda size: made.append(size) or allocate(size))
    assert sum(1 for _ in range(3) for _ in loader) == 24 and len(made) <= 4
    loss.backward()
    assert weight.grad == total


def test_rows_are_requested_ahead_once_the_disk_is_felt(store, monkeypatch):
    requested, real, counter = [], store._source.read_ahead, "_count_disk_waits"
    monkeypatch.setattr(
        store._source, "read_ahead", lambda rows, n: requested.append(list(rows)) or real(rows, n)
    )
    monkeypatch.setattr(f"ttskit.batching.fetching.{counter}", lambda: 7)
    expected = list(tk.Loader(store, batch_size=2))
    assert requested == []
    monkeypatch.setattr(f"ttskit.batching.fetching.{counter}", iter(range(99)).__next__)
    assert_all_same(tk.Loader(store, batch_size=2), expected)
    assert requested == list(tk.BucketSampler(store.lengths("mel"), batch_size=2))[1:]
