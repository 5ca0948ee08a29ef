"""While the host changes nothing, a synchronised workspace behaves as a plain directory, whatever the timing.

For a longer search, set `TEST_FILE_SEEDS` to `FIRST:LAST` and `TEST_FILE_STEPS` to a number.
"""

import json
import os
from dataclasses import replace
from pathlib import Path

import pytest

from outgate.runtime.workspace.change import Change, Kind
from tests.runtime.workspace.apply.applying import Sides
from tests.runtime.workspace.sync import random_files
from tests.runtime.workspace.sync.test_sync import SHARED_KERNELS, is_clean

SEEDS = [str(each) for each in range(*map(int, os.environ.get("TEST_FILE_SEEDS", "0:3").split(":")))]
STEPS = int(os.environ.get("TEST_FILE_STEPS", "80"))


@SHARED_KERNELS
def test_random_operations_give_what_a_plain_directory_gives(cell, runtime):
    files = {f"{seed}/{name}": name for seed in SEEDS for name in ("a/a/a", "a/b", "b/c/a", "c")}
    work = cell.directory({**files, "random_files.py": Path(random_files.__file__).read_text()})
    each = f"/usr/bin/python3 -I random_files.py $seed {STEPS} /tmp/plain$seed"
    script = f"for seed in {' '.join(SEEDS)}; do {each} & done; wait"
    done = cell("sh", "-c", script, flags=["--workspace", work])
    assert is_clean(done), done.stderr
    in_cell = dict(map(json.loads, done.stdout.splitlines()))
    assert sorted(in_cell) == sorted(SEEDS), done.stderr
    assert {seed: random_files.state(work / seed) for seed in SEEDS} == in_cell


@pytest.mark.parametrize("name", ["new", "was-a-file"])
def test_a_file_that_is_moved_into_an_applied_directory_is_no_conflict(tmp_path, name):
    (sides := Sides(tmp_path)).start({"was-a-file": ""})
    later = sides.started_ns + 1
    with sides.applier() as applier:
        assert applier.apply([Change(name, Kind.DIRECTORY, 0o755, mtime_ns=later)]).complete
        moved = replace(Change.holding(f"{name}/moved", b"edited", mtime_ns=later), existed=True)
        assert applier.apply([moved]).conflicts == []
