"""TextGrids written from a store."""

import numpy as np
import pytest
import soundfile as sf

import ttskit as tk
from ttskit.errors import DataError
from ttskit.features.durations.textgrid import read_textgrid, write_textgrids

FRAME = 256 / 22_050


@pytest.fixture
def clip(tmp_path):
    sf.write(tmp_path / "a.wav", 0.1 * np.sin(np.arange(20 * 256)), 22_050)
    return tk.Corpus({"audio": [tmp_path / "a.wav"], "text": ['Né "a"']})


def in_frames(path):
    tiers = read_textgrid(path).items()
    return {name: [(label, round(end / FRAME)) for _, end, label in tier] for name, tier in tiers}


@pytest.mark.parametrize("blank", [False, True])
@pytest.mark.parametrize(
    ("name", "frames"), [("characters", [3, 4, 2, 0, 6, 5]), ("bytes", [3, 1, 3, 2, 0, 6, 5])]
)
def test_a_worked_example(clip, tmp_path, name, frames, blank):
    store = tk.prepare(clip, text=tk.tokenizer(name, blank=blank), durations=[frames])
    assert in_frames(write_textgrids(store, tmp_path / "grids") / "a.TextGrid") == {
        "words": [("Né", 7), ("", 9), ("a", 15), ("", 20)],
        "phones": [("N", 3), ("é", 7), ("", 9), ("a", 15), ('"', 20)],
    }


def test_praat_reads_them(clip, tmp_path):
    parselmouth = pytest.importorskip("parselmouth")
    write_textgrids(tk.prepare(clip, durations=[[3, 4, 2, 0, 6, 5]]), tmp_path)
    grid, call = parselmouth.read(str(tmp_path / "a.TextGrid")), parselmouth.praat.call
    labels = [call(grid, "Get label of interval", 2, i) for i in range(1, 6)]
    assert labels == ["N", "é", "", "a", '"']
    assert call(grid, "Get end time of interval", 1, 1) == pytest.approx(7 * FRAME)


def test_prepare_reads_them_back(clip, tmp_path):
    clip = clip.with_columns(id="ann/1.5", text="HH AY1 sp Y UW1")
    store = tk.prepare(clip, text="symbols", durations=[[3, 4, 2, 6, 5]])
    folder = write_textgrids(store, tmp_path / "grids")
    assert in_frames(folder / "ann/1.5.TextGrid")["words"] == [
        ("HH AY1", 7),
        ("", 9),
        ("Y UW1", 20),
    ]
    again = tk.prepare(clip, text="symbols", durations=folder)
    assert again[0]["durations"].tolist() == [3, 4, 2, 6, 5]
    assert again.tokenizer.decode(again[0]["tokens"]) == "HH AY1 sp Y UW1"


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
def test_corrections_stay_while_new_clips_are_added(clip, tmp_path):
    both = (clip + clip.with_columns(id="b")).with_columns(text="ab")
    store, folder = tk.prepare(both, durations=[[5, 15]] * 2), tmp_path / "grids"
    path = write_textgrids(store[:1], folder) / "a.TextGrid"
    write_textgrids(store[:1], folder)  # nothing differs, so nothing is said
    corrected = path.read_text("utf-8").replace('"b"', '"ɓ"').encode("utf-16")
    path.write_bytes(corrected)
    with pytest.warns(UserWarning, match=r"kept: 1, such as .*a\.TextGrid.*overwrite=True"):
        write_textgrids(store, folder)
    assert path.read_bytes() == corrected and (folder / "b.TextGrid").exists()
    write_textgrids(store, folder, overwrite=True)
    assert in_frames(path)["phones"] == [("a", 5), ("b", 20)]


def test_what_cannot_be_written_is_refused(clip, tmp_path):
    for wrong in clip, tk.prepare(clip):
        with pytest.raises(DataError, match="durations='learn'"):
            write_textgrids(wrong, tmp_path / "grids")
    store = tk.prepare(clip.with_columns(id="../a", text="a"), durations=[[20]])
    with pytest.raises(DataError, match="outside"):
        write_textgrids(store, tmp_path / "grids")
    store = tk.prepare(clip.with_columns(text="a"), durations=[[20]])
    with pytest.raises(DataError, match="share an id"):
        write_textgrids(store[[0, 0]], tmp_path / "grids")
    assert not list(tmp_path.rglob("*.TextGrid"))
