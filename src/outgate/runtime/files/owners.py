"""Chooses the host user that a cell runs as, and makes that user own the directories that the cell gets.

An ordinary user's cell runs as that user. Root's cell runs as an unused id, and an idmapped mount presents
the owner's files as its own, so nothing on disk is ever chowned.
"""

import errno
import itertools
import os
import stat
from pathlib import Path

from outgate.runtime.files import mounts
from outgate.runtime.spec import User

_FIRST_UNCLAIMED_ID = 0x7000_0000  # above the ranges of login users, subordinate ids and containers
_NO_IDMAP = (errno.EINVAL, errno.EPERM, errno.EOPNOTSUPP)


def unclaimed_user() -> User:
    """Return an unused id for this run, so that cells share no keyring and no per-user kernel quota."""
    wanted = _FIRST_UNCLAIMED_ID + os.getpid()
    # A container may have far fewer ids. Its last ones are `nobody` and -1.
    uid, gid = (min(wanted, max(ids.stop for ids in _ids(kind)) - 3) for kind in ("uid", "gid"))
    return User(uid, gid)


def is_public(path: Path) -> bool:
    """Whether every user of the host can reach and read it."""
    return bool(path.stat().st_mode & stat.S_IROTH) and all(
        each.stat().st_mode & stat.S_IXOTH for each in (path, *path.parents) if each.is_dir()
    )


def is_readable_by(uid: int, status: os.stat_result) -> bool:
    """Whether an entry is that user's, or open to all. Root must copy no other user's private file in."""
    needed = stat.S_IROTH | (stat.S_IXOTH if stat.S_ISDIR(status.st_mode) else 0)
    return status.st_uid == uid or status.st_mode & needed == needed


def bind_as(user: User, source: Path, target: Path, *, writable: bool, recursive: bool = True) -> bool:
    """Mount `source` with its owner mapped to `user`. Return False if its file system cannot do that."""
    owner = source.stat()
    namespace = _user_namespace(_swap("uid", owner.st_uid, user.uid), _swap("gid", owner.st_gid, user.gid))
    try:
        mounts.bind(source, target, writable=writable, owners=namespace, recursive=recursive)
    except OSError as error:
        if error.errno not in _NO_IDMAP:
            raise
        return False
    finally:
        os.close(namespace)
    return True


def _ids(kind: str) -> list[range]:
    rows = (line.split() for line in Path(f"/proc/self/{kind}_map").read_text().splitlines())
    return [range(int(first), int(first) + int(count)) for first, _, count in rows]


def _swap(kind: str, one: int, other: int) -> str:
    # The rest map to themselves, since the kernel lets nobody write a file whose group has no mapping.
    swapped = {one: other, other: one}
    rows = ""
    for ids in _ids(kind):
        cuts = {ids.start, ids.stop, *(each + step for each in swapped if each in ids for step in (0, 1))}
        for first, stop in itertools.pairwise(sorted(cuts)):
            rows += f"{first} {swapped.get(first, first)} {stop - first}\n"
    return rows


def _user_namespace(uid_map: str, gid_map: str) -> int:
    ready, announce = os.pipe()
    hold, release = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            os.close(release)
            os.unshare(os.CLONE_NEWUSER)
            os.write(announce, os.readlink(b"/proc/self"))  # its id as this /proc counts
            os.read(hold, 1)
        finally:
            os._exit(0)
    os.close(announce)
    os.close(hold)
    try:
        if not (number := os.read(ready, 16).decode()):
            raise OSError(errno.EPERM, "user namespaces are switched off")
        Path(f"/proc/{number}/uid_map").write_text(uid_map)
        Path(f"/proc/{number}/gid_map").write_text(gid_map)
        return os.open(f"/proc/{number}/ns/user", os.O_RDONLY)
    finally:
        os.close(ready)
        os.close(release)
        os.waitpid(child, 0)
