"""The quick way to run Whisper, in transformers and faster-whisper, against their own ways."""

import logging

import numpy as np
import pytest
import torch

import ttskit as tk
from tests.support import need_model
from ttskit.features import recognition, whisper
from ttskit.features.whisper import RATE, WINDOW
from ttskit.text.spelling import mismatch

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder():
    return need_model("openai/whisper-tiny")


@pytest.fixture(scope="module")
def pipeline(folder):
    from transformers import pipeline

    return pipeline("automatic-speech-recognition", folder, device="cpu", num_beams=1)


@pytest.fixture(scope="module")
def faster(folder, tmp_path_factory):
    faster_whisper = pytest.importorskip("faster_whisper")
    from ctranslate2.converters import TransformersConverter

    converter = TransformersConverter(folder, copy_files=["tokenizer.json"])
    path = converter.convert(str(tmp_path_factory.mktemp("converted") / "tiny"))
    return faster_whisper.WhisperModel(path, device="cpu", compute_type="int8", cpu_threads=1)


@pytest.fixture(params=["folder", "faster"])
def asr(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def clips(data):
    english = tk.read_corpus(data / "ljspeech/LJSpeech-1.1")[[1, 7]]
    german = tk.read_corpus(data / "thorsten/metadata.csv")[1:2]
    return english.with_columns(language="en") + german.with_columns(language="de")


def hear(asr, corpus):
    """Return the transcripts, without the cache."""
    waves, rates = zip(*map(corpus.load_audio, range(len(corpus))))
    return recognition.recognizer(asr).compute(waves, rates, list(corpus["language"]))


def test_a_clip_gets_its_own_words_whatever_it_is_heard_with(asr, clips):
    together = hear(asr, clips)
    assert max(map(mismatch, clips["text"], together)) < 0.1
    assert hear(asr, clips[1:2]) == together[1:2]


def test_without_a_language_each_clip_is_heard_in_its_own(asr, clips):
    heard = hear(asr, clips[1:].with_columns(language=""))
    assert max(map(mismatch, clips["text"][1:], heard)) < 0.1


def test_a_batched_pipeline_of_faster_whisper_is_taken_too(faster, clips):
    from faster_whisper import BatchedInferencePipeline

    (row,) = tk.transcribe(clips[:1].with_columns(text=""), BatchedInferencePipeline(faster))
    assert "comparatively modern" in row["text"] and row["transcribed_by"] == "faster-whisper"


def test_a_users_pipeline_keeps_its_settings(folder, clips):
    from transformers import pipeline

    settings = {"num_beams": 1, "max_new_tokens": 2}
    asr = pipeline("automatic-speech-recognition", folder, device="cpu", generate_kwargs=settings)
    assert [text.lower() for text in hear(asr, clips[:2])] == ["in being", "has never"]


def test_a_whole_window_is_encoded_as_transformers_does(pipeline, clips):
    wave = np.resize(clips.load_audio(0, RATE)[0], WINDOW)
    mel = pipeline.feature_extractor(wave, sampling_rate=RATE, return_tensors="pt").input_features
    with torch.inference_mode():
        expected = pipeline.model.get_encoder()(mel).last_hidden_state[0]
        torch.testing.assert_close(whisper.TorchWhisper(pipeline).encode(wave), expected)


def test_a_text_that_runs_out_of_tokens_is_heard_in_parts(asr, data, monkeypatch):
    clip = tk.read_corpus(data / "ljspeech/LJSpeech-1.1")[4:5].with_columns(language="en")
    monkeypatch.setattr(whisper, "MAX_TOKENS", 22)  # as if English took as many as Georgian
    parts, split = [], recognition._split_in_pause
    monkeypatch.setattr(recognition, "_split_in_pause", lambda *x: parts.append(x) or split(*x))
    assert mismatch(clip[0]["text"], hear(asr, clip)[0]) < 0.1 and parts


def test_a_loop_is_ended_early_and_spares_the_rest_of_its_batch(pipeline, clips):
    model, steps = whisper.TorchWhisper(pipeline), []

    def stutter(module, inputs, logits):
        steps.append(1)
        logits[0, :, pipeline.tokenizer.convert_tokens_to_ids("la")] = 100

    with pipeline.model.proj_out.register_forward_hook(stutter), torch.inference_mode():
        stuck, sound = model._decode_all([clips.load_audio(0, RATE)[0]] * 2, RATE, "en")
    assert stuck[1] == -np.inf and len(steps) < 20
    assert "comparatively modern" in sound[0] and sound[1] > -0.5


def test_only_an_unsure_clip_gets_a_whole_window():
    class Mock(whisper.Whisper):
        model = torch.nn.Identity()

        def encode(self, wave):  # the first sample stands for the confidence
            return torch.tensor([[wave[0], len(wave) / RATE]])

        def decode(self, states, language):
            return [(f"{seconds:.0f} s", score) for score, seconds in states[:, 0].tolist()]

    waves = [np.full(2 * RATE, score) for score in (-0.1, -0.9, -np.inf)]
    assert Mock().hear(waves, "en") == [("3 s", True), ("30 s", True), ("30 s", False)]


@pytest.mark.filterwarnings("error::UserWarning", "error::FutureWarning")
@pytest.mark.parametrize("name", ["openai/whisper-tiny", "facebook/wav2vec2-base-960h"])
def test_a_named_model_is_quiet(name, clips, capfd, caplog):
    folder, logger = need_model(name), logging.getLogger("transformers")
    level = logger.level
    recognition._load.cache_clear()
    capfd.readouterr()
    logger.addHandler(caplog.handler)
    try:
        assert "modern" in hear(folder, clips[:1])[0].lower()
    finally:
        logger.removeHandler(caplog.handler)
    assert capfd.readouterr() == ("", "") and not caplog.records and logger.level == level
