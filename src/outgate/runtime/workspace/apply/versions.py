"""Stores, for each path of one copy, the version that the host and the cell last agreed on.

It also holds what `undo` needs, the writes that are under way, and why a change is not applied. Processes
share the store under one lock.
"""

import fcntl
import os
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

from outgate.base.errors import OutgateError
from outgate.runtime.files.safe_paths import opened

FORMAT = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE agreed (path BLOB PRIMARY KEY, host_version, host_print, cell_version, cell_print, in_copy)
    WITHOUT ROWID;
CREATE TABLE history (path BLOB PRIMARY KEY, mode, uid, gid, saved, version, print) WITHOUT ROWID;
CREATE TABLE intents (path BLOB, temporary BLOB, mode, uid, gid, inode, size, mtime, saves, kind, new_mtime);
CREATE TABLE notes (path BLOB PRIMARY KEY, state, reason BLOB, kept_as BLOB) WITHOUT ROWID;
CREATE TABLE directories (path BLOB PRIMARY KEY, mtime) WITHOUT ROWID;
CREATE TABLE unlinked (version PRIMARY KEY) WITHOUT ROWID;
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class Agreed(NamedTuple):
    """What each side had when they last agreed. A version is a quick test, and a fingerprint the full one."""

    host_version: str
    host_print: str
    cell_version: str
    cell_print: str
    in_copy: bool  # whether the cell had an entry of its own, rather than a view of the host's


class Original(NamedTuple):
    """What the host had before the run's changes, and what they left there."""

    mode: int  # with the type's bits; 0 if there was no entry
    uid: int
    gid: int
    saved: str  # the name of a file's or link's copy
    version: str  # of what was left
    print: str


class Intent(NamedTuple):
    """A write that may have begun. It is stored first, so that the next apply can finish it after a crash."""

    path: str
    temporary: str  # a path on the host, whose name is also that of the saved original
    mode: int  # this and the next five describe the host's entry; 0 if there was none
    uid: int
    gid: int
    inode: str
    size: int
    mtime: str
    saves: bool  # whether the host's entry is an original, rather than the result of an earlier apply
    kind: str  # of the change
    new_mtime: str

    @property
    def name(self) -> str:
        return self.temporary.rpartition("/")[2]


class State(StrEnum):
    PENDING = "pending"
    APPLIED = "applied"
    WITHHELD = "withheld"
    CONFLICT = "conflict"
    DEFERRED = "deferred"
    FAILED = "failed"


class Note(NamedTuple):
    state: State
    reason: str
    kept_as: str = ""


class VersionStore:
    """Every method but `locked` and `close` needs the lock. Writes last once they are committed."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._file = directory / "versions.sqlite"
        self._threads = threading.RLock()
        self._held = False
        self._connection: sqlite3.Connection | None = None

    @property
    def exists(self) -> bool:
        return self._file.exists()

    @contextmanager
    def locked(self) -> Iterator[bool]:
        """Hold the lock, and commit at the end. Yields whether this is the outermost hold."""
        with self._threads:
            if self._held:
                yield False
                return
            self._directory.mkdir(0o700, parents=True, exist_ok=True)
            with opened(self._directory / "lock", os.O_RDWR | os.O_CREAT, mode=0o600) as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                self._held = True
                try:
                    try:
                        yield True
                    finally:
                        self.commit()
                except sqlite3.Error as error:
                    raise OutgateError(
                        f"The record of applied changes, {self._file}, cannot be used ({error}); "
                        "check the space in the state directory. The cell's changes are still kept."
                    ) from error
                finally:
                    self._held = False
                    fcntl.flock(lock, fcntl.LOCK_UN)  # a forked child may have the descriptor too

    def close(self) -> None:
        with self._threads:
            if self._connection:
                self._connection.close()
            self._connection = None

    def commit(self) -> None:
        if self._connection:
            self._connection.commit()

    def _database(self) -> sqlite3.Connection:
        if self._connection is None:
            connection = sqlite3.connect(self._file, timeout=30, check_same_thread=False)
            found = connection.execute("PRAGMA user_version").fetchone()[0]
            if found > FORMAT:
                connection.close()
                raise OutgateError(f"{self._file} was written by a newer Outgate; use that version.")
            connection.execute("PRAGMA synchronous = OFF")  # until `flush`
            if not found:
                connection.executescript(f"PRAGMA journal_mode = WAL; {_SCHEMA}")
            self._connection = connection
        return self._connection

    def _get(self, table: str, path: str) -> Any:
        query = f"SELECT * FROM {table} WHERE path = ?"
        return self._database().execute(query, (os.fsencode(path),)).fetchone()

    def _set(self, table: str, path: str, row: tuple[object, ...] | None) -> None:
        if row is None:
            self._database().execute(f"DELETE FROM {table} WHERE path = ?", (os.fsencode(path),))
        else:
            query = f"INSERT OR REPLACE INTO {table} VALUES (?{', ?' * len(row)})"
            self._database().execute(query, (os.fsencode(path), *row))

    def _all(self, table: str) -> Iterator[tuple[str, Any]]:
        for row in self._database().execute(f"SELECT * FROM {table} ORDER BY path").fetchall():
            yield os.fsdecode(row[0]), row[1:]

    def agreed(self, path: str) -> Agreed | None:
        return Agreed(*row[1:]) if (row := self._get("agreed", path)) else None

    def set_agreed(self, path: str, agreed: Agreed | None) -> None:
        self._set("agreed", path, agreed)

    def paths_in_copy(self) -> list[str]:
        rows = self._database().execute("SELECT path FROM agreed WHERE in_copy")
        return [os.fsdecode(path) for (path,) in rows]

    def original(self, path: str) -> Original | None:
        return Original(*row[1:]) if (row := self._get("history", path)) else None

    def set_original(self, path: str, original: Original | None) -> None:
        self._set("history", path, original)

    def originals(self) -> dict[str, Original]:
        return {path: Original(*row) for path, row in self._all("history")}

    def intents(self) -> list[Intent]:
        return [Intent(path, os.fsdecode(row[0]), *row[1:]) for path, row in self._all("intents")]

    def set_intents(self, intents: Iterable[Intent]) -> None:
        """Replace the intents, and commit them with the results of the earlier ones."""
        self._database().execute("DELETE FROM intents")
        self._database().executemany(
            f"INSERT INTO intents VALUES (?{', ?' * (len(Intent._fields) - 1)})",
            ((os.fsencode(each.path), os.fsencode(each.temporary), *each[2:]) for each in intents),
        )
        self.commit()

    def flush(self) -> None:
        """Make what is committed survive a power loss, and keep later writes from damaging it."""
        self.commit()
        self._database().execute("PRAGMA synchronous = FULL")
        # A checkpoint flushes both of SQLite's files. Closing a descriptor of ours would drop its locks.
        self._database().execute("PRAGMA wal_checkpoint(FULL)")
        self._database().execute("PRAGMA synchronous = NORMAL")
        with opened(self._directory, os.O_RDONLY | os.O_DIRECTORY) as directory:
            os.fsync(directory)

    def notes(self) -> dict[str, Note]:
        return {
            path: Note(State(state), os.fsdecode(reason), os.fsdecode(kept_as))
            for path, (state, reason, kept_as) in self._all("notes")
        }

    def set_note(self, path: str, note: Note | None) -> None:
        self._set("notes", path, note and (note.state, os.fsencode(note.reason), os.fsencode(note.kept_as)))

    def directory_time(self, path: str) -> int | None:
        """Return the time that an apply left on a directory whose entries the host had not changed."""
        return int(row[1]) if (row := self._get("directories", path)) else None

    def set_directory_time(self, path: str, mtime_ns: int) -> None:
        self._set("directories", path, (str(mtime_ns),))

    def add_unlinked(self, version: str) -> None:
        """Record a file whose change time moved only because an apply removed another of its hard links."""
        self._database().execute("INSERT OR IGNORE INTO unlinked VALUES (?)", (version,))

    def is_unlinked(self, version: str) -> bool:
        return bool(
            self._database().execute("SELECT 1 FROM unlinked WHERE version = ?", (version,)).fetchone()
        )
