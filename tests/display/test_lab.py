import asyncio
import json
import os
import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import pytest

from tests.support import child_env
from ttskit.cli import main
from ttskit.display import lab


@pytest.fixture(params=["ttskit", "."], ids=["wheel", "checkout"])
def course(request, tmp_path, monkeypatch):
    files = {
        "notebooks/00.ipynb": "[rules](../docs/a.md#top), [next](01.ipynb), [code](../tests/b.py)",
        "notebooks/01.ipynb": "as shipped",
        "notebooks/README.md": "as shipped",
        "notebooks/sanitize.cfg": "for the tests",
        "docs/a.md": "[try it](../notebooks/00.ipynb), ![see](b.png)",
        "docs/b.png": "](../docs/",
    }
    for name, text in files.items():
        (tmp_path / request.param / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / request.param / name).write_text(text, encoding="utf-8")
    monkeypatch.setattr(lab, "_PACKAGE", tmp_path / "ttskit")
    return tmp_path / request.param


def contents(folder):
    files = filter(Path.is_file, folder.rglob("*"))
    return {path.relative_to(folder).as_posix(): path.read_text("utf-8") for path in files}


def test_copying_again_keeps_edits_and_restores_what_is_missing(course, tmp_path, capsys):
    folder = tmp_path / "my" / "course"
    lab.copy_notebooks(folder)
    fresh = {
        "00.ipynb": "[rules](docs/a.md#top), [next](01.ipynb), code",
        "01.ipynb": "as shipped",
        "README.md": "as shipped",
        "docs/a.md": "[try it](../00.ipynb), ![see](b.png)",
        "docs/b.png": "](../docs/",
    }
    assert contents(folder) == fresh
    edits = {"01.ipynb": "edited", "docs/b.png": "mine"}
    for name, text in edits.items():
        (folder / name).write_text(text, encoding="utf-8")
    (folder / "README.md").unlink()
    lab.copy_notebooks(folder)
    assert contents(folder) == fresh | edits
    kept = re.findall(r"Kept your (\S+)\.", capsys.readouterr().out)
    assert sorted(map(Path, kept)) == sorted(map(Path, edits))


def test_every_link_in_the_real_copy_leads_to_a_file(tmp_path):
    lab.copy_notebooks(tmp_path)
    links = set()
    for path in [*tmp_path.rglob("*.md"), *tmp_path.glob("*.ipynb")]:
        text = path.read_text(encoding="utf-8")
        if path.suffix == ".ipynb":
            cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "markdown"]
            text = "\n".join("".join(cell["source"]) for cell in cells)
        text = re.sub(r"```.*?```|`[^`\n]*`", "", text, flags=re.DOTALL)
        links |= {(path, name) for name in re.findall(r"\]\((?!https?:)([^)#]+)", text)}
    assert {(tmp_path / "01_audit.ipynb", "docs/audit.md")} < links
    assert {(tmp_path / "docs/audit.md", "../01_audit.ipynb")} < links
    assert [(path.name, name) for path, name in links if not (path.parent / name).exists()] == []


@pytest.fixture
def start(tmp_path, monkeypatch):
    """What starts the server, replaced. The browser tests run the real one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jupyterlab.labapp.LabApp.initialize_server", start := Mock())
    with closing(asyncio.new_event_loop()) as start.return_value.io_loop.asyncio_loop:
        yield start


@pytest.mark.slow
@pytest.mark.parametrize(
    ("typed", "folder", "options"),
    [
        ("--port 8890", "ttskit-notebooks", "--port 8890"),
        ("--port 8890 mine", "mine", "--port 8890"),
        ("mine --ServerApp.port 8890", "mine", "--ServerApp.port 8890"),
        ("--port=8890 2025", "2025", "--port=8890"),
        ("--no-browser mine -y", "mine", "--no-browser -y"),
    ],
)
def test_an_options_value_is_not_the_folder(course, start, tmp_path, typed, folder, options):
    assert main(["lab", *typed.split()]) == 0
    start.assert_called_once_with(["--ServerApp.ip=127.0.0.1", *options.split()])
    assert Path.cwd() == tmp_path / folder and os.path.exists("00.ipynb")


@pytest.mark.slow
@pytest.mark.parametrize("typed", ["--ip 127.0.0.1", "--ip=127.0.0.1", "--ServerApp.ip=127.0.0.1"])
def test_an_address_is_not_given_twice(course, start, typed):
    assert main(["lab", *typed.split()]) == 0
    start.assert_called_once_with(typed.split())


@pytest.mark.slow
def test_the_originals_are_served_beside_their_manual_and_not_copied(course, start, capsys):
    before = contents(course)
    assert lab.launch(course / "notebooks") == 0
    assert contents(course) == before and Path.cwd() == course
    assert capsys.readouterr().out == ""


STOPPED_MID_REQUEST = """
import anyio, pathlib, sys, ttskit.display.lab
from jupyter_server.serverapp import ServerApp

async def request(server):
    await anyio.to_thread.run_sync(print, "a thread was used")
    server.stop()
    await anyio.sleep_forever()

def start(server, start=ServerApp.start):
    server.io_loop.add_callback(request, server)
    start(server)

ServerApp.start = start
ttskit.display.lab.launch(pathlib.Path(), sys.argv[1:])
"""


@pytest.mark.slow
def test_the_command_ends_though_a_request_was_unfinished(tmp_path):
    folders = {f"JUPYTER_{name}_DIR": str(tmp_path) for name in ("CONFIG", "DATA", "RUNTIME")}
    options = ["--no-browser", "--allow-root", "--port=0"]
    command = [sys.executable, "-c", STOPPED_MID_REQUEST, *options]
    env = child_env(**folders)
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, timeout=90)
    assert done.returncode == 0 and b"a thread was used" in done.stdout, done.stderr


def test_only_widgets_with_a_picture_are_dropped():
    view = {lab.WIDGET_VIEW: {"model_id": "1"}}
    text = {"output_type": "stream", "text": "Done."}
    outputs = [{"data": view | {"image/png": "x"}}, {"data": dict(view)}, text]
    lab.keep_stills({"cells": [{"cell_type": "markdown"}, {"outputs": outputs}]})
    assert outputs == [{"data": {"image/png": "x"}}, {"data": view}, text]
