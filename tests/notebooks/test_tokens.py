"""Notebooks 7 and 8, used as their prose invites."""

import re

import pytest

import ttskit as tk
from tests.notebooks.conftest import CellError, run_forwards_then_backwards
from tests.support import need_model

SHORTER_FIT = "\nframes = frames[::4]"


def test_tokens_run_twice_and_the_dataset_outlives_its_cell(undrawn):
    tokens = undrawn("07", CODEBOOKS=3, CLIPS=6)
    tokens.cells[1] += SHORTER_FIT
    run_forwards_then_backwards(tokens)
    frames = [int(seconds * 22_050 + 0.5) // 256 for seconds in tk.demo_corpus()[:6]["seconds"]]
    assert tokens.value("[tuple(item['codes'].shape) for item in dataset]") == [
        (count, 3) for count in frames
    ]

    shown = tokens.run(tokens.cells[tokens.find("def spell")])
    speech = f"[{3 * frames[1]} codes]"
    assert f"<bos> 'Please shut the garden gate.' <sep> {speech}\nlearns:  {speech} <eos>" in shown

    # The notebook's own check notices a mask that leaks.
    masks = tokens.find("masks = ")
    tokens.run(tokens.cells[masks].replace("== owner)", ">= owner)"))
    with pytest.raises(CellError, match="AssertionError: a packed clip differs from itself"):
        tokens.run(tokens.cells[masks + 1])


def test_tokens_take_a_real_codec(undrawn):
    tokens = undrawn("07", CODEC=need_model("kyutai/mimi"), CODEBOOKS=4, CLIPS=4)
    tokens.cells[1] += SHORTER_FIT
    shown = tokens.run_cells()
    assert "4 codebooks of 2,048 entries" in shown
    assert re.findall(r", (\d) of 4 codebooks", shown) == ["1", "2", "4"]
    assert tokens.value("float(rate)") == pytest.approx(12.5, abs=0.4)  # Mimi's frame rate


def test_the_language_model_runs_twice_and_any_exercise_runs_after_all(undrawn, tmp_path):
    lm = undrawn("08", STEPS=30, MAX_TOKENS=400)
    run_forwards_then_backwards(lm)  # which goes back through the solutions first
    assert lm.value("[step for step, *_ in curve]") == [0, 25, 30]
    lines = (tmp_path / "outputs/language_model/val.txt").read_text(encoding="utf-8").splitlines()
    assert lines == [text.lower() for text in tk.demo_corpus(held_out=True)["text"]]


@pytest.mark.parametrize(
    ("change", "message"), [({"CODEBOOKS": 12}, "has 8 codebooks"), ({"CLIPS": 1}, "4 or more")]
)
def test_tokens_explain_a_parameter_out_of_range(undrawn, change, message):
    with pytest.raises(CellError, match=f"AssertionError: .*{message}"):
        undrawn("07", **change).run_cells()
