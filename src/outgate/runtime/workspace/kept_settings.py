"""Keeps Claude Code's local project settings, such as "don't ask again", in a kept home.

Claude Code writes them into the project. The host's own Claude Code would trust that file, so the host never
gets it. The home holds the version that a cell started from and the one that it left. The next cell gets the
difference between these on top of the host's present file, so the host's later edits still count.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from io import StringIO
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from outgate.runtime.files.safe_paths import DIRECTORY, FILE, directory_beneath, opened
from outgate.runtime.spec import User
from outgate.runtime.workspace.change import Change, Kind, Verdict, Withhold
from outgate.runtime.workspace.git.index import tracks

if TYPE_CHECKING:
    from outgate.runtime.workspace.copies.mounted_copy import MountedCopy

SETTINGS = PurePosixPath(".claude/settings.local.json")
LONGEST_SETTINGS = 1 << 20

_LONGEST_STORED = 8 * LONGEST_SETTINGS  # two versions, indented
_IN_HOME = PurePosixPath(".local/state/outgate/projects")
_MARKER = "kept-settings"  # in the directory of a copy whose settings are kept
_VERSION = 1
_UNREADABLE = (OSError, ValueError, RecursionError)


class KeptSettings:
    """The settings of one project in one home. A cell has written both, so no link in either is followed."""

    def __init__(self, home: Path, project: Path, view: Path, user: User) -> None:
        """`view` is the directory that the cell sees at `project`, whose files belong to `user`."""
        self._home, self._view, self._user = home, view, user
        self._stored = _IN_HOME / f"{hashlib.sha256(os.fsencode(project)).hexdigest()[:32]}.json"
        self._hosts: Any = _load(view, SETTINGS) or {}
        self._given: Any = self._hosts

    def restore(self) -> None:
        stored = _load(self._home, self._stored, _LONGEST_STORED)
        with suppress(*_UNREADABLE):
            if stored and stored.get("version") == _VERSION:
                self._given = _merged(stored.get("host"), stored.get("cell"), self._hosts)
            if self._given != self._hosts:
                _store(self._view, SETTINGS, self._given, self._user)

    def save(self) -> None:
        """Store the cell's version. If it is missing, as after `git clean -x`, the stored one stays."""
        with suppress(*_UNREADABLE):
            if (left := _load(self._view, SETTINGS)) is not None and left != self._given:
                stored = {"version": _VERSION, "host": self._hosts, "cell": left}
                _store(self._home, self._stored, stored, User(os.geteuid(), os.getegid()))


def keep_settings(home: Path, copy: "MountedCopy", tops: Mapping[Path, Path], undo: ExitStack) -> bytes:
    """Restore the settings now and save them at the end. Return the pattern for git to ignore.

    `tops` maps the top of a work tree above the workspace to the directory that the cell sees there.
    """
    # The view shows hidden files, and the next cell can read what is stored in the home.
    if any(map((copy.host / SETTINGS).is_relative_to, copy.hidden)):
        return b""
    # A tracked file is the repository's, and a checkout must be able to change it.
    if os.path.lexists(copy.host / SETTINGS) and tracks(copy.host / ".git", str(SETTINGS)):
        return b""
    (copy.directory / _MARKER).touch()
    for project, view in {copy.host: copy.view, **tops}.items():
        settings = KeptSettings(home, project, view, copy.user)
        settings.restore()
        undo.callback(settings.save)
    return f"**/{SETTINGS}\n".encode()


class KeptSettingsScreen:
    """Keeps the settings from the host without a report, in a copy that was marked."""

    def __init__(self, copy_directory: Path) -> None:
        self._is_marked = (copy_directory / _MARKER).exists()

    def screen(self, changes: Sequence[Change]) -> Mapping[str, Verdict]:
        within = [each for each in changes if f"{each.path}/".startswith(f"{SETTINGS.parent}/")]
        own = [each.path for each in within if each.path == str(SETTINGS) and each.kind is Kind.FILE]
        if not (self._is_marked and own):
            return {}
        if all(each.path in own or (each.kind is Kind.DIRECTORY and "/" not in each.path) for each in within):
            own = [each.path for each in within]
        return dict.fromkeys(own, Withhold("it is kept in the cell's home", final=True, quiet=True))


def _merged(before: Any, after: Any, present: Any) -> Any:
    """Return `present` with the difference between `before` and `after`."""
    if isinstance(after, dict) and isinstance(present, dict):
        old = before if isinstance(before, dict) else {}
        kept = {key: each for key, each in present.items() if key in after or old.get(key) != each}
        changed = {key: each for key, each in after.items() if key not in old or old[key] != each}
        return kept | {
            key: _merged(old.get(key), each, present.get(key, type(each)())) for key, each in changed.items()
        }
    if isinstance(after, list) and isinstance(present, list):
        old_items, new_items, items = (
            {json.dumps(item): item for item in each} if isinstance(each, list) else {}
            for each in (before, after, present)
        )
        gone = old_items.keys() - new_items.keys()
        added = {text: item for text, item in new_items.items() if text not in old_items}
        return [item for text, item in (items | added).items() if text not in gone]
    return after


def _load(top: Path, path: PurePosixPath, limit: int = LONGEST_SETTINGS) -> dict[str, Any] | None:
    with (
        suppress(*_UNREADABLE),
        opened(top, DIRECTORY) as start,
        directory_beneath(start, path.parent) as directory,
        opened(path.name, FILE, directory) as file,
    ):
        found = json.loads(os.read(file, limit))
        return found if isinstance(found, dict) else None
    return None


def _store(top: Path, path: PurePosixPath, value: object, owner: User) -> None:
    content, partial = _indented(value), f".outgate-{os.urandom(8).hex()}"
    with _made(top, path.parent, owner) as directory:
        with open(
            os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=directory), "w"
        ) as file:
            os.fchown(file.fileno(), *owner)
            file.write(content)
        os.rename(partial, path.name, src_dir_fd=directory, dst_dir_fd=directory)


def _indented(value: object) -> str:
    """Raises ValueError past the bound. A cell's deeply nested value grows a thousandfold when indented."""
    text = StringIO()
    for piece in json.JSONEncoder(indent=2).iterencode(value):
        text.write(piece)
        if text.tell() >= _LONGEST_STORED:
            raise ValueError("The settings are too large to keep.")
    return text.getvalue() + "\n"


@contextmanager
def _made(top: Path, path: PurePosixPath, owner: User) -> Iterator[int]:
    with opened(top, DIRECTORY) as start, directory_beneath(start, path, create=True) as directory:
        os.fchown(directory, *owner)
        yield directory
