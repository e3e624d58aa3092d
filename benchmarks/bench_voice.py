"""How good the voices are that notebooks/06_voice.ipynb trains: in English, and on real Twi.

It runs the notebook's own cells, those tagged `voice`, so there is no second copy of the model.
Four trainings and 200 transcriptions take about ten minutes.
"""

import contextlib
import io
import json
import statistics
import tempfile
from pathlib import Path

import matplotlib
import numpy as np
import torch

import ttskit as tk
from benchmarks.harness import DATA, Result

NOTEBOOK = Path(__file__).parents[1] / "notebooks" / "06_voice.ipynb"
WHISPER = "openai/whisper-tiny"
SEEDS = (0, 1, 2)
TWI = DATA / "common_voice" / "tw"


class Listener:
    """Whisper with greedy decoding. Its English normaliser also evens out British spellings."""

    def __init__(self):
        from transformers import WhisperForConditionalGeneration, WhisperProcessor, logging

        logging.set_verbosity_error()
        self.processor = WhisperProcessor.from_pretrained(WHISPER)
        self.whisper = WhisperForConditionalGeneration.from_pretrained(WHISPER)
        self.normalize = self.processor.tokenizer.normalize

    def __call__(self, clip):
        features = self.processor(clip["raw"], sampling_rate=16_000, return_tensors="pt")
        options = {"language": "en", "task": "transcribe", "max_new_tokens": 48}
        ids = self.whisper.generate(features.input_features, **options)
        return self.normalize(self.processor.decode(ids[0], skip_special_tokens=True))

    def word_errors(self, spoken):
        """Return the percentage of wrong words, and the ends of its interval."""
        spoken = spoken.with_columns(text=list(map(self.normalize, spoken["text"])))
        return [100 * share for share in tk.evaluate(spoken, asr=self).scores["wer"]]


def train(**parameters):
    """Run the tagged cells, and return the voice and its training's history."""
    matplotlib.use("agg")
    names = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        for cell in json.loads(NOTEBOOK.read_text(encoding="utf-8"))["cells"]:
            tags = cell["metadata"].get("tags", [])
            if "voice" in tags:
                exec("".join(cell["source"]), names)
            if "parameters" in tags:
                names |= {"FOLDER": folder, **parameters}
        if len(names["history"]["train"]) < names["STEPS"]:
            raise KeyboardInterrupt  # which the notebook caught
        return names["Voice"](names["folder"] / "voice.pt"), names["history"]


def say(voice, sentences):
    return tk.with_audio(sentences, map(voice.speak, sentences["text"]), voice.rate)


def cross_distances(recordings, spoken):
    """Return the cepstral distance of each recording (a row) from each spoken sentence."""
    rows, columns = np.divmod(np.arange(len(recordings) * len(spoken)), len(spoken))
    ids = [f"{row}-{column}" for row, column in zip(rows, columns)]
    generated, reference = (
        spoken[columns].with_columns(id=ids),
        recordings[rows].with_columns(id=ids),
    )
    return tk.evaluate(generated, reference=reference).measures["mcd"].reshape(-1, len(spoken))


def timing(name, histories):
    return Result(
        f"{name}: time for {len(histories[0]['train']):,} training steps",
        statistics.median(history["seconds"] for history in histories),
        judged="value",
        at_most=180,
        note=f"threads: {torch.get_num_threads()}",
    )


def twi():
    name = "Twi voice: held-out recordings that lie nearest to their own synthesised sentence"
    if not TWI.is_dir():
        yield Result(name, None, note="the real corpora are absent")
        return
    voice, history = train(CORPUS=str(TWI))
    recordings = tk.read_corpus(TWI)[::7]  # as they are, with their silent ends
    assert list(recordings["id"]) == list(voice.held_out["id"]), "The voice held out other clips."
    distances = cross_distances(recordings, say(voice, recordings))
    own = np.eye(len(recordings), dtype=bool)
    yield Result(
        name,
        int((distances.argmin(axis=1) == np.arange(len(recordings))).sum()),
        unit="",
        judged="value",
        at_least=28,
        note=f"of {len(recordings)}; {distances[own].mean():.2f} dB from their own, "
        f"{distances[~own].mean():.2f} dB from the others",
    )
    yield timing("Twi voice", [history])


def english():
    try:
        listener = Listener()
    except (OSError, ModuleNotFoundError):
        yield Result("Voice: word errors", None, note=f"{WHISPER} could not be loaded")
        return
    held_out = tk.demo_corpus(held_out=True)
    voices, histories = zip(*(train(SEED=seed) for seed in SEEDS))
    errors = [listener.word_errors(say(voice, held_out)) for voice in voices]
    yield Result(
        "Voice: Whisper-tiny's word errors on 50 held-out sentences, from learnt durations",
        statistics.median(value for value, _, _ in errors),
        unit="%",
        judged="value",
        at_most=10,
        note="median of " + ", ".join("{:.1f} [{:.1f} to {:.1f}]".format(*e) for e in errors),
    )
    recipe, rate = voices[0].recipe, voices[0].rate
    mels = (tk.log_mel(*held_out.load_audio(i), mel=recipe) for i in range(len(held_out)))
    rebuilt = tk.with_audio(held_out, (tk.griffin_lim(mel, mel=recipe) for mel in mels), rate)
    yield Result(
        "Voice: the floor, true mels through Griffin-Lim",
        listener.word_errors(rebuilt)[0],
        unit="%",
        judged="value",
    )
    yield timing("Voice", histories)


def run():
    yield from english()
    yield from twi()
