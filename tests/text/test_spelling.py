import pytest

from ttskit.text.spelling import is_unspaced, letters, mismatch, split_words


def test_letters_keep_digits_and_vowel_signs():
    assert letters("Cafe\u0301, No. 5 — नमस्ते!") == "caféno5नमस्ते"


def test_scripts_without_spaces():
    assert all(map(is_unspaced, "中のカไລမខབ𠮩")) and not any(map(is_unspaced, "a я한न"))


@pytest.mark.parametrize(
    ("text", "heard", "language"),
    [
        ("Işık İzmir'de", "ışık izmirde", "tr"),
        ("Işık", "ışık", ""),
        ("كتاب يك", "کتاب یک", "fa"),
        ("مَرْحَبًا أَنَا", "مرحبا انا", "ar"),
        ("שָׁלוֹם", "שלום", ""),
        ("Ёлка", "елка", "ru"),
        ("我们学习汉语。", "我們學習漢語", "zh"),
        ("我们学习汉语。", "我們學習漢語", ""),
        ("fünfundzwanzig Äpfel", "25 Äpfel", "German"),
        ("zehntausend", "10.000", "de"),
        ("neunzehnhundertvierundachtzig", "1984", "de"),
        ("vingt-cinq", "25", "fr"),
        ("二十五个", "25个", "cmn"),
        ("بیست و پنج", "۲۵", "fa"),
        ("twenty-five", "25", ""),
        ("25 " + "9" * 40, "25 " + "9" * 40, "de"),
        ("25", "25", "yo"),  # which has no rules for numbers
    ],
)
def test_two_ways_to_write_the_same_speech_match(text, heard, language):
    assert split_words(text, language) == split_words(heard, language) != []
    assert mismatch(text, heard, language) == 0


@pytest.mark.parametrize(
    ("text", "heard", "language"),
    [("sık", "sik", "tr"), ("妈", "骂", "zh"), ("25", "sechsundzwanzig", "de"), ("a", "à", "fr")],
)
def test_other_speech_does_not(text, heard, language):
    assert split_words(text, language) != split_words(heard, language)
    assert mismatch(text, heard, language) > 0


def test_latin_letters_without_a_language_are_english():
    assert split_words("Dr. Lee's café") == split_words("Doctor Lee's cafe")
    assert split_words("Dr. Lee's café") == ["doctor", "lees", "cafe"]
    assert split_words("Dr. Lee", "de") == ["dr", "lee"]
