import contextlib
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ttskit import DataError
from ttskit.compat import paddlespeech as ps


def average(folder, *states, protocol=4):
    paths = [folder / f"{i}.pdparams" for i in range(len(states))]
    for path, state in zip(paths, states):
        path.write_bytes(pickle.dumps({**state, "StructuredToParameterName@@": {}}, protocol))
    return ps.avg_models(paths)


def read_map(folder, text, *functions):
    (folder / "map").write_bytes(text.encode())
    return ps.read_map_file(folder / "map", *functions)


def test_existence(tmp_path, caplog):
    assert ps.is_exist(tmp_path) and ps.exit_if_not_exist(tmp_path) is None
    assert not ps.is_exist(gone := tmp_path / "gone")
    with pytest.raises(SystemExit, match="-1"):
        ps.exit_if_not_exist(gone)
    assert caplog.messages == [f"No such file or directory: {gone}"] * 2


def test_latest_file(tmp_path):
    (tmp_path / "folder").mkdir()
    with contextlib.suppress(OSError):  # Windows may not allow links
        (tmp_path / "link").symlink_to("nowhere")
    assert ps.get_latest_file(tmp_path) is None
    for name, time in {"b": 2, "a": 2, "c": 1}.items():
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (time, time))
    assert ps.get_latest_file(tmp_path) == str(tmp_path / "b")
    with pytest.raises(FileNotFoundError):
        ps.get_latest_file(tmp_path / "gone")


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_avg_models(tmp_path, protocol):
    states = [
        {"w": np.float32(w), "h": np.float16([40_000]), "n": np.int64([n])}
        for w, n in [([1, 2], 1), ([3, 6], 4)]
    ]
    expected = {key: torch.tensor(v) for key, v in {**states[1], "w": np.float32([2, 4])}.items()}
    torch.testing.assert_close(average(tmp_path, *states, protocol=protocol), expected)
    assert average(tmp_path, states[0])["w"].tolist() == [1, 2]


def test_torch_files_and_nan(tmp_path, capsys):
    paths = [tmp_path / "new.pt", tmp_path / "old.pt"]
    torch.save({"w": torch.tensor([1, torch.nan])}, paths[0])
    torch.save({"w": torch.tensor([3.0, 1])}, paths[1], _use_new_zipfile_serialization=False)
    assert ps.avg_models(paths)["w"][0] == 2 and capsys.readouterr().out == "Nan in w\n"


def test_mismatches_and_other_pickles_are_refused(tmp_path):
    one, two = np.ones(1), np.ones(2)
    for second in {"v": one}, {"w": one, "v": one, "x": one}, {"w": two, "v": one}:
        with pytest.raises(ValueError, match="'[wx]' is .*1.pdparams"):
            average(tmp_path, {"w": one, "v": one}, second)
    with pytest.raises(DataError, match="0.pdparams .*needs unpickling of pathlib"):
        average(tmp_path, {"w": Path("x")})


def test_uniform_prior():
    torch.testing.assert_close(ps.Q_from_tokens(4), torch.tensor([0.25] * 4).double())
    assert ps.Q_from_tokens(0).shape == (0,)
    with pytest.raises(ValueError, match="-1"):
        ps.Q_from_tokens(-1)


def test_maps(tmp_path):
    golden = {"s1": ["u1", "u2"], "s2": ["u3"]}, {"u1": "s1", "u2": "s1", "u3": "s2"}
    assert read_map(tmp_path, "s1 u1 u2\n\ns2\tu3") == golden
    assert read_map(tmp_path, "1 10 20", int, int, tuple) == ({1: (10, 20)}, {10: 1, 20: 1})
    assert read_map(tmp_path, "a 1 2", None, int, sum) == ({"a": 3}, {3: "a"})
    assert read_map(tmp_path, "a x y", None, None, "".join) == ({"a": "xy"}, {"xy": "a"})
    assert read_map(tmp_path, "a x\na y") == ({"a": ["y"]}, {"y": "a"})
    assert read_map(tmp_path, "a x\nb y\na y")[1] == {"y": "a"}
    with pytest.raises(ValueError, match="line 2"):
        read_map(tmp_path, "a x\nb")
    with pytest.raises(FileNotFoundError):
        ps.read_map_file(tmp_path / "gone")


@given(st.binary() | st.text("12x \t\n\r\x85").map(str.encode))
@pytest.mark.slow
def test_any_map_gives_a_result_or_a_data_error(tmp_path_factory, content):
    (path := tmp_path_factory.getbasetemp() / "fuzzed.map").write_bytes(content)
    with contextlib.suppress(DataError):
        key2val, val2key = ps.read_map_file(path, None, int)
        assert all(value in key2val[key] for value, key in val2key.items())
