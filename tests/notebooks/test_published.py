"""What nbval cannot see: it passes a notebook that was never executed, for one."""

import ast
import json
import re
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "notebooks"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))
LOCAL_PATH = re.compile(
    r"(?<![\w.:/<])/(home|Users|root|tmp|work|var|private|opt|usr|mnt)/|\b[A-Z]:\\\\|site-packages"
)


def faults(text):
    """Return what is wrong with a notebook, given as its JSON text."""
    cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
    counts = [cell["execution_count"] for cell in cells]
    outputs = [output for cell in cells for output in cell["outputs"]]
    bundles = [output.get("data", {}) for output in outputs]
    widgets = [b for b in bundles if re.match(r"<interactive|\w*Box\(", text_of(b))]
    nodes = [node for cell in cells for node in ast.walk(ast.parse("".join(cell["source"])))]
    asserts = [node for node in nodes if isinstance(node, ast.Assert)]
    checks = {
        "never executed": None in counts,
        "out of order": None not in counts and counts != list(range(1, len(cells) + 1)),
        "over 1.5 MB": len(text.encode()) > 1_500_000,
        "local path": LOCAL_PATH.search(re.sub(r"[A-Za-z0-9+/=]{200,}", "", text)),
        "unchecked cell": re.search(r"nbval[_-](ignore|skip)", text, re.IGNORECASE),
        "no assert": not asserts,
        "assert without a message": any(node.msg is None for node in asserts),
        "late parameters": any("parameters" in c["metadata"].get("tags", []) for c in cells[1:]),
        "widget without a still": any("image/png" not in bundle for bundle in widgets),
    }
    return [name for name, found in checks.items() if found]


def text_of(bundle):
    return "".join(bundle.get("text/plain", ""))


def example(counts=(1, 2), source="assert 1 + 1 == 2, 'wrong'", shown="2", tags=()):
    cell = {"cell_type": "code", "source": source, "outputs": [{"data": {"text/plain": shown}}]}
    cell["metadata"] = {"tags": tags}
    return json.dumps({"cells": [{**cell, "execution_count": count} for count in counts]})


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_is_fit_to_publish(path):
    assert faults(path.read_text(encoding="utf-8")) == [], "`make notebooks` executes it afresh"


def test_the_index_gives_each_question():
    index = (FOLDER / "README.md").read_text(encoding="utf-8")
    listed = {name: title for title, name in re.findall(r"\| \[(.+?)\]\((.+?\.ipynb)\)", index)}
    firsts = {path.name: json.loads(path.read_bytes())["cells"][0] for path in NOTEBOOKS}
    assert listed == {name: cell["source"][0].strip("# \n") for name, cell in firsts.items()}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, []),
        ({"shown": "https://example.org/home/ and </var>"}, []),
        ({"counts": (1, None)}, ["never executed"]),
        ({"counts": (2, 1)}, ["out of order"]),
        ({"counts": (1, 3)}, ["out of order"]),
        ({"shown": "x " * 400_000}, ["over 1.5 MB"]),
        ({"shown": "saved to /home/me/store"}, ["local path"]),
        ({"shown": r"saved to C:\Users\me"}, ["local path"]),
        ({"source": "assert True, 'no'  # NBVAL_IGNORE_OUTPUT"}, ["unchecked cell"]),
        ({"source": "1 + 1"}, ["no assert"]),
        ({"source": "if True:\n    assert 1 + 1 == 2"}, ["assert without a message"]),
        ({"tags": ["parameters"], "counts": (1,)}, []),
        ({"tags": ["parameters"]}, ["late parameters"]),
        ({"shown": "VBox(children=())"}, ["widget without a still"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_check_finds_each_fault(options, expected):
    assert faults(example(**options)) == expected


def sanitized(text):
    rules = (FOLDER / "sanitize.cfg").read_text(encoding="ascii")
    for pattern, replacement in re.findall(r"^regex: (.*)\nreplace: (.*)$", rules, re.MULTILINE):
        text = re.sub(pattern, replacement, text)
    return text


def test_only_marked_numbers_are_sanitised():
    assert sanitized("took  ~9.5 s, loss ≈ 0.41") == sanitized("took ~1,210 s, loss ≈ -0.4")
    assert sanitized("≈ 6.0% ± 2.4 at 0.5") == sanitized("≈ 5.1% ± 1.9 at 0.5") == "NOISE at 0.5"
    assert sanitized("a clip of 9.5 s") != sanitized("a clip of 9.6 s")
    assert sanitized("took ~1 s for 12 batches") != sanitized("took ~1 s for 13 batches")
