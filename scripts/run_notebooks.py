"""Execute notebooks in place: `python scripts/run_notebooks.py [NAME ...]`, all by default.

A NAME is a path, or the start of a file name in notebooks/, such as `04`.
"""

import base64
import io
import os
import sys
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from PIL import Image

from ttskit.display.lab import keep_stills

NOTEBOOKS = Path(__file__).resolve().parent.parent / "notebooks"
KERNEL = {"name": "python3", "display_name": "Python 3 (ipykernel)", "language": "python"}


def shrink(png: str) -> str:
    """Return a base64 PNG in 256 colours, which makes a spectrogram about three times smaller."""
    image, file = Image.open(io.BytesIO(base64.b64decode(png))).convert("RGB"), io.BytesIO()
    image.quantize(256, Image.Quantize.MAXCOVERAGE).save(file, "PNG", optimize=True)
    return min(png, base64.b64encode(file.getvalue()).decode(), key=len)


def run(path: Path) -> None:
    """Execute one notebook, and save it only if every cell ran."""
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(
        notebook,
        kernel_name="python3",
        record_timing=False,
        store_widget_state=False,
        coalesce_streams=True,
    )
    client.execute(cwd=path.parent, env={**os.environ, "TQDM_DISABLE": "1"})
    notebook.metadata = {"kernelspec": KERNEL, "language_info": {"name": "python"}}
    keep_stills(notebook)
    for cell in notebook.cells:
        for data in (output.get("data", {}) for output in cell.get("outputs", [])):
            if "image/png" in data:
                data["image/png"] = shrink(data["image/png"])
    path.write_text(nbformat.writes(notebook) + "\n", encoding="utf-8", newline="\n")


if __name__ == "__main__":
    for name in sys.argv[1:] or [""]:
        paths = [Path(name)] if Path(name).is_file() else sorted(NOTEBOOKS.glob(f"{name}*.ipynb"))
        if not paths:
            sys.exit(f"No notebook's name starts with {name!r}.")
        for path in paths:
            start = time.perf_counter()
            run(path)
            seconds, size = time.perf_counter() - start, path.stat().st_size / 1e6
            print(f"{path.name}: {seconds:.0f} s, {size:.2f} MB")
