"""Every form of `prepare(durations=...)`, end to end."""

import itertools
import pickle

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st

import ttskit as tk
from tests.features.durations.test_textgrid import textgrid
from ttskit.features.durations import from_attention, open_timings


def tone_corpus(folder, seconds=1, **columns):
    """Return one clip, `a`, with the text "abc". A second has 87 frames under `tacotron2`."""
    t = np.arange(seconds * 22_050) / 22_050
    soundfile.write(folder / "clip.wav", 0.5 * np.sin(2 * np.pi * 440 * t), 22_050)
    return tk.Corpus({"id": ["a"], "audio": [str(folder / "clip.wav")], "text": ["abc"], **columns})


def stored(corpus, durations, mel="tacotron2", **options):
    return tk.prepare(corpus, mel=mel, durations=durations, **options)[0]["durations"].tolist()


def write_grid(path, intervals):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textgrid(intervals), encoding="utf-8")


def test_every_form_of_array_keeps_the_zero(tmp_path):
    right = [40, 0, 47]
    corpus = tone_corpus(tmp_path, frames=[right], cell=["[40, 0, 47]"], spaced=["40 0 47"])
    np.save(tmp_path / "a.npy", right)
    attention = torch.eye(3).repeat_interleave(torch.tensor(right), dim=0).requires_grad_()
    forms = ["frames", "cell", "spaced", {"a": right}, [right], np.array([right]), [attention]]
    for form in [*forms, tmp_path, str(tmp_path)]:
        assert stored(corpus, form) == right


@pytest.mark.parametrize(
    ("given", "repaired"),
    [
        ([40, 46, 0], [40, 47, 0]),
        ([40, 48, 0], [40, 47, 0]),
        ([40, 48, 1], [40, 47, 0]),
        ([28.6, 28.6, 29.8], [29, 28, 30]),
    ],
)
def test_rounding_is_repaired(tmp_path, given, repaired):
    assert stored(tone_corpus(tmp_path), [given]) == repaired


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ([30, 30, 0], "sum to 60 frames, but the mel has 87"),
        ([30, 30], "sum to 60 frames, but the mel has 87"),
        ([20, 20, 20, 27], "4 durations for 3 tokens"),
        ([50, -3, 40], "negative: -3"),
        ([50, np.nan, 37], "not finite"),
        ([], "empty"),
        (None, "No durations"),
        ("a b c", "not an array of numbers"),
        (87, r"shape \(\)"),
        (np.ones((2, 87, 3)), r"shape \(2, 87, 3\)"),
        (np.ones((3, 87)), r"\(frames, tokens\)"),
    ],
)
def test_a_real_mismatch_names_the_clip_and_the_cause(tmp_path, given, cause):
    with pytest.raises(tk.DataError, match=f"(?s)'a'.*{cause}"):
        stored(tone_corpus(tmp_path), {"a": given})


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ([[1], [2]], "2 arrays for 1 rows"),
        (True, "True"),
        ("nowhere", "neither 'learn', 'ctc', a column"),
    ],
)
def test_a_bad_source_is_named(tmp_path, spec, cause):
    with pytest.raises(tk.DataError, match=cause):
        stored(tone_corpus(tmp_path), spec)


@pytest.mark.parametrize(
    "content", [b"", b"\x93NUMPY\x01\x00\x08\x00{'a': (\n", pickle.dumps([40, 0, 47])]
)
def test_a_broken_or_pickled_array_is_named(tmp_path, content):
    (tmp_path / "a.npy").write_bytes(content)
    with pytest.raises(tk.DataError, match="a.npy holds no usable durations"):
        stored(tone_corpus(tmp_path), tmp_path)


def test_blanks_take_no_time_unless_given_some(tmp_path):
    corpus, text = tone_corpus(tmp_path), tk.tokenizer("characters", blank=True)
    assert stored(corpus, [[40, 7, 40]], text=text) == [0, 40, 0, 7, 0, 40, 0]
    assert stored(corpus, [[1, 40, 1, 3, 1, 40, 1]], text=text) == [1, 40, 1, 3, 1, 40, 1]


@pytest.mark.parametrize(("mel", "frames"), [("hifigan", 258), ("tacotron2", 259)])
def test_a_hundred_short_phones_do_not_drift(tmp_path, mel, frames):
    write_grid(tmp_path / "x/a.TextGrid", [(i * 0.03, i * 0.03 + 0.03, "AH0") for i in range(100)])
    ends = np.cumsum(stored(tone_corpus(tmp_path, 3), tmp_path, mel, text="symbols"))
    assert ends[-1] == frames
    assert abs(ends - np.arange(1, 101) * 0.03 * 22_050 / 256).max() < 1


def test_changed_durations_are_stored_again(tmp_path):
    corpus = tone_corpus(tmp_path)
    for boundary, expected in [(0.5, [43, 44]), (0.2, [17, 70])]:
        write_grid(tmp_path / "clip.textgrid", [(0, boundary, "A"), (boundary, 1, "B")])
        assert stored(corpus, tmp_path, text="symbols") == expected


def test_missing_double_and_foreign_textgrids_are_named(tmp_path):
    corpus = tone_corpus(tmp_path)
    for name, cause in [
        ("b", "0 files named a.TextGrid"),
        ("p/a", "end at 1.500 s, but the audio lasts 1.000 s"),
        ("q/a", "2 files named a.TextGrid"),
    ]:
        write_grid(tmp_path / f"{name}.TextGrid", [(0, 1.5, "A")])
        with pytest.raises(tk.DataError, match=cause):
            stored(corpus, tmp_path, text="symbols")
    timing = open_timings(tmp_path, corpus.with_columns(id=["q/a"])).read(0)
    assert pickle.loads(pickle.dumps(timing)).symbols == ["A"]


@given(st.integers(1, 6), st.integers(1, 4), st.integers(0, 99))
def test_attention_gives_the_heaviest_forward_path(frames, tokens, seed):
    attention = np.random.default_rng(seed).random((frames, tokens))
    paths = itertools.combinations_with_replacement(range(tokens), frames)
    best = max(paths, key=lambda path: attention[range(frames), path].sum())
    assert from_attention(attention).tolist() == np.bincount(best, minlength=tokens).tolist()


@pytest.mark.slow
def test_real_textgrids_with_pitch_and_energy(data):
    pytest.importorskip("parselmouth")
    corpus = tk.read_corpus(data / "ljspeech/LJSpeech-1.1")
    grids = data / "ljspeech/TextGrid"
    store = tk.prepare(corpus, text="symbols", durations=grids, pitch=True, energy=True)
    assert store.lengths("tokens").sum() == 1469
    assert store.tokenizer.decode(store[0]["tokens"]).startswith("P R IH1 N T IH0 NG sp")
    items = [store[i] for i in range(len(store))]
    for item in items:
        assert item["durations"].sum() == len(item["mel"]) == len(item["pitch"])
        assert len(item["durations"]) == len(item["tokens"]) == len(item["token_energy"])
    phones = np.array(store.tokenizer.symbols)[np.concatenate([item["tokens"] for item in items])]
    pitch = np.concatenate([item["token_pitch"] for item in items])
    assert 180 < np.median(pitch[np.char.endswith(phones, "1")]) < 260  # a woman's stressed vowels


@pytest.mark.parametrize(("mel", "frames"), [("tacotron2", 11_384), ("hifigan", 11_364)])
def test_fastspeechs_published_alignments(data, mel, frames):
    corpus = tk.read_corpus(data / "ljspeech/LJSpeech-1.1")
    arrays = [np.load(data / f"ljspeech/alignments/{i}.npy") for i in range(20)]
    store = tk.prepare(corpus, mel=mel, text="english", durations=arrays)
    durations = np.concatenate([store[i]["durations"] for i in range(20)])
    assert (len(durations), durations.sum()) == (2073, frames)
    assert abs(durations - np.concatenate(arrays)).sum() == 11_384 - frames
