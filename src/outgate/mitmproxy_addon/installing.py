"""Puts Outgate into the running mitmproxy, for the life of the process.

The addons join mitmproxy's own chain, so reloading or removing the script changes nothing.
"""

from contextlib import ExitStack, suppress

from mitmproxy import ctx, version
from mitmproxy.addonmanager import Loader

from outgate.base.errors import OutgateError
from outgate.base.gateway_registry import starting
from outgate.mitmproxy_addon.options import declare, read_state_dir


def install() -> None:
    """Have `outgate env` wait, and only then import the rest, since mitmproxy's port is open already."""
    if ctx.master.addons.get("outgate-first"):  # type: ignore[no-untyped-call]
        return
    declare(Loader(ctx.master))  # type: ignore[no-untyped-call]
    ctx.options.process_deferred()
    held = ExitStack()
    with suppress(OutgateError):  # the gateway's start meets the same error, and reports it
        held.enter_context(starting(read_state_dir(ctx.options)))
    _join_chain(held)


def _join_chain(held: ExitStack) -> None:
    from importlib.metadata import requires

    from outgate.mitmproxy_addon.addons import First, Last
    from outgate.mitmproxy_addon.clients import Clients
    from outgate.mitmproxy_addon.diversion import divert_clients, divert_replays
    from outgate.mitmproxy_addon.hosting import GatewayThread

    chain = ctx.master.addons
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
    chain.chain.insert(0, chain.register(First(thread, clients, held)))  # type: ignore[no-untyped-call]
    chain.add(Last(clients))  # type: ignore[no-untyped-call]
