"""Turns a cell's changes into steps: what the host gets, what is withheld, and what conflicts.

changes -> expand removals -> drop what both sides have -> select -> screen -> find conflicts -> group
"""

import os
import stat
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from io import BytesIO

from outgate.runtime.workspace.apply import sqlite_units
from outgate.runtime.workspace.apply.comparison import Comparison, was_moved_or_restricted
from outgate.runtime.workspace.apply.git_units import GitDirectories, Repository, repositories_in
from outgate.runtime.workspace.apply.steps import (
    CHANGED,
    REMOVED,
    Step,
    Steps,
    ancestors,
    hold_above,
    hold_below,
    selected,
)
from outgate.runtime.workspace.apply.versions import State, VersionStore
from outgate.runtime.workspace.change import Change, Kind, Rewrite, Screen, Withhold
from outgate.runtime.workspace.content import PERMISSIONS, Snapshots, StillChanging, check_unchanged
from outgate.runtime.workspace.git.formats import is_plain_path
from outgate.runtime.workspace.host_tree import TEMPORARY, HostTree, explain, joined, parent_of

SPECIAL = "it is a FIFO, a socket or a device"
RESERVED = f"names that start with {TEMPORARY} are reserved"


class Plan:
    def __init__(
        self, tree: HostTree, versions: VersionStore, comparison: Comparison, snapshots: Snapshots
    ) -> None:
        self._tree, self._versions, self._comparison, self._snapshots = tree, versions, comparison, snapshots
        self.steps: Steps = {}
        self.changes: dict[str, Change] = {}  # all that were given
        self.settled: list[str] = []  # the paths that both sides now have alike
        self.repositories: list[Repository] = []
        self._missing: set[str] = set()  # new directories, below which the host has nothing to look at
        self._staying: set[str] = (
            set()
        )  # host entries that have no step, in directories that the cell removed

    def compare(self, changes: Iterable[Change], complete: bool) -> None:
        """Make a step for each change that the host does not have yet."""
        self.changes = {change.path: change for change in changes}
        for path in self.changes:
            if not is_plain_path(path):
                raise ValueError(f"The path {path!a} leaves its directory.")
        waiting = list(self.changes.values())
        if complete:  # what the cell made and then removed leaves no trace in its copy
            gone = [path for path in self._versions.paths_in_copy() if path not in self.changes]
            waiting += [Change(path, Kind.REMOVAL) for path in gone]
        waiting.sort(key=lambda change: change.path.rpartition("/"), reverse=True)
        seen: set[str] = set()
        while waiting:
            if (change := waiting.pop()).path not in seen:
                seen.add(change.path)
                try:
                    waiting += self._compare(change)
                except OSError as error:
                    self._fail(self.steps.setdefault(change.path, Step(change, None)), error)
        self._add_directories()
        self.steps = dict(sorted(self.steps.items()))

    def _compare(self, change: Change) -> list[Change]:
        """Add the step of one change, if it needs one. Returns the removals that it implies."""
        path = change.path
        changed = self._comparison.cell_changed(change)
        if not changed and change.names is None:
            self._staying.update([path] if change.kind is Kind.REMOVAL and self._tree.status(path) else ())
            return []
        found = None if parent_of(path) in self._missing else self._tree.status(path)
        if found is None and change.kind is Kind.DIRECTORY:
            self._missing.add(path)
        is_directory = found is not None and stat.S_ISDIR(found.st_mode)
        if found and changed and is_directory and change.kind is Kind.DIRECTORY:
            changed = self._sets_mode(change, found)
        elif changed and self._comparison.is_identical(change, found):
            changed = False
            self.settled.append(path)
            if found or self._versions.agreed(path):
                self._comparison.agree(path, found, change)
        if changed:
            self.steps[path] = Step(change, found)
        if not (found and is_directory) or (change.kind is Kind.DIRECTORY and change.names is None):
            return []
        if change.kind is not Kind.DIRECTORY and self._was_moved_here(path, found):
            self.steps[path].hold(State.CONFLICT, CHANGED)
            return []
        below = (joined(path, name) for name in self._tree.names(path) if name not in (change.names or ()))
        return [Change(each, Kind.REMOVAL) for each in reversed(list(below)) if each not in self.changes]

    def _sets_mode(self, change: Change, found: os.stat_result) -> bool:
        """Whether the cell changed the mode of a directory, rather than the host."""
        if change.mode & PERMISSIONS == found.st_mode & PERMISSIONS:
            self._comparison.agree(change.path, found, change)
            return False
        return not self._comparison.host_changed(change.path, found)

    def _was_moved_here(self, path: str, found: os.stat_result) -> bool:
        """The files of a directory that the host moved here are old, and yet the cell never had them."""
        is_recent = found.st_ctime_ns > self._comparison.started_ns and was_moved_or_restricted(found)
        return is_recent and self._versions.agreed(path) is None

    def _add_directories(self) -> None:
        """Add the directories that new entries need, also those that the host removed since."""
        checked: set[str] = set()
        for step in [step for step in self.steps.values() if not step.found and step.is_pending]:
            for path in ancestors(step.path):
                if path in checked or path in self.steps:
                    break
                checked.add(path)
                if (found := self._tree.status(path)) and stat.S_ISDIR(found.st_mode):
                    break
                given = self.changes.get(path)
                is_given = given is not None and given.kind is Kind.DIRECTORY
                self.steps[path] = Step(
                    given if given and is_given else Change(path, Kind.DIRECTORY, 0o755), found
                )

    def select(self, only: Collection[str]) -> None:
        self.steps = selected(self.steps, only, GitDirectories(self._tree, self.steps).split)

    def decide(self, screens: Sequence[Screen], named: Collection[str]) -> None:
        """Give each step its state. A path in `named` passes every screen whose verdict is not final."""
        self.repositories = repositories_in(self.steps, self._tree, GitDirectories(self._tree, self.steps))
        for repository in self.repositories:
            repository.drop_needless()
        for step in self._pending():
            if step.change.kind is Kind.SPECIAL:
                step.hold(State.WITHHELD, SPECIAL)
            elif step.path.rpartition("/")[2].startswith(TEMPORARY):
                step.hold(State.WITHHELD, RESERVED)
            elif step.change.kind is Kind.FILE:
                step.change = replace(step.change, open=self._snapshots.on_first_use(step.change))
        allowed = {*named}
        leading = {each for path in named for each in ancestors(path)}
        for screen in screens:
            self._screen(screen, allowed, leading)
        hold_below(self.steps)
        for step in self._pending():
            try:
                self._find_conflict(step)
            except OSError as error:
                self._fail(step, error)
        hold_below(self.steps)
        self._group()

    def _pending(self) -> list[Step]:
        return [step for step in self.steps.values() if step.is_pending]

    def _screen(self, screen: Screen, named: set[str], leading: set[str]) -> None:
        if not (pending := self._pending()):
            return
        verdicts = screen.screen([step.change for step in pending])
        closed: dict[str, Withhold] = {}  # by directory
        for step in pending:
            verdict, above = verdicts.get(step.path), closed.get(parent_of(step.path))
            is_named = step.path in named or (
                step.change.kind is Kind.DIRECTORY and not step.finds_directory and step.path in leading
            )
            if isinstance(verdict, Rewrite):
                if not (verdict.reason and is_named):
                    self._rewrite(step, verdict)
                verdict = None
            withheld = max(filter(None, (verdict, above)), key=lambda each: each.final, default=None)
            if withheld and step.change.kind is Kind.DIRECTORY:
                closed[step.path] = withheld
            if withheld and (withheld.final or not is_named):
                step.hold(None if withheld.quiet else State.WITHHELD, withheld.reason)

    def _rewrite(self, step: Step, verdict: Rewrite) -> None:
        step.source, step.merged = step.source or step.change, verdict.merged
        content = verdict.content
        step.change = replace(step.change, kind=Kind.FILE, size=len(content), open=partial(BytesIO, content))
        if verdict.reason:
            step.remark = State.WITHHELD, verdict.reason

    def _find_conflict(self, step: Step) -> None:
        comparison = self._comparison
        if step.source and comparison.is_identical(step.change, step.found):
            if step.remark:
                step.hold(*step.remark)
            else:
                step.hold(None)
                self.settled.append(step.path)
                comparison.agree(step.path, step.found, step.source)
        elif step.found is None:
            if step.change.kind is not Kind.DIRECTORY and comparison.host_removed(step.change):
                step.remark = step.remark or (State.CONFLICT, REMOVED)
        elif not (step.finds_directory or step.merged) and comparison.host_changed(step.path, step.found):
            step.hold(State.CONFLICT, CHANGED)
        elif step.finds_directory and not step.removes and step.change.kind is not Kind.DIRECTORY:
            agreed = self._versions.agreed(step.path)
            if agreed and not agreed.host_print.startswith(Kind.DIRECTORY):  # the host made the directory
                step.hold(State.CONFLICT, CHANGED)

    def _group(self) -> None:
        host_changed = self._comparison.host_changed
        sqlite_units.hold_databases(self.steps, self._tree, host_changed)
        self._snapshot_databases()
        hold_above(self.steps, self._staying)
        if self.repositories:
            notes = self._versions.notes()
            conflicts = {path for path, note in notes.items() if note.state is State.CONFLICT}
            for repository in self.repositories:
                repository.hold(host_changed, conflicts)
            hold_below(self.steps)
            hold_above(self.steps, self._staying)

    def _snapshot_databases(self) -> None:
        """Copy all files of a database before any is written, and wait if the cell wrote one meanwhile."""
        own = [step for step in self._pending() if step.unit is not None]
        failed: dict[str | None, OSError] = {}
        for snapshot in (True, False):
            for step in own:
                if step.change.kind is Kind.FILE:
                    listed = self.changes[step.path]
                    try:
                        with (step.change if snapshot else listed).open() as file:
                            check_unchanged(listed, file)
                    except OSError as error:
                        failed[step.unit] = error
        for step in own:
            if step.unit in failed:
                self._fail(step, failed[step.unit])

    @staticmethod
    def _fail(step: Step, error: OSError) -> None:
        if isinstance(error, StillChanging | FileNotFoundError):
            step.hold(State.DEFERRED, explain(StillChanging()))
        else:
            step.hold(State.FAILED, explain(error))
