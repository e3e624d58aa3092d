"""Talks made of the six real speakers, in which it is known who speaks when."""

import numpy as np
import soundfile

from ttskit import audio
from ttskit.audio import levels

RATE = 16_000


def load(path):
    return audio.load(str(path), sample_rate=RATE)[0]


def load_turns(data):
    """Return each clip of `speakers` with its speaker, at one level and without silent ends."""
    return [
        (path.parent.name, levels.set_level(levels.trim(load(path), RATE, 25), RATE, -28))
        for path in sorted(data.glob("speakers/*/*.flac"))
    ]


def make_talk(turns, path, seed):
    """Write the turns in a random order, 0 to 0.5 s apart. Return each one's times and speaker."""
    rng, waves, truth = np.random.default_rng(seed), [], []
    for who, wave in (turns[i] for i in rng.permutation(len(turns))):
        start = sum(map(len, waves)) / RATE
        truth.append((start, start + len(wave) / RATE, who))
        waves += [wave, np.zeros(int(rng.uniform(0, 0.5) * RATE))]
    soundfile.write(path, np.concatenate(waves), RATE)
    return truth


def seconds_by_speaker(clip, truth):
    """Return how long each speaker talks in a clip, as `(seconds, speaker)`, the longest first."""
    seconds = dict.fromkeys((who for *_, who in truth), 0)
    for start, end, who in truth:
        seconds[who] += max(min(end, clip["end"]) - max(start, clip["start"]), 0)
    return sorted(zip(seconds.values(), seconds), reverse=True)


def score_talk(clips, truth):
    """Count the clips that have the right name, and those with 0.3 s of a second voice."""
    heard = [seconds_by_speaker(clip, truth) for clip in clips]
    names, mains = clips["speaker"], np.array([each[0][1] for each in heard])
    # Each person has one right name: the one that most of their clips got, if it is theirs alone.
    usual = {who: max(set(names), key=list(names[mains == who]).count) for who in set(mains)}
    own = {name: who for who, name in usual.items()}
    return {
        "right": sum(own.get(name) == who for name, who in zip(names, mains)),
        "two": sum(each[1][0] > 0.3 for each in heard),
        "kept": sum(each[0][0] for each in heard) / sum(end - start for start, end, _ in truth),
    }
