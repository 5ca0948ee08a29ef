"""Reads the operator's config file, `--config`, which holds a gateway's settings apart from its policies."""

from collections.abc import Collection
from pathlib import Path

from outgate.base.state_dir import has_system_directory
from outgate.config.loader import Config, load_config

__all__ = ["Config", "gateway_config", "load_config"]


def gateway_config(path: Path | None, only: Collection[str] | None = None) -> Config:
    """Load `--config path` combined with the system config. With `only`, just those keys are read."""
    if path is None and not has_system_directory():
        return Config()
    from outgate.config.system import joined_config

    return joined_config(path, only)
