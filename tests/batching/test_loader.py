import gc
import pickle
import subprocess
import sys
import tempfile
import time

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, DataLoader, Subset

import ttskit as tk
from tests.toys import assert_all_same, assert_same, kit_threads, make_items, pad_and_stack


@pytest.fixture
def store(tmp_path):
    return tk.write_store(tmp_path, make_items(60, bands=80, longest=400), pad_values={"mel": -5})


@pytest.mark.slow
@settings(max_examples=25)
@given(
    count=st.integers(1, 30),
    bands=st.sampled_from([1, 3, 700]),  # the widest goes through the pooled buffers
    dtype=st.sampled_from(["float32", "float16"]),
    pad_to=st.integers(1, 5),
    pads=st.sampled_from([{}, {"mel": -4.5, "codes": 1024}, {"mel": -11.5129, "codes": -1}]),
    caps=st.sampled_from([{"batch_size": 7}, {"max_frames": 300}]),
    workers=st.integers(0, 3),
    seed=st.integers(0, 99),
)
def test_equals_plain_padding_and_a_dataloader(
    count, bands, dtype, pad_to, pads, caps, workers, seed
):
    items = [i | {"mel": i["mel"].astype(dtype)} for i in make_items(count, seed, bands)]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("ttskit.store.shards.SHARD_BYTES", 9000)
            store = tk.write_store(folder, items, pad_values=pads)[::-1]
        items, options = items[::-1], {"pad_to": pad_to, "seed": seed, **caps}
        plan = list(tk.BucketSampler([len(item["mel"]) for item in items], **options))
        expected = [pad_and_stack([items[i] for i in batch], pad_to, pads) for batch in plan]
        assert_all_same(tk.Loader(store, workers=workers, **options), expected)
        assert_all_same(tk.Loader(items, workers=workers, pad_values=pads, **options), expected)
        plain = DataLoader(
            store, batch_sampler=plan, collate_fn=lambda rows: tk.collate(rows, pad_to=pad_to)
        )
        assert_all_same(plain, expected)


KEEP = {
    "tensor": lambda mel: mel,
    "slice": lambda mel: mel[1:, 2:5],
    "numpy": lambda mel: mel.numpy(),
    "numpy slice": lambda mel: mel[0].numpy()[::2].T,
    "dlpack": lambda mel: np.from_dlpack(mel),
    "storage": lambda mel: torch.empty(0).set_(mel.untyped_storage()),
}


@pytest.mark.slow
@given(kinds=st.lists(st.sampled_from([None, None, *KEEP]), min_size=8, max_size=8))
def test_what_is_kept_never_changes(wide_store, kinds):
    kept, loader = [], tk.Loader(wide_store, batch_size=5)
    for kind, batch in zip(kinds * 3, (batch for _ in range(3) for batch in loader)):
        if kind:
            view = KEEP[kind](batch["mel"])
            kept.append((view, torch.as_tensor(view).clone()))
    assert all(torch.equal(torch.as_tensor(view), copy) for view, copy in kept)


@pytest.fixture(scope="module")
def wide_store(tmp_path_factory):
    items = [{"mel": np.full((100 + n, 200), n, np.float32)} for n in range(40)]
    return tk.write_store(tmp_path_factory.mktemp("wide"), items)


def test_a_peek_costs_nothing_and_a_pass_advances_the_epoch(store):
    loader = tk.Loader(store, batch_size=8)
    peeked = loader.peek()
    first, second = list(loader), list(loader)
    assert_same(peeked, first[0])
    assert [b["id"] for b in first] != [b["id"] for b in second] and loader.epoch == 2
    loader.set_epoch(1)
    assert_all_same(loader, second)


def test_fields_do_not_change_the_plan(store):
    whole = tk.Loader(store, max_frames=2000, pad_to=7)
    for data in (store, Subset(store, range(len(store)))):
        whole.set_epoch(0)
        part = tk.Loader(data, max_frames=2000, pad_to=7, fields=["id", "tokens"])
        assert_all_same(
            part, [{k: b[k] for k in ("id", "tokens", "tokens_lengths")} for b in whole]
        )


def test_given_lengths_spare_the_scan():
    class Counting(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    items = Counting(make_items())
    loader = tk.Loader(items, batch_size=4, lengths=[len(item["mel"]) for item in items])
    assert items.reads == 1
    assert_all_same(loader, tk.Loader(items, batch_size=4))


def test_transforms_repeat_with_the_seed_and_differ_between_batches_and_epochs(store):
    def draws(workers, seed=0):
        def draw(_, generator):  # local, as in a notebook, so it cannot be pickled
            return {"draw": [torch.rand(1, generator=generator)]}

        loader = tk.Loader(store, batch_size=8, transform=draw, workers=workers, seed=seed)
        return [batch["draw"][0].item() for _ in range(2) for batch in loader]

    assert draws(4) == draws(0) and len(set(draws(4) + draws(4, seed=1))) == 4 * 8


def test_largest_batches_bound_every_epoch(store):
    loader = tk.Loader(store, max_frames=1500, max_tokens=60)
    worst = list(loader.largest_batches())
    assert loader.epoch == 0
    real = [batch for _ in range(10) for batch in loader]
    for field in ("mel", "tokens"):
        for size in (lambda t: t.numel(), lambda t: t.shape[0], lambda t: t.shape[1]):
            assert max(size(b[field]) for b in worst) >= max(size(b[field]) for b in real)


@pytest.mark.slow
def test_waiting_tells_a_slow_source_from_a_slow_loop(store):
    slow = tk.Loader(store, batch_size=20, transform=lambda batch, _: time.sleep(0.05))
    quick = tk.Loader(store, batch_size=20)
    list(slow)
    for _ in quick:
        time.sleep(0.2)
    assert 0 < quick.waiting < 0.5 < slow.waiting <= 1


@pytest.mark.parametrize("options", [{}, {"workers": 3}, {"device": "meta", "workers": 2}])
def test_no_thread_outlives_a_break_or_an_exception(store, options):
    gc.disable()  # so that it is shown to need no collection
    try:
        for _ in range(30):
            for _ in tk.Loader(store, batch_size=4, **options):
                break
        assert not kit_threads()
        with pytest.raises(ZeroDivisionError) as caught:
            list(tk.Loader(store, batch_size=4, transform=lambda *_: 1 / 0, **options))
        assert caught.traceback[-1].name == "<lambda>" and not kit_threads()
    finally:
        gc.enable()


def test_mistakes_are_named(store):
    longest = store["id"][np.flatnonzero(store.lengths("mel") > 300)[0]]
    with pytest.raises(tk.DataError, match=f"'{longest}'.*max_frames=300"):
        tk.Loader(store, max_frames=300)
    with pytest.raises(ValueError, match="no field 'mels'"):
        tk.Loader(store, batch_size=2, fields=["mels"])
    with pytest.raises(tk.DataError, match="empty"):
        tk.Loader(store[:0], batch_size=2)
    with pytest.raises(tk.DataError, match="pass lengths="):
        tk.Loader([{"x": [1]}], batch_size=2)
    with pytest.raises(ValueError, match="1 entries for 60 items"):
        tk.Loader(store, batch_size=2, lengths=[3])
    with pytest.raises(TypeError, match="Prefetcher"):
        tk.Loader(iter(store), batch_size=2)


def test_torchs_wrappers_keep_the_stores_padding(store):
    joined = ConcatDataset([Subset(store, range(30)), store[30:]])
    assert_all_same(tk.Loader(joined, batch_size=8), tk.Loader(store, batch_size=8))


def test_a_used_loader_pickles(wide_store):
    loader = tk.Loader(wide_store, batch_size=5)
    list(loader)
    assert_all_same(pickle.loads(pickle.dumps(loader)), loader)


@pytest.mark.slow
def test_the_collector_may_close_a_pass_from_a_fetch_thread():
    program = """
import gc, threading, ttskit as tk
gc.disable()
abandoned, collected = threading.Event(), threading.Event()
def collect(batch, _):
    if batch["n"] == 4 and abandoned.wait():
        gc.collect()
        collected.set()
items = [{"n": n, "tokens": [1]} for n in range(40)]
cycle = [iter(tk.Loader(items, batch_size=1, shuffle=False, workers=4, depth=4, transform=collect))]
cycle.append(cycle)
next(cycle[0])
del cycle
abandoned.set()
print(collected.wait(10), flush=True)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (done.returncode, done.stdout.strip(), done.stderr) == (0, b"True", b"")


@pytest.mark.parametrize(("field", "cap"), [("mel", "max_frames"), ("tokens", "max_tokens")])
def test_an_item_that_grows_between_reads_is_named(field, cap):
    items = [{"id": f"i{n}", "mel": np.ones((5, 2)), "tokens": np.ones(5)} for n in range(4)]
    loader = tk.Loader(items, **{cap: 20})
    items[2][field] = np.concatenate([items[2][field]] * 2)
    with pytest.raises(
        tk.DataError, match=f"'i2'.*10 steps of '{field}'.*planned with 5.*lengths="
    ):
        list(loader)
    advised = tk.Loader(items, **{cap: 20}, lengths={"mel": [10] * 4, "tokens": [10] * 4})
    assert [len(batch["id"]) for batch in advised] == [2, 2]


def test_given_lengths_may_count_another_unit():
    waves = [{"wave": np.ones(256 * frames)} for frames in (3, 4)]
    assert len(list(tk.Loader(waves, max_frames=8, lengths=[3, 4]))) == 1
