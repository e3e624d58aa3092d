"""A program that follows a release's manual keeps working."""

import re

import pytest

from tests.releases.conftest import FIXTURES
from tests.test_docs import BLOCK, PAGES, read, run_examples
from tests.test_interface import interface

TODAY = [BLOCK.findall(read(page)) for page in PAGES]
# The examples of 586901e's manual, but for the pages whose examples today's manual still runs.
EXAMPLES = sorted((FIXTURES / "v2/release/examples").glob("*.md"))
CHANGED = [page for page in EXAMPLES if BLOCK.findall(read(page)) not in TODAY]


@pytest.mark.parametrize("pin", ["v1/interface.txt", "v2/release/interface.txt"])
def test_every_name_and_argument_is_still_there(pin):
    def parse(lines):
        found = (re.fullmatch(r"(.+?)(?:\((?!\)\.)(.*)\))?", line).groups() for line in lines)
        return {name: arguments.split(", ") if arguments else [] for name, arguments in found}

    now = parse(interface())
    for name, old in parse(read(FIXTURES / pin).splitlines()).items():
        by_position = old[: old.index("*")] if "*" in old else [a for a in old if "*" not in a]
        assert now[name][: len(by_position)] == by_position and set(old) <= set(now[name]), name


@pytest.mark.slow
@pytest.mark.parametrize("page", CHANGED, ids=lambda page: page.stem)
def test_the_examples_of_its_manual_run(page, tmp_path, monkeypatch):
    run_examples(page, tmp_path, monkeypatch)
