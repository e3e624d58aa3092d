"""Transcribing with whisper-tiny, beside one clip a window and faster-whisper's batched way."""

import os
import tempfile
from importlib.util import find_spec
from unittest import mock

import numpy as np
from rapidfuzz.distance.Levenshtein import distance

import ttskit as tk
from benchmarks.harness import DATA, Result, race
from ttskit.text.spelling import split_words

MODEL, RATE = "openai/whisper-tiny", 16_000
OTHERS = ["common_voice/en", "librispeech/LibriSpeech", "libritts/LibriTTS", "vctk/VCTK-Corpus"]


def read(*folders):
    corpus = tk.concat({f"c{i}": tk.read_corpus(DATA / name) for i, name in enumerate(folders)})
    return corpus.with_columns(language="en")


def transcribe(corpus, asr):
    """Return the texts that `tk.transcribe` gives with an empty cache."""
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, TTSKIT_CACHE=cache):
        return tk.transcribe(corpus.with_columns(text=""), asr)["text"]


def load_waves(corpus):
    return [corpus.load_audio(row, RATE)[0] for row in range(len(corpus))]


def compare(corpus, ours, peer, rounds):
    """Return each side's seconds and its word errors in percent. A side maps a corpus to texts."""
    sides, heard = {"ours": ours, "peer": peer}, {}
    for side in sides.values():
        side(corpus[1:2])  # loading is no part of the time
    runs = {name: lambda n=name: heard.update({n: sides[n](corpus)}) for name in sides}
    seconds = race(runs, rounds)
    words = split_words(" ".join(corpus["text"]), "en")
    errors = [distance(words, split_words(" ".join(heard[name]), "en")) for name in sides]
    return list(seconds.values()), [100 * count / len(words) for count in errors]


def beside_pipeline(title, corpus, at_least=None):
    """Compare with release 0.2, which called a greedy pipeline once for each clip."""
    from transformers import pipeline

    model = pipeline("automatic-speech-recognition", MODEL, num_beams=1)

    def one_clip_a_window(corpus):
        clips = ({"raw": wave, "sampling_rate": RATE} for wave in load_waves(corpus))
        return [model(clip, generate_kwargs={"language": "en"})["text"] for clip in clips]

    seconds, errors = compare(corpus, lambda c: transcribe(c, MODEL), one_clip_a_window, rounds=1)
    name = f"Transcribing {title}, against one clip a window"
    yield Result(name, *seconds, at_least=at_least, note=f"{corpus['seconds'].sum():.0f} s")
    yield Result(f"{name}: word errors", *errors, "%", judged="value", at_most=errors[1] + 0.5)


def beside_faster_whisper(corpus):
    """Compare on one int8 model. The peer gets the clips joined, so that it fills its windows."""
    from ctranslate2.converters import TransformersConverter
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    with tempfile.TemporaryDirectory() as folder:
        TransformersConverter(MODEL, copy_files=["tokenizer.json"]).convert(folder, force=True)
        model = WhisperModel(folder, compute_type="int8")

    def batched(corpus):
        joined = np.concatenate([np.pad(wave, (0, RATE // 4)) for wave in load_waves(corpus)])
        segments, _ = BatchedInferencePipeline(model).transcribe(joined, "en", beam_size=1)
        return [segment.text for segment in segments]

    seconds, errors = compare(corpus, lambda c: transcribe(c, model), batched, rounds=3)
    name = "Transcribing LJSpeech with faster-whisper as `asr`, against its batched pipeline"
    yield Result(name, *seconds, judged="cost", at_most=1.2, note="int8, greedy")
    yield Result(f"{name}: word errors", *errors, "%", judged="value")


def run():
    if not (DATA / "ljspeech").is_dir() or not find_spec("transformers"):
        yield Result("Transcribing", None, note="needs transformers and real corpora")
        return
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # faster-whisper loads onnxruntime
    ljspeech = read("ljspeech/LJSpeech-1.1")
    yield from beside_pipeline("LJSpeech", ljspeech, at_least=2.5)
    yield from beside_pipeline("many voices", read(*OTHERS))
    yield from beside_faster_whisper(ljspeech)
