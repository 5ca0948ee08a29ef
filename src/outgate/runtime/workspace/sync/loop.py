"""Runs both directions of the synchronisation in one thread, from the cell's start to its end.

Nothing depends on this loop for safety. Whatever it leaves undone, the end of the run applies or reports.
"""

import os
import select
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from outgate.base.text import printable
from outgate.runtime.workspace.apply.applier import Applier
from outgate.runtime.workspace.copies.mounted_copy import MountedCopy
from outgate.runtime.workspace.sync.edits import Editor, EditorLost
from outgate.runtime.workspace.sync.incoming import Filter, Incoming
from outgate.runtime.workspace.sync.outgoing import Outgoing
from outgate.runtime.workspace.sync.sides import Sides
from outgate.runtime.workspace.sync.tree_watch import watch_allowance

_BUSY_SECONDS, _IDLE_SECONDS = 0.02, 0.25


class Shared(NamedTuple):
    copy: MountedCopy
    applier: Applier
    filters: Sequence[Filter] = ()
    only_incoming: Callable[[str], bool] | None = None  # if it is given, nothing else goes either way


class CopySync:
    """Synchronises one copy."""

    def __init__(
        self,
        shared: Shared,
        editor: Editor,
        read_only: Collection[Path],
        most_watches: int,
        is_stopped: Callable[[], bool],
        say: Callable[[str], None],
        undo: ExitStack,
    ) -> None:
        self._sides = sides = Sides(shared.copy, shared.applier, most_watches, is_stopped, undo)
        self._outgoing = Outgoing(sides, say)
        self._incoming = Incoming(sides, editor, shared.filters, read_only, say)
        self._say = say
        self._has_editor = True
        self._only_incoming = shared.only_incoming
        undo.callback(self._save_displaced, last_time=True)

    @property
    def descriptors(self) -> list[int]:
        return [*self._sides.host_watch.descriptors, *self._sides.cell_watch.descriptors]

    @property
    def is_scanning(self) -> bool:
        sides = self._sides
        return sides.host_watch.is_scanning or (not self._only_incoming and sides.cell_watch.is_scanning)

    @property
    def is_busy(self) -> bool:
        return self._sides.in_cell.is_soon_due or (self._has_editor and self._sides.on_host.is_soon_due)

    def step(self) -> None:
        if not self._only_incoming:
            self._sides.look()
            self._outgoing.send()
        if self._has_editor:
            self._look()
            try:
                self._incoming.bring()
            except EditorLost as error:
                self._has_editor = False
                self._say(f"outgate: the host's edits no longer reach the cell, since {error}")
        self._save_displaced()

    def _look(self) -> None:
        if self._only_incoming:
            self._sides.look_at_host(self._only_incoming)
        else:
            self._sides.look()

    def _save_displaced(self, *, last_time: bool = False) -> None:
        for displaced in (self._outgoing.displaced, self._incoming.displaced):
            for path, aside in displaced.check(last_time=last_time):
                self._say(
                    f"outgate: conflict in {printable(path)}: it was written while it was being replaced; "
                    f"that version is {printable(aside)}"
                )


class SyncLoop:
    def __init__(
        self,
        shared: Sequence[Shared],
        editor: Editor,
        read_only: Collection[Path],
        stopped: threading.Event,
        say: Callable[[str], None],
    ) -> None:
        self._shared, self._editor, self._read_only = shared, editor, read_only
        self._stopped, self._say = stopped, say
        self._wake = os.eventfd(0)
        self._thread = threading.Thread(target=self._run, name="sync", daemon=True)

    def start(self) -> None:
        """Start the thread. The process must have made its last fork."""
        self._thread.start()

    def stop(self) -> None:
        """Return once no write is under way."""
        self._stopped.set()
        os.eventfd_write(self._wake, 1)
        self._thread.join()
        os.close(self._wake)

    def _run(self) -> None:
        try:
            with ExitStack() as undo:
                watches = watch_allowance() // (2 * len(self._shared))
                is_stopped = self._stopped.is_set
                self._repeat(
                    [
                        CopySync(each, self._editor, self._read_only, watches, is_stopped, self._say, undo)
                        for each in self._shared
                    ]
                )
        except Exception as error:
            cause = printable(str(error) or type(error).__name__)
            self._say(f"outgate: files are no longer synchronised ({cause}); the rest is applied at the end")

    def _repeat(self, copies: Sequence[CopySync]) -> None:
        events = select.poll()
        for descriptor in (self._wake, *(each for copy in copies for each in copy.descriptors)):
            events.register(descriptor, select.POLLIN)
        while not self._stopped.is_set():
            for copy in copies:
                copy.step()
            # The pause gathers events, and leaves the interpreter to the threads that serve the terminal.
            self._stopped.wait(0.002 if any(copy.is_scanning for copy in copies) else _BUSY_SECONDS)
            if not any(copy.is_scanning or copy.is_busy for copy in copies):
                events.poll(1000 * _IDLE_SECONDS)
