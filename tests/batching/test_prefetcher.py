import _thread
import collections
import dataclasses
import itertools
import pickle
import subprocess
import sys
import threading
import time
import traceback

import numpy as np
import pytest
import torch

import ttskit as tk
from tests.toys import kit_threads

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Record:
    value: object


def test_nested_structures_keep_their_types():
    frozen = np.arange(3)[::-1]
    frozen.flags.writeable = False
    source = tk.Batch(
        pair=Pair(frozen, ["text"]), record=Record(torch.ones(1)), words=np.array(["a"])
    )
    [batch] = tk.Prefetcher([source], device="meta")
    assert isinstance(batch, tk.Batch) and batch["pair"].right == ["text"]
    assert batch["pair"].left.is_meta and batch["record"].value.is_meta
    assert batch["words"].tolist() == ["a"] and not source["record"].value.is_meta


def test_no_batches():
    assert list(tk.Prefetcher([])) == [] and not kit_threads()


def test_an_exception_arrives_in_order_with_its_traceback():
    def faulty_source():
        yield from (1, 2)
        raise KeyError("third")

    seen = []
    with pytest.raises(KeyError, match="third") as caught:
        seen.extend(tk.Prefetcher(faulty_source()))
    assert seen == [1, 2] and not kit_threads()
    assert "faulty_source" in "".join(traceback.format_tb(caught.tb))


def test_runs_ahead_by_its_depth_and_no_further():
    asked = []
    batches = iter(tk.Prefetcher((asked.append(n) for n in range(99)), device="cpu", depth=3))
    next(batches)
    while len(asked) < 4:
        time.sleep(0.001)
    time.sleep(0.05)
    assert asked == [0, 1, 2, 3]


def test_leaving_early_leaves_no_thread():
    for _ in range(100):
        for _ in tk.Prefetcher(itertools.count()):
            assert kit_threads()
            break
    assert not kit_threads()


@pytest.mark.skipif(sys.platform == "win32", reason="needs a signal sent to one thread")
@pytest.mark.parametrize("while_waiting", [False, True])
def test_an_interrupt_leaves_no_thread(while_waiting):
    import signal

    def source():
        yield 0
        if while_waiting:
            time.sleep(0.05)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.05)
        yield from itertools.count()

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            for _ in tk.Prefetcher(source()):
                if not while_waiting:
                    _thread.interrupt_main()
    finally:
        signal.signal(signal.SIGINT, previous)
    assert not kit_threads()


@pytest.mark.slow
def test_python_exits_cleanly_with_an_iterator_held():
    program = (
        "import torch, ttskit\n"
        "held = iter(ttskit.Prefetcher(torch.ones(300, 300).matrix_exp() for _ in range(99)))\n"
        "next(held)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, b"")


def test_state_belongs_to_the_batch_handed_out():
    def make():
        return tk.Prefetcher(tk.BucketSampler(range(1, 21), batch_size=2), device="cpu", depth=4)

    expected, first, second = list(make()), make(), make()
    batches = iter(first)
    for _ in range(3):
        next(batches)
    time.sleep(0.05)
    second.load_state_dict(first.state_dict())
    assert list(second) == expected[3:] and len(second) == 10
    assert not hasattr(tk.Prefetcher([]), "state_dict")


def test_a_prefetcher_pickles_in_the_middle_of_a_pass():
    sampler = tk.BucketSampler(range(1, 21), batch_size=2)
    plain = torch.utils.data.DataLoader(range(20), batch_sampler=sampler, collate_fn=list)
    next(held := iter(prefetcher := tk.Prefetcher(plain, device="cpu")))
    copied = pickle.loads(pickle.dumps(prefetcher))
    copied.load_state_dict(copied.state_dict())
    assert list(copied) == list(held) and copied.epoch == 1
    assert list(pickle.loads(pickle.dumps(tk.Prefetcher([1, 2], device="cpu")))) == [1, 2]


def test_set_epoch_after_a_break_reaches_the_state():
    prefetcher = tk.Prefetcher(tk.BucketSampler(range(1, 21), batch_size=2))
    next(iter(prefetcher))
    prefetcher.set_epoch(7)
    assert prefetcher.state_dict()["epoch"] == 7


def test_a_packed_sequence_keeps_its_sizes_on_the_cpu():
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(2), torch.ones(1)])
    [moved] = tk.Prefetcher([packed], device="meta")
    assert moved.data.is_meta and moved.batch_sizes.tolist() == [2, 1]
