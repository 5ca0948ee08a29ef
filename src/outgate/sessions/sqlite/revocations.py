"""The revocation log, which records revocations and changes of sessions separately from the store.

A revocation is written here first, so it reaches the other workers and survives a restart even while the
store is locked. The log also reveals a restored backup: the store then has an older revision than the log.

The file is kept with the journal, whose `session` events it indexes, but retention leaves it alone. A row
outlasts its session and that session's blocked sources.
"""

import asyncio
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from sqlite3 import Connection

import orjson

from outgate.sessions import records
from outgate.sessions.errors import StoreUnavailable
from outgate.sessions.records import Ending, SessionRecord
from outgate.sessions.sqlite.database import Database
from outgate.sessions.sqlite.sessions import select_records

type History = Callable[[float], Iterable[tuple[str, str]]]  # ids and actions of the events since a time

_MIGRATIONS = (
    (
        """CREATE TABLE sessions (
            id TEXT PRIMARY KEY,
            revision INTEGER NOT NULL,
            ended INTEGER NOT NULL,
            expires_at REAL NOT NULL,
            pending INTEGER NOT NULL,
            record TEXT
        ) WITHOUT ROWID""",  # with a record while it is pending, or has a source
        "CREATE INDEX sessions_with_record ON sessions (pending) WHERE record IS NOT NULL",
        "CREATE INDEX sessions_by_expiry ON sessions (expires_at) WHERE record IS NULL",
        # The journal alone knows what became of sessions that were made before this time.
        "CREATE TABLE begun (at REAL NOT NULL)",
    ),
)
_NOTE = """
    INSERT INTO sessions VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET
        revision = max(revision, excluded.revision), ended = excluded.ended,
        pending = excluded.pending, record = excluded.record
    WHERE excluded.ended OR NOT ended
"""
_CHANGES = ("updated", "granted")  # each adds one to the revision


class RevocationLog:
    """The log that the gateways of one state directory share. Each method may raise StoreUnavailable."""

    def __init__(self, path: Path, history: History | None, clock: Callable[[], float] = time.time) -> None:
        """`history` reads the journal, and is None if that has no earlier events."""
        self._database = Database(path, _MIGRATIONS, "revocation log")
        self._history = history
        self._clock = clock

    async def close(self) -> None:
        await self._database.close()

    async def note(self, changed: Iterable[SessionRecord], *, pending: bool = False) -> None:
        """Remember these revisions and endings. `pending` says that the store has yet to take them."""
        rows = [
            (
                record.id,
                record.revision,
                record.ending is not None,
                record.expires_at,
                pending,
                records.dump(record) if pending or record.sources else None,
            )
            for record in changed
        ]
        # An ending that is no longer pending needs no sync: it was synced while pending, and is stored.
        durable = pending or not all(ended for _, _, ended, *_ in rows)
        await self._database.write(lambda db: db.executemany(_NOTE, rows).close(), durable=durable)

    async def pending(self) -> list[SessionRecord]:
        return await self._with_record(pending=True)

    async def with_sources(self) -> list[SessionRecord]:
        """Return the sessions, live or ended, whose sources have not been released."""
        return await self._with_record(pending=False)

    async def ahead_of(self, live: Mapping[str, SessionRecord]) -> dict[str, int | None]:
        """Find the sessions that the log is ahead on.

        Map each to its later revision, or to None if it ended.
        """
        begun, known = await self._begun(), await self._look_up(live)
        older = [one for one in live.values() if one.created_at < begun and one.id not in known]
        if older and self._history is not None:
            await self.note(await asyncio.to_thread(_replayed, older, self._history))
            known = await self._look_up(live)
        return {id: at for id, at in known.items() if at is None or at > live[id].revision}

    async def purge(self, expired_before: float) -> None:
        query = "DELETE FROM sessions WHERE record IS NULL AND expires_at < ?"
        await self._database.write(lambda db: db.execute(query, (expired_before,)).close(), durable=False)

    async def _with_record(self, *, pending: bool) -> list[SessionRecord]:
        query = "SELECT record FROM sessions WHERE record IS NOT NULL AND pending = ?"
        return await self._database.read(lambda db: select_records(db, query, pending))

    async def _look_up(self, ids: Collection[str]) -> dict[str, int | None]:
        query = (
            "SELECT id, iif(ended, NULL, revision) FROM sessions WHERE id IN (SELECT value FROM json_each(?))"
        )
        listed = orjson.dumps(list(ids)).decode()
        return await self._database.read(lambda db: dict(db.execute(query, (listed,))))

    async def _begun(self) -> float:
        def begin(db: Connection) -> float:
            if (row := db.execute("SELECT at FROM begun").fetchone()) is None:
                db.execute("INSERT INTO begun VALUES (?)", row := (self._clock() if self._history else 0,))
            return float(row[0])

        return await self._database.write(begin, durable=False)


def _replayed(sessions: list[SessionRecord], history: History) -> list[SessionRecord]:
    """Return the sessions with the revisions and endings that the journal shows."""
    revisions = {one.id: 1 for one in sessions}
    endings: dict[str, Ending] = {}
    try:
        for id, action in history(min(one.created_at for one in sessions)):
            if id in revisions and action in _CHANGES:
                revisions[id] += 1
            elif id in revisions and action in Ending:
                endings[id] = Ending(action)
    except OSError as error:
        raise StoreUnavailable(
            f"The journal cannot be searched for revocations ({error.strerror})."
        ) from error
    revised = (replace(one, revision=revisions[one.id]) for one in sessions)
    return [
        replace(one, ending=endings[one.id], ended_at=time.time()) if one.id in endings else one
        for one in revised
    ]
