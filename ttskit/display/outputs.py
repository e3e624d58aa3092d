"""Cell results beyond figures: sound, and widgets that leave a still picture. See `tk.plots`."""

import base64
import io
from collections.abc import Callable
from typing import Any, cast

import ipywidgets
import matplotlib.pyplot as plt
import numpy as np
from IPython.display import HTML, display
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from ttskit.display.lab import WIDGET_VIEW
from ttskit.summaries import NO_MATH, literal, player_html

# A saved notebook keeps no live widget. JupyterLab hides this line while there is one.
_RUN_ME = (
    "<style>.jp-OutputArea:has(.jp-OutputArea-output > .jupyter-widgets) .tk-run {display: none}"
    '</style><i class="tk-run">If no controls appear above, choose Run → Run All Cells to get '
    "them.</i>"
)


def play(wave: ArrayLike, sample_rate: int, *, label: str = "") -> HTML:
    """Return a player for samples `(S,)`, as MP3 where it can be, to keep the notebook small.

    The level is kept, so that loudness can be compared. A wave that would clip is turned down.

    >>> "<audio" in play(np.zeros(8000), 8000, label="silence").data
    True
    """
    wave = np.asarray(wave, dtype=np.float32)
    if wave.ndim != 1 or not wave.size or not np.isfinite(wave).all():
        raise ValueError(f"play needs finite mono samples of shape (S,); these are {wave.shape}.")
    return HTML(f'<div class="{NO_MATH}">{player_html(wave, sample_rate)}{literal(label)}</div>')


class Still:
    """A widget with a still picture, for viewers that run no widgets."""

    def __init__(self, widget: ipywidgets.Widget, image: ipywidgets.Image) -> None:
        self.widget, self._image = widget, image

    def __repr__(self) -> str:
        return "<interactive: run this cell to use it>"

    def _ipython_display_(self) -> None:
        display(self._repr_mimebundle_(), raw=True)
        display({"text/html": _RUN_ME}, raw=True)  # apart, since a viewer shows one form of each

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        # Written out here because ipywidgets 7 and 8 display themselves in different ways.
        view = {"model_id": self.widget.model_id, "version_major": 2, "version_minor": 0}
        bundle: dict[str, Any] = {WIDGET_VIEW: view, "text/plain": repr(self)}
        if self._image.value:
            bundle["image/png"] = base64.b64encode(self._image.value).decode()
        return bundle


def still(widget: ipywidgets.Widget, picture: Figure | Axes) -> Still:
    """Show any widget, with a figure or axes standing in for it on GitHub and before a run."""
    return Still(widget, ipywidgets.Image(value=png(picture)))


def interact(draw: Callable[..., Figure | Axes], **controls: ipywidgets.ValueWidget) -> Still:
    """Show the axes or figure that `draw(**values)` returns, and redraw when a control moves.

    >>> from ttskit.display import plots
    >>> interact(lambda n: plots.lengths(range(n)), n=ipywidgets.IntSlider(50, min=2))
    <interactive: run this cell to use it>
    """
    image, problem = ipywidgets.Image(layout={"max_width": "900px"}), ipywidgets.HTML()

    def redraw(change: Any = None) -> None:
        before = set(plt.get_fignums())
        try:
            image.value = png(draw(**{name: control.value for name, control in controls.items()}))
            problem.value = ""
        except Exception as error:
            if change is None:
                raise
            problem.value = f"<b>{literal(error)}</b>"  # Jupyter hides a callback's exception
            for number in set(plt.get_fignums()) - before:
                plt.close(number)

    redraw()
    for name, control in controls.items():
        control.description = control.description or name
        control.style.description_width = "initial"
        control.continuous_update = False
        control.observe(redraw, "value")
    spaced = {"flex_flow": "row wrap", "grid_gap": "0 1em"}
    row = ipywidgets.HBox(list(controls.values()), layout=spaced)
    return Still(ipywidgets.VBox([row, problem, image]), image)


def png(picture: Figure | Axes) -> bytes:
    """Render a figure, or the figure of some axes, and keep the notebook from showing it too."""
    file, figure = io.BytesIO(), cast(Figure, picture.figure)
    figure.savefig(file, format="png", dpi=100, facecolor="white")
    plt.close(figure)
    return file.getvalue()
