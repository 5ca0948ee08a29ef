"""Stores sessions in SQLite. Every write takes the next change number, by which other gateways find it."""

from collections.abc import Mapping, Sequence
from sqlite3 import Connection, DatabaseError

from outgate.policy.hosts import IPNetwork
from outgate.sessions import records
from outgate.sessions.errors import NoSuchSession, SourceTaken, StaleCursor, StaleRevision
from outgate.sessions.records import Ending, SessionRecord
from outgate.sessions.sqlite.database import Database

_FAMILY = """
    WITH RECURSIVE family(id) AS (
        SELECT ? UNION SELECT sessions.id FROM sessions, family WHERE parent = family.id
    )
    SELECT record FROM sessions JOIN family USING (id) WHERE ended_at IS NULL
"""
_HAS_SOURCES = "json_array_length(record, '$.sources') > 0"


class SqliteSessions:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._generation: int | None = database.generation  # the file that cursors refer to, if any

    async def create(self, record: SessionRecord, snapshots: Mapping[str, str]) -> None:
        def create(db: Connection) -> None:
            if record.parent is not None and _live_revision(db, record.parent) is None:
                raise NoSuchSession(f"The session {record.parent} has ended.", "parent")
            for source in record.sources:
                _claim(db, source, record.id)
            _put(db, record, snapshots)

        await self._database.write(create)

    async def replace(self, record: SessionRecord, snapshots: Mapping[str, str]) -> None:
        def replace(db: Connection) -> None:
            if _live_revision(db, record.id) != record.revision - 1:
                raise StaleRevision(f"The session {record.id} has changed meanwhile; read it again.")
            _put(db, record, snapshots)

        await self._database.write(replace)

    async def end(self, id: str, ending: Ending, now: float) -> Sequence[SessionRecord]:
        def end(db: Connection) -> list[SessionRecord]:
            ended = records.ended(select_records(db, _FAMILY, id), id, ending, now)
            for record in ended:
                _put(db, record, {})
                db.execute("DELETE FROM sources WHERE session = ?", (record.id,))
            return ended

        # An expiry that a power cut loses is simply found again.
        return await self._database.write(end, durable=ending is not Ending.EXPIRED)

    async def put_ended(self, record: SessionRecord) -> None:
        def put(db: Connection) -> None:
            row = db.execute("SELECT revision, ended_at FROM sessions WHERE id = ?", (record.id,)).fetchone()
            if row and (row[0] != record.revision - 1 or row[1] is None):
                raise StaleRevision(f"The session {record.id} has changed meanwhile; try again.")
            _put(db, record, {})

        await self._database.write(put)

    async def get(self, id: str) -> SessionRecord | None:
        found = await self._database.read(
            lambda db: select_records(db, "SELECT record FROM sessions WHERE id = ?", id)
        )
        return found[0] if found else None

    async def snapshot(self, key: str) -> str:
        def snapshot(db: Connection) -> str:
            row = db.execute("SELECT policy FROM snapshots WHERE key = ?", (key,)).fetchone()
            if row is None:
                raise DatabaseError("a session's policy is missing")
            return str(row[0])

        return await self._database.read(snapshot)

    async def changes(self, cursor: int) -> tuple[Sequence[SessionRecord], int]:
        def changes(db: Connection) -> tuple[list[SessionRecord], int]:
            (latest,) = db.execute("SELECT latest FROM changes").fetchone() or (-1,)
            # An older copy reuses change numbers, so revocations would go unseen even after it catches up.
            if cursor and (latest < cursor or self._generation != self._database.generation):
                self._generation = None
                raise StaleCursor(rewound=True)
            if latest < 0:
                raise DatabaseError("its count of changes is missing")
            self._generation = self._database.generation
            query = "SELECT record FROM sessions WHERE change > ?" + (
                "" if cursor else f" AND (ended_at IS NULL OR {_HAS_SOURCES})"
            )
            return select_records(db, query, cursor), latest

        return await self._database.read(changes)

    async def purge(self, ended_before: float) -> None:
        def purge(db: Connection) -> None:
            db.execute(f"DELETE FROM sessions WHERE ended_at < ? AND NOT {_HAS_SOURCES}", (ended_before,))
            db.execute(
                "DELETE FROM snapshots WHERE key NOT IN (SELECT policy FROM sessions "
                "UNION SELECT ceiling FROM sessions WHERE ceiling IS NOT NULL)"
            )

        await self._database.write(purge, durable=False)


def _live_revision(db: Connection, id: str) -> int | None:
    row = db.execute("SELECT revision FROM sessions WHERE id = ? AND ended_at IS NULL", (id,)).fetchone()
    return row[0] if row else None


def _claim(db: Connection, source: IPNetwork, session: str) -> None:
    first, last = records.span(source)
    # Stored ranges never overlap, so only the last one that starts before this ends can reach into it.
    query = "SELECT last FROM sources WHERE first <= ? ORDER BY first DESC LIMIT 1"
    if (row := db.execute(query, (last,)).fetchone()) and row[0] >= first:
        raise SourceTaken(source)
    db.execute("INSERT INTO sources VALUES (?, ?, ?)", (first, last, session))


def _put(db: Connection, record: SessionRecord, snapshots: Mapping[str, str]) -> None:
    db.executemany("INSERT OR IGNORE INTO snapshots VALUES (?, ?)", snapshots.items())
    db.execute("UPDATE changes SET latest = latest + 1")
    columns = (
        record.revision,
        record.parent,
        record.policy,
        record.ceiling,
        record.expires_at,
        record.ended_at,
    )
    db.execute(
        "INSERT OR REPLACE INTO sessions VALUES (?, (SELECT latest FROM changes), ?, ?, ?, ?, ?, ?, ?)",
        (record.id, *columns, records.dump(record)),
    )


def select_records(db: Connection, query: str, argument: object) -> list[SessionRecord]:
    if isinstance(argument, str) and not argument.isascii():  # no id looks so, and SQLite may reject it
        return []
    try:
        return [records.load(text) for (text,) in db.execute(query, (argument,))]
    except (ValueError, TypeError, KeyError) as error:
        raise DatabaseError("a session's record is damaged") from error
