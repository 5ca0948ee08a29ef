"""Reads what a cell has changed in its copy of a directory. That needs no mount, so any process can do it.

A copy's directory holds the changes in one of three forms:

- `upper` is an overlay's upper directory, with the kernel's marks.
- `upper` is a full copy, where no overlay could be mounted. `manifest.json` has its versions at the start.
- `saved` has the changed entries, from memory or from a full copy. Its marks are in `marks.json`, so any file
  system can hold it.
"""

import errno
import json
import os
import stat
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from outgate.runtime.files.safe_paths import FILE, directory_beneath, open_beneath, opened
from outgate.runtime.files.tree_copy import TOP, Entry, copy_tree, entries
from outgate.runtime.run_dir import remove_tree
from outgate.runtime.workspace.change import Change, Kind, version_of
from outgate.runtime.workspace.copies import overlay

UPPER, SAVED = "upper", "saved"
_MARKS, _MANIFEST = "marks.json", "manifest.json"
_BUFFER_BYTES = 8192  # given, so that `open` does not ask whether the file is a terminal
_TOP = os.O_RDONLY | os.O_DIRECTORY


class WorkspaceCopy:
    """A cell's copy of one directory of the host."""

    def __init__(self, host: Path, directory: Path, started_ns: int, memory: Path | None = None) -> None:
        """`memory` is the upper directory for as long as that is on a tmpfs."""
        self.host = host
        self.directory = directory
        self.store = directory / "applied"  # belongs to the code that applies changes
        self.started_ns = started_ns
        self.upper = memory or directory / (SAVED if (directory / SAVED).exists() else UPPER)
        self.in_memory = memory is not None

    @property
    def is_saved(self) -> bool:
        return self.upper == self.directory / SAVED

    @property
    def is_overlay(self) -> bool:
        """Whether the cell had an overlay, which shows none of the mounts in the host's directory."""
        return not (self.directory / _MANIFEST).exists()

    def changes(self) -> list[Change]:
        """Return all that the cell may have changed, each directory before its content. Raises OSError."""
        with opened(self.upper, _TOP) as top:
            if self._manifest is not None:
                return self._against(self._manifest, top)
            found = list(self._in_upper(top))
        return _marked(found, json.loads((self.directory / _MARKS).read_bytes())) if self.is_saved else found

    def changes_at(self, paths: Collection[str]) -> dict[str, Change]:
        """Return those of a running cell's `changes` that are at these paths. Raises OSError."""
        wanted = set(map(PurePosixPath, paths))
        found, replaced, manifest = {}, set[PurePosixPath](), self._manifest
        with opened(self.upper, _TOP) as top:
            for path in sorted(wanted.union(*(each.parents[:-1] for each in wanted))):
                try:
                    with directory_beneath(top, path.parent) as directory:
                        entry = path, os.lstat(path.name, dir_fd=directory), directory
                        if manifest is None:
                            found[str(path)] = self._marked_change(entry, replaced)
                        elif manifest.get(str(path)) != version_of(entry[1]):
                            found[str(path)] = self._change(entry, existed=str(path) in manifest)
                except (FileNotFoundError, NotADirectoryError):
                    if manifest and str(path) in manifest:
                        found[str(path)] = Change(str(path), Kind.REMOVAL)
        return {path: found[path] for path in paths if path in found}

    def note_full_copy(self) -> None:
        """Record the state of a full copy before the cell starts."""
        with opened(self.upper, _TOP) as top:
            self._manifest = {str(path): version_of(status) for path, status, _ in entries(top)}
        (self.directory / _MANIFEST).write_text(json.dumps(self._manifest))

    def save(self) -> None:
        """Copy the changes, and nothing else, to the disk. They appear there all at once."""
        changes, partial_copy = self.changes(), self.directory / "saving"
        marks = {
            "removed": [each.path for each in changes if each.kind is Kind.REMOVAL],
            "replaced": [each.path for each in changes if each.names is not None],
            "existed": [each.path for each in changes if each.existed],
            "versions": {each.path: each.version for each in changes},
        }
        if partial_copy.exists():
            remove_tree(partial_copy)
        partial_copy.mkdir(0o700)
        changed = {PurePosixPath(each.path) for each in changes}
        with opened(self.upper, _TOP) as top, opened(partial_copy, _TOP) as target:
            copy_tree(entries(top, skip=lambda path: path not in changed), target)
        (self.directory / _MARKS).write_text(json.dumps(marks))
        partial_copy.rename(self.directory / SAVED)
        self.upper, self.in_memory, self._manifest = self.directory / SAVED, False, None

    def compact(self) -> None:
        """Reduce a full copy to its changes. It must no longer be mounted."""
        if not self.is_saved:
            self.save()
            remove_tree(self.directory / UPPER)
        (self.directory / _MANIFEST).write_text("{}")  # it still shows that this was a full copy

    @cached_property
    def _manifest(self) -> dict[str, str] | None:
        return None if self.is_saved else _read(self.directory / _MANIFEST)

    def _in_upper(self, top: int) -> Iterator[Change]:
        replaced: set[PurePosixPath] = set()
        for entry in entries(top, unreadable=_refuse_unreadable):
            try:
                yield self._marked_change(entry, replaced)
            except (FileNotFoundError, NotADirectoryError):  # a running cell has just removed it
                continue

    def _marked_change(self, entry: Entry, replaced: set[PurePosixPath]) -> Change:
        """Read an entry of an overlay. `replaced` gathers the directories that are not merged."""
        path, status, directory = entry
        if overlay.is_whiteout(status):
            return Change(str(path), Kind.REMOVAL)
        if not stat.S_ISDIR(status.st_mode):
            return self._change(entry, existed=overlay.was_copied_up(path.name, directory))
        if path.parent not in replaced and not overlay.is_opaque(path.name, directory):
            return Change.of(str(path), status)
        replaced.add(path)
        with directory_beneath(directory, PurePosixPath(path.name)) as inside:
            return Change.of(str(path), status, names=frozenset(os.listdir(inside)))

    def _against(self, manifest: dict[str, str], top: int) -> list[Change]:
        directories: dict[PurePosixPath, os.stat_result] = {}
        changed: dict[PurePosixPath, Change] = {}
        missing = set(manifest)
        for entry in entries(top, unreadable=_refuse_unreadable):
            path, status, _ = entry
            missing.discard(name := str(path))
            if stat.S_ISDIR(status.st_mode):
                directories[path] = status
            if manifest.get(name) != version_of(status):
                try:
                    changed[path] = self._change(entry, existed=name in manifest)
                except FileNotFoundError:
                    continue
        for path in map(PurePosixPath, missing):
            if path.parent == TOP or path.parent in directories:
                changed[path] = Change(str(path), Kind.REMOVAL)
        for above in {above for path in changed for above in path.parents[:-1]} - changed.keys():
            changed[above] = Change.of(str(above), directories[above])
        return [changed[path] for path in sorted(changed)]

    def _change(self, entry: Entry, *, existed: bool) -> Change:
        path, status, directory = entry
        target = _target(path.name, directory) if stat.S_ISLNK(status.st_mode) else ""
        return Change.of(
            str(path), status, open=partial(self._open, str(path)), target=target, existed=existed
        )

    def _open(self, path: str) -> BinaryIO:
        # A running cell may have put a link or a FIFO in the file's place since it was listed.
        top = os.open(self.upper, _TOP)
        try:
            descriptor = open_beneath(top, path, FILE)
        finally:
            os.close(top)
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise FileNotFoundError(errno.ENOENT, "It is no longer a regular file", path)
        return open(descriptor, "rb", buffering=_BUFFER_BYTES)


def _target(link: str, directory: int) -> str:
    try:
        return os.readlink(link, dir_fd=directory)
    except OSError as error:
        if error.errno == errno.EINVAL:  # a running cell has just put something else there
            raise FileNotFoundError(errno.ENOENT, "It is no longer a link", link) from None
        raise


def _marked(found: list[Change], marks: dict[str, Any]) -> list[Change]:
    """Add to the entries of a saved upper directory what its marks say."""
    existed = set(marks["existed"])
    names: dict[str, set[str]] = {path: set() for path in marks["replaced"]}
    for change in found:
        above, _, name = change.path.rpartition("/")
        if above in names:
            names[above].add(name)
    changes = [
        replace(
            each,
            version=marks["versions"].get(each.path, each.version),
            names=frozenset(names[each.path]) if each.path in names else None,
            existed=each.path in existed,
        )
        for each in found
    ]
    changes += [Change(path, Kind.REMOVAL) for path in marks["removed"]]
    return sorted(changes, key=lambda each: each.path.split("/"))


def _refuse_unreadable(path: PurePosixPath) -> None:
    """Fail, since a directory that seems empty would be taken for one whose files were removed."""
    raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
