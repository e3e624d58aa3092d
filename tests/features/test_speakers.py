"""Grouping clips by voice, and the measures behind `wrong speaker` and `two speakers`."""

import numpy as np
import pytest
import soundfile

import ttskit as tk
from ttskit.features import speakers
from ttskit.features.measuring import measure_clips

slow = pytest.mark.slow


def groups_of(labels):
    return {frozenset(np.flatnonzero(np.asarray(labels) == label)) for label in set(labels)}


def write(folder, waves):
    for name, wave in waves.items():
        soundfile.write(folder / f"{name}.wav", wave, 16_000)
    return tk.Corpus({"audio": [folder / f"{name}.wav" for name in waves]})


def compare(corpus):
    values = measure_clips(corpus, speakers.voice_extractors(), errors="keep")["voice"]
    return speakers.compare_voices(values, [""] * len(corpus))


@pytest.fixture(scope="module")
def six(data):
    paths = sorted(data.glob("speakers/*/*.flac"))
    return tk.Corpus({"audio": paths, "speaker": [path.parent.name for path in paths]})


@pytest.fixture(scope="module")
def lj(data):
    return tk.read_corpus(data / "ljspeech/LJSpeech-1.1")


@pytest.fixture(scope="module")
def two():
    demo = tk.demo_corpus()
    return demo[demo["speaker"] == "john"][:3] + demo[:4]


@pytest.mark.parametrize("count", [None, 30])
def test_groups_of_very_different_sizes_are_found(count):
    rng = np.random.default_rng(0)
    truth = np.repeat(np.arange(30), [600, *[2] * 29])
    means = rng.normal(0, 1.3, (30, 58))[truth] + rng.normal(0, 8**-0.5, (len(truth), 58))
    found = speakers.group(means, np.full(len(truth), 8), count)
    assert groups_of(found) == groups_of(truth)


@pytest.mark.parametrize(("count", "groups"), [(None, 1), (3, 3), (9, 5)])
def test_equal_vectors_make_as_many_groups_as_are_asked_for(count, groups):
    assert len(set(speakers.group(np.zeros((5, 4)), np.ones(5), count))) == groups


@slow
@pytest.mark.parametrize("count", [None, 6])
def test_six_speakers_are_grouped_without_error(six, count):
    found = tk.find_speakers(six, speakers=count)
    assert groups_of(found["speaker"]) == groups_of(found["voice_id"]) == groups_of(six["speaker"])
    seconds = [found[found["speaker"] == f"speaker_{n}"]["seconds"].sum() for n in range(1, 7)]
    assert seconds == sorted(seconds, reverse=True)


@slow
def test_one_reader_is_one_speaker_with_hardly_a_finding(data, lj, six):
    for corpus in lj, tk.read_corpus(data / "common_voice/tw/train.tsv"):
        assert set(tk.find_speakers(corpus)["speaker"]) == {"speaker_1"}
        assert (np.fmax(*compare(corpus)) > 1).mean() <= 0.01
    for name in set(six["speaker"]):
        assert set(tk.find_speakers(six[six["speaker"] == name])["speaker"]) == {"speaker_1"}


@slow
def test_a_stranger_stands_out(lj, six):
    for row in range(0, 48, 8):
        distance = compare(lj + six[[row]])[1]
        assert distance.argmax() == 20 and distance[:20].max() < 1
        assert distance[20] > 1 or six[row]["speaker"] == "3080"  # who sounds much like her


@slow
def test_most_clips_with_two_voices_stand_out(lj, six, tmp_path):
    pairs = {i: [lj.load_audio(i, 16_000)[0], six.load_audio(8 * i)[0]] for i in range(6)}
    joined = {i: np.concatenate([a[:48_000], b[8_000:56_000]]) for i, (a, b) in pairs.items()}
    change = compare(lj + write(tmp_path, joined))[0]
    assert np.nanmax(change[:20]) < 1 and (change[20:] > 1).sum() >= 4


@slow
def test_clips_without_speech_get_no_name_and_no_vector(two, tmp_path):
    odd = write(tmp_path, {"tone": np.sin(np.arange(32_000) / 9) / 2, "blip": np.zeros(9)})
    assert tk.find_speakers(odd + two)["speaker"].tolist()[:3] == ["", "", "speaker_2"]
    assert tk.find_speakers(odd)["speaker"].tolist() == ["", ""]
    assert len(tk.find_speakers(two[:0])) == 0
    missing = tk.Corpus({"audio": [tmp_path / "gone.wav"]})
    known = np.isfinite(speakers.voice_vectors(odd + missing + two)).all(axis=1)
    assert known.tolist() == [False] * 3 + [True] * 7
    assert np.isnan(compare(odd + missing)).all()
    with pytest.raises(tk.DataError, match="gone.wav"):
        tk.find_speakers(missing + two)


@slow
@pytest.mark.parametrize(("size", "options"), [(2, {}), (300, {"sample_rate": 8_000})])
def test_a_model_of_ones_own_decides(tmp_path, size, options):
    """This one hears only the level, so it groups one voice's clips by that."""
    rng, demo, rate = np.random.default_rng(0), tk.demo_corpus(), options.get("sample_rate", 16_000)
    corpus = write(tmp_path, {i: demo.load_audio(i, 16_000)[0] / 30 ** (i % 2) for i in range(8)})
    vectors = rng.normal(size=(2, size))

    def embed(wave):
        assert wave.dtype == np.float32 and rate <= len(wave) < 4 * rate
        return vectors[int(wave.std() > 0.015)] + rng.normal(0, 0.02, size)

    found = tk.find_speakers(corpus, embed=tk.Feature(embed, **options) if options else embed)
    assert groups_of(found["speaker"]) == groups_of(np.arange(8) % 2)


@slow
def test_mistakes_are_named(two):
    with pytest.raises(tk.DataError, match=r"john.*embed= gave shape \(3, 4\)"):
        tk.find_speakers(two[:1], embed=lambda wave: np.ones((3, 4)))
    for count in 0, 1.5, ["ann", "bo"]:
        with pytest.raises(ValueError, match="number of people"):
            tk.find_speakers(two, speakers=count)
    with pytest.raises(TypeError, match="read_corpus"):
        tk.find_speakers("clips/")


@slow
@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
def test_names_from_separate_calls_never_merge(two, tmp_path):
    demo = tk.demo_corpus()
    first, second = tk.find_speakers(two), tk.find_speakers(demo[demo["speaker"] == "cori"][:4])
    names = [*first["speaker"], *["speaker_3"] * 4]
    assert set(second["speaker"]) == {"speaker_1"}
    assert (first + second)["speaker"].tolist() == names
    assert tk.concat({"a": first, "b": second})["speaker"].tolist() == names
    assert (first[:5] + second[:2] + first[5:] + second[2:])["speaker"].tolist() == [
        names[row] for row in (0, 1, 2, 3, 4, 7, 8, 5, 6, 9, 10)
    ]
    second.write(tmp_path / "saved.jsonl")
    assert (first + tk.read_corpus(tmp_path / "saved.jsonl"))["speaker"].tolist() == names
    named = first.with_columns(speaker="ann") + second.with_columns(speaker="ann")
    assert set(named["speaker"]) == {"ann"}

    one = tk.prepare(first[:5], mel=None)
    assert len(tk.open_store([one.path, tk.prepare(first[5:], like=one).path])) == 7
    with pytest.raises(tk.DataError, match="speaker_1 of .* separate calls"):
        tk.open_store([one.path, tk.prepare(second, like=one).path])
