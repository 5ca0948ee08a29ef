"""An inspected client connection: TLS ended with our certificate, and an exchange for each request."""

import asyncio
import ssl
from collections.abc import Callable
from dataclasses import dataclass

from outgate.ca.leaf import Authority
from outgate.policy.model import Reason
from outgate.proxy.admitted import Admitted
from outgate.proxy.denial import Refusal
from outgate.proxy.http.body_buffer import Spools
from outgate.proxy.http.http1 import Http1Server
from outgate.proxy.http.http2 import Http2Server
from outgate.proxy.http.messages import BadMessage, ClientLeg, HttpRequest, answer
from outgate.proxy.inspect.checks import Flow, Outgate
from outgate.proxy.inspect.context import Case
from outgate.proxy.inspect.exchange import Exchange
from outgate.proxy.inspect.pool import IdleConnections, UpstreamPool
from outgate.proxy.inspect.request_head import Caller
from outgate.proxy.listener.client import ClientLeft, ClientSocket, SniffedProtocol
from outgate.proxy.timeouts import Timeouts
from outgate.proxy.transport.socket import Tls, TlsTransport


@dataclass(frozen=True)
class Inspector:
    """What all inspected connections share."""

    addon: Outgate
    authority: Authority
    http1_context: ssl.SSLContext
    http2_context: ssl.SSLContext
    timeouts: Timeouts
    spools: Spools
    spares: IdleConnections

    async def take(
        self,
        client: ClientSocket,
        admitted: Admitted | None,
        sniffed: SniffedProtocol,
        closed: Callable[["Inspection"], None],
    ) -> "Inspection":
        """Take over a client's socket. Without a passage, its requests each name their own destination."""
        tls = None
        if sniffed is SniffedProtocol.TLS:
            assert admitted is not None
            tls = Tls(self.authority.server_context(admitted.destination.host))
        try:
            async with asyncio.timeout(self.timeouts.opening):
                transport = await TlsTransport.open(
                    client.sock, tls, self.timeouts.idle, bytes(client.received)
                )
        except OSError as error:
            if tls is None:
                raise ClientLeft from None
            cause = getattr(error, "reason", None) or "no cause given"
            detail = (
                f"The client broke off the TLS handshake ({cause}); "
                "make it trust the gateway's CA (`outgate env`), or give this host `handling: tunnel`."
            )
            raise Refusal.because(Reason.CLIENT_TLS_FAILED, detail) from None
        caller = Caller(client.source, admitted, tls is not None, client.slot)
        return Inspection(
            self, transport, caller, sniffed is SniffedProtocol.HTTP2 or transport.alpn == "h2", closed
        )


class Inspection:
    def __init__(
        self,
        inspector: Inspector,
        transport: TlsTransport,
        caller: Caller,
        http2: bool,
        closed: Callable[["Inspection"], None],
    ) -> None:
        self._addon = inspector.addon
        self._timeouts = inspector.timeouts
        self._spools = inspector.spools
        self._transport = transport
        self._caller = caller
        self._closed = closed
        self._loop = asyncio.get_running_loop()
        context = inspector.http2_context if http2 else inspector.http1_context
        self._origins = UpstreamPool(context, http2, self._timeouts, inspector.spares)
        self._server = Http2Server(transport, self) if http2 else Http1Server(transport, self)
        self._exchanges: set[Exchange] = set()
        self._kept = None if caller.admitted else self._addon.keep_alive(self._dismiss)
        self._idle_until = self._loop.time() + self._timeouts.opening

    def start(self) -> None:
        if self._caller.admitted is not None:
            self._caller.admitted.cut = self.cut
        self._transport.on_gone = self._close
        self._transport.attach(self._server)

    def on_request(self, leg: ClientLeg, request: HttpRequest, ended: bool) -> None:
        if self._kept is not None:
            self._kept.end()
        case = Case(self._caller)
        case.request, request.has_body = request, not ended
        flow = Flow(case, request)
        exchange = Exchange(
            flow, case, leg, self._addon, self._origins, self._spools, self._timeouts, self._finished
        )
        self._exchanges.add(exchange)
        exchange.start()

    def on_bad_request(self, leg: ClientLeg | None, cause: BadMessage) -> None:
        response = self._addon.refuse_unread(self._caller, Refusal.of(cause))
        if leg is not None:
            answer(leg, response)

    def sweep(self, now: float) -> None:
        for exchange in list(self._exchanges):
            exchange.sweep(now)
        # Counted from the last request's end, not the last byte, so a trickle cannot keep it open.
        if now > self._idle_until:
            self.drain()

    def drain(self) -> None:
        if not self._exchanges:
            self._server.close()

    def cut(self, problem: Refusal) -> None:
        for exchange in list(self._exchanges):
            exchange.cut(problem)
        if self._caller.admitted is not None:
            self._caller.admitted.end(problem)
        self._transport.cut()

    def _finished(self, exchange: Exchange) -> None:
        self._exchanges.discard(exchange)
        self._origins.trim()
        self._idle_until = self._loop.time() + self._timeouts.idle
        if self._kept is not None:
            self._kept.begin(exchange.case.identity)
        outer, inner = self._caller.admitted, exchange.case.admitted
        if outer is not None and inner is not None:
            outer.address = inner.address or outer.address
            outer.bytes_up += inner.bytes_up
            outer.bytes_down += inner.bytes_down

    def _dismiss(self) -> None:
        self._loop.call_soon(self._transport.cut)  # after the refusal that is about to be sent

    def _close(self) -> None:
        for exchange in list(self._exchanges):
            exchange.leave()
        if self._kept is not None:
            self._kept.end()
            self._kept = None  # it refers back to this
        self._origins.close()
        if self._caller.admitted is not None:
            self._caller.admitted.end()
        self._closed(self)
