"""Keeps one side's SQLite log away from the other side's database.

An overlay shows each file that the host creates. So a cell with its own copy of a database would find the
host's -wal or -journal file beside it, replay that, and lose rows. The middle layer hides them.

The overlay copies a database when the cell first opens it. During a checkpoint of the host's, that copy
would be torn. So the middle layer also holds a snapshot of each database, from which the overlay copies.
"""

import stat
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path, PurePosixPath

from outgate.runtime.workspace.apply.steps import SQLITE_SUFFIXES, ancestors, database_of
from outgate.runtime.workspace.copies.overlay import MiddleLayer
from outgate.runtime.workspace.host_tree import HostTree

ENDINGS = (".db", ".db3", ".sqlite", ".sqlite3", "-wal")  # by which databases are found at the start
MOST_DATABASES = 1000  # whose logs are hidden, at the start and again during the run
SNAPSHOT_BYTES = 32 << 20  # of all databases, in memory

_LONGEST_WAIT = 0.1  # at the start, for all short-lived connections
_RECENT_NS = 1_000_000_000
_HEADER = b"SQLite format 3\0"
_LOGS = ("-wal", "-journal")


def is_database(tree: HostTree, path: str) -> bool:
    return tree.read(path, len(_HEADER)) == _HEADER


def is_connected(tree: HostTree, database: str) -> bool:
    """Whether the database's file alone may lack some of its content, or have part of a transaction."""
    with suppress(OSError):  # the name with its suffix may be too long
        logs = (tree.status(database + suffix) for suffix in _LOGS)
        return any(log and stat.S_ISREG(log.st_mode) and log.st_size for log in logs)
    return False


def separate(host: Path, middle: MiddleLayer, paths: Sequence[str]) -> None:
    """Hide the logs of the databases among `paths`, before the copy is mounted.

    A log that holds part of its database stays, and is hidden once the cell has a copy of it.
    """
    deadline, room = time.monotonic() + _LONGEST_WAIT, SNAPSHOT_BYTES
    with closing(HostTree(host)) as tree:
        for path in dict.fromkeys(map(database_of, paths[:MOST_DATABASES])):
            if not (is_database(tree, path) and (status := tree.status(path))):
                continue
            if not _is_the_owners(tree, path):
                continue
            until = deadline if time.time_ns() - status.st_mtime_ns < _RECENT_NS else 0
            limit = room if status.st_size <= room and PurePosixPath(path) not in middle.files else 0
            while (content := _at_rest(tree, path, limit)) is None and time.monotonic() < until:
                time.sleep(0.001)
            if content:
                middle.write(PurePosixPath(path), content)
                room -= len(content)
            # SQLite rebuilds the -shm file. Hiding it also makes the directory in which the rest is hidden.
            hide_logs(middle, path, ("-shm",) if content is None else SQLITE_SUFFIXES)


def _is_the_owners(tree: HostTree, path: str) -> bool:
    """What the middle layer holds belongs to the cell's user, who must not get another user's database."""
    return len({status.st_uid for each in ("", path, *ancestors(path)) if (status := tree.status(each))}) == 1


def _at_rest(tree: HostTree, database: str, limit: int) -> bytes | None:
    """Return a database that no transaction has touched meanwhile, or None. Past `limit`, it is empty."""
    content = tree.read(database, limit + 1)
    if is_connected(tree, database) or tree.read(database, limit + 1) != content:
        return None
    return content if len(content) <= limit else b""


def hide_logs(middle: MiddleLayer, database: str, suffixes: Sequence[str] = SQLITE_SUFFIXES) -> None:
    """Keep the cell from seeing the host's files that go with a database."""
    for suffix in suffixes:
        with suppress(OSError):
            middle.remove(PurePosixPath(database + suffix))
