"""Lightning, resumed from a checkpoint of any hook, takes the steps of the unbroken run."""

import pickle
from contextlib import suppress
from itertools import count

import pytest
import torch
from torch.utils.data import DataLoader

import ttskit as tk
from tests.toys import make_items
from ttskit.batching.fit_loop import make_callback

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:::lightning", "ignore:::pytorch_lightning"),
]
ITEMS = make_items(8)
WORKER = {"num_workers": 1, "collate_fn": tk.collate}
HOOKS = ["on_train_epoch_start", "on_train_batch_end", "on_validation_end", "on_train_epoch_end"]


class Fit:
    """One call of `Trainer.fit` on new loaders. `steps` and `validated` note what it was given."""

    def __init__(self, folder, data="loader", package="lightning.pytorch", **options):
        self.folder, self.data, self.options = folder, data, options
        self.lightning = pytest.importorskip(package)
        self.steps, self.validated, self.saved, self.fail_at = [], [], [], None

    def make_loaders(self):
        (text := self.folder / "text.txt").write_text("\n".join("abcdefghijklmnop"), "utf-8")
        loader, stream = tk.Loader(ITEMS, batch_size=2), tk.TextStream(text, "bytes", max_tokens=2)
        return {
            "loader": [loader],
            "prefetched": [tk.Prefetcher(loader, device="cpu")],
            "cycled": [tk.Loader(ITEMS[:3], batch_size=1), loader],
            "stream": [stream],
            "both": [loader, tk.Prefetcher(stream, device="cpu")],
            "plain": [DataLoader(ITEMS, batch_sampler=loader.sampler, collate_fn=tk.collate)],
            "workers": [DataLoader(ITEMS, batch_sampler=loader.sampler, **WORKER)],
            "other": [tk.Loader(ITEMS[:6], batch_size=2)],
        }[self.data]

    def make_module(fit):
        class Module(fit.lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.ones(1))

            def training_step(self, batches, index):
                if len(fit.steps) == fit.fail_at:
                    raise ZeroDivisionError
                fit.steps.append((self.current_epoch, index, [batch["id"] for batch in batches]))
                return self.weight.sum()

            def validation_step(self, batch, _):
                fit.validated += [] if self.trainer.sanity_checking else batch["id"]

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        return Module()

    def save(self, trainer, *_):
        trainer.save_checkpoint(path := self.folder / f"{next(self.names)}.ckpt")
        self.saved.append((path, len(self.steps)))

    names = count()

    def run(self, checkpoint=None, hooks=(), callbacks=()):
        saver = type("Saver", (self.lightning.Callback,), dict.fromkeys(hooks, self.save))
        quiet = ["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"]
        options = dict.fromkeys(quiet, False) | {"enable_checkpointing": bool(callbacks)}
        self.trainer = self.lightning.Trainer(
            accelerator="cpu",
            callbacks=[saver(), *callbacks],
            default_root_dir=self.folder,
            **options | self.options,
        )
        val = tk.Loader(ITEMS[:3], batch_size=1, workers=0)
        self.trainer.fit(self.make_module(), self.make_loaders(), val, ckpt_path=checkpoint)
        return self


@pytest.mark.parametrize(
    ("data", "options"),
    [
        ("loader", {"max_epochs": 3}),
        ("prefetched", {"max_steps": 11, "val_check_interval": 0.5}),
        ("loader", {"max_steps": 6, "limit_val_batches": 0, "accumulate_grad_batches": 2}),
        ("loader", {"max_epochs": 4, "limit_train_batches": 2}),
        ("plain", {"max_steps": 10}),
        ("cycled", {"max_epochs": 3}),
        ("stream", {"max_epochs": 4, "limit_train_batches": 2}),
        ("both", {"max_steps": 7, "val_check_interval": 3}),
    ],
    ids=str,
)
def test_any_checkpoint_resumes_and_so_do_those_of_a_resumed_run(tmp_path, data, options):
    whole = Fit(tmp_path, data, **options).run(hooks=HOOKS)
    assert len(whole.steps) >= 7
    for path, done in (saved for saved in whole.saved if 2 < saved[1] < 5):
        second = Fit(tmp_path, data, **options).run(path, HOOKS)
        assert second.steps == whole.steps[done:]
        path, more = next(saved for saved in second.saved if saved[1] == 2)
        assert Fit(tmp_path, data, **options).run(path).steps == whole.steps[done + more :]


@pytest.mark.parametrize("data", ["loader", "stream"])
@pytest.mark.parametrize("hooks", [[], ["on_train_epoch_end"]])
def test_a_run_goes_on_after_each_stop_by_max_steps(tmp_path, data, hooks):
    steps, path = [], None
    for total in (2, 4, 7, 8, 10):
        fit = Fit(tmp_path, data, max_steps=total, val_check_interval=4).run(path, hooks)
        if not hooks:
            fit.save(fit.trainer)
        steps, (path, _) = steps + fit.steps, fit.saved[-1]
    assert steps == Fit(tmp_path, data, max_steps=10, val_check_interval=4).run().steps


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_max_epochs_finishes_an_epoch_that_was_cut_short(tmp_path, package):
    first = Fit(tmp_path, package=package, max_steps=6).run(hooks=["on_train_epoch_end"])
    rest = Fit(tmp_path, package=package, max_epochs=3).run(first.saved[-1][0])
    loader = tk.Loader(ITEMS, batch_size=2)
    expected = [(e, n, [batch["id"]]) for e in range(3) for n, batch in enumerate(loader)]
    assert first.steps + rest.steps == expected


@pytest.mark.parametrize(("data", "step"), [("loader", 3), ("loader", 4), ("stream", 2)])
def test_a_step_that_raised_is_taken_again(tmp_path, data, step):
    options = {"max_steps": 9, "val_check_interval": 4}
    (first := Fit(tmp_path, data, **options)).fail_at = step
    with suppress(ZeroDivisionError):
        first.run(callbacks=[first.lightning.callbacks.OnExceptionCheckpoint(tmp_path, "failed")])
    rest = Fit(tmp_path, data, **options).run(tmp_path / "failed.ckpt")
    assert first.steps + rest.steps == Fit(tmp_path, data, **options).run().steps


def test_a_dataloader_whose_workers_start_before_set_epoch_resumes(tmp_path):
    expected = Fit(tmp_path, max_epochs=2).run().steps
    whole = Fit(tmp_path, "workers", max_epochs=2).run(hooks=["on_train_batch_end"])
    assert whole.steps == expected
    for path, done in whole.saved[2:5]:
        assert Fit(tmp_path, "workers", max_epochs=2).run(path).steps == expected[done:]


def test_the_sanity_check_takes_nothing_from_a_shuffled_validation(tmp_path):
    fit = Fit(tmp_path, max_epochs=2, num_sanity_val_steps=2).run()
    assert sorted(fit.validated) == sorted(2 * ["ü0", "ü1", "ü2"])


def test_other_data_may_follow_an_epochs_end_but_not_its_middle(tmp_path):
    saved = Fit(tmp_path, max_epochs=1).run(hooks=["on_train_batch_end"]).saved
    steps = Fit(tmp_path, "other", max_epochs=2).run(saved[-1][0]).steps
    assert [step[:2] for step in steps] == [(1, 0), (1, 1), (1, 2)]
    with pytest.raises(tk.DataError, match="items was 8 and is now 6"):
        Fit(tmp_path, "other", max_epochs=2).run(saved[0][0])


def test_a_checkpoint_whose_epochs_lightning_miscounted_follows_the_loader(tmp_path):
    """Runs without the callback, as under ttskit 0.2, saved such checkpoints once resumed."""
    whole = Fit(tmp_path, max_epochs=3).run(hooks=["on_train_batch_end"])
    checkpoint = torch.load(path := whole.saved[5][0])
    for counts in checkpoint["loops"]["fit_loop"]["epoch_progress"].values():
        counts.update({name: number + 1 for name, number in counts.items()})
    torch.save(checkpoint, path)
    assert Fit(tmp_path, max_epochs=3).run(path).steps == whole.steps[6:]


def test_the_callback_pickles_for_spawned_ranks():
    lightning = pytest.importorskip("lightning.pytorch")
    callback = make_callback()
    assert isinstance(pickle.loads(pickle.dumps(callback)), lightning.Callback)
