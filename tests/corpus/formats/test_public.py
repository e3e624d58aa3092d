"""Public corpora from their top folders. The files are made up, in the makers' layouts."""

import json

import pytest

import ttskit as tk

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def hifi(audio, text):
    row = {"audio_filepath": audio, "duration": 1.0, "text": text.lower().strip(".")}
    return json.dumps(row | {"text_no_preprocessing": text, "text_normalized": text}) + "\n"


BOOK = "by_book/female/eva_k/grune_haus"
# Format: (its top folder, its text files, its audio, the columns to expect).
CORPORA = {
    "mls": (
        "mls_german",
        {
            "metainfo.txt": "SPEAKER | GENDER | PARTITION\n12 | F | dev\n56 | M | train\n",
            "dev/transcripts.txt": "12_34_000000\tguten morgen\n",
            "dev/segments.txt": "12_34_000000\thttp://example.invalid/a.mp3\t1.0\t2.0\n",
            "test/transcripts.txt": "9_8_000002\tnein\n",
            "train/transcripts.txt": "56_78_000001\tja\n",
            "train/limited_supervision/9hr/handles.txt": "56_78_000001\n",
        },
        [
            "dev/audio/12/34/12_34_000000.flac",
            "test/audio/9/8/9_8_000002.flac",
            "train/audio/56/78/56_78_000001.flac",
        ],
        {
            "id": ["12_34_000000", "9_8_000002", "56_78_000001"],
            "text": ["guten morgen", "nein", "ja"],
            "speaker": ["12", "9", "56"],
            "language": ["de"] * 3,
            "split": ["dev", "test", "train"],
        },
    ),
    "aishell3": (
        "data_aishell3",
        {
            "spk-info.txt": "# speakers\nSSB0005\tB\tfemale\tnorth\nSSB0693\tB\tmale\tsouth\n",
            "phone_set.txt": "a\n",
            "test/content.txt": "SSB06930002.wav\t哪儿 nar3 好 hao3\n",
            "train/content.txt": "SSB00050001.wav\t公 gong1 园 yuan2\n",
            "train/label_train-set.txt": "SSB00050001|gong1 yuan2 $|公园$\n",
        },
        ["test/wav/SSB0693/SSB06930002.wav", "train/wav/SSB0005/SSB00050001.wav"],
        {
            "id": ["SSB06930002", "SSB00050001"],
            "text": ["哪儿好", "公园"],
            "pinyin": ["nar3 hao3", "gong1 yuan2"],
            "speaker": ["SSB0693", "SSB0005"],
            "split": ["test", "train"],
        },
    ),
    "cmu_arctic": (
        "arctic",
        {
            "cmu_us_bdl_arctic/etc/txt.done.data": '( arctic_a0001 "She waved, twice." )\n',
            "cmu_us_bdl_arctic/lab/arctic_a0001.lab": "#\n0.1 125 pau\n",
            "cmu_us_slt_arctic/etc/txt.done.data": '( arctic_a0001 "She waved, twice." )\n',
        },
        [f"cmu_us_{voice}_arctic/wav/arctic_a0001.wav" for voice in ("bdl", "slt")],
        {
            "id": ["bdl_arctic_a0001", "slt_arctic_a0001"],
            "text": ["She waved, twice."] * 2,
            "speaker": ["bdl", "slt"],
        },
    ),
    "jsut": (
        "jsut_ver1.1",
        {
            "README_en.txt": "About.",
            "basic5000/transcript_utf8.txt": "BASIC5000_0001:今日は晴れです。\n",
            "basic5000/recording_info.txt": "BASIC5000_0001:2017/1/1\n",
            "travel1000/transcript_utf8.txt": "TRAVEL1000_0001:駅まで歩きます。\n",
        },
        ["basic5000/wav/BASIC5000_0001.wav", "travel1000/wav/TRAVEL1000_0001.wav"],
        {
            "id": ["BASIC5000_0001", "TRAVEL1000_0001"],
            "text": ["今日は晴れです。", "駅まで歩きます。"],
            "language": ["ja"] * 2,
            "subset": ["basic5000", "travel1000"],
        },
    ),
    "m_ailabs": (
        "de_DE",
        {
            "by_book/female/info.txt": "About.",
            f"{BOOK}/metadata.csv": "haus_01_f000001|Um 9.|Um neun.\n",
            f"{BOOK}/metadata_mls.json": '{"haus_01_f000001.wav": {"clean": "Um neun."}}',
            "by_book/mix/der_test/metadata.csv": "test_01_f000001|Ja|Ja\n",
        },
        [f"{BOOK}/wavs/haus_01_f000001.wav", "by_book/mix/der_test/wavs/test_01_f000001.wav"],
        {
            "text": ["Um neun.", "Ja"],
            "speaker": ["eva_k", ""],
            "language": ["de-DE"] * 2,
            "book": ["grune_haus", "der_test"],
        },
    ),
    "hifitts": (
        "hi_fi_tts_v0",
        {
            "readers_books_clean.txt": "92\t12\n",
            "6097_manifest_other_dev.json": hifi("audio/6097_other/7/sea_01_0001.flac", "Go."),
            "92_manifest_clean_train.json": hifi("audio/92_clean/12/sky_01_0001.flac", "No."),
        },
        ["audio/6097_other/7/sea_01_0001.flac", "audio/92_clean/12/sky_01_0001.flac"],
        {
            "id": ["sea_01_0001", "sky_01_0001"],
            "text": ["Go.", "No."],
            "speaker": ["6097", "92"],
            "quality": ["other", "clean"],
            "split": ["dev", "train"],
        },
    ),
}


def build(make, format):
    top, texts, audio, expected = CORPORA[format]
    for name, content in texts.items():
        make(f"{top}/{name}", content)
    return top, expected | {"audio": [str(make(f"{top}/{name}")) for name in audio]}


@pytest.mark.parametrize("format", CORPORA)
def test_from_the_top_folder(make, tmp_path, format):
    top, expected = build(make, format)
    for path, named in (tmp_path / top, None), (tmp_path, None), (tmp_path / top, format):
        corpus = tk.read_corpus(path, format=named)
        assert {name: corpus[name].tolist() for name in expected} == expected
        assert ("split" in corpus.columns) == ("split" in expected)


@pytest.mark.parametrize(
    "format, part",
    [("mls", "dev"), ("aishell3", "test/content.txt"), ("cmu_arctic", "cmu_us_bdl_arctic")]
    + [("jsut", "basic5000"), ("m_ailabs", BOOK), ("hifitts", "6097_manifest_other_dev.json")],
)
def test_a_part_gives_the_same_rows(make, tmp_path, format, part):
    top, _ = build(make, format)
    (row,) = tk.read_corpus(tmp_path / top / part)
    assert row.items() <= tk.read_corpus(tmp_path / top)[0].items()


@pytest.mark.slow
@pytest.mark.parametrize("format", ["mls", "aishell3", "cmu_arctic", "hifitts"])
def test_lhotse_finds_the_same_clips(make, tmp_path, format):
    recipes = pytest.importorskip("lhotse.recipes")
    top, _ = build(make, format)
    if format == "mls":
        make(f"{top}/metainfo.txt", "12 | F\n56 | M\n9 | F\n")
        parts = recipes.prepare_mls(tmp_path, opus=False)["german"].values()
    elif format == "hifitts":
        manifests = (tmp_path / top).glob("*.json")
        prepare = recipes.hifitts.prepare_single_partition
        found = [prepare(path, tmp_path / top, "92", "clean") for path in manifests]
        parts = [dict(enumerate(pair)) for pair in found]
    else:
        found = getattr(recipes, f"prepare_{format}")(tmp_path / top)
        parts = [found] if format == "cmu_arctic" else found.values()
    theirs = set()
    for part in parts:
        recordings, spoken = sorted(part.values(), key=lambda found: type(found).__name__)
        for said in spoken:
            text = (said.custom or {}).get("text_punct", said.text)
            theirs.add((recordings[said.recording_id].sources[0].source, text))
    corpus = tk.read_corpus(tmp_path / top)
    assert set(zip(corpus["audio"], corpus["text"])) == theirs


@pytest.mark.parametrize("id, speaker", [("a", ""), ("1_2_3", "1")])
def test_a_common_name_alone_moves_no_audio(make, tmp_path, id, speaker):
    audio = str(make(f"wavs/{id}.wav"))
    make("transcripts.txt", f"{id}\tOne.\n")
    (row,) = tk.read_corpus(tmp_path)
    assert (row["audio"], row["speaker"]) == (audio, speaker)
