"""The interface to a virtual machine monitor. The microVM runtimes differ only in how they launch."""

import socket
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from outgate.runtime.backend import Unavailable
from outgate.runtime.spec import User


class Boot(NamedTuple):
    kernel: Path
    initrd: Path
    arguments: str  # for the kernel, with its console on the first serial port; a launcher may add to them
    memory_mib: int
    cpus: int


class Disk(NamedTuple):
    """A raw disk image. The guest tells its disks apart by itself, so their order does not matter."""

    path: Path
    writable: bool


class Machine(NamedTuple):
    id: str
    boot: Boot
    disks: tuple[Disk, ...]
    directory: Path  # in memory; holds the files of `boot` and `disks`, some as mounts, and nothing else
    user: User  # who the monitor runs as; those files are open to it
    tap: str  # in the gateway namespace, which is the caller's network namespace
    mac: str  # the guest's
    network: int  # a descriptor of the cell's network namespace, which has no device
    console: int  # for the serial console and the monitor's own messages
    kvm: bool  # False only for a launcher that emulates


class Monitor(NamedTuple):
    pid: int  # a child of the caller's, which ends when the guest resets
    channel: socket.socket  # connected to the guest's init, or listening for it


class Launcher(Protocol):
    emulates: bool  # it can do without KVM
    channel: Literal["port", "vsock"]  # a virtio serial port, or a connection to the host's `wire.VSOCK_PORT`

    def unavailable(self) -> Unavailable | None:
        """Return a missing requirement other than KVM and an image, or None. This starts no program."""

    def trial(self, boot: Boot, directory: Path) -> list[str]:
        """Return a command that boots a trusted guest on KVM, with only a console, which goes to stdout."""

    def start(self, machine: Machine) -> Monitor:
        """Start the monitor. Raises CannotStart.

        This runs in the reaper, under the cell's limits, in a private mount namespace and with full
        privileges. Whatever it starts ends with the reaper.
        """


def last_complaint(console: str) -> str:
    """Return the last line that may say why a monitor ended. Firecracker's final line has only a status."""
    lines = [line for line in console.strip().splitlines() if "] Firecracker exiting " not in line]
    return lines[-1] if lines else ""
