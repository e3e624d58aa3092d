"""Cutting by subtitles: checked by the aligner on real speech, and by the times alone on tones."""

from itertools import pairwise

import numpy as np
import pytest

import ttskit as tk
from tests.segmenting import subtitled
from tests.segmenting.readings import make_reading
from tests.segmenting.subtitled import score, shift, slip, write_srt
from tests.segmenting.test_recordings import LINES, kinds, record
from ttskit.segmenting.cues import doubt_loose_ends
from ttskit.segmenting.cutting import Piece
from ttskit.segmenting.scripts import Line, Script
from ttskit.segmenting.texts import read_lines


def cut(recording, cues, **options):
    write_srt(recording.with_suffix(".srt"), cues)
    return tk.segment(recording, **options)


@pytest.fixture
def tones(tmp_path):
    """A synthetic recording that is too short for the aligner, and the times of its six lines."""
    return tmp_path / "a.wav", record(tmp_path / "a.wav", LINES)[1]


def cut_tones(tones, texts):
    return cut(tones[0], [(*span, text) for span, text in zip(tones[1], texts)], speech=False)


@pytest.mark.parametrize("label", ["<v {}>", "{}: ", "[{}]: "])
def test_names_become_speakers_and_no_clip_joins_two(tones, label):
    names = ["Ann", "Ann", "Bob", "Bob", "Ann", "Ann"]  # the change is inside a sentence
    corpus = cut_tones(tones, [label.format(name) + line for name, line in zip(names, LINES)])
    assert list(corpus["text"]) == LINES and list(corpus["speaker"]) == names


def test_a_cue_with_two_dashes_is_divided_at_its_only_pause(tones):
    path, times = tones
    corpus = cut(path, [(times[1][0], times[2][1], f"- {LINES[1]}\n- {LINES[2]}")], speech=False)
    assert list(corpus["text"]) == LINES[1:3]
    assert corpus["start"] == pytest.approx([times[1][0] - 0.2, times[2][0] - 0.2], abs=0.02)
    cues = [(*times[0], "- The harbour lay quiet\n- under a low grey sky."), (*times[1], LINES[1])]
    corpus = cut(path, cues, speech=False)
    assert list(corpus["text"]) == [LINES[1]] and kinds(corpus)[0] == "two speakers"


def test_people_who_talk_at_once_are_left_out(tones):
    path, times = tones
    cues = [(*span, f"<v Ann>{line}") for span, line in zip(times, LINES)]
    corpus = cut(path, [*cues, (times[4][1] - 0.4, times[4][1], "<v Bob>Yes.")], speech=False)
    assert " ".join(corpus["text"]) == " ".join([*LINES[:4], LINES[5]])


@pytest.mark.parametrize("mark", ["[&nbsp;__&nbsp;]", "t***", "(inaudible)"])
def test_a_censored_word_puts_its_clip_in_doubt(tones, mark):
    corpus = cut_tones(tones, [line.replace("By", mark) for line in LINES])
    assert " ".join(corpus["text"]) == " ".join([*LINES[:4], LINES[5]])
    assert kinds(corpus) == ["doubtful text"]


def test_a_clip_of_several_chinese_cues_has_no_spaces(tmp_path):
    lines = ["港口静静地躺在灰色的\n天空下", "从星期二早上起没有人见过渡船。"]
    _, times = record(tmp_path / "a.wav", lines)
    corpus = cut_tones((tmp_path / "a.wav", times), lines)
    assert list(corpus["text"]) == ["港口静静地躺在灰色的天空下从星期二早上起没有人见过渡船。"]


@pytest.mark.slow
def test_a_films_few_cues_work_unless_they_are_out_of_step(data, tmp_path):
    film = data / "recordings/sintel.mp3"
    cues = [line for line in read_lines(film.with_suffix(".en.vtt")) if line.chance == 1]
    cues = [(cue.start, cue.end, cue.text.strip()) for cue in cues if cue.text.strip()]
    said = " ".join(tk.segment(film, language="English", speakers=1)["text"])
    assert sum(text in said for *_, text in cues) >= 8 and "Test" not in said
    write_srt(tmp_path / "late.srt", shift(cues, 3))
    with pytest.raises(tk.DataError, match=r"The times in .*late\.srt do not fit"):
        tk.segment(film, text=tmp_path / "late.srt", speakers=1)


@pytest.fixture(scope="module")
def reading(data, tmp_path_factory):
    return make_reading(data, tmp_path_factory.mktemp("cues") / "a.wav", 30, clips=slice(12))


@pytest.fixture(scope="module")
def cues(reading):
    return subtitled.make_cues(reading, np.random.default_rng(0))


@pytest.mark.slow
@pytest.mark.parametrize(("change", "size"), [(shift, 3), (slip, 1)])
def test_cues_that_are_out_of_step_are_moved(reading, cues, change, size):
    corpus = cut(reading.path, change(cues, size), speakers=1)
    wrong, kept = score(corpus, reading)
    assert wrong == [] and kept > 0.8 and "no subtitle" in kinds(corpus)  # the announcement


@pytest.mark.slow
def test_other_words_at_the_right_times_are_refused(data, reading, cues):
    other = (data / "recordings/rights_en.txt").read_text(encoding="utf-8")
    with pytest.raises(tk.DataError, match="seems to be for another recording"):
        cut(reading.path, subtitled.swap_words(cues, other), speakers=1)


@pytest.mark.slow
def test_the_sound_overrules_the_look_of_a_label_or_a_bracket(reading, cues):
    dressed = {
        "Printing,": "Printing:",  # opens two cues, as a name would
        "produced the": "[produced] the",
        "earliest book": "earliest (hesitates) book",
        "fine typography,": "fine typography, (Laughter)",
    }
    for plain, shown in dressed.items():
        assert any(plain in text for *_, text in cues)
        cues = [(start, end, text.replace(plain, shown)) for start, end, text in cues]
    corpus = cut(reading.path, cues, speakers=1)
    said = " ".join(corpus["text"])
    assert score(corpus, reading)[0] == [] and set(corpus["speaker"]) == {""}
    assert "Printing: in" in said and "[produced] the" in said and "earliest book" in said


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("We left. It rained, and we ran.", [True, True, True]),
        ("we left. It rained, and we", [False, True, False]),
        ("we left it rained and we", [True, True, True]),  # automatic captions
    ],
)
def test_subtitles_that_start_or_stop_in_mid_sentence_lose_that_piece(text, kept):
    script = Script([Line(text + "\n", 0, 9)])
    spans = pairwise([0, 2, 4, len(script.words)])
    pieces = [Piece(k, k + 1, script.text(i, j), range(i, j)) for k, (i, j) in enumerate(spans)]
    doubt_loose_ends(script, pieces)
    assert [not piece.fault for piece in pieces] == kept
