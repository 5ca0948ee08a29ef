"""Serves the control API of a run's own gateway on a Unix socket in the run's directory, which no cell
sees.

The API's code is slow to import, so it is loaded only when the first caller connects.
"""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from pathlib import Path

from outgate.base import unix_sockets
from outgate.base.cell_protocol import API_SOCKET
from outgate.base.net import first_ready

log = logging.getLogger(__name__)

type Serve = Callable[[socket.socket], Awaitable[None]]


@contextmanager
def on_demand(run_directory: Path, serve: Serve) -> Iterator[None]:
    """Listen in the run's directory, and hand the listener to `serve` when a caller connects."""
    with ExitStack() as held:
        with suppress(OSError):  # such a file system has no sockets; the cell needs none
            listener = unix_sockets.listen(run_directory / API_SOCKET)
            held.callback(asyncio.create_task(_await_caller(listener, serve)).cancel)
        yield


async def _await_caller(listener: socket.socket, serve: Serve) -> None:
    with ExitStack() as unserved:
        unserved.enter_context(listener)
        while not await first_ready([listener], 3600):
            pass
        try:
            await asyncio.to_thread(import_module, "outgate.control.listener")
            await serve(listener)
        except Exception as error:
            log.error("This run cannot be controlled from another terminal: %s", error)
        else:
            unserved.pop_all()
