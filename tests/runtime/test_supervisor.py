"""A run from start to end: status, result, signals, deadline, and what is left afterwards."""

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.lab.waiting import wait_for
from tests.lab.world import find_program

CURL = ("curl", "-fsS", "-o", "/dev/null")
STUBBORN = 'trap "echo caught" INT; echo ready; while :; do sleep 0.05; done'


def test_a_refusal_is_summarised_and_blamed_on_the_policy(cell, runtime, canary):
    script = "curl -fsS https://origin.test/ && curl -fs https://canary.test/"
    done = cell("sh", "-c", script, allow=["origin.test"], flags=["--label", "team=a"])
    assert (done.returncode, done.stdout) == (22, "hello")
    assert done.stderr.endswith("to permit, add: --allow canary.test\n")
    result = done.result
    assert (result["version"], result["runtime"], result["exit_status"]) == (1, runtime.name, 22)
    assert (result["failure"], result["limit"]) == ("policy", None)
    assert [each["host"] for each in result["denials"]] == ["canary.test"]
    assert result["usage"]["cpu_seconds"] > 0
    assert done.events(session=result["session"], host="canary.test", verdict="deny")
    assert not any((done.state_dir / "runs").iterdir())
    canary.assert_untouched()


def test_a_command_that_missed_its_workspace_is_told_so(cell):
    done = cell("cat", "notes.txt", cwd=cell.directory({"notes.txt": "mine"}))
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.endswith("add: --workspace .\n")


def test_auto_names_its_runtime_and_a_clean_run_says_no_more(cell):
    done = cell("true", runtime="auto")
    assert (done.returncode, done.stderr) == (0, f"outgate: runtime {done.result['runtime']}\n")
    assert done.result["failure"] is None


def test_the_deadline_ends_a_cell_whose_reader_has_stalled(cell, runtime):
    process = cell.start("yes", flags=["--timeout", "1s"])
    assert process.wait(runtime.deadline) == 124
    result = cell.finish(process).result
    assert (result["limit"], result["failure"]) == ("wall_time", "capacity")


@pytest.mark.parametrize("name", ["HUP", "QUIT"])
def test_a_signal_reaches_the_command(cell, name):
    process = cell.start("sh", "-c", f'trap "exit 7" {name}; echo ready; sleep 100 & wait')
    assert process.stdout.readline() == "ready\n"
    process.send_signal(signal.Signals[f"SIG{name}"])
    assert cell.finish(process).returncode == 7


def test_a_repeated_signal_kills_and_leaves_nothing(cell, runtime):
    before = _host()
    process = cell.start("sh", "-c", STUBBORN)
    assert process.stdout.readline() == "ready\n"
    family = psutil.Process(process.pid).children(recursive=True)
    assert _host() == before
    process.send_signal(signal.SIGINT)
    assert process.stdout.readline() == "caught\n"
    wait_for(lambda: process.send_signal(signal.SIGINT) or process.poll(), "the run to end")
    done = cell.finish(process)
    assert (done.returncode, done.result["signal"]) == (137, signal.SIGINT)
    assert not any(map(_lives, family))
    assert not any((done.state_dir / "runs").iterdir())
    assert not _cgroups(done.result["run_id"])
    assert _host() == before


def test_the_next_run_removes_what_a_killed_one_left(cell, runtime):
    before, workspace = _host(), cell.directory({"kept": "x"})
    script = "setsid sleep 100 & mkdir -p /tmp/a/b; chmod 0 /tmp/a; echo ready; wait"
    process = cell.start("sh", "-c", script, flags=["--workspace", workspace])
    assert process.stdout.readline() == "ready\n"
    family = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    wait_for(lambda: not any(map(_lives, family)), "the cell and its gateway to end")
    (left,) = (process.state_dir / "runs").iterdir()
    assert cell("true").returncode == 0
    assert not any((process.state_dir / "runs").iterdir())
    assert not _cgroups(left.name)
    assert os.listdir(workspace) == ["kept"]
    assert _host() == before


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_while_starting_leaves_no_process(cell, number):
    process = cell.start("sleep", "100")
    wait_for(lambda: any(process.state_dir.glob("runs/*")), "the run's directory")
    family = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(number)
    done = cell.finish(process)  # the pipes close only with the last process that has them
    assert done.returncode in (-number, 128 + number)
    assert "Traceback" not in done.stderr
    wait_for(lambda: not any(map(_lives, family)), "the gateway to end")
    assert number == signal.SIGKILL or not any(process.state_dir.glob("runs/*"))


def test_a_lost_gateway_is_reported(cell, gateway):
    gate = gateway(None)
    flags = ["--gateway", "--state-dir", gate.state_dir]
    script = "echo ready; read _; curl -fsS -m 20 https://origin.test/"
    process = cell.start("sh", "-c", script, allow=["origin.test"], flags=flags, stdin=subprocess.PIPE)
    assert process.stdout.readline() == "ready\n"
    gate.kill()
    done = cell.finish(process, "\n")
    assert done.returncode and not done.stdout
    assert "the gateway stopped" in done.stderr
    assert (done.result["gateway_lost"], done.result["failure"]) == (True, "capacity")


def test_a_cell_that_cannot_start_has_a_result(cell):
    done = cell("true", flags=["--gateway"])
    assert (done.returncode, done.result["started"], done.result["failure"]) == (125, False, "capacity")
    assert done.stderr == f"outgate: {done.result['error']}\n"


def test_the_result_is_not_written_through_a_planted_link(cell):
    workspace, victim = cell.directory(), cell.directory({"file": "mine"}) / "file"
    flags = ["--workspace", workspace, "--result", workspace / "result.json"]
    done = cell("ln", "-s", victim, "result.json", flags=flags)
    assert (done.returncode, done.result["exit_status"], victim.read_text()) == (0, 0, "mine")


def _contract(cell, **sections):
    directory = cell.directory({"contract.yaml": json.dumps({"execution_contract": sections})})
    return {"cwd": directory, "flags": ["--contract", "contract.yaml"]}


@pytest.mark.parametrize("status", [0, 3])
def test_outputs_come_back_only_after_success_and_streams_are_cut(cell, status):
    files = {"writable_paths": ["out/"], "output_allowlist": ["out/a"]}
    options = _contract(cell, filesystem=files, resources={"output_bytes": 10})
    done = cell("sh", "-c", f"echo made > out/a; seq 100000; exit {status}", **options)
    assert (done.returncode, done.stdout) == (status, "1\n2\n3\n4\n5\n")
    assert (done.result["truncated"], done.result["failure"]) == (True, "task" if status else None)
    assert [each["path"] for each in done.result["outputs"]] == ([] if status else ["out/a"])
    assert (options["cwd"] / "out/a").exists() == (status == 0)


def test_a_contract_without_network_wins_over_every_flag(cell, origin):
    options = _contract(cell, network={"mode": "deny"})
    options["flags"].append("--dry-run")
    done = cell(*CURL, "https://origin.test/", allow=["origin.test"], **options)
    assert done.returncode and not origin.connections
    assert "--allow" not in done.stderr


def _lives(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _cgroups(run_id):
    return [directory for directory, _, _ in os.walk("/sys/fs/cgroup") if run_id in directory]


def _host():
    """The firewall, routes, links and mounts of the namespaces from which the run starts."""
    commands = ("nft list ruleset", "ip route show table all", "ip rule", "ip -o link", "ip netns")
    seen = [subprocess.check_output([find_program(c.split()[0]), *c.split()[1:]]) for c in commands]
    lines = [line for text in seen for line in text.splitlines()]
    mounts = [line for line in Path("/proc/self/mounts").read_text().splitlines() if "/runs/" in line]
    # The lab's own link-local address gets its route a second after the lab is made.
    return [line for line in lines if not line.startswith(b"local fe80:")], mounts
