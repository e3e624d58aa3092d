"""A small model and its training runs, which the tests start in processes of their own.

Each `with_` function trains and validates under one trainer, as docs/training.md shows it. It
saves and stops where it is told to, and resumes from what its folder holds.
"""

import os
from contextlib import ExitStack, suppress
from importlib.util import find_spec

import torch

import ttskit as tk
from tests.support import child_env, processes
from tests.toys import make_items

EPOCHS = 3
KILLED = 9  # the exit status of a run that stops dead


def write_data(folder):
    return tk.write_store(folder / "store", make_items(60))


def read_data(folder):
    return tk.open_store(folder / "store").split(0.2)[0]


def add_noise(batch, generator):
    noise = torch.randn(batch["mel"].shape, generator=generator)
    return tk.Batch(batch, mel=batch["mel"] + noise)


def make_loader(folder, **options):
    return tk.Loader(read_data(folder), max_frames=200, transform=add_noise, **options)


def make_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))


def find_loss(model, batch):
    return (model(batch["mel"])[..., 0] - batch["pitch"])[batch.mask("mel")].square().mean()


def start(run, folder, world_size=1):
    """Run `main` on each rank, and return their exit statuses."""
    jobs = [(run, folder, rank, world_size) for rank in range(world_size)]
    ranks = [processes().Process(target=main, args=job) for job in jobs]
    with ExitStack() as stack:
        for process in ranks:
            process.start()
            stack.callback(process.kill)  # a rank that hangs must not outlive the test
        for process in ranks:
            process.join(timeout=600)
        return [process.exitcode for process in ranks]


def train(folder, *, die_after=None):
    """Train with a checkpoint after each step, from the last one if there is any."""
    store, path = read_data(folder), folder / "checkpoint.pt"
    loader = make_loader(folder, weights=tk.balance(store, "length"), workers=2)
    model = make_model()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * len(loader))
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule, "loader": loader}
    if path.exists():
        for name, state in torch.load(path, weights_only=True).items():
            parts[name].load_state_dict(state)
    while loader.epoch < EPOCHS:
        for batch in loader:
            optimizer.zero_grad()
            find_loss(model, batch).backward()
            optimizer.step()
            schedule.step()
            torch.save({name: part.state_dict() for name, part in parts.items()}, path)
            if schedule.last_epoch == die_after:
                os._exit(KILLED)


class Stop(Exception):
    pass


class Run:
    """A pair of loaders and a model, which notes every batch that it is given."""

    def __init__(self, folder, name, prefetch, stop_after=None):
        val = tk.open_store(folder / "store").split(0.2)[1]
        loaders = make_loader(folder), tk.Loader(val, max_frames=200, shuffle=False)
        self.train, self.val = (tk.Prefetcher(x, device="cpu") if prefetch else x for x in loaders)
        self.folder, self.stop_after, self.model = folder / name, stop_after, make_model()
        self.seen = {"train": [], "val": []}
        self.folder.mkdir(exist_ok=True)

    def loss(self, model, batch):
        self.seen["train" if model.training else "val"].append(note(batch))
        return find_loss(model, batch)

    @property
    def is_due(self):
        """Whether to save now, and stop."""
        return len(self.seen["train"]) == self.stop_after

    def validate(self, model):
        model.eval()
        with torch.no_grad():
            for batch in self.val:
                self.loss(model, batch)
        model.train()


def note(batch):
    return batch["id"], batch["mel"].double().sum().item()  # the sum tells the noise


def barrier():
    if torch.distributed.is_initialized():
        torch.distributed.barrier()


def with_loop(run):
    several, path = torch.distributed.is_initialized(), run.folder / "checkpoint.pt"
    model = torch.nn.parallel.DistributedDataParallel(run.model) if several else run.model
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    parts = {"model": model, "optimizer": optimizer, "loader": run.train}
    for name, state in (torch.load(path) if path.exists() else {}).items():
        parts[name].load_state_dict(state)
    while run.train.epoch < EPOCHS:
        for batch in run.train:
            optimizer.zero_grad()
            run.loss(model, batch).backward()
            optimizer.step()
            if run.is_due:
                if not several or torch.distributed.get_rank() == 0:
                    torch.save({name: part.state_dict() for name, part in parts.items()}, path)
                raise Stop
        run.validate(run.model)


def make_lightning(run, **options):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = run.model

        def training_step(self, batch, _):
            return run.loss(self.model, batch)

        validation_step = test_step = predict_step = training_step

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    if torch.distributed.is_initialized():
        options |= {"strategy": "ddp", "devices": torch.distributed.get_world_size()}
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"max_epochs": EPOCHS, "enable_checkpointing": "callbacks" in options, **options}
    return lightning.Trainer(accelerator="cpu", **quiet, **options), Module()


def with_lightning(run, **options):
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Saver(ModelCheckpoint):
        def on_train_batch_end(self, *arguments):
            if run.is_due:
                super().on_train_batch_end(*arguments)
                raise Stop

    saver = Saver(run.folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    trainer, module = make_lightning(run, callbacks=[saver], **options)
    if trainer.is_global_zero:
        run.train.peek()
    trainer.fit(module, run.train, run.val, ckpt_path=tk.latest_checkpoint(run.folder))


def with_accelerate(run):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    optimizer = torch.optim.Adam(run.model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, EPOCHS * len(run.train))
    model, optimizer, train = accelerator.prepare(run.model, optimizer, run.train)
    accelerator.register_for_checkpointing(train, schedule)
    if any(run.folder.iterdir()):
        accelerator.load_state(run.folder)
    while train.epoch < EPOCHS:
        for batch in train:
            optimizer.zero_grad()
            accelerator.backward(run.loss(model, batch))
            assert schedule.get_last_lr()[0] > 0
            optimizer.step()
            schedule.step()
            if run.is_due:
                accelerator.save_state(run.folder)
                raise Stop
        run.validate(run.model)


def make_transformers(run, **options):
    import transformers

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = run.model

        def forward(self, return_loss=True, **batch):
            return {"loss": run.loss(self.model, tk.Batch(batch))}

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return self.train_dataset

        def get_eval_dataloader(self, eval_dataset=None):
            if isinstance(eval_dataset, str):
                return self.eval_dataset[eval_dataset]
            return self.eval_dataset if eval_dataset is None else eval_dataset

        def get_test_dataloader(self, test_dataset):
            return test_dataset

    class Stopper(transformers.TrainerCallback):
        def on_step_end(self, _, __, control, **___):
            control.should_save = run.is_due

        def on_save(self, *_, **__):
            raise Stop

    arguments = transformers.TrainingArguments(
        run.folder, num_train_epochs=EPOCHS, learning_rate=0.01, eval_strategy="epoch",
        save_strategy="no", use_cpu=True, report_to=[], disable_tqdm=True, **options,
        ddp_backend="gloo" if torch.distributed.is_initialized() else None,
    )  # fmt: skip
    datasets = {"train_dataset": run.train, "eval_dataset": run.val}
    return Trainer(Model(), arguments, callbacks=[Stopper()], **datasets)


def with_transformers(run, **options):
    make_transformers(run, **options).train(resume_from_checkpoint=any(run.folder.iterdir()))


def plan_runs(folder, trainer, world_size):
    """Return an unbroken run, and a chain of five that take turns with and without a prefetcher."""
    steps = len(make_loader(folder, rank=0, world_size=world_size))
    stops = [2, steps - 2, 2, 1, None]  # in the first epoch; at its end; in the second, twice
    return {
        "whole": [Run(folder, f"{trainer} whole", False)],
        "broken": [Run(folder, trainer, n % 3 == 1, stop) for n, stop in enumerate(stops)],
    }


def stop_and_resume(runs, trainer):
    """Return what each chain of runs saw, with the weights that its last run ended on."""
    results = {}
    for name, chain in runs.items():
        for run in chain:
            with suppress(Stop):
                globals()[f"with_{trainer}"](run)
            barrier()
        seen = {key: [run.seen[key] for run in chain] for key in ("train", "val")}
        results[name] = seen | {"model": run.model.state_dict()}
    return results


def more_ranks_in_lightning(folder):
    """Resume the checkpoint that one rank left in the middle of an epoch."""
    with_lightning(run := Run(folder, "middle", False))
    return run.seen


def dealt_by_accelerate(folder):
    from accelerate import Accelerator

    store = read_data(folder)
    sampler = tk.BucketSampler(store.lengths("mel"), max_frames=200)
    plain = torch.utils.data.DataLoader(store, batch_sampler=sampler, collate_fn=tk.collate)
    plain = Accelerator(cpu=True).prepare(plain)
    return [[batch["id"] for batch in plain] for _ in range(2)]


def find_trainers():
    needs = {"loop": [], "lightning": ["lightning"], "accelerate": ["accelerate"]}
    needs["transformers"] = ["accelerate", "transformers"]
    return [trainer for trainer, modules in needs.items() if all(map(find_spec, modules))]


def main(name, folder, rank, world_size):
    os.environ.update(child_env())
    torch.set_num_threads(1)
    if name in ("die", "finish"):
        return train(folder, die_after=10 if name == "die" else None)
    # Made before the ranks are joined, as in a script whose trainer joins them.
    runs = {trainer: plan_runs(folder, trainer, world_size) for trainer in find_trainers()}
    if world_size > 1:
        address = (folder / "rendezvous").as_uri()
        torch.distributed.init_process_group("gloo", address, rank=rank, world_size=world_size)
        # A launcher would set these. The group exists already, so nobody opens the port.
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
        os.environ.update(LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    result = {trainer: stop_and_resume(runs[trainer], trainer) for trainer in runs}
    if world_size > 1 and "lightning" in runs:
        result["more ranks"] = more_ranks_in_lightning(folder)
    if world_size > 1 and "accelerate" in runs:
        result["dealt"] = dealt_by_accelerate(folder)
    torch.save(result, folder / f"rank{rank}.pt")
    barrier()
    return torch.distributed.destroy_process_group() if world_size > 1 else None
