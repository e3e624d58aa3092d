from collections import Counter
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ttskit.errors import DataError
from ttskit.features.durations import read_textgrid
from ttskit.features.durations.textgrid import read_phones

LONG = """File type = "ooTextFile"
Object class = "TextGrid"

xmin = 0
xmax = 1
tiers? <exists>
size = 1
item []:
    item [1]:
        class = "IntervalTier"
        name = "phones"
        xmin = 0
        xmax = 1
        intervals: size = 2
        intervals [1]:
            xmin = 0
            xmax = 2.5e-1
            text = ""
        intervals [2]:
            xmin = 0.25
            xmax = 1
            text = "é ""[1]"" ! 2"
"""


def textgrid(intervals, tier="phones"):
    """Return a TextGrid in the short form."""
    end = intervals[-1][1]
    rows = "".join(f'{a}\n{b}\n"{label}"\n' for a, b, label in intervals)
    return (
        f'File type = "ooTextFile"\nObject class = "TextGrid"\n\n0\n{end}\n<exists>\n1\n'
        f'"IntervalTier"\n"{tier}"\n0\n{end}\n{len(intervals)}\n{rows}'
    )


@pytest.fixture(scope="module")
def save(tmp_path_factory):
    path = tmp_path_factory.mktemp("grids") / "a.TextGrid"

    def write(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.mark.parametrize(
    "content",
    [
        LONG,
        LONG.encode("utf-8-sig"),
        LONG.encode("utf-16"),
        f"\ufeff{LONG}".encode("utf-16-be"),
        LONG.replace("\n", "\r\n"),
        LONG.replace("\n", "\r"),
        LONG.replace(" = ", "=").replace("    ", "\t").rstrip(),
        LONG.replace("[2]", "[ 2 ]").replace("0.25", '0.25 ! 3 "a comment"'),
        textgrid([(0, 0.25, ""), (0.25, 1, 'é ""[1]"" ! 2')]),
    ],
    ids=["clean", "BOM", "UTF-16", "Praat's UTF-16", "CRLF", "CR", "tight", "comment", "short"],
)
def test_every_way_of_saving_reads_the_same(save, content):
    assert read_textgrid(save(content)) == {"phones": [(0, 0.25, ""), (0.25, 1, 'é "[1]" ! 2')]}


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("mary", [16, 6, 4]),
        ("mary_longfile", [16, 6, 4]),
        ("mary_with_negative_zero", [16, 6, 4]),
        ("bobby_phones_elan", [15]),
        ("bobby_words_with_newlines", [6, 3, 4]),
        ("bobby_words_with_newlines_longfile", [6, 3, 4]),
    ],
)
def test_files_from_praat_and_elan(data, name, sizes):
    tiers = read_textgrid(data / f"textgrid/{name}.TextGrid")
    assert [len(tier) for tier in tiers.values()] == sizes


def test_files_from_the_montreal_forced_aligner(data):
    paths = (data / "ljspeech/TextGrid").rglob("*.TextGrid")
    phones = Counter(phone for path in paths for phone in read_phones(path)[0])
    assert (phones.total(), phones["sp"], phones["spn"]) == (1469, 63, 1)


def test_gaps_and_empty_labels_are_silence(save):
    grid = textgrid([(0.1, 0.2, "e\u0301 "), (0.3, 0.4, "b"), (0.4, 1, " ")], "Anna - Phones")
    assert read_phones(save(grid)) == (["sil", "é", "sil", "b", "sil"], [0.1, 0.2, 0.3, 0.4, 1])
    phones, ends = read_phones(save(LONG.replace("xmax = 1", "xmax = 2", 1)))
    assert (phones[-1], ends) == ("sil", [0.25, 1, 2])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", ""),
        (b"ooBinaryFile\x08TextGrid\x00\x00\xff", ""),
        (LONG[:-60], "ends before"),
        (LONG.replace('"TextGrid"', '"Pitch"'), "line 2: expected the class TextGrid"),
        (LONG.replace("0.25", "0,25"), "line 20: expected a time, found '0,25'"),
        (LONG.replace("0.25", "1e999"), "line 20"),
        (LONG.replace("size = 2", "size = 1"), "more tiers or intervals than it declares"),
        (LONG.replace("size = 2", "size = 99999999999"), "ends before"),
        (LONG.replace("phones", "words"), r"named 'phones'.*\['words'\]"),
        (LONG.replace("0.25", "0.1"), "overlaps"),
        (LONG.replace("IntervalTier", "TextTier"), "line 17"),
        (textgrid([(0, 1, "")]), "with labels"),
    ],
    ids=lambda value: value[:20] if len(value) < 60 else "",
)
def test_faults_name_the_file_and_the_cause(save, content, cause):
    with pytest.raises(DataError, match=f"a.TextGrid.*{cause}"):
        read_phones(save(content))


SPLICE = st.tuples(
    st.integers(0, len(LONG)),
    st.integers(0, 9),
    st.text('"[]!-.e019 \n=', max_size=4).map(str.encode) | st.binary(max_size=4),
)


@pytest.mark.slow
@settings(max_examples=300)
@given(st.lists(SPLICE, max_size=3))
def test_damage_gives_phones_or_a_data_error(save, splices):
    content = LONG.encode()
    for start, cut, new in splices:
        content = content[:start] + new + content[start + cut :]
    with suppress(DataError):
        phones, ends = read_phones(save(content))
        assert len(phones) == len(ends) and ends == sorted(ends)


@pytest.mark.parametrize("piece", ['"', "[", "1", "a ", '"a'])
def test_long_runs_are_refused(save, piece):
    with pytest.raises(DataError):
        read_textgrid(save(piece * 200_001))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(DataError, match="absent.TextGrid cannot be read"):
        read_textgrid(tmp_path / "absent.TextGrid")


def test_the_advice_for_a_latin_1_file_works(tmp_path):
    text, path = textgrid([(0, 1, "é")]), tmp_path / "a.TextGrid"
    path.write_bytes(text.encode("latin-1"))
    with pytest.raises(DataError, match=r"line \d+: not UTF-8. Save it as UTF-8.$"):
        read_textgrid(path)
    path.write_bytes(text.encode())
    assert read_textgrid(path)["phones"][0].label == "é"
