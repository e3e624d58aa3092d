"""Subtitles and labels, as editors, downloaders and people save them."""

from itertools import groupby
from pathlib import Path

import pytest

from ttskit import DataError
from ttskit.segmenting.markup import join_lines
from ttskit.segmenting.subtitles import parse_cues

CUES = [(1.0, 2.5, "1984"), (3.0, 62.0, "Tom & Ann ran, fast.")]
A, B = "00:00:01,000 --> 00:00:02,500", "00:00:03,000 --> 00:01:02,000"
ASS = (
    "[Script Info]\nTitle: 1\n\n[Events]\n"
    "Format: Layer, Start, End, Style, Name, MarginL, MarginR, MarginV, Effect, Text\n"
)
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
    "line breaks": f"{A}\n1984\n\n{B}\nTom<br/>&<BR>Ann<br />ran, fast.",
    "shown twice": f"1\n{A}\n1984\n\n2\n{A}\n1984\n\n3\n{B}\nTom & Ann ran, fast.",
    "ass": (
        f"{ASS}Dialogue: 0,0:00:01.00,0:00:02.50,Default,,0,0,0,,{{\\i1}}19{{\\k20}}84{{note}}\n"
        "Comment: 0,0:00:02.60,0:00:02.90,Default,,0,0,0,,unused\n"
        "Dialogue: 0,0:00:02.60,0:00:02.90,Sign,,0,0,0,,{\\pos(1,2)\\p1}m 0 0 l 9 9{\\p0}\n"
        "Dialogue: 0,0:00:03.00,0:01:02.00,Default,Ann,0,0,0,,Tom\\h& Ann\\Nran, fast."
    ),
    "whisper.cpp": (
        "\n[00:00:01.000 --> 00:00:02.500]   1984\n[00:00:02.500 --> 00:00:03.000] [BLANK_AUDIO]\n"
        "[00:00:03.000 --> 00:01:02.000]  (speaker 0) Tom & Ann ran, fast.\n\n"
    ),
    "whisper": "[00:01.000 --> 00:02.500] 1984\n[00:03.000 --> 01:02.000] Tom & Ann ran, fast.",
    "highlighted words": (
        f"{A}\n<u>1984</u>\n\n00:03.0 --> 00:04.0\n<u>Tom</u> & Ann ran, fast.\n\n"
        "00:04.0 --> 00:05.0\nTom & Ann ran, fast.\n\n"
        "00:05.0 --> 01:02.0\nTom & Ann ran, <u>fast.</u>"
    ),
    "audacity": "1.000000\t2.500000\t1984\n\\\t100.0\t900.0\n3.0\t62.0\tTom & Ann ran, fast.\n",
    "decimal commas": "1,0\t2,5\t1984\n\n3\t62\tTom & Ann ran, fast.\n",
}


def cues_of(text):
    """Return each cue's times, and the text that it would have with no check of the sound."""
    lines = [line for line in parse_cues(text, Path("a.txt")) if line.chance > 0.5]
    runs = groupby(lines, lambda line: (line.start, line.end))
    cues = [(*span, join_lines("".join(line.text for line in run))) for span, run in runs]
    return [cue for cue in cues if cue[2]]


def in_turn(shown):
    return "".join(f"00:{i:02}.0 --> 00:{i + 1:02}.0\n{text}\n\n" for i, text in enumerate(shown))


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_cues(form):
    assert cues_of(FORMS[form]) == CUES


def test_rolling_captions_give_each_word_once_with_its_own_time():
    text = (
        "WEBVTT\n\n00:00.000 --> 00:01.990\n \nso<00:00:01.000><c> we</c>\n\n"
        "00:01.990 --> 00:02.000\nso we\n \n\n"
        "00:02.000 --> 00:03.990\nso we\nwent<00:00:03.000><c> home</c>\n\n"
        "00:03.990 --> 00:04.000\nwent home\n \n\n00:04.000 --> 00:05.000\nwent home\nhome\n"
    )
    words = [(0, "so"), (1, "we"), (2, "went"), (3, "home"), (4, "home")]
    assert [(start, word) for start, _, word in cues_of(text)] == words


SHOWN = {  # successive cues, and what is said in them
    "growing": (["We", "We went", "We went home", "Then", "Then slept"], "We went home Then slept"),
    "growing, in Chinese": (["我们", "我们回家", "然后", "然后睡觉"], "我们回家然后睡觉"),
    "rolling, with a note": (
        ["so<00:00.3><c> [music]</c><00:00.6><c> we</c>", "so [music] we", "so [music] we\nwent"],
        "so we went",
    ),
    "rolling, with a censored word": (
        ["oh<00:00.5><c> [&nbsp;__&nbsp;]</c>", "oh [&nbsp;__&nbsp;]", "oh [&nbsp;__&nbsp;]\nno"],
        "oh [unclear] no",
    ),
    "a long note": (["[a door slams far away]\nWho is it?"], "Who is it?"),
    "stars": (["What the f*** is it?", "* Musik *"], "What the [unclear] is it?"),
    "said twice": (["No.", "No.", "No more."], "No. No. No more."),
    "shown twice": (
        ["We went home.", "We went home.", "Then we slept."],
        "We went home. Then we slept.",
    ),
    "names": (
        ["Marta: One.", "Speaker 1: two", "[SPEAKER_00]: Three.", "JOSÉ: Four."],
        "One. two Three. Four.",
    ),
    "a name on its own line": (["MAN (on the phone):\nHello?"], "Hello?"),
    "a name in Japanese": (["田中：はい。", "田中：いいえ。"], "はい。いいえ。"),
    "noises": (["(Laughter) So (laughs), yes. [door\nslams]", "はい（笑）"], "So, yes. はい"),
    "a break in Japanese": (["今日は\n晴れです。\n明日も"], "今日は晴れです。明日も"),
    "a break in Korean": (["오늘은\n맑음"], "오늘은 맑음"),
}
SPOKEN = [
    "A 50:50 chance",
    "the agency (NASA)",
    "OK: it is",
    "(He had laughed before.)",
    "[as it had been the year before]",
    "if a<b and c>d",
    "3 < 4 > 2",
    "I said (to him) no.",
    "Step 2: Stir well.",
    'Ann: "No."',
    "It is this: Nothing.",
    "-5 degrees - or less",
]


@pytest.mark.parametrize("case", SHOWN)
def test_what_is_shown_but_not_said_is_left_out(case):
    shown, spoken = SHOWN[case]
    assert join_lines("\n".join(text for *_, text in cues_of(in_turn(shown)))) == spoken


@pytest.mark.parametrize("text", SPOKEN)
def test_spoken_words_that_look_like_markup_stay(text):
    assert cues_of(in_turn([text])) == [(0, 1, text)]


@pytest.mark.parametrize(
    ("shown", "turns"),
    [
        (["<v Ann>One.", "<v Ann>Two. <v.loud Bob Lee>- Three."], "|Ann Ann |Bob Lee"),
        (["Ann: One.", "Two.", "Bob: Three.", "Ann: Four."], "|Ann Ann |Bob |Ann"),  # a transcript
        (["One.", "MAN: Two.", "Three.", "ANN: Four."], "? |MAN ? |ANN"),  # a film
        (["- One.\n- Two.", "- Three? - Four.", "five >> six"], "|? |? |? |? ? |?"),
    ],
)
def test_names_and_dashes_mark_the_turns(shown, turns):
    found, mark = [], ""
    for line in parse_cues(in_turn(shown), Path("a.vtt")):
        mark += "|" * line.turn
        if line.chance == 1:
            found.append(mark + (line.speaker or "?"))
            mark = ""
    assert " ".join(found) == turns


def test_a_point_label_lasts_until_the_next():
    assert cues_of("1\t1\ta\n2\t3\tb\n") == [(1, 2, "a"), (2, 3, "b")]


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
        ("a.ass", f"{ASS}Dialogue: 0,0:00:0x.00,0:00:02.50,,,0,0,0,,x", "line 6: not a line of"),
        ("a.txt", "0.5;2.25;x", "line 1: not a label"),
        ("a.txt", "1\t2\tx\nstray", "line 2: not a label"),
    ],
)
def test_a_broken_file_is_refused_at_its_line(name, text, message):
    with pytest.raises(DataError, match=message):
        parse_cues(text, Path(name))
