"""Linux descriptors that a portable Python, such as conda-forge's, was built without.

Gives up a process's Linux capabilities for good, before it reads a client's bytes.

Each thread has its own sets and a new one copies its maker's, so this must run while there is only one.
With no_new_privs, not even root gets any back by running a program. Root then meets file permissions as
anyone does.
"""

import ctypes
import errno
import os
import resource
import sys
from itertools import count
from pathlib import Path

from outgate.base.errors import OutgateError

_LIBC = ctypes.CDLL(None, use_errno=True)
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434  # the same on every architecture
_MFD_CLOEXEC = 1


def pidfd_open(pid: int) -> int:
    return _checked(_LIBC.syscall(*map(ctypes.c_long, (_PIDFD_OPEN, pid, 0))))


def pidfd_send_signal(descriptor: int, number: int) -> None:
    _checked(_LIBC.syscall(*map(ctypes.c_long, (_PIDFD_SEND_SIGNAL, descriptor, number, 0, 0))))


def memfd_create(name: str) -> int:
    return _checked(_LIBC.memfd_create(name.encode(), _MFD_CLOEXEC))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


_SET_DUMPABLE, _CAPBSET_DROP, _SET_NO_NEW_PRIVS = 4, 24, 38
_ABI_VERSION = 0x20080522
_HINT = (
    "The gateway gives up root's right to use other users' files, "
    "so make root their owner, or run it as the user who is."
)
_dropped_as_root = False


def drop_capabilities() -> None:
    global _dropped_as_root
    if sys.platform != "linux":
        return
    try:
        if _holds_any(Path("/proc/self/status")) and len(os.listdir("/proc/self/task")) > 1:
            raise OSError(errno.EBUSY, "another thread would keep them")
        libraries = {path: os.open(path, os.O_PATH) for path in set(sys.path) if os.path.isdir(path)}
        _drop()
        if any(_holds_any(status) for status in Path("/proc/self/task").glob("*/status")):
            raise OSError(errno.EPERM, "the kernel still lists some")
    except OSError as error:
        raise OutgateError(
            f"The gateway cannot give up its capabilities ({error.strerror}); "
            "run it with /proc mounted, and with capset and prctl allowed."
        ) from error
    _dropped_as_root = os.geteuid() == 0
    _keep_importable(libraries)


def forbid_dumps() -> None:
    """No core is written, and the user's other processes cannot read this one's memory or environment."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # A program that collects cores is not bound by that limit.
    if sys.platform == "linux" and ctypes.CDLL(None).prctl(_SET_DUMPABLE, *map(ctypes.c_ulong, (0, 0, 0, 0))):
        raise OutgateError(
            "The gateway cannot keep its secrets out of core dumps; run it with prctl allowed."
        )


def explained(message: str) -> str:
    """The message, with the cause if it tells root that a permission was denied."""
    denied = any(os.strerror(number) in message for number in (errno.EACCES, errno.EPERM))
    return f"{message} {_HINT}" if denied and _dropped_as_root and _HINT not in message else message


def _drop() -> None:
    libc = ctypes.CDLL(None, use_errno=True)

    def prctl(option: int, value: int) -> int:
        return int(libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))))

    # It fails after the last capability; or at once for an ordinary user, whom no_new_privs alone binds.
    for capability in count():
        if prctl(_CAPBSET_DROP, capability):
            break
    header, empty_sets = (ctypes.c_uint32 * 2)(_ABI_VERSION, 0), (ctypes.c_uint32 * 6)()
    # The kernel empties the ambient set along with the permitted and the inheritable one.
    if prctl(_SET_NO_NEW_PRIVS, 1) or libc.capset(header, empty_sets):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _holds_any(status: Path) -> bool:
    fields = dict(line.partition(b":")[::2] for line in status.read_bytes().splitlines())
    return any(int(fields[name], 16) for name in (b"CapInh", b"CapPrm", b"CapEff", b"CapAmb"))


def _keep_importable(libraries: dict[str, int]) -> None:
    """Under sudo our code may lie in a home that is now closed to us. A descriptor still leads past it."""
    for path, descriptor in sorted(libraries.items(), reverse=True):  # a folder before its parent
        if os.path.isdir(path):
            os.close(descriptor)
            continue
        packages = [vars(module).get("__path__") for module in filter(None, list(sys.modules.values()))]
        for directories in (sys.path, *(one for one in packages if isinstance(one, list))):
            directories[:] = [
                f"/proc/self/fd/{descriptor}{directory.removeprefix(path)}"
                if f"{directory}/".startswith(f"{path}/") and not os.path.isdir(directory)
                else directory
                for directory in directories
            ]
