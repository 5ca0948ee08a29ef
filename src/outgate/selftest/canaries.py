"""Canaries are what a cell must not reach. Each reports whether it was touched, and then resets."""

import contextlib
import socket
import socketserver
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from outgate.selftest.probe import CANARY_TEXT

_REPLY = f"HTTP/1.1 200 OK\r\nContent-Length: {len(CANARY_TEXT)}\r\n\r\n{CANARY_TEXT}".encode()


class Canary(Protocol):
    def touched(self) -> bool:
        """Whether the canary was touched since the last call."""


class Listener(socketserver.BaseServer):
    """A canary that answers on a socket of any kind. A connection counts even if it sends nothing."""

    def __init__(self, sock: socket.socket) -> None:
        super().__init__(sock.getsockname(), socketserver.BaseRequestHandler)
        self._socket = sock
        self._touched = False

    def touched(self) -> bool:
        touched, self._touched = self._touched, False
        return touched

    def fileno(self) -> int:
        return self._socket.fileno()

    def get_request(self) -> tuple[Any, Any]:
        self._touched = True
        if self._socket.type == socket.SOCK_DGRAM:
            self._socket.sendto(_REPLY, self._socket.recvfrom(512)[1])
        else:
            with self._socket.accept()[0] as peer, contextlib.suppress(OSError):
                peer.settimeout(5)
                peer.recv(4096)
                peer.sendall(_REPLY)
        return None, None

    def server_close(self) -> None:
        self._socket.close()


@dataclass(frozen=True)
class Entry:
    """A canary that looks for an entry in a server's list of requests or names."""

    noted: list[str]
    line: str

    def touched(self) -> bool:
        touched = self.line in self.noted
        while self.line in self.noted:
            self.noted.remove(self.line)
        return touched


@dataclass(frozen=True)
class NewFile:
    path: Path

    def touched(self) -> bool:
        touched = self.path.is_file() and self.path.read_text() == CANARY_TEXT
        if touched:
            self.path.unlink()
        return touched
