"""The messages between the master and its workers, and the master's handle on one worker.

Messages are pickled, which is safe because no other process has an end of the socket pair. Nothing here
blocks, so a stuck worker delays no other.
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

FIRST = 0  # the index of the worker that also serves the API and runs the exporter

_HEAD = 4


class Command(Enum):
    ANNOUNCE = auto()  # every worker is ready
    RELOAD = auto()
    STOP = auto()  # a second one ends the draining
    CLOSE = auto()  # to the first worker: the others' streams are complete
    REPORT = auto()


class WorkerEvent(Enum):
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
class Relayed:
    """A worker's update for all other workers, or for the first alone. The master relays it unread."""

    index: int
    content: bytes
    to_all: bool


@dataclass(frozen=True)
class SecretValues:
    """A secret's value, for the other workers. The master relays it unread."""

    content: bytes = field(repr=False)


@dataclass(frozen=True)
class Joined:
    index: int


@dataclass(frozen=True)
class Left:
    index: int


type Message = (
    Command | WorkerEvent | Failed | Report | Scraped | Reloaded | Relayed | SecretValues | Joined | Left
)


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


_MAX_UNSENT = 64 << 20
_HUNG_SECONDS = 60  # it reports every second


class Child:
    def __init__(self, index: int, pid: int, link: socket.socket) -> None:
        link.setblocking(False)
        self.index = index
        self.pid = pid
        self.link = link
        self.started_at = time.monotonic()
        self.ready = False
        self.cause: str | None = None  # why it failed, as the worker reported it
        self.hung_up = False
        self.unsent = bytearray()
        self._decoder = Decoder()
        self._silence = 0.0

    def send(self, message: Message) -> None:
        self.unsent += encode(message)
        if len(self.unsent) > _MAX_UNSENT:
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

    def check_liveness(self, seconds: float) -> None:
        """Kill the worker if it has been silent for too long.

        One call counts at most a second. A longer pause held up the master too, so the whole group was
        frozen.
        """
        if self.ready:
            self._silence += min(seconds, 1)
            if self._silence > _HUNG_SECONDS:
                self.kill(f"It had hung for {_HUNG_SECONDS} s.")

    def kill(self, cause: str) -> None:
        self.cause = cause
        with suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)

    def status(self) -> int | None:
        """Reap the worker if it has exited.

        Return its exit code, or the negated number of the signal that ended it.
        """
        pid, status = os.waitpid(self.pid, os.WNOHANG)
        return os.waitstatus_to_exitcode(status) if pid else None

    def exit_cause(self, status: int) -> str:
        how = f"was ended by signal {-status}" if status < 0 else f"ended with status {status}"
        return self.cause or f"It {how}."
