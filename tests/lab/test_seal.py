"""The seal, the reaper and the rules for skipping. These read routing tables and send nothing."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab import addresses, reaper
from tests.lab.seal import REPOSITORY
from tests.lab.waiting import wait_for
from tests.lab.world import find_program

SEALED_WITH_A_CHILD = """
import os, subprocess, sys
from tests.lab.seal import seal
seal()
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"], start_new_session=True)
namespace = os.readlink("/proc/self/ns/mnt")
print(namespace, os.environ["TMPDIR"], child.pid, "HTTPS_PROXY" in os.environ, flush=True)
sys.stdin.read()
"""

SKIPS = """
import pytest

@pytest.mark.needs("no-such-program")
def test_it():
    pass
"""


def routes():
    return subprocess.check_output([find_program("ip"), "route", "show", "table", "all"], text=True)


def test_neither_side_has_a_way_out(world):
    here = routes()
    with world.inside():
        there = routes()
    assert "dev world" in here
    assert "dev gateway" in there
    assert "default" not in here + there
    assert f"local {addresses.PUBLIC_NETWORKS[0]}" not in here


def test_names_come_only_from_the_lab(lab):
    assert Path("/etc/resolv.conf").read_text() == f"nameserver {addresses.DNS}\n"
    assert Path("/etc/hosts").read_text() == "127.0.0.1 localhost\n::1 localhost\n"


def test_a_program_can_run_in_the_world(world):
    program = world.start([find_program("ip"), "address"], stdout=subprocess.PIPE, text=True)
    assert f"inet {addresses.WORLD_SIDE}/" in program.communicate()[0]


def test_nothing_is_left_after_kill_9(lab):
    with subprocess.Popen(
        [sys.executable, "-c", SEALED_WITH_A_CHILD],
        cwd=REPOSITORY,
        env={**os.environ, "HTTPS_PROXY": "http://proxy.test"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as sealed:
        namespace, scratch, child, kept_the_proxy = sealed.stdout.readline().split()
        assert kept_the_proxy == "False"
        assert namespace != os.readlink("/proc/self/ns/mnt")
        assert int(child) in reaper.members(namespace)
        assert os.path.isdir(scratch)
        sealed.send_signal(signal.SIGKILL)
    wait_for(lambda: not os.path.exists(scratch), "the scratch directory to go")
    assert int(child) not in reaper.members(namespace)


@pytest.mark.parametrize(("ci", "status"), [("", 0), ("true", 1)])
def test_a_skip_gives_its_reason_and_fails_in_ci(tmp_path, ci, status):
    (tmp_path / "test_skips.py").write_text(SKIPS)
    env = {**os.environ, "CI": ci, "PYTHONPATH": str(REPOSITORY), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    argv = [sys.executable, "-m", "pytest", "-p", "tests.conftest", "-ra"]
    result = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True, check=False)
    assert result.returncode == status, result.stdout
    assert "needs no-such-program installed" in result.stdout
