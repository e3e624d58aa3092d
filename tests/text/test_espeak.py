"""Phonemes in each row's language, checked against eSpeak NG's own C interface."""

import ctypes
import gzip
import json
import pickle
import re
import unicodedata
import warnings
from functools import cache, partial
from pathlib import Path

import pytest

import ttskit as tk
from ttskit.text import espeak
from ttskit.text.english import mend_for_espeak
from ttskit.text.misreadings import find_misreadings

loader = pytest.importorskip("espeakng_loader")
pytest.importorskip("phonemizer")

PHONEMES = tk.tokenizer("phonemes")
SENTENCES = {"en": "Good night", "de": "Gute Nacht", "es": "Buenas noches"}


@pytest.fixture(scope="module")
def directly():
    """A function from a text and a voice to its IPA, by no code of ours or of phonemizer's."""
    library = ctypes.CDLL(str(loader.get_library_path()))
    library.espeak_Initialize(2, 0, str(loader.get_data_path()).encode(), 0)
    library.espeak_TextToPhonemes.restype = ctypes.c_char_p

    def speak(text, voice):
        assert library.espeak_SetVoiceByName(voice.encode()) == 0
        rest, clauses = ctypes.pointer(ctypes.c_char_p(text.encode())), []
        while rest.contents.value is not None:
            clauses.append(library.espeak_TextToPhonemes(rest, 1, 2).decode())
        return unicodedata.normalize("NFD", " ".join(clauses)).split()

    return speak


def spoken(text, language=""):
    return "".join(PHONEMES.split(text, language)).replace("|", " ")


def words(tokenizer, ids):
    """Return the words that ids spell, without the punctuation, which eSpeak itself drops."""
    symbols = (tokenizer.symbols[i] for i in ids)
    kept = (s for s in symbols if not unicodedata.category(s).startswith("P"))
    return "".join(kept).replace("|", " ").split()


def rows(*languages, texts=None):
    texts = texts or [SENTENCES.get(language.lower()[:2], "Good night") for language in languages]
    return tk.demo_corpus()[: len(languages)].with_columns(text=texts, language=languages)


def prepare(corpus, folder=None, text="phonemes", **options):
    return tk.prepare(corpus, folder, text=text, mel=None, **options)


@pytest.mark.slow
def test_a_store_of_real_clips_has_each_languages_own_phonemes(data, directly):
    folders = {"en": "ljspeech/LJSpeech-1.1", "de": "thorsten", "es": "css10_es"}
    corpus = tk.concat({
        name: tk.read_corpus(data / folder)[:3].with_columns(language=name, speaker=name)
        for name, folder in folders.items()
    })  # fmt: skip
    store = tk.prepare(corpus, text="phonemes")
    at_inference = tk.tokenizer(json.loads(json.dumps(store.recipe)))
    assert len(store) == 9
    for item in store:
        voice = {"en": "en-us"}.get(item["language"], item["language"])
        assert words(at_inference, item["tokens"]) == directly(item["text"], voice)
        assert at_inference.encode(item["text"], item["language"]) == item["tokens"].tolist()


@pytest.mark.parametrize(
    ("voice", "spellings"),
    {
        "en-us": ["en", "EN", "en-US", "en_us", "English", "eng", "en-AU", " en "],
        "en-gb": ["en-GB", "en_UK"],
        "de": ["DE", "de-DE", "de_AT", "german", "deu"],
        "cmn": ["zh", "ZH", "zh-CN", "zh-Hans-CN", "cmn_hans_cn", "Chinese", "ZH_MIX_EN"],
        "yue": ["zh-HK", "yue_hant_hk", "zh-yue", "Cantonese"],
        "es": ["es", "es-ES", "Spanish", "SP"],
        "es-419": ["es_419", "es-MX", "es-PE"],
        "fr-fr": ["fr", "fr-CA", "French"],
        "pt-br": ["pt-BR"],
        "ja": ["JA", "JP"],
        "hi": ["hin", "Hindi"],
        "nb": ["no", "nob", "Norwegian"],
        "en-gb-x-rp": ["en-GB-x-rp"],
    }.items(),
)
def test_languages_as_corpora_write_them(voice, spellings):
    assert {espeak.find_voice(spelling) for spelling in spellings} == {voice}


def test_phonemize_gives_stress_punctuation_and_spaces():
    assert espeak.phonemize("Hello,  world!", "EN") == "həlˈoʊ, wˈɜːld!"


def test_english_rows_give_the_recipe_of_a_tokenizer_without_a_store():
    released = {"name": "phonemes", "fixed": False, "blank": False, "language": "en-us"}
    released |= {"g2p": False, "symbols": PHONEMES.symbols}
    assert prepare(rows("", "en", "EN", "en-US")).recipe["text"] == released


def test_a_store_in_one_language_needs_no_language_at_inference(directly):
    store = prepare(rows("de", "DE"))
    for tokenizer in (store.tokenizer, pickle.loads(pickle.dumps(store.tokenizer))):
        assert words(tokenizer, tokenizer.encode("Nacht")) == directly("Nacht", "de")


def test_a_store_in_several_asks_for_one():
    with pytest.raises(ValueError, match="Pass language=.* de, en-us"):
        prepare(rows("de", "en")).tokenizer.encode("Nacht")


def test_stores_in_other_languages_join(tmp_path, directly):
    english = prepare(rows("en"), tmp_path / "en")
    german = prepare(rows("de"), tmp_path / "de", like=english)
    both = tk.open_store([english.path, german.path])
    assert words(both.tokenizer, both[1]["tokens"]) == directly("Gute Nacht", "de")
    assert both.tokenizer.encode("Good night", "en") == english[0]["tokens"].tolist()
    with pytest.raises(ValueError, match="Pass language="):
        both.tokenizer.encode("Good night")


def test_a_new_language_leaves_the_other_rows_ids(tmp_path):
    before = prepare(rows("en"), tmp_path)[0]["tokens"].tolist()
    assert prepare(rows("en", "de"), tmp_path)[0]["tokens"].tolist() == before


def test_a_rows_corrected_language_changes_its_tokens(tmp_path, directly):
    corpus = rows("en", texts=["Gute Nacht"])
    prepare(corpus, tmp_path)
    store = prepare(corpus.with_columns(language="de"), tmp_path)
    assert words(store.tokenizer, store[0]["tokens"]) == directly("Gute Nacht", "de")


def test_language_chooses_the_accent(directly):
    store = prepare(rows("en", "en-US", ""), text=tk.tokenizer("phonemes", language="en-gb"))
    assert directly("go", "en") != directly("go", "en-us")
    assert "".join(store.tokenizer.split("go", "en-US")) == directly("go", "en")[0]


@pytest.mark.parametrize("chosen", ["en-us", "es"])
def test_a_language_that_differs_from_the_chosen_one_is_named(chosen):
    corpus, tokenizer = rows("de"), tk.tokenizer("phonemes", language=chosen)
    with pytest.raises(
        tk.DataError, match=f"ljspeech_001.*is 'de', but the tokenizer's is '{chosen}'"
    ):
        prepare(corpus, text=tokenizer)
    assert len(prepare(corpus.with_columns(language=chosen), text=tokenizer)) == 1  # the advice


def test_a_language_that_espeak_lacks_is_named():
    with pytest.raises(tk.DataError, match="ljspeech_002.*no language 'tw'.*g2p="):
        prepare(rows("en", "tw"))
    with pytest.warns(UserWarning, match="Left out 1"):
        assert prepare(rows("de", "tw"), errors="skip")["language"].tolist() == ["de"]
    store = prepare(rows("tw"), text=tk.tokenizer("phonemes", g2p=str.split))
    assert store.tokenizer.symbols == ["<pad>", "Good", "night"]


def test_the_audit_reads_each_rows_language():
    corpus = rows("zh-CN", "tw", "ja", texts=["我们去公园散步。", "Maakye", "駅まで歩きます。"])
    found = [f for f in tk.audit(corpus, text="phonemes").findings if f.kind == "unknown symbols"]
    assert sorted(finding.id for finding in found) == ["ljspeech_002", "ljspeech_003"]


@pytest.mark.parametrize(
    ("text", "language", "named"),
    [
        ("駅まで歩きます。", "ja", "Chinese letter '駅'"),
        ("안녕 漢字", "ko", "Chinese letter '漢'"),
        ("我们", "", "Chinese letter '我' in 'en-us'"),
        ("他是𠀀", "zh", "Chinese letter '𠀀'"),
        ("Say привет", "en", "Cyrillic letter 'п'"),
        ("Hallo नमस्ते", "de", "Devanagari letter 'न'"),
    ],
)
def test_letters_that_espeak_would_describe_are_named(text, language, named):
    with pytest.raises(tk.DataError, match=f"{named}.*g2p="):
        spoken(text, language)


def test_g2p_is_the_way_to_read_kanji(directly):
    kana = tk.tokenizer("phonemes", g2p=lambda text: text.replace("駅", "えき"))
    found = "".join(kana.split("駅のパーティー", "ja")).split("|")
    assert found == directly("えきのパーティー", "ja")


def test_a_switch_of_language_is_reported_each_time():
    for _ in range(2):  # the second is remembered
        with pytest.warns(UserWarning, match="from 'de' to 'en'"):
            assert spoken("das Team (neu)", "de") == "das tˈiːm (nˈɔø)"


def test_a_word_in_brackets_is_no_switch():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert "(das)" in spoken("Er hat (das) Haus", "de")


@pytest.mark.parametrize(
    ("text", "language", "marks"),
    [
        ("你好，你好吗？好！「好」、好。", "zh", "，？！「」、。"),
        ("नमस्ते दुनिया।", "hi", "।"),
        ("مَرْحَبًا، كَيْفَ؟", "ar", "،؟"),
        ("„Ja“ – nein.", "de", "„“–."),
        ("¿Sí?", "es", "¿?"),
    ],
)
def test_other_scripts_punctuation_is_kept(text, language, marks):
    assert "".join(char for char in spoken(text, language) if char in marks) == marks


@pytest.mark.parametrize(
    ("text", "reading"),
    [
        ("It is $4.99.", "It is four dollars, ninety-nine cents."),
        ("£1 or €5M", "one pound or five million euros"),
        ("at 7:05 or 10:00", "at seven oh five or ten o'clock"),
        ("-5 and .5", "minus five and point five"),
        ("Sgt. Lee Jr.", "sergeant. Lee junior."),
    ],
)
def test_amounts_and_titles_are_read_properly_in_english(text, reading):
    assert spoken(text) == spoken(reading)


MISREAD = {  # each text, and the part of it that eSpeak gets wrong
    "en": ["[¥500]", "[16:9]", "Henry [VIII]", "henry [viii]", "[10 000]", "[1/2]", "5 [km] on"],
    "de": ["[$4.99]", "am [3.] Mai", "[bzgl.] der", "[Dr.] Lee", "[z.]B.", "Um [ca.] fünf"],
    "ru": ["[10 000]", "[з+амок]", "[за́мок]", "[5-й] дом", "в 1990 [г.] он", "[XIX] век"],
    "pl": ["[-5]", "[5-7]", "Ludwik [XIV]"],
    "es": ["a las [7:05]", "[1.º]", "[3.5.2020]", "en [example.com]"],
}


@pytest.mark.parametrize(
    ("marked", "language"), [(text, key) for key, texts in MISREAD.items() for text in texts]
)
def test_what_espeak_misreads_is_named(marked, language):
    before, part, after = re.split(r"[][]", marked)
    with pytest.raises(tk.DataError, match=f"{re.escape(repr(part))}.*Write it as it is said"):
        spoken(before + part + after, language)


@pytest.mark.parametrize(
    ("text", "language"),
    [
        ("In 1984 the 21st had 10,000 or 3.141 at 5 pm", "en"),
        ("I mix a CD on example.com", "en"),
        ("Es sind -5 oder 3,5 oder 10.000", "de"),
        ("10 000", "pl"),
        ("Lo vi ayer", "es"),
        ("יֶלֶד טוֹב", "he"),
    ],
)
def test_what_espeak_reads_well_is_read_as_espeak_says_it(text, language, directly):
    assert spoken(text, language).split() == directly(text, espeak.find_voice(language))


@pytest.mark.parametrize(
    ("text", "language"),
    [
        ("Es war 1990. Dann nicht.", "de"),
        ("gut. ja", "de"),
        ("J. Lee geht's. Ja", "de"),
        ("Это я. Да.", "ru"),
        ("Non lo è. Ma sì.", "it"),
    ],
)
def test_the_end_of_a_sentence_and_an_initial_are_no_abbreviations(text, language):
    assert spoken(text, language).count(".") == text.count(".")


@pytest.mark.slow
def test_no_line_of_ljspeech_is_refused(data):
    with gzip.open(data / "ljspeech_full/metadata.csv.gz", "rt", encoding="utf-8") as lines:
        text = mend_for_espeak("\n".join(line.rstrip().split("|")[2] for line in lines))
    speak = cache(partial(espeak._speak, voice="en-us"))
    assert len(text) > 1_000_000 and list(find_misreadings(text, True, speak)) == []


@pytest.mark.parametrize(
    ("text", "language"),
    [("สวัสดีครับ", "th"), ("မင်္ဂလာပါ", "my"), ("שלום עולם", "he"), ("שָׁלוֹם", "he"), ("مرحبا", "ar")],
)
def test_writing_that_espeak_gives_wrong_sounds_points_to_g2p(text, language):
    with pytest.raises(tk.DataError, match="cannot read.*g2p="):
        spoken(text, language)


def test_each_mandarin_tone_has_its_own_tokens():
    assert len({spoken(syllable, "zh") for syllable in "妈麻马骂吗"}) == 5
    assert re.findall(r"5\d?", spoken("他骂妈，再见！“天”大", "zh")) == [
        "5",
        "51",
        "5",
        "51",
        "51",
        "5",
        "51",
    ]


def test_a_text_is_given_to_espeak_once(monkeypatch):
    first = espeak.phonemize("Remember me.", "en")
    monkeypatch.setattr(espeak, "_speak", None)
    assert espeak.phonemize("Remember me.", "en-US") == first


# The shapes of the real tables. Piper's config maps each symbol to a list of ids, in any order,
# and has "ç" both whole and in parts. VITS lists its symbols, one twice, and has only the whole.
PIPER = {" ": [3], "$": [2], "^": [1], "_": [0], ",": [8], "a": [14], "c": [16], "j": [22]}
PIPER |= {"l": [24], "t": [32]}
PIPER |= {"ç": [40], "ɑ": [51], "ɪ": [74], "ˈ": [120], "ː": [122], "\u0327": [140]}
VITS = list("_, ac'jçɑɪˈː'lt")


def test_pipers_table():
    store = prepare(
        rows("de", texts=["Ja, Licht"]), text=tk.tokenizer("phonemes", symbols=PIPER, blank=True)
    )
    ids = store.tokenizer.encode("Ja, Licht")
    assert ids == store[0]["tokens"].tolist() and not any(ids[::2])
    assert ids[1::2] == [22, 120, 51, 122, 8, 3, 24, 120, 74, 16, 140, 32]  # jˈɑː, lˈɪçt


def test_vits_table():
    tokenizer = tk.tokenizer("phonemes", symbols=VITS, language="de")
    assert tokenizer.encode("Ja, Licht") == [6, 10, 8, 11, 1, 2, 13, 10, 9, 7, 14]
    assert tokenizer.decode(tokenizer.encode("Ja, Licht")) == "jˈɑː, lˈɪçt"


@pytest.mark.slow
def test_the_documented_ids_for_piper_are_pipers_own(data):
    """Runs the example in docs/text.md against the two functions that Piper trains with."""
    pytest.importorskip("piper")
    from piper.phoneme_ids import DEFAULT_PHONEME_ID_MAP, phonemes_to_ids
    from piper.phonemize_espeak import EspeakPhonemizer

    page = (Path(__file__).parents[2] / "docs/text.md").read_text(encoding="utf-8")
    [example] = re.findall(r"```py\n(from piper.*?)```", page, re.DOTALL)
    config = {"phoneme_id_map": DEFAULT_PHONEME_ID_MAP, "espeak": {"voice": "en-us"}}
    exec(example, names := {"tk": tk, "config": config})
    with gzip.open(data / "ljspeech_full/metadata.csv.gz", "rt", encoding="utf-8") as lines:
        texts = [line.rstrip().split("|")[2] for line in lines][::26]
    pipers = EspeakPhonemizer()
    for text in texts:
        expected = phonemes_to_ids(sum(pipers.phonemize("en-us", text), []))
        assert [1, *names["piper"].encode(text), 2] == expected, text
