"""A value is computed again only when its own inputs change."""

import json
import os
import re
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ttskit as tk
from tests.releases.test_first import EXPECTED, V1, old_tones
from tests.store.test_preparing import Codec
from tests.toys import assert_all_same, write_tone
from ttskit.cli import main
from ttskit.features import durations, mel, prosody
from ttskit.files import file_lock
from ttskit.store import shards

PEAK = {"peak": tk.Feature(np.max, cache_key=1)}


@pytest.fixture
def calls(monkeypatch):
    """Call it for the number of clips that each extractor has got since the last call."""
    counts = Counter()

    def count(owner, attribute, name):
        real = getattr(owner, attribute)

        def counting(*arguments, **options):
            counts[name] += len(arguments[1]) if name == "codes" else 1
            return real(*arguments, **options)

        monkeypatch.setattr(owner, attribute, counting)

    count(mel, "log_mel", "mel"), count(Codec, "__call__", "codes")
    count(prosody, "energy", "energy"), count(prosody, "token_means", "token_energy")
    count(durations, "count_frames", "durations")
    return lambda: {name: counts.pop(name) for name in list(counts)}


@pytest.fixture(params=["named", "cached"])
def folder(request, out):
    return out if request.param == "named" else None


def test_edits_decode_nothing_and_call_only_what_depends_on_them(corpus, folder, computed, calls):
    corpus = corpus.with_columns(text="abc", frames=[[20, 20, 3]] * 8)
    options = {"codec": Codec(), "energy": True, "durations": "frames", "overwrite": True}
    tk.prepare(corpus, folder, **options)
    assert len(computed()) == 8 and set(calls().values()) == {8}

    corpus = corpus.with_columns(text=["cab"] + ["abc"] * 7)
    assert tk.prepare(corpus, folder, **options)[0]["tokens"].tolist() == [68, 66, 67]
    assert calls() == {"durations": 1, "token_energy": 1}
    corpus = corpus[[7, 6, 4, 3, 0]].with_columns(score=np.arange(5), speaker="al")
    store = tk.prepare(corpus, folder, text="bytes", **options)
    assert store[4]["tokens"].tolist() == [100, 98, 99] and store[4]["score"] == 4
    assert calls() == {} and computed() == []

    store = tk.prepare(corpus, folder, text=tk.tokenizer("characters", blank=True), **options)
    assert store[0]["durations"].tolist() == [0, 20, 0, 20, 0, 3, 0]
    assert calls() == {"durations": 5, "token_energy": 5} and computed() == []


def test_adding_a_feature_calls_that_feature_alone(corpus, folder, calls):
    seen = []
    features = {"peak": tk.Feature(lambda wave: seen.append(1) or wave.max(), cache_key=1)}
    tk.prepare(corpus, folder, codec=Codec())
    calls()
    for _ in range(2):
        store = tk.prepare(corpus, folder, codec=Codec(), features=features)
    assert calls() == {} and len(seen) == 8 and store["peak"] == pytest.approx(0.5, abs=1e-3)
    tk.prepare(corpus, folder, codec=Codec(), features=features, energy=True)
    assert calls() == {"energy": 8} and len(seen) == 8


def test_rows_that_a_new_feature_fails_on_keep_their_other_values(corpus, out, calls):
    tk.prepare(corpus, out, codec=Codec())
    calls()
    answers = iter([1.0])
    failing = {"peak": tk.Feature(lambda wave: next(answers), cache_key=1)}
    with pytest.warns(UserWarning, match="7 of 8 rows"):
        tk.prepare(corpus, out, codec=Codec(), features=failing, errors="skip")
    assert len(tk.prepare(corpus, out, codec=Codec(), features=PEAK)) == 8 and calls() == {}


EDITS = {
    "text": lambda c, n: c.with_columns(text=np.where(c["id"] == f"t{n}", "zap", c["text"])),
    "drop": lambda c, n: c[np.arange(len(c)) != n % 7 + 1],
    "reorder": lambda c, n: c[np.random.default_rng(n).permutation(len(c))],
    "repeat": lambda c, n: c[[n % len(c), *range(len(c))]],
    "column": lambda c, n: c.with_columns(**{f"score{n % 2}": np.arange(len(c)) * n}),
    "speaker": lambda c, n: c.with_columns(speaker=f"s{n}"),
    "cut": lambda c, n: c.with_columns(start=np.where(c["id"] == f"t{n}", 0.1, c["start"])),
}
OPTIONS = st.fixed_dictionaries({
    "text": st.sampled_from(["characters", "english"]),
    "energy": st.booleans(),
    "features": st.sampled_from([None, PEAK]),
})  # fmt: skip


@pytest.mark.slow
@settings(max_examples=5, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(st.sampled_from(sorted(EDITS)), st.integers(0, 7), OPTIONS), max_size=4))
def test_any_series_of_edits_equals_a_fresh_prepare(corpus, folder, steps):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        folder = folder and Path(scratch, "store")
        tk.prepare(corpus, folder)
        for step, (edit, number, options) in enumerate(steps):
            corpus = EDITS[edit](corpus, number)
            store = tk.prepare(corpus, folder, overwrite=True, **options)
            fresh = tk.prepare(corpus, Path(scratch, str(step)), like=store, **options)
            assert_all_same(store, fresh)
            assert store.fingerprint == fresh.fingerprint
            store.verify()


def test_a_removed_row_is_gone_from_a_named_folder(corpus, out):
    corpus = corpus.with_columns(text=["A secret."] + ["Hello."] * 7)
    secrets = tk.prepare(corpus, out)[0]["mel"].tobytes(), b"A secret."

    def found():
        return [any(s in path.read_bytes() for path in out.iterdir()) for s in secrets]

    assert found() == [True, True]
    tk.prepare(corpus[1:], out)
    assert found() == [False, False]


def test_a_copy_does_not_hide_damage(corpus, out):
    tk.prepare(corpus[:2], out)
    shard = max(out.iterdir(), key=lambda path: path.stat().st_size)
    shard.write_bytes(shard.read_bytes()[:20_000] + b"oops" + shard.read_bytes()[20_004:])
    with pytest.raises(tk.DataError, match=f"{shard.name} is damaged.*Delete it"):
        tk.prepare(corpus[1:2], out)
    shard.unlink()
    with pytest.warns(UserWarning, match="Repairing"):
        assert_all_same(tk.prepare(corpus[1:2], out), tk.prepare(corpus[1:2]))


def test_selections_in_the_cache_share_their_shards(corpus, cache):
    def mels():
        return {p.stat().st_ino for p in cache.rglob("*.arrow") if p.stat().st_size > 10_000}

    tk.prepare(corpus)
    before = mels()
    assert [len(tk.prepare(corpus[rows])) for rows in ([0, 2, 5], slice(1, None))] == [3, 7]
    assert len(before) == 4 and mels() == before


def test_without_hard_links_values_are_copied(corpus, cache, computed, monkeypatch):
    def refuse(*_):
        raise PermissionError("no hard links on this file system")

    whole = tk.prepare(corpus)
    computed()
    monkeypatch.setattr(os, "link", refuse)
    assert_all_same(tk.prepare(corpus[1:], like=whole), whole[1:])
    assert computed() == []


def test_the_command_lists_the_cache_and_empties_it_safely(corpus, cache, capsys):
    whole, part = tk.prepare(corpus), tk.prepare(corpus[:3])
    own = tk.prepare(corpus[:1], cache / "mine/voice").path
    (whole.path / "notes.txt").write_bytes(b"mine")
    tk.measure(corpus, PEAK)
    assert main(["cache"]) == 0
    listed = capsys.readouterr().out
    assert (
        "measures.sqlite" in listed
        and "8 items" in listed
        and "3 items" in listed
        and re.search(r"holds 0.[12] MB\n$", listed)
    )
    with file_lock(part.path / ".lock"):
        main(["cache", "--clear"])
    assert f"Kept {part.path}" in capsys.readouterr().out
    assert not list(cache.glob("*.sqlite"))
    assert not list(whole.path.glob("*.arrow")) and (whole.path / "notes.txt").exists()
    assert_all_same(tk.open_store(part.path), part)
    assert len(tk.open_store(own)) == 1 and whole[7]["mel"].shape == (43, 80)
    (whole.path / "notes.txt").unlink()
    assert tk.prepare(corpus).fingerprint == whole.fingerprint


class OldCodec:
    sample_rate, cache_key = 22_050, "count"

    def __call__(self, waves):
        return [np.zeros((1, 1), int) for _ in waves]


OLD = {"energy": True, "wave": True, "durations": "frames", "codec": OldCodec()}


@pytest.fixture
def old_corpus(work_in):
    """The corpus behind the stores of format version 1, in a copy of their folder."""
    work_in(V1 / "objects")
    return old_tones()


def test_a_version_1_store_gives_its_values_to_an_edited_corpus(old_corpus, computed):
    old = list(tk.open_store("prepared"))
    edited = old_corpus.with_columns(text=["b", *old_corpus["text"][1:]], note="x")[:5]
    store = tk.prepare(edited, "prepared", **OLD)
    assert computed() == [] and store[0]["text"] == "b"
    assert json.loads(Path("prepared/manifest.json").read_bytes())["version"] == shards.VERSION
    for item, was in zip(list(store)[1:], old[1:]):
        assert_all_same([item], [was | {"note": "x"}])
    cached = tk.prepare(old_corpus[::-1], dtype="float16", text="bytes")
    assert computed() == []
    for item, fresh in zip(cached, tk.prepare(old_corpus[::-1], "new", like=cached), strict=True):
        # Another CPU made the samples, and its FFT may round to the next float16.
        np.testing.assert_allclose(item.pop("mel"), fresh.pop("mel"), atol=2**-7)
        assert_all_same([item], [fresh])


def test_version_1_values_come_from_several_stores_field_by_field(old_corpus, calls, computed):
    shutil.copytree("prepared", f"cache/{'f' * 12}/{'f' * 12}")  # the other has float16 mels alone
    twice = old_corpus + old_corpus[:1].with_columns(id="again")
    store = tk.prepare(twice, dtype="float16", like="prepared", **OLD)
    assert calls() == {} and computed() == [] and store[6]["codes"].size > 1


def test_a_version_1_store_keeps_nothing_that_is_stale(old_corpus, computed):
    write_tone(Path(old_corpus[1]["audio"]), seconds=8 * 256 / 22_050, hertz=2000)
    frames = old_corpus["frames"]
    frames[2] = [1, 1, 8]
    store = tk.prepare(old_corpus.with_columns(frames=frames), "prepared", **OLD)
    assert computed() == ["t1", "t2"] and store[2]["durations"].tolist() == [1, 1, 8]
    assert store[1]["mel"][3].argmax() > 30 and store[0]["mel"][3].argmax() == 11


def test_old_states_fit_the_same_items_in_the_new_format(old_corpus):
    tk.prepare(old_corpus[::-1], "prepared", **OLD)
    store = tk.prepare(old_corpus, "prepared", **OLD)
    assert store.fingerprint != EXPECTED["fingerprint"]
    tk.Loader(store, max_frames=32, pad_to=2, seed=3).load_state_dict(EXPECTED["loader state"])
    other = tk.prepare(old_corpus.with_columns(speaker="al"), "prepared", **OLD)
    with pytest.raises(tk.DataError, match="other data"):
        tk.Loader(other, max_frames=32, pad_to=2, seed=3).load_state_dict(EXPECTED["loader state"])
