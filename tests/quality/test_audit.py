"""The audit on generated clips, so that these tests need no corpus."""

import json
import re
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile as sf
from hypothesis import given
from hypothesis import strategies as st

import ttskit as tk
from tests.quality.signals import RATE, found, tone, voice
from ttskit import audio
from ttskit.corpus.table import Skipped, with_provenance
from ttskit.features.mel import PRESETS
from ttskit.quality.checks import CHECKS
from ttskit.quality.report import Finding


def append(folder, text):
    with (folder / "metadata.csv").open("a", encoding="utf-8") as file:
        file.write(text)


def test_a_healthy_corpus_has_no_findings(folder):
    report = tk.audit(folder, mel="hifigan", text="english", format=None, encoding=None)
    assert report.findings == []
    assert report.clean.to_arrow() == report.corpus.to_arrow()
    assert str(report) == "Audit: 5 rows, 0 errors, 0 warnings, 5 usable"


@pytest.mark.slow
def test_the_demo_corpus_has_no_findings():
    assert tk.audit(tk.demo_corpus(), mel="hifigan", text="english").findings == []


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
def test_unreadable_rows_are_findings_on_their_lines(folder):
    append(folder, "\r\n  \r\nf\na|Once more.\ng|Its audio is absent.\n")
    report = tk.audit(folder)
    assert [(f.kind, f.line) for f in report.errors] == [
        ("malformed row", 8),
        ("repeated id", 9),
        ("missing audio", 10),
    ]
    assert str(folder / "wavs" / "g.wav") in report.errors[2].message
    assert str(report).count("line 8") == 1
    assert list(report.clean["id"]) == list("abcde")
    assert tk.audit(report.clean).findings == []


def test_a_corpus_of_only_faults_gives_an_empty_clean_one(folder):
    report = tk.audit(tk.Corpus({"audio": [folder / "x.wav"], "text": [""]}))
    assert found(report) == {("x", "missing audio"), ("x", "empty text")}
    assert {f.file for f in report.findings} == {str(folder / "x.wav")}
    assert tk.audit(report.clean).findings == []


def test_reading_options_need_a_path(folder):
    with pytest.raises(TypeError, match="root= only with a path"):
        tk.audit(tk.read_corpus(folder), root=folder)


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """The sources that are decoded, starting with an empty cache."""
    decode, calls = audio.decode, []
    monkeypatch.setattr(audio, "decode", lambda s, **k: calls.append(s) or decode(s, **k))
    monkeypatch.setenv("TTSKIT_CACHE", str(tmp_path / "cache"))
    return calls


def test_each_clip_is_decoded_once_whatever_the_threads(folder, calls, monkeypatch):
    paths = [folder / "wavs" / f"{name}.wav" for name in "abcdexyz" * 10]
    corpus = tk.Corpus({"id": range(80), "audio": paths, "text": ["Words."] * 80})
    findings = []
    for workers in 4, 1:
        monkeypatch.setenv("TTSKIT_CACHE", str(folder / f"cache{workers}"))
        findings.append(tk.audit(corpus, workers=workers).findings)
        assert sorted(Path(calls.pop()).stem for _ in calls[:]) == list("abcde")
    assert findings[0] == findings[1] != []


def test_a_second_audit_decodes_only_the_audio_that_changed(folder, calls, tmp_path_factory):
    first = tk.audit(folder)
    assert len(calls) == 5
    copy = shutil.copytree(folder / "wavs", tmp_path_factory.mktemp("moved") / "wavs")
    paths = sorted(copy.iterdir())
    moved = first.corpus.with_columns(audio=paths, text=["", *first.corpus["text"][1:]])
    second = tk.audit(moved)
    assert found(second) == {("a", "empty text")} and len(calls) == 5
    np.testing.assert_equal(second.measures, first.measures)

    sf.write(paths[1], np.clip(8 * voice(1.1, 1), -1, 1), RATE)  # of the same size as before
    assert ("b", "clipping") in found(tk.audit(moved))
    assert calls[5:] == [str(paths[1])]


def test_a_clip_that_suits_one_mel_can_be_too_short_for_the_next(tmp_path):
    sf.write(tmp_path / "a.wav", voice(0.07), RATE)
    corpus = tk.Corpus({"audio": [tmp_path / "a.wav"], "text": ["Ah."]})
    assert tk.audit(corpus).errors == []
    assert found(tk.audit(corpus, mel=tk.MelConfig(n_fft=2048))) == {("a", "too short")}


def test_measures_of_a_worked_example(tmp_path):
    sf.write(tmp_path / "a.wav", np.r_[np.zeros(RATE // 2), tone(), np.zeros(2 * RATE)], RATE)
    measures = tk.audit(tk.Corpus({"audio": [tmp_path / "a.wav"], "text": ["Ah."]})).measures
    values = [measures[name][0] for name in ("seconds", "rate", "lead", "tail")]
    assert values == pytest.approx([3.5, RATE, 0.5, 2], abs=0.02)
    assert measures["level"][0] == pytest.approx(20 * np.log10(0.5 / 2**0.5), abs=0.1)


def test_mixed_rates_channels_and_a_streamed_header_are_only_noted(folder):
    wavs = folder / "wavs"
    sf.write(wavs / "a.wav", voice(rate=16_000), 16_000)
    sf.write(wavs / "b.wav", voice(1, 1, 48_000), 48_000)
    sf.write(wavs / "c.wav", np.c_[voice(1, 2), voice(1, 2)], RATE)
    data = (wavs / "d.wav").read_bytes()
    (wavs / "d.wav").write_bytes(data[:40] + (2_000_000_000).to_bytes(4, "little") + data[44:])
    report = tk.audit(folder)
    kinds = ["sample rate", "sample rate", "channels", "streamed header"]
    assert found(report) == set(zip("abcd", kinds))
    assert len(report.clean) == 5


@pytest.mark.parametrize(
    ("kind", "rate", "channels"), [("low rate", 8000, 1), ("channels", 16_000, 2)]
)
def test_a_fault_of_the_whole_corpus_is_one_finding(folder, kind, rate, channels):
    for i, path in enumerate(sorted(folder.glob("wavs/*"))):
        sf.write(path, np.tile(voice(1 + i / 10, i, rate)[:, None], channels), rate)
    report = tk.audit(folder)
    (finding,) = report.findings
    assert (finding.id, finding.kind, finding.file) == ("", kind, str(folder / "metadata.csv"))
    assert finding.message.startswith("5 of 5 clips") and len(report.clean) == 5


@pytest.mark.parametrize("hertz", [60, 440])
@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "FLOAT"])
def test_a_smooth_peak_is_not_clipping(tmp_path, hertz, subtype):
    sf.write(tmp_path / "a.wav", 1.9 * tone(48_000, hertz), 48_000, subtype)
    report = tk.audit(tk.Corpus({"audio": [tmp_path / "a.wav"], "text": ["Ah."]}))
    assert found(report) == {("", "no speech")}


@pytest.mark.parametrize(
    ("text", "tokenizer", "kinds"),
    [
        ("It was in 1984.", "characters", ["digits"]),
        ("It was in 1984.", "english", []),
        pytest.param("It was in 1984.", "phonemes", ["digits"], marks=pytest.mark.slow),
        ("这是在1984年的一个很长的句子", "bytes", ["digits"]),
        ("zhe4 shi4 ma3 ma5", "characters", []),
        ("“Yes,” she said then.", "english", []),
        ("   ", "characters", ["empty text"]),
        ("♪", "english", ["empty text"]),
        ("THIS is the clip, a", "characters", ["repeated text"]),
    ],
)
def test_text(folder, text, tokenizer, kinds):
    for module in ("espeakng_loader", "phonemizer") * (tokenizer == "phonemes"):
        pytest.importorskip(module)
    corpus = tk.read_corpus(folder)
    report = tk.audit(corpus.with_columns(text=[*corpus["text"][:4], text]), text=tokenizer)
    assert found(report) == {("e", kind) for kind in kinds}


@pytest.mark.parametrize(
    ("name", "table", "text", "named"),
    [
        ("symbols", ["_", "HH", "AH0", "L"], "HH AH0 QQ L", "QQ"),
        ("characters", "_n", "n\u0329", "U+0329"),
    ],
)
def test_an_unknown_symbol_is_named(folder, name, table, text, named):
    corpus = tk.read_corpus(folder)[:1].with_columns(text=text)
    (error,) = tk.audit(corpus, text=tk.tokenizer(name, symbols=table)).errors
    assert (error.id, error.kind) == ("a", "unknown symbols")
    assert named in error.message


def test_speakers_may_share_a_text_but_splits_may_not(folder):
    corpus = tk.read_corpus(folder).with_columns(text="The same for all.", speaker=list("vwxyz"))
    assert tk.audit(corpus).findings == []
    report = tk.audit(corpus.with_columns(split=["train"] * 4 + ["val"]))
    assert found(report) == {("e", "split overlap")}


def test_each_speaker_and_language_has_its_own_pace(folder):
    texts = ["a" * 30] * 20 + ["b" * 10] * 10 + ["字" * 5] * 3 + ["a" * 10]
    corpus = tk.Corpus({"id": range(34), "audio": [folder / "wavs/a.wav"] * 34, "text": texts})
    corpus = corpus.with_columns(
        speaker=["quick"] * 20 + ["slow"] * 10 + ["other"] * 3 + ["quick"],
        language=["en"] * 30 + ["zh"] * 3 + ["en"],
    )
    assert [f.id for f in tk.audit(corpus).findings if f.kind == "speaking rate"] == ["33"]


def test_unlisted_audio_is_found_but_not_for_a_selection(folder):
    for name in ("wavs/z.WAV", "wavs/._a.wav", "wavs/notes.txt", "sample.wav"):
        (folder / name).write_bytes(b"")
    (finding,) = tk.audit(folder).findings
    assert (finding.kind, finding.file) == ("unlisted audio", str(folder / "wavs" / "z.WAV"))
    assert tk.audit(tk.read_corpus(folder)[:3]).findings == []


def test_a_whole_unlisted_speaker_is_found(tmp_path):
    for i, name in enumerate("pqr"):
        (tmp_path / name).mkdir()
        sf.write(tmp_path / name / f"{name}.wav", voice(1, i), RATE)
    (tmp_path / "list.txt").write_text("p/p.wav|One word.\nq/q.wav|Two words.\n", encoding="utf-8")
    assert [f.file for f in tk.audit(tmp_path / "list.txt").findings] == [str(tmp_path / "r/r.wav")]


def test_a_function_checks_transcripts_and_the_worst_comes_first(folder):
    heard = iter(
        ["this is the clip A", "This is it", {"text": "Mumbo jumbo is"}, "", "this is a clip"]
    )

    def asr(inputs):
        assert inputs["sampling_rate"] == 16_000
        assert 16_000 <= len(inputs["raw"]) <= 22_400
        return next(heard)

    report = tk.audit(folder, asr=asr, keep=["wrong transcript"])
    assert [f.id for f in report.findings][:3] == ["d", "c", "b"]
    assert "'Mumbo jumbo is'" in report.findings[1].message
    assert report.measures["mismatch"][0] == 0


def test_a_recogniser_does_not_vouch_for_its_own_text(folder):
    def hear(_):
        return "This is the clip."

    def other(_):
        return "This is the clip."

    corpus = tk.read_corpus(folder)[:2].with_columns(text=["", "This is the clip."])
    corpus = tk.transcribe(corpus, hear)
    np.testing.assert_equal(tk.audit(corpus, asr=hear).measures["mismatch"], [np.nan, 0])
    assert tk.audit(corpus, asr=other).measures["mismatch"].tolist() == [0, 0]


def test_a_row_that_the_recogniser_refuses_keeps_its_other_measures(folder):
    def refuse(_):
        raise tk.DataError("It lacks this language.")

    report = tk.audit(folder, asr=refuse, align=True)
    assert found(report) == {("", "not transcribed")} and len(report.clean) == 5
    assert np.isfinite(report.measures["misfit"]).all()


@pytest.mark.parametrize(
    ("text", "heard"), [("abcdefghi", "abcdefghijklm"), ("abcdefghijklm", "abcdefghi")]
)
def test_a_third_too_few_or_too_many_letters_is_a_finding(folder, text, heard):
    report = tk.audit(tk.read_corpus(folder)[:1].with_columns(text=text), asr=lambda _: heard)
    assert report.measures["mismatch"][0] == pytest.approx(4 / 13)
    assert found(report) == {("", "wrong transcript")}


@pytest.mark.slow
def test_whisper_is_told_each_rows_language(folder):
    pytest.importorskip("transformers")
    told = []

    def asr(inputs, generate_kwargs=None):
        told.append(generate_kwargs)
        return "This is the clip"

    config = SimpleNamespace(lang_to_id={"<|de|>": 1, "<|en|>": 2})
    asr.model = SimpleNamespace(generation_config=config)
    tk.audit(tk.read_corpus(folder)[:3].with_columns(language=["de", "en-US", ""]), asr=asr)
    assert told == [{"language": "de"}, {"language": "en"}, None]


@pytest.mark.parametrize("count", [1, 3])
def test_uncut_recordings_point_to_segment_even_if_all_are_long(tmp_path, count):
    paths = [tmp_path / f"{i}.wav" for i in range(count)]
    for i, path in enumerate(paths):
        sf.write(path, voice(31 + i, i, rate=8000), 8000)
    report = tk.audit(tk.Corpus({"audio": paths, "text": list("abc")[:count]}))
    long = [finding for finding in report.findings if finding.kind == "length"]
    assert {finding.id for finding in long} == {str(i) for i in range(count)}
    assert all("tk.segment" in finding.message for finding in long)


def test_a_stretch_that_was_left_out_of_a_recording_is_no_finding(folder):
    stretch = Skipped("a-0", "unscripted", str(folder / "wavs/a.wav"), None, "Music.", 0.0, 0.5)
    corpus = with_provenance(tk.read_corpus(folder), None, [stretch])
    assert list(corpus.skipped) == [stretch]
    assert tk.audit(corpus).findings == []


def test_aligning_names_what_cannot_be_aligned_and_passes_over_other_faults(folder):
    append(folder, "f|Its audio is absent.\n")
    corpus = tk.read_corpus(folder, errors="skip")
    texts = ["Far too many words for a single second of speech.", "", *corpus["text"][2:]]
    report = tk.audit(corpus.with_columns(text=texts), align=True)
    errors = {(f.id, f.kind) for f in report.errors}
    assert errors == {("a", "unalignable"), ("b", "empty text"), ("f", "missing audio")}
    assert np.isfinite(report.measures["misfit"]).tolist() == [0, 0, 1, 1, 1, 0]
    alone = tk.audit(corpus[:1].with_columns(text=texts[0]), align=True)
    assert "too few frames" in alone.errors[0].message
    assert np.isnan(tk.audit(corpus).measures["misfit"]).all()


def test_a_second_audit_aligns_nothing_and_gives_the_same_misfits(folder, calls):
    first = tk.audit(folder, align=True).measures["misfit"]
    calls.clear()
    assert tk.audit(folder, align=True).measures["misfit"].tolist() == first.tolist()
    assert calls == []


@pytest.mark.slow
@given(
    samples=st.integers(0, 5000),
    rate=st.sampled_from([50, 8000, 16_000, RATE, 96_000]),
    gain=st.sampled_from([0, 1e-6, 1, 30, 1e30]),
    text=st.text(max_size=12),
    mel=st.sampled_from(sorted(PRESETS)),
    tokenizer=st.sampled_from(["characters", "bytes", "symbols", "english"]),
)
def test_prepare_accepts_whatever_the_audit_calls_clean(samples, rate, gain, text, mel, tokenizer):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        paths = [Path(folder, f"{name}.wav") for name in "abc"]
        waves = [voice(0.2), voice(0.2), gain * voice()[: min(samples, 2 * rate)]]
        for path, wave, its_rate in zip(paths, waves, [RATE, RATE, rate]):
            sf.write(path, wave, its_rate, "FLOAT")
        corpus = tk.Corpus({"audio": paths, "text": ["One.", text, "Three."]})
        clean = tk.audit(corpus, mel=mel, text=tokenizer).clean
        store = tk.prepare(clean, Path(folder, "store"), mel=mel, text=tokenizer)
        assert all(np.isfinite(store[i]["mel"]).all() for i in range(len(clean)))


@pytest.mark.slow
def test_ten_thousand_findings_stay_readable(folder, monkeypatch):
    monkeypatch.chdir(folder)
    append(folder, "".join(f"gone{i}|Clip number {i}.\n" for i in range(5000)))
    report = tk.audit(folder)
    lines = str(report).splitlines()
    assert lines[0] == "Audit: 5,005 rows, 5,000 errors, 5,000 warnings, 5 usable"
    assert lines[2] == "error: missing audio (5,000)"
    assert lines[3].startswith("  metadata.csv, line 6 (id 'gone0'): ")
    assert lines[6] == "  and 4,997 more"
    assert len(lines) == 13
    assert len(report._repr_html_()) < 5000
    assert "gone4999" in report.to_html()
    saved = json.loads(report.to_json())
    assert saved["kinds"] == {"missing audio": 5000, "digits": 5000}
    assert Finding(**saved["findings"][-1]) == report.findings[-1]


def test_markup_stays_text(folder):
    corpus = tk.read_corpus(folder)[:1].with_columns(id="<script>x</script>")
    report = tk.audit(corpus, asr=lambda _: "<i>y</i>")
    for html in (report.to_html(), report._repr_html_()):
        assert "&lt;script&gt;" in html and "&lt;i&gt;" in html
        assert not re.search("<script|<i>", html)


def test_the_docs_give_each_check_with_its_severity():
    page = (Path(__file__).parents[2] / "docs" / "audit.md").read_text(encoding="utf-8")
    errors, warnings = page.split("## Errors")[1].split("## Warnings")
    for kind, (severity, _) in CHECKS.items():
        assert f"| `{kind}` |" in (errors if severity == "error" else warnings)
