"""What a loader must know of Lightning's fit loop, which tells it neither of these things.

The loop holds one batch of an endless loader in hand. And it takes an epoch that `max_steps` or a
checkpoint cut to be over, so it may skip a loader's state or an epoch's number.
"""

import contextlib
import traceback
import warnings
from typing import Any

from ttskit.errors import DataError

_MODULES = ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")


def find_fit_loop() -> Any:
    """Return Lightning's fit loop if it is on the call stack, else None."""
    frames = (f for f, _ in traceback.walk_stack(None) if f.f_globals.get("__name__") in _MODULES)
    return next((frame.f_locals.get("self") for frame in frames), None)


def holds_a_batch(loop: Any) -> bool:
    """Tell whether the loop has fetched a batch that it has not trained on."""
    return bool(getattr(getattr(loop, "_data_fetcher", None), "batches", None))


def restore_skipped_state(loop: Any, source: Any) -> None:
    """If `source` is behind the loop's only training loader, load the state that it skipped."""
    loaders = _training_loaders(loop)
    states = getattr(loop, "_combined_loader_states_to_load", [])
    if len(loaders) == len(states) == 1 and (load := getattr(loaders[0], "load_state_dict", None)):
        owner = getattr(load, "__self__", None)  # a Prefetcher passes its source's method on
        if source is owner or source is getattr(owner, "sampler", None):
            with contextlib.suppress(DataError):  # a run may go on with other data
                load(states.pop())


def runs_whole_epochs(loop: Any, sampler: Any) -> bool:
    """Tell whether the loop trains on this sampler alone, without `limit_train_batches`."""
    loaders = _training_loaders(loop)
    alone = len(loaders) == 1 and getattr(loaders[0], "sampler", None) is sampler
    return alone and getattr(loop, "max_batches", None) == len(sampler)


def warn_if_inexact(loop: Any, sampler: Any) -> None:
    """Warn if a resumed loop trains on this sampler, but cuts or cycles its epochs."""
    trains = any(getattr(each, "sampler", None) is sampler for each in _training_loaders(loop))
    if trains and getattr(loop.trainer, "ckpt_path", None) and not runs_whole_epochs(loop, sampler):
        warnings.warn(
            "With limit_train_batches or several training loaders, Lightning's count of epochs "
            "sets the order, so this resumed run may skip or repeat batches of an unbroken one. "
            "For an exact resume, train on whole epochs of one Loader over the joined data.",
            stacklevel=1,  # once, and not for each epoch
        )


def _training_loaders(loop: Any) -> list[Any]:
    return getattr(getattr(loop, "_combined_loader", None), "flattened", [])
