import itertools
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ttskit as tk
from tests.support import need_model
from ttskit.features.durations import CTCAligner, read_textgrid
from ttskit.features.durations.ctc import _best_path, _spell

VOCABULARY = {"<pad>": 0, "|": 1, "A": 2, "B": 3, "E": 4}


@given(st.lists(st.integers(1, 2), min_size=1, max_size=3), st.integers(1, 6), st.integers(0, 99))
def test_the_path_is_the_best_of_all_that_spell_the_labels(labels, steps, seed):
    scores = np.random.default_rng(seed).normal(size=(steps, 3))
    totals = [
        scores[range(steps), path].sum()
        for path in itertools.product(range(3), repeat=steps)
        if [label for label, _ in itertools.groupby(path) if label] == labels
    ]
    path, total = _best_path(scores, labels, 0)
    assert total == pytest.approx(max(totals, default=-np.inf))
    if totals:
        heard = [labels[state // 2] if state % 2 else 0 for state in path]
        assert scores[range(steps), heard].sum() == pytest.approx(total)


def test_spelling_skips_punctuation_and_accents():
    assert _spell("\"Ab, é'7.", VOCABULARY) == ([2, 3, 1, 4, -1, 1], [1, 2, 3, 5, 7, 8])
    assert _spell(["<pad>", "a", "<pad>", "b", "_"], VOCABULARY) == ([2, 3], [1, 3])


@pytest.mark.parametrize("symbols", [["HH", "AH0"], ["@HH", "@B"], "привет", "..."])
def test_symbols_that_the_model_lacks_are_named(symbols):
    with pytest.raises(tk.DataError, match="cannot spell"):
        _spell(symbols, VOCABULARY)


def test_an_overlong_clip_is_refused_before_the_model_loads():
    with pytest.raises(tk.DataError, match="120 s, not 121.00 s"):
        CTCAligner("no such model").align("a", np.zeros(121_000), 1000)


@pytest.fixture(scope="module")
def aligner():
    return CTCAligner(need_model("facebook/wav2vec2-base-960h"))


@pytest.mark.slow
def test_word_boundaries_are_near_the_real_textgrids(data, aligner):
    corpus = tk.read_corpus(data / "ljspeech/LJSpeech-1.1")[[1, 3, 7]]
    store, errors = tk.prepare(corpus, text="english", durations=aligner), []
    for item in (store[i] for i in range(3)):
        assert item["durations"].sum() == len(item["mel"]) and item["durations"].min() >= 0
        times = np.cumsum([0, *item["durations"]]) * 256 / 22_050
        words = re.finditer("[a-z]+", store.tokenizer.decode(item["tokens"]))
        tier = read_textgrid(data / f"ljspeech/TextGrid/LJSpeech/{item['id']}.TextGrid")["words"]
        truth = [(start, end) for start, end, word in tier if word]
        errors += list(abs(times[np.array([word.span() for word in words])] - truth).flat)
    assert np.median(errors) <= 0.03


@pytest.mark.slow
@pytest.mark.parametrize("text", ["Nobody would say this sentence here.", "Too long. " * 40])
def test_a_wrong_transcript_is_named(aligner, text):
    with pytest.raises(tk.DataError, match="does not match the text"):
        aligner.align(text, *tk.demo_corpus().load_audio(1))


@pytest.mark.slow
def test_a_model_saved_in_half_precision_aligns_alike(aligner, tmp_path):
    from transformers import AutoModelForCTC, AutoProcessor

    AutoModelForCTC.from_pretrained(aligner.model).half().save_pretrained(tmp_path)
    AutoProcessor.from_pretrained(aligner.model).save_pretrained(tmp_path)
    clip = tk.demo_corpus()[1]["text"], *tk.demo_corpus().load_audio(1)
    expected = aligner.align(*clip)
    assert CTCAligner(str(tmp_path)).align(*clip) == pytest.approx(expected, abs=0.021)
