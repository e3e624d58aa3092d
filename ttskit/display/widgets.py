"""The explorer: find a clip, hear it, see it and decide on it.

The browser (explorer.js) chooses the clip on show and never waits for the kernel to do so. Each of
its requests names the clip that it means, so a late one cannot land on another.
"""

import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets
import numpy as np
import traitlets

from ttskit.corpus import Corpus
from ttskit.display import clips
from ttskit.display.catalogue import Catalogue, Query, offending_line
from ttskit.display.outputs import Still, png
from ttskit.errors import DataError
from ttskit.files import StrPath, read_text
from ttskit.quality.following import Decision, Follower, Outcome
from ttskit.quality.report import Report
from ttskit.quality.review import Review, amend, apply_outcome, follow, tally

_HERE = Path(__file__).parent
_PAGE = 100  # entries in the list at once; the browser never gets more


def explore(data: Any, *, review: StrPath = "review.json") -> "Explorer":
    """Browse a corpus, a store or an audit's report, and keep, reject, correct or cut its clips.

    Decisions go to the file `review` at once, and the result's `reviewed()` applies them.

    >>> from ttskit import demo_corpus
    >>> explorer = explore(demo_corpus()[:3])
    >>> explorer.review.reject(demo_corpus()[0]["id"])
    >>> len(explorer.reviewed())
    2
    """
    return Explorer(data, Review(review))


class _Front(anywidget.AnyWidget):
    _esm = read_text(_HERE / "timeline.js") + read_text(_HERE / "explorer.js")
    _css = read_text(_HERE / "explorer.css")
    menus = traitlets.Dict().tag(sync=True)


class Explorer(Still):
    """What `explore` returns. `review` holds the decisions; `widget` fits into other layouts."""

    def __init__(self, data: Any, review: Review) -> None:
        self.review, self._data, self._catalogue = review, data, Catalogue(data)
        self._follower = Follower(self._catalogue.corpus)
        if isinstance(data, Report):  # its hashes are cached, and tell which clips are repeated
            self._follower.identify()
        self._outcome = follow(review, self._follower)
        # By view, since one explorer may be shown twice. A list stays as it is until the next
        # query, so that a clip does not vanish from "undecided" under the reviewer's hands.
        self._lists: dict[str, tuple[Query, np.ndarray]] = {}
        self._undo: dict[str, dict[int, tuple[Decision, Decision]]] = defaultdict(dict)
        self._front = _Front(menus=self._catalogue.menus(self._outcome))
        self._front.on_msg(lambda _, request, buffers: self._answer(request))
        super().__init__(ipywidgets.VBox([self._front]), ipywidgets.Image(value=self._draw()))

    def reviewed(self) -> Corpus:
        """Return the corpus with the decisions applied, as `Review.apply` does."""
        saved = self.review.path.exists()
        return self.review.apply(self._data) if saved else apply_outcome(Outcome(), self._data)

    def _answer(self, request: dict[str, Any]) -> None:
        """Reply to every request, with its error if need be, which Jupyter would hide."""
        reply, buffers = {"view": request["view"], "number": request["number"]}, None
        try:
            if "listen" in request:
                reply["media"], buffers = clips.to_message(self._load(request["listen"]))
            else:
                self._act(request)
        except (Exception, KeyboardInterrupt) as error:
            reply["problem"] = str(error) if isinstance(error, DataError | OSError) else repr(error)
        if "listen" not in request:
            reply |= self._page(request)
        self._front.send(reply, buffers)

    def _act(self, request: dict[str, Any]) -> None:
        view, undo = request["view"], self._undo[request["view"]]
        self._outcome = follow(self.review, self._follower)  # others may write there too
        if "query" in request:
            query = Query(**request["query"])
            keys = self._catalogue.find(
                query,
                self._outcome,
                lambda progress: self._front.send({"view": view, "progress": progress}),
            )
            self._lists[view] = query, keys
        elif "key" in request:
            id = self._catalogue.ids[request["key"]]
            now = self._outcome.decisions.get(id, {})
            if "undo" in request:
                done, change = undo.pop(request["undo"], ({}, {}))
                if any(now.get(part) != value for part, value in done.items()):
                    raise DataError("Something else has changed this decision since.")
            else:
                change = request["change"]
                undo[request["number"]] = change, {part: now.get(part) for part in change}
            amend(self.review, self._follower.subject(id), change)
            self._outcome = follow(self.review, self._follower)

    def _page(self, request: dict[str, Any]) -> dict[str, Any]:
        query, keys = self._lists.get(request["view"], (Query(), np.arange(0)))
        first = max(min(request["around"] - _PAGE // 2, len(keys) - _PAGE), 0)
        describe, outcome = self._catalogue.describe, self._outcome
        decided = np.array([request["key"]] if "key" in request else [], int)
        return {
            "first": first,
            "count": len(keys),
            "entries": describe(keys[first : first + _PAGE], query.sort, outcome),
            "decided": describe(decided, "", outcome),  # it may have left the page
            "tally": f"{self.review.path.name}: {tally(outcome.decisions)}",
        }

    def _load(self, key: int) -> clips.View:
        corpus, recipe = self._catalogue.corpus, getattr(self._data, "recipe", None)
        if key < len(corpus):
            item = corpus[key] | ({} if recipe is None else self._data[key])
            return clips.load(item, recipe or {}, self._outcome.decisions.get(item["id"], {}))
        stray = self._catalogue.strays[key - len(corpus)]
        if stray.start is None:
            return clips.View(line=offending_line(stray))
        return clips.load({"audio": stray.file, "start": stray.start, "end": stray.end}, {}, {})

    def _draw(self) -> bytes:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # the live explorer has the browser's fonts
            figure = clips.to_figure(self._load(0)) if len(self._catalogue.ids) else None
            return png(figure) if figure else b""

    def __repr__(self) -> str:
        count = len(self._catalogue.ids)
        return f"<interactive explorer of {count:,} clips: run this cell to use it>"
