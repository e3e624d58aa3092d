import contextlib
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ttskit as tk
from ttskit.compat import fastspeech as compat

LINES = "ljspeech-mel-00001.npy|2|Hi.\nljspeech-mel-00002.npy|1|A\n"


def write_folder(folder, lines=LINES):
    (folder / "train.txt").write_bytes(lines.encode())
    np.save(folder / "ljspeech-mel-00001.npy", np.float32([[1, 2], [3, 4]]))
    np.save(folder / "ljspeech-mel-00002.npy", np.float32([[5, 6]]))
    np.save(folder / "0.npy", np.int32([1, 1, 0]))
    np.save(folder / "1.npy", np.int32([1]))
    return folder


def test_items_batches_and_a_store(tmp_path):
    dataset = tk.FastSpeechDataset(write_folder(tmp_path), alignments=tmp_path)
    assert tuple(dataset[0]) == dataset.fields and dataset[-1]["id"] == "ljspeech-mel-00002"
    assert "2 items" in repr(dataset) and "2 items" in dataset._repr_html_()
    assert tk.balance(dataset, by="text").tolist() == [0.5, 0.5]
    for data in pickle.loads(pickle.dumps(dataset)), tk.write_store(tmp_path / "store", dataset):
        (batch,) = tk.Loader(data, max_frames=4, max_tokens=6, shuffle=False)
        assert batch["tokens"].tolist() == [[45, 46, 7], [38, 0, 0]]
        assert batch["mel"].tolist() == [[[1, 2], [3, 4]], [[5, 6], [0, 0]]]
        assert batch["durations"].tolist() == [[1, 1, 0], [1, 0, 0]]


@pytest.mark.parametrize("limit", [{"max_item_frames": 1}, {"max_item_tokens": 1}])
def test_limits_say_what_they_left_out(tmp_path, limit):
    with pytest.warns(UserWarning, match="Left out 1 of 2"):
        dataset = tk.FastSpeechDataset(write_folder(tmp_path), **limit)
    assert [item["text"] for item in dataset] == ["A"] and dataset.lengths("mel").tolist() == [1]
    assert dataset.skipped == ["ljspeech-mel-00001"]


def test_durations_that_do_not_add_up_warn_once(tmp_path):
    dataset = tk.FastSpeechDataset(write_folder(tmp_path), alignments=tmp_path)
    np.save(tmp_path / "0.npy", [1, 1, 5])
    np.save(tmp_path / "1.npy", [9])
    with pytest.warns(UserWarning, match="sum to 7, but the mel has 2") as caught:
        assert [item["durations"].tolist() for item in dataset] == [[1, 1, 5], [9]]
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train.txt", "", "train.txt is empty"),
        ("train.txt", "ljspeech-mel-00003.npy|2|Hi.", "line 1: .*00003.npy is missing"),
        ("train.txt", "ljspeech-mel-00002.npy|2|Hi.", r"line 1: .*00002.npy has shape \(1, 2\)"),
        ("train.txt", "\nx|frames|text", "line 2: 'frames' is not a number"),
        ("train.txt", "x|2|♪", "line 1: no text is left"),
        ("0.npy", [1, 1], r"0.npy holds durations of shape \(2,\) for 3 tokens"),
        ("0.npy", [3, -1, 0], "0.npy holds.*-1"),
        ("0.npy", [1.5, 0.5, 0], "0.npy holds.*whole"),
        ("0.npy", [{}, {}, {}], "0.npy is not a whole .npy file of numbers"),
        ("ljspeech-mel-00001.npy", "junk", "00001.npy is not a whole .npy"),
        ("ljspeech-mel-00001.npy", [[1, np.nan], [1, 1]], "00001.npy is not finite"),
    ],
)
def test_faults_name_file_and_cause(tmp_path, name, content, message):
    path = write_folder(tmp_path) / name
    path.write_bytes(content.encode()) if isinstance(content, str) else np.save(path, content)
    with pytest.raises(tk.DataError, match=message):
        tk.FastSpeechDataset(tmp_path, alignments=tmp_path)[0]


PIECES = ["ljspeech-mel-00001.npy", "x|2|", "|", "2", "\n", "Hi.", "{", " ", "\x1c", "²"]


@pytest.mark.slow
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3)))
def test_any_file_gives_items_or_a_data_error(tmp_path_factory, pieces):
    folder = write_folder(tmp_path_factory.mktemp("fuzz"), "".join(pieces))
    with contextlib.suppress(tk.DataError):
        dataset = tk.FastSpeechDataset(folder, alignments=folder)
        assert [len(item["mel"]) for item in dataset] == dataset.lengths("mel").tolist()


@pytest.mark.slow
def test_real_clips_train_through_both_routes(data, tmp_path):
    corpus, lines = tk.read_corpus(data / "ljspeech/LJSpeech-1.1"), []
    for i, text in enumerate(corpus["text"]):
        mel = tk.log_mel(*corpus.load_audio(i), mel="tacotron2")
        np.save(tmp_path / (name := f"ljspeech-mel-{i + 1:05d}.npy"), mel)
        lines.append(f"{name}|{len(mel)}|{text}\n")
    (tmp_path / "train.txt").write_bytes("".join(lines).encode())
    alignments = data / "ljspeech/alignments"
    native = tk.FastSpeechDataset(tmp_path, alignments=alignments)
    assert (native.lengths("tokens").sum(), native.lengths("mel").sum()) == (2073, 11384)

    def train(batches):
        torch.manual_seed(0)
        model, losses = torch.nn.Embedding(148, 80), []
        optimizer = torch.optim.Adam(model.parameters(), 1.0)
        for texts, _, mels, durations in batches:
            rows = [text.repeat_interleave(each) for text, each in zip(texts, durations.long())]
            frames = torch.cat([mel[: len(row)] for mel, row in zip(mels, rows)])
            loss = (model(torch.cat(rows)) - frames).abs().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    old = compat.FastSpeechDataset(tmp_path, alignment_target_path=alignments)
    loader = compat.DataLoader(old, batch_size=4, collate_fn=compat.collate_fn)
    losses = train(compat.data_prefetcher(loader, device="cpu"))
    batches = tk.Loader(native, batch_size=4, shuffle=False)
    assert train((b["tokens"], None, b["mel"], b["durations"]) for b in batches) == losses
    assert len(losses) == 5 and losses[-1] < losses[0] * 0.6
