"""A real web server (Hypercorn: HTTP/1.1, HTTP/2, WebSocket) that records connections and requests.

It serves ports 80 and 443, with a certificate for whichever name the client asks for. A subclass says
what the pages are. A request is recorded when its head arrives, and its body grows as it is read.
"""

import asyncio
import contextlib
import socket
import threading
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote

import hypercorn.asyncio
import hypercorn.asyncio.run
import hypercorn.config

_ALPN = ("h2", "http/1.1")


@dataclass
class Request:
    method: str
    target: str  # path and query, byte for byte as sent
    headers: list[tuple[str, str]]  # names in lower case
    version: str  # "1.0", "1.1" or "2"
    scheme: str
    body: bytearray = field(default_factory=bytearray, repr=False)

    @property
    def path(self):
        return unquote(self.target.partition("?")[0])

    @property
    def query(self):
        return dict(parse_qsl(self.target.partition("?")[2]))

    def header(self, name):
        return dict(self.headers).get(name.lower())


class Reply:
    def __init__(self, send):
        self._send = send

    async def whole(self, body, status=200, headers=None):
        await self.start(status, {"content-length": len(body), **(headers or {})})
        await self.write(body, more=False)

    async def start(self, status, headers):
        pairs = [(name.encode(), str(value).encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": pairs})

    async def write(self, piece, more=True):
        await self._send({"type": "http.response.body", "body": piece, "more_body": more})


class Origin:
    def __init__(self, world, ca, *addresses):
        self.address = addresses[0]
        self.requests, self.connections = [], []
        plain, secure = (
            [_Listener(world.listen(address, port), self.connections) for address in addresses]
            for port in (80, 443)
        )
        config = _Config(ca, self.address, hypercorn.config.Sockets(secure, plain, []))
        serving = hypercorn.asyncio.serve(
            self._application, config, shutdown_trigger=asyncio.Future, mode="asgi"
        )
        threading.Thread(target=asyncio.run, args=(serving,), daemon=True).start()

    def reset(self):
        self.requests.clear()
        self.connections.clear()

    async def respond(self, request, reply):
        raise NotImplementedError

    async def converse(self, receive, send):
        """Serves a WebSocket."""
        await _echo_messages(receive, send)

    async def _application(self, scope, receive, send):
        if scope["type"] == "lifespan":
            await receive()
            await send({"type": "lifespan.startup.complete"})
            return
        query = scope["query_string"]
        request = Request(
            method=scope.get("method", "GET"),
            target=(scope["raw_path"] + (b"?" + query if query else b"")).decode("latin-1"),
            headers=[(name.decode("latin-1"), value.decode("latin-1")) for name, value in scope["headers"]],
            version=scope["http_version"],
            scheme=scope["scheme"],
        )
        self.requests.append(request)
        if scope["type"] == "websocket":
            await self.converse(receive, send)
            return
        while (message := await receive())["type"] == "http.request":
            request.body += message["body"]
            if not message["more_body"]:
                with contextlib.suppress(ConnectionError):
                    await self.respond(request, Reply(send))
                return


async def _echo_messages(receive, send):
    await receive()
    await send({"type": "websocket.accept"})
    while (message := await receive())["type"] == "websocket.receive":
        await send({**message, "type": "websocket.send"})


class _Listener(socket.socket):
    """Records a peer on accepting it, so that a connection counts even if it never sends a request."""

    def __init__(self, listener, peers):
        super().__init__(fileno=listener.detach())
        self._peers = peers

    def accept(self):
        sock, peer = super().accept()
        self._peers.append(peer[:2])
        return sock, peer


class _Connection(hypercorn.asyncio.run.TCPServer):
    """Closes a socket once its client has. Hypercorn's own class keeps it until it times out."""

    _ended = False

    async def _read_data(self):
        await super()._read_data()
        self._ended = True
        await self.idle_task.stop()

    async def _idle_timeout(self):
        if not self._ended:
            await super()._idle_timeout()


hypercorn.asyncio.run.TCPServer = _Connection


class _Config(hypercorn.config.Config):
    ssl_enabled = True
    errorlog = None
    backlog = 1024
    keep_alive_timeout = 3600
    keep_alive_max_requests = 10**9
    websocket_max_message_size = 1 << 30

    def __init__(self, ca, address, sockets):
        self._ca, self._address, self._sockets = ca, address, sockets

    def create_sockets(self):
        return self._sockets

    def create_ssl_context(self):
        def choose_certificate(connection, name, _):
            if name:
                connection.context = self._ca.server_context(name, _ALPN)

        context = self._ca.server_context(self._address, _ALPN)
        context.sni_callback = choose_certificate
        return context
