"""Lists a directory again only if it has changed, so that several walks cost little more than one.

Adding, removing or renaming an entry sets the directory's ctime, as does a change of its permissions, and no
process can set a ctime back. A listing is reused only on a file system that is known to work this way.
"""

import os
import time
from collections.abc import Sequence
from typing import NamedTuple

from outgate.runtime.files.mount_table import mount_id, read_mounts
from outgate.runtime.files.safe_paths import DIRECTORY

# On these, a directory's link count is also never 2 while it has a subdirectory.
_RELIABLE = frozenset(("ext2", "ext3", "ext4", "xfs", "btrfs", "tmpfs"))
# A second change within one tick of a file system's clock leaves the ctime as it is. The longest is a second.
_SETTLED_NS = 2_000_000_000

type _Stamp = tuple[int, int, int]


class Entries(NamedTuple):
    subdirectories: Sequence[str]  # a link to a directory is none
    joined: str  # the other names with slashes between them, which takes a fraction of a list's memory

    @property
    def files(self) -> list[str]:
        """The names of everything but directories."""
        return self.joined.split("/") if self.joined else []


class Listings:
    def __init__(self) -> None:
        self._known: dict[str, tuple[_Stamp, Entries]] = {}
        self._reliable: dict[int, bool] = {}  # by device

    def of(self, directory: str) -> Entries:
        """Return what a directory holds now. Raises OSError, also if it is a link."""
        if known := self._known.get(directory):
            if _stamp(os.lstat(directory)) == known[0]:
                return known[1]
            self._known.pop(directory, None)
        descriptor = os.open(directory, DIRECTORY)
        try:
            # The status is read first, so a change during the listing makes it differ next time.
            settled_ns, status = time.time_ns() - _SETTLED_NS, os.fstat(descriptor)
            is_reliable = self._is_reliable(status.st_dev, descriptor)
            entries = _read(descriptor, is_leaf=is_reliable and status.st_nlink == 2)
        finally:
            os.close(descriptor)
        if is_reliable and status.st_ctime_ns < settled_ns:
            self._known[directory] = _stamp(status), entries
        return entries

    def _is_reliable(self, device: int, descriptor: int) -> bool:
        if device not in self._reliable:
            number = mount_id(descriptor)
            self._reliable[device] = any(it.number == number and it.kind in _RELIABLE for it in read_mounts())
        return self._reliable[device]


def _read(descriptor: int, *, is_leaf: bool) -> Entries:
    if is_leaf:  # most directories are, and names alone are quicker to list
        return Entries((), "/".join(os.listdir(descriptor)))
    subdirectories, files = list[str](), list[str]()
    with os.scandir(descriptor) as entries:
        for entry in entries:
            (subdirectories if entry.is_dir(follow_symlinks=False) else files).append(entry.name)
    return Entries(subdirectories, "/".join(files))


def _stamp(status: os.stat_result) -> _Stamp:
    return status.st_dev, status.st_ino, status.st_ctime_ns
