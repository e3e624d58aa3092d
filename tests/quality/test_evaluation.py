"""`tk.evaluate`, against jiwer, librosa, SciPy and worked examples."""

import time
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

import ttskit as tk
from tests.quality.signals import RATE, tone, voice
from ttskit.quality.cepstra import cepstra, warped_distance
from ttskit.quality.evaluation import Evaluation


@cache
def sentences(count):
    return tk.Corpus({"id": range(count), "text": "Hello."})


def heard_as(texts, heard, language=""):
    """Evaluate silent clips whose lengths tell a stand-in recogniser what to hear."""
    corpus = sentences(len(texts)).with_columns(text=texts, language=language)
    clips = tk.with_audio(corpus, (np.zeros(100 + i) for i in range(len(texts))), 16_000)
    return tk.evaluate(clips, asr=lambda clip: heard[len(clip["raw"]) - 100])


def clips_of(*waves, rate=RATE):
    return tk.with_audio(sentences(len(waves)), waves, rate)


def distance(ours, theirs):
    return tk.evaluate(clips_of(ours), reference=clips_of(theirs)).measures["mcd"][0]


@pytest.mark.slow
def test_word_and_character_errors_are_jiwers():
    jiwer = pytest.importorskip("jiwer")
    rng, words = np.random.default_rng(0), ["a", "the", "cat", "cap", "sat", "on", "mat", "über"]
    texts = [" ".join(rng.choice(words, rng.integers(1, 12))) for _ in range(60)]
    heard = [" ".join(rng.choice(words, rng.integers(0, 14))) for _ in range(59)] + [""]
    result = heard_as([f"“{text.title()}!”" for text in texts], heard, "de")
    assert result.scores["wer"].value == pytest.approx(jiwer.wer(texts, heard))
    assert result.measures["wer"] == pytest.approx(list(map(jiwer.wer, texts, heard)))
    assert result.measures["wer"].max() > 1 and list(result.measures["heard"]) == heard
    texts, heard = ([text.replace(" ", "") for text in side] for side in (texts, heard))
    assert result.scores["cer"].value == pytest.approx(jiwer.cer(texts, heard))
    assert result.measures["cer"] == pytest.approx(list(map(jiwer.cer, texts, heard)))


def test_a_corpus_weighs_each_word_alike():
    result = heard_as(["Yes.", "The cat sat on the mat by me today."], ["no", "the cat sat"])
    assert list(result.measures["words"]) == [1, 9]
    assert result.scores["wer"].value == pytest.approx((1 + 6) / 10)


@pytest.mark.parametrize(
    ("text", "heard", "language"),
    [
        ("Dr. Lee paid twenty-one dollars.", "doctor lee paid $21", ""),
        ("One hundred and five, at ten per-cent", "105 at ten per cent", "en-GB"),
        ("It’s Tom & Ann's {cat}.", "its tom and anns cat", "English"),
        ("Die Straße", "DIE STRASSE", "de"),
        ("cafe\u0301", "Café", "fr"),
        ("İyi", "iyi", "tr"),
        ("zwei Katzen", "2 Katzen", "de"),
        ("Işık", "ışık", "tr"),
        ("يك كتاب", "یک کتاب", "fa"),
        ("Dr. Lee's café", "doctor lees café", ""),
        ("كَتَبَ", "كتب", "ar"),
        ("你好，世界。", "你好 世界", "zh"),
    ],
)
def test_spelling_that_does_not_sound_is_no_error(text, heard, language):
    assert heard_as([text], [heard], language).scores["wer"].value == 0


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Ɛte sɛn? Ɔkɔ.", ["ɛte", "sɛn", "ɔkɔ"]),
        ("नमस्ते दुनिया।", ["नमस्ते", "दुनिया"]),  # its vowels are marks
        ("今日は AI", ["今", "日", "は", "ai"]),
        ("안녕 하세요", ["안녕", "하세요"]),
    ],
)
def test_words_in_other_scripts(text, words):
    measures = heard_as([text], [" ".join(words)]).measures
    assert (measures["words"], measures["wer"]) == (len(words), 0)


def test_digits_on_one_side_are_pointed_out():
    with pytest.warns(UserWarning, match="digits in only one.*: 1, first '1'"):
        result = heard_as(["daya", "mutane biyu"], ["daya", "mutane 2"], "ha")
    assert list(result.measures["wer"]) == [0, 0.5]


def scored(**measures):
    """An evaluation with given measures, for simulations that need no audio."""
    (count,) = set(map(len, measures.values()))
    return Evaluation(sentences(count), {name: np.array(v, float) for name, v in measures.items()})


def test_the_interval_of_a_worked_example():
    # The mean is 6, its standard error 1 / sqrt(3), and a table gives t = 4.303 for 2 degrees.
    assert scored(mcd=[5, 6, 7]).scores["mcd"] == pytest.approx((6, 3.516, 8.484), abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("clips", [2, 5, 40, 20_000])
def test_the_interval_of_a_mean_is_scipys(clips):
    stats = pytest.importorskip("scipy.stats")
    values = np.random.default_rng(clips).normal(size=clips)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert scored(mcd=values).scores["mcd"][1:] == pytest.approx(tuple(expected), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("clips", [3, 5, 10])
def test_equal_voices_seem_to_differ_in_one_trial_of_twenty(clips):
    rng, alarms = np.random.default_rng(clips), []
    for _ in range(1000):
        words, hardness = rng.integers(3, 25, clips), rng.uniform(0.05, 0.4, clips)
        a, b = (
            scored(
                mcd=rng.normal(20 * hardness),
                wer=rng.binomial(words, hardness) / words,
                words=words,
            )
            for _ in range(2)
        )
        alarms.append([not low <= 0 <= high for _, low, high in (a - b).scores.values()])
    # Three standard deviations of 1,000 trials are 2.1 points.
    assert np.mean(alarms, axis=0) == pytest.approx([0.05, 0.05], abs=0.021)


def test_no_errors_in_a_few_words_do_not_prove_a_rate_of_zero():
    # With 3.69 errors expected, a Poisson count is 0 in 2.5% of trials.
    score = heard_as(["go " * 10] * 3, ["go " * 10] * 3).scores["wer"]
    assert score == pytest.approx((0, 0, 3.69 / 30), rel=0.1)


def test_a_difference_is_paired_by_id():
    texts, right = ["go " * 10] * 10, range(10)
    worse, better = (heard_as(texts, ["go " * (n + more) for n in right]) for more in (0, 1))
    assert worse.scores["wer"].low < better.scores["wer"].high
    assert (worse - better).scores["wer"] == pytest.approx((0.1, 0.1, 0.1))
    turned = tk.evaluate(better.corpus[::-1], asr=lambda clip: "go " * (len(clip["raw"]) - 99))
    assert (worse - turned).measures["wer"] == pytest.approx([0.1] * 10)
    with pytest.raises(tk.DataError, match="same sentences"):
        worse - heard_as(["stop"] * 10, ["stop"] * 10)
    with pytest.raises(tk.DataError, match="paired by id"):
        worse - heard_as(texts[:9], texts)
    with pytest.raises(ValueError, match="no measure in common"):
        worse - tk.evaluate(worse.corpus, reference=worse.corpus)


def test_summaries_give_the_interval_or_say_that_there_is_none():
    two, one = heard_as(["a b", "c d"], ["a b", "c"]), heard_as(["a b"], ["a"])
    # The standard error is 0.25, and t = 12.706 for 1 degree.
    assert "word errors 25.0% (0.0% to 342.7%)" in " ".join(repr(two).split())
    assert "0.0% to 342.7%" in two._repr_html_()
    assert "none from one clip" in repr(one) and np.isnan(one.scores["wer"].low)


def every_path(costs, i, j):
    """Yield the weighted sum along each path from the first cell to (i, j)."""
    if i == j == 0:
        yield costs[0, 0]
    for up, left in (1, 0), (0, 1), (1, 1):
        if i >= up and j >= left:
            for total in every_path(costs, i - up, j - left):
                yield total + (up + left) * costs[i, j]


@pytest.mark.parametrize(("n", "m"), [(1, 1), (1, 4), (3, 6), (5, 5), (6, 2)])
def test_warping_finds_the_best_of_all_paths(n, m):
    rng = np.random.default_rng([n, m])
    for _ in range(5):
        a, b = rng.normal(size=(n, 2)), rng.normal(size=(m, 2))
        best = min(every_path(np.linalg.norm(a[:, None] - b, axis=2), n - 1, m - 1))
        assert warped_distance(a, b) == pytest.approx(best / (n + m - 1))


@pytest.mark.slow
def test_cepstral_distance_follows_the_documented_settings():
    librosa, fft = pytest.importorskip("librosa"), pytest.importorskip("scipy.fft")

    def mel_cepstra(wave):
        spectrum = librosa.stft(wave, n_fft=512, win_length=400, hop_length=160, pad_mode="reflect")
        filters = librosa.filters.mel(sr=16_000, n_fft=512, n_mels=40, fmin=80, fmax=7600)
        bands = filters @ abs(spectrum)
        bands = bands.clip(bands.max() / 10_000)
        power = np.square(bands).sum(axis=0)
        # The literature's coefficients: ln |H| = c0 + the sum of c_k cos(k w).
        return fft.dct(np.log(bands[:, power >= power.mean() / 100].T))[:, 1:14] / 40

    a, b = (tk.demo_corpus().load_audio(i, 16_000)[0] for i in (1, 2))
    x, y = mel_cepstra(a), mel_cepstra(b)
    costs = 10 / np.log(10) * np.sqrt(2 * np.square(x[:, None] - y).sum(axis=2))
    total = np.full((len(x) + 1, len(y) + 1), np.inf)
    total[0, 0] = -costs[0, 0]  # the first cell counts once
    for (i, j), cost in np.ndenumerate(costs):
        total[i + 1, j + 1] = cost + min(total[i, j] + cost, total[i, j + 1], total[i + 1, j])
    ours = tk.evaluate(clips_of(a, rate=16_000), reference=clips_of(b, rate=16_000))
    assert ours.scores["mcd"].value == pytest.approx(total[-1, -1] / (len(x) + len(y) - 1), 1e-3)


def test_level_rate_and_room_noise_at_the_ends_hardly_count():
    demo = tk.demo_corpus()
    (wave, _), (other, _) = demo.load_audio(1), demo.load_audio(2)
    assert distance(other, wave) > 4
    assert distance(wave / 10, wave) < 0.01
    room = np.random.default_rng(0).normal(0, 0.001, RATE)
    room[500:510] = 0.5  # the click of the button that starts a recording
    assert distance(np.concatenate([room, wave, room[1000:]]), wave) < 0.3
    faster = clips_of(demo.load_audio(1, 48_000)[0], rate=48_000)
    assert tk.evaluate(faster, reference=clips_of(wave)).scores["mcd"].value < 0.05


@pytest.mark.parametrize("failed", [np.zeros(RATE), np.zeros(1), np.ones(30)], ids=len)
def test_a_failed_synthesis_counts_as_far_off(failed):
    assert cepstra(failed.astype(np.float32), RATE).shape[1] == 13
    assert 4 < distance(failed, tk.demo_corpus().load_audio(1)[0]) < 100


def test_the_reference_is_found_by_id_and_may_hold_more():
    demo = tk.demo_corpus()[:4]
    assert list(tk.evaluate(demo[[2, 0]], reference=demo).measures["mcd"]) == [0, 0]
    with pytest.raises(tk.DataError, match=f"the reference lacks 1 of 4.*{demo[3]['id']}"):
        tk.evaluate(demo, reference=demo[:3])


def test_a_reference_with_other_sentences_under_the_same_ids_is_refused():
    clips = clips_of(tone(), tone()).with_columns(text=["Dr. Lee is 21.", "Yes."])
    for same in ["doctor lee is twenty-one", "yes"], "":
        assert tk.evaluate(clips, reference=clips.with_columns(text=same)).scores["mcd"].value == 0
    with pytest.raises(tk.DataError, match="'1' says 'Yes.', but in the reference it says 'No.'"):
        tk.evaluate(clips, reference=clips.with_columns(text=["Dr. Lee is 21.", "No."]))


def test_missing_outputs_are_counted_and_no_difference_hides_them():
    reference = clips_of(*[tone()] * 4)
    whole, half = (tk.evaluate(reference[:n], reference=reference) for n in (4, 2))
    assert whole.missing == () and "missing" not in repr(whole)
    complete = tk.evaluate(reference[:2], reference=reference[:2])
    for result in half, half - complete, complete - half:
        assert result.missing == ("2", "3")
        assert "2 clips (2 more missing" in repr(result) and "2 more" in result._repr_html_()
    for a, b in (whole, half), (half, whole):
        with pytest.raises(tk.DataError, match="lacks 2 of 4"):
            a - b


def test_outputs_that_the_reader_skipped_are_missing(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(), RATE)
    (tmp_path / "list.jsonl").write_text('{"audio": "a.wav", "text": "Hi."}\n{"aud\n{"a\n', "utf-8")
    with pytest.warns(UserWarning):
        generated = tk.read_corpus(tmp_path / "list.jsonl", errors="skip")
    assert len(tk.evaluate(generated, asr=lambda _: "hi").missing) == 2


@pytest.mark.parametrize(
    "embed",
    [
        lambda wave: [len(wave), 16_000],
        lambda wave: torch.tensor([[len(wave), 16_000.0]], requires_grad=True),
        tk.Feature(lambda wave: [len(wave), 8000], sample_rate=8000),
        tk.Feature(lambda waves: [[len(wave), 16_000] for wave in waves], batch_size=4),
    ],
)
def test_similarity_is_the_cosine_between_the_vectors(embed):
    ours, theirs = clips_of(voice(1), voice(2)), clips_of(voice(1, 200), voice(0.5))
    similarity = tk.evaluate(ours, reference=theirs, embed=embed).measures["similarity"]
    assert similarity == pytest.approx([1, 0.8])  # (2, 1) against (0.5, 1): 2 / sqrt(5 * 1.25)


@pytest.mark.parametrize("vector", [np.zeros(3), np.ones((5, 3)), [1, np.nan], 1.0])
def test_a_useless_vector_is_refused(vector):
    with pytest.raises(tk.DataError, match="id '0'.*embed.* gave (shape|NaN)"):
        tk.evaluate(clips_of(tone()), reference=clips_of(tone()), embed=lambda _: vector)


def test_bad_input_is_refused_with_its_cause(folder):
    corpus = tk.read_corpus(folder)
    for options in {}, {"asr": str, "embed": len}:
        with pytest.raises(ValueError, match="reference="):
            tk.evaluate(corpus, **options)
    with pytest.raises(TypeError, match="reference must be a Corpus.*read_corpus"):
        tk.evaluate(corpus, reference=folder)
    with pytest.raises(tk.DataError, match="generated is empty"):
        tk.evaluate(corpus[:0], reference=corpus)
    with pytest.raises(tk.DataError, match="no word"):
        heard_as(["Yes.", "..."], ["yes", ""])
    (folder / "wavs/c.wav").write_bytes(b"not audio")
    for options in {"reference": corpus}, {"asr": lambda _: ""}:
        with pytest.raises(tk.DataError, match="c.wav"):
            tk.evaluate(corpus, **options)


def test_waves_from_memory_replace_the_rows_audio_and_times(tmp_path):
    soundfile.write(tmp_path / "long.wav", voice(3), RATE)
    rows = tk.Corpus({"audio": [tmp_path / "long.wav"], "text": "Hi.", "start": 2.0, "end": 2.5})
    first = tk.with_audio(rows, [torch.tensor(3 * tone(8000))], 8000)
    second = tk.with_audio(rows, [tone(8000, 100)], 8000)
    wave, rate = first.load_audio(0)
    assert rate == 8000 and wave == pytest.approx(3 * tone(8000), abs=1e-6)
    assert second[0]["id"] == rows[0]["id"] and list(second["seconds"]) == [1]


@pytest.mark.slow
def test_the_same_wave_gives_the_same_file_later_so_its_measures_stay_cached():
    first = Path(clips_of(tone())[0]["audio"]).read_bytes()
    time.sleep(1.01)
    assert Path(clips_of(tone())[0]["audio"]).read_bytes() == first


@pytest.mark.parametrize(
    ("waves", "message"),
    [
        ([tone()], "1 for 2 rows"),
        ([tone()] * 3, "3 for 2 rows"),
        ([tone(), np.zeros(0)], "empty"),
        ([tone(), np.full(9, np.nan)], "NaN|finite"),
        ([tone(), np.zeros((2, 100))], "shape"),
    ],
)
def test_bad_waves_are_refused(waves, message):
    with pytest.raises(ValueError, match=message):
        tk.with_audio(tk.Corpus({"text": ["One.", "Two."]}), waves, RATE)
