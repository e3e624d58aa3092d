"""Cores, ranks, devices, and progress bars for the steps that take a while."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

import torch

Device = torch.device | str | int
bar_file: ContextVar[Any] = ContextVar("bar_file", default=None)  # for a widget that shows progress


def count_cores() -> int:
    """Return the cores that this process may use, which a scheduler may limit."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def find_ranks() -> tuple[int, int] | None:
    """Return this process's rank and the world size, if `torch.distributed` has started."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return None


def check_device(device: Device) -> Device:
    """Return `device`, or refuse it. This does not start CUDA, so a fork is still safe."""
    if device != "auto" and torch.device(device).type == "cuda" and not torch.cuda.device_count():
        raise ValueError(f"device='{device}', but torch sees no CUDA card. Use device='auto'.")
    return device


def resolve_device(device: Device) -> torch.device:
    """Return a definite device, as the calling thread understands `device`."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "mps" if _mps_works() else "cpu"
    device = torch.device(check_device(device))
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def _mps_works() -> bool:
    try:  # a virtual Mac reports MPS, but cannot allocate on it
        return torch.backends.mps.is_available() and torch.zeros(1, device="mps") is not None
    except RuntimeError:
        return False


@contextmanager
def thread_pool(workers: int | None = None) -> Iterator[ThreadPoolExecutor]:
    """Give threads, one a core by default, whose waiting jobs an error or Ctrl-C cancels."""
    before = torch.get_num_threads()

    def use_one_core() -> None:  # or each thread's FFT would start threads for every core
        torch.set_num_threads(1)

    pool = ThreadPoolExecutor(workers or count_cores(), "ttskit-worker", use_one_core)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(before)  # threads started later take the last value set


def map_ahead(
    pool: Executor, job: Callable[[Any], Any], items: Iterable[Any], ahead: int
) -> Iterator[Any]:
    """Yield `job(item)` in order, with at most `ahead` under way; `pool.map` would start all."""
    running: deque[Future[Any]] = deque()
    for item in items:
        running.append(pool.submit(job, item))
        if len(running) >= ahead:
            yield running.popleft().result()
    while running:
        yield running.popleft().result()


def in_notebook() -> bool:
    """Tell whether this is a Jupyter kernel, where the standard error shows in red."""
    return hasattr((ipython := sys.modules.get("IPython")) and ipython.get_ipython(), "kernel")


def progress(label: str, total: int | None) -> Any:
    """Return a tqdm bar, for `with`, that shows in a terminal or a notebook but not in logs."""
    notebook = in_notebook()
    if total == 0 or not (bar_file.get() or notebook or (sys.stderr and sys.stderr.isatty())):
        # A training job must run without tqdm.
        return nullcontext(SimpleNamespace(update=lambda count=1: None))
    from tqdm import tqdm

    class Bar(tqdm):
        monitor_interval = 0  # tqdm's monitor thread would outlive the bar

    # Text, since a widget would reopen broken.
    file = bar_file.get() or (sys.stdout if notebook else sys.stderr)
    return Bar(desc=label, total=total, leave=False, file=file)
