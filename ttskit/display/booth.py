"""The recording booth. The browser (booth.js) captures a take, and `Takes` checks and saves it."""

import os
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets
import numpy as np
import traitlets
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from ttskit.corpus import Corpus
from ttskit.display.outputs import Still, png
from ttskit.errors import DataError
from ttskit.files import UTF8, StrPath, local_path, read_text
from ttskit.quality.takes import Takes, name_take
from ttskit.segmenting.markup import join_lines
from ttskit.text.languages import parse_language


def record(
    sentences: StrPath | Iterable[str],
    folder: StrPath,
    speaker: str | None = None,
    language: str | None = None,
) -> "Booth":
    """Record sentences with the browser's microphone, one at a time, and check each take.

    `sentences` is a list, or a UTF-8 file with one on each line. Takes go into `folder` at once,
    and a later call carries on from them. The result's `corpus()` returns them.

    >>> len(record(["Please shut the gate."], "takes", language="en").corpus())
    0
    """
    if isinstance(sentences, str | os.PathLike):
        sentences = read_text(local_path(sentences), encoding=UTF8).split("\n")
    lines = (unicodedata.normalize("NFC", join_lines(each)) for each in sentences)
    if not (texts := list(dict.fromkeys(filter(None, lines)))):
        raise DataError("There is no sentence to record. tk.choose_sentences picks some.")
    return Booth(texts, Takes(folder, speaker, language))


class _Front(anywidget.AnyWidget):
    _esm = "".join(read_text(Path(__file__).with_name(name)) for name in ("keys.js", "booth.js"))
    _css = read_text(Path(__file__).with_name("booth.css"))
    sentences = traitlets.List[str]().tag(sync=True)
    language = traitlets.Unicode().tag(sync=True)
    takes = traitlets.List[str | None]().tag(
        sync=True
    )  # each one's warnings; None if it is missing
    start = traitlets.Int().tag(sync=True)  # the sentence of the newest take, or -1


class Booth(Still):
    """What `record` returns. `widget` fits into other layouts."""

    def __init__(self, sentences: list[str], takes: Takes) -> None:
        self.sentences, self._takes = sentences, takes
        language = parse_language(takes.labels["language"]).code
        self._front = _Front(sentences=sentences, language=language)
        self._front.on_msg(lambda _, request, buffers: self._answer(request, buffers))
        self._refresh()
        figure = Figure(figsize=(9, 0.6))
        left = self._front.takes.count(None)
        title = f"Recording booth: {left:,} of {len(sentences):,} sentences to go"
        figure.text(0.5, 0.5, title, ha="center", va="center")
        super().__init__(ipywidgets.VBox([self._front]), ipywidgets.Image(value=png(figure)))

    def corpus(self) -> Corpus:
        """Return the folder's takes. Its column `warnings` is "" for those with no fault."""
        return self._takes.corpus()

    def add(self, number: int, wave: ArrayLike, sample_rate: int) -> list[str]:
        """Save mono samples `(S,)` as the take of `sentences[number]`, and return its warnings."""
        wave = np.asarray(wave)
        if wave.ndim != 1 or wave.dtype.kind != "f" or not np.isfinite(wave).all():
            raise ValueError(f"A take is finite floats (S,); this is {wave.dtype} {wave.shape}.")
        notes = self._takes.save(self.sentences[number], wave, sample_rate)
        self._refresh()
        return notes

    def _refresh(self) -> None:
        saved, numbers = (
            self._takes.saved(),
            {name_take(s): n for n, s in enumerate(self.sentences)},
        )
        self._front.takes = [
            saved[id].get("warnings", "") if id in saved else None for id in numbers
        ]
        self._front.start = next((numbers[id] for id in reversed(saved) if id in numbers), -1)

    def _answer(self, request: dict[str, Any], buffers: list[bytes]) -> None:
        """Save or send a take, and reply even after an error, which Jupyter would hide."""
        reply, number, sounds = dict(request), request["number"], []
        try:
            if buffers:
                self.add(number, np.frombuffer(buffers[0], "<f4").copy(), request["rate"])
                reply["takes"] = self._front.takes
            else:
                id = name_take(self.sentences[number])
                sounds = [(self._takes.folder / "wavs" / f"{id}.wav").read_bytes()]
        except (Exception, KeyboardInterrupt) as error:
            reply["problem"] = str(error) if isinstance(error, DataError | OSError) else repr(error)
        self._front.send(reply, sounds)

    def __repr__(self) -> str:
        return "<interactive recording booth: run this cell to use it>"
