"""Finds the process that `--pid` names. It is held by descriptors, because a PID can be reused."""

import errno
import os
import select
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from outgate.base.errors import OutgateError
from outgate.base.linux import pidfd_open
from outgate.base.text import printable


@dataclass(frozen=True)
class Sandbox:
    pid: int
    name: str  # as the process calls itself
    exited: int  # a pidfd: readable once the process has ended
    network: int

    @classmethod
    def find(cls, pid: int, held: ExitStack) -> Self:
        """Open the process and its network namespace. `held` closes the descriptors. Raises OutgateError."""
        try:
            exited = pidfd_open(pid)
            held.callback(os.close, exited)
            # /proc may belong to another PID namespace than ours.
            there = Path(f"/proc/self/fdinfo/{exited}").read_text().partition("\nPid:")[2].split()[0]
            network = os.open(f"/proc/{there}/ns/net", os.O_RDONLY)
            held.callback(os.close, network)
            name = Path(f"/proc/{there}/comm").read_bytes().decode(errors="replace").removesuffix("\n")
            # If the process is still alive, its PID was not reused, so the namespace that we opened is its
            # own.
            if select.select([exited], [], [], 0)[0]:
                raise ProcessLookupError
        except PermissionError:
            raise not_ours(pid) from None
        except OSError as error:
            if error.errno not in (None, errno.ESRCH, errno.ENOENT, errno.EINVAL):
                raise
            raise OutgateError(
                f"No process {pid} is running; give the sandbox's first process, by the host's PID for it."
            ) from None
        if _is_hosts(network):
            raise OutgateError(
                f"Process {pid} is in the host's own network; "
                "give the PID of a process inside a sandbox that was started with no network."
            )
        return cls(pid, printable(name), exited, network)


def not_ours(pid: int) -> OutgateError:
    return OutgateError(
        f"This user may not change the network of process {pid}; run as root, or as the user who started it."
    )


def _is_hosts(network: int) -> bool:
    for process in ("self", "1"):
        with suppress(OSError):  # an ordinary user can neither look at init's nor change it
            if os.path.samestat(os.fstat(network), os.stat(f"/proc/{process}/ns/net")):
                return True
    return False
