"""Small made-up data, and slow, obvious versions of what the kit does fast."""

import threading
import wave

import numpy as np
import torch

import ttskit as tk


def make_items(count=20, seed=0, bands=4, longest=40):
    rng = np.random.default_rng(seed)
    items = []
    for index in range(count):
        frames, tokens = rng.integers(1, longest + 1), rng.integers(1, 12)
        items.append({
            "id": f"ü{index}",
            "speaker_id": index % 3,
            "tokens": rng.integers(1, 99, tokens),
            "mel": rng.standard_normal((frames, bands), np.float32),
            "pitch": rng.random(frames, np.float32),
            "codes": rng.integers(0, 65_536, (frames, 2)),
        })  # fmt: skip
    return items


def make_speech(folder, count, speakers=3, seed=0):
    """Return a store of random text ids below 20, and two codebooks of 16."""
    rng = np.random.default_rng(seed)
    items = [
        {
            "id": f"c{index}",
            "speaker": f"s{index % speakers}",
            "tokens": rng.integers(1, 20, rng.integers(2, 6)),
            "codes": rng.integers(0, 16, (rng.integers(1, 12), 2)),
        }
        for index in range(count)
    ]
    return tk.write_store(folder, items)


def pad_and_stack(items, pad_to=1, pads=None):
    batch = {}
    for name, value in items[0].items():
        values = [item[name] for item in items]
        if not isinstance(value, np.ndarray):
            batch[name] = values if isinstance(value, str) else torch.tensor(values)
            continue
        width = max(map(len, values))
        while name in ("mel", "pitch", "codes") and width % pad_to:
            width += 1
        dtype = torch.float32 if value.dtype.kind == "f" else torch.int64
        shape = (len(items), width, *value.shape[1:])
        batch[name] = torch.full(shape, (pads or {}).get(name, 0), dtype=dtype)
        for row, array in enumerate(values):
            batch[name][row, : len(array)] = torch.tensor(array)
        batch[f"{name}_lengths"] = torch.tensor([len(array) for array in values])
    return batch


def assert_same(actual, expected):
    """Two batches, or two items, hold the same keys, types and bits."""
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        if torch.is_tensor(value):
            torch.testing.assert_close(actual[name].cpu(), value.cpu(), rtol=0, atol=0)
        else:
            np.testing.assert_equal(actual[name], value)


def assert_all_same(actual, expected):
    for pair in zip(list(actual), list(expected), strict=True):
        assert_same(*pair)


def write_tone(path, seconds=0.5, hertz=440, rate=22_050):
    path.parent.mkdir(parents=True, exist_ok=True)
    samples = 16_384 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(samples.astype("<i2").tobytes())
    return str(path)


def tone_corpus(folder, count=8):
    """Half-second tones of rising pitch, by two speakers."""
    return tk.Corpus({
        "id": [f"t{n}" for n in range(count)],
        "audio": [write_tone(folder / f"t{n}.wav", hertz=200 + 50 * n) for n in range(count)],
        "text": ["bed" + "d" * n for n in range(count)],
        "speaker": ["mo" if n % 2 else "zo" for n in range(count)],
    })  # fmt: skip


EARLIER_THREADS = set()  # of iterators that another test's trainer or traceback still holds


def kit_threads():
    """Return the kit's threads that this test has started and left running."""
    return [t for t in set(threading.enumerate()) - EARLIER_THREADS if t.name.startswith("ttskit")]
