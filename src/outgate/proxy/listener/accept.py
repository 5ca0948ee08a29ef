"""The accept sequence, which every new connection goes through, whichever listener it arrives on.

1. Take a slot. If the source has its full share of unauthenticated connections, its oldest is closed first.
2. Wrap the socket in a `ClientSocket` with a deadline, which stops slowloris clients.
3. Run the listener's handler in a task that draining waits for and closing cancels.
4. Unless the handler passed the socket on, release the slot and close the socket, whatever went wrong.
"""

import asyncio
import logging
import socket
import time
from collections.abc import Awaitable, Callable

from outgate.audit.events import Kind
from outgate.base.net import reset_on_close
from outgate.policy.decision import refusal
from outgate.policy.model import Reason
from outgate.proxy.client.slots import ConnectionSlots, Slot
from outgate.proxy.client.socket import ClientLeft, ClientSocket
from outgate.proxy.decision_log import DecisionLog
from outgate.proxy.denial import Answer, Refusal
from outgate.proxy.transport.poller import Poller
from outgate.sessions.session import Session

log = logging.getLogger(__name__)

type Handler = Callable[[ClientSocket], Awaitable[bool]]  # returns whether it passed the socket on
type PendingClients = dict[ClientSocket, asyncio.Task[None]]

_EVERY_SECONDS = 10
_BUSY = Answer(503, "connection_limit_reached", retry=True, retry_after=1)
_SOURCE_EVICTED = "This address had too many unauthenticated connections, so the oldest was closed."
_CELL_EVICTED = "Too many refused connections of this cell were still open, so the oldest was closed."


class ClientAcceptor:
    """Runs the accept sequence for the proxy's own ports, or for the captured connections of one `cell`."""

    def __init__(
        self,
        slots: ConnectionSlots,
        pending: PendingClients,
        poller: Poller,
        decision_log: DecisionLog,
        cell: Session | None = None,
    ) -> None:
        """All acceptors of a gateway share `slots` and `pending`."""
        self._slots = slots
        self._pending = pending
        self._poller = poller
        # All cells have the same source address, so a cell's slots are counted under a key of its own.
        self.cell_key = None if cell is None else f"cell {id(self)}"
        full = f"The gateway has reached its cap of {slots.capacity} connections; retry shortly."
        self.rejected = DroppedClients(decision_log, full, cell)
        self._evicted = DroppedClients(decision_log, _SOURCE_EVICTED if cell is None else _CELL_EVICTED, cell)

    def accept(
        self, sock: socket.socket, source: str, handler: Handler, timeout: float, early: bytes = b""
    ) -> bool:
        """Run `handler` on a new connection, from which `early` has already been read.

        Returns False if no slot is free. The socket is then still the caller's.
        """
        key = self.cell_key or source
        if self._slots.evict_oldest(key):
            self._evicted.add(source)
        if (slot := self._slots.acquire(sock, key)) is None:
            return False
        self.start(sock, source, slot, handler, timeout, early)
        return True

    def start(
        self, sock: socket.socket, source: str, slot: Slot, handler: Handler, timeout: float, early: bytes
    ) -> None:
        """Run `handler` on a connection that already has a slot."""
        client = ClientSocket(self._poller, sock, source, slot, timeout, early)
        task = asyncio.Task(self._run(client, handler), loop=self._poller.loop, eager_start=True)
        if not task.done():
            self._pending[client] = task

    def record_dropped(self, *, final: bool = False) -> None:
        """Journal the rejected and evicted clients counted so far, if that is due or `final`."""
        self.rejected.record(final=final)
        self._evicted.record(final=final)

    async def _run(self, client: ClientSocket, handler: Handler) -> None:
        passed_on = False
        try:
            passed_on = await handler(client)
        except ClientLeft:
            pass
        except Exception:
            log.exception("A connection failed and was closed.")
        finally:
            # The task starts eagerly, so this always runs. A done callback would cost a turn of the loop.
            self._pending.pop(client, None)
            if not passed_on:
                if self.cell_key:  # a captured client must not take the close for the origin's empty reply
                    reset_on_close(client.sock)
                client.close()


class DroppedClients:
    """Journals clients that were dropped for lack of slots, without letting a flood fill the journal.

    The first is recorded at once. Later ones share an event, which has a `count` and the last source.
    """

    def __init__(self, decision_log: DecisionLog, detail: str, session: Session | None) -> None:
        self._decision_log = decision_log
        self._decision = refusal(Reason.RATE_LIMITED, detail)
        self._session = session
        self._count = 0
        self._source = ""
        self._quiet_until = 0.0

    def add(self, source: str) -> Refusal:
        """Count a client, and return the refusal to send it."""
        self._count += 1
        self._source = source
        return self.record() or Refusal(self._decision, _BUSY)

    def record(self, *, final: bool = False) -> Refusal | None:
        """Write one event for the clients counted so far, if that is due or `final`."""
        if not self._count or (time.monotonic() < self._quiet_until and not final):
            return None
        subject = {"source": self._source, "count": self._count}
        self._count, self._quiet_until = 0, time.monotonic() + _EVERY_SECONDS
        return self._decision_log.record(Kind.CONNECT, self._session, Refusal(self._decision, _BUSY), subject)
