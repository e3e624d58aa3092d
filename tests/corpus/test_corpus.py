import pickle

import numpy as np
import pyarrow as pa
import pytest
import soundfile
import torch

import ttskit as tk
from ttskit.corpus.table import origin, where


@pytest.fixture
def corpus(tmp_path):
    """Clips a, b and c, of 0.5, 1 and 1.5 s, on lines 1, 3 and 4."""
    (tmp_path / "wavs").mkdir()
    for halves, id in enumerate("abc", 1):
        soundfile.write(tmp_path / "wavs" / f"{id}.wav", np.full(4000 * halves, 0.25), 8000)
    (tmp_path / "metadata.csv").write_bytes(b"a|One.\n\nb|<b>x</b>\nc|$x^$\n")
    return tk.read_corpus(tmp_path)


def test_a_row_is_a_dict(corpus, tmp_path):
    blank = {"speaker": "", "language": "", "start": None, "end": None}
    row = {"id": "a", "audio": str(tmp_path / "wavs" / "a.wav"), "text": "One."} | blank
    assert corpus[0] == corpus[np.int64(-3)] == next(iter(corpus)) == row
    assert corpus.columns == tuple(row) == tuple(corpus.to_arrow().column_names)


def test_selections_remember_their_lines(corpus, tmp_path):
    for key in [False, True, True], corpus["id"] != "a", [1, -1], slice(1, None):
        assert corpus[key]["id"].tolist() == ["b", "c"]
        assert where(corpus[key], 0) == f"{tmp_path / 'metadata.csv'}, line 3 (id 'b')"
    assert len(corpus[[]]) == len(corpus[[]]["seconds"]) == 0


@pytest.mark.parametrize(
    "key, error, message",
    [
        (3, IndexError, "Row 3 is out of range: there are 3"),
        ([0, -4], IndexError, "Row -4"),
        ([True, False], IndexError, "2 entries, but there are 3"),
        ([0.5], TypeError, "float64"),
        (["a"], TypeError, "Select with"),
        ("txt", KeyError, "id, audio, text"),
    ],
)
def test_bad_selections(corpus, key, error, message):
    with pytest.raises(error, match=message):
        corpus[key]


def test_seconds_come_from_the_manifest_the_segment_or_the_header(corpus):
    assert corpus["seconds"].tolist() == [0.5, 1, 1.5] and "seconds" not in corpus.columns
    assert corpus[::-1]["seconds"].tolist() == [1.5, 1, 0.5]
    cut = corpus.with_columns(start=[None, 0.25, 0.5], end=[None, None, 0.75])
    assert cut["seconds"].tolist() == [0.5, 0.75, 0.25]
    declared = corpus.with_columns(seconds=[9, None, np.nan])
    assert declared["seconds"].tolist() == [9, 1, 1.5]
    assert declared.with_columns(audio=corpus["audio"][::-1])["seconds"].tolist() == [1.5, 1, 0.5]


def test_it_is_immutable(corpus):
    corpus["seconds"][0] = corpus["text"][0] = 0
    corpus.with_columns(text="other")
    assert (corpus["seconds"][0], corpus["text"][0]) == (0.5, "One.")


def test_load_audio(corpus):
    wave, rate = corpus.with_columns(start=0.25, end=0.5).load_audio(1)
    assert (wave.dtype, rate, wave.tolist()) == (np.float32, 8000, [0.25] * 2000)
    assert len(corpus.load_audio(1, sample_rate=16000)[0]) == 16000


@pytest.mark.parametrize("content, cause", [(None, "no audio"), (b"", "empty"), (b"x", "decoded")])
def test_bad_audio_names_its_line_and_path(corpus, tmp_path, content, cause):
    path = tmp_path / "wavs" / "b.wav"
    path.unlink() if content is None else path.write_bytes(content)
    for use in (lambda: corpus.load_audio(1)), (lambda: corpus["seconds"]):
        with pytest.raises(tk.DataError, match=rf"csv, line 3 \(id 'b'\).*{cause}") as caught:
            use()
        assert str(path) in str(caught.value)
    assert "some audio cannot be read" in corpus._repr_html_()


def test_columns_of_lists_and_vectors(corpus):
    vectors = np.arange(6, dtype=np.float32).reshape(3, 2)
    more = corpus.with_columns(voice=vectors, durations=[[1], [2, 3], np.array([4])], take=7)
    more = pickle.loads(pickle.dumps(more[1:]))
    assert (more[0]["voice"], more[0]["durations"], more[0]["take"]) == ([2, 3], [2, 3], 7)
    assert more["voice"].dtype == np.float32 and more["voice"].tolist() == [[2, 3], [4, 5]]
    assert [row.tolist() for row in more["durations"]] == [[2, 3], [4]]


@pytest.mark.parametrize(
    "columns, message",
    [
        ({"text": ["x"]}, "'text' has 1 values for 3 rows"),
        ({"start": "soon"}, "'start' needs values"),
        ({"take": [1, "x", 2]}, "'take' needs values"),
        ({"id": ["x", "y", "x"]}, "Duplicate id 'x'.*line 1 and .*line 4"),
    ],
)
def test_bad_columns(corpus, columns, message):
    with pytest.raises(tk.DataError, match=message):
        corpus.with_columns(**columns)


def test_joining(corpus):
    joined = corpus[1:] + tk.Corpus({"id": ["z"], "text": ["Zed."], "take": [2]})
    assert [(row["id"], row["take"]) for row in joined] == [("b", None), ("c", None), ("z", 2)]
    assert [origin(joined[::-1], i)[1] for i in range(3)] == [None, 4, 3]
    with pytest.raises(tk.DataError, match="Duplicate id 'c'"):
        joined + corpus[2:]


def test_made_from_columns_a_table_or_a_frame(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    columns = {"audio": ["a.1.wav"], "text": ["One."], "speaker": [7]}
    made = tk.Corpus(columns)
    assert list(made[0].values())[:4] == ["a.1", str(tmp_path / "a.1.wav"), "One.", "7"]
    assert tk.Corpus(pa.table(columns))[0] == tk.Corpus(made.to_arrow())[0] == made[0]
    with pytest.raises(tk.DataError, match="'audio' or a 'text' column"):
        tk.Corpus({"words": ["One."]})
    assert tk.Corpus(pytest.importorskip("pandas").DataFrame(columns))[0] == made[0]


def test_a_changed_row_loses_what_was_derived_from_it():
    derived = {"raw_text": "2", "mismatch": 0.5, "phonemes": "T UW", "durations": [[3, 4]] * 2}
    corpus = tk.Corpus({"id": ["a", "b"], "audio": "a.wav", "text": "Two", **derived})

    def after(**columns):
        changed = corpus.with_columns(**columns)
        assert changed[0] == corpus[0] | {name: changed[0][name] for name in columns}
        return [changed[1][name] for name in derived]

    assert after(text=["Two", "Ten"]) == ["", None, "", None]
    assert after(text=["Two", "Ten"], raw_text="10") == ["10", None, "", None]
    assert after(text=["Two", "T UW"]) == ["", None, "T UW", [3, 4]]
    assert after(start=[0, 0.5]) == ["2", None, "T UW", None]
    assert after(audio="moved.wav", speaker="ann") == ["2", 0.5, "T UW", [3, 4]]


def test_it_shows_itself_with_text_as_text(corpus, tmp_path):
    assert repr(corpus.with_columns(speaker="ann")) == "<Corpus: 3 utterances, 1 speaker>"
    html = corpus._repr_html_()
    assert "&lt;b&gt;x" in html and "mathjax_ignore" in html and str(tmp_path) not in html


def test_rows_with_no_ids_are_named_as_a_reader_names_them():
    segments = tk.Corpus({"audio": "talk.wav", "start": [0, 1.5], "end": [1.5, 2]})
    assert segments["id"].tolist() == ["talk-0.000", "talk-1.500"]
    files = tk.Corpus({"audio": ["x/p/a.wav", "x/q/a.wav", "x/q/b.wav", None]})
    assert files["id"].tolist()[:3] == ["p/a", "q/a", "b"]


def test_rows_with_neither_ids_nor_audio_keep_their_ids_when_one_is_dropped():
    ids = tk.Corpus({"text": ["One.", "Two.", "Six.", "Six."]})["id"].tolist()
    assert tk.Corpus({"text": ["Six.", "Two."], "take": 2})["id"].tolist() == [ids[2], ids[1]]
    assert ids[3] == f"{ids[2]}-2"


@pytest.mark.parametrize("times", [{"start": 2, "end": 1}, {"start": -1}, {"end": 0}])
def test_times_that_are_no_segment(corpus, times):
    with pytest.raises(tk.DataError, match="id 'a'.*no segment"):
        tk.Corpus({"id": "a", "audio": "a.wav"} | times)
    with pytest.raises(tk.DataError, match="line 1.*no segment"):
        corpus.with_columns(**times)


def test_a_tensor_selects_a_row(corpus):
    assert corpus[torch.tensor(1)]["id"] == "b"
