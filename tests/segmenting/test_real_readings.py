"""Segmenting real speech, with whisper-tiny's real mistakes."""

import numpy as np
import pytest

import ttskit as tk
from tests.segmenting.readings import make_reading, words_of
from tests.support import need_model

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def whisper():
    return need_model("openai/whisper-tiny")


def deepest_cut(corpus, words):
    """Return the most seconds by which a clip's edge lies inside a word."""
    cuts = [*corpus["start"], *corpus["end"]]
    return max(min(cut - start, end - cut) for cut in cuts for start, end, _ in words)


@pytest.mark.parametrize(
    ("snr", "clips", "share"), [(40, slice(10), 0.9), (20, slice(10, 20), 0.8)]
)
def test_joined_ljspeech_gets_exact_texts_and_whole_words(
    data, whisper, tmp_path, snr, clips, share
):
    reading = make_reading(data, tmp_path / "book.wav", snr, clips=clips)
    (tmp_path / "book.txt").write_text(reading.script, encoding="utf-8")
    corpus = tk.segment(reading.path, asr=whisper, language="en")
    assert deepest_cut(corpus, reading.words) <= 0.05
    for row in corpus:
        said = [word for a, b, word in reading.words if row["start"] < (a + b) / 2 < row["end"]]
        assert words_of(row["text"]) == said
        assert row["text"] in " ".join(reading.script.split())
        assert not row["start"] < np.mean(reading.announcement) < row["end"]
    assert len(words_of(" ".join(corpus["text"]))) >= share * len(reading.words)
    assert {lost.kind for lost in corpus.skipped} >= {"not in script", "unread text"}


@pytest.mark.parametrize("snr", [40, 30, 20])
@pytest.mark.parametrize("longest", [15, 6])
def test_pauses_alone_clip_no_word(data, tmp_path, snr, longest):
    reading = make_reading(data, tmp_path / "book.wav", snr, seed=1)
    corpus = tk.segment(reading.path, max_seconds=longest)
    assert deepest_cut(corpus, reading.words) <= 0.05
    assert corpus["seconds"].sum() > (130 if longest == 15 else 90)


def check_share(corpus, script):
    script = " ".join(script.read_text(encoding="utf-8").split())
    assert all(text in script for text in corpus["text"])
    assert len(" ".join(corpus["text"]).split()) >= 0.9 * len(script.split())


@pytest.mark.parametrize("text", ["sonnet.txt", "subtitles/sonnet.srt", "subtitles/sonnet.vtt"])
def test_the_sonnet(data, request, text):
    folder = data / "recordings"
    asr = request.getfixturevalue("whisper") if text.endswith(".txt") else None
    corpus = tk.segment(folder / "sonnet.mp3", text=folder / text, asr=asr, language="en")
    check_share(corpus, folder / "sonnet.txt")
    (clip,) = [row for row in corpus if "thy content" in row["text"]]
    assert clip["start"] < 39 and clip["end"] > 40.2  # the line's cue ends at 40.68, after a pause


def test_the_german_reading(data, whisper):
    recording = data / "recordings/simplicissimus.mp3"
    check_share(tk.segment(recording, asr=whisper, language="de"), recording.with_suffix(".txt"))


def test_subtitles_for_another_recording_are_refused(data):
    folder = data / "recordings"
    with pytest.raises(tk.DataError, match="for another recording"):
        tk.segment(folder / "simplicissimus.mp3", text=folder / "subtitles/sonnet.srt")
