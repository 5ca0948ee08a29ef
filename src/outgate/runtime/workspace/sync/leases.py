"""Keeps a file from being changed under a process that uses it.

The kernel grants a lease only if no other process has the file open in a conflicting way, and holds back each
one that opens it until the lease ends.
"""

import errno
import fcntl
import os
import signal
import stat
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager

from outgate.runtime.files.safe_paths import FILE, opened
from outgate.runtime.workspace.apply.git_units import Role
from outgate.runtime.workspace.host_tree import HostTree, joined

LOCKED_BY_GIT = (Role.REF, Role.CHECKOUT)

_GENERAL_LOCKS = ("lock", ".lock", "LOCK", "lockfile", ".lockfile")


class InUse(OSError):
    def __init__(self) -> None:
        super().__init__(errno.EBUSY, "a process is using it")


def take_lease(descriptor: int, kind: int) -> None:
    """Raises InUse. Does nothing where no lease can be had, as on NFS or on another user's file."""
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # the usual signal would end this process
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, kind)
    except BlockingIOError:
        raise InUse from None
    except OSError:
        pass


def take_lock(descriptor: int) -> None:
    """Take the lock that `flock` takes, which needs no right to write. Raises InUse."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InUse from None
    except OSError:
        pass


@contextmanager
def locked(tree: HostTree, path: str, lease: int | None = None) -> Iterator[None]:
    """Hold a regular file's `flock` lock, and a lease if one is named. Raises InUse."""
    if not ((status := tree.status(path)) and stat.S_ISREG(status.st_mode)):
        yield
        return
    above, _, name = path.rpartition("/")
    with opened(name, FILE, tree.directory(above)) as file:
        if lease is not None:
            take_lease(file, lease)
        take_lock(file)
        yield


def leased(tree: HostTree, path: str, *, exclusive: bool) -> AbstractContextManager[None]:
    """Keep writers, or if `exclusive` all others, from a regular file. Raises InUse if there are some."""
    return locked(tree, path, fcntl.F_WRLCK if exclusive else fcntl.F_RDLCK)


def lock_files(path: str, neighbours: Collection[str]) -> tuple[str, ...]:
    """Return those of the names in `path`'s directory that are customary for a lock on it."""
    above, _, name = path.rpartition("/")
    stem = os.path.splitext(name)[0]
    if name in _GENERAL_LOCKS:
        return ()
    usual = {f"{name}.lock", f".{name}.lock", f"{name}-lock", f"{stem}.lock", f"{stem}.lck", *_GENERAL_LOCKS}
    return tuple(joined(above, each) for each in sorted(usual) if each in neighbours and each != name)
