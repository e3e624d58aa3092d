import pytest
import soundfile as sf

from tests.quality.signals import RATE, voice


@pytest.fixture
def folder(tmp_path):
    """A healthy corpus in LJSpeech's layout: clips a to e, each of its own length and words."""
    (tmp_path / "wavs").mkdir()
    for i, name in enumerate("abcde"):
        sf.write(tmp_path / "wavs" / f"{name}.wav", voice(1 + i / 10, i), RATE)
    lines = [f"{name}|This is the clip {name}.\n" for name in "abcde"]
    (tmp_path / "metadata.csv").write_text("".join(lines), encoding="utf-8")
    return tmp_path
