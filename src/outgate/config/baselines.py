"""Reads the baselines that the configs name.

Each read checks that only root can change the system's files.
"""

from pathlib import Path

from outgate.config.loader import Config
from outgate.config.root_files import require_root_file
from outgate.policy.baselines import Baseline, Origin


def load_baseline(origin: Origin, path: Path) -> Baseline:
    if origin is Origin.USER:
        return Baseline.load(origin, path)
    require_root_file(path)
    baseline = Baseline.load(origin, path)
    for included in baseline.policy.files:
        require_root_file(included)
    return baseline


def load_baselines(config: Config) -> tuple[Baseline, ...]:
    """Load the user's baseline and then the system's, where they are set."""
    paths = {Origin.USER: config.baseline, Origin.SYSTEM: config.system_baseline}
    return tuple(load_baseline(origin, path) for origin, path in paths.items() if path)
