"""`durations="learn"` through `prepare`. The demo corpus's synthesiser knew the true durations."""

import numpy as np
import pytest

import ttskit as tk
from tests.toys import assert_all_same, write_tone
from ttskit.features.durations import hmm

pytestmark = pytest.mark.slow
LEARN = {"text": "symbols", "durations": "learn"}


@pytest.fixture
def speech():
    corpus = tk.demo_corpus()[:24]
    return corpus.with_columns(text=corpus["phonemes"])


@pytest.fixture
def learnt(monkeypatch):
    """The number of clips that each learning was offered."""
    sizes, learn = [], hmm.learn
    monkeypatch.setattr(
        hmm, "learn", lambda pairs, *a: sizes.append(len(pairs)) or learn(pairs, *a)
    )
    return sizes


def test_durations_fill_the_frames_near_the_true_ones_with_or_without_blanks(speech):
    store = tk.prepare(speech, energy=True, **LEARN)
    true = tk.prepare(speech, text="symbols", durations="durations")
    assert [each.sum() for each in store["durations"]] == store.lengths("mel").tolist()
    assert (store.lengths("token_energy") == store.lengths("tokens")).all()
    gaps = [np.cumsum(a - b) for a, b in zip(store["durations"], true["durations"])]
    assert np.median(np.abs(np.concatenate(gaps))) <= 3
    spaced = tk.prepare(speech, text=tk.tokenizer("symbols", blank=True), durations="learn")
    assert spaced[5]["durations"][1::2].tolist() == store[5]["durations"].tolist()


def test_in_its_folder_edits_and_later_rows_move_no_other_durations(speech, out, learnt, computed):
    before = list(tk.prepare(speech[:16], out, **LEARN)["durations"])
    computed()
    texts = speech["text"]
    texts[0] += " ZZ"  # a symbol that the model never saw
    store = tk.prepare(speech.with_columns(text=texts), out, **LEARN)
    assert learnt == [16] and len(computed()) == 1 + 8
    np.testing.assert_equal(list(store["durations"][1:16]), before[1:])
    assert_all_same(tk.prepare(speech[20:], like=store, durations="learn"), store[20:])
    assert learnt == [16]


def test_what_the_cache_holds_changes_no_duration(speech, learnt, tmp_path, monkeypatch):
    for count in (2, 6, 8, 8):
        store = tk.prepare(speech[:count], **LEARN)
    assert learnt == [2, 6, 8]
    monkeypatch.setenv("TTSKIT_CACHE", str(tmp_path / "empty"))
    assert_all_same(store, tk.prepare(speech[:8], **LEARN))


def test_a_clip_with_too_few_frames_is_named(speech, tmp_path):
    short = tk.Corpus(
        {"audio": [write_tone(tmp_path / "short.wav", 0.1)], "text": speech[0]["text"]}
    )
    with pytest.raises(tk.DataError, match="'short'.*too few frames"):
        tk.prepare(speech[:4] + short, **LEARN)
    with pytest.warns(UserWarning, match="1 of 5 rows"):
        assert len(tk.prepare(speech[:4] + short, errors="skip", **LEARN)) == 4
