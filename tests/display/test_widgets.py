import io
from pathlib import Path

import ipywidgets
import numpy as np
import pytest
import soundfile

import ttskit as tk
from tests.display.conftest import HOSTILE
from ttskit.display import plots


def parts(widget):
    yield widget
    for child in getattr(widget, "children", ()):
        yield from parts(child)


class User:
    """Works an explorer through its controls alone."""

    def __init__(self, data, folder):
        self.explorer = tk.explore(data, review=folder / "review.json")
        self.parts = list(parts(self.explorer.widget))

    def __getattr__(self, kind):
        return next(part for part in self.parts if type(part).__name__ == kind)

    def click(self, label):
        next(part for part in self.parts if getattr(part, "description", "") == label).click()

    def choose(self, option):
        menus = [part for part in self.parts if isinstance(part, ipywidgets.Dropdown)]
        next(menu for menu in menus if option in menu.options).value = option

    def listed(self):
        return [label.split(":")[0] for label in self.Select.options]

    def read(self):
        return " ".join(part.value for part in self.parts if isinstance(part, ipywidgets.HTML))

    def heard(self):
        return soundfile.info(io.BytesIO(self.Audio.value)).duration


@pytest.fixture
def undrawn(monkeypatch):
    """Saves the time that drawing takes."""
    monkeypatch.setattr("ttskit.display.widgets.Explorer._draw", lambda *_: b"")


def test_search_filter_and_sort_combine(corpus, tmp_path, undrawn):
    user = User(corpus, tmp_path)
    for order, ids in {"shortest": "badc", "longest": "cdab", "fastest speech": "cadb"}.items():
        user.choose(order)
        assert user.listed() == list(ids)
    user.Text.value = "FINE"
    assert user.listed() == ["a", "d"]
    user.choose("ann")
    assert user.listed() == ["a"]
    user.Text.value = "(.*"
    assert user.listed() == [] and "No clip matches" in user.read()
    user.Text.value = ""
    assert user.listed() == ["c", "a"] and user.heard() == 2


def test_decisions_move_on_and_outlive_the_explorer(corpus, tmp_path, undrawn):
    user = User(corpus, tmp_path)
    assert len(user.explorer.reviewed()) == 4
    user.click("Reject")
    assert user.heard() == 0.5
    user.Textarea.value = "Too\nmany. "
    user.click("Keep")  # saves the edit too
    user.Select.index = 3
    user.click("Reject")
    user.click("Undo")

    user = User(corpus, tmp_path)
    assert user.listed() == ["✗ a", "✓✎ b", "c", "d"]
    assert user.explorer.reviewed()["text"].tolist() == ["Too many.", HOSTILE, "Four fine days."]
    user.choose("undecided")
    assert user.listed() == ["c", "d"]
    user.choose("corrected")
    user.Text.value = "too MANY"
    assert user.listed() == ["✓✎ b"] and "Original text: Two." in user.read()


def test_a_decision_that_is_not_saved_says_so(corpus, tmp_path, undrawn):
    user = User(corpus, tmp_path)
    (tmp_path / "review.json").write_text("{", encoding="utf-8")
    user.click("Reject")
    assert "not valid JSON" in user.read() and user.listed()[0] == "a" and user.heard() == 1


def test_a_report_shows_its_findings_and_its_broken_clips(corpus, tmp_path):
    Path(corpus[0]["audio"]).unlink()
    soundfile.write(corpus[1]["audio"], [0.5], 22050)
    assert "a.wav" in User(corpus, tmp_path).read()
    user = User(tk.audit(corpus), tmp_path)
    assert "error, missing audio" in user.read() and not user.Audio.value
    user.choose("shortest")
    assert user.listed()[0] == "⚠ d"  # what could not be measured comes last
    user.Select.index = user.listed().index("⚠ b")
    assert bytes(user.Image.value).startswith(b"\x89PNG")
    user.choose("missing audio")
    assert user.listed() == ["⚠ a"]
    assert user.explorer.reviewed()["id"].tolist() == ["c", "d"]


def test_only_the_clip_on_show_is_loaded_or_sent(corpus, tmp_path, undrawn, monkeypatch):
    n, loaded, load = 100_000, [], tk.Corpus.load_audio
    monkeypatch.setattr(tk.Corpus, "load_audio", lambda c, i: loaded.append(i) or load(c, i))
    rows = {"id": np.arange(n), "audio": [corpus[0]["audio"]] * n, "text": ["Hello."] * n}
    user = User(tk.Corpus(rows), tmp_path)
    user.click("Next page")
    assert user.listed() == [str(i) for i in range(100, 200)]
    user.Select.index = 99
    user.click("Keep")
    assert "Clip 201 of 100,000" in user.read() and user.Select.index == 0
    user.Text.value = "99999"
    assert loaded == [0, 100, 199, 200, 99_999]


def test_a_store_shows_its_own_mel_and_alignment(corpus, tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr(plots, "alignment", lambda s, d, **_: drawn.append((s, list(d))))
    corpus = corpus[:2].with_columns(text=["w $x^$", "t"], durations=[[40, 46], [43]], take=[7, 8])
    user = User(tk.prepare(corpus, text="symbols", durations="durations"), tmp_path)
    assert drawn == [(["w", "$x^$"], [40, 46])] and user.heard() == 1
    user.click("Reject")
    reviewed = user.explorer.reviewed()
    assert [(row["id"], row["speaker"], row["take"]) for row in reviewed] == [("b", "bo", 8)]
    assert len(reviewed.load_audio(0)[0]) == 11025


def test_a_store_without_audio_still_shows_its_mels(tmp_path):
    store = tk.write_store(tmp_path / "store", [{"mel": np.zeros((9, 4), np.float32)}])
    assert "image/png" in User(store, tmp_path).explorer._repr_mimebundle_()


def test_corpus_text_stays_text(corpus, tmp_path, recwarn):
    hostile = {"id": [HOSTILE], "speaker": HOSTILE, "phonemes": "$x^$ 語", "durations": [[86, 86]]}
    user = User(corpus[2:3].with_columns(**hostile), tmp_path)
    assert user.Textarea.value == HOSTILE
    assert "&lt;script&gt;" in user.read() and "<script" not in user.read()
    assert not [warning for warning in recwarn if "Glyph" in str(warning.message)]


def test_other_data_is_refused(corpus, tmp_path):
    assert "No clip matches" in User(corpus[:0], tmp_path).read()
    with pytest.raises(TypeError, match="a corpus, a store or an audit's report, not str"):
        tk.explore("LJSpeech-1.1")
