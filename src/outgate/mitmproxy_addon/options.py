"""The addon's own options. Each is a flag of `serve`, and wins over its variable and the config file.

This module imports little, as it is read before the rest while mitmproxy's port is already open.
"""

import os
from collections.abc import Sequence
from pathlib import Path

from mitmproxy.addonmanager import Loader
from mitmproxy.optmanager import OptManager

from outgate.base.state_dir import StateDir, has_system_directory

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
NAMES = (*_TEXTS, *_LISTS)


def declare(loader: Loader) -> None:
    for name, text in _TEXTS.items():
        loader.add_option(name, str, "", text)
    for name, text in _LISTS.items():
        loader.add_option(name, Sequence[str], [], text)


def option_text(options: OptManager, name: str) -> str:
    return str(getattr(options, name) or os.environ.get(name.upper(), ""))


def option_path(options: OptManager, name: str) -> Path | None:
    return Path(text).expanduser() if (text := option_text(options, name)) else None


def read_state_dir(options: OptManager) -> StateDir:
    path, config = option_path(options, "outgate_state_dir"), option_path(options, "outgate_config")
    if path is None and (config or has_system_directory()):
        from outgate.config import gateway_config

        path = gateway_config(config).state_dir
    return StateDir.locate(path)
