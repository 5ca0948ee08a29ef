"""Checks the `--rw` paths, and shares those that are single files.

A directory is shared exactly as the workspace is. A file is a mount of its own, so the cell can write it, but
cannot rename or remove it. Protection finds what the host trusts within a shared directory, so a path that is
itself such a thing, or a part of one, is refused here.
"""

import os
import stat
from collections.abc import Iterator
from pathlib import Path

from outgate.runtime.files import mounts
from outgate.runtime.spec import CannotStart, Files
from outgate.runtime.workspace.git import repositories
from outgate.runtime.workspace.protection import own_code
from outgate.runtime.workspace.protection.survey import SETTINGS

_SET_ID = stat.S_ISUID | stat.S_ISGID


def check(files: Files) -> None:
    for path in files.read_write:
        if why := _why_refused(path, files):
            raise CannotStart(f"--rw cannot share {str(path)!r}, as {why}.")


def single_files(files: Files) -> dict[Path, frozenset[str]]:
    """Return the names of the `--rw` files that no shared directory holds, by their directory."""
    found: dict[Path, frozenset[str]] = {}
    for path in files.read_write:
        if not path.is_dir() and set(files.shared).isdisjoint(path.parents):
            found[path.parent] = found.get(path.parent, frozenset()) | {path.name}
    return found


def clear_set_id(data: str) -> None:
    """Clear the setuid and setgid bits that a cell gave a file, which would run with its owner's rights."""
    with mounts.opened(Path(data)) as file:
        if stat.S_ISREG(mode := os.fstat(file).st_mode) and mode & _SET_ID:
            os.chmod(f"/proc/self/fd/{file}", stat.S_IMODE(mode) & ~_SET_ID)


def _why_refused(path: Path, files: Files) -> str | None:
    outer = [each for each in files.shared if each in path.parents]
    for fixed in files.read_only:
        if fixed == path or (fixed in path.parents and any(each in fixed.parents for each in outer)):
            return f"--ro {str(fixed)!r} holds it; keep one of the two flags"
    if path.is_dir() and repositories.is_git_directory(os.listdir(path)):
        return None  # its hooks and config are protected as any repository's are
    # An agent's work trees are in its settings directory, but hold no settings.
    work_tree = next((each for each in (path, *path.parents) if os.path.lexists(each / ".git")), None)
    parts = path.parts
    if work_tree and work_tree.parent.name == "worktrees":
        parts = path.relative_to(work_tree).parts
    if {".git", *SETTINGS}.intersection(parts) or any(
        _is_part_of(path, each) for each in _trusted(path, files)
    ):
        return "the host runs or trusts what it holds; use --ro"
    if not path.is_dir():
        if any(_is_part_of(path, each) for each in files.hidden):
            return "it is hidden from cells; leave it out"
        if path.stat().st_mode & _SET_ID:
            return "it is setuid or setgid; use --ro"
    return None


def _trusted(path: Path, files: Files) -> Iterator[Path]:
    """Yield the paths that the host trusts and that may hold `path`."""
    yield from (*files.protected, *filter(None, [files.root]))
    if not path.is_dir():  # `own_code.check` judges a directory
        yield from own_code.paths(Path("/dev/null"))
    for directory in (*files.shared, *path.parents):  # a setting may be a link to it
        yield from (
            each for each in map(directory.joinpath, SETTINGS) if os.path.islink(each) or os.path.isfile(each)
        )
    user_configs, user_hooks = repositories.with_includes(repositories.user_configs())
    yield from user_configs
    yield from filter(Path.is_absolute, user_hooks)
    for directory in path.parents:
        if os.path.lexists(own := directory / ".git"):
            own = repositories.pointed_at(own, "gitdir: ") or own
        elif not os.path.lexists((own := directory) / "HEAD"):
            continue
        common = repositories.pointed_at(own / "commondir") or own
        configs, hooks = repositories.with_includes([common / "config", own / "config.worktree"])
        yield from (*configs, common / "hooks")
        for each in (*hooks, *user_hooks):  # Husky's hooks, in `_`, run the scripts next to that directory
            yield directory / (each.parent if each.name == "_" else each)


def _is_part_of(path: Path, other: Path) -> bool:
    """Whether `path` is within `other`, or is the same file under any name."""
    return os.path.exists(other) and (path.is_relative_to(os.path.realpath(other)) or path.samefile(other))
