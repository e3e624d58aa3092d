"""The booth's folder and checks, without a browser."""

import json

import numpy as np
import pytest
import soundfile

import ttskit as tk

pytestmark = pytest.mark.slow
RATE, TEXTS = 22_050, ["One.", "Twö, | “2”.", "שלוש"]


def spoken(row, pad=0.6):
    """Return a demo clip in a quiet room."""
    wave = np.pad(0.3 * tk.demo_corpus().load_audio(row)[0], round(pad * RATE))
    return wave + np.random.default_rng(row).normal(0, 1e-4, len(wave))


@pytest.fixture
def booth(tmp_path):
    booth = tk.record(TEXTS, tmp_path / "takes", speaker="ann", language="en")
    assert booth.add(0, spoken(0), RATE) == []
    return booth


def test_takes_are_lossless_and_outlive_a_move_and_a_changed_list(booth, tmp_path):
    booth.add(1, spoken(2), RATE)
    booth.add(1, source := spoken(1, pad=3), RATE)
    (tmp_path / "takes").rename(tmp_path / "moved")
    listed = "\n\n".join([TEXTS[2], *TEXTS]).replace("ö", "o\u0308")
    (tmp_path / "list.txt").write_text(listed, encoding="utf-8-sig")
    again = tk.record(tmp_path / "list.txt", tmp_path / "moved")
    assert again.sentences == [TEXTS[2], *TEXTS[:2]] and again._front.takes == [None, "", ""]
    again.add(0, spoken(2), RATE)

    corpus = tk.read_corpus(tmp_path / "moved")
    assert list(corpus["text"]) == list(again.corpus()["text"]) == TEXTS
    assert set(zip(corpus["speaker"], corpus["language"], corpus["warnings"])) == {
        ("ann", "en", "")
    }
    take = corpus.load_audio(1)[0]
    start = abs(source).argmax() - abs(take).argmax()
    np.testing.assert_allclose(take, source[start : start + len(take)], atol=2**-23)
    assert 2.7 < start / RATE < 3 and 1.7 < len(take) / RATE < 2.2  # of 1.67 s, with margins
    assert len(list((tmp_path / "moved/wavs").iterdir())) == 3
    corpus.export(tmp_path / "piper", format="piper")
    assert list(tk.read_corpus(tmp_path / "piper")["text"]) == TEXTS


def test_each_fault_is_told_and_remembered(booth, tmp_path):
    wave = spoken(2)
    peak = abs(wave).argmax()
    faults = {
        "Clipping": wave.clip(-0.1, 0.1),
        "Noisy": wave + np.random.default_rng(0).normal(0, 0.015, len(wave)),
        "The first word": wave[peak:],
        "The last word": wave[:peak],
        "dB quieter": wave / 4,
        "dB louder": wave * 3,
    }
    for words, take in faults.items():
        [warning] = booth.add(1, take, RATE)
        assert words in warning
    assert tk.record(TEXTS, tmp_path / "takes")._front.takes == ["", warning, None]
    assert booth.add(1, wave, RATE) == [] and list(booth.corpus()["warnings"]) == ["", ""]


def test_a_poor_microphone_is_told_until_a_take_of_it_is_kept(booth):
    told = [booth.add(n, spoken(n)[::2], RATE // 2) for n in (1, 1, 2)]
    assert ["Low rate" in " ".join(notes) for notes in told] == [True, True, False]


def test_a_failed_redo_keeps_the_old_take(booth, tmp_path, monkeypatch):
    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*.*") if path.suffix != ".lock"}

    before = files()
    for wave in np.zeros(0), np.zeros(RATE), np.random.default_rng(0).normal(0, 0.1, RATE):
        with pytest.raises(tk.DataError, match="microphone"):
            booth.add(0, wave, RATE)
    with pytest.raises(ValueError, match="int16"):
        booth.add(0, np.ones(RATE, np.int16), RATE)

    def full(_):
        raise OSError("No space left")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        booth.add(0, spoken(1), RATE)
    assert files() == before


def test_edits_by_hand_and_a_second_booth_are_respected(booth, tmp_path):
    manifest = tmp_path / "takes/metadata.jsonl"
    row = json.loads(manifest.read_bytes())
    manifest.write_text(json.dumps(row | {"text": "Won.", "mood": "glad"}), encoding="utf-8")
    tk.record(TEXTS, tmp_path / "takes").add(1, spoken(1), RATE)
    booth.add(2, spoken(2), RATE)
    corpus = booth.corpus()
    assert list(corpus["text"]) == ["Won.", *TEXTS[1:]] and corpus[0]["mood"] == "glad"
    assert soundfile.info(corpus[1]["audio"]).subtype == "PCM_24"
    (tmp_path / "takes" / row["audio"]).unlink()
    assert list(booth.corpus()["text"]) == TEXTS[1:]
    assert tk.record(TEXTS, tmp_path / "takes")._front.takes == [None, "", ""]


def test_another_speakers_or_corpus_folder_is_refused(booth, corpus, tmp_path):
    with pytest.raises(tk.DataError, match="speaker is 'ann', not 'bo'"):
        tk.record(TEXTS, tmp_path / "takes", speaker="bo")
    with pytest.raises(tk.DataError, match="metadata.csv is another corpus"):
        tk.record(TEXTS, tmp_path)
    with pytest.raises(tk.DataError, match="no sentence"):
        tk.record([" "], tmp_path / "new")


def test_the_coverage_counts_the_pairs():
    text = ["ab" * 10, "abc" * 7, "xy" * 12]  # ^a ab ba b$; and bc ca c$; ^x xy yx y$
    ax = tk.plots.coverage(text[:2], text)
    assert ax.lines[1].get_xydata().tolist() == [[0, 0], [20, 4], [41, 7]]
    assert ax.get_title() == "2 sentences cover 7 of the text's 11 pairs"
