import io
import itertools
import json
import pickle
import warnings
import zlib
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import ttskit as tk
from ttskit.batching import planning
from ttskit.batching.samplers import TooLong


def spread(count, seed=0):
    """Lengths like a corpus's, by arithmetic alone, so that no NumPy release can change them."""
    index = np.arange(count) + seed
    frames = 100 + index * 7919 % 401 + index**2 % 367
    return frames, frames // 6 + index * 31 % 23


@st.composite
def cases(draw, weighted=False, pack=None):
    """A sampler's arguments, over ties, tiny sets, long tails every mix of caps, and packing."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    count = draw(st.one_of(st.integers(1, 12), st.integers(13, 400)))
    frames = draw(
        st.sampled_from([
            np.full(count, 90),
            rng.choice([3, 50, 51, 400], count),
            rng.integers(1, 900, count),
            (20 * (1 + rng.pareto(1.1, count))).astype(int),
        ])
    )  # fmt: skip
    tokens = rng.integers(1, 60, count)
    case = {"frames": frames, "tokens": tokens, "pad_to": draw(st.sampled_from([1, 1, 3, 8]))}
    caps = {
        "max_frames": int((frames.max() + 7) * draw(st.floats(1, 12))),
        "max_tokens": int(tokens.max() * draw(st.floats(1, 12))),
        "batch_size": draw(st.integers(1, 20)),
    }
    case |= {name: caps[name] for name in draw(st.sets(st.sampled_from(list(caps)), min_size=1))}
    if "max_tokens" not in case and draw(st.booleans()):
        del case["tokens"]
    if draw(st.booleans() if pack is None else st.just(pack)):
        case |= {"pack": True, "pad_to": 1}
    if weighted:
        case["weights"] = rng.pareto(1.0, count) * (rng.random(count) < 0.8)
        case["weights"][0] += 0.1
    return case | {"seed": draw(st.integers(0, 9)), "shuffle": draw(st.integers(0, 4)) > 0}


any_case = st.one_of(cases(), cases(weighted=True))
worlds = st.one_of(st.integers(1, 5), st.integers(1, 64))


def ranks(case, world_size, **options):
    return [
        tk.BucketSampler(**case, rank=r, world_size=world_size, **options)
        for r in range(world_size)
    ]


def padded(case, batch):
    """Rows, longest frames, longest tokens, and the frames and tokens in all."""
    frames = max(case["frames"][batch])
    while frames % case["pad_to"]:
        frames += 1
    tokens = max(case["tokens"][batch]) if "tokens" in case else 0
    if case.get("pack"):
        sums = sum(case["frames"][batch]), sum(case["tokens"][batch]) if "tokens" in case else 0
        return np.array([len(batch), frames, tokens, *sums])
    return np.array([len(batch), frames, tokens, len(batch) * frames, len(batch) * tokens])


def assert_within_caps(case, batches):
    for batch in batches:
        rows, _, _, frames, tokens = padded(case, batch)
        assert 0 < rows <= case.get("batch_size", rows)
        assert frames <= case.get("max_frames", frames)
        assert tokens <= case.get("max_tokens", tokens)


def flat(batches):
    return [index for batch in batches for index in batch]


def take(sampler, steps):
    return list(itertools.islice(sampler, steps))


@pytest.mark.slow
@settings(max_examples=200)
@given(cases())
def test_every_epoch_keeps_the_caps_the_items_and_the_length(case):
    sampler = tk.BucketSampler(**case)
    steps = len(sampler)
    for _ in range(6):
        batches = list(sampler)
        assert len(batches) == len(sampler) == steps
        assert_within_caps(case, batches)
        order = sorted(flat(batches)) if case["shuffle"] else flat(batches)
        assert order == list(range(len(case["frames"])))


@pytest.mark.slow
@settings(max_examples=120)
@given(cases(weighted=True))
def test_weighted_counts_are_the_expected_ones_rounded(case):
    sampler, count = tk.BucketSampler(**case), len(case["frames"])
    expected, steps = case["weights"] / case["weights"].sum() * count, len(sampler)
    for _ in range(5):
        batches = list(sampler)
        drawn = np.bincount(flat(batches), minlength=count)
        assert len(batches) == steps and drawn.sum() == count
        assert (np.floor(expected) <= drawn).all() and (drawn <= np.ceil(expected)).all()
        assert_within_caps(case, batches)


@given(any_case)
def test_the_fewest_batches_are_enough_however_the_noise_falls(case):
    planner = tk.BucketSampler(**case)._planner
    for epoch in range(5):
        order, spans = planner.plan(epoch, planner.fewest)
        assert len(spans) == planner.fewest
        assert_within_caps(case, [order[start:stop] for start, stop in spans])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*repeating")
@given(any_case, worlds)
def test_ranks_make_equal_steps_and_repeat_only_what_they_must(case, world_size):
    samplers, alone = ranks(case, world_size, uneven="repeat"), tk.BucketSampler(**case)
    try:
        tk.BucketSampler(**case, world_size=world_size)
        repeats = 0
    except tk.DataError:
        repeats = -len(case["frames"]) % world_size
    for _ in range(2):
        passes = [list(sampler) for sampler in samplers]
        assert {*map(len, passes), *map(len, samplers)} == {len(samplers[0])}
        assert_within_caps(case, flat(passes))
        seen, due = Counter(flat(flat(passes))), Counter(flat(alone))
        assert seen >= due and seen.total() == due.total() + repeats


@given(st.lists(st.integers(1, 10), min_size=1, max_size=7), st.integers(2, 5))
@example([1, 1, 5, 5, 10], 3)
def test_ranks_are_refused_only_if_no_partition_at_all_would_do(frames, world_size):
    def least(items):
        if not items:
            return 0
        first, *rest = items
        subsets = (s for k in range(len(items)) for s in itertools.combinations(rest, k))
        fits = (s for s in subsets if (len(s) + 1) * max(frames[i] for i in (first, *s)) <= 10)
        return 1 + min(least([i for i in rest if i not in s]) for s in fits)

    if least(list(range(len(frames)))) <= len(frames) // world_size * world_size:
        assert len(list(tk.BucketSampler(frames, max_frames=10, world_size=world_size))) > 0
    else:
        with pytest.raises(tk.DataError, match="equal steps"):
            tk.BucketSampler(frames, max_frames=10, world_size=world_size)


@pytest.mark.filterwarnings("ignore:.*repeating")
@given(any_case, worlds, st.integers(0, 10**6))
def test_any_ranks_state_resumes_any_rank_at_any_step(case, world_size, position):
    def make(rank):
        return tk.BucketSampler(**case, rank=rank, world_size=world_size, uneven="repeat")

    whole, saver, resumed = make(position % world_size), make(0), make(position % world_size)
    expected = list(whole) + list(whole) + list(whole)
    done = position % (2 * len(whole) + 1)
    take(itertools.chain(saver, saver), done)
    resumed.load_state_dict(json.loads(json.dumps(saver.state_dict())))
    assert resumed.peek() == expected[done]
    rest = []
    while resumed.epoch < 3:
        rest += resumed
    assert rest == expected[done:]


@pytest.mark.slow
@given(any_case, st.lists(st.tuples(worlds, st.integers(0, 3)), min_size=1, max_size=4))
def test_changes_of_world_size_leave_exactly_the_unseen_items(case, stages):
    alone = tk.BucketSampler(**case)
    state, seen, places = alone.state_dict(), [], []
    for world_size, steps in [*stages, (2, None)]:
        samplers = ranks(case, world_size, uneven="allow")
        for sampler in samplers:
            sampler.load_state_dict(state)
            places += [job[1] for _, job in take(sampler._plan.steps(sampler._cursor.at), steps)]
            seen += take(sampler, steps)
        if (state := samplers[0].state_dict())["epoch"]:
            break
    assert Counter(flat(seen)) == Counter(flat(alone))
    assert sorted(places) == list(range(len(seen)))
    assert_within_caps(case, seen)


@given(st.one_of(cases(pack=True), cases(weighted=True, pack=True)))
def test_the_largest_packed_batches_fit_the_caps_and_bound_the_epoch(case):
    sampler = tk.BucketSampler(**case)
    assert_within_caps(case, sampler._worst_batches())
    bound = np.max([padded(case, batch) for batch in sampler._worst_batches()], axis=0)
    assert all((padded(case, batch) <= bound).all() for batch in sampler)
    assert all((padded(case, batch) <= bound)[:3].all() for batch in sampler)  # rows and lengths


@pytest.mark.slow
@given(st.one_of(cases(pack=False), cases(weighted=True, pack=False)))
def test_the_largest_batches_fit_the_caps_and_bound_every_epoch(case):
    sampler = tk.BucketSampler(**case)
    assert_within_caps(case, sampler._worst_batches())
    bound = np.max([padded(case, batch) for batch in sampler._worst_batches()], axis=0)
    assert all((padded(case, batch) <= bound).all() for _ in range(3) for batch in sampler)


@given(st.lists(st.integers(1, 12), min_size=1, max_size=60))
def test_unshuffled_batches_are_filled_one_item_at_a_time(frames):
    expected = [[]]
    for index in range(len(frames)):
        if (len(expected[-1]) + 1) * max(frames[i] for i in [*expected[-1], index]) > 24:
            expected.append([])
        expected[-1].append(index)
    assert list(tk.BucketSampler(frames, max_frames=24, shuffle=False)) == expected


@given(st.lists(st.integers(1, 24), min_size=1, max_size=60))
def test_unshuffled_packed_batches_are_filled_one_item_at_a_time(frames):
    expected = [[]]
    for index in range(len(frames)):
        if sum(frames[i] for i in [*expected[-1], index]) > 24:
            expected.append([])
        expected[-1].append(index)
    assert list(tk.BucketSampler(frames, max_frames=24, shuffle=False, pack=True)) == expected


def test_packed_batches_are_full_and_mixed():
    frames = spread(3000)[0]
    sampler = tk.BucketSampler(frames, max_frames=5000, pack=True)
    found, first, second = sampler.summary(), list(sampler), list(sampler)
    assert found["fill"] == pytest.approx(frames.sum() / 5000 / len(first)) and found["fill"] > 0.99
    assert len(pairs(first) & pairs(second)) < 0.01 * len(pairs(first))
    assert found["padding"] == 0 and f"{found['fill']:.1%} full" in sampler._repr_html_()


@pytest.mark.parametrize("caps", [{"batch_size": 7}, {"max_frames": 630}, {"max_tokens": 21}])
def test_packing_uses_a_cap_to_its_last_step(caps):
    sampler = tk.BucketSampler([90] * 70, [3] * 70, pack=True, **caps)
    assert [len(batch) for batch in sampler] == [7] * 10


def test_a_state_refuses_other_packing():
    padded, packed = (tk.BucketSampler([5, 6], max_frames=40, pack=pack) for pack in (False, True))
    assert "pack" not in padded.state_dict()
    with pytest.raises(tk.DataError, match="pack was False and is now True"):
        packed.load_state_dict(padded.state_dict())
    with pytest.raises(tk.DataError, match="pack was True and is now False"):
        padded.load_state_dict(packed.state_dict())


def test_packed_plans_are_pinned():
    frames, tokens = spread(3000)
    sums = []
    for options in ({}, {"tokens": tokens, "max_tokens": 1500}, {"weights": tokens % 7}):
        sampler = tk.BucketSampler(frames, max_frames=8000, seed=3, pack=True, **options)
        sums.append(zlib.crc32(json.dumps([list(sampler), list(sampler)]).encode()))
    assert (planning.VERSION, sums) == (1, [1831311940, 2205952255, 608249447])


def test_plans_are_pinned():
    """If this fails, every saved state has changed its meaning: raise `planning.VERSION`."""
    frames, tokens = spread(3000)
    sums = []
    for options in ({}, {"tokens": tokens, "max_tokens": 1500}, {"weights": tokens % 7}):
        sampler = tk.BucketSampler(frames, max_frames=8000, seed=3, rank=1, world_size=3, **options)
        sums.append(zlib.crc32(json.dumps([list(sampler), list(sampler)]).encode()))
    assert (planning.VERSION, sums) == (1, [3412722479, 3543916940, 3582918851])


def test_a_long_item_does_not_stretch_a_batch_over_the_cap():
    frames = np.array([10, 10, 10, 10, 300])
    assert all(len(b) * frames[b].max() <= 600 for b in tk.BucketSampler(frames, max_frames=600))


def test_an_item_that_fits_no_batch_is_named():
    with pytest.raises(TooLong, match="item 1 has 700 frames.*max_frames=600") as caught:
        tk.BucketSampler([10, 700], max_frames=600)
    assert pickle.loads(pickle.dumps(caught.value)).index == 1
    with pytest.raises(TooLong, match="item 0 has 600 frames after pad_to"):
        tk.BucketSampler([599], max_frames=599, pad_to=8)
    with pytest.raises(TooLong, match="item 0 has 9 tokens.*max_tokens=8"):
        tk.BucketSampler([5], [9], max_tokens=8)


@pytest.mark.parametrize(("cap", "batches"), [(600, 1), (597, 2)])
def test_the_cap_counts_the_rounded_size(cap, batches):
    assert len(list(tk.BucketSampler([199] * 3, max_frames=cap, pad_to=8))) == batches


@pytest.mark.parametrize("frames", [[900] * 5, [0] * 5, [1, 1, 2**31 - 1, 7, 1]])
def test_ties_and_extremes(frames):
    batches = list(tk.BucketSampler(frames, frames, max_frames=2 * max(frames) + 2))
    assert all(batches) and sorted(flat(batches)) == [0, 1, 2, 3, 4]


def test_101_items_on_4_ranks():
    samplers = ranks({"frames": spread(101)[0], "max_frames": 4000}, 4)
    passes = [list(sampler) for sampler in samplers]
    assert len({*map(len, passes), *map(len, samplers)}) == 1
    assert sorted(flat(flat(passes))) == list(range(101))


def test_3_items_on_4_ranks():
    case = {"frames": [5, 6, 7], "batch_size": 2}
    with pytest.raises(tk.DataError, match="3 items cannot give 4 ranks equal steps"):
        tk.BucketSampler(**case, world_size=4)
    with pytest.warns(UserWarning, match="repeating 1"):
        assert [len(flat(sampler)) for sampler in ranks(case, 4, uneven="repeat")] == [1] * 4
    samplers = ranks(case, 4, uneven="allow")
    assert [len(sampler) for sampler in samplers] == [1, 1, 1, 0]
    assert sorted(flat(flat(samplers))) == [0, 1, 2]
    assert {sampler.epoch for sampler in samplers} == {1}


def test_a_resumed_remainder_too_small_to_split_repeats_and_warns():
    case = {"frames": [5] * 16, "batch_size": 2}
    saver = tk.BucketSampler(**case)
    seen, rest = flat(take(saver, 7)), []
    for sampler in ranks(case, 4):
        sampler.load_state_dict(saver.state_dict())
        with pytest.warns(UserWarning, match="2 items cannot give 4 ranks.*repeating 2"):
            rest += sampler
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            assert len(list(sampler)) == 2
    assert list(map(len, rest)) == [1] * 4 and set(seen + flat(rest)) == set(range(16))


def pairs(batches):
    return {pair for batch in batches for pair in itertools.combinations(sorted(batch), 2)}


def test_passes_bring_other_batch_mates_and_the_seed_repeats_them():
    first, again, other = (
        tk.BucketSampler(spread(1000)[0], max_frames=4000, seed=s) for s in (0, 0, 1)
    )
    passes = [list(first), list(first)]
    assert passes == [list(again), list(again)]
    assert len(pairs(passes[0]) & pairs(passes[1])) < 0.25 * len(pairs(passes[0]))
    assert list(other) not in passes


def test_epochs_move_by_full_passes_and_set_epoch_alone():
    sampler = tk.BucketSampler(spread(100)[0], batch_size=10)
    start = take(sampler, 3)
    assert take(sampler, 3) == start and sampler.epoch == 0
    zero, one = list(sampler), list(sampler)
    assert zero[:3] == start and sampler.state_dict()["taken"] == []
    sampler.sampler.set_epoch(1)
    take(sampler, 4)
    sampler.load_state_dict(sampler.state_dict())
    sampler.set_epoch(1)
    assert list(pickle.loads(pickle.dumps(sampler))) == list(sampler) == one[4:]
    assert not hasattr(sampler, "batch_size")


@pytest.mark.slow
def test_draws_are_unbiased_over_epochs():
    frames, weights = spread(40)[0], np.linspace(0.1, 3, 40)
    sampler = tk.BucketSampler(frames, max_frames=3000, weights=weights)
    drawn = np.bincount(flat(flat([sampler] * 400))) / 400
    np.testing.assert_allclose(drawn, weights / weights.mean(), atol=0.1)  # four standard errors


@pytest.mark.parametrize("frames", [np.full(600, 100), spread(600)[0]])
def test_copies_go_to_different_batches_where_lengths_allow(frames):
    weights = np.ones(600)
    weights[np.argsort(frames)[200:400:40]] = 20 if frames.std() == 0 else 4
    sampler = tk.BucketSampler(frames, batch_size=20, weights=weights)
    for _ in range(10):
        assert sampler.summary()["padding"] < 0.1
        assert all(len(set(batch)) == len(batch) for batch in sampler)


def test_the_summary_agrees_with_counting():
    frames, tokens = spread(500)
    case = {"frames": frames, "tokens": tokens, "max_frames": 6000, "pad_to": 4}
    sampler = tk.BucketSampler(**case)
    found, first, second = sampler.summary(), list(sampler), list(sampler)
    sizes = np.array([padded(case, batch) for batch in first])
    assert found.pop("rows") == (min(sizes[:, 0]), int(np.median(sizes[:, 0])), max(sizes[:, 0]))
    assert found == pytest.approx({
        "batches": len(first),
        "padding": 1 - frames.sum() / sizes[:, 3].sum(),
        "token_padding": 1 - tokens.sum() / sizes[:, 4].sum(),
        "repeated_pairs": len(pairs(first) & pairs(second)) / len(pairs(first)),
        "batches_with_copies": 0,
    })  # fmt: skip
    sampler = tk.BucketSampler(**case, weights=1 + 99 * (np.arange(500) == 7))
    copies = sampler.summary()["batches_with_copies"]
    assert f"twice: {copies}" in sampler._repr_html_()
    assert copies == sum(len(set(batch)) < len(batch) for batch in sampler) > 0


def test_state_is_small_plain_data():
    sampler = tk.BucketSampler(spread(5000)[0], max_frames=np.int64(4000), seed=np.int32(1))
    sampler.set_epoch(np.int64(2))
    for _ in range(50):
        take(sampler, 2)
        sampler.load_state_dict(sampler.state_dict())
    torch.save(sampler.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert state == sampler.state_dict() and len(json.dumps(state)) < 400


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_frames": 50}, "max_frames was 40 and is now 50"),
        ({"seed": 2, "pad_to": 2}, "pad_to was 1 and is now 2; seed was 0 and is now 2"),
        ({"frames": [5, 6]}, "items was 3 and is now 2"),
        ({"frames": [5, 7, 6]}, "frames was crc"),
        ({"weights": [1, 2, 1]}, "weights was None and is now crc"),
    ],
)
def test_a_state_of_other_data_or_settings_is_refused(change, message):
    case = {"frames": [5, 6, 7], "max_frames": 40}
    with pytest.raises(tk.DataError, match=message):
        tk.BucketSampler(**case | change).load_state_dict(tk.BucketSampler(**case).state_dict())


def test_a_foreign_state_is_refused():
    sampler = tk.BucketSampler([5], batch_size=1)
    for state, message in [
        (sampler.state_dict() | {"planner": 0}, "planner was 0 and is now 1"),
        ({"format": 2}, "format was 2 and is now 1"),
        ({"model": {}}, "lacks format"),
    ]:
        with pytest.raises(tk.DataError, match=message):
            sampler.load_state_dict(state)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_frames": None}, "give max_frames, max_tokens or batch_size"),
        ({"max_frames": 0}, "max_frames=0 must be"),
        ({"max_frames": "40"}, "max_frames='40' must be"),
        ({"batch_size": 2.5}, "batch_size=2.5 must be"),
        ({"max_tokens": 9}, "give tokens too"),
        ({"pack": True, "pad_to": 2}, "cannot take pad_to=2"),
        ({"pack": True, "max_frames": 5}, "item 1 has 6 frames"),
        ({"seed": -1}, "seed=-1 must be"),
        ({"rank": 2, "world_size": 2}, "less than world_size=2"),
        ({"uneven": "drop"}, "uneven='drop' is unknown"),
        ({"frames": []}, "no items"),
        ({"frames": [1.5, 2]}, "item 0 has 1.5 frames.*not seconds"),
        ({"frames": [1, np.nan]}, "item 1 has nan frames"),
        ({"frames": [1, -2]}, "item 1 has -2 frames"),
        ({"frames": [[1, 2]]}, "one number for each item"),
        ({"tokens": [1]}, "2 items but 1 tokens"),
        ({"weights": [1, 2, 3]}, "2 items but 3 weights"),
        ({"weights": [1, -1]}, "item 1 has weight -1"),
        ({"weights": [0, 0]}, "Every weight is 0"),
    ],
)
def test_mistakes_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        tk.BucketSampler(**{"frames": [5, 6], "max_frames": 40} | change)


def test_lengths_may_be_tensors_or_whole_floats():
    frames = spread(50)[0]
    expected = list(tk.BucketSampler(frames, max_frames=2000))
    for form in (
        torch.tensor(frames),
        frames.astype(float),
        np.repeat(frames, 2).astype("u2")[::2],
    ):
        assert list(tk.BucketSampler(form, max_frames=2e3)) == expected


def test_summaries_count_in_plain_words():
    assert repr(tk.BucketSampler([9], batch_size=1)) == "<BucketSampler: 1 item, 1 step, epoch 0>"
    for items, words in (1, "1 batch of 1 row"), (5, "1 batch of 5 rows"), (7, "2 batches of 2 to"):
        sampler = tk.BucketSampler([9] * items, batch_size=5, shuffle=False)
        assert words in sampler._repr_html_()
    assert "1 item · 1 group ·" in tk.balance([9], by=["ann"])._repr_html_()
