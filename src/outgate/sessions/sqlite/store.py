"""Implements the store interface on SQLite."""

import time

from outgate.base.state_dir import StateDir
from outgate.sessions.sqlite.approvals import SqliteApprovals
from outgate.sessions.sqlite.database import Database
from outgate.sessions.sqlite.ledger import SqliteLedger
from outgate.sessions.sqlite.sessions import SqliteSessions

_FILE = "sessions.db"


class SqliteStore:
    def __init__(self, state: StateDir) -> None:
        self._database = Database(state.path / _FILE)
        self.sessions = SqliteSessions(self._database)
        self.ledger = SqliteLedger(self._database)
        self.approvals = SqliteApprovals(self._database)

    @staticmethod
    def exists(state: StateDir) -> bool:
        return (state.path / _FILE).exists()

    def clock(self) -> float:
        return time.time()

    async def close(self) -> None:
        await self._database.close()
