"""Counts what changed in a directory that a cell shared live. Edits on the host meanwhile count too."""

import os
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from outgate.runtime.files.safe_paths import Listing, walk
from outgate.runtime.workspace.protection import stubs

_CLOCK_REALTIME_COARSE = 5  # no file is stamped earlier than this


class LiveChanges:
    """Learns the names that exist from the walk that finds the protected paths, and makes none of its own."""

    def __init__(self) -> None:
        self._since_ns = time.clock_gettime_ns(_CLOCK_REALTIME_COARSE)
        self._tops: dict[Path, Collection[Path]] = {}
        self._before: dict[Path, set[str]] = {}

    def watch(self, top: Path, hidden: Collection[Path]) -> None:
        self._tops[top] = hidden

    @property
    def is_watching(self) -> bool:
        return bool(self._tops)

    def note(self, listing: Listing) -> None:
        """Record a directory's files before the cell starts."""
        self._before[listing.path] = _files(listing)

    def found(self) -> Iterator[tuple[str, str]]:
        """Yield the path of each file that differs now, with "added", "modified" or "removed"."""
        unseen = dict(self._before)
        for top, hidden in self._tops.items():
            for listing in walk(top, hidden):
                before, now = unseen.pop(listing.path, set()), _files(listing)
                yield from ((f"{listing.path}/{name}", "removed") for name in before - now)
                for name in now:
                    with suppress(OSError):
                        status = os.lstat(name, dir_fd=listing.descriptor)
                        is_new = name not in before
                        if (is_new or status.st_ctime_ns >= self._since_ns) and not stubs.is_marked(status):
                            yield f"{listing.path}/{name}", "added" if is_new else "modified"
        for directory, names in unseen.items():
            yield from ((f"{directory}/{name}", "removed") for name in names)


def _files(listing: Listing) -> set[str]:
    return {name for name, entry in listing.entries.items() if not entry.is_dir(follow_symlinks=False)}
