"""Notebook 9 keeps a record of whatever comes out."""

import json
import re

import numpy as np
import pytest

import ttskit as tk
from tests.notebooks.conftest import CellError, run_forwards_then_backwards

SHORT = {"STRENGTHS": [0.0, 1.0], "SEEDS": [0, 1], "STEPS": 3}


def records(folder):
    return [json.loads(path.read_bytes()) for path in sorted(folder.glob("*.json"))]


@pytest.mark.parametrize(
    "changes",
    [
        {"STRENGTHS": [0.5], "SEEDS": [7], "STEPS": 210, "BATCH_SIZE": 1},  # over an epoch
        {"VAL": 0.1},  # which holds no clip of the rare speaker
        {"LEARNING_RATE": 1e30},  # training diverges
    ],
    ids=str,
)
def test_other_parameters_leave_a_record_in_a_named_folder(undrawn, tmp_path, changes):
    parameters = SHORT | changes
    shown = undrawn("09", **parameters).run_cells()
    assert "outputs/experiment" in shown and ("raise VAL" in shown) == ("VAL" in changes)
    [record] = records(tmp_path / "outputs/experiment")
    assert {name: record["parameters"][name.lower()] for name in parameters} == parameters
    table = np.array(record["errors"]["ljspeech"])
    assert table.shape == (len(parameters["STRENGTHS"]), len(parameters["SEEDS"]))
    assert np.isfinite(table).all() == ("LEARNING_RATE" not in changes)
    assert ("cori" in record["errors"]) == ("VAL" not in changes)


def test_each_run_adds_a_record_and_the_error_bars_follow_from_it(undrawn, tmp_path):
    experiment = undrawn("09", **SHORT, OUT="my results")
    run_forwards_then_backwards(experiment)
    first, second = records(tmp_path / "my results")
    assert second == first

    # With two seeds, the standard error is half their difference, and Student's t is 12.706.
    plain, balanced = np.array(first["errors"]["cori"])
    a, b = 100 * (balanced - plain) / plain
    shown = experiment.run(experiment.cells[experiment.find("cannot tell")])
    printed = re.search(r"cori at 1.0: ≈ *(\S+)% ± (\S+),", shown).groups()
    expected = (a + b) / 2, 12.706 * abs(a - b) / 2
    assert tuple(map(float, printed)) == pytest.approx(expected, abs=0.06)


def test_the_record_is_what_ran_after_a_change_halfway(undrawn, tmp_path):
    experiment = undrawn("09", **SHORT)
    start = experiment.find("runs = ")
    experiment.run_cells(0, start)
    experiment.run("SEEDS, STRENGTHS, STEPS = range(3), [0.51, 0, 0.5], 2")
    experiment.run_cells(start)
    [record] = records(tmp_path / "outputs/experiment")
    assert [record["parameters"][name] for name in ("seeds", "steps")] == [[0, 1, 2], 2]
    dots = experiment.value("[line.get_xdata().round().tolist() for line in ax.lines[1:4]]")
    assert dots == [[0, 1, 2]] * 3
    for change, message in ("SEEDS = [0, 0]", "distinct seeds"), ("VAL = 0.5", "run all cells"):
        experiment.run(change)
        with pytest.raises(CellError, match=f"AssertionError: .*{message}"):
            experiment.run(experiment.cells[start])
    assert len(records(tmp_path / "outputs/experiment")) == 1


def test_it_takes_a_corpus_without_phonemes(undrawn, tmp_path):
    demo = tk.demo_corpus()[::8]
    names = np.where(demo["speaker"] == "ljspeech", "ann", "bo")
    tk.Corpus({"audio": demo["audio"], "text": demo["text"], "speaker": names}).write(tmp_path)
    undrawn("09", **SHORT, CORPUS="metadata.csv", RARE="bo", MAIN="ann").run_cells()
    assert "ann" in records(tmp_path / "outputs/experiment")[0]["errors"]
