import importlib.util
import pickle
import random
import runpy
import subprocess
import sys
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import ttskit as tk
from ttskit.compat import speechbrain as sb

SINGLY = {"buffersize": 1, "sampler_kwargs": {"target_batch_numel": 1}}


class Words:
    def encode_as_ids(self, text):
        return [len(word) + 2 for word in text.split()]


def lm(folder, text="a bb\n\nccc\n"):
    (folder / "text.txt").write_bytes(text.encode())
    return folder / "text.txt", Words(), 1, 2


def tokens(batches, count):
    return [batch.tokens_bos.data[0].tolist() for batch in islice(batches, count)]


def test_static_golden_values_survive_pickling(tmp_path):
    assert sb.to_eos_bos.takes == ("tokens",) and next(sb.to_eos_bos([1, 2, 3])) == [1, 2]
    data = pickle.loads(pickle.dumps(sb.construct_static_lm_data(*lm(tmp_path))))
    assert [item["tokens_bos"].tolist() for item in data] == [[1, 3, 4], [1], [1, 5]]
    assert [item["tokens_eos"].tolist() for item in data] == [[3, 4, 2], [2], [5, 2]]
    assert list(data[0]) == ["id", "tokens_eos", "tokens_bos"]
    batch = sb.PaddedBatch([data[0], data[2]])
    assert batch.id == ["0", "2"] and batch.tokens_bos.data.tolist() == [[1, 3, 4], [1, 5, 0]]
    torch.testing.assert_close(batch.tokens_bos.lengths, torch.tensor([1, 2 / 3]))
    assert len(sb.construct_static_lm_data(*lm(tmp_path, ""))) == 0


def window(lengths, pivot, target, sampler=sb.indices_around_random_pivot, **options):
    buffer = [SimpleNamespace(length=length) for length in lengths]
    return sampler(buffer, target, randint_generator=lambda low, high: pivot, **options)


def test_pivot_golden_values():
    assert window([2, 4, 5, 5, 6, 9], 2, 20) == [1, 2, 3, 4]
    assert window([2, 4, 5, 5, 6, 9], 2, 20, max_batch_numel=18) == [1, 2, 3]
    assert window([0, 0], 0, 20) == [0, 1]


@pytest.fixture(scope="module")
def theirs():
    """SpeechBrain's sampler, loaded from its file, since the package itself needs torchaudio."""
    if not (spec := importlib.util.find_spec("speechbrain")):
        pytest.skip("speechbrain is not installed")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "speechbrain.dataio.batch", sb)
        names = runpy.run_path(str(Path(spec.origin).parent / "dataio/iterators.py"))
    return names["indices_around_random_pivot"]


@given(st.lists(st.integers(1, 12), min_size=1), st.integers(1, 60), st.integers(0, 999))
def test_the_pivot_sampler_equals_speechbrains(theirs, lengths, target, seed):
    pick = random.Random(seed).choice
    limits = {"max_batch_size": 3, "max_batch_numel": 25, "max_padding_ratio": 0.2}
    options = {name: pick([limit, None]) for name, limit in limits.items()}
    arguments = sorted(lengths), seed % len(lengths), target
    assert window(*arguments, **options) == window(*arguments, theirs, **options)


def test_bucketing_golden_values():
    def batches(**options):
        samples = [{"id": i, "n": n} for i, n in enumerate([3, 9, 4, 10, 3, 8])]
        sampler = {"target_batch_numel": 12, "randint_generator": lambda low, high: 0}
        made = sb.dynamic_bucketed_batch(
            samples, "n", None, buffersize=4, sampler_kwargs=sampler, **options
        )
        return [batch.id.tolist() for batch in made]

    assert batches() == [[2, 0], [4], [1, 5], [3]]
    assert batches(drop_end=True) == [[2, 0], [4]]
    assert batches(min_sample_len=4, max_sample_len=9) == [[2], [1, 5]]


def test_endless_data_restarts_and_the_iterable_continues(tmp_path):
    data = sb.EndlessDynamicLMData(*lm(tmp_path), SINGLY)
    assert tokens(data, 4) == tokens(data, 4) == [[1, 3, 4], [1], [1, 5], [1, 3, 4]]
    assert list(next(data.repeated_data())) == ["tokens_bos", "tokens_eos"]
    endless = sb.EndlessDynBatchIterable(["a", "b", "c"], {**SINGLY, "collate_fn": list})
    endless = pickle.loads(pickle.dumps(endless))
    assert [*islice(endless, 2), *islice(endless, 2)] == [["a"], ["b"], ["c"], ["a"]]
    assert list(islice(sb.repeatedly([1, 2]), 5)) == [1, 2, 1, 2, 1]


def test_nothing_spins_for_ever(tmp_path):
    lists = {**SINGLY, "collate_fn": list}
    sources = [
        lambda: sb.repeatedly([]),
        lambda: sb.repeatedly(iter([1])),
        lambda: sb.EndlessDynBatchIterable([], lists),
        lambda: sb.EndlessDynBatchIterable(iter(["a"]), lists),
        lambda: sb.EndlessDynBatchIterable(["a"], {**lists, "min_sample_len": 2}),
        lambda: sb.EndlessDynamicLMData(*lm(tmp_path), {**SINGLY, "min_sample_len": 4}),
    ]
    for source in sources:
        with pytest.raises(ValueError, match="no usable sample"):
            list(islice(source(), 3))
    with pytest.raises(ValueError, match="text.txt gave no usable sample"):
        tokens(sb.EndlessDynamicLMData(*lm(tmp_path, ""), SINGLY), 1)


def test_bad_options_fail_before_any_data_is_read():
    faults = {
        "buffersize": {**SINGLY, "buffersize": 0},
        "target_batch_numel": {},
        "both None": {**SINGLY, "len_fn": None},
    }
    for message, options in faults.items():
        with pytest.raises(ValueError, match=message):
            sb.EndlessDynBatchIterable(None, options)
    with pytest.raises(ValueError, match="len_key"):
        next(sb.dynamic_bucketed_batch([{"x": [1]}], **SINGLY))


@pytest.mark.slow
def test_workers_take_disjoint_shares(tmp_path):
    def load(data):
        return DataLoader(data, batch_size=None, num_workers=2)

    data = sb.EndlessDynamicLMData(*lm(tmp_path, "a\nbb\nccc\ndddd"), SINGLY)
    assert tokens(load(data), 4) == [[1, 3], [1, 4], [1, 5], [1, 6]]
    assert tokens(load(sb.EndlessDynamicLMData(*lm(tmp_path, "a"), SINGLY)), 3) == [[1, 3]] * 3
    letters = sb.EndlessDynBatchIterable("abcd", {**SINGLY, "collate_fn": "".join})
    assert list(islice(load(letters), 4)) == list("abcd")
    with pytest.raises(ValueError, match="no usable sample"):
        tokens(load(sb.EndlessDynamicLMData(*lm(tmp_path, ""), SINGLY)), 1)


def test_lm_data_is_bucketed_by_tokens(tmp_path):
    text = "\n".join("a " * (n - 1) for n in (3, 90, 4, 100))
    options = {"buffersize": 4, "sampler_kwargs": {"target_batch_numel": 1000}}
    for batch in islice(sb.EndlessDynamicLMData(*lm(tmp_path, text), options), 10):
        assert batch.tokens_bos.lengths.min() >= 0.75


def test_items_are_lazy_and_keep_no_state():
    ran = []

    @sb.provides(["a", "b"], "c")
    @sb.takes("x")
    def steps(x):
        yield 6 // x, x
        ran.append(x)
        yield -x

    both = {"func": lambda a, c: (a + c, a * c), "takes": ["a", "c"], "provides": ["sum", "times"]}
    data = sb.DynamicItemDataset({"p": {"x": 0}, "q": {"x": 2}}, [both, steps])
    assert data[1] == {} and data.data_ids == ["p", "q"]
    data.set_output_keys({"outer": "b", "a": "a"})
    with pytest.raises(ZeroDivisionError):
        data[0]
    assert data[1] == {"outer": 2, "a": 3} and ran == []
    with data.output_keys_as(["times", "sum", "id"]):
        assert data[1] == {"times": -6, "sum": 1, "id": "q"} and ran == [2]
    assert list(data[1]) == ["outer", "a"]

    data.add_dynamic_item(abs, takes="nothing", provides="size")
    for key, error in {"unknown": KeyError, "size": RuntimeError}.items():
        with data.output_keys_as([key]), pytest.raises(error):
            data[1]
    with pytest.raises(ValueError, match="twice"):
        sb.takes("y")(steps)
    with pytest.raises(ValueError, match="'id'"):
        sb.DynamicItemDataset({"p": {"id": 1}})


@pytest.mark.slow
def test_padded_batch():
    examples = [
        {"x": np.ones((n, 2)), "y": torch.ones(n), "e": torch.ones(2), "n": n, "f": 0.5, "s": "a"}
        for n in (2, 1)
    ]
    batch = sb.PaddedBatch(
        examples,
        ["x", "y"],
        padding_kwargs={"value": 7},
        per_key_padding_kwargs={"y": {"mode": "replicate"}},
    )
    assert batch["x"].data[1].tolist() == [[1, 1], [7, 7]] and batch.y.data[1].tolist() == [1, 1]
    assert (batch.e.shape, batch.n.dtype, batch.f.dtype) == ((2, 2), torch.int64, torch.float64)
    assert (
        batch.at_position(5) == list(batch)[5] == ["a", "a"] and len(batch) == batch.batchsize == 2
    )
    assert next(iter(tk.Prefetcher([batch], device="cpu"))).x.lengths.tolist() == [1, 0.5]
    assert batch.to(torch.half) is batch
    assert (batch.x.data.dtype, batch.e.dtype, batch.n.dtype) == (
        torch.half,
        torch.half,
        torch.int64,
    )
    assert sb.PaddedBatch(examples, [], nonpadded_stack=False).n == [2, 1]
    assert sb.PaddedBatch(examples, []).y[1].shape == (1,)
    with pytest.raises(KeyError):
        batch["z"]


def test_padding_edges():
    def pad(*tensors):
        return sb.PaddedBatch([{"x": tensor} for tensor in tensors]).x

    assert pad(torch.tensor(1), torch.tensor(2)).data.tolist() == [1, 2]
    assert pad(torch.ones(0), torch.ones(0)).lengths.tolist() == [0, 0]
    assert (pad(torch.ones(13), torch.ones(22)).lengths * 22).round().tolist() == [13, 22]
    for tensors in (torch.ones(2, 3), torch.ones(2, 4)), ():
        with pytest.raises(ValueError, match="first axis|empty"):
            pad(*tensors)


@pytest.mark.skipif(not find_spec("speechbrain"), reason="needs SpeechBrain")
@pytest.mark.slow
def test_the_real_speechbrain_takes_our_datasets_and_items(tmp_path):
    (tmp_path / "text.txt").write_text("ab\nc\n", encoding="utf-8")
    program = """
import sys, torch
from benchmarks.peers import import_speechbrain
sb = import_speechbrain()
from ttskit.compat import speechbrain as ours
class Tokenizer:
    encode_as_ids = staticmethod(lambda text: [ord(letter) for letter in text])
data = ours.construct_static_lm_data(sys.argv[1], Tokenizer, 1, 2)
[batch] = sb.dataio.dataloader.make_dataloader(data, batch_size=2)
assert batch.tokens_bos.data.tolist() == [[1, 97, 98], [1, 99, 0]]

@ours.takes("tokens_eos")
@ours.provides("count")
def count(tokens):
    yield len(tokens)
rows, keys = {"a": {"tokens": torch.tensor([1, 7, 2])}}, ["tokens_bos", "tokens_eos", "count"]
item = sb.dataio.dataset.DynamicItemDataset(rows, [ours.to_eos_bos, count], keys)[0]
assert [item[key].tolist() for key in keys[:2]] == [[1, 7], [7, 2]] and item["count"] == 2

theirs = sb.utils.data_pipeline
data.add_dynamic_item(theirs.takes("tokens")(theirs.provides("count")(len)))
sb.dataio.dataset.set_output_keys([data], ["count"])
assert data[0] == {"count": 4}
"""
    command = [sys.executable, "-c", program, tmp_path / "text.txt"]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2], timeout=300)
