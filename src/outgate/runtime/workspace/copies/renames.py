"""Lets a cell rename a directory that its copy took from the host, by rebuilding it in the upper layer.

overlayfs refuses such a rename with EXDEV unless it may record a redirect. An ordinary user's mount may not,
and a redirect would tie the cell's directory to a host path that is removed when the change is applied.
"""

import errno
import fcntl
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from outgate.runtime.files import mounts
from outgate.runtime.files.safe_paths import DIRECTORY, opened

_NO_XDEV, _NO_LINKS, _BENEATH = 0x01, 0x04, 0x08

type Replaced = Callable[[int, int], None]  # is given an old directory and the one that takes its place


@contextmanager
def paused(upper: Path) -> Iterator[None]:
    """Keep the helper from working on a copy, so that its upper directory can be read in a whole state."""
    with mounts.opened(upper, DIRECTORY) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def make_movable(parent: int, name: str, replaced: Replaced) -> None:
    """Rebuild a directory of an overlay in its upper layer, unless it is only there already.

    Everything is copied up first, so a full disk or a mount point stops this before anything has moved. After
    that each entry is only renamed, so after a power cut it is under one of the directory's two names.
    """
    spare = f"{os.fsdecode(os.fsencode(name)[:200])}.outgate-moving-{os.urandom(4).hex()}"
    if not _copy_up(parent, name):
        return
    try:
        os.rename(name, spare, src_dir_fd=parent, dst_dir_fd=parent)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
    try:
        if _exists(parent, name):
            _move(parent, name, parent, spare, replaced)
    finally:
        _move(parent, spare, parent, name, replaced)


def _exists(parent: int, name: str) -> bool:
    return os.access(name, os.F_OK, dir_fd=parent, follow_symlinks=False)


def _copy_up(parent: int, name: str) -> bool:
    """Copy an entry and all below it to the upper layer. Return whether it may be a merged directory."""
    # This refuses a mount point, such as the cover of a hidden path, which the kernel would not move.
    entry = mounts.open_below(parent, name, os.O_PATH | os.O_NOFOLLOW, _NO_XDEV | _NO_LINKS | _BENEATH)
    try:
        status = os.fstat(entry)
        os.utime(name, ns=(status.st_atime_ns, status.st_mtime_ns), dir_fd=parent, follow_symlinks=False)
        # overlayfs gives a merged directory one link. So does Btrfs to every directory.
        if not stat.S_ISDIR(status.st_mode) or os.fstat(entry).st_nlink > 1:
            return False
        with opened(".", DIRECTORY, entry) as directory:
            for each in os.listdir(directory):
                with suppress(FileNotFoundError):
                    _copy_up(directory, each)
        return True
    finally:
        os.close(entry)


def _move(source: int, name: str, target: int, new_name: str, replaced: Replaced) -> None:
    """Rename an entry. A directory that cannot be renamed is moved entry by entry."""
    try:
        os.rename(name, new_name, src_dir_fd=source, dst_dir_fd=target)
        return
    except FileNotFoundError:
        return
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.ENOTEMPTY):
            raise
    with suppress(FileExistsError):
        os.mkdir(new_name, 0o700, dir_fd=target)
    with opened(name, DIRECTORY, source) as old, opened(new_name, DIRECTORY, target) as new:
        status = os.fstat(old)
        os.fchown(new, status.st_uid, status.st_gid)
        for attribute in os.listxattr(old):
            with suppress(OSError):
                os.setxattr(new, attribute, os.getxattr(old, attribute))
        os.fchmod(new, stat.S_IMODE(status.st_mode))
        for each in os.listdir(old):
            _move(old, each, new, each, replaced)
        os.utime(new, ns=(status.st_atime_ns, status.st_mtime_ns))
        replaced(old, new)
        os.rmdir(name, dir_fd=source)
