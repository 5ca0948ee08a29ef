"""A gateway inside the test's process, on a thread of its own: for short time limits and injected faults.

    with embedded_gateway(lab, policy_text, Timeouts(opening=0.2, sweep=0.02), dry_run=True) as gate:

It starts in milliseconds, and `monkeypatch` reaches its code. Further keywords replace its `Settings`.
It has what a lab `Gateway` has, but no process; `.stderr` is what it logged, and `.inner` the real object.
An exception that reaches its event loop fails the test.
"""

import asyncio
import concurrent.futures
import contextlib
import io
import ipaddress
import logging
import os
import tempfile
import threading
from pathlib import Path

import uvloop

from outgate.base.net import Endpoint
from outgate.base.state_dir import StateDir
from outgate.gateway import gateway as product
from outgate.gateway.settings import Settings
from outgate.proxy.timeouts import Timeouts
from tests.lab import addresses
from tests.lab.gateway import Gateway
from tests.lab.waiting import DEADLINE


class EmbeddedGateway(Gateway):
    def __init__(self, lab, policy_text, loop_factory=uvloop.new_event_loop, **settings):
        self.directory = Path(tempfile.mkdtemp(dir=lab.directory))
        self.state_dir, self.policy_path = self.directory / "state", self.directory / "policy.yaml"
        self.ca_path = self.state_dir / "ca.pem"
        self._lab_roots = {"SSL_CERT_FILE": str(lab.ca.path), "SSL_CERT_DIR": os.devnull}
        (self.directory / "home").mkdir()
        if policy_text is not None:
            self.policy_path.write_text(policy_text)
        defaults = {
            "state": StateDir(self.state_dir),
            "listen": Endpoint.parse("127.0.0.1:0"),
            "dns": Endpoint.parse("127.0.0.1:0"),
            "admin": Endpoint.parse("127.0.0.1:0"),
            "policy": None if policy_text is None else self.policy_path,
            "upstream_dns": (Endpoint.parse(addresses.DNS, 53),),
            "upstream_ca": (lab.ca.path,),
            "assume_public": tuple(map(ipaddress.ip_network, addresses.PUBLIC_NETWORKS)),
        }
        self.inner = product.Gateway(Settings(**defaults | settings))
        self._log = logging.StreamHandler(io.StringIO())
        self._escaped = []
        self._started = concurrent.futures.Future()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._serve(), loop_factory=loop_factory), daemon=True
        )
        self._thread.start()
        self._started.result(DEADLINE)
        logging.getLogger("outgate").addHandler(self._log)
        self.proxy, self.dns = self.inner.proxy, self.inner.dns
        self.admin_url = self.inner.admin_url
        self.proxy_url = f"http://{self.proxy}"

    @property
    def stderr(self):
        return self._log.stream.getvalue()

    def call(self, function, *args):
        """Run a function on the gateway's loop, and return its result."""

        async def calling():
            return function(*args)

        return asyncio.run_coroutine_threadsafe(calling(), self._loop).result(DEADLINE)

    def stop(self):
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._stopping.set)
            self._thread.join(DEADLINE)
        logging.getLogger("outgate").removeHandler(self._log)
        assert not self._thread.is_alive(), f"The gateway did not stop:\n{self.stderr}"
        assert not self._escaped, f"Exceptions reached the event loop: {self._escaped}"

    async def _serve(self):
        self._loop, self._stopping = asyncio.get_running_loop(), asyncio.Event()
        self._loop.set_exception_handler(lambda _, context: self._escaped.append(context))
        try:
            async with self.inner:
                self._started.set_result(None)
                await self._stopping.wait()
        except Exception as error:
            (self._escaped.append if self._started.done() else self._started.set_exception)(error)


@contextlib.contextmanager
def embedded_gateway(lab, policy_text, timeouts=None, **settings):
    gate = EmbeddedGateway(lab, policy_text, timeouts=timeouts or Timeouts(), **settings)
    try:
        yield gate
    finally:
        gate.stop()
