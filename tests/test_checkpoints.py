import os
import pickle
import weakref
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn, tensor

import ttskit as tk
from ttskit import checkpoints


def save(folder, *states):
    paths = [folder / f"step_{step}.pt" for step in range(len(states))]
    for state, path in zip(states, paths):
        torch.save(state, path)
    return paths


@pytest.mark.slow
def test_a_trained_model_averages_and_loads(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    optimizer, paths = torch.optim.Adam(model.parameters(), 0.1), []
    for step in range(3):
        model(torch.randn(16, 4)).square().mean().backward()
        optimizer.step()
        state = {"model": model.state_dict(), "opt": optimizer.state_dict(), "recipe": {"a": step}}
        torch.save(state, path := tmp_path / f"{step}.pt")
        paths.append(path)
    saved = [torch.load(path) for path in paths]
    whole = tk.average_checkpoints(paths)
    assert whole["recipe"] == {"a": 2}
    torch.testing.assert_close(whole["opt"]["state"], saved[2]["opt"]["state"])
    for state in whole["model"], tk.average_checkpoints(iter(paths), key="model"):
        model.load_state_dict(state, strict=True)
        assert state._metadata == saved[2]["model"]._metadata
        for name, value in model.state_dict().items():
            mean = torch.stack([each["model"][name] for each in saved]).double().mean(0)
            assert value.equal(tensor(3) if "tracked" in name else mean.float())


def test_dtypes_counters_and_tied_weights():
    def state(w, count):
        tied = tensor([w])
        half, brain = tensor([60_000.0]).half(), tensor([w]).bfloat16()
        return {"a": tied, "b": tied, "n": tensor(count), "h": half, "c": tied * 1j, "bf": brain}

    first, last = state(1.0, 10), state(3.0, 20)
    torch.testing.assert_close(tk.average_checkpoints([first, last]), state(2.0, 20))
    torch.testing.assert_close([first, last], [state(1.0, 10), state(3.0, 20)])


def test_sums_are_float64_and_weighted():
    states = [{"w": tensor([value])} for value in (1e8, 3.0, -1e8)]
    assert tk.average_checkpoints(states)["w"] == 1
    assert tk.average_checkpoints(states, weights=[0, 2, 0])["w"] == 3
    for weights in [1], [0, 0, 0], [1, -1, 1], [1, float("nan"), 1]:
        with pytest.raises(ValueError, match="weights="):
            tk.average_checkpoints(states, weights=weights)


def test_one_checkpoint_is_held_at_a_time(monkeypatch):
    loaded = []

    def load(path):
        assert not any(reference() is not None for reference in loaded)
        loaded.append(weakref.ref(weight := torch.ones(2)))
        return {"w": weight}

    monkeypatch.setattr(checkpoints, "load_tensors", load)
    assert tk.average_checkpoints(["a", "b", "c"])["w"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"v": torch.ones(2)}, "'w' is absent in .*step_1.pt"),
        ({"w": torch.ones(2), "v": torch.ones(2)}, "'v' is .*step_1.pt, but absent"),
        ({"w": torch.ones(1)}, r"'w' is float of shape \(1,\) in .*step_1.pt, but .*\(2,\)"),
        ({"w": tensor([1, 1])}, "'w' is integer .*step_1.pt"),
        ({"w": tensor([1, torch.nan])}, "step_1.pt has NaN in 'w'"),
        ({"w": torch.ones(2), "at": Path("x")}, r"step_1.pt needs unpickling \(pathlib"),
        (torch.ones(2), "step_1.pt holds no dict"),
    ],
)
def test_faults_are_named(tmp_path, second, message):
    with pytest.raises(tk.DataError, match=message):
        tk.average_checkpoints(save(tmp_path, {"w": torch.ones(2)}, second))


def test_unreadable_files_are_named(tmp_path):
    (path,) = save(tmp_path, {"w": torch.ones(2)})
    with pytest.raises(tk.DataError, match=r"step_0.pt has no 'model'.*\['w'\]"):
        tk.average_checkpoints([path], key="model")
    for size in 500, 0:
        os.truncate(path, size)
        with pytest.raises(tk.DataError, match="step_0.pt is cut short"):
            tk.average_checkpoints([path])
    with pytest.raises(tk.DataError, match="gone.pt is not a file"):
        tk.average_checkpoints([tmp_path / "gone.pt"])
    with pytest.raises(ValueError, match="no checkpoints"):
        tk.average_checkpoints([])
    with pytest.raises(TypeError, match="list"):
        tk.average_checkpoints(path)


def test_safetensors(tmp_path):
    path = tmp_path / "a.safetensors"
    pytest.importorskip("safetensors.torch").save_file({"w": tensor([1.0])}, path)
    assert tk.average_checkpoints([path, {"w": tensor([3.0])}]) == {"w": tensor([2.0])}


@pytest.mark.parametrize(
    "names",  # the first is the latest, and the oldest on disk
    [
        ["step_10.pt", "step_9.pt", "best.pt"],
        ["epoch=2-step=10.ckpt", "epoch=2-step=9.ckpt", "epoch=1-step=50.ckpt", "last.ckpt"],
        ["fastspeech2_10_loss0.1.pth", "fastspeech2_9_loss0.95.pth"],
        ["step_10_val_3.pt", "step_9_val_70.pt"],
        ["checkpoint_2000.pth.tar", "checkpoint_900.pth.tar"],
        ["checkpoint_10", "checkpoint_9"],
        ["1.pt", "2.pt.tmp", ".3.pt", "4.tmp.pt", "tmpa5x.pt", "6.pt.part", "7.log", "8.pt~"],
    ],
)
def test_latest_goes_by_step(tmp_path, names):
    for time, name in enumerate(names):
        (tmp_path / name).write_bytes(b"x")
        os.utime(tmp_path / name, (time, time))
    (tmp_path / "step_99999.pt").mkdir()
    (tmp_path / "step_88888.pt").touch()
    assert tk.latest_checkpoint(tmp_path) == tmp_path / names[0]


def test_latest_falls_back_on_time(tmp_path):
    assert tk.latest_checkpoint(tmp_path) is tk.latest_checkpoint(tmp_path / "new") is None
    for time, name in enumerate(["z.pt", "last-v1.ckpt", "a.pt"]):
        (tmp_path / name).write_bytes(b"x")
        os.utime(tmp_path / name, (time, time))
    assert tk.latest_checkpoint(tmp_path).name == "a.pt"


class Interrupting:
    def __reduce__(self):
        raise KeyboardInterrupt


def test_latest_passes_over_a_save_that_was_interrupted(tmp_path):
    state = {"a": torch.ones(900), "b": torch.ones(900), "settings": Path("needs unpickling")}
    torch.save(state, tmp_path / "step_1.pt")
    with pytest.raises(KeyboardInterrupt):  # while pickling
        torch.save({**state, "c": Interrupting()}, tmp_path / "step_2.pt")
    whole, part = (
        zipfile.ZipFile(tmp_path / "step_1.pt"),
        zipfile.ZipFile(tmp_path / "step_3.pt", "w"),
    )
    with whole, part:  # between two tensors
        for name in (name for name in whole.namelist() if not name.endswith("data/1")):
            part.writestr(name, whole.read(name))
    for step, size in (4, 2), (5, 3000):  # killed
        (tmp_path / f"step_{step}.pt").write_bytes((tmp_path / "step_1.pt").read_bytes()[:size])
    (tmp_path / "step_6.pdparams").write_bytes(pickle.dumps({"a": [1.0] * 99})[:-9])
    with pytest.warns(UserWarning, match="was cut off") as caught:
        assert tk.latest_checkpoint(tmp_path).name == "step_1.pt"
    assert len(caught) == 5


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
def test_latest_takes_whole_files_of_every_kind(tmp_path):
    state = torch.nn.Linear(2, 2)
    torch.save(state, tmp_path / "step_1.pt", _use_new_zipfile_serialization=False)
    assert tk.latest_checkpoint(tmp_path).name == "step_1.pt"
    torch.save([state, state.state_dict(), {1}, np.ones(2)], tmp_path / "step_2.pt")
    assert tk.latest_checkpoint(tmp_path).name == "step_2.pt"
    pytest.importorskip("safetensors.torch").save_file(
        state.state_dict(), tmp_path / "3.safetensors"
    )
    (tmp_path / "4.safetensors").write_bytes((tmp_path / "3.safetensors").read_bytes()[:-1])
    with pytest.warns(UserWarning, match="4.safetensors"):
        assert tk.latest_checkpoint(tmp_path).name == "3.safetensors"
