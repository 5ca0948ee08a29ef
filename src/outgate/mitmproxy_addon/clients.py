"""Speaks to the gateway's door for each of mitmproxy's clients, as that client would have.

Nothing here is trusted: a mistake or a missed hook gives the door something that it refuses.
"""

import asyncio
import re
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from mitmproxy import http
from mitmproxy.connection import Client, Server
from mitmproxy.net.http import http1

from outgate.base.net import source_text
from outgate.mitmproxy_addon.hosting import Hosting
from outgate.proxy.client.connect import token_of
from outgate.proxy.http.messages import INTENT

type Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]

_BREAKS_A_LINE = re.compile(rb"[\x00\r\n]")


class Refused(ConnectionError):
    def __init__(self, response: http.Response) -> None:
        super().__init__(f"{response.status_code} {response.reason}")
        self.response = response


@dataclass
class _Visit:
    headers: list[tuple[bytes, bytes]] = field(default_factory=list)  # for each CONNECT made in its name
    connected: bool = False  # it has sent CONNECT
    untouched: bool = False  # its rule says `tunnel` or `raw`
    spare: tuple[str, Streams] | None = None  # opened for its CONNECT, until mitmproxy asks for that target


class Clients:
    def __init__(self, hosting: Hosting) -> None:
        self._hosting = hosting
        self._visits: WeakKeyDictionary[Client, _Visit] = WeakKeyDictionary()

    async def connect(self, client: Client, request: http.Request) -> None:
        """Put a client's CONNECT to the door before it is answered. Raises Refused."""
        self.leave(client)
        visit = self._visits[client] = _Visit(_for_the_proxy(request), connected=True)
        target = _authority(request.host, request.port)
        streams = await self._knock(client)
        visit.spare = target, streams
        await _ask(streams, target, visit)
        token = token_of([value for name, value in visit.headers if name == b"proxy-authorization"])
        visit.untouched = not await self._hosting.inspects(_source(client), token, target)

    def address(self, client: Client, request: http.Request) -> None:
        """mitmproxy has cut a plain request's target down to its path, and the door needs the whole URL."""
        visit = self._visit(client)
        if not visit.connected:
            visit.headers = _for_the_proxy(request)
            if request.scheme == "http":
                request.data.authority = _encoded(_authority(request.host, request.port))

    def is_untouched(self, client: Client) -> bool:
        return self._visit(client).untouched

    async def open(self, client: Client, server: Server) -> Streams:
        if server.address is None or server.transport_protocol != "tcp":
            raise ConnectionError("Outgate carries only TCP, to a named destination.")
        visit, target = self._visit(client), _authority(*server.address[:2])
        if visit.spare is not None and visit.spare[0] == target:
            (_, streams), visit.spare = visit.spare, None
            return streams
        streams = await self._knock(client)
        if visit.connected or server.tls:
            await _ask(streams, target, visit)
        return streams

    def leave(self, client: Client) -> None:
        if (visit := self._visits.get(client)) and visit.spare is not None:
            (_, (_, writer)), visit.spare = visit.spare, None
            writer.close()

    def _visit(self, client: Client) -> _Visit:
        return self._visits.setdefault(client, _Visit())

    async def _knock(self, client: Client) -> Streams:
        return await asyncio.open_connection(sock=await self._hosting.knock(_source(client)))


async def _ask(streams: Streams, target: str, visit: _Visit) -> None:
    reader, writer = streams
    lines = [b"CONNECT %s HTTP/1.1" % _encoded(target), *(b"%s: %s" % header for header in visit.headers)]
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
