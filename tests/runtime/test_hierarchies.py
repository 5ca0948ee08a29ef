"""Cgroup v2's file protocol, on a stand-in tree of plain files, since a host may have only v1."""

import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from outgate.runtime import cgroups
from outgate.runtime.cgroups import Cgroups, Usage
from outgate.runtime.spec import CannotStart, Resources

FILES = (
    "cgroup.procs cgroup.subtree_control cgroup.type cgroup.kill cpu.max memory.max memory.swap.max pids.max"
)
RUN = SimpleNamespace(id="run-1", on_sweep=lambda kind, data: None)
BACKEND = SimpleNamespace(own_processes=3)
LIMITS = Resources(cpu_millis=250, memory_bytes=1 << 26, processes=10)
ALL = "+cpu +memory +pids"


@pytest.fixture
def host(tmp_path, monkeypatch):
    """We are in /slice/scope, together with another process. A new directory gets a cgroup's files."""
    top, proc = tmp_path / "cgroup fs", tmp_path / "proc"
    (proc / "self").mkdir(parents=True)
    (proc / "self/cgroup").write_text("0::/slice/scope\n")
    escaped = str(top).replace(" ", r"\040")
    (proc / "self/mountinfo").write_text(f"30 1 0:26 / {escaped} rw shared:4 - cgroup2 cgroup2 rw\n")
    host = SimpleNamespace(
        top=top, proc=proc, slice=top / "slice", own=top / "slice/scope", files=FILES.split()
    )

    def mkdir(path):
        os.mkdir(path)
        for name in host.files:
            (path / name).touch()
        (path / "cgroup.controllers").write_text("cpu memory pids")

    monkeypatch.setattr(Path, "mkdir", mkdir)
    monkeypatch.setattr(cgroups, "PROC", proc)
    monkeypatch.setattr(cgroups, "remove_cgroup", lambda group: None)
    for group in (top, host.slice, host.own):
        group.mkdir()
    (top / "cgroup.type").unlink()
    (host.own / "cgroup.procs").write_text(f"1\n{os.getpid()}\n")
    return host


def test_limits_are_written_and_figures_read(host):
    cell = host.slice / "outgate-run-1/cell"
    with Cgroups.make(RUN, LIMITS, BACKEND) as limits:
        limits.confine()
        assert limits.fired() is None
        (cell / "cpu.stat").write_text("usage_usec 1500000\nuser_usec 7\n")
        (cell / "memory.peak").write_text("4096\n")
        assert limits.usage() == Usage(1.5, 4096)
        (cell / "pids.events").write_text("max 2\n")
        assert limits.fired() == "processes"
        (cell / "memory.events").write_text("max 9\noom 1\noom_kill 1\n")
        assert limits.fired() == "memory"
        limits.kill()
    written = [(cell / name).read_text() for name in host.files]
    assert written == ["0", "", "", "1", "25000 100000", str(1 << 26), "0", "13"]
    assert (host.slice / "cgroup.subtree_control").read_text() == ALL
    assert (host.own / "cgroup.subtree_control").read_text() == ""


def test_a_run_that_is_alone_steps_aside(host):
    (host.own / "cgroup.procs").write_text(f"{os.getpid()}\n")
    with Cgroups.make(RUN, LIMITS, BACKEND):
        assert cgroups.members(host.own / "outgate-run-1-supervisor") == [os.getpid()]
        assert (host.own / "cgroup.subtree_control").read_text() == ALL
        assert (host.own / "outgate-run-1/cell/pids.max").read_text() == "13"


def test_a_cell_never_leaves_the_supervisor_s_own_limits(host):
    (host.own / "memory.max").write_text("1000000")
    with pytest.raises(CannotStart, match="--scope -p Delegate=yes"), Cgroups.make(RUN, LIMITS, BACKEND):
        pass


def test_a_missing_controller_is_named(host):
    (host.top / "cgroup.controllers").write_text("cpu pids")
    with (
        pytest.raises(CannotStart, match=r"enforce memory_mb or --memory \("),
        Cgroups.make(RUN, LIMITS, BACKEND),
    ):
        pass


def test_swap_that_is_not_counted_is_refused(host):
    host.files.remove("memory.swap.max")
    (host.proc / "swaps").write_text("Filename Type Size\n/swapfile file 1024\n")
    with pytest.raises(CannotStart, match="swap"), Cgroups.make(RUN, LIMITS, BACKEND):
        pass


def test_without_limits_no_cgroup_is_needed(host):
    (host.proc / "self/mountinfo").write_text("")
    with Cgroups.make(RUN, Resources(wall_seconds=5), BACKEND) as limits:
        subprocess.run(
            ["head", "-c", "100M", "/dev/zero"], preexec_fn=limits.confine, stdout=subprocess.DEVNULL
        )
        assert limits.usage().cpu_seconds > 0
        assert limits.usage().peak_memory_bytes > 0
