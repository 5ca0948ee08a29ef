"""The exporter: a gateway's child process, which delivers the journal with one thread per sink.

`main` is the child, and `ExporterLink` is the gateway's side, which keeps the child running and waits a
bounded time for it at shutdown.

The child's stdin is a socket to the gateway. It receives an `ExporterConfig`, and later one byte that means
"deliver the rest and exit". It sends back a line of metrics every second. If the socket closes, the gateway
has died, and the child exits at once.

The child has no capabilities, like the gateway. Since its settings come over the socket, no secret is on its
command line, and a config file that has changed since the start is not read.
"""

import asyncio
import json
import logging
import os
import pickle
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

from outgate.audit.sinks.cursor import SinkDirectory
from outgate.audit.sinks.delivery import Delivery
from outgate.audit.sinks.settings import SinkSettings
from outgate.audit.sinks.states import sink_states, unsent_events
from outgate.base.children import start_module
from outgate.base.errors import OutgateError
from outgate.base.state_dir import StateDir
from outgate.base.text import printable
from outgate.base.watchdog import essential_task


@dataclass(frozen=True)
class ExporterConfig:
    state: StateDir
    sinks: "tuple[SinkSettings, ...]"
    stream: str  # the gateway's own stream
    serving: bool  # False under `run`, where stdout and stderr are the command's and nobody scrapes metrics


class SinkMetrics(NamedTuple):
    up: bool = False
    lag_events: int = 0
    lag_seconds: float = 0
    delivered: int = 0
    dead_letters: int = 0
    failures: int = 0


_METRICS_SECONDS = 1
_SLEEP_FACTOR = 20  # sleep this many times as long as measuring took, so that a long backlog costs little


def main() -> None:
    # A service manager signals the whole process group, but the gateway's last events are still to come.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    link = socket.socket(fileno=0)
    commands = link.makefile("rb")
    try:
        config: ExporterConfig = pickle.load(commands)  # safe, since only the parent has the other end
    except (EOFError, OSError, pickle.UnpicklingError):
        os._exit(1)
    threading.excepthook = _end_with_thread
    stop = threading.Event()
    threading.Thread(target=_wait_for_stop, args=(commands, stop), daemon=True).start()
    if config.serving:
        threading.Thread(target=_send_metrics, args=(link, config), daemon=True).start()
    report = _print if config.serving else lambda _: None
    deliveries = [Delivery(config.state, sink, config.stream, stop, report) for sink in config.sinks]
    threads = [threading.Thread(target=delivery.run) for delivery in deliveries]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    os._exit(0)


def _end_with_thread(failure: threading.ExceptHookArgs) -> None:
    """Exit so that the gateway starts a new exporter.

    The error's text may hold a secret, so it is omitted.
    """
    _print(f"A thread that feeds the sinks failed with {failure.exc_type.__name__}.")
    os._exit(1)


def _wait_for_stop(commands: BinaryIO, stop: threading.Event) -> None:
    with suppress(OSError):
        while commands.read(1):
            stop.set()
    os._exit(1)


def _send_metrics(link: socket.socket, config: ExporterConfig) -> None:
    while True:
        began = time.monotonic()
        with suppress(OSError, OutgateError):
            metrics = {
                one.name: SinkMetrics(
                    one.up, one.lag_events, one.lag_seconds, one.delivered, one.dead_letters, one.failures
                )
                for one in sink_states(config.state, [sink.name for sink in config.sinks])
            }
            link.sendall(json.dumps(metrics).encode() + b"\n")
        time.sleep(max(_METRICS_SECONDS, _SLEEP_FACTOR * (time.monotonic() - began)))


def _print(text: str) -> None:
    with suppress(OSError):  # `printable` stops terminal escape injection by a server
        os.write(2, f"outgate: {printable(text)}\n".encode(errors="backslashreplace"))


log = logging.getLogger(__name__)

LAST_SECONDS = 5
_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 10
_HEALTHY_SECONDS = 5  # after an exporter has lived this long, the restart backoff is reset
_LONGEST_LINE = 1 << 24
_MODULE = "outgate.audit.sinks.exporter"


class ExporterLink:
    def __init__(self, state: StateDir, sinks: Sequence[SinkSettings], *, serving: bool) -> None:
        """Register the sinks, so that retention waits for them from the gateway's first event on."""
        self.metrics = {sink.name: SinkMetrics() for sink in sinks}
        self.left: str | None = None  # after `close`, a sentence about undelivered events
        self._state = state
        self._sinks = tuple(sinks)
        self._serving = serving
        self._stop = asyncio.Event()
        self._supervisor: asyncio.Task[None] | None = None
        self._writer: asyncio.StreamWriter | None = None
        self._stream: str | None = None
        for sink in sinks:
            try:
                SinkDirectory(state, sink.name).register(sink.type)
            except OSError as error:
                raise OutgateError(
                    f"The cursor of sink {sink.name} cannot be written in {state.path} ({error.strerror}); "
                    "free space there, or choose another directory with --state-dir."
                ) from error

    def start(self, stream: str) -> None:
        self._stream = stream
        if sinks := tuple(sink for sink in self._sinks if self._serving or sink.type != "stdout"):
            config = ExporterConfig(self._state, sinks, stream, self._serving)
            self._supervisor = essential_task("Feeding the sinks", self._supervise(config))

    async def close(self) -> None:
        """Let the exporter finish, and stop it. Call this after the journal is closed."""
        self._stop.set()
        if self._writer is not None and not self._writer.is_closing():
            self._writer.write(b".")
        if self._supervisor is not None:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._supervisor, LAST_SECONDS)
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

    async def _supervise(self, config: ExporterConfig) -> None:
        pause = _FIRST_PAUSE
        while True:
            began = time.monotonic()
            try:
                if (status := await self._run(config)) == 0:
                    return
                outcome = f"ended with status {status}"
            except OSError as error:
                outcome = f"cannot be started ({error.strerror})"
            self.metrics = {name: metrics._replace(up=False) for name, metrics in self.metrics.items()}
            if time.monotonic() - began > _HEALTHY_SECONDS:
                pause = _FIRST_PAUSE
            if self._serving:
                log.warning("The exporter, which feeds the sinks, %s; trying again in %g s.", outcome, pause)
            with suppress(TimeoutError):
                await asyncio.wait_for(
                    asyncio.sleep(pause) if self._stop.is_set() else self._stop.wait(), pause
                )
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _run(self, config: ExporterConfig) -> int:
        ours, theirs = socket.socketpair()
        with theirs:
            reader, writer = await asyncio.open_connection(sock=ours, limit=_LONGEST_LINE)
            try:
                process = start_module(_MODULE, theirs, None if config.serving else subprocess.DEVNULL)
            except OSError:
                writer.close()
                raise
        try:
            self._writer = writer
            writer.write(pickle.dumps(config) + b"." * self._stop.is_set())
            with suppress(ConnectionError):
                while (line := await reader.readline()).endswith(b"\n"):
                    self.metrics = {name: SinkMetrics(*metrics) for name, metrics in json.loads(line).items()}
        finally:
            self._writer = None
            writer.close()
            process.kill()  # a process that is already exiting keeps its status
            for _ in range(500):  # a process stuck on a dead disk must not block the gateway
                if process.poll() is not None:
                    break
                await asyncio.sleep(0.002)
        return 1 if process.returncode is None else process.returncode


if __name__ == "__main__":
    main()
