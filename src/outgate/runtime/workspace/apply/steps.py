"""The steps of an apply or an undo, and the rules that hold back one step along with another."""

import os
import stat
from collections.abc import Callable, Collection, Iterable, Iterator, Set
from dataclasses import dataclass
from enum import IntEnum

from outgate.runtime.workspace.apply.versions import State
from outgate.runtime.workspace.change import Action, Applied, Change, Kind, kind_of
from outgate.runtime.workspace.host_tree import parent_of

CHANGED = "it was changed on the host meanwhile"
REMOVED = "it was removed on the host meanwhile"
OPEN = "a program on the host has it open for writing"
SQLITE_SUFFIXES = ("-wal", "-shm", "-journal")


class Phase(IntEnum):
    """The order of writing. No ref is written before its objects, and HEAD comes last."""

    REMOVALS = 0
    ENTRIES = 1
    PACKED_REFS = 2
    GIT_REMOVALS = 3
    REFS = 4
    INDEX = 5
    HEAD = 6


@dataclass(slots=True)
class Step:
    change: Change  # what is to be written
    found: os.stat_result | None  # what the host has at the path
    source: Change | None = None  # what the cell has, if a screen rewrote it
    merged: bool = False  # whether the rewritten content holds the host's edits too
    state: State | None = State.PENDING  # None if the step is dropped without a report
    reason: str = ""
    inherited: bool = False  # whether the state is that of a directory above, which is the one reported
    kept_as: str = ""
    may_go_aside: bool = True  # whether the cell's version may get another name after a conflict
    remark: tuple[State, str] | None = None  # to report although the step is written
    unit: str | None = None  # after a step fails, the rest of its unit is not written
    phase: Phase = Phase.ENTRIES
    owner: tuple[int, int] | None = None
    written: str = ""  # the fingerprint of what was written

    @property
    def path(self) -> str:
        return self.change.path

    @property
    def is_pending(self) -> bool:
        return self.state is State.PENDING

    @property
    def removes(self) -> bool:
        return self.change.kind is Kind.REMOVAL

    @property
    def finds_directory(self) -> bool:
        return self.found is not None and stat.S_ISDIR(self.found.st_mode)

    @property
    def is_directory(self) -> bool:
        return self.finds_directory if self.removes else self.change.kind is Kind.DIRECTORY

    def hold(self, state: State | None, reason: str = "", *, inherited: bool = False) -> None:
        self.state, self.reason, self.inherited = state, reason, inherited

    def as_applied(self) -> Applied:
        if self.found and self.removes:
            return Applied(self.path, Action.REMOVED, kind_of(self.found.st_mode))
        return Applied(self.path, Action.MODIFIED if self.found else Action.ADDED, self.change.kind)


type Steps = dict[str, Step]  # by path, sorted


def ancestors(path: str) -> Iterator[str]:
    """Yield the directories above `path`, the nearest first and without the top."""
    while path := parent_of(path):
        yield path


def is_within(path: str, directories: Set[str]) -> bool:
    return "" in directories or path in directories or not directories.isdisjoint(ancestors(path))


def database_of(path: str) -> str:
    """Return the SQLite database that `path` would belong to. That is itself, unless it has a suffix."""
    has_suffix = path.endswith(SQLITE_SUFFIXES) and path.rpartition("/")[2] not in SQLITE_SUFFIXES
    return path.rpartition("-")[0] if has_suffix else path


def files_of(database: str) -> list[str]:
    return [database, *(database + suffix for suffix in SQLITE_SUFFIXES)]


def selected(steps: Steps, only: Collection[str], in_git: Callable[[str], tuple[str, str] | None]) -> Steps:
    """Return the steps at or below some paths, with their databases, repositories and new parents."""
    chosen = {each for path in only for each in files_of(database_of(path))}
    chosen.update(place[0] for path in only if (place := in_git(path)))
    kept = {path for path in steps if is_within(path, chosen)}
    needed = {each for path in kept for each in ancestors(path)}
    return {
        path: step
        for path, step in steps.items()
        if path in kept
        or (path in needed and step.change.kind is Kind.DIRECTORY and not step.finds_directory)
    }


def hold_below(steps: Steps) -> None:
    """Hold back what would be written into a directory that is not made."""
    for step in steps.values():
        above = steps.get(parent_of(step.path))
        if above and not above.is_pending and not above.finds_directory and step.is_pending:
            step.hold(above.state, above.reason, inherited=above.state is State.CONFLICT)


def hold_above(steps: Steps, staying: Iterable[str] = ()) -> None:
    """Keep each directory in which something stays on the host."""
    reasons: dict[str, Step | None] = {}
    held = [(step.path, step) for step in steps.values() if step.found and not step.is_pending]
    for path, cause in (*held, *((path, None) for path in staying)):
        for directory in ancestors(path):
            if directory in reasons:
                break
            reasons[directory] = cause
    for path, cause in reasons.items():
        if not ((step := steps.get(path)) and step.is_pending and step.finds_directory):
            continue
        if step.removes:
            step.hold(None)
        elif step.change.kind is not Kind.DIRECTORY:
            if cause and cause.state in (State.WITHHELD, State.DEFERRED, State.FAILED):
                step.hold(cause.state, f"it would replace a directory in which {cause.path!a} stays")
            else:
                step.hold(State.CONFLICT, CHANGED)
