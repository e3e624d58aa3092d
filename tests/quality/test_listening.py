"""The blind test and its file, without a notebook."""

import json

import numpy as np
import pytest

import ttskit as tk
from tests.quality.signals import tone
from ttskit.quality.listening import Listening, sign_test

RATE = 8000


def voices(count=6):
    """A quiet voice of 1 s a clip, and a loud one of 2 s, the second of them silent."""
    sentences = tk.Corpus({"id": range(count), "text": [f"Sentence ɛ{i}." for i in range(count)]})
    waves = [tone(RATE, 200 + 10 * i) for i in range(count)]
    return {
        "old": tk.with_audio(sentences, [wave / 50 for wave in waves], RATE),
        "néw": tk.with_audio(sentences, [np.pad(wave, (0, RATE)) for wave in waves], RATE),
    }


def answer(test, *choices):
    for choice in choices:
        test.answer(test.trial(test.waiting.pop()), choice)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "new folder" / "answers.json"


def test_the_sign_test_by_hand():
    assert (sign_test(6, 0), sign_test(2, 8)) == (2 / 64, 2 * (1 + 10 + 45) / 1024)
    assert sign_test(0, 0) == sign_test(3, 3) == 1


@pytest.mark.slow
def test_the_sign_test_is_scipys():
    stats = pytest.importorskip("scipy.stats")
    for wins, losses in [*np.ndindex(12, 12)][1:] + [(560, 640)]:
        expected = stats.binomtest(wins, wins + losses).pvalue
        assert sign_test(wins, losses) == pytest.approx(expected)


@pytest.mark.slow
def test_sides_and_order_are_random_and_each_side_plays_its_voice(file):
    pair = voices(20)
    first, second = Listening(pair, file), Listening(pair, file)
    assert first.waiting != second.waiting and sorted(first.waiting) == list(range(20))
    trials = [first.trial(0) for _ in range(200)]
    # A fair coin leaves this range once in a hundred million runs.
    assert 60 <= sum(trial.order[0] == "old" for trial in trials) <= 140
    for trial in trials:
        lengths = {name: len(wave) for name, (wave, _) in zip(trial.order, trial.sounds)}
        assert lengths == {"old": RATE, "néw": 2 * RATE}


def test_both_sides_are_equally_loud_and_neither_clips(file):
    pair = voices(1)
    for wave, _ in Listening(pair, file).trial(0).sounds:
        assert 20 * np.log10(wave[:RATE].std()) == pytest.approx(-23, abs=0.01)

    clicks = np.where(np.arange(RATE) % 80, 0, 0.1) * np.where(np.arange(RATE), 0.05, 1)
    pair["néw"] = tk.with_audio(pair["old"], [clicks], RATE)
    a, b = (wave for wave, _ in Listening(pair, file).trial(0).sounds)
    assert max(abs(a).max(), abs(b).max()) == pytest.approx(1)
    assert a[80:].std() == pytest.approx(b[80:].std(), rel=0.02)  # after the first, large click

    pair["néw"] = tk.with_audio(pair["old"], [np.zeros(5)], RATE)
    assert all(np.isfinite(wave).all() for wave, _ in Listening(pair, file).trial(0).sounds)


@pytest.mark.parametrize("gain", [1, 0.01])
def test_a_click_does_not_make_its_voice_quieter(file, gain):
    wave, rate = tk.demo_corpus().load_audio(1)
    clicked = np.concatenate([gain * wave, np.zeros(rate // 10)])
    clicked[-1000 : -1000 + rate // 200] = 1  # 5 ms
    row = tk.Corpus({"text": "Hi."})
    pair = {name: tk.with_audio(row, [w], rate) for name, w in (("a", wave), ("b", clicked))}
    a, b = (sound[: len(wave)].std() for sound, _ in Listening(pair, file).trial(0).sounds)
    assert abs(20 * np.log10(a / b)) < 0.1


def test_a_test_resumes_and_tells_nothing_before_its_end(file):
    pair = voices()
    first = Listening(pair, file)
    answer(first, "néw", None, "old", "néw")
    assert first.result() is None
    second = Listening({"néw": pair["néw"][::-1], "old": pair["old"]}, file)
    assert second.answers == first.answers and len(second.waiting) == 2
    answer(second, "néw", "néw")
    expected = {"wins": {"old": 1, "néw": 4}, "ties": 1, "p": 2 * (1 + 5) / 32}
    assert second.result() == Listening(pair, file).result() == expected


def test_the_file_is_as_documented_and_a_second_answer_replaces_the_first(file):
    test = Listening(voices(), file)
    trial = test.trial(3)
    test.answer(trial, "old")
    test.answer(trial, "néw")
    saved = {"id": "3", "order": trial.order, "choice": "néw", "digest": trial.digest}
    expected = {"format": "ttskit listening test", "version": 1, "answers": [saved]}
    assert json.loads(file.read_bytes()) == expected


def test_a_file_of_version_1_still_counts(tmp_path):
    # The digest is from `sha256sum`, over the bytes that docs/evaluation.md lists.
    saved = {"id": "a", "order": ["y", "x"], "choice": "y", "digest": "242ed24c476e5602"}
    text = json.dumps({"format": "ttskit listening test", "version": 1, "answers": [saved]})
    (tmp_path / "answers.json").write_text(f"{text}\r\n", encoding="utf-8-sig")
    row = tk.Corpus({"id": ["a"], "text": "Hi."})
    pair = {name: tk.with_audio(row, [np.full(1, x)], RATE) for name, x in (("y", 1.0), ("x", 0.5))}
    assert Listening(pair, tmp_path / "answers.json").result()["wins"] == {"x": 0, "y": 1}


def test_answers_on_other_audio_are_kept_but_do_not_count(file):
    pair = voices(2)
    answer(Listening(pair, file), "old", "old")
    swapped = Listening(dict(zip(pair, reversed(pair.values()))), file)
    assert (swapped.answers, swapped.others) == ({}, 2)
    answer(swapped, "néw", None)
    assert Listening(pair, file).result()["wins"] == {"old": 2, "néw": 0}


def test_two_notebooks_keep_each_others_answers(file):
    pair = voices(2)
    first, second = Listening(pair, file), Listening(pair, file)
    first.answer(first.trial(0), "old")
    second.answer(second.trial(1), None)
    assert Listening(pair, file).answers == {"0": "old", "1": None}


HEAD = '{"format": "ttskit listening test", "version": '


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEAD, "not valid JSON"),
        ("[]", "not a listening test"),
        ('{"version": 1, "decisions": {}}', "not a listening test"),
        (HEAD + '2, "answers": []}', "version 2.*Upgrade"),
        (HEAD + '1, "answers": [3]}', "answer 1"),
        (HEAD + '1, "answers": [{"digest": "", "order": ["a", "b"], "choice": "A"}]}', "answer 1"),
    ],
)
def test_another_file_is_refused_and_left_alone(tmp_path, text, message):
    (tmp_path / "answers.json").write_text(text, encoding="utf-8")
    with pytest.raises(tk.DataError, match=f"answers.json.*{message}"):
        Listening(voices(1), tmp_path / "answers.json")
    assert (tmp_path / "answers.json").read_text(encoding="utf-8") == text


def test_bad_voices_are_refused_before_anyone_listens(file, tmp_path):
    old, new = voices(2).values()
    for pair in [old, new], {"a": old}, {"a": old, "b": new, "c": new}, {1: old, 2: new}:
        with pytest.raises(ValueError, match="two corpora by name"):
            Listening(pair, file)
    with pytest.raises(TypeError, match="'b' must be a Corpus"):
        Listening({"a": old, "b": "folder"}, file)
    for other, message in [
        (new[:1], "paired by id"),
        (new[:0], "empty"),
        (new.with_columns(text="Something else."), "same sentences"),
        (new.with_columns(audio=[new[0]["audio"], tmp_path / "gone.wav"]), "gone.wav"),
    ]:
        with pytest.raises(tk.DataError, match=message):
            Listening({"a": old, "b": other}, file)
    assert not file.parent.exists()
