"""The explorer: find a clip, hear it, see it and decide on it."""

import contextlib
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import ipywidgets as w
import numpy as np
import pyarrow.compute as pc
from matplotlib.figure import Figure

from ttskit.corpus import Corpus
from ttskit.display import plots
from ttskit.display.outputs import Still, encode, png
from ttskit.errors import DataError
from ttskit.features.mel import log_mel
from ttskit.files import StrPath
from ttskit.quality.report import Finding, Report
from ttskit.quality.review import Review, apply_decisions, as_corpus, tally
from ttskit.summaries import literal

_PAGE = 100  # rows in the list at once; the browser never gets more
_MARKS = {"keep": "✓", "reject": "✗"}
_FILTERS: dict[str, Callable[[dict], bool]] = {
    "undecided": lambda decision: "verdict" not in decision,
    "kept": lambda decision: decision.get("verdict") == "keep",
    "rejected": lambda decision: decision.get("verdict") == "reject",
    "corrected": lambda decision: "text" in decision,
}
_ORDERS = ("corpus order", "shortest", "longest", "slowest speech", "fastest speech")


def explore(data: Any, *, review: StrPath = "review.json") -> "Explorer":
    """Browse a corpus, a store or an audit's report, and keep, reject or correct its clips.

    Decisions go to the file `review` at once, and the result's `reviewed()` applies them.

    >>> from ttskit import demo_corpus
    >>> explorer = explore(demo_corpus()[:3])
    >>> explorer.review.reject(demo_corpus()[0]["id"])
    >>> len(explorer.reviewed())
    2
    """
    return Explorer(data, Review(review))


class Explorer(Still):
    """What `explore` returns. `review` holds the decisions; `widget` fits into other layouts."""

    def __init__(self, data: Any, review: Review) -> None:
        self.review, self._data, self._corpus = review, data, as_corpus(data)
        self._ids, self._texts = self._corpus["id"], self._corpus["text"]
        self._findings: dict[str, list[Finding]] = defaultdict(list)
        for finding in data.findings if isinstance(data, Report) else ():
            self._findings[finding.id].append(finding)
        self._rows, self._at = np.arange(0), 0  # the rows that match, and the place among them
        super().__init__(self._build(), self._picture)
        self._query()

    def reviewed(self) -> Corpus:
        """Return the corpus with the decisions applied, as `Review.apply` does."""
        saved = self.review.path.exists()
        return self.review.apply(self._data) if saved else apply_decisions({}, self._data)

    def _build(self) -> w.VBox:
        def button(label: str, action: Callable[[], None], style: str = "") -> w.Button:
            made = w.Button(description=label, button_style=style, layout={"width": "auto"})
            made.on_click(lambda _: self._guarded(action))
            return made

        def menu(*options: Any) -> w.Dropdown:
            return w.Dropdown(options=options, layout={"width": "170px"})

        def row(*children: Any) -> w.HBox:
            return w.HBox(children, layout={"flex_flow": "row wrap", "align_items": "center"})

        kinds = sorted({f.kind for id in self._ids for f in self._findings.get(id, ())})
        self._search = w.Text(
            placeholder="Search ids and text, then Enter", continuous_update=False
        )
        self._filter = menu("all clips", *_FILTERS, *["with findings"] * bool(kinds), *kinds)
        self._speaker = menu("all speakers", *sorted(set(self._corpus["speaker"]) - {""}))
        self._order = menu(*_ORDERS)
        query = self._search, self._filter, self._speaker, self._order
        for control in query:
            control.observe(lambda _: self._guarded(self._query), "value")
        self._list = w.Select(rows=6, layout={"width": "auto"})
        self._list.observe(self._pick, "index")
        self._status, self._problem, self._heading = w.HTML(), w.HTML(), w.HTML()
        self._audio = w.Audio(format="wav", autoplay=False, loop=False)
        autoplay = w.Checkbox(description="autoplay", indent=False, layout={"width": "auto"})
        w.link((autoplay, "value"), (self._audio, "autoplay"))
        self._picture = w.Image()
        self._text = w.Textarea(rows=2, layout={"width": "auto"})
        pages = (
            button("Previous page", lambda: self._show((self._at // _PAGE - 1) * _PAGE)),
            button("Next page", lambda: self._show((self._at // _PAGE + 1) * _PAGE)),
        )
        actions = (
            button("Keep", lambda: self._decide(self.review.keep, 1), "success"),
            button("Reject", lambda: self._decide(self.review.reject, 1), "danger"),
            button("Save text", lambda: self._decide(lambda id: None, 0)),
            button("Undo", lambda: self._decide(self.review.forget, 0)),
        )
        # The buttons stand above all that varies in height, so they stay under the pointer.
        self._clip = w.VBox(
            [row(self._audio, autoplay, *actions), self._text, self._heading, self._picture]
        )
        parts = [row(*query), self._list, row(*pages, self._status), self._problem, self._clip]
        return w.VBox(parts, layout={"max_width": "920px"})

    def _guarded(self, action: Callable[[], None]) -> None:
        """Run a control's action and show its error, which Jupyter would hide."""
        self._problem.value = ""
        try:
            action()
        except (DataError, OSError) as error:
            self._problem.value = f"<b>Not done:</b> {literal(error)}"

    def _query(self) -> None:
        table, decisions, shown = self._corpus.to_arrow(), self.review.decisions, self._filter.value
        wanted = np.ones(len(table), bool)
        if words := self._search.value.strip():
            found = [pc.match_substring(table[c], words, ignore_case=True) for c in ("id", "text")]
            edits = [
                id for id, d in decisions.items() if words.lower() in d.get("text", "").lower()
            ]
            wanted = pc.or_(*found).to_numpy() | self._among(edits)
        if self._speaker.index:
            wanted &= pc.equal(table["speaker"], self._speaker.value).to_numpy()
        if shown in _FILTERS:
            wanted &= np.array([_FILTERS[shown](decisions.get(id, {})) for id in self._ids], bool)
        elif self._filter.index:
            kinds = {id: [f.kind for f in found] for id, found in self._findings.items()}
            wanted &= self._among([id for id in kinds if shown in ("with findings", *kinds[id])])
        rows, order = np.flatnonzero(wanted), self._order.value
        if self._order.index:
            key = getattr(self._data, "measures", self._corpus)["seconds"]
            if "speech" in order:  # seconds a character
                key = key / np.maximum(1, pc.utf8_length(table["text"]).to_numpy())
            sign = -1 if order in ("longest", "slowest speech") else 1
            rows = rows[np.argsort(sign * key[rows], kind="stable")]
        self._rows = rows
        self._show(0)

    def _among(self, ids: list[str]) -> np.ndarray:
        return np.fromiter(map(set(ids).__contains__, self._ids), bool, len(self._ids))

    def _pick(self, change: Any) -> None:
        self._guarded(lambda: self._show(self._at // _PAGE * _PAGE + change.new))

    def _decide(self, verdict: Callable[[str], None], step: int) -> None:
        """Save the text box if it was edited, then a verdict, and move `step` clips on."""
        row = self._rows[self._at]
        if verdict != self.review.forget and self._text.value != self._text_of(row):
            self.review.correct(self._ids[row], " ".join(self._text.value.split()))
        verdict(self._ids[row])
        self._show(self._at + step)

    def _text_of(self, row: int) -> str:
        return self.review.decisions.get(self._ids[row], {}).get("text", self._texts[row])

    def _label(self, row: int) -> str:
        decision = self.review.decisions.get(self._ids[row], {})
        marks = _MARKS.get(decision.get("verdict", ""), "") + "✎" * ("text" in decision)
        marks += "⚠" * (self._ids[row] in self._findings)
        return f"{marks} {self._ids[row]}: {self._text_of(row)[:160]}".strip()

    def _show(self, at: int) -> None:
        count = len(self._rows)
        self._at = max(0, min(at, count - 1))
        first = self._at // _PAGE * _PAGE
        self._list.unobserve(self._pick, "index")
        self._list.options = [self._label(row) for row in self._rows[first : first + _PAGE]]
        self._list.index = self._at - first if count else None
        self._list.observe(self._pick, "index")
        place = f"Clip {self._at + 1:,} of {count:,}" if count else "No clip matches"
        self._status.value = literal(
            f"{place} · {self.review.path.name}: {tally(self.review.decisions)}"
        )
        self._clip.layout.display = None if count else "none"
        if count:
            self._load(int(self._rows[self._at]))

    def _load(self, row: int) -> None:
        item = self._corpus[row] | (self._data[row] if hasattr(self._data, "recipe") else {})
        decision = self.review.decisions.get(item["id"], {})
        facts = [item["speaker"], *(name for name, test in _FILTERS.items() if test(decision))]
        notes = [f"{f.severity}, {f.kind}: {f.message}" for f in self._findings.get(item["id"], ())]
        notes += [f"Original text: {self._texts[row]}"] * ("text" in decision)
        self._text.value = self._text_of(row)
        wave, rate, audio = None, 0, b""
        try:
            wave, rate = self._corpus.load_audio(row)
            audio = encode(wave, rate, "WAV")
        except DataError as error:
            notes = notes or [str(error)]
        self._audio.value, self._picture.value = audio, self._draw(item, wave, rate)
        self._picture.layout.display = None if self._picture.value else "none"
        line = literal(" · ".join(filter(None, facts)))
        lines = "<br>".join([f"<b>{literal(item['id'])}</b> · {line}", *map(literal, notes)])
        self._heading.value = f'<div style="line-height:1.5">{lines}</div>'

    def _draw(self, item: dict[str, Any], wave: np.ndarray | None, rate: int) -> bytes:
        """Return the waveform, the mel and the alignment, as far as the clip has them."""
        recipe = getattr(self._data, "recipe", None) or {}
        config = recipe if recipe.get("mel") else "hifigan"
        mel, durations = item.get("mel"), item.get("durations", ())
        if wave is None and mel is None:
            return b""
        figure = Figure(figsize=(9, 3.9))
        edges = {"left": 0.075, "right": 0.885, "bottom": 0.12, "top": 0.98, "hspace": 0.32}
        above, below = figure.subplots(2, sharex=True, height_ratios=(1, 2), gridspec_kw=edges)
        if wave is not None:
            plots.waveform(wave, rate, ax=above).set_xlabel("")
            with contextlib.suppress(DataError):  # too short for one frame
                mel = log_mel(wave, rate, mel=config) if mel is None else mel
        if mel is not None:
            plots.mel(mel, mel=config, ax=below)
            symbols = str(item.get("phonemes", "")).split()
            if recipe.get("text") and "tokens" in item:
                symbols = [recipe["text"]["symbols"][token] for token in item["tokens"]]
            if np.shape(durations) == (len(symbols),) and np.sum(durations) == len(mel):
                plots.alignment(symbols, durations, mel=config, ax=below)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # the text box shows every script
            return png(figure)

    def __repr__(self) -> str:
        return f"<interactive explorer of {len(self._ids):,} clips: run this cell to use it>"
