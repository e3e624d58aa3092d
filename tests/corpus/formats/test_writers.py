import csv
import errno
import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile

import ttskit as tk
from tests.toys import write_tone
from ttskit.corpus import exporting

FORMATS = ["ljspeech", "filelist", "nemo", "lhotse", "csv"]
TEXTS = ['"Stop, she said; café.', "=1+1", "NA"]


@pytest.fixture
def corpus(make):
    for id in "abc":
        make(f"wavs/{id}.wav")
    return tk.read_corpus(make("metadata.csv", "\n".join(map("|".join, zip("abc", TEXTS)))))


def assert_equal(copy, corpus, *more):
    for name in ("id", "audio", "text", "speaker", "language", *more):
        assert copy[name].tolist() == corpus[name].tolist()
    for name in ("start", "end", "seconds"):
        np.testing.assert_allclose(copy[name], corpus[name])


@pytest.mark.filterwarnings("error", "ignore:Texts that begin with a quotation mark")
@pytest.mark.parametrize("format", FORMATS)
def test_each_manifest_reads_back_equal(corpus, tmp_path, format):
    name = {"nemo": "copy.json", "lhotse": "copy.jsonl.gz"}.get(format, "copy.txt")
    assert_equal(tk.read_corpus(corpus.write(tmp_path / name, format=format)), corpus)


@pytest.mark.filterwarnings("error", "ignore:NeMo's TTS dataset")
@pytest.mark.parametrize("format", ["nemo", "lhotse", "csv"])
def test_segments_and_further_columns_read_back_equal(corpus, tmp_path, format):
    times = {"start": [0.1, None, 0], "end": [0.3, None, 0.5]}
    rich = corpus.with_columns(speaker=["007", "ann", ""], language="en", take=[1, 2, 3], **times)
    rich = rich.with_columns(id=["x/1", "x/2", "007"], text=["a|b\nc", "", "-x"])
    rich.write(tmp_path / "out", format=format)
    assert_equal(tk.read_corpus(tmp_path / "out"), rich, "take")


def test_a_filelist_holds_speakers_and_warns_of_the_rest(corpus, tmp_path):
    with pytest.warns(UserWarning, match=r"leaves out columns: \['language'\]"):
        path = corpus.with_columns(speaker=[1, 2, 1], language="en").write(
            tmp_path, format="filelist"
        )
    assert path.read_text("utf-8").splitlines()[1] == f"{corpus[1]['audio']}|2|=1+1"


@pytest.mark.parametrize(
    "format, columns, message",
    [
        ("ljspeech", {"speaker": ["x", "y", "x"]}, "2 speakers"),
        ("ljspeech", {"text": ["x", "a|b", "x"]}, r"line 2.*'\|'"),
        ("filelist", {"text": ["x", "a\nb", "x"]}, "line 2.*line break"),
        ("filelist", {"end": [None, 0.5, None]}, "line 2.*a segment"),
        ("filelist", {"id": ["a", "other", "c"]}, "line 2.*the id 'other'"),
        ("ljspeech", {"id": ["a", "other", "c"]}, "line 2.*the audio"),
    ],
)
def test_a_writer_refuses_what_it_cannot_hold(corpus, tmp_path, format, columns, message):
    with pytest.raises(tk.DataError, match=message):
        corpus.with_columns(**columns).write(tmp_path / "copy.txt", format=format)
    assert {path.name for path in tmp_path.iterdir()} == {"wavs", "metadata.csv"}


def test_sources_are_never_changed(corpus, tmp_path):
    for path in tmp_path, tmp_path / "wavs" / "a.wav":
        with pytest.raises(tk.DataError, match="is a source of this corpus"):
            corpus.write(path)
    with pytest.raises(tk.DataError, match="not empty"):
        corpus.export(tmp_path)


def test_a_finished_export_is_replaced_only_by_naming_its_file(corpus, tmp_path):
    out = tmp_path / "out"
    late = exporting.Export(out, "piper", None)  # checked while the folder was still free
    corpus.export(out, format="piper")
    before = (out / "metadata.csv").read_bytes()
    with pytest.raises(tk.DataError, match="not empty"):
        late.run(corpus[:1])
    with pytest.raises(tk.DataError, match="pass that file's path"):
        corpus[:1].write(out)
    assert (out / "metadata.csv").read_bytes() == before and len(os.listdir(out / "wavs")) == 3
    corpus[:1].write(out / "metadata.csv")
    corpus[:1].write(out)  # the same again loses nothing
    assert len(tk.read_corpus(out)) == 1


@pytest.mark.parametrize("format", [*FORMATS, "xlsx", "parquet", "piper", "xtts"])
def test_a_nul_is_refused_before_anything_is_written(corpus, tmp_path, format):
    with pytest.raises(tk.DataError, match="line 2.*cannot hold a NUL in its text"):
        corpus.with_columns(text=["a", "b\0", "c"]).export(tmp_path / "out", format=format)
    assert not (tmp_path / "out").exists()


def test_csv_cells_are_quoted_as_pythons_writer_quotes_them(corpus, tmp_path):
    rich = corpus.with_columns(text=['a "b"', "c,d", "e\nf"], take=[-1, None, 3], score=-0.25)
    rows = [["id", "file_name", "text", "take", "score"]]
    rows += [[r["id"], f"wavs/{r['id']}.wav", r["text"], r["take"], r["score"]] for r in rich]
    csv.writer(expected := io.StringIO(), lineterminator="\n").writerows(rows)
    assert rich.write(tmp_path / "copy.csv").read_bytes().decode() == expected.getvalue()


def test_an_export_has_no_stale_raw_text_or_durations(corpus, tmp_path):
    rich = corpus.with_columns(text=["One", "Two", "Six"], raw_text=["1!", "2!", "3!"])
    fixed = rich.with_columns(text=["One", "Two", "Three"])
    fixed.export(tmp_path / "lj", format="ljspeech")
    assert (tmp_path / "lj/metadata.csv").read_text() == "a|1!|One\nb|2!|Two\nc|Three|Three\n"
    fixed.export(tmp_path / "csv")
    assert tk.read_corpus(tmp_path / "csv")["raw_text"].tolist() == ["1!", "2!", ""]
    timed = corpus.with_columns(start=0.5, durations=[[1, 2]] * 3)
    assert timed.export(tmp_path / "whole", format="nemo")[0]["durations"] == [1, 2]
    assert timed.export(tmp_path / "cut", format="nemo", trim_db=40)[0]["durations"] is None
    assert "durations" not in (tmp_path / "cut/manifest.json").read_text()


def test_an_offset_changes_neither_the_trim_nor_the_level(corpus, tmp_path):
    wave = np.pad(0.01 * np.sin(np.arange(8000) / 2), 4000)
    for path, offset in zip(corpus["audio"], (0, 0.05)):
        soundfile.write(path, wave + offset, 8000, "FLOAT")
    new = corpus[:2].export(tmp_path / "out", level_db=-23, trim_db=40)
    assert new["seconds"].tolist() == [1.1, 1.1]
    np.testing.assert_allclose(new.load_audio(1)[0], new.load_audio(0)[0], atol=1e-4)
    assert 20 * np.log10(new.load_audio(1)[0][400:-400].std()) == pytest.approx(-23, abs=0.05)


def test_a_spreadsheet_sees_no_formula(corpus, tmp_path):
    with open(corpus.write(tmp_path / "copy.csv"), encoding="utf-8", newline="") as file:
        assert list(csv.reader(file))[2] == ["b", "wavs/b.wav", " =1+1"]


@pytest.mark.slow
def test_lhotse_loads_the_cuts_and_their_audio(corpus, tmp_path):
    lhotse = pytest.importorskip("lhotse")
    soundfile.write(corpus[2]["audio"], np.full((8000, 2), 0.25), 8000)
    corpus = corpus.with_columns(start=[None, 0.25, None], end=[None, 0.75, None], speaker="ann")
    cuts = lhotse.load_manifest(corpus.write(tmp_path, format="lhotse"))
    lhotse.validate(cuts, read_data=True)
    assert [(s.text, s.speaker) for c in cuts for s in c.supervisions] == [
        (t, "ann") for t in TEXTS
    ]
    for i, cut in enumerate(cuts):
        np.testing.assert_array_equal(cut.load_audio().mean(0), corpus.load_audio(i)[0])
    dataset = pytest.importorskip("lhotse.dataset").SpeechSynthesisDataset(
        feature_input_strategy=lhotse.dataset.AudioSamples(), return_text=True
    )
    assert dataset[cuts.subset(first=2)]["text"] == TEXTS[:2]
    cuts.to_file(tmp_path / "theirs.jsonl")
    assert_equal(tk.read_corpus(tmp_path / "theirs.jsonl"), corpus)


@pytest.mark.parametrize("format", FORMATS)
def test_an_export_reads_back_equal_with_the_same_samples(corpus, tmp_path, format):
    corpus = corpus.with_columns(start=0.25)
    new = corpus.export(tmp_path / "out", format=format)
    assert_equal(tk.read_corpus(tmp_path / "out"), new)
    assert new[0]["audio"] == str(tmp_path / "out" / "wavs" / "a.wav")
    np.testing.assert_array_equal(
        new.load_audio(0)[0], soundfile.read(corpus[0]["audio"])[0][2000:]
    )


def test_an_export_is_mono_at_one_rate_trimmed_and_level(corpus, tmp_path):
    quiet = np.pad(0.01 * np.sin(np.arange(48000) / 20), 24000)
    soundfile.write(corpus[1]["audio"], np.stack([quiet, quiet], 1), 48000, "PCM_24")
    with pytest.raises(tk.DataError, match="line 2.*48000 Hz, not 8000. Pass sample_rate="):
        corpus.export(tmp_path / "out")
    new = corpus.export(tmp_path / "out", sample_rate=16000, trim_db=40, level_db=-20)
    np.testing.assert_allclose(new["seconds"], [1, 1.1, 1], atol=0.021)  # 50 ms stay at each end
    for path in new["audio"]:
        wave, rate = soundfile.read(path)
        assert (wave.ndim, rate) == (1, 16000)
        assert np.sqrt(np.mean(wave[2000:-2000] ** 2)) == pytest.approx(0.1, rel=0.02)


def test_full_scale_never_wraps_or_clips(corpus, tmp_path):
    soundfile.write(corpus[0]["audio"], [1.0, -1.0, 0.5], 8000, "FLOAT")
    soundfile.write(corpus[1]["audio"], [2.0, -1.0, 0.5], 8000, "FLOAT")
    with pytest.warns(UserWarning, match="turned down.*1, first 'b'"):
        new = corpus.export(tmp_path / "out")
    samples = [soundfile.read(path, dtype="int16")[0].tolist() for path in new["audio"][:2]]
    assert samples == [[32767, -32768, 16384], [32767, -16384, 8192]]


def test_ids_never_name_a_file_outside_the_export(corpus, tmp_path):
    corpus.with_columns(id=["../x", "p/a", "c:d"]).export(tmp_path / "out")
    names = {path.name for path in (tmp_path / "out" / "wavs").iterdir()}
    assert names == {".._x.wav", "p_a.wav", "c_d.wav"}
    with pytest.raises(tk.DataError, match="line 1.*line 3.*share the file"):
        corpus.with_columns(id=["a", "b", "A"]).export(tmp_path / "other")


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("list.csv", "id,file_name"),
        ("train.json", '{"audio_filepath"'),
        ("cuts.jsonl", '{"id"'),
        ("train.txt", "AUDIO|One."),
    ],
)
def test_the_files_name_tells_the_format(tmp_path, name, start):
    audio = write_tone(tmp_path / "a.wav")
    path = tk.Corpus({"audio": [audio], "text": ["One."]}).write(tmp_path / name)
    assert path.read_text(encoding="utf-8").startswith(start.replace("AUDIO", audio))


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("c.parquet", b"PAR1"),
        pytest.param("c.xlsx", b"PK", marks=pytest.mark.slow),
        ("c.tsv", b"id\t"),
        ("validated.tsv", b"id\t"),
    ],
)
def test_a_table_is_written_in_the_format_of_its_name(corpus, tmp_path, name, start):
    if name.endswith("xlsx"):
        pytest.importorskip("openpyxl")
    rich = corpus.with_columns(speaker=["007", 'a "b"', ""], take=[1, 2, 3], end=[0.3, None, 0.5])
    path = rich.write(tmp_path / name)
    assert path.read_bytes().startswith(start)
    assert_equal(tk.read_corpus(path), rich, "take")


def test_a_name_that_would_mislead_is_refused(corpus, tmp_path):
    with pytest.raises(ValueError, match="not a name for format='csv'"):
        corpus.write(tmp_path / "c.parquet", format="csv")
    with pytest.raises(ValueError, match="'kaldi', which is only read"):
        corpus.write(tmp_path / "wav.scp")


@pytest.mark.parametrize("text", ["\t=1+1", "\r=1+1", "\n\t@A1"])
def test_a_formula_behind_white_space_stays_text(corpus, tmp_path, text):
    path = corpus.with_columns(text=text).write(tmp_path / "copy.csv")
    with open(path, encoding="utf-8", newline="") as file:
        assert list(csv.reader(file))[1][2] == f" {text.strip()}"


@pytest.mark.slow
def test_a_sheet_holds_no_formula(corpus, tmp_path):
    sheet = pytest.importorskip("openpyxl").load_workbook(corpus.write(tmp_path / "c.xlsx")).active
    assert (sheet["C3"].value, sheet["C3"].data_type) == ("=1+1", "s")


@pytest.mark.parametrize("name", ["spk", "lang", "path", "sentence"])
@pytest.mark.parametrize("file", ["c.json", "cuts.jsonl", "c.parquet"])
def test_a_vector_may_be_named_like_another_column(corpus, tmp_path, name, file):
    copy = tk.read_corpus(corpus.with_columns(**{name: np.eye(3)}).write(tmp_path / file))
    assert_equal(copy, corpus)
    assert copy[1][name] == [0, 1, 0]


def test_a_column_that_would_move_the_audio_is_named(corpus, tmp_path):
    with pytest.raises(tk.DataError, match="'offset' would be read back as 'start'"):
        corpus.with_columns(offset=0.25).write(tmp_path / "copy.csv")


def test_a_failed_read_back_shows_its_cause_where_open_files_cannot_go(
    corpus, tmp_path, monkeypatch
):
    def unlink(path, missing_ok=False):
        raise PermissionError(errno.EACCES, "used by another process")

    with monkeypatch.context() as patch, pytest.raises(tk.DataError, match="the id 'other'"):
        patch.setattr(
            Path,
            "unlink",
            lambda p, real=Path.unlink, **k: (unlink if p.exists() else real)(p, **k),
        )
        corpus.with_columns(id=["a", "other", "c"]).write(tmp_path / "copy.txt")


def test_an_export_is_a_source_of_the_corpus_that_it_returns(corpus, tmp_path):
    new = corpus.export(tmp_path / "out")
    with pytest.raises(tk.DataError, match="is a source of this corpus"):
        new[:2].write(tmp_path / "out")
    assert len(tk.read_corpus(tmp_path / "out")) == 3


@pytest.mark.parametrize("existed", [False, True])
def test_an_interrupted_export_leaves_things_as_they_were(corpus, tmp_path, monkeypatch, existed):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    if existed:
        (tmp_path / "out").mkdir()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(soundfile, "write", interrupt)
        corpus.export(tmp_path / "out")
    assert (tmp_path / "out").exists() == existed
    corpus.export(tmp_path / "out")
    assert sorted(os.listdir(tmp_path / "out")) == ["README.md", "metadata.csv", "wavs"]


def test_awkward_ids_get_safe_file_names(corpus, tmp_path):
    for number, ids in enumerate([["..", "con", "x" * 270], ["NUL.1", "é" * 135, "x" * 270 + "y"]]):
        corpus.with_columns(id=ids).export(folder := tmp_path / str(number))
        copy = tk.read_corpus(folder)
        assert copy["id"].tolist() == ids and copy["seconds"].tolist() == [1, 1, 1]
        for name in os.listdir(folder / "wavs"):
            assert len(name) < 120 and name.split(".")[0].lower() not in ("", "con", "nul")
    with pytest.raises(tk.DataError, match="id 'con'.*not a safe file name"):
        corpus.with_columns(id=["a", "con", "c"]).export(tmp_path / "lj", format="ljspeech")


@pytest.mark.slow
def test_an_export_under_an_ascii_locale(corpus, tmp_path):
    program = (
        "import ttskit as tk\n"
        "tk.read_corpus('metadata.csv')[:1].with_columns(id='\\xe9').export('out')\n"
        "assert tk.read_corpus('out')['seconds'].tolist() == [1]"
    )
    ascii_only = {**os.environ, "LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=ascii_only, check=True)


def test_a_full_disk_names_the_row_and_the_cause(corpus, tmp_path):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="id 'a'.*File too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            corpus.export(tmp_path / "out")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not (tmp_path / "out").exists()
