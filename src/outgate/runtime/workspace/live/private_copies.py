"""Gives a cell its own copies of the protected directories and git configs in a directory shared live.

Git changes a file by removing it or by renaming another over it, and the kernel does neither to a mount
point. So a protected directory is covered by a writable copy. A config is covered by a symbolic link to a
copy, which git follows when it locks and renames. When the cell has ended, the copies' changes are screened
and applied like those of any other copy.
"""

import os
import stat
import time
from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from pathlib import Path, PurePosixPath

from outgate.base.state_dir import StateDir
from outgate.runtime.files import mounts
from outgate.runtime.files.safe_paths import DIRECTORY, directory_beneath, opened
from outgate.runtime.files.tree import Tree
from outgate.runtime.files.tree_copy import Entry, copy_tree, entries
from outgate.runtime.run_dir import RunDirectory
from outgate.runtime.spec import CellSpec, User
from outgate.runtime.workspace.change import Conflict, Outcome, Skipped
from outgate.runtime.workspace.copies.copy import WorkspaceCopy
from outgate.runtime.workspace.copies.kept import CopyRecord, KeptRun, Record
from outgate.runtime.workspace.git.files import CONFIGS
from outgate.runtime.workspace.live import cleanup
from outgate.runtime.workspace.protection import run_start, stubs
from outgate.runtime.workspace.protection.stubs import FILLER
from outgate.runtime.workspace.protection.survey import CONFIG_COPIES, SETTINGS_FILES, Inventory, Protection
from outgate.runtime.workspace.screens import PROTECTION, screens_for

MOST_ENTRIES, MOST_BYTES = 2000, 32 << 20  # a larger directory stays read-only


class PrivateCopies:
    """Call `mount` once the pins are in place, and `finish` once all of the cell's mounts are gone."""

    def __init__(self, spec: CellSpec, run: RunDirectory) -> None:
        self.directories: list[Path] = []  # those of which the cell has a copy
        self.kept = KeptRun.create(StateDir(run.path.parent.parent), run.id, Record.of(spec))
        self._files, self._run = spec.files, run
        self._copies: list[WorkspaceCopy] = []
        self._start: run_start.RunStart | None = None

    def mount(
        self, tree: Tree, shared: Mapping[Path, Protection], user: User, unshared: Collection[Path]
    ) -> None:
        """Nothing that is, holds or lies in one of the paths in `unshared` is copied."""
        record, inventory = self.kept.path / PROTECTION, Inventory()
        run_start.prepare(record, list(shared), self._files, self._run.path)
        for protection in shared.values():
            inventory.work_trees |= protection.inventory.work_trees
            inventory.git_directories |= protection.inventory.git_directories
        self._start = run_start.RunStart.load(record)
        self._start.begin_direct_writes(inventory)
        copies = [
            WorkspaceCopy(host, self.kept.path / str(number), time.time_ns())
            for number, host in enumerate(shared)
        ]
        for copy in copies:
            self._mount(tree, copy, shared[copy.host], user, unshared)
        self.kept.update(copies=[CopyRecord(str(each.host), each.started_ns) for each in copies])
        self._copies = copies

    def finish(self) -> None:
        try:
            outcome = Outcome()
            for copy in self._copies:
                outcome.extend(self._apply(copy))
            if self._start:
                self._start.end_direct_writes()
            if outcome == Outcome():
                self.kept.discard()
            else:
                self.kept.settle(unapplied=not outcome.complete)
        finally:
            self.kept.release()

    def _mount(
        self, tree: Tree, copy: WorkspaceCopy, protection: Protection, user: User, unshared: Collection[Path]
    ) -> None:
        closed = {*unshared, *protection.never_changed}
        holding = {*closed, *(above for path in closed for above in path.parents)}
        tops = [
            path
            for path in protection.frozen_tops()
            if path not in holding and closed.isdisjoint(path.parents)
        ]
        git_files = protection.git_files - {copy.host / ".git"}  # whose copy lets `git init` work
        directories = [path for path in tops if path not in git_files and _can_copy(path)]
        configs = [path for path in tops if _is_config(path, protection)]
        _fill(copy, [*directories, *configs], user)
        for path in directories:
            mounts.bind(copy.upper / path.relative_to(copy.host), tree.at(path), writable=True)
        for path in {path.parent for path in configs}:
            mounts.bind(
                copy.upper / path.relative_to(copy.host), tree.at(path / CONFIG_COPIES), writable=True
            )
        for path in configs:
            if not (link := self._run.path / path.name).is_symlink():
                link.symlink_to(f"{CONFIG_COPIES}/{path.name}")
            mounts.bind(link, tree.at(path))
        self.directories += directories

    def _apply(self, copy: WorkspaceCopy) -> Outcome:
        if not (changes := [each for each in copy.changes() if not each.path.endswith(f"/{FILLER}")]):
            return Outcome()
        from outgate.runtime.workspace.apply.applier import Applier

        screens = screens_for(self.kept, copy)
        with Applier(copy.host, copy.store, copy.started_ns, screens, self.kept.id) as applier:
            outcome = applier.apply(changes, complete=True)
        left: tuple[Skipped | Conflict, ...] = (
            *outcome.withheld,
            *outcome.conflicts,
            *outcome.deferred,
            *outcome.failed,
        )
        cleanup.report(
            [cleanup.not_applied(copy.host / each.path, each.reason, self.kept.id) for each in left]
        )
        return outcome


def _can_copy(path: Path) -> bool:
    if not stat.S_ISDIR(path.lstat().st_mode) or path.name in SETTINGS_FILES:
        return False
    unreadable: list[PurePosixPath] = []
    with mounts.opened(path, DIRECTORY) as top:
        found = [each for _, each, _ in islice(entries(top, unreadable=unreadable.append), MOST_ENTRIES + 1)]
    files = [each for each in found if stat.S_ISREG(each.st_mode)]
    # A hard link may be another name of a hidden file.
    is_plain = not unreadable and all(each.st_nlink == 1 for each in files)
    return is_plain and len(found) <= MOST_ENTRIES and sum(each.st_size for each in files) <= MOST_BYTES


def _is_config(path: Path, protection: Protection) -> bool:
    place = path.parent / CONFIG_COPIES
    is_ready = place in protection.frozen and stat.S_ISDIR(place.lstat().st_mode)
    return path.name in CONFIGS and is_ready and stat.S_ISREG(path.lstat().st_mode)


def _fill(copy: WorkspaceCopy, paths: Collection[Path], user: User) -> None:
    relative = [PurePosixPath(path.relative_to(copy.host)) for path in paths]
    copy.upper.mkdir(parents=True)
    with mounts.opened(copy.host, DIRECTORY) as host, opened(copy.upper, DIRECTORY) as target:
        copy_tree(_entries(host, relative), target, user)
    for path in map(copy.upper.joinpath, relative):
        if stubs.is_marked(status := path.lstat()):
            path.chmod(stat.S_IMODE(status.st_mode) & ~stat.S_ISVTX)
            if path.is_dir() and not os.listdir(path):
                (path / FILLER).touch()
    copy.note_full_copy()


def _entries(top: int, paths: Collection[PurePosixPath]) -> Iterator[Entry]:
    """Yield the directories on the way to `paths`, the paths, and all that is below them."""
    for path in sorted({*paths, *(above for each in paths for above in each.parents[:-1])}):
        with directory_beneath(top, path.parent) as directory:
            yield path, os.lstat(path.name, dir_fd=directory), directory
        if path in paths:
            yield from entries(top, path)
