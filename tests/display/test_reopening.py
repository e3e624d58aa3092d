"""Run, save, shut down and reopen, in the JupyterLab that `ttskit lab` starts."""

from tests.display.test_browser import NOTEBOOK, expect, open_lab, pytestmark  # noqa: F401

CELL = """
import ipywidgets, numpy as np, ttskit as tk
from ttskit.parallel import progress

with progress("Counting", 3) as bar:
    bar.update(3)
display(tk.explore(tk.demo_corpus()[:1]))
tk.plots.interact(lambda n: tk.plots.lengths(np.arange(n)), n=ipywidgets.IntSlider(50))
"""


def test_a_reopened_notebook_shows_still_pictures_and_no_dead_bar(tmp_path):
    with open_lab(tmp_path) as lab:
        lab.run(CELL)
        controls = lab.output.locator(".tk-explorer, .widget-slider")
        expect(controls).to_have_count(2)
        expect(lab.output.locator("progress.progress")).to_have_count(0)
        lab.page.evaluate("window.done")
        lab.page.evaluate(f"{NOTEBOOK}.context.save()")
        expect(controls).to_have_count(2)  # saving leaves the live ones alone
        lab.page.evaluate(f"{NOTEBOOK}.sessionContext.shutdown()")

        lab.page.reload()
        expect(lab.output.locator(".jp-RenderedImage img")).to_have_count(2)
        expect(lab.output.locator(".jp-OutputArea-child")).to_have_count(2)
        expect(lab.output).not_to_contain_text("widget")
    assert b"widget-view" not in (tmp_path / "test.ipynb").read_bytes()
