"""From "a client asked for host:port" to its handling: judges it, checks what it then speaks, hands it on.

Plain HTTP is always inspected, since that needs no decryption. Only `raw` carries other protocols.
"""

import asyncio
from contextlib import suppress
from typing import Protocol

from outgate.audit.events import Kind
from outgate.policy.hosts import parse_authority, parse_host
from outgate.policy.model import Connection, Handling, Reason
from outgate.proxy.admission import Admission
from outgate.proxy.admitted import Passage
from outgate.proxy.approval_gate import Waiting
from outgate.proxy.denial import Fields, Refusal
from outgate.proxy.dialer import dial
from outgate.proxy.inspect.connection import Inspector
from outgate.proxy.listener.client import ClientLeft, Opening, Speech
from outgate.proxy.listener.client_hello import HANDSHAKE_RECORD
from outgate.proxy.listener.connect import Answers, Dialect
from outgate.proxy.listener.slots import Seat
from outgate.proxy.redirects import Redirects
from outgate.proxy.timeouts import Timeouts
from outgate.proxy.transport.poller import Poller
from outgate.proxy.tunnel import Splicer, Tunnel

_TLS_ACCESS_DENIED = b"\x15\x03\x03\x00\x02\x02\x31"
_TLS_INTERNAL_ERROR = b"\x15\x03\x03\x00\x02\x02\x50"


class Open(Protocol):
    """A client's connection that has passed the door."""

    def sweep(self, now: float) -> None:
        """Enforce its time limits."""

    def drain(self) -> None:
        """Close as soon as nothing is under way."""

    def cut(self, problem: Refusal) -> None: ...


class Handlings:
    def __init__(
        self,
        admission: Admission,
        inspector: Inspector,
        redirects: Redirects,
        waiting: Waiting,
        timeouts: Timeouts,
    ) -> None:
        self.open: dict[Open, Seat] = {}
        self._admission = admission
        self._inspector = inspector
        self.waiting = waiting
        self._redirects = redirects
        self._timeouts = timeouts
        self.poller = Poller()
        self._splicer = Splicer(self.poller, timeouts)

    def close(self) -> None:
        for connection in list(self.open):
            connection.cut(Refusal.because(Reason.INTERNAL_ERROR, "The gateway is shutting down."))
        self._splicer.carriers.close()
        self.poller.close()

    async def connect(self, client: Opening, dialect: Dialect) -> bool:
        """Whether the client's socket was handed on. If not, it has had its answer."""
        subject: Fields = {"source": client.source, "via": dialect.via}
        session = None
        try:
            ask = await dialect.ask(client)
            subject["host"] = ask.target.rpartition("@")[2]
            try:
                host, port = parse_authority(ask.target, None)
                subject["host"], subject["port"] = host.text, port
            finally:  # also for a bad host, which is then on that session's record
                session = await self._admission.identify(client.source, ask.token)
                if ask.objection is not None:
                    raise ask.objection
            subject["redirected_from"] = self._redirects.led_to(session, host, port)
            client.seat.identified()
            clerk = self.waiting.at_door(client.left, ask.intent)
            passage = await self._admission.admit(session, Connection(host, port), subject, clerk)
        except ClientLeft:
            raise
        except Exception as error:
            refusal = Refusal.of(error)
            if (
                session is None and refusal.decision.reason is Reason.INVALID_REQUEST
            ):  # before any credentials
                session = self._admission.sessions.identify(client.source)
            refusal = self._admission.logbook.record(Kind.CONNECT, session, refusal, subject)
            await client.send_last(dialect.refused(refusal))
            return False
        return await self.see_through(client, dialect, passage)

    async def see_through(self, client: Opening, dialect: Answers, passage: Passage) -> bool:
        """Carry an admitted connection to its handling. If it does not get there, its passage ends here."""
        task = asyncio.current_task()
        assert task is not None

        def cut(problem: Refusal) -> None:
            task.cancel()
            if passage.status is not None:
                passage.end(problem)
                return
            with suppress(ClientLeft):  # it still waits for the answer
                client.send(dialect.refused(self._admission.logbook.withdraw(passage, problem)))

        passage.cut = cut
        try:
            await self._hand_on(client, dialect, passage)
        except (ClientLeft, asyncio.CancelledError):
            passage.end()
            raise
        except Exception as error:
            await self._turn_away(client, dialect, passage, Refusal.of(error))
            return False
        return True

    async def _hand_on(self, client: Opening, dialect: Answers, passage: Passage) -> None:
        if passage.handling is Handling.RAW:
            await self._tunnel(client, dialect, passage)
            return
        _establish(client, dialect, passage)
        client.allow(self._timeouts.server_first if passage.session.dry_run else self._timeouts.opening)
        speech = await client.speech()
        client.allow(self._timeouts.opening)
        if speech is Speech.OTHER:
            await self._admission.admit_opaque(passage, self.waiting.at_door(client.left))
            await self._tunnel(client, dialect, passage)
            return
        if speech is Speech.TLS:
            name = await client.server_name()
            if name is not None and name != passage.destination.host.text:
                await self._admission.refuse_leak(passage.session, name, "the TLS hello's server name")
            _check_server_name(passage, name)
        if speech is Speech.TLS and passage.handling is Handling.TUNNEL:
            await self._tunnel(client, dialect, passage)
        else:
            passage.handling = Handling.INSPECT
            await self.inspect(client, passage, speech)

    async def _tunnel(self, client: Opening, dialect: Answers, passage: Passage) -> None:
        origin = await dial(passage, self._timeouts.dial, self.poller.first_ready)
        try:
            if passage.status is None:
                _establish(client, dialect, passage)
        except ClientLeft:
            origin.close()
            raise
        tunnel = Tunnel(self._splicer, passage, client.sock, origin, self._closed)
        self.open[tunnel] = client.seat
        try:
            tunnel.start(bytes(client.received))
        except Exception as error:
            tunnel.cut(Refusal.of(error))

    async def inspect(self, client: Opening, passage: Passage | None, speech: Speech) -> None:
        inspection = await self._inspector.take(client, passage, speech, self._closed)
        self.open[inspection] = client.seat
        inspection.start()

    async def _turn_away(self, client: Opening, dialect: Answers, passage: Passage, refusal: Refusal) -> None:
        """End a connection that went wrong after it was allowed, in whatever its client can still read."""
        established = passage.status is not None
        refusal = self._admission.logbook.withdraw(passage, refusal)
        if refusal.decision.reason is Reason.CLIENT_TLS_FAILED:
            return  # TLS has had the last word
        if not established:
            if reply := dialect.refused(refusal):
                await client.send_last(reply)
        elif client.received.startswith(bytes([HANDSHAKE_RECORD])):
            await client.send_last(
                _TLS_INTERNAL_ERROR if refusal.answer.status >= 500 else _TLS_ACCESS_DENIED
            )

    def _closed(self, connection: Open) -> None:
        if connection in self.open:
            self.open.pop(connection).leave()


def _establish(client: Opening, dialect: Answers, passage: Passage) -> None:
    client.send(dialect.established)
    passage.status = 200


def _check_server_name(passage: Passage, name: str | None) -> None:
    """Stops a client from reaching another site behind an allowed host's address."""
    host = passage.destination.host
    if name is None:
        if passage.handling is Handling.TUNNEL and host.address is None:
            detail = f"A tunnel to {host.text} must name it in the TLS hello."
            raise Refusal.because(Reason.HOST_MISMATCH, detail)
    elif name != host.text and (named := parse_host(name)) != host:
        raise Refusal.because(Reason.HOST_MISMATCH, f"The TLS hello names {named.text}, not {host.text}.")
