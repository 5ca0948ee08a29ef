"""Finds the credential files below a directory, by their names.

The walk is on every run's start-up path, so it works on strings and makes no call for an ordinary file. What
it leaves out depends on names alone: a marker file, such as `pyvenv.cfg`, is one that a cell could plant.
"""

import errno
import os
import re
import stat
from collections.abc import Collection, Iterator
from pathlib import Path

from outgate.runtime.files import mounts
from outgate.runtime.files.listings import Listings
from outgate.runtime.workspace.apply.databases import ENDINGS as DATABASE_ENDINGS
from outgate.runtime.workspace.masks import formats
from outgate.runtime.workspace.masks.formats import ASIDE, BEGINNINGS, ENDINGS, Format

# Packages ship keys as their tests' fixtures.
_PACKAGES = frozenset(("node_modules", "site-packages", "dist-packages", "bower_components"))
_GIT_DATA = frozenset(("objects", "refs", "lfs", "rr-cache"))
_ENDINGS = (*ENDINGS, *DATABASE_ENDINGS)
# A pattern that starts with a fixed character is found fastest, so endings are sought in reversed text.
_BEGINS = re.compile(f"/(?:{'|'.join(map(re.escape, BEGINNINGS))})")
_ENDS = re.compile(f"/(?:{'|'.join(re.escape(each[::-1]) for each in _ENDINGS)})")
_NOT_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES, errno.ENAMETOOLONG)


def format_at(top: Path, path: str) -> Format | None:
    """Return the format of the file at a path relative to `top`, if its name is a credential file's."""
    directory, _, name = f"{top}/{path}".rpartition("/")
    if not _PACKAGES.isdisjoint(path.split("/")):
        return None
    found = (_format_in(directory, each) for each in (*formats.original_names(name), name))
    return next(filter(None, found), None)


def _format_in(directory: str, name: str) -> Format | None:
    in_git = "/.git/" in f"{directory}/"
    if name in ("config", "config.worktree", "FETCH_HEAD") and (
        in_git or os.path.lexists(f"{directory}/HEAD")
    ):
        return formats.urls if name == "FETCH_HEAD" else formats.git_config
    if in_git and "/logs/" in f"{directory}/".rpartition("/.git")[2]:  # `git pull URL` records the URL
        return formats.urls
    if in_git and name.endswith((".config", ".inc")):
        return formats.git_config
    return formats.format_of(directory.rpartition("/")[2], name)


def credential_files(
    top: Path, start: Path, skipped: Collection[Path], listings: Listings, databases: list[str] | None = None
) -> Iterator[tuple[str, Format]]:
    """Yield each file or link at or below `start` that has such a name, by its path relative to `top`.

    The paths that may be SQLite's are added to `databases`, so that they need no walk of their own.
    """
    left_out, cut = set(map(str, skipped)), len(f"{top}/")
    waiting, named = ([str(start)], []) if start.is_dir() else ([], [str(start)])
    while waiting:
        if (directory := waiting.pop()) in left_out:
            continue
        try:
            entries = listings.of(directory)
        except (FileNotFoundError, NotADirectoryError, PermissionError):  # the cell cannot list it either
            continue
        except OSError:
            if len(os.fsencode(directory)) < os.pathconf("/", "PC_PATH_MAX"):
                raise
            continue
        for name in entries.subdirectories:
            if name not in _PACKAGES and not (name in _GIT_DATA and _is_repository(directory)):
                waiting.append(f"{directory}/{name}")
        takes_all = "/.git/" in directory or directory.endswith((".git", "/.ssh"))
        if takes_all or _has_candidate(entries.joined):
            named += [
                f"{directory}/{name}"
                for name in entries.files
                if takes_all or name.endswith(_ENDINGS) or name.startswith(BEGINNINGS) or ASIDE in name
            ]
    for path in sorted(named):
        if databases is not None and path.endswith(DATABASE_ENDINGS):
            databases.append(path[cut:])
        if path not in left_out and (format := format_at(top, path[cut:])):
            yield path[cut:], format


def _has_candidate(joined: str) -> bool:
    """Whether any of a directory's names has one of the beginnings or endings."""
    return ASIDE in joined or bool(_BEGINS.search(f"/{joined}") or _ENDS.search(f"/{joined[::-1]}"))


def _is_repository(directory: str) -> bool:
    return "/.git/" in f"{directory}/" and os.path.lexists(f"{directory}/HEAD")


def read(path: Path, limit: int) -> bytes | None:
    """Return up to `limit` bytes and one more, or None if it is no regular file that this user can read.

    No link is followed, so a cell cannot have a file from outside the shared directory read.
    """
    try:
        with mounts.opened(path) as place:
            if not stat.S_ISREG(os.fstat(place).st_mode):
                return None
            with open(f"/proc/self/fd/{place}", "rb") as file:
                return file.read(min(limit, os.fstat(place).st_size + (1 << 16)) + 1)
    except OSError as error:
        if error.errno in _NOT_THERE:
            return None
        raise
