"""Notebook 14 on a reader's own text, with demo clips in place of a microphone."""

import ttskit as tk
from tests.notebooks.conftest import run_forwards_then_backwards


def test_the_rehearsal_runs_twice_and_own_takes_replace_it(undrawn, tmp_path):
    texts = [
        "Zwölf Boxkämpfer jagen Viktor quer über den Deich.",
        "Heute früh war es draußen kalt.",
    ]
    (tmp_path / "book.txt").write_text(" ".join(texts), encoding="utf-8")
    booth = undrawn("14", TEXT="book.txt", COUNT=2, SPEAKER="ann")
    run_forwards_then_backwards(booth)
    folder = tmp_path / "outputs/booth"
    assert len(tk.read_corpus(folder / "rehearsal_for_piper")) == 12

    booth.run("booth.add(0, good, RATE), booth.add(1, spoilt['a fan'], RATE)")
    shown = booth.run(booth.cells[booth.find("clean.export")])
    assert "1 of 2 takes" in shown and "CORPUS = 'outputs/booth/ann'" in shown
    assert list(tk.read_corpus(folder / "ann_for_piper")["text"]) == booth.value("sentences[:1]")

    voice = undrawn("06")
    voice.run_cells(0, voice.find("def usable_clips") + 1)
    voice.run("clips = usable_clips('outputs/booth/rehearsal')")
    assert voice.value("len(clips)") == 12
