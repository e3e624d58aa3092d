from itertools import pairwise

import pytest

import ttskit as tk
from ttskit.segmenting.sentences import find_pairs

FOX, JUGS = "The quick brown fox jumps over a dog.", "Pack my box with five dozen liquor jugs."


@pytest.mark.parametrize(
    ("book", "expected"),
    [
        (
            "CHAPTER I\r\n\r\n“Is it _really_ you?” asked Mr.\r\nJ. Smith, at last. It was 1984,"
            " and very cold outside. No. Nobody\r\nanswered him that day!\r\n",
            ["“Is it really you?” asked Mr. J. Smith, at last.", "Nobody answered him that day!"],
        ),
        (
            "a list has no full stops at all\nso each line stands by itself\n",
            ["a list has no full stops at all", "so each line stands by itself"],
        ),
        (
            "今天天气很好，我们去\n公园散步。他说：“明天可能会下雨吧！”好。",
            ["今天天气很好，我们去公园散步。", "他说：“明天可能会下雨吧！”"],
        ),
        (
            "هل ذهبت إلى المدرسة هذا الصباح؟ نعم ذهبت مع أخي الصغير إلى هناك.",
            ["هل ذهبت إلى المدرسة هذا الصباح؟", "نعم ذهبت مع أخي الصغير إلى هناك."],
        ),
        (
            "आज सुबह से बहुत तेज़ बारिश हो रही है। हम सब लोग घर के अंदर बैठे हुए हैं।",
            ["आज सुबह से बहुत तेज़ बारिश हो रही है।", "हम सब लोग घर के अंदर बैठे हुए हैं।"],
        ),
        (
            "วันนี้อากาศดีมากเราจะไปเดินเล่นกัน พรุ่งนี้ฝนอาจจะตกหนักตลอดทั้งวัน",
            ["วันนี้อากาศดีมากเราจะไปเดินเล่นกัน", "พรุ่งนี้ฝนอาจจะตกหนักตลอดทั้งวัน"],
        ),
        (
            "დღეს ძალიან კარგი ამინდია. ხვალ ალბათ მთელი დღე იწვიმებს.",
            ["დღეს ძალიან კარგი ამინდია.", "ხვალ ალბათ მთელი დღე იწვიმებს."],
        ),
    ],
    ids=["book", "list", "Chinese", "Arabic", "Hindi", "Thai", "Georgian"],
)
def test_a_file_is_split_into_its_readable_sentences(tmp_path, book, expected):
    (tmp_path / "book.txt").write_bytes(book.encode("utf-8-sig"))
    with pytest.warns(UserWarning, match="only 2 usable"):
        assert sorted(tk.choose_sentences(tmp_path / "book.txt", 9)) == sorted(expected)


def test_repeats_digits_signs_and_long_sentences_are_left_out():
    unusable = [FOX.upper(), FOX * 5, f"{JUGS} ٣", f"{JUGS} and/or", "Too short."]
    assert list(find_pairs([*unusable, FOX], None)[0]) == [FOX]


def test_the_choice_is_that_of_a_plain_greedy_search():
    def pairs(text):
        return set(pairwise(["", *filter(str.isalpha, text.lower()), ""]))

    left = list(find_pairs(tk.demo_corpus()["text"][:30], None)[0])
    chosen = tk.choose_sentences(left, 20)
    for n, sentence in enumerate(chosen):
        earlier = list(map(pairs, chosen[:n]))
        worth = {
            text: sum((1 + sum(p in e for e in earlier)) ** -5 for p in pairs(text)) / len(text)
            for text in left
        }
        assert worth[sentence] == pytest.approx(max(worth.values()))
        left.remove(sentence)


@pytest.mark.slow
def test_sounds_are_phonemes_where_espeak_reads_the_text_and_else_letters():
    pytest.importorskip("phonemizer")
    same = ["The knight rode by the sea at eight.", "The night road buy the see at ate."]
    pairs, unit = find_pairs([*same, "The sign on the door said 出口 in red."], "en")
    assert unit == "phonemes" and list(pairs) == same
    assert pairs[same[0]] == pairs[same[1]] and {("", "ð"), ("s", "iː")} < pairs[same[0]]
    assert find_pairs(same, "tw")[1] == "letters"
    assert find_pairs(["نعم ذهبت مع أخي الصغير إلى هناك."], "ar")[1] == "letters"  # no vowel marks


def test_bad_input_is_named(tmp_path):
    with pytest.raises(tk.DataError, match="no sentence of 20 to 130 letters"):
        tk.choose_sentences(["Gate 9."], 1)
    with pytest.raises(tk.DataError, match="book.txt cannot be read"):
        tk.choose_sentences(tmp_path / "book.txt", 1)
    with pytest.raises(tk.DataError, match="'Elvish' is unknown"):
        tk.choose_sentences([FOX], 1, "Elvish")
    with pytest.raises(ValueError, match="count=0"):
        tk.choose_sentences([FOX], 0)
