"""A long recording made of the real LJSpeech clips, in which every word's time is known."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile

import ttskit as tk

RATE = 22_050
UNREAD = "This sentence stands in the script, but the reader turned two pages and never saw it."


@dataclass
class Reading:
    path: Path
    script: str
    words: list  # the start, end and spelling of each word of the script that is read
    announcement: tuple  # its start and end


def words_of(text):
    return re.findall(r"[\w']+", text.lower().replace("i.e.", "ie"))


def make_reading(data, path, snr, seed=0, clips=slice(None)):
    """Join the clips with pauses and white noise, and a stranger's sentence after the fifth."""
    rng = np.random.default_rng(seed)
    corpus = tk.read_corpus(data / "ljspeech/LJSpeech-1.1")[clips]
    waves, words, announcement = [np.zeros(RATE // 2)], [], ()

    def add(wave):
        start = sum(map(len, waves)) / RATE
        waves.extend([wave, np.zeros(int(RATE * rng.uniform(0.3, 0.9)))])
        return start

    for i, row in enumerate(corpus):
        if i == 5:
            wave, _ = tk.read_corpus(data / "libritts/LibriTTS").load_audio(0, RATE)
            start = add(wave * waves[1].std() / wave.std())
            announcement = start, start + len(wave) / RATE
        start = add(corpus.load_audio(i)[0])
        grid = tk.durations.read_textgrid(data / f"ljspeech/TextGrid/LJSpeech/{row['id']}.TextGrid")
        for first, last, word in grid["words"]:
            words += [
                (start + first, start + last, w) for w in words_of(word.replace("<unk>", "ie"))
            ]
    wave = np.concatenate(waves)
    noise = rng.standard_normal(len(wave)) * np.concatenate(waves[1::2]).std() / 10 ** (snr / 20)
    soundfile.write(path, wave + noise, RATE)
    lines = list(corpus["text"])
    lines.insert(2 * len(lines) // 3, UNREAD)
    return Reading(path, "\n".join(lines), words, announcement)


def join_twi(data, path):
    """Join the real Twi clips as they are. Return each one's start, end and sentence."""
    corpus = tk.read_corpus(data / "common_voice/tw")
    waves = [corpus.load_audio(i, 16_000)[0] for i in range(len(corpus))]
    soundfile.write(path, np.concatenate(waves), 16_000)
    times = np.cumsum([0, *map(len, waves)]) / 16_000
    return list(zip(times, times[1:], corpus["text"]))


def score_sentences(corpus, sentences):
    """Return the share of the words that are kept, and the texts that are not their clip's.

    Only the sentences' times are known, so a text must have words of each sentence that its clip
    overlaps, and of no other. Of a sentence that the clip covers, it must have all.
    """
    wrong = []
    for row in corpus:
        near = [s for s in sentences if min(s[1], row["end"]) - max(s[0], row["start"]) > 0.5]
        texts = [" ".join(text.split()) for _, _, text in near]
        whole = " ".join(texts)
        inner = row["text"] not in " ".join(texts[1:]) and row["text"] not in " ".join(texts[:-1])
        # A part of a sentence is right only if the rest of it had time outside the clip.
        before, after = whole.partition(row["text"])[::2]
        fits = len(before) <= 25 * max(row["start"] - near[0][0], 0)
        fits &= len(after) <= 25 * max(near[-1][1] - row["end"], 0)
        if not (row["text"] in whole and inner and fits):
            wrong.append(row["text"])
    total = sum(len(text.split()) for _, _, text in sentences)
    return len(" ".join(corpus["text"]).split()) / total, wrong
