"""The two ends of mitmproxy's chain of addons: one acts before all others, and one after them."""

import ipaddress
import logging
import os
import re
import sys
from collections.abc import Collection
from contextlib import ExitStack

import psutil
from mitmproxy import ctx, exceptions, http
from mitmproxy.addonmanager import Loader
from mitmproxy.connection import Client
from mitmproxy.proxy import layer, layers

from outgate.base.errors import OutgateError
from outgate.base.net import Endpoint
from outgate.ca.root import CERTIFICATE_FILE, Root
from outgate.gateway.reload import DRY_RUN_NOTICE
from outgate.mitmproxy_addon.clients import Clients, Refused
from outgate.mitmproxy_addon.hosting import GatewayThread, HostedGateway
from outgate.mitmproxy_addon.settings import read_settings
from outgate.mitmproxy_addon.streaming import hold_if_small, should_stream
from outgate.mitmproxy_addon.unsafe import TRUSTED_CA, fixed_values, refuse_changes, refuse_unsafe

log = logging.getLogger(__name__)

# mitmproxy turns on every debug log and mitmweb shows them. These would print secrets and tokens there.
_VERBOSE_LOGGERS = ("aiohttp", "botocore", "httpcore", "httpx", "urllib3")
_FLAG = re.compile(r"--(admin|upstream-ca|upstream-dns|assume-public|state-dir)\b")


class First:
    name = "outgate-first"

    def __init__(self, thread: GatewayThread, clients: Clients, starting: ExitStack) -> None:
        """`starting` is closed once the gateway has started, or has failed to."""
        self._starting = starting
        self._thread = thread
        self._clients = clients
        self._fixed: dict[str, object] | None = None

    def load(self, loader: Loader) -> None:
        refuse_unsafe(ctx.options, ctx.options.keys())  # type: ignore[no-untyped-call]

    def configure(self, updated: Collection[str]) -> None:
        """Refuse an unsafe option. mitmproxy reverts the change before any other addon sees it."""
        try:
            if self._fixed is None:
                refuse_unsafe(ctx.options, updated)
            else:
                refuse_changes(ctx.options, updated, self._fixed)
        except OutgateError as error:
            raise exceptions.OptionsError(str(error)) from None  # type: ignore[no-untyped-call]

    async def running(self) -> None:
        try:
            with self._starting:
                await self._start()
        except OutgateError as error:
            message = _FLAG.sub(lambda flag: f"outgate_{flag[1].replace('-', '_')}", str(error))
            print(f"outgate: {message}", file=sys.stderr)
            sys.exit(error.exit_status)

    def next_layer(self, choice: layer.NextLayer) -> None:
        if self._clients.is_untouched(choice.context.client):
            choice.layer = layers.TCPLayer(choice.context, ignore=True)

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        hold_if_small(flow.request)

    def responseheaders(self, flow: http.HTTPFlow) -> None:
        """Stream large and endless bodies. An addon that needs a whole body can set `stream` back."""
        if flow.response is not None:
            flow.response.stream = flow.response.stream or should_stream(flow.response)
            hold_if_small(flow.response)

    async def done(self) -> None:
        await self._thread.stop()

    async def _start(self) -> None:
        os.environ.pop("SSLKEYLOGFILE", None)  # mitmproxy has read it, and the gateway's libraries must not
        for name in _VERBOSE_LOGGERS:
            logging.getLogger(name).setLevel(logging.WARNING)
        server = ctx.master.addons.get("proxyserver")  # type: ignore[no-untyped-call]
        proxies = [_endpoint(*address[:2]) for address in server.listen_addrs()]
        sockets = psutil.Process().net_connections("tcp")  # mitmweb's too, and any addon's
        listeners = [_endpoint(*one.laddr) for one in sockets if one.status == psutil.CONN_LISTEN]
        settings = read_settings(ctx.options, proxies)
        settings.withdraw_secrets()
        gateway = HostedGateway(settings, [*proxies, *listeners], _mitmproxys_ca())
        # The only server whose TLS mitmproxy ever ends is the gateway.
        trusted = {TRUSTED_CA: str(settings.state.path / CERTIFICATE_FILE)}
        self._fixed = fixed_values(ctx.options) | trusted
        ctx.options.update(**trusted)  # type: ignore[no-untyped-call]
        await self._thread.start(gateway, ctx.master.shutdown)
        self._thread.open()
        log.info(
            "Outgate judges all traffic by %s; the journal is in %s.", settings.policy, settings.state.audit
        )
        if gateway.default is not None and gateway.default.dry_run:
            log.warning(DRY_RUN_NOTICE)


class Last:
    name = "outgate-last"

    def __init__(self, clients: Clients) -> None:
        self._clients = clients

    async def http_connect(self, flow: http.HTTPFlow) -> None:
        if flow.response is not None or flow.error is not None:  # another addon has answered it
            return
        try:
            await self._clients.connect(flow.client_conn, flow.request)
        except Refused as refused:
            flow.response = refused.response
        except (OSError, EOFError):
            flow.response = http.Response.make(503, "Outgate's gateway gave no answer.\n")

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        self._clients.address(flow.client_conn, flow.request)

    request = requestheaders  # an addon may have put another request in its place

    def client_disconnected(self, client: Client) -> None:
        self._clients.leave(client)


def _mitmproxys_ca() -> Root:
    tls = ctx.master.addons.get("tlsconfig")  # type: ignore[no-untyped-call]
    tls.configure(["confdir"])  # it would make its CA only after our turn
    chain = tuple(one.to_cryptography() for one in tls.certstore.default_chain_certs)
    return Root(tls.certstore.default_privatekey, chain, chain[-1:])


def _endpoint(address: str, port: int) -> Endpoint:
    return Endpoint(ipaddress.ip_address(address.partition("%")[0]), port)
