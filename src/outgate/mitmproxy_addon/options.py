"""The addon's own options. Each is a flag of `serve`, and wins over its variable and the config file."""

import os
from collections.abc import Sequence
from pathlib import Path

from mitmproxy.addonmanager import Loader
from mitmproxy.optmanager import OptManager

from outgate.base.errors import OutgateError
from outgate.base.net import Endpoint, parse_endpoint
from outgate.base.state_dir import StateDir
from outgate.config import gateway_config
from outgate.config.store import with_store_variable
from outgate.gateway.settings import Settings
from outgate.policy.address_guard import parse_networks
from outgate.resolver.name_servers import parse_name_servers

_TEXTS = {
    "outgate_policy": "The policy file. Saving it reloads it.",
    "outgate_config": "Outgate's config file.",
    "outgate_state_dir": "Where the journal is. Default: ~/.local/state/outgate.",
    "outgate_admin": "The control API's IP:PORT, or `off`. Default: 127.0.0.1:9080.",
    "outgate_shadow": "A candidate policy, which decides nothing.",
    "outgate_dry_run": "`true` lets through, and records, what no allow rule covers.",
}
_LISTS = {
    "outgate_allow_from": "The ranges of the clients that get the policy. Default: loopback only.",
    "outgate_upstream_dns": "The DNS servers to ask. Default: the system's.",
    "outgate_upstream_ca": "Roots to trust for origins, besides the system's.",
    "outgate_assume_public": "Ranges to treat as public, for labs and fake-IP VPNs.",
}
_SWITCH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_SERVE_ONLY = ("ca", "listen_tls", "proxy_protocol_from")


def declare(loader: Loader) -> None:
    for name, text in _TEXTS.items():
        loader.add_option(name, str, "", text)
    for name, text in _LISTS.items():
        loader.add_option(name, Sequence[str], [], text)


def read_settings(options: OptManager, proxies: Sequence[Endpoint]) -> Settings:
    """`proxies` are the addresses on which mitmproxy takes clients."""

    def text(name: str) -> str:
        return str(getattr(options, name) or os.environ.get(name.upper(), ""))

    def path(name: str) -> Path | None:
        return Path(text(name)).expanduser() if text(name) else None

    def several(name: str, separator: str | None = None) -> list[str]:
        variable = os.environ.get(name.upper(), "").split(separator)
        return list(getattr(options, name) or filter(None, variable))

    # mitmproxy keeps quiet about an unknown option, and a misspelt config would take its baseline with it.
    if unknown := [name for name in options.deferred if name.lower().startswith("outgate")]:
        raise OutgateError(f"There is no option {min(unknown)}; Outgate has {', '.join(_TEXTS | _LISTS)}.")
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
        state=StateDir.locate(path("outgate_state_dir") or config.state_dir),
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
