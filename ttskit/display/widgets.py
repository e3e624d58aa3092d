"""The explorer: find a clip, hear it, see it and decide on it.

The browser (explorer.js) chooses the clip on show and never waits for the kernel to do so. Each of
its requests names the clip that it means, so a late one cannot land on another.
"""

import re
import warnings
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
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
from ttskit.parallel import bar_file
from ttskit.quality.following import Decision, Outcome
from ttskit.quality.review import Review, Session, apply_outcome, find_obstacle, tally
from ttskit.summaries import counted

_HERE = Path(__file__).parent
_PAGE = 100  # entries in the list at once; the browser never gets more


def explore(data: Any, *, review: StrPath = "review.json") -> "Explorer":
    """Browse a corpus, a store or an audit's report, and keep, reject, correct or cut its clips.

    Its map shows the clips by voice or by two measures, to decide on many at once.
    Decisions go to the file `review` at once, and the result's `reviewed()` applies them.

    >>> from ttskit import demo_corpus
    >>> explorer = explore(demo_corpus()[:3])
    >>> explorer.review.reject(demo_corpus()[0]["id"])
    >>> len(explorer.reviewed())
    2
    """
    return Explorer(data, Review(review))


class _Front(anywidget.AnyWidget):
    _esm = "".join(read_text(_HERE / f"{n}.js") for n in ("keys", "timeline", "map", "explorer"))
    _css = read_text(_HERE / "explorer.css")
    menus = traitlets.Dict().tag(sync=True)


class Explorer(Still):
    """What `explore` returns. `review` holds the decisions; `widget` fits into other layouts."""

    def __init__(self, data: Any, review: Review) -> None:
        self.review, self._data, self._catalogue = review, data, Catalogue(data)
        self._session = Session(review, data)
        # By view, since one explorer may be shown twice. A list stays as it is until the next
        # query, so that a clip does not vanish from "undecided" under the reviewer's hands.
        self._lists: dict[str, tuple[Query, np.ndarray]] = {}
        # By view and request: the change, and what it replaced for each id.
        self._undo: dict[tuple[str, int], tuple[Decision, dict[str, Decision]]] = {}
        self._front = _Front(menus=self._catalogue.menus(self._session.outcome))
        self._front.on_msg(lambda _, request, buffers: self._answer(request))
        super().__init__(ipywidgets.VBox([self._front]), ipywidgets.Image(value=self._draw()))

    def reviewed(self) -> Corpus:
        """Return the corpus with the decisions applied, as `Review.apply` does."""
        saved = self.review.path.exists()
        return self.review.apply(self._data) if saved else apply_outcome(Outcome(), self._data)

    def _answer(self, request: dict[str, Any]) -> None:
        """Reply to every request, with its error if need be, which Jupyter would hide."""
        reply, buffers = {"view": request["view"], "number": request["number"]}, None

        def tell(bar: str) -> None:
            if words := re.sub(r"\|.*\|", ",", bar).strip():
                self._front.send({"view": request["view"], "progress": words})

        before = bar_file.set(SimpleNamespace(write=tell, flush=lambda: None))
        try:
            if "listen" in request:
                reply["media"], buffers = self._listen(request["listen"])
            elif "map" in request:
                reply["legend"], buffers = self._map(request["view"], **request["map"])
            else:
                self._act(request)
        except (Exception, KeyboardInterrupt) as error:
            reply["problem"] = str(error) if isinstance(error, DataError | OSError) else repr(error)
        bar_file.reset(before)
        if "listen" not in request and "map" not in request:
            reply |= self._page(request)
        self._front.send(reply, buffers)

    def _act(self, request: dict[str, Any]) -> None:
        self._session.refresh()  # others may write there too
        if "query" in request:
            query = Query(**request["query"])
            self._lists[request["view"]] = query, self._catalogue.find(query, self._session.outcome)
        elif "undo" in request:
            self._take_back(*self._undo.pop((request["view"], request["undo"]), ({}, {})))
        elif "change" in request:
            self._decide(request)

    def _decide(self, request: dict[str, Any]) -> None:
        """Make a change to one clip or to many. Those that cannot be kept are left as they are."""
        change, before, refused = request["change"], {}, []
        for id in self._catalogue.ids[request.get("keys") or [request["key"]]]:
            now = self._session.outcome.decisions.get(id, {})
            findings = (
                self._catalogue.findings.get(id, ()) if change.get("verdict") == "keep" else ()
            )
            if obstacle := find_obstacle(findings, now):
                refused.append(obstacle)
            else:
                before[id] = {part: now.get(part) for part in change}
        self._save(dict.fromkeys(before, change))
        if before:
            self._undo[request["view"], request["number"]] = change, before
        if refused:
            first, others = refused[0], counted(len(refused) - 1, "more clip")
            which = f"{first.id!r} and {others}" if len(refused) > 1 else repr(first.id)
            raise DataError(f"{which} cannot be kept: {first.kind}. {first.message}")

    def _take_back(self, change: Decision, before: dict[str, Decision]) -> None:
        decisions = self._session.outcome.decisions
        untouched = {
            id: back
            for id, back in before.items()
            if all(decisions.get(id, {}).get(part) == value for part, value in change.items())
        }
        self._save(untouched)
        if changed := len(before) - len(untouched):
            raise DataError(f"Something else has since changed {counted(changed, 'decision')}.")

    def _save(self, changes: dict[str, Decision]) -> None:
        if changes:
            self._session.amend(changes)
        if any("speaker" in change for change in changes.values()):
            self._front.menus = self._catalogue.menus(self._session.outcome)

    def _map(self, view: str, colour: str, axes: list[str] | None = None) -> tuple[list, list]:
        """Return the list's legend, then its colours and, if `axes` is given, keys and points."""
        keys, outcome = self._lists[view][1], self._session.outcome
        rows = keys[keys < len(self._catalogue.ids)]
        legend, groups = self._catalogue.colour(rows, colour, outcome)
        arrays = [groups]
        if axes is not None:
            arrays += [
                rows.astype("<i4"),
                self._catalogue.locate(rows, axes, outcome).astype("<f4"),
            ]
        return legend, [array.tobytes() for array in arrays]

    def _page(self, request: dict[str, Any]) -> dict[str, Any]:
        query, keys = self._lists.get(request["view"], (Query(), np.arange(0)))
        first = max(min(request["around"] - _PAGE // 2, len(keys) - _PAGE), 0)
        describe, outcome = self._catalogue.describe, self._session.outcome
        decided = [request[name] for name in ("key", "shown") if name in request]
        return {
            "first": first,
            "count": len(keys),
            "entries": describe(keys[first : first + _PAGE], query.sort, outcome),
            "decided": describe(np.array(decided, int), "", outcome),  # they may be off the page
            "undoable": (request["view"], request["number"]) in self._undo,
            "tally": f"{tally(outcome.decisions)} in {self.review.path.name}",
        }

    def _listen(self, key: int) -> tuple[dict[str, Any], list[bytes]]:
        media, buffers = clips.to_message(self._load(key))
        if key < len(self._catalogue.ids):
            media["neighbours"] = self._catalogue.neighbours(
                key, media["wave"], self._session.outcome
            )
        return media, buffers

    def _load(self, key: int) -> clips.View:
        corpus, recipe = self._catalogue.corpus, getattr(self._data, "recipe", None)
        if key < len(corpus):
            item = corpus[key] | ({} if recipe is None else self._data[key])
            return clips.load(
                item, recipe or {}, self._session.outcome.decisions.get(item["id"], {})
            )
        stray = self._catalogue.strays[key - len(corpus)]
        if stray.start is None:
            view = clips.load(stray.row, {}, {}) if stray.row else clips.View()
            return replace(view, line=offending_line(stray))
        return clips.load({"audio": stray.file, "start": stray.start, "end": stray.end}, {}, {})

    def _draw(self) -> bytes:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # the live explorer has the browser's fonts
            figure = clips.to_figure(self._load(0)) if len(self._catalogue.ids) else None
            return png(figure) if figure else b""

    def __repr__(self) -> str:
        count = len(self._catalogue.ids)
        return f"<interactive explorer of {count:,} clips: run this cell to use it>"
