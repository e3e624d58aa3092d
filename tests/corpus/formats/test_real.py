"""Public corpora as their users get them. The figures are those of the samples' own notes."""

import pytest

import ttskit as tk

LJ, VCTK = "ljspeech/LJSpeech-1.1", "vctk/VCTK-Corpus"


@pytest.mark.parametrize(
    "path, root, clips, speakers, seconds",
    [
        (LJ, None, 20, 0, 132.078),
        ("ljspeech_coqui/metadata_wav.csv", None, 3, 3, 8.822),
        ("ljspeech_coqui/metadata_flac.csv", None, 3, 3, 8.822),
        ("ljspeech_coqui/metadata_mp3.csv", None, 3, 3, 8.822),
        ("librispeech/LibriSpeech", None, 9, 4, 34.995),
        ("libritts/LibriTTS", None, 2, 2, 6.280),
        (VCTK, None, 5, 5, 22.967),
        ("vctk", None, 5, 5, 22.967),
        ("common_voice/en", None, 8, 7, 50.580),
        ("kaldi/an4/data/train", None, 4, 3, 6.7),
        ("kaldi/an4/data/valid", None, 1, 1, 1.0),
        ("kaldi/an4/data/test", None, 2, 2, 5.2),
        ("kaldi/ami_segments", None, 2, 2, 2.36),
        ("lhotse", None, 4, 2, 5.497),
        ("lhotse/supervisions.jsonl", None, 4, 2, 5.497),
        ("lhotse/recordings.jsonl", None, 4, 2, 5.497),
        ("lhotse/test/fixtures/ljspeech/cuts.json", None, 2, 0, 3.137),
        ("lhotse/test/fixtures/ami/cuts.json", None, 2, 2, 2.36),
        ("nemo", None, 10, 0, 9.1),
        ("filelists/tacotron2/ljs_with_audio.txt", f"{LJ}/wavs", 20, 0, 132.078),
        ("filelists/tacotron2/ljs_with_audio.txt", LJ, 20, 0, 132.078),
        ("filelists/vits/vctk_with_audio.txt", f"{VCTK}/wav48", 5, 5, 22.967),
        ("thorsten", None, 3, 0, 10.940),
        ("css10_es", None, 3, 0, 18.747),
    ],
)
def test_counts_and_decoded_seconds(data, path, root, clips, speakers, seconds):
    corpus = tk.read_corpus(data / path, root=root and data / root)
    assert (len(corpus), len(set(corpus["speaker"]) - {""})) == (clips, speakers)
    decoded = sum(len(wave) / rate for wave, rate in map(corpus.load_audio, range(clips)))
    assert decoded == pytest.approx(seconds, abs=6e-4)
    declared = {"nemo": 18.2275, "css10_es": 18.75}.get(path, seconds)
    assert corpus["seconds"].sum() == pytest.approx(declared, abs=6e-4)


@pytest.mark.parametrize(
    "path, rows, speakers",
    [
        ("filelists/tacotron2/ljs_audio_text_val_filelist.txt", 100, 0),
        ("filelists/vits/ljs_audio_text_val_filelist.txt.cleaned", 100, 0),
        ("filelists/vits/vctk_audio_sid_text_val_filelist.txt", 100, 66),
        ("filelists/vits/vctk_audio_sid_text_val_filelist.txt.cleaned", 100, 66),
        ("filelists/mellotron", 180, 86),
        ("common_voice/older_columns", 5, 2),
    ],
)
def test_lists_without_audio(data, path, rows, speakers):
    corpus = tk.read_corpus(data / path)
    assert (len(corpus), len(set(corpus["speaker"]) - {""})) == (rows, speakers)
    assert sum(" " in text for text in corpus["text"]) > 0.9 * rows


def test_all_of_ljspeech(data):
    corpus = tk.read_corpus(data / "ljspeech_full" / "metadata.csv.gz")
    assert (len(corpus), sum(map(len, corpus["text"]))) == (13_100, 1_308_674)
    assert sum('"' in row["text"] + row["raw_text"] for row in corpus) == 523
    assert (corpus["text"] != corpus["raw_text"]).sum() == 1505


def test_all_of_thorsten_with_its_repeated_ids(data):
    with pytest.warns(UserWarning, match="line 703.*duplicate id.*line 702"):
        corpus = tk.read_corpus(data / "thorsten" / "metadata_all.csv.gz", errors="skip")
    assert len(corpus) + len(corpus.skipped) == 3670


def test_quotation_marks_are_text(data):
    assert sum('"' in text for text in tk.read_corpus(data / "common_voice/en")["text"]) == 2
    assert tk.read_corpus(data / VCTK)[-1]["text"].count('"') == 2


@pytest.mark.parametrize(
    "path", ["kaldi/mini_librispeech_pipes", "lhotse/test/fixtures/mini_librispeech/lhotse"]
)
def test_commands_are_named_and_not_run(data, path):
    with pytest.raises(tk.DataError, match="line 1 .id 'lbi-1272-135031-0000'.*are not run"):
        tk.read_corpus(data / path)
    with pytest.warns(UserWarning, match="left out: 38"):
        assert len(tk.read_corpus(data / path, errors="skip")) == 0
