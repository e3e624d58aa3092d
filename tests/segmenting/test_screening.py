"""Subtitles of real recordings that have too little speech for the aligner to learn from."""

import numpy as np
import pytest
import soundfile

import ttskit as tk
from tests.segmenting import subtitled
from tests.segmenting.readings import make_reading
from tests.segmenting.subtitled import score, shift
from tests.segmenting.test_cues import cut

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def reading(data, tmp_path_factory):
    return make_reading(data, tmp_path_factory.mktemp("few") / "a.wav", 30, clips=slice(4, 7))


@pytest.fixture(scope="module")
def cues(reading):
    return subtitled.make_cues(reading, np.random.default_rng(0))


@pytest.mark.parametrize("folder", ["thorsten", "css10_es", "common_voice/tw", "vctk/VCTK-Corpus"])
def test_right_cues_are_kept_in_any_language(data, tmp_path, folder):
    clips = tk.read_corpus(data / folder)[:5]
    waves = [np.pad(clips.load_audio(i, 16_000)[0], 4_000) for i in range(len(clips))]
    soundfile.write(tmp_path / "a.wav", np.concatenate(waves), 16_000)
    ends = np.cumsum([0, *map(len, waves)]) / 16_000
    cues = zip(ends + 0.25, ends[1:] - 0.25, clips["text"])
    corpus = cut(tmp_path / "a.wav", list(cues), speakers=1, min_seconds=0)
    assert " ".join(corpus["text"]).split() == " ".join(clips["text"]).split()


def test_other_words_at_the_right_times_are_refused(data, reading, cues):
    other = (data / "recordings/rights_en.txt").read_text(encoding="utf-8")
    with pytest.raises(tk.DataError, match="do not sound like"):
        cut(reading.path, subtitled.swap_words(cues, other), speakers=1)


def test_a_translation_is_refused(data):
    film = data / "recordings/sintel.mp3"
    with pytest.raises(tk.DataError, match=r"sintel\.de\.vtt .* may be a translation"):
        tk.segment(film, language="de", speakers=1)


@pytest.mark.parametrize("seconds", [0, 0.6, -0.7])
def test_no_clip_ends_at_a_pause_that_is_a_word_away(data, tmp_path, seconds):
    """The reader pauses before the "that," which ends a cue, and not after it."""
    reading = make_reading(data, tmp_path / "a.wav", 40, clips=slice(5, 8))
    cues = shift(subtitled.make_cues(reading, np.random.default_rng(0)), seconds)
    corpus = cut(reading.path, cues, speakers=1, min_seconds=0, max_seconds=5 if seconds else 5.5)
    wrong, kept = score(corpus, reading)
    assert wrong == [] and kept > 0


@pytest.mark.parametrize(
    ("plain", "shown"),
    [("earliest book", "earliest (hesitates) book"), ("the invention of mov", "Invention: Of mov")],
)
def test_a_label_or_bracket_that_the_sound_contradicts_is_not_trusted(reading, cues, plain, shown):
    assert any(plain in text for *_, text in cues)
    dressed = [(start, end, text.replace(plain, shown)) for start, end, text in cues]
    corpus = cut(reading.path, dressed, speakers=1)
    assert score(corpus, reading)[0] == [] and len(corpus)
    assert any("it is not clear whether" in lost.message for lost in corpus.skipped)


@pytest.mark.filterwarnings("ignore:No clip was kept")
def test_one_short_sentence_never_stops_the_call(data, tmp_path):
    """Of these, "Mr. Allan" fits its spelling worse than chance."""
    clips = tk.read_corpus(data / "common_voice/en")
    for i, row in enumerate(clips):
        wave, rate = clips.load_audio(i)
        soundfile.write(tmp_path / f"{i}.wav", wave, rate)
        subtitled.write_srt(tmp_path / f"{i}.srt", [(0, len(wave) / rate, row["text"])])
    kept = [tk.segment(tmp_path / f"{i}.wav", speakers=1)["text"] for i in range(len(clips))]
    assert sum(list(texts) == [text] for texts, text in zip(kept, clips["text"])) >= 7


def test_names_of_takes_are_no_transcript(reading, cues):
    names = [(cues[0][0], cues[2][1], "take 1"), (cues[3][0], cues[-1][1], "take 2")]
    with pytest.raises(tk.DataError, match="names of takes"):
        cut(reading.path, names, speakers=1)
