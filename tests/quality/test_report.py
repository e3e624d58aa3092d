"""A report tells someone who did not run it what to fix first, and where."""

import base64
import io
import json
import re
import tarfile
from html import unescape
from pathlib import Path

import numpy as np
import pytest
import soundfile as sf

import ttskit as tk
from tests.quality.signals import RATE, voice
from ttskit.cli import main


def write_late_clip(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    sf.write(path, np.r_[np.zeros(2 * RATE), voice(1, 5)], RATE)


def write(folder, encoding="utf-8", **files):
    for name, text in files.items():
        (folder / name.replace("_", ".")).write_text(text, encoding=encoding)


def places(report, folder):
    return {
        (f.id, f.kind): (Path(f.file).relative_to(folder).as_posix(), f.line)
        for f in report.findings
    }


def words(page):
    return " ".join(unescape(re.sub(r"<style>.*</style>|<[^>]*>", " ", page, flags=re.S)).split())


@pytest.fixture
def damaged(folder):
    """18 rows: a late clip, 4 healthy ones, a line with no text, and 12 clips that are gone.

    Each of the 12 holds a digit too.
    """
    write_late_clip(folder / "wavs/a.wav")
    with (folder / "metadata.csv").open("a", encoding="utf-8") as file:
        file.write("f\n" + "".join(f"gone{i}|Clip {i}.\n" for i in range(12)))
    return folder


def test_the_page_says_what_was_checked_and_its_counts_add_up(damaged):
    report = tk.audit(damaged, mel="vocos", text="bytes", encoding="utf-8")
    text = words(report.to_html())
    assert f"Audit of {damaged.name} Folder: {damaged} " in text
    assert "Read from: metadata.csv Settings: mel vocos, text bytes, encoding utf-8" in text
    assert "18 in all = 13 unusable + 1 usable with warnings + 4 with no finding" in text
    assert "low rate (1)" in text and "5 of 5 clips" in text
    assert repr(tk.audit(damaged)) == "<Report: 18 rows, 13 errors, 13 warnings, 5 usable>"
    twice = tk.audit(tk.Corpus({"audio": [damaged / "x.wav"], "text": [""]}))
    assert repr(twice) == "<Report: 1 row, 2 errors, 0 warnings, 0 usable, 1 unusable>"


def test_the_page_leads_with_the_largest_error_unfolded(damaged):
    page = tk.audit(damaged).to_html()
    assert re.findall(r'<h2><span class="(\w+)">\w+</span> ([^<]+)', page) == [
        ("error", "missing audio (12)"),
        ("error", "malformed row (1)"),
        ("warning", "digits (12)"),
        ("warning", "long silence (1)"),
    ]
    colours = dict(re.findall(r"\.(error|warning)\{background:(#\w+)", page))
    assert colours["error"] != colours["warning"]
    unfolded = re.sub("<details>.*?</details>", "", page, flags=re.S)
    assert "gone9.wav" in unfolded and "gone11.wav" not in unfolded and "gone11.wav" in page


def test_every_form_gives_a_path_that_opens(damaged, monkeypatch):
    report = tk.audit(damaged)
    files = {damaged / "metadata.csv", damaged / "wavs/a.wav"}
    cells = re.findall(r"</td><td[^>]*>([^<,]*\.(?:csv|wav))[<,]", report.to_html())
    assert {damaged / name for name in cells} == files
    for here in damaged, damaged.parent, damaged / "wavs":
        monkeypatch.chdir(here)
        named = re.findall(r"^  (.+?)(?:, line \d+)? \(id", str(report), re.MULTILINE)
        assert {Path(name).resolve() for name in named} == files
    late = json.loads(report.to_json())["findings"]
    [late] = [finding for finding in late if finding["kind"] == "long silence"]
    assert late["line"] == 1 and late["message"].startswith(str(damaged / "wavs/a.wav"))


def test_the_command_prints_the_summary_and_writes_the_page(damaged, capsys):
    assert main(["audit", str(damaged), "--html", str(damaged / "page.html")]) == 1
    report = tk.audit(damaged)
    assert capsys.readouterr().out == f"{report}\n"
    assert (damaged / "page.html").read_text(encoding="utf-8") == report.to_html()


@pytest.mark.parametrize("option", ["--html", "--json"])
def test_a_file_that_cannot_be_written_stops_the_command_first(folder, capsys, monkeypatch, option):
    monkeypatch.setattr(tk, "audit", None)
    for target, cause in (folder / "nodir/x.html", "there is no folder"), (folder, "is a folder"):
        assert main(["audit", str(folder), option, str(target)]) == 2
        assert cause in capsys.readouterr().err


def played_seconds(page):
    sounds = re.findall(r'src="data:audio/\w+;base64,([^"]+)', page)
    return [sf.info(io.BytesIO(base64.b64decode(sound))).duration for sound in sounds]


def test_the_page_plays_the_worst_clips_of_a_kind_and_gives_every_text(folder):
    ends = [0.4 + i / 20 for i in range(7)]
    texts = [" ".join("1" * i) for i in range(1, 8)]  # the more numbers, the worse
    corpus = tk.Corpus({"id": range(7), "audio": folder / "wavs/a.wav", "end": ends, "text": texts})
    [section] = [s for s in tk.audit(corpus).to_html().split("<section>") if "digits (7)" in s]
    assert played_seconds(section) == pytest.approx(ends[:1:-1], abs=0.01)
    assert re.findall(r'<div dir="auto">(.*?)<', section) == texts[::-1]


def test_a_repeated_id_plays_its_own_audio_and_is_counted_once(folder):
    sf.write(folder / "wavs/b.wav", voice()[: RATE // 2], RATE)
    write(folder, list_csv="id,audio,text\nx,wavs/a.wav,This is it.\nx,wavs/b.wav,The other.\n")
    page = tk.audit(folder / "list.csv").to_html()
    assert "2 in all = 1 unusable + 0 usable with warnings + 1 with no finding" in words(page)
    assert played_seconds(page) == [pytest.approx(0.5, abs=0.01)] and "The other." in page


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_kaldi_findings_are_in_the_file_that_holds_the_fault(folder, encoding):
    write_late_clip(folder / "wavs/d.wav")
    write(
        folder,
        encoding,
        wav_scp="".join(f"{id} wavs/{id}.wav\n" for id in "abcdex"),
        text="x This is a café.\nd This is the clip d.\nc This is the clip 3.\nb This is it.\na\n",
        utt2dur="b 7\n",
    )
    report = tk.audit(folder / "wav.scp", encoding=encoding)
    assert places(report, folder) == {
        ("a", "empty text"): ("text", 5),
        ("b", "declared duration"): ("utt2dur", 1),
        ("c", "digits"): ("text", 3),
        ("d", "long silence"): ("wav.scp", 4),
        ("e", "malformed row"): ("text", None),
        ("x", "missing audio"): ("wav.scp", 6),
    }
    assert f"{folder / 'wavs/d.wav'} (id 'd'): 2.0 s of silence" in str(report)


def test_kaldi_segments_keep_their_places_when_renamed_and_selected(folder):
    write(
        folder,
        wav_scp="gone wavs/x.wav\nr wavs/a.wav\n",
        segments="one r 0 0.5\ntwo r 5 6\nthree gone 0 1\n",
        text="three Three.\ntwo Two.\none\n",
    )
    report = tk.audit(tk.concat({"k": tk.read_corpus(folder / "wav.scp")})[::-1])
    assert sorted((kind, *place) for (_, kind), place in places(report, folder).items()) == [
        ("bad segment", "segments", 2),
        ("empty text", "text", 3),
        ("missing audio", "wav.scp", 1),
    ]


@pytest.mark.parametrize(("sounds", "texts"), [("wav48/p1", "txt/p1"), ("p1", "p1")])
def test_without_a_manifest_a_finding_is_at_the_audio_or_its_text(tmp_path, sounds, texts):
    write_late_clip(tmp_path / sounds / "a.wav")
    sf.write(tmp_path / sounds / "b.wav", voice(), RATE)
    (tmp_path / texts).mkdir(parents=True, exist_ok=True)
    write(tmp_path / texts, a_txt="Gate 9.")
    report = tk.audit(tmp_path)
    assert places(report, tmp_path) == {
        ("a", "long silence"): (f"{sounds}/a.wav", None),
        ("a", "digits"): (f"{texts}/a.txt", None),
        ("b", "malformed row"): (f"{sounds}/b.wav", None),
    }
    advice = "beside it" if sounds == texts else str(tmp_path / texts / "b.txt")
    assert advice in report.errors[0].message


def test_a_finding_in_a_tar_is_at_the_tar_and_names_the_member(tmp_path):
    write_late_clip(tmp_path / "a.wav")
    write(tmp_path, a_txt="Gate 9.", b_txt="No audio.")
    with tarfile.open(tmp_path / "shard.tar", "w") as tar:
        for name in "a.wav", "a.txt", "b.txt":
            tar.add(tmp_path / name, name)
    findings = tk.audit(tmp_path / "shard.tar").findings
    assert {f.file for f in findings} == {str(tmp_path / "shard.tar")}
    members = {f.kind: re.search(r"#(\S+):", f.message)[1] for f in findings}
    assert members == {"malformed row": "b.txt", "long silence": "a.wav", "digits": "a.txt"}
