"""The booth in real JupyterLab, in a Chromium whose microphone plays a file.

Chromium reads that file from its start each time the microphone is turned on.
"""

import re

import numpy as np
import pytest
import soundfile

import ttskit as tk
from tests.display import test_browser
from tests.display.conftest import HOSTILE, tone
from tests.display.test_browser import NOTEBOOK, READY, expect, open_lab
from ttskit.audio import resample

pytestmark = test_browser.pytestmark
RATE = 44_100
TEXTS = [HOSTILE, "هل ذهبت إلى المدرسة (هذا الصباح)؟", *(f"Sentence {n}." for n in range(2, 20))]
# Keeps what the browser really gave, or fails as it does with the error named in `refusal`.
SPY = """() => {
    const devices = navigator.mediaDevices, ask = devices.getUserMedia.bind(devices);
    devices.getUserMedia = async (wishes) => {
        if (window.refusal) throw new DOMException("", window.refusal);
        const stream = await ask(wishes);
        window.track = stream.getTracks()[0];
        return stream;
    };
}"""


class Reader:
    """Someone at the booth, who has only a keyboard."""

    def __init__(self, lab):
        self.lab, self.page, self.root = lab, lab.page, lab.output.locator(".tk-booth")

    def part(self, name):
        return self.root.locator(f"[data-part={name}]")

    def enter(self, folder):
        self.lab.run(f"import ttskit as tk\ntk.record({TEXTS!r}, {str(folder)!r}, 'ann')")
        self.page.evaluate("window.done")
        expect(self.part("status")).to_contain_text("Press Space")
        self.root.focus()

    def say(self, wave, key="Space", lead=1):
        """Record a wave, after the click of the key and `lead` seconds for the page to listen."""
        click = np.random.default_rng(0).normal(0, 0.1, RATE // 20)
        sound = np.concatenate([click, np.zeros(round(lead * RATE)), wave, np.zeros(RATE // 3)])
        soundfile.write(self.lab.notebook.with_name("microphone.wav"), sound, RATE, "PCM_16")
        if self.root.locator("[aria-pressed=true]").count():
            self.lab.press("m")
        self.lab.press(key)
        waiting = "([clock, seconds]) => parseFloat(clock.textContent) >= seconds"
        clock = self.part("clock").element_handle()
        self.page.wait_for_function(waiting, arg=[clock, len(sound) / RATE], polling=50)
        self.lab.press("Space")

    def sees(self, number, status):
        expect(self.part("status")).to_contain_text(status)
        assert self.part("sentence").inner_text() == TEXTS[number]


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    folder = tmp_path_factory.mktemp("booth")
    microphone = [
        "--use-fake-ui-for-media-stream",
        "--use-fake-device-for-media-stream",
        f"--use-file-for-fake-audio-capture={folder / 'microphone.wav'}%noloop",
    ]
    with open_lab(folder, *microphone) as lab:
        yield Reader(lab)


def make_waves():
    """The demo's shortest clips, with a little hiss so that they do not seem upsampled."""
    demo, rng = tk.demo_corpus(), np.random.default_rng(0)
    demo = demo[demo["speaker"] == "ljspeech"]
    waves = [demo.load_audio(int(row), RATE)[0] for row in np.argsort(demo["seconds"])[:22]]
    return [0.03 * wave / wave.std() + rng.normal(0, 8e-4, len(wave)) for wave in waves]


@pytest.fixture(scope="module")
def waves():
    return make_waves()


def compare(take, source):
    """Return how far a take's level and spectrum are from a source's, as shares of the latter."""
    spectra = [abs(np.fft.rfft(wave, 4 * RATE))[: 4 * 11_000] ** 2 for wave in (take, source)]
    ours, theirs = (np.sqrt(power.reshape(-1, 40).sum(axis=1)) for power in spectra)  # by 10 Hz
    size = np.linalg.norm(theirs)
    return abs(np.linalg.norm(ours) / size - 1), np.linalg.norm(ours - theirs) / size


def test_a_refused_missing_or_unplugged_microphone_is_explained(reader, tmp_path):
    reader.enter(tmp_path)
    reader.page.evaluate(SPY)
    for error, words in ("NotAllowedError", "was refused"), ("NotFoundError", "No microphone"):
        reader.page.evaluate("name => { window.refusal = name }", error)
        reader.lab.press("Space")
        expect(reader.root.get_by_role("alert")).to_contain_text(words)
    reader.page.evaluate("window.refusal = null")
    reader.say(np.zeros(RATE // 10))
    reader.sees(0, "Not saved")
    expect(reader.root.get_by_role("alert")).to_contain_text("muted")
    reader.lab.press("m")
    assert reader.page.evaluate("track.readyState") == "ended"

    soundfile.write(reader.lab.notebook.with_name("microphone.wav"), tone(90) / 5, 22_050)
    # An input method or a Russian layout sends another key from the place of M.
    reader.root.dispatch_event("keydown", {"key": "Process", "code": "KeyM"})
    reader.sees(0, "The microphone is on")
    meter = reader.part("meter").element_handle()
    reader.page.wait_for_function("meter => Math.abs(meter.value + 20) < 0.5", arg=meter)
    settings = reader.page.evaluate("track.getSettings()")
    processing = "autoGainControl", "noiseSuppression", "echoCancellation"
    assert [settings[name] for name in processing] == [False] * 3
    reader.lab.press("Space")
    reader.sees(0, "Speak now")
    reader.page.evaluate("track.dispatchEvent(new Event('ended'))")
    expect(reader.root.get_by_role("alert")).to_contain_text("disconnected")
    assert reader.page.evaluate("track.readyState") == "ended"
    assert not list(tmp_path.rglob("*.wav"))


def test_twenty_sentences_by_keyboard_with_a_redo_a_reload_and_a_restart(reader, waves, tmp_path):
    lab, page, alert = reader.lab, reader.page, reader.root.get_by_role("alert")

    def read(*numbers):
        for number in numbers:
            reader.say(waves[number])
            reader.sees(number + 1, f"Saved sentence {number + 1}.")

    reader.enter(tmp_path)
    reader.say(waves[20])
    reader.sees(1, "Saved sentence 1.")
    assert reader.part("sentence").evaluate("p => getComputedStyle(p).direction") == "rtl"
    lab.press("p")
    expect(reader.part("audio")).to_have_js_property("ended", True)
    reader.say(waves[0], "r")  # a redo
    reader.sees(1, "Saved sentence 1.")

    reader.say((20 * waves[1]).clip(-1, 1))
    reader.sees(1, "Saved with a warning")
    expect(alert).to_contain_text(re.compile("Clipping.*louder"))
    read(1, 2)
    reader.say(waves[21])
    reader.sees(4, "Saved")
    read(4)
    lab.press("ArrowLeft", "ArrowLeft")  # a step back
    reader.say(waves[3])
    reader.sees(5, "Saved sentence 4.")
    lab.press("ArrowRight")  # number 5 is skipped until the end
    read(6, 7, 8)

    page.evaluate(f"{NOTEBOOK}.context.save()")
    page.reload()
    page.wait_for_function(READY)
    reader.enter(tmp_path)
    read(9, 10, 11, 12)

    page.evaluate(f"{NOTEBOOK}.sessionContext.restartKernel()")
    reader.root.focus()
    reader.say(waves[20])  # in the old booth, which no kernel answers
    expect(alert).to_contain_text("run this cell again")
    reader.sees(13, "Not saved")
    reader.enter(tmp_path)
    read(*range(13, 19))
    reader.say(waves[19])
    reader.sees(5, "Saved sentence 20.")
    reader.say(waves[5])
    reader.sees(5, "All are recorded")

    corpus = tk.read_corpus(tmp_path)
    assert sorted(corpus["text"]) == sorted(TEXTS) and not any(corpus["warnings"])
    errors = [
        compare(resample(*corpus.load_audio(row), RATE), waves[TEXTS.index(text)])
        for row, text in enumerate(corpus["text"])
    ]
    print("The largest errors of level and of spectrum:", np.max(errors, axis=0))
    assert np.max(errors) < 0.01
    assert page.locator(".jp-CodeCell").count() == 1 and page.evaluate("window.hacked") is None


@pytest.fixture
def other_browser(reader):
    """Hide Chromium's own capture from one test. The others need it to get exact samples."""
    own = reader.page.evaluate_handle("() => MediaStreamTrackProcessor")
    reader.page.evaluate("window.MediaStreamTrackProcessor = undefined")
    yield
    own.evaluate("own => { window.MediaStreamTrackProcessor = own }")


def test_other_browsers_record_through_web_audio(reader, other_browser, waves, tmp_path):
    reader.enter(tmp_path)
    reader.say(waves[0], lead=1.5)  # the file plays while Web Audio starts
    expect(reader.part("status")).to_contain_text("Saved")
    level, spectrum = compare(tk.read_corpus(tmp_path).load_audio(0, RATE)[0], waves[0])
    print("Its errors of level and of spectrum:", level, spectrum)
    assert level < 0.1  # a busy machine makes Web Audio drop blocks, which blurs the spectrum
