"""Recognisers by name, pipeline or function, and the cache of what was heard."""

import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from ttskit.features import recognition
from ttskit.features.recognition import open_recognizer
from ttskit.files import cache_folder

WAVE = np.linspace(-1, 1, 16_000, dtype=np.float32)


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
    pytest.importorskip("transformers")
    told = {"EN": "en", "en-US": "en", "zh_CN": "zh", "German": "de", "nb-NO": "no"}
    for language, code in (told | {"tw": None, "": None}).items():
        assert open_recognizer(Whisper())(WAVE, 16_000, language) == f"é {code}"
    assert open_recognizer(Whisper(multilingual=False))(WAVE, 16_000, "en") == "é None"


def test_a_named_model_hears_a_clip_once(monkeypatch, tmp_path):
    pytest.importorskip("transformers")
    model = Whisper()
    monkeypatch.setenv("TTSKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(recognition, "_load", lambda name, version: model)

    def calls(name="a/b", wave=WAVE, language="en"):
        before = model.calls
        assert open_recognizer(name)(wave, 16_000, language) == f"é {language}"
        return model.calls - before

    assert [calls(), calls()] == [1, 0]
    assert [calls(name="a/c"), calls(wave=WAVE[::-1]), calls(language="de")] == [1, 1, 1]
    shutil.rmtree(cache_folder() / "heard")
    assert [calls(), calls()] == [1, 0]
    (folder := tmp_path / "model").mkdir()
    assert [calls(folder), calls(folder)] == [1, 0]
    (folder / "model.safetensors").write_bytes(b"trained further")
    assert calls(folder) == 1


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ModuleNotFoundError, match="pip install transformers"):
        open_recognizer("a/missing-library")(WAVE, 16_000)


def test_a_missing_model_is_named(tmp_path):
    pytest.importorskip("transformers")
    with pytest.raises(OSError, match=r"cannot be loaded.*hf download"):
        open_recognizer(tmp_path)(WAVE, 16_000)
