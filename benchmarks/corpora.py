"""Items with LJSpeech's lengths and random features, as each side keeps them on disk."""

import numpy as np

import ttskit as tk
from benchmarks.harness import ljspeech

BATCH = 32


def ljspeech_items(tokenize=None):
    """Yield each item's text, tokens and 80-band mel. The default tokens need no library."""
    texts, samples = ljspeech()
    noise = np.random.default_rng(0).standard_normal((2000, 80), np.float32)
    for index, (text, frames) in enumerate(zip(texts, samples // 256)):
        tokens = np.array(tokenize(text) if tokenize else list(text.encode()), np.int64)
        yield {"text": text, "tokens": tokens, "mel": noise[index % 997 :][:frames]}


def plan(lengths):
    """Return the batches that a loader makes of these lengths in its first epoch."""
    return list(tk.BucketSampler(lengths, batch_size=BATCH))


def drain(batches):
    for _ in batches:
        pass
