"""Keeps one side's SQLite log away from the other side's database.

An overlay shows each file that the host creates. So a cell with its own copy of a database would find the
host's -wal or -journal file beside it, replay that, and lose rows. The middle layer hides them.
"""

import stat
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path, PurePosixPath

from outgate.runtime.workspace.host_tree import HostTree
from outgate.runtime.workspace.overlay import MiddleLayer
from outgate.runtime.workspace.steps import SQLITE_SUFFIXES, database_of

ENDINGS = (".db", ".db3", ".sqlite", ".sqlite3", "-wal")  # by which databases are found at the start
MOST_DATABASES = 1000  # whose logs are hidden, at the start and again during the run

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
    deadline = time.monotonic() + _LONGEST_WAIT
    with closing(HostTree(host)) as tree:
        for path in dict.fromkeys(map(database_of, paths[:MOST_DATABASES])):
            if not (is_database(tree, path) and (status := tree.status(path))):
                continue
            is_busy = time.time_ns() - status.st_mtime_ns < _RECENT_NS
            while (connected := is_connected(tree, path)) and is_busy and time.monotonic() < deadline:
                time.sleep(0.001)
            # SQLite rebuilds the -shm file. Hiding it also makes the directory in which the rest is hidden.
            hide_logs(middle, path, ("-shm",) if connected else SQLITE_SUFFIXES)


def hide_logs(middle: MiddleLayer, database: str, suffixes: Sequence[str] = SQLITE_SUFFIXES) -> None:
    """Keep the cell from seeing the host's files that go with a database."""
    for suffix in suffixes:
        with suppress(OSError):
            middle.remove(PurePosixPath(database + suffix))
