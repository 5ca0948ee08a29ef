"""Reads the first bytes of a client's connection under a deadline, and sniffs which protocol they are."""

import asyncio
import re
import socket
from contextlib import suppress
from enum import Enum, auto

from outgate.policy.model import Reason
from outgate.proxy.client.client_hello import HANDSHAKE_RECORD, BadClientHello, ClientHelloReader
from outgate.proxy.client.slots import Slot
from outgate.proxy.denial import Refusal
from outgate.proxy.http.messages import MAX_HEAD, TOKEN
from outgate.proxy.transport.poller import Poller
from outgate.proxy.transport.socket import has_left

CONNECT = b"CONNECT "
_HEAD_END = re.compile(rb"\n\r?\n")
_HTTP_START = re.compile(rb"[\r\n]|" + TOKEN)
_REQUEST_LINE = re.compile(TOKEN + rb" .* HTTP/[12]\.[01]\r?")
_REQUEST_START = re.compile(TOKEN + rb"(?: |\Z)")
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n"
_LINGER_SECONDS = 2


class ClientLeft(Exception):
    pass


class ClientSilent(ClientLeft):
    """The client sent nothing before its deadline."""


class SniffedProtocol(Enum):
    TLS = auto()
    HTTP1 = auto()
    HTTP2 = auto()
    OTHER = auto()


class ClientSocket:
    """A client's socket and slot, with the bytes that were read from it but not yet consumed."""

    __slots__ = ("_deadline", "_loop", "_poller", "received", "slot", "sock", "source")

    def __init__(
        self,
        poller: Poller,
        sock: socket.socket,
        source: str,
        slot: Slot,
        timeout: float,
        early: bytes = b"",
    ) -> None:
        self.sock = sock
        self.source = source
        self.slot = slot
        self.received = bytearray(early)
        self._poller, self._loop = poller, poller.loop
        self.set_timeout(timeout)

    def close(self) -> None:
        self.slot.release()
        self.sock.close()

    def left(self) -> bool:
        return has_left(self.sock)

    def set_timeout(self, seconds: float) -> None:
        self._deadline = self._loop.time() + seconds

    async def is_plain_request(self) -> bool:
        """Return whether the client starts with an HTTP request other than CONNECT."""
        while len(self.received) < len(CONNECT) and CONNECT.startswith(self.received):
            await self._read_more()
        return not self.received.startswith(CONNECT) and _HTTP_START.match(self.received, 0, 1) is not None

    async def take(self, size: int) -> bytes:
        while len(self.received) < size:
            await self._read_more()
        taken = bytes(self.received[:size])
        del self.received[:size]
        return taken

    async def head(self) -> bytes:
        """Consume an HTTP head, and return it without the empty line that ends it."""
        searched = 0
        while not (end := _HEAD_END.search(self.received, searched, MAX_HEAD)):
            if len(self.received) >= MAX_HEAD:
                raise Refusal.because(Reason.INVALID_REQUEST, f"The head is longer than {MAX_HEAD} bytes.")
            searched = max(0, len(self.received) - 2)
            await self._read_more()
        head = bytes(self.received[: end.start()])
        del self.received[: end.end()]
        return head

    async def sniffed(self) -> SniffedProtocol:
        """Return the client's protocol. A silent client is assumed to wait for a server that speaks first."""
        try:
            if not self.received:
                await self._read_more()
            if self.received[0] == HANDSHAKE_RECORD:
                return SniffedProtocol.TLS
            while (line_end := self.received.find(b"\n")) < 0 and _REQUEST_START.match(self.received, 0, 64):
                if len(self.received) >= MAX_HEAD:
                    return SniffedProtocol.HTTP1  # the HTTP/1 parser then refuses it as too long
                await self._read_more()
            if self.received.startswith(_HTTP2_PREFACE):
                return SniffedProtocol.HTTP2
            if line_end > 0 and _REQUEST_LINE.fullmatch(self.received, 0, line_end):
                return SniffedProtocol.HTTP1
        except ClientSilent:
            pass
        return SniffedProtocol.OTHER

    async def server_name(self) -> str | None:
        """Return the SNI of the ClientHello, which stays in `received`."""
        hello = ClientHelloReader()
        try:
            while not hello.read(self.received):
                await self._read_more()
        except BadClientHello as error:
            raise Refusal.because(
                Reason.PROTOCOL_NOT_ALLOWED, f"The TLS ClientHello is invalid: {error}."
            ) from None
        return hello.server_name

    def send(self, reply: bytes) -> None:
        """Send a reply that is small enough for a new socket's buffer."""
        try:
            if reply:
                self.sock.sendall(reply)
        except OSError:
            raise ClientLeft from None

    async def send_last(self, reply: bytes) -> None:
        """Send a final reply, and wait for the client to close: closing with unread bytes would reset it."""
        self.slot.mark_unauthenticated(self.sock)  # no session limit counts a lingering connection
        self.set_timeout(_LINGER_SECONDS)
        with suppress(OSError):
            async with asyncio.timeout_at(self._deadline):
                await self._loop.sock_sendall(self.sock, reply)
                self.sock.shutdown(socket.SHUT_WR)
                while await self._loop.sock_recv(self.sock, MAX_HEAD):
                    pass

    async def _read_more(self) -> None:
        while (data := self._try_recv()) is None:
            if (left := self._deadline - self._loop.time()) <= 0:
                raise ClientSilent
            await self._poller.first_ready((self.sock,), left)
        if not data:
            raise ClientLeft
        self.received += data

    def _try_recv(self) -> bytes | None:
        try:
            return self.sock.recv(MAX_HEAD)
        except BlockingIOError:
            return None
        except OSError:
            raise ClientLeft from None
