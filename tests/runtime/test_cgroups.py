"""Against this host's real cgroups, whichever version they are."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from outgate.base.state_dir import StateDir
from outgate.runtime.cgroups import Cgroups
from outgate.runtime.run_dir import RunDirectory
from outgate.runtime.spec import Resources

pytestmark = pytest.mark.needs(root=True)
BACKEND = SimpleNamespace(own_processes=2)
FORKS = """
import os, signal
count = 1
try:
    while count < 30:
        if not os.fork():
            os.close(1)
            signal.pause()
        count += 1
finally:
    print(count)
"""


@pytest.fixture
def run(tmp_path):
    with RunDirectory.make(StateDir(tmp_path / "state")) as directory:
        yield directory


def python(limits, code):
    command = [sys.executable, "-ISc", code]
    return subprocess.run(command, preexec_fn=limits.confine, stdout=subprocess.PIPE, text=True)


def groups(run_id):
    return list(Path("/sys/fs/cgroup").rglob(f"outgate-{run_id}*"))


def test_memory_is_limited_and_measured(run):
    with Cgroups.make(run, Resources(memory_bytes=48 << 20), BACKEND) as limits:
        assert python(limits, "b'x' * (20 << 20)").returncode == 0
        assert limits.fired() is None
        assert 20 << 20 < limits.usage().peak_memory_bytes <= 48 << 20
        assert python(limits, "b'x' * (100 << 20)").returncode == -signal.SIGKILL
        assert limits.fired() == "memory"


@pytest.mark.parametrize(("share", "count", "fired"), [(2, 7, "processes"), (None, 30, None)])
def test_processes_are_limited_and_none_outlives_the_cgroup(run, share, count, fired):
    with Cgroups.make(
        run, Resources(processes=5, cpu_millis=900), SimpleNamespace(own_processes=share)
    ) as limits:
        assert int(python(limits, FORKS).stdout) == count
        assert limits.fired() == fired
        assert groups(run.id)
    assert not groups(run.id)


def test_cpu_is_throttled_and_measured(run):
    with Cgroups.make(run, Resources(cpu_millis=200), BACKEND) as limits:
        python(limits, "import time\nwhile time.process_time() < 0.15: pass")
        assert limits.usage().cpu_seconds >= 0.1
        stats = [file.read_text().split() for group in groups(run.id) for file in group.rglob("cpu.stat")]
        assert any(int(stat[stat.index("nr_throttled") + 1]) for stat in stats if "nr_throttled" in stat)


def test_kill_ends_what_is_confined(run):
    with Cgroups.make(run, Resources(processes=5), BACKEND) as limits:
        sleeper = subprocess.Popen(["sleep", "60"], preexec_fn=limits.confine)
        limits.kill()
        assert sleeper.wait(30) == -signal.SIGKILL


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_the_next_run_removes_a_killed_run_s_cgroups(tmp_path):
    state = StateDir(tmp_path / "state")
    if (child := os.fork()) == 0:
        try:
            with Cgroups.make(RunDirectory.make(state), Resources(500, 64 << 20, 5), BACKEND) as limits:
                subprocess.Popen(["sleep", "60"], preexec_fn=limits.confine)
                os.kill(os.getpid(), signal.SIGKILL)
        finally:
            os._exit(1)
    os.waitpid(child, 0)
    [dead] = os.listdir(state.path / "runs")
    assert groups(dead)
    with RunDirectory.make(state):
        assert not groups(dead)
