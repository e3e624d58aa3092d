"""How well Whisper understands the voice that notebooks/06_voice.ipynb trains.

It runs the notebook's own cells, those tagged `voice`, so there is no second copy of the model.
Three trainings and 200 transcriptions take several minutes.
"""

import contextlib
import io
import json
import statistics
from pathlib import Path

import matplotlib
import soxr
import torch

import ttskit as tk
from tests.benchmarks.harness import Result

NOTEBOOK = Path(__file__).parents[2] / "notebooks" / "06_voice.ipynb"
WHISPER = "openai/whisper-tiny"
SEEDS = (0, 1, 2)
RATE = 22_050


def count_edits(truth, heard):
    """Return the fewest words to insert, delete or replace to turn one list into the other.

    >>> count_edits("the cat sat down".split(), "a cat down there".split())
    3
    """
    row = list(range(len(heard) + 1))
    for i, word in enumerate(truth, 1):
        above, row = row, [i]
        for j, other in enumerate(heard):
            row.append(min(above[j] + (word != other), above[j + 1] + 1, row[j] + 1))
    return row[-1]


class Listener:
    """Whisper with greedy decoding, scored after its English normaliser."""

    def __init__(self):
        from transformers import WhisperForConditionalGeneration, WhisperProcessor, logging

        logging.set_verbosity_error()
        self.processor = WhisperProcessor.from_pretrained(WHISPER)
        self.model = WhisperForConditionalGeneration.from_pretrained(WHISPER)

    def transcribe(self, waves):
        waves = [soxr.resample(wave, RATE, 16_000) for wave in waves]
        features = self.processor(waves, sampling_rate=16_000, return_tensors="pt").input_features
        ids = self.model.generate(features, language="en", task="transcribe", max_new_tokens=48)
        return self.processor.batch_decode(ids, skip_special_tokens=True)

    def word_errors(self, waves, texts):
        """Return the edits as a percentage of all the words."""
        heard = [text for i in range(0, len(waves), 10) for text in self.transcribe(waves[i:][:10])]
        truth, heard = (
            [self.processor.tokenizer.normalize(text).split() for text in side]
            for side in (texts, heard)
        )
        return 100 * sum(map(count_edits, truth, heard)) / sum(map(len, truth))


def run_notebook(seed):
    """Run the tagged cells with this seed, and return their variables."""
    matplotlib.use("agg")
    variables = {}
    for cell in json.loads(NOTEBOOK.read_text(encoding="utf-8"))["cells"]:
        tags = cell["metadata"].get("tags", [])
        if "voice" in tags:
            with contextlib.redirect_stdout(io.StringIO()):
                exec("".join(cell["source"]), variables)
        if "parameters" in tags:
            variables["SEED"] = seed
    return variables


def run():
    try:
        listener = Listener()
    except OSError:
        yield Result("Voice: word errors", None, note=f"{WHISPER} could not be loaded")
        return
    held_out = tk.demo_corpus(held_out=True)
    errors, seconds = [], []
    for seed in SEEDS:
        notebook = run_notebook(seed)
        waves = [notebook["speak"](phonemes) for phonemes in held_out["phonemes"]]
        errors.append(listener.word_errors(waves, held_out["text"]))
        seconds.append(notebook["seconds"])
        notebook["scratch"].cleanup()

    recipe = notebook["recipe"]
    mels = (tk.log_mel(*held_out.load_audio(i), mel=recipe) for i in range(len(held_out)))
    waves = [tk.griffin_lim(mel, mel=recipe) for mel in mels]
    yield Result(
        "Voice: Whisper-tiny's word errors on 50 held-out sentences, from learnt durations",
        statistics.median(errors),
        unit="%",
        judged="value",
        at_most=10,
        note="median of " + ", ".join(f"{error:.1f}" for error in errors),
    )
    yield Result(
        "Voice: the floor, true mels through Griffin-Lim",
        listener.word_errors(waves, held_out["text"]),
        unit="%",
        judged="value",
    )
    yield Result(
        f"Voice: time for {notebook['STEPS']:,} training steps",
        statistics.median(seconds),
        judged="value",
        at_most=180,
        note=f"threads: {torch.get_num_threads()}",
    )
