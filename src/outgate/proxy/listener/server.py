"""The door: accepts clients while it has room, tells which dialect each speaks, and keeps them in time.

The record of clients that the door had no room for. A flood of them must not fill the journal.
"""

import asyncio
import logging
import socket
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress

from outgate.audit.events import Kind
from outgate.base.net import Acceptor
from outgate.base.watchdog import essential
from outgate.policy.decision import refusal
from outgate.policy.model import Reason
from outgate.proxy.decision_log import DecisionLog
from outgate.proxy.denial import Answer, Refusal
from outgate.proxy.dispatch import Dispatcher
from outgate.proxy.listener.client import ClientLeft, ClientSocket
from outgate.proxy.listener.connect import HttpConnect, ProxyProtocol
from outgate.proxy.listener.slots import ConnectionSlots, Slot, carried
from outgate.proxy.listener.socks import Socks4, Socks5
from outgate.proxy.timeouts import Timeouts
from outgate.proxy.transport.tls_bridge import DESCRIPTORS, Bridge
from outgate.sessions.session import Session

_EVERY_SECONDS = 10
_BUSY = Answer(503, "connection_limit_reached", retry=True, retry_after=1)


class Overflow:
    """The first is recorded at once. Later ones share an event, with a `count` and the last source."""

    def __init__(self, decision_log: DecisionLog, detail: str, session: Session | None = None) -> None:
        self._session = session
        self._decision_log = decision_log
        self._decision = refusal(Reason.RATE_LIMITED, detail)
        self._count = 0
        self._source = ""
        self._quiet_until = 0.0

    def add(self, source: str) -> Refusal:
        """Count a client, and give the refusal to tell it."""
        self._count += 1
        self._source = source
        return self.record() or Refusal(self._decision, _BUSY)

    def record(self, *, last: bool = False) -> Refusal | None:
        """Write those counted so far, if it is time to."""
        if not self._count or (time.monotonic() < self._quiet_until and not last):
            return None
        subject = {"source": self._source, "count": self._count}
        self._count, self._quiet_until = 0, time.monotonic() + _EVERY_SECONDS
        return self._decision_log.record(Kind.CONNECT, self._session, Refusal(self._decision, _BUSY), subject)


log = logging.getLogger(__name__)

FULL = "The gateway has its most connections open; try again shortly."
_CROWDED = "Too many connections from this address had shown no session, so the oldest was closed."
_TURNED_AWAY_AT_ONCE = 32
_FIRST_BYTE_SECONDS = 0.5


class ProxyServer:
    def __init__(self, dispatcher: Dispatcher, timeouts: Timeouts, cap: int, tls_hops: int = 0) -> None:
        """`tls_hops` is how many bridges a connection may need."""
        self._timeouts = timeouts
        self._loop = asyncio.get_running_loop()
        self.dispatcher = dispatcher
        self.poller = dispatcher.poller
        self._open = self.dispatcher.open
        self.room = ConnectionSlots(carried(cap, 2 + DESCRIPTORS * tls_hops))
        self.bridges: set[Bridge] = set()  # of the TLS listener
        self._overflow_slots = ConnectionSlots(
            _TURNED_AWAY_AT_ONCE
        )  # those who are being told that there is no room
        self._full = Overflow(dispatcher.decision_log, FULL)
        self._crowded = Overflow(dispatcher.decision_log, _CROWDED)
        self._acceptors: list[Acceptor] = []
        self._arriving: set[asyncio.Task[None]] = set()
        self._sweeper = self._loop.call_later(timeouts.sweep, self._sweep)

    @property
    def capacity(self) -> int:
        """The cap on connections, lowered to what the limit on descriptors can carry."""
        return self.room.capacity

    @property
    def connections(self) -> int:
        """The clients' open connections, with those that have asked for nothing yet."""
        return len(self.room.slots)

    def listen(
        self, listener: socket.socket, front: Callable[[socket.socket, str], None] | None = None
    ) -> None:
        """With a `front`, that takes each new connection, and passes it on to `receive`."""
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # accepted sockets inherit it
        self._acceptors.append(Acceptor(listener, front or self.receive))

    def slot_early(self, sock: socket.socket, source: str) -> Slot | None:
        """A place for a step before the door. Without room it is on the doorstep, to be told so later."""
        if self.room.make_way(source):
            self._crowded.add(source)
        slot = self.room.enter(sock, source) or self._overflow_slots.enter(sock, source)
        if slot is None:
            self._full.add(source)
        return slot

    def start(self, arrival: Coroutine[None, None, None]) -> asyncio.Task[None]:
        """Run the first steps of a connection. Draining waits for them, and closing cancels them."""
        task = asyncio.Task(arrival, loop=self._loop, eager_start=True)
        if not task.done():
            self._arriving.add(task)
            task.add_done_callback(self._arriving.discard)
        return task

    def cut(self, source: str, problem: Refusal) -> None:
        """Cut the open connections whose seats are this source's."""
        for connection in [one for one, slot in self._open.items() if slot.source == source]:
            connection.cut(problem)

    async def drain(self) -> None:
        """Take no new client, and wait for those under way."""
        for acceptor in self._acceptors:
            acceptor.close()
        while self._arriving or self._open or self.bridges:
            for connection in list(self._open):
                connection.drain()
            await asyncio.sleep(0.02)

    async def close(self) -> None:
        for acceptor in self._acceptors:
            acceptor.close()
        self._sweeper.cancel()
        for task in self._arriving:
            task.cancel()
        await asyncio.gather(*self._arriving, return_exceptions=True)
        self.dispatcher.close()
        for bridge in list(self.bridges):
            bridge.abort()
        self._full.record(last=True)
        self._crowded.record(last=True)

    def _sweep(self) -> None:
        self._sweeper = self._loop.call_later(self._timeouts.sweep, self._sweep)
        now = self._loop.time()
        for connection in list(self._open):
            try:
                connection.sweep(now)
            except Exception as error:  # or one faulty connection would free the others from their limits
                with essential("Cutting a connection"):
                    connection.cut(Refusal.of(error))
        self._full.record()
        self._crowded.record()

    def receive(self, sock: socket.socket, source: str, early: bytes = b"") -> None:
        """A new client, and what has been read from it already."""
        if self.room.make_way(source):
            self._crowded.add(source)
        if slot := self.room.enter(sock, source):
            client = ClientSocket(self.poller, sock, source, slot, self._timeouts.opening, early)
            _ = self.start(self._arrive(client))
            return
        refusal = self._full.add(source)
        if slot := self._overflow_slots.enter(sock, source):
            client = ClientSocket(self.poller, sock, source, slot, _FIRST_BYTE_SECONDS, early)
            _ = self.start(self._turn_away(client, refusal))
            return
        with sock, suppress(OSError):  # no descriptor is left to wait with
            sock.send(refusal.closing_response())

    async def _arrive(self, client: ClientSocket) -> None:
        handed_on = False
        try:
            if await client.is_plain_request():
                await self.dispatcher.serve_plain(client)
                handed_on = True
            else:
                handed_on = await self.dispatcher.connect(client, self._protocol(client))
        except ClientLeft:
            pass
        except Exception:
            log.exception("A connection failed and was closed.")
        finally:
            if not handed_on:
                client.close()

    async def _turn_away(self, client: ClientSocket, refusal: Refusal) -> None:
        try:
            with suppress(ClientLeft):
                await client.is_plain_request()  # for its first bytes
            await client.send_last(self._protocol(client).refused(refusal))
        finally:
            client.close()

    def _protocol(self, client: ClientSocket) -> ProxyProtocol:
        if client.received.startswith(b"\x05"):
            return Socks5(self.dispatcher.identify)
        return Socks4() if client.received.startswith(b"\x04") else HttpConnect()
