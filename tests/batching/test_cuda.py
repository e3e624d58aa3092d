"""These need a CUDA card, and beyond it only torch, NumPy, pyarrow and pytest."""

import time

import numpy as np
import pytest
import torch

import ttskit as tk
from tests.toys import assert_all_same, kit_threads, make_items
from ttskit.store.buffers import BufferPool

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def keep_the_card_busy():
    torch.cuda._sleep(20_000_000)  # clock cycles: about 10 ms


@pytest.fixture(params=["float32", "float16"])
def store(request, tmp_path):
    items = make_items(200, bands=80, longest=800)
    return tk.write_store(tmp_path, (i | {"mel": i["mel"].astype(request.param)} for i in items))


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_a_slow_consumer_gets_the_cpus_batches(store, workers):
    copies = []
    for batch in tk.Loader(store, batch_size=8, device="cuda", workers=workers):
        assert batch["mel"].is_cuda
        keep_the_card_busy()  # so the clone runs long after its source was released
        copies.append({k: v.clone() if torch.is_tensor(v) else v for k, v in batch.items()})
    assert_all_same(copies, tk.Loader(store, batch_size=8))


def test_a_slow_producer_gives_the_cpus_batches(store):
    def slowly(batch, _):
        time.sleep(0.01)
        return batch

    loader = tk.Loader(store, batch_size=8, device="cuda", transform=slowly)
    assert_all_same(loader, tk.Loader(store, batch_size=8))


def test_a_source_may_reuse_its_pinned_buffer():
    buffer = torch.empty(2**22).pin_memory()
    sums = []
    for batch in tk.Prefetcher(buffer.fill_(number) for number in range(40)):
        keep_the_card_busy()
        sums.append(batch.double().mean())
    assert torch.stack(sums).tolist() == list(range(40))


def test_the_fetch_fills_pinned_memory_and_keeps_its_type(store):
    pool = BufferPool(torch.device("cuda", 0))
    batch = tk.Loader(store, batch_size=32, device="cuda")._fetch(np.arange(32), pool)
    assert batch["mel"].is_pinned()
    assert str(batch["mel"].dtype).endswith(store._mapped.fields["mel"].dtype)


def test_reserved_memory_stays_level(store):
    reserved = []
    for _ in range(50):
        for batch in tk.Loader(store, batch_size=32, device="cuda"):
            batch["mel"].sum().item()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] <= reserved[9] * 1.5


def test_leaving_early_leaves_no_thread(store):
    for _ in range(20):
        next(iter(tk.Loader(store, batch_size=8, device="cuda")))
    assert not kit_threads()


def test_an_expanded_tensor_arrives(store):
    def widen(batch, _):
        return batch["mel_lengths"][:, None].expand(-1, 3)

    expected = tk.Loader(store, batch_size=8, transform=widen)
    found = tk.Loader(store, batch_size=8, transform=widen, device="cuda")
    assert [x.tolist() for x in found] == [x.tolist() for x in expected]


def test_a_mask_on_the_card(store):
    batch = next(iter(tk.Loader(store, batch_size=8, device="cuda")))
    assert torch.equal(batch.mask("mel").sum(1), batch["mel_lengths"])
