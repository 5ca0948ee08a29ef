"""Puts Outgate into the running mitmproxy, for the life of the process.

The addons join mitmproxy's own chain, so reloading or removing the script changes nothing.
"""

from importlib.metadata import requires

from mitmproxy import ctx, version

from outgate.base.errors import OutgateError
from outgate.mitmproxy_addon.addons import First, Last
from outgate.mitmproxy_addon.clients import Clients
from outgate.mitmproxy_addon.diversion import divert_clients, divert_replays
from outgate.mitmproxy_addon.hosting import GatewayThread


def install() -> None:
    chain = ctx.master.addons
    if chain.get(First.name):  # type: ignore[no-untyped-call]
        return
    if f"mitmproxy=={version.VERSION}" not in (requires("outgate") or ()):
        raise OutgateError(
            f"it was not built for mitmproxy {version.VERSION}; run the one that was installed with Outgate."
        )
    server = chain.get("proxyserver")  # type: ignore[no-untyped-call]
    playback = chain.get("clientplayback")  # type: ignore[no-untyped-call]
    if server.is_running or playback.playback_task is not None:
        raise OutgateError("connections may already be open; give the script when mitmproxy starts.")
    thread = GatewayThread()
    clients = Clients(thread)
    divert_clients(server, clients.open, clients.is_untouched)
    divert_replays(playback, clients.open)
    chain.chain.insert(0, chain.register(First(thread, clients)))  # type: ignore[no-untyped-call]
    chain.add(Last(clients))  # type: ignore[no-untyped-call]
