"""Holds each rename call of a runtime until the directory that it names can be renamed.

A seccomp filter hands the calls to a helper process, which rebuilds a copy's directory if need be. The call
then goes on, and the kernel makes every check as usual. The helper decides nothing: a cell that changes the
path meanwhile only gets EXDEV, or has another directory of its own copy rebuilt with the same content.
"""

import fcntl
import gc
import os
import select
import signal
import socket
import stat
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from outgate.runtime.backends import seccomp
from outgate.runtime.backends.reaper import close_all_but
from outgate.runtime.backends.seccomp import number_of
from outgate.runtime.files import mounts
from outgate.runtime.workspace.copies.renames import Replaced, make_movable, paused

_CALLS = ("rename", "renameat", "renameat2")
_RECEIVE, _SEND, _ADD_DESCRIPTOR, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40182103, 0x40082104
_NOTIFICATION = struct.Struct("QI4xi12x6Q")
_CONTINUE = _REPLACE_DESCRIPTOR = _WAKE_ON_THIS_CPU = 1
_AT_FDCWD, _RENAME_EXCHANGE, _LONGEST_PATH = -100, 2, 4096
_NO_MAGIC_LINKS, _BENEATH, _IN_ROOT = 0x02, 0x08, 0x10


@contextmanager
def rename_helper(
    uppers: Mapping[int, Path], confine: Callable[[], None], *, proxied: bool
) -> Iterator[Callable[[], None]]:
    """Start the helper, and yield `confine`, extended to put its caller and all its children under it.

    `uppers` maps each overlay's device number to its upper directory. `proxied` says that the calls come from
    a runtime that makes them for the cell. Leave the context only once the cell has ended.
    """
    near, far = socket.socketpair()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    if (helper := os.fork()) == 0:
        # Signals stay blocked, and it outlives a killed supervisor, so that no directory is left half moved.
        try:
            gc.disable()
            os.setsid()
            close_all_but(far.fileno())
            for stream in range(3):
                os.dup2(far.fileno(), stream)
            for listener in socket.recv_fds(far, 1, 1)[1]:
                _serve(listener, uppers, proxied)
        finally:
            os._exit(0)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    far.close()

    def hold_renames() -> None:
        confine()
        if (listener := seccomp.listen(_CALLS)) is not None:
            socket.send_fds(near, [b"."], [listener])
            os.close(listener)

    try:
        yield hold_renames
    finally:
        near.close()
        with ExitStack() as locks:
            for upper in uppers.values():
                locks.enter_context(paused(upper))
            os.kill(helper, signal.SIGKILL)
            os.waitpid(helper, 0)


class _Call(NamedTuple):
    id: int
    thread: int
    number: int
    arguments: tuple[int, ...]

    def moved(self) -> list[tuple[int, int]]:
        """Return each entry that the call would move, as a directory descriptor and the address of a path."""
        if self.number == number_of("rename"):
            return [(_AT_FDCWD, self.arguments[0])]
        source, old, target, new, flags, _ = self.arguments
        exchanges = self.number == number_of("renameat2") and flags & _RENAME_EXCHANGE
        entries = [(source, old), (target, new)] if exchanges else [(source, old)]
        return [((at + 2**31) % 2**32 - 2**31, address) for at, address in entries]  # a C int


def _serve(listener: int, uppers: Mapping[int, Path], proxied: bool) -> None:
    with suppress(OSError):  # before Linux 6.6
        fcntl.ioctl(listener, _SET_FLAGS, _WAKE_ON_THIS_CPU)
    waiting = select.poll()
    waiting.register(listener, select.POLLIN)
    while waiting.poll()[0][1] & select.POLLIN:
        with suppress(FileNotFoundError):  # the caller was killed or interrupted
            fields = _NOTIFICATION.unpack(fcntl.ioctl(listener, _RECEIVE, bytes(_NOTIFICATION.size)))
            call = _Call(fields[0], fields[1], fields[2], fields[3:])
            for at, address in call.moved():
                with suppress(OSError, OverflowError, RecursionError):
                    _prepare(listener, call, at, address, uppers, proxied)
            fcntl.ioctl(listener, _SEND, struct.pack("QqiI", call.id, 0, 0, _CONTINUE))


def _prepare(
    listener: int, call: _Call, at: int, address: int, uppers: Mapping[int, Path], proxied: bool
) -> None:
    with ExitStack() as undo:
        undo.callback(os.close, memory := os.open(f"/proc/{call.thread}/mem", os.O_RDONLY))
        path = os.pread(memory, _LONGEST_PATH, address).partition(b"\0")[0]
        above, name = os.path.split(os.fsdecode(path).rstrip("/"))
        undo.callback(os.close, parent := _open_as(call.thread, at, above or "."))
        # Only a copy is ever touched, whatever path the cell names.
        upper = uppers.get(os.fstat(parent).st_dev)
        if upper and name not in (".", "..") and stat.S_ISDIR(os.lstat(name, dir_fd=parent).st_mode):
            with paused(upper):
                make_movable(parent, name, _descriptor_swap(listener, call) if proxied else lambda *_: None)


def _open_as(thread: int, at: int, path: str) -> int:
    """Open a directory as the thread would. No link leads out of the thread's root."""
    start = f"/proc/{thread}/cwd" if at == _AT_FDCWD else f"/proc/{thread}/fd/{at}"
    if not path.startswith("/"):
        with suppress(OSError):
            return _open_from(start, path, _BENEATH)
        path = f"{os.readlink(start)}/{path}"
    return _open_from(f"/proc/{thread}/root", path, _IN_ROOT)


def _open_from(start: str, path: str, resolve: int) -> int:
    directory = os.open(start, os.O_PATH | os.O_DIRECTORY)
    try:
        return mounts.open_below(directory, path, os.O_PATH | os.O_DIRECTORY, resolve | _NO_MAGIC_LINKS)
    finally:
        os.close(directory)


def _descriptor_swap(listener: int, call: _Call) -> Replaced:
    """Return a function that moves the caller's descriptors from an old directory to its replacement.

    gVisor keeps one for each directory that it knows, and would find the old directory empty.
    """
    held: dict[tuple[int, int], list[int]] = {}

    def swap(old: int, new: int) -> None:
        if not held:
            for number in os.listdir(f"/proc/{call.thread}/fd"):
                with suppress(OSError):
                    status = os.stat(f"/proc/{call.thread}/fd/{number}")
                    held.setdefault((status.st_dev, status.st_ino), []).append(int(number))
        status = os.fstat(old)
        for each in held.pop((status.st_dev, status.st_ino), ()):
            with suppress(OSError):
                if os.path.samestat(status, os.stat(f"/proc/{call.thread}/fd/{each}")):
                    request = struct.pack("QIIII", call.id, _REPLACE_DESCRIPTOR, new, each, os.O_CLOEXEC)
                    fcntl.ioctl(listener, _ADD_DESCRIPTOR, request)

    return swap
