import gzip
import io
import pickle
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info

import ttskit as tk

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
LINES = ["ab " * (i * 7 % 13) + str(i) for i in range(100)]


def write(folder, text):
    (folder / "text.txt").write_bytes(text.encode())
    return folder / "text.txt"


@pytest.fixture
def path(tmp_path):
    return write(tmp_path, "\n".join(LINES))


def stream(path, **options):
    return tk.TextStream(path, "bytes", **{"max_tokens": 120, "buffer": 30, **options})


def take(batches, count):
    return [batch["id"] for batch in islice(batches, count)]


def first_ids(batches, count):
    return [int(i) for i in islice((i for batch in batches for i in batch["id"]), count)]


def test_items_are_shifted_and_padded(tmp_path):
    path = write(tmp_path, "\ufeff a bb\r\n\r\nccc")
    dataset = tk.TextDataset(path, lambda line: [len(w) + 2 for w in line.split(" ")], bos=1, eos=2)
    for data in dataset, tk.write_store(tmp_path / "store", dataset):
        (batch,) = tk.Loader(data, max_tokens=6, shuffle=False)
        assert batch["id"] == ["1", "3"] and batch["tokens"].tolist() == [[1, 3, 4], [1, 5, 0]]
        assert batch["targets"].tolist() == [[3, 4, 2], [5, 2, -100]]


@pytest.mark.slow
def test_sentencepiece(path):
    spm, model = pytest.importorskip("sentencepiece"), io.BytesIO()
    spm.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES), model_writer=model, vocab_size=18, minloglevel=2
    )
    pieces = spm.SentencePieceProcessor(model_proto=model.getvalue())
    item, ids = tk.TextDataset(path, pieces)[3], pieces.encode(LINES[3])
    assert (item["tokens"].tolist(), item["targets"].tolist()) == ([1, *ids], [*ids, 2])


@pytest.mark.slow
def test_hugging_face_ends_are_not_doubled(tmp_path):
    transformers, path = pytest.importorskip("transformers"), write(tmp_path, "b a")
    (tmp_path / "vocab.txt").write_bytes(b"[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\nb\n")
    bert = transformers.BertTokenizerFast.from_pretrained(tmp_path)
    for item in (
        tk.TextDataset(path, bert)[0],
        tk.TextDataset(path, bert._tokenizer, bos=2, eos=3)[0],
    ):
        assert (item["tokens"].tolist(), item["targets"].tolist()) == ([2, 6, 5], [6, 5, 3])


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_pass_has_each_line_once_under_the_cap(path, shuffle):
    path.write_bytes(gzip.compress(path.read_bytes()))
    ids, dataset = first_ids(stream(path, shuffle=shuffle), 200), tk.TextDataset(path, "bytes")
    assert sorted(ids[:100]) == sorted(ids[100:]) == list(range(1, 101))
    assert (ids[:100] != ids[100:]) == shuffle
    assert ids == first_ids(pickle.loads(pickle.dumps(stream(path, shuffle=shuffle))), 200)
    assert (ids != first_ids(stream(path, shuffle=shuffle, seed=1), 200)) == shuffle
    real = []
    for batch in islice(stream(path, shuffle=shuffle), 30):
        expected = tk.collate([dataset[int(i) - 1] for i in batch["id"]])
        assert batch["tokens"].numel() <= 120 and batch["targets"].equal(expected["targets"])
        real.append(batch.mask("tokens").float().mean())
    assert sum(real) / 30 > 0.75  # random batches would be near 0.6


def with_worker(batch):
    return get_worker_info().id, batch["id"]


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [1, 2])
def test_workers_and_ranks_take_different_lines(tmp_path, world_size):
    path, seen = write(tmp_path, "line\n" * 100), []
    for rank in range(world_size):
        source = stream(path, rank=rank, world_size=world_size, max_tokens=500)
        loader = DataLoader(source, batch_size=None, num_workers=4, collate_fn=with_worker)
        seen += [int(i) for _, ids in islice(loader, 4) for i in ids]
    assert sorted(seen) == list(range(1, 101))


def test_ranks_follow_a_group_that_starts_later(path, monkeypatch):
    source = stream(path)
    with monkeypatch.context() as patch:
        for name, value in {"is_initialized": True, "get_rank": 1, "get_world_size": 2}.items():
            patch.setattr(torch.distributed, name, lambda value=value: value)
        sent = pickle.dumps(source)
    assert sorted(first_ids(pickle.loads(sent), 50)) == list(range(2, 101, 2))


@pytest.mark.slow
def test_a_spare_worker_ends_but_a_spare_rank_is_an_error(tmp_path):
    path = write(tmp_path, "one")
    assert take(DataLoader(stream(path), batch_size=None, num_workers=2), 3) == [["1"]] * 3
    with pytest.raises(tk.DataError, match="no usable line for rank 1"):
        take(stream(path, rank=1, world_size=2), 1)


def test_resuming_from_every_position_on_any_rank(path):
    whole = [take(stream(path, rank=rank, world_size=2), 40) for rank in (0, 1)]
    running = stream(path, rank=0, world_size=2)
    for step in range(30):
        torch.save(running.state_dict(), saved := io.BytesIO())
        for rank in (0, 1):
            resumed = stream(path, rank=rank, world_size=2)
            resumed.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
            assert take(resumed, 10) == whole[rank][step : step + 10]
            assert resumed.state_dict()["steps"] == step + 10
        take(running, 1)


@pytest.mark.slow
def test_resuming_behind_a_prefetcher_and_behind_workers(path):
    makers = [lambda: tk.Prefetcher(stream(path), device="cpu")]
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    makers.append(lambda: stateful(stream(path), batch_size=None, num_workers=2))
    for make in makers:
        loader, resumed = make(), make()
        take(batches := iter(loader), 7)
        resumed.load_state_dict(loader.state_dict())
        assert take(resumed, 20) == take(batches, 20)


def test_a_foreign_state_is_refused(path):
    state = stream(path).state_dict()
    with pytest.raises(tk.DataError, match="max_tokens 120, but the stream has 60"):
        stream(path, max_tokens=60).load_state_dict(state)
    with pytest.raises(tk.DataError, match="file size"):
        stream(write(path.parent, "other")).load_state_dict(state)


def test_long_lines_are_never_dropped_in_silence(tmp_path):
    path = write(tmp_path, "ab\n" + "x" * 200)
    with pytest.raises(tk.DataError, match="line 2: 201 tokens.*max_tokens=120"):
        take(stream(path), 1)
    with pytest.warns(UserWarning, match="line 2: 201 tokens"):
        assert take(stream(path, max_item_tokens=3), 2) == [["1"], ["1"]]
    with pytest.warns(UserWarning, match="Left out 1 of 2"):
        assert tk.TextDataset(path, "bytes", max_item_tokens=3).skipped == ["2"]
    with pytest.warns(UserWarning), pytest.raises(tk.DataError, match="no usable line"):
        take(stream(path, max_item_tokens=2), 1)


def test_faults_are_named(tmp_path):
    for text in "", "\n \n":
        with pytest.raises(tk.DataError, match="text.txt is empty"):
            stream(write(tmp_path, text))
        with pytest.raises(tk.DataError, match="text.txt is empty"):
            tk.TextDataset(tmp_path / "text.txt", "bytes")
    with pytest.raises(tk.DataError, match="text.txt, line 2: .*'c'"):
        tk.TextDataset(write(tmp_path, "ab\nc"), tk.tokenizer("characters", symbols="_ab"))
    with pytest.raises(ValueError, match="bos="):
        tk.TextDataset(tmp_path / "text.txt", list)


def test_ids_depend_on_the_symbol_alone_in_any_script(tmp_path):
    path, expected = write(tmp_path, "a\nя a\nα"), [[0, 66], [0, 2115, 1, 66]]
    dataset = tk.TextDataset(path, "characters")
    assert [dataset[n]["tokens"].tolist() for n in (0, 1)] == expected
    assert dataset.tokenizer.decode(dataset[2]["tokens"]) == "α"
    for rank in range(3):  # each meets the scripts in another order
        batch = next(iter(tk.TextStream(path, "characters", max_tokens=9, rank=rank, world_size=3)))
        assert batch["tokens"].tolist() == [dataset[rank]["tokens"].tolist()]
    with pytest.raises(tk.DataError, match="line 1: .*no id for 'a'"):
        tk.TextDataset(path, "symbols")
    compact = tk.TextDataset(path, tk.tokenizer("characters", symbols="_aяα "))
    with pytest.raises(tk.DataError, match="number 'tokens' differently"):
        tk.Loader(dataset + compact, batch_size=2)
