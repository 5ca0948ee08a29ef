"""Each row of the page's tables is declared here by its name, with the code's figures and its trial.

A trial offers `amount` of the limited thing. It returns if all was taken, and raises if not. It is run at the
edge, one step past it, and at ten times it.
"""

from collections.abc import Callable
from dataclasses import dataclass


class Refused(Exception):
    """The product would not take it. The text is what it said, if it says anything."""


@dataclass(frozen=True)
class Row:
    figures: tuple[float, ...]  # the first is the one that is tried
    tried: str  # one of the words that docs/contributing/testing.md explains
    trial: Callable | None = None
    edge: int = 0
    step: int = 1
    says: str = ""  # a pattern; {} is the edge
    memory: int = 32 << 20  # by which the process may grow while it refuses
    test: str = ""


ROWS: dict[str, Row] = {}


def tried(name, *figures, scaled=None, **options):
    """Declares the row of the trial that it decorates. With `scaled`, the trial lowers the limit to that."""

    def declare(trial):
        _add(name, Row(figures, "scaled" if scaled else "full", trial, scaled or int(figures[0]), **options))
        return trial

    return declare


def timed(name, seconds, *figures, says):
    """The same for a wait. Its trial lets `amount` seconds pass on a clock of `tests.limits.clock`."""

    def declare(trial):
        _add(name, Row((seconds, *figures), "clock", trial, int(seconds) - 1, step=2, says=says))
        return trial

    return declare


def elsewhere(name, *figures, test):
    """A row whose effect another test shows, named as `path::function` under tests/."""
    _add(name, Row(figures, "effect", test=test))


def untried(name, *figures):
    """A row of which only the figures are checked."""
    _add(name, Row(figures, "figure"))


def kept(found, amount):
    """For a limit that cuts or clamps without a word."""
    if found != amount:
        raise Refused(f"kept {found}")


def _add(name, row):
    assert name not in ROWS, name
    ROWS[name] = row
