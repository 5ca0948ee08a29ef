"""Writes the changes that a guest reports into the cell's workspace. Every frame is treated as hostile.

That workspace is a copy, except in `live` mode. From a copy the changes reach the host as any cell's do,
through `workspace.apply`, which screens them and finds the conflicts.

This code runs in the host agent, inside the rootfs and as the cell's user, so the host's kernel refuses
whatever it would refuse any other cell. No link is followed, and a file is renamed into place only once it is
complete. Bytes and entries are bounded by what the guest's disks can hold.

Three rules prevent data loss. In `live` mode, a file that differs from the one that the guest was given was
changed by someone else, and is left alone. So is a file that could not be read, since the guest saw it empty.
Once a file could not be taken, no file is removed, since it may only have been moved.
"""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import PurePosixPath

from outgate.runtime.files.safe_paths import DIRECTORY, directory_beneath, opened
from outgate.runtime.vm.guest import wire
from outgate.runtime.vm.guest.wire import ProtocolError
from outgate.runtime.vm.layout import Layout
from outgate.runtime.vm.packing import Stamp
from outgate.runtime.workspace.apply.steps import CHANGED
from outgate.runtime.workspace.content import PERMISSIONS
from outgate.runtime.workspace.host_tree import TEMPORARY, aside_of, explain

NOT_COPIED = "it could not be read on the host, so the cell had an empty file"
PROTECTED = "it would change a protected path"

_MOST_REFUSALS = 100
_MOST_CLOSED = 32 << 20  # characters, in the paths of directories whose mode is set at the end
_LONGEST_PATH = 4096
_LONGEST_FILE = 1 << 44


class _Refused(Exception):
    """A change was not applied. The message says why."""


class _SetAside(_Refused):
    """The cell's version is kept under another name."""


class ChangeApplier:
    def __init__(
        self,
        workspace: str,
        layout: Layout,
        given: dict[str, Stamp],
        size: int,
        files: int,
        *,
        is_copy: bool = False,
    ) -> None:
        """`size` and `files` are the bytes and files that the guest had space to add."""
        self.refused: dict[str, str] = {}
        self._is_copy = is_copy
        self._workspace, self._layout, self._given = workspace, layout, given
        self._top = os.open(workspace or "/", DIRECTORY)
        self._bytes = size + sum(stamp.size for stamp in given.values())
        self._entries = files + 2 * len(given)
        self._scratch = TEMPORARY + os.urandom(8).hex()
        self._modes: dict[str, int] = {}  # of read-only directories, which stay open to us until the end
        self._closed = 0
        self._short = False  # whether a file could not be taken
        self._undo = ExitStack()  # cleans up the current entry
        self._file: tuple[int, int, str, int] | None = None  # with its directory, path and time

    def take(self, kind: int, payload: bytes) -> None:
        """Apply one frame. Raises ProtocolError if no further frame may be applied."""
        if kind in (wire.BYTES, wire.HOLE, wire.SEAL):
            self._spend(size=len(payload))
            if self._file:
                with self._refusing(self._file[2], wire.FILE):
                    self._go_on(kind, payload, *self._file)
            return
        if not wire.DIRECTORY <= kind <= wire.UNREADABLE or len(payload) < wire.ENTRY.size or self._file:
            raise ProtocolError("it sent a frame out of turn")
        mode, time = wire.ENTRY.unpack_from(payload)
        path, _, target = os.fsdecode(payload[wire.ENTRY.size :]).partition("\0")
        if {"", ".", ".."} & set(path.split("/")) or "\0" in target:
            raise ProtocolError("it named a path outside its workspace")
        self._spend(entries=1)
        with self._refusing(path, kind):
            if kind == wire.UNREADABLE or len(path) > _LONGEST_PATH:
                raise _Refused("it could not be read in the microVM")
            self._begin(kind, path, mode, time, target)

    def finish(self) -> None:
        self._drop()
        for path, mode in sorted(self._modes.items(), reverse=True):
            self._set_mode(path, mode)

    def _set_mode(self, path: str, mode: int) -> None:
        with suppress(OSError), directory_beneath(self._top, PurePosixPath(path)) as directory:
            os.fchmod(directory, mode)

    def _close_later(self, path: str, mode: int) -> None:
        self._closed += len(path)
        if self._closed > _MOST_CLOSED:
            raise ProtocolError("it sent too many read-only directories")
        self._modes[path] = mode

    def _spend(self, *, size: int = 0, entries: int = 0) -> None:
        self._bytes -= size
        self._entries -= entries
        if self._bytes < 0 or self._entries < 0:
            raise ProtocolError("it sent more than its disks can hold")

    @contextmanager
    def _refusing(self, path: str, kind: int) -> Iterator[None]:
        try:
            yield
        except (OSError, _Refused) as error:
            self._drop()
            self._short |= kind not in (wire.DIRECTORY, wire.REMOVE) and not isinstance(error, _SetAside)
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise ProtocolError("the workspace is full") from None
            if len(self.refused) < _MOST_REFUSALS:
                shown = path if path.isprintable() else ascii(path)[1:-1]
                self.refused[shown[:_LONGEST_PATH]] = _why(error)
        if not self._file:
            self._drop()

    def _drop(self) -> None:
        self._file = None
        with suppress(OSError):
            self._undo.close()

    def _begin(self, kind: int, path: str, mode: int, time: int, target: str) -> None:
        above, _, name = path.rpartition("/")
        given = self._given.get(path)
        if kind == wire.DIRECTORY and given and given.mode == mode:
            return
        if not self._layout.is_writable(f"{self._workspace}/{path}"):
            raise _Refused(PROTECTED)
        try:
            directory = self._undo.enter_context(directory_beneath(self._top, PurePosixPath(above)))
        except FileNotFoundError:
            if kind == wire.REMOVE:
                return
            self._remake(PurePosixPath(above))
            directory = self._undo.enter_context(directory_beneath(self._top, PurePosixPath(above)))
        if kind == wire.FILE and self._is_mounted(path):
            staged = os.open("/tmp", os.O_RDWR | os.O_TMPFILE, mode & PERMISSIONS)
            self._undo.callback(os.close, staged)
            self._file = staged, directory, path, time
            return
        self._keep_open(above, directory)
        if kind == wire.DIRECTORY:
            with suppress(FileExistsError):
                os.mkdir(name, 0o700, dir_fd=directory)
            if not stat.S_ISDIR(now := os.lstat(name, dir_fd=directory).st_mode):
                raise _Refused(CHANGED)
            self._modes.pop(path, None)
            change = self._set_mode if mode & stat.S_IRWXU == stat.S_IRWXU else self._close_later
            change(path, mode & PERMISSIONS | now & stat.S_ISGID)
        elif kind == wire.REMOVE:
            self._remove(directory, name, path)
        else:
            self._undo.callback(os.unlink, self._scratch, dir_fd=directory)
            if kind == wire.FILE:
                flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                file = os.open(self._scratch, flags, mode & PERMISSIONS, dir_fd=directory)
                self._undo.callback(os.close, file)
                self._file = file, directory, path, time
                return
            if kind == wire.LINK:
                os.symlink(target, self._scratch, dir_fd=directory)
            else:
                os.mkfifo(self._scratch, mode & PERMISSIONS, dir_fd=directory)
            self._place(directory, path, time)

    def _go_on(self, kind: int, payload: bytes, file: int, directory: int, path: str, time: int) -> None:
        if kind == wire.BYTES:
            while payload:
                payload = payload[os.write(file, payload) :]
        elif kind == wire.HOLE:
            self._spend(size=4096 - len(payload))  # what follows takes a block of its own
            os.lseek(file, min(wire.number_in(payload), _LONGEST_FILE), os.SEEK_CUR)
        else:
            os.ftruncate(file, os.lseek(file, 0, os.SEEK_CUR))
            self._file = None
            if self._is_mounted(path):
                self._overwrite(file, directory, path)
            else:
                self._place(directory, path, time)

    def _is_mounted(self, path: str) -> bool:
        """Whether `path` is a file that was shared by itself, over which nothing can be renamed."""
        return not self._workspace and (f"/{path}" in self._layout.mounts or f"/{path}" in self._layout.pins)

    def _overwrite(self, staged: int, directory: int, path: str) -> None:
        name = path.rpartition("/")[2]
        if _stamp(name, directory) != (given := self._given.get(path)):
            raise _Refused(_difference(given))
        with opened(name, os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW, directory) as target:
            at = 0
            while sent := os.sendfile(target, staged, at, 1 << 30):
                at += sent
            os.fchmod(target, os.fstat(staged).st_mode & PERMISSIONS)

    def _remake(self, path: PurePosixPath) -> None:
        """Recreate directories that were removed on the host meanwhile, so the cell's work is not lost."""
        for each in (*reversed(path.parents[:-1]), path):
            if not ((given := self._given.get(str(each))) and stat.S_ISDIR(given.mode)):
                return
            with directory_beneath(self._top, each.parent) as directory, suppress(FileExistsError):
                os.mkdir(each.name, given.mode & PERMISSIONS | stat.S_IRWXU, dir_fd=directory)

    def _keep_open(self, path: str, directory: int) -> None:
        mode = stat.S_IMODE(os.fstat(directory).st_mode)
        if not mode & stat.S_IWUSR:
            if path not in self._modes:
                self._close_later(path, mode)
            with suppress(PermissionError):
                os.fchmod(directory, mode | stat.S_IWUSR)

    def _place(self, directory: int, path: str, time: int) -> None:
        name = path.rpartition("/")[2]
        os.utime(self._scratch, ns=(time, time), dir_fd=directory, follow_symlinks=False)
        if self._may_replace(_stamp(name, directory), given := self._given.get(path)):
            os.rename(self._scratch, name, src_dir_fd=directory, dst_dir_fd=directory)
            return
        aside = aside_of(name)
        os.rename(self._scratch, aside, src_dir_fd=directory, dst_dir_fd=directory)
        raise _SetAside(f"{_difference(given)}; the cell's version is {aside!a}")

    def _may_replace(self, now: Stamp | None, given: Stamp | None) -> bool:
        """A copy shows the host's later edits too. Those are found, and kept, when the copy is applied."""
        is_directory = now is not None and stat.S_ISDIR(now.mode)
        return now == given or (self._is_copy and not is_directory and (given is None or given.copied))

    def _remove(self, directory: int, name: str, path: str) -> None:
        now, given = _stamp(name, directory), self._given.get(path)
        if now and self._short:
            raise _Refused("it was not removed, since another file could not be taken")
        if now and given and stat.S_ISDIR(given.mode) and now.inode == given.inode:
            os.rmdir(name, dir_fd=directory)
        elif now and given and self._may_replace(now, given):
            os.unlink(name, dir_fd=directory)
        elif now:
            raise _Refused(f"{_difference(given)}; it was not removed")
        self._given.pop(path, None)
        self._modes.pop(path, None)


def _difference(given: Stamp | None) -> str:
    return NOT_COPIED if given and not given.copied else CHANGED


def _stamp(name: str, directory: int) -> Stamp | None:
    try:
        return Stamp.of(os.lstat(name, dir_fd=directory))
    except FileNotFoundError:
        return None


def _why(error: Exception) -> str:
    if not isinstance(error, OSError):
        return str(error)
    if error.errno in (errno.EROFS, errno.EBUSY):
        return PROTECTED
    return explain(error)
