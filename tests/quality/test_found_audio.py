"""Noise, music, rooms and repeats in real speech. benchmarks/bench_audit.py uses more clips."""

from pathlib import Path

import numpy as np
import pytest

import ttskit as tk
from benchmarks import bench_audit as bench
from ttskit.quality.fingerprints import find_copies

pytestmark = pytest.mark.slow


def reported(corpus, *kinds):
    findings = tk.audit(corpus, text=False).findings
    return {finding.id for finding in findings if finding.kind in kinds}


def test_voicebank_under_10_db_is_reported_and_no_clean_twin_is(data):
    clean, noisy = (tk.read_corpus(data / "voicebank" / n, text=False) for n in ("clean", "noisy"))
    pairs = [(clean.load_audio(i)[0], noisy.load_audio(i)[0]) for i in range(len(clean))]
    ratios = np.array([10 * np.log10(c.var() / (n - c).var()) for c, n in pairs])
    assert (ratios < 10).sum() == 8
    assert reported(noisy, "noisy") >= set(noisy["id"][ratios < 10])
    assert reported(clean, "noisy", "reverberation") == set()


@pytest.mark.parametrize(
    "fault", ["music 15 dB down", "hiss over half", "real backgrounds over half", "in a hall"]
)
def test_nine_in_ten_spoilt_clips_are_reported(data, tmp_path, fault):
    kind, spoil = bench.spoilers(data)[fault]
    waves = map(spoil, bench.load_all(data, bench.SPEECH["LJSpeech"], slice(1, None, 2)))
    assert len(reported(bench.write_clips(tmp_path, list(waves)), kind)) >= 9


def test_noise_is_not_taken_for_reverberation(data):
    assert reported(data / "voicebank/noisy", "reverberation") == set()


def test_altered_repeats_are_found_and_no_false_pair(data, tmp_path):
    twi = tk.read_corpus(data / "common_voice/tw")
    copies, originals = bench.write_repeats(twi, tmp_path)
    repeats = tk.audit(twi + copies, text=False).measures["repeats"]
    assert set(repeats[: len(twi)]) == {""}
    assert (repeats[len(twi) :] == originals).sum() >= 48


def test_segments_that_only_touch_are_no_repeats_but_a_part_of_one_is(data):
    spans = {"start": [5, 9.7, 14.7, 10.5], "end": [10, 15, 20, 13.5]}
    corpus = tk.Corpus({"id": list("abcd"), "audio": data / "recordings/sonnet.mp3", **spans})
    assert tk.audit(corpus, text=False).measures["repeats"].tolist() == ["", "", "", "b"]


def test_the_same_music_under_other_words_is_no_repeat(data, tmp_path):
    music = bench.load(data / "sounds/hungarian_dance.ogg")
    waves = bench.load_all(data, bench.SPEECH["LJSpeech"], slice(8))
    waves = [w + music[: len(w)] * w.std() / music.std() / 3 for w in waves]
    assert set(tk.audit(bench.write_clips(tmp_path, waves), text=False).measures["repeats"]) == {""}


def test_a_thousand_copies_all_point_to_the_first():
    words = np.random.default_rng(0).integers(1, 2**32, (2, 50), np.uint32)
    assert find_copies([words[0], *[words[1]] * 1000]) == dict.fromkeys(range(2, 1001), 1)


def test_a_podcast_gives_its_hosts_training_set(data, tmp_path):
    parts = bench.write_episodes(tmp_path, data, bench.load_all(data, bench.SPEECH["LJSpeech"]))
    pure, held, leaked = bench.judge_training_set(tmp_path, parts)
    assert pure >= 0.95 and held >= 0.8 and not leaked


def test_a_drifting_offset_is_no_noise(data):
    # In this reading's pauses, the offset moves by half the speech's amplitude.
    starts = np.arange(2, 26, 4)
    source = data / "recordings/simplicissimus.mp3"
    corpus = tk.Corpus({"id": starts, "audio": source, "start": starts, "end": starts + 4})
    assert np.median(tk.audit(corpus, text=False).measures["snr"]) > 20


def test_half_an_mp3_is_blamed_on_the_audio(data, tmp_path):
    corpus = tk.read_corpus(data / "common_voice/tw")[:30]
    paths = corpus["audio"]
    for row in range(6):
        whole, paths[row] = Path(paths[row]).read_bytes(), str(tmp_path / f"{row}.mp3")
        Path(paths[row]).write_bytes(whole[: len(whole) // 2])
    findings = tk.audit(corpus.with_columns(audio=paths)).findings
    blamed = {f.id for f in findings if "stops in mid-speech, so it may be cut short" in f.message}
    assert len(blamed) >= 4 and blamed <= set(corpus["id"][:6])
