import os

import pytest

from outgate.base.state_dir import StateDir
from outgate.runtime import run_dir
from outgate.runtime.run_dir import RunDirectory


@pytest.fixture
def state(tmp_path):
    return StateDir(tmp_path / "state")


def test_a_live_run_is_left_alone(state):
    with RunDirectory.make(state) as first, RunDirectory.make(state) as second:
        assert first.path.is_dir() and second.path.is_dir()
    assert not os.listdir(state.path / "runs")


def test_a_deep_closed_tree_goes_and_no_link_is_followed(state, tmp_path):
    (tmp_path / "kept").touch()
    with RunDirectory.make(state) as run:
        directory = os.open(run.path, os.O_RDONLY)
        for _ in range(1500):
            os.mkdir("deep", dir_fd=directory)
            os.symlink(tmp_path, "link", dir_fd=directory)
            above, directory = directory, os.open("deep", os.O_RDONLY, dir_fd=directory)
            os.close(above)
        os.close(directory)
        (run.path / "deep").chmod(0)
    assert not run.path.exists()
    assert (tmp_path / "kept").exists()


def test_a_note_stays_until_its_thing_is_gone(state, tmp_path, monkeypatch):
    monkeypatch.setitem(run_dir.REMOVERS, "directory", "os:rmdir")
    (tmp_path / "made/busy").mkdir(parents=True)
    with RunDirectory.make(state) as run:
        run.on_sweep("directory", str(tmp_path / "made"))
        run.on_sweep("directory", str(tmp_path / "never-made"))
    assert run.path.exists()
    (tmp_path / "made/busy").rmdir()
    with RunDirectory.make(state):
        assert not run.path.exists() and not (tmp_path / "made").exists()
