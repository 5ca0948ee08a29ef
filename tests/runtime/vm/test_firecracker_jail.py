"""Real Firecracker, seen from the host. Without it and a working KVM, use `tests/lab/emulated_host.py`."""

import json
import os
import resource
import subprocess
from pathlib import Path

import psutil
import pytest

from outgate.runtime.vm import firecracker as firecracker_programs
from tests.lab import firecracker
from tests.lab.cells import Runtime
from tests.lab.waiting import wait_for

__test__ = firecracker.available()
pytestmark = pytest.mark.timeout(900)

FIRECRACKER = Runtime("firecracker")


def start(cell, script="echo ready", flags=()):
    """The run, its monitor and the first line of its output."""
    process = cell.start(
        "sh", "-c", f"{script}; read _", runtime=FIRECRACKER, flags=flags, stdin=subprocess.PIPE
    )
    line = process.stdout.readline()
    assert line, process.stderr.read()
    [monitor] = (
        each for each in psutil.Process(process.pid).children(recursive=True) if "--no-api" in each.cmdline()
    )
    return process, monitor, line


def status(directory):
    lines = (line.partition(":") for line in (directory / "status").read_text().splitlines())
    return {name: value.strip() for name, _, value in lines}


def test_it_is_jailed_unprivileged_filtered_and_bounded_and_has_no_metadata_service(cell):
    limits = {"memory_mb": 128, "disk_mb": 8, "cpu_millis": 1000}
    work = cell.directory({"contract.yaml": json.dumps({"execution_contract": {"resources": limits}})})
    script = "grep -cwE 'vmx|svm' /proc/cpuinfo"
    process, monitor, virtualization = start(cell, script, ["--contract", work / "contract.yaml"])
    proc, own = Path(f"/proc/{monitor.pid}"), Path("/proc/self")
    assert virtualization == "0\n"

    threads = [each for each in map(status, (proc / "task").iterdir()) if not each["Name"].startswith("kvm-")]
    assert "fc_vcpu 0" in {each["Name"] for each in threads}
    for each in threads:
        assert int(each["Seccomp_filters"]) > int(status(own)["Seccomp_filters"])
        assert (each["Seccomp"], each["NoNewPrivs"], each["Groups"]) == ("2", "1", "")
        assert {int(each[kind], 16) for kind in ("CapInh", "CapPrm", "CapEff", "CapAmb")} == {0}
        assert "0" not in (*each["Uid"].split(), *each["Gid"].split())
    for kind in ("mnt", "pid", "net"):
        assert os.readlink(proc / "ns" / kind) != os.readlink(own / "ns" / kind)
    assert (proc / "cgroup").read_text() != (own / "cgroup").read_text()
    assert monitor.environ() == {}

    root, name = proc / "root", firecracker_programs.find("firecracker").name
    assert set(os.listdir(root)) - {"dev", "run", name, f"{name}.pid", "config.json", "vsock"} == {
        next(root.glob("vsock_*")).name
    }
    assert set(os.listdir(root / "dev")) - {"userfaultfd"} == {"kvm", "net", "urandom", "shm"}
    files = {path.name: path for path in root.glob("dev/shm/*/*")}
    assert set(files) == {"kernel", "initrd", "image", "rootfs", "scratch"}
    assert monitor.rlimit(resource.RLIMIT_FSIZE) == (files["scratch"].stat().st_size,) * 2
    assert monitor.rlimit(resource.RLIMIT_NOFILE) == (256, 256)
    assert monitor.rlimit(resource.RLIMIT_CORE) == (0, 0)

    # The service exists only if the configuration, an option or the API asks for it.
    assert "mmds" not in (root / "config.json").read_text()
    assert "--metadata" not in monitor.cmdline()
    assert os.listdir(root / "run") == []  # where the API's socket would be
    assert cell.finish(process, "\n").returncode == 0


def test_each_has_a_user_of_its_own_and_dies_with_its_supervisor_leaving_no_jail(cell):
    (first, doomed, _), (second, other, _) = start(cell), start(cell)
    assert doomed.uids().real != other.uids().real
    first.kill()
    wait_for(lambda: not doomed.is_running(), "Firecracker to end")
    assert cell.finish(second, "\n").returncode == 0
    assert not other.is_running()
    assert not os.path.exists("/dev/shm/jail") and not list(cell.root.rglob("config.json"))


def jailer_that_adds(cell, words):
    path = cell.directory({"jailer": f'#!/bin/sh\nexec {firecracker_programs.find("jailer")} "$@" {words}\n'})
    (path / "jailer").chmod(0o755)
    return {"OUTGATE_JAILER": str(path / "jailer")}


def test_no_command_runs_under_one_without_a_filter(cell):
    done = cell("echo", "ran", runtime=FIRECRACKER, env=jailer_that_adds(cell, "--no-seccomp"))
    assert (done.returncode, done.stdout) == (125, "")
    assert "did not turn on a seccomp filter" in done.stderr


@pytest.mark.parametrize("option", ["--metadata", "--seccomp-filter"], ids=["a panic", "an error"])
def test_its_own_complaint_is_shown(cell, option):
    done = cell("true", runtime=FIRECRACKER, env=jailer_that_adds(cell, f"{option} /missing"))
    assert done.returncode == 125
    assert "No such file" in done.stderr
