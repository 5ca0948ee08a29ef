"""Checks that only root can change a file, and every directory and link on the way to it."""

import errno
import os
import stat
from contextlib import suppress
from pathlib import Path

from outgate.base.errors import OutgateError

_MOST_LINKS = 40
_ALL_USERS = ["0", "0", "4294967295"]


def require_root_file(path: Path) -> None:
    if not stat.S_ISREG(require_root_path(path)):  # reading a pipe would hang
        raise OutgateError(f"{path} is not a regular file; ask the administrator to mend it.")


def require_root_path(path: Path) -> int:
    """Raise OutgateError unless only root can change the path. Return the mode of what it leads to."""
    here, ahead, links, roots = Path("/"), list(reversed(path.absolute().parts)), 0, _roots()
    try:
        while ahead:
            name = ahead.pop()
            here = here.parent if name == ".." else here / name
            status = here.lstat()
            if stat.S_ISLNK(status.st_mode):  # A link can only be replaced, and its directory has passed.
                if (links := links + 1) > _MOST_LINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
                ahead += reversed(here.readlink().parts)
                here = here.parent
            elif status.st_uid not in roots:
                raise _changeable(here, "does not belong to root", "chown root")
            elif status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):  # an ACL's grants show in the group's bits
                raise _changeable(here, "can be written by others than root", "chmod go-w")
    except OSError as error:
        raise unreadable(path, error) from None
    return status.st_mode


def unreadable(path: Path, error: OSError) -> OutgateError:
    return OutgateError(
        f"{path} is part of the system config and cannot be read ({error.strerror}); "
        "ask the administrator to mend it."
    )


def _changeable(path: Path, why: str, command: str) -> OutgateError:
    return OutgateError(
        f"{path} {why}, so the system config cannot be trusted; ask the administrator to `{command}` it."
    )


def _roots() -> set[int]:
    """Return the ids that mean root. In a user namespace, the host's root appears as the overflow id."""
    with suppress(OSError, ValueError):
        if Path("/proc/self/uid_map").read_text().split() != _ALL_USERS:
            return {0, int(Path("/proc/sys/kernel/overflowuid").read_text())}
    return {0}
