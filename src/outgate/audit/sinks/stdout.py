"""Writes events to standard output as lines.

Each write holds whole lines and, where a line allows, is small enough to be atomic on a pipe. So the lines do
not interleave with another writer's, and a stalled reader causes a timeout instead of a hang.
"""

import os
import select
from collections.abc import Sequence

from outgate.audit.events import Event
from outgate.audit.formats import render
from outgate.audit.sinks.settings import SinkSettings
from outgate.audit.sinks.transport import Rejected, TryLater

_STDOUT = 1


class StdoutTransport:
    max_events = 1000
    max_bytes = 1 << 20
    overlap = 0

    def __init__(self, settings: SinkSettings) -> None:
        self._settings = settings
        self._unfinished = b""  # the rest of a line that a failed write began

    def send(self, events: Sequence[Event]) -> list[Rejected]:
        lines = self._unfinished + b"".join(render(event, self._settings.format) + b"\n" for event in events)
        done = 0
        try:
            while done < len(lines):
                if not select.select([], [_STDOUT], [], self._settings.timeout)[1]:
                    raise TryLater("nothing reads standard output")
                end = lines.rfind(b"\n", done, done + select.PIPE_BUF) + 1 or done + select.PIPE_BUF
                done += os.write(_STDOUT, lines[done:end])
                whole = lines[done - 1 : done] == b"\n"
                self._unfinished = b"" if whole else lines[done : lines.index(b"\n", done) + 1]
        except OSError as error:
            raise TryLater(f"standard output cannot be written ({error.strerror})") from None
        return []

    def close(self) -> None:
        """Standard output stays open for the rest of the process."""
