"""`split`, and what every export does with the rows that it holds out."""

import csv
import gzip
import hashlib
import json
import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ttskit as tk
from tests.toys import write_tone
from ttskit.corpus.formats.trainers import TRAINERS
from ttskit.corpus.formats.writers import WRITERS

pytestmark = pytest.mark.filterwarnings("error:(train|val) is empty")


def rows(n, name="u", **columns):
    ids = [f"{name}{i}" for i in range(n)]
    usual = {"id": ids, "audio": [f"{id}.wav" for id in ids], "text": [f"Say {id}." for id in ids]}
    return tk.Corpus(usual | {"speaker": name} | columns)


def hashed(labels, val, seed=0):
    """Return the labels that the earlier releases held out."""
    digests = {x: hashlib.blake2b(f"{seed}:{x}".encode(), digest_size=8).digest() for x in labels}
    return {x for x, digest in digests.items() if int.from_bytes(digest, "little") < val * 2**64}


@pytest.fixture(params=["corpus", "store"])
def split(request, tmp_path):
    """Split a corpus, or a store of its rows, into two sets of ids."""

    def split(corpus, *args, **options):
        if request.param == "store":
            items = [{k: v for k, v in row.items() if v is not None} for row in corpus]
            corpus = tk.write_store(tmp_path / str(len(list(tmp_path.iterdir()))), items)
        return [set(side["id"]) for side in corpus.split(*args, **options)]

    return split


def test_where_no_rule_applies_the_hash_of_the_id_or_the_group_decides(split):
    corpus = rows(200, speaker=np.arange(200) % 40, source="web")
    for seed in 0, 1:
        train, val = split(corpus, 0.1, seed=seed)
        assert val == hashed(corpus["id"], 0.1, seed) and train == set(corpus["id"]) - val
    held = np.isin(corpus["speaker"], list(hashed(corpus["speaker"], 0.3)))
    assert split(corpus, 0.3, by="speaker")[1] == set(corpus["id"][held])


def test_a_categorical_column_may_have_gaps():
    names = pa.array(["test", None, "dev", "train"]).dictionary_encode()
    assert [side["id"].tolist() for side in rows(4, split=names).split(0)] == [["u1", "u3"], ["u2"]]


def test_the_ends_of_the_range():
    assert [len(side) for val in (0, 1) for side in rows(3).split(val)] == [3, 0, 0, 3]
    assert [len(side) for side in rows(3)[:0].split()] == [0, 0]
    with pytest.raises(ValueError, match="val=5"):
        rows(3).split(5)


def test_the_column_decides(split):
    names = ["train-clean-100", "Training", "dev-other", "validation", "test", "eval", "holdout"]
    assert split(rows(7, split=names), 0.9) == [{"u0", "u1"}, {"u2", "u3"}]


def test_val_is_drawn_from_the_training_rows_if_no_row_validates(split):
    corpus = rows(100, split=["train"] * 60 + ["test"] * 40)
    train, val = split(corpus, 0.2)
    assert val == hashed(corpus["id"][:60], 0.2) and train == set(corpus["id"][:60]) - val


def test_rows_keep_their_side_through_joins(split):
    named = rows(2, "n", split=["train", "dev"])
    joined = tk.concat({"all": tk.concat({"a": rows(100).with_columns(split=""), "b": named})})
    expected = {f"all_a_{id}" for id in hashed(rows(100)["id"], 0.2)} | {"all_b_n1"}
    assert split(joined, 0.2)[1] == expected


@pytest.mark.parametrize("changed", [{"text": "Other words."}, {"audio": "copy.wav"}])
def test_a_copy_stays_with_its_original(split, changed):
    corpus = rows(100)
    name, value = next(iter(changed.items()))
    ids = [f"v{i}" for i in range(40)]
    copies = corpus[:40].with_columns(id=ids, **{name: [f"{id} {value}" for id in ids]})
    held = hashed(corpus["id"], 0.3)
    expected = held | {f"v{i}" for i in range(40) if f"u{i}" in held}
    assert split(corpus + copies, 0.3)[1] == split((corpus + copies)[::-1], 0.3)[1] == expected


def test_a_copy_of_a_test_row_is_not_trained_on(split):
    corpus = rows(4, split=["train", "val", "test", ""], text=["A.", "B.", "Good day.", "good day"])
    assert split(corpus) == [{"u0"}, {"u1"}]


@pytest.mark.parametrize(
    "columns",
    [
        {"text": [str(i % 10) for i in range(60)]},
        {"text": [f"Say {i % 45}." for i in range(60)], "speaker": ["a"] * 45 + ["b"] * 15},
        {"audio": "talk.wav", "start": range(60), "end": range(1, 61)},
        {"text": "", "audio": ""},
    ],
    ids=["digits", "other speakers", "other spans", "blanks"],
)
def test_what_is_no_copy_is_split_by_its_id(split, columns):
    assert split(rows(60, **columns), 0.3)[1] == hashed(rows(60)["id"], 0.3)


def test_groups_that_share_a_sentence_stay_together_unless_most_do():
    episodes, texts = np.arange(60) % 20, rows(60)["text"]
    texts[[3, 4]] = "Thank you."
    for seed in range(10):
        val = rows(60, episode=episodes, text=texts).split(0.5, by="episode", seed=seed)[1]
        assert (3 in val["episode"]) == (4 in val["episode"])
    texts[:20] = "Welcome."
    val = rows(60, episode=episodes, text=texts).split(0.5, by="episode")[1]
    assert set(val["episode"]) == hashed(range(20), 0.5)


@pytest.mark.parametrize("val", [0.01, 0.99])
def test_neither_side_is_empty(split, val):
    assert sorted(map(len, split(rows(8), val))) == [1, 7]
    assert sorted(map(len, split(rows(9, episode=list("abc") * 3), val, by="episode"))) == [3, 6]


def test_a_side_that_an_earlier_rule_empties_is_named():
    with pytest.warns(UserWarning, match="val is empty"):
        assert len(rows(3).split(by="speaker")[0]) == 3
    with pytest.warns(UserWarning, match="train is empty"):
        assert len(rows(3, split="test").split()[0]) == 0


def test_a_list_without_a_split_column_refuses_to_mix_sides(tmp_path):
    corpus = rows(2, split=["train", "test"], speaker="")
    with pytest.raises(tk.DataError, match="would mix held-out rows"):
        corpus.write(tmp_path / "train.txt")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("format", ["ljspeech", "nemo", "parquet", "csv"])
def test_an_export_of_test_rows_alone_stays_held_out(tmp_path, format):
    tone = write_tone(tmp_path / "a.wav")
    rows(2, audio=tone, split="test", speaker="").export(tmp_path / "out", format=format)
    assert tk.read_corpus(tmp_path / "out")["split"].tolist() == ["test", "test"]


def test_a_trainer_needs_rows_to_train_on(tmp_path):
    with pytest.raises(tk.DataError, match="holds out every row"):
        rows(2, split="dev").export(tmp_path, format="piper")


# The file that each format's trainer is pointed at. `filelist` and `nemo` have two names.
TRAINING_LISTS = {
    **dict.fromkeys(["piper", "f5", "ljspeech"], "metadata.csv"),
    "xtts": "metadata_train.csv",
    "styletts2": "train_list.txt",
    "gpt_sovits": "train.list",
    "filelist": "train_list.txt filelist.txt",
    "nemo": "train_manifest.json manifest.json",
    "lhotse": "cuts.jsonl.gz",
}


def trained_on(folder, format):
    """Return the ids in an export's training list, read without ttskit."""
    if format == "parquet":
        shards = folder.glob("data/train-*")
        return [id for shard in shards for id in pq.read_table(shard)["id"].to_pylist()]
    if format == "xlsx":
        names, *cells = (
            pytest.importorskip("openpyxl").load_workbook(folder / "metadata.xlsx").active.values
        )
        table = [dict(zip(names, row)) for row in cells]
    elif format == "csv":
        table = csv.DictReader((folder / "metadata.csv").read_text().splitlines())
    else:
        (path,) = (folder / n for n in TRAINING_LISTS[format].split() if (folder / n).exists())
        data = gzip.decompress(path.read_bytes()) if format == "lhotse" else path.read_bytes()
        lines = data.decode().splitlines()[format in ("f5", "xtts") :]
        return [json.loads(s)["id"] if s[0] == "{" else Path(s.split("|")[0]).stem for s in lines]
    return [row["id"] for row in table if (row.get("split") or "train").startswith("train")]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:format=.* leaves out columns")
@pytest.mark.parametrize("format", [*WRITERS, *TRAINERS])
def test_no_held_out_row_reaches_a_training_list(tmp_path, format):
    for module in {"styletts2": ["phonemizer"], "xlsx": ["openpyxl"]}.get(format, []):
        pytest.importorskip(module)
    talk = write_tone(tmp_path / "talk.wav", seconds=12)
    for seed in range(8):
        rng, out = random.Random(f"{format} {seed}"), tmp_path / str(seed)
        names = rng.sample(["train-a", "dev", "validation", "test", "holdout", None], seed % 4)
        starts = [*range(10), *rng.sample(range(2, 10), 2)]  # the last two rows are copies
        splits = ["train", None, *(rng.choice([*names, "train"]) for _ in range(8)), None, None]
        texts = [f"They say {number} now." for number in range(12)]
        ends = [start + 0.75 for start in starts]
        corpus = rows(
            12, audio=talk, start=starts, end=ends, text=texts, split=splits, language="en"
        )
        corpus = corpus[rng.sample(range(12), 12)]
        corpus = tk.concat({"x": corpus}) if rng.random() < 0.5 else corpus
        val = rng.choice([None, 0.3])
        new = corpus.export(out, format=format, val=val, sample_rate=8000)

        trained = trained_on(out, format)
        named = [s is not None and not s.startswith("train") for s in corpus["split"]]
        held = np.isin(corpus["start"], corpus["start"][named])
        assert trained and set(trained).isdisjoint(corpus["id"][held])
        if val:
            assert trained == corpus.split(val)[0]["id"].tolist()
        elif format not in ("xtts", "styletts2"):
            assert trained == corpus["id"][~held].tolist()
        assert new["split"][named].tolist() == corpus["split"][named].tolist()

        back = tk.read_corpus(out)  # whole, and held out as before
        assert sorted(back["id"]) == sorted(corpus["id"])
        assert set(back.split(0)[0]["id"]) == set(trained)
