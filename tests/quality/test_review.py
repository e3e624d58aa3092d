import json
import shutil
import subprocess
import sys
import wave
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

import ttskit as tk
from tests.toys import tone_corpus
from ttskit.quality.review import Review

FIXTURES = Path(__file__).parent.parent / "fixtures"
V1 = FIXTURES / "v1" / "review.json"
ROWS = {"id": ["a", "b", "007", "d", "e"], "text": ["1", "2", "3", "4", "5"]}


def saved(decisions, version=1):
    return json.dumps({"format": "ttskit review", "version": version, "decisions": decisions})


def test_a_file_of_format_1_opens():
    reviewed = Review(V1).apply(tk.Corpus(ROWS))
    assert reviewed["id"].tolist() == ["a", "007", "d", "e"]
    assert reviewed["text"].tolist() == ["1", "Un café, s’il vous plaît.", "Four.", "5"]


def test_the_last_word_on_each_part_stands(tmp_path):
    review = Review(tmp_path / "new folder" / "review.json")
    review.reject("a")
    review.keep("a")
    review.reject("b")
    review.correct("007", "Un café, s’il vous plaît.")
    review.correct("d", "Four.")
    review.keep("d")
    review.reject("e")
    review.forget("e")
    assert review.decisions == Review(review.path).decisions == Review(V1).decisions
    assert repr(review) == "<Review: 2 kept, 1 rejected, 2 corrected>"


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    path = tmp_path / "review.json"
    path.write_text(V1.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    assert Review(path).decisions == Review(V1).decisions


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "line 1: not valid JSON"),
        (saved({"a": {"verdict": "keep"}})[:-5], "not valid JSON"),
        ('[{"id": "a"}]', "not a review file"),
        ('{"version": 1, "decisions": {}}', "not a review file"),
        (saved({}, version=4), "format 4, and this ttskit reads formats 1 to 3"),
        (saved({}, version=3), "not a review file"),
        (saved([{"verdict": "keep"}], 3), "no valid id and clip"),
        (saved([{"id": "a", "clip": {"hash": "1", "end": "2"}}], 3), "no valid id and clip"),
        (saved([{"id": "a", "verdict": "kept"}], 3), "id 'a'.*'keep' or 'reject'"),
        (saved([{"id": "a", "start": None, "clip": {"hash": "1"}}], 3), "id 'a'.*not a segment"),
        (saved({"a": {"start": 1}}, 2), "id 'a': start=1 and end=nan are not a segment"),
        (saved({"a": {"start": 2, "end": 1}}, 2), "id 'a'.*not a segment"),
        (saved({"a": {"start": "1,5", "end": "2"}}, 2), "id 'a'.*as numbers"),
        (saved({"a": {"start": 0, "end": 10**400}}, 2), "id 'a'.*not a segment"),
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
    assert reviews[0].apply(tk.Corpus({"id": range(25), "text": "x"}))["id"].tolist() == ["24"]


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
    soundfile.write(corpus[3]["audio"], np.zeros(8000), 8000)  # "silent audio"
    report = tk.audit(corpus.with_columns(text=["One.", "", "", "Four."]))
    review = Review(tmp_path / "review.json")
    review.correct("b", "Two.")
    review.keep("d")
    assert review.apply(report)["id"].tolist() == ["a", "b", "d"]


def test_a_row_without_sound_or_words_cannot_be_kept(tmp_path):
    corpus = tone_corpus(tmp_path, 4).with_columns(id=list("abcd"), text=["One.", "", "", ""])
    Path(corpus[0]["audio"]).unlink()
    keep = {"verdict": "keep"}
    decisions = {"a": keep, "b": keep, "c": {"text": "..."}, "d": keep | {"text": "Four."}}
    (tmp_path / "review.json").write_text(saved(decisions), encoding="utf-8")
    review = Review(tmp_path / "review.json")
    with pytest.warns(UserWarning, match="Left out 2 kept rows.*'a'"):
        assert review.apply(tk.audit(corpus))["id"].tolist() == ["d"]
    with pytest.raises(tk.DataError, match="no letter or digit"):
        review.correct("b", "...")


def test_a_speakers_name_is_stored_and_follows_a_new_cut(tmp_path):
    soundfile.write(tmp_path / "talk.wav", np.arange(32_000, dtype=np.int16), 8000)
    rows = {"audio": tmp_path / "talk.wav", "speaker": "who", "text": "Hm."}
    corpus = tk.Corpus(rows | {"id": ["a", "b"], "start": [0, 2], "end": [2, 4]})
    review = Review(tmp_path / "review.json")
    review.name_speaker("a", "Zoë")
    assert Review(review.path).apply(corpus)["speaker"].tolist() == ["Zoë", "who"]
    anew = tk.Corpus(rows | {"start": [0, 1, 2.05], "end": [1, 2.05, 4]})
    assert review.apply(anew)["speaker"].tolist() == ["Zoë", "Zoë", "who"]
    assert repr(review).endswith("1 named>")
    for name in " ", None, 7:
        with pytest.raises(tk.DataError, match="not a decision"):
            review.name_speaker("b", name)


def test_a_correction_clears_only_errors_of_the_text(tmp_path):
    corpus = tone_corpus(tmp_path, 4).with_columns(id=list("abcd"), text=["", "", "Three.", ""])
    soundfile.write(corpus[1]["audio"], np.zeros(8000), 8000)
    Path(corpus[2]["audio"]).unlink()
    report, review = tk.audit(corpus), Review(tmp_path / "review.json")
    for id in "abc":
        review.correct(id, "Typed.")
    review.cut("d", 0.0, 0.1)
    assert review.apply(report)["id"].tolist() == ["a"]


def test_a_cut_clears_only_errors_of_the_times(tmp_path):
    corpus = tone_corpus(tmp_path, 2).with_columns(id=list("ab"), start=0.0, end=500.0)
    report, review = tk.audit(corpus), Review(tmp_path / "review.json")
    review.cut("a", 0.0, 0.1)
    review.correct("b", "Typed.")
    assert len(report.clean) == 0 and review.apply(report)["id"].tolist() == ["a"]


def test_a_cut_moves_the_audio_and_drops_what_was_measured_on_the_old_one(tmp_path):
    ramp = np.arange(32_000, dtype=np.int16)
    soundfile.write(tmp_path / "talk.wav", ramp, 8000)
    rows = {"id": list("abc"), "audio": tmp_path / "talk.wav", "text": "Hm.", "take": [7, 8, 9]}
    rows |= {"start": [0, 1, None], "end": [1, 2, None], "seconds": [1, 1, 4]}
    corpus = tk.Corpus(rows | {"mismatch": [0.1, 0.2, 0.3], "durations": [[86], [86], [344]]})
    review = Review(tmp_path / "review.json")
    review.cut("b", np.float32(0.75), 2.5)
    review.cut("c", 3, 4)  # a whole file becomes a segment
    review.cut("of another split", 0, 1)
    reviewed = Review(review.path).apply(corpus)
    names = "start", "end", "seconds", "mismatch", "durations", "take"
    assert [[row[name] for name in names] for row in reviewed] == [
        [0, 1, 1, 0.1, [86], 7],
        [0.75, 2.5, 1.75, None, None, 8],
        [3, 4, 1, None, None, 9],
    ]
    np.testing.assert_array_equal(reviewed.load_audio(1)[0] * 2**15, ramp[6000:20_000])
    assert corpus["end"][1] == 2 and repr(review).endswith("0 corrected, 3 cut>")
    store = tk.prepare(corpus)
    assert tk.prepare(review.apply(store)).lengths("mel").tolist() == [86, 150, 86]
    with pytest.raises(tk.DataError, match="id 'b'.*durations"):
        tk.prepare(reviewed.with_columns(text="m"), durations="durations")


def test_a_cut_that_is_no_segment_is_refused(tmp_path):
    review = Review(tmp_path / "review.json")
    review.keep("a")
    review.cut("b", 0.5, 2)
    decisions = {"a": {"verdict": "keep"}, "b": {"start": 0.5, "end": 2}}
    for start, end in (2, 2), (-1, 2), (0, np.inf), (None, None), ("0", "1"):
        with pytest.raises(tk.DataError, match="id 'b'.*not a segment"):
            review.cut("b", start, end)
    assert Review(review.path).decisions == decisions


def test_a_decision_adds_one_line_and_reads_nothing(tmp_path, monkeypatch):
    """This is why the time for n decisions grows as n, and not as its square."""
    review = Review(tmp_path / "review.json")
    review.reject("0")
    with monkeypatch.context() as patch:
        patch.delattr("json.loads")
        patch.delattr("os.replace")
        for n in range(1, 30):
            review.reject(str(n))
    lines = json.loads(review.path.read_bytes())["decisions"]
    assert lines == [{"id": str(n), "verdict": "reject"} for n in range(30)]


def test_an_edit_by_hand_between_two_decisions_is_kept(tmp_path):
    review = Review(tmp_path / "review.json")
    review.reject("a")
    review.path.write_text(saved([{"id": "a", "verdict": "keep"}], 3), encoding="utf-8-sig")
    review.reject("b")
    assert Review(review.path).decisions == {"a": {"verdict": "keep"}, "b": {"verdict": "reject"}}


@pytest.mark.parametrize("old", [V1, FIXTURES / "v2/review.json"], ids=["1", "2"])
def test_an_old_file_loses_nothing_when_it_is_upgraded(tmp_path, old):
    decisions = json.loads(old.read_bytes())["decisions"]
    review = Review(shutil.copy(old, tmp_path))
    corpus = tone_corpus(tmp_path, 2).with_columns(id=["a", "e"])
    first = list(review.apply(corpus))
    assert json.loads(review.path.read_bytes())["version"] == 3
    assert Review(review.path).decisions == decisions
    assert list(Review(review.path).apply(corpus)) == first


def test_a_file_of_format_3_opens_and_finds_its_clips_under_other_ids(tmp_path):
    """Its clips are the seconds of talk.wav, which holds 4 s of a ramp."""
    with wave.open(str(tmp_path / "talk.wav"), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(np.arange(32_000, dtype="<i2").tobytes())
    rows = {"id": list("wxyz"), "audio": tmp_path / "talk.wav", "text": "Hm."}
    corpus = tk.Corpus(rows | {"start": [0, 1, 2, 3], "end": [1, 2, 3, 4]})
    reviewed = Review(shutil.copy(FIXTURES / "v3/review.json", tmp_path)).apply(corpus)
    assert [(row["id"], row["text"], row["start"], row["end"]) for row in reviewed] == [
        ("w", "Un café.", 0.25, 1.5),
        ("y", "Hm.", 2, 3),
        ("z", "By id.", 3, 4),
    ]
    assert reviewed["speaker"].tolist() == ["", "", "Ann"]


@pytest.mark.slow
def test_a_script_needs_no_widgets():
    script = (
        "import sys, ttskit as tk; from ttskit.quality.review import Review;"
        f"assert len(Review(sys.argv[1]).apply(tk.Corpus({ROWS}))) == 4;"
        "assert not {'ipywidgets', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, V1], check=True)


WORDS = st.sampled_from(
    ["a", "b", "verdict", "text", "keep", "reject", "start", "end", "id", "clip"]
)
WORDS |= st.text(max_size=3)
VALUES = st.recursive(
    st.none() | st.floats() | WORDS, lambda x: st.lists(x) | st.dictionaries(WORDS, x), max_leaves=6
)


@given(st.binary() | st.builds(saved, VALUES, st.integers(1, 3) | VALUES).map(str.encode))
def test_any_file_gives_a_corpus_or_a_data_error(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "fuzzed.json"
    path.write_bytes(content)
    try:
        assert set(Review(path).apply(tk.Corpus(ROWS))["id"]) <= set(ROWS["id"])
    except tk.DataError as error:
        assert "fuzzed.json" in str(error)
