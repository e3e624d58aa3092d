"""MP3s in tar shards: against the loose files, against WebDataset, and how reading grows."""

import io
import itertools
import json
import shutil
import tarfile
import tempfile
import tracemalloc
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pyarrow as pa
import soundfile as sf
import torch

import ttskit as tk
from benchmarks.harness import DATA, Result, ljspeech, race
from ttskit.parallel import count_cores

CLIPS = 5_000
SHARDS = 10
RATE = 22_050


def encode_mp3s(samples):
    """Return MP3 files of these lengths, cut from real speech where there is some."""
    paths = sorted((DATA / "ljspeech" / "LJSpeech-1.1" / "wavs").glob("*.wav"))
    rng = np.random.default_rng(0)
    speech = np.concatenate([sf.read(p)[0] for p in paths] or [rng.normal(0, 0.1, 3_000_000)])
    for count in samples:
        first = rng.integers(len(speech) - count)
        sf.write(file := io.BytesIO(), speech[first : first + count], RATE, format="MP3")
        yield file.getvalue()


def write_shards(folder, mp3s, texts, loose=None):
    """Write the clips as Emilia ships them, and perhaps unpacked too."""
    folder.mkdir()
    for shard, rows in enumerate(np.array_split(range(len(texts)), SHARDS)):
        with tarfile.open(folder / f"{shard:03}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
            for row in rows:
                record = json.dumps({"text": texts[row], "speaker": f"s{row % 50}"}).encode()
                for ending, data in ("json", record), ("mp3", mp3s[row % len(mp3s)]):
                    member = tarfile.TarInfo(f"{row:06}.{ending}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
                    if loose:
                        (loose / member.name).write_bytes(data)
    return folder


class LibrosaMel:
    """The mel of `parallel_wavegan`, from a filter bank that is made once."""

    def __init__(self):
        import librosa

        self.bank = librosa.filters.mel(sr=RATE, n_fft=1024, n_mels=80, fmin=80, fmax=7600)

    def __call__(self, sample):
        import librosa

        wave, _ = sf.read(io.BytesIO(sample["mp3"]), dtype="float32")
        spectrum = np.abs(librosa.stft(wave, n_fft=1024, hop_length=256, pad_mode="reflect"))
        return sample["__key__"], np.log10(np.maximum(self.bank @ spectrum, 1e-10)).T


def one_thread(_):
    from threadpoolctl import threadpool_limits

    threadpool_limits(1)


def webdataset_side(folder):
    """WebDataset at its best: a lasting worker a core, batched hand-over, and nothing saved."""
    import webdataset

    shards = sorted(map(str, folder.glob("*.tar")))
    data = webdataset.WebDataset(shards, shardshuffle=False, empty_check=False).map(LibrosaMel())
    loader = torch.utils.data.DataLoader(
        data,
        batch_size=16,
        collate_fn=list,
        num_workers=count_cores(),
        worker_init_fn=one_thread,
        persistent_workers=True,
    )
    return lambda: {key: mel for batch in loader for key, mel in batch if key.endswith("00")}


def read_afresh(folder):
    for path in folder.iterdir():
        path.touch()  # or the index of the last round would serve
    return tk.read_corpus(folder)


def run():
    texts, samples = ljspeech()
    mp3s = list(encode_mp3s(samples[:100] // 2))  # 3 s on average; no side keeps a decode
    with tempfile.TemporaryDirectory() as temporary:
        folder, counter, last = Path(temporary), itertools.count(), {}
        (folder / "loose").mkdir()
        shards = write_shards(folder / "tars", mp3s, texts[:CLIPS], folder / "loose")

        def prepare(name):
            corpus = read_afresh(shards) if name == "tars" else tk.read_corpus(folder / name)
            store = tk.prepare(corpus, folder / str(next(counter)), mel="parallel_wavegan")
            assert len(store) == CLIPS
            last[name] = {f"{row:06}": np.array(store[row]["mel"]) for row in range(0, CLIPS, 100)}
            shutil.rmtree(store.path, ignore_errors=True)

        sides = {name: lambda name=name: prepare(name) for name in ("tars", "loose")}
        if find_spec("webdataset") and find_spec("librosa"):
            peer = webdataset_side(shards)
            sides["webdataset"] = lambda: last.update(webdataset=peer())
        seconds = race(sides, rounds=3)  # the median leaves out the round that starts the workers
        for key, mel in last["tars"].items():
            np.testing.assert_array_equal(mel, last["loose"][key])
            if "webdataset" in last:  # compared as magnitudes: MP3 leaves some bands almost empty
                np.testing.assert_allclose(10**mel, 10 ** last["webdataset"][key], 1e-3, 1e-5)

        shortest = sorted(mp3s, key=len)[:1]  # to spare the disk
        many = [texts[row % len(texts)] for row in range(10 * CLIPS)]
        sizes = {"few": many[:CLIPS], "many": many}
        folders = {
            name: write_shards(folder / name, shortest, rows) for name, rows in sizes.items()
        }
        reading = race({n: lambda n=n: read_afresh(folders[n]) for n in folders}, rounds=3)
        before = pa.total_allocated_bytes()
        tracemalloc.start()
        corpus = read_afresh(shards)
        held = tracemalloc.get_traced_memory()[1] + pa.total_allocated_bytes() - before
        tracemalloc.stop()
        share = 100 * held / sum(len(mp3s[row % len(mp3s)]) for row in range(len(corpus)))

    name = f"read and prepare {CLIPS:,} MP3s in tars, against"
    yield Result(
        f"{name} loose files", seconds["tars"], seconds["loose"], judged="cost", at_most=1.1
    )
    peer = seconds.get("webdataset")
    note = "the peer saves nothing" if peer else "webdataset or librosa is not installed"
    yield Result(f"{name} WebDataset", peer and seconds["tars"], peer, at_least=1, note=note)
    name, note = "read ten times the members of tars", "linear is 10"
    yield Result(name, reading["many"], reading["few"], judged="cost", at_most=12, note=note)
    name, note = (
        "memory for reading tars, as a share of their audio",
        "Python's peak, and the table",
    )
    yield Result(name, share, unit="%", judged="value", at_most=10, note=note)
