"""Reads the history of sessions from the journal, without parsing the other events."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from outgate.audit.journal import files
from outgate.audit.journal.encoding import decode

_SESSION_KIND = re.compile(rb'"kind":"session"')
_CLOCK_SKEW_SECONDS = 3600  # a fleet's times come from the store, and file times from this machine


def session_history(directory: Path, since: float) -> Iterator[tuple[str, str]]:
    """Yield the session and action of each `session` event, skipping segments last written before `since`."""
    for stream, first_seqs in files.list_segments(directory).segments.items():
        for path in (files.segment_path(directory, stream, first_seq) for first_seq in first_seqs):
            with suppress(FileNotFoundError):  # retention has just removed it
                if path.stat().st_mtime >= since - _CLOCK_SKEW_SECONDS:
                    yield from _session_events(path)


def _session_events(path: Path) -> Iterator[tuple[str, str]]:
    for block in files.read_blocks(path):
        # A label can repeat the marker within a line. An event counted twice would pass for a lost change.
        starts = (block.rfind(b"\n", 0, found.start()) + 1 for found in _SESSION_KIND.finditer(block))
        for start in dict.fromkeys(starts):
            line = block[start : block.find(b"\n", start) + 1]
            if (event := decode(line)) and event["kind"] == "session":
                yield str(event["session"]), str(event.get("action"))
