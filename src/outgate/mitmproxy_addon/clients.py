"""Connects to the gateway's proxy on behalf of each of mitmproxy's clients, with that client's credentials.

The gateway trusts nothing here, so a mistake or a missed hook only produces a request that it refuses.
"""

import asyncio
import re
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from mitmproxy import http
from mitmproxy.connection import Client, Server
from mitmproxy.net.http import http1

from outgate.base.net import source_text
from outgate.mitmproxy_addon.hosting import GatewayThread
from outgate.proxy.client.connect import token_of
from outgate.proxy.http.messages import INTENT

type Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]

_BREAKS_A_LINE = re.compile(rb"[\x00\r\n]")


class Refused(ConnectionError):
    def __init__(self, response: http.Response) -> None:
        super().__init__(f"{response.status_code} {response.reason}")
        self.response = response


@dataclass
class _ClientState:
    headers: list[tuple[bytes, bytes]] = field(default_factory=list)  # for each CONNECT made in its name
    connected: bool = False  # it has sent CONNECT
    untouched: bool = False  # its rule says `tunnel` or `raw`
    spare: tuple[str, Streams] | None = None  # opened for its CONNECT, until mitmproxy asks for that target


class Clients:
    def __init__(self, thread: GatewayThread) -> None:
        self._thread = thread
        self._states: WeakKeyDictionary[Client, _ClientState] = WeakKeyDictionary()

    async def connect(self, client: Client, request: http.Request) -> None:
        """Have the gateway judge a client's CONNECT before mitmproxy answers it, or raise Refused."""
        self.leave(client)
        state = self._states[client] = _ClientState(_for_the_proxy(request), connected=True)
        target = _authority(request.host, request.port)
        streams = await self._connect_to_gateway(client)
        state.spare = target, streams
        await _send_connect(streams, target, state)
        token = token_of([value for name, value in state.headers if name == b"proxy-authorization"])
        state.untouched = not await self._thread.inspects(_source(client), token, target)

    def address(self, client: Client, request: http.Request) -> None:
        """Restore a plain request's whole URL, which the gateway needs and mitmproxy has cut to its path."""
        state = self._state(client)
        if not state.connected:
            state.headers = _for_the_proxy(request)
            if request.scheme == "http":
                request.data.authority = _encoded(_authority(request.host, request.port))

    def is_untouched(self, client: Client) -> bool:
        return self._state(client).untouched

    async def open(self, client: Client, server: Server) -> Streams:
        if server.address is None or server.transport_protocol != "tcp":
            raise ConnectionError("Outgate carries only TCP, to a named destination.")
        state, target = self._state(client), _authority(*server.address[:2])
        if state.spare is not None and state.spare[0] == target:
            (_, streams), state.spare = state.spare, None
            return streams
        streams = await self._connect_to_gateway(client)
        if state.connected or server.tls:
            await _send_connect(streams, target, state)
        return streams

    def leave(self, client: Client) -> None:
        if (state := self._states.get(client)) and state.spare is not None:
            (_, (_, writer)), state.spare = state.spare, None
            writer.close()

    def _state(self, client: Client) -> _ClientState:
        return self._states.setdefault(client, _ClientState())

    async def _connect_to_gateway(self, client: Client) -> Streams:
        return await asyncio.open_connection(sock=await self._thread.connect(_source(client)))


async def _send_connect(streams: Streams, target: str, state: _ClientState) -> None:
    reader, writer = streams
    lines = [b"CONNECT %s HTTP/1.1" % _encoded(target), *(b"%s: %s" % header for header in state.headers)]
    try:
        writer.write(b"".join(_BREAKS_A_LINE.sub(b"%", line) + b"\r\n" for line in lines) + b"\r\n")
        response = http1.read_response_head((await reader.readuntil(b"\r\n\r\n")).splitlines()[:-1])
        if response.status_code != 200:
            response.data.content = await reader.readexactly(int(response.headers["content-length"]))
            raise Refused(response)
    except BaseException:
        writer.close()
        raise


def _for_the_proxy(request: http.Request) -> list[tuple[bytes, bytes]]:
    fields = [(name.lower(), value) for name, value in request.headers.fields]
    return [(name, value) for name, value in fields if name in (b"proxy-authorization", INTENT)]


def _authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _encoded(text: str) -> bytes:
    return text.encode(errors="replace")


def _source(client: Client) -> str:
    return source_text(client.peername[:2])
