import hashlib
import json
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ttskit as tk
from ttskit.text.espeak import _list_voices, find_voice
from ttskit.text.order import list_table


def learn(name, *texts, **options):
    fresh = tk.tokenizer(name, **options)
    return fresh.extend(symbol for text in texts for symbol in fresh.split(text))


def through_json(tokenizer, **options):
    return tk.tokenizer(json.loads(json.dumps({"text": tokenizer.to_recipe()})), **options)


def test_a_learnt_table_is_sorted_once_and_then_only_grows():
    first = learn("symbols", "d b")
    assert first.symbols == ["<pad>", "b", "d"]
    later = tk.tokenizer("symbols").inherit(first.to_recipe()).extend("dca")
    assert later.symbols == ["<pad>", "b", "d", "a", "c"]
    assert first.encode("b d") == later.encode("b d") == [1, 2]


def test_the_order_of_characters_never_changes():
    """Trained models depend on it. A new group may only be added at the end."""
    assert tk.tokenizer("characters").encode("a Z~") == [66, 1, 59, 95]  # the code point less 31
    digest = hashlib.sha256("".join(list_table(13)).encode()).hexdigest()
    assert digest[:16] == "24ca2036bf4f059c"


SCRIPTS = {  # two texts in each, with no letter in common
    "Latin": ("The end.", "Größ: ¿qué? “ł” – ễ ı ș ɔ ṣ ŵ 7 €…"),
    "Cyrillic": ("да", "Їжїк ёң"),
    "Greek": ("ναι", "ὁδός"),
    "Arabic": ("نعم", "پژوهش؟"),
    "Devanagari": ("हाँ", "क्षत्रिय।"),
    "Thai": ("ใช่", "สวัสดี"),
    "Korean": ("네", "똠방각하"),
    "Chinese": ("是", "龘靐，のカ。"),
}


@pytest.mark.parametrize(("seen", "unseen"), SCRIPTS.values(), ids=SCRIPTS)
def test_a_table_covers_the_whole_script(seen, unseen):
    trained = through_json(learn("characters", seen))
    assert trained.decode(trained.encode(unseen)) == unseen
    assert tk.tokenizer("characters").inherit(trained.to_recipe()).extend(unseen) == trained


@pytest.mark.slow
def test_an_id_depends_on_the_symbol_alone():
    texts = [text for pair in SCRIPTS.values() for text in pair]
    grown = tk.tokenizer("characters")
    for text in texts[1::2] + texts[::2]:
        grown = (
            through_json(grown.extend(text)) if len(grown.symbols) < 3000 else grown.extend(text)
        )
    for text in texts[::2]:
        alone = learn("characters", text)
        assert alone.encode(text) == grown.encode(text)
        assert alone.symbols == grown.symbols[: len(alone.symbols)]
    assert len(learn("characters", *SCRIPTS["Latin"]).symbols) < 1000


@pytest.mark.slow
def test_rare_characters_get_ids_too():
    text = "\x85♪😀𠮩\ue000𐐀\U0010fffd"
    tokenizer = learn("characters", text)
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_the_compact_table_of_an_earlier_release_is_kept():
    old = {"name": "characters", "symbols": ["<pad>", "b", "d"]}
    for tokenizer in tk.tokenizer("characters").inherit(old), tk.tokenizer(old):
        assert tokenizer.extend("dca").symbols == ["<pad>", "b", "d", "a", "c"]


def test_phones_of_several_letters_are_learnt_but_never_renumber_a_table():
    assert tk.tokenizer("phonemes").extend(["B", "AH0"]).symbols == ["<pad>", "AH0", "B"]
    trained = through_json(learn("characters", "B"))
    assert trained.extend(["B", "AH0"]).symbols == [*trained.symbols, "AH0"]


def test_english_refuses_other_languages():
    english = tk.tokenizer("english")
    assert english.encode("May 3.", "en-GB") == english.encode("May 3.")
    with pytest.raises(tk.DataError, match="'de', but text='english'.*text='characters'"):
        english.encode("am 3. Mai", "de")


def test_a_fixed_table_never_changes():
    fixed = through_json(tk.tokenizer("characters", symbols="_ba"))
    assert fixed.extend("xyz").inherit({"symbols": list("_ab")}).symbols == list("_ba")


@pytest.mark.parametrize("name", ["characters", "symbols"])
def test_a_new_tokenizer_says_how_to_get_a_symbol_that_it_lacks(name):
    with pytest.raises(tk.DataError, match=r"U\+044F.*store.tokenizer.*extend"):
        tk.tokenizer(name).encode("я")


def test_unknown_symbols_are_named():
    with pytest.raises(tk.DataError, match="no id for 'QQ'"):
        tk.tokenizer("symbols", symbols=["_", "HH", "AH0", "L"]).encode("HH AH0 QQ L")
    with pytest.raises(tk.DataError, match=r"U\+0329"):
        tk.tokenizer("characters", symbols="_n").encode("n\u0329")
    with pytest.raises(tk.DataError, match="'a', is kept for padding"):
        tk.tokenizer("characters", symbols="abc").encode("cab")


def test_digits_are_spelt_kept_or_named():
    english, characters = tk.tokenizer("english"), learn("characters", "1984.")
    assert english.decode(english.encode("1984.")) == "nineteen eighty-four."
    assert characters.decode(characters.encode("1984.")) == "1984."
    with pytest.raises(tk.DataError, match="'1'"):
        tk.tokenizer("characters", symbols="_a.").encode("1984.")


@pytest.mark.parametrize(
    ("name", "text"),
    [(name, text) for name in ("characters", "bytes", "symbols", "english") for text in ("", "   ")]
    + [("english", "♪"), ("english", '" "'), ("bytes", "\n")],
)
def test_no_text_left_is_named(name, text):
    with pytest.raises(tk.DataError, match="no text left"):
        tk.tokenizer(name, blank=True).encode(text)


@pytest.mark.parametrize("name", ["characters", "bytes", "symbols", "english"])
def test_both_normal_forms_give_the_same_tokens(name):
    tokenizer = learn(name, "caf\u00e9")
    assert tokenizer.encode("cafe\u0301") == tokenizer.encode("caf\u00e9")


@given(st.text(st.characters(categories=["Ll", "Nd", "So"], max_codepoint=0x4FF), min_size=1))
def test_bytes_are_utf8_plus_one(text):
    tokenizer = tk.tokenizer("bytes")
    assert tokenizer.encode(text) == [byte + 1 for byte in text.encode()]
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_blanks_surround_every_token():
    tokenizer = through_json(learn("symbols", "AH0 B", blank=True))
    assert tokenizer.encode("B  AH0") == [0, 2, 0, 1, 0]
    assert tokenizer.decode(torch.tensor([0, 2, 0, 1, 0, 0])) == "B AH0"
    assert pickle.loads(pickle.dumps(tokenizer)) == tokenizer


@pytest.mark.parametrize("wrong", [-100, 148])
def test_an_id_outside_the_table_is_named(wrong):
    with pytest.raises(tk.DataError, match=f"Id {wrong} is outside"):
        tk.tokenizer("english").decode([5, wrong])


def test_g2p_gives_symbols_or_text():
    lexicon = {"hi": ["HH", "AY1"]}
    assert learn("symbols", "hi", g2p=lexicon.get).encode("hi") == [2, 1]
    assert tk.tokenizer("english", g2p=lambda text: "{HH}!").encode("hi") == [106, 2]


def test_a_recipe_made_with_g2p_asks_for_it():
    tokenizer = learn("characters", "ab", g2p=str.upper, symbols="_AB")
    assert through_json(tokenizer, g2p=str.upper).encode("ba") == [2, 1]
    assert through_json(tokenizer).decode([2, 1]) == "BA"
    with pytest.raises(ValueError, match="g2p="):
        through_json(tokenizer).encode("AB")


def test_bad_options_are_named():
    with pytest.raises(ValueError, match="'chars' is unknown. Use 'characters'"):
        tk.tokenizer("chars")
    with pytest.raises(ValueError, match="language= is for the phonemes"):
        tk.tokenizer("english", language="de")
    with pytest.raises(ValueError, match="no tokenizer"):
        tk.tokenizer({"text": None})


def test_phonemes_name_their_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "espeakng_loader", None)
    find_voice.cache_clear()
    _list_voices.cache_clear()
    with pytest.raises(ModuleNotFoundError, match="pip install phonemizer espeakng-loader"):
        tk.tokenizer("phonemes").encode("Hello.")


@pytest.fixture
def espeak():
    pytest.importorskip("phonemizer")
    pytest.importorskip("espeakng_loader")


@pytest.mark.slow
def test_phonemes_equal_the_demo_corpus_from_many_threads(espeak):
    corpus = tk.demo_corpus(held_out=True)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(tk.tokenizer("phonemes", language="en-gb").split, corpus["text"]))
    assert found == [row.split() for row in corpus["phonemes"]]


def test_phonemes_keep_their_language_in_the_recipe(espeak):
    german = through_json(tk.tokenizer("phonemes", language="de"))
    assert german.decode(german.encode("Nein, ja.")) == "n ˈ a ɪ n , | j ˈ ɑ ː ."
    with pytest.raises(ValueError, match="'elvish' is unknown.*'de'"):
        tk.tokenizer("phonemes", language="elvish").encode("Hello.")


def test_phonemes_lose_no_words_after_a_control_character(espeak):
    split = tk.tokenizer("phonemes").split
    assert split("one\x00two\nthree") == split("one two three")
