"""Copies the rootfs into a tar stream, from which the guest's read-only disk is made.

This code runs in the host agent, inside the rootfs and as the cell's user, so it can read only what any other
cell could. Sockets, FIFOs and devices are skipped.
"""

import os
import stat
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedWriter
from pathlib import Path
from typing import NamedTuple

from outgate.runtime.files.safe_paths import FILE, walk
from outgate.runtime.spec import CannotStart, User

_KINDS = {stat.S_IFREG: tarfile.REGTYPE, stat.S_IFDIR: tarfile.DIRTYPE, stat.S_IFLNK: tarfile.SYMTYPE}
_LAST_SECOND = 2**32 - 1


class Stamp(NamedTuple):
    """The metadata that shows whether a file is still the one that the guest was given."""

    mode: int
    inode: int
    size: int
    modified: int
    copied: bool = True  # False if it could not be read, so that the guest's is empty

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        return cls(status.st_mode, status.st_ino, status.st_size, status.st_mtime_ns)


def pack(stream: BufferedWriter, workspace: str, user: User, bytes_left: int) -> dict[str, Stamp]:
    """Write the tar stream, and return a stamp for each workspace entry by relative path.

    Files that this process owns become `user`'s, and the rest become root's.
    """
    stamps, prefix, uid, gid = {}, f"{workspace}/", os.getuid(), os.getgid()
    for listing in walk(Path("/")):
        directory = str(listing.path).rstrip("/")
        for name in listing.entries:
            with _looked_at(name, listing.descriptor) as found:
                if found is None:
                    continue
                status, content = found
                header = _header(path := f"{directory}/{name}", status, content)
                header.uid = user.uid if status.st_uid == uid else 0
                header.gid = user.gid if status.st_gid == gid else 0
                if (bytes_left := bytes_left - header.size - tarfile.BLOCKSIZE) < 0:
                    raise CannotStart(
                        "The cell's files are too large to copy for a microVM, at half of the space left in "
                        f"the state directory (reached at {path!a}); share less, or move --state-dir."
                    )
                stream.write(header.tobuf(tarfile.GNU_FORMAT))
                if isinstance(content, int):
                    _copy(content, header.size, stream)
            if path.startswith(prefix):
                closed = stat.S_ISREG(status.st_mode) and content is None and status.st_size
                stamps[path[len(prefix) :]] = Stamp.of(status)._replace(copied=not closed)
    stream.write(bytes(2 * tarfile.BLOCKSIZE))
    return stamps


@contextmanager
def _looked_at(name: str, directory: int) -> Iterator[tuple[os.stat_result, int | str | None] | None]:
    """Yield the entry's status, with a file's descriptor or a link's target.

    An unreadable file has neither.
    """
    found: tuple[os.stat_result, int | str | None] | None = None
    file = None
    with suppress(OSError):
        status = os.lstat(name, dir_fd=directory)
        if stat.S_ISLNK(status.st_mode):
            found = status, os.readlink(name, dir_fd=directory)
        elif stat.S_ISDIR(status.st_mode):
            found = status, None
        elif stat.S_ISREG(status.st_mode):
            found = status, None
            file = os.open(name, FILE, dir_fd=directory)
            found = (status, file) if stat.S_ISREG((status := os.fstat(file)).st_mode) else None
    try:
        yield found
    finally:
        if file is not None:
            os.close(file)


def _header(path: str, status: os.stat_result, content: int | str | None) -> tarfile.TarInfo:
    header = tarfile.TarInfo(path[1:])
    header.type, header.mode = _KINDS[stat.S_IFMT(status.st_mode)], stat.S_IMODE(status.st_mode)
    header.mtime = min(max(0, int(status.st_mtime)), _LAST_SECOND)
    if isinstance(content, int):
        header.size = status.st_size
    elif content:
        header.linkname = content
    return header


def _copy(file: int, size: int, stream: BufferedWriter) -> None:
    """Copy exactly `size` bytes. A file that shrinks meanwhile is padded, to keep the tar stream valid."""
    left = size
    while left:
        wanted = min(left, 1 << 20)
        left -= stream.write(os.read(file, wanted) or bytes(wanted))
    stream.write(bytes(-size % tarfile.BLOCKSIZE))
