"""What a release offered and stored must keep working. Never regenerate its samples."""

import os
import shutil
from pathlib import Path
from unittest import mock

import pytest

import ttskit as tk

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def work_in(tmp_path, monkeypatch):
    """Call it to work in a copy of some samples, with the file times that the release saw."""

    def enter(folder):
        monkeypatch.chdir(shutil.copytree(folder, tmp_path / "copy"))
        monkeypatch.setenv("TTSKIT_CACHE", os.path.abspath("cache"))
        for path in Path("audio").iterdir():
            os.utime(path, (10**9, 10**9))

    return enter


def relative_corpus(columns):
    """Return a corpus whose paths stay relative, as they were when the samples were written."""
    with mock.patch("os.path.abspath", str):
        return tk.Corpus(columns)
