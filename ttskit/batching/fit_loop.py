"""A Lightning callback that makes a resumed run see the batches of an unbroken one.

Lightning adds it to every `Trainer`, through an entry point in pyproject.toml. It does nothing
unless a training loader is ttskit's. Without it, Lightning 2.6 counts an epoch twice or skips a
loader's state, depending on the hook in which the checkpoint was saved.
"""

import contextlib
import importlib
from itertools import chain
from typing import Any

from torch.utils.data import DataLoader

from ttskit.batching.cursor import Cursor
from ttskit.batching.samplers import BucketSampler, Position
from ttskit.errors import DataError


def make_callback(package: str = "lightning.pytorch") -> Any:
    """Return the callback, as a subclass of that package's `Callback`."""
    bases = ExactResume, importlib.import_module(package).Callback
    # Spawned ranks get a pickled trainer, and pickle cannot find a class that is made here.
    return type("ExactResume", bases, {"__reduce__": lambda _: (make_callback, (package,))})()


def make_standalone_callback() -> Any:
    """Return the callback for `pytorch_lightning`, which has classes of its own."""
    return make_callback("pytorch_lightning")


class ExactResume:
    """Resumes every checkpoint as one of two cases: inside an epoch, or before a new one."""

    _states: list[dict[str, Any]] | None = None  # of the checkpoint, if a new epoch follows it

    def on_save_checkpoint(self, trainer: Any, _: Any, checkpoint: dict[str, Any]) -> None:
        if any(map(_find_sampler, _find_loaders(trainer))):
            checkpoint["ttskit"] = True  # a plain DataLoader saves no state to know it by

    def on_load_checkpoint(self, trainer: Any, _: Any, checkpoint: dict[str, Any]) -> None:
        loop = checkpoint.get("loops", {}).get("fit_loop", {})
        states = loop.get("state_dict", {}).get("combined_loader", [])
        ours = "ttskit" in checkpoint or any("planner" in s or "first tokens" in s for s in states)
        if not (ours and loop and trainer.state.fn == "fit"):
            return
        epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
        current, total = batches["current"], batches["total"]
        over = batches["is_last_batch"] and current["processed"] == current["ready"]
        inside = current["processed"] > 0 and not over
        epoch = _find_epoch(epochs["current"], states, over)
        counts = {"ready": epoch + inside, "started": epoch + inside}
        epochs["current"] = epochs["total"] = counts | {"processed": epoch, "completed": epoch}
        batches["is_last_batch"] = False
        for each in current, total:  # a step that raised will be taken again
            each["ready"] = each["started"] = each["processed"]
        if not inside:
            unlogged = total["processed"] - total["completed"]
            loop["epoch_loop.state_dict"]["_batches_that_stepped"] += unlogged
            total["completed"] = total["processed"]
            self._states = loop["state_dict"].pop("combined_loader", [])

    def on_train_start(self, trainer: Any, _: Any) -> None:
        loop, loaders = trainer.fit_loop, _find_loaders(trainer)
        if self._states is not None:
            loop.epoch_loop.restarting = False
            _start_new_epoch(loaders, self._states)
            self._states = None
        elif loop.restarted_mid_epoch:
            _recount_steps(trainer, loaders)
        _restart_dataloaders(loop, loaders)
        if held := getattr(fetcher := loop._data_fetcher, "batches", None):
            # Lightning fetches one batch ahead when it knows no length, to see the end coming.
            for cursor in (cursors := _find_cursors(trainer)):
                cursor.loaded = True  # so that `set_epoch` leaves this pass alone
            if len(cursors) == len(loaders):  # a TextStream has no end, so stop fetching ahead
                fetcher.iterator, fetcher.batches = chain(held, fetcher.iterator), []

    def on_exception(self, trainer: Any, *_: Any) -> None:
        """Take back the batch of a step that failed, before `OnExceptionCheckpoint` saves."""
        steps = trainer.fit_loop.epoch_loop.batch_progress.current
        if trainer.state.fn == "fit" and steps.ready > steps.processed:
            for cursor in _find_cursors(trainer):
                cursor.move(cursor.trail[0])


def _find_loaders(trainer: Any) -> list[Any]:
    return getattr(trainer.fit_loop._combined_loader, "flattened", [])


def _find_sampler(loader: Any) -> BucketSampler | None:
    sampler = getattr(loader, "batch_sampler", None)
    return sampler if isinstance(sampler, BucketSampler) else None


def _find_cursors(trainer: Any) -> list[Cursor[Any]]:
    loaders = _find_loaders(trainer)
    return [c for each in loaders if isinstance(c := getattr(each, "_cursor", None), Cursor)]


def _find_epoch(counts: dict[str, int], states: list[dict[str, Any]], over: bool) -> int:
    """Return the epoch of the next batch. `over` says that the last epoch had all its steps."""
    # Trust the loaders, since Lightning also counts an epoch that `max_steps` cut short. A loader
    # that is cycled beside a longer one runs ahead, hence the minimum.
    if own := [s["epoch"] + (over and bool(s["taken"])) for s in states if "planner" in s]:
        return min(counts["processed"] + over, *own)
    return max(counts["started"] - (not over), 0)


def _start_new_epoch(loaders: list[Any], states: list[dict[str, Any]]) -> None:
    """Load the states, except where `set_epoch` is about to set the position."""
    for loader, state in zip((x for x in loaders if hasattr(x, "load_state_dict")), states):
        if _find_sampler(loader) is None:
            with contextlib.suppress(DataError):  # a new epoch may be on other data
                loader.load_state_dict(state)


def _recount_steps(trainer: Any, loaders: list[Any]) -> None:
    """Make Lightning take the steps that the epoch has left, which depend on the ranks."""
    progress = trainer.fit_loop.epoch_loop.batch_progress.current
    for sampler in filter(None, map(_find_sampler, loaders)):
        if len(sampler) == trainer.num_training_batches and sampler._cursor.loaded:
            left = len(list(sampler._plan.steps(sampler._cursor.at)))
            progress.increment_by(len(sampler) - left - progress.processed)


def _restart_dataloaders(loop: Any, loaders: list[Any]) -> None:
    """Put the sampler of a plain `DataLoader` at Lightning's step, which its workers missed."""
    epoch = loop.epoch_progress.current.processed
    done = loop.epoch_loop.batch_progress.current.processed if loop.restarted_mid_epoch else 0
    for number, loader in enumerate(loaders):
        if not (isinstance(loader, DataLoader) and (sampler := _find_sampler(loader))):
            continue
        in_place = hasattr(loader, "load_state_dict") if done else sampler.epoch == epoch
        if not in_place:
            cycles, steps = divmod(done, len(sampler))
            taken = ((sampler._plan.world_size, steps),) if steps else ()
            sampler._cursor.move(Position(epoch + cycles, sampler._plan.batches, taken), True)
            loop._combined_loader._iterator.iterators[number] = iter(loader)
            sampler._cursor.loaded = True  # so that `set_epoch` leaves this pass alone
