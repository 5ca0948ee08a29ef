"""Masks files in a directory that is shared live, by mounting a masked copy over each.

The kernel removes such a mount when the host renames another file over the real one, as many editors do. A
thread then mounts a new copy, which propagates to the cell. Until it has, the cell can read the real file.
"""

import os
import threading
from contextlib import suppress
from pathlib import Path

from outgate.runtime.files import mounts
from outgate.runtime.files.tree import Tree
from outgate.runtime.spec import User
from outgate.runtime.workspace.change import version_of
from outgate.runtime.workspace.masks import formats
from outgate.runtime.workspace.masks.directory import Masks
from outgate.runtime.workspace.masks.finding import read
from outgate.runtime.workspace.masks.rewriting import LARGEST_FILE

_POLL_SECONDS = 0.02
_SECONDS_PER_FILE = 0.0005


class LiveMasks:
    def __init__(self, masks: Masks, tree: Tree, copies: Path, user: User) -> None:
        """`copies` is a new directory for the masked copies."""
        self._masks, self._tree, self._user = masks, tree, user
        self._copies = {path: copies / str(number) for number, path in enumerate(masks.files)}
        self._seen: dict[str, str] = {}  # the version of each host file that its copy was made from
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)
        copies.mkdir(parents=True)

    def mount(self) -> None:
        for path, content in self._masks.contents():
            self._cover(path, content)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join()

    def _cover(self, path: str, content: bytes) -> None:
        copy, place = self._copies[path], self._tree.at(self._masks.host / path)
        copy.write_bytes(content)
        os.chown(copy, *self._user)
        copy.chmod(place.lstat().st_mode & 0o777)
        if not os.path.samestat(copy.stat(), place.lstat()):
            # Git must be able to write FETCH_HEAD and its logs. The host does not get those writes.
            mounts.bind(copy, place, writable=self._masks.files[path].format is formats.urls)

    def _follow(self) -> None:
        while not self._stopped.wait(max(_POLL_SECONDS, _SECONDS_PER_FILE * len(self._copies))):
            for path in self._copies:
                with suppress(OSError):  # the host is between removing the file and writing it
                    version = version_of(os.lstat(real := self._masks.host / path))
                    if version != self._seen.get(path) and (content := read(real, LARGEST_FILE)) is not None:
                        self._cover(path, self._masks.for_cell(path, content))
                        self._seen[path] = version
