"""The explorer's side in the kernel. test_browser.py works it as a reviewer does."""

import base64
import io
from pathlib import Path

import ipywidgets
import matplotlib.image
import numpy as np
import pytest
import soundfile

import ttskit as tk
from tests.display.conftest import tone
from ttskit import audio
from ttskit.display import layout
from ttskit.display.widgets import Explorer

DRAW = Explorer._draw


class Browser:
    """Sends an explorer the messages that explorer.js does."""

    def __init__(self, data, folder):
        self.explorer, self.replies = tk.explore(data, review=folder / "review.json"), []
        (self.front,) = self.explorer.widget.children
        self.front.send = lambda reply, buffers=None: self.replies.append(reply | {"_": buffers})

    def ask(self, **request):
        request = {"view": "one", "number": len(self.replies), "around": 0} | request
        self.front._handle_custom_msg(request, [])
        return self.replies[-1]

    def find(self, **query):
        reply = self.ask(query=query)
        assert "problem" not in reply, reply["problem"]
        return [entry["id"] for entry in reply["entries"]]

    def listen(self, key):
        """Return an entry's facts, with its `samples` and its mel's `pixels`."""
        reply = self.ask(listen=key)
        assert "problem" not in reply, reply["problem"]
        sound, png = reply["_"]
        pixels = matplotlib.image.imread(io.BytesIO(png)).shape[:2] if png else None
        return reply["media"] | {"samples": np.frombuffer(sound, "<i2") / 32767, "pixels": pixels}


@pytest.fixture(autouse=True)
def _undrawn(monkeypatch):
    """Saves the time that the still picture takes."""
    monkeypatch.setattr(Explorer, "_draw", lambda _: b"")


def test_search_filter_and_sort_combine(corpus, tmp_path):
    browser = Browser(corpus, tmp_path)
    assert browser.find(sort="seconds") == list("badc")
    assert browser.find(sort="pace", descending=True) == list("cadb")
    assert browser.find(search="FINE", sort="seconds", descending=True) == ["d", "a"]
    assert browser.find(search="fine", speaker="ann") == ["a"]
    assert browser.find(search="(.*") == [] and browser.find(search="=1+1") == ["c"]

    review = tk.Review(tmp_path / "review.json")
    review.reject("a")
    review.correct("b", "Too many words by far, for half a second.")
    review.cut("c", 0, 0.25)
    assert browser.find(show="undecided") == list("bcd")
    assert browser.find(show="corrected", search="too MANY") == ["b"]
    assert browser.find(show="cut") == browser.find(search="seconds<0.3") == ["c"]
    assert browser.find(search="pace>50") == ["b", "c"]


def test_any_number_sorts_and_limits(corpus, tmp_path):
    columns = {"mismatch": [0.3, None, 0.1, 0.2], "Up votes": [1, 4, 3, 2], "fine": [True] * 4}
    report = tk.audit(corpus.with_columns(**columns))
    report.measures["snr"][:] = 30, 10, -5, 20
    browser = Browser(report, tmp_path)
    names = set(browser.front.menus["sort"])
    assert {"mismatch", "Up votes", "snr", "level"} < names and not {"misfit", "digest"} & names
    assert browser.find(sort="mismatch") == list("cdab")
    assert browser.find(sort="mismatch", descending=True) == list("adcb")
    assert browser.find(search="snr<15", sort="Up votes") == ["c", "b"]
    assert browser.replies[-1]["entries"][0]["values"]["snr"] == "-5"
    assert browser.find(search="SNR >= -5 up votes<=2 days") == ["d"]
    assert browser.find(search="mismatch!=0,1") == ["a", "d"]
    assert browser.find(search="snrr<15") == []


@pytest.mark.slow
def test_only_what_is_asked_for_is_read_or_sent(corpus, tmp_path, monkeypatch):
    n, read, header = 100_000, [], audio.read_header
    monkeypatch.setattr(audio, "read_header", lambda path: read.append(path) or header(path))
    speakers = np.where(np.arange(n) % 100, "ann", "bo")
    rows = {"id": np.arange(n), "audio": corpus[0]["audio"], "text": "Hi.", "speaker": speakers}
    browser = Browser(tk.Corpus(rows), tmp_path)
    assert len(browser.find()) == 100 and read == []
    page = browser.ask(around=n - 1)
    assert (page["first"], page["count"], page["entries"][-1]["id"]) == (n - 100, n, "99999")
    for _ in range(2):
        browser.find(speaker="bo", sort="seconds")
    assert len(read) == 1000
    told = [reply["progress"] for reply in browser.replies if "progress" in reply]
    assert told[0].startswith("Reading lengths") and "0/1000" in told[0]


def test_a_search_ignores_case_in_any_script_and_reads_thousands(corpus, tmp_path):
    texts = ["İstanbul'da.", "ISPARTA, Straße.", "Quoi\u00a0?", "Οδός."]
    browser = Browser(corpus.with_columns(text=texts, rate=[8000, 22050, 44100, 0.2]), tmp_path)
    searches = {"İstanbul": "a", "istanbul": "a", "ısparta": "b", "STRASSE": "b", "quoi ?": "c"}
    searches |= {"ΟΔΌΣ": "d", "rate>22,050": "c", "rate=22,050.0": "b", "rate<0,250": "d"}
    for search, id in searches.items():
        assert browser.find(search=search) == [id], search


def test_a_repeated_id_is_heard_and_marked_on_its_twin(corpus, tmp_path):
    rows = "id,audio,text\nx,wavs/a.wav,One.\nx,wavs/c.wav,Two.\ny,wavs/b.wav,Three.\n"
    (tmp_path / "list.csv").write_text(rows, encoding="utf-8")
    browser = Browser(tk.audit(tmp_path / "list.csv"), tmp_path)
    assert browser.find(show="repeated id") == ["x", "list.csv, line 3"]
    twin, repeat = browser.replies[-1]["entries"]
    assert "list.csv, line 3 has this id too" in twin["notes"][-1]
    heard = [browser.listen(entry["key"]) for entry in (twin, repeat)]
    assert [len(media["samples"]) for media in heard] == [22050, 44100]
    assert heard[1]["pixels"] and heard[1]["line"] == "x,wavs/c.wav,Two."


def test_what_could_not_be_exported_cannot_be_kept(corpus, tmp_path):
    Path(corpus[0]["audio"]).unlink()
    browser = Browser(tk.audit(corpus.with_columns(text=["A.", "", "C.", "D."])), tmp_path)
    keep = {"verdict": "keep"}
    reply = browser.ask(key=0, change=keep)
    assert "cannot be kept: missing audio" in reply["problem"] and not reply["undoable"]
    assert "no letter or digit" in browser.ask(key=1, change={"text": "..."})["problem"]
    reply = browser.ask(keys=[0, 1, 2], change=keep)
    assert "'a' and 1 more clip cannot be kept" in reply["problem"] and reply["undoable"]
    assert decided(browser) == {"a": {}, "b": {}, "c": keep, "d": {}}
    browser.ask(key=1, change={"text": "B."})
    assert "problem" not in browser.ask(key=1, change=keep)
    assert len(browser.explorer.reviewed().export(tmp_path / "out")) == 3


def test_one_undo_gives_each_of_many_clips_its_own_decision_back(corpus, tmp_path):
    browser, path = Browser(corpus, tmp_path), tmp_path / "review.json"
    browser.ask(key=0, change={"speaker": "cy"})
    named = browser.ask(keys=[0, 1, 3], change={"speaker": "di"})["number"]
    assert tk.Review(path).apply(corpus)["speaker"].tolist() == ["di", "di", "ann", "di"]
    assert browser.find(speaker="di") == browser.find(show="named") == list("abd")
    assert [name for name, _ in browser.front.menus["speaker"]] == ["ann", "di"]
    browser.ask(undo=named)
    assert tk.Review(path).decisions == {"a": {"speaker": "cy"}}


def test_the_map_places_and_colours_the_listed_clips(corpus, tmp_path):
    corpus = corpus.with_columns(take=[7, None, 9, 8], text=["Gate 9.", "B.", "C.", "Gate 8."])
    browser = Browser(tk.audit(corpus), tmp_path)
    browser.find(search="seconds<1.9", sort="seconds")
    browser.ask(key=3, change={"verdict": "reject"})
    reply = browser.ask(map={"colour": "decision", "axes": ["seconds", "take"]})
    groups, keys, points = map(np.frombuffer, reply["_"], ("u1", "<i4", "<f4"))
    assert keys.tolist() == [1, 0, 3] and groups.tolist() == [0, 0, 129]
    np.testing.assert_array_equal(points, [0.5, np.nan, 1, 7, 1.5, 8])
    assert reply["legend"] == [("no decision", 2), ("rejected", 1)]
    reply = browser.ask(map={"colour": "speaker"})
    assert [label for label, _ in reply["legend"]] == ["no speaker", "bo", "ann", "<i>$x^$</i>"]


def nearest_labels(points, labels):
    distances = np.linalg.norm(points[:, None] - points, axis=2)
    np.fill_diagonal(distances, np.inf)
    return labels[distances.argmin(axis=1)]


@pytest.mark.slow
def test_real_voices_lie_apart_on_the_map(data, tmp_path):
    paths = sorted((data / "speakers").glob("*/*.flac"))
    rows = {"audio": [*paths, tmp_path / "gone.wav"], "start": 0.0, "end": 2.0}
    browser = Browser(tk.Corpus(rows), tmp_path)
    browser.find()
    points = np.frombuffer(browser.ask(map={"colour": "speaker", "axes": []})["_"][2], "<f4")
    speakers = np.array([path.parent.name for path in paths])
    assert len(paths) == 48 and np.isnan(points[-2:]).all()
    assert np.mean(nearest_labels(points[:-2].reshape(-1, 2), speakers) == speakers) > 0.9


def test_vectors_beyond_the_sample_join_their_own_group(monkeypatch):
    monkeypatch.setattr(layout, "_SAMPLE", 120)
    labels = np.arange(600) % 12  # twelve corners, which no flat projection keeps apart
    vectors = 8 * np.eye(12)[labels] + np.random.default_rng(1).normal(size=(600, 12))
    assert np.mean(nearest_labels(layout.flatten(vectors), labels) == labels) > 0.98
    for few in vectors[:0], vectors[:1], vectors[[0, 0, 0]]:
        assert np.isfinite(layout.flatten(few)).all()


def test_each_view_keeps_its_list_until_its_next_query(corpus, tmp_path):
    browser = Browser(corpus, tmp_path)
    browser.find(show="undecided")
    browser.ask(view="two", query={"search": "two"})
    page = browser.ask(key=0, change={"verdict": "keep"})
    assert [entry["decision"] for entry in page["entries"]] == [{"verdict": "keep"}, {}, {}, {}]


def test_undo_leaves_what_others_have_decided_since(corpus, tmp_path):
    browser, other = Browser(corpus, tmp_path), tk.Review(tmp_path / "review.json")
    typed = browser.ask(key=0, change={"text": "Won."})["number"]
    judged = browser.ask(key=0, change={"verdict": "reject"})["number"]
    other.correct("a", "One.")
    assert "problem" not in browser.ask(key=0, undo=judged)
    assert "has since changed 1 decision" in browser.ask(key=0, undo=typed)["problem"]
    assert browser.explorer.review.decisions == {"a": {"text": "One."}}


def decided(browser):
    return {entry["id"]: entry["decision"] for entry in browser.ask(query={})["entries"]}


def test_exploring_an_export_neither_cuts_it_again_nor_changes_the_original(corpus, tmp_path):
    browser, cut = Browser(corpus[:2], tmp_path), {"start": 0.2, "end": 0.9}
    browser.ask(key=0, change=cut | {"text": "Won."})
    export = Browser(browser.explorer.reviewed().export(tmp_path / "out"), tmp_path)
    assert decided(export) == {"a": {"text": "Won."}, "b": {}}
    assert export.find(show="withheld") == ["a"] and "withheld" in export.front.menus["show"]
    assert "not applied" in export.replies[-1]["entries"][0]["notes"][0]
    assert export.replies[-1]["tally"] == "0 kept, 0 rejected, 1 corrected in review.json"
    export.ask(key=0, change={"start": 0.1, "end": 0.5, "text": None})
    assert decided(export)["a"] == {"start": 0.1, "end": 0.5}
    assert decided(browser)["a"] == cut | {"text": "Won."}


def test_a_clip_under_a_correction_of_an_earlier_cut_waits_for_a_decision(corpus, tmp_path):
    rows = {"audio": corpus[2]["audio"], "start": [0, 1], "end": [1, 2], "text": ["A,", "B."]}
    whole = tk.Corpus(rows)[:1].with_columns(end=2, text="A, B.")
    Browser(whole, tmp_path).ask(key=0, change={"text": "A, bee."})
    browser = Browser(tk.Corpus(rows), tmp_path)
    assert browser.find(show="withheld") == ["c-0.000", "c-1.000"]
    assert browser.replies[-1]["tally"].endswith("0 corrected in review.json")
    browser.ask(key=0, change={"verdict": "keep"})
    kept = browser.ask(key=1, change={"verdict": "keep"})["number"]
    assert browser.find(show="withheld") == []
    browser.ask(key=1, undo=kept)
    with pytest.warns(UserWarning, match="1 left out"):
        assert browser.explorer.reviewed()["text"].tolist() == ["A,"]


def test_clear_takes_back_what_a_script_decided_and_works_without_audio(corpus, tmp_path):
    Path(corpus[1]["audio"]).unlink()
    browser = Browser(corpus[:2], tmp_path)
    for key, id in enumerate("ab"):
        browser.explorer.review.reject(id)
        browser.ask(key=key, change=dict.fromkeys(["verdict", "text", "start", "end"]))
    assert decided(browser) == {"a": {}, "b": {}} and len(browser.explorer.reviewed()) == 2


def test_a_segment_comes_with_its_surroundings_and_room_for_its_cut(tmp_path):
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, 80_000)
    soundfile.write(tmp_path / "talk.flac", noise, 8000)
    rows = {"id": list("pqr"), "audio": tmp_path / "talk.flac", "text": "Hm."}
    browser = Browser(tk.Corpus(rows | {"start": [1, 5, 20], "end": [2, 6, 21]}), tmp_path)
    assert [browser.listen(key)["wave"] for key in range(3)] == [[0, 4], [3, 8], [8, 10]]
    browser.ask(key=1, change={"start": 4, "end": 9})
    media = browser.listen(1)
    assert (media["wave"], media["cut"], media["length"]) == ([2, 10], [5, 6], 10)
    np.testing.assert_allclose(media["samples"], noise[16_000:], atol=1e-4)


def test_what_segment_left_out_can_be_heard(tmp_path):
    soundfile.write(tmp_path / "talk.wav", np.r_[np.zeros(5 * 22050), tone(3)], 22050)
    browser = Browser(corpus := tk.segment(tmp_path / "talk.wav", speech=False), tmp_path)
    (lost,) = corpus.skipped
    assert browser.find(show="no speech") == [lost.id]
    assert browser.listen(len(corpus))["cut"] == [lost.start, lost.end]


@pytest.mark.parametrize("ending", ["wav", "flac", "ogg", "mp3"])
def test_the_first_half_of_a_file_is_played(ending, tmp_path):
    path = tmp_path / f"a.{ending}"
    soundfile.write(path, np.random.default_rng(0).uniform(-0.5, 0.5, 8 * 16_000), 16_000)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    media = Browser(tk.Corpus({"audio": [path]}), tmp_path).listen(0)
    assert "truncated" in media["problem"] and media["pixels"]
    assert 3 < len(media["samples"]) / media["rate"] < 4.2


def test_odd_audio_is_shown_as_far_as_it_can_be(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("ttskit.display.clips._LONGEST", 1.2)
    Path(corpus[0]["audio"]).unlink()
    soundfile.write(corpus[1]["audio"], [0.5], 22050)
    soundfile.write(corpus[3]["audio"], np.r_[np.nan, 100 * tone(0.1)], 4000, "FLOAT")
    missing, short, long, wild = map(Browser(corpus, tmp_path).listen, range(4))
    assert "a.wav" in missing["problem"] and not len(missing["samples"])
    assert (len(short["samples"]), short["pixels"]) == (1, None)
    assert long["wave"] == [0, 1.2] and "Only the first" in long["problem"] and not long["length"]
    assert wild["rate"] == 8000 and np.abs(wild["samples"]).max() == pytest.approx(1, abs=0.01)


def test_a_fault_in_a_json_array_shows_no_wrong_line(corpus, tmp_path):
    entries = '[\n{"audio": "wavs/a.wav", "text": "One."},\n7\n]'
    (tmp_path / "list.json").write_text(entries, encoding="utf-8")
    browser = Browser(tk.audit(tmp_path / "list.json"), tmp_path)
    assert browser.find(show="malformed row") == ["list.json, line 2"]
    assert browser.listen(1)["line"] == ""


def test_a_store_shows_its_own_mel_and_alignment(corpus, tmp_path):
    corpus = corpus[:2].with_columns(text=["w $x^$", "t"], durations=[[40, 54], [47]], take=[7, 8])
    store = tk.prepare(corpus, mel="vocos", text="symbols", durations="durations")
    browser = Browser(store, tmp_path)
    media = browser.listen(0)
    assert (media["symbols"], media["pixels"]) == (["w", "$x^$"], (100, 94))
    assert media["edges"] == pytest.approx([0, 40 * 256 / 24_000, 94 * 256 / 24_000])
    browser.ask(key=0, change={"verdict": "reject"})
    reviewed = browser.explorer.reviewed()
    assert [(row["id"], row["speaker"], row["take"]) for row in reviewed] == [("b", "bo", 8)]
    assert len(reviewed.load_audio(0)[0]) == 11025


@pytest.mark.slow
def test_it_fits_a_layout_and_leaves_a_still_picture(corpus, tmp_path, monkeypatch, recwarn):
    monkeypatch.setattr(Explorer, "_draw", DRAW)
    labelled = corpus[2:3].with_columns(phonemes="$x^$ \U0010fffd", durations=[[86, 86]])
    mels = tk.write_store(tmp_path / "store", [{"mel": np.zeros((9, 4), np.float32)}] * 2)
    for data in labelled, mels:
        explorer = Browser(data, tmp_path).explorer
        assert base64.b64decode(explorer._repr_mimebundle_()["image/png"]).startswith(b"\x89PNG")
    assert not [warning for warning in recwarn if "Glyph" in str(warning.message)]
    assert ipywidgets.HBox([explorer.widget]).children == (explorer.widget,)
    for data in corpus[:0], tk.Corpus({"text": ["No audio."]}):
        assert "image/png" not in Browser(data, tmp_path).explorer._repr_mimebundle_()


def test_a_summary_shortens_a_hash(corpus):
    html = corpus.with_columns(speaker="0123456789abcdef" * 8)._repr_html_()
    assert "0123456789abcde…" in html and "One fine day." in html


def test_other_data_is_refused(corpus, tmp_path):
    assert Browser(corpus[:0], tmp_path).find(sort="pace") == []
    with pytest.raises(TypeError, match="a corpus, a store or an audit's report, not str"):
        tk.explore("LJSpeech-1.1")
