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
from outgate.proxy.admitted import Admitted
from outgate.proxy.approval_gate import ApprovalGate
from outgate.proxy.denial import Fields, Refusal
from outgate.proxy.dialer import dial
from outgate.proxy.inspect.connection import Inspector
from outgate.proxy.listener.client import ClientLeft, ClientSocket, SniffedProtocol
from outgate.proxy.listener.client_hello import HANDSHAKE_RECORD
from outgate.proxy.listener.connect import Answers, ProxyProtocol
from outgate.proxy.listener.slots import Slot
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
        waiting: ApprovalGate,
        timeouts: Timeouts,
    ) -> None:
        self.open: dict[Open, Slot] = {}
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
        self._splicer.splice_buffers.close()
        self.poller.close()

    async def connect(self, client: ClientSocket, protocol: ProxyProtocol) -> bool:
        """Whether the client's socket was handed on. If not, it has had its answer."""
        subject: Fields = {"source": client.source, "via": protocol.via}
        session = None
        try:
            ask = await protocol.ask(client)
            subject["host"] = ask.target.rpartition("@")[2]
            try:
                host, port = parse_authority(ask.target, None)
                subject["host"], subject["port"] = host.text, port
            finally:  # also for a bad host, which is then on that session's record
                session = await self._admission.identify(client.source, ask.token)
                if ask.objection is not None:
                    raise ask.objection
            subject["redirected_from"] = self._redirects.led_to(session, host, port)
            client.slot.identified()
            clerk = self.waiting.at_door(client.left, ask.intent)
            admitted = await self._admission.admit(session, Connection(host, port), subject, clerk)
        except ClientLeft:
            raise
        except Exception as error:
            refusal = Refusal.of(error)
            if (
                session is None and refusal.decision.reason is Reason.INVALID_REQUEST
            ):  # before any credentials
                session = self._admission.sessions.identify(client.source)
            refusal = self._admission.decision_log.record(Kind.CONNECT, session, refusal, subject)
            await client.send_last(protocol.refused(refusal))
            return False
        return await self.see_through(client, protocol, admitted)

    async def see_through(self, client: ClientSocket, protocol: Answers, admitted: Admitted) -> bool:
        """Carry an admitted connection to its handling. If it does not get there, its passage ends here."""
        task = asyncio.current_task()
        assert task is not None

        def cut(problem: Refusal) -> None:
            task.cancel()
            if admitted.status is not None:
                admitted.end(problem)
                return
            with suppress(ClientLeft):  # it still waits for the answer
                client.send(protocol.refused(self._admission.decision_log.withdraw(admitted, problem)))

        admitted.cut = cut
        try:
            await self._hand_on(client, protocol, admitted)
        except (ClientLeft, asyncio.CancelledError):
            admitted.end()
            raise
        except Exception as error:
            await self._turn_away(client, protocol, admitted, Refusal.of(error))
            return False
        return True

    async def _hand_on(self, client: ClientSocket, protocol: Answers, admitted: Admitted) -> None:
        if admitted.handling is Handling.RAW:
            await self._tunnel(client, protocol, admitted)
            return
        _establish(client, protocol, admitted)
        client.allow(self._timeouts.server_first if admitted.session.dry_run else self._timeouts.opening)
        sniffed = await client.sniffed()
        client.allow(self._timeouts.opening)
        if sniffed is SniffedProtocol.OTHER:
            await self._admission.admit_opaque(admitted, self.waiting.at_door(client.left))
            await self._tunnel(client, protocol, admitted)
            return
        if sniffed is SniffedProtocol.TLS:
            name = await client.server_name()
            if name is not None and name != admitted.destination.host.text:
                await self._admission.refuse_leak(admitted.session, name, "the TLS hello's server name")
            _check_server_name(admitted, name)
        if sniffed is SniffedProtocol.TLS and admitted.handling is Handling.TUNNEL:
            await self._tunnel(client, protocol, admitted)
        else:
            admitted.handling = Handling.INSPECT
            await self.inspect(client, admitted, sniffed)

    async def _tunnel(self, client: ClientSocket, protocol: Answers, admitted: Admitted) -> None:
        origin = await dial(admitted, self._timeouts.dial, self.poller.first_ready)
        try:
            if admitted.status is None:
                _establish(client, protocol, admitted)
        except ClientLeft:
            origin.close()
            raise
        tunnel = Tunnel(self._splicer, admitted, client.sock, origin, self._closed)
        self.open[tunnel] = client.slot
        try:
            tunnel.start(bytes(client.received))
        except Exception as error:
            tunnel.cut(Refusal.of(error))

    async def inspect(
        self, client: ClientSocket, admitted: Admitted | None, sniffed: SniffedProtocol
    ) -> None:
        inspection = await self._inspector.take(client, admitted, sniffed, self._closed)
        self.open[inspection] = client.slot
        inspection.start()

    async def _turn_away(
        self, client: ClientSocket, protocol: Answers, admitted: Admitted, refusal: Refusal
    ) -> None:
        """End a connection that went wrong after it was allowed, in whatever its client can still read."""
        established = admitted.status is not None
        refusal = self._admission.decision_log.withdraw(admitted, refusal)
        if refusal.decision.reason is Reason.CLIENT_TLS_FAILED:
            return  # TLS has had the last word
        if not established:
            if reply := protocol.refused(refusal):
                await client.send_last(reply)
        elif client.received.startswith(bytes([HANDSHAKE_RECORD])):
            await client.send_last(
                _TLS_INTERNAL_ERROR if refusal.answer.status >= 500 else _TLS_ACCESS_DENIED
            )

    def _closed(self, connection: Open) -> None:
        if connection in self.open:
            self.open.pop(connection).leave()


def _establish(client: ClientSocket, protocol: Answers, admitted: Admitted) -> None:
    client.send(protocol.established)
    admitted.status = 200


def _check_server_name(admitted: Admitted, name: str | None) -> None:
    """Stops a client from reaching another site behind an allowed host's address."""
    host = admitted.destination.host
    if name is None:
        if admitted.handling is Handling.TUNNEL and host.address is None:
            detail = f"A tunnel to {host.text} must name it in the TLS hello."
            raise Refusal.because(Reason.HOST_MISMATCH, detail)
    elif name != host.text and (named := parse_host(name)) != host:
        raise Refusal.because(Reason.HOST_MISMATCH, f"The TLS hello names {named.text}, not {host.text}.")
