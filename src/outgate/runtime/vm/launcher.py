"""What a virtual machine monitor must offer. The launch is all that differs between the microVM runtimes."""

import socket
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from outgate.runtime.backends.base import Unavailable
from outgate.runtime.spec import User


class Boot(NamedTuple):
    kernel: Path
    initrd: Path
    arguments: str  # for the kernel, with its console on the first serial port; a launcher may add to them
    memory_mib: int
    cpus: int


class Disk(NamedTuple):
    """Raw. The guest tells its disks apart by itself, so their order does not matter."""

    path: Path
    writable: bool


class Machine(NamedTuple):
    id: str
    boot: Boot
    disks: tuple[Disk, ...]
    directory: Path  # in memory; holds the files of `boot` and `disks`, some as mounts, and nothing else
    user: User  # who the monitor runs as; those files are open to it
    tap: str  # in the porch, which is the caller's network namespace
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

    def unfit(self) -> Unavailable | None:
        """What it lacks, other than KVM and an image. Starts nothing."""

    def trial(self, boot: Boot, directory: Path) -> list[str]:
        """A command that boots on KVM with no device but the console, on stdout. Its guest is trusted."""

    def start(self, machine: Machine) -> Monitor:
        """Called in the warden: under the cell's limits, with mounts of its own, and with all privileges.

        Whatever it starts ends with the warden. Raises CannotStart.
        """


def last_complaint(console: str) -> str:
    """The last line that may say why a monitor ended. Firecracker's very last has only its status."""
    lines = [line for line in console.strip().splitlines() if "] Firecracker exiting " not in line]
    return lines[-1] if lines else ""
