"""The courier: a gateway's child process, which delivers the journal with a thread for each sink.

Its stdin is a socket to the gateway. Over it come its `Orders`, and later one byte that means "deliver the
rest and end"; back goes a line of numbers every second. If the socket closes, the gateway is dead, and the
courier ends at once.

A gateway's end of delivery: it keeps a courier running, and waits a bounded time for it at the end.

The courier inherits the gateway's lack of capabilities. It gets the sinks as the gateway loaded them, over a
socket, so no secret is on its command line and a config that has changed since is not read.

What a gateway and its courier tell each other.
"""

import asyncio
import json
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

from outgate.audit.sinks.cursor import SinkDirectory
from outgate.audit.sinks.delivery import Delivery
from outgate.audit.sinks.settings import SinkSettings
from outgate.audit.sinks.states import sink_states, unsent_events
from outgate.base.errors import OutgateError
from outgate.base.state_dir import StateDir
from outgate.base.text import printable
from outgate.base.watchdog import essential_task


@dataclass(frozen=True)
class Orders:
    state: StateDir
    sinks: "tuple[SinkSettings, ...]"
    stream: str  # the gateway's own
    serving: bool  # if not, it is a run's gateway: stdout and stderr are the command's, and nobody scrapes


class Numbers(NamedTuple):
    up: bool = False
    lag_events: int = 0
    lag_seconds: float = 0
    delivered: int = 0
    dead_letters: int = 0
    failures: int = 0


_NUMBERS_SECONDS = 1
_IDLE_SHARE = 20  # a long backlog is measured less often


def main() -> None:
    # A service manager signals the whole group, but the gateway's last events are still to come.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    link = socket.socket(fileno=0)
    heard = link.makefile("rb")
    try:
        orders: Orders = pickle.load(heard)  # only the parent has the other end
    except (EOFError, OSError, pickle.UnpicklingError):
        os._exit(1)
    threading.excepthook = _end_with_thread
    stop = threading.Event()
    threading.Thread(target=_listen, args=(heard, stop), daemon=True).start()
    if orders.serving:
        threading.Thread(target=_tell_numbers, args=(link, orders), daemon=True).start()
    say = _say if orders.serving else lambda _: None
    deliveries = [Delivery(orders.state, sink, orders.stream, stop, say) for sink in orders.sinks]
    threads = [threading.Thread(target=delivery.run) for delivery in deliveries]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    os._exit(0)


def _end_with_thread(failure: threading.ExceptHookArgs) -> None:
    """End the process, so that the gateway starts another. The error's text might hold a sink's secret."""
    _say(f"A thread that feeds the sinks failed with {failure.exc_type.__name__}.")
    os._exit(1)


def _listen(heard: BinaryIO, stop: threading.Event) -> None:
    with suppress(OSError):
        while heard.read(1):
            stop.set()
    os._exit(1)


def _tell_numbers(link: socket.socket, orders: Orders) -> None:
    while True:
        began = time.monotonic()
        with suppress(OSError, OutgateError):
            numbers = {
                one.name: Numbers(
                    one.up, one.lag_events, one.lag_seconds, one.delivered, one.dead_letters, one.failures
                )
                for one in sink_states(orders.state, [sink.name for sink in orders.sinks])
            }
            link.sendall(json.dumps(numbers).encode() + b"\n")
        time.sleep(max(_NUMBERS_SECONDS, _IDLE_SHARE * (time.monotonic() - began)))


def _say(text: str) -> None:
    with suppress(OSError):  # a server's words must not steer the operator's terminal
        os.write(2, f"outgate: {printable(text)}\n".encode(errors="backslashreplace"))


if __name__ == "__main__":
    main()


log = logging.getLogger(__name__)

LAST_SECONDS = 5
_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 10
_HEALTHY_SECONDS = 5  # a courier that lived this long is started again at once
_LONGEST_LINE = 1 << 24
_OWN_DESCRIPTORS = "/proc/self/fd/"


class ExporterLink:
    def __init__(self, state: StateDir, sinks: Sequence[SinkSettings], *, serving: bool) -> None:
        """Makes the sinks known, so that retention waits for them from the gateway's first event on."""
        self.numbers = {sink.name: Numbers() for sink in sinks}
        self.left: str | None = None  # once closed: a sentence on what was not delivered
        self._state = state
        self._sinks = tuple(sinks)
        self._serving = serving
        self._stop = asyncio.Event()
        self._keeping: asyncio.Task[None] | None = None
        self._writer: asyncio.StreamWriter | None = None
        self._stream: str | None = None
        for sink in sinks:
            try:
                SinkDirectory(state, sink.name).register(sink.type)
            except OSError as error:
                raise OutgateError(
                    f"The cursor of sink {sink.name} cannot be written in {state.path} ({error.strerror}); "
                    "make room there, or choose another place with --state-dir."
                ) from error

    def start(self, stream: str) -> None:
        self._stream = stream
        if sinks := tuple(sink for sink in self._sinks if self._serving or sink.type != "stdout"):
            orders = Orders(self._state, sinks, stream, self._serving)
            self._keeping = essential_task("Feeding the sinks", self._keep(orders))

    async def close(self) -> None:
        """Call it once the journal is closed."""
        self._stop.set()
        if self._writer is not None and not self._writer.is_closing():
            self._writer.write(b".")
        if self._keeping is not None:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._keeping, LAST_SECONDS)
        if self._stream is not None:
            self._note_what_is_left(self._stream)

    def _note_what_is_left(self, stream: str) -> None:
        with suppress(OSError):
            counts = {sink.name: unsent_events(self._state, sink.name, stream) for sink in self._sinks}
            if left := [f"{count:,} for sink {name}" for name, count in counts.items() if count]:
                self.left = (
                    f"Events are left in the journal for the next gateway to deliver: {', '.join(left)}; "
                    "see `outgate audit sinks`."
                )

    async def _keep(self, orders: Orders) -> None:
        pause = _FIRST_PAUSE
        while True:
            began = time.monotonic()
            try:
                if (status := await self._run(orders)) == 0:
                    return
                fate = f"ended with status {status}"
            except OSError as error:
                fate = f"cannot be started ({error.strerror})"
            self.numbers = {name: numbers._replace(up=False) for name, numbers in self.numbers.items()}
            if time.monotonic() - began > _HEALTHY_SECONDS:
                pause = _FIRST_PAUSE
            if self._serving:
                log.warning("The courier, which feeds the sinks, %s; trying again in %g s.", fate, pause)
            with suppress(TimeoutError):
                await asyncio.wait_for(
                    asyncio.sleep(pause) if self._stop.is_set() else self._stop.wait(), pause
                )
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _run(self, orders: Orders) -> int:
        ours, theirs = socket.socketpair()
        with theirs:
            reader, writer = await asyncio.open_connection(sock=ours, limit=_LONGEST_LINE)
            try:
                process = _start(theirs, orders.serving)
            except OSError:
                writer.close()
                raise
        try:
            self._writer = writer
            writer.write(pickle.dumps(orders) + b"." * self._stop.is_set())
            with suppress(ConnectionError):
                while (line := await reader.readline()).endswith(b"\n"):
                    self.numbers = {name: Numbers(*numbers) for name, numbers in json.loads(line).items()}
        finally:
            self._writer = None
            writer.close()
            process.kill()  # the status of one that is already ending stands
            for _ in range(500):  # a process that waits for a dead disk must not hold the gateway
                if process.poll() is not None:
                    break
                await asyncio.sleep(0.002)
        return 1 if process.returncode is None else process.returncode


def _start(link: socket.socket, serving: bool) -> subprocess.Popen[bytes]:
    options: dict[str, Any] = {}
    kept = {path.removeprefix(_OWN_DESCRIPTORS) for path in sys.path if path.startswith(_OWN_DESCRIPTORS)}
    if kept:  # under sudo our code may lie in a home that is closed to us but for these descriptors
        options = {
            "env": os.environ | {"PYTHONPATH": os.pathsep.join(filter(os.path.isabs, sys.path))},
            "pass_fds": [int(path.partition("/")[0]) for path in kept],
        }
    # Without -P the working directory, which may be a cell's workspace, would supply modules.
    return subprocess.Popen(
        ["/proc/self/exe" if kept else sys.executable, "-P", "-m", "outgate.audit.sinks.exporter"],
        stdin=link.fileno(),
        stdout=None if serving else subprocess.DEVNULL,
        start_new_session=True,
        **options,
    )
