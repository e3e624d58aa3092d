import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ttskit as tk

SPEAKERS = ["ann"] * 8 + ["<b>"] * 2
COLUMNS = {
    "id": list("abcdefghij"),
    "speaker": SPEAKERS,
    "language": ["en"] * 6 + ["de"] * 2 + ["en"] * 2,
    "seconds": [360.0] * 8 + [720.0] * 2,
}
ITEMS = [dict(zip(COLUMNS, row)) for row in zip(*COLUMNS.values())]
labels = st.lists(st.sampled_from("aaaaabbbcd"), min_size=1, max_size=60)


@pytest.fixture(params=["corpus", "store", "items"])
def table(request, tmp_path):
    if request.param == "corpus":
        return tk.Corpus({**COLUMNS, "audio": ["unread.wav"] * 10, "text": ["hi"] * 10})
    return tk.write_store(tmp_path / "store", ITEMS) if request.param == "store" else ITEMS


def test_every_kind_of_data_gives_the_same_weights(table):
    for by in ("speaker", ["speaker"], "length", SPEAKERS, torch.arange(10) // 8):
        weights = tk.balance(table, by)
        assert weights.dtype == np.float64
        np.testing.assert_allclose(weights, [1 / 16] * 8 + [1 / 4] * 2)
    for by in (["speaker", "language"], ("length", np.array(COLUMNS["language"]))):
        np.testing.assert_allclose(tk.balance(table, by), [1 / 18] * 6 + [1 / 6] * 4)


def test_the_preview_gives_items_hours_and_the_most_repeated(table):
    weights = tk.balance(table, "speaker")
    found = weights.summary()
    assert (found["most_repeated"], found["repeats"]) == ("i", 2.5)
    assert found["groups"][1] == pytest.approx(
        {"group": "<b>", "before": 0.2, "after": 0.5, "hours_before": 0.4, "hours_after": 1.0}
    )
    assert "&lt;b&gt;" in weights._repr_html_() and "2.5 times" in weights._repr_html_()


@given(labels, st.floats(0, 1))
def test_a_groups_share_follows_its_count_and_the_strength(names, strength):
    counts = Counter(names)
    total = sum(count ** (1 - strength) for count in counts.values())
    expected = [counts[name] ** -strength / total for name in names]
    np.testing.assert_allclose(tk.balance(names, names, strength=strength), expected)


@given(labels, st.floats(1, 4))
def test_max_repeat_caps_some_groups_and_levels_the_rest(names, limit):
    weights = tk.balance(names, names, max_repeat=limit)
    repeats = weights * len(names)
    assert weights.sum() == pytest.approx(1) and repeats.max() <= limit + 1e-9
    shares = repeats * [names.count(name) for name in names]
    np.testing.assert_allclose(shares[repeats < limit - 1e-9], shares.max())


@pytest.mark.parametrize("tail", [[10**6], [5000, *[10_000] * 30]])
def test_a_stray_length_does_not_take_over_the_epoch(tail):
    weights = tk.balance([*np.linspace(100, 800, 999), *tail], "length")
    assert weights[999] == weights[998 if len(tail) == 1 else 1000] < 0.02


def test_length_weights_flatten_a_skewed_histogram():
    lengths = 100 + 900 * np.linspace(0, 1, 5000) ** 0.5
    before = np.histogram(lengths, 4, (200, 1000))[0]
    after = np.histogram(lengths, 4, (200, 1000), weights=tk.balance(lengths, "length"))[0]
    assert before.max() / before.min() > 3 and after.max() / after.min() < 1.3


@given(st.lists(st.one_of(st.integers(0, 3), st.integers(0, 10**9)), min_size=1, max_size=40))
def test_any_lengths_give_weights_and_a_preview(lengths):
    weights = tk.balance(lengths, "length")
    assert weights.sum() == pytest.approx(1) and weights.min() > 0
    assert all(group["before"] > 0 for group in weights.summary()["groups"])


def test_without_seconds_a_length_is_the_frames(tmp_path):
    items = [{"tokens": np.arange(n)} for n in [3] * 6 + [30] * 2]
    for data in (items, tk.write_store(tmp_path / "store", items)):
        np.testing.assert_allclose(tk.balance(data, "length"), [1 / 12] * 6 + [1 / 4] * 2)


def test_missing_labels_are_a_group():
    for by in (["a", None, None], [1.0, np.nan, np.nan], np.array(["a", "", ""])):
        assert tk.balance([1, 2, 3], by).tolist() == [0.5, 0.25, 0.25]


def test_the_weights_are_an_ordinary_array_to_torch_and_numpy():
    weights, generator = tk.balance(ITEMS, "speaker"), torch.Generator().manual_seed(0)
    drawn = list(torch.utils.data.WeightedRandomSampler(weights, 4000, generator=generator))
    assert np.mean(np.array(drawn) >= 8) == pytest.approx(0.5, abs=0.03)
    assert type(weights.sum()) is np.float64 and type(weights * 2) is np.ndarray
    assert weights[:3]._repr_html_() is None
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(weights)), weights)
    sampler = tk.BucketSampler([9] * 10, batch_size=2, weights=weights)
    assert sum(index >= 8 for batch in sampler for index in batch) in (4, 5, 6)


@pytest.mark.parametrize(
    ("data", "by", "options", "message"),
    [
        (ITEMS, "voice", {}, "no column 'voice'.*'speaker'"),
        (ITEMS, ["speakr", "language"], {}, "no column 'speakr'"),
        (ITEMS, ["a", "b"], {}, "10 items but 2 labels"),
        (ITEMS, "speaker", {"strength": 2}, "strength=2"),
        (ITEMS, "speaker", {"max_repeat": 0.5}, "max_repeat=0.5"),
        ([], "length", {}, "no items"),
        ([1, 2], [1, "a"], {}, "all strings or all numbers"),
        ([1, np.nan], "length", {}, "item 1 has length nan"),
        (["a", "b"], "length", {}, "a list of lengths"),
    ],
)
def test_mistakes_are_named(data, by, options, message):
    with pytest.raises(ValueError, match=message):
        tk.balance(data, by, **options)


@pytest.mark.parametrize("shares", [{"ann": 0.6, "<b>": 0.4}, {"ann": 3, "<b>": 2}, {"<b>": 0.4}])
def test_shares_set_each_groups_part(table, shares):
    weights = tk.balance(table, "speaker", shares=shares)
    np.testing.assert_allclose(weights, [0.075] * 8 + [0.2] * 2)


@pytest.mark.parametrize(("strength", "rest"), [(1, [0.25, 0.25]), (0, [0.375, 0.125])])
def test_unnamed_groups_divide_the_rest_by_strength(strength, rest):
    by = np.array([7, 8, 8, 8, 9])
    weights = tk.balance(np.ones(5), by, shares={7: 0.5}, strength=strength)
    np.testing.assert_allclose(np.bincount(by - 7, weights), [0.5, *rest])


def test_shares_name_a_combination_by_a_tuple():
    weights = tk.balance(ITEMS, ["speaker", "language"], shares={("ann", "de"): 0.5})
    np.testing.assert_allclose(weights, [0.25 / 6] * 6 + [0.25] * 2 + [0.125] * 2)


def test_max_repeat_overrules_a_share():
    weights = tk.balance(ITEMS, "speaker", shares={"<b>": 0.9}, max_repeat=2)
    np.testing.assert_allclose(weights, [0.075] * 8 + [0.2] * 2)


@pytest.mark.parametrize(("share", "drawn"), [(0.4, 4), (0, 0)])
def test_a_loader_draws_the_shares(share, drawn):
    items = [item | {"tokens": [1]} for item in ITEMS]
    weights = tk.balance(items, "speaker", shares={"<b>": share})
    speakers = Counter(
        s for b in tk.Loader(items, batch_size=2, weights=weights) for s in b["speaker"]
    )
    assert (speakers["<b>"], speakers["ann"]) == (drawn, 10 - drawn)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shares": {"Ann": 0.5}}, "names 'Ann'.*'ann'"),
        ({"shares": {"ann": -0.1}}, "from 0 up"),
        ({"shares": {"ann": float("nan")}}, "from 0 up"),
        ({"shares": {"ann": 1}}, "leaves nothing for '<b>'"),
        ({"shares": {"ann": 0, "<b>": 0}}, "every group 0"),
        ({"shares": {"ann": 0}, "max_repeat": 2}, "leaves 2 items"),
    ],
)
def test_shares_that_cannot_be_met_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        tk.balance(ITEMS, "speaker", **options)
