"""`--home`."""

import os
import subprocess
from pathlib import PurePosixPath

import pytest

from outgate.base.errors import OutgateError
from outgate.base.state_dir import StateDir
from outgate.runtime import homes
from outgate.runtime.spec import User
from tests.lab.gateway import OUTGATE

ON_HOST = pytest.mark.parametrize("runtime", ["gvisor", "namespace", "namespace-user"], indirect=True)


@ON_HOST
def test_a_home_lasts_and_reaches_no_other(cell, runtime):
    first = cell("sh", "-c", "mkdir ~/d; echo one > ~/d/file; chmod 0 ~", flags=["--home=one"])
    assert first.returncode == 0, first.stderr
    state = first.state_dir
    script = f"cat ~/d/file ~/../one/d/file {state}/homes/one/d/file {state}/ca.pem; ls -A {state}; echo end"
    assert cell("sh", "-c", script, flags=["--home=two", "--ro", state.parent]).stdout == "end\n"
    assert cell("sh", "-c", script, flags=["--home=one", "--ro", state.parent]).stdout == "one\nend\n"


@ON_HOST
def test_two_runs_share_a_home_which_cannot_be_removed_meanwhile(cell, runtime):
    script = "cat ~/file; echo early > ~/file; echo ready; read go; cat ~/file"
    first = cell.start("sh", "-c", script, flags=["--home=h"], stdin=subprocess.PIPE)
    assert first.stdout.readline() == "ready\n"
    assert cell("sh", "-c", "cat ~/file; echo later on > ~/file", flags=["--home=h"]).stdout == "early\n"
    with pytest.raises(OutgateError, match="A cell is using"):
        homes.remove(StateDir(first.state_dir), "h")
    assert cell.finish(first, "\n").stdout == "later on\n"


@pytest.mark.parametrize("name", ["", ".", "..", "../audit", "a/b", "/root", ".a.lock", "A", "a\n", "a" * 65])
def test_a_name_is_no_path(tmp_path, name):
    with pytest.raises(OutgateError, match="cannot be called"):
        homes.locate(StateDir(tmp_path), name)


def test_the_host_follows_no_link_in_a_home(tmp_path):
    home, outside = homes.locate(StateDir(tmp_path), "h"), tmp_path / "outside"
    home.mkdir(parents=True)
    outside.mkdir()
    (outside / "login").touch()
    (home / "directory").symlink_to(outside)
    (home / "file").symlink_to(outside / "new")
    (home / "kept").write_text("old")
    os.mkfifo(home / "pipe")
    names = ("directory/new", "file", "pipe", "kept", "fresh/file")
    homes.populate(home, {PurePosixPath(name): b"new" for name in names}, User(os.geteuid(), os.getegid()))
    assert [(home / name).read_text() for name in ("kept", "fresh/file")] == ["old", "new"]
    assert [
        name for name in ("directory/login", "pipe", "kept") if homes.holds(home, PurePosixPath(name))
    ] == ["kept"]

    def command(*words):
        argv = [*OUTGATE, "home", *words, f"--state-dir={tmp_path}"]
        return subprocess.run(argv, capture_output=True, text=True, check=True).stdout

    assert command("list").split() == ["h", str(home)]
    command("remove", "h")
    assert (command("list", "--json"), os.listdir(outside)) == ("[]\n", ["login"])


def test_what_cannot_keep_a_home(cell):
    assert "microVM cannot keep a home" in cell("true", flags=["--home=h", "--runtime", "qemu"]).stderr
    assert "overlaps the cell's home" in cell("true", flags=["--home=h", "--ro", "/home"]).stderr
