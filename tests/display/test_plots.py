import base64
import io
import re
import warnings

import ipywidgets
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
import soundfile
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager

import ttskit as tk
from tests.display.conftest import HOSTILE
from ttskit.display import plots
from ttskit.summaries import summary_html

PNG = b"\x89PNG"


def test_a_mel_has_time_across_in_frames_or_seconds():
    values = np.arange(200 * 80).reshape(200, 80)
    ax = plt.subplots()[1]
    assert plots.mel(values, ax=ax) is ax
    assert (ax.get_xlim(), ax.get_xlabel()) == ((0, 200), "time (frames)")
    np.testing.assert_array_equal(ax.images[0].get_array(), values.T)
    ax = plots.mel(values, mel="hifigan")
    assert (ax.get_xlim()[1], ax.get_xlabel()) == (pytest.approx(200 * 256 / 22050), "time (s)")


def test_a_long_waveform_keeps_a_single_click():
    wave = np.zeros(100_001)
    wave[54_321] = -1.5
    ax = plots.waveform(wave, 10_000)
    time, low = min(ax.collections[0].get_paths()[0].vertices, key=lambda point: point[1])
    assert (time, low) == (pytest.approx(5.43, abs=0.01), -1.5)
    assert ax.get_ylim()[0] < -1.5


def test_an_alignment_centres_each_symbol_on_its_frames():
    ax = plots.alignment(["a", "b", "c"], [4, 0, 6], ax=plots.mel(np.zeros((10, 8))))
    above = ax.child_axes[-1]
    assert above.get_xticks().tolist() == [2, 4, 7]
    assert [label.get_text().strip() for label in above.get_xticklabels()] == ["a", "b", "c"]
    with pytest.raises(ValueError, match="2 symbols need as many durations, not 3"):
        plots.alignment(["a", "b"], [4, 0, 6])


@pytest.mark.slow
def test_no_phone_of_real_speech_is_overprinted_or_left_out(data):
    grids = data / "ljspeech/TextGrid/LJSpeech"
    store = tk.prepare(tk.read_corpus(data / "ljspeech/LJSpeech-1.1"), durations=grids)
    for row in np.argsort(store.lengths("tokens"))[-3:]:  # the most crowded
        symbols = [store.tokenizer.symbols[token] for token in store[row]["tokens"]]
        ax = plots.alignment(symbols, store[row]["durations"], ax=plots.mel(store[row]["mel"]))
        ax.figure.draw_without_rendering()
        labels, ends = ax.child_axes[-1].get_xticklabels(), {}
        assert [label.get_text().strip() for label in labels] == symbols
        for label in labels:
            box, line = label.get_window_extent(), label.get_text().count("\n")
            assert box.x0 > ends.get(line, -np.inf)
            ends[line] = box.x1


@pytest.mark.slow
def test_symbols_that_cannot_fit_appear_on_zooming_in():
    ax = plots.alignment(["AH0"] * 400, [1] * 400)

    def first():
        return [label.get_text() for label in ax.child_axes[-1].get_xticklabels()[:10]]

    assert "" in first()
    ax.set_xlim(0, 10)
    assert first() == ["AH0"] * 10


@pytest.mark.slow
def test_labels_use_a_font_that_was_installed_after_matplotlibs_first_run(tmp_path, monkeypatch):
    pen, builder, names = TTGlyphPen(None), FontBuilder(1000), [".notdef", "sign"]
    pen.moveTo((0, 0)), pen.lineTo((500, 800)), pen.lineTo((1000, 0)), pen.closePath()
    builder.setupGlyphOrder(names)
    builder.setupCharacterMap({ord("語"): "sign"})
    builder.setupGlyf(dict.fromkeys(names, pen.glyph()))
    builder.setupHorizontalMetrics(dict.fromkeys(names, (1000, 0)))
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": "One Sign", "styleName": "Regular"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(tmp_path / "sign.ttf")
    (tmp_path / "broken.ttf").write_bytes(b"no font")
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: map(str, tmp_path.iterdir()))
    monkeypatch.setattr(font_manager.fontManager, "ttflist", font_manager.fontManager.ttflist[:])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph")
        for ax in plots.alignment(["a", "語"], [2, 2]), plots.balance(["a", "語"], [1, 1]):
            ax.figure.canvas.draw()
        with pytest.raises(UserWarning, match="Glyph"):
            plt.figure().text(0, 0, "語").figure.canvas.draw()


@pytest.mark.skipif(matplotlib.__version_info__ < (3, 11), reason="matplotlib joins no Arabic yet")
def test_an_arabic_label_runs_from_the_right():
    ax = plots.alignment(["اس"], [1])  # a tall stroke, then a low and wide letter
    ax.figure.set_dpi(300)
    ax.figure.canvas.draw()
    left, low, right, high = ax.child_axes[-1].get_xticklabels()[0].get_window_extent().extents
    pixels = np.asarray(ax.figure.canvas.buffer_rgba())[::-1, :, 0]
    rows, columns = np.nonzero(pixels[int(low) : int(high), int(left) : int(right)] < 128)
    assert columns[rows.argmax()] > 0.7 * (right - left)


@pytest.mark.parametrize(("field", "tail"), [("mel", (3,)), ("tokens", ())])
def test_a_batch_greys_its_padding_and_nothing_else(field, tail):
    ax = plots.batch(tk.collate([{field: np.zeros((n, *tail))} for n in (4, 1)]), field)
    assert ax.get_title() == f"{field}: 2 rows, 37.5% padding (grey)"
    grey = np.ma.getmaskarray(ax.images[0].get_array())
    assert grey[[0, -1]].tolist() == [[False] * 4, [False, True, True, True]]


def test_a_packed_batch_shows_its_items_and_where_the_loss_counts():
    items = [{"tokens": [1, 2, 3], "targets": [-100, 3, 4]}, {"tokens": [5], "targets": [-100]}]
    ax = plots.batch(tk.collate(items, pack=True))
    assert ax.get_title() == "tokens: 2 items packed into 4 tokens, 50% with a loss (orange)"
    assert ax.images[0].get_array().tolist() == [[1, 2, 3, 5]]
    spans = [[p.get_extents().intervalx.tolist() for p in c.get_paths()] for c in ax.collections]
    assert spans == [[[0, 3], [3, 4]], [[1, 3]], [[3, 3]]]  # the items, the loss, the boundary
    mels = tk.collate([{"mel": np.zeros((n, 80))} for n in (4, 1)], pack=True)
    assert plots.batch(mels).get_title() == "mel: 2 items packed into 5 frames"


def test_a_plan_counts_the_whole_epoch_and_draws_its_start():
    ax = plots.plan([[0, 1], [2]], [10, 40, 20])
    assert ax.get_title() == "2 batches, 30.0% padding (grey)"
    padded, real = (patch.get_data().values.tolist() for patch in ax.patches)
    assert (padded, real) == ([40, 40, 0, 20, 0], [40, 10, 0, 20, 0])
    ax = plots.plan(np.arange(2000).reshape(200, 10), [5] * 1990 + [1] * 9 + [1001])
    assert ax.get_title() == "200 batches, 45.1% padding (grey)"  # 9,000 of 19,960
    assert "the first 40 batches" in ax.get_xlabel()


def test_lengths_count_every_item():
    ax = plots.lengths([0.5, 2, 2, 9.25], unit="s")
    assert (sum(bar.get_height() for bar in ax.patches), ax.get_xlabel()) == (4, "length (s)")


def test_a_balance_shows_shares_before_and_after():
    ax = plots.balance(["b", "a", "b", "b"], [1, 3, 1, 1])
    assert [label.get_text() for label in ax.get_yticklabels()] == ["b", "a"]
    assert [bar.get_width() for bar in ax.patches] == [0.75, 0.25, 0.5, 0.5]


def test_long_names_that_begin_alike_stay_apart():
    names = ["x" * 30 + "a" + "x" * 30, "x" * 30 + "b" + "x" * 30, "y" * 30]
    labels = [label.get_text() for label in plots.balance(names, [1] * 3).get_yticklabels()]
    assert labels == [*names[:2], "y" * 23 + "…"]


def test_codes_are_written_where_they_are_not_fill():
    ax = plots.codes([[1, 9], [2, 3], [9, 4]], fill=9)
    written = {text.get_position(): text.get_text() for text in ax.texts}
    assert written == {(0, 0): "1", (1, 0): "2", (1, 1): "3", (2, 1): "4"}
    assert plots.codes(np.arange(50)).images[0].get_array().shape == (1, 50)


@pytest.mark.slow
def test_corpus_text_is_never_mathtext():
    with pytest.raises(ValueError, match="ParseSyntax|Expected"):
        plt.figure().text(0, 0, "$x^$").figure.canvas.draw()
    for ax in plots.alignment(["$x^$"] * 30, [2] * 30), plots.balance(["$x^$", "$y^$"], [1, 1]):
        ax.figure.canvas.draw()
        ax.figure.set_size_inches(5, 3)
        ax.figure.savefig(io.BytesIO())


def test_corpus_text_is_never_html():
    player = plots.play(np.zeros(800), 8000, label=HOSTILE).data
    for html in player, summary_html(HOSTILE, [HOSTILE], [{HOSTILE: HOSTILE}]):
        assert "&lt;script&gt;" in html and "<script" not in html and "<b>x" not in html


@pytest.mark.parametrize(("rate", "gain", "peak"), [(22050, 0.25, 0.25), (12345, 3, 1)])
def test_a_player_holds_the_wave_at_its_level(rate, gain, peak):
    html = plots.play(gain * np.sin(2 * np.pi * 440 * np.arange(rate) / rate), rate).data
    wave, read = soundfile.read(io.BytesIO(base64.b64decode(re.search('64,(.*?)"', html)[1])))
    assert (read, len(wave) / rate) == (rate, pytest.approx(1, abs=0.1))
    assert np.abs(np.fft.rfft(wave, rate)).argmax() == 440
    assert np.abs(wave[2000:-2000]).max() == pytest.approx(peak, rel=0.05)


@pytest.mark.parametrize("wave", [[], [0, np.nan], np.zeros((2, 100))])
def test_a_player_refuses_what_is_not_a_wave(wave):
    with pytest.raises(ValueError, match="finite mono samples"):
        plots.play(wave, 8000)


@pytest.mark.slow
def test_a_widget_carries_a_still_picture():
    widget = ipywidgets.Text()
    bundle = plots.still(widget, plots.lengths([1, 2]))._repr_mimebundle_()
    assert bundle["application/vnd.jupyter.widget-view+json"]["model_id"] == widget.model_id
    assert base64.b64decode(bundle["image/png"]).startswith(PNG)
    assert not plt.get_fignums()


@pytest.mark.slow
def test_a_control_redraws_the_picture_or_shows_the_error():
    def draw(n):
        ax = plots.lengths(range(1, n + 1))
        if n > 50:
            raise ValueError("<too many>")
        return ax

    slider = ipywidgets.IntSlider(5)
    _, problem, image = plots.interact(draw, n=slider).widget.children
    first = image.value
    slider.value = 60
    assert (image.value, problem.value) == (first, "<b>&lt;too many&gt;</b>")
    slider.value = 9
    assert image.value != first and not problem.value
    assert not plt.get_fignums()


def test_the_legend_of_balance_leaves_a_single_speakers_bars_free():
    ax = tk.plots.balance(["ann"] * 3, np.ones(3))
    ax.figure.canvas.draw()
    legend = ax.get_legend().get_window_extent()
    assert ax.patches and not any(legend.overlaps(bar.get_window_extent()) for bar in ax.patches)
