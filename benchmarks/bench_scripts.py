"""How much of a real reading its script keeps, and how surely another script is refused."""

import re
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import soundfile

import ttskit as tk
from benchmarks.harness import DATA, Result, ljspeech
from tests.segmenting.readings import join_twi, make_reading, score_sentences, words_of
from ttskit.text.spelling import spell

READINGS = {"sonnet": "en", "rights_fr": "fr", "simplicissimus": "de", "rights_en": "en"}
TRIALS = 30


def share(name, value, note="", **target):
    return Result(name, 100 * value, unit="%", judged="value", note=note, **target)


def has_wrong_edge(text, heard, language):
    """Tell whether three letters or more at either end are in only one of two texts."""
    from rapidfuzz.distance import Indel

    text, heard = spell(text, language), spell(heard, language)
    blocks = [block for block in Indel.editops(text, heard).as_matching_blocks() if block.size > 2]
    if not blocks:
        return True
    first, last = blocks[0], blocks[-1]
    return max(abs(first.a - first.b), abs(len(text) - last.a - len(heard) + last.b)) >= 3


def real_readings():
    clips = []
    for name, language in READINGS.items():
        path = DATA / f"recordings/{name}.mp3"
        clips.append(corpus := tk.segment(path, language=language))
        total = len(path.with_suffix(".txt").read_text(encoding="utf-8").split())
        kept = len(" ".join(corpus["text"]).split()) / total
        yield share(f"Words kept of {name}.mp3", kept, f"{len(corpus)} clips", at_least=85)
    name = "Their clips with a wrong word at an edge, by whisper-small"
    if not find_spec("transformers"):
        yield Result(name, None, note="needs transformers")
        return
    pairs = []
    for corpus in clips:
        heard = tk.transcribe(corpus.with_columns(text=""), "openai/whisper-small")["text"]
        pairs += zip(corpus["text"], heard, corpus["language"])
    wrong = [pair[:2] for pair in pairs if has_wrong_edge(*pair)]
    yield share(name, len(wrong) / len(pairs), f"of {len(pairs)}: {wrong}", at_most=2)


def twi(folder):
    sentences = join_twi(DATA, folder / "twi.wav")
    (folder / "twi.txt").write_text("\n".join(text for _, _, text in sentences), encoding="utf-8")
    corpus = tk.segment(folder / "twi.wav", language="tw")
    kept, wrong = score_sentences(corpus, sentences)
    yield share("Words kept of 13 minutes of Twi", kept, f"{len(corpus)} clips", at_least=85)
    yield share("Its clips with a wrong text", len(wrong) / len(corpus), at_most=1)


def refusals(folder):
    """Cut a minute or so of Twi, German and English, by its own script and by another."""
    sentences = join_twi(DATA, folder / "twi.wav")
    wave, rate = soundfile.read(folder / "twi.wav")
    texts, refused = ljspeech()[0], {"right": [], "other": []}
    for seed in range(TRIALS):
        rng, scripts = np.random.default_rng(seed), {}
        if name := {0: "simplicissimus", 1: "rights_en"}.get(seed % 5):
            path = DATA / f"recordings/{name}.mp3"
            own = path.with_suffix(".txt").read_text(encoding="utf-8")
            scripts["other"] = " ".join(texts[rng.integers(100, 13_000) :][:60])[: len(own)]
            scripts |= {"right": own} if seed < 5 else {}  # which is the same each time
        else:
            first, other = rng.integers(80, size=2) + rng.permutation([0, 103])
            part = sentences[first : first + 20]
            wanted = slice(int(rate * part[0][0]), int(rate * part[-1][1]))
            soundfile.write(path := folder / "part.wav", wave[wanted], rate)
            for kind, start in ("right", first), ("other", other):
                scripts[kind] = "\n".join(text for _, _, text in sentences[start : start + 20])
        for kind, script in scripts.items():
            (folder / "trial.txt").write_text(script, encoding="utf-8")
            try:
                tk.segment(path, text=folder / "trial.txt", speaker="reader")
                refused[kind].append(False)
            except tk.DataError:
                refused[kind].append(True)
    for kind, target in ("other", {"at_least": 96}), ("right", {"at_most": 0}):
        note = f"{sum(refused[kind])} of {len(refused[kind])}"
        yield share(f"Trials that refuse the {kind} script", np.mean(refused[kind]), note, **target)


def slips(folder):
    """Change some words in every third line of a script, and count the changes that are kept."""
    reading = make_reading(DATA, folder / "joined.wav", snr=40)
    lines = reading.script.split("\n")
    for size in 1, 3:
        kept, made = 0, 0
        for seed in range(3):
            rng, changed = np.random.default_rng(seed), list(lines)
            for n in range(seed, len(lines), 3):
                if len(words := lines[n].split()) > 7 and "turned two pages" not in lines[n]:
                    i, other = rng.integers(1, len(words) - size), ljspeech()[0][500 + n]
                    words[i : i + size] = re.findall("[a-z]+", other.lower())[1 : 1 + size]
                    changed[n], made = " ".join(words), made + 1
            reading.path.with_suffix(".txt").write_text("\n".join(changed), encoding="utf-8")
            for row in tk.segment(reading.path, speaker="reader"):
                said = [w for a, b, w in reading.words if row["start"] < (a + b) / 2 < row["end"]]
                kept += words_of(row["text"]) != said
        name = f"Changes of {size} words in a script that reach a clip"
        yield share(name, kept / made, f"{kept} of {made}")


def run():
    if not (DATA / "recordings").is_dir():
        yield Result("Cutting by a script", None, note="needs real corpora")
        return
    yield from real_readings()
    with tempfile.TemporaryDirectory() as folder:
        for part in twi, refusals, slips:
            yield from part(Path(folder))
