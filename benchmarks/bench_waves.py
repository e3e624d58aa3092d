"""Random one-second crops, plain and augmented, against Lhotse and a DataLoader with soundfile.

Every side reads the same crops of the same files in the same batches, from the page cache. Each is
tried with 0, 1 and 2 workers and timed at its best. Worker processes persist, so their start is
not counted, and neither is reading the headers. It needs about 250 MB of temporary space.
"""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import lhotse
import numpy as np
import soundfile
import torch
from lhotse.dataset.collation import collate_audio
from torch.utils.data import DataLoader

import ttskit as tk
from benchmarks.corpora import BATCH, drain
from benchmarks.harness import DATA, Result, ljspeech, race

RATE, FILES, SNR, ROUNDS = 22_050, 512, 10, 5


def write_clips(folder, ending, repeats):
    """Write speech with LJSpeech's lengths, and list each file `repeats` times."""
    real = sorted((DATA / "ljspeech/LJSpeech-1.1/wavs").glob("*.wav"))
    speech = np.concatenate(
        [soundfile.read(path, dtype="int16")[0] for path in real or tk.demo_corpus()["audio"][:30]]
    )
    paths = [folder / f"{number}.{ending}" for number in range(FILES)]
    for number, (path, size) in enumerate(zip(paths, ljspeech()[1])):
        soundfile.write(path, speech[number * 4001 % (len(speech) - size) :][:size], RATE)
    return tk.Corpus({"id": range(FILES * repeats), "audio": paths * repeats})


def write_sounds(folder):
    """Write 16 noises of 10 s and 16 impulse responses of 0.5 s, at the speech's rate."""
    rng, decay = np.random.default_rng(0), np.exp(-np.arange(RATE // 2) / 1600)
    for kind in "noises", "rooms":
        (folder / kind).mkdir()
    for number in range(16):
        soundfile.write(folder / f"noises/{number}.wav", rng.normal(0, 0.1, 10 * RATE), RATE)
        response = np.r_[0.9, rng.normal(0, 0.05, len(decay)) * decay]
        soundfile.write(folder / f"rooms/{number}.wav", response, RATE)
    return [tk.read_corpus(folder / kind, text=False) for kind in ("noises", "rooms")]


class Crops(list):
    """Pairs of a path and a first sample, read with soundfile."""

    def __getitem__(self, index):
        path, start = super().__getitem__(index)
        # Converting in NumPy is quicker than asking libsndfile for floats.
        return soundfile.read(path, RATE, start, dtype="int16")[0] * np.float32(2**-15)


class Cuts:
    """Lhotse's batches. The cuts are made beforehand, which spares it its sampler's time."""

    def __init__(self, batches):
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return collate_audio(self.batches[index])[0]


def cut_batches(crops, noises=None, rooms=None):
    recording = {}
    for path in {path for path, _ in crops}.union(*(c["audio"] for c in (noises, rooms) if c)):
        recording[path] = lhotse.Recording.from_file(path).to_cut()
    cuts, rng = [], np.random.default_rng(0)
    for path, start in crops:
        cut = recording[path].truncate(offset=start / RATE, duration=1)
        if noises:
            room, noise = (recording[rng.choice(each["audio"])] for each in (rooms, noises))
            noise = noise.truncate(offset=rng.integers(9 * RATE) / RATE, duration=1)
            cut = cut.reverb_rir(room.recording).mix(noise, snr=SNR)
        cuts.append(cut)
    return Cuts([lhotse.CutSet(cuts[at : at + BATCH]) for at in range(0, len(cuts), BATCH)])


def ours(data, workers, transform=None):
    loader = tk.Loader(data, batch_size=BATCH, workers=workers, transform=transform)

    def first_epoch():
        loader.set_epoch(0)
        drain(loader)

    return first_epoch


def theirs(data, workers, batch_size=None):
    loader = DataLoader(data, batch_size, num_workers=workers, persistent_workers=workers > 0)
    return partial(drain, loader)


def plan(data):
    """Return the crops of the first epoch in its order, and its first batch."""
    loader = tk.Loader(data, batch_size=BATCH, fields=["id", "wave_start"])
    paths = dict(zip(data.corpus["id"], data.corpus["audio"]))
    pairs = (zip(batch["id"], batch["wave_start"].tolist()) for batch in loader)
    crops = [(paths[id], start) for batch in pairs for id, start in batch]
    return crops, tk.Loader(data, batch_size=BATCH).peek()["wave"]


def best(makers):
    """Return each side's seconds at its best number of workers, and a note of those numbers."""
    sides, chosen = {}, {}
    for name, make in makers.items():
        tried = {workers: make(workers) for workers in (0, 1, 2)}
        race(tried, 1)  # starts the workers
        times = race(tried, 1)
        chosen[name] = min(times, key=times.get)
        sides[name] = tried[chosen[name]]
    return race(sides, ROUNDS), "workers: " + ", ".join(f"{k} {n}" for k, n in chosen.items())


class Forwards(soundfile.SoundFile):
    def seekable(self):
        return False  # or soundfile seeks again after each read, which is slow in a FLAC


def decode_bare(crops, threads):
    """Seek and decode into a waiting array, with no conversion and no batch."""

    def decode(part):
        out = np.empty(RATE, np.int16)
        for path, start in part:
            with Forwards(path) as file:
                file.seek(start)
                file.buffer_read_into(out, "int16")

    with ThreadPoolExecutor(threads) as pool:
        drain(pool.map(decode, (crops[n::threads] for n in range(threads))))


def plain(corpus):
    data = tk.WaveDataset(corpus, RATE, seconds=1)
    crops, first = plan(data)
    files, cuts = Crops(crops), cut_batches(crops)
    assert cuts[0].equal(first) and next(iter(DataLoader(files, BATCH))).equal(first)
    makers = {"ttskit": partial(ours, data), "Lhotse": partial(theirs, cuts)}
    times, note = best(makers | {"soundfile": partial(theirs, files, batch_size=BATCH)})
    for peer in "Lhotse", "soundfile":
        name = f"{len(crops):,} crops of WAV: DataLoader with {peer}"
        yield Result(name, times["ttskit"], times[peer], at_least=4, note=note)


def flac(corpus):
    data = tk.WaveDataset(corpus, RATE, seconds=1)
    times = race({"ours": ours(data, 2), "bare": partial(decode_bare, plan(data)[0], 2)}, ROUNDS)
    name = f"{len(data):,} crops of FLAC: bare decoding on two threads"
    yield Result(name, times["ours"], times["bare"], judged="cost", at_most=1.2)


def augmented(corpus, noises, rooms):
    data, t = tk.WaveDataset(corpus, RATE, seconds=1), tk.transforms
    both = t.Compose(t.Reverb(rooms), t.Noise(noises, SNR))
    cuts = cut_batches(plan(data)[0], noises, rooms)
    makers = {"ttskit": partial(ours, data, transform=both), "Lhotse": partial(theirs, cuts)}
    times, note = best(makers)
    name = f"{len(data):,} crops of WAV with reverberation and noise: Lhotse"
    yield Result(name, times["ttskit"], times["Lhotse"], at_least=2, note=note)


def run():
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    torch.set_num_threads(1)  # as in a DataLoader's workers
    with tempfile.TemporaryDirectory() as name:
        corpus = write_clips(folder := Path(name), "wav", repeats=8)
        yield from plain(corpus)
        yield from flac(write_clips(folder, "flac", repeats=2))
        yield from augmented(corpus[:1024], *write_sounds(folder))
