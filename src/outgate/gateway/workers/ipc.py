"""What a parent and its workers tell each other, over a socket pair that nobody else has an end of.

The parent's end of one worker. Nothing here waits, so a stuck worker holds up no other.
"""

import os
import pickle
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto

FIRST = 0  # the place of the worker that also serves the API and keeps the courier

_HEAD = 4


class Order(Enum):
    ANNOUNCE = auto()  # every worker is ready
    RELOAD = auto()
    STOP = auto()  # a second one ends the draining
    CLOSE = auto()  # to the first worker: the others' streams are complete
    REPORT = auto()


class Word(Enum):
    READY = auto()
    SCRAPE = auto()


@dataclass(frozen=True)
class Failed:
    cause: str


@dataclass(frozen=True)
class Report:
    metrics: bytes
    asked: bool


@dataclass(frozen=True)
class Scraped:
    metrics: bytes


@dataclass(frozen=True)
class Reloaded:
    """The policies now in force. A replacement starts with them, even if their files have since broken."""

    policies: bytes


@dataclass(frozen=True)
class News:
    """For the other workers, or for the first alone. The parent passes it on unread."""

    place: int
    content: bytes
    to_all: bool


@dataclass(frozen=True)
class SecretValues:
    """A secret's value, for the other workers. The parent passes it on unread."""

    content: bytes = field(repr=False)


@dataclass(frozen=True)
class Joined:
    place: int


@dataclass(frozen=True)
class Left:
    place: int


type Message = Order | Word | Failed | Report | Scraped | Reloaded | News | SecretValues | Joined | Left


def encode(message: Message) -> bytes:
    body = pickle.dumps(message)
    return len(body).to_bytes(_HEAD) + body


class Decoder:
    def __init__(self) -> None:
        self._unread = bytearray()

    def feed(self, data: bytes) -> Iterator[Message]:
        unread = self._unread
        unread += data
        while len(unread) >= (end := _HEAD + int.from_bytes(unread[:_HEAD])):
            body = unread[_HEAD:end]
            del unread[:end]
            yield pickle.loads(body)


_MOST_UNSENT = 64 << 20
_HUNG_SECONDS = 60  # it reports every second


class Child:
    def __init__(self, place: int, pid: int, link: socket.socket) -> None:
        link.setblocking(False)
        self.place = place
        self.pid = pid
        self.link = link
        self.born = time.monotonic()
        self.ready = False
        self.cause: str | None = None  # of its failure, in its own words
        self.hung_up = False
        self.unsent = bytearray()
        self._decoder = Decoder()
        self._silence = 0.0

    def send(self, message: Message) -> None:
        self.unsent += encode(message)
        if len(self.unsent) > _MOST_UNSENT:
            self.unsent.clear()
            self.kill("It had stopped listening to the others.")
        self.flush()

    def flush(self) -> None:
        try:
            del self.unsent[: self.link.send(self.unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self.unsent.clear()

    def receive(self) -> list[Message]:
        try:
            data = self.link.recv(1 << 20)
        except BlockingIOError:
            return []
        except OSError:
            data = b""
        self.hung_up, self._silence = not data, 0
        return list(self._decoder.feed(data))

    def wait_for_word(self, seconds: float) -> None:
        """A long pause counts little, since it held up the parent too: the whole group was frozen."""
        if self.ready:
            self._silence += min(seconds, 1)
            if self._silence > _HUNG_SECONDS:
                self.kill(f"It had hung for {_HUNG_SECONDS} s.")

    def kill(self, cause: str) -> None:
        self.cause = cause
        with suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)

    def status(self) -> int | None:
        """Its exit code, once; minus the signal's number if one ended it."""
        pid, status = os.waitpid(self.pid, os.WNOHANG)
        return os.waitstatus_to_exitcode(status) if pid else None

    def fate(self, status: int) -> str:
        how = f"was ended by signal {-status}" if status < 0 else f"ended with status {status}"
        return self.cause or f"It {how}."
