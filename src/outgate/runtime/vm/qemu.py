"""Launches a microVM with QEMU, on KVM or in software.

QEMU has no privilege, no monitor, and only the devices named here. It runs in a network namespace with no
device, and in a root that holds itself, its libraries, its firmware and the machine's files.
"""

import fcntl
import os
import re
import socket
import stat
import struct
import subprocess
from functools import partial
from pathlib import Path
from typing import Literal

from outgate.base import linux
from outgate.runtime.backend import Unavailable
from outgate.runtime.backends import kernel, requirements
from outgate.runtime.files import mounts
from outgate.runtime.namespaces import is_host_root
from outgate.runtime.vm.jail import enter_jail
from outgate.runtime.vm.launcher import Boot, Machine, Monitor

_PROGRAM = "qemu-system-x86_64"
_KVM = "/dev/kvm"
_SANDBOX = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"
_EMULATED_CPU = "max,la57=off,svm=off,erms=off"  # with ERMS, memory is copied a byte at a time
_LIBRARIES = ("lib", "lib64", "usr/lib", "usr/lib64", "etc/ld.so.cache")
_BESIDE_PROGRAM = ("lib", "lib64", "share/qemu", "share/seabios")
_TUNSETIFF, _TAP_WITH_OFFLOADS = 0x400454CA, 0x0002 | 0x1000 | 0x4000


class Qemu:
    emulates = True
    channel: Literal["port", "vsock"] = "port"  # vsock would need /dev/vhost-vsock, and a host-wide address

    def unavailable(self) -> Unavailable | None:
        return requirements.programs(_PROGRAM)

    def trial(self, boot: Boot, directory: Path) -> list[str]:
        return _command(boot, kvm=True)

    def start(self, machine: Machine) -> Monitor:
        ours, theirs = socket.socketpair()
        with theirs, open("/dev/net/tun", "r+b", buffering=0) as tap:
            fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", machine.tap.encode(), _TAP_WITH_OFFLOADS))
            command = _command(machine.boot, kvm=machine.kvm) + _devices(
                machine, tap.fileno(), theirs.fileno()
            )
            self._process = subprocess.Popen(
                command,
                env={},
                stdin=subprocess.DEVNULL,
                stdout=machine.console,
                stderr=machine.console,
                pass_fds=(tap.fileno(), theirs.fileno()),
                preexec_fn=partial(enter_jail, _populate_jail(machine), machine.user, machine.network),
            )
        return Monitor(self._process.pid, ours)


def _command(boot: Boot, *, kvm: bool) -> list[str]:
    return [
        str(requirements.path(_PROGRAM)),
        *("-nodefaults", "-no-user-config", "-display", "none", "-no-reboot", "-sandbox", _SANDBOX),
        *("-machine", "microvm,pcie=off,usb=off,rtc=on,mem-merge=off,dump-guest-core=off"),
        # Turn off nested virtualisation.
        *("-accel", "kvm" if kvm else "tcg,tb-size=64"),
        *("-cpu", "host,vmx=off,svm=off" if kvm else _EMULATED_CPU),
        *("-m", str(boot.memory_mib), "-smp", str(boot.cpus), "-serial", "stdio"),
        *("-kernel", str(boot.kernel), "-initrd", str(boot.initrd)),
        *("-append", boot.arguments if kvm else f"{boot.arguments} {_emulated_clock()} mitigations=off"),
    ]


def _devices(machine: Machine, tap: int, channel: int) -> list[str]:
    options = [
        *("-global", "virtio-mmio.force-legacy=off", "-device", "virtio-rng-device"),
        *(
            "-netdev",
            f"tap,id=gateway,fd={tap}",
            "-device",
            f"virtio-net-device,netdev=gateway,mac={machine.mac}",
        ),
        *("-chardev", f"socket,id=init,fd={channel}", "-device", "virtio-serial-device,max_ports=2"),
        *("-device", "virtserialport,chardev=init"),
    ]
    for number, disk in enumerate(machine.disks):
        access = "cache=unsafe,werror=report" if disk.writable else "readonly=on"
        options += [
            "-drive",
            f"if=none,id=disk{number},format=raw,file={disk.path},file.locking=off,{access}",
        ]
        options += ["-device", f"virtio-blk-device,drive=disk{number}"]
    return options


def _emulated_clock() -> str:
    """Return the clock rate for an emulated guest, which cannot measure it on a busy host."""
    with open("/proc/cpuinfo") as file:
        found = re.search(r"(?m)^bogomips\s*: ([\d.]+)", file.read(16384))  # which is twice that rate
    return f"tsc_early_khz={round(float(found[1]) * 500)} tsc=reliable no_timer_check" if found else ""


def _populate_jail(machine: Machine) -> Path:
    root, program = machine.directory.with_name("qemu"), requirements.path(_PROGRAM)
    root.mkdir()
    mounts.mount_memory(root)
    shown = [
        *(Path("/", name) for name in _LIBRARIES),
        *(program.parents[1] / each for each in _BESIDE_PROGRAM),
    ]
    for path in dict.fromkeys([*filter(Path.exists, shown), program, machine.directory]):
        place = root / path.relative_to("/")
        place.parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink():
            place.symlink_to(path.readlink())
            continue
        place.mkdir(exist_ok=True) if path.is_dir() else place.touch()
        mounts.bind(path, place, writable=path == machine.directory)
    if machine.kvm:
        _add_kvm(root, machine)
    mounts.make_read_only(root)
    return root


def _add_kvm(root: Path, machine: Machine) -> None:
    node = root / _KVM[1:]
    node.touch()
    if not is_host_root():
        kernel.bind(_KVM, node)
        return
    # Root's cell runs as an id that cannot open the host's device node.
    (devices := root.with_name("devices")).mkdir()
    linux.call("mount", b"tmpfs", os.fsencode(devices), b"tmpfs", 0, b"mode=700")
    os.mknod(devices / "kvm", stat.S_IFCHR | 0o600, os.stat(_KVM).st_rdev)
    os.chown(devices / "kvm", *machine.user)
    kernel.bind(devices / "kvm", node)
