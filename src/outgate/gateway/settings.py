"""A gateway's settings, once flags, variables and the config file have been combined."""

from dataclasses import dataclass, field
from pathlib import Path

from outgate.base.capacity import Caps
from outgate.base.errors import OutgateError
from outgate.base.linux import forbid_dumps
from outgate.base.net import Endpoint
from outgate.base.state_dir import StateDir
from outgate.config import Config
from outgate.policy.hosts import IPNetwork
from outgate.proxy.timeouts import Timeouts


@dataclass(frozen=True)
class Settings:
    state: StateDir
    listen: Endpoint | None  # None for a run's own gateway, which only its cell can reach
    dns: Endpoint | None = None
    admin: Endpoint | None = None
    policy: Path | None = None
    shadow: Path | None = None
    dry_run: bool = False
    allow_from: tuple[IPNetwork, ...] = ()
    upstream_dns: tuple[Endpoint, ...] = ()  # none means the system's
    upstream_ca: tuple[Path, ...] = ()
    assume_public: tuple[IPNetwork, ...] = ()
    caps: Caps = field(default_factory=Caps)
    timeouts: Timeouts = field(default_factory=Timeouts)
    config: Config = field(default_factory=Config)  # read only for what no flag can set
    confined_to: frozenset[int] | None = None  # for the demo: the only ports of 127.0.0.1 to dial

    def __post_init__(self) -> None:
        if self.config.locks:
            from outgate.config.system import refuse_departures, withdraw_root_variables

            refuse_departures(self.config, {**vars(self), "state_dir": self.state.path})
            withdraw_root_variables(self.config)

    def withdraw_secrets(self) -> None:
        """Keep secrets out of child processes and core dumps. Call this before any child process starts."""
        if self.config.secrets:
            from outgate.secrets.sources.local import withdraw_variables

            forbid_dumps()
            used = [source.footprint for each in self.config.secrets for source in each.source.family()]
            withdraw_variables(name for each in used for name in (*each.variables, *each.passed))

    def refuse_open_relay(self) -> None:
        for endpoint in filter(None, (self.listen, self.dns)):
            if not endpoint.address.is_loopback and not self.allow_from:
                raise OutgateError(
                    f"Anyone who can reach {endpoint} would get the policy without credentials; "
                    "name the clients' range with --allow-from CIDR."
                )
