from pathlib import Path

import pytest

from tests.releases.conftest import work_in  # noqa: F401 (a fixture)
from tests.toys import tone_corpus
from ttskit.features import driver


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty cache, since the tests' clips have the same sounds."""
    monkeypatch.setenv("TTSKIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    """Eight clips, two to a shard."""
    monkeypatch.setattr("ttskit.store.extracting.SHARD_SECONDS", 0.99)
    return tone_corpus(tmp_path / "audio")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def computed(monkeypatch):
    """Call it for the names of the files that were decoded since the last call."""
    names, extract = [], driver._start

    def counting(extractors, task, clip):
        names.append(Path(clip.source).stem)
        return extract(extractors, task, clip)

    monkeypatch.setattr(driver, "_start", counting)
    return lambda: sorted(names.pop() for _ in range(len(names)))
