"""The checks that `outgate doctor` makes on the system config."""

from pathlib import Path

from outgate.base.errors import OutgateError
from outgate.config import gateway_config
from outgate.config.baselines import load_baselines
from outgate.config.system import SYSTEM_CONFIG
from outgate.runtime.doctor import Check


def system_rows() -> tuple[list[Check], Path | None]:
    """Return the checks, of which a host without a system config has none, and any locked state directory."""
    try:
        config = gateway_config(None)
        baselines = load_baselines(config)
    except OutgateError as error:
        return [Check("system config", False, f"no gateway will start: {error}")], None
    if not config.locks:
        return [], None
    rows = [Check("system config", True, f"{SYSTEM_CONFIG} locks {', '.join(config.locks)}")]
    for baseline in baselines:
        policy = baseline.policy
        rows.append(Check("baseline", True, f"{baseline.path}, {policy.mode}, digest {policy.digest}"))
    rows += (Check("sink", True, f"{sink.name} is configured") for sink in config.sinks)
    return rows, config.state_dir
