"""Loaders, prefetchers and streams against a small model of what they promise."""

import itertools
import json
import sys
import tempfile
import threading
import warnings
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from torch.utils.data import DataLoader

import ttskit as tk
from tests.toys import make_items

ITEMS = make_items(24)
EVERY_ID = sorted(item["id"] for item in ITEMS)


def wrap(source, layers):
    return wrap(tk.Prefetcher(source, device="cpu", depth=3), layers - 1) if layers else source


@dataclass(eq=False)
class Pass:
    iterators: list  # one a rank
    start: tuple  # the epoch, and the ids seen in it before
    seen: list
    counts: bool = True  # until the position is set by hand


class Loaders(RuleBasedStateMachine):
    """The model: a position is an epoch and the ids seen in it. A pass starts at `start`, and
    `now` follows the pass that last handed out a batch."""

    def make(self, world_size, layers):
        options = {"max_frames": 130, "world_size": world_size, "uneven": "allow"}
        return [wrap(self.loader(rank=rank, **options), layers) for rank in range(world_size)]

    def loader(self, **options):
        return tk.Loader(ITEMS, workers=self.workers, **options)

    @initialize(layers=st.integers(0, 2), workers=st.integers(0, 2))
    def begin(self, layers, workers):
        self.layers, self.workers, self.passes, self.steps = layers, workers, [], {}
        self.ranks = self.make(1, layers)
        self.move(0, [])
        self.save()

    def move(self, epoch, seen):
        self.start = self.now = epoch, seen
        for each in self.passes:
            each.counts = False

    def rest_of(self, state):
        """Return the epoch of a state, and the ids that a new loader then yields."""
        [loader] = self.make(1, 0)
        loader.load_state_dict(state)
        return loader.epoch, [name for batch in loader for name in batch["id"]]

    def check(self, batch, epoch):
        assert batch["mel"].shape[0] * batch["mel"].shape[1] <= 130

    def step(self, this):
        (epoch, before), ids = this.start, []
        for iterator in this.iterators:
            self.check(batch := next(iterator), epoch)
            ids += batch["id"]
        assert not set(ids) & {*before, *this.seen}
        key = epoch, tuple(before), tuple(this.seen), len(this.iterators)
        assert self.steps.setdefault(key, ids) == ids  # the same place gives the same batch
        this.seen = this.seen + ids
        done = len(before + this.seen) == len(ITEMS)
        if this.counts:
            self.start = (epoch + 1, []) if done else this.start
            self.now = self.start if done else (epoch, before + this.seen)
        return done

    def open(self):
        return Pass([iter(rank) for rank in self.ranks], self.start, [])

    @precondition(lambda self: len(self.passes) < 3)
    @rule(steps=st.integers(2, 4))
    def nest(self, steps):
        self.passes.append(self.open())
        self.next(-1, steps)

    @precondition(lambda self: self.passes)
    @rule(which=st.integers(0, 2), steps=st.integers(1, 4))
    def next(self, which, steps):
        this = self.passes[which % len(self.passes)]
        if any(self.step(this) for _ in range(steps)):
            assert not any(list(iterator) for iterator in this.iterators)
            self.passes.remove(this)

    @precondition(lambda self: self.passes)
    @rule(which=st.integers(0, 2))
    def abandon(self, which):
        for iterator in self.passes.pop(which % len(self.passes)).iterators:
            iterator.close()

    @rule()
    def peek(self):
        before, this = (self.start, self.now), self.open()
        self.step(this)
        for iterator in this.iterators:
            iterator.close()
        if any(each.counts for each in self.passes):  # inside a loop, it moves nothing
            self.start, self.now = before

    @rule()
    def whole_pass(self):
        self.passes.append(self.open())
        self.next(-1, len(ITEMS))

    @rule(epoch=st.integers(0, 2))
    def set_epoch(self, epoch):
        for rank in self.ranks:
            rank.set_epoch(epoch)
        if epoch != self.start[0]:
            self.move(epoch, [])

    @rule()
    def save(self):
        self.saved = json.dumps(self.ranks[0].state_dict()), self.now

    @rule(world_size=st.sampled_from([None, 1, 2, 3]))
    def load(self, world_size):
        """Load in place, or into new loaders on some number of ranks."""
        state, position = self.saved
        if (len(ITEMS) - len(position[1])) < 3 * (world_size or len(self.ranks)) ** 2:
            world_size = 1  # too few items may be left for equal steps
        if world_size:
            self.ranks = self.make(world_size, self.layers)
        for rank in self.ranks:
            rank.load_state_dict(json.loads(state))
        self.move(*position)

    @invariant()
    def the_state_holds_exactly_the_unseen_items(self):
        states = [rank.state_dict() for rank in self.ranks]
        epoch, rest = self.rest_of(states[0])
        assert (epoch, sorted(rest + self.now[1])) == (self.now[0], EVERY_ID)
        assert states == states[:1] * len(states)


class PackedPrompts(Loaders):
    """The same model, where each batch must also hold the prompts of its pass's epoch."""

    data = None  # from the test

    def loader(self, **options):
        return tk.Loader(
            self.data, workers=self.workers, pack=True, **options | {"max_frames": 450}
        )

    def check(self, batch, epoch):
        self.data.set_epoch(epoch)
        items = [self.data[int(name[1:])] for name in batch["id"]]
        self.data.set_epoch(99)  # a loader must not go by this
        assert batch["prompt_id"] == [item["prompt_id"] for item in items]
        assert batch["tokens"].tolist() == [[x for item in items for x in item["tokens"]]]
        assert batch["tokens"].numel() <= 450


def test_packed_loaders_with_prompts(tmp_path, monkeypatch):
    data = tk.SpeechLMDataset(tk.write_store(tmp_path, ITEMS), prompt_by="speaker_id")
    monkeypatch.setattr(PackedPrompts, "data", data)
    quick = settings(stateful_step_count=20, max_examples=20)
    run_state_machine_as_test(PackedPrompts, settings=quick)


class Streams(RuleBasedStateMachine):
    """The model: a position is a count of batches, and follows the pass that last gave one."""

    @initialize(layers=st.integers(0, 2), world_size=st.integers(1, 2))
    def begin(self, layers, world_size):
        self.folder = tempfile.TemporaryDirectory()
        self.path, self.layers = Path(self.folder.name, "text.txt"), layers
        self.path.write_text("\n".join("x" * (1 + n % 5) for n in range(23)), encoding="utf-8")
        self.ranks = {"rank": world_size - 1, "world_size": world_size}
        self.expected = [batch["id"] for batch in islice(self.make(**self.ranks), 200)]
        self.stream, self.now, self.passes = self.make(**self.ranks), 0, []
        self.outer = wrap(self.stream, layers)
        self.save()

    def teardown(self):
        self.passes = None
        if hasattr(self, "folder"):
            self.folder.cleanup()

    def make(self, **ranks):
        return tk.TextStream(self.path, "bytes", max_tokens=12, buffer=5, **ranks)

    @rule(steps=st.integers(1, 4), anew=st.booleans(), keep=st.booleans())
    def nest_or_peek(self, steps, anew, keep):
        self.passes.append([iter(wrap(self.stream, self.layers) if anew else self.outer), self.now])
        self.next(-1, steps)
        if not keep:
            self.abandon(-1)

    @precondition(lambda self: self.passes)
    @rule(which=st.integers(0, 2), steps=st.integers(1, 4))
    def next(self, which, steps):
        iterator, at = this = self.passes[which % len(self.passes)]
        assert [batch["id"] for batch in islice(iterator, steps)] == self.expected[at : at + steps]
        self.now = this[1] = at + steps

    @precondition(lambda self: self.passes)
    @rule(which=st.integers(0, 2))
    def abandon(self, which):
        self.passes.pop(which % len(self.passes))[0].close()

    @rule()
    def save(self):
        self.saved = self.outer.state_dict(), self.now

    @rule()
    def load(self):
        self.outer.load_state_dict(self.saved[0])
        self.now = self.saved[1]

    @rule()
    def another_world_size_is_refused(self):
        with pytest.raises(tk.DataError, match="world_size"):
            wrap(self.make(rank=0, world_size=3), self.layers).load_state_dict(self.saved[0])

    @invariant()
    def the_state_resumes_with_the_next_batch(self):
        (resumed := self.make(**self.ranks)).load_state_dict(self.outer.state_dict())
        assert next(iter(resumed))["id"] == self.expected[self.now]


TestLoaders, TestStreams = Loaders.TestCase, Streams.TestCase
TestLoaders.settings = TestStreams.settings = settings(stateful_step_count=20, max_examples=40)


@pytest.fixture
def stream(tmp_path):
    (tmp_path / "text.txt").write_text("x\n" * 40, encoding="utf-8")
    return tk.TextStream(tmp_path / "text.txt", "bytes", max_tokens=2, shuffle=False)


def lines(batches, count):
    return [int(batch["id"][0]) for batch in islice(batches, count)]


def test_new_prefetchers_go_on_in_a_stream(stream):
    assert [n for _ in range(3) for n in lines(tk.Prefetcher(stream), 4)] == list(range(1, 13))


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("form", [iter, lambda stream: DataLoader(stream, batch_size=None)])
def test_a_prefetcher_keeps_what_it_read_ahead_of_any_stream(stream, form, layers):
    prefetcher = wrap(form(stream), layers)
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


@pytest.mark.parametrize("form", ["loader", "sampler", "dataloader"])
def test_leaving_a_prefetcher_near_the_end_keeps_the_epoch(form):
    loader = tk.Loader(ITEMS[:20], batch_size=2)
    plain = DataLoader(ITEMS, batch_sampler=loader.sampler, collate_fn=tk.collate)
    source = {"loader": loader, "sampler": loader.sampler, "dataloader": plain}[form]
    for step, _ in enumerate(tk.Prefetcher(source, depth=4), 1):
        if step == 8:
            threading.Event().wait(0.1)  # for the thread to reach the end
            break
    assert (loader.epoch, loader.state_dict()["taken"]) == (0, [[1, 8]])


def test_a_whole_pass_inside_a_step_does_not_end_the_epoch():
    loader = tk.Loader(ITEMS[:20], batch_size=2)
    for step, _ in enumerate(islice(loader, 6), 1):
        assert step != 4 or len(list(loader)) == 10
    assert (loader.state_dict()["epoch"], loader.state_dict()["taken"]) == (0, [[1, 6]])


def test_a_subclass_keeps_its_own_iteration_in_a_prefetcher():
    class Ids(tk.Loader):
        def __iter__(self):
            return (batch["id"] for batch in super().__iter__())

    assert list(tk.Prefetcher(Ids(ITEMS[:2], batch_size=2, shuffle=False))) == [["ü0", "ü1"]]


@pytest.mark.skipif(sys.platform != "linux", reason="forked workers inherit the warning filter")
@pytest.mark.parametrize("persistent", [False, True])
def test_a_stream_says_that_dataloader_workers_cannot_go_on(stream, persistent):
    workers = {"num_workers": 2, "persistent_workers": persistent}
    plain = DataLoader(stream, batch_size=None, multiprocessing_context="fork", **workers)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "DataLoader workers have read")
        assert lines(plain, 4) == [1, 2, 3, 4]
        with pytest.raises(UserWarning, match="does not count their batches"):
            stream.state_dict()
        with pytest.raises(UserWarning, match="cannot go on.*StatefulDataLoader"):
            lines(plain, 4)
