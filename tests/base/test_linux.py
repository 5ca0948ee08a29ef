import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab import addresses
from tests.lab.gateway import OUTGATE
from tests.lab.waiting import DEADLINE

DROP = "from outgate.base.linux import drop_capabilities; drop_capabilities()"
UNAUTHENTICATED = 12345


def assert_powerless(pid):
    threads = list(Path(f"/proc/{pid}/task").glob("*/status"))
    assert len(threads) > 1
    for thread in threads:
        status = dict(line.split(":", 1) for line in thread.read_text().splitlines())
        assert [int(status[f"Cap{name}"], 16) for name in ("Inh", "Prm", "Eff", "Bnd", "Amb")] == [0] * 5
        assert int(status["NoNewPrivs"]) == 1


def python(program, **options):
    argv = [sys.executable, "-c", program]
    return subprocess.run(argv, capture_output=True, text=True, timeout=DEADLINE, **options)


def test_serve_binds_a_low_port_and_then_holds_nothing_in_any_thread(gateway):
    gate = gateway(None, "--dns", "127.0.0.77:53", "--admin", "off")
    assert gate.dns.port == 53
    assert_powerless(gate.pid)


def test_running_a_program_brings_none_back(lab):
    result = python(f"{DROP}; import os; os.execvp('grep', ['grep', '^Cap', '/proc/self/status'])")
    assert [int(line.split()[1], 16) for line in result.stdout.splitlines()] == [0] * 5


def test_a_thread_that_would_keep_them_stops_the_start(lab):
    result = python(f"import threading as t; t.Thread(target=t.Event().wait, daemon=True).start(); {DROP}")
    assert "another thread would keep them" in result.stderr


@pytest.mark.needs(root=True)
def test_code_in_another_users_home_can_still_be_imported(tmp_path):
    package = tmp_path / "home/lib/early"
    package.mkdir(parents=True)
    for name in ("__init__.py", "late.py", "../late.py"):
        (package / name).touch()
    (tmp_path / "home").chmod(0o700)
    os.chown(tmp_path / "home", UNAUTHENTICATED, UNAUTHENTICATED)
    program = f"import early; {DROP}; import early.late, late"
    assert python(program, env={"PYTHONPATH": str(package.parent)}).stderr == ""


@pytest.mark.needs(root=True)
def test_root_is_told_why_a_policy_cannot_be_reloaded(gateway):
    gate = gateway("version: 1", "--admin", "off")
    gate.policy_path.chmod(0o600)
    os.chown(gate.policy_path, UNAUTHENTICATED, UNAUTHENTICATED)
    gate.process.send_signal(signal.SIGHUP)
    gate.wait_for_stderr("gives up root's right to use other users' files")
    assert "The old policy stays in force" in gate.stderr


@pytest.mark.needs(root=True)
def test_root_is_told_why_a_state_directory_cannot_be_used(lab, tmp_path):
    (state := tmp_path / "state").mkdir(0o700)
    os.chown(state, UNAUTHENTICATED, UNAUTHENTICATED)
    flags = ["--listen=127.0.0.1:0", "--dns=off", "--admin=off", "--upstream-dns", addresses.DNS]
    argv = [*OUTGATE, "serve", "--state-dir", state, *flags]
    result = subprocess.run(argv, capture_output=True, text=True, timeout=DEADLINE)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2
    assert f"{state} cannot be used" in line and "gives up root's right" in line
