"""Tells which side changed a path since the host and the cell last agreed on it.

A path that has no record is compared with the start of the run, by the change time that the kernel keeps and
no program can set. A start thus costs the same for any number of files.
"""

import hashlib
import os
import stat
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import cached_property
from itertools import islice
from pathlib import Path

from outgate.runtime.workspace.apply.versions import Agreed, VersionStore
from outgate.runtime.workspace.change import Change, Kind, version_of
from outgate.runtime.workspace.content import ABSENT, PERMISSIONS, UNKNOWN, fingerprint
from outgate.runtime.workspace.git import index as git_index
from outgate.runtime.workspace.host_tree import HostTree, joined, parent_of

_CLOCK_STEP_NS = 20_000_000  # two writes within this time can leave a file with the same times
_MOST_SEARCHED = 500  # directories, in the search for repositories at the start


def remember_start(host: Path, store: Path) -> None:
    """Copy the indexes of the host's repositories, to tell later whether one was more than refreshed."""
    with closing(HostTree(host)) as tree:
        for path in islice(_possible_indexes(tree), _MOST_SEARCHED):
            if content := tree.read(path, git_index.LONGEST_INDEX):
                store.mkdir(0o700, parents=True, exist_ok=True)
                _start_copy(store, path).write_bytes(content)


def _possible_indexes(tree: HostTree) -> Iterator[str]:
    waiting = [".git"]
    if tree.status("HEAD"):
        waiting.append("")
    elif not tree.status(".git"):
        waiting += [f"{name}/.git" for name in _subdirectories(tree, "")]
    for directory in waiting:
        yield joined(directory, "index")
        is_repository = directory.endswith(".git") or tree.read(joined(directory, "HEAD"), 1)
        below = (
            [joined(directory, "modules"), joined(directory, "worktrees")] if is_repository else [directory]
        )
        waiting += [joined(each, name) for each in below for name in _subdirectories(tree, each)]


def _subdirectories(tree: HostTree, path: str) -> list[str]:
    with suppress(OSError), os.scandir(tree.directory(path)) as entries:
        return [each.name for each in islice(entries, _MOST_SEARCHED) if each.is_dir(follow_symlinks=False)]
    return []


def _start_copy(store: Path, path: str) -> Path:
    return store / f"index-{hashlib.sha256(os.fsencode(path)).hexdigest()[:32]}"


def _index_print(content: bytes | None) -> str | None:
    return f"index {index.digest}" if (index := git_index.Index.of(content)) else None


def was_moved_or_restricted(directory: os.stat_result) -> bool:
    """Whether the last change to a directory was to its name or mode, rather than to its entries."""
    return directory.st_ctime_ns != directory.st_mtime_ns


class Comparison:
    def __init__(self, tree: HostTree, versions: VersionStore, store: Path, started_ns: int) -> None:
        self._tree, self._versions, self._store, self.started_ns = tree, versions, store, started_ns

    def is_index(self, path: str) -> bool:
        above, _, name = path.rpartition("/")
        return name == "index" and (
            ".git" in above.split("/") or bool(self._tree.status(joined(above, "HEAD")))
        )

    def print_of(self, change: Change) -> str:
        """Return the fingerprint. That of git's index covers only what is staged."""
        if change.kind is Kind.FILE and self.is_index(change.path):
            return _index_print(change.read(git_index.LONGEST_INDEX)) or fingerprint(change)
        return fingerprint(change)

    def host_print(self, path: str, status: os.stat_result | None) -> str:
        try:
            return self.print_of(self._tree.entry(path, status))
        except OSError:
            return UNKNOWN

    def host_has(self, path: str, status: os.stat_result | None, version: str, print_: str) -> bool:
        """Whether the host's entry is the one that had this version and fingerprint."""
        if status is None:
            return print_ == ABSENT
        if version == version_of(status):
            return True
        return print_ not in (ABSENT, UNKNOWN) and self.host_print(path, status) == print_

    def host_changed(self, path: str, status: os.stat_result | None) -> bool:
        if agreed := self._versions.agreed(path):
            return not self.host_has(path, status, agreed.host_version, agreed.host_print)
        if status is None or status.st_ctime_ns <= self.started_ns:
            return False
        if stat.S_ISDIR(status.st_mode):
            return was_moved_or_restricted(status)
        if self.is_index(path) and (at_start := _index_print(self._index_at_start(path))):
            return at_start != self.host_print(path, status)
        return not self._versions.is_unlinked(version_of(status))

    def cell_changed(self, change: Change) -> bool:
        if (agreed := self._versions.agreed(change.path)) is None:
            return True
        if change.version and change.version == agreed.cell_version:
            return False
        if agreed.cell_print == UNKNOWN or self.print_of(change) != agreed.cell_print:
            return True
        if change.kind is not Kind.REMOVAL:
            self._versions.set_agreed(
                change.path, agreed._replace(cell_version=settled(change), in_copy=True)
            )
        return False

    def is_identical(self, change: Change, status: os.stat_result | None) -> bool:
        if status is None or change.kind is Kind.REMOVAL:
            return status is None and change.kind is Kind.REMOVAL
        host = self._tree.entry(change.path, status)
        alike = (host.size, host.mode & PERMISSIONS) == (change.size, change.mode & PERMISSIONS)
        if host.kind is not change.kind or not (
            alike or host.kind is Kind.LINK or self.is_index(change.path)
        ):
            return False
        return self.host_print(change.path, status) == self.print_of(change)

    def host_removed(self, change: Change) -> bool:
        """Whether the host removed the file that the cell edited. The host has nothing at its path."""
        if agreed := self._versions.agreed(change.path):
            return agreed.host_print != ABSENT
        if change.kind is not Kind.FILE or change.mtime_ns <= self.started_ns:  # an older one was only moved
            return False
        if not (change.existed or os.fsencode(change.path) in self._tracked_at_start):
            return False
        above = parent_of(change.path)
        while (directory := self._tree.status(above)) is None:
            if not above:
                return False
            above = parent_of(above)
        return self.host_changed_entries(above, directory)

    def host_changed_entries(self, path: str, directory: os.stat_result) -> bool:
        mtime = directory.st_mtime_ns
        return mtime > self.started_ns and mtime != self._versions.directory_time(path)

    @cached_property
    def _tracked_at_start(self) -> set[bytes]:
        return {entry.path for entry in git_index.entries_in(self._index_at_start(".git/index"))}

    def _index_at_start(self, path: str) -> bytes:
        try:
            return _start_copy(self._store, path).read_bytes()
        except FileNotFoundError:
            return b""

    def agree(self, path: str, status: os.stat_result | None, change: Change | None) -> None:
        """Record that the host's entry, and the cell's `change` or its view of the host's, are in step."""
        host_print = self.host_print(path, status)
        host_version = version_of(status) if status and _is_settled(status.st_mtime_ns) else ""
        if change is None or change.kind is Kind.REMOVAL:
            agreed = Agreed(host_version, host_print, "", ABSENT if change else host_print, False)
        else:
            agreed = Agreed(host_version, host_print, settled(change), self.print_of(change), True)
        self._versions.set_agreed(path, agreed)


def settled(change: Change) -> str:
    """Return the version of a change, unless it is so new that a further write might not alter it."""
    return change.version if _is_settled(change.mtime_ns) else ""


def _is_settled(mtime_ns: int) -> bool:
    return abs(time.time_ns() - mtime_ns) > _CLOCK_STEP_NS
