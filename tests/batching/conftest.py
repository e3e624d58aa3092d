import threading

import pytest

from tests.toys import EARLIER_THREADS


@pytest.fixture(autouse=True)
def _note_earlier_threads():
    EARLIER_THREADS.update(threading.enumerate())
