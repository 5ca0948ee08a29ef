"""The door's room: how many client connections are open, and whose.

A stranger is a connection that has not yet shown a session, so no session's limits count it. One source's
strangers get a quarter of the room. Past that its oldest is closed, not its newest refused: many sandboxes
may share an address, and an honest client is a stranger only for a moment.

A plain proxy connection between its requests, when no passage stands for it.

It holds a place in its last session's share of the door, or one session could fill the door with idle
connections. It is closed when there is no such place, and when that session ends.
"""

import resource
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from outgate.policy.decision import Decision
from outgate.sessions.limits.limiter import Budgets
from outgate.sessions.limits.meters import Meter
from outgate.sessions.session import Session

_MAX_RESERVE = 512  # descriptors for pipes, lookups, the journal, the store, the API and turning clients away
_SMALL_SHARE = 64


def carried(wanted: int, each: int = 2) -> int:
    """`wanted`, or as many clients as the limit on descriptors can carry at `each` a client."""
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if descriptors == resource.RLIM_INFINITY:
        return wanted
    return min(wanted, (descriptors - min(descriptors // 2, _MAX_RESERVE)) // each)


class Census(Protocol):
    """The seats taken in all the workers of a gateway."""

    def add(self, amount: int) -> None: ...

    def elsewhere(self) -> int: ...


class Room:
    census: Census | None = None

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.share = max(capacity // 4, min(capacity // 2, _SMALL_SHARE), 1)
        self.seats: set[Seat] = set()
        self.strangers: dict[str, dict[Seat, socket.socket]] = {}  # by source, oldest first

    def enter(self, sock: socket.socket, source: str) -> "Seat | None":
        if len(self.seats) + (self.census.elsewhere() if self.census else 0) >= self.capacity:
            return None
        if self.census:
            self.census.add(1)
        seat = Seat(self, source)
        self.seats.add(seat)
        self.strangers.setdefault(source, {})[seat] = sock
        return seat

    def make_way(self, source: str) -> bool:
        """Close the source's oldest stranger if it has its whole share, and say whether it had."""
        strangers = self.strangers.get(source)
        if strangers is None or len(strangers) < self.share:
            return False
        seat, sock = next(iter(strangers.items()))
        seat.leave()
        with suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)  # whoever holds it finds it ended, and closes it
        return True


class Seat:
    """One connection's place. Its methods may be called again."""

    __slots__ = ("_room", "source")

    def __init__(self, room: Room, source: str) -> None:
        self._room = room
        self.source = source

    def identified(self) -> None:
        if (strangers := self._room.strangers.get(self.source)) is not None:
            strangers.pop(self, None)
            if not strangers:
                del self._room.strangers[self.source]

    def estranged(self, sock: socket.socket) -> None:
        """Count it among its source's strangers again."""
        if self in self._room.seats and self not in self._room.strangers.get(self.source, ()):
            self._room.make_way(self.source)
            self._room.strangers.setdefault(self.source, {})[self] = sock

    def leave(self) -> None:
        self.identified()
        if self._room.census and self in self._room.seats:
            self._room.census.add(-1)
        self._room.seats.discard(self)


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
