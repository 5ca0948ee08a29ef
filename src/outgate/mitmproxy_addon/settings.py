"""Turns the addon's options, and the config file that they name, into a gateway's settings."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from mitmproxy.optmanager import OptManager

from outgate.base.errors import OutgateError
from outgate.base.net import Endpoint, parse_endpoint
from outgate.config import gateway_config
from outgate.config.store import with_store_variable
from outgate.gateway.settings import Settings
from outgate.mitmproxy_addon.options import NAMES, option_path, option_text, read_state_dir
from outgate.policy.address_guard import parse_networks
from outgate.resolver.name_servers import parse_name_servers

_SWITCH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_SERVE_ONLY = ("ca", "listen_tls", "proxy_protocol_from")


def read_settings(options: OptManager, proxies: Sequence[Endpoint]) -> Settings:
    """`proxies` are the addresses on which mitmproxy takes clients."""
    text, path = partial(option_text, options), partial(option_path, options)

    def several(name: str, separator: str | None = None) -> list[str]:
        variable = os.environ.get(name.upper(), "").split(separator)
        return list(getattr(options, name) or filter(None, variable))

    # mitmproxy keeps quiet about an unknown option, and a misspelt config would take its baseline with it.
    if unknown := [name for name in options.deferred if name.lower().startswith("outgate")]:
        raise OutgateError(f"There is no option {min(unknown)}; Outgate has {', '.join(NAMES)}.")
    config = with_store_variable(gateway_config(path("outgate_config")))
    for key in _SERVE_ONLY:
        if getattr(config, key):
            raise OutgateError(
                f"Only `outgate serve` provides `{key}`; use that, or remove it from the config."
            )
    if (policy := path("outgate_policy") or config.policy) is None:
        raise OutgateError("There is no policy; give one with --set outgate_policy=FILE.")
    if (dry_run := _SWITCH.get(text("outgate_dry_run").lower() or str(config.dry_run).lower())) is None:
        raise OutgateError(f"outgate_dry_run cannot take {text('outgate_dry_run')!r}; give true or false.")
    allow_from = parse_networks(several("outgate_allow_from"), "outgate_allow_from") or config.allow_from
    if not allow_from and (exposed := [one for one in proxies if not one.address.is_loopback]):
        raise OutgateError(
            f"mitmproxy listens on {exposed[0]}; give --listen-host 127.0.0.1, "
            "or name the clients' range with --set outgate_allow_from=CIDR."
        )
    admin = config.admin
    if chosen := text("outgate_admin"):
        admin = None if chosen.lower() == "off" else parse_endpoint(chosen, "outgate_admin")
    public = parse_networks(several("outgate_assume_public"), "outgate_assume_public")
    roots = [Path(one).expanduser() for one in several("outgate_upstream_ca", os.pathsep)]
    return Settings(
        state=read_state_dir(options),
        listen=proxies[0],
        admin=admin,
        policy=policy,
        shadow=path("outgate_shadow"),
        dry_run=dry_run,
        allow_from=allow_from,
        upstream_dns=parse_name_servers(several("outgate_upstream_dns")) or config.upstream_dns,
        upstream_ca=tuple(roots or config.upstream_ca),
        assume_public=public or config.assume_public,
        caps=config.caps,
        config=config,
    )
