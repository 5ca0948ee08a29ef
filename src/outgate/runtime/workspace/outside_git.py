"""Finds the git directory of a workspace that is a linked work tree, a submodule or a subdirectory.

The cell gets a copy of that directory, and none of the work tree outside the workspace. In the cell's index,
the files out there have the skip-worktree bit, so git takes them as unchanged. The host's index never gets
that bit from the cell.
"""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from outgate.runtime.files import mounts
from outgate.runtime.files.safe_paths import FILE
from outgate.runtime.workspace import git
from outgate.runtime.workspace.change import Change, Kind, Rewrite, Verdict, Withhold
from outgate.runtime.workspace.git_index import LONGEST_INDEX, Index, IndexEntry
from outgate.runtime.workspace.git_settings import calling_users_home, parse_config


class NotShared(Exception):
    """Git on the host finds a repository for the workspace, but a cell does not get it. The text says why."""


class OutsideRepository(NamedTuple):
    workspace: Path
    top: Path  # of the work tree: the workspace, or a directory above it
    own: Path  # the work tree's git directory, which has its HEAD and its index
    common: Path  # the directory that the cell gets: `own`, or the one that holds it

    @property
    def is_subdirectory(self) -> bool:
        return self.top != self.workspace


def find_repository(workspace: Path) -> OutsideRepository | None:
    """Return the workspace's repository if that lies outside it. Raises NotShared."""
    status = workspace.stat()
    tops = (each for each in (workspace, *workspace.parents) if each.stat().st_dev == status.st_dev)
    top = next((each for each in tops if os.path.lexists(each / ".git")), None)
    if top is None or workspace.is_relative_to(top / ".git"):
        return None
    own = Path(os.path.realpath(git.pointed_at(top / ".git", "gitdir: ") or top / ".git"))
    if own.is_relative_to(workspace) or not (own / "HEAD").is_file():
        return None
    found = OutsideRepository(workspace, top, own, own if own == top / ".git" else _common(top, own))
    if found.common.stat().st_uid != status.st_uid:
        raise NotShared(f"{str(found.common)!r} belongs to another user")
    if found.is_subdirectory:
        if Path(os.path.realpath(calling_users_home())).is_relative_to(top):
            raise NotShared(f"the repository at {str(top)!r} holds your home")
        # Otherwise a cell could remove its workspace's `.git`, and the next would get a repository above it.
        if not SubdirectoryIndex(found).tracks_workspace():
            raise NotShared(f"the repository at {str(top)!r} tracks no file in the workspace")
    return found


def _common(top: Path, own: Path) -> Path:
    """Return the directory to share for a `.git` file or link.

    A cell may have written that file, to lead the next cell to any repository of the host. So the git
    directory must name the work tree in turn, which only someone who can write to the repository can arrange.
    """

    def is_at(named: Path | None, place: Path) -> bool:
        return named is not None and Path(os.path.realpath(named.parent), named.name) == place

    if os.path.lexists(own / "commondir"):
        common = Path(os.path.realpath(git.pointed_at(own / "commondir") or own))
        if own.parent == common / "worktrees" and is_at(git.pointed_at(own / "gitdir"), top / ".git"):
            return common
    elif named := _setting(own, "core.worktree"):
        if is_at(Path(os.path.normpath(own / named)), top):
            return own
    raise NotShared(f"{str(own)!r}, which its .git names, does not name it as a work tree")


def _setting(git_directory: Path, key: str) -> str | None:
    for name in ("config.worktree", "config"):
        text = git.read(git_directory / name)
        if re.search(key.rpartition(".")[2], text, re.IGNORECASE):
            if value := dict(parse_config(os.fsencode(text)) or ()).get(key):
                return value
    return None


class SubdirectoryIndex:
    """Translates the index between the host's form and the cell's. It is a screen of the git directory."""

    def __init__(self, repository: OutsideRepository) -> None:
        self.path = str((repository.own / "index").relative_to(repository.common))
        self._file = repository.own / "index"
        self._prefix = os.fsencode(repository.workspace.relative_to(repository.top)) + b"/"
        is_sha256 = _setting(repository.common, "extensions.objectformat") == "sha256"
        self._algorithm = "sha256" if is_sha256 else "sha1"

    def tracks_workspace(self) -> bool:
        try:
            return not all(map(self._is_outside, self._on_host().entries))
        except ValueError as error:
            raise NotShared(f"{str(self._file)!r} cannot be used, as {error}") from None

    def for_cell(self, content: bytes) -> bytes:
        """Return the cell's form of the host's index. Raises ValueError."""
        index = Index.parse(content, self._algorithm)
        return index.skipping(lambda entry: entry.skipped or self._is_outside(entry))

    def screen(self, changes: Sequence[Change]) -> Mapping[str, Verdict]:
        change = next((each for each in changes if each.path == self.path and each.kind is Kind.FILE), None)
        if change is None:
            return {}
        try:
            index = Index.parse(change.read(LONGEST_INDEX) or b"", self._algorithm)
            own = {entry.path for entry in self._on_host().entries if entry.skipped}
        except ValueError as error:
            return {self.path: Withhold(f"this index cannot be used, as {error}", final=True)}
        content = index.skipping(
            lambda entry: entry.path in own if self._is_outside(entry) else entry.skipped
        )
        return {self.path: Rewrite(content)}

    def outside(self) -> dict[bytes, bytes]:
        """Return what the host's index holds for each file outside the workspace that is checked out."""
        entries = self._on_host().entries
        return {each.path: each.content for each in entries if self._is_outside(each) and not each.skipped}

    def read(self) -> bytes:
        try:
            with open(mounts.open_exactly(self._file, FILE), "rb") as file:
                content = file.read(LONGEST_INDEX + 1) or b""
        except OSError:
            return b""
        if len(content) > LONGEST_INDEX:
            raise ValueError(f"it is over {LONGEST_INDEX >> 20} MiB")
        return content

    def _on_host(self) -> Index:
        content = self.read()
        return Index.parse(content, self._algorithm) if content else Index(self._algorithm, [], b"")

    def _is_outside(self, entry: IndexEntry) -> bool:
        return not entry.path.startswith(self._prefix)
