from itertools import chain, islice

import numpy as np
import pytest
import torch

import ttskit as tk
from tests import training
from tests.toys import assert_all_same, make_items


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    training.write_data(path := tmp_path_factory.mktemp("resume"))
    return path


def until(loader, epoch):
    batches = []
    while loader.epoch < epoch:
        batches += loader
    return batches


@pytest.mark.slow
def test_a_killed_run_ends_with_the_weights_of_an_unbroken_one(tmp_path):
    def saved(name):
        return torch.load(tmp_path / name / "checkpoint.pt", weights_only=True)

    training.write_data(tmp_path / "whole")
    training.write_data(tmp_path / "broken")
    assert training.start("finish", tmp_path / "whole") == [0]
    assert training.start("die", tmp_path / "broken") == [training.KILLED]
    stopped = saved("broken")
    assert stopped["loader"]["epoch"] == 1 and stopped["loader"]["taken"]
    assert not torch.equal(stopped["model"]["0.weight"], saved("whole")["model"]["0.weight"])
    assert training.start("finish", tmp_path / "broken") == [0]
    torch.testing.assert_close(saved("broken")["model"], saved("whole")["model"], rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [{}, {"rank": 1, "world_size": 3}])
def test_every_position_resumes_with_the_same_batches_and_noise(folder, ranks):
    whole = training.make_loader(folder, depth=3, workers=2, **ranks)
    states, expected = zip(*((whole.state_dict(), batch) for batch in chain(whole, whole, whole)))
    for done, state in enumerate(states, 1):
        resumed = training.make_loader(folder, **ranks)
        resumed.load_state_dict(state)
        assert_all_same(until(resumed, 3), expected[done:])


def test_random_crops_resume(tmp_path):
    rng = np.random.default_rng(0)
    items = [{"mel": rng.random((n, 2)), "wave": rng.random(n * 256)} for n in range(10, 40)]
    store, crop = (
        tk.write_store(tmp_path / "s", items),
        tk.transforms.RandomSegments(4, mel="hifigan"),
    )
    first, second = (tk.Loader(store, batch_size=4, transform=crop) for _ in range(2))
    batches = chain(first, first)
    assert len(list(islice(batches, len(first) + 3))) == 11
    second.load_state_dict(first.state_dict())
    assert_all_same(second, batches)


def test_resuming_reads_nothing_that_was_seen():
    class Counted(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    data = Counted(make_items(40))
    first, second = (tk.Loader(data, batch_size=4, workers=0) for _ in range(2))
    list(islice(first, 7))
    second.load_state_dict(first.state_dict())
    second.peek()  # which also looks at the shortest item and the longest, once
    data.reads = 0
    assert len(list(second)) == 3 and data.reads == 12


def test_after_changes_of_world_size_the_rest_is_the_unseen_items(folder):
    state, seen = training.make_loader(folder).state_dict(), []
    for world_size, steps in (2, 1), (1, 1), (3, None):
        loaders = [
            training.make_loader(folder, rank=r, world_size=world_size) for r in range(world_size)
        ]
        counts = set()
        for loader in loaders:
            loader.load_state_dict(state)
            batches = list(islice(loader, steps))
            seen += [name for batch in batches for name in batch["id"]]
            counts.add(len(batches))
        state = loaders[-1].state_dict()
        assert len(counts) == 1 and all(loader.state_dict() == state for loader in loaders)
    assert sorted(seen) == sorted(training.read_data(folder)["id"])
    assert (state["epoch"], state["taken"]) == (1, [])


def test_other_data_or_another_cap_is_refused(tmp_path):
    items = make_items()
    store = tk.write_store(tmp_path / "a", items)
    state = tk.Loader(store, max_frames=200).state_dict()
    with pytest.raises(tk.DataError, match="max_frames was 200 and is now 300"):
        tk.Loader(store, max_frames=300).load_state_dict(state)
    items[3]["mel"] += 1  # the same lengths, so only the contents can tell
    with pytest.raises(tk.DataError, match="other data"):
        tk.Loader(tk.write_store(tmp_path / "b", items), max_frames=200).load_state_dict(state)
