"""Finds every path under which a host file is visible, and hides those paths in a cell's rootfs.

Candidates come from the mount table and are confirmed by inode, so a second mount of the same directory, or
of a part of it, cannot expose the file.
"""

import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from outgate.runtime.files import mounts
from outgate.runtime.files.mount_table import Mount, read_mounts
from outgate.runtime.files.safe_paths import hard_links


def aliases(path: Path, table: Sequence[Mount], but: Collection[Path] = ()) -> set[Path]:
    """Return every path that shows `path` or a part of it, except for parts within one of `but`."""
    spared = [each for each in but if each != path and _within(each, path)]
    tops = {path, *(mount.path for mount in table if _within(mount.path, path))}
    return {
        alias
        for top in tops
        if not any(_within(top, each) for each in spared)
        for part, alias in _guesses(top, table)
        if not any(_within(part, each) for each in spared) and _same(part, alias)
    }


def hide(root: Path, hidden: Collection[Path], but: Collection[Path], blank: Path) -> None:
    """Cover each hidden path with an empty directory or file. Those are made in the new directory `blank`."""
    (blank / "directory").mkdir(parents=True)
    (blank / "file").touch()
    table = read_mounts()
    found = {alias for path in hidden for alias in aliases(path, table, but) if _within(alias, root)}
    found.update(hard_links(root, [path for path in hidden if path.is_file()], found))
    for path in sorted(found):
        if found.isdisjoint(path.parents) and path != root:
            mounts.bind(blank / ("directory" if path.is_dir() else "file"), path)


def _guesses(path: Path, table: Sequence[Mount]) -> Iterator[tuple[Path, Path]]:
    """Yield pairs of `path`, or a part of it, and a path that may show the same file."""
    for inner in {_moved(path, each.path, each.root) for each in table if _within(path, each.path)}:
        for mount in table:
            if _within(inner, mount.root):
                yield path, _moved(inner, mount.root, mount.path)
            elif _within(mount.root, inner):
                yield _moved(mount.root, inner, path), mount.path


def _within(path: Path, directory: Path) -> bool:
    return f"{path}/".startswith(f"{directory}/") or str(directory) == "/"  # far faster than is_relative_to


def _moved(path: Path, directory: Path, to: Path) -> Path:
    """Translate `path` from within `directory` to the same place within `to`."""
    return to / str(path)[len(str(directory)) :].lstrip("/")


def _same(path: Path, alias: Path) -> bool:
    try:
        with mounts.opened(alias) as descriptor:
            return os.path.samestat(os.fstat(descriptor), path.lstat())
    except OSError:
        return False
