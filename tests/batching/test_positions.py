"""Loaders, samplers, prefetchers and streams against a plain model of what they promise."""

import itertools
import json
import threading
from dataclasses import dataclass
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import ttskit as tk
from tests.toys import make_items

ITEMS = make_items(24)
LENGTHS = [len(item["mel"]) for item in ITEMS]


@dataclass
class Model:
    """All batches of all epochs stand in one list, and a position is an index into it."""

    steps: int  # in an epoch
    restarts: bool
    at: int = 0
    loaded: bool = False

    def next_pass(self):
        top = self.at - self.at % self.steps
        return range(top if self.restarts and not self.loaded else self.at, top + self.steps)

    def set_epoch(self, epoch):
        if not self.loaded or epoch > self.at // self.steps:
            self.at, self.loaded = epoch * self.steps, False


def wrap(source, layers):
    return wrap(tk.Prefetcher(source, device="cpu", depth=3), layers - 1) if layers else source


def plain_loader(sampler, **options):
    return DataLoader(ITEMS, batch_sampler=sampler, collate_fn=tk.collate, **options)


@pytest.fixture(scope="module")
def makers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("positions")
    (folder / "text.txt").write_text("\n".join("x" * (1 + n % 5) for n in range(23)), "utf-8")
    prompted = tk.SpeechLMDataset(tk.write_store(folder / "store", ITEMS), prompt_by="speaker_id")

    def sampler():
        return tk.BucketSampler(LENGTHS, max_frames=130)

    def stream():
        return tk.TextStream(folder / "text.txt", "bytes", max_tokens=12, buffer=5)

    few = [{"id": item["id"], "mel": item["mel"]} for item in ITEMS]
    return {
        "loader": lambda: tk.Loader(few, max_frames=130, workers=0),
        "one of two ranks": lambda: tk.Loader(few, max_frames=130, rank=1, world_size=2),
        "prompts": lambda: tk.Loader(prompted, max_frames=450, pack=True, workers=2),
        "prefetched": lambda: wrap(tk.Loader(few, max_frames=130), 2),
        "unshuffled": lambda: tk.Loader(few, max_frames=130, shuffle=False),
        "sampler": sampler,
        "DataLoader": lambda: wrap(plain_loader(sampler()), 1),
        "stream": stream,
        "stream in a DataLoader": lambda: wrap(DataLoader(stream(), batch_size=None), 1),
    }


def name(batch):
    return batch if isinstance(batch, list) else (batch["id"], batch.get("prompt_id"))


KINDS = ["loader", "one of two ranks", "prompts", "prefetched", "unshuffled", "sampler"]
KINDS += ["DataLoader", "stream", "stream in a DataLoader"]
ACTIONS = st.sampled_from(["take", "take", "peek", "set_epoch", "save", "load", "load anew"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=15)
@given(history=st.lists(st.tuples(ACTIONS, st.integers(0, 4)), min_size=6, max_size=12))
def test_any_history_gives_the_batches_of_the_model(makers, kind, history):
    make, endless = makers[kind], "stream" in kind
    live, untouched = make(), make()
    model = Model(999 if endless else len(live), kind in ("unshuffled", "sampler", "DataLoader"))
    source, known = (name(batch) for _ in itertools.count() for batch in untouched), []

    def batch_at(index):
        known.extend(islice(source, max(index + 1 - len(known), 0)))
        return known[index]

    saved = live.state_dict(), 0
    for action, number in history:
        if action == "take":
            indices = model.next_pass()[: number + 1]
            assert list(map(name, islice(live, number + 1))) == list(map(batch_at, indices))
            model.at, model.loaded = indices[-1] + 1, False
        elif action == "peek" and "DataLoader" not in kind:
            assert name(live.peek()) == batch_at(model.next_pass()[0])
        elif action == "set_epoch" and not endless:
            live.set_epoch(number)
            model.set_epoch(number)
        elif action == "save":
            saved = json.loads(json.dumps(live.state_dict())), model.at
        elif "load" in action:
            live = make() if "anew" in action else live
            live.load_state_dict(saved[0])
            model.at, model.loaded = saved[1], True
        assert endless or live.epoch == model.at // model.steps
    (restored := make()).load_state_dict(live.state_dict())
    assert name(next(iter(restored))) == batch_at(model.at)


def ids(batches):
    return [batch["id"] for batch in batches]


def twenty_batches(**options):
    return tk.Loader(ITEMS[:20], batch_size=1, **options)


def test_short_passes_walk_through_the_epochs():
    cut, whole = twenty_batches(), twenty_batches()
    assert [x for _ in range(10) for x in ids(islice(cut, 4))] == ids(whole) + ids(whole)
    assert cut.epoch == 2


def test_the_live_loader_agrees_with_its_state_after_one_batch():
    live, restored = twenty_batches(), twenty_batches()
    next(iter(live))
    restored.load_state_dict(live.state_dict())
    rest = ids(live)
    assert rest == ids(restored) and len(rest) == 19


def test_zip_with_a_shorter_loader_walks_through_the_longer():
    short, long = tk.Loader(ITEMS[:5], batch_size=1), twenty_batches()
    seen = [batch["id"] for _ in range(4) for _, batch in zip(short, long)]
    assert seen == ids(twenty_batches()) and (short.epoch, long.epoch) == (4, 1)
    first, second = twenty_batches(), twenty_batches()  # zip never exhausts the second
    assert len(list(zip(first, second))) == 20 and (first.epoch, second.epoch) == (1, 1)


def test_a_peek_on_one_rank_keeps_the_ranks_in_step():
    ranks = [twenty_batches(rank=rank, world_size=2) for rank in range(2)]
    peeked = ranks[0].peek()["id"]
    assert ranks[0].state_dict() == ranks[1].state_dict()
    first, second = map(ids, ranks)
    assert first[0] == peeked and len(first) == len(second) == 10


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_peek_inside_the_loop_gives_its_next_batch(shuffle):
    loader = twenty_batches(shuffle=shuffle)
    seen, peeked = zip(*[(batch["id"], loader.peek()["id"]) for batch in loader])
    assert len(seen) == 20 and list(peeked) == [*seen[1:], ids(loader)[0]]


@pytest.mark.parametrize("kind", KINDS)
def test_an_overtaken_iterator_raises_and_names_peek(makers, kind):
    older = iter(source := makers[kind]())
    next(older)
    next(iter(source))
    state = source.state_dict()
    with pytest.raises(RuntimeError, match=r"another loop.*peek\(\)"):
        next(older)
    assert source.state_dict() == state


def test_only_naming_the_current_epoch_lets_an_open_pass_go_on():
    loader, expected = twenty_batches(), ids(twenty_batches())
    seen = ids(islice(batches := iter(loader), 2))
    loader.set_epoch(0)
    assert seen + ids(islice(batches, 2)) == expected[:4] and loader.peek()["id"] == expected[4]
    loader.set_epoch(1)
    with pytest.raises(RuntimeError, match="set_epoch"):
        next(batches)


def test_a_batch_that_failed_is_made_again():
    failures = [KeyError()]

    def fail_once(batch, _):
        if batch["id"] == expected[3] and failures:
            raise failures.pop()
        return batch

    expected, loader, seen = ids(twenty_batches()), twenty_batches(transform=fail_once), []
    with pytest.raises(KeyError):
        seen.extend(batch["id"] for batch in loader)
    assert seen + ids(loader) == expected


def test_epochs_that_are_cut_short_by_set_epoch_resume():
    def run(loader, epochs):
        return [loader.set_epoch(epoch) or ids(islice(loader, 4)) for epoch in epochs]

    first, resumed = twenty_batches(), twenty_batches()
    run(first, [0])
    resumed.load_state_dict(first.state_dict())
    assert run(resumed, [1, 2]) == run(first, [1, 2])


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_sampler_under_a_prefetcher_counts_what_was_handed_out(workers):
    sampler, restored = (tk.BucketSampler(LENGTHS[:20], batch_size=2) for _ in range(2))
    batches = iter(tk.Prefetcher(plain_loader(sampler, num_workers=workers), depth=4))
    for step in range(1, 9):
        next(batches)
        threading.Event().wait(0.005)  # for the thread to run ahead
        assert (sampler.epoch, sampler.state_dict()["taken"]) == (0, [[1, step]])
    restored.load_state_dict(sampler.state_dict())
    assert ids(plain_loader(restored)) == ids(batches) and sampler.epoch == 1


@pytest.mark.parametrize("layers", [0, 1])
def test_a_bare_sampler_tells_a_prompted_dataset_its_epoch(tmp_path, layers):
    data = tk.SpeechLMDataset(tk.write_store(tmp_path, ITEMS), prompt_by="speaker_id")
    sampler = tk.BucketSampler(data.lengths("tokens"), batch_size=24, shuffle=False)
    plain = wrap(DataLoader(data, batch_sampler=sampler, collate_fn=tk.collate), layers)
    [first], [second] = ([batch["prompt_id"] for batch in plain] for _ in range(2))
    data.set_epoch(1)
    assert second == [data[index]["prompt_id"] for index in range(24)]
    assert all(before != after for before, after in zip(first, second))


def test_a_rank_with_no_batch_still_ends_its_epoch():
    sampler = tk.BucketSampler([5], batch_size=1, rank=1, world_size=2, uneven="allow")
    assert list(wrap(plain_loader(sampler), 1)) == [] and sampler.epoch == 1
    with pytest.raises(tk.DataError, match="Rank 1 has no batch"):
        sampler.peek()


@pytest.fixture
def stream(tmp_path):
    (tmp_path / "text.txt").write_text("x\n" * 40, encoding="utf-8")
    return tk.TextStream(tmp_path / "text.txt", "bytes", max_tokens=2, shuffle=False)


def lines(batches, count):
    return [int(batch["id"][0]) for batch in islice(batches, count)]


def test_new_prefetchers_go_on_in_a_stream(stream):
    assert [n for _ in range(3) for n in lines(tk.Prefetcher(stream), 4)] == list(range(1, 13))


@pytest.mark.parametrize("layers", [1, 2])
def test_a_prefetcher_keeps_what_it_read_ahead_of_an_iterator(stream, layers):
    prefetcher = wrap(iter(stream), layers)
    held = iter(prefetcher)
    found = [*lines(held, 2), *lines(prefetcher, 3), *lines(held, 1), *lines(prefetcher, 6)]
    assert found == list(range(1, 13))


def test_a_prefetcher_keeps_it_through_an_interrupt():
    prefetcher, seen = tk.Prefetcher(itertools.count(), device="cpu"), []
    for _ in range(3):
        seen.append(next(batches := iter(prefetcher)))
        with pytest.raises(KeyboardInterrupt):
            batches.throw(KeyboardInterrupt)
    assert seen == [0, 1, 2]


def test_a_subclass_keeps_its_own_iteration_in_a_prefetcher():
    class Ids(tk.Loader):
        def __iter__(self):
            return (batch["id"] for batch in super().__iter__())

    assert list(tk.Prefetcher(Ids(ITEMS[:2], batch_size=2, shuffle=False))) == [["ü0", "ü1"]]


@pytest.mark.slow
@pytest.mark.parametrize("persistent", [False, True])
def test_dataloader_workers_go_on_in_a_stream_and_leave_it_no_state(stream, persistent):
    start = stream.state_dict()
    workers = {"num_workers": 2, "persistent_workers": persistent}
    plain = DataLoader(stream, batch_size=None, **workers)
    first, second = lines(plain, 4), lines(plain, 4)
    # Each worker may have fetched two more batches, which the first loop never received.
    assert first == [1, 2, 3, 4] and len(set(second)) == 4 and set(second) <= set(range(5, 13))
    with pytest.raises(RuntimeError, match="workers have read.*StatefulDataLoader"):
        stream.state_dict()
    del plain
    stream.load_state_dict(start)
    assert lines(DataLoader(stream, batch_size=None, **workers), 4) == first
