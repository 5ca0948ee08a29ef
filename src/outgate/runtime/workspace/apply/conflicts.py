"""Keeps the cell's version on the host after a conflict: beside the host's file, or under a new ref."""

import stat
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from outgate.runtime.workspace.apply.comparison import Comparison
from outgate.runtime.workspace.apply.plan import Plan
from outgate.runtime.workspace.apply.steps import Phase, Step, ancestors, database_of, files_of
from outgate.runtime.workspace.apply.versions import Note, State
from outgate.runtime.workspace.change import Change, Kind
from outgate.runtime.workspace.host_tree import HostTree, aside_of, joined, parent_of


class Conflicts:
    def __init__(
        self, tree: HostTree, comparison: Comparison, notes: Mapping[str, Note], run_id: str
    ) -> None:
        self._tree, self._comparison, self._notes, self._run_id = tree, comparison, notes, run_id
        self.extra: dict[str, Step] = {}  # the steps that write the cell's versions, by their paths
        self.of: dict[str, Step] = {}  # the same, by the path that has the conflict

    def keep(self, plan: Plan) -> None:
        places: dict[str, str] = {}  # where each directory and database goes
        for step in plan.steps.values():
            if step.state is not State.CONFLICT or step.removes or not step.may_go_aside:
                continue
            above, _, name = step.path.rpartition("/")
            database = database_of(step.path)
            # In a directory that goes aside, a file keeps its name, so git would read an unscreened config.
            if step.inherited and (above not in places or step.source):
                continue
            if step.inherited:
                step.kept_as = joined(places[above], name)
            elif step.unit == database:
                if database not in places:
                    places[database] = self._database(database, plan)
                step.kept_as = places[database] + step.path[len(database) :]
            else:
                step.kept_as = self._place(step.path, step.change.kind)
            if step.change.kind is Kind.DIRECTORY:
                places[step.path] = step.kept_as
            # A rewritten file may hold real secrets, which the cell could read under the new name.
            if extra := self._add(replace(step.source or step.change, path=step.kept_as), step.unit):
                self.of[step.path] = extra
        for repository in plan.repositories:
            for ref in repository.saved_refs(self._run_id):
                for change in (*self._missing_directories(ref.path), ref):
                    if extra := self._add(change, repository.directory):
                        extra.phase = Phase.REFS

    def _place(self, path: str, kind: Kind, spare: int = 0) -> str:
        """Use the name from an earlier conflict again, unless the host has edited that file."""
        earlier = note.kept_as if (note := self._notes.get(path)) else ""
        if earlier and earlier != path and parent_of(earlier) == parent_of(path):
            found = self._tree.status(earlier)
            if found is None or (
                stat.S_ISDIR(found.st_mode) == (kind is Kind.DIRECTORY)
                and not self._comparison.host_changed(earlier, found)
            ):
                return earlier
        return aside_of(path, spare)

    def _database(self, database: str, plan: Plan) -> str:
        """Choose a name for a database, and add those of its files that the cell left unchanged."""
        place = self._place(database, Kind.FILE, len("-journal"))
        for path in files_of(database):
            step, aside = plan.steps.get(path), place + path[len(database) :]
            change = step.change if step else plan.changes.get(path, Change(path, Kind.REMOVAL))
            if change.kind is Kind.REMOVAL or (step is None and change.kind is Kind.FILE):
                self._add(replace(change, path=aside), database)
        return place

    def _missing_directories(self, path: str) -> Iterator[Change]:
        for directory in ancestors(path):
            if self._tree.status(directory):
                return
            yield Change(directory, Kind.DIRECTORY, 0o755)

    def _add(self, change: Change, unit: str | None) -> Step | None:
        """Add a step, unless the host has that entry already."""
        step = Step(change, None, unit=unit)
        with suppress(OSError):  # the write then fails and says why
            step.found = self._tree.status(change.path)
            if self._comparison.is_identical(change, step.found):
                return None
            if step.found and self._comparison.host_changed(change.path, step.found):
                if step.removes:
                    return None
                step.change, step.found = replace(change, path=aside_of(change.path)), None
        return self.extra.setdefault(step.path, step)
