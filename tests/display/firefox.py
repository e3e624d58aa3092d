"""The booth and the explorer in real JupyterLab in Firefox. Only `make stress` runs this file.

Playwright cannot drive a stock Firefox, so Mozilla's Marionette does. The microphone and the
loudspeaker belong to a private PulseAudio.
"""

import json
import os
import shutil
import socket
import subprocess
import tempfile

import numpy as np
import pytest
import soundfile

import ttskit as tk
from tests.display.test_browser import NOTEBOOK, PATIENCE, READY, many, serve_lab, wait
from tests.display.test_microphone import RATE, TEXTS, compare, make_waves

FIREFOX = shutil.which("firefox-esr") or shutil.which("firefox")
pytestmark = [
    pytest.mark.skipif(not FIREFOX, reason="firefox is not on PATH"),
    pytest.mark.skipif(
        not all(map(shutil.which, ("pulseaudio", "paplay"))), reason="PulseAudio is not on PATH"
    ),
]

# Marionette's own settings turn off updates, telemetry and the other background requests.
PREFERENCES = {
    "network.dns.disabled": True,
    "media.navigator.permission.disabled": True,  # the microphone is allowed without a question
    # With its usual buffer, Firefox on a busy machine loses samples before any page gets them.
    "media.cubeb_latency_mtg_frames": 9600,
}
DEVICES = [  # what is played in the room reaches the microphone
    "module-null-sink sink_name=loudspeaker norewinds=1 rate=48000",
    "module-null-sink sink_name=room norewinds=1 rate=48000 channels=1",
    "module-remap-source master=room.monitor source_name=microphone",
]
ENTER, SHIFT, CONTROL = "\ue006", "\ue008", "\ue009"  # WebDriver's codes


class User:
    def __init__(self, browser):
        self.browser = browser

    def js(self, expression):
        prelude = "const $ = selector => document.querySelector(selector);"
        return self.browser.execute_script(f"{prelude} return {expression}", sandbox=None)

    def until(self, condition):
        wait(lambda: self.js(f"Boolean({condition})"))

    def sees(self, selector, words):
        self.until(f"$({selector!r})?.textContent.includes({words!r})")

    def run(self, folder, code):
        code = f"import os, numpy as np, ttskit as tk\nos.chdir({str(folder)!r})\n{code}"
        self.js(f"{NOTEBOOK}.content.widgets[0].model.sharedModel.setSource({json.dumps(code)})")
        self.js("window.jupyterapp.commands.execute('notebook:run-all-cells')")

    def press(self, keys, holding=None):
        keyboard = self.browser.actions.sequence("key", "keyboard")
        if holding:
            keyboard.key_down(holding)
        keyboard.send_keys(keys).perform()
        self.browser.actions.release()

    def drag(self, selector, *spots):
        """Draw through places given as shares of a part's width and height. One is a click."""
        self.js(f"$({selector!r}).scrollIntoView({{block: 'nearest'}})")
        box = self.js(f"$({selector!r}).getBoundingClientRect().toJSON()")
        first, *others = (
            (round(box["x"] + x * box["width"]), round(box["y"] + y * box["height"]))
            for x, y in spots
        )
        mouse = self.browser.actions.sequence("pointer", "mouse", {"pointerType": "mouse"})
        mouse.pointer_move(*first).pointer_down()
        for spot in others:
            mouse.pointer_move(*spot)
        mouse.pointer_up().perform()


@pytest.fixture(scope="module")
def sound():
    # Not pytest's folder, whose path may be too long for a socket.
    with tempfile.TemporaryDirectory() as home, pytest.MonkeyPatch.context() as patch:
        for name in "PULSE_RUNTIME_PATH", "PULSE_STATE_PATH":
            patch.setenv(name, home)
        patch.setenv("PULSE_COOKIE", f"{home}/cookie")
        patch.setenv("PULSE_SERVER", f"unix:{home}/socket")
        door = f"socket={home}/socket auth-cookie={home}/cookie"
        modules = [*DEVICES, f"module-native-protocol-unix {door}"]
        options = ["-n", "--exit-idle-time=-1", "--realtime=no", "--high-priority=no"]
        server = subprocess.Popen(["pulseaudio", *options, *(f"--load={m}" for m in modules)])
        try:
            wait(lambda: os.path.exists(f"{home}/socket"))
            subprocess.run(["pactl", "set-default-sink", "loudspeaker"], check=True)
            subprocess.run(["pactl", "set-default-source", "microphone"], check=True)
            yield
        finally:
            server.terminate()
            server.wait(PATIENCE)


@pytest.fixture(scope="module")
def user(sound, tmp_path_factory):
    marionette = pytest.importorskip("marionette_driver.marionette")
    folder = tmp_path_factory.mktemp("firefox")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with serve_lab(folder) as address, pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOZ_DISABLE_NONLOCAL_CONNECTIONS", "1")
        places = {"workspace": str(folder), "gecko_log": str(folder)}
        browser = marionette.Marionette(
            port=port, app="fxdesktop", bin=FIREFOX, headless=True, prefs=PREFERENCES, **places
        )
        try:
            browser.start_session()
            browser.timeout.script = PATIENCE
            browser.set_window_rect(width=1366, height=1000)
            browser.navigate(address)
            user = User(browser)
            user.until(READY)
            yield user
        finally:
            browser.cleanup()


def test_takes_are_recorded_by_keyboard_with_a_redo_and_a_clipped_one(user, tmp_path):
    waves, texts = make_waves(), TEXTS[:4]

    def say(wave, status, key=" "):
        soundfile.write(tmp_path / "said.wav", np.pad(wave, RATE // 3), RATE, "PCM_16")
        user.press(key)
        user.sees("[data-part=status]", "Speak now")
        subprocess.run(["paplay", "--device=room", tmp_path / "said.wav"], check=True)
        # The booth's clock counts samples, so a second on it outlasts the buffers in between.
        clock = "parseFloat($('[data-part=clock]').textContent)"
        user.until(f"{clock} > {user.js(clock) + 1}")
        user.press(" ")
        user.sees("[data-part=status]", status)

    user.run(tmp_path, f"tk.record({texts!r}, 'takes', 'ann')")
    user.sees("[data-part=status]", "Press Space")
    user.drag("[data-part=sentence]", (0.5, 0.5))
    say(waves[20], "Saved sentence 1.")
    user.press("p")
    user.until("$('.tk-booth audio').ended")
    say(waves[0], "Saved sentence 1.", "r")
    say((20 * waves[1]).clip(-1, 1), "Saved with a warning")
    user.sees("[data-part=problem]", "Clipping")
    say(waves[1], "Saved sentence 2.")
    say(waves[2], "Saved sentence 3.")
    say(waves[3], "All are recorded")

    corpus = tk.read_corpus(tmp_path / "takes")
    assert list(corpus["text"]) == texts and not any(corpus["warnings"])
    errors = [compare(corpus.load_audio(row, RATE)[0], waves[row]) for row in range(len(texts))]
    print("The largest errors of level and of spectrum:", np.max(errors, axis=0))
    assert np.max(errors) < 0.01


def test_clips_are_reviewed_by_keyboard_and_lasso(user, corpus, tmp_path):
    def saves(decisions):
        wait(lambda: tk.Review(tmp_path / "review.json").decisions, decisions)
        user.until("$('.tk-explorer').ariaBusy === 'false'")

    def plays(id, seconds):
        user.sees(".tk-heading b", id)
        audio = "$('.tk-explorer audio')"
        user.until(f"Math.abs({audio}.duration - {seconds}) < 0.002 && {audio}.currentTime > 0")

    user.run(tmp_path, f"tk.explore({many(2002)}.with_columns(seconds=[1.0, 2.0] * 1001))")
    user.sees(".tk-heading", "seconds 1.00")
    user.drag(".tk-heading", (0.9, 0.5))
    user.press(" ")
    plays("0", 1)
    user.press("k")
    plays("1", 2)
    user.press("xxue")
    user.press("a", holding=CONTROL)
    user.press(f"Six ducks' / a fox.{ENTER}")  # ' and / would open Firefox's own search
    plays("2", 1)
    user.press("ss")
    user.press("D", holding=SHIFT)
    plays("2", 0.89)
    expected = {
        "0": {"verdict": "keep"},
        "1": {"verdict": "reject"},
        "2": {"text": "Six ducks' / a fox.", "start": 0.1, "end": 0.99},
    }
    saves(expected)
    user.drag(".tk-stage", (0.1, 0.5), (0.3, 0.5), (0.5, 0.5))
    expected["2"]["start"] = pytest.approx(0.5, abs=0.005)
    saves(expected)

    user.press("m")  # the map of so many clips opens on their lengths, the long ones to the right
    user.sees(".tk-map [role=status]", "Draw a loop")
    user.drag(".tk-plot", (0.8, 0.02), (0.99, 0.02), (0.99, 0.98), (0.8, 0.98))
    user.sees(".tk-map [role=status]", "1,001 selected")
    user.drag("[aria-label='Reject these']", (0.5, 0.5))
    saves(expected | {str(i): {"verdict": "reject"} for i in range(1, 2002, 2)})
    user.press("u")
    saves(expected)
    assert user.js("document.querySelectorAll('.jp-CodeCell').length") == 1  # X did not cut it
