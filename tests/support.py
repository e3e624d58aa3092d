"""Helpers shared by the tests."""

import multiprocessing
import os

import pytest


def need_model(name, *patterns):
    """Return the local folder of a Hugging Face model, or skip where it cannot be had."""
    pytest.importorskip("transformers")
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.snapshot_download(
            name, allow_patterns=list(patterns) or ["*.json", "*.txt", "model.safetensors"]
        )
    except Exception as error:  # the hub client's errors have no common base across versions
        pytest.skip(f"model not served: {name} ({type(error).__name__})")


def child_env(**extra):
    """Return the environment for a child process, whose gloo ranks stay on the loopback."""
    loopback = "lo0" if os.name == "posix" and os.uname().sysname == "Darwin" else "lo"
    return {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", **extra}


def processes():
    """Return a multiprocessing context whose children start with the slow imports done."""
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    slow = "ttskit pytest soundfile pandas torch._dynamo lightning accelerate transformers.trainer"
    context.set_forkserver_preload(slow.split())  # which passes over any that is not installed
    return context
