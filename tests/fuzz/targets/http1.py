"""HTTP/1 from a client, and a parent proxy's answer."""

from contextlib import suppress
from unittest.mock import patch

import h11

from outgate.policy.hosts import Host
from outgate.proxy.denial import Refusal
from outgate.proxy.http.messages import BadMessage
from outgate.proxy.http.parsing import Http1Parser
from outgate.proxy.parent import handshake
from outgate.proxy.parent.settings import ParentSettings, Scheme
from tests.fuzz.target import completed, however_split, target


def _first_request(pieces):
    """Its method, target, headers and body, and the bytes after it."""
    parser, head, body = Http1Parser(), None, b""
    pieces = iter(pieces)
    for piece in pieces:
        parser.feed(piece)
        if not (head := head or parser.request()):
            continue
        request, length = head
        while isinstance(part := () if length == 0 else parser.body(), bytes):
            body += part
        if part is not None:
            return request.method, request.path, request.headers, body, parser.take_all() + b"".join(pieces)
    return None


@target(
    b"POST /a HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\nhiGET",
    b"PUT http://a/b HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n1;x\r\nh\r\n0\r\nT: 1\r\n\r\n",
    b"GET /?a HTTP/1.0\n\n",
    words=b"\r\n Content-Length: Transfer-Encoding: chunked identity , +1 0x1 \t \v \xa0",
)
def http1_request(data):
    def read(pieces):
        with suppress(BadMessage):
            return _first_request(pieces)

    if not (ours := however_split(read, data)):
        return False
    method, path, fields, body, rest = ours
    assert not any(
        byte in part for byte in b"\r\n\0" for field in ((method, path), *fields) for part in field
    )
    server, events = h11.Connection(h11.SERVER), []
    server.receive_data(data)
    with suppress(h11.RemoteProtocolError):
        while not isinstance(event := server.next_event(), h11.EndOfMessage):
            assert event is not h11.NEED_DATA
            events.append(event)
        theirs = events[0].method, b"".join(event.data for event in events[1:]), server.trailing_data[0]
        assert (method, body, rest) == theirs
    return True


class _Parent:
    """Stands for the socket."""

    def __init__(self, pieces):
        self.pieces = list(pieces)

    def recv(self, size, peek):
        data = self.pieces[0][:size] if self.pieces else b""
        if data and not peek:
            self.pieces[:1] = filter(None, [self.pieces[0][size:]])
        return data


async def _unsent(sock, data):
    pass


@target(
    b"HTTP/1.1 200 OK\r\nVia: a\r\n\r\nSSH-2.0",
    b"HTTP/1.0 407 No\n\n",
    b"\5\2\1\0\5\0\0\3\1a\0\1SSH-2.0",
    b"\5\0\5\0\0\1" + bytes(6),
)
def parent_reply(data):
    socks = data.startswith(b"\5")
    settings = ParentSettings(Scheme.SOCKS5 if socks else Scheme.HTTP, Host("parent.test"), 1, "user", "word")

    def left_for_the_tunnel(pieces):
        parent = _Parent(pieces)
        try:
            completed(
                (handshake.ask_socks if socks else handshake.ask_http)(parent, settings, Host("a.test"), 443)
            )
        except (Refusal, handshake.Unreached, ConnectionResetError) as error:
            assert str(error).isascii() and str(error).isprintable()
            return None
        return b"".join(parent.pieces)

    with patch.object(handshake, "_send", _unsent):
        rest = however_split(left_for_the_tunnel, data)
    if rest is None:
        return False
    if not socks:
        lines = data.split(b"\n")
        blank = next(number for number, line in enumerate(lines) if line in (b"", b"\r"))
        assert data.split()[1].startswith(b"2") and rest == b"\n".join(lines[blank + 1 :])
    assert data.endswith(rest)
    return True
