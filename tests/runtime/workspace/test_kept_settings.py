"""Claude Code's local settings last in a kept home, and never reach the host."""

import json
import os
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from outgate.runtime.spec import User
from outgate.runtime.workspace.kept_settings import LONGEST_SETTINGS, SETTINGS, KeptSettings, keep_settings


def run(tmp_path, name, hosts, cells=None, project="/project"):
    """Stand in for a run whose cell writes `cells`. Return what the cell found."""
    file = tmp_path / name / SETTINGS
    file.parent.mkdir(parents=True)
    (tmp_path / "home").mkdir(exist_ok=True)
    file.write_text(json.dumps(hosts))
    settings = KeptSettings(tmp_path / "home", project, tmp_path / name, User(os.geteuid(), os.getegid()))
    settings.restore()
    found = json.loads(file.read_text())
    if cells is not None:
        file.write_text(json.dumps(cells))
    settings.save()
    return found


def test_the_cells_changes_go_on_top_of_the_hosts_present_file(tmp_path):
    before = {"permissions": {"allow": ["old", "dropped by the cell"]}, "model": "a"}
    run(tmp_path, "1", before, {"permissions": {"allow": ["old", "new"]}, "model": "a", "more": 1})
    now = {"permissions": {"allow": ["dropped by the cell"], "deny": ["later"]}, "model": "b"}
    expected = {"permissions": {"allow": ["new"], "deny": ["later"]}, "model": "b", "more": 1}
    assert run(tmp_path, "2", now) == run(tmp_path, "3", now) == expected
    assert run(tmp_path, "4", now, project="/another") == now


@pytest.mark.parametrize("extra", [0, 1])
def test_settings_past_the_bound_are_not_kept(tmp_path, extra):
    value = "x" * (LONGEST_SETTINGS - len('{"a": ""}') + extra)
    run(tmp_path, "1", {}, {"a": value})
    assert run(tmp_path, "2", {}) == ({} if extra else {"a": value})


def test_no_link_that_a_cell_left_is_followed(tmp_path):
    run(tmp_path, "1", {}, {"a": 1})
    (outside := tmp_path / "outside").mkdir()
    (outside / SETTINGS.name).write_text('{"secret": 1}')
    (view := tmp_path / "view").mkdir()
    (view / ".claude").symlink_to(outside)
    settings = KeptSettings(tmp_path / "home", "/project", view, User(os.geteuid(), os.getegid()))
    settings.restore()
    settings.save()
    assert (outside / SETTINGS.name).read_text() == '{"secret": 1}'
    assert run(tmp_path, "2", {}) == {"a": 1}


def test_settings_that_grow_past_the_bound_when_indented_are_not_stored(tmp_path):
    value = [0] * 50_000
    for _ in range(100):
        value = [value]
    run(tmp_path, "1", {}, {"a": value})
    assert not list((tmp_path / "home").rglob("*.json"))


@pytest.mark.parametrize("hidden", ["other", SETTINGS, SETTINGS.parent], ids=str)
def test_hidden_settings_never_reach_the_home(tmp_path, hidden):
    host, home = tmp_path / "host", tmp_path / "home"
    for directory in (host / SETTINGS.parent, home):
        directory.mkdir(parents=True)
    (host / SETTINGS).write_text('{"note": "private"}')
    user = User(os.geteuid(), os.getegid())
    copy = SimpleNamespace(host=host, view=host, directory=tmp_path, user=user, hidden={host / hidden})
    with ExitStack() as undo:
        keep_settings(home, copy, {}, undo)
        (host / SETTINGS).write_text('{"note": "private", "more": 1}')
    assert any("private" in each.read_text() for each in home.rglob("*.json")) == (hidden == "other")
