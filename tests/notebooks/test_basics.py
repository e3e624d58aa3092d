"""Notebooks 0 to 5, used as their prose invites."""

import numpy as np
import pytest
import soundfile

import ttskit as tk
from tests.notebooks.conftest import CellError, run_forwards_then_backwards
from ttskit.features.mel import PRESETS

# Real corpora that differ in what the tour must draw: a path, its root= and its rows.
CORPORA = [
    ("librispeech", None, 9),
    ("common_voice/en", None, 8),
    ("kaldi/ami_segments", None, 2),
    ("filelists/vits/vctk_with_audio.txt", "vctk/VCTK-Corpus/wav48", 5),
]


def test_the_tour_runs_twice_on_other_parameters(undrawn, tmp_path):
    tk.demo_corpus()[:12].write(tmp_path / "mine.csv")
    tour = undrawn("00", CORPUS="mine.csv", MAX_FRAMES=1500)
    run_forwards_then_backwards(tour)
    assert tour.value("max(rows * frames for rows, frames, _ in shapes)") <= 1500


@pytest.mark.parametrize(("path", "root", "rows"), CORPORA, ids=[case[0] for case in CORPORA])
def test_the_tour_takes_real_corpora(undrawn, data, path, root, rows):
    tour = undrawn("00", CORPUS=str(data / path), ROOT=root and str(data / root))
    tour.run_cells()
    assert tour.value("sum(shape[0] for shape in shapes)") == rows


def test_the_tour_takes_one_clip_of_63_seconds(undrawn, tmp_path):
    demo = tk.demo_corpus()[:30]
    wave = np.concatenate([demo.load_audio(i)[0] for i in range(30)])[: 63 * 22_050]
    (tmp_path / "mine").mkdir()
    soundfile.write(tmp_path / "mine/a.wav", wave, 22_050)
    (tmp_path / "mine/a.txt").write_text(" ".join(demo["text"][:18]), encoding="utf-8")
    tour = undrawn("00", CORPUS="mine", MAX_FRAMES=1000)
    assert "1 batch of 1 row" in tour.run_cells()
    assert tour.value("shapes") == [(1, 63 * 22_050 // 256, 80)]


def test_the_tour_says_why_no_row_is_usable(undrawn, tmp_path):
    (tmp_path / "list.txt").write_text("DUMMY/a.wav|One.\nDUMMY/b.wav|Two.\n", encoding="utf-8")
    with pytest.raises(CellError, match=r"(?s)AssertionError: .*ROOT.*missing audio \(2\)"):
        undrawn("00", CORPUS="list.txt").run_cells()


def test_the_audit_runs_twice_and_carries_on_from_the_readers_own_decisions(undrawn, tmp_path):
    audit = undrawn("01")
    run_forwards_then_backwards(audit)
    assert audit.value("as_shipped")
    exported = tmp_path / "outputs/audit/clean"
    before = set(tk.read_corpus(exported)["id"])

    # One more rejection, and a correction with a digit.
    audit.run("r = explorer.review; r.reject('clip03'); r.correct('clip01', '1')")
    audit.run_cells(audit.find("reviewed.export"))
    after = tk.read_corpus(exported)
    assert before - set(after["id"]) == {"clip03"} and after[0]["text"] == "1"
    assert not (exported / "wavs/clip03.wav").exists()


def test_the_audit_takes_one_more_rejection_in_its_own_list(undrawn):
    audit = undrawn("01")
    cell = audit.find("rejected = ")
    audit.cells[cell] = audit.cells[cell].replace('"clip21"]', '"clip21", "clip30"]')
    assert "33 clips are exported" in audit.run_cells(0, audit.find("reviewed.export") + 1)


def test_the_features_run_twice_and_every_preset_can_be_the_secret(undrawn):
    features = undrawn("02")
    run_forwards_then_backwards(features)
    assert set(features.value("presets")) == set(PRESETS)
    start, stop = features.find('secret = "tacotron2"'), features.find("culprit = ") + 1
    for name in PRESETS:
        features.run(features.cells[start].replace("tacotron2", name))
        assert f"{name}, with the peak scaled to 0.95" in features.run_cells(start + 1, stop)


def test_collating_runs_twice(undrawn):
    run_forwards_then_backwards(undrawn("03"))


def test_bucketing_runs_twice_and_its_sliders_draw_at_their_ends(undrawn):
    bucketing = undrawn("04")
    run_forwards_then_backwards(bucketing)
    for values in (1000, "random", 1), (1000, "bucketed", 0), (16_000, "sorted", 1):
        assert "padding" in bucketing.run(f"print(draw{values}.axes[0].get_title())")


def test_feeding_runs_twice(undrawn):
    feeding = undrawn("05")
    feeding.cells[0] += "\nplan = [rows[:2] for rows in plan[:8]]"  # a shorter race
    run_forwards_then_backwards(feeding)
