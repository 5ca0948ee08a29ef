"""Replays every seed and finding, without atheris."""

import re
from pathlib import Path

import pytest

from tests.fuzz.findings import FINDINGS
from tests.fuzz.target import targets


@pytest.mark.parametrize("name", targets())
def test_the_seeds_pass_and_one_gets_through_the_parser(name):
    target = targets()[name]
    accepted = [target.check(seed) for seed in target.seeds]
    assert any(accepted)


@pytest.mark.parametrize(("name", "fault"), [(name, fault) for name in FINDINGS for fault in FINDINGS[name]])
def test_a_finding_stays_mended(name, fault):
    targets()[name].check(FINDINGS[name][fault])


def test_the_manual_lists_every_target():
    page = (Path(__file__).parents[2] / "docs/contributing/testing.md").read_text()
    manual = page.partition("## Fuzzing")[2].partition("\n## ")[0]
    table = "".join(line for line in manual.splitlines() if line.startswith("|"))
    assert sorted(re.findall(r"`(\w+)`", table)) == sorted(targets())
