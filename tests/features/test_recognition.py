"""Recognisers by name, pipeline or function, and the cache of what was heard."""

import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import ttskit as tk
from ttskit.features import recognition
from ttskit.features.recognition import hear

WAVE = np.linspace(-1, 1, 16_000, dtype=np.float32)


def clip(wave=WAVE, language="en"):
    return tk.with_audio(tk.Corpus({"text": "", "language": language}), [wave], 16_000)


class Whisper:
    """A mock pipeline that says which language it was told."""

    def __init__(self, multilingual=True):
        known = {f"<|{code}|>": 0 for code in ("en", "zh", "de", "no")}
        config = SimpleNamespace(lang_to_id=known, is_multilingual=multilingual)
        self.model, self.calls = SimpleNamespace(generation_config=config), 0

    def __call__(self, inputs, generate_kwargs=None):
        self.calls += 1
        return {"text": f" é {(generate_kwargs or {}).get('language')}"}


def test_whisper_is_told_a_language_that_it_knows():
    told = {"EN": "en", "en-US": "en", "zh_CN": "zh", "German": "de", "nb-NO": "no"}
    for language, code in (told | {"tw": None, "": None}).items():
        assert hear(Whisper(), WAVE, 16_000, language) == f"é {code}"
    assert hear(Whisper(multilingual=False), WAVE, 16_000, "en") == "é None"


@pytest.fixture
def model(monkeypatch, tmp_path):
    """The mock that every model's name stands for, with an empty cache."""
    model = Whisper()
    monkeypatch.setenv("TTSKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(recognition, "_load", lambda name, state: model)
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
    assert [calls(name="a/c"), calls(wave=WAVE[::-1]), calls(language="de")] == [1, 1, 1]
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
