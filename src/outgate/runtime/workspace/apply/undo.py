"""Plans the steps that give the host back what it had before a run's changes were applied."""

import os
from collections.abc import Collection
from contextlib import suppress

from outgate.runtime.workspace.apply import sqlite_units
from outgate.runtime.workspace.apply.comparison import Comparison
from outgate.runtime.workspace.apply.git_units import GitDirectories, repositories_in
from outgate.runtime.workspace.apply.steps import Step, Steps, ancestors, hold_above, hold_below, selected
from outgate.runtime.workspace.apply.versions import Original, State
from outgate.runtime.workspace.apply.writer import Originals
from outgate.runtime.workspace.change import Change, Kind
from outgate.runtime.workspace.host_tree import HostTree, explain, joined

EDITED = "it was changed on the host after the run's version was applied"


class UndoPlan:
    def __init__(
        self, tree: HostTree, comparison: Comparison, saved: Originals, originals: dict[str, Original]
    ) -> None:
        self._tree, self._comparison, self._saved, self._originals = tree, comparison, saved, originals
        self.restored: list[str] = []  # the paths at which the host has its original already

    def steps(self, only: Collection[str]) -> Steps:
        steps = {
            path: step for path, original in self._originals.items() if (step := self._step(path, original))
        }
        self._add_directories(steps)
        steps = dict(sorted(steps.items()))
        if only:
            steps = selected(steps, only, GitDirectories(self._tree, steps).split)
        hold_below(steps)
        sqlite_units.hold_databases(steps, self._tree, self._host_changed)
        staying = self._added_by_host(steps)
        for repository in repositories_in(steps, self._tree, GitDirectories(self._tree, steps)):
            repository.hold(self._host_changed)
        hold_below(steps)
        hold_above(steps, staying)
        return steps

    def _step(self, path: str, original: Original) -> Step | None:
        step = Step(Change(path, Kind.REMOVAL), None, owner=(original.uid, original.gid))
        try:
            step.change, step.found = self._saved.entry(path, original), self._tree.status(path)
            if step.change.kind is Kind.SPECIAL or self._comparison.is_identical(step.change, step.found):
                self.restored.append(path)
                return None
            if step.finds_directory and step.is_directory and not original.print.startswith(Kind.DIRECTORY):
                return None  # the host made the directory itself
            if not (step.finds_directory and step.removes) and self._host_changed(path, step.found):
                step.hold(State.CONFLICT, EDITED)
        except OSError as error:
            step.hold(State.FAILED, explain(error))
        return step

    def _host_changed(self, path: str, status: os.stat_result | None) -> bool:
        if original := self._originals.get(path):
            return not self._comparison.host_has(path, status, original.version, original.print)
        return self._comparison.host_changed(path, status)

    def _add_directories(self, steps: Steps) -> None:
        """A directory that the host removed since is made again for the files that return to it."""
        for step in [step for step in steps.values() if step.is_pending and not step.found]:
            for path in ancestors(step.path):
                if path in steps or self._tree.status(path):
                    break
                steps[path] = Step(Change(path, Kind.DIRECTORY, 0o755), None)

    def _added_by_host(self, steps: Steps) -> list[str]:
        added = []
        for step in steps.values():
            if step.finds_directory and step.change.kind is not Kind.DIRECTORY:
                with suppress(OSError):
                    below = (joined(step.path, name) for name in self._tree.names(step.path))
                    added += [path for path in below if path not in steps]
        return added
