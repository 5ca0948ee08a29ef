"""One cell's traffic. The sockets that it arrives on are its identity: no address or token is looked at.

The address that a connection was made to gives its name, and from there on it is treated as a CONNECT is.
The gateway resolves that name itself, so the cell never chooses the address behind an allowed name.

Tells a captured client why it was refused. It believes that it has reached the origin, so there is no
CONNECT to answer: HTTP gets the refusal as its response, and TLS after a handshake with our certificate.

The refusal is already in the journal. Nothing here decides, records or dials.
"""

import asyncio
import logging
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network

from outgate.base.net import Acceptor, reset_on_close
from outgate.ca.leaf import Authority
from outgate.policy.hosts import Host, InvalidHost, parse_host
from outgate.policy.model import Connection, Reason
from outgate.proxy.denial import Refusal
from outgate.proxy.http.http1 import Http1Server
from outgate.proxy.http.http2 import Http2Server
from outgate.proxy.http.messages import BadMessage, ClientLeg, HttpRequest, HttpResponse, answer
from outgate.proxy.listener.client import ClientLeft, ClientSocket, SniffedProtocol
from outgate.proxy.listener.nflog import RefusedPackets
from outgate.proxy.listener.server import FULL, Overflow, ProxyServer
from outgate.proxy.timeouts import Timeouts
from outgate.proxy.transport.socket import Tls, TlsTransport
from outgate.resolver.fake_ip import Pool
from outgate.resolver.server import Resolver
from outgate.sessions.session import Session

_WEB_PORTS = (80, 443)
_HTTP2_SECONDS = 0.5  # for the requests right behind the first, which a GOAWAY would fail in some clients
_HANDSHAKES_AT_ONCE, _HANDSHAKES_A_SECOND = 200, 20


class Handshakes:
    """One cell's ration. No limit of its session counts refused connections, and with a new name in each
    hello it could keep a shared gateway making keys, and push the others' certificates out of the cache."""

    def __init__(self, authority: Authority) -> None:
        self._authority = authority
        self._left = float(_HANDSHAKES_AT_ONCE)
        self._at = time.monotonic()

    def begin(self, host: Host) -> Tls | None:
        before, self._at = self._at, time.monotonic()
        self._left = min(self._left + (self._at - before) * _HANDSHAKES_A_SECOND, _HANDSHAKES_AT_ONCE)
        if self._left < 1:
            return None
        self._left -= 1
        return Tls(self._authority.server_context(host))


async def tell(
    client: ClientSocket, host: Host, port: int, refusal: Refusal, handshakes: Handshakes, timeouts: Timeouts
) -> None:
    """Returns when the client has been told, or cannot be. Raises ClientLeft."""
    # On other ports a silent client is probably waiting for a greeting.
    client.allow(timeouts.opening if port in _WEB_PORTS else timeouts.server_first)
    if (sniffed := await client.sniffed()) is SniffedProtocol.OTHER:
        return
    client.allow(timeouts.opening)
    with suppress(OSError, Refusal):  # a failed handshake, a time-out or an invalid hello
        async with asyncio.timeout(timeouts.opening):
            tls = None
            if sniffed is SniffedProtocol.TLS:
                with suppress(InvalidHost):  # the name that the client will check
                    host = parse_host(await client.server_name() or host.text)
                if (tls := handshakes.begin(host)) is None:
                    return
            transport = await TlsTransport.open(client.sock, tls, timeouts.opening, bytes(client.received))
            try:
                await _Telling(
                    transport, refusal, sniffed is SniffedProtocol.HTTP2 or transport.alpn == "h2"
                ).done.wait()
            finally:
                transport.abort()


class _Telling:
    """Answers and closes, so that a later request comes on a new connection and is judged."""

    def __init__(self, transport: TlsTransport, refusal: Refusal, http2: bool) -> None:
        self.done = asyncio.Event()
        self._transport = transport
        self._refusal = refusal
        self._closing: asyncio.TimerHandle | None = None
        self._server = Http2Server(transport, self) if http2 else Http1Server(transport, self)
        transport.on_gone = self.done.set
        transport.attach(self._server)

    def on_request(self, leg: ClientLeg, request: HttpRequest, ended: bool) -> None:
        self._answer(leg, head_only=request.method == b"HEAD")

    def on_bad_request(self, leg: ClientLeg | None, cause: BadMessage) -> None:
        if leg is not None:
            self._answer(leg, head_only=False)

    def _answer(self, leg: ClientLeg, *, head_only: bool) -> None:
        refusal, body = self._refusal, self._refusal.body()
        if isinstance(self._server, Http1Server):
            self._transport.write(refusal.closing_response().removesuffix(body if head_only else b""))
            self._transport.close(linger=True)
            return
        headers = tuple(refusal.headers(body))
        response = HttpResponse(refusal.answer.status, b"", headers, body)
        answer(leg, response, head_only=head_only)
        if self._closing is None:
            self._closing = asyncio.get_running_loop().call_later(_HTTP2_SECONDS, self._server.close)


log = logging.getLogger(__name__)

_DNS_PORT = 53
_CROWDED = "Too many refused connections of this cell were still open, so the oldest was closed."


@dataclass(frozen=True)
class Shared:
    """What all captures share."""

    proxy_server: ProxyServer
    resolver: Resolver
    authority: Authority
    timeouts: Timeouts


class Capture:
    def __init__(
        self,
        shared: Shared,
        session: Session,
        sockets: tuple[socket.socket, socket.socket, socket.socket],
        pool: IPv4Network,
        closed: Callable[["Capture"], None],
    ) -> None:
        tcp, dns, refused = sockets
        for sock in sockets:
            sock.setblocking(False)
        tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # accepted sockets inherit it
        self._shared = shared
        self._session = session
        self._closed: Callable[[Capture], None] | None = closed
        self._pool = Pool(pool)
        self._handshakes = Handshakes(shared.authority)
        self._key = f"cell {id(self)}"  # for its share of the door, since all cells have one address
        self._arriving: set[asyncio.Task[None]] = set()
        decision_log = shared.proxy_server.dispatcher.decision_log
        self._full = Overflow(decision_log, FULL, session)
        self._crowded = Overflow(decision_log, _CROWDED, session)
        self._resolver = shared.resolver.for_cell(session, self._pool, dns)
        self._refused = RefusedPackets(refused, session, self._pool, decision_log.recorder)
        self._acceptor = Acceptor(tcp, self._accepted)

    def drain(self) -> None:
        """Take no new connection."""
        self._acceptor.close()

    def close(self) -> None:
        """Close the sockets and cut what is open. It may be called again."""
        if (closed := self._closed) is None:
            return
        self._closed = None
        self._acceptor.close()
        self._resolver.close()
        for task in self._arriving:
            task.cancel()
        self._shared.proxy_server.cut(
            self._key, Refusal.because(Reason.NO_SESSION, "The cell's network was closed.")
        )
        self._refused.close()
        self._full.record(last=True)
        self._crowded.record(last=True)
        closed(self)

    def _accepted(self, sock: socket.socket, source: str) -> None:
        address, port = sock.getsockname()  # the porch leaves it as the cell dialled it
        if port == _DNS_PORT:
            self._resolver.take(sock, source)
            return
        proxy_server = self._shared.proxy_server
        if proxy_server.room.make_way(self._key):
            self._crowded.add(source)
        if (slot := proxy_server.room.enter(sock, self._key)) is None:
            self._full.add(source)
            reset_on_close(sock)
            sock.close()
            return
        client = ClientSocket(proxy_server.poller, sock, source, slot, self._shared.timeouts.opening)
        task = proxy_server.start(self._arrive(client, IPv4Address(address), port))
        if not task.done():
            self._arriving.add(task)
            task.add_done_callback(self._arriving.discard)

    async def _arrive(self, client: ClientSocket, address: IPv4Address, port: int) -> None:
        handed_on = False
        try:
            handed_on = await self._connect(client, address, port)
        except ClientLeft:
            pass
        except Exception:
            log.exception("A captured connection failed and was closed.")
        finally:
            if not handed_on:
                reset_on_close(client.sock)
                client.close()

    async def _connect(self, client: ClientSocket, address: IPv4Address, port: int) -> bool:
        """Whether the client's socket was handed on."""
        shared, session = self._shared, self._session
        host = self._pool.name_at(address) or parse_host(str(address))
        client.slot.identified()
        refusal = await shared.proxy_server.dispatcher.connect_captured(
            client, session, Connection(host, port), self._unassigned(host)
        )
        if isinstance(refusal, bool):
            return refusal
        client.slot.estranged(client.sock)  # no limit of the session's counts it any more
        await tell(client, host, port, refusal, self._handshakes, shared.timeouts)
        return False

    def _unassigned(self, host: Host) -> Refusal | None:
        """Else an address rule, or --assume-public, could send a stale pool address to a real host."""
        if host.address is not None and host.address in self._pool.network:
            detail = f"{host} stands for no name in this cell; look the name up again."
            return Refusal.because(Reason.INVALID_HOST, detail)
        return None
