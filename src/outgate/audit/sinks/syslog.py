"""Sends events as RFC 5424 syslog messages, over UDP (RFC 5426), TCP (RFC 6587) or TLS (RFC 5425).

Syslog has no acknowledgement, and a write to a peer that has gone still succeeds. So a write is trusted only
if the connection was open before it, the peer's kernel took every byte, and it is still open afterwards. Even
then the peer may die before it reads, in which case the next `send` fails, even an empty one.

A receiver truncates, splits or drops a message that is too long. A cell could use a long path to hide its
event that way, or to inject a message, so long values are shortened here and listed in `cut`.
"""

import fcntl
import os
import re
import socket
import ssl
import sys
import termios
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from outgate.audit.events import Event
from outgate.audit.formats import render, severity
from outgate.audit.sinks.connection import connect, failure
from outgate.audit.sinks.settings import SinkSettings
from outgate.audit.sinks.transport import Rejected, Transport
from outgate.base.http_client import deadline

_NOT_IN_HEADER = re.compile(r"[^\x21-\x7e]")
_TEXT_LENGTHS = (1024, 256, 128)  # the last still leaves hashes and signatures whole
_MAX_DEPTH = 16


def message(event: Event, settings: SinkSettings) -> bytes | None:
    """Return the event as a syslog message, or None if it cannot be made to fit."""
    priority = settings.facility * 8 + severity(event)
    time, machine = _header_field(event["time"], 32), _header_field(event.get("machine"), 255)
    header = f"<{priority}>1 {time} {machine} outgate - {_header_field(event['kind'], 32)} - ".encode()
    for length in (None, *_TEXT_LENGTHS):
        whole = header + render(_cut(event, length) if length else event, settings.format)
        if len(whole) <= settings.max_message:
            return whole
    return None


def _header_field(value: object, length: int) -> str:
    return _NOT_IN_HEADER.sub("_", str(value or "-"))[:length]


def _cut(event: Event, length: int) -> Event:
    short = {name: _shortened(value, length) for name, value in event.items()}
    names = [name for name in event if short[name] != event[name]]
    earlier = cut if isinstance(cut := event.get("cut"), list) else []  # a damaged line may hold anything
    return short | {"cut": list(dict.fromkeys([*map(str, earlier), *names]))}


def _shortened(value: Any, length: int, depth: int = 0) -> Any:
    if depth > _MAX_DEPTH:
        return "..."
    if isinstance(value, str) and len(value) > length:
        return value[: length - 3] + "..."
    if isinstance(value, list):
        return [_shortened(entry, length, depth + 1) for entry in value[: length // 16]]
    if isinstance(value, dict):
        return {key: _shortened(entry, length, depth + 1) for key, entry in value.items()}
    return value


READ_SECONDS = 3  # a peer that is still connected this long after a message is assumed to have read it
# a balancer with no backend, or a TLS 1.3 server that rejects our certificate, accepts first and closes later
_REFUSAL_SECONDS = 0.2
_DATAGRAMS_A_MILLISECOND = 5  # a backlog sent at full speed would overflow the receiver's buffer


def open_syslog(settings: SinkSettings) -> Transport:
    return _Datagrams(settings) if settings.url.startswith("udp:") else _Stream(settings)


class _Syslog(ABC):
    max_events = 500
    max_bytes = 512 << 10
    overlap = 0

    def __init__(self, settings: SinkSettings) -> None:
        self._settings = settings
        self._sock: socket.socket | None = None

    def send(self, events: Sequence[Event]) -> list[Rejected]:
        messages = [message(event, self._settings) for event in events]
        try:
            self._write([text for text in messages if text])
        except OSError as error:
            self.close()
            raise failure(self._settings, error) from None
        cause = f"even with its texts cut it is over `max_message`, {self._settings.max_message} bytes"
        return [Rejected(event, cause) for event, text in zip(events, messages, strict=True) if not text]

    def close(self) -> None:
        if self._sock:
            self._sock.close()
            self._sock = None

    @abstractmethod
    def _write(self, messages: list[bytes]) -> None: ...


class _Datagrams(_Syslog):
    def _write(self, messages: list[bytes]) -> None:
        url = urlsplit(self._settings.url)
        *others, last = socket.getaddrinfo(url.hostname, url.port, type=socket.SOCK_DGRAM)
        for family, *_, address in others:
            try:
                return self._write_to(family, address, messages)
            except OSError:
                continue
        return self._write_to(last[0], last[4], messages)

    def _write_to(self, family: int, address: tuple[object, ...], messages: list[bytes]) -> None:
        with socket.socket(family, socket.SOCK_DGRAM) as sock:
            sock.settimeout(self._settings.timeout)
            sock.connect(address)  # so that "port unreachable" is reported
            for number, text in enumerate(messages, 1):
                sock.send(text)
                if number % _DATAGRAMS_A_MILLISECOND == 0:
                    time.sleep(0.001)
            time.sleep(0.01)  # allow time for that report to arrive
            if code := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise OSError(code, os.strerror(code))


class _Stream(_Syslog):
    overlap = 10_000  # about the number of events in Linux's largest default receive buffer

    def __init__(self, settings: SinkSettings) -> None:
        super().__init__(settings)
        self._unread_since: float | None = None

    def close(self) -> None:
        if isinstance(self._sock, ssl.SSLSocket):
            try:
                self._sock.setblocking(False)
                self._sock.unwrap()  # sends close_notify
            except (OSError, ValueError):
                pass
        self._unread_since = None
        super().close()

    def _write(self, messages: list[bytes]) -> None:
        self._check_old_connection()
        fresh = self._sock is None
        sock = self._sock = self._sock or connect(self._settings)
        with deadline(sock, self._settings.timeout):
            if fresh:
                _require_open(sock, _REFUSAL_SECONDS)
            if not messages:
                return
            sock.settimeout(self._settings.timeout)
            sock.sendall(b"".join(b"%d %b" % (len(text), text) for text in messages))
            while _unacknowledged(sock):
                _require_open(sock, 0.002)
            _require_open(sock, 0)
        self._unread_since = time.monotonic()

    def _check_old_connection(self) -> None:
        """Check the existing connection.

        Servers close idle connections, so losing one is a failure only if messages may have been lost with
        it.
        """
        if self._sock is None:
            return
        try:
            _require_open(self._sock, 0)
        except OSError:
            if self._unread_since is not None:
                raise
            self.close()
        if self._unread_since is not None and time.monotonic() - self._unread_since >= READ_SECONDS:
            self._unread_since = None


def _require_open(sock: socket.socket, seconds: float) -> None:
    """Raise if the peer has closed the connection, or does within `seconds`. A syslog server never sends."""
    sock.settimeout(seconds)
    try:
        spoken = sock.recv(1)
    except (TimeoutError, BlockingIOError, ssl.SSLWantReadError):
        return
    raise OSError(0, "it answers, so it is not a syslog server of this scheme" if spoken else "")


def _unacknowledged(sock: socket.socket) -> int:
    return int.from_bytes(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
