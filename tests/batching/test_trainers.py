"""The loader and the sampler under the real trainers."""

import inspect
import pickle
from contextlib import suppress
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader

import ttskit as tk
from tests import training
from tests.toys import assert_all_same

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:::torchdata")


@pytest.fixture
def folder(tmp_path):
    training.write_data(tmp_path)
    return tmp_path


def flat(lists):
    return [value for values in lists for value in values]


def assert_same_weights(first, second):
    torch.testing.assert_close(first["model"], second["model"], rtol=0, atol=0)


def on_ranks(name, folder, world_size):
    """Run a function of `training` in real processes, and return each one's result."""
    assert training.start(name, folder, world_size) == [0] * world_size
    return [torch.load(folder / f"rank{rank}.pt") for rank in range(world_size)]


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
def test_a_trainer_validates_stops_and_resumes(folder, trainer, world_size):
    if trainer != "loop":
        pytest.importorskip(trainer)
    if trainer == "transformers":
        pytest.importorskip("accelerate")
    train, val = tk.open_store(folder / "store").split(0.2)
    ranks = on_ranks(f"with_{trainer}", folder, world_size)
    for name in ranks[0]:
        for rank, runs in enumerate(ranks):
            assert all(runs[name]["train"]), name  # every stop was met
            assert flat(runs[name]["train"]) == planned(folder, rank=rank, world_size=world_size)
            assert_same_weights(runs[name], ranks[0]["whole False"])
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


@pytest.mark.parametrize(("prefetch", "max_steps"), [(False, -1), (True, -1), (False, 30)])
def test_lightning_resumes_from_each_kind_of_its_checkpoints(folder, prefetch, max_steps):
    saver = pytest.importorskip("lightning").pytorch.callbacks.ModelCheckpoint
    whole, expected = training.Run(folder, "whole", prefetch), planned(folder)
    steps, options = len(whole.train), {"val_check_interval": 0.5, "max_steps": max_steps}
    options |= {"max_epochs": -1} if max_steps > 0 else {}
    callbacks = [
        saver(whole.folder, "{step}", every_n_train_steps=1, save_top_k=-1),
        saver(whole.folder, "{epoch}", save_on_train_epoch_end=True, save_top_k=-1),
        saver(whole.folder, "val-{step}", mode="max", save_on_train_epoch_end=False, save_top_k=-1),
    ]
    trainer, module = training.make_lightning(whole, callbacks=callbacks, **options)
    trainer.fit(module, whole.train, whole.val)
    places = {f"step={n}": n for n in (3, steps // 2, steps - 1, steps, steps + 1, 2 * steps)}
    places |= {f"val-step={n}": n for n in (steps // 2, steps + steps // 2 * 2)}
    for name, done in (places | {"epoch=0": steps, "epoch=1": 2 * steps}).items():
        run = training.Run(folder, "resumed", prefetch)
        trainer, module = training.make_lightning(run, **options)
        trainer.fit(module, run.train, run.val, ckpt_path=whole.folder / f"{name}.ckpt")
        assert run.seen["train"] == expected[done:], name


@pytest.mark.parametrize("validate", [0, 1.0])
def test_lightning_goes_on_after_each_stop_by_max_steps(folder, validate):
    pytest.importorskip("lightning")
    seen, path = [], None
    for steps in (3, 10, 14, 20, 21, 30):
        run = training.Run(folder, "extended", False)
        limits = {"max_steps": steps, "max_epochs": -1, "limit_val_batches": validate}
        trainer, module = training.make_lightning(run, **limits)
        trainer.fit(module, run.train, run.val, ckpt_path=path)
        trainer.save_checkpoint(path := folder / "last.ckpt")
        seen += run.seen["train"]
    assert seen == planned(folder)


def test_lightning_on_more_ranks_refuses_to_lose_steps(folder):
    pytest.importorskip("lightning")
    steps = len(training.make_loader(folder))
    for name, stop in ("middle", 3), ("end", steps):
        with suppress(training.Stop):
            training.with_lightning(training.Run(folder, name, False, stop))
    for rank, result in enumerate(on_ranks("more_ranks_in_lightning", folder, 2)):
        assert "Finish the epoch on 1 rank(s), or resume from a checkpoint at" in result["error"]
        expected = planned(folder, rank=rank, world_size=2)
        assert [ids for ids, _ in result["train"]][-len(expected) // 3 :] == [
            ids for ids, _ in expected[-len(expected) // 3 :]
        ]
        assert len(result["train"]) == len(expected) * 2 // 3


@pytest.mark.parametrize("prefetch", [False, True])
def test_lightning_reads_a_stream_ahead_but_loses_no_batch(folder, prefetch):
    pytest.importorskip("lightning")
    (folder / "text.txt").write_text("\n".join("abcdefghijklmnop"), encoding="utf-8")
    seen = []
    for stop in (2, 1, 1, None):
        run = training.Run(folder, "stream", False, stop)
        stream = tk.TextStream(folder / "text.txt", "bytes", max_tokens=2, shuffle=False)
        run.train, run.val = tk.Prefetcher(stream, device="cpu") if prefetch else stream, None

        def loss(model, batch, run=run):
            run.seen["train"] += batch["id"]
            return model(torch.ones(4)).sum()

        run.loss = loss
        with suppress(training.Stop):
            training.with_lightning(run, limit_train_batches=3, limit_val_batches=0)
        seen += run.seen["train"]
    assert len(seen) >= 9 and seen == [str(line) for line in range(1, len(seen) + 1)]


@pytest.mark.parametrize("how", ["limited", "two loaders", "whole"])
def test_lightning_warns_of_a_resume_that_is_not_exact(folder, how, recwarn):
    pytest.importorskip("lightning")
    for steps, path in (4, None), (8, folder / "last.ckpt"):
        run = training.Run(folder, "cut", False)
        run.loss = lambda model, batch: model(torch.ones(4)).sum()
        options = {"limit_train_batches": 3 if how == "limited" else None, "max_steps": steps}
        trainer, module = training.make_lightning(run, **options)
        train = [run.train, training.make_loader(folder)] if how == "two loaders" else run.train
        trainer.fit(module, train, run.val, ckpt_path=path)
        trainer.save_checkpoint(folder / "last.ckpt")
        warned = any("may skip or repeat" in str(each.message) for each in recwarn)
        assert warned == bool(path and how != "whole")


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
    loader.load_state_dict(loader.state_dict())
    assert_all_same(pickle.loads(pickle.dumps(loader)), loader)


def test_accelerate_deals_the_batches_of_a_plain_dataloader(folder):
    pytest.importorskip("accelerate")
    for left, right, epoch in zip(
        *on_ranks("dealt_by_accelerate", folder, 2), kit_epochs(folder, 2)
    ):
        assert flat(zip(left, right))[: len(epoch)] == [batch["id"] for batch in epoch]


@pytest.mark.parametrize(("workers", "done"), [(0, 3), (0, -1), (0, 0), (2, 3)])
def test_stateful_dataloader(folder, workers, done):
    kind = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    options = {"num_workers": workers, "multiprocessing_context": "spawn"} if workers else {}
    first, second = (plain_loader(folder, kind, **options) for _ in range(2))
    expected, done = flat(kit_epochs(folder, 2)), done % len(first) or len(first)
    assert_all_same(islice(first, done), expected[:done])
    second.load_state_dict(first.state_dict())
    rest = list(second)
    assert_all_same(rest, expected[done : len(first) if done < len(first) else None])


def test_spawned_workers_on_a_split_give_the_loaders_batches(folder):
    options = {"num_workers": 2, "multiprocessing_context": "spawn", "persistent_workers": True}
    plain = plain_loader(folder, **options)
    for epoch in kit_epochs(folder, 2):
        assert_all_same(plain, epoch)
