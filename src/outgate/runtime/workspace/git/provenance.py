"""Remembers, from run to run, which parts of a repository came from cells.

Without it, one run could commit a protected file or add a remote, and the next would take that for the user's
own. The records are in `provenance/` in the state directory, and outlive the kept changes. Each is written
before the host gets what it describes.
"""

import fcntl
import hashlib
import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from outgate.base.errors import OutgateError
from outgate.base.state_dir import write_atomically
from outgate.runtime.files.safe_paths import DIRECTORY, opened
from outgate.runtime.workspace.change import Change, Kind

MOST_RUNS = 200  # for each repository; the records of older runs are merged
MOST_TIPS = 100_000  # in one record; past that, the record counts every commit as the cell's

_VERSION = 1
_LARGEST_ACCEPTED = 16 << 20


class RunRefs(NamedTuple):
    """What a repository's refs named before a run, and the other objects that its cell made them name."""

    before: list[str]
    written: list[str] | None  # None if that is not known, as while a cell writes the refs directly


class Provenance:
    def __init__(self, directory: Path, run_id: str) -> None:
        self._directory, self._run_id = directory, run_id

    def runs(self, common: Path) -> list[RunRefs]:
        if not self._place(common).exists():
            return []
        with self._locked(common) as place:
            return [RunRefs(**_load(path)) for path in place.glob("*.refs")]

    def add_tips(self, common: Path, before: list[str], tips: Collection[str]) -> None:
        """Record that this run's cell wrote refs that name these objects."""
        if new := set(tips).difference(before):
            with self._locked(common) as place:
                path = place / f"{self._run_id}.refs"
                known = _load(path)["written"] if path.exists() else []
                if known is not None and not new.issubset(known):
                    _store_refs(path, RunRefs(before, [*new.union(known)]))
                    _merge_oldest(place)

    def begin_direct_writes(self, common: Path, before: list[str]) -> None:
        """Count whatever the repository gains as the cell's, until `end_direct_writes`."""
        with self._locked(common) as place:
            _store_refs(place / f"{self._run_id}.refs", RunRefs(before, None))

    def end_direct_writes(self, common: Path, before: list[str], tips: Collection[str]) -> None:
        with self._locked(common) as place:
            path = place / f"{self._run_id}.refs"
            if new := set(tips).difference(before):
                _store_refs(path, RunRefs(before, [*new]))
                _merge_oldest(place)
            else:
                path.unlink(missing_ok=True)

    def accept(self, host: Path, version: Change) -> None:
        """Record that the user had this version of a protected file in the working tree."""
        if mark := self._mark(host, version):
            mark.parent.mkdir(0o700, parents=True, exist_ok=True)
            mark.touch()

    def is_accepted(self, host: Path, version: Change) -> bool:
        return (mark := self._mark(host, version)) is not None and mark.exists()

    def added_remotes(self, common: Path, *, by_this_run: bool = False) -> set[str]:
        """Return the URLs of the remotes that cells added."""
        added = self._remotes(common)["added"]
        return {url for url, run_id in added.items() if run_id == self._run_id or not by_this_run}

    def removed_remotes(self, common: Path) -> dict[str, dict[str, list[str]]]:
        """Return the user's remotes that cells removed, by name, each with its `url` and `pushurl`."""
        return dict(self._remotes(common)["removed"])

    def note_remotes(
        self, common: Path, added: Collection[str], removed: dict[str, dict[str, list[str]]]
    ) -> None:
        if added or removed:
            with self._locked(common) as place:
                known = self._remotes(common)
                known["added"] |= dict.fromkeys(added, self._run_id)
                known["removed"] |= removed
                _store(place / "remotes", known)

    def _remotes(self, common: Path) -> dict[str, Any]:
        path = self._place(common) / "remotes"
        return _load(path) if path.exists() else {"added": {}, "removed": {}}

    def _mark(self, host: Path, version: Change) -> Path | None:
        content = (
            version.read(_LARGEST_ACCEPTED) if version.kind is Kind.FILE else os.fsencode(version.target)
        )
        if content is None or version.kind not in (Kind.FILE, Kind.LINK):
            return None
        about = os.fsencode(f"{host / version.path}\0{version.kind}\0{version.mode & 0o100}\0")
        return self._directory / f"accepted-{_VERSION}" / hashlib.sha256(about + content).hexdigest()

    def _place(self, common: Path) -> Path:
        return self._directory / hashlib.sha256(os.fsencode(common)).hexdigest()

    @contextmanager
    def _locked(self, common: Path) -> Iterator[Path]:
        (place := self._place(common)).mkdir(0o700, parents=True, exist_ok=True)
        with opened(place, DIRECTORY) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield place


def _merge_oldest(place: Path) -> None:
    """Join the two oldest records. What the host committed between those runs then counts as a cell's."""
    paths = sorted(place.glob("*.refs"), key=os.path.getmtime)
    if len(paths) > MOST_RUNS:
        status, (first, second) = paths[0].stat(), (RunRefs(**_load(path)) for path in paths[:2])
        if first.written is None or second.written is None:
            written = None
        else:
            written = [*{*first.written, *second.written}]
        _store_refs(paths[0], RunRefs(first.before, written))
        os.utime(paths[0], ns=(status.st_atime_ns, status.st_mtime_ns))
        paths[1].unlink()


def _store_refs(path: Path, refs: RunRefs) -> None:
    _store(path, (refs._replace(written=None) if len(refs.written or ()) > MOST_TIPS else refs)._asdict())


def _store(path: Path, data: dict[str, Any]) -> None:
    write_atomically(path, json.dumps({"version": _VERSION, **data}).encode())


def _load(path: Path) -> dict[str, Any]:
    try:
        data: dict[str, Any] = json.loads(path.read_bytes())
    except ValueError:
        data = {}
    if data.pop("version", None) != _VERSION:
        raise OutgateError(
            f"The record {str(path)!r} is damaged, or another version of Outgate wrote it; "
            "review the commits and remotes that cells made, then remove it."
        )
    return data
