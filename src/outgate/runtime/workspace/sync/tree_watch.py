"""Finds the paths that change in a tree.

inotify gives most of them at once. A scan finds the rest: after the kernel's queue overflowed, in directories
for which no watch is left, and wherever the kernel raises no event, as for a write through a memory map.
"""

import os
import stat
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Flag, auto
from pathlib import Path

from outgate.base import inotify
from outgate.base.inotify import Inotify
from outgate.runtime.files import mounts

_CLOCK_REALTIME_COARSE = 5  # no file is stamped earlier than this
_SHORTEST_PAUSE, _PAUSE_PER_SCAN = 0.5, 20  # so scans take at most a twentieth of a core
_BATCH_SECONDS = 0.05


class Seen(Flag):
    """What is known about the way in which a path changed."""

    NEW = auto()  # there was no entry before
    REPLACED = auto()  # its name was made or removed, rather than its content written
    DIRECTORY = auto()  # it is or was one


@dataclass(slots=True)
class _Directory:
    inode: int
    scanned_ns: int  # an entry with an earlier ctime has been reported
    watch: int | None = None
    names: set[str] = field(default_factory=set)


def watch_allowance() -> int:
    """Return how many watches a tree may take. The user's editor and the cell need the rest."""
    try:
        return int(Path("/proc/sys/fs/inotify/max_user_watches").read_text()) // 4
    except (OSError, ValueError):
        return 0


class TreeWatch:
    def __init__(
        self,
        top: Path,
        since_ns: int,
        skips: Callable[[str], bool],
        *,
        most_watches: int,
        trust_events: bool = True,
        is_stopped: Callable[[], bool] = lambda: False,
    ) -> None:
        """Watch for changes since `since_ns`. Without `trust_events`, watched directories are scanned too."""
        self._top, self._since_ns, self._skips = top, since_ns, skips
        self._most_watches, self._trust_events = most_watches, trust_events
        self._is_stopped = is_stopped  # so the end of a run does not wait for a scan
        self._device = top.stat().st_dev
        self._directories: dict[str, _Directory] = {}
        self._watched: dict[int, str] = {}
        self._to_scan: deque[tuple[str, bool]] = deque([("", False)])  # with whether the directory is new
        self._changed: dict[str, Seen] = {}
        self._scan_seconds, self._next_scan = 0.0, 0.0
        self._inotify: Inotify | None = None
        with suppress(OSError):  # the user may have no instance left
            self._inotify = Inotify()

    @property
    def descriptors(self) -> list[int]:
        """The descriptors that become readable when there is a change."""
        return [self._inotify.descriptor] if self._inotify else []

    @property
    def is_scanning(self) -> bool:
        return bool(self._to_scan)

    def take(self) -> dict[str, Seen]:
        """Do a short share of the work, and return the paths that it found changed."""
        for event in self._inotify.read() if self._inotify else ():
            self._note(event)
        began = time.monotonic()
        if not self._to_scan and began >= self._next_scan:
            self._scan_again(watched_too=not self._trust_events)
            self._next_scan = began + _SHORTEST_PAUSE
        if self._to_scan:
            while self._to_scan and time.monotonic() < began + _BATCH_SECONDS and not self._is_stopped():
                self._scan(*self._to_scan.popleft())
            self._scan_seconds += time.monotonic() - began
            if not self._to_scan:
                pause = max(_SHORTEST_PAUSE, _PAUSE_PER_SCAN * self._scan_seconds)
                self._scan_seconds, self._next_scan = 0.0, time.monotonic() + pause
        changed, self._changed = self._changed, {}
        return changed

    def names_in(self, directory: str) -> set[str]:
        return known.names if (known := self._directories.get(directory)) else set()

    def close(self) -> None:
        if self._inotify:
            self._inotify.close()

    def _scan_again(self, *, watched_too: bool) -> None:
        known = self._directories.items()
        self._to_scan.extend((path, False) for path, each in known if watched_too or each.watch is None)

    def _note(self, event: inotify.Event) -> None:
        if event.mask & inotify.OVERFLOW:
            self._scan_again(watched_too=True)
        if not event.name or (above := self._watched.get(event.watch)) is None:
            return
        path, names = os.path.join(above, event.name), self._directories[above].names
        if self._skips(path):
            return
        self._report(
            path, Seen.DIRECTORY if event.mask & inotify.IS_DIRECTORY else Seen(0), event.name not in names
        )
        if not event.mask & (inotify.MODIFY | inotify.ATTRIB):
            self._report(path, Seen.REPLACED)
        if event.mask & (inotify.DELETE | inotify.MOVED_FROM):
            names.discard(event.name)
            self._forget(path)
        elif event.mask & (inotify.CREATE | inotify.MOVED_TO):
            names.add(event.name)
            self._forget(path)
            if event.mask & inotify.IS_DIRECTORY:
                self._to_scan.append((path, True))

    def _report(self, path: str, seen: Seen, is_new: bool = False) -> None:
        self._changed[path] = self._changed.get(path, Seen.NEW if is_new else Seen(0)) | seen

    def _forget(self, top: str) -> None:
        """Report all that a directory held, if one was known at the path."""
        if top not in self._directories:  # as for every file of a scan
            return
        waiting = [top]
        while waiting:
            if known := self._directories.pop(path := waiting.pop(), None):
                if self._inotify and known.watch is not None and self._watched.get(known.watch) == path:
                    del self._watched[known.watch]
                    self._inotify.remove(known.watch)
                below = [os.path.join(path, name) for name in known.names]
                self._report(path, Seen.DIRECTORY)
                for each in below:
                    self._report(each, Seen.REPLACED)
                waiting += below

    def _scan(self, path: str, is_new: bool) -> None:
        # A directory that is gone is reported by its parent, and one that cannot be read is tried again.
        with suppress(OSError), mounts.opened(self._top / path, os.O_RDONLY | os.O_DIRECTORY) as directory:
            status = os.fstat(directory)
            if status.st_dev != self._device:  # an overlay shows no other mount
                return
            known = self._directories.get(path)
            if known and known.inode != status.st_ino:
                self._forget(path)
                known, is_new = None, True
            seen_before = known is not None
            known = self._directories.setdefault(path, _Directory(status.st_ino, self._since_ns))
            self._watch(path, known, directory)
            self._list(path, known, directory, all_new=is_new, seen_before=seen_before)

    def _watch(self, path: str, known: _Directory, directory: int) -> None:
        if self._inotify and known.watch is None and len(self._watched) < self._most_watches:
            with suppress(OSError):  # the user has no watch left
                known.watch = self._inotify.add(directory)
                self._watched[known.watch] = path

    def _list(self, above: str, known: _Directory, directory: int, all_new: bool, seen_before: bool) -> None:
        now_ns, names = time.clock_gettime_ns(_CLOCK_REALTIME_COARSE), set()
        for name in os.listdir(directory):
            if self._skips(path := f"{above}/{name}" if above else name):
                continue
            try:
                status = os.lstat(name, dir_fd=directory)
            except FileNotFoundError:
                continue
            names.add(name)
            is_new = all_new or (seen_before and name not in known.names)
            if is_new or status.st_ctime_ns >= known.scanned_ns:
                self._report(path, Seen.DIRECTORY if stat.S_ISDIR(status.st_mode) else Seen(0), is_new)
            if not stat.S_ISDIR(status.st_mode):
                self._forget(path)
            elif path not in self._directories:
                self._to_scan.append((path, is_new or seen_before))
        for name in known.names - names:
            self._report(path := os.path.join(above, name), Seen.REPLACED)
            self._forget(path)
        known.names, known.scanned_ns = names, now_ns
