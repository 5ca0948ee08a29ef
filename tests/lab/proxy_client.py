"""A client of the proxy on a plain socket, which sends exactly the bytes that it is given."""

import contextlib
import json
from dataclasses import dataclass

from tests.lab.raw import read_head


@dataclass
class Reply:
    line: str
    headers: dict[str, str]
    body: bytes

    @property
    def status(self):
        return int(self.line.split()[1])

    @property
    def problem(self):
        return json.loads(self.body)


def read_reply(sock):
    if not (received := read_head(sock)):
        raise ConnectionResetError("The peer closed without a reply.")
    line, *lines = received.decode("latin-1").split("\r\n")[:-2]
    headers = {name.lower(): value for name, _, value in (text.partition(": ") for text in lines)}
    return Reply(line, headers, read_exactly(sock, int(headers.get("content-length", 0))))


def read_exactly(sock, size):
    data = bytearray()
    while len(data) < size and (piece := sock.recv(size - len(data))):
        data += piece
    return bytes(data)


def read_rest(sock):
    """Read until the peer closes or resets the connection."""
    data = bytearray()
    with contextlib.suppress(ConnectionResetError):
        while piece := sock.recv(1 << 16):
            data += piece
    return bytes(data)


def head(method, target, *headers):
    return "\r\n".join([f"{method} {target} HTTP/1.1", *headers, "", ""]).encode(errors="surrogateescape")


def ask(gate, request):
    with gate.connect() as sock:
        sock.sendall(request)
        return read_reply(sock)


def unless_cut(attempt, *arguments, **options):
    """Make the attempt. Return None if it is cut off, as by an expiry or a narrower policy."""
    with contextlib.suppress(ConnectionError):
        return attempt(*arguments, **options)
    return None


def reach(gate, method, authority, *headers):
    """The answer to a CONNECT to `authority`, or to a GET of its front page."""
    return ask(gate, head(method, authority if method == "CONNECT" else f"http://{authority}/", *headers))


def connected(gate, authority):
    sock = gate.connect()
    sock.sendall(head("CONNECT", authority))
    assert (reply := read_reply(sock)).status == 200, reply
    return sock


def refused(gate, reply, reason, status=403):
    """Check a denial against the journal, and return its event."""
    assert (reply.status, reply.headers.get("x-outgate-reason")) == (status, reason), reply
    (event,) = gate.events(id=reply.problem["event"])
    assert (event["verdict"], event["reason"], event["status"]) == ("deny", reason, status)
    return event
