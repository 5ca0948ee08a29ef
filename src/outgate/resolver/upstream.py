"""Sends one question to the upstream DNS servers, over UDP, TCP or TLS (RFC 7858).

- Every query is built anew, so no byte of a client's packet can be used for exfiltration.
- To stop cache poisoning, the id and the UDP port are random, and a reply counts only if it comes from the
  server that was asked and repeats the id and the question.
- A silent server's reply is still awaited while the next server is tried. If that one answers, the silent one
  is tried last for a while.
"""

import asyncio
import ipaddress
import secrets
import socket
import ssl
from collections.abc import Callable, Sequence
from pathlib import Path

import dns.exception
import dns.flags
import dns.message
import dns.name
import dns.rcode
from dns.rdatatype import RdataType

from outgate.base.errors import OutgateError
from outgate.base.net import Endpoint, source_text
from outgate.resolver.name_servers import TlsServer

_STALL_SECONDS = 5.0
_IDLE_SECONDS = 60.0
_MAX_UNANSWERED = 8192


class TlsChannel:
    """One verified DNS-over-TLS connection to a server, which all queries share.

    Queries are pipelined and matched by id. The connection is closed when it is idle, or when it stalls with
    queries pending, as happens after a firewall drops its state. The next query opens another.
    """

    def __init__(self, server: TlsServer, context: ssl.SSLContext) -> None:
        self._server = server
        self._context = context
        self._connection: _Connection | None = None

    async def exchange(self, query: bytes) -> bytes:
        """Send `query` and return the response packet. Raises OSError or EOFError."""
        connection = self._current()
        reused = connection.was_opened  # if so, another session's slow name may be what ends it
        try:
            return await connection.exchange(query)
        except (OSError, EOFError):
            if not (reused or connection.has_answered):
                raise
        return await self._current().exchange(query)  # a server may close a reused connection at any time

    def close(self) -> None:
        if self._connection is not None:
            self._connection.task.cancel()

    def _current(self) -> "_Connection":
        if self._connection is None or self._connection.task.done():
            self._connection = _Connection(self._server, self._context)
        return self._connection


class _Connection:
    def __init__(self, server: TlsServer, context: ssl.SSLContext) -> None:
        self.has_answered = False
        self._loop = asyncio.get_running_loop()
        # by query id, even if nobody waits any more
        self._pending: dict[bytes, asyncio.Future[bytes | Exception]] = {}
        self._unsent: list[bytes] = []
        self._writer: asyncio.StreamWriter | None = None
        self._deadline = asyncio.timeout(_STALL_SECONDS)
        self.task = self._loop.create_task(self._run(server, context))

    @property
    def was_opened(self) -> bool:
        return self._writer is not None

    async def exchange(self, query: bytes) -> bytes:
        if len(self._pending) >= _MAX_UNANSWERED:
            self.task.cancel()
            raise ConnectionAbortedError
        while (id := secrets.token_bytes(2)) in self._pending:
            pass
        packet = len(query).to_bytes(2) + id + query[2:]
        if self._writer is None:
            self._unsent.append(packet)
        elif not self._writer.is_closing():
            if not self._pending:
                self._set_deadline(_STALL_SECONDS)
            self._writer.write(packet)
        answer: asyncio.Future[bytes | Exception] = self._loop.create_future()
        self._pending[id] = answer
        if isinstance(outcome := await answer, Exception):
            raise outcome
        return query[:2] + outcome[2:]

    async def _run(self, server: TlsServer, context: ssl.SSLContext) -> None:
        cause: Exception = ConnectionAbortedError()
        try:
            async with self._deadline:
                reader, self._writer = await asyncio.open_connection(
                    str(server.address), server.port, ssl=context, server_hostname=server.name
                )
                self._writer.write(b"".join(self._unsent))
                self._unsent.clear()
                while True:
                    self._take(await reader.readexactly(int.from_bytes(await reader.readexactly(2))))
        except (OSError, EOFError) as error:
            cause = error
        finally:
            if self._writer is not None:
                self._writer.transport.abort()
            for answer in self._pending.values():
                if not answer.done():
                    answer.set_result(cause)

    def _take(self, packet: bytes) -> None:
        if (answer := self._pending.pop(packet[:2], None)) is None:
            raise ConnectionAbortedError  # the response matches no query
        self.has_answered = True
        self._set_deadline(_STALL_SECONDS if self._pending else _IDLE_SECONDS)
        if not answer.done():
            answer.set_result(packet)

    def _set_deadline(self, seconds: float) -> None:
        if not self._deadline.expired():
            self._deadline.reschedule(self._loop.time() + seconds)


_TRIES_PER_SERVER = 3
_DEMOTED_SECONDS = 30.0
_UDP_PAYLOAD = 1232
_MAX_STRAY_PACKETS = 64


class UpstreamFailed(Exception):
    """No upstream server gave a usable answer. The message is the cause, as a clause."""


def system_upstreams(resolv_conf: Path = Path("/etc/resolv.conf")) -> list[Endpoint]:
    """Return the host's name servers. Its search list is ignored, so that a name means only itself."""
    try:
        lines = resolv_conf.read_text(encoding="utf-8", errors="replace").splitlines()
    except OSError:
        lines = []
    servers = []
    for line in lines:
        match line.replace(";", "#").partition("#")[0].split():
            case ["nameserver", address, *_]:
                try:
                    servers.append(Endpoint(ipaddress.ip_address(address), 53))
                except ValueError:
                    continue
    if not servers:
        raise OutgateError(f"Found no name server in {resolv_conf}; give one with --upstream-dns.")
    return servers


class Upstreams:
    """The upstream DNS servers, with retries and failover between them."""

    def __init__(
        self,
        servers: Sequence[Endpoint],
        clock: Callable[[], float],
        retry_interval: float,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        """`tls` verifies the servers that use DNS over TLS."""
        self._channels: dict[Endpoint, TlsChannel] = {
            server: TlsChannel(server, tls or ssl.create_default_context())
            for server in servers
            if isinstance(server, TlsServer)
        }
        self.own_sockets: set[tuple[str, int]] = set()  # the local ends of our open UDP queries
        self._demoted_until = dict.fromkeys(servers, float("-inf"))
        self._clock = clock
        self._retry_interval = retry_interval

    def close(self) -> None:
        for channel in self._channels.values():
            channel.close()

    async def ask(self, name: dns.name.Name, record_type: RdataType) -> dns.message.Message:
        """Return a NOERROR or NXDOMAIN response, or raise UpstreamFailed. The caller sets the deadline."""
        now = self._clock()
        queue = sorted(self._demoted_until, key=lambda server: self._demoted_until[server] > now)
        queue *= _TRIES_PER_SERVER
        tries: dict[asyncio.Task[dns.message.Message | str], Endpoint] = {}
        cause = "no upstream DNS server is set"
        try:
            while queue or tries:
                if queue:
                    server = queue.pop(0)
                    tries[asyncio.create_task(self._try(server, name, record_type))] = server
                done, _ = await asyncio.wait(
                    tries,
                    timeout=self._retry_interval if queue else None,
                    return_when=asyncio.FIRST_COMPLETED,
                )
                for task in done:
                    outcome = task.result()
                    if not isinstance(outcome, str):
                        self._demote_those_before(tries[task], list(tries.values()))
                        return outcome
                    cause, failed = outcome, tries.pop(task)
                    queue = [server for server in queue if server != failed]
            raise UpstreamFailed(cause)
        finally:
            for task in tries:
                task.cancel()

    def _demote_those_before(self, answered: Endpoint, asked: list[Endpoint]) -> None:
        # A silent server is demoted only if another one answered. Otherwise a client could reorder the
        # servers by asking for a name that none of them can resolve.
        for silent in asked[: asked.index(answered)]:
            self._demoted_until[silent] = self._clock() + _DEMOTED_SECONDS

    async def _try(
        self, server: Endpoint, name: dns.name.Name, record_type: RdataType
    ) -> dns.message.Message | str:
        """Return the server's response, or the reason why there is none."""
        try:
            response = await self._exchange(server, _query(name, record_type, edns=True))
            if response.rcode() == dns.rcode.FORMERR:
                response = await self._exchange(server, _query(name, record_type, edns=False))
        except ssl.SSLCertVerificationError:
            return "the upstream DNS server's certificate is not trusted, or is for another name"
        except (OSError, EOFError):
            return "the upstream DNS server could not be reached"
        except UpstreamFailed as failure:
            return str(failure)
        if response.rcode() not in (dns.rcode.NOERROR, dns.rcode.NXDOMAIN):
            return f"the upstream DNS server answered {dns.rcode.to_text(response.rcode())}"
        if _is_referral(response):
            return "the upstream DNS server does not resolve names for others"
        return response

    async def _exchange(self, server: Endpoint, query: dns.message.Message) -> dns.message.Message:
        if channel := self._channels.get(server):
            return _whole_response(query, await channel.exchange(query.to_wire()))
        response = await self._over_udp(server, query)
        return await _over_tcp(server, query) if response.flags & dns.flags.TC else response

    async def _over_udp(self, server: Endpoint, query: dns.message.Message) -> dns.message.Message:
        loop = asyncio.get_running_loop()
        with socket.socket(server.family, socket.SOCK_DGRAM) as sock:
            sock.setblocking(False)
            # The kernel picks a random source port, and drops packets from any other peer.
            sock.connect((str(server.address), server.port))
            local = sock.getsockname()
            own = (source_text(local), local[1])
            self.own_sockets.add(own)
            try:
                sock.send(query.to_wire())
                # A spoofed packet is ignored and does not end the wait, but a flood of them does.
                for _ in range(_MAX_STRAY_PACKETS):
                    if response := _response_to(query, await loop.sock_recv(sock, 65535)):
                        return response
            finally:
                self.own_sockets.discard(own)
        raise UpstreamFailed("the upstream DNS server sent only packets that were no answer")


async def _over_tcp(server: Endpoint, query: dns.message.Message) -> dns.message.Message:
    reader, writer = await asyncio.open_connection(str(server.address), server.port)
    try:
        writer.write(query.to_wire(prepend_length=True))
        packet = await reader.readexactly(int.from_bytes(await reader.readexactly(2)))
    finally:
        writer.transport.abort()
    return _whole_response(query, packet)


def _whole_response(query: dns.message.Message, packet: bytes) -> dns.message.Message:
    response = _response_to(query, packet)
    if response is None or response.flags & dns.flags.TC:
        raise UpstreamFailed("the upstream DNS server sent a malformed answer")
    return response


def _query(name: dns.name.Name, record_type: RdataType, *, edns: bool) -> dns.message.Message:
    query = dns.message.make_query(name, record_type, id=secrets.randbits(16))
    if edns:
        query.use_edns(payload=_UDP_PAYLOAD)
    return query


def _response_to(query: dns.message.Message, packet: bytes) -> dns.message.Message | None:
    try:
        response = dns.message.from_wire(packet, raise_on_truncation=True)
    except dns.message.Truncated as cut:
        response = cut.kwargs["message"]
    except (dns.exception.DNSException, ValueError):
        return None
    return response if query.is_response(response) else None


def _is_referral(response: dns.message.Message) -> bool:
    """Return whether the response refers to other servers. That must not be cached as an empty answer."""
    types = {rrset.rdtype for rrset in response.authority}
    return response.rcode() == dns.rcode.NOERROR and not response.answer and types == {RdataType.NS}
