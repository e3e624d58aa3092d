"""Segmenting real speech, with no recogniser and with whisper-tiny's real mistakes."""

import gzip

import numpy as np
import pytest
import soundfile

import ttskit as tk
from tests.segmenting.readings import (
    RATE,
    UNREAD,
    join_twi,
    make_reading,
    score_sentences,
    words_of,
)
from tests.support import need_model
from ttskit.audio import resample

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def reading(data, tmp_path_factory):
    return make_reading(data, tmp_path_factory.mktemp("reading") / "book.wav", snr=40)


def cut(reading, script, **options):
    reading.path.with_suffix(".txt").write_text(script, encoding="utf-8")
    return tk.segment(reading.path, language="en", **options)


def deepest_cut(corpus, words):
    """Return the most seconds by which a clip's edge lies inside a word."""
    cuts = [*corpus["start"], *corpus["end"]]
    return max(min(cut - start, end - cut) for cut in cuts for start, end, _ in words)


def check_words(corpus, words, share):
    """Every text is exactly what is said in its clip, and `share` of all the words are kept."""
    assert deepest_cut(corpus, words) <= 0.05
    for row in corpus:
        said = [word for a, b, word in words if row["start"] < (a + b) / 2 < row["end"]]
        assert words_of(row["text"].replace("1455", "fourteen fifty-five")) == said
    assert len(words_of(" ".join(corpus["text"]))) >= share * len(words)


def test_joined_ljspeech_gets_exact_texts_and_whole_words(reading):
    corpus = cut(reading, reading.script)
    check_words(corpus, reading.words, 0.9)
    middle = np.mean(reading.announcement)
    assert not any(row["start"] < middle < row["end"] for row in corpus)
    assert all(text in " ".join(reading.script.split()) for text in corpus["text"])
    assert [UNREAD in lost.message for lost in corpus.skipped if lost.kind == "unread text"] == [
        True
    ]
    assert set(corpus["speaker"]) == {""} and np.isnan(corpus["mismatch"]).all()


def test_what_a_reader_passes_over_is_in_no_text(reading):
    lines = reading.script.replace("fourteen fifty-five", "1455").split("\n")
    lines[1] += "[1] He said so.\n[1] That is, since the time of the first printed books."
    lines[4] = "\nII\n\n" + lines[4]
    lines[7] += " Oh!"
    lines[8] = "9 " + lines[8]
    lines[15] = "\nChapter Four\n\n" + lines[15]
    check_words(cut(reading, "\n".join(lines), speaker="ann"), reading.words, 0.75)


def test_a_reader_may_repeat_reorder_and_add_lines(reading, tmp_path):
    wave, _ = soundfile.read(reading.path)
    first, stop = (RATE * np.array([56.7, 59.0])).astype(int)  # "has never been surpassed."
    soundfile.write(tmp_path / "a.wav", np.concatenate([wave[:stop], wave[first:]]), RATE)
    late = (stop - first) / RATE
    words = [word for word in reading.words if word[1] < 59]
    words += [(a + late, b + late, word) for a, b, word in reading.words if a > 56.7]
    lines = reading.script.split("\n")
    (tmp_path / "a.txt").write_text("\n".join(lines[11:] + lines[:2] + lines[3:11]), "utf-8")
    check_words(tk.segment(tmp_path, speaker="ann"), words, 0.75)


def test_a_script_needs_neither_punctuation_nor_spaces(reading):
    """The real reading, with its text in Thai letters: one for each Latin one."""
    thai = dict(zip("abcdefghijklmnopqrstuvwxyz", "าบจดเฟกหไชคลมนโปขรสตอฝวศยซ"))
    corpus = cut(reading, "".join(thai.get(letter, "") for letter in reading.script.lower()))
    for row in corpus:
        said = [word for a, b, word in reading.words if row["start"] < (a + b) / 2 < row["end"]]
        assert row["text"] == "".join(thai.get(letter, "") for letter in "".join(said))
    assert corpus["seconds"].sum() > 60


def test_chapters_too_short_alone_are_found_together_in_a_whole_book(data, reading, tmp_path):
    wave, _ = soundfile.read(reading.path)
    times = dict(zip("dcbae", [(0, 28.5), (28.5, 56.5), (56.5, 93.9), (93.9, 128), (128, 148)]))
    for name, (start, end) in times.items():
        soundfile.write(tmp_path / f"{name}.wav", wave[int(start * RATE) : int(end * RATE)], RATE)
    soundfile.write(tmp_path / "credits.wav", *tk.demo_corpus().load_audio(0))
    with gzip.open(data / "ljspeech_full/metadata.csv.gz", "rt", encoding="utf-8") as file:
        other = [line.split("|")[2] for line in file][100:500]
    book = tmp_path / "book.txt"
    book.write_text("".join([*other[:200], reading.script, "\n", *other[200:]]), "utf-8")
    corpus = tk.segment(tmp_path, text=book, speaker="ann")
    late = np.array([times[id[0]][0] for id in corpus["id"]])
    corpus = corpus.with_columns(
        text=corpus["text"], start=corpus["start"] + late, end=corpus["end"] + late
    )
    check_words(corpus, reading.words, 0.8)
    with pytest.raises(tk.DataError, match="e.wav has too little speech.*asr="):
        tk.segment(tmp_path / "e.wav", text=book)


def test_a_recogniser_is_a_second_opinion(reading):
    """This one hears the true words of each piece. The aligner alone would miss so small a slip."""
    wave = tk.Corpus({"audio": [reading.path]}).load_audio(0, 1000)[0]
    spectrum = np.fft.rfft(wave, 2**18)

    def asr(inputs):
        raw = resample(inputs["raw"], 16_000, 1000)
        start = np.fft.irfft(spectrum * np.fft.rfft(raw, 2**18).conj()).argmax() / 1000
        return " ".join(w for a, b, w in reading.words if 0 < (a + b) / 2 - start < len(raw) / 1000)

    corpus = cut(
        reading, reading.script.replace("the block books", "the wooden block books"), asr=asr
    )
    check_words(corpus, reading.words, 0.93)
    assert corpus["mismatch"].max() == 0
    assert any("wooden" in lost.message and "Heard" in lost.message for lost in corpus.skipped)


def test_whisper_places_a_script_in_a_recording_too_short_to_learn_from(data, tmp_path):
    reading = make_reading(data, tmp_path / "book.wav", snr=30, clips=slice(10, 14))
    check_words(
        cut(reading, reading.script, asr=need_model("openai/whisper-tiny")), reading.words, 0.8
    )


def test_thirteen_minutes_of_twi(data, tmp_path):
    sentences = join_twi(data, tmp_path / "twi.wav")
    (tmp_path / "twi.txt").write_text("\n".join(text for _, _, text in sentences), "utf-8")
    corpus = tk.segment(tmp_path, language="tw")
    kept, wrong = score_sentences(corpus, sentences)
    assert kept >= 0.85 and len(wrong) <= 0.01 * len(corpus)


@pytest.mark.parametrize("snr", [40, 20])
@pytest.mark.parametrize("longest", [15, 6])
def test_pauses_alone_clip_no_word(data, tmp_path, snr, longest):
    reading = make_reading(data, tmp_path / "book.wav", snr, seed=1)
    corpus = tk.segment(reading.path, max_seconds=longest)
    assert deepest_cut(corpus, reading.words) <= 0.05
    assert corpus["seconds"].sum() > (130 if longest == 15 else 90)


def check_share(corpus, script):
    script = " ".join(script.read_text(encoding="utf-8").split())
    assert all(text in script for text in corpus["text"])
    assert len(" ".join(corpus["text"]).split()) >= 0.85 * len(script.split())


@pytest.mark.parametrize("text", ["sonnet.txt", "subtitles/sonnet.srt"])
def test_the_sonnet(data, text):
    folder = data / "recordings"
    corpus = tk.segment(folder / "sonnet.mp3", text=folder / text, language="en")
    check_share(corpus, folder / "sonnet.txt")
    (clip,) = [row for row in corpus if "thy content" in row["text"]]
    assert clip["start"] < 39 and clip["end"] > 40.2  # the line's cue ends at 40.68, after a pause


@pytest.mark.parametrize("name", ["simplicissimus", "rights_en", "rights_fr"])
def test_readings_in_three_languages(data, name):
    recording = data / f"recordings/{name}.mp3"
    check_share(tk.segment(recording), recording.with_suffix(".txt"))


@pytest.mark.parametrize("text", ["rights_en.txt", "subtitles/sonnet.srt"])
def test_another_recordings_text_is_refused(data, text):
    folder = data / "recordings"
    with pytest.raises(tk.DataError, match="for another recording than .*simplicissimus"):
        tk.segment(folder / "simplicissimus.mp3", text=folder / text, speaker="hans")
