"""What stays out of `report.clean`, and how a user overrules it."""

import json

import numpy as np
import pytest
import soundfile as sf

import ttskit as tk
from tests.quality.signals import RATE, found, sentence, tone, voice

GOOD = [f"good{i}" for i in range(8)]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Eight good clips of 2 s, and then one for each fault."""
    folder = tmp_path_factory.mktemp("mixed")
    waves = {name: voice(2, i) for i, name in enumerate(GOOD)}
    waves["tone"] = np.tile(tone(), 3) / 4
    waves["copy"] = waves["good0"][RATE // 5 :] / 2
    waves["duet"] = np.r_[voice(2, 8), sentence(0, "john")[: 2 * RATE] / 2]
    waves["hiss"] = voice(2, 9) + np.random.default_rng(0).normal(0, 0.012, 2 * RATE)
    for name, wave in waves.items():
        sf.write(folder / f"{name}.wav", wave, RATE)
    texts = [f"The words of {name}." for name in waves]
    return tk.Corpus({"audio": [folder / f"{name}.wav" for name in waves], "text": texts})


def why(report):
    return {lost.id: lost.kind for lost in report.clean.skipped}


def test_judgements_leave_rows_out_but_are_no_errors(corpus):
    report = tk.audit(corpus)
    assert why(report) == {"tone": "no speech", "copy": "repeated audio", "duet": "two speakers"}
    assert list(report.clean["id"]) == [*GOOD, "hiss"]
    assert ("hiss", "noisy") in found(report) and report.errors == []


def test_each_rule_says_how_many_minutes_it_took(corpus):
    report = tk.audit(corpus, drop=["noisy"])
    seconds = {"two speakers": 4, "no speech": 3, "noisy": 2, "repeated audio": 1.8}
    assert list(report.lost_minutes) == list(seconds)
    assert report.lost_minutes == pytest.approx({kind: s / 60 for kind, s in seconds.items()})
    assert {s.kind: s.end - s.start for s in report.clean.skipped} == pytest.approx(seconds)
    assert json.loads(report.to_json())["lost_minutes"] == report.lost_minutes
    assert "  no speech: 0.05 min" in str(report) and "no speech 0.05 min" in report.to_html()


def test_keep_brings_a_kind_back_and_it_is_still_listed(corpus):
    report = tk.audit(corpus, keep=["no speech", "two speakers"])
    assert why(report) == {"copy": "repeated audio"}
    assert ("tone", "no speech") in found(report)
    assert "tone" in tk.audit(corpus, keep="no speech").clean["id"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"keep": ["missing audio"]}, "keep='missing audio' is unknown. Use .*'no speech'"),
        ({"drop": ["noise"]}, "drop='noise' is unknown. Use .*'noisy'"),
        ({"keep": ["noisy"], "drop": ["noisy"]}, "both name 'noisy'"),
        ({"text": False, "align": True}, "cannot go with text=False"),
        ({"review": "absent.json"}, "absent.json does not exist"),
    ],
)
def test_a_wrong_option_is_refused(corpus, options, words):
    with pytest.raises(ValueError, match=words):
        tk.audit(corpus, **options)


def test_a_review_keeps_rejects_and_corrects(corpus, tmp_path):
    texts = ["", "", *corpus["text"][2:]]
    review = tk.Review(tmp_path / "review.json")
    review.correct("good0", "Now it has words.")
    review.keep("good1")  # which does not give it a text
    review.reject("hiss")
    review.keep("tone")
    review.cut("duet", 0, 1.9)
    report = tk.audit(corpus.with_columns(text=texts), review=review.path)
    assert why(report) == {"good1": "empty text", "copy": "repeated audio", "hiss": "rejected"}
    assert report.clean[0]["text"] == "Now it has words."
    assert "hiss" not in {finding.id for finding in report.findings}
    assert report.lost_minutes["rejected"] == pytest.approx(2 / 60)


def test_a_wrong_transcript_is_out_until_a_person_corrects_it(corpus, tmp_path):
    corpus = corpus[:8].with_columns(text=["Quite other things.", *["What was heard."] * 7])
    options = {"asr": lambda _: "What was heard."}
    assert why(tk.audit(corpus, **options)) == {"good0": "wrong transcript"}
    review = tk.Review(tmp_path / "review.json")
    review.correct("good0", "What a person heard instead.")
    assert why(tk.audit(corpus, review=review, **options)) == {}


def test_a_mismatch_that_was_heard_while_cutting_needs_no_second_hearing(corpus):
    heard = corpus[:8].with_columns(mismatch=[0.3, None, *[0.1] * 6])
    assert why(tk.audit(heard)) == {"good0": "wrong transcript"}
    assert why(tk.audit(heard.with_columns(mismatch="a note"))) == {}


def test_applying_a_review_to_a_report_lifts_only_what_was_fixed(corpus, tmp_path):
    review = tk.Review(tmp_path / "review.json")
    review.cut("duet", 0, 1.9)
    review.correct("tone", "Words do not make it speech.")
    assert list(review.apply(tk.audit(corpus))["id"]) == [*GOOD, "duet", "hiss"]


def test_a_copy_takes_the_place_of_an_original_that_is_out(corpus):
    corpus += corpus[:1].with_columns(id="again", text="A third text.")
    report = tk.audit(corpus.with_columns(text=["", *corpus["text"][1:]]))
    assert why(report).items() >= {("good0", "empty text"), ("again", "repeated audio")}
    assert "copy" in report.clean["id"]


def test_a_rule_that_hits_over_a_fifth_drops_nothing_and_is_one_finding(corpus):
    copies = corpus[:3].with_columns(id=list("xyz"), text=["One more.", "Two more.", "And more."])
    report = tk.audit(corpus[:8] + copies)  # 3 of 11
    (finding,) = [f for f in report.findings if f.kind == "repeated audio"]
    assert finding.id == "" and "3 of 11" in finding.message and len(report.clean) == 11
    assert "drop=['repeated audio']" in finding.message
    assert list(tk.audit(corpus[:8] + copies, drop=["repeated audio"]).clean["id"]) == GOOD
    assert list(tk.audit(corpus[:8] + copies[:2]).clean["id"]) == GOOD  # 2 of 10


def test_a_second_audit_of_the_clean_rows_remembers_what_the_first_left_out(corpus):
    first = tk.audit(corpus)
    second = tk.audit(first.clean, drop=["noisy"])
    assert why(second) == why(first) | {"hiss": "noisy"}
    assert list(second.lost_minutes) == ["noisy"]


def test_a_stranger_is_named_but_stays(corpus, tmp_path):
    sf.write(tmp_path / "john.wav", sentence(1, "john"), RATE)
    john = tk.Corpus({"audio": [tmp_path / "john.wav"], "text": ["Some other words."]})
    report = tk.audit((corpus[:8] + john).with_columns(speaker="linda"))
    (finding,) = [f for f in report.findings if f.kind == "wrong speaker"]
    assert finding.id == "john" and "'linda'" in finding.message and len(report.clean) == 9


def test_audio_without_transcripts(folder):
    assert {finding.kind for finding in tk.audit(folder / "wavs", text=False).findings} == set()
    assert len(tk.audit(folder / "wavs", text=False).clean) == 5
