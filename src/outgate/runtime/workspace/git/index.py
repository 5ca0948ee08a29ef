"""Reads and writes the entries of git's index, versions 2 to 4. A cell may have written the file."""

import hashlib
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from outgate.runtime.files import mounts
from outgate.runtime.files.safe_paths import FILE

LONGEST_INDEX = 128 << 20

_HEADER, _EXTENSION = struct.Struct(">4sII"), struct.Struct(">4sI")
_STAT_BYTES, _MODE_AT, _LONGEST_PATH = 40, 24, 4096
_NAME_LENGTH, _STAGE_AT = 0xFFF, 12  # in the flags
_EXTENDED = _SKIP_WORKTREE = 0x4000  # the first is in the flags, and the second in the extended flags
_CACHES = (b"EOIE", b"IEOT", b"UNTR", b"FSMN")  # these hold offsets, or describe the other side's files


class IndexEntry(NamedTuple):
    path: bytes
    fixed: bytes  # the file's status and the object's name
    flags: int
    extended_flags: int

    @property
    def skipped(self) -> bool:
        """Whether git takes the file as unchanged without looking for it."""
        return bool(self.extended_flags & _SKIP_WORKTREE)

    @property
    def mode(self) -> int:
        return int.from_bytes(self.fixed[_MODE_AT : _MODE_AT + 4])

    @property
    def object_id(self) -> str:
        return self.fixed[_STAT_BYTES:].hex()

    @property
    def stage(self) -> int:
        """Zero, or the side of a merge conflict."""
        return self.flags >> _STAGE_AT & 3

    @property
    def content(self) -> bytes:
        """The mode and the object's name."""
        return self.fixed[_MODE_AT : _MODE_AT + 4] + self.fixed[_STAT_BYTES:]

    @property
    def staged(self) -> bytes:
        """All of the entry but the file's status, which `git status` refreshes."""
        return self.path + b"\0" + self.content + struct.pack(">HH", self.flags, self.extended_flags)


class Index(NamedTuple):
    algorithm: str
    entries: list[IndexEntry]
    extensions: bytes
    link: bytes = b""  # in a split index, names the file that has most of the entries

    @classmethod
    def of(cls, data: bytes | None) -> "Index | None":
        """Return an index, which may be split, or None if it is damaged."""
        with suppress(ValueError):
            return cls.parse(data or b"", may_be_split=True)
        return None

    @classmethod
    def parse(cls, data: bytes, *, may_be_split: bool = False) -> "Index":
        """Raises ValueError for a damaged index, and for a split one, whose entries are elsewhere."""
        try:  # the file does not name its hash algorithm, but only the right one gives the right lengths
            index = cls._parse(data, "sha1")
        except ValueError:
            index = cls._parse(data, "sha256")
        if index.link and not may_be_split:
            raise ValueError("it is split")
        return index

    @classmethod
    def _parse(cls, data: bytes, algorithm: str) -> "Index":
        hash_bytes = hashlib.new(algorithm, usedforsecurity=False).digest_size
        try:
            signature, version, count = _HEADER.unpack_from(data)
            if signature != b"DIRC" or version not in (2, 3, 4):
                raise ValueError("it is of an unknown version")
            entries, at = _entries(data, version, count, _STAT_BYTES + hash_bytes)
            extensions = list(_extensions(data, at, len(data) - hash_bytes))
        except (struct.error, IndexError):
            raise ValueError("it is cut short") from None
        kept = b"".join(each for each in extensions if not each.startswith(_CACHES))
        return cls(algorithm, entries, kept, b"".join(each for each in extensions if each[:4] == b"link"))

    @property
    def digest(self) -> str:
        """A hash of what is staged."""
        return hashlib.sha256(b"".join([*(entry.staged for entry in self.entries), self.link])).hexdigest()

    def skipping(self, skipped: Callable[[IndexEntry], bool]) -> bytes:
        """Return the index as a file, with the skip-worktree bit on the chosen entries and on no others."""
        parts = [_HEADER.pack(b"DIRC", 3, len(self.entries))]
        for entry in self.entries:
            more = entry.extended_flags & ~_SKIP_WORKTREE | (_SKIP_WORKTREE if skipped(entry) else 0)
            flags = (entry.flags | _EXTENDED) << 16 | more if more else entry.flags & ~_EXTENDED
            record = entry.fixed + flags.to_bytes(4 if more else 2) + entry.path
            parts.append(record + bytes(8 - len(record) % 8))
        body = b"".join([*parts, self.extensions])
        return body + hashlib.new(self.algorithm, body, usedforsecurity=False).digest()


def read_index(path: Path) -> bytes:
    """Return an index file, or no bytes if there is none. Raises ValueError if it is too long."""
    try:
        with open(mounts.open_exactly(path, FILE), "rb") as file:
            content = file.read(LONGEST_INDEX + 1) or b""
    except OSError:
        return b""
    if len(content) > LONGEST_INDEX:
        raise ValueError(f"it is over {LONGEST_INDEX >> 20} MiB")
    return content


def for_cell(hosts: bytes, is_unseen: Callable[[IndexEntry], bool]) -> bytes:
    """Return the host's index with the skip-worktree bit on the unseen files. Raises ValueError."""
    return Index.parse(hosts).skipping(lambda entry: entry.skipped or is_unseen(entry))


def for_host(cells: bytes, hosts: bytes, is_unseen: Callable[[IndexEntry], bool]) -> bytes:
    """Return the cell's index with the host's own skip-worktree bits on those files. Raises ValueError."""
    own = {entry.path for entry in Index.parse(hosts).entries if entry.skipped} if hosts else set()
    return Index.parse(cells).skipping(lambda entry: entry.path in own if is_unseen(entry) else entry.skipped)


def entries_in(data: bytes | None) -> list[IndexEntry]:
    """Return the entries of an index file, or none if it is damaged."""
    return index.entries if (index := Index.of(data)) else []


def tracks(git_directory: Path, path: str) -> bool:
    with suppress(ValueError):
        return path.encode() in (entry.path for entry in entries_in(read_index(git_directory / "index")))
    return False


def _entries(data: bytes, version: int, count: int, fixed_bytes: int) -> tuple[list[IndexEntry], int]:
    entries, at, path, path_bytes = [], _HEADER.size, b"", 0
    for _ in range(count):
        start, at = at, at + fixed_bytes
        flags, more = struct.unpack_from(">HH", data, at)
        at, more = (at + 4, more) if flags & _EXTENDED else (at + 2, 0)
        kept = 0
        if version == 4:  # a path starts with the number of bytes to drop from the one before
            dropped = data[at] & 0x7F
            while data[at] & 0x80 and dropped <= _LONGEST_PATH:
                at += 1
                dropped = (dropped + 1) << 7 | data[at] & 0x7F
            at, kept = at + 1, len(path) - dropped
        end = data.find(b"\0", at, at + _LONGEST_PATH)
        path = path[:kept] + data[at:end] if kept >= 0 and end >= 0 else b""
        # Git trusts the length in the flags, so with a wrong one it would read another path than this does.
        is_whole = path and min(len(path), _NAME_LENGTH) == flags & _NAME_LENGTH
        if not is_whole or (path_bytes := path_bytes + len(path)) > LONGEST_INDEX:
            raise ValueError("it is split, or has a malformed path")
        at = end + 1 if version == 4 else start + (end - start + 8) // 8 * 8
        entries.append(IndexEntry(path, data[start : start + fixed_bytes], flags, more))
    return entries, at


def _extensions(data: bytes, at: int, end: int) -> Iterator[bytes]:
    while at < end:
        _, size = _EXTENSION.unpack_from(data, at)
        start, at = at, at + _EXTENSION.size + size
        yield data[start:at]
    if at != end:
        raise ValueError("it has the wrong length")
