"""`ttskit lab`: copy the notebooks into the user's folder, and open them in JupyterLab."""

import asyncio
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ttskit.files import write_atomic

WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_PACKAGE = Path(__file__).resolve().parent.parent
# The copy has docs/ inside the notebooks' folder, and nothing else of the repository.
_LINKS = {
    rb"\[([^][]*)\]\(\.\./(?!docs/|notebooks/)[^)]*\)": rb"\1",
    rb"\]\(\.\./docs/": rb"](docs/",
    rb"\]\(\.\./notebooks/": rb"](../",
}


def _originals() -> Path:
    """Return the folder that holds notebooks/ and docs/: the package, or else the checkout."""
    return _PACKAGE if (_PACKAGE / "notebooks").is_dir() else _PACKAGE.parent


def copy_notebooks(folder: Path) -> None:
    """Copy the notebooks into `folder`, and the manual into its docs/. No file is replaced."""
    course, manual = _originals() / "notebooks", _originals() / "docs"
    copies = {path: folder / path.name for path in [*course.glob("*.ipynb"), course / "README.md"]}
    copies |= {path: folder / "docs" / path.name for path in manual.glob("[!.]*.*")}
    for path, copy in sorted(copies.items()):
        content = path.read_bytes()
        for link, new in _LINKS.items() if path.suffix in (".ipynb", ".md") else ():
            content = re.sub(link, new, content)
        if not os.path.lexists(copy):
            copy.parent.mkdir(parents=True, exist_ok=True)
            write_atomic(copy, content)
        elif not copy.is_file() or copy.read_bytes() != content:
            name = copy.relative_to(folder)
            print(f"Kept your {name}. Rename or delete it to get a fresh copy.", flush=True)


def keep_stills(notebook: dict[str, Any]) -> None:
    """Remove from a notebook's outputs the widgets that have a still picture, or are the kit's.

    A widget dies with its kernel, and JupyterLab then shows an error in place of the picture.
    """
    for cell in notebook.get("cells", []):
        for output in cell.get("outputs", []):
            data = output.get("data", {})
            if "image/png" in data or "".join(data.get("text/plain", "")).startswith(
                "<interactive"
            ):
                data.pop(WIDGET_VIEW, None)


def split_arguments(arguments: Sequence[str]) -> tuple[str | None, list[str]]:
    """Return the folder, which is the first word that is no option's value, and the rest.

    >>> split_arguments(["--port", "8890", "--no-browser", "course"])
    ('course', ['--port', '8890', '--no-browser'])
    """
    from jupyter_server.serverapp import flags
    from jupyterlab.labapp import LabApp

    for i, (before, word) in enumerate(zip(["", *arguments], arguments)):
        option = re.fullmatch(r"--?([^=]+)", before)
        if not word.startswith("-") and (not option or option[1] in flags | LabApp.flags):
            return word, [*arguments[:i], *arguments[i + 1 :]]
    return None, list(arguments)


def launch(folder: Path, jupyter_args: Sequence[str] = ()) -> int:
    """Copy the notebooks, and run JupyterLab there, by default on 127.0.0.1, until it ends."""
    from jupyterlab.labapp import LabApp

    def before_saving(model: dict[str, Any], **_: Any) -> None:
        if model.get("type") == "notebook" and model.get("content"):
            keep_stills(model["content"])

    options = list(jupyter_args)
    if not any(option.split("=")[0] in ("--ip", "--ServerApp.ip") for option in options):
        options.insert(0, "--ServerApp.ip=127.0.0.1")  # Jupyter refuses to be told twice
    if folder.resolve() == _originals() / "notebooks":  # `make lab`: the links lead to ../docs
        folder = _originals()
        options.append("--LabApp.default_url=/lab/tree/notebooks")
    else:
        copy_notebooks(folder)
    os.chdir(folder)
    server = LabApp.initialize_server(options)
    server.contents_manager.register_pre_save_hook(before_saving)
    server.start()
    # Jupyter leaves unfinished requests pending, and their threads would keep Python from exiting.
    loop = server.io_loop.asyncio_loop
    if pending := asyncio.all_tasks(loop):
        for task in pending:
            task.cancel()
        loop.run_until_complete(asyncio.wait(pending, timeout=5))
    return 0
