"""The learnt aligner: against brute force, on tones with known times, and on real speech."""

import itertools
import json
import pickle

import numpy as np
import pytest
import soundfile as sf
from hypothesis import given
from hypothesis import strategies as st

import ttskit as tk
from ttskit.errors import DataError
from ttskit.features.durations import hmm, read_textgrid
from ttskit.features.durations.units import PAUSE, spell
from ttskit.features.durations.viterbi import best_paths

RATE = 16_000
HERTZ = {"a": 300, "b": 700, "c": 1500, "d": 3000}


def slow_best(scores, chain, costs):
    """Try every division of the frames, and return the best one's path."""
    best = -np.inf, None
    for path in itertools.combinations_with_replacement(range(len(chain)), len(scores)):
        if set(np.flatnonzero(chain)) <= set(path):
            total = scores[np.arange(len(path)), chain[list(path)]].sum()
            best = max(best, (total - costs[list(set(path))].sum(), path))
    return list(best[1])


@pytest.mark.parametrize("seed", range(5))
def test_the_search_equals_brute_force(seed):
    rng = np.random.default_rng(seed)
    chains = [np.array(c) for c in ([0, 1, 0, 2, 1, 0], [0, 2, 0], [0, 1, 2, 0, 2, 0, 1, 0])]
    scores = [rng.normal(0, 3, (frames, 3)) for frames in (8, 1, 6)]
    costs = [np.r_[0, chain[1:-1] == 0, 0] * 1.5 for chain in chains]
    paths = best_paths(scores, chains, costs)
    assert [path.tolist() for path in paths] == list(map(slow_best, scores, chains, costs))


@pytest.mark.parametrize(
    ("symbols", "sounds"),
    [
        ("Don’t, É", "d o n t e"),
        (["@HH", "@AH0", " ", "s"], "@hh @ah s"),
        (["sil", "AY1", "sp", "<unk>", "<eos>"], "ay <unk>"),
        ("ˈɑː|tʰ", "ɑ t"),
        (["ni3", "#1", "hao3"], "ni h a o"),
        ("한か", "h a n k a"),
        ("क्षि", "क ष ि"),
        (["▁the", "Ġcat", "##s"], "t h e c a t s"),
        (tk.tokenizer("bytes").split("ɔ。é"), "ɔ e"),
    ],
)
def test_the_sounds_of_each_kind_of_symbol(symbols, sounds):
    assert [link.unit for link in spell(symbols) if link.unit != PAUSE] == sounds.split()


def sing(text, rng, gain=1.0):
    """Return a tone for each letter and silence for each comma, with the second each ends at."""
    lengths = [0 if c == " " else rng.integers(1200, 3200) + 2400 * (c == ",") for c in text]
    wave = np.sin(2 * np.pi * np.cumsum(np.repeat([HERTZ.get(c, 0) for c in text], lengths)) / RATE)
    wave *= 0.3 * np.repeat([c in HERTZ for c in text], lengths)
    return gain * (wave + rng.normal(0, 0.002, len(wave))), np.cumsum(lengths) / RATE


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    folder, rng, pairs = tmp_path_factory.mktemp("tones"), np.random.default_rng(0), []
    for i in range(30):
        letters = "".join("abcd"[k] for k in np.cumsum(rng.integers(1, 4, 7)) % 4)
        text = f",{letters[:2]} {letters[2:5]}, {letters[5:]},"
        sf.write(folder / f"{i}.wav", sing(text, rng, gain=0.1 + i % 2)[0], RATE)
        pairs.append((text, (str(folder / f"{i}.wav"), None, None)))
    return pairs


@pytest.fixture(scope="module")
def model(pairs):
    return hmm.learn(pairs)


@pytest.fixture(scope="module")
def song():
    return sing(",ab cd, ba,", np.random.default_rng(1))


@pytest.mark.parametrize(
    ("symbols", "places"),
    [
        (",ab cd, ba,", range(11)),
        ("Ab cd ba", [1, 2, 3, 4, 5, 7, 8, 10]),  # the ends take the silence around them
        ("abcdba", [1, 2, 4, 7, 8, 10]),  # without spaces, a pause goes to the sound before it
        (",ˈaːb|cd,|bˈa,", [0, 0, 1, 1, 2, 3, 4, 5, 6, 7, 8, 8, 9, 10]),
    ],
)
def test_a_new_clip_is_aligned_to_its_known_times(model, song, symbols, places):
    wave, truth = song
    ends = model.align(symbols, wave, RATE).ends
    assert ends == pytest.approx(truth[list(places)], abs=0.035)
    assert ends[-1] == len(wave) / RATE
    silent = [symbol in "ˈː|" for symbol in symbols]
    assert not np.diff(ends, prepend=0)[silent].any()


def test_a_characters_bytes_share_its_time(model, song):
    whole = model.align(",áb cd, ba,", song[0], RATE).ends
    ends = model.align(tk.tokenizer("bytes").split(",áb cd, ba,"), song[0], RATE).ends
    assert ends == pytest.approx(np.insert(whole, 1, whole[:2].mean()))


def test_an_unseen_symbol_takes_the_time_that_is_left(model, song):
    ends = model.align(",ab ŋd, ba,", song[0], RATE).ends
    assert ends == pytest.approx(song[1], abs=0.035)


def test_a_wrong_text_has_a_larger_misfit(model, song):
    right, wrong = (model.align(text, song[0], RATE) for text in (",ab cd, ba,", ",ca bd, ac,"))
    assert wrong.misfit > 2 * right.misfit


def test_a_clip_gets_the_same_result_in_any_batch(model, pairs):
    examples = hmm.draw_sample(pairs) * 3  # more than one search's worth
    for example, together in zip(examples[:30], model.align_all(examples)[60:]):
        (alone,) = model.align_all([example])
        assert (alone.ends.tolist(), alone.misfit) == (together.ends.tolist(), together.misfit)


def test_a_model_is_saved_exactly(model, song):
    for copy in hmm.Aligner.from_bytes(model.to_bytes()), pickle.loads(pickle.dumps(model)):
        assert copy.units == model.units == tuple("abcd")
        assert copy.weights.tobytes() == model.weights.tobytes()
        assert copy.align("ab", song[0], RATE).misfit == model.align("ab", song[0], RATE).misfit


@pytest.mark.parametrize("change", [{"version": 2}, {"units": ["a"]}, {"biases": None}])
def test_a_damaged_or_newer_model_is_refused(model, change):
    for data in json.dumps(json.loads(model.to_bytes()) | change).encode(), b"\xff", b"[]":
        with pytest.raises(DataError, match="Learn it again"):
            hmm.Aligner.from_bytes(data)


@pytest.mark.parametrize(
    ("text", "seconds", "cause"),
    [
        ("abcd" * 10, 1, "too few frames.*1.00 s.*40 sounds"),
        ("a", 121, "segment"),
        ("?", 1, "no s"),
    ],
)
def test_what_cannot_be_aligned_is_refused(model, text, seconds, cause):
    with pytest.raises(DataError, match=cause):
        model.align(text, np.zeros(seconds * RATE), RATE)


@pytest.mark.slow
@given(
    symbols=st.lists(st.text(min_size=1, max_size=3) | st.sampled_from(["<0xC3>", "<0xA9>", " "])),
    samples=st.integers(0, 8000),
    gain=st.sampled_from([0, 1e-6, 1]),
    rate=st.sampled_from([8000, 22_050]),
)
def test_any_symbols_get_ordered_ends_or_a_clear_error(model, symbols, samples, gain, rate):
    try:
        ends, misfit = model.align(symbols, gain * np.sin(np.arange(samples) ** 1.2), rate)
    except DataError:
        return
    assert len(ends) == len(symbols) and ends[-1] == samples / rate and misfit >= 0
    assert (np.diff(ends, prepend=0) >= 0).all()


def test_learning_is_repeatable_and_its_rounds_improve_the_fit(model, pairs):
    examples = hmm.draw_sample(pairs, workers=0)
    first, *_, last = hmm.learn_rounds(examples)
    assert last.to_bytes() == model.to_bytes()
    before, after = (np.mean([a.misfit for a in m.align_all(examples)]) for m in (first, last))
    assert after < before


def test_the_sample_is_bounded_and_passes_over_bad_clips(pairs, monkeypatch):
    monkeypatch.setattr(hmm, "_SAMPLE_UNITS", 120)  # ten clips
    assert len(hmm.draw_sample(pairs * 1000)) == 10
    bad = [("ab" * 6, ("absent.wav", None, None)), (",", pairs[0][1])]
    assert 5 <= len(hmm.draw_sample(bad * 100 + pairs)) < 20
    with pytest.raises(DataError, match=r"No clip can be used.*absent\.wav"):
        hmm.learn(bad[:1])


@pytest.mark.slow
@pytest.mark.parametrize("pauses", [True, False])
def test_phones_learnt_from_twenty_real_clips_lie_near_the_textgrids(data, pauses):
    corpus = tk.read_corpus(data / "ljspeech/LJSpeech-1.1")
    texts, truths = [], []
    for id in corpus["id"]:
        tier = read_textgrid(data / f"ljspeech/TextGrid/LJSpeech/{id}.TextGrid")["phones"]
        kept = [phone for phone in tier if phone.label and (pauses or phone.label != "sp")]
        texts.append([phone.label for phone in kept])
        truths.append([phone.start for phone in kept[1:]])

    model = hmm.learn([(text, (path, None, None)) for text, path in zip(texts, corpus["audio"])])

    ends = [model.align(text, *corpus.load_audio(i)).ends[:-1] for i, text in enumerate(texts)]
    frame = 256 / 22_050  # as a store keeps them
    errors = abs(np.rint(np.concatenate(ends) / frame) * frame - np.concatenate(truths))
    assert np.median(errors) <= 0.015
    assert np.mean(errors <= 0.05) >= 0.9


@pytest.mark.slow
def test_one_model_finds_the_words_of_three_synthetic_voices():
    corpus = tk.demo_corpus()
    voices = corpus["speaker"]
    corpus = corpus[np.concatenate([np.flatnonzero(voices == v)[:12] for v in sorted(set(voices))])]
    texts = [phonemes.split() for phonemes in corpus["phonemes"]]

    model = hmm.learn([(text, (path, None, None)) for text, path in zip(texts, corpus["audio"])])

    errors = []
    for i, (text, frames) in enumerate(zip(texts, corpus["durations"])):
        ends = model.align(text, *corpus.load_audio(i)).ends
        errors.append(abs(ends - np.cumsum(frames) * 256 / 22_050)[np.array(text) == "|"])
    # The synthesiser's own gap between words takes some time from the sounds around it.
    for voice in range(3):
        assert np.median(np.concatenate(errors[12 * voice :][:12])) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("name", ["characters", "bytes", "symbols", "english", "phonemes"])
def test_prepare_learns_durations_for_every_tokenizer(name):
    corpus = tk.demo_corpus()[:4]
    if name == "symbols":
        corpus = corpus.with_columns(text=corpus["phonemes"])
    try:
        table = tk.tokenizer(name, blank=True)
        table.split("One.")
    except ModuleNotFoundError as error:
        pytest.skip(str(error))
    store = tk.prepare(corpus, text=table, durations="learn")
    for item in store:
        frames = item["durations"]
        assert frames.sum() == len(item["mel"]) and not frames[::2].any()
        symbols = np.array(store.tokenizer.symbols)[item["tokens"]]
        assert frames[np.isin(symbols, list("aeiouəɪ"))].min() >= 2  # three states of 10 ms
        assert not frames[np.isin(symbols, list("ˈˌː"))].any()
