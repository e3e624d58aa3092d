"""Preparing against Lhotse, auditing against preparing, and how both grow with the corpus."""

import itertools
import multiprocessing
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import soundfile as sf

import ttskit as tk
from tests.benchmarks.harness import DATA, Result, ljspeech, race
from ttskit.errors import require
from ttskit.parallel import count_cores
from ttskit.quality.checks import CHECKS, Facts
from ttskit.quality.measuring import UNMEASURED, letters

RATE = 22_050
CLIPS = 800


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

    return {name: side(extractor) for name, extractor in extractors.items()}


def one_thread():
    """Keep a Lhotse worker to one core, as its documentation asks."""
    import torch
    from threadpoolctl import threadpool_limits

    torch.set_num_threads(1)
    threadpool_limits(1)


def run():
    texts, samples = ljspeech()
    share = 100 * len(flag_transcripts(texts, samples / RATE)) / len(texts)
    yield Result("LJSpeech transcripts flagged", share, unit="%", judged="value", at_most=1)

    spawn = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(count_cores(), spawn, initializer=one_thread)
    with tempfile.TemporaryDirectory() as temporary, pool:
        folder, counter = Path(temporary), itertools.count()
        corpus = write_corpus(folder, texts[:CLIPS], samples[:CLIPS])
        tenth = corpus[::10]

        def fresh():
            return folder / "out" / str(next(counter))

        ours = {
            "prepare": lambda: tk.prepare(corpus, fresh(), mel="parallel_wavegan"),
            "audit": lambda: tk.audit(corpus, mel="parallel_wavegan"),
            "prepare tenth": lambda: tk.prepare(tenth, fresh(), mel="parallel_wavegan"),
            "audit tenth": lambda: tk.audit(tenth, mel="parallel_wavegan"),
        }
        try:
            peers = lhotse_sides(corpus, fresh, pool)
        except ModuleNotFoundError as error:
            peers, absent = {}, str(error)
        (folder / "out").mkdir()
        first = {name: side() for name, side in (ours | peers).items()}  # also warms up
        assert len(first["audit"].clean) == len(first["prepare"]) == CLIPS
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
        seconds = race(ours | peers, rounds=3)

    name = f"prepare {CLIPS:,} clips, against Lhotse"
    if peers:
        best = min(peers, key=seconds.get)
        note = ", ".join(f"{peer} {seconds[peer]:.1f} s" for peer in peers)
        yield Result(name, seconds["prepare"], seconds[best], at_least=3, note=note)
    else:
        yield Result(name, None, at_least=3, note=absent)
    name = f"audit {CLIPS:,} clips, against prepare"
    yield Result(name, seconds["audit"], seconds["prepare"], judged="cost", at_most=1)
    for step in ("prepare", "audit"):
        name, small = f"{step}, ten times the clips", seconds[f"{step} tenth"]
        yield Result(name, seconds[step], small, judged="cost", at_most=12)
