"""What may come before the door: a load balancer's PROXY header, and then the listener's own TLS.

Each step holds a seat as a stranger, and has a time limit. The door then gets a plain socket and the client's
real address. A listener with neither step does not pass through here.

The header by which a load balancer says whose connection it passes on: the PROXY protocol, v1 and v2.
"""

import asyncio
import ipaddress
import logging
import re
import socket
import ssl
from collections.abc import Sequence

from outgate.audit.events import Kind
from outgate.policy.hosts import IPNetwork
from outgate.policy.model import Reason
from outgate.proxy.decision_log import DecisionLog
from outgate.proxy.denial import Refusal
from outgate.proxy.listener.client import ClientLeft, ClientSocket
from outgate.proxy.listener.server import ProxyServer
from outgate.proxy.listener.slots import Slot
from outgate.proxy.listener.tls import ListenerCertificate
from outgate.proxy.timeouts import Timeouts
from outgate.proxy.transport.socket import Tls
from outgate.proxy.transport.tls_bridge import Bridge

_V1_START = b"PROXY"
_V1_LONGEST = 107
_V1_LINE = re.compile(rb" TCP([46]) ([0-9a-fA-F.:]+) ([0-9a-fA-F.:]+) ([0-9]{1,5}) ([0-9]{1,5})\r\n")
_V2_START = b"\r\n\r\n\x00\r\nQUIT\n"
_V2_LONGEST = 4096  # after the first 16 bytes
_LOCAL, _PROXY = 0x20, 0x21
_ADDRESS_BYTES = {0x11: 4, 0x21: 16}  # TCP over IPv4, and over IPv6


async def read_source(balancer: ClientSocket) -> str | None:
    """Take the header, and give the client's address. None is the balancer's own check. Raises Refusal."""
    start = await balancer.take(len(_V1_START))
    if start == _V1_START:
        return await _version_1(balancer)
    if _V2_START.startswith(start) and start + await balancer.take(len(_V2_START) - len(start)) == _V2_START:
        return await _version_2(balancer)
    raise _refusal("sent no PROXY protocol header; turn that on there, or take it out of the list")


async def _version_1(balancer: ClientSocket) -> str | None:
    line = b""
    while not line.endswith(b"\r\n"):
        if len(_V1_START) + len(line) >= _V1_LONGEST:
            raise _refusal("sent a PROXY protocol header that is too long")
        line += await balancer.take(1)
    if line.startswith((b" UNKNOWN ", b" UNKNOWN\r")):
        return None
    if (fields := _V1_LINE.fullmatch(line)) and max(int(fields[4]), int(fields[5])) <= 65535:
        family = ipaddress.IPv4Address if fields[1] == b"4" else ipaddress.IPv6Address
        try:
            source, _ = family(fields[2].decode()), family(fields[3].decode())
        except ValueError:
            pass
        else:
            return _text(source)
    raise _refusal("sent a malformed PROXY protocol header")


async def _version_2(balancer: ClientSocket) -> str | None:
    command, family = await balancer.take(2)
    if (length := int.from_bytes(await balancer.take(2))) > _V2_LONGEST:
        raise _refusal(f"sent a PROXY protocol header that is too long, with over {_V2_LONGEST} bytes")
    rest = await balancer.take(length)
    if command == _LOCAL:
        return None
    size = _ADDRESS_BYTES.get(family)
    if command != _PROXY or size is None or length < 2 * size + 4:
        raise _refusal("sent a PROXY protocol header that names no TCP client")
    return _text(ipaddress.ip_address(rest[:size]))


def _text(address: ipaddress.IPv4Address | ipaddress.IPv6Address) -> str:
    return str(getattr(address, "ipv4_mapped", None) or address)


def _refusal(fault: str) -> Refusal:
    return Refusal.because(Reason.INVALID_REQUEST, f"This address is in `proxy_protocol_from`, but {fault}.")


log = logging.getLogger(__name__)

_HEADER_SECONDS = 5


class Preamble:
    def __init__(
        self,
        proxy_server: ProxyServer,
        decision_log: DecisionLog,
        timeouts: Timeouts,
        balancers: Sequence[IPNetwork],
        certificate: ListenerCertificate | None,
    ) -> None:
        self._proxy_server = proxy_server
        self._decision_log = decision_log
        self._timeouts = timeouts
        self._balancers = balancers
        self._certificate = certificate

    def accepted(self, sock: socket.socket, peer: str) -> None:
        _ = self._proxy_server.start(self._arrive(sock, peer))

    async def _arrive(self, sock: socket.socket, peer: str) -> None:
        handed_on = False
        try:
            source: str | None = peer
            early = b""
            if any(ipaddress.ip_address(peer) in network for network in self._balancers):
                source, early = await self._header(sock, peer)
            if self._certificate is not None:
                sock = await self._handshake(sock, source or peer, early, self._certificate.context())
                early = b""
            if source is not None:  # a health check carries nothing, or it would pass as the balancer's own
                self._proxy_server.receive(sock, source, early)
                handed_on = True
        except ClientLeft:
            pass
        except Exception:
            log.exception("A connection failed and was closed.")
        finally:
            if not handed_on:
                sock.close()

    async def _header(self, sock: socket.socket, peer: str) -> tuple[str | None, bytes]:
        slot = self._slot(sock, peer)
        balancer = ClientSocket(
            self._proxy_server.poller, sock, peer, slot, min(_HEADER_SECONDS, self._timeouts.opening)
        )
        try:
            return await read_source(balancer), bytes(balancer.received)
        except Refusal as refusal:
            recorded = self._decision_log.record(Kind.CONNECT, None, refusal, {"source": peer})
            await balancer.send_last(recorded.closing_response())
            raise ClientLeft from None
        finally:
            slot.leave()

    async def _handshake(
        self, sock: socket.socket, source: str, early: bytes, context: ssl.SSLContext
    ) -> socket.socket:
        slot = self._slot(sock, source)
        try:
            async with asyncio.timeout(self._timeouts.opening):
                bridge = await Bridge.open(sock, Tls(context), self._timeouts, early)
        except OSError as error:
            if isinstance(error, ssl.SSLError):
                detail = (
                    f"The handshake with the TLS listener failed ({error.reason}); "
                    "give the client an https:// proxy URL, and make it trust the listener's certificate."
                )
                refusal = Refusal.because(Reason.CLIENT_TLS_FAILED, detail)
                self._decision_log.record(Kind.CONNECT, None, refusal, {"source": source})
            raise ClientLeft from None
        finally:
            slot.leave()
        self._keep(bridge, sock, source)
        return bridge.end

    def _keep(self, bridge: Bridge, sock: socket.socket, source: str) -> None:
        slot: Slot | None = None

        def orphaned() -> None:
            # Its seat went with its end, and a client that never reads would hold descriptors uncounted.
            nonlocal slot
            self._proxy_server.room.make_way(source)
            if (slot := self._proxy_server.room.enter(sock, source)) is None:
                bridge.abort()

        def gone() -> None:
            self._proxy_server.bridges.discard(bridge)
            if slot is not None:
                slot.leave()

        bridge.on_orphaned, bridge.on_gone = orphaned, gone
        self._proxy_server.bridges.add(bridge)
        bridge.start()

    def _slot(self, sock: socket.socket, source: str) -> Slot:
        if (slot := self._proxy_server.slot_early(sock, source)) is None:
            raise ClientLeft
        return slot
