import sys

import numpy as np
import pytest

import ttskit as tk

COLUMNS = {
    "id": ["x", "y", "z"],
    "text": ["aab", "a e\u0301", "ab"],
    "speaker": ["ann", "<bo>", "ann"],
    "seconds": [900.0, 3600.0, 1800.0],
}


@pytest.fixture(params=["corpus", "store"])
def table(request, tmp_path):
    columns = COLUMNS | {"score": [1, 2, 3], "durations": [[1], [2, 3], [4]]}
    if request.param == "corpus":
        return tk.Corpus(columns)
    return tk.write_store(tmp_path, [dict(zip(columns, row)) for row in zip(*columns.values())])


def test_the_figures_whole_and_by_speaker(table):
    found = table.describe()
    keys = ["clips", "hours", "shortest", "median", "longest", "symbols", "distinct"]
    assert found.whole == dict(zip(keys, [3, 1.75, 900, 1800, 3600, 8, 4]))
    assert list(found.speakers.items()) == [
        ("<bo>", dict(zip(keys, [1, 1.0, 3600, 3600, 3600, 3, 3]))),
        ("ann", dict(zip(keys, [2, 0.75, 900, 1350, 1800, 5, 2]))),
    ]
    rarest = [(" ", 1, "y"), ("é", 1, "y"), ("b", 2, "x"), ("a", 4, "x")]
    assert [tuple(row.values()) for row in found.rarest] == rarest


def test_it_shows_itself(table):
    found = table.describe()
    assert "'é' U+00E9" in repr(found) and "<bo>" in repr(found)
    assert "&lt;bo&gt;" in found._repr_html_() and "1.750" in found._repr_html_()


def test_a_selection_is_described_alone(table):
    assert table[[1]].describe().whole["hours"] == 1
    assert repr(table[:0].describe()).split() == ["speaker", "clips", "(all)", "0"]


def test_many_speakers_are_cut_short():
    speakers = [f"{i:0128}" for i in range(30)]
    found = tk.Corpus({"text": ["a"] * 30, "speaker": speakers}).describe()
    assert len(found.speakers) == 30 and "10 more" in repr(found)
    assert max(map(len, repr(found).splitlines())) < 80


def test_real_corpora_give_their_known_figures(data):
    found = tk.read_corpus(data / "librispeech/LibriSpeech").describe()
    assert found.whole["hours"] * 3600 == pytest.approx(34.995) and len(found.speakers) == 4
    assert sum(speaker["clips"] for speaker in found.speakers.values()) == 9


def test_a_stores_symbols_are_its_tokens_without_blanks():
    corpus = tk.demo_corpus()[:2].with_columns(text=["AH B AH", "AH"])
    store = tk.prepare(corpus, text=tk.tokenizer("symbols", blank=True), mel=None)
    assert [(r["symbol"], r["count"]) for r in store.describe().rarest] == [("B", 1), ("AH", 3)]


def test_a_store_of_bare_ids(tmp_path):
    store = tk.write_store(tmp_path, [{"tokens": [5, 5]}, {"tokens": [5, 7]}])
    assert store.describe().whole == {"clips": 2, "symbols": 4, "distinct": 2}
    assert store.describe().rarest[0] == {"symbol": 7, "count": 1, "example": 1}


def test_missing_audio_is_named_and_the_text_still_counted(tmp_path):
    found = tk.Corpus({"audio": [tmp_path / "gone.wav"], "text": ["ab"]}).describe()
    assert found.whole == {"clips": 1, "symbols": 2, "distinct": 2}
    assert "gone.wav" in repr(found) and "gone.wav" in found._repr_html_()
    assert "audio" not in repr(tk.Corpus({"text": ["ab"]}).describe())


def test_to_pandas_has_all_but_the_arrays(table):
    pytest.importorskip("pandas")
    frame = table[1:].to_pandas()
    assert frame[list(COLUMNS)].to_dict("list") == {k: v[1:] for k, v in COLUMNS.items()}
    assert "durations" not in frame
    assert table[1:][frame["score"] > 2]["id"].tolist() == ["z"]  # its masks select rows


def test_to_pandas_measures_a_corpus_and_gives_a_stores_lengths():
    pytest.importorskip("pandas")
    corpus = tk.demo_corpus()[:2].with_columns(xvector=np.ones((2, 4)), words=[["a"], ["b", "c"]])
    waves = [corpus.load_audio(i) for i in range(2)]
    store = tk.prepare(corpus)
    for frame in (corpus.to_pandas(), store.to_pandas()):
        np.testing.assert_allclose(frame["seconds"], [len(w) / r for w, r in waves], atol=1e-3)
        assert not {"mel", "tokens", "xvector"} & set(frame)
        assert list(map(list, frame["words"])) == [["a"], ["b", "c"]]
    assert frame["mel_lengths"].tolist() == [len(item["mel"]) for item in store]


def test_to_pandas_names_its_library(table, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ModuleNotFoundError, match="pip install pandas"):
        table.to_pandas()


def test_a_row_is_found_by_its_id(table):
    assert table[table.index("y")]["speaker"] == "<bo>"
    assert table[::-1].index("x") == 2 and table[[1, 1]].index("y") == 0
    assert table[table.index(np.array(["z", "x"]))]["id"].tolist() == ["z", "x"]
    with pytest.raises(KeyError, match="No row has the id 'y.wav'. The ids look like 'x'"):
        table.index(["x", "y.wav"])
