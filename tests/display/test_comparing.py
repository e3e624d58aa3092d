"""`tk.compare`, driven through its widgets."""

import io
import json

import anywidget
import ipywidgets
import pytest
import soundfile

import ttskit as tk
from tests.display.conftest import tone


@pytest.fixture
def voices(corpus):
    """In every sentence, the longer clip is that of `slowcoach`."""
    return {"hare": corpus, "slowcoach": tk.with_audio(corpus, [tone(3)] * 4, 22_050)}


def parts(widget, kind=ipywidgets.Widget):
    inner = [part for child in getattr(widget, "children", ()) for part in parts(child, kind)]
    return [widget] * isinstance(widget, kind) + inner


def shown(test):
    return " ".join(part.value for part in parts(test.widget, ipywidgets.HTML))


def listen(test):
    [players] = parts(test.widget, anywidget.AnyWidget)
    players.heard = True
    return players.a, players.b


def prefer_the_longer(test):
    a, b = (soundfile.info(io.BytesIO(wav)).frames for wav in listen(test))
    first, _, second, onward = parts(test.widget, ipywidgets.Button)
    (first if a > b else second).click()
    onward.click()


def test_nothing_names_a_voice_until_the_last_answer(voices, tmp_path):
    for number in range(1, 5):
        test = tk.compare(voices, file=tmp_path / "answers.json")  # resumed each time
        assert f"Sentence {number} of 4" in shown(test) and "<script>" not in shown(test)
        sent = repr([part.get_state() for part in parts(test.widget)]) + str(test)
        assert "hare" not in sent and "slowcoach" not in sent and test.result is None
        prefer_the_longer(test)
    assert test.result == {"wins": {"hare": 0, "slowcoach": 4}, "ties": 0, "p": 2 / 16}
    assert "hare 0, slowcoach 4, neither 0. Sign test: p = 0.12, which could well" in shown(test)


def test_an_early_double_or_late_click_answers_no_unheard_sentence(voices, tmp_path):
    test = tk.compare(voices, file=tmp_path / "answers.json")
    first, tie, _, onward = parts(test.widget, ipywidgets.Button)
    first.click()
    onward.click()
    assert "Sentence 1 of 4" in shown(test) and not (tmp_path / "answers.json").exists()
    listen(test)
    for button in first, first, tie, onward, onward, first:
        button.click()
    assert "Sentence 2 of 4" in shown(test)
    [answer] = json.loads((tmp_path / "answers.json").read_bytes())["answers"]
    assert answer["choice"] is None


def test_an_answer_that_cannot_be_saved_says_so_and_can_be_given_again(voices, tmp_path):
    test = tk.compare(voices, file=tmp_path / "out/answers.json")
    (tmp_path / "out").touch()
    prefer_the_longer(test)
    assert "That failed" in shown(test) and "Sentence 1 of 4" in shown(test)
    (tmp_path / "out").unlink()
    prefer_the_longer(test)
    assert "That failed" not in shown(test) and "Sentence 2 of 4" in shown(test)


def test_answers_on_other_audio_are_mentioned_and_a_still_is_left(voices, tmp_path, monkeypatch):
    prefer_the_longer(tk.compare(voices, file=tmp_path / "answers.json"))
    test = tk.compare(voices | {"slowcoach": voices["hare"]}, file=tmp_path / "answers.json")
    assert "do not count: 1" in shown(test)
    outputs = []
    monkeypatch.setattr("ttskit.display.outputs.display", lambda data, raw: outputs.append(data))
    test._ipython_display_()
    assert "image/png" in outputs[0] and "Run All Cells" in outputs[1]["text/html"]
