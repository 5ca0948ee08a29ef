"""The operator's settings for a parent proxy."""

from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from outgate.policy.hosts import Host, IPNetwork


class Scheme(StrEnum):
    HTTP = "http"
    HTTPS = "https"
    SOCKS5 = "socks5"


@dataclass(frozen=True)
class ParentSettings:
    scheme: Scheme
    host: Host
    port: int
    user: str | None = field(default=None, repr=False)
    password: str = field(default="", repr=False)
    password_file: Path | None = None
    send_names: bool = False  # the parent resolves names, and the gateway does not
    forward_http: bool = False  # plain HTTP is sent in absolute form instead of through CONNECT
    except_names: tuple[str, ...] = ()  # a name that starts with a dot is a suffix
    except_networks: tuple[IPNetwork, ...] = ()
