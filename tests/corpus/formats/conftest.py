import ast
import re

import numpy as np
import pytest
import soundfile


def advised(message):
    """Return the arguments that a message spells out, in order, each as a dict."""
    found = re.findall(r"\b(\w+)=(\[[^]]*\]|\{[^}]*\}|'[^']*')", str(message))
    return [{name: ast.literal_eval(value)} for name, value in found]


@pytest.fixture
def make(tmp_path):
    """Write files below `tmp_path`: text or bytes, or a tone if no content is given."""

    def make(name, content=None, rate=8000):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            soundfile.write(path, 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate), rate)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return make
