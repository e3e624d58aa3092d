"""These need a CUDA card, and beyond it only torch, NumPy, pyarrow and pytest."""

import time

import numpy as np
import pytest
import torch

import ttskit as tk
from tests.toys import assert_all_same, kit_threads, make_items, write_tone
from ttskit.features.mel import PRESETS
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


@pytest.mark.parametrize("preset", PRESETS)
def test_a_mel_on_the_card_is_the_cpus_and_has_its_gradient(preset):
    waves, found = torch.rand(2, 9000, generator=torch.Generator().manual_seed(0)) - 0.5, []
    for device in "cpu", "cuda":
        batch = tk.collate([{"wave": waves[0]}, {"wave": waves[1, :5000]}]).to(device)
        batch["wave"].requires_grad_()
        with torch.autocast("cuda"):
            mel = tk.transforms.Mel(preset)(batch)["mel"]
        mel.mean().backward()
        assert mel.device.type == device
        found.append((mel.detach().cpu(), batch["wave"].grad.cpu()))
    torch.testing.assert_close(*found, atol=1e-3, rtol=0)


def test_augmentations_on_the_card_are_the_cpus(tmp_path):
    sound, t = write_tone(tmp_path / "a.wav", 0.1), tk.transforms
    augment = t.Compose(t.Gain(-6, 6), t.Reverb(sound, p=0.5), t.Noise(sound))
    rng = np.random.default_rng(0)
    items = [{"wave": rng.uniform(-1, 1, n), "sample_rate": 22_050} for n in range(900, 9000, 1000)]
    batches = (tk.collate(items).to(device) for device in ("cpu", "cuda"))
    expected, found = (augment(batch, torch.Generator().manual_seed(0)) for batch in batches)
    assert found["wave"].is_cuda
    torch.testing.assert_close(found.to("cpu"), expected, atol=1e-4, rtol=0)
