"""Tells whether a run shares a directory live.

The kernel removes a cell's mount from a file that another process replaces. So while such a run lasts, no
other run may replace a protected file there, or two cells together could make it writable.
"""

import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from outgate.runtime.files import mounts

_LOCK = struct.Struct("hhqqi4x")  # struct flock
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY


@contextmanager
def announced(directory: Path) -> Iterator[None]:
    """Hold a read lock, which nothing can block, since a directory cannot be opened for writing."""
    with mounts.opened(directory, _DIRECTORY) as descriptor:
        with suppress(OSError):  # some network file systems lock no directory
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _LOCK.pack(fcntl.F_RDLCK, 0, 0, 0, 0))
        yield


def is_shared_live(directory: Path) -> bool:
    try:
        with mounts.opened(directory, _DIRECTORY) as descriptor:
            found = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, _LOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
    except OSError:
        return False
    return bool(_LOCK.unpack(found)[0] != fcntl.F_UNLCK)
