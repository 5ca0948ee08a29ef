"""Holds the two sides of one copy, as both directions of the synchronisation see them."""

import os
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack, closing

from outgate.runtime.workspace.apply import databases
from outgate.runtime.workspace.apply.applier import Applier
from outgate.runtime.workspace.apply.git_units import Role, role_of
from outgate.runtime.workspace.apply.steps import database_of
from outgate.runtime.workspace.change import Change, Kind
from outgate.runtime.workspace.copies.mounted_copy import MountedCopy
from outgate.runtime.workspace.host_tree import TEMPORARY, HostTree
from outgate.runtime.workspace.sync.pending import Pending
from outgate.runtime.workspace.sync.tree_watch import TreeWatch


class Sides:
    def __init__(
        self,
        copy: MountedCopy,
        applier: Applier,
        most_watches: int,
        is_stopped: Callable[[], bool],
        undo: ExitStack,
    ) -> None:
        self.copy, self.applier = copy, applier
        self.host, self.view, self.upper = (
            undo.enter_context(closing(HostTree(top))) for top in (copy.host, copy.view, copy.upper)
        )
        self.databases: set[str] = set()  # beside which the cell has made a log
        self._hidden = tuple(
            f"{each.relative_to(copy.host)}/" for each in copy.hidden if copy.host in each.parents
        )
        is_git = all(os.path.exists(copy.host / name) for name in ("HEAD", "objects", "refs"))
        self.on_host, self.in_cell = Pending(is_git_directory=is_git), Pending(is_git_directory=is_git)
        self.host_watch = TreeWatch(
            copy.host, copy.started_ns, self._skips, most_watches=most_watches, is_stopped=is_stopped
        )
        undo.callback(self.host_watch.close)
        # Before Linux 6.5, a write through an overlay raises no event in its upper directory.
        self.cell_watch = TreeWatch(copy.upper, 0, self._skips, most_watches=most_watches, trust_events=False)
        undo.callback(self.cell_watch.close)

    def look(self) -> None:
        """Note what has changed on each side."""
        for tree in (self.host, self.view, self.upper):
            tree.leave()
        self.on_host.note(self.host_watch.take(), time.monotonic())
        self.in_cell.note(written := self.cell_watch.take(), time.monotonic())
        for path in written:
            if (database := database_of(path)) != path and database not in self.databases:
                self.databases.add(database)
                if self.copy.is_overlay and len(self.databases) <= databases.MOST_DATABASES:
                    databases.hide_logs(self.copy.middle, database)
                    self.copy.forget_lookups()

    def look_at_host(self, wanted: Callable[[str], bool]) -> None:
        """Note which of some paths the host has changed."""
        for tree in (self.host, self.view, self.upper):
            tree.leave()
        changed = {path: seen for path, seen in self.host_watch.take().items() if wanted(path)}
        self.on_host.note(changed, time.monotonic())

    def git_role(self, path: str) -> Role | None:
        """Return what a path is to git, if it lies in a git directory."""
        directory = self.on_host.git_directory(path)
        return None if directory is None else role_of(path.removeprefix(directory))

    def changes_at(self, paths: Collection[str]) -> dict[str, Change]:
        """Return what the cell has of its own at these paths. Hold `renames.paused` meanwhile."""
        found = self.copy.changes_at(paths)
        for path in paths:
            # What the cell made and then removed leaves no trace in its copy.
            if path not in found and (agreed := self.applier.agreed(path)) and agreed.in_copy:
                found[path] = Change(path, Kind.REMOVAL)
        return found

    def _skips(self, path: str) -> bool:
        name = path.rpartition("/")[2]
        if self.copy.only is not None and path not in self.copy.only:
            return True
        if name.startswith(TEMPORARY) or f"{path}/".startswith(self._hidden):
            return True
        return (name.endswith(".lock") or "tmp" in name) and self.git_role(path) is Role.TEMPORARY
