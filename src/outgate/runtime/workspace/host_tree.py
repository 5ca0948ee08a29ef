"""Reads and writes a host directory that other programs may change at any moment.

Every path is opened relative to the top, and no link is followed, so neither a cell's link nor a symlink race
leads outside it. A new entry is complete before it gets its name, and replaces only the entry that the caller
has seen. Nothing is written through an existing file, so its other hard links keep their content.
"""

import errno
import fcntl
import os
import signal
import stat
import struct
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from outgate.base.linux import call
from outgate.runtime.files.mount_table import mount_id
from outgate.runtime.files.safe_paths import DIRECTORY, FILE, opened
from outgate.runtime.workspace.change import Change, Kind
from outgate.runtime.workspace.content import PERMISSIONS, StillChanging, fingerprint

TEMPORARY = ".outgate-"  # starts the name of an entry that is on its way in or out
PRIVATE = f"{TEMPORARY}applying"  # a directory at the top, which a cell's copy hides

_OPENAT2 = 437
_RESOLVE_NO_XDEV, _RESOLVE_NO_SYMLINKS, _RESOLVE_BENEATH = 0x01, 0x04, 0x08
_NOREPLACE, _EXCHANGE = 1, 2
_LONGEST_LOOKUP, _LONGEST_NAME = 4000, 255
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_MOST_FLUSHED_SINGLY = 32
_ASIDE = ".from-cell"


def parent_of(path: str) -> str:
    return path.rpartition("/")[0]


def joined(directory: str, name: str) -> str:
    return f"{directory}/{name}" if directory else name


def aside_of(path: str, spare: int = 0) -> str:
    """Return a new name next to `path` for the cell's version, short enough for `spare` more bytes."""
    above, _, name = path.rpartition("/")
    ending = f"{_ASIDE}-{os.urandom(4).hex()}"
    while len(os.fsencode(name + ending)) + spare > _LONGEST_NAME:
        name = name[:-1]
    return joined(above, name + ending)


def is_same_entry(one: os.stat_result, other: os.stat_result) -> bool:
    """Whether two looks found the same content. The change time is ignored, since a rename sets it."""
    return all(
        getattr(one, key) == getattr(other, key) for key in ("st_ino", "st_mode", "st_size", "st_mtime_ns")
    )


def explain(error: OSError) -> str:
    if isinstance(error, StillChanging):
        return str(error.strerror)
    if error.errno in (errno.ENOTDIR, errno.ELOOP):
        return "its path leads through a link or a file"
    if error.errno == errno.EXDEV:
        return "another file system is mounted there on the host"
    return f"it could not be changed ({os.strerror(error.errno or errno.EIO)})"


class HostTree:
    def __init__(self, top: Path | str, *, cross_mounts: bool = False) -> None:
        """A copy does not show the mounts below its directory, so by default they cannot be entered."""
        self._top = os.open(top, DIRECTORY)
        status = os.fstat(self._top)
        self._owner = None if status.st_uid == os.geteuid() else (status.st_uid, status.st_gid)
        resolve = _RESOLVE_BENEATH | _RESOLVE_NO_SYMLINKS | (0 if cross_mounts else _RESOLVE_NO_XDEV)
        self._cross_mounts = cross_mounts
        self._how = struct.pack("QQQ", DIRECTORY | os.O_CLOEXEC, 0, resolve)
        self._current: tuple[str, int] | None = None  # the directory that was used last
        self._private: int | None = None
        self._writable = False
        self._closed_mode: int | None = None  # to restore, if that directory was read-only

    def close(self) -> None:
        self.leave()
        self.close_private()
        os.close(self._top)

    def open_private(self, beside: str) -> bool:
        """Make the private directory. Returns False if it cannot serve the path `beside`."""
        with suppress(OSError):
            while self._private is None:
                with suppress(FileExistsError):
                    self.make_directory(PRIVATE, 0o700)
                with suppress(FileNotFoundError):
                    private = self._open(os.fsencode(PRIVATE))
                    fcntl.flock(private, fcntl.LOCK_SH)  # so that another run's apply does not remove it
                    if os.fstat(private).st_nlink:
                        self._private = private
                    else:
                        os.close(private)
                if not os.fstat(self._top).st_nlink:
                    return False
            return self._volume(self._private) == self._volume(self.directory(parent_of(beside)))
        return False

    def _volume(self, directory: int) -> tuple[int, int | None]:
        """Return what two directories must share for a rename. A bind mount has its source's device."""
        return os.fstat(directory).st_dev, mount_id(directory) if self._cross_mounts else None

    def close_private(self) -> None:
        if (private := self._private) is not None:
            self._private = None
            with suppress(OSError):
                fcntl.flock(private, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self.remove_directory(PRIVATE)
            os.close(private)

    def leave(self) -> None:
        """Forget the open directory, so that the next call sees renames that happened meanwhile."""
        if self._current:
            if self._closed_mode is not None:
                with suppress(OSError):
                    os.fchmod(self._current[1], self._closed_mode)
            os.close(self._current[1])
        self._current, self._writable, self._closed_mode = None, False, None

    def directory(self, path: str) -> int:
        """Return a descriptor that is valid until another directory is used."""
        if path == PRIVATE and self._private is not None:
            return self._private
        if self._current is None or self._current[0] != path:
            self.leave()
            self._current = path, self._open(os.fsencode(path or "."))
        return self._current[1]

    def _open(self, path: bytes) -> int:
        descriptor = self._top
        while path:  # in pieces, since a tree can be deeper than the longest path that the kernel takes
            end = len(path) if len(path) <= _LONGEST_LOOKUP else path.rfind(b"/", 0, _LONGEST_LOOKUP)
            above = descriptor
            try:
                descriptor = call("syscall", _OPENAT2, above, path[:end], self._how, len(self._how))
            finally:
                if above != self._top:
                    os.close(above)
            path = path[end + 1 :]
        return descriptor

    def _to_read(self, path: str) -> tuple[int, str]:
        above, _, name = path.rpartition("/")
        return self.directory(above), name or "."

    def to_write(self, path: str) -> tuple[int, str]:
        """Return the directory and name of `path`. A read-only directory is writable until it is left."""
        directory, name = self._to_read(path)
        if not self._writable and directory != self._private:
            self._writable = True
            if not (mode := stat.S_IMODE(os.fstat(directory).st_mode)) & stat.S_IWUSR:
                with suppress(PermissionError):
                    os.fchmod(directory, mode | stat.S_IWUSR)
                    self._closed_mode = mode
        return directory, name

    def status(self, path: str) -> os.stat_result | None:
        """Return None if the path is missing, or leads through a link or a file."""
        try:
            directory, name = self._to_read(path)
            return os.lstat(name, dir_fd=directory)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                return None
            raise

    def names(self, path: str) -> list[str]:
        return sorted(name for name in os.listdir(self.directory(path)) if not name.startswith(TEMPORARY))

    def entry(self, path: str, status: os.stat_result | None) -> Change:
        """Describe what the host has at `path`."""
        if status is None:
            return Change(path, Kind.REMOVAL)
        if stat.S_ISLNK(status.st_mode):
            directory, name = self._to_read(path)
            return Change.of(path, status, target=os.readlink(name, dir_fd=directory))
        return Change.of(path, status, open=partial(self._open_file, path))

    def _open_file(self, path: str) -> BinaryIO:
        directory, name = self._to_read(path)
        descriptor = os.open(name, FILE, dir_fd=directory)
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise StillChanging
        return open(descriptor, "rb")

    def read(self, path: str, limit: int) -> bytes:
        """Return the start of a regular file, or nothing if there is none that can be read."""
        with suppress(OSError):
            if (status := self.status(path)) and stat.S_ISREG(status.st_mode):
                with self._open_file(path) as file:
                    return file.read(min(limit, status.st_size))
        return b""

    def is_open_for_writing(self, path: str) -> bool:
        """Whether some process has the file open for writing, in which case the kernel refuses a lease."""
        try:
            with self._open_file(path) as file:
                # A writer that arrives during the lease causes a signal. The usual one would end us.
                fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def write(self, change: Change, path: str, owner: tuple[int, int] | None = None) -> str:
        """Create a file or link at the unused `path`, and return the fingerprint of what was written."""
        directory, name = self.to_write(path)
        try:
            if change.kind is Kind.LINK:
                os.symlink(change.target, name, dir_fd=directory)
                written = fingerprint(change)
            else:
                with opened(name, _NEW_FILE, directory, 0o600) as file:
                    written = fingerprint(change, file)
                    os.fchmod(file, change.mode & PERMISSIONS)
            if change.mtime_ns:
                os.utime(name, ns=(change.mtime_ns,) * 2, dir_fd=directory, follow_symlinks=False)
            self._give(directory, name, owner)
        except BaseException as error:
            if not isinstance(error, FileExistsError):
                self.unlink(path)
            raise
        return written

    def flush(self, paths: Collection[str]) -> None:
        """Write these files to the disk. For many, one flush of their file system is the cheaper way."""
        flushed: set[int] = set()
        for path in paths:
            if (status := self.status(path)) is None or not stat.S_ISREG(status.st_mode):
                continue
            if len(paths) <= _MOST_FLUSHED_SINGLY and status.st_mode & stat.S_IRUSR:
                with self._open_file(path) as file:
                    os.fsync(file)
            elif status.st_dev not in flushed:
                flushed.add(status.st_dev)
                call("syncfs", self.directory(parent_of(path)))

    def _give(self, directory: int, name: str, owner: tuple[int, int] | None) -> None:
        if owner is None and (owner := self._owner) and os.fstat(directory).st_mode & stat.S_ISGID:
            owner = owner[0], -1
        if owner:
            try:
                os.chown(name, *owner, dir_fd=directory, follow_symlinks=False)
            except OSError as error:  # only root can give files away
                if error.errno not in (errno.EPERM, errno.EINVAL):
                    raise

    def inherit_group(self, temporary: str, path: str) -> None:
        """Give an entry in the private directory the group that it would get if it were made at `path`."""
        if (above := os.fstat(self.directory(parent_of(path)))).st_mode & stat.S_ISGID:
            self._give(*self.to_write(temporary), (-1, above.st_gid))

    def make_directory(self, path: str, mode: int, owner: tuple[int, int] | None = None) -> None:
        """Create a directory that its owner can use. `set_mode` gives it its final mode."""
        directory, name = self.to_write(path)
        os.mkdir(name, mode & PERMISSIONS | stat.S_IRWXU, dir_fd=directory)
        self._give(directory, name, owner)

    def set_mode(self, path: str, mode: int, mtime_ns: int = 0) -> os.stat_result:
        """Set a directory's permissions. It keeps the setgid and sticky bits that it has on the host."""
        self.leave()
        directory = self.directory(path)
        os.fchmod(directory, mode & PERMISSIONS | stat.S_IMODE(os.fstat(directory).st_mode) & ~PERMISSIONS)
        if mtime_ns:
            os.utime(directory, ns=(mtime_ns, mtime_ns))
        return os.fstat(directory)

    def remove_directory(self, path: str) -> None:
        directory, name = self.to_write(path)
        os.rmdir(name, dir_fd=directory)

    def unlink(self, path: str) -> None:
        with suppress(FileNotFoundError):
            directory, name = self.to_write(path)
            os.unlink(name, dir_fd=directory)

    def rename(self, source: str, path: str) -> None:
        """Rename an entry within its directory, or to or from the private one.

        Raises StillChanging if `path` exists.
        """
        try:
            if not self._rename(source, path, _NOREPLACE):
                if self.status(path):
                    raise StillChanging
                self._rename(source, path, 0)
        except FileExistsError:
            raise StillChanging from None

    def exchange(self, temporary: str, path: str, expected: os.stat_result) -> None:
        """Put `temporary` at `path`, and the entry that was there at `temporary`.

        Raises StillChanging, with both back in their places, if that entry is not the `expected` one.
        """
        self._expect(path, expected)
        self._exchange(temporary, path)
        try:
            self._expect(temporary, expected)  # the host may have saved the file just before the exchange
            if stat.S_ISREG(expected.st_mode) and self.is_open_for_writing(temporary):
                raise StillChanging
        except StillChanging:
            self._exchange(temporary, path)
            raise

    def take_out(self, path: str, temporary: str, expected: os.stat_result) -> None:
        """Rename `path` to `temporary`. Raises StillChanging if it is not the `expected` entry."""
        self._expect(path, expected)
        self.rename(path, temporary)
        try:
            self._expect(temporary, expected)
        except StillChanging:
            self.rename(temporary, path)
            raise

    def _expect(self, path: str, expected: os.stat_result) -> None:
        if not ((status := self.status(path)) and is_same_entry(status, expected)):
            raise StillChanging

    def _exchange(self, temporary: str, path: str) -> None:
        if not self._rename(temporary, path, _EXCHANGE):
            self._rename(path, spare := f"{temporary}-old", 0)
            self._rename(temporary, path, 0)
            self._rename(spare, temporary, 0)

    def _rename(self, source: str, path: str, flags: int) -> bool:
        """Return False if the file system lacks the flag, as NFS does."""
        (origin, old), (directory, name) = self.to_write(source), self.to_write(path)
        try:
            call("renameat2", origin, os.fsencode(old), directory, os.fsencode(name), flags)
        except OSError as error:
            if not flags or error.errno != errno.EINVAL:
                raise
            return False
        return True
