"""A baseline is a policy that all of a gateway's traffic must pass, whatever a session's own allows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path

from outgate.base.errors import OutgateError
from outgate.policy.compiled import Policy
from outgate.policy.loader import load_policy
from outgate.policy.model import Mode
from outgate.policy.obligations import Unlisted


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
