import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ttskit as tk
from tests.toys import tone_corpus
from ttskit.quality.review import Review

V1 = Path(__file__).parent.parent / "fixtures" / "v1" / "review.json"
ROWS = {"id": ["a", "b", "007", "d", "e"], "text": ["1", "2", "3", "4", "5"]}


def saved(decisions, version=1):
    return json.dumps({"format": "ttskit review", "version": version, "decisions": decisions})


def test_a_file_of_format_1_opens():
    reviewed = Review(V1).apply(tk.Corpus(ROWS))
    assert reviewed["id"].tolist() == ["a", "007", "d", "e"]
    assert reviewed["text"].tolist() == ["1", "Un café, s’il vous plaît.", "Four.", "5"]


def test_decisions_are_written_in_format_1(tmp_path):
    review = Review(tmp_path / "new folder" / "review.json")
    review.reject("a")
    review.keep("a")
    review.reject("b")
    review.correct("007", "Un café, s’il vous plaît.")
    review.correct("d", "Four.")
    review.keep("d")
    review.reject("e")
    review.forget("e")
    assert review.path.read_bytes() == V1.read_bytes()
    assert repr(review) == "<Review: 2 kept, 1 rejected, 2 corrected>"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    path = tmp_path / "review.json"
    path.write_text(V1.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    assert Review(path).decisions == Review(V1).decisions


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "not valid JSON.*line 1"),
        (saved({"a": {"verdict": "keep"}})[:-5], "not valid JSON"),
        ('[{"id": "a"}]', "not a review file"),
        ('{"version": 1, "decisions": {}}', "not a review file"),
        (saved({}, version=2), "format 2, and this ttskit reads format 1"),
        (saved({"a": {"verdict": "rejected"}}), "id 'a'.*'keep' or 'reject'"),
        (saved({"a": {"txet": "One."}}), "id 'a'"),
        (saved({"a": "reject"}), "id 'a'"),
        (saved({"a": {"text": "\ud800"}}), "id 'a'"),
    ],
)
def test_a_damaged_or_newer_file_is_refused_and_left_alone(tmp_path, content, cause):
    path = tmp_path / "review.json"
    opened_before = Review(path)
    path.write_text(content, encoding="utf-8")
    for action in (lambda: Review(path), lambda: opened_before.reject("b")):
        with pytest.raises(tk.DataError, match=f"review.json.*{cause}"):
            action()
    assert path.read_text(encoding="utf-8") == content


@pytest.mark.parametrize(("id", "text"), [("a", " "), ("a", None), (7, "Seven.")])
def test_a_faulty_correction_is_refused(tmp_path, id, text):
    with pytest.raises(tk.DataError, match="not a decision"):
        Review(tmp_path / "review.json").correct(id, text)
    assert not (tmp_path / "review.json").exists()


def test_a_mistyped_path_does_not_pass_for_an_empty_review(tmp_path):
    with pytest.raises(tk.DataError, match="reveiw.json does not exist"):
        Review(tmp_path / "reveiw.json").apply(tk.Corpus(ROWS))


def test_reviewers_who_share_a_file_lose_nothing(tmp_path):
    reviews = [Review(tmp_path / "review.json") for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: reviews[i % 4].reject(str(i)), range(24)))
    assert reviews[0].apply(tk.Corpus({"text": ["x"] * 25}))["id"].tolist() == ["24"]


def test_a_failed_write_keeps_the_old_decisions(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    review = Review(tmp_path / "review.json")
    review.reject("a")
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        review.reject("b")
    assert review.decisions == Review(review.path).decisions == {"a": {"verdict": "reject"}}


def test_a_report_loses_its_errors_unless_they_are_overruled(tmp_path):
    corpus = tone_corpus(tmp_path, 4).with_columns(id=list("abcd"))
    report = tk.audit(corpus.with_columns(text=["One.", "", "", ""]))
    review = Review(tmp_path / "review.json")
    review.correct("b", "Two.")
    review.keep("d")
    assert review.apply(report)["id"].tolist() == ["a", "b", "d"]


def test_a_script_needs_no_widgets():
    script = (
        "import sys, ttskit as tk; from ttskit.quality.review import Review;"
        f"assert len(Review(sys.argv[1]).apply(tk.Corpus({ROWS}))) == 4;"
        "assert not {'ipywidgets', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, V1], check=True)


WORDS = st.sampled_from(["a", "b", "verdict", "text", "keep", "reject"]) | st.text(max_size=3)
VALUES = st.recursive(
    st.none() | st.floats() | WORDS, lambda x: st.lists(x) | st.dictionaries(WORDS, x), max_leaves=6
)


@given(st.binary() | st.builds(saved, VALUES, st.just(1) | VALUES).map(str.encode))
def test_any_file_gives_a_corpus_or_a_data_error(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "fuzzed.json"
    path.write_bytes(content)
    try:
        assert set(Review(path).apply(tk.Corpus(ROWS))["id"]) <= set(ROWS["id"])
    except tk.DataError as error:
        assert "fuzzed.json" in str(error)
