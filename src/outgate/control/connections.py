"""The admin listener's connections, bounded in number and in time.

Every connection has a deadline, renewed only by a whole request head or by a write that its reader took.
When there are too many, the oldest that has shown no token is closed, so idle sockets lock nobody out.
"""

import asyncio
import socket
import ssl
from contextlib import suppress
from dataclasses import dataclass

from aiohttp import web

MAX_CONNECTIONS = 256
IDLE_SECONDS = 15.0  # for the handshake and a request's head
CALL_SECONDS = 60.0  # for its body, the work and the reply
_SWEEP_SECONDS = 0.25


@dataclass
class _Connection:
    opening: asyncio.Task[None]
    deadline: float
    transport: asyncio.Transport | None = None
    known: bool = False  # it has shown a token


class Connections:
    def __init__(self, server: web.Server, tls: ssl.SSLContext | None) -> None:
        self._server = server
        self._tls = tls
        self._loop = asyncio.get_running_loop()
        self._open: dict[web.RequestHandler, _Connection] = {}
        self._sweeper = self._loop.call_later(_SWEEP_SECONDS, self._keep_sweeping)

    def take(self, sock: socket.socket, _source: str) -> None:
        if len(self._open) >= MAX_CONNECTIONS:
            self._sweep()
        if len(self._open) >= MAX_CONNECTIONS:
            unauthenticated = next((handler for handler, held in self._open.items() if not held.known), None)
            if unauthenticated is None:
                sock.close()
                return
            self._cut(unauthenticated)
        handler = self._server()
        opening = self._loop.create_task(self._begin(sock, handler))
        opening.add_done_callback(lambda _: sock.close() if opening.cancelled() else None)
        self._open[handler] = _Connection(opening, self._loop.time() + IDLE_SECONDS)

    def renew(self, request: web.BaseRequest) -> None:
        """Give a caller with a token the time for one call."""
        if held := self._open.get(request.protocol):
            held.known, held.deadline = True, self._loop.time() + CALL_SECONDS

    def rest(self, request: web.BaseRequest) -> None:
        """Give the client the idle time to read its reply and send another request."""
        if held := self._open.get(request.protocol):
            held.deadline = self._loop.time() + IDLE_SECONDS

    def close(self) -> None:
        self._sweeper.cancel()
        for handler in list(self._open):
            self._cut(handler)

    async def _begin(self, sock: socket.socket, handler: web.RequestHandler) -> None:
        with suppress(OSError):  # a failed handshake
            transport, _ = await self._loop.connect_accepted_socket(lambda: handler, sock, ssl=self._tls)
            self._open[handler].transport = transport

    def _keep_sweeping(self) -> None:
        self._sweeper = self._loop.call_later(_SWEEP_SECONDS, self._keep_sweeping)
        self._sweep()

    def _sweep(self) -> None:
        now, served = self._loop.time(), set(self._server.connections)
        for handler, held in list(self._open.items()):
            # aiohttp forgets a handler only once its socket is closed.
            if (held.opening.done() and handler not in served) or held.deadline < now:
                self._cut(handler)

    def _cut(self, handler: web.RequestHandler) -> None:
        held = self._open.pop(handler)
        held.opening.cancel()
        if held.transport is not None:
            held.transport.abort()
