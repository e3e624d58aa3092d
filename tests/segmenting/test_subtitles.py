"""Subtitles and labels, as editors, downloaders and people save them."""

from pathlib import Path

import pytest

from ttskit import DataError
from ttskit.segmenting.subtitles import parse_cues

CUES = [(1.0, 2.5, "1984"), (3.0, 62.0, "Tom & Ann ran, fast.")]
A, B = "00:00:01,000 --> 00:00:02,500", "00:00:03,000 --> 00:01:02,000"
FORMS = {
    "plain": f"1\n{A}\n1984\n\n2\n{B}\nTom & Ann\nran, fast.\n",
    "no numbers": f"{A}\n1984\n\n{B}\nTom & Ann ran, fast.",
    "no blank lines": f"1\n{A}\n1984\n2\n{B}\nTom & Ann ran, fast.",
    "doubled line ends": f"1\n\n{A}\n\n1984\n\n\n\n2\n\n{B}\n\nTom & Ann\n\nran, fast.\n\n",
    "spaces": f"\n 1 \n {A} \n1984 \n \n2\n{B}  X1:4 Y1:9\n Tom  & Ann\u00a0ran, fast.\n",
    "out of order": f"2\n{B}\nTom & Ann ran, fast.\n\n1\n{A}\n1984",
    "typed": "1\n0:0:1 -> 0:0:2.5\n1984\n\n2\n00:03-->01:02\nTom & Ann ran, fast.",
    "markup": f'1\n{A}\n{{\\an8}}<b>1984</b>\n\n2\n{B}\n<font color="red">Tom & Ann\\Nran, fast.',
    "captions": (
        f"1\n{A}\n[door slams] 1984 (SIGHS)\n\n2\n00:00:02,600 --> 00:00:02,900\n(music)\n♪\n\n"
        f"3\n{B}\n- MAN 2: Tom & Ann\n>> ran, fast."
    ),
    "webvtt": (
        "WEBVTT - a title\nKind: captions\n\nSTYLE\n::cue { color: red }\n\nintro\n"
        "00:01.000 --> 00:02.500 align:start\n<v.loud Ann Lee>1984</v>\n\nNOTE check\nthis\n\n"
        "second cue\n00:03.000 --> 01:02.000\n<c.x>Tom &amp; Ann</c>&nbsp;ran, fast.\n\nNOTE end"
    ),
    "audacity": "1.000000\t2.500000\t1984\n\\\t100.0\t900.0\n3.0\t62.0\tTom & Ann ran, fast.\n",
    "decimal commas": "1,0\t2,5\t1984\n\n3\t62\tTom & Ann ran, fast.\n",
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_cues(form):
    assert parse_cues(FORMS[form], Path("a.txt")) == CUES


def test_rolling_captions_give_each_word_once_with_its_own_time():
    text = (
        "WEBVTT\n\n00:00.000 --> 00:01.990\n \nso<00:00:01.000><c> we</c>\n\n"
        "00:01.990 --> 00:02.000\nso we\n \n\n"
        "00:02.000 --> 00:03.990\nso we\nwent<00:00:03.000><c> home</c>\n\n"
        "00:03.990 --> 00:04.000\nwent home\n \n\n00:04.000 --> 00:05.000\nwent home\nhome\n"
    )
    words = [(0, "so"), (1, "we"), (2, "went"), (3, "home"), (4, "home")]
    assert [(cue.start, cue.text) for cue in parse_cues(text, Path("a.vtt"))] == words


@pytest.mark.parametrize(
    ("shown", "spoken"),
    [
        (["We", "We went", "We went home", "Then", "Then slept"], "We went home Then slept"),
        (
            ["No.", "No.", "I said (to him) no.", "3 < 4 > 2"],
            "No. No. I said (to him) no. 3 < 4 > 2",
        ),
    ],
)
def test_growing_cues_are_told_from_words_said_twice(shown, spoken):
    text = "".join(f"00:0{i}.0 --> 00:0{i + 1}.0\n{line}\n\n" for i, line in enumerate(shown))
    assert " ".join(cue.text for cue in parse_cues(text, Path("a.vtt"))) == spoken


def test_a_point_label_and_an_overlapping_one_last_until_the_next():
    cues = parse_cues("1\t1\ta\n2\t9\tb\n4\t5\t\n", Path("a.txt"))
    assert cues == [(1, 2, "a"), (2, 4, "b"), (4, 5, "")]


def test_a_script_is_not_taken_for_cues():
    assert (
        parse_cues("1\nAt 10:30 - 11:00 we met --> then left.\n2\t3 apples", Path("a.txt")) is None
    )


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.srt", f"1\n{A}\nx\n\n2\n00:00:0x,000 --> 00:00:04,000\ny", "line 6: .* gives no times"),
        ("a.srt", "1\n00:00:05,000 --> 00:00:04,000\nx", "line 2: the cue ends before it starts"),
        ("a.srt", "Just words.", "no cue with words"),
        ("a.txt", "0.5;2.25;x", "line 1: not a label"),
        ("a.txt", "1\t2\tx\nstray", "line 2: not a label"),
    ],
)
def test_a_broken_file_is_refused_at_its_line(name, text, message):
    with pytest.raises(DataError, match=message):
        parse_cues(text, Path(name))
