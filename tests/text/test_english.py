import gzip
import unicodedata
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ttskit as tk
from ttskit.text.english import (
    SYMBOLS,
    _convert_to_ascii,
    sequence_to_text,
    text_to_sequence,
)

ENGLISH = tk.tokenizer("english")
AGREED = [
    ("Hello, World!", "hello, world!"),
    ("Mr. and Mrs. Smith", "mister and misess smith"),
    ("Dr.Who on Main St.", "doctorwho on main saint"),
    ("Drs. Ltd. Ft. Knox, first.", "doctors limited fort knox, first."),
    ("In 1905, 2007 and 2019", "in nineteen oh five, two thousand seven and twenty nineteen"),
    ("1,500 or 12,345", "fifteen hundred or twelve thousand, three hundred forty-five"),
    ("the 21st, 101st", "the twenty-first, one hundred and first"),
    ("$2.50 or $1", "two dollars, fifty cents or one dollar"),
    ("$0.01 $.00 $1,000", "one cent zero dollars one thousand dollars"),
    ("Café “naïve”—ok", "cafe naive--ok"),
    ("Go {HH AW1 S} now.", "go {HH AW1 S} now."),
    ("0 007 1000 2000 3001", "zero seven one thousand two thousand three thousand one"),
    ("1000100", "one million, one hundred"),
    ("2100 1005 1066", "twenty-one hundred ten oh five ten sixty-six"),
    ("0th 12th 20th 3st 1001st", "zeroth twelfth twentieth third one thousand and first"),
    ("1234th", "one thousand, two hundred and thirty-fourth"),
    ("1" + "0" * 33, "one decillion"),
    (' a " [b]\t\u00a0c ', " a  b c "),
    # The original crashes on these, or loses text.
    ("$,5", "five dollars"),
    ("1" * 37, " ".join(["one"] * 37)),
    ("{AH0} a\nb\n{B}", "{AH0} a b {B}"),
]
MISREAD = [  # the text, the original's reading, and the proper one
    ("£5", "psfive", "five pounds"),
    ("€1.10", "eurone point ten", "one euro, ten cents"),
    ("3.05", "three point five", "three point zero five"),
    ("3.14", "three point fourteen", "three point one four"),
    ("$2.5", "two dollars, five cents", "two dollars, fifty cents"),
    ("$2.5 million", "two dollars, five cents million", "two point five million dollars"),
    ("1990s", "nineteen ninetys", "nineteen nineties"),
    ("1800s 6s", "eighteen hundreds sixs", "eighteen hundreds sixes"),
    ("5stars", "fifthars", "five stars"),
    ("MP3", "mpthree", "mp three"),
    ("5 ft. tall", "five fort tall", "five feet tall"),
    ("1ft. or 21 ft.", "oneft. or twenty-one fort", "one foot or twenty-one feet"),
    ("7:05", "seven:five", "seven oh five"),
    ("10:00 or 14:00", "ten:zero or fourteen:zero", "ten o'clock or fourteen hundred"),
    ("9:00pm, 9:30am", "nine:zeropm, nine:thirtyam", "nine pm, nine thirty am"),
    ("-5 (-$1) 5-6", "-five (-one dollar) five-six", "minus five (minus one dollar) five-six"),
    (".5 or -.25", ".five or -.twenty-five", "point five or minus point two five"),
    ("72°F", "seventy-twodegf", "seventy-two degrees fahrenheit"),
    ("−1 °C, 9°N", "-one degc, ninedegn", "minus one degree celsius, nine degrees n"),
    ("$5M", "five dollarsm", "five million dollars"),
    ("US$2.5bn", "ustwo dollars, five centsbn", "us two point five billion dollars"),
    ("2,019", "twenty nineteen", "two thousand nineteen"),
    ("$2019", "twenty nineteen dollars", "two thousand nineteen dollars"),
    ("2,019 ft.", "twenty nineteen fort", "two thousand nineteen feet"),
    ("1,2,3", "one hundred twenty-three", "one, two, three"),
]


def original(text, cleaners="english_cleaners"):
    return sequence_to_text(text_to_sequence(text, cleaners))


def test_the_table():
    assert len(SYMBOLS) == len(set(SYMBOLS)) == 148
    assert "".join(SYMBOLS[:13]) == "_-!'(),.:;? A"
    assert [SYMBOLS[i] for i in (38, 64, 88, 106, 147)] == ["a", "@AA", "@B", "@HH", "@ZH"]


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        ("Hello, World!", "45 42 49 49 52 6 11 60 52 55 49 41 2"),
        ("3.05%", "57 45 55 42 42 11 53 52 46 51 57 11 43 46 59 42"),
        ("Café “naïve”—ok", "40 38 43 42 11 51 38 46 59 42 1 1 52 48"),
        ("Go {HH AW1 S} now.", "44 52 11 106 82 131 11 51 52 60 7"),
        ("{hh AH0 XX}", "73"),
        ("£5", "53 56 43 46 59 42"),
        ("a_b", "38 39"),
        ("a{}b{c", "38 39 40"),
        ("{} B}a", "88 38"),
        ("♪😀", ""),
    ],
)
def test_original_ids(text, ids):
    assert text_to_sequence(text, ["english_cleaners"]) == list(map(int, ids.split()))


@pytest.mark.parametrize(("text", "reading"), AGREED)
def test_both_pipelines_agree(text, reading):
    assert original(text) == reading
    assert ENGLISH.encode(text) == text_to_sequence(text, ["english_cleaners"])


@pytest.mark.parametrize(("text", "kept", "mended"), MISREAD)
def test_misreadings_are_kept_in_one_and_mended_in_the_other(text, kept, mended):
    assert original(text) == kept
    assert ENGLISH.decode(ENGLISH.encode(text)) == mended


@pytest.mark.parametrize(
    ("cleaners", "reading"),
    [
        ([], "Dr.  "),
        (["basic_cleaners"], "dr.  "),
        (["transliteration_cleaners"], "dr. e ps"),
        (["expand_numbers", "lowercase"], "dr.  two pounds"),
        (["expand_abbreviations", "collapse_whitespace"], "doctor  "),
        ("convert_to_ascii", "Dr. E PS"),
    ],
)
def test_other_cleaners(cleaners, reading):
    assert original("Dr. É £2", cleaners) == reading


def test_an_unknown_cleaner_lists_the_names():
    with pytest.raises(ValueError, match="'english' is unknown. Use 'english_cleaners'"):
        text_to_sequence("", ["english"])


def test_unknown_ids_are_skipped():
    assert sequence_to_text([38, 148, -1, 39]) == "ab"


def test_the_ascii_mapping():
    special = "æae œoe ßss øo ðd đd þth ħh ıi ĸk łl ŉ'n ŋng ŧt ×x ÷/ –- —-- …... £PS €EUR ¢C/ °deg"
    expected = {entry[0]: entry[1:] for entry in special.split()}
    expected |= {char.upper(): expected[char].upper() for char in "æœøðđħłŋŧ"}
    expected |= {"Þ": "Th", "½": " 1/2", "\u00a0": " ", "“": '"', "”": '"', "‘": "'", "’": "'"}
    for char in map(chr, range(0xC0, 0x180)):
        expected.setdefault(
            char, unicodedata.normalize("NFKD", char).encode("ascii", "ignore").decode()
        )
    assert {char: _convert_to_ascii(char) for char in expected} == expected


@pytest.mark.parametrize("symbol", "%&_*/§½♪😀北{\u0329")
def test_the_tokenizer_reports_what_the_original_drops_or_garbles(symbol):
    with pytest.raises(tk.DataError, match=rf"U\+{ord(symbol):04X}"):
        ENGLISH.encode(f"an{symbol} b")


@pytest.mark.parametrize("text", ["16:9", "1:23:45", "119:105"])
def test_other_numbers_with_a_colon_are_named(text):
    with pytest.raises(tk.DataError, match=f"'{text}' could be a ratio"):
        ENGLISH.encode(f"It was {text}.")


@pytest.mark.parametrize(
    ("text", "script"), [("我们去公园散步。", "Chinese"), ("Да", "Cyrillic"), ("a 가", "Hangul")]
)
def test_another_script_is_named_with_a_tokenizer_that_fits(text, script):
    with pytest.raises(tk.DataError, match=f"not read {script} script. Use text='characters'"):
        ENGLISH.encode(text)


def test_the_tokenizer_reports_unknown_phones():
    with pytest.raises(tk.DataError, match="'@hh', '@XX'"):
        ENGLISH.encode("{hh AH0 XX}")


@pytest.mark.parametrize("text", ["“Yes”", "«Yes»", "„Yes“", "[Yes]"])
def test_quotes_vanish(text):
    assert ENGLISH.encode(text) == ENGLISH.encode('"Yes"') == [62, 42, 56]


@pytest.mark.slow
def test_all_of_ljspeech_gets_the_original_ids(data):
    with gzip.open(data / "ljspeech_full/metadata.csv.gz", "rt", encoding="utf-8") as lines:
        for line in lines:
            text = line.rstrip("\n").split("|")[2]
            assert ENGLISH.encode(text) == text_to_sequence(text, "english_cleaners"), text


PIECES = st.sampled_from(
    [*"0159$£€.,{} \n_s", ":", "°", "-", "st", " ft.", "dr.", " million", "AH0", "٣", "²"]
)


@settings(max_examples=500)
@given(st.lists(PIECES | st.characters(), max_size=20).map("".join))
@pytest.mark.slow
def test_any_text_gives_ids_or_a_data_error(text):
    assert all(0 < i < 148 for i in text_to_sequence(text, "english_cleaners"))
    assert all(0 < i < 148 for i in text_to_sequence(text, "expand_numbers"))
    with suppress(tk.DataError):
        ids = ENGLISH.encode(text)
        assert ids and min(ids) > 0


@pytest.mark.parametrize("piece", ["9", "1.", "$", "$.", "{", "{a}", ",", " ", "1,"])
@pytest.mark.slow
def test_long_runs_are_read_to_their_end(piece):
    assert original(piece * 30_000 + " 1 end").endswith("one end")
    assert ENGLISH.split(piece * 30_000 + " 1 end")[-7:] == list("one end")
