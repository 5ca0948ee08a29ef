"""A gateway's end of delivery: it keeps a courier running, and waits a bounded time for it at the end.

The courier inherits the gateway's lack of capabilities. It gets the sinks as the gateway loaded them, over a
socket, so no secret is on its command line and a config that has changed since is not read.
"""

import asyncio
import json
import logging
import os
import pickle
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from outgate.audit.sinks.cursor import SinkFolder
from outgate.audit.sinks.orders import Numbers, Orders
from outgate.audit.sinks.settings import SinkSettings
from outgate.audit.sinks.states import unsent_events
from outgate.errors import OutgateError
from outgate.state import StateDir
from outgate.watchdog import essential_task

log = logging.getLogger(__name__)

LAST_SECONDS = 5
_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 10
_HEALTHY_SECONDS = 5  # a courier that lived this long is started again at once
_LONGEST_LINE = 1 << 24
_OWN_DESCRIPTORS = "/proc/self/fd/"


class CourierLink:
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
                SinkFolder(state, sink.name).register(sink.type)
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
        ["/proc/self/exe" if kept else sys.executable, "-P", "-m", "outgate.audit.sinks.courier"],
        stdin=link.fileno(),
        stdout=None if serving else subprocess.DEVNULL,
        start_new_session=True,
        **options,
    )
