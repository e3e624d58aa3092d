"""An epoch of mels and tokens: the same batches from ttskit and from each peer."""

import contextlib
import io
import os
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import ttskit as tk
from benchmarks.corpora import BATCH, drain, ljspeech_items, plan
from benchmarks.harness import Result, anonymous_mb, race
from ttskit.compat.fastspeech import text_to_sequence

FIELDS = ["tokens", "mel"]
CORES = os.cpu_count()


def clean(text):
    return text_to_sequence(text, ["english_cleaners"])


class Files:
    """A file an item. Without `tokens`, each text is cleaned when read, as FastSpeech does it."""

    def __init__(self, folder, texts, tokens=None):
        self.folder, self.texts, self.tokens = folder, texts, tokens

    def __getitem__(self, index):
        mel = np.load(f"{self.folder}/{index}.npy")
        if self.tokens is None:
            return {"tokens": np.array(clean(self.texts[index])), "mel": mel}
        return {"tokens": self.tokens[index], "mel": torch.from_numpy(mel)}


def pad_with_numpy(items):
    batch = {}
    for name in FIELDS:
        arrays = [item[name] for item in items]
        width, others = max(map(len, arrays)), [(0, 0)] * (arrays[0].ndim - 1)
        padded = [np.pad(array, [(0, width - len(array)), *others]) for array in arrays]
        batch[name] = torch.from_numpy(np.stack(padded))
    return batch


def pad_with_torch(items):
    batch = {}
    for name in FIELDS:
        tensors = [torch.as_tensor(item[name]) for item in items]
        batch[name] = pad_sequence(tensors, batch_first=True)
        batch[f"{name}_lengths"] = torch.tensor([len(tensor) for tensor in tensors])
    return batch


def torch_loader(dataset, batches, collate):
    def make(workers):
        options = {"num_workers": workers, "persistent_workers": workers > 0}
        return DataLoader(dataset, batch_sampler=batches, collate_fn=collate, **options)

    return make


def lhotse_loader(folder, store, tokens, batches):
    """Precomputed features in uncompressed NumPy files, Lhotse's fastest lossless storage."""
    from lhotse import CutSet, Features, MonoCut
    from lhotse.dataset import PrecomputedFeatures

    cuts = []
    for index, frames in enumerate(store.lengths("mel").tolist()):
        shift = 0.01
        features = Features(
            "fbank", frames, 80, shift, 16_000, 0, frames * shift, "numpy_files", str(folder),
            f"{index}.npy",
        )  # fmt: skip
        cuts.append(MonoCut(str(index), 0, frames * shift, 0, features=features))
    read = PrecomputedFeatures()

    class Dataset:
        def __getitem__(self, batch):
            mel, lengths = read(batch)
            ids = pad_sequence([tokens[int(cut.id)] for cut in batch], batch_first=True)
            return {"tokens": ids, "mel": mel, "mel_lengths": lengths}

    sets = [CutSet.from_cuts(cuts[index] for index in batch) for batch in batches]
    return lambda workers: DataLoader(
        Dataset(), sampler=sets, batch_size=None, num_workers=workers,
        persistent_workers=workers > 0,
    )  # fmt: skip


def speechbrain_loader(folder, store, tokens, batches):
    from benchmarks.peers import import_speechbrain

    import_speechbrain()
    from speechbrain.dataio.batch import PaddedBatch
    from speechbrain.dataio.dataset import DynamicItemDataset

    rows = {str(i): {"path": f"{folder}/{i}.npy", "tokens": ids} for i, ids in enumerate(tokens)}
    dataset = DynamicItemDataset(rows, output_keys=FIELDS)
    dataset.add_dynamic_item(lambda path: torch.from_numpy(np.load(path)), "path", "mel")
    return torch_loader(dataset, batches, PaddedBatch)


def datasets_loader(folder, store, tokens, batches):
    """Arrow on a memory map. Flat rows and the Arrow format avoid every conversion but the pad."""
    import datasets
    import pyarrow as pa

    datasets.disable_progress_bars()
    schema = pa.schema({"tokens": pa.list_(pa.int64()), "mel": pa.list_(pa.float32())})
    with pa.ipc.new_stream(str(folder / "datasets.arrow"), schema) as writer:
        for first in range(0, len(store), 1000):  # the library's own batch size
            part = store[first : first + 1000]
            columns = [list(part["tokens"]), [mel.ravel() for mel in part["mel"]]]
            writer.write_table(pa.table(columns, schema=schema))
    table = datasets.Dataset.from_file(str(folder / "datasets.arrow")).with_format("arrow")

    class Dataset:
        def __getitems__(self, indices):
            rows = table[indices]
            pairs = zip(rows["tokens"], rows["mel"])
            return [
                {"tokens": ids.values.to_numpy(), "mel": mel.values.to_numpy().reshape(-1, 80)}
                for ids, mel in pairs
            ]

    return torch_loader(Dataset(), batches, pad_with_torch)


def bare_loop(store, batches, buffers=1):
    """The floor: copy each batch's mels from the memory map into one padded buffer, reused.

    A loader needs two `buffers`, since its caller still holds the last batch.
    """
    views, lengths = store._source.fetch("mel", np.arange(len(store)))
    mels = [np.frombuffer(view, np.float32).reshape(-1, 80) for view in views]
    memory = [np.ones(BATCH * max(lengths) * 80, np.float32) for _ in range(buffers)]
    pad = store.pad_values.get("mel", 0)

    def copy():
        for batch, buffer in zip(batches, cycle(memory)):
            width = max(lengths[index] for index in batch)
            padded = buffer[: len(batch) * width * 80].reshape(len(batch), width, 80)
            for row, index in enumerate(batch):
                padded[row, : lengths[index]] = mels[index]
                padded[row, lengths[index] :] = pad
        return padded

    last = tk.collate(store[batches[-1]])["mel"]
    assert np.array_equal(copy(), last), "the floor must make the loader's batches"
    return copy


def check_same(name, loader, store):
    pairs = zip(loader, tk.Loader(store, batch_size=BATCH))
    for step, (theirs, ours) in enumerate(islice(pairs, 40)):
        for field in FIELDS:
            real = ours.mask(field)
            assert torch.equal(theirs[field].data[real], ours[field][real]), (name, field, step)


def with_threads(threads, work):
    def run():
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        work()
        torch.set_num_threads(before)

    return run


def fastest(make):
    """Return a peer's loader, worker processes and torch threads at their best, by a trial."""
    settings = sorted({(0, 1), (0, CORES), (min(CORES, 2), 1), (min(CORES, 8), 1)})
    loaders = {workers: make(workers) for workers, _ in settings}
    trials = {
        (workers, threads): with_threads(threads, lambda n=workers: drain(islice(loaders[n], 80)))
        for workers, threads in settings
    }
    race(trials, rounds=1)  # starts the persistent workers
    seconds = race(trials, rounds=1)
    workers, threads = min(seconds, key=seconds.get)
    return loaders[workers], workers, threads


def memory_growth(path):
    """Return the most private memory gained, in MB, in the first epoch and by the fifth."""
    loader_class, open_store = tk.Loader, tk.open_store
    before = anonymous_mb()
    loader = loader_class(open_store(path), batch_size=BATCH)
    peaks = [max(anonymous_mb() for _ in loader) - before for _ in range(5)]
    return peaks[0], max(peaks)


def cold(path):
    """Time an epoch, and a plain read of the same files, each after dropping them from memory."""
    files = sorted(Path(path).glob("*.arrow"))

    def read():
        buffer = bytearray(2**23)
        for file in files:
            with open(file, "rb", buffering=0) as stream:
                while stream.readinto(buffer):
                    pass

    sides = {"read": read, "epoch": lambda: drain(tk.Loader(tk.open_store(path), batch_size=BATCH))}
    seconds = {name: [] for name in sides}
    for name in list(sides) * 3:
        for file in files:
            with open(file, "rb") as stream:
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        start = time.perf_counter()
        sides[name]()
        seconds[name].append(time.perf_counter() - start)
    return np.median(seconds["epoch"]), np.median(seconds["read"])


def warm(folder):
    store = tk.open_store(folder / "store")
    texts, tokens = list(store["text"]), [torch.from_numpy(ids) for ids in store["tokens"]]
    for index, item in enumerate(store):
        np.save(folder / f"{index}.npy", item["mel"])
    batches = plan(store.lengths("mel"))
    peers = {
        "a file an item, FastSpeech's way": (
            20, lambda *_: torch_loader(Files(folder, texts), batches, pad_with_numpy),
        ),
        "a careful Dataset": (
            8, lambda *_: torch_loader(Files(folder, texts, tokens), batches, pad_with_torch),
        ),
        "Lhotse": (10, lhotse_loader),
        "SpeechBrain": (7, speechbrain_loader),
        "Hugging Face datasets": (4, datasets_loader),
    }  # fmt: skip

    def ours(workers):  # a new loader each time, so that the plan is included
        return lambda: drain(tk.Loader(store, batch_size=BATCH, fields=FIELDS, workers=workers))

    sides = {workers: ours(workers) for workers in range(min(CORES, 4) + 1)}
    floors = {"floor": bare_loop(store, batches), "two": bare_loop(store, batches, buffers=2)}
    seconds = race({**sides, **floors}, rounds=9)
    best, name = min(sides, key=seconds.get), "Epoch: against a bare loop that copies and pads"
    for workers, limit, note in (0, 1.25, "workers=0"), (1, 1.5, "the default, 1"):
        yield Result(name, seconds[workers], seconds["floor"], "s", "cost", None, limit, note)
    name = "Epoch: that loop with two buffers in turn, against one"
    yield Result(name, seconds["two"], seconds["floor"], judged="cost")

    for name, (target, build) in peers.items():
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                make = build(folder, store, tokens, batches)
        except ModuleNotFoundError as error:
            yield Result(f"Epoch: against {name}", None, note=str(error))
            continue
        loader, workers, threads = fastest(make)
        check_same(name, loader, store)
        peer = with_threads(threads, lambda each=loader: drain(each))
        seconds = race({"ours": sides[best], "peer": peer}, rounds=3)
        note = f"{workers} workers, {threads} torch threads"
        yield Result(f"Epoch: against {name}", *seconds.values(), at_least=target, note=note)
        del loader, peer


def run():
    warnings.simplefilter("ignore")  # torch warns about the read-only arrays of datasets
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "store"
        tk.write_store(path, ljspeech_items(clean))
        if hasattr(os, "posix_fadvise"):  # first, since mapped pages cannot be dropped
            yield Result("Epoch, cold cache: against reading the files", *cold(path), judged="cost")
            with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                first, fifth = fresh.submit(memory_growth, path).result()
            yield Result("Epoch: private memory gained", first, None, "MB", "value", at_most=200)
            yield Result("Epoch: the same after five", fifth, None, "MB", "value", at_most=200)
        yield from warm(Path(scratch))
