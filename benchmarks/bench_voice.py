"""How good the voices are that notebooks/06_voice.ipynb trains: in English, and on real Twi.

It runs the notebook's own cells, those tagged `voice`, so there is no second copy of the model.
Four trainings and 200 transcriptions take about 15 minutes. DNSMOS needs the `speechmos` extra.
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
from IPython.core.compilerop import CachingCompiler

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
    """Run the tagged cells, and return their variables, with the trained `voice`."""
    matplotlib.use("agg")
    names = {"__name__": "__main__"}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        for cell in json.loads(NOTEBOOK.read_text(encoding="utf-8"))["cells"]:
            tags, code = cell["metadata"].get("tags", []), "".join(cell["source"])
            if "voice" in tags:
                exec(compile(code, CachingCompiler().cache(code), "exec"), names)
            if "parameters" in tags:
                names |= {"FOLDER": folder, **parameters}
        if len(names["history"]["train"]) < names["STEPS"]:
            raise KeyboardInterrupt  # which the notebook caught
        return names | {"voice": names["Voice"](names["folder"])}


def say(voice, sentences):
    return tk.with_audio(sentences, map(voice.speak, sentences["text"]), voice.rate)


def resynthesise(clips, run):
    """Return the clips as the notebook's synthesiser makes them from their own mel and pitch."""
    waves = []
    for wave, rate in map(clips.load_audio, range(len(clips))):
        waves.append(run["synthesise"](tk.log_mel(wave, rate), run["track_pitch"](wave)))
    return tk.with_audio(clips, waves, run["RATE"])


def dnsmos(spoken):
    """Return the mean DNSMOS of the sentences, joined and cut into the nine seconds it reads."""
    waves, rates = zip(*map(spoken.load_audio, range(len(spoken))))
    wave, size = np.concatenate(waves), round(9.02 * rates[0])
    pieces = wave[: len(wave) // size * size].reshape(-1, size)
    clips = tk.with_audio(tk.Corpus({"id": range(len(pieces)), "text": ""}), pieces, rates[0])
    return tk.measure(clips, {"mos": tk.scores.dnsmos()})["mos"].mean()


def cross_distances(recordings, spoken):
    """Return the cepstral distance of each recording (a row) from each spoken sentence."""
    rows, columns = np.divmod(np.arange(len(recordings) * len(spoken)), len(spoken))
    ids = [f"{row}-{column}" for row, column in zip(rows, columns)]
    generated, reference = (
        spoken[columns].with_columns(id=ids),
        recordings[rows].with_columns(id=ids, text=""),  # or other sentences are refused
    )
    return tk.evaluate(generated, reference=reference).measures["mcd"].reshape(-1, len(spoken))


def timing(name, runs):
    histories = [run["history"] for run in runs]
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
    run = train(CORPUS=str(TWI))
    corpus = tk.read_corpus(TWI)
    recordings = corpus[corpus.index(run["held_out"]["id"])]  # as they are, with their silent ends
    distances = cross_distances(recordings, say(run["voice"], recordings))
    own = np.eye(len(recordings), dtype=bool)
    yield Result(
        name,
        100 * (distances.argmin(axis=1) == np.arange(len(recordings))).mean(),
        unit="%",
        judged="value",
        at_least=90,
        note=f"of {len(recordings)}; {distances[own].mean():.2f} dB from their own, "
        f"{distances[~own].mean():.2f} dB from the others",
    )
    yield timing("Twi voice", [run])


def english():
    try:
        listener = Listener()
    except (OSError, ModuleNotFoundError):
        yield Result("Voice: word errors", None, note=f"{WHISPER} could not be loaded")
        return
    held_out = tk.demo_corpus(held_out=True)
    runs = [train(SEED=seed) for seed in SEEDS]
    spoken = [say(run["voice"], held_out) for run in runs]
    errors = list(map(listener.word_errors, spoken))
    yield Result(
        "Voice: Whisper-tiny's word errors on 50 held-out sentences, from learnt durations",
        statistics.median(value for value, _, _ in errors),
        unit="%",
        judged="value",
        at_most=6,
        note="median of " + ", ".join("{:.1f} [{:.1f} to {:.1f}]".format(*e) for e in errors),
    )
    rebuilt = resynthesise(held_out, runs[0])
    yield Result(
        "Voice: the floor, true mels and pitch through the same synthesiser",
        listener.word_errors(rebuilt)[0],
        unit="%",
        judged="value",
    )
    yield timing("Voice", runs)
    name = "Voice: DNSMOS, overall, from 1 to 5"
    try:
        scores = list(map(dnsmos, spoken))
    except ModuleNotFoundError as error:
        yield Result(name, None, note=str(error))
        return
    note = "median of {:.2f}, {:.2f}, {:.2f}".format(*scores)
    note += f"; the floor {dnsmos(rebuilt):.2f}; the clips themselves {dnsmos(held_out):.2f}"
    yield Result(name, statistics.median(scores), unit="", judged="value", note=note)


def run():
    yield from english()
    yield from twi()
