import numpy as np
import pytest

import ttskit as tk
from ttskit.corpus.table import where


def corpus(speaker, **columns):
    return tk.Corpus({"id": ["1", "2"], "text": ["a", "b"], "speaker": speaker, **columns})


def test_ids_get_a_prefix_and_columns_are_pooled():
    both = tk.concat({"a": corpus("ann", score=[1, 2]), "b": corpus("bo", language="de")})
    assert isinstance(both, tk.Corpus)
    assert [(r["id"], r["source"], r["score"], r["language"]) for r in both] == [
        ("a_1", "a", 1, ""),
        ("a_2", "a", 2, ""),
        ("b_1", "b", None, "de"),
        ("b_2", "b", None, "de"),
    ]


def test_an_earlier_source_is_kept():
    inner = tk.concat({"a": corpus("ann", source="web")})
    row = tk.concat({"none": corpus("bo")[:0], "all": inner})[0]
    assert (row["id"], row["source"]) == ("all_a_1", "all")
    assert (row["inner_source"], row["inner_inner_source"]) == ("a", "web")


@pytest.mark.parametrize(("speaker", "named"), [("7", "the speaker '7'"), ("", "rows with no")])
def test_a_speaker_in_both_is_a_warning(speaker, named):
    with pytest.warns(UserWarning, match=f"'a' and 'b' both have {named}"):
        tk.concat({"a": corpus(speaker), "b": corpus(speaker)})


@pytest.mark.parametrize("given", [{}, [corpus("ann")], {"a": "folder"}])
def test_anything_else_is_refused_with_the_way(given):
    with pytest.raises(TypeError, match="corpora by name"):
        tk.concat(given)


def test_real_corpora_keep_their_lines_and_can_be_balanced(data):
    english = tk.read_corpus(data / "ljspeech/LJSpeech-1.1")
    spanish = tk.read_corpus(data / "css10_es").with_columns(speaker="tux")  # declares seconds
    both = tk.concat({"lj": english, "es": spanish})
    assert both["seconds"].sum() == pytest.approx(132.078 + 18.75, abs=0.01)
    assert "transcript.txt, line 2" in where(both, 21)
    weights = tk.balance(both, "source", shares={"lj": 0.7, "es": 0.3})
    np.testing.assert_allclose(weights, [0.035] * 20 + [0.1] * 3)
