import json
import pickle
import shutil

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, DataLoader, Subset

import ttskit as tk
from tests.toys import assert_all_same, assert_same, make_items

ITEMS = make_items(30)


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr("ttskit.store.shards.SHARD_BYTES", 9000)


@pytest.fixture
def folder(tmp_path):
    tk.write_store(tmp_path / "store", ITEMS, pad_values={"mel": -3})
    return tmp_path / "store"


def manifest(folder):
    return json.loads((folder / "manifest.json").read_bytes())


def shard(folder, number=1):
    return folder / manifest(folder)["shards"][number]["file"]


def test_items_come_back_as_writable_copies(folder):
    store = tk.open_store(folder)
    assert_all_same(store, ITEMS)
    store[0]["mel"][:] = 0
    assert_same(store[0], ITEMS[0])
    assert_same(store[torch.tensor(-1)], ITEMS[-1])
    with pytest.raises(IndexError, match="30 rows"):
        store[30]


def test_selections_columns_and_splits(folder):
    store = tk.open_store(folder)
    assert_all_same(store[store["speaker_id"] == 1][[4, 0]], [ITEMS[13], ITEMS[1]])
    assert store[5:9].lengths("mel").tolist() == [len(item["mel"]) for item in ITEMS[5:9]]
    assert_same(tk.collate(store[5:9]), tk.collate(ITEMS[5:9], pad_values={"mel": -3}))
    corpus = tk.Corpus({"id": store["id"], "text": store["id"]})
    for ours, theirs in zip(store.split(0.3, seed=2), corpus.split(0.3, seed=2)):
        assert len(ours) and list(ours["id"]) == list(theirs["id"])
    assert "30 items" in repr(store) and "uint16" in store._repr_html_()
    assert "0 items" in store[:0]._repr_html_()


def test_a_split_follows_the_column_and_items_without_ids_keep_their_side(tmp_path):
    items = [{"tokens": [n]} for n in range(60)]
    whole, fewer = (tk.write_store(tmp_path / f"{n}", items[n:]).split(0.3)[1] for n in (0, 1))
    held = [ids[0] for ids in whole["tokens"] if ids[0]]
    assert 5 < len(held) < 35 and [ids[0] for ids in fewer["tokens"]] == held
    named = [item | {"split": x} for item, x in zip(items, ["train", "dev", "test", "train"])]
    sides = tk.write_store(tmp_path / "named", named)[::-1].split(0.5)
    assert [[ids[0] for ids in side["tokens"]] for side in sides] == [[3, 0], [1]]


def test_stats(tmp_path):
    items = [item | {"pitch": np.array([0, 100.0 + n])} for n, item in enumerate(make_items(50))]
    store = tk.write_store(tmp_path, items)[3:]
    mels = np.concatenate([item["mel"] for item in items[3:]], dtype=float)
    assert store.stats("mel") == pytest.approx((mels.mean(), mels.std()))
    np.testing.assert_allclose(store.stats("mel", by_band=True), (mels.mean(0), mels.std(0)), 1e-6)
    assert store.stats("pitch") == pytest.approx((126, np.arange(47).std()))


def test_every_kind_of_value(tmp_path):
    items = [
        {"flag": n > 0, "bits": np.ones(n, bool), "cube": np.ones((n, 2, 3)), "list": [1] * n}
        | {"text": "é\0" * n, "words": ["a", "b"][: n + 1], "none": None, "big": [2**40 * n]}
        for n in range(3)
    ]
    store = tk.write_store(tmp_path, items)
    assert_all_same(store, items)
    for rows in ([0], [0, 1, 2]):
        assert_same(tk.collate(store.__getitems__(rows)), tk.collate([items[i] for i in rows]))


def test_a_late_large_value_widens_the_earlier_shards(tmp_path):
    items = [*ITEMS, ITEMS[0] | {"codes": np.array([[70_000, -1]]), "speaker_id": 0.5}]
    assert_all_same(tk.write_store(tmp_path, items), items)


def test_a_source_may_reuse_its_array(tmp_path):
    array = np.zeros(1, np.float32)
    store = tk.write_store(tmp_path, ({"x": np.add(array, 1, out=array)} for _ in range(3)))
    assert [item["x"][0] for item in store] == [1, 2, 3]


def test_pyarrow_alone_reads_a_moved_store(folder):
    moved = shutil.move(folder, folder.with_name("möved"))
    files = [manifest(moved)["index"], *manifest(moved)["shards"]]
    index, *shards = (pa.ipc.open_file(str(moved / f["file"])).read_all() for f in files)
    assert len(shards) > 3 and shards[0]["codes"].type.value_type.value_type == pa.uint16()
    for item, place in zip(ITEMS, index.to_pylist(), strict=True):
        assert shards[place["#shard"]]["mel"][place["#row"]].as_py() == item["mel"].tolist()
    assert_all_same(tk.open_store(moved), ITEMS)


def test_a_users_collator_sees_an_ordinary_list(folder):
    def longest_first(items):
        items.sort(key=lambda item: -len(item["mel"]))
        items[0]["id"] = "changed"
        return tk.collate(items), items[1:]

    loader = DataLoader(tk.open_store(folder), batch_size=30, collate_fn=longest_first)
    [(batch, rest)] = loader
    assert batch["mel_lengths"].tolist() == sorted((len(i["mel"]) for i in ITEMS), reverse=True)
    assert batch["id"][0] == "changed" and batch["mel"][-1, -1, 0] == -3 and len(rest) == 29


def test_pickles_as_a_reference(folder):
    store = tk.open_store(folder)
    whole, part = pickle.dumps(store), pickle.dumps(store[[7, 2]])
    assert max(len(whole), len(part)) < 600
    assert_all_same(pickle.loads(part), [ITEMS[7], ITEMS[2]])
    tk.write_store(folder, ITEMS + ITEMS)
    assert_all_same(pickle.loads(whole), ITEMS)
    tk.write_store(folder, ITEMS[:5], overwrite=True)
    for stale in (whole, part):
        with pytest.raises(tk.DataError, match="was replaced"):
            pickle.loads(stale)


def test_the_fingerprint_follows_the_contents_alone(folder, tmp_path):
    store = tk.open_store(folder)
    assert tk.write_store(tmp_path / "part", ITEMS[4:]).fingerprint == store[4:].fingerprint
    changed = [ITEMS[0] | {"mel": ITEMS[0]["mel"] + 1}, *ITEMS[1:]]
    others = (tk.write_store(tmp_path / "changed", changed), store[::-1], store[1:])
    assert store.fingerprint not in [other.fingerprint for other in others]


def test_several_stores_open_as_one(tmp_path):
    parts = [tk.write_store(tmp_path / str(n), ITEMS[n : n + 10]).path for n in (0, 10, 20)]
    assert_all_same(tk.Loader(tk.open_store(parts), batch_size=7), tk.Loader(ITEMS, batch_size=7))
    other = tk.write_store(tmp_path / "other", make_items(2, bands=5))
    with pytest.raises(tk.DataError, match=r"\['mel'\].*do not join"):
        tk.open_store([parts[0], other.path])
    noted = tk.write_store(tmp_path / "noted", [ITEMS[10] | {"note": "x"}])
    with pytest.warns(UserWarning, match=r"\['note'\].*leaves out"):
        assert_all_same(tk.open_store([parts[0], noted.path]), ITEMS[:11])


def test_a_reader_keeps_the_old_store_when_it_is_replaced(folder):
    batches = iter(tk.Loader(tk.open_store(folder), batch_size=2, pad_values={"mel": 0}))
    seen = [next(batches)]
    new = tk.write_store(folder, make_items(5, seed=1), overwrite=True)
    assert_all_same([*seen, *batches], tk.Loader(ITEMS, batch_size=2))
    assert_all_same(new, make_items(5, seed=1))


@pytest.mark.parametrize(
    ("damage", "message"),
    [(lambda p: p.unlink(), "is missing"), (lambda p: p.write_bytes(b"ARROW1"), "cut short")],
)
def test_a_lost_shard_is_named_and_a_rerun_restores_it(folder, damage, message):
    damage(shard(folder))
    untouched = shard(folder, 0).stat().st_mtime_ns
    with pytest.raises(tk.DataError, match=f"{shard(folder).name}.*{message}"):
        tk.open_store(folder)
    assert_all_same(tk.write_store(folder, ITEMS), ITEMS)
    assert shard(folder, 0).stat().st_mtime_ns == untouched


def test_verify_finds_a_flipped_byte(folder):
    tk.open_store(folder).verify()
    data = bytearray(shard(folder).read_bytes())
    data[len(data) // 2] ^= 1
    shard(folder).write_bytes(data)
    with pytest.raises(tk.DataError, match=shard(folder).name):
        tk.open_store(folder).verify()
    tk.write_store(folder, ITEMS).verify()


def test_a_newer_format_is_neither_read_nor_overwritten(folder):
    (folder / "manifest.json").write_bytes(json.dumps(manifest(folder) | {"version": 4}).encode())
    for act in (tk.open_store, lambda path: tk.write_store(path, ITEMS, overwrite=True)):
        with pytest.raises(tk.DataError, match="version 4.*version 3"):
            act(folder)


@pytest.mark.parametrize("outside", ["../{name}", "{path}", "..\\{name}"])
def test_a_manifest_reaches_nothing_outside_its_folder(folder, outside):
    victim = shutil.copyfile(shard(folder), folder.parent / shard(folder).name)
    edited = manifest(folder)
    edited["shards"][1]["file"] = outside.format(name=victim.name, path=victim)
    (folder / "manifest.json").write_bytes(json.dumps(edited).encode())
    for act in (tk.open_store, lambda path: tk.write_store(path, ITEMS[:1], overwrite=True)):
        with pytest.raises(tk.DataError, match="store's folder"):
            act(folder)
    assert victim.exists()


JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["file", "bytes", "mel"]), inner)
    ),
    max_leaves=4,
)


@pytest.mark.slow
def test_any_manifest_opens_or_is_refused(folder):
    good = manifest(folder)

    @given(st.dictionaries(st.sampled_from(sorted(good)), JSON, max_size=2), st.booleans())
    def check(changes, cut):
        text = json.dumps(good | changes).encode()
        (folder / "manifest.json").write_bytes(text[: len(text) // 2] if cut else text)
        try:
            assert_all_same(tk.open_store(folder), ITEMS)
        except tk.DataError as error:
            assert str(folder) in str(error)

    check()


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json"])
def test_a_folder_that_is_no_store_is_left_alone(tmp_path, name):
    (tmp_path / name).write_bytes(b"{}")
    with pytest.raises(tk.DataError, match="not a store"):
        tk.write_store(tmp_path, ITEMS, overwrite=True)
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [(name, b"{}")]


def test_a_users_file_in_a_store_survives_a_rewrite(folder):
    (folder / "mine.arrow").write_bytes(b"x")
    tk.write_store(folder, ITEMS[:1], overwrite=True)
    assert len(list(folder.glob("*.arrow"))) == 3 and (folder / "mine.arrow").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mel": np.full((2, 4), np.nan)}, "'mel' holds NaN"),
        ({"mel": np.ones((2, 5))}, r"'mel' is .*\[5\].*\[4\]"),
        ({"tokens": "abc"}, "'tokens' is .*string"),
        ({"speaker_id": 2**63}, "too large"),
        ({"extra": 1}, "has the fields"),
    ],
)
def test_a_bad_item_is_named_and_the_old_store_stays(folder, change, message):
    with pytest.raises(tk.DataError, match=rf"Item 30 \(id 'ü0'\).*{message}"):
        tk.write_store(folder, [*make_items(30, seed=5), ITEMS[0] | change])
    assert_all_same(tk.open_store(folder), ITEMS)


def test_no_items(tmp_path):
    with pytest.raises(tk.DataError, match="no items"):
        tk.write_store(tmp_path, iter([]))


def test_items_of_stores_that_pad_differently_need_one_value(folder, tmp_path):
    first, out = tk.open_store(folder), tmp_path / "joined"
    second = tk.write_store(tmp_path / "second", ITEMS[:2], pad_values={"mel": -4})
    for items in (ConcatDataset([first, second]), [*first, *second]):
        with pytest.raises(tk.DataError, match="pad 'mel' differently"):
            tk.write_store(out, items)
        assert tk.write_store(out, items, pad_values={"mel": -5}).pad_values == {"mel": -5}


def test_a_datasets_own_padding_is_written_and_not_its_stores(folder, tmp_path):
    rescaled = Subset(tk.open_store(folder), range(3))
    rescaled.pad_values = {"mel": 0}
    assert tk.write_store(tmp_path / "rescaled", rescaled).pad_values == {}


def test_items_whose_ids_mean_different_things_are_not_written(tmp_path):
    corpus, out = tk.demo_corpus()[:1], tmp_path / "joined"
    ann, bo = (tk.prepare(corpus.with_columns(speaker=name), mel=None) for name in ("ann", "bo"))
    for items, like in ([*ann, *bo], None), (bo, ann):
        with pytest.raises(tk.DataError, match="number 'speaker_id' differently"):
            tk.write_store(out, items, like=like)
    with pytest.raises(TypeError, match="like= takes a store"):
        tk.write_store(out, ann, like=ann.recipe)
    assert not (out / "manifest.json").exists()
