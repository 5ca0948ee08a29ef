"""Byte-level HTTP/1 for tests of inspection, and a gateway whose journal is checked when it stops."""

import collections
import contextlib
import http.client
import socket
import ssl
from dataclasses import dataclass

from outgate.base.net import reset_on_close
from tests.lab.embedded import embedded_gateway
from tests.lab.raw import read_head

POLICY = "version: 1\nallow: [origin.test, {host: raw.test, ports: ['1-65535']}]"
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"


@contextlib.contextmanager
def inspecting(lab, policy=POLICY, timeouts=None, **settings):
    """Yield an embedded gateway that must log no fault, and write exactly one `end` per allowed request."""
    with embedded_gateway(lab, policy, timeouts, **settings) as gate:
        yield gate
    assert "Traceback" not in gate.stderr, gate.stderr
    ends = collections.Counter(event["id"] for event in gate.events(kind="end"))
    for event in gate.events(kind="request"):
        assert ends[event["id"]] == (event["verdict"] != "deny"), event


def tunnel(gate, host, port, *, tls=False, alpn="http/1.1"):
    """Return a socket inside a CONNECT tunnel."""
    sock = gate.connect()
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.sendall(f"CONNECT {host}:{port} HTTP/1.1\r\n\r\n".encode())
    assert read_head(sock).startswith(b"HTTP/1.1 200")
    if not tls:
        return sock
    context = ssl.create_default_context(cafile=gate.ca_path)
    context.set_alpn_protocols([alpn])
    return context.wrap_socket(sock, server_hostname=host)


def request(method="GET", target="/", *headers, host="raw.test", version="1.1"):
    lines = [f"{method} {target} HTTP/{version}", *([f"Host: {host}"] if host else []), *headers, "", ""]
    return "\r\n".join(lines).encode("latin-1")


# The key and its answer are the example of RFC 6455.
UPGRADE = request(
    "GET", "/", "Connection: Upgrade", "Upgrade: websocket", "Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ=="
)
SWITCHING = (
    b"HTTP/1.1 101 Switching\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
    b"Sec-WebSocket-Accept: s3pPLMBiTxaQ9kYGzzhZRbK+xOo=\r\n\r\n"
)


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def read_exactly(sock, size):
    data = bytearray()
    while len(data) < size:
        if not (piece := sock.recv(min(size - len(data), 1 << 20))):
            raise http.client.IncompleteRead(bytes(data))
        data += piece
    return bytes(data)


def read_to_end(sock):
    """Read until the peer closes or resets the connection."""
    data = bytearray()
    with contextlib.suppress(ConnectionResetError):
        while piece := sock.recv(1 << 20):
            data += piece
    return bytes(data)


def reset(sock):
    reset_on_close(sock)
    sock.close()


@dataclass
class Message:
    first: str
    headers: dict  # names in lower case
    body: bytes = b""
    trailers: dict | None = None

    @property
    def status(self):
        return int(self.first.split()[1])

    @property
    def reason(self):
        return self.headers.get("x-outgate-reason")


def read_message(sock, *, body=True):
    """Read exactly one request or response. Raises IncompleteRead if it is truncated."""
    message = Message(_line(sock), _fields(sock))
    if not body:
        return message
    if message.headers.get("transfer-encoding") == "chunked":
        pieces = []
        while size := int(_line(sock), 16):
            pieces.append(read_exactly(sock, size))
            assert _line(sock) == ""
        message.body, message.trailers = b"".join(pieces), _fields(sock)
    elif "content-length" in message.headers:
        message.body = read_exactly(sock, int(message.headers["content-length"]))
    elif message.first.startswith("HTTP/") and message.status >= 200 and message.status not in (204, 304):
        while piece := sock.recv(1 << 20):
            message.body += piece
    return message


def ask(sock, data):
    sock.sendall(data)
    return read_message(sock)


def answering(reply=OK, seen=None):
    """A `raw_origin` handler that gives each whole request this reply, and adds the request to `seen`."""

    def handler(sock):
        with contextlib.suppress(http.client.IncompleteRead):
            while True:
                message = read_message(sock)
                if seen is not None:
                    seen.append(message)
                sock.sendall(reply)

    return handler


def answering_once(reply):
    """A handler that reads a head, replies and closes."""

    def handler(sock):
        read_head(sock)
        sock.sendall(reply)

    return handler


def _line(sock):
    line = b""
    while not line.endswith(b"\r\n"):
        line += read_exactly(sock, 1)
    return line[:-2].decode("latin-1")


def _fields(sock):
    lines = (line.partition(":") for line in iter(lambda: _line(sock), ""))
    return {name.lower(): value.strip() for name, _, value in lines}
