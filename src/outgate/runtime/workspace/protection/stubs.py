"""Creates placeholders for protected paths that do not exist, since only an existing path can be mounted
over.

A placeholder is blank and has the sticky bit, so any run can recognise one. Every run that relies on one
holds a shared lock on it, and only the last removes it: removing a mount point would remove the mount in
every other cell too.
"""

import errno
import fcntl
import os
import stat
import time
from contextlib import suppress
from pathlib import Path

from outgate.runtime.files import mounts

SAME_DIRECTORY = b"./\n"  # git gives up on an empty `commondir`
# Git ignores this file in a cell's copy of a placeholder, and so `git clean` does not try to remove that.
FILLER = ".outgate-placeholder"
_TRIES = 200


def hold(path: Path, content: bytes | None) -> int | None:
    """Make a file with `content`, or else a directory, unless `path` exists. Returns a placeholder's lock."""
    with mounts.opened(path.parent) as parent:
        for _ in range(_TRIES):
            with suppress(FileExistsError):
                _make(parent, path.name, content)
            with suppress(FileNotFoundError, BlockingIOError):  # another run is just removing it
                if not is_marked(os.lstat(path.name, dir_fd=parent)):
                    return None
                return _lock(parent, path.name, fcntl.LOCK_SH)
            time.sleep(0.01)
    raise OSError(errno.EBUSY, "another process keeps it locked", path)


def remove(path: str) -> None:
    """Remove a placeholder, unless another run holds it or it has been put to real use."""
    name = Path(path).name
    with suppress(OSError), mounts.opened(Path(path).parent) as parent:
        if not is_marked(status := os.lstat(name, dir_fd=parent)):
            return
        lock = _lock(parent, name, fcntl.LOCK_EX)
        try:
            if stat.S_ISDIR(status.st_mode) and os.listdir(lock):
                os.fchmod(lock, stat.S_IMODE(status.st_mode) & ~stat.S_ISVTX)
            elif stat.S_ISDIR(status.st_mode):
                os.rmdir(name, dir_fd=parent)
            elif os.read(lock, len(SAME_DIRECTORY) + 1) in (b"", SAME_DIRECTORY):
                os.unlink(name, dir_fd=parent)
        finally:
            os.close(lock)


def is_marked(status: os.stat_result) -> bool:
    return bool(status.st_mode & stat.S_ISVTX) and stat.S_IFMT(status.st_mode) in (stat.S_IFDIR, stat.S_IFREG)


def _make(parent: int, name: str, content: bytes | None) -> None:
    if content is None:
        os.mkdir(name, 0o1755, dir_fd=parent)
    else:
        with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o1644, dir_fd=parent), "wb") as file:
            file.write(content)
    owner = os.fstat(parent)
    with suppress(OSError):  # an ordinary user cannot change a file's owner
        os.chown(name, owner.st_uid, owner.st_gid, dir_fd=parent, follow_symlinks=False)


def _lock(parent: int, name: str, kind: int) -> int:
    lock = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
    try:
        fcntl.flock(lock, kind | fcntl.LOCK_NB)
        if not os.path.samestat(os.fstat(lock), os.lstat(name, dir_fd=parent)):
            raise FileNotFoundError(name)
    except OSError:
        os.close(lock)
        raise
    return lock
