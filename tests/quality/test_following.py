"""A decision belongs to the sound that it was made on, whatever happens to ids and files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile as sf

import ttskit as tk
from tests.quality.signals import voice

pytestmark = pytest.mark.filterwarnings("error:review.json")
RATE = 8000
TEXTS = ["Won.", "Two.", "Three."]


def clips(folder, sentences=(100, 110, 120), texts=TEXTS, ids="abc"):
    folder.mkdir()
    paths = [folder / f"{id}.wav" for id in ids]
    for path, clip in zip(paths, sentences):
        sf.write(path, voice(1, clip, RATE), RATE)
    return tk.Corpus({"id": list(ids), "audio": paths, "text": texts})


def rows(corpus):
    return [(row["id"], row["text"], row["start"], row["end"]) for row in corpus]


@pytest.fixture
def corpus(tmp_path):
    return clips(tmp_path / "first")


@pytest.fixture
def review(corpus, tmp_path):
    """A review that has been applied to `corpus`: a is corrected, b rejected and c cut."""
    review = tk.Review(tmp_path / "review.json")
    review.correct("a", "One.")
    review.reject("b")
    review.cut("c", 0.25, 0.75)
    review.apply(corpus)
    return tk.Review(review.path)


REVIEWED = [("a", "One.", None, None), ("c", "Three.", 0.25, 0.75)]


def test_decisions_follow_moved_files_and_new_ids(corpus, review, tmp_path):
    shutil.move(tmp_path / "first", tmp_path / "moved")
    moved = corpus.with_columns(audio=sorted((tmp_path / "moved").iterdir()))
    assert rows(review.apply(moved)) == REVIEWED
    assert review.apply(tk.concat({"x": moved}))["id"].tolist() == ["x_a", "x_c"]
    shifted = moved[1:].with_columns(id=["a", "b"])  # as when rows are numbered and one is dropped
    assert rows(review.apply(shifted)) == [("b", "Three.", 0.25, 0.75)]


def test_applying_twice_changes_nothing(corpus, review):
    assert rows(review.apply(review.apply(corpus))) == REVIEWED


def test_an_export_is_not_cut_again(corpus, review, tmp_path):
    exported = review.apply(corpus).export(tmp_path / "out")
    with pytest.warns(UserWarning, match="withheld from 1 row .0 left out.*'c'.*0.25.*not applied"):
        again = review.apply(exported)
    assert again["seconds"].tolist() == [1, 0.5] and again["text"].tolist() == ["One.", "Three."]


def test_after_denoising_only_the_cut_is_withheld(review, tmp_path):
    with pytest.warns(UserWarning, match="withheld from 1 row"):
        denoised = review.apply(clips(tmp_path / "denoised", (101, 111, 121)))
    assert rows(denoised) == [("a", "One.", None, None), ("c", "Three.", None, None)]


@pytest.mark.parametrize("first_texts", [TEXTS, ""], ids=["transcribed", "not transcribed"])
def test_two_corpora_with_the_same_ids_keep_their_own_decisions(tmp_path, first_texts):
    first = clips(tmp_path / "first", texts=first_texts)
    second = clips(tmp_path / "second", (20, 21, 22), ["Red.", "", ""])
    review = tk.Review(tmp_path / "review.json")
    review.correct("b", "Too.")
    review.reject("c")
    before = rows(review.apply(first))
    with pytest.warns(UserWarning, match="withheld from 2 rows"):
        assert rows(review.apply(second)) == rows(second)
    review.correct("b", "Green.")
    review.keep("c")
    assert review.apply(second)["text"].tolist() == ["Red.", "Green.", ""]
    assert rows(review.apply(first)) == before and before[-1][:2] == ("b", "Too.")


def test_rejecting_a_repeat_never_rejects_the_copy_that_stays(tmp_path):
    corpus = clips(tmp_path / "clips", (100, 100, 120), ["One.", "One.", "Two."])
    review = tk.Review(tmp_path / "review.json")
    review.reject("b")
    reviewed = review.apply(corpus)
    assert reviewed["id"].tolist() == review.apply(reviewed)["id"].tolist() == ["a", "c"]
    with pytest.warns(UserWarning, match="withheld from 2 rows"):  # either copy could be b
        assert len(review.apply(corpus.with_columns(id=list("xyz")))) == 3


def test_a_decision_waits_for_its_split_and_for_audio_that_is_away(corpus, tmp_path):
    review = tk.Review(tmp_path / "review.json")
    review.cut("c", 0.25, 0.75)
    review.apply(corpus[:2])
    (tmp_path / "first").rename(tmp_path / "away")
    review.apply(corpus)
    (tmp_path / "away").rename(tmp_path / "first")
    assert rows(review.apply(corpus))[2] == REVIEWED[1]


def test_an_old_review_of_parquet_rows_without_ids_applies_and_survives_a_dropped_row(
    corpus, tmp_path
):
    def read(rows):
        cells = [
            {"audio": {"bytes": Path(r["audio"]).read_bytes()}, "text": r["text"]} for r in rows
        ]
        pq.write_table(pa.Table.from_pylist(cells), tmp_path / "train.parquet")
        return tk.read_corpus(tmp_path / "train.parquet")

    old = {"format": "ttskit review", "version": 1, "decisions": {"train-1": {"text": "Too."}}}
    (tmp_path / "review.json").write_text(json.dumps(old), encoding="utf-8")
    review = tk.Review(tmp_path / "review.json")
    assert review.apply(read(corpus))["text"].tolist() == ["Won.", "Too.", "Three."]
    assert review.apply(read(corpus[1:]))["text"].tolist() == ["Too.", "Three."]


def test_a_later_decision_by_id_adds_to_the_earlier_one(corpus, review):
    review.reject("a")
    review.keep("a")
    review.forget("c")
    assert review.decisions == {
        "a": {"text": "One.", "verdict": "keep"},
        "b": {"verdict": "reject"},
    }
    assert rows(review.apply(corpus)) == [REVIEWED[0], ("c", "Three.", None, None)]


def test_a_file_that_cannot_be_written_still_applies(corpus, tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError("Read-only file system")

    review = tk.Review(tmp_path / "review.json")
    review.reject("b")
    monkeypatch.setattr("os.replace", refuse)
    assert review.apply(corpus)["id"].tolist() == ["a", "c"]


@pytest.fixture
def cut(tmp_path):
    """Give a function that cuts one recording at `(start, end, text)`s, as `segment` names them."""
    sf.write(tmp_path / "talk.wav", voice(30, rate=RATE), RATE)

    def cut(*segments):
        start, end, text = zip(*segments)
        return tk.Corpus({"audio": tmp_path / "talk.wav", "start": start, "end": end, "text": text})

    return cut


def test_a_rejection_follows_the_clips_that_overlap_it_by_four_fifths(cut, tmp_path):
    review = tk.Review(tmp_path / "review.json")
    review.reject("talk-10.000")
    review.apply(cut((0, 10, "A."), (10, 20, "B, C."), (20, 30, "D.")))
    halves = cut((0, 10.05, "A."), (10.05, 15, "B,"), (15, 21, "C."), (21, 30, "D."))
    assert review.apply(halves)["text"].tolist() == ["A.", "D."]
    assert review.apply(cut((0, 19, "A. B, C."), (20, 30, "D.")))["text"].tolist() == ["D."]
    with pytest.warns(UserWarning, match="withheld from 2 rows .0 left out"):
        assert len(review.apply(cut((0, 15, "A. B,"), (15, 30, "C. D.")))) == 2


def test_a_correction_that_cannot_follow_keeps_its_clips_out_until_they_are_reviewed(cut, tmp_path):
    review = tk.Review(tmp_path / "review.json")
    review.correct("talk-10.000", "Be, see.")
    review.apply(cut((0, 10, "A."), (10, 20, "B, C."), (20, 30, "D.")))
    nudged = cut((0, 10.3, "A."), (10.3, 20, "B, C."))
    assert review.apply(nudged)["text"].tolist() == ["A.", "Be, see."]

    shorter = cut((0, 10, "A."), (10, 15, "B,"), (15, 20, "C."), (20, 30, "D."))
    with pytest.warns(UserWarning, match="2 left out.*corrected to 'Be, see.'"):
        assert review.apply(shorter)["text"].tolist() == ["A.", "D."]
    review.correct("talk-10.000", "Be,")
    review.keep("talk-15.000")
    assert review.apply(shorter)["text"].tolist() == ["A.", "Be,", "C.", "D."]


@pytest.mark.parametrize("format", ["ljspeech", "csv"])
def test_a_correction_leaves_nothing_of_the_old_text(corpus, review, tmp_path, format):
    derived = {"raw_text": ["W1n.", "2.", "3."], "phonemes": ["w ɒ n", "t u", "θ ɹ i"]}
    reviewed = review.apply(corpus.with_columns(**derived, mismatch=[0.5, 0, 0]))
    assert not reviewed[0]["phonemes"] and np.isnan(reviewed["mismatch"]).all()
    assert reviewed[1]["phonemes"] == "θ ɹ i"
    plain = review.apply(corpus.with_columns(raw_text=derived["raw_text"]))
    plain.export(tmp_path / "out", format=format)
    written = (tmp_path / "out/metadata.csv").read_text(encoding="utf-8")
    assert "One." in written and "3." in written and "W" not in written
