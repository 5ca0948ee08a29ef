"""Writes cpio "newc" archives without the host's owners or times. The kernel accepts several in a row."""

import stat
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath

Entry = tuple[int, bytes]  # the mode, and the content or a link's target

DIRECTORY: Entry = (stat.S_IFDIR | 0o755, b"")
_CONSOLE = (5, 1)  # the only device that an initrd needs


def archive(entries: Mapping[str, Entry]) -> bytes:
    """Return an archive of the entries and their parent directories."""
    directories = {str(parent) for name in entries for parent in PurePosixPath(name).parents[:-1]}
    whole = dict.fromkeys(directories, DIRECTORY) | dict(entries)
    return b"".join(_records([*sorted(whole.items()), ("TRAILER!!!", (0, b""))]))


def _records(entries: list[tuple[str, Entry]]) -> Iterator[bytes]:
    for inode, (name, (mode, content)) in enumerate(entries, 1):
        path = name.encode() + b"\0"
        device = _CONSOLE if stat.S_ISCHR(mode) else (0, 0)
        fields = (inode, mode, 0, 0, 1, 0, len(content), 0, 0, *device, len(path), 0)
        for piece in (b"070701" + b"".join(b"%08X" % field for field in fields) + path, content):
            yield piece + bytes(-len(piece) % 4)
