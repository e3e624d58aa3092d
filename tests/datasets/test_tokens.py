import contextlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ttskit as tk

CODES = np.arange(15).reshape(5, 3)


def write_manifest(folder, *entries, name="all.json"):
    """Save each `(codes, text, n_tokens)`, arrays as .npy and the rest as .pt, in a manifest."""
    records = []
    for i, (codes, text, frames) in enumerate(entries):
        path = folder / f"{i}.{'npy' if isinstance(codes, np.ndarray) else 'pt'}"
        np.save(path, codes) if path.suffix == ".npy" else torch.save(codes, path)
        records.append({"token_path": path.name, "text": text, "n_tokens": frames})
    content = "\n".join(map(json.dumps, records)) if name.endswith("l") else json.dumps(records)
    (folder / name).write_bytes(content.encode())
    return folder / name


@pytest.mark.parametrize("name", ["all.json", "all.jsonl"])
def test_every_stored_shape_gives_frames_by_codebooks(tmp_path, name):
    stored = [CODES, CODES.T, CODES.astype("f4"), torch.tensor(CODES.T[None, None]).short()]
    dataset = tk.TokenTTSDataset(
        write_manifest(tmp_path, *[(c, " é ", 5) for c in stored], name=name)
    )
    for data in dataset, tk.write_store(tmp_path / "store", dataset):
        (batch,) = tk.Loader(data, max_frames=20, shuffle=False)
        assert batch["codes"].tolist() == [CODES.tolist()] * 4
        assert [dataset.tokenizer.decode(row) for row in batch["tokens"]] == ["é"] * 4


@pytest.mark.parametrize("stored", [np.asarray, np.transpose])
def test_a_square_file_follows_the_others(tmp_path, stored):
    manifest = write_manifest(tmp_path, (stored(CODES[:3]), "a", 3), (stored(CODES), "b", 5))
    assert tk.TokenTTSDataset(manifest)[0]["codes"].tolist() == CODES[:3].tolist()


def test_one_codebook_limits_and_fixed_ids(tmp_path):
    manifest = write_manifest(tmp_path, (np.arange(4), "c", 4), (torch.arange(3)[None], "ba", 3))
    with pytest.warns(UserWarning, match="Left out 1 of 2"):
        dataset = tk.TokenTTSDataset(manifest, text="characters", max_item_frames=3)
    assert dataset.skipped == ["0.npy"] and dataset.lengths("codes").tolist() == [3]
    assert (dataset[0]["codes"].tolist(), dataset[0]["tokens"].tolist()) == (
        [[0], [1], [2]],
        [67, 66],
    )
    with pytest.raises(tk.DataError, match="All 2 entries"):
        tk.TokenTTSDataset(manifest, max_item_frames=2)


def test_further_keys_and_windows_paths(tmp_path):
    (tmp_path / "codes").mkdir()
    np.save(tmp_path / "codes/a.npy", CODES)
    entry = {"token_path": "codes\\a.npy", "text": "a", "n_tokens": 5.0}
    records = [{**entry, "id": i, "speaker": name} for i, name in enumerate("xxy")]
    (tmp_path / "all.json").write_text(json.dumps(records), encoding="utf-8-sig")
    dataset = tk.TokenTTSDataset(tmp_path / "all.json")
    assert tuple(dataset[2]) == dataset.fields and dataset[2]["id"] == "2"
    assert tk.balance(dataset, by="speaker").tolist() == [0.25, 0.25, 0.5]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ((CODES, "a", 6), r"entry 1: n_tokens is 6, but .*0.npy has shape \(5, 3\)"),
        ((np.array([1500]), "a", 1), "0.npy holds code 1500, outside a codebook of 1024"),
        ((np.array([-1]), "a", 1), "holds code -1"),
        ((torch.tensor([0.5]), "a", 1), "0.pt holds values that are not whole"),
        (({"codes": torch.ones(1)}, "a", 1), "0.pt holds a dict"),
        ((Path("x"), "a", 1), "0.pt needs unpickling"),
        ((CODES, " ", 5), "entry 1: There is no text left"),
        ((CODES, None, 5), "entry 1: text is None"),
        ((CODES, "a", "5"), "entry 1: n_tokens is '5'"),
        ((CODES[:0], "a", 0), "entry 1: n_tokens is 0"),
    ],
)
def test_faults_name_file_and_cause(tmp_path, entry, message):
    with pytest.raises(tk.DataError, match=message):
        tk.TokenTTSDataset(write_manifest(tmp_path, entry), codebook_size=1024)[0]


def test_missing_and_empty_files(tmp_path):
    manifest = write_manifest(tmp_path, (torch.arange(3), "a", 3))
    (tmp_path / "0.pt").unlink()
    with pytest.raises(tk.DataError, match="entry 1: .*0.pt is missing"):
        tk.TokenTTSDataset(manifest)[0]
    with pytest.raises(tk.DataError, match="all.json is empty"):
        tk.TokenTTSDataset(write_manifest(tmp_path))


ANY = st.none() | st.integers() | st.floats() | st.text("a\0é\ud800") | st.lists(st.integers())
GOOD = {"token_path": "0.npy", "text": "a", "n_tokens": 5}


@pytest.mark.slow
@given(st.dictionaries(st.sampled_from([*GOOD, "id", "codes"]), ANY), st.integers(0, 300))
def test_any_manifest_gives_items_or_a_data_error(tmp_path_factory, changes, cut):
    manifest = write_manifest(tmp_path_factory.mktemp("fuzz"), (CODES, "a", 5))
    content = json.dumps([GOOD | changes]).encode()
    for version in content, content[:cut]:
        manifest.write_bytes(version)
        with contextlib.suppress(tk.DataError):
            assert tk.TokenTTSDataset(manifest)[0]["codes"].size == 15
