"""A policy's `leaks`: what the leak guard does about a credential on its way out of a cell."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum


class LeakAction(StrEnum):
    """The strictest comes first."""

    BLOCK = "block"
    REPORT = "report"
    OFF = "off"


@dataclass(frozen=True, slots=True)
class Leaks:
    known: LeakAction = LeakAction.BLOCK  # the values of the gateway's own secrets
    patterns: LeakAction = LeakAction.REPORT  # well-known token formats and private keys

    @property
    def off(self) -> bool:
        return self.known is self.patterns is LeakAction.OFF

    def spelled(self) -> dict[str, str]:
        """What differs from the defaults, as a file would have it."""
        pairs = {
            "known": (self.known, DEFAULT_LEAKS.known),
            "patterns": (self.patterns, DEFAULT_LEAKS.patterns),
        }
        return {key: action.value for key, (action, default) in pairs.items() if action is not default}


DEFAULT_LEAKS = Leaks()


def strictest(each: Sequence[Leaks]) -> Leaks:
    """The settings under several policies.

    A policy that says nothing asks for the defaults, so a child session cannot turn the guard off under a
    silent parent. Dry-run relaxes neither setting, as it relaxes no deny rule.
    """
    order = list(LeakAction).index
    return Leaks(min((one.known for one in each), key=order), min((one.patterns for one in each), key=order))
