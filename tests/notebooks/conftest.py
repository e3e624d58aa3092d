"""A notebook of the course in a real kernel, to be used as a student uses it."""

import ast
import json
import re

import pytest

from tests.support import child_env
from ttskit.display.lab import copy_notebooks


class CellError(Exception):
    """A cell raised. The message is its traceback."""


class Notebook:
    """The code `cells` of a notebook, with `parameters` set at the end of the tagged cell."""

    def __init__(self, path, kernel, client, parameters):
        self.folder, self.kernel, self.client, self.cells = path.parent, kernel, client, []
        for cell in json.loads(path.read_bytes())["cells"]:
            source = "".join(cell["source"])
            if "parameters" in cell["metadata"].get("tags", []):
                for name in list(parameters):
                    assert re.search(rf"^{name} = ", source, re.MULTILINE), f"no parameter {name}"
                    source += f"\n{name} = {parameters.pop(name)!r}"
            if cell["cell_type"] == "code":
                self.cells.append(source)
        assert not parameters, f"{path.name} has no cell tagged `parameters`"

    def find(self, words):
        """Return the number of the only cell that holds these words."""
        [number] = [i for i, source in enumerate(self.cells) if words in source]
        return number

    def run(self, code):
        """Run code, and return what it printed or showed as text."""
        shown = []

        def collect(message):
            content = message["content"]
            if message["msg_type"] in ("stream", "display_data", "execute_result"):
                data = content.get("data", {})
                shown.append(content.get("text") or data.get("text/html", data.get("text/plain")))

        reply = self.client.execute_interactive(code, output_hook=collect, timeout=900)["content"]
        if reply["status"] != "ok":
            raise CellError(re.sub(r"\x1b\[[\d;]*m", "", "\n".join(reply["traceback"])))
        return "".join(filter(None, shown))

    def run_cells(self, start=0, stop=None):
        """Run the cells in order, and return their text."""
        return "".join(map(self.run, self.cells[start:stop]))

    def value(self, expression):
        """Return the value of an expression, which must print as a Python literal."""
        return ast.literal_eval(self.run(f"print(repr({expression}))"))


@pytest.fixture(scope="session")
def _kernel():
    """One kernel for all notebooks, since importing torch takes longer than many of them."""
    manager = pytest.importorskip("jupyter_client.manager")
    kernel, client = manager.start_new_kernel(env=child_env(TQDM_DISABLE="1"))
    yield kernel, client
    client.stop_channels()
    kernel.shutdown_kernel(now=True)


@pytest.fixture
def notebook(_kernel, tmp_path):
    """`notebook("06", STEPS=20)` opens that notebook in `tmp_path`, with no variable left over."""

    def open_notebook(number, **parameters):
        copy_notebooks(tmp_path)
        [path] = tmp_path.glob(f"{number}*.ipynb")
        opened = Notebook(path, *_kernel, parameters)
        opened.run(f"%cd -q {tmp_path}\n%reset -f")
        return opened

    return open_notebook


@pytest.fixture
def undrawn(notebook):
    """`notebook`, whose figures are built but never rendered, which takes most of the time."""
    opened = []

    def open_notebook(number, **parameters):
        opened.append(notebook(number, **parameters))
        opened[-1].run(
            "import matplotlib.figure, matplotlib.pyplot\n"
            "matplotlib.pyplot.close(matplotlib.pyplot.figure())\n"
            "get_ipython().display_formatter.formatters['image/png'].enabled = False"
        )
        return opened[-1]

    yield open_notebook
    for each in opened[-1:]:  # none, if the test was skipped
        each.run("get_ipython().display_formatter.formatters['image/png'].enabled = True")


def run_forwards_then_backwards(opened):
    """Run all cells, and then each again, on what it and the later cells have left behind."""
    opened.run_cells()
    for cell in reversed(opened.cells):
        opened.run(cell)
