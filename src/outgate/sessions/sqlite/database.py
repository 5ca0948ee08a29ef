"""Runs SQLite transactions on threads, so that a slow disk or a lock never stalls the event loop.

Reads have their own thread, because a revocation must arrive even while writes wait for a lock.

SQLite goes on using a file that was deleted or replaced, and would never see what other gateways write to the
new one. So every transaction first checks that the files are still those that it opened. A new file is opened
only once all the old ones are gone, since a stale write-ahead log would corrupt it.
"""

import asyncio
import os
import sqlite3
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

from outgate.base.errors import OutgateError
from outgate.sessions.errors import StoreUnavailable
from outgate.sessions.sqlite.schema import MIGRATIONS

_TIMEOUT_SECONDS = 2
_OPENING_SECONDS = 20

type Migrations = tuple[tuple[str, ...], ...]
type Work[T] = Callable[[sqlite3.Connection], T]


class Database:
    def __init__(self, path: Path, migrations: Migrations = MIGRATIONS, name: str = "session store") -> None:
        """Open or create the file. Messages call it `name`."""
        self._migrations, self._name = migrations, name
        self.generation = 0  # counts the times that the file was replaced
        self._path = path
        self._writing = threading.Lock()
        try:
            if not path.exists():
                path.touch(0o600)
            self._writer, self._reader, self._files = _open(path, migrations, name)
        except (OSError, sqlite3.Error) as error:
            raise OutgateError(
                f"The {name} {path} cannot be opened ({error}); restore it, "
                "or move it away to start with an empty one."
            ) from error
        self._writes = ThreadPoolExecutor(1, "store-write")
        self._reads = ThreadPoolExecutor(1, "store-read")

    async def read[T](self, work: Work[T]) -> T:
        def read() -> T:
            self._reopen_if_replaced()
            return self._checked(self._reader, "BEGIN", work)

        return await _run(self._reads, read, self._name)

    async def write[T](self, work: Work[T], *, durable: bool = True) -> T:
        """Run one transaction. Without `durable` it survives a crash of the process, but not a power cut."""

        def write() -> T:
            with self._writing:
                self._writer.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
                return self._checked(self._writer, "BEGIN IMMEDIATE", work)

        return await _run(self._writes, write, self._name)

    async def close(self) -> None:
        closers = (self._reads, lambda: self._reader.close()), (self._writes, lambda: self._writer.close())
        for threads, close in closers:
            await asyncio.wrap_future(threads.submit(close))
            threads.shutdown()

    def _reopen_if_replaced(self) -> None:
        """Reopen the file if it was replaced. Never create it, as a backup may be about to be moved in."""
        found = _identities(self._path)
        if found[0] is None or set(found) & set(self._files):
            return
        try:
            self._path.chmod(0o600)
            opened = _open(self._path, self._migrations, self._name)
        except (OSError, OutgateError) as error:
            raise sqlite3.DatabaseError("the file that replaced it cannot be opened") from error
        with self._writing:
            old = self._writer, self._reader
            self._writer, self._reader, self._files = opened
            self.generation += 1
        for connection in old:
            connection.close()  # SQLite sees that its file has moved, and leaves the new log alone

    def _checked[T](self, connection: sqlite3.Connection, begin: str, work: Work[T]) -> T:
        if _identities(self._path) != self._files:
            raise sqlite3.DatabaseError(
                f"its file was deleted or replaced; remove {self._path.name}*, then move a backup in"
            )
        if _version(connection) != len(self._migrations):
            raise sqlite3.DatabaseError("its schema has changed, so restart with the newest Outgate")
        return _transaction(connection, begin, work)


def _open(
    path: Path, migrations: Migrations, name: str
) -> tuple[sqlite3.Connection, sqlite3.Connection, list[int | None]]:
    """Return a writing connection, a reading connection, and the inodes of their files."""
    with ExitStack() as opened:
        writer = opened.enter_context(closing(_connect(path)))
        _migrate(writer, migrations, f"The {name} {path}")
        reader = opened.enter_context(closing(_connect(path)))
        _version(reader)  # SQLite opens the log at the first read
        files = _identities(path)
        opened.pop_all()
    return writer, reader, files


def _identities(path: Path) -> list[int | None]:
    def inode(name: str) -> int | None:
        try:
            return os.stat(name).st_ino
        except OSError:
            return None

    return [inode(f"{path}{suffix}") for suffix in ("", "-wal", "-shm")]


def _version(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


async def _run[T](threads: ThreadPoolExecutor, work: Callable[[], T], name: str) -> T:
    asked = time.monotonic()

    def unless_late() -> T:
        # Behind a lock each would wait its full time in turn, and the queue would grow without end.
        if time.monotonic() - asked > 2 * _TIMEOUT_SECONDS:
            raise sqlite3.OperationalError("it is too busy")
        return work()

    try:
        return await asyncio.get_running_loop().run_in_executor(threads, unless_late)
    except sqlite3.Error as error:
        raise StoreUnavailable(f"The {name} cannot be used ({error}).") from error


def _transaction[T](connection: sqlite3.Connection, begin: str, work: Work[T]) -> T:
    connection.execute(begin)
    try:
        result = work(connection)
        connection.execute("COMMIT")
    finally:
        if connection.in_transaction:
            connection.execute("ROLLBACK")
    return result


def _connect(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(path, timeout=_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False)


def _migrate(connection: sqlite3.Connection, migrations: Migrations, subject: str) -> None:
    def version() -> int:
        found = _version(connection)
        if found > len(migrations):
            raise OutgateError(f"{subject} was written by a newer Outgate; upgrade this one.")
        return found

    def migrate(_: sqlite3.Connection) -> None:
        for migration in migrations[version() :]:
            for statement in migration:
                connection.execute(statement)
        connection.execute(f"PRAGMA user_version = {len(migrations)}")

    deadline = time.monotonic() + _OPENING_SECONDS
    while True:
        try:
            behind = version() < len(migrations)
            connection.execute("PRAGMA journal_mode = WAL")  # a restored copy may have lost the mode
            if behind:
                _transaction(connection, "BEGIN IMMEDIATE", migrate)
            return
        except sqlite3.OperationalError as error:  # gateways that start together; SQLite does not wait here
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.02)
