"""What Firecracker is told, and which binaries are taken. None of this needs Firecracker or KVM."""

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from outgate.runtime.backend import Unavailable
from outgate.runtime.spec import CannotStart, User
from outgate.runtime.trial_run import clean_environment
from outgate.runtime.vm import firecracker
from outgate.runtime.vm.launcher import Boot, Disk, Machine

as_root = pytest.mark.needs(root=True)


@pytest.fixture
def machine(tmp_path):
    (tmp_path / "scratch").touch()
    os.truncate(tmp_path / "scratch", 5 << 20)
    boot = Boot(tmp_path / "kernel", tmp_path / "initrd", "console=ttyS0 reboot=t", 300, 2)
    disks = (Disk(tmp_path / "image", writable=False), Disk(tmp_path / "scratch", writable=True))
    return Machine(
        "run_1", boot, disks, tmp_path, User(7001, 7002), "cell", "02:00:00:00:00:02", -1, -1, True
    )


def test_the_machine_has_one_interface_no_metadata_service_and_one_writable_disk(machine):
    config = firecracker.full_config(machine, Path("/vsock"))
    assert set(config) == {
        *("boot-source", "machine-config", "cpu-config", "drives", "network-interfaces", "vsock", "entropy")
    }
    assert config["network-interfaces"] == [
        {"iface_id": "gateway", "host_dev_name": "cell", "guest_mac": machine.mac}
    ]
    disks = {Path(each["path_on_host"]).name: each["is_read_only"] for each in config["drives"]}
    assert disks == {"image": True, "scratch": False}
    assert config["machine-config"] == {"vcpu_count": 2, "mem_size_mib": 300, "smt": False}
    assert config["boot-source"]["boot_args"].startswith("console=ttyS0 reboot=t reboot=k ")


def test_the_jailer_gets_the_cells_user_and_bounds_and_firecracker_gets_no_api(machine):
    command = firecracker.jailer_command(Path("/j"), Path("/f"), Path("/base"), machine)
    assert " ".join(command) == (
        "/j --id run-1 --exec-file /f --chroot-base-dir /base --uid 7001 --gid 7002 "
        f"--resource-limit fsize={5 << 20} --resource-limit no-file=256 "
        "-- --no-api --config-file /config.json --level Error"
    )


_FILTER = """
import ctypes, struct
from outgate.base import linux
from outgate.runtime.backends import kernel
allow = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0x7FFF0000))
linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
linux.prctl(linux.PR_SET_SECCOMP, 2, struct.pack("HP", 1, ctypes.addressof(allow)))
"""
_CONNECT = "import socket, sys; s = socket.socket(socket.AF_UNIX); s.connect('channel'); sys.stdin.read()"


@pytest.mark.parametrize(
    ("code", "refused"),
    [(_CONNECT, True), (_FILTER + _CONNECT, False), ("", False)],
    ids=["no filter", "a filter", "it ends"],
)
def test_a_monitor_whose_guest_runs_must_have_a_seccomp_filter(tmp_path, monkeypatch, code, refused):
    monkeypatch.chdir(tmp_path)
    with (
        socket.create_server("channel", family=socket.AF_UNIX) as listener,
        subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE) as process,
    ):
        if refused:
            with pytest.raises(CannotStart, match="did not turn on a seccomp filter"):
                firecracker.require_filter(process, listener, Path("/f"))
        else:
            firecracker.require_filter(process, listener, Path("/f"))
            assert process.poll() == (None if code else 0)


@pytest.fixture
def programs(monkeypatch):
    """A directory on PATH with both, on a host that has them nowhere else."""
    with tempfile.TemporaryDirectory() as name:
        (directory := Path(name).resolve() / "bin").mkdir(0o755)
        for program in firecracker.VARIABLES:
            (directory / program).touch(0o755)
        monkeypatch.setattr(firecracker, "_SYSTEM_DIRECTORIES", ())
        monkeypatch.setenv("PATH", str(directory))
        monkeypatch.chdir("/")
        yield directory


@as_root
def test_a_variable_wins_over_path_and_reaches_the_runs_of_doctor_and_verify(programs, monkeypatch):
    assert firecracker.Firecracker().unavailable() is None
    assert firecracker.find("jailer") == programs / "jailer"
    (other := programs / "jailer-v1.16.1-x86_64").touch(0o755)
    monkeypatch.setenv("OUTGATE_JAILER", str(other))
    assert firecracker.find("jailer") == other
    assert clean_environment()["OUTGATE_JAILER"] == str(other)


@pytest.mark.parametrize("value", ["firecracker", "./firecracker", "/missing", "/"])
def test_a_variable_that_names_no_program_is_not_passed_over(programs, monkeypatch, value):
    monkeypatch.chdir(programs)
    monkeypatch.setenv("OUTGATE_FIRECRACKER", value)
    assert firecracker.Firecracker().unavailable().cause.startswith(f"OUTGATE_FIRECRACKER is {value!r}")


@as_root
def test_it_needs_the_jailer_and_root(programs, monkeypatch):
    monkeypatch.setattr(firecracker, "is_host_root", lambda: False)
    assert firecracker.Firecracker().unavailable() == Unavailable("its jailer needs root")
    (programs / "jailer").unlink()
    assert firecracker.Firecracker().unavailable().cause.startswith("jailer is not on PATH")


@as_root
@pytest.mark.parametrize("how", ["current directory", "repository", "relative"])
def test_one_that_a_cell_could_have_left_is_taken_only_by_name(programs, monkeypatch, how):
    if how == "repository":
        (programs.parent / ".git").mkdir()
    elif how == "relative":
        monkeypatch.setenv("PATH", str(programs.relative_to("/")))
    else:
        monkeypatch.chdir(programs.parent)
    assert "name it in OUTGATE_JAILER" in firecracker.find("jailer").cause
    monkeypatch.setenv("OUTGATE_JAILER", str(programs / "jailer"))
    assert firecracker.find("jailer") == programs / "jailer"


@as_root
@pytest.mark.parametrize("part", ["jailer", ""], ids=["file", "directory"])
@pytest.mark.parametrize(("uid", "gid", "mode"), [(1000, 0, 0o755), (0, 1000, 0o775), (0, 0, 0o757)])
def test_one_that_another_user_can_change_is_never_taken(programs, monkeypatch, part, uid, gid, mode):
    os.chown(programs / part, uid, gid)
    (programs / part).chmod(mode)
    assert f"another user can change '{programs / part}'" in firecracker.find("jailer").cause
    monkeypatch.setenv("OUTGATE_JAILER", str(programs / "jailer"))
    assert isinstance(firecracker.find("jailer"), Unavailable)


@pytest.mark.parametrize(
    ("path", "advised", "other", "said"),
    [
        ("sys/devices/system/cpu/smt/active", "0", "1", "SMT is on"),
        ("sys/kernel/mm/ksm/run", "2", "1", "merges equal pages"),
        ("proc/swaps", "Filename Type\n/dev/zram0 partition", "Filename Type\n/swap file", "swap is on"),
        (
            "sys/devices/system/cpu/vulnerabilities/mds",
            "Mitigation: on",
            "Vulnerable: no microcode",
            "to mds",
        ),
    ],
)
def test_departures_from_the_host_advice_are_named(tmp_path, path, advised, other, said):
    (tmp_path / path).parent.mkdir(parents=True)
    (tmp_path / path).write_text(f"{advised}\n")
    assert firecracker.hardening_gaps(tmp_path) == []
    (tmp_path / path).write_text(f"{other}\n")
    [found] = firecracker.hardening_gaps(tmp_path)
    assert said in found
