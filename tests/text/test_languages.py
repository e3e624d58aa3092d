import pytest

from ttskit.errors import DataError
from ttskit.text.languages import match_language, parse_language


@pytest.mark.parametrize(
    ("meaning", "tags"),
    {
        ("de", ""): ["de", " DE ", "deu", "ger", "German"],
        ("ja", ""): ["ja", "jp", "JP", "jpn", "Japanese"],
        ("hi", ""): ["hin", "hindi"],
        ("yue", ""): ["yue", "zh-yue", "Cantonese"],
        ("yue", "HK"): ["zh-HK", "yue_hant_hk"],
        ("zh", ""): ["zh", "cmn", "zho", "Chinese", "Mandarin", "ZH_MIX_EN"],
        ("zh", "CN"): ["zh-Hans-CN", "cmn_hans_cn"],
        ("es", "PE"): ["es-PE", "es_pe", "spa-PE"],
        ("en", "GB"): ["en-GB", "en_UK", "en-gb-x-rp"],
        ("nb", ""): ["no", "nb", "nob", "Norwegian"],
        ("ar", ""): ["ar", "arb", "ara"],
        ("th", ""): ["Thai"],
        ("sw", ""): ["Swahili", "swh"],
        ("el", ""): ["Greek", "ell"],
        ("", ""): ["", " ", "und"],
    }.items(),
)
def test_each_way_to_write_a_language_has_one_meaning(meaning, tags):
    assert {parse_language(tag) for tag in tags} == {meaning}


@pytest.mark.parametrize("tag", ["xx", "elvish", "Germn", "7", "-", "de DE", "日本語", "x-own"])
def test_an_unknown_tag_is_an_error(tag):
    with pytest.raises(DataError, match=f"{tag!r} is unknown.*'pt-BR'"):
        parse_language(tag)


def test_a_match_is_spelt_as_the_choices_are():
    whisper = ["zh", "no", "tl", "jw", "yue"]
    tags = ["cmn", "nb-NO", "fil", "jv", "zh-yue", "de", ""]
    assert [match_language(tag, whisper) for tag in tags] == [*whisper, None, None]


def test_a_match_prefers_the_same_region_and_then_none():
    choices = ["final", "", "pt-PT", "pt", "pt-BR"]
    found = [match_language(tag, choices) for tag in ("pt_br", "pt-AO", "Portuguese")]
    assert found == ["pt-BR", "pt", "pt"]
    assert match_language("pt", ["pt-BR"]) == "pt-BR"
