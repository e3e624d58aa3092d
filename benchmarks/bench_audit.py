"""The audit: what it finds in real speech with planted faults, its speed, and how both grow.

The limits were set on the even-numbered clips and the music's first half, and those of noise were
then revised on the odd-numbered ones, which are used here. The four readings set no limit,
but one of them showed that a drifting DC offset must be removed.
"""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from itertools import cycle, pairwise, product
from pathlib import Path

import numpy as np
import soundfile as sf

import ttskit as tk
from benchmarks.harness import DATA, Result, anonymous_mb, ljspeech, race, unpack_release
from ttskit import audio
from ttskit.audio import levels
from ttskit.quality.fingerprints import find_copies

RATE = 16_000
RELEASE = "586901e"
CLIPS = 550  # one hour
SPEECH = {
    "LJSpeech": "ljspeech/*/wavs/*.wav",
    "Twi": "common_voice/tw/clips/*.mp3",
    "LibriSpeech test-other": "speakers/*/*",
    "clean VoiceBank": "voicebank/clean/*.wav",
}


def load(path):
    return audio.load(str(path), sample_rate=RATE)[0]


def load_all(data, pattern, chosen=slice(None)):
    return [load(path) for path in sorted(data.glob(pattern))[chosen]]


def mix(wave, noise, decibels, rng, share=1.0):
    """Add noise to a random `share` of a wave. There, it is `decibels` below the whole wave."""
    size = int(len(wave) * share)
    noise = np.resize(np.roll(noise, -rng.integers(len(noise))), size)
    first = rng.integers(len(wave) - size + 1)
    noise = noise * wave.std() / noise.std() / 10 ** (decibels / 20)
    return wave + np.pad(noise, (first, len(wave) - size - first))


def in_room(wave, response):
    response = response[abs(response).argmax() :]
    size = 2 ** (len(wave) + len(response)).bit_length()
    heard = np.fft.irfft(np.fft.rfft(wave, size) * np.fft.rfft(response, size))[: len(wave)]
    return heard * wave.std() / heard.std()


def spoilers(data):
    """Return each way to spoil a wave, with the kind of finding that should follow."""
    rng = np.random.default_rng(0)
    music = load(data / "sounds/hungarian_dance.ogg")[21 * RATE : 42 * RATE]
    rattles, hiss = load(data / "sounds/freesound_573577.wav"), rng.normal(size=10 * RATE)
    twins = [
        load_all(data, f"voicebank/{name}/*", slice(1, None, 2)) for name in ("noisy", "clean")
    ]
    places = [noisy - clean for noisy, clean in zip(*twins)]
    hall, room = (load(data / "rooms" / name) for name in ("hall.wav", "seminar_room.wav"))

    def over_half(*noises):
        return lambda wave: mix(wave, noises[rng.integers(len(noises))], 8, rng, share=0.5)

    return {
        "music 15 dB down": ("noisy", lambda wave: mix(wave, music, 15, rng)),
        "hiss over half": ("noisy", over_half(hiss)),
        "real backgrounds over half": ("noisy", over_half(*places)),
        "a thump and rattles over half": ("noisy", over_half(rattles)),
        "in a hall": ("reverberation", lambda wave: in_room(wave, hall)),
        "in a seminar room": ("reverberation", lambda wave: in_room(wave, room)),
    }


def cut_readings(data, count=12):
    """Return `count` stretches of 4 s from each of four readings, wherever they may fall."""
    names = ("sonnet", "simplicissimus", "rights_en", "rights_fr")
    waves = [load(data / f"recordings/{name}.mp3")[2 * RATE :] for name in names]
    return [part for wave in waves for part in np.split(wave[: count * 4 * RATE], count)]


def write_clips(folder, waves):
    paths = [folder / f"{i:04}.wav" for i in range(len(waves))]
    for path, wave in zip(paths, waves):
        sf.write(path, wave, RATE, "FLOAT")
    return tk.Corpus({"audio": paths})


def percent_reported(corpus, *kinds):
    findings = tk.audit(corpus, text=False).findings
    return 100 * len({f.id for f in findings if f.kind in kinds}) / len(corpus)


def write_repeats(corpus, folder, count=50):
    """Copy some clips, each re-encoded, resampled, scaled and trimmed by up to a fifth."""
    rng, paths = np.random.default_rng(1), []
    originals = corpus[rng.choice(np.arange(1, len(corpus), 2), count, replace=False)]
    for i in range(count):
        rate = (8000, 16_000, 22_050, 44_100, 48_000)[i % 5]
        wave, _ = originals.load_audio(i, rate)
        cut = rng.integers(len(wave) // 5)
        wave = wave[(first := rng.integers(cut + 1)) : len(wave) - cut + first]
        paths.append(folder / f"copy{i}.{('mp3', 'ogg')[i % 2]}")
        sf.write(paths[-1], wave * rng.uniform(0.1, 0.9), rate)
    return tk.Corpus({"audio": paths}), originals["id"]


def accuracy(folder):
    def result(name, value, **target):
        return Result(name, value, unit="%", judged="value", **target)

    odd = {name: load_all(DATA, files, slice(1, None, 2)) for name, files in SPEECH.items()}
    unseen = {"stretches of readings": cut_readings(DATA)}
    for name, waves in (odd | unseen).items():
        share = percent_reported(write_clips(folder, waves), "noisy", "reverberation")
        limit = {"LJSpeech": 2, "clean VoiceBank": 0}.get(name)
        yield result(f"noisy or reverberant: {len(waves)} untouched {name}", share, at_most=limit)
    mixed = {"real clips": [wave for waves in odd.values() for wave in waves[:12]]}
    for name, waves in (mixed | unseen).items():
        for fault, (kind, spoil) in spoilers(DATA).items():
            share = percent_reported(write_clips(folder, list(map(spoil, waves))), kind)
            yield result(f"{kind}: {len(waves)} {name}, {fault}", share, at_least=90)
    twi = tk.read_corpus(DATA / "common_voice/tw")
    copies, originals = write_repeats(twi, folder)
    repeats = tk.audit(twi + copies, text=False).measures["repeats"]
    hits, false = (repeats[len(twi) :] == originals).sum(), (repeats[: len(twi)] != "").sum()
    yield Result("altered repeats found, of 50", hits, unit="", judged="value", at_least=48)
    yield Result("false repeats among the Twi clips", false, unit="", judged="value", at_most=0)


def write_episodes(folder, data, host):
    """Write three MP3 episodes, and return their parts as `(file, start, end, kind, sentence)`.

    Each opens with the same jingle and the same sentence. The host has music or noise under about
    every third sentence, and each episode has a guest of its own. A "fragment" is the clean part
    of a noisy sentence: it does no harm, but it is not expected either.
    """
    rng, spoil = np.random.default_rng(0), spoilers(data)
    jingle = load(data / "sounds/hungarian_dance.ogg")[: 4 * RATE]
    troubles = cycle([None, None, "music 15 dB down", None, None, "hiss over half", None])
    parts = []
    for episode, name in enumerate(("1998", "2033", "3080")):
        guest = cycle(load_all(data, f"speakers/{name}/*"))
        turns = [("jingle", None, jingle), ("host", 0, host[0])]
        for turn, sentence in enumerate(range(1 + episode, len(host), 3)):
            trouble, wave = next(troubles), host[sentence]
            spoilt = spoil[trouble][1](wave) if trouble else wave
            turns.append((trouble or "host", sentence, spoilt))
            if turn % 3 == 1:
                turns.append(("guest", None, levels.trim(next(guest), RATE, 30)))
        path, waves = folder / f"episode{episode}.mp3", []
        for kind, sentence, wave in [*turns, ("jingle", None, jingle)]:
            start = sum(map(len, waves)) / RATE
            edges, kinds = [0, len(wave)], [kind]
            if kind == "hiss over half":
                first, last = np.flatnonzero(wave != host[sentence])[[0, -1]]
                edges, kinds = [0, first, last, len(wave)], ["fragment", kind, "fragment"]
            for (a, b), what in zip(pairwise(edges), kinds):
                parts.append((str(path), start + a / RATE, start + b / RATE, what, sentence))
            wave = levels.set_level(wave, RATE, rng.uniform(-27, -22))
            waves += [wave, np.zeros(int(rng.uniform(0.3, 0.8) * RATE))]
        sf.write(path, np.concatenate(waves), RATE)
    return parts


def judge_training_set(folder, parts):
    """Return the shares that are clean host and that were kept, and the sentences on both sides."""
    clips = tk.segment(sorted(folder.glob("episode*.mp3")), text=False)
    clean = tk.audit(clips, text=False, drop=["noisy", "reverberation"]).clean
    train, val = clean[clean["speaker"] == "speaker_1"].split(0.2)

    heard, kept, sides = Counter(), Counter(), defaultdict(set)
    for side, corpus in enumerate((train, val)):
        for clip, (file, start, end, kind, sentence) in product(corpus, parts):
            seconds = min(end, clip["end"]) - max(start, clip["start"])
            if file == clip["audio"] and seconds > 0:
                heard[kind] += seconds
                kept[sentence] += seconds * (kind == "host")
                first = int(10 * max(clip["start"] - start, 0))
                for tenth in range(first + 2, first + int(10 * seconds) - 2):  # less the padding
                    sides[sentence, tenth].add(side)
    lengths = {sentence: end - start for _, start, end, kind, sentence in parts if kind == "host"}
    held = sum(min(kept[sentence], length) for sentence, length in lengths.items())
    leaked = {sentence for (sentence, _), found in sides.items() if len(found) > 1} & lengths.keys()
    pure = (heard["host"] + heard["fragment"]) / heard.total()
    return pure, held / sum(lengths.values()), leaked


def podcast(folder):
    for name in ("LJSpeech", "Twi"):
        host = [levels.trim(wave, RATE, 30) for wave in load_all(DATA, SPEECH[name], slice(90))]
        pure, held, leaked = judge_training_set(folder, write_episodes(folder, DATA, host))
        name, percent = f"podcast, {name} host", {"unit": "%", "judged": "value"}
        yield Result(f"{name}: clean host in the set", 100 * pure, **percent, at_least=95)
        yield Result(f"{name}: clean host that was kept", 100 * held, **percent, at_least=80)
        yield Result(f"{name}: on both sides", len(leaked), unit="", judged="value", at_most=0)


def make_fingerprints(count):
    """Return fingerprints as long as LJSpeech's, of which 1% repeat an earlier one.

    Two of their words are equal by chance once in 2**28 times, about as in real speech.
    """
    rng = np.random.default_rng(0)
    lengths = np.resize(ljspeech()[1], count) * 25 // 22_050
    words = rng.integers(1, 2**28, lengths.sum(), np.uint32) * np.uint32(2_654_435_761)
    prints = np.split(words, np.cumsum(lengths)[:-1])
    for row in range(99, count, 100):
        original = prints[rng.integers(row - 1) // 2 * 2][5:]
        flips = np.packbits(rng.random((len(original), 32)) < 0.04, axis=1).view(np.uint32)[:, 0]
        prints[row] = original ^ flips
    return prints


def matching():
    few, many = make_fingerprints(10_000), make_fingerprints(100_000)
    share = len(find_copies(many)) / 10
    yield Result("repeats found among 100,000", share, unit="%", judged="value", at_least=96)
    seconds = race({"few": lambda: find_copies(few), "many": lambda: find_copies(many)})
    name = "match 100,000 fingerprints, against 10,000"
    yield Result(name, seconds["many"], seconds["few"], judged="cost", at_most=12)


def peak_growth(job):
    """Return how far the memory rises during a job, in MB."""
    before = most = anonymous_mb()
    (thread := threading.Thread(target=job)).start()
    while thread.is_alive():
        most = max(most, anonymous_mb())
        time.sleep(0.02)
    return most - before


def time_release(manifest, folder):
    """Return the seconds of the earlier release's audit, or None outside a git checkout."""
    if not unpack_release(RELEASE, folder):
        return None
    program = (
        "import sys, time, ttskit as tk; rows = tk.read_corpus(sys.argv[1]); tk.audit(rows[:9]);"
        "start = time.perf_counter(); tk.audit(rows); print(time.perf_counter() - start)"
    )
    return float(subprocess.check_output([sys.executable, "-c", program, manifest], cwd=folder))


def speed(folder):
    from benchmarks.bench_prepare import edit_texts, write_corpus

    texts, samples = ljspeech()
    corpus = write_corpus(folder, texts[:CLIPS], samples[:CLIPS])
    corpus.write(folder / "clips.jsonl")

    def first(rows):
        os.environ["TTSKIT_CACHE"] = tempfile.mkdtemp(dir=folder)
        return tk.audit(rows)

    first(corpus[::5])  # loads the model, and fills the threads' buffers
    if sys.platform == "linux":
        growth = peak_growth(lambda: first(corpus))
        name = "audit's memory: growth from 12 minutes to an hour"
        yield Result(name, growth, unit="MB", judged="value", at_most=50)
    edited = edit_texts(corpus)
    sides = {
        "tenth": lambda: first(corpus[::10]),
        "first": lambda: first(corpus),
        "nothing changed": lambda: tk.audit(corpus),
        "1% of texts edited": lambda: tk.audit(edited),
    }
    seconds, heard = race(sides, rounds=3), corpus["seconds"].sum()
    ours, old = seconds.pop("first"), time_release(folder / "clips.jsonl", folder / "release")
    name = f"audit an hour, beside {RELEASE}, which checked less"
    yield Result(name, heard / ours, old and heard / old, "× real time", "value", at_least=150)
    name = "audit, ten times the clips"
    yield Result(name, ours, seconds.pop("tenth"), judged="cost", at_most=12)
    for name, each in seconds.items():
        name = f"audit again, {name}, against the first time"
        yield Result(name, each, ours, judged="cost", at_most=0.1)


def run():
    yield from matching()
    for part in speed, accuracy, podcast:
        if part is not speed and not DATA.is_dir():
            yield Result("the audit's accuracy", None, note="the real speech is absent")
            return
        with tempfile.TemporaryDirectory() as folder:
            os.environ["TTSKIT_CACHE"] = folder
            yield from part(Path(folder))
