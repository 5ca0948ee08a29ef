"""Finds what the host would later run or trust in a shared workspace, so that a cell cannot change it.

Such a path is resolved as the host would resolve it. Each directory and link on the way is pinned, so it
cannot be swapped. The target is frozen: it is read-only, along with its hard links and whatever its links
point to.
"""

import errno
import os
from collections.abc import Callable, Collection
from pathlib import Path

from outgate.runtime.files.safe_paths import hard_links, walk
from outgate.runtime.workspace import git, own_code, stubs

SETTINGS = frozenset((".claude", ".codex", ".mcp.json", ".envrc", ".vscode"))
# Packages ship such settings by accident, and a pinned package could never be removed.
_PACKAGE_DIRECTORIES = frozenset(("node_modules", "site-packages"))
_MOST_LINKS = 40


def settings_in(directory: Path, names: Collection[str], workspace: Path) -> list[Path]:
    found = SETTINGS.intersection(names)
    packaged = found and not _PACKAGE_DIRECTORIES.isdisjoint(directory.relative_to(workspace).parts)
    return [] if packaged else [directory / name for name in sorted(found)]


class Protection:
    def __init__(self, workspace: Path, hidden: Collection[Path], hold: Callable[[Path, bytes | None], None]):
        """`hold` makes a placeholder, or shares one that is there."""
        self.pinned: set[Path] = set()
        self.frozen: set[Path] = set()
        self.repositories: set[Path] = set()  # git's own directories
        self.settings: set[Path] = set()
        self.own: set[Path] = set()  # what is frozen because Outgate runs from it
        self._workspace, self._hidden, self._hold = workspace, hidden, hold
        self._files: set[Path] = set()
        self._closed: set[Path] = set()

    def survey(self, protected: Collection[Path], named: Collection[Path] = ()) -> None:
        """Find the paths to pin and freeze.

        Those in `named` are only pinned, to mean the same in the next run.
        """
        workspace = self._workspace
        # A repository above the workspace can keep its hooks within it.
        work_trees = [directory for directory in workspace.parents if os.path.exists(directory / ".git")]
        work_trees.append(workspace)
        bare, site_directories = [], []
        self.settings.update(workspace / name for name in SETTINGS)
        for listing in walk(workspace, self._hidden, self._close):
            self.settings.update(settings_in(listing.path, listing.entries, workspace))
            if ".git" in listing.entries and listing.path != workspace:
                work_trees.append(listing.path)
            if git.is_git_directory(listing.entries):
                bare.append(listing.path)
            if listing.path.name == "site-packages":
                site_directories.append(listing.path)
        for path in own_code.paths(workspace):
            self._freeze(path)
        for path in own_code.shared_packages(
            [each for each in site_directories if not self._is_frozen(each)]
        ):
            self._freeze(path)
        self.own = {path for path in self.frozen - self._closed if self.frozen.isdisjoint(path.parents)}
        for path in (*self.settings, *protected):
            self._freeze(path)
        for path in filter(os.path.lexists, (*self._hidden, *named)):
            self._reach(path)
        user_configs, user_hooks = git.with_includes(git.user_configs())
        for path in user_configs:
            self._freeze(path, b"")
        for directory in work_trees:
            self._work_tree(directory, user_hooks)
        for directory in bare:
            if directory not in self.repositories:
                self._hooks(directory, [*self._repository(directory), *user_hooks])
        for path in hard_links(workspace, self._files, {*self._hidden, *self.frozen}):
            self._freeze(path)

    def _is_frozen(self, path: Path) -> bool:
        return not self.frozen.isdisjoint((path, *path.parents))

    def _close(self, directory: Path) -> None:
        """Protect a directory that cannot be listed, since it may hold a repository."""
        self._reach(directory)
        self.frozen.add(directory)
        self._closed.add(directory)

    def _work_tree(self, directory: Path, user_hooks: list[Path]) -> None:
        own = directory / ".git"
        if not os.path.isdir(own):
            self._freeze(own)
            own = git.pointed_at(own, "gitdir: ") or own
        if git.is_git_directory(_names(own)):
            self._hooks(directory, [*self._repository(own), *user_hooks])
        else:
            self._freeze(own)

    def _repository(self, directory: Path) -> list[Path]:
        """Protect a repository, and return the hook directories that its config names."""
        directory = self._reach(directory)
        self.repositories.add(directory)
        self._freeze(directory / "commondir", stubs.SAME_DIRECTORY)
        if os.path.lexists(directory / "gitdir"):
            self._freeze(directory / "gitdir")
        common = self._reach(git.pointed_at(directory / "commondir") or directory)
        self._freeze(common / "hooks")
        configs, hooks = git.with_includes([common / "config", directory / "config.worktree"])
        for path in configs:
            self._freeze(path, b"")
        return hooks

    def _hooks(self, base: Path, directories: list[Path]) -> None:
        for directory in directories:
            # Husky's hooks, in `_`, only run the scripts next to that directory.
            self._freeze(
                base / (directory.parent if directory.name == "_" and directory.parent.name else directory)
            )

    def _freeze(self, path: Path, content: bytes | None = None) -> None:
        """Freeze `path`.

        If it is missing, hold it with a file of `content`, or a directory, which git ignores.
        """
        waiting = [self._reach(path, content)]
        while waiting:
            end = waiting.pop()
            if os.path.isfile(end):
                self._files.add(end)
            if end in self.frozen or not end.is_relative_to(self._workspace) or not os.path.lexists(end):
                continue
            self.frozen.add(end)
            for listing in walk(end, self._hidden):
                for name, entry in listing.entries.items():
                    if entry.is_symlink():
                        waiting.append(self._reach(listing.path / name))
                    elif entry.is_file():
                        self._files.add(listing.path / name)

    def _reach(self, path: Path, content: bytes | None = None) -> Path:
        """Pin every component of `path`, and return what it resolves to."""
        here, ahead, links = Path("/"), list(reversed(path.parts)), 0
        while ahead:
            name = ahead.pop()
            here = here.parent if name == ".." else here / name
            if self._workspace in here.parents and not any(each in here.parents for each in self._hidden):
                if not self._secure(here, None if ahead else content):
                    return here
                self.pinned.add(here)
            if os.path.islink(here):
                if (links := links + 1) > _MOST_LINKS:
                    return Path("/")  # a loop, all of which is pinned by now
                ahead += reversed(here.readlink().parts)
                here = here.parent
            elif ahead and (not os.path.isdir(here) or (here in self.pinned and _is_placeholder(here))):
                return here
        return here

    def _secure(self, path: Path, content: bytes | None) -> bool:
        """Make sure that `path` exists. False if it cannot be made, in which case a cell cannot either."""
        try:
            if path in self.pinned or not stubs.is_marked(path.lstat()):
                return True
        except OSError:
            if not self.frozen.isdisjoint(path.parents):
                return False
        try:
            self._hold(path, content)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENAMETOOLONG):
                raise
            self.frozen.add(path.parent)  # or its owner could chmod it
            return False
        return True


def _is_placeholder(path: Path) -> bool:
    return stubs.is_marked(path.lstat()) and not _names(path)


def _names(directory: Path) -> list[str]:
    try:
        return os.listdir(directory)
    except OSError:
        return []
