"""A baseline is a policy that all of a gateway's traffic must pass, whatever a session's own allows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path

from outgate.base.errors import OutgateError
from outgate.policy.address_guard import Guard
from outgate.policy.layers import stack
from outgate.policy.loader import load_policy
from outgate.policy.model import Mode
from outgate.policy.obligations import Unlisted
from outgate.policy.probes import Probe
from outgate.policy.rules import Policy
from outgate.policy.simulation import Outcome, judge_layers


class Origin(StrEnum):
    """Says who configured a baseline. Events store these values."""

    SYSTEM = "system"
    USER = "user"


@dataclass(frozen=True)
class Baseline:
    origin: Origin
    path: Path
    policy: Policy

    @classmethod
    def load(cls, origin: Origin, path: Path) -> "Baseline":
        policy = load_policy(path)
        if policy.asking.unlisted is Unlisted.ASK:
            raise OutgateError(
                f"The baseline {path} says `unlisted: ask`, so whoever runs a gateway could approve any "
                "host; remove that line, or put it in the sessions' policies."
            )
        return cls(origin, path, policy)


def enforced_baselines(paths: Sequence[Path] | None) -> list[Baseline]:
    """Load files to try out as baselines.

    They are enforced, since one in dry-run would refuse almost nothing.
    """
    loaded = (Baseline.load(Origin.USER, path) for path in paths or ())
    return [replace(each, policy=each.policy.changed(mode=Mode.ENFORCE)) for each in loaded]


def judge_under(
    baselines: Sequence[Baseline], policy: Policy, probe: Probe, guard: Guard, *, dry_run: bool = False
) -> Outcome:
    """Return what a gateway with these baselines would decide. `dry_run` relaxes only `policy`."""
    return judge_layers(stack(policy, dry_run=dry_run, baselines=baselines), probe, guard)
