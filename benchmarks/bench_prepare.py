"""Preparing against Lhotse and against the bare work, second passes, and growth."""

import multiprocessing
import os
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import soundfile as sf

import ttskit as tk
from benchmarks.harness import DATA, Result, ljspeech, race
from ttskit.errors import require
from ttskit.parallel import count_cores, thread_pool
from ttskit.quality.checks import CHECKS, Facts
from ttskit.quality.measuring import UNMEASURED
from ttskit.text.spelling import letters

RATE = 22_050
CLIPS = 3300  # six hours
MEL = "parallel_wavegan"  # which Lhotse has too


def flag_transcripts(texts, seconds):
    """Return the rows that any check flags, knowing only their texts and lengths."""
    measures = {name: np.full(len(texts), blank) for name, blank in UNMEASURED.items()}
    measures |= {"seconds": seconds, "lead": 0 * seconds, "tail": 0 * seconds}
    corpus, spoken = tk.Corpus({"text": texts}), [letters(text) for text in texts]
    return {
        row
        for name in ("characters", "english")
        for _, check in CHECKS.values()
        for row, _, _ in check(Facts(corpus, measures, spoken, None, tk.tokenizer(name)))
    }


def write_corpus(folder, texts, samples):
    """Write 16-bit WAV files of these lengths, cut from real speech where there is some."""
    paths = sorted((DATA / "ljspeech" / "LJSpeech-1.1" / "wavs").glob("*.wav"))
    rng = np.random.default_rng(0)
    noise = rng.normal(0, 3000, 3_000_000).astype(np.int16)
    speech = np.concatenate([sf.read(path, dtype="int16")[0] for path in paths] or [noise])
    files = [folder / f"{i:05}.wav" for i in range(len(samples))]
    for file, count in zip(files, samples):
        first = rng.integers(len(speech) - count)
        sf.write(file, speech[first : first + count], RATE)
    return tk.Corpus({"audio": files, "text": texts})


def lhotse_sides(corpus, fresh, pool):
    """Return Lhotse's ways to store 80 mel bands, from manifests that it is given for free."""
    lhotse = require("lhotse", "This benchmark")
    require("librosa", "LibrosaFbank")  # which brings threadpoolctl too

    recordings = lhotse.RecordingSet([lhotse.Recording.from_file(p) for p in corpus["audio"]])
    cuts = lhotse.CutSet.from_manifests(recordings=recordings).to_eager()
    extractors = {
        # LibrosaFbank is Lhotse's extractor for TTS, and the only one with a vocoder's values.
        "LibrosaFbank": lhotse.LibrosaFbank(lhotse.LibrosaFbankConfig()),
        "Fbank": lhotse.Fbank(
            lhotse.FbankConfig(
                sampling_rate=RATE, frame_length=1024 / RATE, frame_shift=256 / RATE, num_filters=80
            )
        ),
    }

    def side(extractor):
        return lambda: cuts.compute_and_store_features(
            extractor,
            fresh(),
            num_jobs=count_cores(),
            executor=pool,  # started once, so that no round pays for importing torch
            storage_type=lhotse.NumpyFilesWriter,  # uncompressed, like a store
            progress_bar=False,
        ).to_eager()

    for extractor in extractors.values():  # so that the workers have imported what each needs
        list(pool.map(extractor.extract, [np.ones((1, RATE), np.float32)] * 8, [RATE] * 8))
    return {name: side(extractor) for name, extractor in extractors.items()}


def one_thread():
    """Keep a Lhotse worker to one core, as its documentation asks."""
    import torch
    from threadpoolctl import threadpool_limits

    torch.set_num_threads(1)
    threadpool_limits(1)


def decode_and_mel(corpus):
    """Do the work that no store can spare, on as many threads, and keep nothing."""

    def work(paths):
        for path in paths:
            samples, rate = sf.read(path, dtype="int16")  # twice as fast as asking for floats
            tk.log_mel(np.multiply(samples, 2**-15, dtype=np.float32), rate, mel=MEL)

    with thread_pool() as pool:
        list(pool.map(work, np.array_split(corpus["audio"], len(corpus) // 8)))


def moved(corpus):
    """Return the corpus under other paths, so that every file is read and hashed again."""
    folder = Path(corpus[0]["audio"]).parent / "moved"
    folder.mkdir()
    paths = [folder / Path(path).name for path in corpus["audio"]]
    for old, new in zip(corpus["audio"], paths):
        os.link(old, new)
    return corpus.with_columns(audio=paths)


def edit_texts(corpus):
    rows, texts = np.arange(len(corpus)), corpus["text"]
    return corpus.with_columns(text=np.where(rows % 100, texts, texts + " And more."))


def second_passes(corpus, folder):
    """Time each edit straight after a first `prepare`, in a named folder and in the cache."""
    rows, edited = np.arange(len(corpus)), edit_texts(corpus)
    scored = edited[rows % 50 > 0].with_columns(score=0.5)
    steps = {
        "first": (corpus, "characters"),
        "1% of texts edited": (edited, "characters"),
        "2% of rows dropped": (edited[rows % 50 > 0], "characters"),
        "a column added": (scored, "characters"),
        "another tokenizer": (scored, "english"),
    }
    steps |= {"nothing changed": steps["another tokenizer"]}
    steps |= {"the corpus moved": (moved(scored), "english")}
    limits = {"nothing changed": 0.05, "the corpus moved": 0.2}
    os.environ["TTSKIT_CACHE"] = str(folder)
    for place, out in {"named folder": folder / "store", "cache": None}.items():
        seconds = {name: [] for name in steps}
        for _ in range(3):
            shutil.rmtree(folder, ignore_errors=True)
            for name, (data, text) in steps.items():
                start = time.perf_counter()
                store = tk.prepare(data, out, mel=MEL, text=text, overwrite=True)
                seconds[name].append(time.perf_counter() - start)
                assert list(store["text"]) == list(data["text"])
        first = np.median(seconds.pop("first"))
        for name, each in seconds.items():
            title = f"prepare again, {name} ({place}), against the first time"
            limit = limits.get(name, 0.35)
            yield Result(title, np.median(each), first, judged="cost", at_most=limit)

    def size():
        return sum({p.stat().st_ino: p.stat().st_size for p in folder.rglob("*.arrow")}.values())

    shutil.rmtree(folder)
    seconds = tk.prepare(corpus, mel=MEL)["seconds"]
    before = size()
    for kept in (seconds > 2, seconds < 9.5, rows % 20 > 0):
        tk.prepare(corpus[kept], mel=MEL)
    growth = 100 * (size() / before - 1)
    yield Result("The cache's growth after three filters", growth, None, "%", "value", at_most=10)


def run():
    texts, samples = ljspeech()
    share = 100 * len(flag_transcripts(texts, samples / RATE)) / len(texts)
    yield Result("LJSpeech transcripts flagged", share, unit="%", judged="value", at_most=1)

    spawn = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(count_cores(), spawn, initializer=one_thread)
    with tempfile.TemporaryDirectory() as temporary, pool:
        folder = Path(temporary)
        corpus = write_corpus(folder, texts[:CLIPS], samples[:CLIPS])
        tenth = corpus[::10]

        def fresh():
            return Path(tempfile.mkdtemp(dir=folder / "out"), "features")

        def empty_cache():
            os.environ["TTSKIT_CACHE"] = str(fresh())

        def prepare(rows):
            empty_cache()  # so that the audio is hashed too
            return tk.prepare(rows, fresh(), mel=MEL)

        ours = {
            "prepare": lambda: prepare(corpus),
            "bare": lambda: decode_and_mel(corpus),
            "prepare tenth": lambda: prepare(tenth),
        }
        try:
            peers = lhotse_sides(corpus, fresh, pool)
        except ModuleNotFoundError as error:
            peers, absent = {}, str(error)
        (folder / "out").mkdir()
        first, trial = {}, {}
        for name, side in (ours | peers).items():  # also warms up
            start = time.perf_counter()
            first[name], trial[name] = side(), time.perf_counter() - start
        assert len(first["prepare"]) == CLIPS
        for name in peers:
            frames = {cut.recording_id: cut.num_frames for cut in first[name]}
            theirs = np.array([frames[id] for id in corpus["id"]])
            assert abs(theirs - first["prepare"].lengths("mel")).max() <= 1
        if peers:
            cut = next(cut for cut in first["LibrosaFbank"] if cut.recording_id == "00000")
            mel = first["prepare"][0]["mel"][: cut.num_frames]
            np.testing.assert_allclose(mel, cut.load_features(), atol=0.01)
        del first
        shutil.rmtree(folder / "out", ignore_errors=True)
        (folder / "out").mkdir(exist_ok=True)
        peers = {name: peers[name] for name in sorted(peers, key=trial.get)[:1]}
        seconds = race(ours | peers, rounds=3)
        shutil.rmtree(folder / "out")
        again = list(second_passes(corpus, folder / "out"))

    name = f"prepare {CLIPS:,} clips, against decoding and mels alone"
    yield Result(name, seconds["prepare"], seconds["bare"], judged="cost", at_most=1.45)
    yield from again
    name = f"prepare {CLIPS:,} clips, against Lhotse"
    if peers:
        [best] = peers
        yield Result(name, seconds["prepare"], seconds[best], at_least=2.4, note=best)
    else:
        yield Result(name, None, at_least=2.4, note=absent)
    name, small = "prepare, ten times the clips", seconds["prepare tenth"]
    yield Result(name, seconds["prepare"], small, judged="cost", at_most=12)
