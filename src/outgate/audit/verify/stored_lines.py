"""Reads a stream's raw lines with their locations. Nothing in them is trusted yet."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from outgate.audit.events import Action, Event, Kind
from outgate.audit.journal import files
from outgate.audit.journal.encoding import decode, line_hash
from outgate.audit.verify.results import Fault, FaultKind
from outgate.base.errors import OutgateError

_HEADERS = (Action.OPENED, Action.CONTINUED, Action.RECOVERED)


class Line(NamedTuple):
    file: str
    number: int
    named_seq: int  # the seq in its file's name
    content: bytes
    hash: str
    event: Event | None

    def get(self, name: str) -> object:
        return self.event.get(name) if self.event else None

    def reports(self, *actions: Action) -> bool:
        return self.get("kind") == Kind.JOURNAL and self.get("action") in actions

    @property
    def is_header(self) -> bool:
        return self.number == 1 and self.reports(*_HEADERS)

    def fault(self, kind: FaultKind, stream: str, seq: int, detail: str) -> Fault:
        return Fault(kind, stream, seq, self.file, self.number, detail)


def stored_lines(directory: Path, stream: str, first_seqs: list[int]) -> Iterator[Line]:
    """Yield the stream's lines, except a torn line that a recovery quotes. Raises OSError."""
    torn: Line | None = None
    for first_seq in first_seqs:
        path = files.segment_path(directory, stream, first_seq)
        name = path.name
        for number, content in enumerate(files.read_lines(path), 1):
            whole = content.endswith(b"\n")
            line = Line(
                name, number, first_seq, content, line_hash(content), _event(content) if whole else None
            )
            if torn and not (line.reports(Action.RECOVERED) and line.get("torn_bytes") == len(torn.content)):
                yield torn
            torn = None if whole else line
            if whole:
                yield line
    if torn:
        yield torn


def _event(content: bytes) -> Event | None:
    try:
        return decode(content)
    except OutgateError:  # a forged version number must not end the search for damage
        return None
