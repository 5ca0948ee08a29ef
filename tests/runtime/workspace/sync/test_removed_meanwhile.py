"""What a cell removes on its way to the host must not appear there, where the cell would see it again."""

import time

import pytest

from outgate.runtime.workspace.apply.applier import Applier
from outgate.runtime.workspace.change import Change, Kind


@pytest.mark.parametrize("kind", [Kind.FILE, Kind.LINK, Kind.DIRECTORY])
@pytest.mark.parametrize(
    "answers", [(False, False), (True,), (False, True)], ids=["stays", "before", "during"]
)
def test_a_new_entry_that_the_cell_has_removed(tmp_path, kind, answers):
    for name in ("host", "store"):
        (tmp_path / name).mkdir()
    change = Change(
        "new", kind, 0o755, target="elsewhere" * (kind is Kind.LINK), is_gone=iter(answers).__next__
    )
    with Applier(tmp_path / "host", tmp_path / "store", time.time_ns()) as applier:
        outcome = applier.apply([change])
    expected = [] if any(answers) else ["new"]
    assert [each.name for each in (tmp_path / "host").iterdir()] == expected
    assert [each.path for each in outcome.applied] == expected
    assert len(outcome.deferred) == any(answers)
