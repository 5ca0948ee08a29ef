"""The operator's file, `--config`: what a gateway is told besides its policies."""

from collections.abc import Collection
from pathlib import Path

from outgate.base.state_dir import has_system_directory
from outgate.config.loader import Config, load_config

__all__ = ["Config", "gateway_config", "load_config"]


def gateway_config(path: Path | None, only: Collection[str] | None = None) -> Config:
    """What is in force with `--config path`, the system config included. With `only`, just those keys."""
    if path is None and not has_system_directory():
        return Config()
    from outgate.config.system import joined_config

    return joined_config(path, only)
