import json
import re
import subprocess
import sys

import numpy as np
import pytest
import soundfile

import ttskit as tk
from tests.support import child_env
from tests.toys import write_tone
from ttskit import audio
from ttskit.cli import main

READINGS = "sonnet.mp3", "rights_en.mp3"


@pytest.mark.slow
def test_demo_takes_real_clips_to_batches(data, capsys):
    assert main(["demo", str(data / "ljspeech/LJSpeech-1.1"), "--max-frames", "20000"]) == 0
    printed = capsys.readouterr().out
    assert "20 clips, 0.04 hours" in printed and re.search(r"Batches +1 of", printed)
    # One batch, as long as the longest clip's 856 frames, holds 11,364 real frames.
    assert f"{1 - 11_364 / (20 * 856):.1%}" in printed


@pytest.fixture
def folder(tmp_path):
    write_tone(tmp_path / "wavs/a.wav")
    (tmp_path / "metadata.csv").write_bytes("a|Café.\n".encode("cp1252"))
    return tmp_path


def test_audit_sets_its_status_and_writes_reports(folder, capsys):
    assert main(["audit", str(folder), "--encoding", "cp1252"]) == 0
    (folder / "metadata.csv").write_bytes(b"a|One.\nb|Two.\n")
    capsys.readouterr()
    assert main(["audit", str(folder), "--html", str(folder / "report.html"), "--json"]) == 1
    findings = json.loads(capsys.readouterr().out)["findings"]
    assert [(f["id"], f["line"]) for f in findings if f["severity"] == "error"] == [("b", 2)]
    assert b"b.wav" in (folder / "report.html").read_bytes()


def test_audit_applies_a_review_that_exists(folder, capsys):
    (folder / "metadata.csv").write_bytes(b"a|One.\nb|Two.\n")
    command, review = ["audit", str(folder), "--json"], folder / "review.json"
    assert main([*command, "--review", str(review)]) == 2
    assert "no review at" in capsys.readouterr().err
    tk.Review(review).reject("b")
    assert main(command) == 1 and "missing audio" in capsys.readouterr().out
    assert main([*command, "--review", str(review)]) == 0
    assert "missing audio" not in capsys.readouterr().out


def test_audit_keeps_each_kind_that_is_named(folder, capsys):
    write_tone(folder / "wavs/b.wav")  # so neither has speech, and b repeats a
    (folder / "metadata.csv").write_bytes(b"a|One.\nb|Two.\n")
    command = ["audit", str(folder), "--json", "--keep", "no speech"]
    for more, clean in ([], 1), (["--keep", "repeated audio"], 2):
        assert main([*command, *more]) == 0
        assert json.loads(capsys.readouterr().out)["clean"] == clean
    assert main([*command, "--keep", "repeated"]) == 2
    assert "repeated audio" in capsys.readouterr().err


@pytest.mark.slow
def test_a_failure_is_one_message_and_status_2(folder):
    command = [sys.executable, "-m", "ttskit", "demo", str(folder)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and done.stderr.count("\n") == 1 and "line 1" in done.stderr


def test_columns_may_be_listed_and_a_wrong_encoding_is_one_message(folder, capsys):
    (folder / "list.txt").write_bytes(b"Ann says hello.|wavs/a.wav|ann\n")
    assert main(["audit", str(folder / "list.txt"), "--columns", "text,audio,speaker"]) == 0
    assert "1 usable" in capsys.readouterr().out
    assert main(["audit", str(folder / "list.txt"), "--encoding", "utf9"]) == 2
    assert re.fullmatch("ttskit: encoding=.utf9. is unknown.*\n", capsys.readouterr().err)


@pytest.mark.slow
def test_cut_takes_a_real_reading_to_a_piper_folder(data, tmp_path, capsys):
    [subtitles] = (data / "recordings").rglob("*.srt")
    command = ["cut", str(data / "recordings/sonnet.mp3"), str(tmp_path / "voice")]
    command += ["--text", str(subtitles), "--format", "piper"]
    assert main([*command, "--max-seconds", "4"]) == 0
    kept, printed = tk.read_corpus(tmp_path / "voice"), capsys.readouterr().out
    assert kept.load_audio(0)[1] == 22_050 and max(kept["seconds"]) <= 4
    assert f"Kept  {kept['seconds'].sum() / 60:6.1f} min  clips: {len(kept)}" in printed
    assert re.search(r"Lost +0.\d min  [a-z ]+: \d+\n +sonnet.mp3, [\d.]+ to", printed)
    assert main(command) == 2 and "not empty" in capsys.readouterr().err
    command[1:3] = ["absent.mp3", str(tmp_path / "other")]  # options are checked first
    for options, name in (["--val", "2"], "val="), (["--format", "styletts2"], "language"):
        assert main([*command, *options]) == 2 and name in capsys.readouterr().err


@pytest.mark.slow
def test_cut_by_a_script_needs_no_model_and_counts_each_speaker(data, tmp_path):
    folder = data / "recordings"
    waves = [audio.load(str(folder / name), sample_rate=16_000)[0] for name in READINGS]
    soundfile.write(tmp_path / "talk.wav", np.concatenate(waves), 16_000)
    texts = [(folder / name).with_suffix(".txt").read_text("utf-8") for name in READINGS]
    (tmp_path / "talk.txt").write_text("\n".join(texts), "utf-8")
    code = "import sys, ttskit.cli as c; c.main(sys.argv[1:]); print('transformers' in sys.modules)"
    options = [
        "cut",
        "talk.wav",
        "voice",
        "--text",
        "talk.txt",
        "--format",
        "piper",
        "--speakers=2",
    ]
    run = [sys.executable, "-c", code, *options]
    printed = subprocess.check_output(run, cwd=tmp_path, env=child_env(), encoding="utf-8")
    kept = tk.read_corpus(tmp_path / "voice")
    assert printed.endswith("False\n") and kept["seconds"].sum() > 140
    for speaker, word in ("speaker_1", "rights"), ("speaker_2", "thy"):
        own = kept[kept["speaker"] == speaker]
        assert f"{own['seconds'].sum() / 60:.1f} min  {speaker}: {len(own)}\n" in printed
        assert word in " ".join(own["text"]).split()


@pytest.mark.slow
def test_cut_exports_only_what_the_audit_finds_clean(tmp_path, capsys):
    demo, folder = tk.demo_corpus(), tmp_path / "takes"
    folder.mkdir()
    for i in range(7):
        wave, rate = demo.load_audio(i % 6)  # the last take is a copy of the first
        soundfile.write(folder / f"{i}.wav", np.pad(wave, rate), rate)
    assert main(["cut", str(folder), str(tmp_path / "voice"), "--min-seconds", "0.5"]) == 0
    assert "min  repeated audio: 1\n" in capsys.readouterr().out
    assert sorted(path.name[0] for path in tmp_path.glob("voice/*/*.wav")) == list("012345")


@pytest.mark.slow
def test_cut_keeps_clips_within_the_trainers_limit(data, tmp_path):
    [subtitles] = (data / "recordings").rglob("*.srt")
    longest = {}
    for format in "csv", "xtts":
        command = ["cut", str(data / "recordings/sonnet.mp3"), str(tmp_path / format)]
        command += ["--text", str(subtitles), "--format", format, "--min-seconds", "10"]
        assert main(command) == 0
        longest[format] = max(
            soundfile.info(p).duration for p in tmp_path.glob(f"{format}/*/*.wav")
        )
    assert longest["xtts"] <= 255_995 / 22_050 < longest["csv"] <= 15


def test_cut_names_the_kept_clips_that_need_a_look(tmp_path, capsys):
    wave, rate = tk.demo_corpus().load_audio(0)
    soundfile.write(tmp_path / "talk.wav", np.stack([np.pad(wave, rate)] * 2, 1), rate)
    label = f"1\t{1 + len(wave) / rate}\tChapter 12 begins with these words.\n"
    (tmp_path / "labels.txt").write_text(label, encoding="utf-8")
    command = ["cut", str(tmp_path / "talk.wav"), str(tmp_path / "voice"), "--min-seconds", "1"]
    assert main([*command, "--text", str(tmp_path / "labels.txt")]) == 0
    [clip] = (tmp_path / "voice").rglob("*.wav")
    printed = capsys.readouterr().out
    assert f"Check digits: 1, such as {clip.stem}\n      The text has the number 12" in printed
    assert "Check channels" not in printed  # the recording is stereo, but the clips are not


def test_a_failure_says_how_to_pass_the_argument_that_it_advises(folder, capsys):
    assert main(["demo", str(folder)]) == 2
    assert re.search("encoding=.*name=value is written --name value", capsys.readouterr().err)
    assert main(["demo", str(folder), "--encoding", "cp1252"]) == 0
    assert "1 clip, " in capsys.readouterr().out


def test_paths_and_texts_are_printed_as_they_are(folder, capsys):
    assert main(["audit", str(folder / "my root=5")]) == 2
    assert "my root=5" in capsys.readouterr().err
    (folder / "metadata.csv").write_bytes(b"a|One.\nb root=5|Two.\n")
    for options in [], ["--json"]:
        assert main(["audit", str(folder), *options]) == 1
        printed = capsys.readouterr().out
        assert "b root=5.wav" in printed and "--root" not in printed
