"""The bounds on kept changes, and the record that they are read from."""

import json

import pytest

from outgate.base.errors import OutgateError
from outgate.base.state_dir import StateDir
from outgate.config.loader import load_config
from outgate.runtime.spec import Retention
from outgate.runtime.workspace.copies import retention
from outgate.runtime.workspace.copies.kept import CopyRecord, KeptRun, Record

DAY = 24 * 3600
NOW = 1000 * DAY


@pytest.fixture
def state(tmp_path):
    return StateDir(tmp_path)


def keep(state, number, *, files=("work",), running=False, memory=None, **fields):
    record = Record("review", "sh", number, copies=(CopyRecord("/project", 0, memory),), **fields)
    run = KeptRun.create(state, f"run-{number:016x}", record)
    if not memory:
        (run.path / "0/upper").mkdir(parents=True)
        for name in files:
            (run.path / "0/upper" / name).write_text("text")
    if not running:
        run.release()
    return run


def left(state):
    return [int(run.id[4:], 16) for run in KeptRun.all(state)]


def test_applied_runs_go_first_and_without_a_word(state, monkeypatch):
    keep(state, 1, ended=NOW, size=40)
    keep(state, 2, ended=NOW - 31 * DAY, unapplied=False)
    for number in (3, 4, 5):
        current = keep(state, number, ended=NOW, size=40, unapplied=False)
    assert (retention.prune(state, Retention(), current.id, NOW), left(state)) == ([], [1, 3, 4, 5])
    assert (retention.prune(state, Retention(max_size=120), current.id, NOW), left(state)) == ([], [1, 4, 5])
    monkeypatch.setattr(retention, "MOST_UNDOABLE_RUNS", 1)
    assert (retention.prune(state, Retention(), current.id, NOW), left(state)) == ([], [1, 5])
    assert len(list((state.path / "changes").iterdir())) == 2


@pytest.mark.parametrize(
    ("key", "fields"),
    [("max_age", {"ended": NOW - 31 * DAY}), ("max_size", {"ended": NOW, "size": 11 << 30})],
)
def test_unapplied_work_is_dropped_only_a_day_after_a_warning(state, key, fields):
    old, current = keep(state, 1, **fields), keep(state, 2, ended=NOW)
    for now in (NOW, NOW + DAY - 1):
        (warning,) = retention.prune(state, Retention(), current.id, now)
        assert f"{old.id} in /project are past `changes.{key}`, and will be dropped" in warning
        assert left(state) == [1, 2]
    (notice,) = retention.prune(state, Retention(), current.id, NOW + DAY)
    assert f"{old.id} in /project were dropped" in notice
    assert left(state) == [2]


def test_a_warning_lapses_when_the_run_is_within_the_bounds_again(state):
    keep(state, 1, ended=NOW, size=100)
    assert retention.prune(state, Retention(max_size=1), "", NOW)
    assert not retention.prune(state, Retention(), "", NOW)
    assert "will be dropped" in retention.prune(state, Retention(max_size=1), "", NOW + 2 * DAY)[0]


def test_the_current_run_and_running_ones_are_never_dropped(state):
    running = keep(state, 1, running=True)
    current = keep(state, 2, ended=0.1, size=100, unapplied=False)
    assert (retention.prune(state, Retention(1, 1), current.id), left(state)) == ([], [1, 2])
    with pytest.raises(OutgateError, match="still going on"):
        KeptRun.open(state, running.id).discard()
    running.release()


def test_a_killed_run_is_named_once_unless_it_changed_nothing(state):
    keep(state, 1)
    keep(state, 2, files=())
    keep(state, 3, memory="/proc/1/fd/0")
    kept, lost = retention.prune(state, Retention(), "")
    assert "1 in /project was killed, and its changes are kept" in kept
    assert "3 in /project was killed while its changes were in memory" in lost
    (run,) = KeptRun.all(state)
    assert (run.record.killed, run.record.unapplied, run.record.size > 0) == (True, True, True)
    assert retention.prune(state, Retention(), "") == []


def test_a_record_of_another_format_is_refused_and_left_alone(state):
    run = keep(state, 1, ended=0.1, unapplied=False)
    record = run.path / "record.json"
    record.write_text(json.dumps({**json.loads(record.read_text()), "version": 2}))
    with pytest.raises(OutgateError, match="have the format 2, not 1"):
        KeptRun.open(state, run.id)
    retention.prune(state, Retention(1, 1), "")
    assert record.exists()
    with pytest.raises(OutgateError, match="No changes are kept"):
        KeptRun.open(state, f"../changes/{run.id}")


def test_the_bounds_come_from_the_config(tmp_path):
    def read(text):
        (tmp_path / "config.yaml").write_text(f"version: 1\nchanges: {text}\n")
        return load_config(tmp_path / "config.yaml").changes

    assert read("{max_age: 2d, max_size: 1MiB}") == Retention(2 * DAY, 1 << 20)
    assert read("") == Retention()
    for bad in ("{max_age: soon}", "{max_age: 0s}", "{max_size: big}", "{size: 1MiB}"):
        with pytest.raises(OutgateError, match=r"config\.yaml"):
            read(bad)
