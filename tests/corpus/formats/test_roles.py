"""Which column is which, and that the advice of each error or warning gives the right corpus."""

import csv
import io
import json
import pickle

import pytest

import ttskit as tk
from tests.corpus.formats.conftest import advised

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TEXTS = ["It is so.", "She waved at the boat.", "No, not today."]


def holds(corpus, **expected):
    assert {name: corpus[name].tolist() for name in expected} == expected


def listed(*columns, separator="|"):
    return "".join(separator.join(map(str, row)) + "\n" for row in zip(*columns))


@pytest.mark.parametrize(
    "content, expected",
    [
        (
            "a|At 9.|At nine.\nb|Two.|\nc|Three.|",
            {"text": ["At nine.", "Two.", "Three."], "speaker": [""] * 3},
        ),
        ("a|At 9.|At nine.\nb|Two.|\nc|Three.|\nd|Four.|", {"speaker": [""] * 4}),
        ("a|1455.|fourteen fifty-five.\nb|Two.|", {"text": ["fourteen fifty-five.", "Two."]}),
        (
            listed("abc", TEXTS, ["Angry", "Neutral", "Angry"]),
            {"speaker": ["Angry", "Neutral", "Angry"], "text": TEXTS},
        ),
        ("river|river.wav", {"id": ["river"], "text": ["river"]}),
        ("It is so.|a.wav", {"id": ["a"], "text": ["It is so."]}),
        ("u1|wavs/u1_mic.wav|It is so.", {"id": ["u1"], "text": ["It is so."], "speaker": [""]}),
        ("ann|a.wav|One.\nann|b.wav|Two.", {"id": ["a", "b"], "speaker": ["ann", "ann"]}),
        (
            "a.wav|ann|ZH|我们去公园散步。",
            {"speaker": ["ann"], "language": ["ZH"], "text": ["我们去公园散步。"]},
        ),
        ("a.wav|派蒙|yue|嗯", {"speaker": ["派蒙"], "language": ["yue"], "text": ["嗯"]}),
        ("a.wav|EN-default|EN|yes", {"speaker": ["EN-default"], "text": ["yes"]}),
        ("a.wav|It is so.|en|ann", {"speaker": ["ann"], "language": ["en"], "text": ["It is so."]}),
        (
            "a.wav|7|[JA]駅まで歩きます。[JA]",
            {"speaker": ["7"], "text": ["[JA]駅まで歩きます。[JA]"]},
        ),
        ("a.wav|ann|ฉันเดินไปสถานี", {"speaker": ["ann"], "text": ["ฉันเดินไปสถานี"]}),
        (
            "a.wav|ずんだもん|駅まで歩きます\nb.wav|ずんだもん|今日は晴れです",
            {"speaker": ["ずんだもん"] * 2, "text": ["駅まで歩きます", "今日は晴れです"]},
        ),
        ("a.wav|7|river\nb.wav|8|stone", {"speaker": ["7", "8"], "text": ["river", "stone"]}),
        (
            "a.wav|ann|en|1.5|It is so.",
            {"speaker": ["ann"], "language": ["en"], "seconds": [1.5], "text": ["It is so."]},
        ),
        (
            "t.wav|0|2|One.\nt.wav|2|5.5|Two.",
            {"start": [0, 2], "end": [2, 5.5], "speaker": [""] * 2},
        ),
        ("a.wav|0|2.5|One.\nb.wav|0|1.5|Two.", {"seconds": [2.5, 1.5], "speaker": ["0", "0"]}),
        (
            '( a1 "She waved, and said \\"hi\\"." )\n(a2 "No.")\n',
            {"id": ["a1", "a2"], "text": ['She waved, and said "hi".', "No."]},
        ),
        (
            "a1:今日は晴れです。\na2:At 7:05, we left.\n",
            {"id": ["a1", "a2"], "text": ["今日は晴れです。", "At 7:05, we left."]},
        ),
        ("ann:1,One.\nann:2,Two.\n", {"id": ["ann:1", "ann:2"], "text": ["One.", "Two."]}),
        (
            "7\t91.wav\tIt is so.\tit is so\ti t | i s | s o |\t16000\tFEMALE\n"
            '7\t92.wav\tIt is "so".\tit is so\ti t | i s | s o |\t17000\tMALE\n',
            {"id": ["91", "92"], "raw_text": ["It is so.", 'It is "so".'], "speaker": [""] * 2},
        ),
    ],
    ids=lambda value: ascii(value)[:40] if isinstance(value, str) else "",
)
def test_contents_settle_the_columns(make, content, expected):
    holds(tk.read_corpus(make("list.txt", content)), **expected)


def test_evidence_comes_from_the_whole_file(make):
    rows = [f"u{i}|Line {i}.|" for i in range(3000)]
    rows[2345] += "Line two thousand three hundred and forty-five."
    corpus = tk.read_corpus(make("metadata.csv", "\n".join(rows)))
    assert corpus[2345]["text"].endswith("forty-five.") and not corpus["speaker"].any()


def test_the_summary_says_which_column_became_what(make):
    corpus = tk.read_corpus(make("list.txt", "a|At 9.|At nine.|ann"))
    html = pickle.loads(pickle.dumps(corpus[:1]))._repr_html_()
    for fact in "audio from column 1", "raw_text from column 2", " text from column 3":
        assert fact in html
    assert "speaker from column 4" in html
    assert "speaker from" not in corpus.with_columns(speaker="bo")._repr_html_()
    named = tk.read_corpus(make("list.csv", "path,sentence\na.wav,One."))
    assert "text from &#x27;sentence&#x27;" in named._repr_html_()


@pytest.mark.parametrize(
    "measure", [len, lambda text: len(text.split()), lambda text: 7 * len(text) + len(text) % 5]
)
def test_lengths_are_not_speakers(make, measure):
    texts = ["It is so." + " And so." * (i % 9) for i in range(18)]
    numbers = list(map(measure, texts))
    path = make("list.txt", listed(range(18), texts, numbers))
    with pytest.warns(UserWarning, match="cannot tell what column 3 is") as warned:
        holds(tk.read_corpus(path), speaker=[""] * 18, column_3=numbers)
    keep, speakers = advised(warned[0].message)
    holds(tk.read_corpus(path, **keep), text=texts, speaker=[""] * 18, column_3=numbers)
    holds(tk.read_corpus(path, **speakers), text=texts, speaker=list(map(str, numbers)))


def test_many_columns_read_with_advice_that_works(make):
    path = make("list.txt", "a.wav|ann|ZH|我们去散步。|_ w o m en _|0 3 3 5 5 0|1 2 2 1\n")
    with pytest.warns(UserWarning, match="column 5") as warned:
        holds(tk.read_corpus(path), text=["我们去散步。"], speaker=["ann"])
    holds(tk.read_corpus(path, **advised(warned[0].message)[0]), column_7=["1 2 2 1"])
    with pytest.raises(tk.DataError, match="has 7 columns") as caught:
        tk.read_corpus(path, columns=["audio", "speaker", "language", "text"])
    holds(tk.read_corpus(path, **advised(caught.value)[0]), text=["我们去散步。"])


@pytest.mark.parametrize(
    "line, expected",
    [
        ("a|ann|good morning", {"speaker": ["ann"], "text": ["good morning"]}),
        ("a|ann|x1|good morning|y2", {"speaker": ["ann"], "text": ["good morning"]}),
        ("a|She waved at the boat.|Said with joy.", {"text": ["She waved at the boat."]}),
    ],
)
def test_an_unsure_guess_is_an_error_that_spells_it_out(make, line, expected):
    path = make("list.txt", line)
    with pytest.raises(tk.DataError, match="cannot tell what the columns") as caught:
        tk.read_corpus(path)
    holds(tk.read_corpus(path, **advised(caught.value)[-1]), **expected)


@pytest.mark.parametrize("header", [[], [["audio_file", "text", "speaker_name"]]])
def test_csv_quoting_between_pipes(make, header):
    texts = ['She said "wait" twice.', '"Stop, she said.', "Left | right.", '"Go."', "No."]
    rows = [[f"{i}.wav", text, "ann"] for i, text in enumerate(texts)]
    csv.writer(out := io.StringIO(), delimiter="|").writerows(header + rows)
    holds(tk.read_corpus(make("metadata.csv", out.getvalue())), text=texts, speaker=["ann"] * 5)


@pytest.mark.parametrize("texts", [['"Go."', "No."], ['"He said ""go""."', 'A 7" disc.']])
def test_quotation_marks_that_no_csv_writer_left_stay_text(make, texts):
    holds(tk.read_corpus(make("metadata.csv", listed("ab", texts))), text=texts)


@pytest.mark.parametrize(
    "names, scale",
    [("begin,stop", 1), ("Start Time,End Time", 1), ("start,stop", 1), ("onset,offset", 1)]
    + [("in,out", 1), ("start_ms,end_ms", 1000)],
)
def test_times_under_other_names(make, names, scale):
    rows = listed(["t.wav"] * 2, TEXTS, [0, 2 * scale], [1.5 * scale, 3 * scale], separator=",")
    corpus = tk.read_corpus(make("list.csv", f"path,text,{names}\n{rows}"))
    holds(corpus, id=["t-0.000", "t-2.000"], start=[0, 2], end=[1.5, 3])


def test_columns_that_may_be_times_are_a_warning(make):
    path = make("list.csv", "id,path,text,begin,stop\na,s.wav,One.,0.5,1.5\nb,t.wav,Two.,2,3")
    with pytest.warns(UserWarning, match="may be a segment's times") as warned:
        assert tk.read_corpus(path)[0]["start"] is None
    holds(tk.read_corpus(path, **advised(warned[0].message)[0]), start=[0.5, 2], end=[1.5, 3])


@pytest.mark.parametrize(
    "names, first, second",
    [
        ("from;to", "0:00;0:01.5", "01:00:02,000;01:00:03,250"),
        ("start_ms;duration_ms", "0;1500", "3602000;1250"),
    ],
)
def test_times_as_clocks_or_lengths(make, names, first, second):
    path = make("list.csv", f"path;text;{names}\nt.wav;One.;{first}\nt.wav;Two.;{second}")
    holds(tk.read_corpus(path), start=[0, 3602], end=[1.5, 3603.25])


def test_samples_are_not_taken_for_seconds(make):
    path = make("a.csv", "id,wav,text,begin,stop\na,t.wav,x,0,16000\nb,t.wav,y,16000,48000")
    with pytest.warns(UserWarning, match="do not look like seconds"):
        assert tk.read_corpus(path)[1]["start"] is None


def test_emotions_and_genders_are_named_by_the_caller(make):
    path = make("list.txt", listed("abc", ["ann"] * 3, TEXTS, ["Angry", "Sad", "Sad"]))
    with pytest.warns(UserWarning, match="what column 4 is"):
        holds(tk.read_corpus(path), speaker=["ann"] * 3, column_4=["Angry", "Sad", "Sad"])
    named = tk.read_corpus(path, columns=["audio", "speaker", "text", "emotion"])
    holds(named, emotion=["Angry", "Sad", "Sad"])


def test_advice_on_bad_rows_works(make):
    path = make("list.txt", "a|One.\nb\nc|Three.")
    with pytest.raises(tk.DataError) as caught:
        tk.read_corpus(path)
    with pytest.warns(UserWarning, match="left out: 1"):
        holds(tk.read_corpus(path, **advised(caught.value)[0]), id=["a", "c"])


@pytest.mark.parametrize(
    "change", [{"end": [0.5, None]}, {"text": ["a|b", "c"]}, {"id": ["con", "b"]}]
)
def test_advice_of_the_writers_works(make, tmp_path, change):
    corpus = tk.Corpus({"audio": [make("a.wav"), make("b.wav")], "text": ["One.", "Two."]})
    corpus = corpus.with_columns(**change)
    with pytest.raises(tk.DataError) as caught:
        corpus.write(tmp_path / "out", format="filelist")
    copy = tk.read_corpus(corpus.write(tmp_path / "out", **advised(caught.value)[-1]))
    assert list(copy) == list(corpus)


def test_advice_on_rates_and_formats_works(make, tmp_path):
    mixed = tk.Corpus({"audio": [make("in/a.wav"), make("in/b.wav", rate=9000)], "text": "One."})
    with pytest.raises(tk.DataError, match="Pass sample_rate="):
        mixed.export(tmp_path / "out")
    assert mixed.export(tmp_path / "out", sample_rate=8000).load_audio(1)[1] == 8000
    path = make("in/prompts.dat", "a|One.")
    with pytest.raises(tk.DataError, match="or its manifest, with format="):
        tk.read_corpus(path.parent)
    holds(tk.read_corpus(path, format="filelist"), audio=[mixed[0]["audio"]])


def test_advice_on_names_that_the_file_lacks_works(make):
    path = make("list.txt", "a|One.")
    with pytest.raises(tk.DataError, match="list a name for each column"):
        tk.read_corpus(path, columns={"text": "Words"})
    holds(tk.read_corpus(path, columns=["audio", "text"]), text=["One."])
    path = make("a.jsonl", json.dumps({"Clip": "a.wav", "Words": "One."}))
    with pytest.raises(tk.DataError, match=r"columns=\{'text': \.\.\.\}"):
        tk.read_corpus(path)
    with pytest.raises(tk.DataError, match=r"columns=\{'text': 'Words', 'audio': \.\.\.\}"):
        tk.read_corpus(path, columns={"text": "Words"})
    holds(tk.read_corpus(path, columns={"text": "Words", "audio": "Clip"}), id=["a"], text=["One."])
