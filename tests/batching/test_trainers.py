"""The loader and the sampler under the real trainers."""

import functools
import inspect
import pickle
from contextlib import suppress
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader

import ttskit as tk
from tests import training
from tests.support import processes
from tests.toys import assert_all_same

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:::lightning", "ignore:::torchdata"),
]


@pytest.fixture
def folder(tmp_path):
    training.write_data(tmp_path)
    return tmp_path


def flat(lists):
    return [value for values in lists for value in values]


def assert_same_weights(first, second):
    torch.testing.assert_close(first["model"], second["model"], rtol=0, atol=0)


@pytest.fixture(scope="module")
def on_ranks(tmp_path_factory):
    """Run every trainer in one set of real processes. Give the folder and each rank's results."""

    @functools.cache
    def run(world_size):
        training.write_data(folder := tmp_path_factory.mktemp("ranks"))
        if world_size > 1 and "lightning" in training.find_trainers():
            with suppress(training.Stop):
                training.with_lightning(training.Run(folder, "middle", False, 3))
        assert training.start("trainers", folder, world_size) == [0] * world_size
        return folder, [torch.load(folder / f"rank{rank}.pt") for rank in range(world_size)]

    return run


def planned(folder, **ranks):
    """Return every batch of a run, from a loader that no trainer has touched."""
    loader = training.make_loader(folder, workers=0, **ranks)
    return [training.note(batch) for _ in range(training.EPOCHS) for batch in loader]


def plain_loader(folder, kind=DataLoader, **options):
    store = training.read_data(folder)
    sampler = tk.BucketSampler(store.lengths("mel"), max_frames=200)
    return kind(store, batch_sampler=sampler, collate_fn=tk.collate, **options)


def kit_epochs(folder, count):
    loader = tk.Loader(training.read_data(folder), max_frames=200)
    return [list(loader) for _ in range(count)]


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("trainer", ["loop", "lightning", "accelerate", "transformers"])
def test_a_trainer_validates_stops_and_resumes(on_ranks, trainer, world_size):
    if trainer not in training.find_trainers():
        pytest.skip(f"{trainer} is not installed")
    folder, results = on_ranks(world_size)
    train, val = tk.open_store(folder / "store").split(0.2)
    ranks = [result[trainer] for result in results]
    for name in ranks[0]:
        for rank, runs in enumerate(ranks):
            assert all(runs[name]["train"]), name  # every stop was met
            assert flat(runs[name]["train"]) == planned(folder, rank=rank, world_size=world_size)
            assert_same_weights(runs[name], ranks[0]["whole"])
        seen = flat(ids for runs in ranks for ids, _ in flat(runs[name]["train"]))
        assert sorted(seen) == sorted(training.EPOCHS * list(train["id"]))
        steps = len(tk.Loader(val, max_frames=200, shuffle=False, rank=0, world_size=world_size))
        last = flat(ids for runs in ranks for ids, _ in runs[name]["val"][-1][-steps:])
        assert sorted(last) == sorted(val["id"])


@pytest.mark.parametrize("prefetch", [False, True])
def test_lightning_validates_tests_and_predicts(folder, prefetch):
    pytest.importorskip("lightning")
    for stage in ("validate", "test", "predict"):
        run = training.Run(folder, stage, prefetch)
        trainer, module = training.make_lightning(run)
        getattr(trainer, stage)(module, run.val)
        assert flat(ids for ids, _ in run.seen["val"]) == list(run.val.dataset["id"])


def test_lightning_finishes_an_epoch_on_more_ranks(on_ranks):
    pytest.importorskip("lightning")
    folder, results = on_ranks(2)
    seen = flat(ids for ids, _ in planned(folder)[:3])
    seen += flat(ids for result in results for ids, _ in result["more ranks"]["train"])
    train, val = tk.open_store(folder / "store").split(0.2)
    assert sorted(seen) == sorted(training.EPOCHS * list(train["id"]))
    validated = flat(ids for result in results for ids, _ in result["more ranks"]["val"])
    assert sorted(validated) == sorted(training.EPOCHS * list(val["id"]))


@pytest.mark.parametrize("prefetch", [False, True])
def test_transformers_resumes_a_stream(folder, prefetch):
    pytest.importorskip("transformers"), pytest.importorskip("accelerate")
    (folder / "text.txt").write_text("\n".join("abcdefghijklmnop"), encoding="utf-8")
    seen = []
    for stop in (2, 3, None):
        run = training.Run(folder, "stream", False, stop)
        stream = tk.TextStream(folder / "text.txt", "bytes", max_tokens=2, shuffle=False)
        run.train = tk.Prefetcher(stream, device="cpu") if prefetch else stream

        def loss(model, batch, run=run):
            run.seen["train"] += batch["id"] if model.training else []
            return model(torch.ones(4)).sum()

        run.loss = loss
        with suppress(training.Stop):
            training.with_transformers(run, max_steps=9)
        seen += run.seen["train"]
    assert seen == [str(line) for line in range(1, 10)]


def test_transformers_evaluates_several_loaders_and_predicts(folder):
    pytest.importorskip("transformers"), pytest.importorskip("accelerate")
    run = training.Run(folder, "several", False)
    trainer = training.make_transformers(run, prediction_loss_only=True)
    trainer.eval_dataset = {"a": run.val, "b": run.val}
    assert {"eval_a_loss", "eval_b_loss"} <= trainer.evaluate().keys()
    trainer.predict(run.val)
    assert flat(ids for ids, _ in run.seen["val"]) == 3 * list(run.val.dataset["id"])


def test_lightning_sees_a_prefetchers_state_without_getattr(folder):
    """From Python 3.12 on, its `isinstance` test looks attributes up statically."""
    prefetcher = tk.Prefetcher(training.make_loader(folder))
    assert inspect.getattr_static(prefetcher, "state_dict")()["epoch"] == 0


def test_lightning_sets_the_epoch_of_a_plain_dataloader(folder):
    pytest.importorskip("lightning")
    run = training.Run(folder, "plain", False)
    trainer, module = training.make_lightning(run, limit_train_batches=2)
    trainer.fit(module, plain_loader(folder))
    expected = [batch["id"] for epoch in kit_epochs(folder, 3) for batch in epoch[:2]]
    assert [ids for ids, _ in run.seen["train"]] == expected


def test_a_loader_pickles_with_its_position_for_spawned_ranks(folder):
    loader = training.make_loader(folder)
    list(islice(loader, 2))
    assert_all_same(pickle.loads(pickle.dumps(loader)), loader)


def test_accelerate_deals_the_batches_of_a_plain_dataloader(on_ranks):
    pytest.importorskip("accelerate")
    folder, results = on_ranks(2)
    for left, right, epoch in zip(*(each["dealt"] for each in results), kit_epochs(folder, 2)):
        assert flat(zip(left, right))[: len(epoch)] == [batch["id"] for batch in epoch]


@pytest.mark.parametrize(("workers", "done"), [(0, 3), (0, -1), (0, 0), (2, 3)])
def test_stateful_dataloader(folder, workers, done):
    kind = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    options = {"num_workers": workers, "multiprocessing_context": processes()} if workers else {}
    first, second = (plain_loader(folder, kind, **options) for _ in range(2))
    expected, done = flat(kit_epochs(folder, 2)), done % len(first) or len(first)
    assert_all_same(islice(first, done), expected[:done])
    second.load_state_dict(first.state_dict())
    rest = list(second)
    assert_all_same(rest, expected[done : len(first) if done < len(first) else None])


def test_workers_that_get_a_pickled_split_give_the_loaders_batches(folder):
    options = {"num_workers": 2, "multiprocessing_context": processes(), "persistent_workers": True}
    plain = plain_loader(folder, **options)
    for epoch in kit_epochs(folder, 2):
        assert_all_same(plain, epoch)
