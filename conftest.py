"""Fixtures for the tests and the docstring examples. Needs nothing beyond pytest."""

import contextlib
import os
from pathlib import Path

import pytest

DATA = Path(os.environ.get("TTSKIT_TEST_DATA", Path(__file__).parent.parent / "shared" / "data"))

with contextlib.suppress(ModuleNotFoundError):
    from hypothesis import HealthCheck, settings

    untimed = {"deadline": None, "suppress_health_check": [HealthCheck.too_slow]}
    settings.register_profile("seeded", derandomize=True, max_examples=50, **untimed)
    settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if "_kernel" in getattr(item, "fixturenames", ()):
            item.add_marker("slow")


@pytest.fixture(scope="session")
def data():
    """The folder of real corpora."""
    if not DATA.is_dir():
        pytest.skip("the real corpora are absent: set TTSKIT_TEST_DATA")
    return DATA.resolve()


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TTSKIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _examples_run_in_an_empty_folder(request):
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
