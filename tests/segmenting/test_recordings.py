"""Segmenting, on synthetic readings in which each phrase is a tone that a mock recogniser knows."""

import json
from functools import partial
from itertools import groupby

import numpy as np
import pytest
import soundfile

import ttskit as tk

segment = partial(tk.segment, speech=False)  # the voice activity model knows tones from speech
RATE = 8000
LINES = [
    "The harbour lay quiet under a low grey sky.",
    "Nobody had seen the ferry since Tuesday morning,",
    "and the fishermen would not put out to look for it.",
    "“We shall wait,” said the mayor’s youngest daughter.",
    "By evening a thin column of smoke rose behind the cape.",
    "It grew, and everyone ran down to the jetty.",
]
SCRIPT = "\n".join(LINES)


def record(path, phrases, noise=1e-3):
    """Write a reading, and return its recogniser and each phrase's start and end.

    A phrase is its words, or a dict that also gives what is `heard` and the `pause` after it.
    """
    phrases = [{"said": p} if isinstance(p, str) else p for p in phrases]
    waves, times, now = [np.zeros(RATE // 2)], [], 0.5
    for k, phrase in enumerate(phrases):
        steps = np.arange(sum(map(str.isalnum, phrase["said"])) * RATE // 14)
        pause = np.zeros(int(RATE * phrase.get("pause", 0.7)))
        waves += [0.3 * np.sin(2 * np.pi * (200 + 40 * k) * steps / RATE), pause]
        times.append((now, now + len(steps) / RATE))
        now += (len(steps) + len(pause)) / RATE
    wave = np.concatenate(waves)
    soundfile.write(path, wave + noise * np.random.default_rng(0).standard_normal(len(wave)), RATE)

    def asr(inputs):
        frames = inputs["raw"][: len(inputs["raw"]) // 800 * 800].reshape(-1, 800)
        spectra = np.abs(np.fft.rfft(frames))
        tones = (spectra.argmax(axis=1)[spectra.max(axis=1) > 110] - 10) // 2
        return " ".join(phrases[k].get("heard", phrases[k]["said"]) for k, _ in groupby(tones))

    return asr, times


def read(tmp_path, phrases, script=SCRIPT, **options):
    """Segment a reading by a script. Return the corpus, and the phrases that each clip holds."""
    asr, times = record(tmp_path / "a.wav", phrases)
    (tmp_path / "a.txt").write_text(script, encoding="utf-8")
    corpus = segment(tmp_path / "a.wav", asr=asr, **options)
    said = [p if isinstance(p, str) else p["said"] for p in phrases]
    held = [
        " ".join(words for words, (a, b) in zip(said, times) if a < row["end"] and b > row["start"])
        for row in corpus
    ]
    return corpus, held


def kinds(corpus):
    return [lost.kind for lost in corpus.skipped]


def write_srt(path, cues):
    stamps = [[f"00:{t // 60:02.0f}:{t % 60:06.3f}" for t in cue[:2]] for cue in cues]
    blocks = [f"{i}\n{a} --> {b}\n{cue[2]}\n" for i, ((a, b), cue) in enumerate(zip(stamps, cues))]
    path.write_text("\n".join(blocks), encoding="utf-8")


def test_a_script_gives_sentences_in_its_own_spelling(tmp_path):
    lazy = [{"said": line, "heard": line.lower().replace("ou", "o").strip(".,")} for line in LINES]
    corpus, held = read(tmp_path, lazy, language="en", speaker="ann")
    assert list(corpus["text"]) == held == [LINES[0], " ".join(LINES[1:3]), *LINES[3:]]
    assert corpus.skipped == () and 0 < corpus["mismatch"].max() < 0.05
    assert (corpus[0]["speaker"], corpus[0]["language"]) == ("ann", "en")


STRANGER = "This recording is in the public domain."
READINGS = {  # the phrases, the script, and the lines that must be kept
    "announcements": ([STRANGER, *LINES[:3], "Okay.", *LINES[3:], STRANGER], SCRIPT, range(6)),
    "an announcement run into a line": (
        [{"said": STRANGER, "pause": 0.2}, *LINES], SCRIPT, range(6)
    ),
    "a skipped line": (LINES[:3] + LINES[4:], SCRIPT, [0, 1, 2, 4, 5]),
    "a line skipped without a breath": (
        [*LINES[:2], {"said": LINES[2], "pause": 0.2}, *LINES[4:]], SCRIPT, [0, 1, 2, 4, 5]
    ),
    "a repeated line": (LINES[:4] + LINES[3:], SCRIPT, range(6)),
    "a false start": ([*LINES[:4], "By evening a thin column", *LINES[4:]], SCRIPT, range(6)),
    "a false start that is not heard": (
        [*LINES[:4], {"said": "By evening a thin column", "heard": "", "pause": 0.2}, *LINES[4:]],
        SCRIPT,
        range(6),
    ),
    "lines out of order": (LINES[3:] + LINES[:3], SCRIPT, range(6)),
    "words left out": (
        [*LINES[:4], "By evening a thin column rose behind the cape.", LINES[5]], SCRIPT, [0, 3, 5]
    ),
    "last words left out": (
        [*LINES[:4], "By evening a thin column of smoke rose", LINES[5]], SCRIPT, [0, 3, 5]
    ),
    "words added": (
        [*LINES[:4], LINES[4].replace("smoke", "oily black smoke"), LINES[5]], SCRIPT, [0, 3, 5]
    ),
    "words changed": (
        [*LINES[:4], LINES[4].replace("thin column of", "vast dark heavy"), LINES[5]],
        SCRIPT,
        [0, 5],
    ),
    "an unread heading": (LINES, SCRIPT.replace("\n“", "\n\nII\n\n“"), [0, 1, 4, 5]),
    "a footnote": (
        LINES,
        SCRIPT.replace("sky.", "sky.[1]\n[1] The weather of that year is recorded by the parish."),
        range(6),
    ),
    "verse numbers": (LINES, "\n".join(f"{i} {s}" for i, s in enumerate(LINES, 1)), range(6)),
    "markup": (LINES, SCRIPT.replace("quiet", "_quiet_").replace("\nBy", "\n* * *\nBy"), range(6)),
    "a whole book": (LINES, "Other words, of another chapter.\n" * 3000 + SCRIPT, range(6)),
}  # fmt: skip


@pytest.mark.parametrize("name", READINGS)
def test_a_reading_that_departs_from_its_script_gets_no_wrong_text(tmp_path, name):
    phrases, script, kept = READINGS[name]
    corpus, held = read(tmp_path, phrases, script)
    assert list(corpus["text"]) == held
    assert [i for i in kept if LINES[i] not in " ".join(held)] == []
    assert all(lost.start <= lost.end and lost.file.endswith("a.wav") for lost in corpus.skipped)


def test_what_is_left_out_has_its_times_and_its_reason(tmp_path):
    phrases = [STRANGER, *LINES[:2], {"said": LINES[2], "pause": 5}, *LINES[4:]]
    corpus, _ = read(tmp_path, phrases)
    _, times = record(tmp_path / "b.wav", phrases)
    stranger, unread, silence = corpus.skipped
    assert kinds(corpus) == ["not in script", "unread text", "no speech"]
    assert (stranger.start, stranger.end) == pytest.approx(times[0], abs=0.32)
    assert (silence.start, silence.end) == pytest.approx((times[3][1], times[4][0]), abs=0.32)
    assert "public domain" in stranger.message and "We shall wait" in unread.message


@pytest.mark.parametrize(
    ("line", "heard"),
    [
        (4, "By evening a thin column of smoke rose"),
        (4, "column of smoke rose behind the cape"),
        (2, "the fishermen would not put out to look for"),
    ],
)
def test_words_that_the_recogniser_missed_stay_in_their_clip(tmp_path, line, heard):
    phrases = [*LINES[:line], {"said": LINES[line], "heard": heard}, *LINES[line + 1 :]]
    corpus, held = read(tmp_path, phrases)
    assert list(corpus["text"]) == held and " ".join(held) == " ".join(LINES)


def test_a_missed_word_with_no_punctuation_to_place_it_joins_its_neighbours(tmp_path):
    halves = [{"said": "By evening a thin column of", "heard": "by evening a thin column"}]
    halves.append("smoke rose behind the old grey cape.")
    script = "By evening a thin column of smoke rose behind the old grey cape."
    corpus, held = read(tmp_path, halves, script, min_seconds=0)
    assert list(corpus["text"]) == held == [script]


def test_digits_match_their_words_either_way(tmp_path):
    said = ["It was built in fourteen fifty-five.", "Some forty-two families lived there then."]
    phrases = [said[0], {"said": said[1], "heard": "Some 42 families lived there then"}]
    written = ["It was built in 1455.", said[1]]
    assert list(read(tmp_path, phrases, " ".join(written))[0]["text"]) == written


@pytest.mark.parametrize(
    ("first", "space", "second"),
    [
        ("港口静静地躺在灰色天空下，没有人说话。", "", "「从星期二早上起就没有人见过渡船。」"),
        ("Il regarda la mer, puis demanda :", " ", "« Où donc est passé le bateau ? »"),
        ("Гавань лежала под серым небом.", "\n", "— Мы подождём, — сказала она."),
        ("बंदरगाह धूसर आकाश के नीचे शांत पड़ा था।", " ", "किसी ने मंगलवार से नाव को नहीं देखा था।"),
    ],
)
def test_other_writing_systems_keep_their_punctuation(tmp_path, first, space, second):
    corpus, _ = read(
        tmp_path, [first, second], first + space + second, min_seconds=0, max_seconds=2.9
    )
    assert list(corpus["text"]) == [first, second]


def test_a_chinese_script_loses_only_the_line_that_was_skipped(tmp_path):
    lines = [
        "港口静静地躺在灰色天空下。",
        "从星期二起就没人见过渡船。",
        "渔夫们都不愿意出海去寻找。",
    ]
    lines += [
        "市长的小女儿说我们再等等。",
        "傍晚海角后面升起一缕青烟。",
        "大家都跑到码头上去看热闹。",
    ]
    said = [{"said": "la" * 20, "heard": line} for line in lines[:1] + lines[3:]]
    corpus, _ = read(tmp_path, said, "".join(lines), language="zh")
    assert list(corpus["text"]) == lines[:1] + lines[3:] and kinds(corpus) == ["unread text"]


def test_one_channel_is_cut_by_the_text_beside_its_file(tmp_path):
    asr, times = record(tmp_path / "a.wav", LINES)
    wave, _ = soundfile.read(tmp_path / "a.wav")
    soundfile.write(tmp_path / "a.wav", np.stack([np.roll(wave, RATE), wave], axis=1), RATE)
    (tmp_path / "a.txt").write_text(SCRIPT, encoding="utf-8")
    corpus = segment(f"{tmp_path}/a.wav#channel=1", asr=asr)
    assert " ".join(corpus["text"]) == " ".join(LINES)
    assert corpus[0]["id"].startswith("a_channel1_") and corpus[0]["audio"].endswith("#channel=1")
    assert corpus[1]["start"] == pytest.approx(times[1][0] - 0.2, abs=0.02)


def test_a_review_that_knows_only_the_ids_of_other_cuts_loses_nothing(tmp_path):
    """An earlier release recorded no sound with a decision, and cut a few milliseconds apart."""
    corpus, _ = read(tmp_path, LINES)
    ids = [f"a_{row['start'] * 1000 + 30:08.0f}_{row['end'] * 1000 - 10:08.0f}" for row in corpus]
    decisions = {ids[0]: {"verdict": "reject"}, ids[2]: {"text": "We shall go."}}
    old = {"format": "ttskit review", "version": 2, "decisions": decisions}
    (tmp_path / "review.json").write_text(json.dumps(old), encoding="utf-8")
    with pytest.warns(UserWarning, match="1 left out.*corrected to 'We shall go.'"):
        kept = tk.Review(tmp_path / "review.json").apply(corpus)
    assert list(kept["id"]) == list(corpus["id"][[1, 3, 4]])


def test_a_script_for_another_recording_is_refused(tmp_path):
    other = "Take two eggs and beat them well. Add the flour slowly, then bake it for an hour."
    with pytest.raises(
        tk.DataError, match=r"a\.txt seems to be for another recording than .*a\.wav"
    ):
        read(tmp_path, LINES, other)


def test_too_little_speech_for_a_script_points_to_a_recogniser(tmp_path):
    read(tmp_path, LINES)
    with pytest.raises(tk.DataError, match="too little speech.*asr="):
        segment(tmp_path / "a.wav", text=tmp_path / "a.txt")
    with pytest.warns(UserWarning, match="too little speech.*asr="):
        assert set(segment(tmp_path / "a.wav")["text"]) == {""}
    with pytest.raises(tk.DataError, match="is no file or folder"):
        segment(tmp_path / "a.wav", text=SCRIPT * 9)


def test_a_recogniser_alone_writes_the_texts_and_music_is_left_out(tmp_path):
    music = {"said": "la" * 20, "heard": "[Music]"}
    corpus, held = read(tmp_path, [music, *LINES], text=False)
    assert list(corpus["text"]) == held == LINES
    assert kinds(corpus) == ["no speech"]
    assert np.isnan(corpus["mismatch"]).all() and set(corpus["transcribed_by"]) == {"asr"}


@pytest.mark.parametrize("seed", range(5))
def test_cuts_keep_to_the_limits_and_every_sound_is_kept_or_listed(tmp_path, seed):
    rng = np.random.default_rng(seed)
    sizes, pauses = rng.geometric(1 / 30, 40) + 2, rng.choice([0.2, 0.3, 0.6, 1, 3], 40)
    phrases = [{"said": "a" * size, "pause": pause} for size, pause in zip(sizes, pauses)]
    _, times = record(tmp_path / "a.wav", phrases, noise=0 if seed % 2 else 1e-3)
    corpus = segment(tmp_path / "a.wav", min_seconds=3, max_seconds=7)
    assert corpus["seconds"].min() >= 3 and corpus["seconds"].max() <= 7
    assert (corpus["start"][1:] >= corpus["end"][:-1]).all() and set(corpus["text"]) == {""}
    spans = [*zip(corpus["start"], corpus["end"]), *((s.start, s.end) for s in corpus.skipped)]
    assert all(sum(start < a and b < end for start, end in spans) == 1 for a, b in times)
    assert kinds(corpus).count("no pause") >= sum(b - a > 7 for a, b in times)


@pytest.mark.parametrize("late", [-0.4, 0, 0.4])
def test_cues_are_joined_into_sentences_and_moved_to_pauses(tmp_path, late):
    _, times = record(tmp_path / "a.wav", [*LINES, STRANGER])
    cues = [(a + late, b + late, line) for (a, b), line in zip(times, LINES)]
    a, b, _ = cues.pop(4)  # one cue ends in the middle of a sound
    cues += [
        (a, a + 1.5, "By evening a thin column"),
        (a + 1.5, b, LINES[4][25:]),
        (90, 92, "Bye."),
    ]
    write_srt(tmp_path / "a.en.srt", cues)
    corpus = segment(tmp_path)
    assert list(corpus["text"]) == [LINES[0], " ".join(LINES[1:3]), *LINES[3:]]
    assert corpus["start"] == pytest.approx([times[i][0] - 0.2 for i in (0, 1, 3, 4, 5)], abs=0.02)
    assert corpus["end"] == pytest.approx([times[i][1] + 0.3 for i in (0, 2, 3, 4, 5)], abs=0.02)
    assert kinds(corpus) == ["no subtitle", "unread text"] and np.isnan(corpus["mismatch"]).all()


def test_a_recogniser_checks_subtitles(tmp_path):
    asr, times = record(tmp_path / "a.wav", LINES)
    texts = [*LINES[:5], "They all hurried to the water to see it."]
    write_srt(tmp_path / "a.srt", [(*span, text) for span, text in zip(times, texts)])
    corpus = segment(tmp_path / "a.wav", asr=asr)
    assert " ".join(corpus["text"]) == " ".join(LINES[:5]) and kinds(corpus) == ["doubtful text"]
    write_srt(tmp_path / "a.srt", [(a + 60, b + 60, text) for (a, b), text in zip(times, texts)])
    with pytest.raises(tk.DataError, match="another recording"):
        segment(tmp_path / "a.wav")


def test_labels_in_a_windows_encoding_and_without_texts(tmp_path):
    asr, times = record(tmp_path / "a.wav", LINES)
    labels = f"{times[0][0]}\t{times[0][1]}\t\r\n{times[3][0]}\t{times[3][1]}\t{LINES[3]}\r\n"
    (tmp_path / "labels.txt").write_bytes(labels.encode("cp1252"))
    options = {"text": tmp_path / "labels.txt", "encoding": "cp1252"}
    assert list(segment(tmp_path / "a.wav", **options)["text"]) == ["", LINES[3]]
    corpus = segment(tmp_path / "a.wav", asr=asr, **options)
    assert list(corpus["text"]) == [LINES[0], LINES[3]]
    assert list(corpus["transcribed_by"]) == ["asr", ""]
    assert corpus["mismatch"] == pytest.approx([np.nan, 0], nan_ok=True)


def test_subtitles_in_several_languages_need_a_choice(tmp_path):
    _, times = record(tmp_path / "a.wav", LINES[:1])
    for language in ("de", "en-GB"):
        write_srt(tmp_path / f"a.{language}.srt", [(*times[0], language)])
    with pytest.raises(tk.DataError, match="several languages"):
        segment(tmp_path)
    for language, chosen in {"en": "en-GB", "German": "de", "deu": "de"}.items():
        assert list(segment(tmp_path, language=language)["text"]) == [chosen]
    with pytest.raises(tk.DataError, match="'Germish' is unknown"):
        segment(tmp_path, text=False, language="Germish")


def test_ids_tell_recordings_of_one_name_apart_and_do_not_depend_on_the_order(tmp_path):
    paths = [tmp_path / name / "take.wav" for name in ("mon", "tue")]
    for path in paths:
        path.parent.mkdir()
        record(path, LINES[:1])
    end = round(1000 * segment(paths[0])[0]["end"])
    ids = [f"{day}_take_wav_00000300_{end:08d}" for day in ("mon", "tue")]
    assert list(segment(tmp_path)["id"]) == list(segment(paths[::-1])["id"])[::-1] == ids
    with pytest.raises(tk.DataError, match="no recording at"):
        segment(tmp_path / "wed")


def test_a_corpus_keeps_its_clips_and_has_its_long_rows_cut(tmp_path):
    asr, times = record(tmp_path / "a.wav", LINES)
    middle = times[0][1] + 0.3
    columns = {"id": ["clip", "long"], "audio": tmp_path / "a.wav", "speaker": ["x", "y"]}
    columns |= {
        "start": [0, middle],
        "end": [middle, None],
        "text": ["Typed.", " ".join(LINES[1:])],
    }
    corpus = segment(tk.Corpus(columns), asr=asr)
    assert list(corpus["text"]) == ["Typed.", " ".join(LINES[1:3]), *LINES[3:]]
    assert list(corpus["speaker"]) == list("xyyyy") and corpus[0]["id"] == "clip"
    assert corpus[1]["start"] == pytest.approx(times[1][0] - 0.2, abs=0.02)


def test_each_clip_keeps_its_recordings_split_and_other_columns(tmp_path):
    paths = [tmp_path / "a.wav", tmp_path / "b.wav"]
    record(paths[0], LINES[:2])
    record(paths[1], LINES[2:5])
    columns = {"split": ["train", "test"], "chapter": [7, 8], "durations": [[1, 2], [3]]}
    corpus = segment(tk.Corpus({"audio": paths, "seconds": [7.0, 11.0], **columns}))
    assert list(corpus["split"]) == ["train"] * 2 + ["test"] * 3
    assert list(corpus["chapter"]) == [7, 7, 8, 8, 8]
    assert corpus["seconds"] == pytest.approx(corpus["end"] - corpus["start"])
    assert not any(row.get("durations") for row in corpus)  # they were for the whole recording


def test_a_speaker_on_each_channel_is_found(tmp_path):
    _, times = record(tmp_path / "a.wav", LINES[:2])
    wave, turn = soundfile.read(tmp_path / "a.wav")[0], round(RATE * times[1][0]) - 100
    first = np.arange(len(wave)) < turn
    soundfile.write(tmp_path / "a.wav", np.column_stack([wave * first, wave * ~first / 2]), RATE)
    corpus = segment(tmp_path / "a.wav")
    assert corpus["start"] == pytest.approx([start - 0.2 for start, _ in times], abs=0.02)


@pytest.mark.parametrize("samples", [10, 5 * RATE])
def test_silence_gives_no_clips_and_says_so(tmp_path, samples):
    soundfile.write(tmp_path / "a.wav", np.zeros(samples), RATE)
    with pytest.warns(UserWarning, match="No clip was kept"):
        corpus = segment(tmp_path)
    assert len(corpus) == 0 and kinds(corpus) == ["no speech"]


def test_clips_are_transcribed_exported_and_prepared(tmp_path):
    asr, _ = record(tmp_path / "a.wav", LINES)
    empty = segment(tmp_path / "a.wav")
    corpus = tk.transcribe(empty.with_columns(text=["Typed.", *[" "] * 5]), asr, speech=False)
    assert list(corpus["text"]) == ["Typed.", *LINES[1:]]
    assert corpus.export(tmp_path / "out")["seconds"] == pytest.approx(empty["seconds"], abs=1e-3)
    assert len(tk.prepare(corpus)) == 6
    with pytest.raises(tk.DataError, match="id 'gone'"):
        tk.transcribe(tk.Corpus({"audio": [tmp_path / "gone.wav"]}), asr)
