"""Counts open client connections against the gateway's cap, and shares the slots fairly.

A connection is unauthenticated until it shows a session, so no session's limits count it. To stop a
connection flood, one source's unauthenticated connections get only a share of the slots, usually a quarter.
Beyond that its oldest is closed, rather than its newest refused: many clients may share an address, and an
honest one is unauthenticated only for a moment.
"""

import resource
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from outgate.policy.decision import Decision
from outgate.sessions.limits.limiter import Limiter
from outgate.sessions.limits.meters import Meter
from outgate.sessions.session import Session

_MAX_RESERVE = 512  # descriptors for pipes, lookups, the journal, the store, the API and rejecting clients
_SMALL_SHARE = 64


def within_descriptor_limit(wanted: int, each: int = 2) -> int:
    """Return `wanted`, or fewer if the descriptor limit allows fewer at `each` descriptors apiece."""
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if descriptors == resource.RLIM_INFINITY:
        return wanted
    return min(wanted, (descriptors - min(descriptors // 2, _MAX_RESERVE)) // each)


class SharedCount(Protocol):
    """The number of slots in use across all workers of a gateway."""

    def add(self, amount: int) -> None: ...

    def elsewhere(self) -> int: ...


class ConnectionSlots:
    shared_count: SharedCount | None = None

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.share = max(capacity // 4, min(capacity // 2, _SMALL_SHARE), 1)
        self.slots: set[Slot] = set()
        self.unauthenticated: dict[str, dict[Slot, socket.socket]] = {}  # by source, oldest first

    def acquire(self, sock: socket.socket, source: str) -> "Slot | None":
        if len(self.slots) + (self.shared_count.elsewhere() if self.shared_count else 0) >= self.capacity:
            return None
        if self.shared_count:
            self.shared_count.add(1)
        slot = Slot(self, source)
        self.slots.add(slot)
        self.unauthenticated.setdefault(source, {})[slot] = sock
        return slot

    def evict_oldest(self, source: str) -> bool:
        """Close the source's oldest unauthenticated connection if its share is full.

        Return whether it was.
        """
        unauthenticated = self.unauthenticated.get(source)
        if unauthenticated is None or len(unauthenticated) < self.share:
            return False
        slot, sock = next(iter(unauthenticated.items()))
        slot.release()
        with suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)  # its owner sees the end of the stream, and closes it
        return True


class Slot:
    """One connection's slot. Its methods are idempotent."""

    __slots__ = ("_slots", "source")

    def __init__(self, slots: ConnectionSlots, source: str) -> None:
        self._slots = slots
        self.source = source

    def identified(self) -> None:
        if (unauthenticated := self._slots.unauthenticated.get(self.source)) is not None:
            unauthenticated.pop(self, None)
            if not unauthenticated:
                del self._slots.unauthenticated[self.source]

    def mark_unauthenticated(self, sock: socket.socket) -> None:
        """Count the connection among its source's unauthenticated ones again."""
        if self in self._slots.slots and self not in self._slots.unauthenticated.get(self.source, ()):
            self._slots.evict_oldest(self.source)
            self._slots.unauthenticated.setdefault(self.source, {})[self] = sock

    def release(self) -> None:
        self.identified()
        if self._slots.shared_count and self in self._slots.slots:
            self._slots.shared_count.add(-1)
        self._slots.slots.discard(self)


class KeepAlive:
    """Accounts for a plain HTTP proxy connection while it is idle between requests.

    It counts against its last session's share of connections, or one session could fill every slot with idle
    connections. It is closed if that share is used up, and when that session ends.
    """

    __slots__ = ("_close", "_limiter", "_session", "_share")

    def __init__(self, limiter: Limiter, close: Callable[[], None]) -> None:
        self._limiter = limiter
        self._close = close
        self._session: Session | None = None
        self._share: Meter | None = None

    def begin(self, session: Session | None) -> None:
        """Start an idle period after a request.

        After a request without a session, the connection still counts against the previous session.
        """
        self.end()
        if (session := session or self._session) is None:
            return
        self._session = session
        if session.barred is None and (share := self._limiter.take_slot(session)):
            self._share = share
            session.idle.add(self)
        else:
            self._close()

    def end(self) -> None:
        """End the idle period, because a request has begun or the connection is closed."""
        if self._session is not None and self._share is not None:
            self._session.idle.remove(self)
            self._share.take(-1)
            self._share = None

    def recheck(self) -> None:
        if self._session is not None and self._session.barred is not None:
            self._close()

    def abort(self, why: Decision) -> None:
        self._close()
