"""A client for the Unix socket of a run's own gateway, which `control.run_api` serves."""

import ssl
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx

from outgate.base import unix_sockets
from outgate.base.cell_protocol import API_SOCKET
from outgate.base.state_dir import StateDir
from outgate.client.client import Client
from outgate.client.operations import Target

_URL = "http://run"


class _RunClient(Client):
    def __init__(self, state: StateDir, address: str) -> None:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # never used

        def connect(token: str) -> httpx.Client:
            self._target = Target(_URL, state, token, tls)
            return httpx.Client(**self._target.options(), transport=httpx.HTTPTransport(tls, uds=address))

        with connect("none") as first:  # the first call makes the token, if there is none yet
            first.get("/healthz")
        self._http = connect((state.path / "admin.token").read_text(encoding="latin-1").strip())


@contextmanager
def run_client(state: StateDir, run_directories: Iterable[Path]) -> Iterator[Client | None]:
    """Yield a client of the first of these runs that answers, or None."""
    for directory in run_directories:
        with ExitStack() as held:
            try:
                address = held.enter_context(unix_sockets.short_name(directory / API_SOCKET))
                client = held.enter_context(_RunClient(state, address))
            except (OSError, httpx.HTTPError):  # it has ended, or uses a `serve`
                continue
            yield client
            return
    yield None
