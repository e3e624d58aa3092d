"""`ttskit lab`, the explorer and a slider, in real JupyterLab in Chromium.

The tests share one server, browser tab and kernel. Each works in a folder of its own, and they may
run in any order.
"""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import soundfile

import ttskit as tk
from tests.display.conftest import HOSTILE, tone
from tests.support import child_env

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")]

PATIENCE = 90  # seconds
QUIET_BROWSER = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
QUIET_LAB = [
    "--no-browser",
    "--allow-root",
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
]
if not version("jupyterlab").startswith("3."):
    QUIET_LAB.append("--LabApp.extension_manager=readonly")  # or it asks PyPI for extensions
# The kernel is slow for as long as a test wants: a held function waits until a file is gone.
SETUP = """
import os, time, ipywidgets, numpy as np, ttskit as tk
from ttskit.display.widgets import Explorer

def held(function, file):
    def waiting(*args):
        while os.path.exists(file):
            time.sleep(0.02)
        return function(*args)
    return waiting

draw = Explorer._draw
Explorer._answer = held(Explorer._answer, "slow")
"""
NO_STILL = "Explorer._draw = lambda self: b''"  # saves time: a browser shows no still picture
NOTEBOOK = "window.jupyterapp.shell.currentWidget"
READY = """window.jupyterapp?.shell.currentWidget?.sessionContext?.isReady
    && !document.querySelector("#jupyterlab-splash")"""
LAB_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false"},  # its question covers a corner
    "docmanager-extension/plugin": {"autosave": False},  # which could strike in any test
}


def expect(subject):
    from playwright import sync_api

    return sync_api.expect(subject)


def wait(read, expected=True):
    """Wait for a value that Playwright cannot watch."""
    deadline = time.monotonic() + PATIENCE
    while (value := read()) != expected and time.monotonic() < deadline:
        time.sleep(0.05)
    assert value == expected


class Lab:
    """A notebook with one cell, and a user of the explorer in it."""

    def __init__(self, page, notebook):
        self.notebook = notebook
        self.page, self.output = page, page.locator(".jp-CodeCell .jp-OutputArea").first
        self.root = self.output.locator(".tk-explorer")
        self.box, self.heading = self.root.locator("textarea"), self.root.locator(".tk-heading")

    def python(self, code):
        """Run code beside the notebook, as a script would."""
        kernel = f"{NOTEBOOK}.sessionContext.session.kernel"
        script = f"async code => (await {kernel}.requestExecute({{code}}).done).content"
        reply = self.page.evaluate(script, code)
        assert reply["status"] == "ok", reply

    def run(self, code):
        script = f"""async code => {{
            {NOTEBOOK}.content.widgets[0].model.sharedModel.setSource(code);
            window.done = window.jupyterapp.commands.execute("notebook:run-all-cells");
        }}"""
        self.page.evaluate(script, code)

    def explore(self, data="tk.read_corpus('.')"):
        self.run(f"explorer = tk.explore({data})\nexplorer")
        self.page.evaluate("window.done")
        self.settle()

    def settle(self):
        expect(self.root).to_have_attribute("aria-busy", "false")

    @contextmanager
    def slow(self):
        self.settle()
        (self.folder / "slow").touch()
        try:
            yield
            expect(self.root).to_have_attribute("aria-busy", "true")
        finally:
            (self.folder / "slow").unlink()
        self.settle()

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def button(self, name):
        return self.root.locator(f"button[aria-label='{name}']")

    def choose(self, menu, value):
        self.root.locator(f"select[aria-label={menu}]").select_option(value)

    def search(self, words):
        self.root.locator("[aria-label=Search]").fill(words)
        self.press("Enter")

    def shows(self, id):
        expect(self.heading.locator("b")).to_have_text(id)

    def lists(self, *ids):
        expect(self.root.locator("[role=option] :nth-child(2)")).to_have_text(list(ids))

    def plays(self, seconds):
        """Wait until a sound of this length has begun."""
        script = """([audio, seconds]) =>
            Math.abs(audio.duration - seconds) < 0.002 && audio.currentTime > 0"""
        self.page.wait_for_function(script, arg=[self.audio(), seconds], polling=20)

    def audio(self):
        return self.root.locator("audio").element_handle()

    def heard(self):
        """Return the samples that the player holds."""
        script = """async audio => {
            const file = await (await fetch(audio.src)).arrayBuffer();
            const sound = await new OfflineAudioContext(1, 1, 22050).decodeAudioData(file);
            return sound.getChannelData(0).join(" ");
        }"""
        return np.array(self.page.evaluate(script, self.audio()).split(), float)

    def in_view(self, selector):
        """Check that a part can be seen with the top of the explorer, on a laptop's screen."""
        part = self.root.locator(selector)
        expect(part).to_be_visible()
        depth = """part => part.getBoundingClientRect().bottom
            - part.closest(".tk-explorer").getBoundingClientRect().top"""
        assert part.evaluate(depth) < 450  # in one reading, since the notebook may scroll

    def spot(self, across, up):
        """Return the place on the page that lies these shares of the way along the map's axes."""
        plot = self.root.locator(".tk-plot")
        plot.scroll_into_view_if_needed()
        x, y, width, height = map(plot.bounding_box().get, ("x", "y", "width", "height"))
        return x + 28 + across * (width - 56), y + height - 28 - up * (height - 56)

    def lasso(self, *corners):
        first, *others = (self.spot(*corner) for corner in corners)
        self.page.mouse.move(*first)
        self.page.mouse.down()
        for spot in others:
            self.page.mouse.move(*spot, steps=3)
        self.page.mouse.up()

    def decisions(self):
        self.settle()
        return tk.Review(self.folder / "review.json").decisions


@contextmanager
def serve_lab(folder):
    """Run JupyterLab, and yield the address of a notebook with one empty cell."""
    nbformat = pytest.importorskip("nbformat")
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("")])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, folder / "test.ipynb")
    home, token = folder / "jupyter", secrets.token_hex(16)
    for plugin, settings in LAB_SETTINGS.items():
        file = home / f"lab/user-settings/@jupyterlab/{plugin}.jupyterlab-settings"
        file.parent.mkdir(parents=True)
        file.write_text(json.dumps(settings), "utf-8")
    folders = {f"JUPYTER_{name}_DIR": str(home) for name in ("CONFIG", "DATA", "RUNTIME")}
    env = child_env(JUPYTER_TOKEN=token, TQDM_DISABLE="", **folders)
    script = "import sys, pathlib, ttskit.display.lab as l; l.launch(pathlib.Path(), sys.argv[1:])"
    options = [*QUIET_LAB, "--port=0", "--LabApp.expose_app_in_browser=True"]
    server = subprocess.Popen([sys.executable, "-c", script, *options], cwd=folder, env=env)
    try:
        deadline = time.monotonic() + PATIENCE
        while not list(home.glob("jpserver-*-open.html")):  # written after the JSON file
            assert server.poll() is None and time.monotonic() < deadline, "JupyterLab did not start"
            time.sleep(0.1)
        running = json.loads(next(home.glob("jpserver-*.json")).read_bytes())
        assert running["hostname"] == "127.0.0.1" and (folder / "README.md").exists()
        yield f"http://127.0.0.1:{running['port']}/lab/tree/test.ipynb?token={token}"
    finally:
        server.terminate()
        server.wait(PATIENCE)
    assert os.name == "nt" or not list(home.glob("jpserver-*.json")), "JupyterLab is still running"


@contextmanager
def open_lab(folder, *flags):
    playwright = pytest.importorskip("playwright.sync_api")
    with serve_lab(folder) as address, playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=[*QUIET_BROWSER, *flags])
        page = browser.new_page(viewport={"width": 1366, "height": 768})
        page.set_default_timeout(PATIENCE * 1000)
        playwright.expect.set_options(timeout=PATIENCE * 1000)
        page.goto(address)
        page.wait_for_function(READY)
        yield Lab(page, folder / "test.ipynb")


@pytest.fixture(scope="module")
def shared_lab(tmp_path_factory):
    with open_lab(tmp_path_factory.mktemp("lab")) as lab:
        lab.python(SETUP)
        yield lab


@pytest.fixture
def lab(shared_lab, corpus, tmp_path):
    """The notebook, working in the folder of `corpus`. No script on the page may fail."""
    errors, shared_lab.folder = [], tmp_path

    def note(error):
        errors.append(error)

    shared_lab.page.on("pageerror", note)
    # The last test's output could meet this one's expectations, or its requests hold the kernel.
    shared_lab.page.evaluate(f"{NOTEBOOK}.content.widgets[0].model.outputs.clear()")
    shared_lab.python(f"{NO_STILL}\nos.chdir({str(tmp_path)!r})")
    yield shared_lab
    shared_lab.page.remove_listener("pageerror", note)
    assert [error.stack for error in errors if "blob:" in error.stack] == []


def many(n):
    """Return the code for `n` clips, numbered from 0, which last 1 and 2 seconds in turn."""
    return (
        f"tk.Corpus({{'id': range({n}), 'audio': ['wavs/a.wav', 'wavs/c.wav'] * {n // 2}, "
        "'text': 'Hello.'})"
    )


def test_bars_players_and_sliders_work_and_text_stays_text(lab, tmp_path):
    (tmp_path / "slow").touch()
    lab.run("tk.prepare(tk.read_corpus('.'), text=tk.tokenizer('symbols', g2p=held(list, 'slow')))")
    expect(lab.output).to_contain_text("0/4")
    (tmp_path / "slow").unlink()
    expect(lab.output).to_contain_text("4 items")

    lab.run(
        "corpus = tk.read_corpus('.')\n"
        "display(corpus, tk.audit(corpus.with_columns(id=corpus['text'])))\n"
        "display(tk.plots.play(*corpus.load_audio(2), label=corpus[2]['text']))\n"
        "tk.plots.interact(lambda n: tk.plots.lengths(np.arange(n)), n=ipywidgets.IntSlider(50))"
    )
    picture = lab.output.locator("img")
    expect(picture).to_be_visible()
    address, before = picture.get_attribute("src"), picture.screenshot()
    lab.output.locator("[role=slider], .ui-slider-handle").press("ArrowRight")
    expect(picture).not_to_have_attribute("src", address)
    lab.page.wait_for_function("image => image.complete", arg=picture.element_handle())
    assert picture.screenshot() != before
    player = lab.output.locator("audio")
    player.press("Space")
    lab.page.wait_for_function("audio => audio.currentTime > 0.1", arg=player.element_handle())
    for i in range(3):
        expect(lab.output.locator(".jp-RenderedHTMLCommon").nth(i)).to_contain_text(HOSTILE)
    assert lab.page.locator("mjx-container, .MathJax").count() == 0

    lab.explore(f"tk.audit(corpus[2:3].with_columns(id={HOSTILE!r}, speaker={HOSTILE!r}))")
    lab.shows(HOSTILE)
    expect(lab.box).to_have_value(HOSTILE)
    assert lab.page.locator("mjx-container, .MathJax").count() == 0
    assert lab.page.evaluate("window.hacked") is None


def test_twenty_clips_are_reviewed_by_keyboard_alone(lab):
    lab.explore(many(22) + ".with_columns(text=['Hello.'] * 7 + [''] * 15)")
    lab.page.locator(".jp-CodeCell").first.focus()
    for _ in range(30):
        lab.press("Tab")
        if lab.root.evaluate("root => root === document.activeElement"):
            break
    lab.press("Space")
    expected = {}
    for i in range(20):
        lab.shows(str(i))
        lab.plays(1 + i % 2)  # with no key but the verdict on the clip before
        expected[str(i)] = {"verdict": "keep" if i % 3 else "reject"}
        if i == 8:
            lab.press("Escape")  # the other clips without a text are only judged
        if i == 7:  # it has no text, so it needs no E
            lab.page.keyboard.type("Six ducks, a fox.")  # nearly every letter is also a key
            lab.press("Enter")
            expected["7"]["text"] = "Six ducks, a fox."
        lab.press("k" if i % 3 else "x")
    lab.press("x", "u", "ArrowUp", "ArrowUp", "ArrowDown")
    lab.shows("19")
    assert lab.decisions() == expected
    lab.press("c", "/", *"DUCKS", "Enter")
    lab.lists("7")
    assert "19" not in lab.decisions()
    lab.press("Control+s")  # the one shortcut that JupyterLab keeps
    lab.page.wait_for_function(f"!{NOTEBOOK}.context.model.dirty")
    assert lab.page.locator(".jp-CodeCell").count() == 1  # X did not cut it, nor A add one


def test_undo_takes_back_the_last_action_and_returns_to_its_clip(lab, tmp_path):
    tk.Review(tmp_path / "review.json").correct("b", "Too.")
    lab.explore()
    lab.box.fill("Won.")
    lab.button("Reject").click()
    lab.shows("b")
    lab.button("Undo").click()
    lab.shows("a")
    assert lab.decisions() == {"a": {"text": "Won."}, "b": {"text": "Too."}}
    lab.button("Undo").click()
    expect(lab.box).to_have_value("One fine day.")
    assert lab.decisions() == {"b": {"text": "Too."}}


def test_an_action_applies_only_to_the_clip_on_show(lab):
    lab.explore(many(300))
    with lab.slow():  # typing while the next clip loads
        lab.root.locator("[role=option]").nth(5).click()
        lab.press("e", "Control+a")
        lab.page.keyboard.type("Fi")
    lab.page.keyboard.type("ve.")
    lab.button("Reject").dblclick()
    lab.shows("6")
    expected = {"5": {"text": "Five.", "verdict": "reject"}}
    assert lab.decisions() == expected

    with lab.slow():  # the next clip was fetched ahead, so it plays without the kernel
        lab.press("k")
        lab.plays(2)
        lab.press("x", "u")
        lab.shows("7")
        expect(lab.root.locator(".tk-waiting")).to_contain_text("3 not saved")
    expected["6"] = {"verdict": "keep"}
    assert lab.decisions() == expected

    with lab.slow():  # a verdict, and half a text, during a slow sort
        lab.choose("Sort", "seconds")
        lab.button("Reject").click()
        lab.box.fill("Eig")
    lab.shows("8")
    lab.page.keyboard.type("ht.")
    lab.press("Enter", "ArrowDown")
    lab.shows("0")  # the top of the new list
    expected |= {"7": {"verdict": "reject"}, "8": {"text": "Eight."}}
    assert lab.decisions() == expected

    with lab.slow():  # typing while a far part of the list loads
        lab.root.locator("[type=number]").fill("300")
        lab.box.fill("Zero.")
    lab.shows("0")
    lab.root.locator("[type=number]").fill("300")
    lab.press("Enter")
    lab.shows("299")
    lab.page.keyboard.down("x")
    lab.page.keyboard.down("x")  # a held key repeats
    lab.page.keyboard.up("x")
    lab.press("u")
    assert lab.decisions() == expected | {"0": {"text": "Zero."}}


def test_a_box_that_is_untouched_or_cleared_saves_no_text(lab):
    lab.explore()
    lab.box.click()
    lab.settle()
    lab.python("explorer.review.correct('a', 'From a script.')")
    lab.button("Keep").click()
    lab.box.fill("")
    lab.button("Reject").click()
    expected = {"a": {"text": "From a script.", "verdict": "keep"}, "b": {"verdict": "reject"}}
    assert lab.decisions() == expected
    expect(lab.root.locator(".tk-problem")).to_be_hidden()
    lab.press("ArrowUp", "ArrowUp")
    expect(lab.box).to_have_value("From a script.")


def test_the_box_keeps_the_keys_while_the_clip_is_replayed(lab):
    lab.explore()
    lab.root.locator("[role=option]").nth(3).click()
    lab.plays(1.5)
    lab.press("e", "Control+a", *"Six ")
    lab.root.locator(".tk-stage canvas").click()
    lab.press(*"ducks ")
    lab.button("Play").click()
    lab.press(*"faced ")
    lab.heading.click()
    lab.press(*"a fox", "Control+Enter")
    lab.plays(1.5)
    lab.press(".", "Enter", "k")
    assert lab.decisions() == {"d": {"text": "Six ducks faced a fox.", "verdict": "keep"}}


def test_an_input_method_types_and_one_letter_changes_alone(lab):
    french = "Quoi\u202f?  Un\u00a0café\u3000noir"
    lab.explore(f"tk.read_corpus('.').with_columns(text=['', '', {french!r}, 'D.'])")
    tools = lab.page.context.new_cdp_session(lab.page)

    def compose(text, key):
        event = {"key": "Process", "code": key, "windowsVirtualKeyCode": 229}
        tools.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", **event})
        tools.send(
            "Input.imeSetComposition", {"text": text, "selectionStart": 1, "selectionEnd": 1}
        )

    lab.heading.click()
    compose("k", "KeyK")
    compose("か", "KeyA")
    compose("蚊", "Space")
    event = {"key": "Enter", "code": "Enter", "windowsVirtualKeyCode": 229}
    tools.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", **event})  # it picks the word
    tools.send("Input.insertText", {"text": "蚊"})
    expect(lab.box).to_be_focused()
    compose("だ", "KeyA")
    lab.button("Keep").click()  # in mid-word, which must not spill into the next clip
    expect(lab.box).to_have_value("")
    lab.press("ArrowDown", "e", "Control+End", "s", "Enter")
    expected = {"a": {"text": "蚊だ", "verdict": "keep"}, "c": {"text": french + "s"}}
    assert lab.decisions() == expected
    lab.press("e", "Control+a", "Delete", "Enter")
    expect(lab.box).to_have_value(french + "s")
    assert lab.decisions() == expected

    expect(lab.root.locator("audio")).to_have_js_property("ended", True)
    lab.page.evaluate("audio => { audio.loop = true }", lab.audio())
    lab.root.dispatch_event("keydown", {"key": "Process", "code": "Space"})
    expect(lab.root.locator("audio")).to_have_js_property("paused", False)


def test_no_clip_is_passed_over_and_no_press_is_lost(lab):
    lab.explore(many(300))
    lab.root.focus()
    with lab.slow():
        lab.press(*["PageDown"] * 7)
    lab.shows("175")
    lab.press("x")
    lab.search("seconds<1.5")
    lab.shows("0")
    lab.press("u")
    lab.shows("175")
    lab.press("k")
    lab.shows("0")
    lab.search("299")
    lab.shows("299")
    lab.press("x", "x", "u")
    assert lab.decisions() == {"175": {"verdict": "keep"}}


def test_a_lasso_decides_on_many_of_100_000_clips_with_one_undo(lab):
    grid = ".with_columns(x=np.arange(100_000) % 500, y=np.arange(100_000) // 500, speaker='ann')"
    lab.explore(many(100_000) + ".with_columns(seconds=1.0)" + grid)
    lab.button("Map").click()
    lab.choose("Across", "x")
    lab.choose("Up", "y")
    lab.settle()
    lab.page.mouse.click(*lab.spot(1.005, 1.005))  # just beyond the last clip's corner
    lab.shows("99999")
    lab.plays(2)
    lab.page.keyboard.down("Control")
    lab.page.mouse.wheel(0, -100)  # which zooms in on that corner, by e to the power of 0.3
    lab.page.mouse.click(*lab.spot(0, 1))
    expect(lab.heading.locator("b")).to_have_text(re.compile(r"996(29|3[012])"))
    lab.page.keyboard.up("Control")
    lab.press("m", "m")  # the whole map again
    lab.settle()

    lab.lasso((-0.03, -0.03), (0.2, -0.03), (0.2, 0.5), (-0.03, 0.5))
    expect(lab.root.locator(".tk-map [role=status]")).to_contain_text("selected")
    lab.root.get_by_label("Speaker's name").fill("Zoë")
    lab.press("Enter")
    named = lab.decisions()
    x, y = np.array([(int(id) % 500, int(id) // 500) for id in named]).T
    assert (x.min(), y.min()) == (0, 0) and abs(x.max() - 99) <= 2 and abs(y.max() - 99) <= 1
    assert len(named) == (x.max() + 1) * (y.max() + 1) and named["0"] == {"speaker": "Zoë"}
    colour = """canvas => [...canvas.getContext("2d").getImageData(40, 280, 1, 1).data]"""
    orange = pytest.approx([230, 159, 0, 255], abs=5)
    assert lab.root.locator(".tk-plot canvas").first.evaluate(colour) == orange

    lab.root.get_by_role("button", name=f"Zoë {len(named):,}").click()
    lab.button("Reject these").click()
    expect(lab.root.locator(".tk-status")).to_contain_text(f"{len(named):,} rejected")
    lab.press("u")
    assert lab.decisions() == named
    lab.choose("Speaker", "Zoë")
    expect(lab.root.locator(".tk-status")).to_contain_text(f"of {len(named):,}")


def test_a_decision_that_is_not_saved_says_so(lab, tmp_path):
    lab.explore()
    (tmp_path / "review.json").write_text("{", encoding="utf-8")
    lab.box.fill("Won.")
    lab.press("Enter")
    expect(lab.root.locator(".tk-problem")).to_contain_text(re.compile("a, Won.*not valid JSON"))
    expect(lab.root.locator("[role=option]").first).to_have_text("aOne fine day.")


def test_a_report_lists_every_fault_and_plays_whatever_can_be_heard(lab, corpus, tmp_path):
    wavs = tmp_path / "wavs"
    (wavs / "a.wav").write_bytes((wavs / "a.wav").read_bytes()[: 44 + 22050])  # half a second
    soundfile.write(wavs / "b.wav", np.stack([tone(0.7), -tone(0.7)], 1), 22050)
    (wavs / "c.wav").unlink()
    soundfile.write(wavs / "stray.wav", tone(0.9), 22050)
    with open(tmp_path / "metadata.csv", "a", encoding="utf-8") as file:
        file.write("d|Said again.\nno pipe here\n")
    lab.explore("tk.audit('.')")
    lab.lists(*"abcd", "metadata.csv, line 5", "metadata.csv, line 6", "stray.wav")
    lab.button("Play").click()
    lab.plays(0.5)
    lab.press("ArrowDown")
    lab.plays(0.7)
    assert np.abs(lab.heard()).max() == pytest.approx(0.5, abs=0.01)
    lab.in_view(".tk-notes")
    lab.press("ArrowDown", "k")
    expect(lab.root.locator(".tk-problem")).to_contain_text("cannot be kept: missing audio")
    lab.in_view(".tk-problem")
    lab.press("ArrowUp", "e", "Control+a", *"Hm", "Enter")
    expect(lab.root.locator(".tk-notes")).to_contain_text("error, missing audio")
    assert lab.decisions() == {"c": {"text": "Hm"}}
    lab.python("assert list(explorer.reviewed()['id']) == ['d']")  # its audio is still missing

    lab.choose("Show", "repeated id")
    lab.lists("d", "metadata.csv, line 5")
    lab.press("ArrowDown")
    expect(lab.box).to_have_value("d|Said again.")
    lab.plays(1.5)
    lab.button("Reject").click()  # which must not fall on the healthy `d`
    lab.choose("Show", "malformed row")
    expect(lab.box).to_have_value("no pipe here")
    lab.choose("Show", "unlisted audio")
    lab.plays(0.9)
    assert lab.decisions() == {"c": {"text": "Hm"}}


def test_a_sort_shows_its_progress_and_puts_a_missing_file_last(lab, corpus):
    Path(corpus[1]["audio"]).unlink()
    lab.explore()
    lab.python("from ttskit import audio; plain = audio.read_header")
    lab.python("audio.read_header = lambda s: held(plain, 'gate' * s.endswith('d.wav'))(s)")
    (lab.folder / "gate").touch()
    try:
        lab.choose("Sort", "seconds")
        expect(lab.root).to_contain_text(re.compile("Reading lengths.*/4"))
    finally:
        (lab.folder / "gate").unlink()
        lab.python("audio.read_header = plain")
    lab.lists(*"adcb")
    lab.root.get_by_label("highest first").check()
    lab.lists(*"cdab")
    lab.search("fine seconds<1.2")
    lab.lists("a")


def test_a_store_plays_without_its_sources_and_its_phones_are_legible(lab, data, tmp_path):
    clip = tk.read_corpus(data / "ljspeech/LJSpeech-1.1")[:1]
    copy = shutil.copy(clip[0]["audio"], tmp_path)
    grids = data / "ljspeech/TextGrid/LJSpeech"
    store = tk.prepare(clip.with_columns(audio=copy), tmp_path / "s", wave=True, durations=grids)
    os.remove(copy)
    lab.explore("tk.open_store('s')")
    labels = lab.root.locator(".tk-symbols span")
    expect(labels).to_have_text([store.tokenizer.symbols[token] for token in store[0]["tokens"]])
    boxes = labels.evaluate_all("all => all.map(one => one.getBoundingClientRect().toJSON())")
    for i, a in enumerate(boxes):
        assert all(b["left"] >= a["right"] or abs(a["top"] - b["top"]) > 11 for b in boxes[i + 1 :])
    lab.button("Play").click()
    lab.plays(soundfile.info(clip[0]["audio"]).duration)


def test_letters_and_long_names_are_legible(lab):
    text, reader = (
        "we all ran over the little hill and down to the mill " * 3,
        "reader_of_part_" * 2,
    )
    lab.explore(
        f"tk.prepare(tk.read_corpus('.')[2:].with_columns(text={text.strip()!r}, "
        f"speaker=['{reader}1', '{reader}2'], durations=[[1] * 157 + [15], [0] * 157 + [129]]), "
        "text='characters', durations='durations')"
    )
    labels = lab.root.locator(".tk-symbols span")
    expect(labels).to_have_text(text.split())
    speakers = lab.root.locator("[aria-label=Speaker] option").all_text_contents()
    assert [label[-2:] for label in speakers[1:]] == ["_1", "_2"]
    lab.root.focus()
    lab.press(*"+++")
    expect(labels.first).to_have_text("w")


def test_arabic_runs_from_the_right_and_a_hash_leaves_room_for_the_text(lab, data):
    lab.explore("tk.read_corpus('.').with_columns(text='صباح الخير.')")
    for part in lab.box, lab.root.locator("[role=option] :nth-child(3)").first:
        expect(part).to_have_css("direction", "rtl")
    lab.box.fill("Hello.")
    lab.press("Enter")
    expect(lab.root.locator(".tk-notes bdi")).to_have_css("direction", "rtl")
    lab.run(f"tk.read_corpus({str(data / 'common_voice/en')!r})")
    text, speaker = (
        lab.output.get_by_role("columnheader", name=name, exact=True).element_handle()
        for name in ("text", "speaker")
    )
    assert lab.page.evaluate("([a, b]) => a.offsetWidth / b.offsetWidth", [text, speaker]) > 1.5


def test_a_cut_is_moved_and_found_again_after_a_restart(lab, tmp_path):
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, 12 * 22050)
    soundfile.write(tmp_path / "talk.wav", noise, 22050)
    talk = "tk.Corpus({'id': ['p', 'q'], 'audio': 'talk.wav', 'start': [5, 8], 'end': [7, 9]})"
    talk += ".with_columns(text='Hm.')"
    lab.explore(talk)
    stage, playhead = lab.root.locator(".tk-stage"), lab.root.locator(".tk-playhead")
    start, end = lab.root.locator(".tk-handle").all()

    def middle(part):
        box = part.bounding_box()
        return box["x"] + box["width"] / 2

    box = stage.bounding_box()
    second = box["width"] / 6  # two seconds of the clip, and two on each side
    assert middle(start) == pytest.approx(box["x"] + 2 * second, abs=1)
    end.hover()
    lab.page.mouse.down()
    lab.page.mouse.move(box["x"] + 4.5 * second, box["y"] + 50)
    lab.page.mouse.up()
    lab.plays(1)  # the second before the new end
    moved = lab.decisions()["p"]["end"]
    assert moved == pytest.approx(7.5, abs=0.01)
    # On a slow machine the clip would be over before Space, which would then play it, not pause it.
    lab.page.evaluate("audio => { audio.loop = true }", lab.audio())
    lab.press("a", "a", "a", "Shift+S", "a", "u")
    assert lab.decisions() == {"p": {"start": 4.86, "end": moved}}

    lab.plays(moved - 4.86)
    lab.press("Space")
    paused = lab.page.evaluate("audio => audio.currentTime", lab.audio())
    lab.press("ArrowRight")  # a tenth of the span on show
    assert middle(playhead) - middle(start) == pytest.approx((paused + 0.6) * second, abs=10)
    lab.press("+")
    assert middle(end) - middle(start) == pytest.approx(2 * (moved - 4.86) * second, abs=2)

    with lab.slow():  # near the picture's edge the kernel sends more sound, which changes the scale
        lab.press("-", *"f" * 14)
        expect(lab.root.locator(".tk-notes")).to_contain_text(f"'q' by {moved - 7.3:.2f} s")
    assert middle(end) - middle(start) < 0.9 * (moved + 0.7 - 4.86) * second
    width = lab.root.evaluate("root => root.querySelector('.tk-overlap').clientWidth")
    assert width / (middle(end) - middle(start)) == pytest.approx(0.2 / 3.34, abs=0.01)
    lab.press(*"u" * 14)
    expect(lab.root.locator(".tk-notes")).to_be_hidden()
    lab.settle()

    lab.page.evaluate(f"{NOTEBOOK}.sessionContext.restartKernel()")
    lab.python(f"{SETUP}{NO_STILL}\nos.chdir({str(tmp_path)!r})")
    lab.button("Reject").click()  # in the old explorer, which no kernel answers
    expect(lab.root.locator(".tk-waiting")).to_contain_text("1 not saved")
    lab.in_view(".tk-waiting")
    expect(lab.root.locator("[role=option] :first-child").first).to_have_text("not saved")
    lab.explore(talk)
    expect(lab.heading).to_contain_text(f"4.860 to {moved:.3f} s")
    lab.button("Play").click()
    lab.plays(moved - 4.86)
    np.testing.assert_allclose(lab.heard(), noise[107_163 : round(moved * 22050)], atol=2e-4)
    lab.python(f"assert list(explorer.reviewed()['end']) == [{moved}, 9]")


def test_a_listening_test_plays_one_side_at_a_time_and_waits_for_both(lab, tmp_path):
    clips = "tk.read_corpus('.')[[0, 2]]"
    lab.run(f"tk.compare({{'old': {clips}, 'new': {clips}}}, file='answers.json')")
    a, b = (lab.output.locator(f"audio[aria-label={side}]") for side in "AB")
    choice = lab.output.get_by_role("button", name="A is better")
    lab.output.get_by_text("Sentence 1 of 2").click()  # a page that nobody touched may not play
    a.evaluate("a => { a.playbackRate = 0; return a.play() }")  # unheard, however late B starts
    b.evaluate("b => b.play()")
    assert a.evaluate("a => a.paused")
    expect(b).to_have_js_property("ended", True)
    expect(choice).to_be_disabled()
    a.evaluate("a => { a.playbackRate = 1; return a.play() }")
    choice.click()
    lab.output.get_by_role("button", name="Next").click()
    expect(lab.output).to_contain_text("Sentence 2 of 2")
    expect(choice).to_be_disabled()
    expect(lab.output.locator("audio")).to_have_count(2)
    assert len(json.loads((tmp_path / "answers.json").read_bytes())["answers"]) == 1


def test_the_audits_page_plays_in_jupyterlab(lab, corpus):
    page = tk.audit(corpus[:1].with_columns(text="Gate 9.")).to_html()
    lab.notebook.with_name("audit.html").write_text(page, encoding="utf-8")
    tab = lab.page.evaluate_handle(
        "jupyterapp.commands.execute('docmanager:open', {path: 'audit.html'})"
    )
    viewer = lab.page.frame_locator(".jp-HTMLViewer iframe")
    player = viewer.locator("audio").first
    expect(viewer.locator("body")).to_contain_text("Gate 9.")
    player.press("Space")
    expect(player).to_have_js_property("ended", True)
    assert viewer.locator("a").count() == 0
    tab.evaluate("tab => tab.close()")
    lab.page.wait_for_function(READY)


REOPENED = """
from ttskit.parallel import progress

Explorer._draw = draw
with progress("Counting", 3) as bar:
    bar.update(3)
display(tk.explore(tk.read_corpus(".")))
display(tk.plots.interact(lambda n: tk.plots.lengths(np.arange(n)), n=ipywidgets.IntSlider(50)))
tk.explore(tk.Corpus({"text": ["No audio, and so no picture."]}))
"""


def test_a_reload_saves_what_was_typed_and_says_to_run_the_cell(lab):
    lab.run(REOPENED)
    controls = lab.output.locator(".tk-explorer, .widget-slider")
    advice = lab.output.get_by_text("Run All Cells to get them").filter(visible=True)
    expect(controls).to_have_count(3)
    lab.page.evaluate("window.done")
    lab.page.evaluate(f"{NOTEBOOK}.context.save()")
    expect(controls).to_have_count(3)  # saving leaves the live ones alone
    expect(advice).to_have_count(0)
    expect(lab.box.first).to_have_value("One fine day.")
    lab.box.first.fill("Typed.")

    lab.page.reload()
    lab.page.wait_for_function(READY)
    expect(lab.output.locator(".jp-RenderedImage img")).to_have_count(2)
    expect(advice).to_have_count(3)
    expect(lab.output).not_to_contain_text(re.compile("widget|Counting"))
    assert b"widget-view" not in lab.notebook.read_bytes()
    wait(lambda: tk.Review(lab.folder / "review.json").decisions, {"a": {"text": "Typed."}})
