"""Confines a host process to one directory, with no network and no privileges."""

import os
import sys
from pathlib import Path

from outgate.base import linux
from outgate.runtime.spec import User

_PR_SET_DUMPABLE = 4


def enter_jail(root: Path, user: User, network: int) -> None:
    """Confine this process. `network` is the namespace to join. Python can import nothing afterwards."""
    capabilities = range(int(Path("/proc/sys/kernel/cap_last_cap").read_text()) + 1)
    if Path("/proc/self/setgroups").read_text().strip() == "allow":
        os.setgroups([])
    os.setns(network, os.CLONE_NEWNET)
    sys.meta_path.clear()  # or a late import would run a file of the cell's, or of its image, on the host
    os.chroot(root)
    os.chdir("/")
    for capability in capabilities:
        linux.prctl(linux.PR_CAPBSET_DROP, capability)
    os.setgid(user.gid)
    os.setuid(user.uid)
    linux.clear_capability_sets()
    linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
    linux.prctl(_PR_SET_DUMPABLE, 0)  # or another process of this user could trace it
