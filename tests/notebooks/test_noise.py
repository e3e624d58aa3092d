"""Notebook 13 runs with other parameters, and its checks of the transforms can fail."""

import pytest

from tests.notebooks.conftest import CellError, run_forwards_then_backwards

SHORT = {"STEPS": 2, "CLIPS": 3, "SNR": 5}


def test_every_cell_runs_again_and_writes_only_into_its_folder(undrawn, tmp_path):
    opened = undrawn("13", **SHORT, OUT="my noise")
    before = set(tmp_path.iterdir())
    run_forwards_then_backwards(opened)
    assert set(tmp_path.iterdir()) - before == {tmp_path / "my noise"}

    opened.run("spoilt['in a room'] = spoilt['in a room'].roll(720)")  # the response's own delay
    with pytest.raises(CellError, match="reverberation moved the speech"):
        opened.run(opened.cells[opened.find("likeness =")])
