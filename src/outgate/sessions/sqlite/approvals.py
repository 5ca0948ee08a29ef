"""Stores approvals in SQLite."""

from collections.abc import Collection, Sequence
from sqlite3 import Connection, DatabaseError

import orjson

from outgate.sessions.approvals.records import Approval, State, dump, load
from outgate.sessions.approvals.store import KEEP_CLOSED, KEEP_SECONDS, MAX_MARKS, PendingCaps
from outgate.sessions.sqlite.database import Database

_WAITING = "SELECT count(*), total(owner = ?) FROM approvals WHERE pending AND expires_at > ?"
_PURGE = """
    DELETE FROM approvals WHERE NOT pending AND coalesce(stands_until, 0) < :now
    AND (expires_at < :now - :seconds OR number <= (SELECT max(number) FROM approvals) - :rows)
"""
_BY_ID = "SELECT record FROM approvals WHERE id IN (SELECT value FROM json_each(?))"
_STANDING = """
    SELECT record FROM approvals WHERE covers IN (SELECT value FROM json_each(?)) AND stands_until > ?
"""
_GRANTED = """
    SELECT record FROM approvals INDEXED BY approvals_standing
    WHERE stands_until > ? AND json_extract(record, '$.votes[#-1].at') >= ?
"""


class SqliteApprovals:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def add(self, approval: Approval, caps: PendingCaps) -> bool:
        def add(db: Connection) -> bool:
            total, own = db.execute(_WAITING, (approval.owner, approval.asked_at)).fetchone()
            if own >= caps.session or total >= caps.total:
                return False
            db.execute(_PURGE, {"now": approval.asked_at, "seconds": KEEP_SECONDS, "rows": KEEP_CLOSED})
            db.execute(
                "INSERT INTO approvals VALUES (NULL, ?, 1, 1, ?, ?, ?, NULL, ?)",
                (approval.id, approval.owner, approval.covers, approval.expires_at, dump(approval)),
            )
            return True

        # A power cut ends the request too, so nothing here has to outlast one.
        return await self._database.write(add, durable=False)

    async def replace(self, approval: Approval) -> bool:
        query = (
            "UPDATE approvals SET revision = revision + 1, pending = ?, stands_until = ?, record = ? "
            "WHERE id = ? AND revision = ?"
        )
        values = approval.state is State.PENDING, approval.stands_until, dump(approval)
        return await self._database.write(
            lambda db: db.execute(query, (*values, approval.id, approval.revision - 1)).rowcount == 1,
            durable=False,
        )

    async def get(self, ids: Collection[str]) -> Sequence[Approval]:
        return await self._select(_BY_ID, _array(ids))

    async def pending(self) -> Sequence[Approval]:
        return await self._select("SELECT record FROM approvals WHERE pending ORDER BY number")

    async def standing(self, covers: Collection[str], now: float) -> Sequence[Approval]:
        return await self._select(_STANDING, _array(covers), now)

    async def granted(self, since: float, now: float) -> Sequence[Approval]:
        return await self._select(_GRANTED, now, since)

    async def mark(self, owner: str, key: str, now: float, until: float) -> None:
        def mark(db: Connection) -> None:
            db.execute("DELETE FROM marks WHERE until <= ?", (now,))
            if db.execute("SELECT count(*) FROM marks WHERE owner = ?", (owner,)).fetchone()[0] < MAX_MARKS:
                db.execute("INSERT OR IGNORE INTO marks VALUES (?, ?, ?)", (owner, key, until))

        await self._database.write(mark, durable=False)

    async def marked(self, owner: str, key: str, now: float) -> bool:
        query = "SELECT 1 FROM marks WHERE owner = ? AND key = ? AND until > ?"
        return await self._database.read(lambda db: bool(db.execute(query, (owner, key, now)).fetchone()))

    async def _select(self, query: str, *arguments: object) -> list[Approval]:
        def select(db: Connection) -> list[Approval]:
            try:
                return [load(text) for (text,) in db.execute(query, arguments)]
            except (ValueError, TypeError, KeyError) as error:
                raise DatabaseError("the record of an approval is damaged") from error

        return await self._database.read(select)


def _array(texts: Collection[str]) -> str:
    return orjson.dumps(list(texts)).decode()
