"""The relays of `--publish`: each passes connections from the guest's address on to its loopback.

They use processes, since ending a thread needs a library that the initrd lacks.
"""

from __future__ import annotations

import _socket
import os

_MOST = 128  # connections open at once
_NOBODY = 65534
_PIECE = 64 << 10


def start(address: bytes, relays: list[tuple[int, int]]) -> None:
    for relay, port in relays:
        listener = _socket.socket()
        listener.bind((_socket.inet_ntoa(address).encode(), relay))
        listener.listen(_MOST)
        if os.fork() == 0:
            try:
                os.setgid(_NOBODY)
                os.setuid(_NOBODY)
                _serve(listener, port)
            finally:
                os._exit(0)
        listener.close()


def _serve(listener: _socket.socket, port: int) -> None:
    children = 0
    while True:
        client = _socket.socket(fileno=listener._accept()[0])  # type: ignore[attr-defined]
        while children and os.waitpid(-1, os.WNOHANG if children < _MOST else 0)[0]:
            children -= 1
        if os.fork() == 0:
            try:
                server = _dial(port)
                _copy(*((client, server) if os.fork() else (server, client)))
            finally:
                os._exit(0)
        children += 1
        client.close()


def _dial(port: int) -> _socket.socket:
    server = _socket.socket()
    if server.connect_ex((b"127.0.0.1", port)):
        server = _socket.socket(_socket.AF_INET6)
        server.connect((b"::1", port))
    return server


def _copy(source: _socket.socket, sink: _socket.socket) -> None:
    sink.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
    try:
        while piece := source.recv(_PIECE):
            sink.sendall(piece)
    finally:
        sink.shutdown(_socket.SHUT_WR)
