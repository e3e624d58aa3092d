"""The listening test as a widget."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets
import traitlets
from matplotlib.figure import Figure

from ttskit.corpus import Corpus
from ttskit.display.outputs import still
from ttskit.files import StrPath, read_text
from ttskit.quality.listening import Listening, Trial
from ttskit.summaries import NO_MATH, encode, literal

_CHOICES = ("A is better", "No preference", "B is better")
_ROW = {"flex_flow": "row wrap", "align_items": "center", "grid_gap": "0.5em"}


def compare(voices: Mapping[str, Corpus], *, file: StrPath) -> "Comparison":
    """Start or resume a blind listening test between two corpora of the same sentences.

    The sentences come in random order. The two voices are equally loud and on random sides. Each
    answer is saved in `file` at once. The voices' names and the result show after the last answer.

    >>> from ttskit import demo_corpus, with_audio
    >>> clips = demo_corpus()[:3]
    >>> backwards = with_audio(clips, [clips.load_audio(i)[0][::-1] for i in range(3)], 22_050)
    >>> print(compare({"forwards": clips, "backwards": backwards}, file="answers.json"))
    Listening test: 0 of 3 sentences answered.
    """
    return Comparison(Listening(voices, file))


class _Players(anywidget.AnyWidget):
    """Two WAV files, which play one at a time. `heard` says that half of each has played."""

    _esm = read_text(Path(__file__).with_suffix(".js"))
    a = traitlets.Bytes().tag(sync=True)
    b = traitlets.Bytes().tag(sync=True)
    heard = traitlets.Bool().tag(sync=True)


class Comparison:
    """A listening test. End a cell with it, or put its `widget` in a layout of your own."""

    def __init__(self, test: Listening) -> None:
        self._test, self._total = test, len(test.answers) + len(test.waiting)
        self._trial: Trial | None = None
        self._problem = ipywidgets.HTML()
        self._players: _Players | None = None
        self.widget = ipywidgets.VBox(layout={"grid_gap": "0.5em"})
        self._show_next()

    @property
    def result(self) -> dict[str, Any] | None:
        """`wins` by name, `ties` and the sign test's `p`; None until the last answer."""
        return self._test.result()

    def _show_next(self) -> None:
        if self._players:
            self._players.close()  # or the page would keep every sentence's audio
        if not self._test.waiting:
            self._trial, self.widget.children = None, [_say(str(self))]
            return
        self._trial = trial = self._test.trial(self._test.waiting[-1])
        self._test.waiting.pop()
        # Each trial has its own buttons, so a click that comes late cannot land on the next one.
        # Going on is a second button, which starts disabled, so a double click answers once.
        buttons = [ipywidgets.Button(description=words, disabled=True) for words in _CHOICES]
        onward = ipywidgets.Button(description="Next", disabled=True)
        a, b = (encode(*sound, "WAV") for sound in trial.sounds)
        self._players = players = _Players(a=a, b=b)

        def choose(choice: str | None, chosen: ipywidgets.Button) -> None:
            self._test.answer(trial, choice)
            for button in buttons:
                button.button_style = "primary" if button is chosen else ""
                button.icon = "check" if button is chosen else ""
            onward.disabled = False

        for button, choice in zip(buttons, (trial.order[0], None, trial.order[1])):
            button.on_click(partial(self._act, trial, partial(choose, choice)))
            traitlets.dlink((players, "heard"), (button, "disabled"), lambda heard: not heard)
        onward.on_click(partial(self._act, trial, lambda _: self._show_next()))
        number, others = self._total - len(self._test.waiting), self._test.others
        heading = f"Sentence {number} of {self._total}. Listen to both, then choose the better."
        note = f" Earlier answers in the file, on other audio, do not count: {others}."
        self.widget.children = [
            _say(heading + note * bool(others)),
            _say(trial.text, "font-size:1.2em;font-weight:bold"),
            players,
            ipywidgets.HBox([*buttons, onward], layout=_ROW),
            self._problem,
        ]

    def _act(self, trial: Trial, action: Callable[..., None], button: ipywidgets.Button) -> None:
        if trial is self._trial and not button.disabled:
            try:
                action(button)
                self._problem.value = ""
            except (OSError, ValueError) as error:  # Jupyter hides a callback's exception
                self._problem.value = f'<b class="{NO_MATH}">That failed: {literal(error)}</b>'

    def __str__(self) -> str:
        if not (result := self.result):
            return f"Listening test: {len(self._test.answers)} of {self._total} sentences answered."
        counts = ", ".join(f"{name} {count}" for name, count in result["wins"].items())
        verdict = "which is unlikely to be" if result["p"] < 0.05 else "which could well be"
        return (
            f"Preferred: {counts}, neither {result['ties']}. "
            f"Sign test: p = {result['p']:.2g}, {verdict} chance."
        )

    def __repr__(self) -> str:
        return "<interactive: run this cell to use it>"

    def _ipython_display_(self) -> None:
        figure, box = Figure(figsize=(7, 1.1)), {"boxstyle": "round,pad=0.6", "fc": "0.93"}
        figure.text(0.02, 0.75, "When you run this cell, it plays each sentence in both voices.")
        for place, words in zip((0.14, 0.38, 0.62, 0.86), (*_CHOICES, "Next")):
            figure.text(place, 0.25, words, ha="center", bbox=box)
        still(self.widget, figure)._ipython_display_()


def _say(text: str, style: str = "") -> ipywidgets.HTML:
    words = f'<div class="{NO_MATH}" dir="auto" style="{style}">{literal(text)}</div>'
    return ipywidgets.HTML(words)
