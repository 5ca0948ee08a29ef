"""A plain proxy connection between its requests, when no passage stands for it.

It holds a place in its last session's share of the door, or one session could fill the door with idle
connections. It is closed when there is no such place, and when that session ends.
"""

from collections.abc import Callable

from outgate.policy.decision import Decision
from outgate.sessions.budgets import Budgets
from outgate.sessions.meters import Meter
from outgate.sessions.session import Session


class KeepAlive:
    __slots__ = ("_budgets", "_close", "_session", "_share")

    def __init__(self, budgets: Budgets, close: Callable[[], None]) -> None:
        self._budgets = budgets
        self._close = close
        self._session: Session | None = None
        self._share: Meter | None = None

    def begin(self, session: Session | None) -> None:
        """A request has ended. One of no session does not free the connection from the session before."""
        self.end()
        if (session := session or self._session) is None:
            return
        self._session = session
        if session.barred is None and (share := self._budgets.take_place(session)):
            self._share = share
            session.idle.add(self)
        else:
            self._close()

    def end(self) -> None:
        """A request has begun, or the connection is gone."""
        if self._session is not None and self._share is not None:
            self._session.idle.remove(self)
            self._share.take(-1)
            self._share = None

    def recheck(self) -> None:
        if self._session is not None and self._session.barred is not None:
            self._close()

    def abort(self, why: Decision) -> None:
        self._close()
