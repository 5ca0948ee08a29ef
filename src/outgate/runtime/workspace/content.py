"""Reads, fingerprints and copies the content of changes, which a cell may still be writing.

Holes and blocks of zeros are skipped, so a sparse file of any length costs only as much as its data.
"""

import errno
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from io import BytesIO, UnsupportedOperation
from pathlib import Path
from typing import BinaryIO

from outgate.runtime.workspace.change import Change, Kind

PERMISSIONS = 0o777  # without the setuid, setgid and sticky bits
ABSENT = ""  # the fingerprint of a path with no entry
UNKNOWN = "?"  # a fingerprint or version that no entry has

_BLOCK = 1 << 16
_ZEROS = bytes(_BLOCK)
_LARGEST_IN_MEMORY, _MEMORY_BYTES = 1 << 20, 64 << 20


class StillChanging(OSError):
    def __init__(self) -> None:
        super().__init__(errno.EAGAIN, "it was being changed at that moment")


def fingerprint(change: Change, target: int | None = None) -> str:
    """Return a text that is equal for entries of the same kind, mode and content.

    A file's content is also written to the descriptor `target`. Raises StillChanging if the file is no
    longer the one that `change` describes.
    """
    if change.kind is Kind.REMOVAL:
        return ABSENT
    if change.kind is Kind.LINK:
        return f"link {hashlib.sha256(os.fsencode(change.target)).hexdigest()}"
    described = f"{change.kind} {change.mode & PERMISSIONS:o}"
    if change.kind is not Kind.FILE:
        return described
    digest, written = hashlib.sha256(), 0
    with change.open() as file:
        for offset, block in _blocks(file, change.size):
            digest.update(offset.to_bytes(8))
            digest.update(block)
            written = offset
            while target is not None and written < offset + len(block):
                written += os.pwrite(target, block[written - offset :], written)
        check_unchanged(change, file)
    if target is not None and written != change.size:
        os.ftruncate(target, change.size)
    return f"{described} {change.size} {digest.hexdigest()}"


def check_unchanged(change: Change, file: BinaryIO) -> None:
    """Raise StillChanging if `file` was written since `change` was listed."""
    try:
        status = os.fstat(file.fileno())
    except UnsupportedOperation:  # content in memory does not change
        return
    if status.st_size != change.size or change.mtime_ns not in (0, status.st_mtime_ns):
        raise StillChanging


def _blocks(file: BinaryIO, size: int) -> Iterator[tuple[int, bytes]]:
    offset = 0
    while offset < size:
        wanted = min(_BLOCK, size - offset)
        block = file.read(wanted)
        if len(block) != wanted:
            raise StillChanging
        if not _ZEROS.startswith(block):
            yield offset, block
            offset += wanted
        else:
            offset = file.seek(_next_data(file, offset + wanted, size))


def _next_data(file: BinaryIO, offset: int, size: int) -> int:
    """Return the start of the first block from `offset` on that is not wholly a hole."""
    try:
        descriptor = file.fileno()
    except UnsupportedOperation:
        return offset
    position = os.lseek(descriptor, 0, os.SEEK_CUR)
    try:
        return max(offset, os.lseek(descriptor, offset, os.SEEK_DATA) // _BLOCK * _BLOCK)
    except OSError as error:
        return size if error.errno == errno.ENXIO else offset
    finally:
        os.lseek(descriptor, position, os.SEEK_SET)  # where the file's buffer expects it


class Snapshots:
    """Private copies of files, so that a cell cannot swap content between its screening and its writing."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._taken: dict[str, bytes | Path] = {}
        self._memory = 0

    def on_first_use(self, change: Change) -> Callable[[], BinaryIO]:
        """Return an `open` for `change` that gives the same bytes each time."""

        def open_snapshot() -> BinaryIO:
            if (taken := self._taken.get(change.path)) is None:
                taken = self._taken[change.path] = self._take(change)
            return BytesIO(taken) if isinstance(taken, bytes) else taken.open("rb")

        return open_snapshot

    def __contains__(self, path: str) -> bool:
        return path in self._taken

    def _take(self, change: Change) -> bytes | Path:
        if change.size <= _LARGEST_IN_MEMORY and self._memory < _MEMORY_BYTES:
            with change.open() as file:
                content = file.read(change.size + 1)
                check_unchanged(change, file)
            self._memory += len(content)
            return content
        self._directory.mkdir(0o700, exist_ok=True)
        path = self._directory / str(len(self._taken))
        with path.open("wb") as copy:
            fingerprint(change, copy.fileno())
        os.utime(path, ns=(change.mtime_ns, change.mtime_ns))
        return path

    def clear(self) -> None:
        self._taken.clear()
        self._memory = 0
        shutil.rmtree(self._directory, ignore_errors=True)
