"""Subtitles for the joined LJSpeech clips, and the ways in which subtitles go wrong."""

import numpy as np

from tests.segmenting.readings import UNREAD, words_of


def make_cues(reading, rng):
    """Return `(start, end, text)` cues, which end at punctuation or when they are full."""
    cues, words, tokens = [], iter(reading.words), []
    for token in reading.script.replace(UNREAD, "").split():
        times = [next(words)[:2] for _ in words_of(token)]
        if not tokens:
            start = times[0][0]
        tokens.append(token)
        if (
            token[-1] in ".,;:"
            or len(" ".join(tokens)) > 50
            or times[-1][1] == reading.words[-1][1]
        ):
            late = rng.uniform(-0.15, 0.15, 2)
            cues.append((start + late[0], times[-1][1] + late[1] + 0.15, " ".join(tokens)))
            tokens = []
    return cues


def shift(cues, seconds):
    return [(max(a + seconds, 0), max(b + seconds, 0.1), text) for a, b, text in cues]


def slip(cues, count):
    """Give each cue the text of the one `count` places earlier."""
    texts = dict(enumerate((text for *_, text in cues), count))
    return [(a, b, texts[k]) for k, (a, b, _) in enumerate(cues) if k in texts]


def swap_words(cues, other):
    """Fill the cues with as many letters of another text, so that only the sound gives it away."""
    words, swapped = iter(other.split()), []
    for start, end, text in cues:
        taken = next(words)
        while len(taken) < len(text) - 3:
            taken += " " + next(words)
        swapped.append((start, end, taken.strip(".,;:") + text[-1] * (text[-1] in ".,;:")))
    return swapped


def write_srt(path, cues):
    stamps = [[f"00:{t // 60:02.0f}:{t % 60:06.3f}" for t in cue[:2]] for cue in cues]
    blocks = [f"{i}\n{a} --> {b}\n{cue[2]}\n" for i, ((a, b), cue) in enumerate(zip(stamps, cues))]
    path.write_text("\n".join(blocks), encoding="utf-8")


def score(corpus, reading):
    """Return the texts that are not what their clips say, and the share of the words kept."""
    middles = np.array([(start + end) / 2 for start, end, _ in reading.words])
    wrong, kept = [], 0
    for row in corpus:
        first, stop = middles.searchsorted([row["start"], row["end"]])
        said = [word for *_, word in reading.words[first:stop]]
        if words_of(row["text"]) == said:
            kept += len(said)
        else:
            wrong.append(row["text"])
    return wrong, kept / len(reading.words)


def add_markup(cues, rng):
    """Add labels and notes that nobody says, and dress spoken words up as such."""
    marked, name = [], rng.choice(["Marta", "Speaker 1", "[SPEAKER_00]", "JOSÉ", "Al"])
    for start, end, text in cues:
        first, *rest = text.split()
        forms = [
            f"{name}: {text}",
            f"{text} {rng.choice(['(Laughter)', '（笑）', '[door slams]', '(SOBS)'])}",
            f"{first} {rng.choice(['(hesitates)', '[music]', '(BEEP)'])} {' '.join(rest)}",
            f"{first.capitalize()}: {' '.join(rest).capitalize()}" if len(first) > 3 else text,
            " ".join([first, *rest[:-1], *(f"({word.upper()})" for word in rest[-1:])]),
            f"[{text}]",
        ]
        marked.append((start, end, forms[rng.integers(len(forms))] if rng.random() < 0.4 else text))
    return [(*marked[0][:2], f"{name}: {cues[0][2]}"), *marked[1:]]
