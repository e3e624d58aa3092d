"""Finding a recording's text, and the markup of scripts."""

import pytest

from ttskit import DataError
from ttskit.segmenting.markup import join_lines, parse_script
from ttskit.segmenting.scripts import Line
from ttskit.segmenting.texts import find_text, index_texts, read_lines


def choose(folder, names, language=""):
    for name in names.split():
        (folder / name).touch()
    found = find_text(folder / "Talk.wav", index_texts(folder), language)
    return found and found.name


@pytest.mark.parametrize(
    ("names", "language", "chosen"),
    [
        ("talk.txt TALK.SRT talk2.srt", "", "TALK.SRT"),
        ("talk.txt talk.ass", "", "talk.ass"),
        ("talk.wav.srt talk.mp3.srt", "de", "talk.wav.srt"),
        ("talk.flac.txt", "", "talk.flac.txt"),  # made from the recording before it was converted
        ("talk.de.srt talk.en.srt", "German", "talk.de.srt"),
        ("talk.ger.srt talk.English.srt", "en-US", "talk.English.srt"),
        ("talk.pt.vtt talk.pt-BR.vtt", "pt-BR", "talk.pt-BR.vtt"),
        ("talk.en-orig.vtt talk.en.vtt", "", "talk.en.vtt"),
        ("talk.en.sdh.srt", "", "talk.en.sdh.srt"),
        ("talk.en.srt talk.txt", "de", "talk.txt"),
        ("talk.2.srt talk.log.txt talk.json", "", None),
    ],
)
def test_a_text_is_found_by_its_name(tmp_path, names, language, chosen):
    assert choose(tmp_path, names, language) == chosen


def test_subtitles_in_several_languages_need_a_choice(tmp_path):
    with pytest.raises(DataError, match=r"several languages: .*talk\.de\.srt, .*Give language="):
        choose(tmp_path, "talk.de.srt talk.en-GB.srt")


@pytest.mark.parametrize(
    ("script", "spoken"),
    [
        ("f000001|One.\nf000002|Two, three.", "One. Two, three."),
        ("LJ001-0001|In 1455.|In fourteen fifty-five.", "In fourteen fifty-five."),
        ("wavs/1.wav|Good morning.|ann", "Good morning."),
        ("वह घर गया| फिर सो गया|", "वह घर गया| फिर सो गया|"),  # a pipe, typed for a full stop
        ("# One\n\n* * *\n\n_Two_, **three**.[1] Four.²", "One Two, three. Four."),
        ("[00:01:02] Ann: One.\n**Bob:** Two. [laughs]\nAnn: Three.", "One. Two. Three."),
        ("```txt\nMarta\u00a0:\u00a0Oui.\n```", "Oui."),
        ("— Да, — сказал он (тихо).", "— Да, — сказал он (тихо)."),
        ("Das ist:\nChapter 1: The Boy", "Das ist: Chapter 1: The Boy"),
        ("港口静静地躺在\n灰色天空下。\n\n他说：“好。”", "港口静静地躺在灰色天空下。他说：“好。”"),
        ("他说：“好。”\n他说：“不。”", "他说：“好。”他说：“不。”"),
    ],
)
def test_a_script_loses_only_its_markup(script, spoken):
    lines = parse_script(script)
    assert join_lines("".join(line.text for line in lines if line.chance > 0.5)) == spoken


def test_the_sound_decides_on_headings_and_verse_numbers():
    lines = parse_script("The Old Mill\n\n12 It was 9.\nIV.\nf01\tI ran\n\nOh, no!\n\nThe end\n")
    optional = [line.text.strip() for line in lines if line.chance < 1]
    assert optional == ["The Old Mill", "12", "IV.", "f01", "The end"]


def test_whispers_colours_are_no_text(tmp_path):
    (tmp_path / "a.txt").write_text("[00:01.000 --> 00:02.500]  \x1b[38;5;71m One.\x1b[0m")
    assert read_lines(tmp_path / "a.txt") == [Line("One.\n", 1, 2.5)]
