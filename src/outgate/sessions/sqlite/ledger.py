"""Stores the ledger in SQLite. Draws are not synced, so they survive a killed process but not a power cut."""

from collections.abc import Sequence
from dataclasses import replace
from sqlite3 import Connection

import orjson

from outgate.policy.limits import Measure
from outgate.sessions.limits.ledger import Account, Draw, Key, Lease, aged, renewed, settle
from outgate.sessions.sqlite.database import Database

_COLUMNS = "since, spent, epoch, warned, shares"
_KEY = "owner = ? AND ceiling = ? AND rule = ? AND measure = ?"
_NAMES_KEY = "owner = ? AND ceiling = ? AND rule = ?"


class SqliteLedger:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def draw(self, draws: Sequence[Draw], now: float) -> Sequence[Lease]:
        return await self._database.write(lambda db: [_draw(db, draw, now) for draw in draws], durable=False)

    async def accounts(self, owner: str) -> dict[Key, Account]:
        return await self._database.read(lambda db: _accounts(db, owner))

    async def reset(self, owner: str, measure: Measure | None, now: float, *, ceiling: bool) -> None:
        def reset(db: Connection) -> None:
            for key, account in _accounts(db, owner).items():
                if key.is_reset_by(measure, ceiling):
                    _put(db, key, renewed(account, now))
                    _forget_names(db, key)

        await self._database.write(reset)


def _accounts(db: Connection, owner: str) -> dict[Key, Account]:
    query = f"SELECT ceiling, rule, measure, {_COLUMNS} FROM accounts WHERE owner = ?"
    return {
        Key(owner, bool(ceiling), rule, Measure(measure)): _account(*account)
        for ceiling, rule, measure, *account in db.execute(query, (owner,))
    }


def _draw(db: Connection, draw: Draw, now: float) -> Lease:
    key = draw.key
    row = db.execute(f"SELECT {_COLUMNS} FROM accounts WHERE {_KEY}", key).fetchone()
    stored = _account(*row) if row else Account(now)
    account = aged(stored, draw.limit, now)
    if account.epoch != stored.epoch:
        _forget_names(db, key)
    current = draw.epoch == account.epoch
    repeats = sum(not _add_name(db, key, name) for name in draw.names) if current else 0
    account, lease = settle(account, draw, now, repeats)
    _put(db, key, account)
    if key.measure is not Measure.NAMES:
        return lease
    query = f"SELECT name FROM names WHERE {_NAMES_KEY} AND number > ?"
    unseen = db.execute(query, (*key[:3], draw.known if current else 0))
    return replace(lease, names=tuple(name for (name,) in unseen))


def _put(db: Connection, key: Key, account: Account) -> None:
    columns = (
        account.since,
        account.spent,
        account.epoch,
        account.warned,
        orjson.dumps(account.shares).decode(),
    )
    db.execute("INSERT OR REPLACE INTO accounts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", (*key, *columns))


def _account(since: float, spent: float, epoch: int, warned: int, shares: str) -> Account:
    return Account(since, spent, epoch, warned, orjson.loads(shares))


def _add_name(db: Connection, key: Key, name: bytes) -> bool:
    number = f"(SELECT COALESCE(MAX(number), 0) + 1 FROM names WHERE {_NAMES_KEY})"
    insert = f"INSERT OR IGNORE INTO names VALUES (?, ?, ?, {number}, ?)"
    return bool(db.execute(insert, (*key[:3], *key[:3], name)).rowcount)


def _forget_names(db: Connection, key: Key) -> None:
    if key.measure is Measure.NAMES:
        db.execute(f"DELETE FROM names WHERE {_NAMES_KEY}", key[:3])
