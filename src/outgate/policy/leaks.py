"""A policy's `leaks`, which says what the leak guard does when a credential is about to leave a cell."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum


class LeakAction(StrEnum):
    """The members are ordered from strictest to most lenient."""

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
        """Return the settings that differ from the defaults, as a policy file would write them."""
        pairs = {
            "known": (self.known, DEFAULT_LEAKS.known),
            "patterns": (self.patterns, DEFAULT_LEAKS.patterns),
        }
        return {key: action.value for key, (action, default) in pairs.items() if action is not default}


DEFAULT_LEAKS = Leaks()


def strictest(each: Sequence[Leaks]) -> Leaks:
    """Combine the settings of several policies by taking the strictest of each.

    A policy that says nothing asks for the defaults, so a child session cannot turn the guard off under a
    silent parent. Dry-run relaxes neither setting, as it relaxes no deny rule.
    """
    order = list(LeakAction).index
    return Leaks(min((one.known for one in each), key=order), min((one.patterns for one in each), key=order))
