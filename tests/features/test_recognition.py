"""Recognisers by name, pipeline or function, and the cache of what was heard."""

import shutil
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import ttskit as tk
from tests.support import need_model
from ttskit.features import recognition

WAVE = tk.demo_corpus().load_audio(1, 16_000)[0]  # "Please shut the garden gate."


def clip(wave=WAVE, language="en"):
    return tk.with_audio(tk.Corpus({"text": "", "language": language}), [wave], 16_000)


def hear(asr, language):
    return recognition.recognizer(asr).compute([WAVE], [16_000], [language])[0]


class Whisper:
    """A mock pipeline that says which language it was told."""

    def __init__(self, multilingual=True, name="openai/whisper-mock"):
        known = {f"<|{code}|>": 0 for code in ("en", "zh", "de", "no", "ja", "hi", "es")}
        config = SimpleNamespace(lang_to_id=known, is_multilingual=multilingual)
        self.model, self.calls = SimpleNamespace(generation_config=config, name_or_path=name), 0

    def __call__(self, inputs, generate_kwargs=None):
        self.calls += 1
        return {"text": f" é {(generate_kwargs or {}).get('language')}"}


def test_whisper_is_told_a_language_that_it_knows():
    told = {"EN": "en", "en-US": "en", "zh_CN": "zh", "German": "de", "nb-NO": "no"}
    told |= {"deu": "de", "jp": "ja", "hin": "hi", "es-PE": "es", "": None}
    for language, code in told.items():
        assert hear(Whisper(), language) == f"é {code}"
    assert hear(Whisper(multilingual=False), "en") == "é None"


@pytest.mark.slow
def test_each_of_whispers_languages_is_told_as_itself():
    languages = pytest.importorskip("transformers.models.whisper.tokenization_whisper").LANGUAGES
    model = Whisper()
    model.model.generation_config.lang_to_id = [f"<|{code}|>" for code in languages]
    for tag, code in ({code: code for code in languages} | {"zh-yue": "yue", "fil": "tl"}).items():
        assert hear(model, tag) == f"é {code}"


@pytest.mark.parametrize(
    ("multilingual", "language"), [(True, "tw"), (True, "zh-yue"), (False, "de")]
)
def test_a_language_that_whisper_lacks_needs_a_fine_tuned_model(multilingual, language):
    with pytest.raises(
        tk.DataError, match=f"'whisper-mock' does not list the language '{language}'"
    ):
        tk.transcribe(clip(language=language), Whisper(multilingual))
    with pytest.warns(UserWarning, match="Unless it was fine-tuned"):
        corpus = tk.transcribe(clip(language=language), Whisper(multilingual, "ann/tuned"))
    assert corpus[0]["text"] == "é None"


def test_an_unknown_language_is_refused():
    with pytest.raises(tk.DataError, match="'Germish' is unknown"):
        tk.transcribe(clip(language="Germish"), Whisper())


def test_each_text_remembers_the_recogniser_that_wrote_it(model):
    rows = tk.demo_corpus()[:3].with_columns(text=["Typed.", "", ""])
    first = tk.transcribe(rows[:2], "openai/whisper-tiny")
    second = tk.transcribe(first + rows[2:], model)
    assert [name or "" for name in second["transcribed_by"]] == ["", "whisper-tiny", "whisper-mock"]


@pytest.mark.slow
def test_a_model_saved_in_half_precision_runs_in_float32_on_a_cpu(monkeypatch, tmp_path):
    source = need_model("openai/whisper-tiny")
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    WhisperForConditionalGeneration.from_pretrained(source).half().save_pretrained(tmp_path)
    WhisperProcessor.from_pretrained(source).save_pretrained(tmp_path)
    loaded, load = [], recognition._load
    monkeypatch.setattr(recognition, "_load", lambda *key: loaded.append(load(*key)) or loaded[0])
    monkeypatch.setattr(recognition, "resolve_device", lambda _: torch.device("cpu"))
    assert "garden gate" in hear(tmp_path, "English")
    assert loaded[0].model.dtype == torch.float32


@pytest.fixture
def model(monkeypatch, tmp_path):
    """The mock that every model's name stands for, with an empty cache."""
    model = Whisper()
    monkeypatch.setenv("TTSKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(recognition, "_load", lambda name, state: model)
    monkeypatch.setattr(recognition, "_quiet", nullcontext)
    return model


def test_a_transcript_follows_its_sound_to_a_copy_and_into_evaluate(model, tmp_path):
    first = tk.transcribe(clip(), "a/b")
    copy = first.with_columns(audio=shutil.copy(first[0]["audio"], tmp_path / "copy.wav"))
    assert tk.evaluate(copy, asr="a/b").measures["heard"] == ["é en"] and model.calls == 1


def test_typed_texts_are_kept_and_need_no_audio(model):
    typed = tk.Corpus({"audio": "absent.wav", "text": "Typed."})
    assert list(tk.transcribe(typed, "a/b")["text"]) == ["Typed."] and model.calls == 0


def test_a_named_model_hears_a_clip_once(model, tmp_path):
    def calls(name="a/b", wave=WAVE, language="en"):
        before = model.calls
        assert tk.transcribe(clip(wave, language), name)[0]["text"] == f"é {language}"
        return model.calls - before

    assert [calls(), calls()] == [1, 0]
    assert [calls(name="a/c"), calls(wave=WAVE / 2), calls(language="de")] == [1, 1, 1]
    assert [calls(model), calls(model)] == [1, 1]  # a pipeline has no name to be cached under
    shutil.rmtree(tmp_path / "cache")
    assert [calls(), calls()] == [1, 0]
    (folder := tmp_path / "model").mkdir()
    assert [calls(folder), calls(folder)] == [1, 0]
    (folder / "model.safetensors").write_bytes(b"trained further")
    assert calls(folder) == 1


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ModuleNotFoundError, match="pip install transformers"):
        tk.transcribe(clip(), "a/missing-library")


@pytest.mark.slow
def test_a_missing_model_is_named(tmp_path):
    pytest.importorskip("transformers")
    with pytest.raises(OSError, match=r"cannot be loaded.*hf download"):
        tk.transcribe(clip(), tmp_path)


@pytest.mark.parametrize("result", [None, {"text": None}, {"words": "Hi."}, ["Hi."]], ids=repr)
def test_a_recogniser_that_returns_no_text_is_named(result):
    def forgetful(inputs):
        return result

    with pytest.raises(TypeError, match="'forgetful' returned .* must return a string"):
        tk.transcribe(clip(), forgetful)


@pytest.mark.slow
def test_music_and_noise_get_no_text(data):
    paths = [*sorted((data / "sounds").iterdir()), data / "containers/p001.mp3"]
    corpus = tk.Corpus({"audio": paths, "start": 0, "end": [4, 20, 9]})
    with pytest.warns(UserWarning, match="No speech in 2 of 3 clips.*speech=False"):
        found = tk.transcribe(corpus, lambda inputs: "Thank you.")
    assert list(found["text"]) == ["", "", "Thank you."]
    assert [name or "" for name in found["transcribed_by"]] == ["", "", "<lambda>"]
    assert all(tk.transcribe(corpus, lambda inputs: "La.", speech=False)["text"])


def test_a_long_clip_is_split_in_its_pauses():
    lengths = [14, 12, 17, 19]
    tones = [np.pad(np.sin(np.arange(16_000 * n) / 9), (0, 8000)) for n in lengths]

    def count_seconds(inputs):
        assert len(inputs["raw"]) <= 30 * 16_000
        return f"{np.square(inputs['raw']).sum() / 8000:.1f}"

    found = tk.transcribe(clip(np.concatenate(tones)), count_seconds, speech=False)
    assert found[0]["text"] == "26.0 17.0 19.0"


@pytest.mark.parametrize(
    ("language", "text", "heard"),
    [
        ("zh", "我们学习汉语", "我們學習漢語"),
        ("ar", "ذَهَبَ الوَلَدُ إِلَى المَدْرَسَةِ", "ذهب الولد إلى المدرسة"),
        ("he", "שָׁלוֹם עוֹלָם", "שלום עולם"),
        ("de", "Fünfundzwanzig Äpfel", "25 Äpfel"),
    ],
    ids=["zh", "ar", "he", "de"],
)
def test_another_spelling_of_the_same_words_is_a_match(language, text, heard):
    corpus = clip(language=language).with_columns(text=text)
    assert tk.evaluate(corpus, asr=lambda inputs: heard).scores["cer"].value == 0
    for said, wrong in (heard, False), (heard[::-1], True):
        report = tk.audit(corpus, asr=lambda inputs, said=said: said)
        assert ("wrong transcript" in {finding.kind for finding in report.findings}) == wrong
