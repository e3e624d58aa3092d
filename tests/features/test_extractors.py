import threading

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset

import ttskit as tk
from tests.toys import assert_all_same, assert_same, write_tone


@pytest.fixture
def corpus(tmp_path):
    """Clips of 8, 12 and 16 frames."""
    paths = [write_tone(tmp_path / f"f{n}.wav", n * 256 / 22_050) for n in (8, 12, 16)]
    return tk.Corpus({"audio": paths, "text": "a"})


def frame_numbers(wave):
    return torch.arange(len(wave) // 256)


def test_numbers_vectors_and_sequences_reach_batches(corpus):
    features = {
        "samples": tk.Feature(len, sample_rate=11_025),
        "vector": tk.Feature(lambda wave: [0.5] * 12),
        "number": tk.Feature(frame_numbers, axis="frames", pad=-1),
    }
    store = tk.prepare(corpus, features=features)
    [batch] = tk.Loader(store, batch_size=3, pad_to=5, shuffle=False)
    assert batch["samples"].tolist() == [1024, 1536, 2048] and batch["vector"].shape == (3, 12)
    assert batch["number"][0].tolist() == [*range(8)] + [-1] * 12
    # The vector is as long as this clip's frames, and stays so from a store or from a list.
    for items in (store[1:2], [store[1]]):
        assert [tk.collate(items, pad_to=5)[k].shape[1] for k in ("vector", "number")] == [12, 15]
    plain, options = [dict(item) for item in store], {"batch_size": 1, "pad_to": 5}
    theirs = tk.Loader(plain, pad_values=store.pad_values, **options)
    assert_all_same(theirs, tk.Loader(store, **options))


def test_a_list_column_with_gaps_collates_alike_through_any_wrapper(corpus):
    store = tk.prepare(corpus.with_columns(marks=[[1, 2], None, [3]]))
    for size in (1, 3):
        batches = list(tk.Loader(ConcatDataset([store[:1], store[1:]]), batch_size=size))
        assert_all_same(batches, tk.Loader(store, batch_size=size))
    assert sorted(batches[0]["marks"], key=str) == [None, [1, 2], [3]]


@pytest.mark.parametrize("mel", ["hifigan", None])
def test_segments_cut_every_field_on_the_frames_and_samples(corpus, mel):
    features = {"place": tk.Feature(lambda wave: np.arange(len(wave)), axis="samples")}
    if mel:
        features["number"] = tk.Feature(frame_numbers, axis="frames", pad=-1)
    store = tk.prepare(corpus, mel=mel, wave=True, features=features)
    crop = tk.transforms.RandomSegments(10, mel=mel, hop_length=None if mel else 256)
    [batch] = tk.Loader(store, batch_size=3, shuffle=False, transform=crop)
    assert batch["wave"].shape == (3, 2560) and batch["segment_start"].any()
    assert batch["place"][:, 0].tolist() == (batch["segment_start"] * 256).tolist()
    if mel:
        assert batch["number"][:, 0].tolist() == batch["segment_start"].tolist()
        assert batch["number"][0, -3:].tolist() == [7, -1, -1]


def test_batches_come_from_one_thread_and_cannot_spoil_the_wave(corpus):
    seen = []

    def silence(waves):
        seen.append((threading.get_ident(), len(waves)))
        return [np.multiply(wave, 0, out=wave)[:2] for wave in waves]

    store = tk.prepare(corpus, wave=True, features={"x": tk.Feature(silence, batch_size=2)})
    assert seen == [(threading.get_ident(), 2), (threading.get_ident(), 1)]
    np.testing.assert_array_equal(store[0]["wave"], corpus.load_audio(0)[0])


def test_values_are_kept_under_the_cache_key_alone(corpus):
    def first(value, key):
        features = {"x": tk.Feature(lambda wave: value, cache_key=key)}
        return tk.prepare(corpus, features=features)[0]["x"]

    assert [first(1, "a"), first(2, "a"), first(3, "b")] == [1, 1, 3]
    assert [first(4, None), first(5, None)] == [4, 5]


@pytest.mark.parametrize("batch_size", [None, 3])
@pytest.mark.parametrize(
    ("fault", "options", "cause"),
    [
        (lambda: {}["oops"], {}, "'x' raised KeyError: 'oops'"),
        (lambda: [np.nan], {}, "'x' gave NaN"),
        (lambda: [1e300], {}, "'x' gave NaN or infinity"),
        (lambda: None, {}, "'x' gave None"),
        (lambda: "loud", {}, "'x' gave 'loud'"),
        (lambda: np.ones((12, 2)), {}, r"'x' has the shape \(12, 2\)"),
        (lambda: np.ones(13), {"axis": "frames"}, r"shape \(13,\) for 12 frames"),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_a_fault_names_its_clip(corpus, fault, options, cause, batch_size):
    def one(wave):
        return fault() if len(wave) == 12 * 256 else np.ones(len(wave) // 256)

    function = (lambda waves: map(one, waves)) if batch_size else one
    features = {"x": tk.Feature(function, batch_size=batch_size, cache_key=1, **options)}
    with pytest.raises(tk.DataError, match=f"'f12'.*{cause}") as caught:
        tk.prepare(corpus, features=features)
    assert isinstance(caught.value.__cause__, KeyError) == ("KeyError" in cause)
    for _ in range(2):
        with pytest.warns(UserWarning, match="1 of 3 rows"):
            store = tk.prepare(corpus, features=features, errors="skip")
        assert list(store["id"]) == ["f8", "f16"]


@pytest.mark.parametrize("name", ["mel_length", "number_length", "rate", "symbols"])
def test_a_feature_named_like_an_input_keeps_its_value(corpus, name):
    features = {name: tk.Feature(len), "number": tk.Feature(frame_numbers, axis="frames")}
    store = tk.prepare(corpus, features=features, durations=[[8], [12], [16]])
    assert store[name].tolist() == [2048, 3072, 4096]
    assert store.lengths("number").tolist() == [8, 12, 16]


def test_mistakes_are_named(corpus):
    for name in ("mel", "x_lengths"):
        with pytest.raises(ValueError, match=f"cannot be named '{name}'"):
            tk.prepare(corpus, features={name: tk.Feature(len)})
    with pytest.raises(TypeError, match="tk.Feature"):
        tk.prepare(corpus, features={"x": len})
    with pytest.raises(ValueError, match="needs a mel"):
        tk.prepare(corpus, mel=None, features={"x": tk.Feature(len, axis="frames")})
    with pytest.raises(TypeError, match="pad='x'"):
        tk.Feature(len, pad="x")
    with pytest.raises(ValueError, match="axis='time'"):
        tk.Feature(len, axis="time")


def test_a_feature_does_not_replace_a_column_of_its_name(corpus):
    item = tk.prepare(corpus.with_columns(x="mine"), features={"x": tk.Feature(len)})[0]
    assert_same({key: item[key] for key in ("x", "corpus_x")}, {"x": 2048, "corpus_x": "mine"})


def test_another_pad_or_type_of_mel_computes_nothing(corpus):
    calls = []

    def prepare(rows, pad, **options):
        feature = tk.Feature(
            lambda w: calls.append(1) or frame_numbers(w) / 2, axis="frames", pad=pad, cache_key=1
        )
        return tk.prepare(rows, features={"x": feature}, **options)

    prepare(corpus, 0)
    assert prepare(corpus, -1).pad_values["x"] == -1
    parts = [prepare(rows, np.nan, dtype="float16").path for rows in (corpus[:1], corpus[1:])]
    assert tk.collate(tk.open_store(parts))["x"][0, 8:].isnan().all() and len(calls) == 3


def test_stores_whose_feature_differs_in_type_do_not_join(corpus):
    features = {"x": tk.Feature(lambda wave: max(0, len(wave) - 2500.0), cache_key=1)}
    parts = [tk.prepare(rows, features=features).path for rows in (corpus[:1], corpus[1:])]
    with pytest.raises(tk.DataError, match=r"\['x'\].*give one type"):
        tk.open_store(parts)
