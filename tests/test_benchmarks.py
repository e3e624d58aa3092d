"""The benchmarks take too long for the tests, but a moved module must not disable one unseen."""

import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from benchmarks.harness import PARTS, is_optional

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("part", PARTS)
def test_each_part_imports(part):
    try:
        module = import_module(f"benchmarks.bench_{part}")
    except ModuleNotFoundError as error:
        if is_optional(error):
            pytest.skip(str(error))
        raise
    assert callable(module.run)


def test_a_part_that_is_missing_fails_the_run():
    command = [sys.executable, "-m", "benchmarks", "absent"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 1 and "bench_absent" in done.stdout
